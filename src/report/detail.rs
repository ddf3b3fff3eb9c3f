//! How much a report shows, and the order in which details are dropped to fit a size limit.

#[derive(Clone, Copy)]
pub struct Detail {
    /// Entries in the folded lists: reasons, drift, deferred units.
    pub minor_details: usize,
    /// Names in one list of units.
    pub names: usize,
    pub value_chars: usize,
    /// Lines under one changed resource.
    pub edits: usize,
    /// Resources in one group.
    pub changes: usize,
    pub groups: usize,
    pub outliers: usize,
    /// Units whose own values are listed under a group.
    pub variants: usize,
    pub error_lines: usize,
    pub errors: usize,
    pub dangers: usize,
    /// Whether the report says what merging the change allows.
    pub is_for_reviewers: bool,
    /// What has been left out so far, in the words of the report's footer.
    pub shed: &'static str,
}

type Cut = (&'static str, fn(&mut Detail));

/// The steps by which a report shrinks, least important first. After the last, every list is short, so any report fits.
const CUTS: [Cut; 12] = [
    ("long values and lists", |detail| {
        detail.minor_details = 30;
        detail.names = 250;
        detail.value_chars = 200;
        detail.edits = 40;
        detail.changes = 300;
    }),
    ("long values and lists", |detail| {
        detail.minor_details = 8;
        detail.names = 40;
        detail.value_chars = 120;
        detail.edits = 20;
    }),
    ("reasons and some attributes", |detail| {
        detail.minor_details = 0;
        detail.names = 10;
        detail.edits = 8;
        detail.changes = 100;
        detail.error_lines = 30;
    }),
    ("reasons, attributes and the smaller groups", |detail| {
        detail.groups = 100;
        detail.variants = 200;
        detail.edits = 4;
    }),
    ("reasons, attributes and the smaller groups", |detail| {
        detail.groups = 40;
        detail.outliers = 100;
        detail.variants = 50;
        detail.changes = 40;
    }),
    ("reasons, attributes and the smaller groups", |detail| {
        detail.groups = 12;
        detail.outliers = 40;
        detail.variants = 5;
        detail.changes = 20;
        detail.value_chars = 80;
    }),
    (
        "most changes, apart from deletes and replacements",
        |detail| {
            detail.groups = 4;
            detail.outliers = 10;
            detail.changes = 8;
            detail.edits = 2;
            detail.names = 5;
            detail.errors = 30;
        },
    ),
    (
        "all changes, apart from deletes and replacements",
        |detail| {
            detail.groups = 0;
            detail.outliers = 0;
            detail.names = 2;
            detail.errors = 5;
            detail.error_lines = 8;
        },
    ),
    (
        "all changes, apart from the first deletes and replacements",
        |detail| {
            detail.dangers = 500;
            detail.names = 1;
            detail.errors = 3;
            detail.error_lines = 4;
        },
    ),
    (
        "all changes, apart from the first deletes and replacements",
        |detail| detail.dangers = 250,
    ),
    (
        "all changes, apart from the first deletes and replacements",
        |detail| detail.dangers = 60,
    ),
    (
        "all changes, apart from the first deletes and replacements",
        |detail| {
            detail.dangers = 3;
            detail.errors = 1;
            detail.error_lines = 1;
        },
    ),
];

impl Detail {
    const ALL: usize = usize::MAX;
    pub const EVERYTHING: Self = Self {
        minor_details: Self::ALL,
        names: Self::ALL,
        value_chars: 20_000,
        edits: Self::ALL,
        changes: Self::ALL,
        groups: Self::ALL,
        outliers: Self::ALL,
        variants: Self::ALL,
        error_lines: 200,
        is_for_reviewers: true,
        errors: Self::ALL,
        dangers: Self::ALL,
        shed: "",
    };
    /// A comment is for reading, so even one that has room does not list thousands of names.
    pub const READABLE: Self = Self {
        minor_details: 30,
        names: 250,
        value_chars: 1000,
        ..Self::EVERYTHING
    };
    /// Lists are short at a terminal, where each unit has had a line of progress already.
    pub const TERMINAL: Self = Self {
        is_for_reviewers: false,
        minor_details: 12,
        names: 12,
        ..Self::EVERYTHING
    };

    /// This level of detail, then the level after each of `CUTS` in turn.
    pub fn and_less(self) -> impl Iterator<Item = Self> {
        let mut levels = vec![self];
        let mut detail = self;
        for (shed, cut) in CUTS {
            cut(&mut detail);
            detail.shed = shed;
            levels.push(detail);
        }
        levels.into_iter()
    }
}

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
    /// Whether it says what merging the change allows.
    pub is_for_reviewers: bool,
    /// What has been left out so far, in the words of the report's footer.
    pub shed: &'static str,
}

type Cut = (&'static str, fn(&mut Detail));

/// The steps by which a report shrinks, least important first. After the last, every list is short, so any report fits.
const CUTS: [Cut; 12] = [
    ("long values and lists", |d| {
        [d.minor_details, d.names, d.value_chars, d.edits, d.changes] = [30, 250, 200, 40, 300]
    }),
    ("long values and lists", |d| [d.minor_details, d.names, d.value_chars, d.edits] = [8, 40, 120, 20]),
    ("reasons and some attributes", |d| {
        [d.minor_details, d.names, d.edits, d.changes, d.error_lines] = [0, 10, 8, 100, 30]
    }),
    ("reasons, attributes and the smaller groups", |d| [d.groups, d.variants, d.edits] = [100, 200, 4]),
    ("reasons, attributes and the smaller groups", |d| {
        [d.groups, d.outliers, d.variants, d.changes] = [40, 100, 50, 40]
    }),
    ("reasons, attributes and the smaller groups", |d| {
        [d.groups, d.outliers, d.variants, d.changes, d.value_chars] = [12, 40, 5, 20, 80]
    }),
    ("most changes, apart from deletes and replacements", |d| {
        [d.groups, d.outliers, d.changes, d.edits, d.names, d.errors] = [4, 10, 8, 2, 5, 30]
    }),
    ("all changes, apart from deletes and replacements", |d| {
        [d.groups, d.outliers, d.names, d.errors, d.error_lines] = [0, 0, 2, 5, 8]
    }),
    ("all changes, apart from the first deletes and replacements", |d| {
        [d.dangers, d.names, d.errors, d.error_lines] = [500, 1, 3, 4]
    }),
    ("all changes, apart from the first deletes and replacements", |d| d.dangers = 250),
    ("all changes, apart from the first deletes and replacements", |d| d.dangers = 60),
    ("all changes, apart from the first deletes and replacements", |d| {
        [d.dangers, d.errors, d.error_lines] = [3, 1, 1]
    }),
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
    pub const READABLE: Self = Self { minor_details: 30, names: 250, value_chars: 1000, ..Self::EVERYTHING };
    /// Lists are short at a terminal, where each unit has had a line of progress already.
    pub const TERMINAL: Self = Self { is_for_reviewers: false, minor_details: 12, names: 12, ..Self::EVERYTHING };

    /// This level of detail, then the level after each of `CUTS` in turn.
    pub fn and_less(self) -> impl Iterator<Item = Self> {
        let less = CUTS.iter().scan(self, |detail, (shed, cut)| {
            cut(detail);
            detail.shed = shed;
            Some(*detail)
        });
        std::iter::once(self).chain(less)
    }
}

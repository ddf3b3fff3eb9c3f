//! A plan that is safe to show: sensitive values are removed before a `Plan` is built.

use globset::GlobMatcher;

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// Resources, then outputs.
    pub changes: Vec<Change>,
    /// What was changed outside Terraform.
    pub drift: Vec<Change>,
    pub failed_checks: Vec<FailedCheck>,
    pub errored: bool,
    /// The plan creates resources, and the state has none.
    pub starts_from_nothing: bool,
    /// The tool deferred some changes to a later plan.
    pub incomplete: bool,
    /// Where one state holds many clusters, their instance keys.
    pub members: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Change {
    pub action: ChangeAction,
    pub address: String,
    /// The resource's type. `None` for an output.
    pub kind: Option<String>,
    pub imported: bool,
    pub moved_from: Option<String>,
    /// An old object left over from a replacement.
    pub deposed: bool,
    /// The tool's `action_reason`.
    pub reason: Option<String>,
    pub forced_by: Vec<String>,
    pub edits: Vec<AttributeEdit>,
}

/// Ordered from the most dangerous to the least.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum ChangeAction {
    Delete,
    /// An action that this version of fleetrun does not know.
    Unknown(String),
    Replace,
    CreateThenDelete,
    ForgetAndCreate,
    Forget,
    Update,
    Create,
    /// Runs an `action` block.
    Invoke,
    /// Only imported or moved.
    Keep,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AttributeEdit {
    pub path: String,
    pub delta: Delta,
    pub forces_replacement: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Delta {
    Value(Shown, Shown),
    /// A multi-line diff. Each line has `+`, `-`, or a space for context.
    Lines(Vec<(char, String)>),
    /// Known after apply.
    Unknown,
    /// Only in a report's group of units: the value differs from one unit to the next.
    Varies,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Shown {
    Absent,
    Sensitive,
    Hidden,
    /// A number, a bool, or an empty list or map.
    Literal(String),
    Text(String),
    List(Vec<Shown>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FailedCheck {
    pub address: String,
    pub message: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub create: usize,
    pub update: usize,
    pub replace: usize,
    pub delete: usize,
    pub import: usize,
    pub moved: usize,
    pub forget: usize,
    pub invoke: usize,
    pub outputs: usize,
    pub unknown: usize,
}

/// Which values the user never wants shown.
#[derive(Clone, Default)]
pub struct Hiding {
    pub attributes: Vec<GlobMatcher>,
    pub all: bool,
}

impl Counts {
    pub fn of<'a>(changes: impl IntoIterator<Item = &'a Change>) -> Self {
        let mut counts = Self::default();
        for change in changes {
            counts.import += usize::from(change.imported);
            counts.moved += usize::from(change.moved_from.is_some());
            counts.forget += usize::from(change.action == ChangeAction::ForgetAndCreate);
            if change.kind.is_none() {
                counts.outputs += 1;
                continue;
            }
            match change.action {
                ChangeAction::Create | ChangeAction::ForgetAndCreate => counts.create += 1,
                ChangeAction::Update => counts.update += 1,
                ChangeAction::Replace | ChangeAction::CreateThenDelete => counts.replace += 1,
                ChangeAction::Delete => counts.delete += 1,
                ChangeAction::Forget => counts.forget += 1,
                ChangeAction::Invoke => counts.invoke += 1,
                ChangeAction::Unknown(_) => counts.unknown += 1,
                ChangeAction::Keep => {}
            }
        }
        counts
    }
}

impl ChangeAction {
    pub fn verb(&self) -> &'static str {
        match self {
            Self::Delete => "delete",
            Self::Unknown(_) => "unknown action on",
            Self::Replace | Self::CreateThenDelete => "replace",
            Self::ForgetAndCreate => "forget and create",
            Self::Forget => "forget",
            Self::Update => "update",
            Self::Create => "create",
            Self::Invoke => "invoke",
            Self::Keep => "import or move",
        }
    }

    pub fn destroys(&self) -> bool {
        *self <= Self::CreateThenDelete
    }
}

impl Change {
    /// Whether the change may destroy a resource, as opposed to a data source or an output.
    pub fn is_dangerous(&self) -> bool {
        let is_data = self
            .kind
            .as_ref()
            .is_some_and(|kind| kind.starts_with("data."));
        self.kind.is_some() && !is_data && self.action.destroys()
    }

    /// Whether the resource is replaced because an attribute holds the absolute path of its folder, and the tool now
    /// runs in a different copy of that folder.
    pub fn is_replaced_for_its_path(&self) -> bool {
        self.is_dangerous()
            && self
                .edits
                .iter()
                .any(AttributeEdit::forces_replacement_for_a_working_folder)
    }

    /// Visits every text that came from the plan, apart from addresses.
    pub fn rewrite(&mut self, rewrite: &mut impl FnMut(&mut String)) {
        for path in &mut self.forced_by {
            rewrite(path);
        }
        for edit in &mut self.edits {
            edit.rewrite(rewrite);
        }
    }
}

/// The path in the checkout that a working folder's path ends with. `None` for a path outside the working folders.
fn path_in_checkout(path: &str) -> Option<&str> {
    let (_, below_work) = path.split_once("/.fleetrun/work/")?;
    let (_, in_checkout) = below_work.split_once('/')?;
    Some(in_checkout)
}

impl AttributeEdit {
    /// Whether the edit forces a replacement, and its new value is only the old path in another working folder.
    fn forces_replacement_for_a_working_folder(&self) -> bool {
        let Delta::Value(Shown::Text(before), Shown::Text(after)) = &self.delta else {
            return false;
        };
        let Some(after) = path_in_checkout(after) else {
            return false;
        };
        let before = path_in_checkout(before).unwrap_or(before);
        self.forces_replacement && before.ends_with(after)
    }

    pub fn rewrite(&mut self, rewrite: &mut impl FnMut(&mut String)) {
        rewrite(&mut self.path);
        match &mut self.delta {
            Delta::Value(before, after) => {
                before.rewrite(rewrite);
                after.rewrite(rewrite);
            }
            Delta::Lines(lines) => {
                for (_, line) in lines {
                    rewrite(line);
                }
            }
            Delta::Unknown | Delta::Varies => {}
        }
    }
}

impl Shown {
    fn rewrite(&mut self, rewrite: &mut impl FnMut(&mut String)) {
        match self {
            Self::Text(text) | Self::Literal(text) => rewrite(text),
            Self::List(items) => {
                for item in items {
                    item.rewrite(rewrite);
                }
            }
            Self::Absent | Self::Sensitive | Self::Hidden => {}
        }
    }
}

impl Hiding {
    pub fn hides(&self, kind: &str, path: &[String]) -> bool {
        self.all || self.names(kind, path)
    }

    /// Whether a pattern matches one key of the path, or its start, with or without the resource's type.
    pub fn names(&self, kind: &str, path: &[String]) -> bool {
        if self.attributes.is_empty() {
            return false;
        }
        let matches = |text: &str| self.attributes.iter().any(|glob| glob.is_match(text));
        let keys = || {
            path.iter()
                .map(String::as_str)
                .filter(|key| key.parse::<usize>().is_err())
        };
        if keys().any(matches) {
            return true;
        }
        let mut starts =
            (1..=keys().count()).map(|length| itertools::join(keys().take(length), "."));
        starts.any(|start| matches(&start) || matches(&format!("{kind}.{start}")))
    }
}

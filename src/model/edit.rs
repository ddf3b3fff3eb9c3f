//! An edit is one thing that a commit does to a unit: it gives a subject a value.

use serde::{Deserialize, Serialize};

use super::{
    digest::Digest,
    id::{CommitId, CommitNumber, PullNumber},
};

/// What an edit gives a value to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    /// A path in a cluster's doc, or in the file of a stage with `each`.
    Setting(Vec<String>),
    /// A key of fleetrun.yaml, as a unit's `settings` have it.
    Config(Vec<String>),
    File(String),
    /// An argument in a file that only one wave reads, such as `inputs.version`. It links the copies of that file.
    Argument(String),
    /// A `moved`, `removed` or `import` block.
    Block(String),
    /// An `encryption` block with a fallback.
    Fallback(String),
    /// Whether the unit exists.
    Presence,
    /// All that this commit changes, where that cannot be told apart.
    Commit(CommitNumber),
    /// An apply that no commit asked for.
    Request,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ShortHash(#[serde(with = "hex")] [u8; 8]);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct EditValue {
    pub hash: ShortHash,
    /// `None` for a file's content, and for a value that may be secret.
    pub shown: Option<String>,
}

/// How one subject differs for one unit between two commits.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ValueChange {
    pub subject: Subject,
    pub before: EditValue,
    pub after: EditValue,
}

/// An edit as messages name it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EditName {
    pub subject: Subject,
    pub value: Option<String>,
    /// The edit takes its subject away.
    pub is_a_removal: bool,
    /// `None` if the edit is not committed.
    pub commit: Option<CommitId>,
    pub pull: Option<PullNumber>,
}

impl ShortHash {
    pub const ABSENT: Self = Self([0; 8]);
    pub const PRESENT: Self = Self([1; 8]);
    /// For a `Subject::Block` that has gone along with the change that it was for.
    pub const OBSOLETE: Self = Self([2; 8]);

    pub fn of(digest: Digest) -> Self {
        Self(std::array::from_fn(|position| digest.as_ref()[position]))
    }
}

impl From<ShortHash> for EditValue {
    fn from(hash: ShortHash) -> Self {
        Self { hash, shown: None }
    }
}

impl Subject {
    /// Whether it tells the tool how to get from an old state to a new one, and is deleted once that is done.
    pub fn is_a_migration(&self) -> bool {
        matches!(self, Self::Block(_) | Self::Fallback(_))
    }

    /// The ledger stores this hash, so the names here must not change.
    pub fn hash(&self) -> ShortHash {
        let text = match self {
            Self::Setting(path) => format!("setting {}", path.join("\n")),
            Self::Config(path) => format!("config {}", path.join("\n")),
            Self::File(path) => format!("file {path}"),
            Self::Argument(name) => format!("argument {name}"),
            Self::Block(name) => format!("block {name}"),
            Self::Fallback(name) => format!("fallback {name}"),
            Self::Presence => "presence".to_owned(),
            Self::Commit(number) => format!("commit {}", number.0),
            Self::Request => "request".to_owned(),
        };
        ShortHash::of(Digest::of(text))
    }
}

impl ValueChange {
    pub fn appears(subject: Subject) -> Self {
        Self {
            subject,
            before: ShortHash::ABSENT.into(),
            after: ShortHash::PRESENT.into(),
        }
    }

    pub fn disappears(subject: Subject) -> Self {
        Self {
            subject,
            before: ShortHash::PRESENT.into(),
            after: ShortHash::ABSENT.into(),
        }
    }
}

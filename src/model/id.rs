//! Names that must not be mixed up.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

macro_rules! name {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn new(text: impl Into<Arc<str>>) -> Self {
                Self(text.into())
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }
    };
}

name!(
    /// One state: `prod/eastus/aks-01:cluster`, `fleet`, or a stack's folder.
    UnitId
);
name!(
    /// A cluster's folder below the fixed part of `clusters.path`.
    ClusterId
);
name!(
    /// A key of `stages`.
    StageName
);
name!(
    /// A commit's full hash.
    CommitId
);

name!(
    /// What tells one Terraform state from another.
    Lineage
);

name!(
    /// One matrix job: its level, and its number within the level.
    PlanJobId
);

name!(
    /// Keeps the comments and artifacts of several projects in one repository apart.
    ProjectKey
);
name!(
    /// What a person names to accept the plans that one wave held.
    HeldId
);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PullNumber(pub u64);

/// Numbers the reservations, health checks and requests of a ledger. A later one has a higher number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ReservationId(pub u64);

impl ReservationId {
    /// Stands for an apply that has no number: one by an earlier release, or a `recover`.
    pub const EARLIER_RUN: Self = Self(0);

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

/// Numbers the commits that a ledger has seen, from 1. A newer one has a higher number.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct CommitNumber(pub u64);

impl CommitNumber {
    /// Before every commit. It also stands for work that no commit brought, such as `apply --all`.
    pub const NONE: Self = Self(0);
    /// After every commit.
    pub const LAST: Self = Self(u64::MAX);

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

/// Orders the runs of one workflow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunId {
    pub run: u64,
    pub attempt: u64,
}

/// A variable of the repository, or of one of its environments.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GitHubVariable {
    /// In upper case, as GitHub stores it.
    pub name: String,
    pub environment: Option<String>,
}

impl GitHubVariable {
    pub fn new(name: &str, environment: Option<String>) -> Result<Self, String> {
        let name = name.to_uppercase();
        if !super::text::is_word(&name) || name.starts_with("GITHUB_") {
            return Err(format!("GitHub takes no variable called `{name}`"));
        }
        Ok(Self { name, environment })
    }
}

impl fmt::Display for GitHubVariable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        if let Some(environment) = &self.environment {
            write!(f, " in {environment}")?;
        }
        Ok(())
    }
}

impl UnitId {
    pub fn of_stage(cluster: Option<&ClusterId>, stage: &StageName) -> Self {
        match cluster {
            Some(cluster) => Self::new(format!("{cluster}:{stage}")),
            None => Self::new(stage.as_str()),
        }
    }
}

impl fmt::Display for PullNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl ProjectKey {
    /// The form of the key that artifacts' names have.
    pub fn short(&self) -> &str {
        self.as_str().get(..8).unwrap_or(self.as_str())
    }
}

impl CommitId {
    pub fn short(&self) -> &str {
        self.as_str().get(..7).unwrap_or(self.as_str())
    }
}

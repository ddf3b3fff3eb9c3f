//! Makes the commit for a hotfix or a rollback: some changes of main, picked onto an older commit.

use anyhow::{Result, bail};
use itertools::Itertools;

use super::remote::Remote;
use crate::model::id::CommitId;

/// What one merge has changed.
pub struct CommitRange {
    pub before: CommitId,
    pub after: CommitId,
}

pub enum PickResult {
    At(CommitId),
    /// With the files that git cannot merge.
    Conflict(Vec<String>),
}

/// The ref that keeps a picked commit in the checkout which made it.
pub fn reference(commit: &CommitId) -> String {
    format!("refs/fleetrun/picks/{commit}")
}

impl Remote {
    /// The result is the same commit on every machine. This needs no history, and leaves the working tree alone.
    pub fn pick(&self, base: &CommitId, changes: &[CommitRange]) -> Result<PickResult> {
        let mut tree = self.tree_of(base)?;
        for CommitRange { before, after } in changes {
            // `merge-tree` takes a merge base only from git 2.40 on, so both sides are given it as their parent.
            let common = self.write_commit(&self.tree_of(before)?, &[], "Before")?;
            let ours = self.write_commit(&tree, &[&common], "Base")?;
            let theirs = self.write_commit(&self.tree_of(after)?, &[&common], "After")?;
            let arguments = [
                "merge-tree",
                "--write-tree",
                "--name-only",
                "--no-messages",
                "-z",
                ours.as_str(),
                theirs.as_str(),
            ];
            let output = self.run(&self.top, &arguments, b"")?;
            let printed = String::from_utf8_lossy(&output.stdout);
            let mut fields = printed.split_terminator('\0').map(str::to_owned);
            match (output.status.code(), fields.next()) {
                (Some(0), Some(merged)) => tree = merged,
                (Some(1), Some(_)) => return Ok(PickResult::Conflict(fields.collect())),
                _ => bail!(
                    "git cannot merge: {}",
                    String::from_utf8_lossy(&output.stderr).trim()
                ),
            }
        }
        let picked = changes.iter().map(|change| change.after.short()).join(", ");
        let commit = self.write_commit(
            &tree,
            &[base],
            &format!("Pick {picked} onto {}", base.short()),
        )?;
        self.git(
            &self.top,
            &["update-ref", &reference(&commit), commit.as_str()],
            b"",
        )?;
        Ok(PickResult::At(commit))
    }

    pub fn has_picked(&self, commit: &CommitId) -> bool {
        self.git(
            &self.top,
            &["rev-parse", "--quiet", "--verify", &reference(commit)],
            b"",
        )
        .is_ok()
    }

    pub fn changes_any(&self, change: &CommitRange, files: &[String]) -> Result<bool> {
        let arguments = [
            "diff-tree",
            "-r",
            "--name-only",
            "-z",
            change.before.as_str(),
            change.after.as_str(),
        ];
        let changed = self.git(&self.top, &arguments, b"")?;
        Ok(changed
            .split('\0')
            .any(|file| files.iter().any(|wanted| wanted == file)))
    }

    fn tree_of(&self, commit: &CommitId) -> Result<String> {
        self.git(
            &self.top,
            &["rev-parse", "--verify", &format!("{commit}^{{tree}}")],
            b"",
        )
    }
}

//! The ledger's branch as this checkout last saw it, for when origin is out of reach.
//!
//! It is a bare repository, which then stands in for origin. What is written to it meanwhile is unsent: its branch is
//! ahead of the commit that was last seen on origin.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::{
    model::{id::CommitId, time::Moment},
    system::{clock, git::remote::Remote, scratch},
};

pub const SEEN_REF: &str = "refs/seen";
/// This file holds the time at which origin was last reached, in seconds since 1970.
const SEEN_AT_FILE: &str = "seen-at";

#[derive(Clone)]
pub struct LastCopy {
    remote: Remote,
    home: PathBuf,
    pub folder: PathBuf,
    /// The branch, in full.
    pub branch_ref: String,
}

impl LastCopy {
    /// `home` is the folder of fleetrun.yaml.
    pub fn new(remote: &Remote, home: &Path, branch: &str) -> Self {
        Self {
            remote: remote.clone(),
            home: home.to_owned(),
            folder: home.join(".fleetrun/origin-ledger.git"),
            branch_ref: format!("refs/heads/{branch}"),
        }
    }

    fn git(&self, arguments: &[&str], input: &str) -> Result<String> {
        let folder = format!("--git-dir={}", self.folder.display());
        self.remote.git(
            &self.remote.top,
            &[&[folder.as_str()], arguments].concat(),
            input.as_bytes(),
        )
    }

    fn commit_of(&self, name: &str) -> Option<CommitId> {
        if !self.folder.exists() {
            return None;
        }
        self.git(&["rev-parse", "--quiet", "--verify", name], "")
            .ok()
            .map(CommitId::new)
    }

    pub fn exists(&self) -> bool {
        self.commit_of(&self.branch_ref).is_some()
    }

    pub fn has_unsent_commits(&self) -> bool {
        self.commit_of(&self.branch_ref) != self.commit_of(SEEN_REF)
    }

    /// `None` if origin's ledger has never been seen.
    pub fn seen_at(&self) -> Option<Moment> {
        fs::read_to_string(self.folder.join(SEEN_AT_FILE))
            .ok()?
            .parse()
            .ok()
            .map(Moment)
    }

    pub fn create(&self) -> Result<()> {
        if !self.folder.join("HEAD").exists() {
            scratch::in_project(&self.home)?;
            self.git(&["init", "--quiet", "--bare"], "")?;
        }
        Ok(())
    }

    /// Keeps `tip`, which the repository at `source` has as `source_ref`. Commits that are unsent are never replaced.
    pub fn keep(
        &self,
        source: &Path,
        source_ref: &str,
        tip: &CommitId,
        seen_at: Moment,
    ) -> Result<()> {
        self.create()?;
        let seen = self.commit_of(SEEN_REF);
        if seen.as_ref() != Some(tip) {
            let source = source.to_string_lossy();
            self.git(
                &[
                    "fetch",
                    "--quiet",
                    "--no-tags",
                    "--depth=1",
                    "--end-of-options",
                    &source,
                    source_ref,
                ],
                "",
            )?;
            let old = seen.as_ref().map_or("\"\"", CommitId::as_str);
            let updates = format!(
                "update {} {tip} {old}\nupdate {SEEN_REF} {tip} {old}\n",
                self.branch_ref
            );
            self.git(&["update-ref", "--stdin"], &updates)?;
        }
        Ok(fs::write(
            self.folder.join(SEEN_AT_FILE),
            seen_at.0.to_string(),
        )?)
    }

    /// An ordinary clone has the branch too, as of its last `git fetch`.
    pub fn start_from_the_clone(&self) -> Result<()> {
        let tracking = self
            .branch_ref
            .replace("refs/heads/", "refs/remotes/origin/");
        let found = self.remote.git(
            &self.remote.top,
            &["log", "-1", "--format=%H %ct", &tracking, "--"],
            b"",
        )?;
        let (tip, written_at) = found.split_once(' ').context("git names no commit")?;
        self.keep(
            &self.remote.top,
            &tracking,
            &CommitId::new(tip),
            Moment(written_at.parse()?).min(clock::now()),
        )
    }

    /// Call this once origin has the commits up to `sent`.
    pub fn mark_as_sent(&self, sent: &CommitId) -> Result<()> {
        self.git(&["update-ref", SEEN_REF, sent.as_str()], "")?;
        Ok(())
    }

    pub fn remove(&self) -> Result<()> {
        fs::remove_dir_all(&self.folder)
            .with_context(|| format!("cannot remove {}", self.folder.display()))
    }
}

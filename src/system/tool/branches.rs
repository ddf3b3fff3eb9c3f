//! A module on a branch is one commit for all the units of a run, even if the branch moves in the meantime.

use std::{ffi::OsString, fs, path::Path};

use walkdir::WalkDir;

use super::{
    process::IfStuck,
    session::{Errors, Session},
};
use crate::model::outcome::Diagnostic;

impl Session<'_> {
    /// After `init`. Sets each clone of a branch to the commit that the run's first clone of that branch had.
    pub(super) async fn keep_to_first_commits(&self) -> Result<(), Errors> {
        let walks = [".terraform/modules", ".terragrunt-cache"]
            .map(|cache| WalkDir::new(self.folder.join(cache)));
        let clones: Vec<_> = walks
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| entry.file_name() == ".git")
            .filter_map(|entry| Some(entry.path().parent()?.to_owned()))
            .collect();
        for clone in clones {
            let head = fs::read_to_string(clone.join(".git/HEAD")).unwrap_or_default();
            let Some(branch) = head.trim().strip_prefix("ref: refs/heads/") else {
                continue;
            };
            let origin = self.git(&clone, &["config", "remote.origin.url"]).await;
            let commit = self.git(&clone, &["rev-parse", "HEAD"]).await;
            let Some((origin, commit)) = origin.zip(commit) else {
                continue;
            };
            let first = self
                .tools
                .fetched
                .branches
                .get(format!("{origin} {branch}"), || commit.clone());
            if first != commit
                && self
                    .git(&clone, &["reset", "--hard", &first])
                    .await
                    .is_none()
            {
                return Err(vec![Diagnostic::new(
                    format!("the branch `{branch}` of a module has moved during this run"),
                    "fix: run again; or pin the module to a tag",
                )]);
            }
        }
        Ok(())
    }

    async fn git(&self, clone: &Path, arguments: &[&str]) -> Option<String> {
        let words: Vec<OsString> = ["git", "--git-dir=.git", "--work-tree=."]
            .iter()
            .chain(arguments)
            .map(Into::into)
            .collect();
        let finished = self
            .finish(self.command(&words, clone), IfStuck::Kill, |_, _| {})
            .await
            .ok()?;
        finished.success.then(|| finished.stdout.trim().to_owned())
    }
}

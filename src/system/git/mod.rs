//! Reads commits and the working tree as [`Tree`]s.

pub mod copy;
mod filters;
pub mod picks;
pub mod remote;
mod source;
mod worktree;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use gix::{bstr::ByteSlice, object::tree::EntryKind};
use itertools::Itertools;
use walkdir::WalkDir;

use self::{remote::Remote, source::GitFiles};
use crate::{
    model::{
        change_name,
        id::{CommitId, PullNumber},
        path::RepoPath,
    },
    repo::tree::{BlobId, FileKind, Tree, TreeEntry},
};

/// Folders that tools fill. They are never input, whether or not git ignores them.
const SCRATCH: [&str; 4] = [".git", ".fleetrun", ".terraform", ".terragrunt-cache"];

/// A git repository, or a plain folder that has a working tree and no history.
#[derive(Clone)]
pub struct Repository {
    top: PathBuf,
    git: Option<gix::ThreadSafeRepository>,
    pub remote: Remote,
}

impl Repository {
    pub fn open(top: &Path) -> Result<Self> {
        Self::with(Remote {
            top: top.to_owned(),
            login: None,
        })
    }

    /// Opens the repository again, so that it sees what has been fetched since.
    pub fn reopen(&self) -> Result<Self> {
        Self::with(self.remote.clone())
    }

    fn with(remote: Remote) -> Result<Self> {
        let top = remote.top.clone();
        let git = if top.join(".git").exists() {
            Some(open_git(&remote)?.into_sync())
        } else {
            None
        };
        Ok(Self { top, git, remote })
    }

    fn submodule(&self, path: &RepoPath) -> Result<Self> {
        Self::with(Remote {
            top: self.top.join(path.as_str()),
            ..self.remote.clone()
        })
    }

    pub fn top(&self) -> &Path {
        &self.top
    }

    fn history(&self) -> Result<gix::Repository> {
        let git = self
            .git
            .as_ref()
            .map(gix::ThreadSafeRepository::to_thread_local);
        git.with_context(|| {
            format!(
                "{} is not in a git repository\n  fix: run `git init` and commit",
                self.top.display()
            )
        })
    }

    /// The name under which this person commits.
    pub fn user(&self) -> Option<String> {
        Some(self.history().ok()?.author()?.ok()?.name.to_string())
    }

    pub fn is_shallow(&self) -> bool {
        self.history()
            .is_ok_and(|git| git.is_shallow().unwrap_or(false))
    }

    pub fn has_edits(&self) -> bool {
        let Ok(git) = self.history() else {
            return false;
        };
        if has_reftable(&git) {
            self.clean_head().is_ok_and(|head| head.is_none())
        } else {
            git.is_dirty().unwrap_or(true)
        }
    }

    pub fn head(&self) -> Option<CommitId> {
        self.commit("HEAD").ok()
    }

    /// Origin's default branch, or else main or master if there is one, or else the branch that is checked out.
    pub fn default_branch(&self) -> String {
        let of_origin = self
            .remote
            .git(
                &self.top,
                &["symbolic-ref", "--short", "refs/remotes/origin/HEAD"],
                &[],
            )
            .ok();
        let usual = || {
            ["main", "master"]
                .into_iter()
                .find(|name| self.commit(name).is_ok())
                .map(str::to_owned)
        };
        let name = of_origin
            .or_else(usual)
            .or_else(|| self.branch())
            .unwrap_or("main".into());
        name.trim_start_matches("origin/")
            .trim_start_matches("refs/heads/")
            .to_owned()
    }

    /// The full name of the branch that is checked out.
    pub fn branch(&self) -> Option<String> {
        Some(
            self.git
                .as_ref()?
                .to_thread_local()
                .head_name()
                .ok()??
                .to_string(),
        )
    }

    pub fn commit(&self, revision: &str) -> Result<CommitId> {
        if revision.len() >= 7 && revision.bytes().all(|byte| byte == b'0') {
            bail!(
                "`{revision}` is no commit: git hosts send it for a new branch\n  fix: compare with the default branch"
            );
        }
        let git = self.history()?;
        let spec = format!("{revision}^{{commit}}");
        let id = if has_reftable(&git) {
            self.remote
                .git(
                    &self.top,
                    &["rev-parse", "--verify", "--end-of-options", &spec],
                    b"",
                )
                .ok()
        } else {
            git.rev_parse_single(spec.as_str())
                .ok()
                .map(|id| id.to_string())
        };
        if let Some(id) = id {
            return Ok(CommitId::new(id));
        }
        let fix = if self.is_shallow() {
            format!("{DEEPEN}; a branch is then called origin/NAME")
        } else {
            format!("check the name, or fetch it with `git fetch origin {ALL_BRANCHES}`")
        };
        bail!("the commit `{revision}` is not in this repository\n  fix: {fix}")
    }

    /// The parents that the commit records, even those that a shallow clone lacks.
    pub fn parents(&self, commit: &CommitId) -> Result<Vec<CommitId>> {
        let git = self.history()?;
        Ok(git
            .find_commit(object_id(commit)?)?
            .parent_ids()
            .map(|id| CommitId::new(id.to_string()))
            .collect())
    }

    /// Whether the commit has the committer or the title that GitHub gives to a merge.
    pub fn looks_merged_on_github(&self, commit: &CommitId) -> bool {
        let is_by_github = || {
            let git = self.history().ok()?;
            let commit = git.find_commit(object_id(commit).ok()?).ok()?;
            Some(commit.committer().ok()?.email == "noreply@github.com")
        };
        is_by_github().unwrap_or(false)
            || self.title_of(commit).is_ok_and(|(_, pull)| pull.is_some())
    }

    /// The commit's title, and the pull request that its message names.
    pub fn title_of(&self, commit: &CommitId) -> Result<(String, Option<PullNumber>)> {
        let git = self.history()?;
        let commit = git.find_commit(object_id(commit)?)?;
        Ok(change_name::title_in(&commit.message_raw()?.to_str_lossy()))
    }

    /// `commit` and its first-parent ancestors, up to and including the first that a shallow clone lacks.
    pub fn first_parents(&self, commit: &CommitId) -> impl Iterator<Item = CommitId> + use<'_> {
        std::iter::successors(Some(commit.clone()), |commit| {
            self.parents(commit).ok()?.into_iter().next()
        })
    }

    /// Whether the commit has a file or a folder at each of `paths`, or a link or a submodule on the way to it.
    pub fn has_all(&self, commit: &CommitId, paths: &[&RepoPath]) -> Result<bool> {
        let git = self.history()?;
        let top = git.find_commit(object_id(commit)?)?.tree()?;
        for path in paths {
            let mut folder = top.clone();
            for part in path.parts() {
                let Some(entry) = folder.find_entry(part) else {
                    return Ok(false);
                };
                if !entry.mode().is_tree() {
                    break;
                }
                folder = git.find_tree(entry.object_id())?;
            }
        }
        Ok(true)
    }

    pub fn descends(&self, commit: &CommitId, from: &CommitId) -> bool {
        self.merge_base(from, commit)
            .is_ok_and(|common| common == *from)
    }

    pub fn merge_base(&self, base: &CommitId, head: &CommitId) -> Result<CommitId> {
        let git = self.history()?;
        let found = git
            .merge_base(object_id(base)?, object_id(head)?)?
            .with_context(|| {
                let fix = if self.is_shallow() {
                    DEEPEN
                } else {
                    "name a base that this branch was cut from"
                };
                format!(
                    "{} and {} have no common ancestor here\n  fix: {fix}",
                    base.short(),
                    head.short()
                )
            })?;
        Ok(CommitId::new(found.to_string()))
    }

    /// The files whose content `commit` changes. `None` if it does anything else to its first parent, such as adding one.
    pub fn modified_files(&self, commit: &CommitId) -> Option<Vec<RepoPath>> {
        let git = self.history().ok()?;
        let commit = git.find_commit(object_id(commit).ok()?).ok()?;
        let parent = git.find_commit(commit.parent_ids().next()?).ok()?;
        let mut open = vec![(
            RepoPath::default(),
            parent.tree().ok()?,
            commit.tree().ok()?,
        )];
        let mut files = Vec::new();
        while let Some((folder, old, new)) = open.pop() {
            for pair in old.iter().zip_longest(new.iter()) {
                let (old, new) = pair.both()?;
                let (old, new) = old.ok().zip(new.ok())?;
                if old.filename() != new.filename() || old.mode() != new.mode() {
                    return None;
                }
                if old.oid() == new.oid() {
                    continue;
                }
                let path = folder.child(&new.filename().to_str_lossy());
                if new.mode().is_tree() {
                    open.push((
                        path,
                        git.find_tree(old.oid()).ok()?,
                        git.find_tree(new.oid()).ok()?,
                    ));
                } else {
                    files.push(path);
                }
            }
        }
        Some(files)
    }

    pub fn tree_at(&self, commit: &CommitId) -> Result<Tree> {
        let git = self.history()?;
        let listed = || {
            list(
                &git.find_commit(object_id(commit)?)?.tree()?,
                &RepoPath::default(),
            )
        };
        let entries = listed()
            .with_context(|| format!("cannot read commit {}\n  fix: {DEEPEN}", commit.short()))?;
        self.tree(entries, Some(commit.clone()))
    }

    fn tree(
        &self,
        mut entries: BTreeMap<RepoPath, TreeEntry>,
        commit: Option<CommitId>,
    ) -> Result<Tree> {
        entries.retain(|path, _| !is_scratch(path));
        let mut promised = Vec::new();
        if let Ok(git) = self.history() {
            filters::mark(&git, &mut entries).context("cannot read .gitattributes")?;
            if promisor(&git).is_some() {
                let blobs = entries
                    .iter()
                    .filter(|(_, entry)| entry.kind != FileKind::Submodule);
                promised
                    .extend(blobs.filter_map(|(path, entry)| Some((path.clone(), entry.stored?))));
            }
        }
        Ok(Tree::new(
            entries,
            commit,
            GitFiles::new(self.clone(), promised),
        ))
    }

    /// Fetches those of `blobs` that a partial clone does not have yet.
    fn fetch_missing(&self, git: &gix::Repository, mut blobs: BTreeSet<BlobId>) -> Result<()> {
        let Some(remote) = promisor(git) else {
            return Ok(());
        };
        blobs.retain(|id| !git.has_object(id));
        if blobs.is_empty() {
            Ok(())
        } else {
            self.remote.fetch_blobs(&remote, &blobs)
        }
    }
}

/// A shallow clone follows one branch, so `--unshallow` alone would not bring the base.
const DEEPEN: &str = "fetch the history with `git fetch --unshallow origin '+refs/heads/*:refs/remotes/origin/*'`, or set `fetch-depth: 0` on actions/checkout";
const ALL_BRANCHES: &str = "'+refs/heads/*:refs/remotes/origin/*'";

fn open_git(remote: &Remote) -> Result<gix::Repository> {
    let top = &remote.top;
    let opened = gix::open(top);
    if opened.is_err() {
        let object_format = remote.git(top, &["rev-parse", "--show-object-format"], b"");
        ensure!(
            !object_format.is_ok_and(|name| name == "sha256"),
            "the repository at {} names its objects by SHA-256, and fleetrun reads only SHA-1\n  fix: use a repository made with `git init --object-format=sha1`, as GitHub's are",
            top.display()
        );
    }
    opened.with_context(|| format!("cannot open the git repository at {}", top.display()))
}

fn is_scratch(path: &RepoPath) -> bool {
    path.parts().any(|part| SCRATCH.contains(&part))
}

fn without_scratch(walk: WalkDir) -> impl Iterator<Item = walkdir::Result<walkdir::DirEntry>> {
    walk.into_iter()
        .filter_entry(|entry| !SCRATCH.iter().any(|name| entry.file_name() == *name))
}

fn has_setting(git: &gix::Repository, key: &str, value: &str) -> bool {
    git.config_snapshot()
        .string(key)
        .is_some_and(|found| *found == value.as_bytes())
}

/// Whether refs are stored as a reftable. gix cannot read that, so the `git` program is used instead.
fn has_reftable(git: &gix::Repository) -> bool {
    has_setting(git, "extensions.refStorage", "reftable")
}

/// The remote that has what a partial clone lacks.
fn promisor(git: &gix::Repository) -> Option<String> {
    let promises = |name: &String| has_setting(git, &format!("remote.{name}.promisor"), "true");
    git.remote_names()
        .iter()
        .map(ToString::to_string)
        .find(promises)
}

/// The files of a git tree, with `folder` as the prefix of their paths.
fn list(tree: &gix::Tree<'_>, folder: &RepoPath) -> Result<BTreeMap<RepoPath, TreeEntry>> {
    let entries = tree
        .traverse()
        .breadthfirst
        .files()?
        .into_iter()
        .filter_map(|file| {
            let kind = match file.mode.kind() {
                EntryKind::Tree => return None,
                EntryKind::Link => FileKind::Link,
                EntryKind::Commit => FileKind::Submodule,
                EntryKind::Blob | EntryKind::BlobExecutable => FileKind::File,
            };
            let mut entry = TreeEntry::new(kind, Some(file.oid));
            entry.is_executable = file.mode.is_executable();
            Some((folder.child(&file.filepath.to_str_lossy()), entry))
        });
    Ok(entries.collect())
}

fn object_id(commit: &CommitId) -> Result<gix::ObjectId> {
    Ok(gix::ObjectId::from_hex(commit.as_str().as_bytes())?)
}

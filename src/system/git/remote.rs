//! Operations that need the `git` program, mainly those that talk to `origin`.

use std::{
    collections::BTreeSet,
    io::{Seek, Write},
    path::{Path, PathBuf},
    process::{Command, Output},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use secrecy::{ExposeSecret, SecretString};
use tracing::info;

use crate::{
    model::id::CommitId,
    repo::tree::BlobId,
    system::scratch::{self, Temporary},
};

#[derive(Clone)]
pub struct Remote {
    pub top: PathBuf,
    /// A server, and the token that is sent only to it. With `None`, the user's own git credentials are used.
    pub login: Option<(String, SecretString)>,
}

/// How much history to fetch.
#[derive(Clone, Copy)]
pub enum Depth {
    Commits(usize),
    Whole,
}

impl Remote {
    /// Returns what git prints. The token reaches git by environment, never as an argument.
    pub fn git(&self, folder: &Path, arguments: &[&str], input: &[u8]) -> Result<String> {
        let output = self.run(folder, arguments, input)?;
        ensure!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    /// For a command whose exit status is an answer.
    pub(super) fn run(&self, folder: &Path, arguments: &[&str], input: &[u8]) -> Result<Output> {
        let mut settings = vec![
            // A container runs as another user than the checkout's owner.
            ("safe.directory".to_owned(), "*".to_owned()),
            ("http.lowSpeedLimit".into(), "1".into()),
            ("http.lowSpeedTime".into(), "60".into()),
        ];
        if let Some((server, token)) = &self.login {
            let header = format!("http.{}/.extraheader", server.trim_end_matches('/'));
            let basic = STANDARD.encode(format!("x-access-token:{}", token.expose_secret()));
            // The empty value clears the header that actions/checkout may have set, since GitHub refuses two.
            settings.extend([
                (header.clone(), String::new()),
                (header, format!("AUTHORIZATION: basic {basic}")),
            ]);
        }
        let mut git = Command::new("git");
        git.current_dir(folder)
            .env("GIT_TERMINAL_PROMPT", "0")
            .env("GIT_CONFIG_COUNT", settings.len().to_string());
        for (number, (key, value)) in settings.iter().enumerate() {
            git.env(format!("GIT_CONFIG_KEY_{number}"), key)
                .env(format!("GIT_CONFIG_VALUE_{number}"), value);
        }
        let mut stdin = tempfile::tempfile()?;
        stdin.write_all(input)?;
        stdin.rewind()?;
        let start = Instant::now();
        let output = git
            .args(arguments)
            .stdin(stdin)
            .output()
            .context("cannot run git")?;
        info!(
            "git {}: {} after {:.2?}",
            arguments.join(" "),
            output.status,
            start.elapsed()
        );
        Ok(output)
    }

    pub fn fetch(&self, commits: &[&CommitId], depth: Depth) -> Result<()> {
        let depth = match depth {
            Depth::Commits(number) => format!("--depth={number}"),
            Depth::Whole => format!("--depth={}", i32::MAX),
        };
        let mut arguments = vec![
            "fetch",
            "--quiet",
            "--no-tags",
            &depth,
            "--end-of-options",
            "origin",
        ];
        arguments.extend(commits.iter().map(|commit| commit.as_str()));
        if let Err(error) = self.git(&self.top, &arguments, b"") {
            bail!(
                "cannot fetch a commit: {error}\n  fix: set `fetch-depth: 0` on actions/checkout"
            );
        }
        Ok(())
    }

    /// Fetches blobs into a partial clone, with the command that git itself uses for missing blobs.
    pub fn fetch_blobs(&self, remote: &str, blobs: &BTreeSet<BlobId>) -> Result<()> {
        let quietly = [
            "--quiet",
            "--no-tags",
            "--no-write-fetch-head",
            "--recurse-submodules=no",
        ];
        let fetch = [
            "-c",
            "fetch.negotiationAlgorithm=noop",
            "fetch",
            "--filter=blob:none",
            "--stdin",
        ];
        let wanted: String = blobs.iter().map(|id| format!("{id}\n")).collect();
        let arguments = [&fetch[..], &quietly, &["--end-of-options", remote]].concat();
        self.git(&self.top, &arguments, wanted.as_bytes())
            .context("cannot fetch it into this partial clone")?;
        Ok(())
    }

    /// `owner/name`, from the address of `origin`.
    pub fn name(&self) -> Option<String> {
        let address = self
            .git(&self.top, &["remote", "get-url", "origin"], b"")
            .ok()?;
        let mut parts = address
            .trim_end_matches('/')
            .trim_end_matches(".git")
            .rsplit(['/', ':']);
        let name = parts.next()?;
        let owner = parts.next()?;
        Some(format!("{owner}/{name}"))
    }

    /// `GH_HOST`, or the server of `origin` if its name says that it is a GitHub.
    pub fn github_host(&self) -> String {
        let address = self
            .git(&self.top, &["remote", "get-url", "origin"], b"")
            .unwrap_or_default();
        let is_a_github = |part: &&str| {
            part.ends_with(".ghe.com")
                || part.starts_with("github.") && !part.starts_with("github.com-")
        };
        let of_origin = address
            .split(['/', ':', '@'])
            .rev()
            .skip(2)
            .find(is_a_github);
        std::env::var("GH_HOST")
            .ok()
            .filter(|host| !host.is_empty())
            .unwrap_or_else(|| of_origin.unwrap_or("github.com").to_owned())
    }

    /// Where a branch of `origin` is now.
    pub fn tip(&self, branch: &str) -> Result<Option<CommitId>> {
        self.resolve(&format!("refs/heads/{branch}"))
    }

    /// As `tip`, for a command that can go on without origin, and so must not wait for a network that is silent.
    pub fn tip_within(&self, branch: &str, limit: Duration) -> Result<Option<CommitId>> {
        let (sender, receiver) = mpsc::channel();
        let remote = self.clone();
        let branch = branch.to_owned();
        thread::spawn(move || sender.send(remote.tip(&branch)));
        receiver
            .recv_timeout(limit)
            .with_context(|| format!("origin gave no answer in {} s", limit.as_secs()))?
    }

    pub fn has_an_origin(&self) -> bool {
        self.top.join(".git").exists()
            && self
                .git(&self.top, &["remote", "get-url", "origin"], b"")
                .is_ok()
    }

    /// Merges `head` into `base`, and checks the merge out. The merge is the same commit on every machine.
    pub fn check_out_merge(&self, base: &CommitId, head: &CommitId) -> Result<CommitId> {
        self.fetch(&[base, head], Depth::Whole)?;
        let git =
            |arguments: &[&str], input: &str| self.git(&self.top, arguments, input.as_bytes());
        let tree = git(
            &["merge-tree", "--write-tree", base.as_str(), head.as_str()],
            "",
        )
        .with_context(|| {
            format!(
                "cannot merge this pull request into {}\n  fix: resolve its conflicts, and push",
                base.short()
            )
        })?;
        let commit = self.write_commit(&tree, &[base, head], "Merge")?;
        git(&["checkout", "--quiet", "--detach", commit.as_str()], "")
            .context("cannot check out the new merge")?;
        Ok(commit)
    }

    /// The commit is the same on every machine.
    pub(super) fn write_commit(
        &self,
        tree: &str,
        parents: &[&CommitId],
        message: &str,
    ) -> Result<CommitId> {
        let signature = "fleetrun <> 0 +0000";
        let parents: String = parents
            .iter()
            .map(|parent| format!("parent {parent}\n"))
            .collect();
        let text = format!(
            "tree {tree}\n{parents}author {signature}\ncommitter {signature}\n\n{message}\n"
        );
        let arguments = ["hash-object", "-t", "commit", "-w", "--stdin"];
        self.git(&self.top, &arguments, text.as_bytes())
            .map(CommitId::new)
    }

    /// `name` is a ref of `origin`, in full.
    pub fn resolve(&self, name: &str) -> Result<Option<CommitId>> {
        self.resolve_in("origin", name)
    }

    pub fn resolve_in(&self, repository: &str, name: &str) -> Result<Option<CommitId>> {
        // A name alone is matched here, against all of the server's refs. GitHub has one for every pull request.
        let kinds = if name.starts_with("refs/heads/") {
            "--heads"
        } else {
            "--refs"
        };
        let listed = self
            .git(
                &self.top,
                &["ls-remote", kinds, "--end-of-options", repository, name],
                b"",
            )
            .context("cannot reach origin")?;
        Ok(listed
            .lines()
            .find_map(|line| line.strip_suffix(name)?.strip_suffix('\t'))
            .map(CommitId::new))
    }

    /// Whether a branch or tag of this clone still holds the commit.
    pub fn is_reachable(&self, commit: &CommitId) -> bool {
        let arguments = [
            "for-each-ref",
            "--count=1",
            &format!("--contains={commit}"),
            "refs/heads",
            "refs/remotes",
            "refs/tags",
        ];
        self.git(&self.top, &arguments, b"")
            .is_ok_and(|found| !found.is_empty())
    }

    pub fn empty_repository(&self) -> Result<Temporary> {
        let folder = scratch::temporary()?;
        self.git(folder.path(), &["init", "--quiet"], b"")?;
        Ok(folder)
    }
}

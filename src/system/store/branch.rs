//! The ledger in Actions: an orphan branch with a file for each unit. A push that is not forced is its
//! compare-and-swap.

use std::{io::Write, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};

use crate::{
    formats::v1::ledger::{
        TURNS_FILE, UNITS_FOLDER, file_of, read_record, read_turns, record_for_branch, unit_of, write_turns,
    },
    model::{id::CommitId, path::RepoPath},
    rollout::ledger::Ledger,
    system::{
        git::{Repository, remote::Remote},
        scratch::Temporary,
        secrets,
    },
};

const OWN_REF: &str = "refs/heads/ledger";
const ATTEMPTS: u64 = 12;

pub struct Branch {
    remote: Remote,
    pub name: String,
    address: String,
    /// The checkout is left as it is.
    scratch: Temporary,
}

impl Branch {
    pub fn open(remote: &Remote, name: String) -> Result<Self> {
        let address =
            remote.git(&remote.top, &["remote", "get-url", "origin"], b"").context("cannot find the ledger")?;
        secrets::learn(|scrubber| scrubber.add_password_in(&address));
        Ok(Self { remote: remote.clone(), name, address, scratch: remote.empty_repository()? })
    }

    /// From the checkout's folder, since `origin` may be a path from there.
    fn git(&self, arguments: &[&str], input: &[u8]) -> Result<String> {
        let own = format!("--git-dir={}/.git", self.scratch.path().display());
        self.remote.git(&self.remote.top, &[&[own.as_str()], arguments].concat(), input)
    }

    /// An absent branch is an empty ledger.
    pub fn read(&self) -> Result<Ledger> {
        Ok(self.fetch()?.1)
    }

    fn fetch(&self) -> Result<(Option<CommitId>, Ledger)> {
        if self.remote.tip(&self.name)?.is_none() {
            return Ok((None, Ledger::default()));
        }
        let refs = format!("+refs/heads/{}:refs/fetched", self.name);
        self.git(&["fetch", "--quiet", "--no-tags", "--depth=1", "--end-of-options", &self.address, &refs], b"")
            .with_context(|| format!("cannot fetch the branch {}", self.name))?;
        let repository = Repository::open(self.scratch.path())?;
        let tip = repository.commit("refs/fetched")?;
        let read = || {
            let tree = repository.tree_at(&tip)?;
            let turns = tree.bytes(&RepoPath::from_clean(TURNS_FILE)).context(TURNS_FILE)?;
            let ledger = read_turns(&turns).context(TURNS_FILE)?;
            let unit = |file: &RepoPath| anyhow::Ok((unit_of(file)?, read_record(&tree.bytes(file)?)?));
            let units = tree
                .under(&RepoPath::from_clean(UNITS_FOLDER))
                .map(|file| unit(file).with_context(|| file.to_string()));
            anyhow::Ok(Ledger { units: units.collect::<Result<_>>()?, ..ledger })
        };
        let ledger = read().map_err(|error| {
            anyhow!("cannot read the ledger on the branch {}: {error:#}\n  fix: upgrade fleetrun if the format is newer, or else revert the commit that damaged it", self.name)
        })?;
        Ok((Some(tip), ledger))
    }

    /// Runs `change` again on whatever another writer left, until its result is the one on the branch.
    /// `page` gives the README that GitHub shows there.
    pub fn update<T>(
        &self,
        message: &str,
        mut change: impl FnMut(&mut Ledger) -> Result<T>,
        page: impl Fn(&Ledger) -> Option<String>,
    ) -> Result<(Ledger, T)> {
        let mut attempt = 0;
        loop {
            let (tip, old) = self.fetch()?;
            let mut new = old.clone();
            let made = change(&mut new)?;
            if new == old {
                return Ok((new, made));
            }
            let commit = self.commit(message, tip.as_ref(), &old, &new, page(&new))?;
            let refs = format!("{OWN_REF}:refs/heads/{}", self.name);
            let Err(error) =
                self.git(&["push", "--quiet", "--no-verify", "--end-of-options", &self.address, &refs], b"")
            else {
                return Ok((new, made));
            };
            let now = self.remote.tip(&self.name)?;
            if now == Some(commit) {
                return Ok((new, made));
            }
            // With no rival, trying again helps only against a passing fault.
            attempt += if now == tip { ATTEMPTS / 3 } else { 1 };
            ensure!(
                attempt < ATTEMPTS,
                "cannot write the ledger to the branch {}: {error}\n  fix: grant the job `contents: write`, and let it through that branch's rules",
                self.name
            );
            let jitter = getrandom::u64().unwrap_or_default() % 200;
            std::thread::sleep(Duration::from_millis(attempt * (50 + jitter)));
        }
    }

    fn commit(
        &self,
        message: &str,
        parent: Option<&CommitId>,
        old: &Ledger,
        new: &Ledger,
        page: Option<String>,
    ) -> Result<CommitId> {
        let mut stream = Vec::new();
        writeln!(
            stream,
            "reset {OWN_REF}\ncommit {OWN_REF}\ncommitter fleetrun <> now\ndata {}\n{message}",
            message.len()
        )?;
        parent.iter().try_for_each(|parent| writeln!(stream, "from {parent}"))?;
        for id in old.units.keys().filter(|id| !new.units.contains_key(id)) {
            writeln!(stream, "D {}", file_of(id))?;
        }
        let mut put =
            |file: &str, text: String| writeln!(stream, "M 644 inline {file}\ndata {}\n{text}\n", text.len() + 1);
        put(TURNS_FILE, write_turns(new)?)?;
        for (id, record) in new.units.iter().filter(|(id, record)| old.units.get(id) != Some(record)) {
            put(&file_of(id), record_for_branch(record)?)?;
        }
        page.into_iter().try_for_each(|page| put("README.md", page))?;
        self.git(&["fast-import", "--quiet", "--force", "--date-format=now"], &stream)
            .context("cannot commit the ledger")?;
        Ok(CommitId::new(self.git(&["rev-parse", OWN_REF], b"")?))
    }
}

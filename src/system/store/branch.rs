//! The ledger in Actions: an orphan branch with a file for each unit. A push that is not forced is its
//! compare-and-swap.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    io::Write,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use tracing::info;

use super::{Entry, LedgerStore, last_copy::LastCopy};
use crate::{
    formats::{
        v2::{
            history,
            ledger::{file_of_pull, write_merge},
        },
        v3::ledger::{
            ROLLOUT_FILE, UNITS_FOLDER, file_of, read_branch, record_for_branch, write_rollout,
        },
    },
    model::id::CommitId,
    rollout::{
        history::HistoryEvent,
        ledger::{Event, Ledger},
    },
    system::{
        clock,
        git::{Repository, picks, remote::Remote},
        scratch::Temporary,
        secrets,
    },
};

/// The ref in the scratch repository on which the next commit is made.
const SCRATCH_REF: &str = "refs/heads/ledger";
const ATTEMPTS: u64 = 12;

pub struct Branch {
    remote: Remote,
    pub name: String,
    /// The repository that has the branch, and the branch's full name there.
    address: String,
    reference: String,
    /// False for the last copy, which lacks the commits of main.
    is_on_origin: bool,
    /// The copy is brought up to date when the `Branch` is dropped.
    copy: Option<LastCopy>,
    /// The repository to fetch into and commit in, so that the checkout is left as it is.
    scratch: Temporary,
    last_fetched: RefCell<FetchedBranch>,
}

/// The branch as it was fetched.
#[derive(Clone, Default)]
struct FetchedBranch {
    tip: Option<CommitId>,
    ledger: Ledger,
    /// The next commit must write every record anew.
    is_of_an_earlier_version: bool,
    last_history_file: u64,
}

impl Branch {
    pub fn open(remote: &Remote, name: String) -> Result<Self> {
        let address = remote
            .git(&remote.top, &["remote", "get-url", "origin"], b"")
            .context("cannot find the ledger")?;
        secrets::learn(|scrubber| scrubber.add_password_in(&address));
        let reference = format!("refs/heads/{name}");
        let mut branch = Self::at(remote, name, address, reference)?;
        branch.is_on_origin = true;
        Ok(branch)
    }

    /// The commit that `reference` names in the last copy.
    pub fn in_copy(
        remote: &Remote,
        name: String,
        copy: &LastCopy,
        reference: &str,
    ) -> Result<Self> {
        Self::at(
            remote,
            name,
            copy.folder.to_string_lossy().into_owned(),
            reference.to_owned(),
        )
    }

    fn at(remote: &Remote, name: String, address: String, reference: String) -> Result<Self> {
        let scratch = remote.empty_repository()?;
        Ok(Self {
            remote: remote.clone(),
            name,
            address,
            reference,
            is_on_origin: false,
            copy: None,
            scratch,
            last_fetched: RefCell::default(),
        })
    }

    pub fn keep_a_copy_in(&mut self, copy: LastCopy) {
        self.copy = Some(copy);
    }

    /// The tip as it was last read or written.
    pub fn last_tip(&self) -> Option<CommitId> {
        self.last_fetched.borrow().tip.clone()
    }

    fn tip(&self) -> Result<Option<CommitId>> {
        self.remote.resolve_in(&self.address, &self.reference)
    }

    /// Runs git on the scratch repository, but from the checkout's folder, since `origin` may be a path from there.
    fn git(&self, arguments: &[&str], input: &[u8]) -> Result<String> {
        let git_dir = format!("--git-dir={}/.git", self.scratch.path().display());
        self.remote.git(
            &self.remote.top,
            &[&[git_dir.as_str()], arguments].concat(),
            input,
        )
    }

    /// An absent branch is an empty ledger.
    pub fn read(&self) -> Result<Ledger> {
        Ok(self.fetch()?.ledger)
    }

    /// Oldest first.
    pub fn history(&self) -> Result<Vec<HistoryEvent>> {
        let Some(tip) = self.fetch()?.tip else {
            return Ok(Vec::new());
        };
        let tree = Repository::open(self.scratch.path())?.tree_at(&tip)?;
        history::read_branch(&tree).map_err(|error| self.unreadable(&error))
    }

    fn unreadable(&self, error: &anyhow::Error) -> anyhow::Error {
        anyhow!(
            "cannot read the ledger on the branch {}: {error:#}\n  fix: upgrade fleetrun if the format is newer, or else revert the commit that damaged it",
            self.name
        )
    }

    fn fetch(&self) -> Result<FetchedBranch> {
        match self.tip()? {
            None => return Ok(FetchedBranch::default()),
            tip if tip == self.last_fetched.borrow().tip => {
                return Ok(self.last_fetched.borrow().clone());
            }
            Some(_) => {}
        }
        let refs = format!("+{}:refs/fetched", self.reference);
        self.git(
            &[
                "fetch",
                "--quiet",
                "--no-tags",
                "--depth=1",
                "--end-of-options",
                &self.address,
                &refs,
            ],
            b"",
        )
        .with_context(|| format!("cannot fetch the branch {}", self.name))?;
        let repository = Repository::open(self.scratch.path())?;
        let tip = repository.commit("refs/fetched")?;
        let tree = repository
            .tree_at(&tip)
            .map_err(|error| self.unreadable(&error))?;
        let (ledger, is_current) = read_branch(&tree).map_err(|error| self.unreadable(&error))?;
        let last_history_file = history::last_number(&tree);
        let fetched = FetchedBranch {
            tip: Some(tip),
            ledger,
            is_of_an_earlier_version: !is_current,
            last_history_file,
        };
        self.last_fetched.replace(fetched.clone());
        Ok(fetched)
    }

    /// Asks `decide` again about whatever another writer left, until its entry is on the branch. Returns the new ledger.
    fn append(
        &self,
        decide: &mut dyn FnMut(&Ledger) -> Result<Entry>,
        page: &StatusPage<'_>,
    ) -> Result<Ledger> {
        let mut attempt = 0;
        loop {
            let old = self.fetch()?;
            let mut entry = decide(&old.ledger)?;
            for (_, event) in &mut entry.events {
                if let Event::Unit(_, event, _) = event {
                    event.drop_consumed_values();
                }
            }
            let mut new = old.ledger.clone();
            entry.record_in(&mut new);
            let events = &entry.history;
            if new == old.ledger && events.is_empty() {
                return Ok(new);
            }
            // The page takes too long to make for each event of a unit.
            let page = if matches!(entry.events[..], [(_, Event::Unit(..))]) {
                None
            } else {
                page(&new)
            };
            let commit = self.commit(&entry.what, &old, &new, page, events)?;
            let refs = format!("{SCRATCH_REF}:{}", self.reference);
            let Err(error) = self.git(
                &[
                    "push",
                    "--quiet",
                    "--no-verify",
                    "--end-of-options",
                    &self.address,
                    &refs,
                ],
                b"",
            ) else {
                let last_history_file = old.last_history_file + u64::from(!events.is_empty());
                let pushed = FetchedBranch {
                    tip: Some(commit),
                    ledger: new.clone(),
                    is_of_an_earlier_version: false,
                    last_history_file,
                };
                self.last_fetched.replace(pushed);
                return Ok(new);
            };
            let now = self.tip()?;
            if now == Some(commit) {
                return Ok(new);
            }
            // With no rival, trying again helps only against a passing fault.
            attempt += if now == old.tip { ATTEMPTS / 3 } else { 1 };
            ensure!(
                attempt < ATTEMPTS,
                "cannot write the ledger to the branch {}: {error}\n  fix: grant the job `contents: write`, or yourself the right to push, and let that through the branch's rules",
                self.name
            );
            let jitter = getrandom::u64().unwrap_or_default() % 200;
            std::thread::sleep(Duration::from_millis(attempt * (50 + jitter)));
        }
    }

    /// The commits for hotfixes and rollbacks that this checkout has made, and that `new` is the first to name. As
    /// further parents of the ledger's commit they stay on origin, for drift and for destroying.
    fn fetch_new_picks(&self, old: &Ledger, new: &Ledger) -> Result<Vec<CommitId>> {
        let named = |ledger: &Ledger| -> BTreeSet<CommitId> {
            let with_picks = ledger
                .units
                .values()
                .filter(|record| record.changes.iter().any(|change| change.pick.is_some()));
            with_picks
                .flat_map(|record| record.attempted.iter().chain(record.last_commit()))
                .cloned()
                .collect()
        };
        let mut picked = Vec::new();
        for commit in &named(new) - &named(old) {
            if self.is_on_origin && self.remote.has_picked(&commit) {
                let checkout = self.remote.top.to_string_lossy();
                self.git(
                    &[
                        "fetch",
                        "--quiet",
                        "--no-tags",
                        "--depth=2",
                        "--end-of-options",
                        &checkout,
                        &picks::reference(&commit),
                    ],
                    b"",
                )
                .context("cannot keep a picked commit on the ledger's branch")?;
                picked.push(commit);
            }
        }
        Ok(picked)
    }

    fn commit(
        &self,
        message: &str,
        old: &FetchedBranch,
        new: &Ledger,
        page: Option<String>,
        events: &[HistoryEvent],
    ) -> Result<CommitId> {
        let mut stream = Vec::new();
        writeln!(
            stream,
            "reset {SCRATCH_REF}\ncommit {SCRATCH_REF}\ncommitter fleetrun <> now\ndata {}\n{message}",
            message.len()
        )?;
        if let Some(parent) = &old.tip {
            writeln!(stream, "from {parent}")?;
            for picked in self.fetch_new_picks(&old.ledger, new)? {
                writeln!(stream, "merge {picked}")?;
            }
        }
        let history_file = if events.is_empty() {
            None
        } else {
            Some(old.last_history_file + 1)
        };
        let old = if old.is_of_an_earlier_version {
            writeln!(stream, "D {UNITS_FOLDER}")?;
            &Ledger::default()
        } else {
            &old.ledger
        };
        let pulls = |ledger: &Ledger| -> BTreeMap<_, _> {
            ledger
                .merges
                .values()
                .map(|merge| (merge.number, merge.clone()))
                .collect()
        };
        let old_pulls = pulls(old);
        let new_pulls = pulls(new);
        let gone_units = old
            .units
            .keys()
            .filter(|id| !new.units.contains_key(id))
            .map(file_of);
        let gone_pulls = old_pulls
            .keys()
            .copied()
            .filter(|number| !new_pulls.contains_key(number))
            .map(file_of_pull);
        let outdated = history_file.and_then(history::outdated_folder);
        for file in gone_units.chain(gone_pulls).chain(outdated) {
            writeln!(stream, "D {file}")?;
        }
        let mut put = |file: &str, text: String| {
            writeln!(
                stream,
                "M 644 inline {file}\ndata {}\n{text}\n",
                text.len() + 1
            )
        };
        put(ROLLOUT_FILE, write_rollout(new)?)?;
        for (number, merge) in new_pulls
            .iter()
            .filter(|(number, merge)| old_pulls.get(number) != Some(merge))
        {
            put(&file_of_pull(*number), write_merge(merge)?)?;
        }
        for (id, record) in new
            .units
            .iter()
            .filter(|(id, record)| old.units.get(id) != Some(record))
        {
            put(&file_of(id), record_for_branch(record)?)?;
        }
        if let Some(number) = history_file {
            put(&history::file(number), history::write(events)?)?;
        }
        if let Some(page) = page {
            put("README.md", page)?;
        }
        self.git(
            &["fast-import", "--quiet", "--force", "--date-format=now"],
            &stream,
        )
        .context("cannot commit the ledger")?;
        Ok(CommitId::new(self.git(&["rev-parse", SCRATCH_REF], b"")?))
    }
}

/// Makes the README that GitHub shows on the branch.
type StatusPage<'a> = dyn Fn(&Ledger) -> Option<String> + 'a;

/// Each entry is pushed before `append` returns.
pub struct BranchStore<'a> {
    pub branch: &'a Branch,
    pub page: Box<StatusPage<'a>>,
}

impl LedgerStore for BranchStore<'_> {
    fn refresh(&self, ledger: &mut Ledger) -> Result<()> {
        *ledger = self.branch.read()?;
        Ok(())
    }

    fn append(
        &self,
        ledger: &mut Ledger,
        decide: &mut dyn FnMut(&Ledger) -> Result<Entry>,
    ) -> Result<()> {
        *ledger = self.branch.append(decide, &*self.page)?;
        Ok(())
    }
}

impl Drop for Branch {
    fn drop(&mut self) {
        let Some((copy, tip)) = self.copy.as_ref().zip(self.last_tip()) else {
            return;
        };
        let kept = self
            .git(&["update-ref", "refs/fetched", tip.as_str()], b"")
            .and_then(|_| copy.keep(self.scratch.path(), "refs/fetched", &tip, clock::now()));
        if let Err(error) = kept {
            info!("the last copy of the ledger is not renewed: {error:#}");
        }
    }
}

//! A fleet has one ledger. That is the ledger's branch if origin has one, and otherwise this checkout's store.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use tracing::info;

use super::project::Project;
use crate::{
    app::standings,
    model::time::{Moment, format_duration},
    rollout::{history::HistoryEvent, ledger::Ledger, unsent::Unsent},
    system::{
        clock,
        store::{
            Entry, LedgerStore,
            branch::Branch,
            last_copy::{LastCopy, SEEN_REF},
            shared,
        },
        terminal,
    },
};

/// Long enough to type the passphrase of a key.
const PATIENCE: Duration = Duration::from_secs(30);

pub enum LedgerLocation {
    /// `is_sure` is false if origin is out of reach, and has never shown a ledger to this checkout.
    Store {
        is_sure: bool,
    },
    Origin(Branch),
    /// Origin is out of reach. What is written here is sent with the next command that gets through.
    LastCopy(Branch),
}

impl LedgerLocation {
    /// `insists` is `--remote`, which takes the branch even if origin has none yet.
    pub fn choose(project: &Project, insists: bool) -> Result<Self> {
        let remote = &project.repository.remote;
        if !insists && !remote.has_an_origin() {
            return Ok(Self::Store { is_sure: true });
        }
        let mut branch = project.branch()?;
        let copy = LastCopy::new(remote, &project.home_folder(), &branch.name);
        match remote.tip_within(&branch.name, PATIENCE) {
            Ok(None) if !insists && !copy.has_unsent_commits() => {
                if copy.exists() {
                    copy.remove()?;
                }
                Ok(Self::Store { is_sure: true })
            }
            Ok(_) => {
                if copy.has_unsent_commits()
                    && let Err(error) = send(project, &copy, &branch)
                {
                    terminal::note(&format!(
                        "warning: what was done while origin was out of reach is not sent yet: {error:#}"
                    ));
                }
                branch.keep_a_copy_in(copy);
                Ok(Self::Origin(branch))
            }
            Err(error) => {
                if !copy.exists() && copy.start_from_the_clone().is_err() && !insists {
                    info!("no ledger of origin has ever been seen here, and now: {error:#}");
                    return Ok(Self::Store { is_sure: false });
                }
                copy.create()?;
                terminal::note(&out_of_reach(&error, copy.seen_at()));
                Branch::in_copy(remote, branch.name.clone(), &copy, &copy.branch_ref)
                    .map(Self::LastCopy)
            }
        }
    }

    /// `None` for the store.
    pub fn branch(&self) -> Option<&Branch> {
        match self {
            Self::Store { .. } => None,
            Self::Origin(branch) | Self::LastCopy(branch) => Some(branch),
        }
    }

    /// Reading never waits for an apply.
    pub fn read(&self, project: &Project) -> Result<Ledger> {
        match self.branch() {
            Some(branch) => branch.read(),
            None => shared::read(&project.store_folder(), clock::now()),
        }
    }

    pub fn history(&self, project: &Project) -> Result<Vec<HistoryEvent>> {
        match self.branch() {
            Some(branch) => branch.history(),
            None => shared::read_history(&project.store_folder()),
        }
    }

    /// For a command that is worth nothing unless the rollout hears of it now, such as a pause.
    pub fn ensure_it_is_heard(&self, project: &Project) -> Result<()> {
        match self {
            Self::Origin(_) | Self::Store { is_sure: true } => Ok(()),
            Self::Store { is_sure: false } if project.store_folder().exists() => Ok(()),
            Self::Store { is_sure: false } | Self::LastCopy(_) => bail!(
                "origin is out of reach, so this cannot be sent, and nothing has changed\n  fix: run it again once `git ls-remote origin` works"
            ),
        }
    }
}

fn out_of_reach(error: &anyhow::Error, seen_at: Option<Moment>) -> String {
    let cause = error.root_cause().to_string();
    let copy = match seen_at {
        Some(at) => {
            let minutes = clock::now().0.saturating_sub(at.0) / 60;
            let age = format_duration(Duration::from_secs(minutes.max(1) * 60));
            format!("This is the ledger's last copy, which is {age} old, from {at}.")
        }
        None => "This checkout has no copy of the ledger, so it knows of no apply and no pause."
            .to_owned(),
    };
    format!(
        "warning: origin is out of reach: {}\n  {copy}",
        cause.lines().next().unwrap_or_default()
    )
}

fn send(project: &Project, copy: &LastCopy, origin: &Branch) -> Result<()> {
    let remote = &project.repository.remote;
    let seen = Branch::in_copy(remote, origin.name.clone(), copy, SEEN_REF)?;
    let written = Branch::in_copy(remote, origin.name.clone(), copy, &copy.branch_ref)?;
    let unsent = Unsent {
        seen: seen.read()?,
        written: written.read()?,
    };
    let tip = written.last_tip().context("the last copy has no branch")?;
    let last_seen = seen.history()?.pop();
    let mut events = written.history()?;
    if let Some(position) = events
        .iter()
        .rposition(|event| Some(event) == last_seen.as_ref())
    {
        events.drain(..=position);
    }
    // With a broken config, what was applied counts as changed by hand.
    let config = project
        .tree(None)
        .ok()
        .and_then(|tree| project.config(&tree).ok());
    let main = match config {
        Some(config) => remote.tip(&config.github.branch)?,
        None => None,
    };
    let what = "Record what was done while origin was out of reach";
    let mut entry = |ledger: &Ledger| {
        Ok(Entry {
            history: events.clone(),
            ..Entry::new(what, unsent.events(ledger, main.as_ref()))
        })
    };
    standings::store_on(project, origin).append(&mut Ledger::default(), &mut entry)?;
    terminal::note("Sent to origin's ledger what was done here while it was out of reach.");
    copy.mark_as_sent(&tip)
}

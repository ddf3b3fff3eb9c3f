//! The working tree, loaded and checked for a plan or an apply in one process.

use anyhow::Result;

use super::project::{Project, refuse_errors};
use crate::{
    model::{
        id::CommitId,
        outcome::Outcome,
        problem::{Problem, fold},
    },
    repo::{
        affected::{self, Base, Selection, filter::Filter},
        check,
        fleet::Fleet,
    },
    report::Report,
    rollout::{
        inputs::resources::Resources,
        ledger::{Ledger, due},
    },
    worker::RunOptions,
};

/// Which units a command is to run.
#[derive(Default)]
pub struct UnitChoice {
    pub base: Option<CommitId>,
    pub all: bool,
    pub only: Vec<String>,
    pub resources: Resources,
}

pub struct Checkout {
    pub base: Base,
    pub fleet: Fleet,
    pub warnings: Vec<Problem>,
}

impl Checkout {
    pub fn load(project: &Project, base: Option<&CommitId>, options: &RunOptions) -> Result<Self> {
        let (base, fleet) = match base {
            Some(base) => project.base_and_head(base, None)?,
            None => (Base::Absent, project.fleet(None)?),
        };
        let warnings = refuse_errors(check::before_running(
            &fleet,
            base.fleet(),
            &options.template_env,
        ))?;
        Ok(Self {
            base,
            fleet,
            warnings,
        })
    }

    pub fn select(&self, choice: &UnitChoice, ledger: &Ledger) -> Result<Selection> {
        let fleet = &self.fleet;
        let filter = Filter::new(&choice.only)?;
        let mut selection = match choice {
            UnitChoice { base: Some(_), .. } => affected::compare(&self.base, fleet),
            UnitChoice {
                all: true, only, ..
            } if only.is_empty() => affected::everything(fleet),
            _ => due::or_named(fleet, ledger, &filter, |_| true),
        };
        let removed = due::removed(fleet, ledger);
        let filter = filter.checked(
            fleet
                .units
                .keys()
                .chain(selection.keys())
                .chain(removed.keys()),
        )?;
        selection.retain(|id, _| filter.takes(id));
        choice.resources.narrow(fleet, &mut selection);
        Ok(selection)
    }

    /// As `load`, for a commit and not the working tree, which is how a job sees a checkout.
    pub fn of_commit(project: &Project, commit: &CommitId, options: &RunOptions) -> Result<Self> {
        let fleet = project.fleet(Some(commit))?;
        let warnings = refuse_errors(check::before_running(&fleet, None, &options.template_env))?;
        Ok(Self {
            base: Base::Absent,
            fleet,
            warnings,
        })
    }

    pub fn report(&self, project: &Project, mut outcomes: Vec<Outcome>) -> Report {
        outcomes.sort_by(|a, b| a.id.cmp(&b.id));
        Report {
            outcomes,
            problems: fold(self.warnings.clone()),
            ..project.report(&self.fleet)
        }
    }
}

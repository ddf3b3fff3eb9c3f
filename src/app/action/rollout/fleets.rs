//! The fleets that one job needs: that of its own commit, and that of the ledger's head, which may be newer.

use std::{cell::RefCell, rc::Rc};

use anyhow::Result;

use crate::{app::project::Project, repo::fleet::Fleet, rollout::ledger::Ledger};

pub struct Fleets<'a> {
    project: &'a Project,
    pub checked_out: Rc<Fleet>,
    /// The fleet of another commit that was needed last.
    other: RefCell<Option<Rc<Fleet>>>,
}

impl<'a> Fleets<'a> {
    pub fn new(project: &'a Project, checked_out: Fleet) -> Self {
        Self {
            project,
            checked_out: Rc::new(checked_out),
            other: RefCell::default(),
        }
    }

    /// An apply works towards the newest commit that any run has seen.
    pub fn head_of(&self, ledger: &Ledger) -> Result<Rc<Fleet>> {
        let Some(commit) = ledger.head().and_then(|head| head.commit.as_ref()) else {
            return Ok(self.checked_out.clone());
        };
        let at_hand = [Some(self.checked_out.clone()), self.other.borrow().clone()];
        if let Some(fleet) = at_hand
            .into_iter()
            .flatten()
            .find(|fleet| fleet.tree.commit.as_ref() == Some(commit))
        {
            return Ok(fleet);
        }
        let fleet = Rc::new(
            self.project
                .fleet(Some(&self.project.fetch_commit(commit)?))?,
        );
        self.other.replace(Some(fleet.clone()));
        Ok(fleet)
    }
}

//! The work on one assignment.

mod confirm;
mod exclusion;
mod opening;
mod remote_states;
mod states;
mod step;
mod tokens;
mod upstreams;
mod walk;

use std::{cell::RefCell, collections::BTreeMap, sync::OnceLock};

use anyhow::Result;
use tracing::info;

use self::{
    exclusion::Exclusions, remote_states::RemoteStates, states::States, step::SavedPlan,
    tokens::FreshTokens, upstreams::OutputsRead,
};
use super::{Listener, Results, access::Access};
use crate::{
    model::{
        id::UnitId,
        outcome::{Diagnostic, Outcome, Status},
        output::{OutputNames, Outputs},
        plain_words::PlainWords,
    },
    plan::{
        approval::Approval,
        review::{PlannedChanges, Review, ReviewedChange},
        sealed,
    },
    repo::{fleet::Fleet, hcl::flow::Parts},
    rollout::{
        applied::Applied,
        assignment::{Assignment, Task},
        inputs::resources::Resources,
        ledger::{UnitEnd, UnitEvent},
        publishing,
        reconcile::BatchLimits,
        result::UnitResult,
        upstream::Upstream,
    },
    system::{secrets, tool::process::Interrupt},
};

pub struct Work<'a> {
    access: Access<'a>,
    fleet: &'a Fleet,
    assignment: &'a Assignment,
    listener: Listener<'a>,
    /// The outputs that the ledger keeps in clear.
    shared_outputs: BTreeMap<UnitId, OutputNames>,
    states: States,
    outputs: OutputsRead,
    remote_states: RemoteStates,
    tokens: FreshTokens,
    /// Gathered when a plan first marks a value.
    plain_words: OnceLock<PlainWords>,
    /// By unit, the secret parts of Terragrunt's `dependency` that come from folders which are no units.
    secret_dependencies: RefCell<BTreeMap<UnitId, Parts>>,
    exclusions: Exclusions,
}

/// One walk over the units.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    Plan,
    /// Plan, and keep the plans for `ApplySaved`.
    PlanAndSave,
    /// Apply the saved plans, and defer all other units.
    ApplySaved,
    /// Plan each unit when its turn comes, and apply that plan.
    Apply,
}

/// How a walk left one unit.
pub struct Visit<'a> {
    /// `None` for a unit that is not assigned.
    result: Option<UnitResult>,
    upstream: Upstream,
    /// Whether later walks leave the unit alone.
    is_final: bool,
    saved: Option<SavedPlan<'a>>,
    /// For the unit's review.
    changes: PlannedChanges,
    /// This unit, or one above it, if that has changes which are yet to be applied.
    unapplied: Option<UnitId>,
}

type Visits<'a> = BTreeMap<UnitId, Visit<'a>>;

impl Pass {
    fn applies(self) -> bool {
        matches!(self, Self::ApplySaved | Self::Apply)
    }
}

impl Visit<'_> {
    fn new(result: Option<UnitResult>, upstream: Upstream) -> Self {
        Self {
            result,
            upstream,
            is_final: false,
            saved: None,
            changes: PlannedChanges::default(),
            unapplied: None,
        }
    }

    fn outcome(&self) -> Option<&Outcome> {
        self.result.as_ref().map(|result| &result.outcome)
    }
}

impl<'a> Work<'a> {
    pub fn new(access: Access<'a>, assignment: &'a Assignment, listener: Listener<'a>) -> Self {
        Self {
            access,
            fleet: access.worker.fleet,
            assignment,
            listener,
            shared_outputs: publishing::shared_outputs(access.worker.fleet),
            states: States::new(assignment.states.clone()),
            outputs: OutputsRead::default(),
            remote_states: RemoteStates::default(),
            tokens: FreshTokens::default(),
            plain_words: OnceLock::new(),
            secret_dependencies: RefCell::default(),
            exclusions: Exclusions::new(access.worker.fleet),
        }
    }

    pub async fn complete(&self) -> Result<Results> {
        let mut elsewhere = Visits::new();
        for (id, upstream) in self
            .assignment
            .from_other_jobs
            .iter()
            .chain(&self.assignment.applied_earlier)
        {
            elsewhere.insert(
                id.clone(),
                Visit {
                    is_final: true,
                    ..Visit::new(None, upstream.clone())
                },
            );
        }
        let mut visits = match self.assignment.task.approval() {
            None => self.walk(Pass::Plan, elsewhere).await,
            Some(Approval::AtTerminal) => self.apply_as_confirmed(elsewhere).await?,
            Some(Approval::InAdvance | Approval::Reviews(_)) => {
                self.walk(Pass::Apply, elsewhere).await
            }
        };
        let upstreams = self.wanted_outputs(&mut visits).await;
        // Only now are all secrets known: one that a unit marks may have turned up unmarked in an earlier unit.
        let mut units = Vec::new();
        for visit in visits.into_values() {
            let Some(mut result) = visit.result else {
                continue;
            };
            self.keep_output(&result.outcome);
            if self.assignment.task.is_reviewed() {
                result.review = Some(self.review(&result.outcome, visit.changes));
            }
            units.push(secrets::scrubbed(result));
        }
        Ok(Results { units, upstreams })
    }

    /// Saves what the unit's tool printed. A run does not fail if the output cannot be saved.
    fn keep_output(&self, outcome: &Outcome) {
        let tools = &self.access.worker.tools;
        let Some(printed) = tools.transcripts.take(&outcome.id) else {
            return;
        };
        let text = itertools::join(
            [printed]
                .into_iter()
                .chain(outcome.errors.iter().map(ToString::to_string)),
            "\n",
        );
        if let Err(error) = tools
            .workdirs
            .storage
            .keep_output(&outcome.id, &secrets::scrubbed(text))
        {
            info!("{}: its output was not kept: {error}", outcome.id);
        }
    }

    fn review(&self, outcome: &Outcome, changes: PlannedChanges) -> Review {
        if outcome.status == Status::Deferred
            && !self.is_destroying()
            && let Some(unit) = self.fleet.units.get(&outcome.id)
        {
            return Review::Deferred(unit.fingerprint);
        }
        Review::Planned(self.sealed(secrets::scrubbed(changes).review(&self.assignment.key)))
    }

    /// For changes that are about to be stored.
    fn sealed(&self, changes: Vec<ReviewedChange>) -> Vec<ReviewedChange> {
        secrets::with(|scrubber| sealed::seal(changes, scrubber, &self.assignment.key))
    }

    fn is_in_repository(&self, word: &str) -> bool {
        self.plain_words
            .get_or_init(|| self.fleet.plain_words())
            .has(word)
    }

    fn tell(&self, id: &UnitId, event: UnitEvent) -> Result<(), Diagnostic> {
        (self.listener.tell)(id, &event)?;
        self.states.note(id, &event);
        Ok(())
    }

    fn tell_end(&self, result: &UnitResult) -> Result<(), Diagnostic> {
        (self.listener.tell_end)(result)?;
        if let Some(end) = UnitEnd::of(result) {
            self.states.note(&result.outcome.id, &UnitEvent::Ended(end));
        }
        Ok(())
    }

    fn interrupt(&self) -> &Interrupt {
        self.access.worker.interrupt()
    }

    fn is_destroying(&self) -> bool {
        self.assignment.task.is_removal()
    }

    fn resources(&self, id: &UnitId) -> &'a Resources {
        static NONE: Resources = Resources {
            targets: Vec::new(),
            replacements: Vec::new(),
        };
        self.assignment.resources.get(id).unwrap_or(&NONE)
    }

    fn batch_limits(&self) -> Option<&'a BatchLimits> {
        if let Task::Apply(.., limits) | Task::Destroy(_, limits) = &self.assignment.task {
            Some(limits)
        } else {
            None
        }
    }

    /// Records `outputs` in `applied`.
    fn with_outputs(&self, id: &UnitId, mut applied: Applied, outputs: &Outputs) -> Applied {
        let nothing = OutputNames::nothing();
        applied.set_outputs(
            outputs,
            self.shared_outputs.get(id).unwrap_or(&nothing),
            &self.assignment.key,
        );
        applied.public_outputs = self
            .fleet
            .units
            .get(id)
            .map(|unit| publishing::declared_public(unit, outputs))
            .unwrap_or_default();
        secrets::scrubbed(applied)
    }
}

//! Reads a unit's plan, with what the tool does not know: which of its values come from other units, and are secret there.

use std::sync::Arc;

use super::UnitTurn;
use crate::{
    model::{
        outcome::Diagnostic,
        output::{OutputNames, Outputs},
        plan::{ChangeAction, Plan},
        state::SecretPlaces,
    },
    plan::{json::PlanJson, review::PlannedChanges},
    repo::hcl::flow::{Flow, Purpose, Sources},
    rollout::inputs::{fed, tokens},
    system::{
        secrets,
        tool::session::{Errors, Session},
    },
    worker::run::upstreams::Given,
};

pub struct PlanRead {
    pub json: String,
    pub plan: Plan,
    pub outputs: Outputs,
    pub changes: PlannedChanges,
    pub secret_places: SecretPlaces,
    pub vanished: Vec<String>,
}

impl UnitTurn<'_, '_> {
    pub(super) async fn read_plan(
        &self,
        session: &Session<'_>,
        given: &Given,
    ) -> Result<PlanRead, Errors> {
        let run = self.run;
        let unit = self.unit;
        let json = session.show().await?;
        let mut parsed = PlanJson::parse(&json).map_err(|error| {
            let fix = "fix: see that the wrapper passes the tool's output on unchanged";
            vec![Diagnostic::new(
                "cannot read the plan",
                format!("{error:#}\n{fix}"),
            )]
        })?;
        let remote_outputs = run
            .remote_states
            .learn_secrets(&parsed.remote_states(), given, session)
            .await;
        let secret = Sources {
            variables: run.secret_variables(unit, given),
            remote_outputs: OutputNames::These(Arc::new(remote_outputs)),
            ..Sources::default()
        };
        let secret = trace(session, &secret, Purpose::Secrets).map_err(|error| {
            let fix = "fix: mend the syntax there; or add `sensitive = true` to the variables that take a secret";
            vec![Diagnostic::new(
                "cannot tell which values of the plan come from a secret",
                format!("{error:#}\n{fix}"),
            )]
        })?;
        parsed.mark_sensitive(&secret);

        let mut hiding = run.fleet.config.hiding.clone();
        let mut changes = parsed.changes(&hiding, &self.awaited(session, given));
        // After the changes are taken, since a review must not depend on what the ledger knew when the review was made.
        if let Some(known) = run.assignment.unmarked_secrets.get(&unit.id) {
            parsed.mark_old_values_sensitive(&Flow::of_places(&known.places));
        }
        hiding.all |= run.assignment.hides_values.contains(&unit.id);
        let mut names: Vec<&str> = Vec::new();
        if unit.cluster.is_none() {
            for cluster in run.fleet.clusters.values() {
                names.push(cluster.id.as_str());
                names.push(cluster.captures.get("name").map_or("", String::as_str));
            }
        }
        secrets::learn(|scrubber| {
            parsed.add_secrets(&hiding, &|word| run.is_in_repository(word), scrubber)
        });
        if run.assignment.task.changes_anything()
            && let Some(address) = parsed.releases_dropped_unseen().first()
        {
            return Err(vec![Diagnostic::new(
                format!(
                    "{address} seems to be gone, as it also does when its cluster does not answer"
                ),
                format!(
                    "fix: see that the cluster answers. If the release is really gone, run `fleetrun exec {} -- state rm '{address}'`",
                    unit.id
                ),
            )]);
        }
        let vanished = parsed.vanished();
        let (mut plan, outputs) =
            secrets::with(|scrubber| parsed.summarize(&hiding, &names, scrubber));
        if outputs
            .values()
            .any(|output| output.sensitive && output.changed)
            && !tokens::has_none(unit)
        {
            for name in tokens::among(&outputs, session.planned_code().unwrap_or_default()) {
                changes.leave_open(&name);
                let address = format!("output.{name}");
                plan.changes.retain(|change| {
                    change.address != address || change.action != ChangeAction::Update
                });
            }
        }
        Ok(PlanRead {
            json,
            plan,
            outputs,
            changes,
            secret_places: secret.places(),
            vanished,
        })
    }

    /// For a unit that was deferred at review, where the outputs go that it waited for. If the code cannot be followed,
    /// nothing is known to come from those outputs.
    fn awaited(&self, session: &Session<'_>, given: &Given) -> Flow {
        let assignment = self.run.assignment;
        let unit = self.unit;
        let reviews = assignment
            .task
            .approval()
            .and_then(|approval| approval.reviews_of(&unit.id));
        if !reviews.is_some_and(|reviews| reviews.was_deferred) {
            return Flow::default();
        }
        let sources = fed::by_new_outputs(
            self.run.fleet,
            unit,
            given,
            assignment.last_applied(&unit.id),
            &assignment.key,
        );
        trace(session, &sources, Purpose::Effects).unwrap_or_default()
    }
}

fn trace(session: &Session<'_>, sources: &Sources, purpose: Purpose) -> anyhow::Result<Flow> {
    if sources.is_empty() {
        return Ok(Flow::default());
    }
    Ok(Flow::trace(&session.planned_code()?, sources, purpose))
}

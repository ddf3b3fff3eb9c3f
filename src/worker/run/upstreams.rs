//! Gathers the outputs that a unit consumes, and the outputs that other jobs want. If a unit did not run, its outputs
//! are read from its state.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;
use tokio::sync::OnceCell;

use super::{Visit, Visits, Work};
use crate::{
    model::{
        id::UnitId,
        memo::Memo,
        outcome::{Diagnostic, Outcome, Stop},
        output::{Output, Outputs},
        path::RepoPath,
        value::Value,
    },
    repo::{
        fleet::unit::{Link, Unit},
        hcl::{
            flow::{self, Parts},
            terragrunt::Dependency,
        },
    },
    rollout::{
        applied::Applied,
        inputs::{fed, terragrunt, variables},
        ledger::UnitEvent,
        upstream::{Upstream, UpstreamOutputs, Upstreams},
    },
    system::{
        secrets,
        tool::session::{Errors, Session},
    },
};

/// Each state's outputs are read once, however many units ask.
#[derive(Default)]
pub struct OutputsRead(Memo<UnitId, Arc<OnceCell<ReadOutputs>>>);

type ReadOutputs = Result<Arc<Outputs>, Diagnostic>;

/// By upstream.
pub type Given = BTreeMap<UnitId, UpstreamOutputs>;

impl OutputsRead {
    async fn get(
        &self,
        id: &UnitId,
        read: impl Future<Output = Result<Outputs, Errors>>,
    ) -> ReadOutputs {
        let explain = |errors: Errors| {
            Diagnostic::new(
                format!("cannot read the outputs of {id}"),
                itertools::join(errors, "\n"),
            )
        };
        let learn = |outputs: &Outputs| secrets::learn(|scrubber| scrubber.add_outputs(outputs));
        let cell = self.0.get(id.clone(), Arc::default);
        cell.get_or_init(|| async { read.await.inspect(learn).map(Arc::new).map_err(explain) })
            .await
            .clone()
    }
}

impl Work<'_> {
    /// What the unit's upstreams give it, and the variables that the unit then runs with.
    pub async fn inputs(&self, unit: &Unit, upstreams: &Upstreams) -> Result<(Given, Value), Stop> {
        let given = self.given_to(unit, upstreams).await?;
        let fresh = self.with_fresh_tokens(unit, &given).await;
        let variables = variables::of(self.fleet, unit, &fresh, self.access.worker.template_env)?;
        secrets::learn(|scrubber| variables::add_secrets(unit, &variables, &given, scrubber));
        Ok((given, variables))
    }

    /// The parts of the unit's variables that other states' secrets feed.
    pub fn secret_variables(&self, unit: &Unit, given: &Given) -> Parts {
        let of_other_folders = self
            .secret_dependencies
            .borrow()
            .get(&unit.id)
            .cloned()
            .unwrap_or_default();
        fed::by_secrets(self.fleet, unit, given, of_other_folders)
    }

    async fn given_to(&self, unit: &Unit, upstreams: &Upstreams) -> Result<Given, Stop> {
        let mut all = Given::new();
        for need in unit.needs.iter().filter(|need| !need.used.is_nothing()) {
            let given = match (upstreams.get(&need.unit), self.fleet.units.get(&need.unit)) {
                // Another job hands over no values for a unit that reads the state itself, and some may be secret.
                (Some(Upstream::Gave(given)), Some(upstream))
                    if need.link == Link::State
                        && self.assignment.from_other_jobs.contains_key(&need.unit) =>
                {
                    UpstreamOutputs {
                        values: self.outputs_in_state(upstream, unit).await?.values,
                        ..given.clone()
                    }
                }
                (Some(Upstream::Gave(given)), _) => given.clone(),
                (_, Some(upstream)) => self.outputs_in_state(upstream, unit).await?,
                (_, None) => continue,
            };
            if let Some((_, error)) = given.missing.iter().find(|(name, _)| need.used.has(name)) {
                return Err(error.clone().into());
            }
            all.insert(need.unit.clone(), given);
        }
        if self.assignment.task.is_of_the_past()
            && let Some(applied) = self.assignment.last_applied(&unit.id)
        {
            for (id, given) in &mut all {
                given.add_consumed_before(applied.consumed_values.get(id));
            }
        }
        for dependency in self.dependencies_of(unit).await? {
            self.check_dependency(unit, &dependency, &all).await?;
        }
        Ok(all)
    }

    /// The Terragrunt dependencies whose outputs the unit uses.
    async fn dependencies_of(&self, unit: &Unit) -> Result<Vec<Dependency>, Errors> {
        let all = unit
            .code
            .terragrunt
            .iter()
            .flat_map(|settings| &settings.dependencies);
        let used = all
            .clone()
            .filter(|dependency| !dependency.outputs.is_nothing())
            .cloned();
        let (open, mut known): (Vec<_>, Vec<_>) =
            used.partition(|dependency| !dependency.is_certain && dependency.label.is_some());
        // Of a unit that comes from a remote catalog, only a stand-in has been read.
        let is_unseen = unit.generated_in.is_some() && unit.code.module.is_none();
        if !open.is_empty() || is_unseen {
            let session = self.access.enter(unit, unit).await?;
            let blocks = session.dependency_blocks().await?;
            let is_found = |label: &&String| {
                all.clone()
                    .any(|dependency| dependency.label.as_ref() == Some(label))
            };
            let labels = blocks
                .as_object()
                .into_iter()
                .flat_map(|blocks| blocks.keys());
            let missed = labels
                .filter(|label| !is_found(label))
                .map(|label| Dependency::unread(label, unit.config.at.place()));
            for dependency in open
                .into_iter()
                .unique_by(|dependency| dependency.label.clone())
                .chain(missed)
            {
                let block = &blocks[dependency.label.as_deref().unwrap_or_default()];
                known.extend(dependency.as_rendered(block, |path| session.unit_at(path)));
            }
        }
        Ok(known)
    }

    /// Terragrunt reads a dependency itself, and must find the real outputs there.
    async fn check_dependency(
        &self,
        unit: &Unit,
        dependency: &Dependency,
        all: &Given,
    ) -> Result<(), Stop> {
        let Some(folder) = &dependency.folder else {
            return terragrunt::ensure_not_mocked(dependency, unit.id.clone(), None);
        };
        let address = self.access.address(unit)?;
        let workspace = address.named_workspace();
        let shares_workspace = |other: &Unit| {
            self.access
                .address(other)
                .is_ok_and(|theirs| theirs.named_workspace() == workspace)
        };
        let upstreams = all
            .iter()
            .filter_map(|(id, given)| Some((self.fleet.units.get(id)?, given)));
        let in_folder = upstreams.filter(|(upstream, _)| upstream.root == *folder);
        let Some((upstream, given)) =
            in_folder.min_by_key(|(upstream, _)| !shares_workspace(upstream))
        else {
            let outputs = self.as_terragrunt_reads(unit, folder, workspace).await?;
            let secret: Parts = outputs
                .iter()
                .filter(|(_, output)| output.sensitive)
                .map(|(name, _)| Parts::whole().under(name))
                .collect();
            let secret = secret
                .under("outputs")
                .under(dependency.label.as_deref().unwrap_or(flow::ANY));
            self.secret_dependencies
                .borrow_mut()
                .entry(unit.id.clone())
                .or_default()
                .add(secret);
            let name = UnitId::new(folder.seen_from(&self.fleet.config.home));
            return terragrunt::ensure_not_mocked(dependency, name, Some(&outputs));
        };
        terragrunt::ensure_not_mocked(dependency, upstream.id.clone(), Some(&given.values))?;
        if shares_workspace(upstream) {
            return Ok(());
        }
        let seen = self.as_terragrunt_reads(unit, folder, workspace).await?;
        terragrunt::ensure_same_outputs(dependency, &upstream.id, &given.values, &seen)
    }

    /// After the last walk. A unit whose outputs cannot be read gets a failed result.
    pub(super) async fn wanted_outputs(&self, visits: &mut Visits<'_>) -> Upstreams {
        let mut upstreams = Upstreams::new();
        for (id, wanted) in &self.assignment.wanted {
            let Some((unit, visit)) = self.fleet.units.get(id).zip(visits.get_mut(id)) else {
                continue;
            };
            if matches!(visit.upstream, Upstream::Untouched) && !wanted.values.is_nothing() {
                let read = self.outputs_in_state(unit, unit).await;
                match read.and_then(|given| self.tell_outputs(id, &given).map(|()| given)) {
                    Ok(given) => visit.upstream = Upstream::Gave(given),
                    Err(error) => {
                        let outcome = Outcome::failed(id.clone(), error);
                        *visit = Visit::new(Some(outcome.into()), Upstream::Stopped(id.clone()));
                    }
                }
            }
            upstreams.insert(id.clone(), visit.upstream.clone());
        }
        upstreams
    }

    /// An upstream that was only read may have been applied elsewhere since the ledger last saw it.
    pub(super) fn tell_outputs(
        &self,
        id: &UnitId,
        given: &UpstreamOutputs,
    ) -> Result<(), Diagnostic> {
        if let Some(applied) = &given.applied {
            self.tell(id, UnitEvent::OutputsRead(Applied::clone(applied)))?;
        }
        Ok(())
    }

    async fn outputs_in_state(
        &self,
        upstream: &Unit,
        reader: &Unit,
    ) -> Result<UpstreamOutputs, Diagnostic> {
        let applied = self.assignment.last_applied(&upstream.id);
        let read = async {
            // Only the run that applied the upstream knew its variables, and so which outputs hold secrets.
            let known = self.assignment.unmarked_secrets.get(&upstream.id);
            let are_all_learned =
                known.is_some() || self.learn_secrets_above(upstream, reader).await;
            let session = self.open_to_read(upstream, reader).await?;
            let mut outputs = session.outputs().await?;
            add_null_outputs(&mut outputs, upstream, &session).await?;
            for (name, output) in &mut outputs {
                let holds_a_secret = |value| secrets::with(|scrubber| scrubber.finds(value));
                output.sensitive |= match known {
                    Some(known) => known.outputs.contains(name),
                    None => !are_all_learned || output.value.as_ref().is_some_and(holds_a_secret),
                };
            }
            Ok(outputs)
        };
        let values = self.outputs.get(&upstream.id, read).await?;
        Ok(UpstreamOutputs {
            source: self.assignment.source_of_state(upstream, &values),
            missing: Vec::new(),
            applied: applied
                .map(|applied| Arc::new(self.with_outputs(&upstream.id, applied.clone(), &values))),
            values,
        })
    }

    /// Reads the states whose secrets `upstream` may hand on. False if one cannot be read.
    async fn learn_secrets_above(&self, upstream: &Unit, reader: &Unit) -> bool {
        for source in fed::sources_of_secrets(self.fleet, upstream) {
            if Box::pin(self.outputs_in_state(source, reader))
                .await
                .is_err()
            {
                return false;
            }
        }
        true
    }

    async fn as_terragrunt_reads(
        &self,
        reader: &Unit,
        folder: &RepoPath,
        workspace: Option<&str>,
    ) -> ReadOutputs {
        let place = folder.seen_from(&self.fleet.config.home);
        let id = UnitId::new(format!(
            "{place} in the workspace {}",
            workspace.unwrap_or("default")
        ));
        let read = async {
            let tools = &self.access.worker.tools;
            let launch = self.access.launch(reader, reader).await?;
            Session::of_dependency(tools, &id, folder, reader.config.tool, workspace, launch)
                .await?
                .outputs()
                .await
        };
        self.outputs.get(&id, read).await
    }
}

/// A state leaves out an output that is null, like one that is yet to be applied. The state's resources may tell the
/// two apart.
async fn add_null_outputs(
    outputs: &mut Outputs,
    unit: &Unit,
    session: &Session<'_>,
) -> Result<(), Errors> {
    let Some(module) = unit.code.module.as_ref() else {
        return Ok(());
    };
    let absent = module
        .outputs()
        .filter(|name| !outputs.contains_key(*name) && !module.output_may_be_null(name));
    let absent = absent
        .filter_map(|name| Some((name, module.output_attribute(name)?)))
        .collect_vec();
    if absent.is_empty() {
        return Ok(());
    }
    let Some(state) = session.pull_whole_state().await? else {
        return Ok(());
    };
    for (name, attribute) in absent {
        if state.has_null_at(&attribute) {
            outputs.insert(name.to_owned(), Output::unchanged(Default::default()));
        }
    }
    Ok(())
}

//! Reads `show -json`, from Terraform 0.12 on and from OpenTofu, into a plan that is safe to show.

mod diff;
mod drift;
mod kubernetes;
mod members;
mod schema;
mod secrets;
mod traced;
mod values;

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use self::{diff::Differ, secrets::IsInRepository};
use super::review::PlannedChanges;
use crate::{
    model::{
        output::{Output, Outputs},
        plan::{Change, ChangeAction, FailedCheck, Hiding, Plan},
        secret::Scrubber,
    },
    repo::hcl::flow::Flow,
};

pub use self::secrets::collect_from_state as add_secrets_of_state;

/// A plan as the tool wrote it, secrets included.
pub struct PlanJson(schema::JsonPlan);

/// What one instance of `terraform_remote_state` has read. Its outputs have lost their marks.
#[derive(Deserialize)]
pub struct RemoteStateRead {
    pub backend: String,
    pub config: Option<Map<String, Json>>,
    pub workspace: Option<String>,
    pub defaults: Option<Map<String, Json>>,
    pub outputs: Map<String, Json>,
}

/// Adds the plan's sensitive values to `secrets`. `clusters` are cluster names, which may be instance keys in the plan.
pub fn read(
    text: &str,
    hiding: &Hiding,
    clusters: &[&str],
    secrets: &mut Scrubber,
) -> Result<(Plan, Outputs)> {
    let parsed = PlanJson::parse(text)?;
    parsed.add_secrets(hiding, &|_| false, secrets);
    Ok(parsed.summarize(hiding, clusters, secrets))
}

impl PlanJson {
    pub fn parse(text: &str) -> Result<Self> {
        parse(text).map(Self)
    }

    pub fn remote_states(&self) -> Vec<RemoteStateRead> {
        let resources = self
            .0
            .prior_state
            .iter()
            .flat_map(schema::JsonState::resources);
        let states = resources.filter(|resource| resource.kind == "terraform_remote_state");
        states
            .filter_map(|resource| serde_json::from_str(resource.values.as_ref()?.get()).ok())
            .collect()
    }

    pub fn mark_sensitive(&mut self, flow: &Flow) {
        traced::mark_sensitive(&mut self.0, flow);
    }

    pub fn mark_old_values_sensitive(&mut self, flow: &Flow) {
        traced::mark_old_values(&mut self.0, flow);
    }

    /// The changes with their real values, from which a review is made. `awaited` says where the outputs go that a
    /// deferred unit was waiting for.
    pub fn changes(&self, hiding: &Hiding, awaited: &Flow) -> PlannedChanges {
        values::of(&self.0, hiding, awaited)
    }

    pub fn add_secrets(
        &self,
        hiding: &Hiding,
        is_in_repository: IsInRepository<'_>,
        scrubber: &mut Scrubber,
    ) {
        secrets::collect(&self.0, hiding, is_in_repository, scrubber);
    }

    /// The addresses of the resources that the refresh has found to be gone.
    pub fn vanished(&self) -> Vec<String> {
        self.0
            .vanished()
            .map(|entry| entry.address.clone())
            .collect()
    }

    /// The Helm releases that the plan would drop from the state, though their cluster may only be out of reach.
    pub fn releases_dropped_unseen(&self) -> Vec<String> {
        kubernetes::releases_dropped_unseen(&self.0)
    }

    /// Call `add_secrets` first. `clusters` are as for `read`.
    pub fn summarize(
        self,
        hiding: &Hiding,
        clusters: &[&str],
        secrets: &Scrubber,
    ) -> (Plan, Outputs) {
        summarize(self.0, hiding, clusters, secrets)
    }
}

fn parse(text: &str) -> Result<schema::JsonPlan> {
    let mut raw: schema::JsonPlan = serde_json::from_str(text)?;
    let is_plan = raw.planned_values.is_some()
        || raw.resource_changes.is_some()
        || raw.output_changes.is_some()
        || raw.errored.is_some();
    ensure!(
        is_plan || raw.resource_drift.is_some(),
        "it is JSON, but not a plan"
    );
    let major = raw
        .format_version
        .as_deref()
        .and_then(|version| version.split('.').next());
    ensure!(
        major.is_none_or(|major| ["0", "1"].contains(&major)),
        "its format_version is newer than this fleetrun reads"
    );
    mark_outputs(&mut raw);
    // An action that several resources trigger is listed for each.
    let mut invocations = raw.action_invocations.take().unwrap_or_default();
    invocations.sort_by(|a, b| a.address.cmp(&b.address));
    raw.resource_changes
        .get_or_insert_default()
        .extend(invocations.into_iter().dedup().map(as_a_change));
    Ok(raw)
}

/// Turns an action's invocation into a resource's change, so that both are shown, scrubbed and reviewed alike.
fn as_a_change(invocation: schema::Invocation) -> schema::JsonResource {
    let schema::Invocation {
        address,
        kind,
        config_values,
        config_sensitive,
        config_unknown,
    } = invocation;
    let change = schema::JsonChange {
        actions: vec!["invoke".into()],
        after: config_values,
        before_sensitive: false.into(),
        after_sensitive: config_sensitive,
        after_unknown: config_unknown,
        ..Default::default()
    };
    schema::JsonResource {
        address,
        kind,
        change,
        ..Default::default()
    }
}

/// Whether the plan creates resources, and the state has none. Resources that a refresh finds to be gone were in the
/// state.
fn starts_from_nothing(raw: &schema::JsonPlan) -> bool {
    let managed = || {
        raw.resource_changes
            .iter()
            .flatten()
            .filter(|entry| entry.mode == "managed")
    };
    let is_created = |entry: &schema::JsonResource| entry.change.actions == ["create"];
    managed().any(is_created)
        && managed().all(|entry| is_created(entry) || !entry.change.importing.is_null())
        && raw.resource_drift.iter().flatten().next().is_none()
}

fn summarize(
    mut raw: schema::JsonPlan,
    hiding: &Hiding,
    clusters: &[&str],
    secrets: &Scrubber,
) -> (Plan, Outputs) {
    let starts_from_nothing = starts_from_nothing(&raw);
    drift::keep_relevant(&mut raw);

    let differ = Differ {
        hiding,
        scrubber: secrets,
    };
    let resources = |entries: &Option<Vec<schema::JsonResource>>| {
        entries
            .iter()
            .flatten()
            .filter_map(|entry| resource(entry, &differ))
            .collect_vec()
    };
    let mut changes = resources(&raw.resource_changes);
    changes.extend(
        raw.output_changes
            .iter()
            .flatten()
            .filter_map(|(name, change)| output(name, change, &differ)),
    );
    let plan = Plan {
        changes,
        // Drift that only moves an address is shown with the changes.
        drift: resources(&raw.resource_drift)
            .into_iter()
            .filter(|change| change.action != ChangeAction::Keep)
            .filter_map(drift::without_empty_edits)
            .collect(),
        failed_checks: raw
            .checks
            .iter()
            .flatten()
            .flat_map(failed_checks)
            .collect(),
        errored: raw.errored == Some(true),
        starts_from_nothing,
        incomplete: raw
            .deferred_changes
            .as_ref()
            .is_some_and(|deferred| !deferred.is_empty()),
        members: members::of(&raw, clusters),
    };
    let mut declared = raw.planned_values.unwrap_or_default().outputs;
    let outputs = raw
        .output_changes
        .into_iter()
        .flatten()
        .map(|(name, change)| {
            let kind = declared.remove(&name).and_then(|output| output.kind);
            (name, planned_output(change, kind))
        });
    (plan, outputs.collect())
}

/// An output as it is handed to the units that consume it.
fn planned_output(change: schema::JsonChange, kind: Option<Json>) -> Output {
    let has_unknown = any_true(&change.after_unknown);
    let changed = action(&change.actions).is_some_and(|action| action != ChangeAction::Keep)
        && (change.before != change.after || has_unknown);
    Output {
        value: if has_unknown {
            None
        } else {
            Some(change.after)
        },
        sensitive: any_true(&change.after_sensitive),
        changed,
        before: change.before,
        kind,
    }
}

fn any_true(marks: &Json) -> bool {
    match marks {
        Json::Array(items) => items.iter().any(any_true),
        Json::Object(entries) => entries.values().any(any_true),
        other => *other == Json::Bool(true),
    }
}

/// Marks the changes of sensitive outputs. Older plans mark only the configuration, planned values or prior state.
fn mark_outputs(raw: &mut schema::JsonPlan) {
    let declared = raw
        .configuration
        .iter()
        .flat_map(|configuration| &configuration.root_module.outputs);
    let planned = raw.planned_values.iter().flat_map(|values| &values.outputs);
    let prior = raw
        .prior_state
        .iter()
        .flat_map(|state| &state.values)
        .flat_map(|values| &values.outputs);
    for (name, _) in declared
        .chain(planned)
        .chain(prior)
        .filter(|(_, output)| output.sensitive)
    {
        if let Some(change) = raw
            .output_changes
            .as_mut()
            .and_then(|changes| changes.get_mut(name))
        {
            change.before_sensitive = true.into();
            change.after_sensitive = true.into();
        }
    }
}

/// `None` for what changes nothing: reading data, and opening an ephemeral resource.
fn action(actions: &[String]) -> Option<ChangeAction> {
    Some(
        match actions.iter().map(String::as_str).collect_vec().as_slice() {
            ["read" | "open" | "close" | "renew"] => return None,
            ["invoke"] => ChangeAction::Invoke,
            ["no-op"] => ChangeAction::Keep,
            ["create"] => ChangeAction::Create,
            ["update"] => ChangeAction::Update,
            ["delete"] => ChangeAction::Delete,
            ["forget"] => ChangeAction::Forget,
            ["delete", "create"] => ChangeAction::Replace,
            ["create", "delete"] => ChangeAction::CreateThenDelete,
            ["create", "forget"] | ["forget", "create"] => ChangeAction::ForgetAndCreate,
            other => ChangeAction::Unknown(other.join(", ")),
        },
    )
}

fn resource(entry: &schema::JsonResource, differ: &Differ<'_>) -> Option<Change> {
    let action = action(&entry.change.actions)?;
    let moved_from = entry
        .previous_address
        .clone()
        .filter(|previous| *previous != entry.address);
    let imported = !entry.change.importing.is_null();
    if action == ChangeAction::Keep && !imported && moved_from.is_none() {
        return None;
    }
    let mut edits = match action {
        ChangeAction::Keep => Vec::new(),
        ChangeAction::Delete | ChangeAction::Forget => {
            let before = identity(&entry.change.before);
            let before_sensitive = entry.change.before_sensitive.clone();
            differ.edits(
                &entry.kind,
                None,
                &schema::JsonChange {
                    before,
                    before_sensitive,
                    ..Default::default()
                },
            )
        }
        _ => differ.edits(&entry.kind, None, &entry.change),
    };
    if entry.kind == "kubernetes_manifest" {
        kubernetes::show_manifest_once(&mut edits);
    }
    if let Some(id) = entry.change.importing["id"].as_str() {
        let after = json!({"import_id": id});
        edits.splice(
            ..0,
            differ.edits(
                &entry.kind,
                None,
                &schema::JsonChange {
                    after,
                    ..Default::default()
                },
            ),
        );
    }
    Some(Change {
        edits,
        action,
        address: entry.address.clone(),
        kind: Some(if entry.mode == "data" {
            format!("data.{}", entry.kind)
        } else {
            entry.kind.clone()
        }),
        imported,
        moved_from,
        deposed: entry.deposed.is_some(),
        reason: entry.action_reason.clone(),
        forced_by: entry
            .change
            .replace_paths
            .iter()
            .flatten()
            .map(|path| diff::spell(&diff::steps(path)))
            .collect(),
    })
}

/// The attributes that name an object. They are all that is shown of one that is deleted.
fn identity(object: &Json) -> Json {
    let name_in = |metadata: &Json| json!({"name": metadata["name"].as_str(), "namespace": metadata["namespace"].as_str()});
    let manifest = &object["manifest"];
    if manifest.is_object() {
        json!({"manifest": {"kind": manifest["kind"].as_str(), "metadata": name_in(&manifest["metadata"])}})
    } else if object["name"].is_null() && object["metadata"][0]["name"].is_string() {
        json!({"metadata": [name_in(&object["metadata"][0])]})
    } else {
        json!({"name": object["name"].as_str()})
    }
}

fn output(name: &str, change: &schema::JsonChange, differ: &Differ<'_>) -> Option<Change> {
    let action = action(&change.actions).filter(|action| *action != ChangeAction::Keep)?;
    let edits = if action == ChangeAction::Delete {
        Vec::new()
    } else {
        differ.edits("output", Some(name), change)
    };
    Some(Change {
        action,
        address: format!("output.{name}"),
        kind: None,
        imported: false,
        moved_from: None,
        deposed: false,
        reason: None,
        forced_by: Vec::new(),
        edits,
    })
}

/// The failed instances of `check`, or else the check itself if it failed.
fn failed_checks(check: &schema::Check) -> Vec<FailedCheck> {
    let has_failed = |check: &schema::Check| ["fail", "error"].contains(&check.status.as_str());
    let mut culprits = check
        .instances
        .iter()
        .flatten()
        .filter(|instance| has_failed(instance))
        .collect_vec();
    if culprits.is_empty() && has_failed(check) {
        culprits.push(check);
    }
    culprits.into_iter().map(describe_failure).collect()
}

fn describe_failure(check: &schema::Check) -> FailedCheck {
    let message = match &check.problems {
        Some(problems) if !problems.is_empty() => {
            problems.iter().map(|problem| &problem.message).join(" ")
        }
        _ => "the condition failed, or could not be evaluated".into(),
    };
    FailedCheck {
        address: check.address.to_display.clone(),
        message,
    }
}

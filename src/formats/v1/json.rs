//! The JSON that programs read. Fields may be added; none may change its meaning.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::{Value as Json, json};

use super::{
    VERSION,
    outcome::{StoredDiagnostic, StoredRemark, StoredStatus},
};
use crate::{
    formats::convert::Stored,
    model::{
        change_name::ChangeName, key::KeyPath, outcome::Outcome, output::OutputNames,
        path::RepoPath, plan::Counts, problem::Problem, reason::Reason, value::Value,
    },
    repo::{
        affected::{SelectedAs, Selection},
        fleet::Fleet,
    },
    rollout::{
        changes::{ChangeProgress, WaveProgress},
        history::HistoryEvent,
        inputs::shown::UnitInputs,
        ledger::Notice,
        overview::{WaveRow, WaveState},
        status::{Row, UnitState},
        why::{LinkedUnit, Why},
    },
};

stored! {
    pub enum StoredSelectedChange for SelectedAs {
        Added,
        Changed,
        Removed,
        Downstream,
    }

    pub struct PrintedCounts for Counts {
        create: usize,
        update: usize,
        replace: usize,
        delete: usize,
        import: usize,
        #[serde(rename = "move")]
        moved: usize,
        forget: usize,
        #[serde(default, skip_serializing_if = "is_zero")]
        invoke: usize,
        outputs: usize,
        #[serde(default, skip_serializing_if = "is_zero")]
        unknown: usize,
    }

    enum PrintedState for UnitState {
        Failed,
        Held,
        Behind,
        Current,
    }

    enum PrintedWaveState for WaveState {
        Paused,
        Failed,
        Held,
        Aborted,
        Running,
        Due,
        Soaking,
        Waiting,
        Baking,
        Current,
    }
}

fn is_zero(number: &usize) -> bool {
    *number == 0
}

pub fn selection(selection: &Selection) -> Json {
    let units = selection.iter().map(|(id, selected)| {
        let change = StoredSelectedChange::store(&selected.change);
        json!({"id": id, "change": change, "reasons": selected.reasons})
    });
    json!({"version": VERSION, "units": units.collect::<Json>()})
}

pub fn outcomes(outcomes: &[Outcome]) -> Json {
    let unit = |outcome: &Outcome| {
        let mut unit = json!({
            "id": outcome.id,
            "status": StoredStatus::store(&outcome.status),
            "counts": outcome.counts().as_ref().map(PrintedCounts::store),
            "cause": outcome.cause.as_ref().map(ToString::to_string),
            "reason_code": outcome.cause.as_ref().map(Reason::code),
            "errors": Vec::<StoredDiagnostic>::store(&outcome.errors),
            "reasons": outcome.reasons,
            "wave": outcome.wave,
            "remarks": Vec::<StoredRemark>::store(&outcome.remarks),
        });
        if let Some(fields) = unit.as_object_mut() {
            fields.retain(|_, value| !value.is_null() && *value != json!([]));
        }
        unit
    };
    json!({"version": VERSION, "units": outcomes.iter().map(unit).collect::<Json>()})
}

pub fn status(rows: &[Row], columns: &[KeyPath]) -> Json {
    let unit = |row: &Row| {
        let columns: Json = columns
            .iter()
            .map(ToString::to_string)
            .zip(row.columns.iter().map(|value| json!(value)))
            .collect::<serde_json::Map<_, _>>()
            .into();
        json!({
            "id": row.id,
            "status": PrintedState::store(&row.state),
            "since": row.since.map(|since| since.to_string()),
            "commit": row.commit,
            "wave": row.wave,
            "reason": row.reason.as_ref().map(ToString::to_string),
            "reason_code": row.wait().map(Reason::code),
            "until": row.wait().and_then(Reason::until).map(|until| until.to_string()),
            "columns": columns,
        })
    };
    json!({"version": VERSION, "units": rows.iter().map(unit).collect::<Json>()})
}

fn change(change: &ChangeProgress) -> Json {
    let wave = |wave: &WaveProgress| {
        json!({
            "name": wave.name,
            "done": wave.done(),
            "units": wave.units,
            "expected": wave.expected.map(|expected| expected.to_string()),
        })
    };
    json!({
        "commit": change.name.commit,
        "pull": change.name.pull,
        "title": change.name.title,
        "aborted": change.is_aborted,
        "waves": change.waves.iter().map(wave).collect::<Json>(),
    })
}

pub fn rollout(rows: &[WaveRow], changes: &[ChangeProgress]) -> Json {
    let wave = |row: &WaveRow| {
        json!({
            "name": row.name,
            "state": PrintedWaveState::store(&row.state),
            "commit": row.commit,
            "until": row.until().map(|until| until.to_string()),
            "reason": row.reason.as_ref().map(ToString::to_string),
            "reason_code": row.reason.as_ref().map(|reason| reason.reason.code()),
            "done": row.done,
            "due": row.due,
        })
    };
    json!({
        "version": VERSION,
        "waves": rows.iter().map(wave).collect::<Json>(),
        "changes": changes.iter().map(change).collect::<Json>(),
    })
}

pub fn log(events: &[HistoryEvent]) -> Json {
    let event = |event: &HistoryEvent| {
        json!({
            "time": event.at.to_string(),
            "unit": event.unit,
            "kind": event.kind.name(),
            "commit": event.commit,
            "wave": event.wave,
            "result": event.result.as_ref().map(StoredStatus::store),
            "counts": event.counts.as_ref().map(PrintedCounts::store),
            "detail": event.detail,
            "pulls": event.actor.pulls,
            "actor": event.actor.name,
            "approver": event.actor.approver,
            "reason": event.actor.reason,
            "url": event.actor.run,
        })
    };
    json!({"version": VERSION, "events": events.iter().map(event).collect::<Json>()})
}

pub fn why(why: &Why) -> Json {
    let links = |links: &[LinkedUnit]| -> Json {
        let link = |linked: &LinkedUnit| {
            let outputs = (linked.outputs != OutputNames::All)
                .then(|| linked.outputs.names().collect::<Vec<_>>());
            json!({"id": linked.unit, "status": PrintedState::store(&linked.state), "outputs": outputs})
        };
        links.iter().map(link).collect()
    };
    json!({
        "version": VERSION,
        "id": why.row.id,
        "status": PrintedState::store(&why.row.state),
        "commit": why.row.commit,
        "wave": why.row.wave,
        "due": why.due,
        "waits": why.waits.as_ref().map(ToString::to_string),
        "reason_code": why.waits.as_ref().map(Reason::code),
        "until": why.waits.as_ref().and_then(Reason::until).map(|until| until.to_string()),
        "reads": why.reads.iter().map(RepoPath::as_str).collect::<Json>(),
        "needs": links(&why.needs),
        "needed_by": links(&why.needed_by),
    })
}

pub fn inputs(inputs: &UnitInputs) -> Json {
    json!({
        "version": VERSION,
        "id": inputs.id,
        "root": inputs.root.to_string(),
        "tool": inputs.tool.program(),
        "wave": inputs.wave,
        "workspace": inputs.workspace,
        "backend": inputs.backend,
        "var_files": inputs.var_files.iter().map(RepoPath::as_str).collect::<Json>(),
        "variables": inputs.variables,
        "env": inputs.env,
    })
}

pub fn graph(fleet: &Fleet) -> Json {
    let units = fleet.units.values().map(|unit| {
        let needs: BTreeSet<_> = unit.needs.iter().map(|need| &need.unit).collect();
        json!({"id": unit.id, "wave": fleet.wave_name(unit), "needs": needs})
    });
    json!({"version": VERSION, "units": units.collect::<Json>()})
}

pub fn problems(problems: &[Problem]) -> Json {
    let problem = |problem: &Problem| {
        json!({
            "severity": problem.severity.to_string(),
            "file": problem.place.file,
            "line": problem.place.line,
            "key": Some(problem.place.key.to_string()).filter(|key| !key.is_empty()),
            "message": problem.message,
            "fix": problem.fix,
            "subjects": problem.subjects,
        })
    };
    json!({"version": VERSION, "units": [], "problems": problems.iter().map(problem).collect::<Json>()})
}

/// For `render --explain`: one value of a cluster's doc, and the file and line that it came from.
#[derive(Serialize)]
pub struct ExplainedValue {
    pub key: String,
    pub value: Json,
    pub file: String,
    pub line: Option<usize>,
}

pub fn origins(values: &[ExplainedValue]) -> Json {
    json!({"version": VERSION, "values": values})
}

/// What a webhook is sent. Slack reads `&`, `<` and `>` in a text as markup, with which a title could call a whole channel.
pub fn notice(notice: &Notice) -> Json {
    let change = notice
        .situation
        .change
        .as_ref()
        .and_then(ChangeName::argument);
    json!({
        "event": <&str>::from(notice.situation.kind),
        "wave": notice.situation.wave,
        "change": change,
        "url": notice.url,
        "text": notice.text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"),
    })
}

pub fn values(groups: &[(&Value, Vec<&str>)]) -> Json {
    let values = groups
        .iter()
        .map(|(value, clusters)| json!({"value": value, "clusters": clusters}));
    json!({"version": VERSION, "values": values.collect::<Json>()})
}

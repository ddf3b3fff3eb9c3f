//! The JSON that programs read. Fields may be added; none may change its meaning.

use std::collections::BTreeSet;

use serde_json::{Value as Json, json};

use crate::{
    model::{key::KeyPath, outcome::Outcome, problem::Problem},
    repo::{affected::Selection, fleet::Fleet},
    rollout::status::Row,
};

const VERSION: u32 = 1;

pub fn selection(selection: &Selection) -> Json {
    let units = selection
        .iter()
        .map(|(id, selected)| json!({"id": id, "change": selected.change, "reasons": selected.reasons}));
    json!({"version": VERSION, "units": units.collect::<Json>()})
}

pub fn outcomes(outcomes: &[Outcome]) -> Json {
    let unit = |outcome: &Outcome| {
        let errors = outcome.errors.iter().map(
            |error| json!({"summary": error.summary, "detail": error.detail, "file": error.file, "line": error.line}),
        );
        let mut unit = json!({
            "id": outcome.id,
            "status": outcome.status,
            "counts": outcome.counts(),
            "cause": outcome.cause.as_ref().map(ToString::to_string),
            "errors": errors.collect::<Json>(),
            "reasons": outcome.reasons,
            "wave": outcome.wave,
            "remarks": outcome.remarks,
        });
        unit.as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|_, value| !value.is_null() && *value != json!([])));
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
        let since = row.since.map(|since| since.to_string());
        json!({"id": row.id, "status": row.state, "since": since, "commit": row.commit, "wave": row.wave, "reason": row.reason, "columns": columns})
    };
    json!({"version": VERSION, "units": rows.iter().map(unit).collect::<Json>()})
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

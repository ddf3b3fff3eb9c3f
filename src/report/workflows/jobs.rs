//! The entries of the workflows' matrices, and the names that their jobs have on GitHub.

use std::sync::Arc;

use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::job_label;
use crate::{
    repo::{
        config::{Stack, StackState},
        fleet::Fleet,
    },
    rollout::{split::PlanJob, wave::WaveJob},
};

/// `planned_fleet` is the fleet that the plan job's units are of.
pub fn leg_entry(fleet: &Fleet, planned_fleet: &Fleet, job: &PlanJob) -> Json {
    // The workflow numbers the set-up steps by the stacks of `fleet`.
    let is_in_use = |stack: &Stack| {
        let mut units = job
            .units
            .iter()
            .filter_map(|id| planned_fleet.units.get(id));
        if job.is_for_removals {
            units.any(|unit| unit.stage.is_none() && stack.path.captures(&unit.root).is_some())
        } else {
            units.any(|unit| Arc::ptr_eq(&unit.config, &stack.config))
        }
    };
    let wave = fleet.config.waves.get(job.wave);
    json!({
        "leg": job.id,
        "wave": wave.map(|wave| &wave.name),
        // Never the wave's `environment`, which waits for reviewers and has write access.
        "environment": wave.and_then(|wave| wave.plan_environment.as_deref()).unwrap_or_default(),
        "runs_on": wave.and_then(|wave| wave.runs_on.as_ref()).unwrap_or(&fleet.config.github.runs_on),
        "stacks": stacks(fleet, is_in_use),
    })
}

/// Each job gets the set-up steps of all of the wave's stacks, since it may read or destroy units that it is not given.
pub fn wave_entries(fleet: &Fleet, job: &WaveJob) -> Json {
    let units = fleet
        .units
        .values()
        .filter(|unit| fleet.wave_name(unit) == Some(&job.wave));
    let configs = units
        .map(|unit| &unit.config)
        .unique_by(|config| Arc::as_ptr(config))
        .collect_vec();
    let stacks = stacks(fleet, |stack| {
        let is_in_use = |state: &StackState| {
            configs
                .iter()
                .any(|config| Arc::ptr_eq(config, &state.config))
        };
        stack.states.iter().any(is_in_use)
    });
    (1..=job.count())
        .map(|number| json!({"job": format!("{number}/{}", job.count()), "stacks": stacks}))
        .collect()
}

fn stacks(fleet: &Fleet, is_in_use: impl Fn(&Stack) -> bool) -> String {
    fleet
        .config
        .stacks
        .iter()
        .positions(is_in_use)
        .map(|position| format!("[{position}]"))
        .collect()
}

/// The place in the matrix that the input `job` names, from 0.
pub fn index_in(input: &str) -> Option<usize> {
    input
        .split_once('/')?
        .0
        .parse::<usize>()
        .ok()?
        .checked_sub(1)
}

/// The place of the job of that name among those of `wave`. `None` for any other job.
pub fn index_of(name: &str, wave: &str) -> Option<usize> {
    index_in(name.strip_prefix(&job_label(wave))?.strip_prefix(' ')?)
}

pub fn is_gate_of(name: &str, wave: &str) -> bool {
    name == format!("approve {}", job_label(wave))
}

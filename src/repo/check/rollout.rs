//! The keys of a wave that load, and would guard nothing.

use crate::{
    model::problem::Problem,
    repo::config::{BatchSize, Config, schema::OnFailure},
};

pub fn problems(config: &Config) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (position, wave) in config.waves.iter().enumerate() {
        let mut refuse = |key: &str, cause: &str, fix: &str| {
            problems.push(
                wave.at
                    .child(key)
                    .error(format!("`{key}` has no effect {cause}"), fix),
            );
        };
        let is_last = position + 1 == config.waves.len();
        let has_one_batch = matches!(wave.batches.first(), None | Some(BatchSize::Percent(100)));
        if !wave.soak.is_zero() && has_one_batch {
            let cause = if wave.batches.is_empty() {
                "without `batches`"
            } else {
                "with a single batch"
            };
            refuse(
                "soak",
                cause,
                "set `batches`, such as [1, 100%]; or to hold back the later waves, use `bake`",
            );
        }
        if !wave.bake.is_zero() && is_last {
            refuse(
                "bake",
                "on the last wave",
                "put it on the wave in which changes are to stay before they come here",
            );
        }
        let mut unit_configs = config
            .stages
            .iter()
            .map(|stage| &stage.config)
            .chain(config.stacks.iter().map(|stack| &stack.config));
        if wave.on_failure == OnFailure::Rollback
            && wave.health.is_none()
            && unit_configs.all(|unit| unit.verify.is_none())
        {
            refuse(
                "on_failure",
                "without a check that could fail",
                "set `health` on the wave, or `verify` on a stage or a stack",
            );
        }
        if let Some(position) = first_that_does_not_grow(&wave.batches) {
            problems.push(wave.at.child("batches").child(position).error(
                "`batches` must grow, as each says how many clusters are done by its end",
                "count the earlier ones in: for one cluster at a time, write [1, 2, 3]",
            ));
        }
    }
    problems
}

/// Whether a share is more than a number depends on the change, so each is compared with the last of its kind.
fn first_that_does_not_grow(batches: &[BatchSize]) -> Option<usize> {
    let mut most_clusters = 0;
    let mut most_percent = 0;
    for (position, batch) in batches.iter().enumerate() {
        match *batch {
            BatchSize::Clusters(number) if number > most_clusters && most_percent < 100 => {
                most_clusters = number
            }
            BatchSize::Percent(percent) if percent > most_percent => most_percent = percent,
            _ => return Some(position),
        }
    }
    None
}

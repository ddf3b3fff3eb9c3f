//! The keys of a rollout that load, and do less than they seem to.

use crate::{
    model::{key::KeyPath, problem::Problem, value::Value},
    repo::{
        config::{Batch, Config, cluster::Cluster, freeze},
        fleet::Fleet,
    },
};

pub fn problems(fleet: &Fleet) -> Vec<Problem> {
    let clusters = fleet.clusters.values().flat_map(|cluster| freeze_of(cluster));
    keys_without_effect(&fleet.config).into_iter().chain(clusters).collect()
}

fn keys_without_effect(config: &Config) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (position, wave) in config.waves.iter().enumerate() {
        let mut warn = |key: &str, cause: &str, fix: &str| {
            problems.push(wave.at.child(key).place().warning(format!("`{key}` has no effect {cause}"), fix));
        };
        let is_last = position + 1 == config.waves.len();
        let has_one_batch = matches!(wave.batches.first(), None | Some(Batch::Percent(100)));
        if !wave.soak.is_zero() && has_one_batch {
            let cause = if wave.batches.is_empty() { "without `batches`" } else { "with a single batch" };
            warn("soak", cause, "set `batches`, such as [1, 100%]; or to hold back the later waves, use `bake`");
        }
        if !wave.bake.is_zero() && is_last {
            warn("bake", "on the last wave", "put it on the wave in which changes are to stay before they come here");
        }
        if wave.health.is_some() && (wave.soak.is_zero() || has_one_batch) && (wave.bake.is_zero() || is_last) {
            warn(
                "health",
                "without a soak or a bake to end",
                "set `soak` or `bake`; or check each apply with `verify`",
            );
        }
    }
    problems
}

/// These are warnings, because a doc may hold anything.
fn freeze_of(cluster: &Cluster) -> Vec<Problem> {
    let entries = cluster.doc.get("frozen").into_iter().flat_map(|frozen| frozen.entries());
    let place = |key: &str| cluster.place(&KeyPath::dotted("frozen").child(key));
    let is_from_another_file = |key: &str| {
        let value = cluster.doc.get("frozen").and_then(|frozen| frozen.get(key));
        value.is_some_and(|value| !value.is_null()) && place(key).file != place("reason").file
    };
    let problem = |(key, value): (&str, &Value)| {
        let (message, fix) = match key {
            "reason" if is_from_another_file("until") => (
                format!("this freeze ends at the `until` of {}", place("until").file),
                "give it an `until` of its own, or `until: null` for none",
            ),
            "reason" => return None,
            "until" if value.is_null() || value.as_str().and_then(freeze::parse_until).is_some() => return None,
            "until" => (format!("`{}` is not a date, so this freeze never ends", value.to_name()), freeze::UNTIL_FIX),
            _ => (format!("`{key}` has no effect on a freeze"), "use `until` and `reason`"),
        };
        Some(place(key).warning(message, fix).about(&cluster.id))
    };
    entries.filter_map(problem).collect()
}

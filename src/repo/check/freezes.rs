//! A cluster's files may hold any key, so a freeze that is written wrongly would load, and freeze nothing.

use itertools::Itertools;

use crate::{
    model::{key::KeyPath, problem::Problem, value::Value},
    repo::{
        config::{cluster::Layer, freeze},
        fleet::Fleet,
    },
};

/// `is_read` says whether the config or the code names this path of a doc.
pub fn problems(fleet: &Fleet, is_read: impl Fn(&KeyPath) -> bool) -> Vec<Problem> {
    let mut problems = Vec::new();
    let layers = fleet
        .clusters
        .values()
        .flat_map(|cluster| cluster.merged_files());
    for layer in layers.unique_by(|layer| &layer.source.name) {
        for path in near_misses(&layer.value).filter(|path| !is_read(path)) {
            let fix =
                "did you mean `frozen`, at the top of the file? If not, give the key another name";
            problems.push(
                layer
                    .source
                    .place(&path)
                    .error("this key freezes nothing", fix),
            );
        }
        problems.extend(unusable_details(layer));
    }
    let files = fleet
        .units
        .values()
        .filter_map(|unit| unit.each.as_ref()?.layer.as_ref());
    for layer in files
        .unique_by(|layer| &layer.source.name)
        .filter(|layer| layer.value.get("frozen").is_some())
    {
        let fix = "freeze the unit's wave; or if the key is for your code, give it another name";
        let place = layer.source.place(&KeyPath::dotted("frozen"));
        problems.push(place.error("this key freezes nothing, as the file is no cluster's", fix));
    }
    problems
}

fn near_misses(file: &Value) -> impl Iterator<Item = KeyPath> {
    let at_the_top = file
        .entries()
        .map(|(key, _)| key)
        .filter(|key| *key != "frozen" && sounds_frozen(key));
    // A `frozen` may have been indented by mistake.
    let inner = file
        .entries()
        .flat_map(|(outer, value)| value.entries().map(move |(key, _)| (outer, key)));
    let inner =
        inner.filter(|(outer, key)| *key == "frozen" || *outer == "cluster" && sounds_frozen(key));
    at_the_top
        .map(|key| KeyPath::from_iter([key]))
        .chain(inner.map(|(outer, key)| KeyPath::from_iter([outer, key])))
}

fn sounds_frozen(key: &str) -> bool {
    let letters = key.to_lowercase().replace(['_', '-', ' '], "");
    let word = letters
        .trim_start_matches("is")
        .trim_start_matches("change")
        .trim_end_matches("until");
    (5..=7).contains(&word.len())
        && ["frozen", "freeze"]
            .iter()
            .any(|meant| strsim::osa_distance(word, meant) <= 1)
}

/// These are only warnings, because each leaves the freeze in force.
fn unusable_details(layer: &Layer) -> Vec<Problem> {
    let mut problems = Vec::new();
    let Some(frozen) = layer.value.get("frozen") else {
        return problems;
    };
    let path = KeyPath::dotted("frozen");
    if frozen.as_str().is_some_and(super::stages::means_no) {
        problems.push(
            layer
                .source
                .place(&path)
                .warning("this is a text, which counts as true", "write false"),
        );
    }
    for (key, value) in frozen.entries() {
        let warning =
            |message: String, fix: &str| layer.source.place(&path.child(key)).warning(message, fix);
        match key {
            "reason" => {}
            "until"
                if value.is_null() || value.as_str().and_then(freeze::parse_until).is_some() => {}
            "until" => {
                let message = format!(
                    "`{}` is not a date, so this freeze never ends",
                    value.to_name()
                );
                problems.push(warning(message, freeze::UNTIL_FIX));
            }
            _ => problems.push(warning(
                format!("`{key}` has no effect on a freeze"),
                "use `until` and `reason`",
            )),
        }
    }
    problems
}

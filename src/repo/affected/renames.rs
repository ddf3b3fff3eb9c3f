//! Units that look like each other, as one does before and after a rename.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
};

use itertools::Itertools;

use crate::{
    model::digest::{Digest, Hasher},
    repo::fleet::{Fleet, unit::Unit},
};

/// Among more units than this, only units with a sign in common are found: comparing lines takes a look at each pair.
const MAX_COMPARED: usize = 200;

/// Stands for a unit's name in its lines.
const NAME_MARK: char = '\0';

/// The units on one side of a change: those that it adds, or those that it removes.
pub struct Lookalikes<'a> {
    by_sign: HashMap<Digest, Vec<&'a Unit>>,
    lines: Vec<(&'a Unit, BTreeSet<String>)>,
}

impl<'a> Lookalikes<'a> {
    pub fn among(units: &[(&'a Fleet, &'a Unit)]) -> Self {
        let signed = units
            .iter()
            .flat_map(|(_, unit)| signs(unit).into_iter().map(move |sign| (sign, *unit)));
        let compared = if units.len() <= MAX_COMPARED {
            units
        } else {
            &[]
        };
        Self {
            by_sign: signed.into_group_map(),
            lines: compared
                .iter()
                .map(|(fleet, unit)| (*unit, lines(fleet, unit)))
                .collect(),
        }
    }

    /// The unit here that is most like `unit`, which is on the other side of the change. Units that have one sign in
    /// common are told apart by the next sign.
    pub fn of(&self, fleet: &Fleet, unit: &Unit) -> Option<&'a Unit> {
        let with_sign = |sign: &Digest| {
            self.by_sign
                .get(sign)
                .into_iter()
                .flatten()
                .copied()
                .filter(|other| may_be(fleet, unit, other))
                .collect_vec()
        };
        let alike = signs(unit)
            .iter()
            .map(with_sign)
            .filter(|units| !units.is_empty())
            .collect_vec();
        match alike
            .iter()
            .find(|units| units.len() == 1)
            .or(alike.first())
        {
            Some(units) => units
                .iter()
                .copied()
                .min_by_key(|other| distance(unit, other)),
            None => self.with_most_lines_of(fleet, unit),
        }
    }

    /// A rename often comes with an edit of a key or a setting. Two thirds of the lines are then still the same.
    fn with_most_lines_of(&self, fleet: &Fleet, unit: &Unit) -> Option<&'a Unit> {
        let kind = |unit: &Unit| {
            (
                unit.stage.as_ref().map(|stage| stage.name.clone()),
                variant(unit).to_owned(),
            )
        };
        let is_a_candidate = |other: &Unit| kind(other) == kind(unit) && may_be(fleet, unit, other);
        let candidates = self
            .lines
            .iter()
            .filter(|(other, _)| is_a_candidate(other))
            .collect_vec();
        if candidates.is_empty() {
            return None;
        }
        let wanted = lines(fleet, unit);
        let mut close = Vec::new();
        for (other, lines) in candidates {
            let same = lines.intersection(&wanted).collect_vec();
            // Files that hold nothing but their names have nothing in common.
            if 3 * same.len() >= wanted.len() + lines.len()
                && same.iter().any(|line| !line.contains(NAME_MARK))
            {
                close.push((same.len(), *other));
            }
        }
        close
            .into_iter()
            .min_by_key(|(same, other)| (Reverse(*same), distance(unit, other)))
            .map(|(_, other)| other)
    }
}

/// Whether `unit`, which is in `fleet`, may be `other` under another name. A cluster that is on both sides has not been
/// renamed, even if one of its stages has come or gone.
fn may_be(fleet: &Fleet, unit: &Unit, other: &Unit) -> bool {
    match (&unit.cluster, &other.cluster) {
        (Some(cluster), Some(others)) => {
            cluster.id == others.id || !fleet.clusters.contains_key(&others.id)
        }
        _ => true,
    }
}

fn distance(unit: &Unit, other: &Unit) -> usize {
    strsim::levenshtein(unit.id.as_str(), other.id.as_str())
}

/// What tells the units of one stack's folder apart.
fn variant(unit: &Unit) -> &str {
    if unit.stage.is_some() {
        return "";
    }
    unit.id
        .as_str()
        .rsplit_once(':')
        .map_or("", |(_, variant)| variant)
}

/// The lines that set something in the files that make the unit, with a mark in place of the unit's name.
fn lines(fleet: &Fleet, unit: &Unit) -> BTreeSet<String> {
    let is_code = |name: &str| {
        !name.starts_with('.')
            && [".tf", ".tofu", ".hcl", ".tfvars"]
                .iter()
                .any(|end| name.ends_with(end))
    };
    let files = if let Some(cluster) = &unit.cluster {
        vec![&cluster.file]
    } else if let Some(file) = &unit.each {
        vec![&file.path]
    } else if unit.stage.is_some() {
        Vec::new()
    } else {
        fleet
            .tree
            .inside(&unit.root)
            .filter(|file| is_code(file.name()))
            .collect()
    };
    let text = files
        .into_iter()
        .filter_map(|file| fleet.tree.text(file).ok())
        .join("\n");
    let subject = unit
        .cluster
        .as_ref()
        .map_or(unit.root.as_str(), |cluster| cluster.id.as_str());
    let name = unit
        .each
        .as_ref()
        .map_or(subject.rsplit('/').next().unwrap_or(subject), |file| {
            &file.name
        });
    let sets_something = |line: &&str| {
        line.contains(char::is_alphanumeric)
            && !line.ends_with(['{', '[', ':'])
            && !line.contains("find_in_parent_folders")
    };
    text.lines()
        .map(str::trim)
        .filter(sets_something)
        .map(|line| with_a_mark_for(line, name))
        .collect()
}

fn with_a_mark_for(line: &str, word: &str) -> String {
    let mut marked = String::new();
    let mut from = 0;
    for (start, _) in line.match_indices(word) {
        let end = start + word.len();
        if !line[..start].ends_with(char::is_alphanumeric)
            && !line[end..].starts_with(char::is_alphanumeric)
        {
            marked += &line[from..start];
            marked.push(NAME_MARK);
            from = end;
        }
    }
    marked + &line[from..]
}

fn sign(parts: &[&str]) -> Digest {
    let mut hasher = Hasher::default();
    for part in parts {
        hasher.add(part);
    }
    hasher.finish()
}

/// What a unit is likely to keep when it is renamed, the most telling first.
fn signs(unit: &Unit) -> Vec<Digest> {
    let files = unit
        .reads
        .iter()
        .flat_map(|reads| &reads.files)
        .filter(|(path, _)| path.parent() == unit.root);
    let code = files.map(|(_, read)| read.digest.short()).join("");
    let Some(stage) = &unit.stage else {
        let name = unit.root.name();
        let variant = variant(unit);
        return vec![
            sign(&["stack", variant, name, &code]),
            sign(&["code", variant, &code]),
            sign(&["folder", variant, name]),
            sign(&["root", unit.root.as_str()]),
        ];
    };
    let (subject, text) = match (&unit.cluster, &unit.each) {
        (Some(cluster), _) => (cluster.id.as_str(), cluster.file_text()),
        (None, Some(file)) => (
            &*file.name,
            file.layer.as_ref().map(|layer| layer.source.text.as_str()),
        ),
        (None, None) => ("", None),
    };
    let stage = stage.name.as_str();
    let name = subject.rsplit('/').next().unwrap_or(subject);
    let mut signs = vec![
        sign(&["stage", subject, unit.root.as_str()]),
        sign(&["name", stage, name]),
    ];
    if let Some(text) = text {
        signs.push(sign(&["text", stage, text]));
    }
    // A stage's folder may be renamed along with the stage, and a fleet stage may become a stack.
    signs.push(sign(&["code", subject, &code]));
    if subject.is_empty() {
        signs.push(sign(&["root", unit.root.as_str()]));
    }
    signs
}

/// The entry of `moved` that makes `old` into `new`.
pub fn entry_of_moved(old: &Unit, new: &Unit) -> String {
    let [from, to] = names_in_entry(old, new);
    format!("{{from: {}, to: {}}}", as_yaml(from), as_yaml(to))
}

/// The `from` and `to` of an entry of `moved`. One entry is enough for all stages of a cluster, and for a stage of all
/// clusters.
pub fn names_in_entry<'a>(old: &'a Unit, new: &'a Unit) -> [&'a str; 2] {
    match [old, new].map(|unit| unit.cluster.as_ref().zip(unit.stage.as_ref())) {
        [Some((old, _)), Some((new, _))] if old.id != new.id => [old.id.as_str(), new.id.as_str()],
        [Some((_, old)), Some((_, new))] => [old.name.as_str(), new.name.as_str()],
        _ => [old.id.as_str(), new.id.as_str()],
    }
}

/// A name that starts with a letter and has a `/` or `-` is no number or other YAML type.
fn as_yaml(id: &str) -> String {
    let is_plain = id.starts_with(|c: char| c.is_ascii_alphabetic())
        && id.contains(['/', '-'])
        && id
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "/-_.".contains(c));
    if is_plain {
        id.to_owned()
    } else {
        serde_json::json!(id).to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fleet;

    type FileDigests<'a> = &'a [(&'a str, &'a str)];

    /// The entries of `moved` that would be suggested for the units which `after` adds.
    fn suggested(before: FileDigests<'_>, after: FileDigests<'_>) -> String {
        let before = fleet(before);
        let after = fleet(after);
        let removed = before
            .units
            .values()
            .filter(|unit| !after.units.contains_key(&unit.id));
        let removed = Lookalikes::among(&removed.map(|unit| (&before, unit)).collect_vec());
        let added = after
            .units
            .values()
            .filter(|unit| !before.units.contains_key(&unit.id));
        added
            .filter_map(|new| Some(names_in_entry(removed.of(&after, new)?, new).join(" to ")))
            .join(", ")
    }

    const CONFIG: (&str, &str) = (
        "fleetrun.yaml",
        "version: 1\nclusters: {path: 'c/{name}.yaml'}\nstages: {app: {root: app, when: not off}}",
    );
    const CODE: (&str, &str) = ("app/main.tf", "resource \"a\" \"b\" {}");

    #[test]
    fn a_stage_is_known_by_its_code() {
        let renamed = CONFIG.1.replace("app", "web");
        let after = [
            (CONFIG.0, renamed.as_str()),
            ("web/main.tf", CODE.1),
            ("c/a.yaml", ""),
        ];
        assert_eq!(
            suggested(&[CONFIG, CODE, ("c/a.yaml", "")], &after),
            "app to web"
        );
    }

    #[test]
    fn a_cluster_is_known_although_its_file_has_its_name() {
        let before = [
            CONFIG,
            CODE,
            ("c/red.yaml", "name: red\ndns: red-api\nsize: 3"),
        ];
        assert_eq!(
            suggested(
                &before,
                &[
                    CONFIG,
                    CODE,
                    ("c/blue.yaml", "name: blue\ndns: blue-api\nsize: 3")
                ]
            ),
            "red to blue"
        );
    }

    #[test]
    fn clusters_with_equal_files_are_paired_by_name() {
        let before = [
            CONFIG,
            CODE,
            ("c/p1.yaml", "size: 3"),
            ("c/p2.yaml", "size: 3"),
        ];
        let after = [
            CONFIG,
            CODE,
            ("c/aks-p1.yaml", "size: 3"),
            ("c/aks-p2.yaml", "size: 3"),
        ];
        assert_eq!(suggested(&before, &after), "p1 to aks-p1, p2 to aks-p2");
    }

    #[test]
    fn a_cluster_that_is_still_there_has_not_become_another() {
        let after = [
            CONFIG,
            CODE,
            ("c/a.yaml", "off: true"),
            ("c/b.yaml", "size: 3"),
        ];
        assert_eq!(
            suggested(&[CONFIG, CODE, ("c/a.yaml", "size: 3")], &after),
            ""
        );
    }

    #[test]
    fn what_every_terragrunt_unit_has_makes_no_two_alike() {
        let config = (
            "fleetrun.yaml",
            "version: 1\ntool: terragrunt\nstacks: [{path: 'live/*'}]",
        );
        let unit = |source: &str| {
            format!("terraform {{\n  source = \"git::h/{source}\"\n}}\ninputs = {{\n}}\n")
        };
        let before = [config, ("live/redis/terragrunt.hcl", &unit("cache"))];
        assert_eq!(
            suggested(
                &before,
                &[config, ("live/dns/terragrunt.hcl", &unit("zone"))]
            ),
            ""
        );
    }
}

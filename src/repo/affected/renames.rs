//! Units that look like each other, as one does before and after a rename.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;

use crate::{
    model::digest::{Digest, Hasher},
    repo::fleet::{Fleet, unit::Unit},
};

/// Among more units than this, only those with a sign in common are found, since each pair would have to be compared.
const MAX_COMPARED: usize = 200;

/// The units on one side of a change: those that it adds, or those that it removes.
pub struct Lookalikes<'a> {
    by_sign: HashMap<Digest, Vec<&'a Unit>>,
    lines: Vec<(&'a Unit, BTreeSet<String>)>,
}

impl<'a> Lookalikes<'a> {
    pub fn among(units: &[(&'a Fleet, &'a Unit)]) -> Self {
        let signed = units.iter().flat_map(|(_, unit)| signs(unit).into_iter().map(move |sign| (sign, *unit)));
        let compared = if units.len() <= MAX_COMPARED { units } else { &[] };
        Self {
            by_sign: signed.into_group_map(),
            lines: compared.iter().map(|(fleet, unit)| (*unit, lines(fleet, unit))).collect(),
        }
    }

    /// The one that is most like `unit`, which is on the other side. Units that look alike in one way are told apart by
    /// the next.
    pub fn of(&self, fleet: &Fleet, unit: &Unit) -> Option<&'a Unit> {
        let alike = signs(unit).iter().filter_map(|sign| self.by_sign.get(sign)).collect_vec();
        match alike.iter().find(|units| units.len() == 1).or(alike.first()) {
            Some(units) => Some(units[0]),
            None => self.with_most_lines_of(fleet, unit),
        }
    }

    /// A rename often comes with an edit of the name or the key. Two thirds of the lines are then still the same.
    fn with_most_lines_of(&self, fleet: &Fleet, unit: &Unit) -> Option<&'a Unit> {
        let kind = |unit: &Unit| (unit.stage.as_ref().map(|stage| stage.name.clone()), variant(unit).to_owned());
        let candidates = self.lines.iter().filter(|(other, _)| kind(other) == kind(unit)).collect_vec();
        let wanted = if candidates.is_empty() { BTreeSet::new() } else { lines(fleet, unit) };
        let scored =
            candidates.into_iter().map(|(other, lines)| (lines.intersection(&wanted).count(), lines.len(), *other));
        let close = scored.filter(|(same, all, _)| *same > 0 && 3 * same >= wanted.len() + all);
        close.max_by_key(|(same, ..)| *same).map(|(.., other)| other)
    }
}

/// What tells the units of one stack's folder apart.
fn variant(unit: &Unit) -> &str {
    let suffix = unit.id.as_str().rsplit_once(':').map(|(_, variant)| variant);
    if unit.stage.is_none() { suffix.unwrap_or_default() } else { "" }
}

/// Those of the files that make the unit, apart from lines that are only punctuation.
fn lines(fleet: &Fleet, unit: &Unit) -> BTreeSet<String> {
    let files = match (&unit.cluster, &unit.each, &unit.stage) {
        (Some(cluster), ..) => vec![&cluster.file],
        (_, Some(file), _) => vec![&file.path],
        (.., Some(_)) => Vec::new(),
        (None, None, None) => {
            let is_code = |name: &str| {
                !name.starts_with('.') && [".tf", ".tofu", ".hcl", ".tfvars"].iter().any(|end| name.ends_with(end))
            };
            fleet.tree.inside(&unit.root).filter(|file| is_code(file.name())).collect()
        }
    };
    let text = files.into_iter().filter_map(|file| fleet.tree.text(file).ok()).join("\n");
    text.lines().filter(|line| line.contains(char::is_alphanumeric)).map(|line| line.trim().to_owned()).collect()
}

/// What a unit is likely to keep when it is renamed, the most telling first.
fn signs(unit: &Unit) -> Vec<Digest> {
    let sign = |parts: &[&str]| parts.iter().fold(&mut Hasher::default(), |hasher, part| hasher.add(part)).finish();
    let Some(stage) = &unit.stage else {
        let files = unit.reads.iter().flat_map(|reads| &reads.files).filter(|(path, _)| path.parent() == unit.root);
        let (code, name) = (files.map(|(_, read)| read.digest.short()).join(""), unit.root.name());
        let variant = variant(unit);
        return vec![
            sign(&["stack", variant, name, &code]),
            sign(&["code", variant, &code]),
            sign(&["folder", variant, name]),
            sign(&["root", unit.root.as_str()]),
        ];
    };
    let (subject, text) = match (&unit.cluster, &unit.each) {
        (Some(cluster), _) => (cluster.id.as_str(), cluster.own_text()),
        (None, Some(file)) => (&*file.name, file.layer.as_ref().map(|layer| layer.source.text.as_str())),
        (None, None) => ("", None),
    };
    let (stage, name) = (stage.name.as_str(), subject.rsplit('/').next().unwrap_or(subject));
    let same_text = text.map(|text| sign(&["text", stage, text]));
    [sign(&["stage", subject, unit.root.as_str()]), sign(&["name", stage, name])].into_iter().chain(same_text).collect()
}

/// The entry of `moved` that makes `old` into `new`.
pub fn entry_of_moved(old: &Unit, new: &Unit) -> String {
    let [from, to] = names_in_entry(old, new);
    format!("{{from: {}, to: {}}}", as_yaml(from), as_yaml(to))
}

/// One entry is enough for all stages of a cluster, and for a stage of all clusters.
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
        && id.chars().all(|c| c.is_ascii_alphanumeric() || "/-_.".contains(c));
    if is_plain { id.to_owned() } else { serde_json::json!(id).to_string() }
}

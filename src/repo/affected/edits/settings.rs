//! Follows a difference in a unit's settings back to the doc, or to fleetrun.yaml.

use itertools::Itertools;

use super::{EditFinder, MAX_LIST_ITEMS};
use crate::{
    model::{
        difference::{Difference, differences},
        digest::Hasher,
        edit::{EditValue, ShortHash, Subject, ValueChange},
        key::KeyPath,
        value::Value,
    },
    repo::{
        config::{cluster::Cluster, setting::Setting, template::doc_path},
        fleet::{Fleet, unit::Unit},
    },
};

/// The first key of a `Subject::Config` that stands for an entry of `derive` or `let`.
const DERIVE: &str = "derive";
/// A lookup with a computed key counts as reading a whole file, of which much may have changed.
const MAX_INPUTS: usize = 12;

impl EditFinder<'_> {
    pub(super) fn of_settings(&self, old: &Unit, new: &Unit) -> Vec<ValueChange> {
        let mut edits = Vec::new();
        for Difference { path, .. } in differences(
            &KeyPath::default(),
            Some(&old.settings),
            Some(&new.settings),
        ) {
            // `needs`, and which variables are used, follow from the root's code, whose files have edits of their own.
            let is_only_used_anew =
                path.starts("vars") && old.variables.at(&path[1..]) == new.variables.at(&path[1..]);
            if is_only_used_anew || path.starts("needs") {
                continue;
            }
            let mut found = Vec::new();
            let mut written_at = &path[..];
            if let Some((setting, rest)) = setting_at(new, &path) {
                for read in reads_of(setting, rest) {
                    self.add_edits_of_read(old, new, &read, &mut found);
                }
                written_at = &path[..path.len() - rest.len()];
            }
            found.push(self.config_edit(old, new, written_at));
            let feeds_a_secret = new
                .secret_variables()
                .any(|(name, _)| path.get(1) == Some(name));
            if !path.starts("vars") || feeds_a_secret {
                for edit in &mut found {
                    edit.before.shown = None;
                    edit.after.shown = None;
                }
            }
            edits.extend(found);
        }
        edits
    }

    fn config_edit(&self, old: &Unit, new: &Unit, path: &[String]) -> ValueChange {
        ValueChange {
            subject: Subject::Config(path.to_vec()),
            before: config_value(self.old, old, path),
            after: config_value(self.new, new, path),
        }
    }

    fn add_edits_of_read(
        &self,
        old: &Unit,
        new: &Unit,
        read: &KeyPath,
        edits: &mut Vec<ValueChange>,
    ) {
        let every_derivation = self
            .new
            .config
            .clusters
            .as_ref()
            .map_or(0, |clusters| clusters.derive.len());
        let mut trace = |before: &Cluster, after: &Cluster, path: &KeyPath| {
            for difference in differences(path, before.value(path), after.value(path)) {
                self.add_sources(
                    [old, new],
                    [before, after],
                    &difference,
                    every_derivation,
                    edits,
                );
            }
        };
        if let Some((before, after)) = old.cluster.as_ref().zip(new.cluster.as_ref())
            && let Some(path) = doc_path(read)
        {
            trace(before, after, &path);
        } else if read.starts("clusters") {
            for (id, after) in &self.new.clusters {
                if let Some(before) = self.old.clusters.get(id) {
                    trace(before, after, &KeyPath::default());
                }
            }
        } else if read.starts("each")
            && let Some((before, after)) = old.each.as_ref().zip(new.each.as_ref())
        {
            let path: KeyPath = read.iter().skip(2).collect();
            let changed = differences(&path, before.doc().at(&path), after.doc().at(&path));
            for difference in &changed {
                self.add_setting_edits(difference, edits);
            }
        }
    }

    /// Adds the written values from which `difference` is derived. Only the first `turn` derivations are considered.
    fn add_sources(
        &self,
        units: [&Unit; 2],
        clusters: [&Cluster; 2],
        difference: &Difference,
        turn: usize,
        edits: &mut Vec<ValueChange>,
    ) {
        let config = &self.new.config;
        let derivations = config
            .clusters
            .as_ref()
            .map_or(&[][..], |clusters| &clusters.derive[..turn]);
        let position = derivations
            .iter()
            .rposition(|derivation| difference.path.starts_with(&derivation.target));
        let position = match position {
            Some(position) if !config.is_stepwise(&difference.path) => position,
            _ => {
                self.add_setting_edits(difference, edits);
                return;
            }
        };
        let derivation = &derivations[position];
        edits.push(self.config_edit(
            units[0],
            units[1],
            &KeyPath::dotted(DERIVE).join(&derivation.target),
        ));
        let reads = derivation.reads();
        let inputs = reads
            .iter()
            .flat_map(|read| differences(read, clusters[0].value(read), clusters[1].value(read)));
        let is_passed_through = |input: &Difference| {
            input.before == difference.before && input.after == difference.after
        };
        for input in inputs
            .sorted_by_key(|input| !is_passed_through(input))
            .take(MAX_INPUTS)
        {
            self.add_sources(units, clusters, &input, position, edits);
        }
    }

    fn add_setting_edits(&self, difference: &Difference, edits: &mut Vec<ValueChange>) {
        let Difference {
            path,
            before,
            after,
        } = difference;
        if let (Some(Value::List(old)), Some(Value::List(new))) = (before, after)
            && old.len().max(new.len()) <= MAX_LIST_ITEMS
        {
            for position in 0..old.len().max(new.len()) {
                for inner in
                    differences(&path.child(position), old.get(position), new.get(position))
                {
                    self.add_setting_edits(&inner, edits);
                }
            }
            return;
        }
        edits.push(ValueChange {
            subject: Subject::Setting(path.to_vec()),
            before: self.setting_value(path, before.as_ref()),
            after: self.setting_value(path, after.as_ref()),
        });
    }

    pub(super) fn setting_value(&self, path: &KeyPath, value: Option<&Value>) -> EditValue {
        let Some(value) = value else {
            return ShortHash::ABSENT.into();
        };
        let secret_paths = self
            .secret_paths
            .get_or_init(|| &self.old.secret_doc_paths() | &self.new.secret_doc_paths());
        let in_a_file = KeyPath::dotted("each.doc").join(path);
        let is_secret = secret_paths
            .iter()
            .any(|secret| secret.overlaps(path) || secret.overlaps(&in_a_file))
            || self.new.config.hiding.hides("", path);
        let is_short = matches!(value, Value::Bool(_) | Value::Number(_) | Value::Text(_));
        EditValue {
            hash: ShortHash::of(value.digest()),
            shown: (is_short && !is_secret).then(|| value.to_string()),
        }
    }
}

/// What fleetrun.yaml has at `path`: the source of its templates, or else the plain value.
pub(super) fn config_value(fleet: &Fleet, unit: &Unit, path: &[String]) -> EditValue {
    let setting = match path.split_first() {
        Some((first, target)) if first == DERIVE => {
            let mut derivations = fleet
                .config
                .clusters
                .iter()
                .flat_map(|clusters| &clusters.derive);
            derivations
                .rfind(|derivation| *derivation.target == *target)
                .map(|derivation| &derivation.setting)
        }
        _ => setting_at(unit, path).map(|(setting, _)| setting),
    };
    let templates = setting.map(Setting::templates).unwrap_or_default();
    if !templates.is_empty() {
        let mut hasher = Hasher::default();
        for written in templates {
            hasher.add(&*written.template.source);
        }
        return ShortHash::of(hasher.finish()).into();
    }
    let plain = match setting {
        Some(setting) if path[0] == DERIVE => setting.render(&unit.scope).ok().flatten(),
        _ => unit.settings.at(path).cloned(),
    };
    plain
        .map_or(ShortHash::ABSENT, |value| ShortHash::of(value.digest()))
        .into()
}

/// The innermost setting along a path of the unit's `settings`, and the rest of that path.
fn setting_at<'a, 'p>(unit: &'a Unit, path: &'p [String]) -> Option<(&'a Setting, &'p [String])> {
    let (key, rest) = path.split_first()?;
    let top = match key.as_str() {
        "vars" => &unit.config.vars,
        "backend" => &unit.config.backend,
        "workspace" => unit.workspace.as_ref()?,
        _ => return None,
    };
    let (setting, rest) = top.descend(rest);
    Some((setting?, rest))
}

/// What the part of `setting` at `rest` reads.
fn reads_of(setting: &Setting, rest: &[String]) -> Vec<KeyPath> {
    let mut reads = Vec::new();
    for written in setting.templates() {
        match written.template.path() {
            Some(whole) if matches!(setting, Setting::Template(_)) => reads.push(whole.join(rest)),
            _ => reads.extend(written.template.reads.iter().map(|read| read.path.clone())),
        }
    }
    reads
}

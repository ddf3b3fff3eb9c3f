//! Says in words why a unit's fingerprint differs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use itertools::Itertools;

use super::trace::Trace;
use crate::{
    model::{
        difference::{Difference, differences},
        digest::Digest,
        key::KeyPath,
        memo::Memo,
        path::RepoPath,
    },
    repo::{
        config::{Stage, setting::Setting, template::doc_path},
        fleet::{Fleet, unit::Unit},
        hcl::reads::FileRead,
    },
};

/// Past this many files, a unit's reasons come from the files that were edited, and not from all that it reads.
const MAX_COMPARED: usize = 100;
const MAX_REASONS: usize = 8;

type Reasons = Arc<Vec<String>>;

pub struct Explainer<'a> {
    base: &'a Fleet,
    head: &'a Fleet,
    secret_paths: BTreeSet<KeyPath>,
    /// Caches the reasons that come from changed files, since thousands of units may share one root.
    by_reads: Memo<(RepoPath, [Vec<Digest>; 2]), Reasons>,
    edited: std::sync::OnceLock<Vec<RepoPath>>,
}

pub fn defining_file(unit: &Unit) -> String {
    match (&unit.cluster, &unit.stage) {
        (Some(cluster), _) => cluster.file.to_string(),
        (None, Some(stage)) => unit
            .each
            .as_ref()
            .map_or(stage.config.at.source.name.clone(), |each| {
                each.path.to_string()
            }),
        (None, None) => unit.root.to_string(),
    }
}

/// Why `unit` is not in the `other` fleet.
pub fn presence(unit: &Unit, other: &Fleet, verb: &str) -> String {
    let has_the_stage = |stage: &Stage| {
        other
            .config
            .stage(&stage.name)
            .is_some_and(|theirs| theirs.each.is_some())
    };
    match &unit.stage {
        Some(stage) if unit.each.is_some() && has_the_stage(stage) => {
            format!("{}: {verb}", defining_file(unit))
        }
        Some(stage)
            if unit
                .cluster
                .as_ref()
                .is_none_or(|cluster| other.clusters.contains_key(&cluster.id)) =>
        {
            format!(
                "{}: {} {verb}",
                stage.config.at.source.name, stage.config.at.key
            )
        }
        _ => format!("{}: {verb}", defining_file(unit)),
    }
}

impl<'a> Explainer<'a> {
    pub fn new(base: &'a Fleet, head: &'a Fleet) -> Self {
        Self {
            base,
            head,
            secret_paths: &base.secret_doc_paths() | &head.secret_doc_paths(),
            by_reads: Memo::default(),
            edited: Default::default(),
        }
    }

    pub fn reasons(&self, old: &Unit, new: &Unit) -> Vec<String> {
        let changed = differences(
            &KeyPath::default(),
            Some(&old.settings),
            Some(&new.settings),
        );
        let from_config = changed
            .iter()
            .flat_map(|difference| self.setting(old, new, difference));
        let key = [old, new].map(|unit| unit.reads.iter().map(|reads| reads.digest).collect());
        let is_vast = |unit: &Unit| {
            unit.reads
                .iter()
                .any(|reads| reads.files.len() > MAX_COMPARED)
        };
        let from_files = if is_vast(old) || is_vast(new) {
            Arc::new(self.edited_files(old, new))
        } else {
            self.by_reads
                .get((new.root.clone(), key), || Arc::new(files(old, new)))
        };
        // A change in `needs` usually comes from a changed file. That file is the clearer reason, so `needs` goes last.
        let (from_settings, from_needs): (Vec<String>, Vec<String>) = from_config
            .unique()
            .partition(|reason| !reason.starts_with("needs "));
        let mut reasons = [from_settings, from_files.to_vec(), from_needs].concat();
        if reasons.len() > MAX_REASONS {
            let more = reasons.split_off(MAX_REASONS - 1).len();
            reasons.push(format!("and {more} more"));
        }
        if reasons.is_empty() {
            reasons.push(format!(
                "{}: {} changed",
                new.config.at.source.name, new.config.at.key
            ));
        }
        reasons
    }

    /// For a unit that reads a great many files. Files that the unit only starts or stops reading are left out.
    fn edited_files(&self, old: &Unit, new: &Unit) -> Vec<String> {
        let before = &self.base.tree;
        let after = &self.head.tree;
        let edited = self.edited.get_or_init(|| {
            let all = before
                .entries()
                .keys()
                .merge(after.entries().keys())
                .dedup();
            all.filter(|path| before.digest(path) != after.digest(path))
                .cloned()
                .collect()
        });
        let mut reasons = Vec::new();
        for path in edited {
            let Some(read) = new
                .reads
                .iter()
                .chain(&old.reads)
                .find_map(|reads| reads.files.get(path))
            else {
                continue;
            };
            let verb = if before.kind(path).is_none() {
                "added"
            } else if after.kind(path).is_none() {
                "removed"
            } else {
                "changed"
            };
            reasons.push(file_reason(path, verb, read));
        }
        reasons
    }

    fn setting(&self, old: &Unit, new: &Unit, difference: &Difference) -> Vec<String> {
        let path = &difference.path;
        let hiding = &self.head.config.hiding;
        let mut secret_variables = [old, new].into_iter().flat_map(Unit::secret_variables);
        let is_secret = path.starts("backend")
            || path.starts("env")
            || path.starts("vars") && secret_variables.any(|(name, _)| path.get(1) == Some(name));
        let show = |difference: &Difference| match &difference.after {
            _ if is_secret || hiding.hides("", &difference.path) => "changed".to_owned(),
            Some(value) if value.has_pending() => "changed".to_owned(),
            _ => difference.values(),
        };
        if path.starts("needs") {
            let list = |side: &Option<_>| {
                side.as_ref()
                    .map_or("nothing".to_owned(), ToString::to_string)
            };
            return vec![format!(
                "needs {} from {}, and needed {}",
                list(&difference.after),
                path[1..].join("."),
                list(&difference.before)
            )];
        }
        let setting = |unit: &'_ Unit| match path.first().map(String::as_str) {
            Some("vars") => Some(unit.config.vars.clone()),
            Some("backend") => Some(unit.config.backend.clone()),
            Some("workspace") => unit.workspace.clone(),
            _ => None,
        };
        let sources = |setting: &Setting| {
            setting
                .templates()
                .iter()
                .map(|written| written.template.source.clone())
                .collect_vec()
        };
        let old_setting = setting(old);
        let new_setting = setting(new);
        let mut causes = Vec::new();
        if let Some(old_setting) = &old_setting
            && let Some(new_setting) = &new_setting
            && let (Some(before), _) = old_setting.descend(&path[1..])
            && let (Some(after), rest) = new_setting.descend(&path[1..])
            && sources(before) == sources(after)
        {
            for written in after.templates() {
                let reads = match written.template.path() {
                    Some(whole) if matches!(after, Setting::Template(_)) => vec![whole.join(rest)],
                    _ => written
                        .template
                        .reads
                        .iter()
                        .map(|read| read.path.clone())
                        .collect(),
                };
                causes.extend(
                    reads
                        .iter()
                        .flat_map(|read| self.read(old, new, read, &show)),
                );
            }
        }
        // If the value is unchanged, the root only started or stopped using it. The root's changed files explain that.
        let is_same =
            path.starts("vars") && old.variables.at(&path[1..]) == new.variables.at(&path[1..]);
        if causes.is_empty() && !is_same {
            let wave = self.head.config.wave(new.wave);
            let key = match wave {
                Some(wave)
                    if path.starts("env") || path.starts("wrapper") && wave.wrapper.is_some() =>
                {
                    wave.at.key.join(path)
                }
                _ if path.starts("wrapper") => path.clone(),
                _ => new.config.at.key.join(path),
            };
            causes.push(format!(
                "{}: {key} {}",
                new.config.at.source.name,
                show(difference)
            ));
        }
        causes
    }

    fn read(
        &self,
        old: &Unit,
        new: &Unit,
        read: &KeyPath,
        show: &dyn Fn(&Difference) -> String,
    ) -> Vec<String> {
        if read.starts("each")
            && let Some(before) = &old.each
            && let Some(after) = &new.each
        {
            let changed = differences(
                read,
                before.value().at(&read[1..]),
                after.value().at(&read[1..]),
            );
            let line = |difference: &Difference| {
                let is_secret = self
                    .secret_paths
                    .iter()
                    .any(|secret| secret.overlaps(&difference.path));
                let key: KeyPath = difference.path.iter().skip(2).collect();
                format!(
                    "{}: {key} {}",
                    after.path,
                    if is_secret {
                        "changed".to_owned()
                    } else {
                        show(difference)
                    }
                )
            };
            return changed.iter().map(line).collect();
        }
        let Some(config) = &self.head.config.clusters else {
            return Vec::new();
        };
        let trace = |old, new, path: &KeyPath| {
            Trace {
                old,
                new,
                config,
                show,
                secret_paths: &self.secret_paths,
            }
            .causes(path)
        };
        match (
            old.cluster.as_deref(),
            new.cluster.as_deref(),
            doc_path(read),
        ) {
            (Some(old), Some(new), Some(path)) => trace(old, new, &path),
            _ if read.starts("clusters") => {
                let before = &self.base.clusters;
                let after = &self.head.clusters;
                let gone = before
                    .values()
                    .filter(|old| !after.contains_key(&old.id))
                    .map(|old| format!("{}: removed", old.file));
                let others = after.values().flat_map(|new| match before.get(&new.id) {
                    Some(old) => trace(old, new, &KeyPath::default()),
                    None => vec![format!("{}: added", new.file)],
                });
                gone.chain(others).collect()
            }
            _ => Vec::new(),
        }
    }
}

fn files(old: &Unit, new: &Unit) -> Vec<String> {
    let before = files_read(old);
    let after = files_read(new);
    let mut ranked = Vec::new();
    for path in before.keys().merge(after.keys()).dedup() {
        let (verb, read) = match (before.get(path), after.get(path)) {
            (Some(old), Some(new)) if old.digest == new.digest => continue,
            (Some(_), Some(new)) => ("changed", new),
            (None, Some(new)) => ("added", new),
            (Some(old), None) => ("removed", old),
            (None, None) => continue,
        };
        // List edited files before the files that those edits made the unit start or stop reading.
        let rank = (verb != "changed", !read.via.is_empty());
        ranked.push((rank, file_reason(path, verb, read)));
    }
    ranked
        .into_iter()
        .sorted()
        .map(|(_, reason)| reason)
        .collect()
}

/// Each file that the unit reads, with the most relevant read of that file.
fn files_read(unit: &Unit) -> BTreeMap<&RepoPath, &FileRead> {
    let all = unit.reads.iter().rev().flat_map(|reads| &reads.files);
    all.sorted_by_key(|(_, read)| read.relevance).collect()
}

fn file_reason(path: &RepoPath, verb: &str, read: &FileRead) -> String {
    if read.via.is_empty() {
        format!("{path}: {verb}")
    } else {
        format!("{path}: {verb}, through {}", read.via)
    }
}

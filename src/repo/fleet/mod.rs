//! The units of one tree: what each runs, what it needs, its wave and its fingerprint.

pub mod backend;
pub mod code;
pub mod each;
mod equality;
mod fingerprint;
mod freezes;
pub mod moves;
mod presence;
mod remote_states;
mod secrets;
mod stack_files;
mod stacks;
mod stages;
#[cfg(test)]
mod tests;
pub mod unit;
pub mod wave_places;

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use itertools::Itertools;
use rayon::prelude::*;

use self::{
    code::Analyser,
    moves::Moves,
    stack_files::StackFiles,
    stacks::LeftOut,
    unit::{Draft, Unit},
};
use super::{
    config::{Config, cluster::Cluster, discover, template::TemplateEnv},
    hcl,
    tree::Tree,
};
use crate::model::{
    digest::Digest,
    id::{ClusterId, UnitId},
    path::RepoPath,
    problem::{Problem, fold},
    value::Value,
};

/// Results that are shared between loading the base and loading the head.
#[derive(Default)]
pub struct FleetCache {
    pub clusters: discover::ClusterCache,
    code: hcl::CodeCache,
}

pub struct Fleet {
    /// The files that it was made from, and that its units run with.
    pub tree: Arc<Tree>,
    pub config: Arc<Config>,
    pub clusters: BTreeMap<ClusterId, Arc<Cluster>>,
    pub units: BTreeMap<UnitId, Unit>,
    pub moves: Moves,
    /// The var files that no unit reads.
    pub unread_var_files: BTreeMap<RepoPath, Option<Digest>>,
    left_out: LeftOut,
    /// The folders of stack files that cannot be read whole.
    unreadable_stacks: BTreeSet<RepoPath>,
    /// With an error among these, the units are only a best effort.
    pub problems: Vec<Problem>,
}

impl Fleet {
    pub fn load(tree: &Arc<Tree>, config: Arc<Config>, cache: &FleetCache) -> Self {
        Self::load_after(None, tree, config, cache)
    }

    /// Gives the same as `load`, and takes over the units that are as in `earlier`.
    pub fn load_after(earlier: Option<&Self>, tree: &Arc<Tree>, config: Arc<Config>, cache: &FleetCache) -> Self {
        let (tree, stack_files) = StackFiles::expand(tree, &config, &cache.code);
        let tree = &tree;
        let clusters: Vec<Arc<Cluster>> = match &config.clusters {
            Some(clusters) => discover::find(tree, clusters)
                .par_iter()
                .map(|found| found.load(tree, clusters, &cache.clusters))
                .collect(),
            None => Vec::new(),
        };
        let mut problems: Vec<Problem> = clusters.iter().flat_map(|cluster| cluster.problems.clone()).collect();
        if let Some(configured) = config.clusters.as_ref().filter(|_| clusters.is_empty()) {
            let message = format!("no cluster is found below {}", configured.path.fixed);
            problems.push(config.at.child("clusters").place().warning(message, "add one, or correct `clusters.path`"));
        }
        problems
            .extend(config.clusters.iter().flat_map(|configured| discover::unread_files(tree, configured, &clusters)));
        for (position, folder) in config
            .policies
            .iter()
            .enumerate()
            .filter(|(_, folder)| !tree.is_folder(folder) && tree.file(folder).is_none())
        {
            // Only a warning, since a set-up step or a submodule may provide the folder.
            let place = config.at.child("policies").child(position).place();
            problems.push(place.warning(format!("{folder} is not in the repository"), "correct the path"));
        }
        let analyser = Analyser::new(tree, &cache.code, &config);
        let mut drafts = stages::drafts(&analyser, &clusters, &cache.clusters, &mut problems);
        let mut left_out = LeftOut::default();
        drafts.extend(stacks::drafts(&analyser, &stack_files.sources, &mut problems, &mut left_out));
        problems.extend(stack_files.problems);
        let mut units: BTreeMap<UnitId, Unit> = BTreeMap::new();
        let finish = |draft: Draft| match earlier.and_then(|earlier| earlier.units.get(&draft.id)) {
            Some(unit) if draft.is_as(unit, &analyser) => (unit.clone(), Vec::new()),
            _ => draft.finish(&analyser),
        };
        for (unit, own) in drafts.into_par_iter().map(finish).collect::<Vec<_>>() {
            problems.extend(own);
            if let Some(other) = units.insert(unit.id.clone(), unit.clone()) {
                let message = format!("two units are called `{}`", other.id);
                problems.push(unit.config.at.error(message, "rename the stage, or one of the folders"));
            }
        }
        problems.extend(remote_states::connect(&analyser, &mut units));
        let clusters = clusters.into_iter().map(|cluster| (cluster.id.clone(), cluster)).collect();
        let read: LazyCell<HashSet<&RepoPath>, _> = LazyCell::new(|| {
            units
                .values()
                .flat_map(|unit| unit.reads.iter().chain(&unit.ignored))
                .unique_by(|reads| reads.digest)
                .flat_map(|reads| reads.files.keys())
                .collect()
        });
        let is_excluded =
            |file: &RepoPath| config.stacks.iter().flat_map(|stack| &stack.exclude).any(|glob| glob.covers(file));
        let var_files = tree.under(&config.home).filter(|file| {
            file.name().trim_end_matches(".json").ends_with(".tfvars") && !is_excluded(file) && !read.contains(file)
        });
        let unread_var_files = var_files.map(|file| (file.clone(), tree.digest(file))).collect();
        drop(read);
        Self {
            moves: Moves::of(&config.moved, &units),
            tree: tree.clone(),
            config,
            clusters,
            units,
            unread_var_files,
            left_out,
            unreadable_stacks: stack_files.unreadable,
            problems: fold(problems),
        }
    }

    /// Whether `from_scratch` names the unit or its cluster.
    pub fn is_from_scratch(&self, unit: &Unit) -> bool {
        let names = [Some(unit.id.as_str()), unit.cluster.as_ref().map(|cluster| cluster.id.as_str())];
        names.into_iter().flatten().any(|name| self.config.from_scratch.iter().any(|glob| glob.is_match(name)))
    }

    /// The environment variables that the unit's wave sets. A list or a map becomes JSON, as `TF_VAR_` takes it.
    pub fn wave_env(&self, unit: &Unit, template_env: &TemplateEnv) -> Result<BTreeMap<String, String>, Problem> {
        let Some(wave) = self.config.wave(unit.wave).filter(|wave| wave.env.entries().next().is_some()) else {
            return Ok(BTreeMap::new());
        };
        let env = unit.render(&wave.env, &unit.scope.clone().within(template_env))?;
        let text = |value: &Value| value.as_str().map_or_else(|| serde_json::json!(value).to_string(), str::to_owned);
        Ok(env
            .entries()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| (name.into(), text(value)))
            .collect())
    }

    /// `unit` under its old id, if `earlier` has that and not the new one.
    pub fn moved_from<'a>(&self, unit: &Unit, earlier: &'a Self) -> Option<&'a Unit> {
        let old = self.moves.from(&unit.id).iter().find_map(|old| earlier.units.get(old));
        old.filter(|_| !earlier.units.contains_key(&unit.id))
    }

    pub fn wrapper(&self, unit: &Unit) -> &[String] {
        self.config.wrapper_of(unit.wave)
    }

    pub fn wave_name(&self, unit: &Unit) -> Option<&str> {
        self.config.wave(unit.wave).map(|wave| wave.name.as_str())
    }

    /// The units that `unit` needs, directly or not, and whose written files it may use, such as a kubeconfig from an
    /// earlier stage. Units of another cluster are left out. The nearest comes last.
    pub fn upstreams_sharing_files<'a>(&'a self, unit: &'a Unit) -> Vec<&'a UnitId> {
        let cluster = |unit: &'a Unit| unit.cluster.as_ref().map(|cluster| &cluster.id);
        let may_share =
            |other: &&'a Unit| other.root != unit.root && cluster(other).is_none_or(|own| Some(own) == cluster(unit));
        let (mut found, mut open) = (indexmap::IndexSet::new(), std::collections::VecDeque::from([unit]));
        while let Some(next) = open.pop_front() {
            let needed = next.needs.iter().filter_map(|need| self.units.get(&need.unit)).filter(may_share);
            open.extend(needed.filter(|other| found.insert(&other.id)));
        }
        found.into_iter().rev().collect()
    }

    /// For each unit, those that need it.
    pub fn dependents(&self) -> BTreeMap<&UnitId, Vec<(&Unit, &unit::Need)>> {
        let mut dependents: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for unit in self.units.values() {
            unit.needs.iter().for_each(|need| dependents.entry(&need.unit).or_default().push((unit, need)));
        }
        dependents
    }
}

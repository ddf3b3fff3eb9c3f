//! The units of one tree: what each runs, what it needs, its wave and its fingerprint.

pub mod backend;
pub mod cluster_edits;
pub mod code;
pub mod each;
mod equality;
mod fingerprint;
mod freezes;
pub mod graph;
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
    sync::{Arc, OnceLock},
};

use itertools::Itertools;
use rayon::prelude::*;

use self::{
    code::Analyser,
    graph::UnitGraph,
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
    /// The files that the fleet was made from, and that its units run with.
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
    /// Built from `units` when it is first asked for.
    graph: OnceLock<UnitGraph>,
}

impl Fleet {
    pub fn load(tree: &Arc<Tree>, config: Arc<Config>, cache: &FleetCache) -> Self {
        Self::load_after(None, tree, config, cache)
    }

    /// Gives the same as `load`, and takes over the units that are as in `earlier`.
    pub fn load_after(
        earlier: Option<&Self>,
        tree: &Arc<Tree>,
        config: Arc<Config>,
        cache: &FleetCache,
    ) -> Self {
        let (tree, stack_files) = StackFiles::expand(tree, &config, &cache.code);
        let mut problems = Vec::new();
        let clusters = load_clusters(&tree, &config, cache, &mut problems);
        problems.extend(missing_policies(&tree, &config));

        let analyser = Analyser::new(&tree, &cache.code, &config);
        let mut drafts = stages::drafts(&analyser, &clusters, &cache.clusters, &mut problems);
        let mut left_out = LeftOut::default();
        drafts.extend(stacks::drafts(
            &analyser,
            &stack_files.sources,
            &mut problems,
            &mut left_out,
        ));
        problems.extend(stack_files.problems);
        let mut units = finish_drafts(drafts, earlier, &analyser, &mut problems);
        problems.extend(remote_states::connect(&analyser, &mut units));

        Self {
            moves: Moves::of(&config.moved, &units),
            unread_var_files: unread_var_files(&tree, &config, &units),
            tree,
            config,
            clusters: clusters
                .into_iter()
                .map(|cluster| (cluster.id.clone(), cluster))
                .collect(),
            units,
            left_out,
            unreadable_stacks: stack_files.unreadable,
            problems: fold(problems),
            graph: OnceLock::new(),
        }
    }

    pub fn graph(&self) -> &UnitGraph {
        self.graph.get_or_init(|| UnitGraph::of(&self.units))
    }

    /// Whether `from_scratch` names the unit or its cluster.
    pub fn is_from_scratch(&self, unit: &Unit) -> bool {
        let names = [
            Some(unit.id.as_str()),
            unit.cluster.as_ref().map(|cluster| cluster.id.as_str()),
        ];
        names.into_iter().flatten().any(|name| {
            self.config
                .from_scratch
                .iter()
                .any(|glob| glob.is_match(name))
        })
    }

    /// The environment variables that the unit's wave sets. A list or a map becomes JSON, as `TF_VAR_` takes it.
    pub fn wave_env(
        &self,
        unit: &Unit,
        template_env: &TemplateEnv,
    ) -> Result<BTreeMap<String, String>, Problem> {
        let Some(wave) = self
            .config
            .wave(unit.wave)
            .filter(|wave| wave.env.entries().next().is_some())
        else {
            return Ok(BTreeMap::new());
        };
        let env = unit.render(&wave.env, &unit.scope.clone().within(template_env))?;
        let text = |value: &Value| {
            value
                .as_str()
                .map_or_else(|| serde_json::json!(value).to_string(), str::to_owned)
        };
        Ok(env
            .entries()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| (name.into(), text(value)))
            .collect())
    }

    /// `unit` under its old id, if `earlier` has the old id and not the new one.
    pub fn moved_from<'a>(&self, unit: &Unit, earlier: &'a Self) -> Option<&'a Unit> {
        let old = self
            .moves
            .from(&unit.id)
            .iter()
            .find_map(|old_id| earlier.units.get(old_id))?;
        if earlier.units.contains_key(&unit.id) {
            None
        } else {
            Some(old)
        }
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
        let cluster_id = unit.cluster.as_ref().map(|cluster| &cluster.id);
        let may_share = |other: &Unit| {
            other.root != unit.root
                && other
                    .cluster
                    .as_ref()
                    .is_none_or(|cluster| Some(&cluster.id) == cluster_id)
        };
        self.graph()
            .upstream(&unit.id, may_share)
            .into_iter()
            .rev()
            .map(|upstream| &upstream.id)
            .collect()
    }
}

fn load_clusters(
    tree: &Tree,
    config: &Config,
    cache: &FleetCache,
    problems: &mut Vec<Problem>,
) -> Vec<Arc<Cluster>> {
    let Some(configured) = &config.clusters else {
        return Vec::new();
    };
    let clusters: Vec<Arc<Cluster>> = discover::find(tree, configured)
        .par_iter()
        .map(|found| found.load(tree, configured, &cache.clusters))
        .collect();
    problems.extend(clusters.iter().flat_map(|cluster| cluster.problems.clone()));
    if clusters.is_empty() {
        let message = format!("no cluster is found below {}", configured.path.fixed);
        problems.push(
            config
                .at
                .child("clusters")
                .place()
                .warning(message, "add one, or correct `clusters.path`"),
        );
    }
    problems.extend(discover::unread_files(tree, configured, &clusters));
    clusters
}

/// Only warnings, since a set-up step or a submodule may provide the folder.
fn missing_policies(tree: &Tree, config: &Config) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (position, folder) in config.policies.iter().enumerate() {
        if !tree.is_folder(folder) && tree.file(folder).is_none() {
            let place = config.at.child("policies").child(position).place();
            problems.push(place.warning(
                format!("{folder} is not in the repository"),
                "correct the path",
            ));
        }
    }
    problems
}

/// Gives each draft its fingerprint, or takes over the unit of `earlier` if that would come out the same.
fn finish_drafts(
    drafts: Vec<Draft>,
    earlier: Option<&Fleet>,
    analyser: &Analyser<'_>,
    problems: &mut Vec<Problem>,
) -> BTreeMap<UnitId, Unit> {
    let finish = |draft: Draft| match earlier.and_then(|earlier| earlier.units.get(&draft.id)) {
        Some(unit) if draft.is_as(unit, analyser) => (unit.clone(), Vec::new()),
        _ => draft.finish(analyser),
    };
    let finished: Vec<_> = drafts.into_par_iter().map(finish).collect();
    let mut units = BTreeMap::new();
    for (unit, unit_problems) in finished {
        problems.extend(unit_problems);
        if let Some(other) = units.insert(unit.id.clone(), unit.clone()) {
            let message = format!("two units are called `{}`", other.id);
            problems.push(
                unit.config
                    .at
                    .error(message, "rename the stage, or one of the folders"),
            );
        }
    }
    units
}

fn unread_var_files(
    tree: &Tree,
    config: &Config,
    units: &BTreeMap<UnitId, Unit>,
) -> BTreeMap<RepoPath, Option<Digest>> {
    let read_files: LazyCell<HashSet<&RepoPath>, _> = LazyCell::new(|| {
        units
            .values()
            .flat_map(|unit| unit.reads.iter().chain(&unit.ignored))
            .unique_by(|reads| reads.digest)
            .flat_map(|reads| reads.files.keys())
            .collect()
    });
    let is_var_file = |file: &RepoPath| file.name().trim_end_matches(".json").ends_with(".tfvars");
    let is_excluded = |file: &RepoPath| {
        config
            .stacks
            .iter()
            .flat_map(|stack| &stack.exclude)
            .any(|glob| glob.covers(file))
    };
    tree.under(&config.home)
        .filter(|file| is_var_file(file) && !is_excluded(file) && !read_files.contains(file))
        .map(|file| (file.clone(), tree.digest(file)))
        .collect()
}

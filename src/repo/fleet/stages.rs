//! The units that stages make, and which outputs pass between them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock},
};

use rayon::prelude::*;

use super::{
    code::{Analyser, Code},
    each::{self, EachFile},
    equality::Index,
    unit::{Draft, Link, Need},
};
use crate::{
    model::{
        digest::{Digest, Hasher},
        id::{StageName, UnitId},
        memo::Memo,
        output::OutputNames,
        problem::{Place, Problem},
        text::some_of,
        value::Value,
    },
    repo::{
        config::{
            self, Stage, StageScope as Runs, Tool, UnitConfig,
            cluster::Cluster,
            discover,
            pattern::Captures,
            setting::{Setting, WrittenTemplate},
            template::{Scope, Template},
        },
        hcl::{code_files::code_files, terragrunt},
    },
};

/// What one unit of a stage is for.
#[derive(Clone, Copy)]
enum StageSubject<'a> {
    Fleet,
    Cluster(&'a Arc<Cluster>),
    File(&'a Arc<EachFile>),
}

/// The files that each stage's `each` matches.
type EachFiles<'a> = BTreeMap<&'a StageName, Vec<Arc<EachFile>>>;

pub fn drafts(
    analyser: &Analyser<'_>,
    clusters: &[Arc<Cluster>],
    cache: &discover::ClusterCache,
    problems: &mut Vec<Problem>,
) -> Vec<Draft> {
    let docs = Value::list(clusters.iter().map(|cluster| cluster.doc.clone()));
    let stages = &analyser.config.stages;
    let files: EachFiles<'_> = stages
        .iter()
        .map(|stage| {
            (
                &stage.name,
                each::files(analyser.tree, stage, cache, problems),
            )
        })
        .collect();
    let mut drafts = Vec::with_capacity(clusters.len() * stages.len());
    for stage in stages {
        problems.extend(missing_root(analyser, stage));
        let code = analyser.code(&stage.root, stage.config.tool);
        let stage_needs = stage_needs(analyser, stage, &code, &files);
        let unit_config = with_spread(stage, &code, problems);
        let subjects: Vec<StageSubject<'_>> = match stage.scope {
            Runs::Cluster => clusters.iter().map(StageSubject::Cluster).collect(),
            Runs::Fleet if stage.each.is_some() => {
                files[&stage.name].iter().map(StageSubject::File).collect()
            }
            Runs::Fleet => vec![StageSubject::Fleet],
        };
        let draft = |(subject, problems): (StageSubject<'_>, &mut Vec<Problem>)| {
            let mut needs = Vec::with_capacity(stage_needs.len());
            for stage_need in &stage_needs {
                needs.extend(stage_need.needs(
                    subject,
                    clusters,
                    code.reads_remote_state,
                    problems,
                ));
            }
            let of_the_fleet = || Scope::of(None).with("clusters", docs.clone());
            let scope = match subject {
                StageSubject::Fleet => of_the_fleet(),
                StageSubject::Cluster(cluster) => Scope::of(Some(&cluster.doc)),
                StageSubject::File(file) => of_the_fleet().with("each", file.value()),
            };
            Draft {
                id: subject.unit_id(&stage.name),
                stage: Some(stage.clone()),
                cluster: subject.cluster().cloned(),
                each: subject.file().cloned(),
                captures: subject.captures(),
                root: stage.root.clone(),
                tool: stage.config.tool,
                config: unit_config.clone(),
                scope,
                workspace: stage.workspace.clone(),
                var_files: Vec::new(),
                backend_files: Vec::new(),
                generated_in: None,
                code: code.clone(),
                needs,
            }
        };
        let mut problems_by_subject: Vec<Vec<Problem>> =
            subjects.iter().map(|_| Vec::new()).collect();
        drafts.par_extend(
            subjects
                .into_par_iter()
                .zip(&mut problems_by_subject)
                .map(draft),
        );
        problems.extend(problems_by_subject.into_iter().flatten());
    }
    if stages.iter().any(|stage| stage.when.is_some()) {
        without_skipped(drafts, problems)
    } else {
        drafts
    }
}

impl<'a> StageSubject<'a> {
    fn unit_id(self, stage: &StageName) -> UnitId {
        match self {
            Self::Fleet => UnitId::of_stage(None, stage),
            Self::Cluster(cluster) => UnitId::of_stage(Some(&cluster.id), stage),
            Self::File(file) => file.unit_id(stage),
        }
    }

    fn name(self) -> Option<Arc<str>> {
        match self {
            Self::Fleet => None,
            Self::Cluster(cluster) => Some(cluster.id.as_str().into()),
            Self::File(file) => Some(file.name.clone()),
        }
    }

    fn cluster(self) -> Option<&'a Arc<Cluster>> {
        if let Self::Cluster(cluster) = self {
            Some(cluster)
        } else {
            None
        }
    }

    fn file(self) -> Option<&'a Arc<EachFile>> {
        if let Self::File(file) = self {
            Some(file)
        } else {
            None
        }
    }

    fn captures(self) -> Arc<Captures> {
        match self {
            Self::Fleet => Arc::default(),
            Self::Cluster(cluster) => cluster.captures.clone(),
            Self::File(file) => Arc::new(file.captures.clone()),
        }
    }

    /// What an `of` condition sees as `this`.
    fn doc(self) -> Value {
        match self {
            Self::Fleet => Value::Null,
            Self::Cluster(cluster) => cluster.doc.clone(),
            Self::File(file) => file.doc(),
        }
    }
}

/// The stage's config, with a template added to `vars` for each variable that `spread` may feed.
fn with_spread(stage: &Stage, code: &Code, problems: &mut Vec<Problem>) -> Arc<UnitConfig> {
    let config = &stage.config;
    let Some(path) = &stage.spread else {
        return config.clone();
    };
    let at = config.at.child("spread");
    if code.module.is_none() && code.problems.is_empty() {
        problems.push(at.error(
            "the root's variables cannot be read from this repository",
            "list them in `vars`",
        ));
    }
    let declared = code
        .module
        .iter()
        .flat_map(|module| module.variables.keys());
    let spread = declared
        .filter(|name| config.vars.get(name).is_none())
        .map(|name| {
            let written = WrittenTemplate {
                template: Template::optional(path.child(name)),
                at: at.clone(),
            };
            (name.clone(), Setting::Template(Arc::new(written)))
        });
    let vars = config
        .vars
        .entries()
        .map(|(name, setting)| (name.to_owned(), setting.clone()))
        .chain(spread);
    Arc::new(UnitConfig {
        vars: Setting::Map(vars.collect()),
        ..UnitConfig::clone(config)
    })
}

/// Drops the units whose `when` is false. A unit that needed one still runs after the dropped unit's own needs.
fn without_skipped(drafts: Vec<Draft>, problems: &mut Vec<Problem>) -> Vec<Draft> {
    let mut kept = Vec::new();
    let mut skipped = BTreeMap::new();
    for draft in drafts {
        if is_skipped(&draft, problems) {
            skipped.insert(draft.id, draft.needs);
        } else {
            kept.push(draft);
        }
    }
    if skipped.is_empty() {
        return kept;
    }
    for draft in &mut kept {
        let mut seen = BTreeSet::new();
        while let Some(position) = draft
            .needs
            .iter()
            .position(|need| skipped.contains_key(&need.unit))
        {
            let gone = draft.needs.remove(position).unit;
            if seen.insert(gone.clone()) {
                for need in &skipped[&gone] {
                    draft.needs.push(Need {
                        used: OutputNames::nothing(),
                        link: Link::State,
                        ..need.clone()
                    });
                }
            }
        }
    }
    kept
}

/// A unit whose `when` cannot be evaluated is kept, with a problem.
fn is_skipped(draft: &Draft, problems: &mut Vec<Problem>) -> bool {
    let Some(when) = draft.stage.as_ref().and_then(|stage| stage.when.as_ref()) else {
        return false;
    };
    match when.holds(&draft.scope) {
        Ok(holds) => !holds,
        Err(failure) => {
            problems.push(draft.blame(failure));
            false
        }
    }
}

fn missing_root(analyser: &Analyser<'_>, stage: &Stage) -> Option<Problem> {
    let tree = analyser.tree;
    let tool = stage.config.tool;
    let root = tree
        .resolve(&stage.root)
        .path
        .unwrap_or_else(|| stage.root.clone());
    let has_code = match tool {
        Tool::Terragrunt => terragrunt::config_file(tree, &root).is_some(),
        _ => !code_files(tree, &root, tool).is_empty(),
    };
    if has_code || tree.submodule(&root).is_some() {
        return None;
    }
    let wanted = if tool == Tool::Terragrunt {
        "terragrunt.hcl"
    } else {
        "Terraform code"
    };
    let fix = "correct the path; it starts from this file's folder";
    Some(
        stage
            .config
            .at
            .child("root")
            .error(format!("{} holds no {wanted}", stage.root), fix),
    )
}

/// One entry of a stage's `needs`, worked out as far as it is the same for every cluster.
struct ResolvedNeed<'a> {
    need: &'a config::StageNeed,
    upstream: &'a Stage,
    /// The files that the upstream stage's `each` matches.
    files: &'a [Arc<EachFile>],
    /// Whether the entry stands for all units of the upstream stage.
    is_many: bool,
    place: Arc<Place>,
    alias: Arc<str>,
    variables: Arc<BTreeSet<String>>,
    used: OutputNames,
    /// Caches the clusters that `of` matches, by a hash of the values that it reads from `this`.
    picked: Memo<Digest, Result<Picked, Problem>>,
    index: OnceLock<Option<Index>>,
}

type Picked = Arc<Vec<Arc<Cluster>>>;

fn stage_needs<'a>(
    analyser: &Analyser<'a>,
    stage: &'a Stage,
    code: &Code,
    files: &'a EachFiles<'_>,
) -> Vec<ResolvedNeed<'a>> {
    let declared = code
        .module
        .iter()
        .flat_map(|module| module.variables.keys());
    let unset: Vec<&String> = declared
        .filter(|name| stage.config.vars.get(name).is_none())
        .collect();
    // The stage that a need names, and the unset variables for which that stage has an output.
    let offered = |need: &config::StageNeed| -> Option<(&'a Stage, BTreeSet<String>)> {
        let upstream = analyser.config.stage(&need.stage)?;
        let upstream_code = analyser.code(&upstream.root, upstream.config.tool);
        if needs_many(stage, need, upstream) {
            return Some((upstream, BTreeSet::new()));
        }
        let is_output = |name: &&String| {
            upstream_code
                .module
                .as_ref()
                .is_none_or(|module| module.outputs().any(|output| output == *name))
        };
        Some((
            upstream,
            unset.iter().copied().filter(is_output).cloned().collect(),
        ))
    };
    // If two needs have an output of the same name, the one without `of` (the cluster's own) feeds the variable.
    let fed_without_of: BTreeSet<String> = stage
        .needs
        .iter()
        .filter(|need| need.of.is_none())
        .filter_map(offered)
        .flat_map(|(_, names)| names)
        .collect();
    let mut stage_needs = Vec::new();
    for need in &stage.needs {
        let Some((upstream, mut variables)) = offered(need) else {
            continue;
        };
        let Some(files) = files.get(&upstream.name) else {
            continue;
        };
        if need.of.is_some() {
            variables.retain(|name| !fed_without_of.contains(name));
        }
        let is_many = needs_many(stage, need, upstream);
        stage_needs.push(ResolvedNeed {
            need,
            upstream,
            files,
            is_many,
            place: Arc::new(need.at.place()),
            alias: need.alias.as_str().into(),
            used: used_outputs(stage, need, is_many, &variables),
            variables: Arc::new(variables),
            picked: Memo::default(),
            index: OnceLock::new(),
        });
    }
    stage_needs
}

/// Whether `need` stands for all units of `upstream`.
fn needs_many(stage: &Stage, need: &config::StageNeed, upstream: &Stage) -> bool {
    match upstream.scope {
        Runs::Cluster => stage.scope == Runs::Fleet && need.of.is_none(),
        // Two stages with the same `each` pair up file by file, as the stages of one cluster do.
        Runs::Fleet => upstream.each.is_some() && upstream.each != stage.each,
    }
}

/// The outputs that the stage consumes through `need`: those that its `vars` read, and those that feed `variables`.
fn used_outputs(
    stage: &Stage,
    need: &config::StageNeed,
    is_many: bool,
    variables: &BTreeSet<String>,
) -> OutputNames {
    // The path is `needs.ALIAS.OUTPUT`, or with many units `needs.ALIAS.ENTRY.OUTPUT`.
    let output_position = if is_many { 3 } else { 2 };
    let mut names = variables.clone();
    for read in stage
        .config
        .vars
        .templates()
        .into_iter()
        .flat_map(|written| &written.template.reads)
    {
        let is_of_need =
            read.path.starts("needs") && read.path.get(1).is_none_or(|alias| *alias == need.alias);
        if is_of_need && (!read.shallow || read.path.len() > 2) {
            let Some(name) = read.path.get(output_position) else {
                return OutputNames::All;
            };
            names.insert(name.clone());
        }
    }
    OutputNames::These(Arc::new(names))
}

impl ResolvedNeed<'_> {
    fn needs(
        &self,
        needer: StageSubject<'_>,
        all: &[Arc<Cluster>],
        through_state: bool,
        problems: &mut Vec<Problem>,
    ) -> Vec<Need> {
        let handed = |subject: StageSubject<'_>| Need {
            unit: subject.unit_id(&self.need.stage),
            used: self.used.clone(),
            link: Link::Passed {
                alias: self.alias.clone(),
                entry: if self.is_many { subject.name() } else { None },
                variables: self.variables.clone(),
            },
            place: self.place.clone(),
        };
        let mut needs = match (self.upstream.scope, &self.need.of) {
            (Runs::Fleet, _) if self.upstream.each.is_none() => vec![handed(StageSubject::Fleet)],
            (Runs::Fleet, _) if self.is_many => self
                .files
                .iter()
                .map(StageSubject::File)
                .map(handed)
                .collect(),
            (Runs::Cluster, None) if self.is_many => {
                all.iter().map(StageSubject::Cluster).map(handed).collect()
            }
            (Runs::Cluster, Some(of)) => match self.pick(of, needer, all) {
                Ok(picked) => picked
                    .iter()
                    .map(StageSubject::Cluster)
                    .map(handed)
                    .collect(),
                Err(problem) => {
                    problems.push(problem);
                    Vec::new()
                }
            },
            _ => vec![handed(needer)],
        };
        if through_state {
            for need in needs.clone() {
                needs.push(Need {
                    used: OutputNames::All,
                    link: Link::State,
                    ..need
                });
            }
        }
        needs
    }

    /// The clusters for which `of` holds.
    fn matching_clusters(
        &self,
        of: &WrittenTemplate,
        this: &Value,
        all: &[Arc<Cluster>],
    ) -> Result<Picked, Problem> {
        let index = self
            .index
            .get_or_init(|| Index::of(&of.template.source, all));
        let candidates = index.as_ref().and_then(|index| index.candidates(this));
        let mut picked = Vec::new();
        for position in candidates.unwrap_or_else(|| (0..all.len()).collect()) {
            let cluster = &all[position];
            match of.holds(&Scope::of(Some(&cluster.doc)).with("this", this.clone())) {
                Ok(true) => picked.push(cluster.clone()),
                Err(failure) if cluster.problems.is_empty() => return Err(cluster.blame(failure)),
                Ok(false) | Err(_) => {}
            }
        }
        Ok(Arc::new(picked))
    }

    /// The one cluster that `of` picks. `None` if `of` matches the cluster of `needer`.
    fn pick(
        &self,
        of: &WrittenTemplate,
        needer: StageSubject<'_>,
        all: &[Arc<Cluster>],
    ) -> Result<Option<Arc<Cluster>>, Problem> {
        let this = needer.doc();
        let mut key = Hasher::default();
        for read in of
            .template
            .reads
            .iter()
            .filter(|read| read.path.starts("this"))
        {
            this.at(&read.path[1..])
                .unwrap_or(&Value::Null)
                .feed(&mut key);
        }
        let picked = self
            .picked
            .get(key.finish(), || self.matching_clusters(of, &this, all))?;
        if let Some(needing_cluster) = needer.cluster()
            && picked
                .iter()
                .any(|cluster| cluster.id == needing_cluster.id)
        {
            return Ok(None);
        }
        match picked.as_slice() {
            [] => {
                let message = format!("no cluster matches, so `needs.{}` is null", self.alias);
                Err(of.at.place().warning(message, "check the condition"))
            }
            [only] => Ok(Some(only.clone())),
            several => Err(of.at.error(
                format!("more than one cluster matches: {}", some_of(several.iter().map(|cluster| &cluster.id), 3)),
                "narrow the condition; `this` is the needing cluster, as in `cluster.region == this.cluster.region`",
            )),
        }
    }
}

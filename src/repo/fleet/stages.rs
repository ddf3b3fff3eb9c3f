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

/// By stage.
type EachFiles<'a> = BTreeMap<&'a StageName, Vec<Arc<EachFile>>>;

pub fn drafts(
    analyser: &Analyser<'_>,
    clusters: &[Arc<Cluster>],
    cache: &discover::ClusterCache,
    problems: &mut Vec<Problem>,
) -> Vec<Draft> {
    let docs = Value::list(clusters.iter().map(|cluster| cluster.doc.clone()));
    let stages = &analyser.config.stages;
    let files: EachFiles<'_> =
        stages.iter().map(|stage| (&stage.name, each::files(analyser.tree, stage, cache, problems))).collect();
    let mut drafts = Vec::with_capacity(clusters.len() * stages.len());
    for stage in stages {
        problems.extend(missing_root(analyser, stage));
        let code = analyser.code(&stage.root, stage.config.tool);
        let stage_needs = stage_needs(analyser, stage, &code, &files);
        let unit_config = with_spread(stage, &code, problems);
        let subjects: Vec<StageSubject<'_>> = match stage.scope {
            Runs::Cluster => clusters.iter().map(StageSubject::Cluster).collect(),
            Runs::Fleet if stage.each.is_some() => files[&stage.name].iter().map(StageSubject::File).collect(),
            Runs::Fleet => vec![StageSubject::Fleet],
        };
        let draft = |(subject, problems): (StageSubject<'_>, &mut Vec<Problem>)| {
            let mut needs = Vec::with_capacity(stage_needs.len());
            for stage_need in &stage_needs {
                needs.extend(stage_need.needs(subject, clusters, code.reads_remote_state, problems));
            }
            let of_the_fleet = || Scope::of(None).with("clusters", docs.clone());
            let (cluster, each, captures, scope) = match subject {
                StageSubject::Fleet => (None, None, Default::default(), of_the_fleet()),
                StageSubject::Cluster(own) => {
                    (Some(own.clone()), None, own.captures.clone(), Scope::of(Some(&own.doc)))
                }
                StageSubject::File(own) => {
                    (None, Some(own.clone()), own.captures.clone().into(), of_the_fleet().with("each", own.value()))
                }
            };
            Draft {
                id: subject.unit_id(&stage.name),
                stage: Some(stage.clone()),
                cluster,
                each,
                captures,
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
        let mut found: Vec<Vec<Problem>> = subjects.iter().map(|_| Vec::new()).collect();
        drafts.par_extend(subjects.into_par_iter().zip(&mut found).map(draft));
        problems.extend(found.into_iter().flatten());
    }
    if stages.iter().any(|stage| stage.when.is_some()) { without_skipped(drafts, problems) } else { drafts }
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

    fn cluster(self) -> Option<&'a Cluster> {
        if let Self::Cluster(cluster) = self { Some(cluster) } else { None }
    }
}

/// The stage's config, with a template added to `vars` for each variable that `spread` may feed.
fn with_spread(stage: &Stage, code: &Code, problems: &mut Vec<Problem>) -> Arc<UnitConfig> {
    let (Some(path), own) = (&stage.spread, &stage.config) else { return stage.config.clone() };
    let at = own.at.child("spread");
    if code.module.is_none() && code.problems.is_empty() {
        problems.push(at.error("the root's variables cannot be read from this repository", "list them in `vars`"));
    }
    let declared = code.module.iter().flat_map(|module| module.variables.keys());
    let spread = declared.filter(|name| own.vars.get(name).is_none()).map(|name| {
        let written = WrittenTemplate { template: Template::optional(path.child(name)), at: at.clone() };
        (name.clone(), Setting::Template(Arc::new(written)))
    });
    let vars = own.vars.entries().map(|(name, setting)| (name.to_owned(), setting.clone())).chain(spread);
    Arc::new(UnitConfig { vars: Setting::Map(vars.collect()), ..UnitConfig::clone(own) })
}

/// Drops the units whose `when` is false. A unit that needed one still runs after the dropped unit's own needs.
fn without_skipped(drafts: Vec<Draft>, problems: &mut Vec<Problem>) -> Vec<Draft> {
    let (mut kept, mut skipped) = (Vec::new(), BTreeMap::new());
    for draft in drafts {
        let when = draft.stage.as_ref().and_then(|stage| stage.when.as_ref());
        let holds = when.map_or(Ok(true), |when| when.holds(&draft.scope)).map_err(|failure| draft.blame(failure));
        match holds.map_err(|problem| problems.push(problem)) {
            Ok(false) => drop(skipped.insert(draft.id, draft.needs)),
            _ => kept.push(draft),
        }
    }
    for draft in kept.iter_mut().filter(|_| !skipped.is_empty()) {
        let mut seen = BTreeSet::new();
        while let Some(position) = draft.needs.iter().position(|need| skipped.contains_key(&need.unit)) {
            let gone = draft.needs.remove(position).unit;
            let above = skipped.get(&gone).filter(|_| seen.insert(gone.clone())).into_iter().flatten();
            draft.needs.extend(above.map(|need| Need {
                used: OutputNames::nothing(),
                link: Link::State,
                ..need.clone()
            }));
        }
    }
    kept
}

fn missing_root(analyser: &Analyser<'_>, stage: &Stage) -> Option<Problem> {
    let (tree, tool) = (analyser.tree, stage.config.tool);
    let root = tree.resolve(&stage.root).path.unwrap_or_else(|| stage.root.clone());
    let (present, wanted) = match tool {
        Tool::Terragrunt => (terragrunt::config_file(tree, &root).is_some(), "terragrunt.hcl"),
        _ => (!code_files(tree, &root, tool).is_empty(), "Terraform code"),
    };
    let problem = || {
        stage
            .config
            .at
            .child("root")
            .error(format!("{} holds no {wanted}", stage.root), "correct the path; it starts from this file's folder")
    };
    (!present && tree.submodule(&root).is_none()).then(problem)
}

/// One entry of a stage's `needs`, worked out as far as it is the same for every cluster.
struct StageNeed<'a> {
    need: &'a config::StageNeed,
    upstream: &'a Stage,
    /// Those of its `each`.
    files: &'a [Arc<EachFile>],
    /// Whether it stands for all units of that stage.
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
) -> Vec<StageNeed<'a>> {
    // Two stages with the same `each` pair up file by file, as those of one cluster do.
    let is_many = |need: &config::StageNeed, upstream: &Stage| match upstream.scope {
        Runs::Cluster => stage.scope == Runs::Fleet && need.of.is_none(),
        Runs::Fleet => upstream.each.is_some() && upstream.each != stage.each,
    };
    let declared = code.module.iter().flat_map(|module| module.variables.keys());
    let open: Vec<&String> = declared.filter(|name| stage.config.vars.get(name).is_none()).collect();
    let offered = |need: &config::StageNeed| -> Option<(&'a Stage, BTreeSet<String>)> {
        let upstream = analyser.config.stage(&need.stage)?;
        let code = analyser.code(&upstream.root, upstream.config.tool);
        let gives =
            |name: &&String| code.module.as_ref().is_none_or(|module| module.outputs().any(|output| output == *name));
        Some((upstream, open.iter().copied().filter(gives).filter(|_| !is_many(need, upstream)).cloned().collect()))
    };
    // If two needs have an output of the same name, the one without `of` (the cluster's own) feeds the variable.
    let own: BTreeSet<String> =
        stage.needs.iter().filter(|need| need.of.is_none()).filter_map(offered).flat_map(|(_, names)| names).collect();
    let stage_need = |need: &'a config::StageNeed| {
        let (upstream, mut variables) = offered(need)?;
        variables.retain(|name| need.of.is_none() || !own.contains(name));
        let is_many = is_many(need, upstream);
        let reads = stage.config.vars.templates().into_iter().flat_map(|written| &written.template.reads);
        let own_reads =
            reads.filter(|read| read.path.starts("needs") && read.path.get(1).is_none_or(|alias| *alias == need.alias));
        let names = own_reads
            .filter(|read| !read.shallow || read.path.len() > 2)
            .map(|read| read.path.get(2 + usize::from(is_many)).cloned());
        let names: Option<BTreeSet<String>> = names.chain(variables.iter().cloned().map(Some)).collect();
        Some(StageNeed {
            need,
            upstream,
            files: files.get(&upstream.name)?,
            is_many,
            place: Arc::new(need.at.place()),
            alias: need.alias.as_str().into(),
            variables: Arc::new(variables),
            used: names.map_or(OutputNames::All, |names| OutputNames::These(Arc::new(names))),
            picked: Memo::default(),
            index: OnceLock::new(),
        })
    };
    stage.needs.iter().filter_map(stage_need).collect()
}

impl StageNeed<'_> {
    fn needs(
        &self,
        own: StageSubject<'_>,
        all: &[Arc<Cluster>],
        through_state: bool,
        problems: &mut Vec<Problem>,
    ) -> Vec<Need> {
        let handed = |subject: StageSubject<'_>| Need {
            unit: subject.unit_id(&self.need.stage),
            used: self.used.clone(),
            link: Link::Passed {
                alias: self.alias.clone(),
                entry: self.is_many.then(|| subject.name()).flatten(),
                variables: self.variables.clone(),
            },
            place: self.place.clone(),
        };
        let mut needs = match (self.upstream.scope, &self.need.of) {
            (Runs::Fleet, _) if self.upstream.each.is_none() => vec![handed(StageSubject::Fleet)],
            (Runs::Fleet, _) if self.is_many => self.files.iter().map(StageSubject::File).map(handed).collect(),
            (Runs::Cluster, None) if self.is_many => all.iter().map(StageSubject::Cluster).map(handed).collect(),
            (Runs::Cluster, Some(of)) => {
                let picked = self.pick(of, own, all).map_err(|problem| problems.push(problem)).unwrap_or_default();
                picked.iter().map(StageSubject::Cluster).map(handed).collect()
            }
            _ => vec![handed(own)],
        };
        if through_state {
            needs.extend(needs.clone().into_iter().map(|need| Need {
                used: OutputNames::All,
                link: Link::State,
                ..need
            }));
        }
        needs
    }

    /// The one cluster that `of` picks, unless that is `own`.
    fn pick(
        &self,
        of: &WrittenTemplate,
        own: StageSubject<'_>,
        all: &[Arc<Cluster>],
    ) -> Result<Option<Arc<Cluster>>, Problem> {
        let this = match own {
            StageSubject::Fleet => Value::Null,
            StageSubject::Cluster(cluster) => cluster.doc.clone(),
            StageSubject::File(file) => file.doc(),
        };
        let mut key = Hasher::default();
        for read in of.template.reads.iter().filter(|read| read.path.starts("this")) {
            this.at(&read.path[1..]).unwrap_or(&Value::Null).feed(&mut key);
        }
        let picked = self.picked.get(key.finish(), || {
            let mut picked = Vec::new();
            let index = self.index.get_or_init(|| Index::of(&of.template.source, all));
            let candidates = index.as_ref().and_then(|index| index.candidates(&this));
            for cluster in
                candidates.unwrap_or_else(|| (0..all.len()).collect()).into_iter().map(|position| &all[position])
            {
                match of.holds(&Scope::of(Some(&cluster.doc)).with("this", this.clone())) {
                    Ok(holds) => picked.extend(holds.then(|| cluster.clone())),
                    Err(failure) if cluster.problems.is_empty() => return Err(cluster.blame(failure)),
                    Err(_) => {}
                }
            }
            Ok(Arc::new(picked))
        })?;
        match picked.as_slice() {
            _ if own.cluster().is_some_and(|own| picked.iter().any(|cluster| cluster.id == own.id)) => Ok(None),
            [] => Err(of
                .at
                .place()
                .warning(format!("no cluster matches, so `needs.{}` is null", self.alias), "check the condition")),
            [only] => Ok(Some(only.clone())),
            several => Err(of.at.error(
                format!("more than one cluster matches: {}", some_of(several.iter().map(|cluster| &cluster.id), 3)),
                "narrow the condition; `this` is the needing cluster, as in `cluster.region == this.cluster.region`",
            )),
        }
    }
}

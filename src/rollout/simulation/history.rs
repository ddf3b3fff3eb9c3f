//! A repository's settings and commits. Each cluster has the stages `net` and `app`, and `app` takes an output of `net`.

use std::{collections::BTreeMap, fmt::Write, sync::Arc};

use fastrand::Rng;
use itertools::Itertools;

use super::Rule;
use crate::{
    model::{
        id::{CommitId, CommitNumber, UnitId},
        path::RepoPath,
        time::Moment,
    },
    repo::{
        affected::edits::Edits,
        config::{Config, source::SourceFile},
        fleet::{Fleet, FleetCache},
        tree::Tree,
    },
    rollout::ledger::{Ledger, LedgerEvent, NewCommit, due},
};

pub const HOUR: u64 = 3600;
/// Midnight, on 4 January 2027.
pub const START: Moment = Moment(1_799_020_800);
pub const WAVES: [&str; 3] = ["dev", "staging", "prod"];
/// The hours of each day in which `prod` is open, if it has a window.
pub const OPEN_HOURS: std::ops::Range<u64> = 6..20;
const COMMITS: usize = 9;

const NET: &str = r#"variable "network" {}
variable "size" {}
resource "terraform_data" "thing" { input = [var.network, var.size] }
output "subnet" { value = var.network }
"#;
const APP: &str = r#"variable "release" {}
variable "patch" {}
variable "subnet" {}
resource "terraform_data" "thing" { input = [var.release, var.patch, var.subnet] }
"#;
const STAGES: &str = "version: 1
clusters: {path: 'c/{env}/{name}/cluster.yaml'}
stages:
  net: {root: net, vars: {network: '{{ network }}', size: '{{ size }}'}, backend: {path: '{{ cluster.name }}-net'}}
  app: {root: app, needs: [net], vars: {release: '{{ release }}', patch: '{{ patch }}'}, backend: {path: '{{ cluster.name }}-app'}}
";

/// A wave's position, and the cluster's number in it.
pub type Cluster = (usize, usize);

/// A unit's two settings. Each is the number of the commit that first had that value.
pub type Values = [usize; 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub cluster: Cluster,
    pub is_app: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Doc {
    /// Those of `net`, and of `app`.
    values: [Values; 2],
    frozen_until: Option<Moment>,
}

type Docs = BTreeMap<Cluster, Doc>;

#[derive(Debug)]
pub struct Settings {
    pub is_per_change: bool,
    pub bake: u64,
    pub has_health: bool,
    pub has_window: bool,
    /// `None` without batches.
    pub soak: Option<u64>,
}

pub struct Commit {
    pub title: String,
    /// False for a push that went past review.
    pub is_reviewed: bool,
    pub docs: Docs,
    pub fleet: Fleet,
    edits: Edits,
}

/// The last commit ends every freeze.
pub struct History {
    pub settings: Settings,
    pub commits: Vec<Commit>,
    pub places: BTreeMap<UnitId, Place>,
}

impl Place {
    pub fn id(self) -> UnitId {
        let ((wave, number), stage) = (self.cluster, if self.is_app { "app" } else { "net" });
        UnitId::new(format!("{0}/{0}{number}:{stage}", WAVES[wave]))
    }

    pub fn wave(self) -> usize {
        self.cluster.0
    }

    pub fn net(self) -> Self {
        Self { is_app: false, ..self }
    }
}

impl Commit {
    pub fn values(&self, place: Place) -> Option<Values> {
        self.docs.get(&place.cluster).map(|doc| doc.values[usize::from(place.is_app)])
    }

    pub fn freezes(&self, place: Place, now: Moment) -> bool {
        self.docs.get(&place.cluster).is_some_and(|doc| doc.frozen_until.is_some_and(|until| now < until))
    }

    pub fn places(&self) -> impl Iterator<Item = Place> {
        self.docs.keys().flat_map(|&cluster| [false, true].map(|is_app| Place { cluster, is_app }))
    }
}

pub fn commit_id(number: usize) -> CommitId {
    CommitId::new(format!("{number:040}"))
}

pub fn number_of(ledger: &Ledger, sequence: CommitNumber) -> usize {
    ledger.commit(sequence).unwrap().commit.as_ref().unwrap().as_str().parse().unwrap()
}

impl History {
    pub fn new(seed: u64, broken: Option<Rule>) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let bake = if rng.bool() { 12 * HOUR } else { 0 };
        let settings = Settings {
            is_per_change: rng.u8(..3) > 0,
            bake,
            has_health: bake > 0 && rng.bool(),
            has_window: rng.u8(..3) == 0,
            soak: rng.bool().then(|| if rng.bool() { HOUR } else { 0 }),
        };
        let config = Config::parse(&SourceFile::new("fleetrun.yaml", settings.text(broken)), &RepoPath::default());
        let (config, cache) = (Arc::new(config.ok().unwrap()), FleetCache::default());
        let sizes = [rng.usize(0..2), rng.usize(1..3), rng.usize(2..4)];
        let clusters = (0..WAVES.len()).flat_map(|wave| (0..sizes[wave]).map(move |number| (wave, number)));
        let mut versions = vec![("start".to_owned(), clusters.map(|cluster| (cluster, Doc::default())).collect())];
        while versions.len() < COMMITS {
            versions.push(edit(rng, &versions));
        }
        let mut thawed = versions[COMMITS - 1].1.clone();
        thawed.values_mut().for_each(|doc| doc.frozen_until = None);
        versions.push(("end the freezes".into(), thawed));

        let (mut commits, has_pushes) = (Vec::<Commit>::new(), rng.bool());
        for (title, docs) in versions {
            let fleet = Fleet::load(&Arc::new(tree(&docs, broken)), config.clone(), &cache);
            assert!(!fleet.problems.iter().any(|problem| problem.is_error()), "{:?}", fleet.problems);
            let edits = commits.last().map(|last| Edits::between(&last.fleet, &fleet)).unwrap_or_default();
            let is_reviewed = commits.is_empty() || !has_pushes || rng.u8(..4) > 0;
            commits.push(Commit { title, is_reviewed, docs, fleet, edits });
        }
        let places = commits.iter().flat_map(Commit::places).map(|place| (place.id(), place)).collect();
        Self { settings, commits, places }
    }

    /// The fleet of the ledger's head.
    pub fn head(&self, ledger: &Ledger) -> &Fleet {
        &self.commits[number_of(ledger, ledger.head_sequence())].fleet
    }

    /// Tells the ledger of the commits up to `tip`, and returns their numbers.
    pub fn catch_up(&self, ledger: &mut Ledger, tip: usize, now: Moment) -> Vec<usize> {
        let first = ledger.head().map_or(0, |head| number_of(ledger, head.sequence) + 1);
        for (number, Commit { fleet, edits, .. }) in self.commits.iter().enumerate().take(tip + 1).skip(first) {
            let (commit, edits) = (Some(commit_id(number)), Some(edits.clone()));
            let new = NewCommit { commit, has_edits: false, follows_head: true, skipped: Vec::new(), fleet, edits };
            ledger.record(LedgerEvent::Commit(&new), now);
        }
        for id in due::removed(self.head(ledger), ledger).keys() {
            ledger.record(LedgerEvent::LastWave(id, WAVES[self.places[id].wave()]), now);
        }
        (first..=tip).collect()
    }
}

impl Settings {
    fn text(&self, broken: Option<Rule>) -> String {
        let promotion = if self.is_per_change { "per-change" } else { "in-order" };
        let mut text = format!("{STAGES}promotion: {promotion}\nwaves:\n");
        for name in WAVES {
            write!(text, "  - name: {name}\n    when: cluster.env == '{name}'\n    clusters_per_job: 1\n").unwrap();
            let mut add = |rule: Rule, is_set: bool, line: String| {
                text.extend((is_set && broken != Some(rule)).then(|| format!("    {line}\n")))
            };
            let (is_prod, window) =
                (name == "prod", format!("from: '0{}:00', to: '{}:00'", OPEN_HOURS.start, OPEN_HOURS.end));
            add(Rule::Baked, !is_prod && self.bake > 0, format!("bake: {}s", self.bake));
            add(Rule::Healthy, !is_prod && self.has_health, "health: slo".into());
            add(Rule::InWindow, is_prod && self.has_window, format!("window: {{{window}, zone: UTC}}"));
            let batches = format!("batches: [1, 100%]\n    soak: {}s", self.soak.unwrap_or_default());
            add(Rule::CanaryFirst, is_prod && self.soak.is_some(), batches);
        }
        text
    }
}

fn tree(docs: &Docs, broken: Option<Rule>) -> Tree {
    let file = |(&(wave, number), doc): (&Cluster, &Doc)| {
        let [[network, size], [release, patch]] = doc.values;
        let mut text = format!("network: {network}\nsize: {size}\nrelease: {release}\npatch: {patch}\n");
        let until = doc.frozen_until.filter(|_| broken != Some(Rule::NotFrozen));
        text.extend(until.map(|until| format!("frozen: {{until: '{until}', reason: test}}\n")));
        (format!("c/{0}/{0}{number}/cluster.yaml", WAVES[wave]), text)
    };
    let files = docs.iter().map(file).collect_vec();
    let files = files.iter().map(|(path, text)| (path.as_str(), text.as_str()));
    Tree::of(&files.chain([("net/main.tf", NET), ("app/main.tf", APP), ("slo", "")]).collect_vec())
}

/// The next commit's title and docs.
fn edit(rng: &mut Rng, earlier: &[(String, Docs)]) -> (String, Docs) {
    let (number, mut docs) = (earlier.len(), earlier[earlier.len() - 1].1.clone());
    let one = *rng.choice(docs.keys()).unwrap();
    let (scope, is_in_scope): (String, Box<dyn Fn(Cluster) -> bool>) = match rng.u8(..8) {
        0 => (format!("{one:?}"), Box::new(move |cluster| cluster == one)),
        1 | 2 => (WAVES[one.0].into(), Box::new(move |cluster| cluster.0 == one.0)),
        _ => ("all".into(), Box::new(|_| true)),
    };
    let title = match rng.u8(..12) {
        0..=2 if number > 1 => {
            let reverted = rng.usize(number.saturating_sub(3).max(1)..number);
            for (cluster, doc) in docs.iter_mut().filter(|(cluster, _)| is_in_scope(**cluster)) {
                let Some(before) = earlier[reverted - 1].1.get(cluster) else { continue };
                let values = doc.values.as_flattened_mut().iter_mut().zip(before.values.as_flattened());
                values.filter(|(own, _)| **own == reverted).for_each(|(own, before)| *own = *before);
            }
            format!("revert {reverted} in {scope}")
        }
        3 | 4 => {
            let until = Moment(START.0 + HOUR * if rng.bool() { rng.u64(1..100) } else { 100_000 });
            let doc = docs.get_mut(&one).unwrap();
            doc.frozen_until = doc.frozen_until.xor(Some(until));
            format!("freeze {one:?} until {:?}", doc.frozen_until.map(|until| until.to_string()))
        }
        5 => {
            let added = (0..).map(|number| (one.0, number)).find(|cluster| !docs.contains_key(cluster)).unwrap();
            docs.insert(added, Doc { frozen_until: None, ..docs[&one] });
            format!("add {added:?} as a copy of {one:?}")
        }
        6 if docs.len() > 2 => {
            docs.remove(&one);
            format!("remove {one:?}")
        }
        _ => {
            let key = rng.usize(..4);
            let changed = docs.iter_mut().filter(|(cluster, _)| is_in_scope(**cluster));
            changed.for_each(|(_, doc)| doc.values.as_flattened_mut()[key] = number);
            format!("set {} in {scope}", ["net:network", "net:size", "app:release", "app:patch"][key])
        }
    };
    (title, docs)
}

//! A repository's settings and commits. Each cluster has the stages `net` and `app`, and `app` takes an output of `net`.
//!
//! A value comes from the fleet's defaults, from its wave's, or from the cluster's own file, which pins it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    rc::Rc,
    sync::Arc,
};

use fastrand::Rng;
use itertools::Itertools;

use super::Guarantee;
use crate::{
    model::{
        id::{CommitId, CommitNumber, UnitId},
        path::RepoPath,
        time::Moment,
    },
    repo::{
        config::{Config, FILE_NAME, source::SourceFile},
        fleet::{Fleet, FleetCache},
        tree::Tree,
    },
    rollout::{
        ledger::{Ledger, due},
        removal::AsApplied,
    },
};

pub const HOUR: u64 = 3600;
/// Midnight, on 4 January 2027.
pub const START: Moment = Moment(1_799_020_800);
pub const WAVES: [&str; 3] = ["dev", "staging", "prod"];
pub const PROD: usize = 2;
/// The hours of each day in which `prod` is open, if it has a window.
pub const OPEN_HOURS: std::ops::Range<u64> = 6..20;
/// The first two are `net`'s, which hands `network` on.
pub const KEYS: [&str; 4] = ["network", "size", "release", "patch"];

const NET: &str = r#"terraform {
  backend "local" {}
}
variable "network" {}
variable "size" {}
resource "terraform_data" "thing" { input = [var.network, var.size] }
output "subnet" { value = var.network }
"#;
const APP: &str = r#"terraform {
  backend "local" {}
}
variable "release" {}
variable "patch" {}
variable "subnet" {}
resource "terraform_data" "thing" { input = [var.release, var.patch, var.subnet] }
"#;
const STAGES: &str = "version: 1
clusters: {path: 'c/{env}/{name}/cluster.yaml', defaults: _defaults.yaml}
stages:
  net: {root: net, vars: {network: '{{ network }}', size: '{{ size }}'}, backend: {path: '/states/{{ cluster.name }}-net'}}
  app: {root: app, needs: [net], vars: {release: '{{ release }}', patch: '{{ patch }}'}, backend: {path: '/states/{{ cluster.name }}-app'}}
";

/// A wave's position, and the cluster's number in it. It stays the same when the cluster is renamed.
pub type ClusterKey = (usize, usize);

/// A unit's two settings.
pub type UnitValues = [usize; 2];

/// A unit, under whichever name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UnitPlace {
    pub cluster: ClusterKey,
    pub is_app: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum ValueLayer {
    Fleet,
    Wave(usize),
    Cluster(ClusterKey),
}

/// What the files of one commit say.
#[derive(Clone, Default)]
struct Files {
    /// By layer, and by position in `KEYS`.
    values: BTreeMap<(ValueLayer, usize), usize>,
    clusters: BTreeSet<ClusterKey>,
    renamed: BTreeSet<ClusterKey>,
    frozen_until: BTreeMap<ClusterKey, Moment>,
}

#[derive(Debug)]
pub struct Settings {
    pub is_in_order: bool,
    /// Of the waves before `prod`.
    pub bake: u64,
    pub has_health: bool,
    pub has_window: bool,
    /// Of the waves after `dev`. `None` without batches.
    pub soak: Option<u64>,
    /// Whether one failure in `prod` stops a change.
    pub has_a_budget: bool,
    pub has_a_gate: bool,
    /// Whether each cluster has a job of its own in a matrix.
    pub is_split: bool,
}

pub struct Commit {
    pub title: String,
    /// False for a push that went past review.
    pub is_reviewed: bool,
    pub fleet: Rc<Fleet>,
    files: Files,
}

pub struct SeededRepository {
    pub settings: Settings,
    pub commits: Vec<Commit>,
    pub places: BTreeMap<UnitId, UnitPlace>,
}

impl UnitPlace {
    pub fn wave(self) -> usize {
        self.cluster.0
    }

    pub fn net(self) -> Self {
        Self {
            is_app: false,
            ..self
        }
    }
}

fn name((wave, number): ClusterKey, is_renamed: bool) -> String {
    format!(
        "{0}/{0}{number}{1}",
        WAVES[wave],
        if is_renamed { "-new" } else { "" }
    )
}

impl Commit {
    pub fn id(&self, place: UnitPlace) -> UnitId {
        let cluster = name(place.cluster, self.files.renamed.contains(&place.cluster));
        UnitId::new(format!(
            "{cluster}:{}",
            if place.is_app { "app" } else { "net" }
        ))
    }

    pub fn values(&self, place: UnitPlace) -> Option<UnitValues> {
        let layers = [
            ValueLayer::Cluster(place.cluster),
            ValueLayer::Wave(place.wave()),
            ValueLayer::Fleet,
        ];
        let value = |key: usize| {
            layers
                .iter()
                .find_map(|layer| self.files.values.get(&(*layer, key)))
                .copied()
                .unwrap_or(1)
        };
        let first_key = 2 * usize::from(place.is_app);
        self.files
            .clusters
            .contains(&place.cluster)
            .then(|| [value(first_key), value(first_key + 1)])
    }

    pub fn freezes(&self, place: UnitPlace, now: Moment) -> bool {
        self.files
            .frozen_until
            .get(&place.cluster)
            .is_some_and(|until| now < *until)
    }

    pub fn places(&self) -> impl Iterator<Item = UnitPlace> {
        self.files
            .clusters
            .iter()
            .flat_map(|&cluster| [false, true].map(|is_app| UnitPlace { cluster, is_app }))
    }
}

pub fn commit_id(index: usize) -> CommitId {
    CommitId::new(format!("{index:040}"))
}

/// Where a commit of the ledger is in `SeededRepository::commits`. The ledger is told of each.
pub fn index_of(number: CommitNumber) -> usize {
    number.0 as usize - 1
}

impl SeededRepository {
    /// Values are drawn from three, so that they coincide. The last commit ends every freeze.
    pub fn with_all_kinds_of_commits(seed: u64, broken: Option<Guarantee>) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let settings = Settings::new(rng).showing(broken);
        let mut versions = vec![("start".to_owned(), Files::first(rng))];
        for _ in 0..9 {
            versions.push(next_version(rng, &versions));
        }
        let thawed = Files {
            frozen_until: BTreeMap::new(),
            ..versions.last().unwrap().1.clone()
        };
        versions.push(("end the freezes".into(), thawed));
        let has_pushes = rng.bool();
        Self::new(settings, versions, broken, || {
            !has_pushes || rng.u8(..4) > 0
        })
    }

    /// Every value is new, so what a unit runs tells how far behind it is.
    pub fn with_a_stream_of_releases(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let soak = [None, Some(5 * HOUR), Some(14 * HOUR)][rng.usize(..3)];
        let settings = Settings {
            bake: 12 * HOUR,
            soak,
            has_window: false,
            ..Settings::new(rng)
        };
        let mut files = Files::first(rng);
        let mut versions = vec![("start".to_owned(), files.clone())];
        for value in 2..60 {
            let one = ValueLayer::Cluster(*rng.choice(&files.clusters).unwrap());
            let (layer, key) = [
                (ValueLayer::Fleet, 2),
                (ValueLayer::Fleet, 2),
                (ValueLayer::Fleet, 3),
                (one, 1),
            ][rng.usize(..4)];
            files.values.insert((layer, key), value);
            versions.push((
                format!("set {} {value} in {layer:?}", KEYS[key]),
                files.clone(),
            ));
        }
        Self::new(settings, versions, None, || true)
    }

    fn new(
        settings: Settings,
        versions: Vec<(String, Files)>,
        broken: Option<Guarantee>,
        mut is_reviewed: impl FnMut() -> bool,
    ) -> Self {
        let cache = FleetCache::default();
        let mut commits = Vec::new();
        for (title, files) in versions {
            let config = SourceFile::new(FILE_NAME, settings.text(broken) + &files.moved());
            let config = Config::parse(&config, &RepoPath::default()).ok().unwrap();
            let fleet = Fleet::load(&Arc::new(files.tree(broken)), Arc::new(config), &cache);
            assert!(
                !fleet.problems.iter().any(|problem| problem.is_error()),
                "{:?}",
                fleet.problems
            );
            commits.push(Commit {
                title,
                is_reviewed: commits.is_empty() || is_reviewed(),
                fleet: Rc::new(fleet),
                files,
            });
        }
        let places = commits
            .iter()
            .flat_map(|commit| commit.places().map(|place| (commit.id(place), place)))
            .collect();
        Self {
            settings,
            commits,
            places,
        }
    }

    /// The fleet of the ledger's head.
    pub fn head(&self, ledger: &Ledger) -> &Fleet {
        &self.commits[index_of(ledger.head_number())].fleet
    }

    /// The units that the ledger's head lacks, each in the last fleet that had it.
    pub fn removed(&self, ledger: &Ledger) -> AsApplied<'_> {
        let earlier = &self.commits[..index_of(ledger.head_number())];
        let mut removed = AsApplied::new();
        for id in due::removed(self.head(ledger), ledger).keys() {
            let fleet = &earlier
                .iter()
                .rfind(|commit| commit.fleet.units.contains_key(id))
                .unwrap()
                .fleet;
            removed.insert(&fleet.units[id].id, (fleet, &fleet.units[id]));
        }
        removed
    }
}

impl Settings {
    fn new(rng: &mut Rng) -> Self {
        // Many of the keys need the generated workflow.
        let is_rich = rng.u8(..5) > 0;
        Self {
            is_in_order: rng.u8(..4) == 0,
            bake: if is_rich && rng.u8(..4) > 0 {
                12 * HOUR
            } else {
                0
            },
            has_health: is_rich && rng.u8(..3) == 0,
            has_window: is_rich && rng.u8(..4) == 0,
            soak: [None, None, Some(0), Some(HOUR)][rng.usize(..4)],
            has_a_budget: rng.bool(),
            has_a_gate: is_rich && rng.bool(),
            is_split: is_rich && rng.bool(),
        }
    }

    /// With the key that the `broken` guarantee depends on, so that a breach is soon found.
    fn showing(self, broken: Option<Guarantee>) -> Self {
        match broken {
            Some(Guarantee::Healthy) => Self {
                has_health: true,
                ..self
            },
            Some(Guarantee::CanaryFirst) => Self {
                soak: Some(HOUR),
                ..self
            },
            Some(Guarantee::WithinBudget) => Self {
                has_a_budget: true,
                soak: None,
                bake: 0,
                ..self
            },
            Some(Guarantee::Approved) => Self {
                has_a_gate: true,
                ..self
            },
            Some(Guarantee::InWindow) => Self {
                has_window: true,
                ..self
            },
            _ => self,
        }
    }

    fn text(&self, broken: Option<Guarantee>) -> String {
        let promotion = if self.is_in_order {
            "in-order"
        } else {
            "per-change"
        };
        let mut text = format!("{STAGES}promotion: {promotion}\nwaves:\n");
        for (wave, name) in WAVES.into_iter().enumerate() {
            writeln!(text, "  - name: {name}\n    when: cluster.env == '{name}'").unwrap();
            let mut add = |rule: Option<Guarantee>, is_set: bool, line: String| {
                if is_set && (rule.is_none() || broken != rule) {
                    writeln!(text, "    {line}").unwrap();
                }
            };
            let window = format!(
                "window: {{from: '0{}:00', to: '{}:00', zone: UTC}}",
                OPEN_HOURS.start, OPEN_HOURS.end
            );
            let batches = format!(
                "batches: [1, 100%]\n    soak: {}s",
                self.soak.unwrap_or_default()
            );
            add(
                Some(Guarantee::Proven),
                wave < PROD && self.bake > 0,
                format!("bake: {}s", self.bake),
            );
            add(
                Some(Guarantee::Healthy),
                wave < PROD && self.has_health,
                "health: slo".into(),
            );
            add(
                Some(Guarantee::InWindow),
                wave == PROD && self.has_window,
                window,
            );
            add(
                Some(Guarantee::CanaryFirst),
                wave > 0 && self.soak.is_some(),
                batches,
            );
            add(
                Some(Guarantee::WithinBudget),
                wave == PROD && self.has_a_budget,
                "max_failures: 0".into(),
            );
            add(
                None,
                wave == PROD && self.has_a_gate,
                "gate: prod-gate\n    environment: prod".into(),
            );
            add(None, self.is_split, "clusters_per_job: 1".into());
        }
        text
    }
}

impl Files {
    fn first(rng: &mut Rng) -> Self {
        let sizes = [rng.usize(0..2), rng.usize(1..3), rng.usize(2..4)];
        let clusters =
            (0..WAVES.len()).flat_map(|wave| (0..sizes[wave]).map(move |number| (wave, number)));
        let values = (0..KEYS.len()).map(|key| ((ValueLayer::Fleet, key), 1));
        Self {
            clusters: clusters.collect(),
            values: values.collect(),
            ..Self::default()
        }
    }

    fn moved(&self) -> String {
        let entry = |cluster: &ClusterKey| {
            format!(
                "{{from: {}, to: {}}}",
                name(*cluster, false),
                name(*cluster, true)
            )
        };
        format!("moved: [{}]\n", self.renamed.iter().map(entry).join(", "))
    }

    fn tree(&self, broken: Option<Guarantee>) -> Tree {
        let text = |layer: ValueLayer| {
            let values = self.values.range((layer, 0)..(layer, KEYS.len()));
            values
                .map(|((_, key), value)| format!("{}: {value}\n", KEYS[*key]))
                .join("")
        };
        let mut files = vec![("c/_defaults.yaml".to_owned(), text(ValueLayer::Fleet))];
        for (wave, name) in WAVES.into_iter().enumerate() {
            files.push((
                format!("c/{name}/_defaults.yaml"),
                text(ValueLayer::Wave(wave)),
            ));
        }
        for cluster in &self.clusters {
            let mut text = text(ValueLayer::Cluster(*cluster));
            if let Some(until) = self
                .frozen_until
                .get(cluster)
                .filter(|_| broken != Some(Guarantee::NotFrozen))
            {
                writeln!(text, "frozen: {{until: '{until}', reason: test}}").unwrap();
            }
            files.push((
                format!(
                    "c/{}/cluster.yaml",
                    name(*cluster, self.renamed.contains(cluster))
                ),
                text,
            ));
        }
        let files = files
            .iter()
            .map(|(path, text)| (path.as_str(), text.as_str()));
        Tree::of(
            &files
                .chain([("net/main.tf", NET), ("app/main.tf", APP), ("slo", "")])
                .collect_vec(),
        )
    }

    /// A frozen cluster stays, since its freeze would outlast its file.
    fn remove(&mut self, cluster: ClusterKey) {
        if self.clusters.len() > 2
            && !self.frozen_until.contains_key(&cluster)
            && !self.renamed.contains(&cluster)
        {
            self.clusters.remove(&cluster);
        }
    }
}

/// The next commit's title and files.
fn next_version(rng: &mut Rng, earlier: &[(String, Files)]) -> (String, Files) {
    let mut files = earlier.last().unwrap().1.clone();
    let one = *rng.choice(&files.clusters).unwrap();
    let title = match rng.u8(..20) {
        0..=2 if earlier.len() > 1 => {
            let reverted = rng.usize(earlier.len().saturating_sub(3).max(1)..earlier.len());
            let [before, after] = [reverted - 1, reverted].map(|index| &earlier[index].1.values);
            for place in before
                .keys()
                .chain(after.keys())
                .filter(|place| before.get(place) != after.get(place))
            {
                files.values.remove(place);
                files
                    .values
                    .extend(before.get(place).map(|value| (*place, *value)));
            }
            format!("revert {reverted}")
        }
        3 | 4 => {
            let hours = if rng.bool() { rng.u64(1..100) } else { 100_000 };
            if files.frozen_until.remove(&one).is_none() {
                files
                    .frozen_until
                    .insert(one, Moment(START.0 + hours * HOUR));
            }
            format!(
                "freeze {one:?} until {:?}",
                files.frozen_until.get(&one).map(|_| hours)
            )
        }
        5 => {
            let added = (one.0, 10 + earlier.len());
            files.clusters.insert(added);
            format!("add {added:?}")
        }
        6 | 7 => {
            let other = *rng.choice(&files.clusters).unwrap();
            files.remove(one);
            files.remove(other);
            format!("remove {one:?} and {other:?}")
        }
        8 => {
            files.renamed.insert(one);
            format!("rename {one:?}")
        }
        9 => {
            files.values.retain(|(layer, _), _| {
                ![ValueLayer::Cluster(one), ValueLayer::Wave(one.0)].contains(layer)
            });
            format!("unpin {one:?} and its wave")
        }
        _ => {
            let layer = [
                ValueLayer::Cluster(one),
                ValueLayer::Wave(one.0),
                ValueLayer::Fleet,
                ValueLayer::Fleet,
                ValueLayer::Fleet,
            ][rng.usize(..5)];
            let key = [0, 1, 2, 2, 2, 3][rng.usize(..6)];
            let value = rng.usize(1..=3);
            files.values.insert((layer, key), value);
            format!("set {} {value} in {layer:?}", KEYS[key])
        }
    };
    (title, files)
}

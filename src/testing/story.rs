//! Tells a rollout as a story, through the shipped loop, with a stand-in for the tool.
//!
//! The fleet is `staging/s`, `prod/a` and `prod/b`, applied with `release: 1` and `size: 1`. Steps stand between
//! semicolons:
//!
//! | Step | Does |
//! |---|---|
//! | `all: release: 2`, `prod: size: 2` | commits these defaults, on top of the old ones |
//! | `prod/a: size: 2`, `prod/a:` | commits that as the cluster's whole file |
//! | `code: TEXT` | commits the root with `TEXT` added |
//! | `remove prod/a` | commits without that cluster |
//! | `STEP + STEP` | makes one commit of both |
//! | `apply`, `apply prod/a` | runs as with `--no-wait`, and with `--only` |
//! | `wait 24` | lets these hours pass |
//! | `break prod/a`, `mend`, `sick`, `well` | makes applies there, or health checks, fail or succeed |
//! | `pause prod`, `resume prod`, `promote prod`, `forget prod/a` | gives that command |
//! | `promote prod c2`, `abort c1`, `resume c1` | gives that command for one change |
//! | `unverified prod/a` | makes `verify` fail there for any release but 1 |
//! | `prod by 52 c1`, `prod never c1` | expects the wave to have that change in so many hours, or at no date |
//! | `refused STEP` | expects that command to be refused |
//! | `runs 2/1 1/1 -` | expects each cluster's `RELEASE/SIZE`, from staging on |
//! | `prod/a ran 1/1 2/1` | expects all that the cluster has been applied with |
//! | `prod/a waits TEXT` | expects that in the reason. Commits are called `c1`, `c2` and so on |
//! | `checks 2` | expects this many health checks so far |

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use crate::{
    model::{
        id::{CommitId, CommitNumber, ReservationId, UnitId},
        outcome::{Diagnostic, Outcome, Status, Stop},
        reason::Reason,
        time::Moment,
    },
    repo::{affected::filter::Filter, config::FILE_NAME, fleet::Fleet},
    rollout::{
        applied::Applied,
        changes::{self, ChangeProgress},
        forecast::Forecast,
        ledger::{
            Attempt, CheckResult, Command, CommandKind, Event, HealthCheck, Holder, Ledger,
            UnitEnd, UnitEvent, due,
        },
        new_commit::NewCommit,
        reconcile::{self, ReadyUnits, ReconcileRequest},
        result::UnitResult,
        run::{self, Action, Applier, Run},
        steering,
    },
};

const STAGES: &str = "version: 1
clusters: {path: 'c/{env}/{name}/cluster.yaml', defaults: _defaults.yaml}
stages: {s: {root: tf, vars: {release: '{{ release }}', size: '{{ size }}'}, workspace: '{{ cluster.name }}'}}
";
const ROOT: &str = "variable \"release\" {}\nvariable \"size\" {}\noutput \"live\" { value = [var.release, var.size] }\n";
const FIRST_CLUSTERS: [&str; 3] = ["staging/s", "prod/a", "prod/b"];

/// What the config has beside the stage. `staging` and `prod` are keys of those waves, in flow style.
#[derive(Clone, Copy, Default)]
pub struct Keys<'a> {
    pub staging: &'a str,
    pub prod: &'a str,
    pub top: &'a str,
}

#[derive(Default)]
struct Story {
    files: BTreeMap<String, String>,
    /// The ledger numbers them from 1.
    commits: Vec<Fleet>,
    ledger: Ledger,
    now: Moment,
    /// By cluster. A destroy is `-`.
    ran: BTreeMap<String, Vec<String>>,
    /// By cluster, the root as it was last applied.
    roots: BTreeMap<String, String>,
    /// The files of each commit.
    versions: Vec<BTreeMap<String, String>>,
    broken: BTreeSet<String>,
    unverified: BTreeSet<String>,
    is_sick: bool,
    checks: usize,
}

#[track_caller]
pub fn story(keys: Keys<'_>, steps: &str) {
    let mut story = Story::new(keys);
    for (number, step) in steps.split(';').map(str::trim).enumerate() {
        if let Err(found) = story.take(step) {
            panic!(
                "step {}, `{step}`: {found}\n{:?}\nin: {steps}",
                number + 1,
                story.ran
            );
        }
    }
}

fn fleet_of(files: &BTreeMap<String, String>) -> Fleet {
    super::fleet(
        &files
            .iter()
            .map(|(name, text)| (name.as_str(), text.as_str()))
            .collect_vec(),
    )
}

fn unit_of(cluster: &str) -> UnitId {
    UnitId::new(format!("{cluster}:s"))
}

impl Story {
    fn new(Keys { staging, prod, top }: Keys<'_>) -> Self {
        let mut story = Self {
            now: Moment(1_799_020_800),
            ..Self::default()
        };
        let config = |staging: &str, prod: &str| {
            format!(
                "{STAGES}{top}\nwaves:\n- {{name: staging, when: cluster.env == 'staging', {staging}}}\n- {{name: prod, {prod}}}\n"
            )
        };
        story.files.insert(FILE_NAME.into(), config("", ""));
        for step in [
            "all: release: 1",
            "all: size: 1",
            "code:",
            "staging/s:",
            "prod/a:",
            "prod/b:",
        ] {
            story.edit(step);
        }
        story.commit();
        story.apply(None);
        story.files.insert(FILE_NAME.into(), config(staging, prod));
        story.commit();
        story.apply(None);
        story
    }

    /// Fails with what it found in place of what the step expects.
    fn take(&mut self, step: &str) -> Result<(), String> {
        self.now.0 += 1;
        let expect =
            |found: String, is_expected: bool| if is_expected { Ok(()) } else { Err(found) };
        match step.split(' ').collect_vec()[..] {
            ["apply"] => self.apply(None),
            ["apply", only] => self.apply(Some(only)),
            ["wait", hours] => self.now.0 += hours.parse::<u64>().unwrap() * 3600,
            ["break", cluster] => self.broken.extend([cluster.to_owned()]),
            ["mend"] => {
                self.broken.clear();
                self.unverified.clear();
            }
            ["sick"] => self.is_sick = true,
            ["well"] => self.is_sick = false,
            ["forget", cluster] => self.record(&[Event::Forgotten(vec![unit_of(cluster)])]),
            ["unverified", cluster] => self.unverified.extend([cluster.to_owned()]),
            [name @ ("abort" | "resume"), change] if change.starts_with('c') => {
                self.command(name, None, Some(change))?
            }
            [name @ ("pause" | "resume" | "promote"), wave] => {
                self.command(name, Some(wave), None)?
            }
            ["promote", wave, change] => self.command("promote", Some(wave), Some(change))?,
            ["refused", ..] => {
                return expect(
                    "it was taken".into(),
                    self.take(&step["refused ".len()..]).is_err(),
                );
            }
            [wave, "by", hours, change] => {
                let found = self.hours_until(wave, change);
                return expect(format!("{found:?}"), found == hours.parse().ok());
            }
            [wave, "never", change] => {
                let found = self.hours_until(wave, change);
                return expect(format!("{found:?}"), found.is_none());
            }
            ["checks", number] => {
                return expect(self.checks.to_string(), self.checks.to_string() == number);
            }
            ["runs", ref values @ ..] => {
                let added = self
                    .ran
                    .keys()
                    .map(String::as_str)
                    .filter(|name| !FIRST_CLUSTERS.contains(name));
                let found = FIRST_CLUSTERS
                    .into_iter()
                    .chain(added)
                    .map(|name| self.ran[name].last().unwrap())
                    .collect_vec();
                return expect(found.iter().join(" "), found == values);
            }
            [cluster, "ran", ref values @ ..] => {
                return expect(self.ran[cluster].join(" "), self.ran[cluster] == values);
            }
            [cluster, "waits", ref words @ ..] => {
                let found = self
                    .reason(cluster)
                    .map_or("it does not wait".into(), |reason| reason.to_string());
                let found = found.replace("_____", "");
                return expect(found.clone(), found.contains(&words.join(" ")));
            }
            _ => {
                for edit in step.split(" + ") {
                    self.edit(edit);
                }
                self.commit();
            }
        }
        Ok(())
    }

    fn edit(&mut self, step: &str) {
        if let Some(cluster) = step.strip_prefix("remove ") {
            self.files
                .remove(&format!("c/{cluster}/cluster.yaml"))
                .unwrap();
            return;
        }
        let (place, text) = step
            .split_once(':')
            .unwrap_or_else(|| panic!("`{step}` is no step"));
        let text = format!("{}\n", text.trim().replace(", ", "\n"));
        if place == "code" {
            self.files
                .insert("tf/main.tf".into(), format!("{ROOT}{text}"));
        } else if place.contains('/') {
            self.files.insert(format!("c/{place}/cluster.yaml"), text);
        } else {
            let file = if place == "all" {
                "c/_defaults.yaml".into()
            } else {
                format!("c/{place}/_defaults.yaml")
            };
            let old = self.files.entry(file).or_default();
            let key = |line: &str| line.split(':').next().map(str::to_owned);
            *old = text
                .lines()
                .chain(old.lines())
                .unique_by(|line| key(line))
                .join("\n");
        }
    }

    fn commit(&mut self) {
        self.commits.push(fleet_of(&self.files));
        assert!(
            self.head().problems.is_empty(),
            "{:?}",
            self.head().problems
        );
        self.versions.push(self.files.clone());
    }

    fn record(&mut self, events: &[Event]) {
        self.ledger.record_all(events, self.now);
    }

    fn head(&self) -> &Fleet {
        self.commits.last().unwrap()
    }

    fn catch_up(&mut self) {
        let seen = self.ledger.head().and_then(|head| head.commit.clone());
        let ids = (0..self.commits.len()).map(commit_id);
        let first = ids.clone().position(|id| Some(id) == seen).unwrap_or(0);
        for (index, id) in ids.enumerate().skip(first) {
            let previous = index.checked_sub(1).map(|previous| &self.commits[previous]);
            let fleet = &self.commits[index];
            let new = NewCommit {
                commit: Some(id),
                is_uncommitted: false,
                follows_head: true,
                skipped: Vec::new(),
                fleet,
                previous,
            };
            self.record(&new.events(&self.ledger, self.now));
        }
        self.record(&reconcile::upkeep(self.head(), &self.ledger, self.now));
    }

    fn reason(&mut self, cluster: &str) -> Option<Reason> {
        self.catch_up();
        let request = ReconcileRequest::of_a_reader(&self.ledger);
        reconcile::reconcile(self.head(), &self.ledger, request, self.now)
            .waits
            .remove(&unit_of(cluster))
    }

    fn command(
        &mut self,
        name: &str,
        wave: Option<&str>,
        change: Option<&str>,
    ) -> Result<(), String> {
        self.catch_up();
        let kind = CommandKind::named(name).unwrap();
        let find = |change| steering::find_change(&self.ledger, &format!("{change}__"), None);
        let change = change
            .map(find)
            .transpose()
            .map_err(|error| error.to_string())?;
        let mut promoted = Vec::new();
        if let (CommandKind::Promote, Some(wave)) = (kind, wave) {
            let position = self.head().config.position_of(wave).unwrap();
            promoted = steering::to_promote(
                self.head(),
                &self.ledger,
                position,
                &Filter::default(),
                change.as_ref(),
                self.now,
            )
            .map_err(|error| error.to_string())?;
        }
        let command = Command {
            kind,
            wave: wave.map(Into::into),
            change,
            only: Vec::new(),
            reason: None,
            by: "operator".into(),
            at: self.now,
            head: self.ledger.head_number(),
        };
        self.record(&[Event::Command(command, promoted)]);
        Ok(())
    }

    fn hours_until(&mut self, wave: &str, change: &str) -> Option<u64> {
        self.catch_up();
        let is_named = |found: &ChangeProgress| {
            found
                .name
                .argument()
                .unwrap()
                .starts_with(&format!("{change}_"))
        };
        let mut change = changes::under_way(self.head(), &self.ledger)
            .into_iter()
            .find(is_named)
            .unwrap();
        Forecast::of(self.head(), &self.ledger, self.now).date(&mut change);
        let expected = change
            .waves
            .iter()
            .find(|found| found.name == wave)
            .unwrap()
            .expected?;
        Some((expected.0 + 1800 - self.now.0) / 3600)
    }

    /// The files of the commit at `index`, with what each of `picks` changes. A setting is taken whole, and code is added.
    fn picked(&self, index: usize, picks: &[CommitNumber]) -> BTreeMap<String, String> {
        let mut files = self.versions[index].clone();
        for pick in picks {
            let after = pick.0 as usize - 1;
            for (name, text) in &self.versions[after] {
                let before = self.versions[after - 1]
                    .get(name)
                    .cloned()
                    .unwrap_or_default();
                let added = text.lines().filter(|line| !before.lines().contains(line));
                let key = |line: &&str| line.split(':').next().map(str::to_owned);
                let old = files.get(name).cloned().unwrap_or_default();
                if *text != before {
                    files.insert(
                        name.clone(),
                        added.chain(old.lines()).unique_by(key).join("\n") + "\n",
                    );
                }
            }
        }

        files
    }

    fn apply(&mut self, only: Option<&str>) {
        self.catch_up();
        let named = only.map(|only| {
            due::or_named(
                self.head(),
                &self.ledger,
                &Filter::new(&[only.to_owned()]).unwrap(),
                |_| true,
            )
        });
        let requested = named
            .as_ref()
            .and_then(|named| due::requesting(self.head(), &self.ledger, named, due::Naming::Only));
        self.record(requested.as_slice());
        let mut applier =
            Applier::on_a_laptop(&self.ledger, named, only.is_some(), Holder::Process, false);
        loop {
            self.now.0 += 1;
            match run::next(self.head(), &self.ledger, Run::Applier(&applier), self.now) {
                Action::Record(_, events) => self.record(&events),
                Action::Reserve(_, events, reserved) => {
                    self.record(&events);
                    applier.note_reserved(reserved);
                }
                Action::Apply(attempt, ready) => {
                    self.apply_batch(attempt, &ready);
                    applier.note_applied(attempt, ready);
                }
                Action::CheckHealth(wave) => {
                    self.checks += 1;
                    let result = CheckResult {
                        number: ReservationId::default(),
                        at: self.now,
                        has_passed: !self.is_sick,
                    };
                    let wave = self.head().config.waves[wave].name.clone();
                    self.record(&[Event::HealthChecked(
                        wave,
                        HealthCheck {
                            result,
                            output: None,
                        },
                    )]);
                }
                _ => return,
            }
        }
    }

    fn apply_batch(&mut self, attempt: Attempt, ready: &ReadyUnits) {
        let commit = self.ledger.commit_id(attempt.commit).unwrap();
        let index = (0..self.commits.len())
            .find(|index| commit_id(*index) == commit)
            .unwrap();
        let files = self.picked(index, &ready.picks);
        let mut failures = 0;
        for id in ready.units.keys() {
            if ready
                .limits
                .max_failures
                .is_some_and(|most| failures > most)
            {
                return;
            }
            let result = self.apply_unit(
                id,
                index,
                &files,
                attempt,
                ready.limits.only_if_empty.contains(id),
            );
            failures += usize::from(result.outcome.status == Status::Failed);
            self.record(&[Event::Unit(
                id.clone(),
                UnitEvent::Ended(UnitEnd::of(&result).unwrap()),
                attempt,
            )]);
        }
    }

    fn apply_unit(
        &mut self,
        id: &UnitId,
        index: usize,
        files: &BTreeMap<String, String>,
        attempt: Attempt,
        only_if_empty: bool,
    ) -> UnitResult {
        let cluster = id.as_str().trim_end_matches(":s").to_owned();
        let fleet = fleet_of(files);
        let unit = fleet.units.get(id);
        let doc =
            unit.map(|unit| serde_json::to_value(&unit.cluster.as_ref().unwrap().doc).unwrap());
        let values = doc.map_or("-".to_owned(), |doc| {
            format!("{}/{}", doc["release"], doc["size"]).replace('"', "")
        });
        let applied = unit.map(|unit| Applied {
            fingerprint: unit.fingerprint,
            commit: Some(commit_id(index)),
            at: self.now,
            ..Applied::default()
        });
        // A comment changes the unit, and not its plan.
        let root = files["tf/main.tf"]
            .lines()
            .filter(|line| !line.starts_with('#'))
            .join("");
        let is_empty = self.ran.get(&cluster).and_then(|ran| ran.last()) == Some(&values)
            && self.roots[&cluster] == root;
        if only_if_empty && !is_empty {
            return Outcome::stopped(id.clone(), Stop::Skipped(Reason::WaitsForCanary)).into();
        }
        self.record(&[Event::Unit(
            id.clone(),
            UnitEvent::Started(Some(commit_id(index))),
            attempt,
        )]);
        if self.broken.contains(&cluster) {
            return Outcome::failed(id.clone(), Diagnostic::new("the cloud said no", "")).into();
        }
        let has_failed_verify = self.unverified.contains(&cluster) && !values.starts_with("1/");
        let mut status = Status::NoChanges;
        if !is_empty {
            status = if applied.is_some() {
                Status::Applied
            } else {
                Status::Destroyed
            };
            self.roots.insert(cluster.clone(), root);
            self.ran.entry(cluster).or_default().push(values);
        }
        if has_failed_verify {
            return UnitResult {
                has_failed_verify,
                ..Outcome::failed(id.clone(), Diagnostic::new("verify failed", "")).into()
            };
        }
        UnitResult {
            applied,
            ..Outcome::new(id.clone(), status).into()
        }
    }
}

/// The first commit of a story is the third, and is shortened to `c1_____`.
fn commit_id(index: usize) -> CommitId {
    CommitId::new(format!("{:_<40}", format!("c{}", index as isize - 1)))
}

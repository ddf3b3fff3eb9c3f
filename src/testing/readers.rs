//! Each reader of outside input, run on any bytes as far as they get. None may panic or hang.

use std::sync::Arc;

use self::affected::Selection;
use crate::{
    formats::{
        v1::{
            self,
            artifacts::{LegFile, ProgressFile, ResultFile},
            handoff::Handoff,
            review,
        },
        v2,
    },
    model::{
        hash_key::HashKey,
        id::{CommitId, HeldId, LegId, UnitId},
        outcome::{Outcome, Status},
        path::RepoPath,
        secret::{Scrub, Scrubber},
        time::Moment,
    },
    plan::{self, review::ReviewedChanges},
    repo::{
        affected::{self, Base},
        check,
        config::{Config, source::SourceFile},
        fleet::{Fleet, FleetCache},
        tree::Tree,
    },
    report::{self, Report},
    rollout::{
        allowed,
        inputs::identity::Phase,
        ledger::{Ledger, LedgerEvent, NewCommit},
        overview, reconcile, result, status,
    },
};

/// Stands between two files of one input.
pub const BETWEEN: &str = "\n=====\n";
/// The stored formats' fixtures belong to it.
pub const COMMIT: &str = "0000000000000000000000000000000000000001";
const STACKS: &str = "version: 1\nstacks: [{path: '*'}]\n";
const ROOT: &str = "terraform {\n  backend \"local\" {}\n}\nvariable \"doc\" {}\noutput \"doc\" { value = var.doc }\n";

pub fn read(reader: &str, bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let part = |position: usize| text.split(BETWEEN).nth(position).unwrap_or_default();
    match reader {
        "config" => {
            let cluster = "clusters/prod/eastus/a/cluster.yaml";
            let layers = [("clusters/_fleet.yaml", part(1)), ("clusters/_defaults.yaml", part(2)), (cluster, part(3))];
            select(part(0), &[&layers[..], &[("tf/main.tf", ROOT)]].concat());
        }
        "hcl" => select(
            STACKS,
            &[("a/main.tf", part(0)), ("b/terragrunt.hcl", part(1)), ("root.hcl", part(2)), ("m/main.tf", part(3))],
        ),
        "plan" => plan(&text),
        "ledger" => ledger(bytes),
        "artifacts" => artifacts(bytes),
        other => panic!("there is no reader {other}"),
    }
}

fn load(config: &str, files: &[(&str, &str)]) -> Option<Fleet> {
    let config = Config::parse(&SourceFile::new("fleetrun.yaml", config), &RepoPath::default()).ok()?;
    Some(Fleet::load(&Arc::new(Tree::of(files)), Arc::new(config), &FleetCache::default()))
}

fn select(config: &str, files: &[(&str, &str)]) {
    if let Some((base, head)) = load(config, &files[1..]).zip(load(config, files)) {
        check::all(&head, Some(&base), &Default::default());
        affected::compare(&Base::Fleet(Box::new(base)), &head);
    }
}

fn show(outcomes: Vec<Outcome>) {
    assert!(Report { outcomes, ..Report::default() }.markdown(report::COMMENT_BYTES).len() <= report::COMMENT_BYTES);
}

fn plan(text: &str) {
    let (mut secrets, key) = (Scrubber::default(), HashKey::of_store([1; 32]));
    let Ok(json) = plan::json::PlanJson::parse(text) else { return };
    let mut changes = json.changes(&Default::default(), &Default::default());
    let (plan, _) = json.summarize(&Default::default(), &["a"], &mut secrets);
    changes.scrub(&secrets);
    // Or accepting a held plan would not release it.
    assert_eq!(
        ReviewedChanges { changes: changes.review(&key), ..ReviewedChanges::default() }.unreviewed(&changes, &key),
        [""; 0]
    );
    show(vec![Outcome { plan: Some(plan), ..Outcome::new(UnitId::new("a"), Status::Changes) }]);
}

fn ledger(bytes: &[u8]) {
    let (id, now, Some(fleet)) = (UnitId::new("a"), Moment(1), load(STACKS, &[("a/main.tf", ROOT)])) else { return };
    let mut parts = bytes.split(|byte| *byte == 0);
    let (record, rollout) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let mut ledger = match (v1::ledger::read_record(record), v2::ledger::read_record(record)) {
        (Ok(record), _) => v1::ledger::from_store(vec![(id.clone(), record)]),
        (_, Ok(record)) => {
            let rest = v2::ledger::read_rollout(rollout, |_| Ok(Vec::new())).unwrap_or_default();
            Ledger { units: [(id.clone(), record)].into(), ..rest }
        }
        _ => return,
    };
    let new = NewCommit {
        commit: None,
        has_edits: true,
        follows_head: true,
        skipped: Vec::new(),
        fleet: &fleet,
        edits: None,
    };
    ledger.record(LedgerEvent::Commit(&new), now);
    ledger.record(LedgerEvent::Step { head: &fleet, requested: &Selection::new() }, now);
    allowed::changes(&fleet, &ledger, &id, ledger.head_sequence(), Some(&HeldId::new("id")));
    let decisions = reconcile::reconcile(&fleet, &ledger, reconcile::Request::of_a_reader(&ledger), now);
    report::to_markdown(&[report::status::waves(&overview::rows(&fleet, &ledger, &decisions))]);
    report::to_markdown(&report::status::table(&status::rows(&fleet, &ledger, &decisions, &[], |_| None), &[], 10));
}

fn artifacts(bytes: &[u8]) {
    let commit = CommitId::new(COMMIT);
    let handoff = Handoff::new(Some("k".repeat(32).into()), commit.clone());
    if let Some((file, handoff)) = LegFile::read(bytes, &commit, &LegId::new("2-1")).ok().zip(handoff.ok()) {
        file.outcomes.iter().for_each(|outcome| drop(handoff.unpack(&file.outputs, &outcome.id, Phase::Plan)));
        show(file.outcomes);
    }
    ProgressFile::read(bytes, &commit).into_iter().for_each(|file| show(file.progress.outcomes));
    ResultFile::read(bytes, &commit).into_iter().for_each(|file| show(result::outcomes(file.results.units)));
    review::read(bytes, &commit, crate::model::id::PullNumber(1)).ok();
}

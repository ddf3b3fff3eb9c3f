//! Each reader of outside input, run on any bytes as far as they get. None may panic or hang.

use std::sync::Arc;

use crate::{
    formats::{
        artifacts::{PlanJobFile, ResultFile, RunStateFile},
        v1::{handoff::Handoff, review},
        v3::ledger::LedgerFiles,
    },
    model::{
        hash_key::HashKey,
        id::{CommitId, HeldId, PlanJobId, UnitId},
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
        allowed, inputs::identity::Phase, ledger::Ledger, new_commit::NewCommit, overview,
        reconcile, result, status,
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
            let layers = [
                ("clusters/_fleet.yaml", part(1)),
                ("clusters/_defaults.yaml", part(2)),
                (cluster, part(3)),
            ];
            select(part(0), &[&layers[..], &[("tf/main.tf", ROOT)]].concat());
        }
        "hcl" => select(
            STACKS,
            &[
                ("a/main.tf", part(0)),
                ("b/terragrunt.hcl", part(1)),
                ("root.hcl", part(2)),
                ("m/main.tf", part(3)),
            ],
        ),
        "plan" => plan(&text),
        "ledger" => ledger(bytes),
        "artifacts" => artifacts(bytes),
        other => panic!("there is no reader {other}"),
    }
}

fn load(config: &str, files: &[(&str, &str)]) -> Option<Fleet> {
    let config = Config::parse(
        &SourceFile::new("fleetrun.yaml", config),
        &RepoPath::default(),
    )
    .ok()?;
    Some(Fleet::load(
        &Arc::new(Tree::of(files)),
        Arc::new(config),
        &FleetCache::default(),
    ))
}

fn select(config: &str, files: &[(&str, &str)]) {
    if let Some((base, head)) = load(config, &files[1..]).zip(load(config, files)) {
        check::all(&head, Some(&base), &Default::default());
        affected::compare(&Base::Fleet(Box::new(base)), &head);
    }
}

fn show(outcomes: Vec<Outcome>) {
    assert!(
        Report {
            outcomes,
            ..Report::default()
        }
        .markdown(report::COMMENT_BYTES)
        .len()
            <= report::COMMENT_BYTES
    );
}

fn plan(text: &str) {
    let mut secrets = Scrubber::default();
    let key = HashKey::of_store([1; 32]);
    let Ok(json) = plan::json::PlanJson::parse(text) else {
        return;
    };
    let mut changes = json.changes(&Default::default(), &Default::default());
    json.add_secrets(&Default::default(), &|_| false, &mut secrets);
    let (plan, _) = json.summarize(&Default::default(), &["a"], &secrets);
    changes.scrub(&secrets);
    // Or accepting a held plan would not release it.
    assert_eq!(
        ReviewedChanges {
            changes: changes.review(&key),
            ..ReviewedChanges::default()
        }
        .unreviewed(&changes, &key),
        [""; 0]
    );
    show(vec![Outcome {
        plan: Some(plan),
        ..Outcome::new(UnitId::new("a"), Status::Changes)
    }]);
}

/// The bytes are a record and the rollout's file, with a zero between them.
fn ledger(bytes: &[u8]) {
    let mut parts = bytes.split(|byte| *byte == 0);
    let record = parts.next().unwrap_or_default();
    let rollout = parts.next();
    for version in 1..=3 {
        let records = vec![(UnitId::new("a"), "a.json".to_owned(), record.to_vec())];
        if let Ok(ledger) = (LedgerFiles {
            version,
            rollout,
            records,
            other: &|_| Ok(Vec::new()),
        })
        .read()
        {
            roll_out(ledger);
        }
    }
}

fn roll_out(mut ledger: Ledger) {
    let now = Moment(1);
    let Some(fleet) = load(STACKS, &[("a/main.tf", ROOT)]) else {
        return;
    };
    let new = NewCommit {
        commit: None,
        is_uncommitted: true,
        follows_head: true,
        skipped: Vec::new(),
        fleet: &fleet,
        previous: None,
    };
    ledger.record_all(&new.events(&ledger, now), now);
    ledger.record_all(&reconcile::upkeep(&fleet, &ledger, now), now);
    allowed::changes(
        &fleet,
        &ledger,
        &UnitId::new("a"),
        ledger.head_number(),
        Some(&HeldId::new("id")),
    );
    let decisions = reconcile::reconcile(
        &fleet,
        &ledger,
        reconcile::ReconcileRequest::of_a_reader(&ledger),
        now,
    );
    report::to_markdown(&[report::status::waves(&overview::rows(
        &fleet, &ledger, &decisions,
    ))]);
    report::to_markdown(&report::status::table(
        &status::rows(&fleet, &ledger, &decisions, &[], |_| None),
        &[],
        10,
    ));
}

fn artifacts(bytes: &[u8]) {
    let commit = CommitId::new(COMMIT);
    let handoff = Handoff::new(Some("k".repeat(32).into()), commit.clone());
    if let Some((file, handoff)) = PlanJobFile::read(bytes, &commit, &PlanJobId::new("2-1"))
        .ok()
        .zip(handoff.ok())
    {
        for outcome in &file.outcomes {
            handoff.unpack(&file.outputs, &outcome.id, Phase::Plan);
        }
        show(file.outcomes);
    }
    if let Ok(file) = RunStateFile::read(bytes, &commit) {
        show(file.state.outcomes);
    }
    if let Ok(file) = ResultFile::read(bytes, &commit) {
        show(result::outcomes(file.results.units));
    }
    review::read(bytes, &commit, crate::model::id::PullNumber(1)).ok();
}

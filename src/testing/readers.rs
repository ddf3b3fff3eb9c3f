//! Each reader of outside input, run on any bytes as far as they get. None may panic or hang.

use std::sync::Arc;

use crate::{
    model::{
        hash_key::HashKey,
        id::{CommitId, HeldId, LegId, UnitId},
        outcome::{Outcome, Status},
        path::RepoPath,
        secret::{Scrub, Scrubber},
    },
    plan::{self, review::ReviewedChanges},
    repo::{
        affected::{self, Base},
        check,
        config::{Config, source::Source},
        fleet::{Cache, Fleet},
        tree::Tree,
    },
    report::{self, Report},
    rollout::{
        baton::{Baton, WaveResult},
        legs::result::{Cipher, LegResult},
        record::Ledger,
        reviews::{self, Reviews},
        status,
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
    let config = Config::parse(&Source::new("fleetrun.yaml", config), &RepoPath::default()).ok()?;
    Some(Fleet::load(&Arc::new(Tree::of(files)), Arc::new(config), &Cache::default()))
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
    let Ok((plan, _, mut proposal)) = plan::json::read_with_values(text, &Default::default(), &["a"], &mut secrets)
    else {
        return;
    };
    proposal.scrub(&secrets);
    // Or accepting a held plan would not release it.
    assert_eq!(
        ReviewedChanges { reviewed: proposal.review(&key), ..ReviewedChanges::default() }.excess(&proposal, &key),
        [""; 0]
    );
    show(vec![Outcome { plan: Some(plan), ..Outcome::new(UnitId::new("a"), Status::Changes) }]);
}

fn ledger(bytes: &[u8]) {
    let Some((record, fleet)) =
        serde_json::from_slice(bytes).ok().and_then(|record| Some((record, load(STACKS, &[("a/main.tf", ROOT)])?)))
    else {
        return;
    };
    let ledger = Ledger::from([(UnitId::new("a"), record)]);
    reviews::warrants(&fleet, &ledger, &Default::default(), Some(&HeldId::new("id")));
    report::to_markdown(&report::status::table(&status::rows(&fleet, &ledger, &[], |_| None), &[], 10));
}

fn artifacts(bytes: &[u8]) {
    let commit = CommitId::new(COMMIT);
    if let Some((result, cipher)) = LegResult::read(bytes, &commit, &LegId::new("2-1"))
        .ok()
        .zip(Cipher::new(Some("k".repeat(32).into()), commit.clone()).ok())
    {
        result.exports.iter().for_each(|(id, export)| drop(cipher.import(id, export)));
        show(result.outcomes);
    }
    Baton::read(bytes, &commit).into_iter().for_each(|baton| show(baton.outcomes));
    WaveResult::read(bytes, &commit).into_iter().for_each(|result| show(result.outcomes));
    Reviews::read(bytes, &commit).ok();
}

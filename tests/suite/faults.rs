//! Kills, faults of every service, a full disk and racing writers. Each must end in recovery or a clear error.

use std::{fs, os::unix::process::CommandExt, process::Stdio, time::Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{
    Ran, Repo, assert_has, assert_lacks,
    github::{APP, Fault, keys},
    runner, seeds,
    team::{ROOT, Team},
    wait_until,
};

const CONFIG: &str =
    "version: 1\nstacks: [{path: '*', backend: {path: '{{ env.FLEET_STATE }}/a.tfstate'}}]\n";
const SMALL: &str = "terraform {\n  backend \"local\" {}\n}\nvariable \"round\" {}\nresource \"terraform_data\" \"a\" { input = var.round }\n";

#[test]
fn after_a_kill_at_any_moment_the_store_opens_and_the_next_run_converges() {
    let repo = Repo::of(&[
        ("fleetrun.yaml", CONFIG),
        ("app/main.tf", SMALL),
        ("app/terraform.tfvars", "round = 0\n"),
    ]);
    // The engine's children outlive it, and one that is not yet past `exec` still holds the store's lock.
    // All inherit descriptor 3, so its end of file shows that the last has gone.
    let line = format!(
        "exec {} apply --yes 3>&1 >/dev/null 2>&1",
        env!("CARGO_BIN_EXE_fleetrun")
    );
    let start = Instant::now();
    repo.run("apply --yes").exits(0);
    let whole = start.elapsed();
    let mut rng = fastrand::Rng::with_seed(9);
    let mut round = 0;
    for attempt in 1..=seeds(20) {
        repo.write("app/terraform.tfvars", format!("round = {attempt}\n"));
        let engine = repo
            .command("sh")
            .args(["-c", &line])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        std::thread::sleep(whole.mul_f64(rng.f64()));
        kill_process(Pid::from_child(&engine), Signal::KILL).unwrap();
        engine.wait_with_output().unwrap();

        // Going back is the harder case: only the recorded intent shows that there is anything to do.
        round = if rng.bool() { round } else { attempt };
        repo.write("app/terraform.tfvars", format!("round = {round}\n"));
        let next = repo.run("apply --yes");
        if next.code != 0 {
            assert_has(&next.all(), &["acquiring the state lock"]);
            wait_until("the lock is gone", || repo.run("apply --yes").code == 0);
        }
        assert_has(
            &repo.states()[0],
            &[&format!("\"input\":{{\"value\":{round},")],
        );
    }
}

/// These moments last microseconds, so random kills seldom meet them.
#[test]
fn a_store_opens_whole_after_a_kill_while_sled_writes_its_settings_or_a_snapshot() {
    let repo = Repo::of(&[
        ("fleetrun.yaml", CONFIG),
        ("app/main.tf", SMALL),
        ("app/terraform.tfvars", "round = 0\n"),
    ]);
    repo.write(
        ".fleetrun/store/conf",
        "segment_size: 524288\nuse_compression: false\nversion: 0.34\n",
    );
    repo.run("apply --yes").exits(0);
    repo.write(".fleetrun/store/snap.0000000000FFFFFF.generating", "");
    assert_eq!(repo.statuses("status", 0)["app"], "current");
}

#[test]
fn a_disk_that_takes_no_more_is_an_error_and_the_next_run_converges() {
    let repo = Repo::of(&[("fleetrun.yaml", CONFIG), ("app/main.tf", ROOT)]);
    // Past this many blocks, every write to a file fails.
    for blocks in [0, 1, 4] {
        let line = format!(
            "trap '' XFSZ; ulimit -f {blocks}; exec {} apply --yes",
            env!("CARGO_BIN_EXE_fleetrun")
        );
        let ran = Ran::from(
            repo.command("sh")
                .args(["-c", &line])
                .process_group(0)
                .output()
                .unwrap(),
        );
        assert!(
            [1, 2].contains(&ran.code) && ran.all().to_lowercase().contains("file too large"),
            "{blocks}: {}",
            ran.all()
        );
        assert_lacks(&ran.all(), &["panicked"]);
    }
    repo.run("apply --yes").exits(0);
    assert_has(&repo.run("plan --all").exits(0).stdout, &["no changes"]);
}

#[test]
fn of_two_writers_that_race_for_the_ledger_neither_loses_its_change() {
    let team = Team::with_two_waves();
    // Both have read the ledger by the time that either may write it.
    let hold = format!(
        "cd {}; touch arrived.$$; until [ $(ls arrived.* | wc -l) -ge 2 ]; do sleep 0.05; done",
        team.repo.beside("tmp").display()
    );
    team.repo.script("../origin.git/hooks/pre-receive", &hold);
    let writers = ["dev", "prod"].map(|unit| {
        team.repo
            .fleetrun(&["forget", "--remote", unit])
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    });
    assert!(writers.map(|mut writer| writer.wait().unwrap().success()) == [true; 2]);
    assert_eq!(fs::read_dir(team.repo.beside("tmp")).unwrap().count(), 3);
    assert_eq!(team.status(), ["dev behind", "prod behind"]);

    team.repo
        .script("../origin.git/hooks/pre-receive", "echo protected; exit 1");
    team.repo.write("dev/terraform.tfvars", "size = 2\n");
    assert_has(
        &team.push_run().in_one_job().exits(2).stdout,
        &["cannot write the ledger", "protected", "contents: write"],
    );
}

/// Takes a change from pull request to published variable while `fault` befalls each kind of request once.
/// A job that fails is run again, as a person would.
fn survives(fault: Fault) {
    let config = "version: 1\ncredentials: {azure: {client_id: client, tenant_id: tenant}}\nwaves: [{name: prod, environment: prod}]\n\
                  stages:\n  s: {root: app, scope: fleet, tokens: {token: aks}, publish: [{name: ROUND, output: round}],\n      \
                  backend: {path: '{{ env.FLEET_STATE }}/a.tfstate'}}\n";
    let code = format!("{SMALL}output \"round\" {{ value = var.round }}\n");
    let mut repo = Repo::of(&[
        ("fleetrun.yaml", config),
        ("app/main.tf", &code),
        ("app/terraform.tfvars", "round = 0\n"),
    ]);
    repo.set("TF_VAR_token", "from-the-laptop");
    let mut team = Team::adopt(repo, &format!("  app: {{id: {APP}}}\n"));
    team.repo.env.remove("TF_VAR_token");
    runner::federate(&mut team.repo, &team.github);
    team.repo.set("FLEETRUN_HTTP_TIMEOUT", 1);
    team.github.state().first_time = Some(fault);
    let is_sound = |ran: &Ran| {
        let log = ran
            .all()
            .lines()
            .filter(|line| !line.starts_with("::add-mask::"))
            .collect::<String>();
        assert_lacks(&log, &["canary", "panicked", "PRIVATE KEY"]);
        assert!([0, 1, 2].contains(&ran.code), "{log}");
        ran.code == 0 && !log.contains("The review was not stored")
    };

    let number = team.open(|repo| repo.write("app/terraform.tfvars", "round = 1\n"));
    assert!((1..10).any(|attempt| is_sound(&team.plan_again(number, attempt))));
    assert_has(&team.github.only_comment(), &["1 unit changes"]);
    let mut run = team.merge(number);
    run.inputs.push((
        "app-key",
        fs::read_to_string(keys().join("app.pem")).unwrap(),
    ));
    let mut last = (1..15).map(|attempt| {
        run.attempt = attempt;
        run.from(1)
    });
    assert!(last.any(|ran| is_sound(&ran)));
    assert_eq!(team.input("a", "a"), 1);
    assert_eq!(team.github.state().variables["ROUND"], "1");
    assert!(
        team.github.state().kinds_seen.len() >= 20,
        "{:#?}",
        team.github.state().kinds_seen
    );
}

#[test]
fn a_rollout_survives_server_errors() {
    survives(Fault::Unavailable);
}

#[test]
fn a_rollout_survives_rate_limits() {
    survives(Fault::Limited(429));
}

#[test]
fn a_rollout_survives_cut_connections() {
    survives(Fault::Cut);
}

#[test]
fn a_rollout_survives_malformed_replies() {
    survives(Fault::Malformed);
}

#[test]
fn a_rollout_survives_timeouts() {
    survives(Fault::Silent);
}

#[test]
fn an_unreadable_timeout_is_refused() {
    let mut team = Team::with_two_waves();
    team.repo.set("FLEETRUN_HTTP_TIMEOUT", "2m");
    assert_has(
        &team.push_run().in_one_job().exits(2).stdout,
        &["FLEETRUN_HTTP_TIMEOUT is not a number", "in seconds"],
    );
}

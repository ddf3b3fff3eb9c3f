//! A state outlives a backend that refuses it, and a fleetrun that is killed. Nothing that hangs holds a run for ever.

use std::process::Stdio;

use crate::support::{
    Ran, Repo, assert_has, assert_lacks,
    runner::KEY,
    team::Team,
    things::{HttpBackend, LOCAL, TERRAGRUNT, THING},
    wait_until,
};

/// The arguments of each `fleetrun recover` that a report advises.
fn advised(report: &str) -> Vec<Vec<String>> {
    let commands = report
        .lines()
        .filter_map(|line| line.split_once("  fleetrun recover "));
    commands
        .map(|(_, rest)| shlex::split(&format!("recover {rest}")).unwrap())
        .collect()
}

fn run(repo: &Repo, arguments: &[String]) -> Ran {
    repo.fleetrun(&[]).args(arguments).output().unwrap().into()
}

#[test]
fn each_unsaved_state_is_kept_holds_its_unit_and_is_recovered_as_advised() {
    let backend = HttpBackend::start();
    let repo = Repo::on_http(&backend, &["a", "b"]);
    // First with no state in the backend, and then over one.
    for (size, tool) in [(1, "tofu"), (2, "terraform")] {
        repo.write("root/terraform.tfvars", format!("size = {size}\n"));
        repo.replace(
            "fleetrun.yaml",
            "root: root\n",
            &format!("root: root \n    tool: {tool}\n"),
        );
        backend.store().refuses_writes = true;
        let commands = advised(&repo.run("apply --yes").exits(1).stdout);
        assert_has(
            &run(&repo, &commands[0]).exits(1).stderr,
            &["was not pushed"],
        );
        backend.store().refuses_writes = false;
        assert_has(
            &repo.run("apply --yes").exits(1).stdout,
            &["2 units held", "could not save its state"],
        );
        for command in &commands {
            run(&repo, command).exits(0);
        }
        assert_eq!(
            repo.run("apply --yes --format json")
                .exits(0)
                .with("status", "no-changes")
                .len(),
            2
        );
        repo.git(&["checkout", "fleetrun.yaml"]);
    }
    assert_eq!(repo.events("made"), ["a", "b"]);
    assert_lacks(&repo.leftovers(), &["terraform_version"]);
}

#[test]
fn an_encrypted_unsaved_state_is_recovered_and_a_new_name_does_not_lift_its_hold() {
    let backend = HttpBackend::start();
    let repo = Repo::on_http(&backend, &["a"]);
    repo.replace("fleetrun.yaml", "cluster.name", "label");
    let encryption = "terraform {\n  encryption {\n    key_provider \"pbkdf2\" \"k\" {\n      passphrase = \"only for this test, and long\"\n      \
                      iterations = 200000\n    }\n    method \"aes_gcm\" \"m\" { keys = key_provider.pbkdf2.k }\n    state { method = method.aes_gcm.m }\n  }\n}\n";
    repo.write("root/encryption.tf", encryption);
    repo.commit();
    backend.store().refuses_writes = true;
    let commands = advised(&repo.run("apply --yes").exits(1).stdout);
    backend.store().refuses_writes = false;
    repo.git(&["mv", "clusters/a", "clusters/b"]);
    assert_has(
        &repo.run("apply --yes").exits(1).stdout,
        &["it takes over from a:main"],
    );
    run(&repo, &commands[0]).exits(0);
    repo.run("apply --yes").exits(0);
    assert_eq!(repo.events("made"), ["a"]);
    assert_has(
        &String::from_utf8_lossy(&backend.store().states["/a.tfstate"]),
        &["encrypted_data"],
    );
}

#[test]
fn an_unsaved_state_is_taken_out_of_terragrunts_cache() {
    let backend = HttpBackend::start();
    let repo = Repo::of(&[("fleetrun.yaml", TERRAGRUNT)]);
    let config = format!(
        "download_dir = \"{}\"\nremote_state {{\n  backend = \"http\"\n  config = {{ address = \"{}/a\" }}\n}}\n",
        repo.beside("cache").display(),
        backend.url
    );
    repo.add_terragrunt_unit("a", &config);
    repo.append("live/a/main.tf", &LOCAL.replace("local", "http"));
    backend.store().refuses_writes = true;
    let commands = advised(&repo.run("apply --yes").exits(1).stdout);
    backend.store().refuses_writes = false;
    run(&repo, &commands[0]).exits(0);
    repo.run("apply --yes").exits(0);
    assert_eq!(repo.events("made"), ["a"]);
}

#[test]
fn in_actions_an_unsaved_state_leaves_encrypted_and_holds_its_unit_until_it_is_pushed() {
    let backend = HttpBackend::start();
    let repo = Repo::on_http(&backend, &["a"]);
    repo.append("fleetrun.yaml", "unreviewed: warn\n");
    let mut team = Team::adopt(repo, "").recorded();
    backend.store().refuses_writes = true;
    let report = team
        .push(|repo| repo.write("clusters/b/cluster.yaml", "label: b\n"))
        .from(1)
        .exits(1)
        .stdout;
    backend.store().refuses_writes = false;
    assert_has(
        &team.push_run().from(1).exits(1).stdout,
        &["1 unit held", "in the artifact fleetrun-state-"],
    );

    let blob = team
        .github
        .state()
        .artifacts
        .iter()
        .find(|artifact| artifact.name.starts_with("fleetrun-state-"))
        .unwrap()
        .blob
        .clone();
    zip::ZipArchive::new(std::io::Cursor::new(blob))
        .unwrap()
        .extract(team.repo.path(""))
        .unwrap();
    let command = &advised(&report)[0];
    assert!(
        std::fs::read(team.repo.path(command.last().unwrap()))
            .unwrap()
            .starts_with(b"age-encryption.org/v1")
    );
    assert_has(
        &run(&team.repo, command).exits(2).stderr,
        &["set FLEETRUN_HANDOFF_KEY"],
    );
    team.repo.set("FLEETRUN_HANDOFF_KEY", KEY);
    run(&team.repo, command).exits(0);
    team.push_run().from(1).exits(0);
    assert_eq!(team.repo.events("made"), ["a", "b"]);
}

#[test]
fn where_there_are_no_artifacts_an_unsaved_state_leaves_in_the_log() {
    let backend = HttpBackend::start();
    let repo = Repo::on_http(&backend, &["a"]);
    repo.append("fleetrun.yaml", "unreviewed: warn\n");
    let mut team = Team::adopt(repo, "").recorded();
    backend.store().refuses_writes = true;
    let mut job = team
        .push(|repo| repo.write("clusters/b/cluster.yaml", "label: b\n"))
        .job(&[]);
    let log = Ran::from(job.env_remove("ACTIONS_RESULTS_URL").output().unwrap())
        .exits(1)
        .all();
    backend.store().refuses_writes = false;

    team.repo.write("../log", &log);
    let download = log
        .lines()
        .find_map(|line| line.split_once(" --log | "))
        .unwrap()
        .1;
    Ran::from(
        team.repo
            .command("sh")
            .args(["-c", &format!("cat ../log | {download}")])
            .output()
            .unwrap(),
    )
    .exits(0);
    team.repo.set("FLEETRUN_HANDOFF_KEY", KEY);
    run(&team.repo, &advised(&log)[0]).exits(0);
    assert!(backend.store().states.contains_key("/b.tfstate"));
}

#[test]
fn the_tool_outlives_a_killed_run_and_the_next_one_waits_for_it_and_clears_up() {
    // More than a pipe holds is printed after the kill. The state is local, and so lies in the working folder.
    let slow = "variable \"password\" { sensitive = true }\nresource \"terraform_data\" \"slow\" {\n  depends_on = [terraform_data.thing]\n  \
                provisioner \"local-exec\" { command = \"touch $HOME/begun; until test -e $HOME/go; do sleep 0.05; done; seq 2000\" }\n}\n";
    let mut repo = Repo::with_stack(
        &format!("{THING}{slow}"),
        "    vars: {password: '{{ env.GIVEN }}'}\n",
    );
    repo.replace("fleetrun.yaml", "{{ env.FLEET_STATE }}/", "../../states/");
    repo.set("GIVEN", "canary-password");
    let start = |log: Stdio| {
        repo.fleetrun(&["apply", "--yes"])
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()
            .unwrap()
    };
    let mut killed = start(Stdio::null());
    wait_until("the apply has begun", || repo.beside("home/begun").exists());
    killed.kill().and_then(|()| killed.wait()).unwrap();
    assert_has(&repo.leftovers(), &["canary-password"]);

    let mut next = start(
        std::fs::File::create(repo.beside("home/log"))
            .unwrap()
            .into(),
    );
    wait_until("the next run waits", || {
        repo.read("../home/log").contains("Waiting for the tool")
    });
    repo.write("../home/go", "");
    assert!(
        next.wait().unwrap().success(),
        "{}",
        repo.read("../home/log")
    );
    assert_has(&repo.read("../home/log"), &["no changes live/a"]);
    assert_has(&repo.read("states/a.tfstate"), &["\"slow\""]);
    assert_eq!(repo.events("made"), ["net"]);
    assert_lacks(&repo.leftovers(), &["canary"]);
}

#[test]
fn a_hooks_background_process_hangs_nothing_and_may_go_on_printing() {
    let tunnel = "(until test -e $HOME/go; do echo up; sleep 0.05; done; touch $HOME/ended) &";
    let repo = Repo::with_stack(THING, &format!("    hooks: {{before_plan: '{tunnel}'}}\n"));
    repo.run("plan").exits(0);
    repo.write("../home/go", "");
    wait_until("the tunnel has ended by itself", || {
        repo.beside("home/ended").exists()
    });
}

#[test]
fn a_huge_line_is_shortened() {
    let repo = Repo::with_stack(
        "",
        "    hooks: {before_plan: 'head -c 2000000 /dev/zero | tr \"\\0\" x; echo; echo last words >&2; false'}\n",
    );
    let said = repo.run("plan").exits(1).all();
    assert!(
        said.contains("last words") && said.len() < 20_000,
        "{}",
        said.len()
    );
}

#[test]
fn a_plan_that_ignores_interrupts_is_killed() {
    let repo = Repo::with_stack("", "wrapper: [./stubborn]\n");
    repo.script(
        "stubborn",
        "test \"$3\" != plan && exec \"$@\"; trap '' INT TERM; touch $HOME/begun; sleep 600",
    );
    let running = repo
        .fleetrun(&["plan"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    wait_until("the plan has begun", || repo.beside("home/begun").exists());
    rustix::process::kill_process(
        rustix::process::Pid::from_child(&running),
        rustix::process::Signal::TERM,
    )
    .unwrap();
    assert_has(
        &Ran::from(running.wait_with_output().unwrap())
            .exits(1)
            .stdout,
        &["was killed"],
    );
}

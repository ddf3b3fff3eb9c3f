//! `plan` and `apply` with real tools.

use std::{fs, process::Stdio};

use serde_json::{Value as Json, json};

use crate::support::{Ran, Repo, assert_has, assert_lacks, wait_until};

const CLUSTER_CODE: &str = "terraform/stages/1-cluster/main.tf";
const MGMT: [&str; 2] = [
    "mgmt/eastus/aks-mgmt-01:cluster",
    "mgmt/eastus/aks-mgmt-01:kubernetes",
];
const PROD: [&str; 2] = [
    "prod/eastus/aks-prod-01:cluster",
    "prod/eastus/aks-prod-01:kubernetes",
];
const BACKEND: &str = "terraform {\n  backend \"local\" {}\n}\n";

/// Fleet stages with this code, each needing the one before.
fn chain(settings: &str, stages: &[(&str, &str)]) -> Repo {
    let repo = Repo::empty();
    let mut config = format!("version: 1\n{settings}\nstages:\n");
    for (position, (name, code)) in stages.iter().enumerate() {
        let needs = position
            .checked_sub(1)
            .map_or("", |before| stages[before].0);
        config += &format!(
            "  {name}:\n    root: {name}\n    scope: fleet\n    needs: [{needs}]\n    backend: {{path: '{{{{ env.FLEET_STATE }}}}/{name}.tfstate'}}\n"
        );
        repo.write(&format!("{name}/main.tf"), format!("{BACKEND}{code}\n"));
    }
    repo.write("fleetrun.yaml", config);
    repo.commit();
    repo
}

fn state(repo: &Repo, name: &str) -> Json {
    serde_json::from_slice(&fs::read(repo.beside(&format!("state/{name}.tfstate"))).unwrap())
        .unwrap()
}

fn count(ran: &Ran, status: &str) -> usize {
    ran.with("status", status).len()
}

#[test]
fn a_fleet_goes_from_nothing_to_converged_and_a_changed_output_shows_downstream() {
    let repo = Repo::fixture("clusters");
    let first = repo.run("plan --all --format json").exits(0);
    assert_eq!(
        (first.with("status", "changes"), count(&first, "deferred")),
        (vec!["fleet".to_owned()], 14)
    );
    assert_eq!(
        first.unit("fleet")["counts"],
        json!({"create": 2, "update": 0, "replace": 0, "delete": 0, "import": 0, "move": 0, "forget": 0, "outputs": 2})
    );

    let applied = repo.run("apply --yes").exits(0);
    assert_eq!(repo.states().len(), 15);
    let id = state(&repo, "aks-prod-02.cluster")["outputs"]["aks_cluster_id"]["value"].clone();
    assert_eq!(
        state(&repo, "aks-prod-02.kubernetes")["resources"][0]["instances"][0]["attributes"]["input"]
            ["value"]["cluster"],
        id
    );
    let again = repo.run("plan --all --format json").exits(0);
    assert_eq!(count(&again, "no-changes"), 15);
    assert!(repo.statuses("plan", 0).is_empty());
    repo.assert_clean();

    repo.replace(CLUSTER_CODE, "https://api.", "https://k8s.");
    let changed = repo.run("plan --base main --format markdown").exits(0);
    assert_has(
        &changed.stdout,
        &[
            "14 units change",
            "7 clusters get this change",
            "+       server: https://k8s.‹name›.‹region›.‹env›.int.acme.example",
        ],
    );
    assert_has(&repo.states().concat(), &["canary-"]);
    assert_lacks(
        &[
            first.all(),
            applied.all(),
            again.all(),
            changed.all(),
            repo.leftovers(),
        ]
        .concat(),
        &["canary-"],
    );
}

#[test]
fn a_dependent_runs_only_for_an_output_that_changes_and_an_idle_upstream_is_only_read() {
    let repo = Repo::small_fleet();
    repo.replace(
        "fleetrun.yaml",
        "tool: tofu",
        "tool: terraform\nwrapper: [./wrap]",
    );
    repo.script(
        "wrap",
        "echo \"$2 $3\" >>\"$HOME/commands\"; echo noise; exec \"$@\"",
    );
    repo.run("apply --yes").exits(0);
    repo.commit();

    repo.replace("clusters/_defaults.yaml", "1.30", "1.31");
    let statuses = repo.statuses("plan", 0);
    assert_eq!(
        statuses.values().collect::<Vec<_>>(),
        ["changes", "skipped", "changes", "skipped"]
    );

    repo.git(&["checkout", "."]);
    repo.remove(".fleetrun");
    repo.remove("../home/commands");
    repo.replace("clusters/_defaults.yaml", "9.5.0", "9.6.0");
    assert_eq!(
        repo.statuses("plan --base main", 0),
        [
            (MGMT[1].into(), "changes".into()),
            (PROD[1].into(), "changes".into())
        ]
        .into()
    );
    let commands = repo.read("../home/commands");
    assert_has(&commands, &["1-cluster output", "2-kubernetes plan"]);
    assert_lacks(&commands, &["1-cluster plan", "0-fleet"]);
}

#[test]
fn outputs_keep_their_types() {
    let value = r#"{ list = [1, "two", null], big = 12345678901234567890123, text = "$${not.code} é", on = true }"#;
    let outputs =
        format!("output \"data\" {{ value = {value} }}\noutput \"none\" {{ value = null }}");
    let repo = chain(
        "",
        &[
            ("a", &outputs),
            (
                "b",
                "variable \"data\" {}\nvariable \"none\" {}\noutput \"seen\" { value = [var.data, var.none] }",
            ),
        ],
    );
    assert_eq!(repo.statuses("plan", 0)["b"], "changes");
    repo.run("apply --yes").exits(0);
    assert_eq!(
        state(&repo, "b")["outputs"]["seen"]["value"],
        json!([state(&repo, "a")["outputs"]["data"]["value"], null])
    );
    assert_eq!(repo.statuses("plan --only b", 0)["b"], "no-changes");
}

#[test]
fn a_new_output_reaches_its_dependent_as_planned_or_defers_it_and_is_never_null() {
    let repo = chain("", &[("a", "output \"old\" { value = 1 }"), ("b", "")]);
    repo.run("apply --yes").exits(0);
    repo.append("a/main.tf", "output \"new\" { value = \"planned\" }\n");
    repo.append(
        "b/main.tf",
        "variable \"new\" { default = null }\noutput \"seen\" { value = var.new }\n",
    );
    assert_has(
        &repo.run("plan --only a --only b").exits(0).stdout,
        &["create output.seen\n  +     value: \"planned\""],
    );
    assert_eq!(repo.statuses("plan --only b", 0)["b"], "deferred");
    repo.replace(
        "a/main.tf",
        "\"planned\" }",
        "terraform_data.a.id }\nresource \"terraform_data\" \"a\" {}",
    );
    assert_eq!(
        repo.run("plan --format json").exits(0).unit("b")["cause"],
        "waits for new from a"
    );
}

#[test]
fn a_dependent_that_was_left_behind_is_picked_up_by_the_next_run() {
    let repo = chain(
        "",
        &[
            (
                "a",
                "output \"x\" {\n value = \"first\"\n sensitive = true\n}",
            ),
            (
                "b",
                "variable \"x\" { sensitive = true }\nresource \"terraform_data\" \"b\" { input = var.x }",
            ),
        ],
    );
    repo.run("apply --yes").exits(0);
    repo.replace("a/main.tf", "first", "second");
    repo.run("apply --yes --only a").exits(0);
    let ran = repo.run("apply --yes --format json").exits(0);
    assert_eq!(
        ran.reasons("b"),
        ["outputs of a changed since it was applied"]
    );
    assert_has(&state(&repo, "b").to_string(), &["second"]);
    assert!(repo.statuses("plan", 0).is_empty());
}

#[test]
fn other_clusters_get_the_management_clusters_outputs_and_it_never_waits_on_itself() {
    let repo = Repo::small_fleet();
    let needs = "needs: [fleet, {stage: cluster, of: \"cluster.role == 'management'\", as: mgmt}]\n    vars:\n      \
                 hub: \"{{ needs.mgmt.aks_host if needs.mgmt else none }}\"\n      asg: \"{{ vars[cluster.env ~ '_ASG'] }}\"";
    repo.replace("fleetrun.yaml", "needs: [fleet]\n    vars:", needs);
    repo.append(
        CLUSTER_CODE,
        "variable \"hub\" {}\nvariable \"asg\" {}\noutput \"seen\" { value = [var.hub, var.asg] }\n",
    );
    assert_has(
        &repo.run("apply --yes").exits(1).all(),
        &["fleetrun.yaml:", "--var NAME=VALUE"],
    );
    repo.run("apply --yes --var MGMT_ASG=m --var prod_asg=p")
        .exits(0);
    assert_eq!(
        state(&repo, "aks-mgmt-01.cluster")["outputs"]["seen"]["value"],
        json!([null, "m"])
    );
    assert_eq!(
        state(&repo, "aks-prod-01.cluster")["outputs"]["seen"]["value"],
        json!(["https://api.aks-mgmt-01.eastus.mgmt.int.acme.example", "p"])
    );
}

#[test]
fn a_failure_shows_the_tools_error_and_skips_its_dependents_and_later_waves() {
    let repo = Repo::small_fleet();
    repo.run("apply --yes").exits(0);
    let condition = "resource \"terraform_data\" \"guard\" {\n  lifecycle {\n    precondition {\n      condition = var.doc.cluster.env != \"mgmt\"\n      error_message = \"not here\"\n    }\n  }\n}\n";
    repo.write("terraform/stages/1-cluster/guard.tf", condition);
    let planned = repo.run("plan --all --format json").exits(1);
    assert_eq!(
        planned.field("status").values().collect::<Vec<_>>(),
        ["no-changes", "failed", "skipped", "changes", "no-changes"]
    );
    let error = &planned.unit(MGMT[0])["errors"][0];
    assert_eq!(
        (&error["file"], &error["line"]),
        (&json!("terraform/stages/1-cluster/guard.tf"), &json!(4))
    );
    assert_has(
        &planned.stderr,
        &["Resource precondition failed", "not here"],
    );
    let cause = repo.run("apply --yes --format json").exits(1).unit(PROD[0])["cause"].to_string();
    assert_has(&cause, &["wave mgmt did not succeed", MGMT[0]]);
    assert_lacks(&repo.states().concat(), &["guard"]);
}

#[test]
fn an_apply_that_fails_half_way_is_made_again_even_after_a_revert() {
    let repo = chain("", &[("a", "")]);
    repo.run("apply --yes").exits(0);
    repo.append(
        "a/main.tf",
        "resource \"terraform_data\" \"half\" {\n  provisioner \"local-exec\" { command = \"false\" }\n}\n",
    );
    repo.run("apply --yes").exits(1);
    repo.git(&["checkout", "."]);
    let ran = repo.run("apply --yes --format json").exits(0);
    assert_eq!(
        (ran.reasons("a"), &ran.unit("a")["counts"]["delete"]),
        (vec!["its last apply did not finish".to_owned()], &json!(1))
    );
}

#[test]
fn a_protected_type_is_destroyed_only_with_consent_and_a_removed_unit_too() {
    let repo = chain(
        "protect: [terraform_*]",
        &[
            (
                "a",
                "resource \"terraform_data\" \"a\" { triggers_replace = 1 }",
            ),
            ("b", ""),
        ],
    );
    repo.run("apply --yes").exits(0);
    repo.replace("a/main.tf", "= 1", "= 2");
    assert_has(
        &repo.run("plan").exits(0).stdout,
        &["replace terraform_data.a (protected), forced by triggers_replace, in a"],
    );
    assert_eq!(repo.statuses("apply --yes", 1)["a"], "held");
    assert_eq!(
        repo.statuses("apply --yes --allow-destroy", 0)["a"],
        "applied"
    );
    repo.write("fleetrun.yaml", "version: 1\n");
    assert_has(
        &repo.run("apply --yes").exits(1).stdout,
        &["2 units held", "to keep it, forget it"],
    );
    assert_eq!(state(&repo, "a")["resources"].as_array().unwrap().len(), 1);
    repo.run("forget b").exits(0);
    assert_eq!(
        repo.run("apply --yes --allow-destroy --format json")
            .exits(0)
            .with("status", "destroyed"),
        ["a"]
    );
    assert_eq!(state(&repo, "a")["resources"], json!([]));
}

#[test]
fn an_immutable_value_is_held_to_the_ledger_when_there_is_no_base() {
    let repo = Repo::small_fleet();
    repo.run("apply --yes").exits(0);
    repo.replace(
        "clusters/prod/eastus/aks-prod-01/cluster.yaml",
        "subnet_slot: 0",
        "subnet_slot: 1",
    );
    assert_has(
        &repo.run("apply --yes").exits(1).stdout,
        &["1 unit held", "subnet_slot is immutable"],
    );
    assert_eq!(
        repo.statuses("apply --yes --allow-destroy", 0)[PROD[0]],
        "applied"
    );
}

#[test]
fn an_output_that_the_base_has_and_the_state_lacks_is_null_only_if_its_code_can_be() {
    let repo = chain(
        "",
        &[
            (
                "a",
                "output \"old\" { value = 1 }\noutput \"maybe\" { value = false ? 1 : null }",
            ),
            ("b", ""),
        ],
    );
    repo.run("apply --yes").exits(0);
    repo.remove(".fleetrun");
    repo.append("a/main.tf", "output \"new\" { value = 2 }\n");
    repo.commit();
    repo.append("b/main.tf", "variable \"maybe\" {}\n");
    assert_eq!(repo.statuses("plan --base HEAD", 0)["b"], "no-changes");
    assert_eq!(repo.statuses("apply --yes --base HEAD", 1)["b"], "deferred");
    repo.append("b/main.tf", "variable \"new\" {}\n");
    assert_eq!(repo.statuses("plan --base HEAD", 0)["b"], "deferred");
}

#[test]
fn a_secret_in_an_unmarked_variable_stays_hidden_when_encoded_or_rotated() {
    let uses = "variable \"x\" {}\nresource \"terraform_data\" \"b\" { input = { a = var.x, b = jsonencode([var.x]), c = urlencode(var.x), d = upper(var.x) } }";
    let repo = chain(
        "",
        &[
            (
                "a",
                "output \"x\" {\n value = \"canary <one>\"\n sensitive = true\n}",
            ),
            ("b", uses),
        ],
    );
    let first = repo.run("apply --yes").exits(0).all();
    repo.replace("a/main.tf", "one", "two");
    repo.run("apply --yes --only a").exits(0);
    let rotated = repo.run("plan").exits(0).all();
    assert_has(&rotated, &["input.a: (sensitive) → (sensitive)"]);
    assert_lacks(
        &[first, rotated, repo.leftovers()].concat().to_lowercase(),
        &["canary"],
    );
}

#[test]
fn secrets_reach_the_tool_and_nothing_else() {
    let code = r#"
        variable "password" { sensitive = true }
        variable "session" { ephemeral = true }
        resource "terraform_data" "copy" { input = var.password }
        output "key" {
          value     = "{\ncanary-line-two\n}"
          sensitive = true
        }
        output "careless" { value = "user:${nonsensitive(var.password)}" }
    "#;
    let leaky = "variable \"key\" {}\nresource \"terraform_data\" \"b\" {\n  input = var.key\n  provisioner \"local-exec\" { command = \"echo '${var.key}' $CLOUD_TOKEN; false\" }\n}";
    let mut repo = chain("wrapper: [./wrap]", &[("a", code), ("b", leaky)]);
    repo.script("wrap", "echo \"$@\" >>\"$HOME/argv\"; exec \"$@\"");
    repo.replace(
        "fleetrun.yaml",
        "    root: a\n",
        "    root: a\n    vars: {password: '{{ env.ONE }}', session: '{{ env.TWO }}'}\n",
    );
    for (name, value) in [
        ("ONE", "canary-password"),
        ("TWO", "canary-session"),
        ("CLOUD_TOKEN", "canary-token"),
        ("TF_LOG", "debug"),
    ] {
        repo.set(name, value);
    }
    let planned = repo.run("plan --format markdown").exits(0).all();
    let applied = repo.run("apply --yes").exits(1).all();
    assert_has(&applied, &["local-exec provisioner error", "(sensitive)"]);
    assert_has(
        &repo.states().concat(),
        &["canary-password", "canary-line-two"],
    );
    assert_lacks(
        &[
            planned,
            applied,
            repo.leftovers(),
            repo.read("../home/argv"),
        ]
        .concat(),
        &["canary"],
    );
}

/// An apply that has begun, and that goes on until `../home/go` exists.
fn slow_apply(repo: &Repo) -> std::process::Child {
    let child = repo
        .fleetrun(&["apply", "--yes", "--format", "json"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    wait_until("the apply has begun", || repo.beside("home/begun").exists());
    child
}

const SLOW: &str = "resource \"terraform_data\" \"slow\" {\n  provisioner \"local-exec\" { command = \"touch $HOME/begun; until test -e $HOME/go; do sleep 0.05; done\" }\n}";

#[test]
fn a_second_process_is_told_that_the_store_or_the_state_is_in_use() {
    let mut repo = chain("", &[("a", SLOW)]);
    repo.set("TF_CLI_ARGS_plan", "-lock-timeout=0s");
    let child = slow_apply(&repo);
    assert_has(
        &repo.run("plan").exits(2).stderr,
        &[".fleetrun/store is in use by another fleetrun"],
    );
    repo.git(&["clone", "--quiet", ".", "../other"]);
    repo.run("-C ../other plan").exits(0);
    repo.append("../other/fleetrun.yaml", "lock_plans: true\n");
    assert_has(
        &repo.run("-C ../other plan").exits(1).stdout,
        &[
            "Error acquiring the state lock",
            "ID:",
            "Who:",
            "never forces",
        ],
    );
    repo.write("../home/go", "");
    Ran::from(child.wait_with_output().unwrap()).exits(0);
}

fn is_interrupted_once(repo: &Repo) {
    // It forwards no signal, and keeps what the tool prints.
    repo.script(
        "wrap",
        "out=$(mktemp); \"$@\" >\"$out\"; code=$?; tee -a \"$HOME/printed\" <\"$out\"; exit $code",
    );
    let child = slow_apply(repo);
    for signal in ["-INT", "-TERM"] {
        assert!(
            repo.command("sh")
                .args(["-c", &format!("kill {signal} {}", child.id())])
                .status()
                .unwrap()
                .success()
        );
    }
    let ran = Ran::from(child.wait_with_output().unwrap()).exits(1);
    assert_eq!(
        ran.field("status").values().collect::<Vec<_>>(),
        ["failed", "skipped"]
    );
    let printed = repo.read("../home/printed");
    assert_has(&printed, &["Interrupt received"]);
    assert_lacks(&printed, &["Two interrupts"]);
    repo.write("../home/go", "");
    let again = repo.run("apply --yes --format json").exits(0);
    assert_eq!(again.reasons("a"), ["its last apply did not finish"]);
}

#[test]
fn two_signals_interrupt_the_tool_once_through_a_wrapper() {
    is_interrupted_once(&chain("wrapper: [./wrap]", &[("a", SLOW), ("b", "")]));
}

#[test]
fn two_signals_interrupt_the_tool_once_through_terragrunt() {
    let repo = chain(
        "wrapper: [./wrap]\ntool: terragrunt",
        &[("a", SLOW), ("b", "")],
    );
    for file in ["a/terragrunt.hcl", "b/terragrunt.hcl"] {
        repo.write(file, "");
    }
    is_interrupted_once(&repo);
}

#[test]
fn at_a_terminal_each_round_of_plans_is_confirmed_before_it_is_applied() {
    let repo = chain(
        "",
        &[
            (
                "a",
                "resource \"terraform_data\" \"a\" {}\noutput \"id\" { value = terraform_data.a.id }",
            ),
            (
                "b",
                "variable \"id\" {}\noutput \"seen\" { value = var.id }",
            ),
        ],
    );
    assert_has(
        &repo.run("apply").exits(2).stderr,
        &["no terminal", "--yes"],
    );
    let answer = |answers: &str| repo.at_a_terminal(&["apply"], &[("", answers)]);
    let (code, screen) = answer("no\n");
    assert_eq!((code, repo.states().len()), (Some(1), 0));
    assert_has(
        &screen,
        &[
            "1/2 units",
            "\u{1b}[32m+ create terraform_data.a",
            "Apply these plans?",
        ],
    );
    let (code, screen) = answer("yes\nyes\n");
    assert_eq!(
        (code, screen.matches("Apply these plans?").count()),
        (Some(0), 2)
    );
    assert_eq!(
        state(&repo, "b")["outputs"]["seen"]["value"],
        state(&repo, "a")["outputs"]["id"]["value"]
    );
}

#[test]
fn a_missing_tool_and_a_filter_that_matches_nothing_are_named() {
    let mut repo = chain("", &[("app", "")]);
    assert_has(
        &repo.run("plan --only apq").exits(2).stderr,
        &["matches no unit", "did you mean `app`?"],
    );
    repo.set("PATH", "/nowhere");
    assert_has(
        &repo.run("plan").exits(1).stdout,
        &["`tofu` is not installed"],
    );
}

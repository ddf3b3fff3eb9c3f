//! Every secret is scrubbed on every way out, the log included.

use crate::support::{
    Ran, Repo, assert_has, assert_lacks,
    team::Team,
    things::{HttpBackend, LOCAL, THING},
};

/// `db` marks the value as sensitive. `api` does not, and hands it to `web` in a later wave.
fn unmarked(api: &str) -> Repo {
    let stage = |name: &str, needs: &str| {
        format!(
            "  {name}: {{root: {name}, scope: fleet, needs: [{needs}], backend: {{path: '{{{{ env.FLEET_STATE }}}}/{name}.tfstate'}}}}\n"
        )
    };
    let stages = [stage("api", ""), stage("db", "api"), stage("web", "api")].concat();
    let waves = "waves: [{name: first, stages: [api, db]}, {name: last}]\n";
    let mut repo = Repo::of(&[
        (
            "fleetrun.yaml",
            &format!(
                "version: 1\nexternal_vars: [dsn]\nunreviewed: warn\n{waves}stages:\n{stages}"
            ),
        ),
        (
            "api/main.tf",
            &format!("{LOCAL}variable \"dsn\" {{}}\n{api}\n"),
        ),
        (
            "db/main.tf",
            &format!("{LOCAL}variable \"dsn\" {{ sensitive = true }}\n"),
        ),
        (
            "web/main.tf",
            &format!(
                "{LOCAL}variable \"url\" {{ default = \"\" }}\noutput \"seen\" {{ value = length(var.url) }}\n"
            ),
        ),
    ]);
    repo.set("TF_VAR_dsn", "canary-dsn");
    repo
}

#[test]
fn a_secret_of_a_unit_that_does_not_run_is_in_no_error_and_no_log() {
    let ran = unmarked("output \"url\" { value = tonumber(var.dsn) }")
        .run("apply --yes --only api -vv")
        .exits(1);
    assert_has(&ran.stdout, &["\"(sensitive)\" to number"]);
    assert_lacks(&ran.all(), &["canary"]);
}

#[test]
fn a_secret_that_only_a_later_plan_reveals_is_in_no_ledger_and_no_artifact() {
    let repo = unmarked("output \"url\" { value = \"db://${var.dsn}\" }");
    repo.write(
        "db/main.tf",
        format!("{LOCAL}variable \"dsn\" {{}}\nresource \"terraform_data\" \"a\" {{ input = sensitive(var.dsn) }}\n"),
    );
    let team = Team::adopt(repo, "");
    let log = team.push_run().from(1).exits(0).all();
    assert_eq!(team.repo.output("web", "seen"), 15);
    let artifacts: String = team
        .github
        .state()
        .artifacts
        .iter()
        .map(|artifact| artifact.text())
        .collect();
    assert_lacks(
        &[log, artifacts, team.ledger_history()].concat(),
        &["canary-dsn"],
    );
}

#[test]
fn a_secret_that_the_apply_itself_made_is_not_in_its_error() {
    let code = "resource \"terraform_data\" \"seed\" {}\nresource \"terraform_data\" \"key\" { input = sensitive(\"canary-${terraform_data.seed.id}\") }\n\
                resource \"terraform_data\" \"use\" {\n  depends_on = [terraform_data.key]\n  \
                provisioner \"local-exec\" { command = \"false canary-${terraform_data.seed.id}\" }\n}\n";
    let said = Repo::with_stack(code, "").run("apply --yes").exits(1).all();
    assert_has(&said, &["'false (sensitive)'"]);
}

#[test]
fn the_secrets_of_a_wave_and_of_a_backend_are_known() {
    let wave =
        "    external_vars: [name]\nwaves: [{name: all, secrets: {plan: {TF_VAR_name: NAME}}}]\n";
    let mut repo = Repo::with_stack(THING, wave);
    repo.set("TF_VAR_name", "canary-wave");
    let planned = repo.run("plan --format markdown").exits(0).all();
    assert_has(&planned, &["terraform_data.thing[\"(sensitive)\"]"]);

    let backend = HttpBackend::start();
    let address = format!(
        "address: '{}",
        backend.url.replace("//", "//ci:{{ env.GIVEN }}@")
    );
    repo.replace("fleetrun.yaml", "path: '{{ env.FLEET_STATE }}", &address);
    repo.replace("live/a/main.tf", "\"local\"", "\"http\"");
    repo.set("GIVEN", "canary-backend%zz");
    let failed = repo.run("plan -v").exits(1).all();
    assert_has(&failed, &["ci:(sensitive)@"]);
    assert_lacks(&(planned + &failed), &["canary"]);
}

#[test]
fn a_reason_does_not_show_what_feeds_a_secret() {
    let repo = Repo::with_clusters(
        &["a"],
        "variable \"name\" { sensitive = true }\nvariable \"all\" {}\nlocals {\n  used = [var.name, var.all]\n}\n",
    );
    repo.replace(
        "fleetrun.yaml",
        "cluster.yaml'}",
        "cluster.yaml', derive: {dsn: 'db://{{ pin }}'}}",
    );
    repo.replace(
        "fleetrun.yaml",
        "'{{ label }}'",
        "'{{ dsn }}', all: '{{ doc }}'",
    );
    repo.write("clusters/a/cluster.yaml", "pin: canary-old\nsize: 1\n");
    repo.commit();
    let ran =
        repo.affected_by(|| repo.write("clusters/a/cluster.yaml", "pin: canary-new\nsize: 2\n"));
    assert_has(&ran.stdout, &["pin changed", "size 1 → 2"]);
    assert_lacks(&ran.all(), &["canary"]);
}

#[test]
fn an_error_quotes_neither_a_templates_argument_nor_a_line_of_a_var_file() {
    let mut repo = Repo::with_stack(
        &format!("{THING}variable \"pin\" {{ default = 1 }}\n"),
        "    vars: {name: '{{ env.GIVEN }}'}\n",
    );
    repo.set("GIVEN", "canary-argument");
    for call in [
        "cidrhost(env.GIVEN | upper, 1)",
        "refuse(\"x\", \"not \" ~ env.GIVEN)",
    ] {
        repo.write(
            "../other.yaml",
            repo.read("fleetrun.yaml").replace("env.GIVEN", call),
        );
        let said = repo.run("plan --config ../other.yaml").exits(1).all();
        assert_has(&said, &["vars.name"]);
        assert_lacks(&said.to_lowercase(), &["canary"]);
    }
    repo.write(".gitignore", "*.tfvars\n");
    repo.write("live/a/secret.auto.tfvars", "pin = \"canary-file\\q\"\n");
    let said = repo.run("plan -v").exits(1).all();
    assert_has(&said, &["secret.auto.tfvars"]);
    assert_lacks(&said, &["canary-file"]);
}

#[test]
fn no_format_prints_what_a_runner_would_obey() {
    let repo = Repo::with_clusters(&["a"], THING);
    repo.write("clusters/a/cluster.yaml", "label: '##[error]x'\n");
    for command in ["affected --base HEAD", "plan", "render a --explain"] {
        for format in ["text", "markdown", "json"] {
            assert_lacks(
                &repo
                    .run(&format!("{command} --format {format} -v"))
                    .exits(0)
                    .all(),
                &["##["],
            );
        }
    }
    assert_eq!(repo.run("render a").exits(0).json()["label"], "##[error]x");
}

#[test]
fn the_log_shows_decisions_commands_output_and_calls_on_standard_error() {
    let repo = Repo::with_stack(
        &format!("{THING}output \"key\" {{\n  value = \"canary-output\"\n  sensitive = true\n}}\n"),
        "",
    );
    assert_lacks(&repo.run("plan").exits(0).all(), &["INFO"]);
    let ran = repo.run("apply --yes -v --format json").exits(0);
    assert_eq!(ran.field("status")["live/a"], "applied");
    assert_has(
        &ran.stderr,
        &[
            "live/a: runs: not yet in the ledger",
            "live/a: $ tofu apply",
            "live/a: done after",
            "live/a │ Apply complete!",
        ],
    );
    assert_lacks(&ran.stderr, &["DEBUG", "canary", "[id="]);

    let with = |name: &str, value: &str| {
        Ran::from(
            repo.fleetrun(&["plan", "--all"])
                .env(name, value)
                .output()
                .unwrap(),
        )
    };
    assert_has(
        &with("FLEETRUN_LOG", "debug").exits(0).stderr,
        &["DEBUG", "fingerprint"],
    );
    assert_has(
        &with("FLEETRUN_LOG", "loud").exits(2).stderr,
        &["FLEETRUN_LOG is no level"],
    );

    let mut team = Team::adopt(repo, "");
    team.repo.set("RUNNER_DEBUG", 1);
    let log = team.push_run().from(1).exits(0).stderr;
    assert_has(
        &log,
        &[
            "GET /repos/acme/fleet/commits/",
            "CreateArtifact: 200 OK after",
            "git ls-remote",
        ],
    );
    assert_lacks(&log, &["canary", "sig="]);
}

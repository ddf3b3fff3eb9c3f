//! The keys that fit fleetrun to one fleet: a wave's own settings, `each`, a schema, and what is published.

use serde_json::{Value as Json, json};

use crate::support::{
    Ran, Repo, assert_has, assert_lacks, fixture,
    github::{APP, app_key},
    runner::ACTION,
    team::Team,
    things::{LOCAL, THING},
    tool,
};

#[test]
fn a_wave_has_its_own_env_and_wrapper_for_its_tools_and_hooks() {
    let code = "variable \"name\" {}\nvariable \"tier\" {}\nvariable \"via\" {}\noutput \"got\" { value = \"${var.tier} ${var.via}\" }\n";
    let repo = Repo::with_clusters(&["a", "b"], code);
    let config = "    hooks: {after_apply: 'echo hook $TF_VAR_tier $TF_VAR_via >>$FLEET_STATE/events'}\n\
                  wrapper: [env, TF_VAR_via=public]\nexternal_vars: [via]\nwaves:\n  \
                  - {name: dev, when: cluster.name == 'a', env: {TF_VAR_tier: tin}}\n  \
                  - {name: prod, env: {TF_VAR_tier: 'gold-{{ cluster.name }}'}, wrapper: [env, TF_VAR_via=tunnel]}\n";
    repo.append("fleetrun.yaml", config);
    repo.commit();
    assert_has(&repo.run("check").exits(0).stdout, &["no problems"]);
    repo.run("apply --yes").exits(0);
    assert_eq!(
        [repo.output("a", "got"), repo.output("b", "got")],
        ["tin public", "gold-b tunnel"]
    );
    assert_eq!(repo.events("hook"), ["gold-b tunnel", "tin public"]);
    assert_eq!(
        repo.selected_by(|| repo.replace("fleetrun.yaml", "gold-", "iron-")),
        ["b:main"]
    );
    repo.replace("fleetrun.yaml", "TF_VAR_tier: tin", "TF_WORKSPACE: tin");
    assert_has(
        &repo.run("check").exits(2).stderr,
        &["TF_WORKSPACE: fleetrun sets this itself"],
    );
}

#[test]
fn the_jobs_that_run_a_waves_tools_take_its_runners() {
    let repo = Repo::with_clusters(&["a", "b"], THING);
    let waves = "waves:\n  - {name: dev, when: cluster.name == 'a'}\n  - {name: prod, runs_on: [self-hosted, linux]}\n";
    repo.append(
        "fleetrun.yaml",
        &format!("{waves}github: {{action: {ACTION}}}\n"),
    );
    repo.run("workflows").exits(0);
    Ran::from(repo.command(tool("actionlint")).output().unwrap()).exits(0);
    let apply: Json =
        serde_yaml::from_str(&repo.read(".github/workflows/fleetrun-apply.yml")).unwrap();
    let jobs = apply["jobs"].as_object().unwrap().iter();
    let private: Vec<_> = jobs
        .filter(|(_, job)| job["runs-on"] != "ubuntu-latest")
        .map(|(id, _)| id)
        .collect();
    assert_eq!(private, ["wave-2"]);

    repo.commit();
    let team = Team::on_github(repo);
    let number = team.open(|repo| repo.write("root/terraform.tfvars", "size = 2\n"));
    team.plan_job(number, &[("step", "select")]).exits(0);
    let legs = crate::support::matrix_entries(
        team.repo
            .read("../outputs")
            .lines()
            .find_map(|line| line.strip_prefix("level-1="))
            .unwrap(),
    );
    assert_eq!(
        [&legs[0]["runs_on"], &legs[1]["runs_on"]],
        [&json!("ubuntu-latest"), &json!(["self-hosted", "linux"])]
    );
}

fn teams() -> Repo {
    let stage = |name: &str, more: &str| {
        format!(
            "  {name}:\n    root: {name}\n    scope: fleet\n{more}    backend: {{path: '{{{{ env.FLEET_STATE }}}}/{name}-STATE.tfstate'}}\n"
        )
    };
    let each = "    each: teams/{team}.yaml\n";
    let config = [
        stage(
            "space",
            &format!(
                "{each}    vars: {{name: '{{{{ each.team }}}}', size: '{{{{ each.doc.size }}}}'}}\n"
            ),
        ),
        stage("quota", &format!("{each}    needs: [space]\n")),
        stage(
            "total",
            "    needs: [space]\n    vars: {all: '{{ needs.space }}'}\n",
        )
        .replace("STATE.", "all."),
    ];
    Repo::of(&[
        (
            "fleetrun.yaml",
            &format!(
                "version: 1\nstages:\n{}",
                config.concat().replace("STATE.", "{{ each.team }}.")
            ),
        ),
        ("space/main.tf", &format!("{LOCAL}{THING}")),
        (
            "quota/main.tf",
            &format!("{LOCAL}variable \"size\" {{}}\noutput \"got\" {{ value = var.size }}\n"),
        ),
        (
            "total/main.tf",
            &format!("{LOCAL}variable \"all\" {{}}\noutput \"got\" {{ value = var.all }}\n"),
        ),
        ("teams/red.yaml", "size: 1\n"),
        ("teams/blue.yaml", "size: 2\n"),
        ("teams/_template.yaml", "size: SIZE\n"),
    ])
}

#[test]
fn each_file_has_a_state_hands_on_its_outputs_and_is_destroyed_when_it_goes() {
    let repo = teams();
    repo.run("apply --yes").exits(0);
    assert_eq!(
        [
            repo.output("quota-red", "got"),
            repo.output("quota-blue", "got")
        ],
        [1, 2]
    );
    assert_eq!(
        repo.output("total-all", "got"),
        json!({"blue": {"size": 2}, "red": {"size": 1}})
    );
    assert!(
        repo.selected_by(|| repo.append("teams/red.yaml", "owner: someone\n"))
            .is_empty()
    );
    let affected = repo.affected_by(|| repo.write("teams/red.yaml", "size: 5\n"));
    assert_eq!(
        affected.with("change", "downstream"),
        ["quota:red", "total"]
    );
    assert_has(&affected.reasons("space:red")[0], &["teams/red.yaml"]);

    // Neither a file that cannot be read nor one with the wrong ending is a removal.
    repo.write("teams/blue.yaml", "size: [\n");
    assert_has(
        &repo.run("apply --yes --allow-destroy").exits(2).all(),
        &["teams/blue.yaml:"],
    );
    repo.git(&["mv", "teams/blue.yaml", "teams/blue.yml"]);
    assert_has(
        &repo.run("apply --yes --allow-destroy").all(),
        &["call it blue.yaml"],
    );
    assert!(repo.events("destroyed").is_empty());
    repo.remove("teams/blue.yml");
    repo.commit();
    repo.run("apply --yes --allow-destroy").exits(0);
    assert_eq!(
        (repo.events("destroyed"), repo.output("total-all", "got")),
        (vec!["blue".into()], json!({"red": {"size": 5}}))
    );
}

#[test]
fn a_schema_blames_the_file_and_line_that_gave_the_value() {
    let repo = Repo::with_regions(&["east/a", "east/b"], "", "");
    repo.replace(
        "fleetrun.yaml",
        "_defaults.yaml}",
        "_defaults.yaml, schema: schemas/my cluster.yaml}",
    );
    let schema = "additionalProperties: false\nrequired: [size]\nproperties: {size: {$ref: size.json}, zone: {enum: [a, b]}}\n";
    repo.write("schemas/my cluster.yaml", schema);
    repo.write("schemas/size.json", r#"{"type": "integer", "maximum": 9}"#);
    repo.run("check").exits(0);
    repo.write("c/_defaults.yaml", "# For all.\nsize: 10\n");
    repo.write("c/east/a/cluster.yaml", "size: 1\nzone: c\nzoen: a\n");
    let problems = repo.run("check --format json").exits(1).json()["problems"].clone();
    let blamed = problems
        .as_array()
        .unwrap()
        .iter()
        .filter(|problem| problem["fix"].as_str().unwrap().contains("the schema in"));
    let mut blamed: Vec<_> = blamed
        .map(|problem| format!("{}:{}", problem["file"].as_str().unwrap(), problem["line"]))
        .collect();
    blamed.sort();
    assert_eq!(
        blamed,
        [
            "c/_defaults.yaml:2",
            "c/east/a/cluster.yaml:2",
            "c/east/a/cluster.yaml:3"
        ]
    );
    repo.run("plan").exits(2);

    for (text, said) in [
        ("{\"type\": 7}", "not a usable JSON Schema"),
        (
            "{\"$ref\": \"https://example.invalid/x\"}",
            "only files of this repository",
        ),
    ] {
        repo.write("schemas/size.json", text);
        assert_has(&repo.run("check").exits(1).stdout, &[said]);
    }
}

#[test]
fn a_key_that_nothing_reads_is_warned_of_only_if_it_is_close_to_one_that_is_read() {
    let repo = Repo::small_fleet();
    let file = "clusters/prod/eastus/aks-prod-01/cluster.yaml";
    repo.append(file, "owner: someone\n");
    assert_has(&repo.run("check").exits(0).stdout, &["no problems"]);
    repo.append(file, "kuberentes: {version: '1.31'}\n");
    assert_has(
        &repo.run("check").exits(0).stdout,
        &[file, "kuberentes: nothing reads this key", "`kubernetes`?"],
    );
}

#[test]
fn templates_read_and_write_json_and_base64() {
    let code = "variable \"name\" {}\nvariable \"got\" {}\noutput \"got\" { value = var.got }\n";
    let repo = Repo::with_clusters(&["a"], code);
    let got = "got: ['{{ (raw | fromjson).n }}', '{{ raw | fromjson | tojson }}', '{{ \"é\" | b64encode }}']";
    repo.replace("fleetrun.yaml", "vars: {", &format!("vars: {{{got}, "));
    repo.append("clusters/a/cluster.yaml", "raw: '{\"n\": [1, null]}'\n");
    repo.run("apply --yes").exits(0);
    assert_eq!(
        repo.output("a", "got"),
        json!([[1, null], "{\"n\": [1, null]}", "w6k="])
    );
    repo.replace("clusters/a/cluster.yaml", "null", "nil");
    assert_has(
        &repo.run("check").exits(1).stdout,
        &["fleetrun.yaml:7", "JSON"],
    );
}

#[test]
fn a_sensitive_output_is_published_only_where_that_is_allowed() {
    let outputs = "variable \"name\" {}\noutput \"ca\" {\n  value = \"public-${var.name}\"\n  sensitive = true\n}\n\
                   output \"key\" {\n  value = \"canary-key\"\n  sensitive = true\n}\n";
    let repo = Repo::with_clusters(&["a"], outputs);
    repo.append("fleetrun.yaml", "    publish: [{name: CA, output: ca}]\n");
    assert_has(
        &repo.run("check").exits(1).stdout,
        &["`ca` is sensitive", "sensitive: allow"],
    );
    repo.replace(
        "fleetrun.yaml",
        "output: ca",
        "output: ca, sensitive: allow",
    );
    let mut team = Team::adopt(repo, &format!("  app: {{id: {APP}}}\n"));
    team.repo.set("INPUT_APP-KEY", app_key());
    let mut run = team.push_run();
    let log = run.from(1).exits(0).all();
    assert_eq!(team.github.state().variables["CA"], "public-a");
    assert_lacks(&[log, team.ledger_history()].concat(), &["canary"]);
}

#[test]
fn the_guides_cost_hook_puts_a_line_below_the_units_changes() {
    let guide = include_str!("../../docs/guides/policies-and-hooks.md")
        .split_once("## Add a cost estimate")
        .unwrap()
        .1;
    let hook = guide
        .split("```")
        .nth(1)
        .unwrap()
        .trim_start_matches("yaml");
    let mut repo = Repo::with_clusters(&["a"], THING);
    repo.append("fleetrun.yaml", &hook.replace('\n', "\n    "));
    // Infracost asks a remote service for its prices, so a script gives its answer.
    let answer = format!(
        "grep -q resource_changes \"$3\" && cat {}",
        fixture("infracost.json").display()
    );
    repo.script("../bin/infracost", &answer);
    repo.set(
        "PATH",
        format!(
            "{}:{}",
            repo.beside("bin").display(),
            crate::support::path()
        ),
    );
    let comment = repo.run("plan --format markdown").exits(0).stdout;
    let after_the_diff = comment.split_once("create terraform_data.thing").unwrap().1;
    assert_has(
        after_the_diff,
        &["Monthly cost: **493.48 USD**, a change of 140.16."],
    );
    assert_lacks(&comment, &["From a hook"]);
}

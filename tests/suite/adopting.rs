//! `init` in a repository that is in use, and the keys that describe one.

use itertools::Itertools;
use serde_json::json;

use crate::support::{
    Ran, Repo, assert_has, assert_lacks,
    things::{LOCAL, TERRAGRUNT, THING, remote_state},
};

const SIZED: &str =
    "variable \"size\" {}\nresource \"terraform_data\" \"a\" { input = var.size }\n";

fn s3(key: &str) -> String {
    format!(
        "terraform {{\n  backend \"s3\" {{\n    bucket = \"b\"\n    key = \"{key}\"\n  }}\n}}\n"
    )
}

fn reader(key: &str) -> String {
    format!(
        "data \"terraform_remote_state\" \"it\" {{\n  backend = \"s3\"\n  config = {{ bucket = \"b\", key = \"{key}\" }}\n}}\n"
    )
}

/// Returns what `init` printed, with single spaces.
#[track_caller]
fn adopt(files: &[(&str, &str)]) -> (Repo, String) {
    let repo = Repo::of(files);
    let said = repo
        .run("init")
        .exits(0)
        .stdout
        .split(' ')
        .filter(|word| !word.is_empty())
        .join(" ");
    repo.commit();
    repo.run("check").exits(0);
    (repo, said)
}

/// Each unit as `ID=WAVE`, and then `<NEED` for each that it needs.
fn graph(repo: &Repo) -> String {
    let all = repo.run("graph --format json").exits(0).json();
    let describe = |unit: &serde_json::Value| {
        let needs = unit["needs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|need| format!("<{need}"))
            .sorted()
            .join("");
        format!("{}={}{needs}", unit["id"], unit["wave"]).replace('"', "")
    };
    all["units"]
        .as_array()
        .unwrap()
        .iter()
        .map(describe)
        .join(" ")
}

#[test]
fn verify_proves_the_states_that_were_applied_by_hand_and_calls_out_a_wrong_address() {
    let repo = Repo::of(&[
        ("app/main.tf", &format!("{LOCAL}{SIZED}")),
        (".gitignore", ".terraform\n"),
    ]);
    for env in ["dev", "prod"] {
        repo.write(
            &format!("app/env/{env}/terraform.tfvars"),
            format!("size = \"{env}\"\n"),
        );
        repo.write(
            &format!("app/env/{env}/backend.hcl"),
            format!(
                "path = {:?}\n",
                repo.beside(&format!("state/{env}.tfstate"))
            ),
        );
        by_hand(
            &repo,
            &format!(
                "tofu init -reconfigure -backend-config=env/{env}/backend.hcl && tofu apply -auto-approve -var-file=env/{env}/terraform.tfvars"
            ),
        );
    }
    let said = repo.run("init").exits(0).stdout;
    assert_has(
        &said,
        &["app:prod", "/state/prod.tfstate", "fleetrun-plan.yml"],
    );
    assert_lacks(&said, &["fleetrun-apply.yml"]);
    assert_has(
        &repo.run("init --verify").exits(0).stdout,
        &[
            "app:prod  plans empty",
            "Wrote .github/workflows/fleetrun-apply.yml",
        ],
    );
    repo.commit();
    assert_eq!(
        repo.selected_by(|| repo.replace("app/env/prod/backend.hcl", "prod.tf", "live.tf")),
        ["app:prod"]
    );
    repo.write("app/env/dev/terraform.tfvars", "size = 2\n");
    let said = repo.run("init --verify").exits(1).stdout;
    assert_has(
        &said,
        &["app:dev   has changes", "app:prod  would build everything"],
    );
    assert!(!repo.beside("state/live.tfstate").exists());
}

fn by_hand(repo: &Repo, commands: &str) {
    let script = format!("cd app && {commands} && rm -r .terraform");
    Ran::from(repo.command("sh").args(["-c", &script]).output().unwrap()).exits(0);
}

#[test]
fn a_blank_is_never_run_and_verify_names_the_workspaces_that_could_fill_it() {
    let repo = Repo::of(&[
        ("app/dev.tfvars", "size = 1\n"),
        ("app/prod.tfvars", "size = 2\n"),
    ]);
    let spaces = repo.beside("spaces");
    repo.write(
        "app/main.tf",
        format!("terraform {{\n  backend \"local\" {{ workspace_dir = {spaces:?} }}\n}}\n{SIZED}"),
    );
    by_hand(
        &repo,
        "tofu init && tofu workspace new shop-prod && tofu apply -auto-approve -var-file=prod.tfvars",
    );
    let said = repo.run("init --verify").exits(1).stdout;
    assert_has(
        &said,
        &[
            "app:dev   has a blank to fill",
            "that no unit has: shop-prod",
        ],
    );
    repo.commit();
    assert_has(
        &repo.run("apply --yes --only app:*").stdout,
        &["still says FILL-IN"],
    );
    assert_has(&repo.run("exec app:dev -- apply").all(), &["FILL-IN"]);

    let config = repo
        .read("fleetrun.yaml")
        .replacen(": FILL-IN", ": shop-dev", 1)
        .replacen(": FILL-IN", ": shop-prod", 1);
    repo.write("fleetrun.yaml", config);
    let said = repo.run("init --verify").exits(1).stdout;
    assert_has(
        &said,
        &["app:dev   would build everything", "app:prod  plans empty"],
    );
    assert_lacks(&said, &["no unit has", "Wrote"]);
    assert_eq!(std::fs::read_dir(spaces).unwrap().count(), 1);
}

#[test]
fn a_terminal_is_asked_what_is_deployed_and_what_is_production() {
    let make = "apply:\n\tterraform -chdir=app workspace select $(SITE)\n\tterraform -chdir=app apply -var-file=$(SITE).tfvars\n";
    let repo = Repo::of(&[("Makefile", make), ("app/main.tf", &(s3("app") + SIZED))]);
    for site in ["laptop", "lyon", "porto"] {
        repo.write(&format!("app/{site}.tfvars"), "size = 1\n");
    }
    let script = format!(
        "printf '9\\n2 3\\n*:porto\\n' | script -qec '{} init' /dev/null",
        env!("CARGO_BIN_EXE_fleetrun")
    );
    let said = Ran::from(repo.command("sh").args(["-c", &script]).output().unwrap())
        .exits(0)
        .stdout;
    assert_has(
        &said,
        &["*   1  app:laptop  laptop.tfvars", "`9` is none of those"],
    );
    assert_eq!(graph(&repo), "app:lyon=others app:porto=prod");
    assert_lacks(&repo.read("fleetrun.yaml"), &["to_confirm"]);
}

#[test]
fn rows_add_to_their_stack_and_a_name_in_after_must_match() {
    let rows = "version: 1\nstacks:\n  - path: app\n    var_files: [all.tfvars]\n    backend: {bucket: one, key: \"app/{{ stack.state }}\"}\n    states:\n      \
                - {name: dev}\n      - {name: prod, var_files: [big.tfvars], backend: {bucket: two}, workspace: live}\n  - {path: '.'}\n  - {path: dns, after: ['.', 'app:dev']}\n";
    let repo = Repo::of(&[
        ("fleetrun.yaml", rows),
        ("main.tf", &s3("top")),
        ("dns/main.tf", &s3("dns")),
        (
            "app/main.tf",
            &format!("terraform {{\n  backend \"s3\" {{}}\n}}\n{SIZED}"),
        ),
        ("app/all.tfvars", "size = 1\n"),
        ("app/big.tfvars", "size = 2\n"),
    ]);
    assert_eq!(
        graph(&repo),
        ".=all app:dev=all app:prod=all dns=all<.<app:dev"
    );
    let prod = repo.run("render app:prod --format json").exits(0).json();
    assert_eq!(prod["backend"], json!({"bucket": "two", "key": "app/prod"}));
    assert_eq!(
        prod["var_files"],
        json!(["app/all.tfvars", "app/big.tfvars"])
    );
    assert_eq!(prod["workspace"], "live");
    assert_eq!(
        repo.selected_by(|| repo.replace("fleetrun.yaml", "two", "three")),
        ["app:prod"]
    );
    repo.replace("fleetrun.yaml", "'app:dev'", "'app:test'");
    assert_has(
        &repo.run("check").exits(1).stdout,
        &["`app:test` matches no unit"],
    );
    repo.replace("fleetrun.yaml", "name: prod", "name: dev");
    assert_has(
        &repo.run("check").exits(2).stderr,
        &["two states are called `dev`"],
    );
}

#[test]
fn a_state_that_is_found_does_not_hide_one_that_is_not() {
    let other = reader("${var.key}").replace("\"it\"", "\"other\"") + "variable \"key\" {}\n";
    let (repo, said) = adopt(&[
        ("dns/main.tf", &s3("dns")),
        ("app/main.tf", &(s3("app") + &reader("dns") + &other)),
    ]);
    assert_has(&said, &["reads another state"]);
    assert_eq!(graph(&repo), "app=all<dns dns=all");
}

#[test]
fn what_only_looks_like_a_unit_is_left_out_and_production_is_last_wherever_it_is_named() {
    let (repo, said) = adopt(&[
        (
            "k8s/apps/db/cluster.yaml",
            "apiVersion: db.example.com/v1\nkind: Cluster\n",
        ),
        (
            "live/root.hcl",
            &remote_state("${path_relative_to_include()}"),
        ),
        (
            "live/non-prod/eu/dns/terragrunt.hcl",
            "terraform { source = \"../../../../modules/dns\" }\n",
        ),
        (
            "live/dev-desktops-prod/terragrunt.hcl",
            "terraform { source = \"../../modules/dns\" }\n",
        ),
        ("modules/dns/main.tf", LOCAL),
        (
            "infra/dev/prod-mirror/main.tf",
            &(s3("mirror") + "variable \"cluster_name\" { default = 1 }\n"),
        ),
        ("infra/global/main.tf", &s3("global")),
        ("mesh/test/main.tf", &s3("probes")),
        ("infra/templates/service/main.tf", &s3("service")),
        ("infra/new/main.tf", &s3("__NAME__")),
        (
            "printers/main.tf",
            &format!("provider \"null\" {{}}\n{THING}"),
        ),
        ("common/provider.tf", "provider \"null\" {}\n"),
        ("atmos.yaml", ""),
        ("components/terraform/vpc/main.tf", "provider \"null\" {}\n"),
    ]);
    let expected = "infra/dev/prod-mirror=prod infra/global=shared live/dev-desktops-prod=prod live/non-prod/eu/dns=staging mesh/test=others";
    assert_eq!(graph(&repo), expected);
    assert_has(
        &said,
        &[
            "an example: infra/templates",
            "placeholder in its backend: infra/new",
            "until you give them one: printers",
            "Atmos",
            "fleet-prod",
        ],
    );
    repo.write("infra/later/main.tf", s3("later"));
    assert_has(&graph(&repo), &["infra/later=prod"]);
}

#[test]
fn the_order_of_atlantis_digger_and_terramate_is_kept() {
    let roots = ["net", "app", "dns", "app/jobs"].map(|name| (format!("{name}/main.tf"), s3(name)));
    let with = |more: &[(&str, &str)]| {
        adopt(
            &roots
                .iter()
                .map(|(path, text)| (&**path, &**text))
                .chain(more.iter().copied())
                .collect_vec(),
        )
        .0
    };
    let atlantis = "version: 3\nprojects:\n  - {name: a, dir: net, workspace: blue, workflow: w, terraform_version: v1.5.7}\n  - {name: b, dir: net, workspace: green}\n  \
                    - {dir: app, depends_on: [a], autoplan: {when_modified: ['*.tf', '../releases/*.txt']}}\n  - {dir: dns, execution_order_group: -1}\n\
                    workflows: {w: {plan: {steps: [init, {plan: {extra_args: [-var-file, '../$WORKSPACE.tfvars']}}]}}}\n";
    let repo = with(&[
        ("atlantis.yaml", atlantis),
        ("blue.tfvars", ""),
        ("releases/app.txt", "1"),
    ]);
    assert_eq!(
        graph(&repo),
        "app=all<dns<net:blue app/jobs=all dns=all net:blue=all<dns net:green=all<dns"
    );
    assert_has(
        &repo.read("fleetrun.yaml"),
        &["tool: terraform", "tool_version: \"1.5.7\""],
    );
    assert_eq!(
        repo.selected_by(|| repo.write("releases/app.txt", "2")),
        ["app"]
    );
    assert_eq!(
        repo.selected_by(|| repo.write("blue.tfvars", "# more\n")),
        ["net:blue"]
    );

    let digger = "projects:\n  - {name: n, dir: net, opentofu: true}\n  - {name: d, dir: dns, opentofu: true, depends_on: [n]}\n";
    assert_has(&graph(&with(&[("digger.yml", digger)])), &["dns=all<net"]);

    let stacks = [
        ("net", "tags = [\"a\", \"b\"]"),
        ("app", "after = [\"tag:a:b\"]"),
        ("dns", "before = [\"/net\"]"),
        ("app/jobs", ""),
    ];
    let stacks = stacks.map(|(name, line)| {
        (
            format!("{name}/stack.tm.hcl"),
            format!("stack {{\n  {line}\n}}\n"),
        )
    });
    let repo = with(
        &stacks
            .iter()
            .map(|(path, text)| (&**path, &**text))
            .collect_vec(),
    );
    assert_eq!(
        graph(&repo),
        "app=all<net app/jobs=all<app dns=all net=all<dns"
    );
}

#[test]
fn the_tool_its_version_and_the_branch_are_the_teams() {
    let workflow = "jobs:\n  a:\n    steps:\n      - uses: hashicorp/setup-terraform@v3\n        with: {terraform_version: 1.6.2}\n";
    for pin in [
        (".github/workflows/deploy.yml", workflow),
        (".tool-versions", "nodejs 22.1.0\nterraform 1.6.2\n"),
        (".mise/config.toml", "[tools]\nterraform = \"1.6.2\"\n"),
    ] {
        let repo = Repo::of(&[("app/main.tf", &s3("app")), pin]);
        repo.git(&["update-ref", "refs/remotes/origin/trunk", "HEAD"]);
        repo.git(&[
            "symbolic-ref",
            "refs/remotes/origin/HEAD",
            "refs/remotes/origin/trunk",
        ]);
        repo.run("init").exits(0);
        assert_has(
            &repo.read("fleetrun.yaml"),
            &["tool: terraform\ntool_version: \"1.6.2\"", "branch: trunk"],
        );
        assert_has(&repo.run("check").exits(0).stdout, &["no problems"]);
    }
    let repo = Repo::of(&[("app/main.tf", &s3("app")), (".gitignore", "*.yaml\n")]);
    assert_has(
        &repo.run("init").exits(0).stdout,
        &["added with --force", "Found 0 clusters and 1 unit"],
    );
}

#[test]
fn a_unit_follows_the_states_that_it_reads_and_a_cycle_is_named_until_the_config_breaks_it() {
    let by_variable = reader("env:/${terraform.workspace}/${var.net}") + "variable \"net\" {}\n";
    let config = "version: 1\nstacks:\n  - {path: '{name}', exclude: [roles, keys, dns], workspace: [a, b]}\n  - {path: dns, after: ['net:b']}\n  - {path: roles}\n  - {path: keys}\n";
    let repo = Repo::of(&[
        ("fleetrun.yaml", config),
        ("net/main.tf", &s3("net")),
        (
            "app/main.tf",
            &(s3("app") + "module \"m\" {\n  source = \"../modules/m\"\n  net = \"net\"\n}\n"),
        ),
        ("modules/m/main.tf", &by_variable),
        ("dns/main.tf", &(s3("dns") + &reader("keys"))),
        ("keys/main.tf", &(s3("keys") + &reader("roles"))),
        ("roles/main.tf", &(s3("roles") + &reader("keys"))),
    ]);
    assert_eq!(
        graph(&repo),
        "app:a=all<net:a app:b=all<net:b dns=all<keys<net:b keys=all<roles net:a=all net:b=all roles=all"
    );
    assert_has(
        &repo.run("check").exits(0).stdout,
        &["roles reads the state of keys", "in a cycle", "not_after"],
    );
    repo.replace(
        "fleetrun.yaml",
        "{path: keys}",
        "{path: keys, not_after: [roles]}",
    );
    assert_has(&graph(&repo), &["keys=all net", "roles=all<keys"]);
    assert_has(&repo.run("check").exits(0).stdout, &["no problems"]);
}

#[test]
fn a_var_file_that_is_excluded_is_not_destroyed_and_an_encrypted_one_counts_by_its_bytes() {
    let repo = Repo::with_stack(THING, "    var_files: ['envs/{env}.tfvars']\n");
    repo.replace("fleetrun.yaml", "stack.name", "stack.env");
    for name in ["a", "b"] {
        repo.write(
            &format!("live/a/envs/{name}.tfvars"),
            format!("name = \"{name}\"\n"),
        );
    }
    repo.commit();
    repo.run("apply --yes").exits(0);
    let config = repo.read("fleetrun.yaml");
    for pattern in ["live/a:b", "envs/b.tfvars", "live/*/envs/b.tfvars"] {
        repo.write(
            "fleetrun.yaml",
            format!("{config}    exclude: ['{pattern}']\n"),
        );
        assert_eq!(graph(&repo), "live/a:a=all");
    }
    repo.run("apply --yes --allow-destroy");
    assert!(repo.events("destroyed").is_empty());

    repo.append("live/a/main.tf", "variable \"key\" {}\n");
    repo.commit();
    for (text, tool) in [
        ("\0GITCRYPT\0\u{1}", "git-crypt"),
        (r#"{"data": "ENC[AES256_GCM,data:x]", "sops": {}}"#, "sops"),
    ] {
        assert_eq!(
            repo.selected_by(|| repo.write("live/a/envs/a.tfvars", text)),
            ["live/a:a"]
        );
        assert_has(
            &repo.run("check").exits(0).stdout,
            &[&format!("encrypted with {tool}")],
        );
    }
}

#[test]
fn the_units_of_nested_stack_files_run_as_terragrunt_generates_them() {
    let include = "include \"root\" { path = find_in_parent_folders(\"root.hcl\") }\nterraform { source = \"${get_repo_root()}/module\" }\n";
    let block = |kind: &str, name: &str, source: &str, values: &str| {
        format!(
            "{kind} \"{name}\" {{\n  source = \"${{get_repo_root()}}/catalog/{source}\"\n  path = \"{name}\"\n  values = {{ {values} }}\n}}\n"
        )
    };
    let mut repo = Repo::of(&[
        ("fleetrun.yaml", &TERRAGRUNT.replace("live/{name}", "'**'")),
        (
            "root.hcl",
            &remote_state("${basename(get_terragrunt_dir())}"),
        ),
        ("module/main.tf", THING),
        (
            "catalog/db/terragrunt.hcl",
            &format!("{include}inputs = {{ name = \"db\", size = values.size }}\n"),
        ),
        (
            "catalog/app/terragrunt.hcl",
            &format!(
                "{include}dependency \"db\" {{ config_path = values.db }}\ninputs = {{ name = get_env(\"APP\"), size = dependency.db.outputs.size }}\n"
            ),
        ),
        (
            "catalog/data/terragrunt.stack.hcl",
            &block("unit", "db", "db", "size = parseint(values.size, 16)"),
        ),
        (
            "live/terragrunt.stack.hcl",
            &(block("stack", "data", "data", "size = \"a\"")
                + &block(
                    "unit",
                    "app",
                    "app",
                    "db = \"../data/.terragrunt-stack/db\"",
                )),
        ),
    ]);
    let app = "live/.terragrunt-stack/app";
    let db = "live/.terragrunt-stack/data/.terragrunt-stack/db";
    assert_eq!(graph(&repo), format!("{app}=all<{db} {db}=all"));
    repo.set("APP", "app");
    repo.run("apply --yes").exits(0);
    assert_eq!(
        repo.selected_by(|| repo.replace("live/terragrunt.stack.hcl", "\"a\"", "\"b\"")),
        [db]
    );
    assert_eq!(
        repo.selected_by(|| repo.append("catalog/app/terragrunt.hcl", "# more\n")),
        [app]
    );
    repo.run("apply --yes").exits(0);
    assert_eq!(
        (repo.output("app", "size"), repo.events("made")),
        (json!("11"), vec!["app".into(), "db".into()])
    );
    repo.assert_clean();

    // A stack file that cannot be read removes nothing, and one that has lost a unit does.
    let whole = repo.read("live/terragrunt.stack.hcl");
    repo.append("live/terragrunt.stack.hcl", "unit {\n");
    assert_has(
        &repo.run("apply --yes --allow-destroy").all(),
        &["units of this stack are never selected"],
    );
    assert!(repo.events("destroyed").is_empty());
    repo.write(
        "live/terragrunt.stack.hcl",
        whole.split_once("unit ").unwrap().0,
    );
    repo.commit();
    repo.run("apply --yes --allow-destroy").exits(0);
    assert_eq!(repo.events("destroyed"), ["app"]);
}

#[test]
fn an_atlantis_file_that_cannot_be_read_is_named() {
    let (_, said) = adopt(&[
        ("atlantis.yaml", "projects:\n\t- dir: a\n"),
        ("a/main.tf", &s3("a")),
    ]);
    assert_has(&said, &["the projects of atlantis.yaml are left out"]);
}

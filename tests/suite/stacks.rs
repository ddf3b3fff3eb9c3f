//! Plain roots found by path, and the files that Terraform code reads.

use crate::support::{Repo, assert_has};

const NOTHING: [&str; 0] = [];
const BACKEND: &str = "terraform {\n  backend \"local\" {}\n}\n";

/// One root, `live/app`, with this code, and a bystander.
fn root(code: &str) -> Repo {
    Repo::of(&[
        (
            "fleetrun.yaml",
            "version: 1\nstacks: [{path: 'live/{name}'}]\n",
        ),
        ("live/app/main.tf", &format!("{BACKEND}{code}")),
        ("live/other/main.tf", BACKEND),
    ])
}

/// The file's coming, change and going each select the root, and the other files select nothing.
#[track_caller]
fn assert_reads(repo: &Repo, file: &str, unread: &[&str]) {
    assert_eq!(
        repo.selected_by(|| repo.write(file, "a: 1\n")),
        ["live/app"],
        "{file} appears"
    );
    assert_eq!(
        repo.selected_by(|| repo.write(file, "a: 2\n")),
        ["live/app"],
        "{file} changes"
    );
    assert_eq!(
        repo.selected_by(|| repo.remove(file)),
        ["live/app"],
        "{file} goes"
    );
    let write_unread = || {
        for other in unread {
            repo.write(other, file);
        }
    };
    assert_eq!(repo.selected_by(write_unread), NOTHING, "{unread:?}");
}

#[test]
fn paths_are_followed_through_locals_functions_and_loops() {
    let repo = root(
        r#"
        variable "name" { default = "default" }
        locals {
          shared = abspath("${path.module}/../../shared")
          a = file(format("%s/%s.txt", local.shared, "a"))
          b = fileexists("b.txt") ? 1 : 0
          c = [for n in ["c", "d"] : filebase64(join("/", [local.shared, n, "x.bin"]))]
          e = { k = 1, k = templatefile("${path.root}/${var.name}.tftpl", {}) }
          f = <<-EOT
            %{ if true }${filesha256(try(local.settings.absent, "f.txt"))}%{ endif }
          EOT
          settings = {}
        }
        "#,
    );
    for file in [
        "shared/a.txt",
        "live/app/b.txt",
        "shared/d/x.bin",
        "live/app/default.tftpl",
        "live/app/f.txt",
    ] {
        assert_reads(
            &repo,
            file,
            &["shared/z.txt", "live/app/README.md", "live/app/z.tftpl"],
        );
    }
}

#[test]
fn a_module_reads_from_its_own_folder_and_from_paths_that_it_is_given() {
    let repo =
        root("module \"m\" {\n  source = \"../../modules/m\"\n  policy = { name = \"p\" }\n}\n");
    let module = r#"
        variable "policy" { type = object({ name = string, folder = optional(string, "policies") }) }
        locals { own = templatefile("${path.module}/own.tftpl", { base = path.module }) }
        output "given" { value = file("${var.policy.folder}/${var.policy.name}.json") }
    "#;
    repo.selected_by(|| {
        for (file, text) in [
            ("modules/m/main.tf", module),
            ("modules/m/own.tftpl", "${file(\"${base}/inner.txt\")}"),
        ] {
            repo.write(file, text);
        }
    });
    assert_reads(
        &repo,
        "live/app/policies/p.json",
        &["live/app/policies/q.json", "modules/m/README.md"],
    );
    assert_reads(&repo, "modules/m/inner.txt", &["live/app/inner.txt"]);
}

#[test]
fn a_fileset_counts_contents_only_where_they_are_read() {
    let repo = root(
        r#"
        locals { names = fileset("${path.module}/listed", "**/*.{yaml,yml}") }
        resource "terraform_data" "read" {
          for_each = fileset(path.module, "read/*.yaml")
          input    = file("${path.module}/${each.value}")
        }
        "#,
    );
    assert_reads(
        &repo,
        "live/app/read/a.yaml",
        &["live/app/read/a.md", "live/app/read/deep/a.yaml"],
    );
    assert_eq!(
        repo.selected_by(|| repo.write("live/app/listed/deep/a.yml", "1")),
        ["live/app"]
    );
    assert_eq!(
        repo.selected_by(|| repo.write("live/app/listed/deep/a.yml", "2")),
        NOTHING
    );
}

#[test]
fn folders_that_are_handed_to_a_resource_count_whole() {
    let repo = root(
        r#"
        resource "helm_release" "local" { chart = "../../charts/web" }
        resource "helm_release" "remote" { chart = "ingress-nginx" }
        data "archive_file" "code" {
          source_dir  = "${path.module}/src"
          output_path = "${path.module}/code.zip"
        }
        "#,
    );
    assert_reads(
        &repo,
        "charts/web/templates/a.yaml",
        &["charts/webby/a.yaml"],
    );
    assert_reads(&repo, "live/app/src/lib/a.py", &["live/app/code.zip"]);
}

#[test]
fn a_path_that_cannot_be_resolved_widens_to_its_known_part_and_says_so() {
    let repo =
        root("locals {\n  a = file(\"${path.module}/envs/${terraform.workspace}.json\")\n}\n");
    assert_reads(
        &repo,
        "live/app/envs/any/thing.json",
        &["live/app/envs/README.md", "live/app/a.json"],
    );
    let reasons = repo
        .affected_by(|| repo.write("live/app/envs/a.json", ""))
        .reasons("live/app");
    assert_has(
        &reasons[0],
        &["a path that is not known, so all of live/app/envs/**.json counts"],
    );
}

#[test]
fn a_path_that_passes_through_an_unknown_value_is_not_lost() {
    let reads = [
        r#"[for f in concat(["../../v/a.yaml"], data.x.y.more) : file(f)]"#,
        r#"[for f in formatlist("../../v/%s.yaml", ["a"]) : file(f)]"#,
        r#"[for f in toset([for k in data.x.y.z : "../../v/${k}.yaml"]) : file("${path.module}/${f}")]"#,
        r#"file(zipmap(["k"], ["${path.module}/../../v/a.yaml"]).k)"#,
        r#"file(module.m["x"].path)"#,
    ];
    for read in reads {
        let repo = root(&format!(
            "locals {{\n  a = {read}\n}}\nmodule \"m\" {{\n  source = \"../../m\"\n  for_each = data.x.y.z\n}}\n"
        ));
        repo.selected_by(|| {
            repo.write(
                "m/main.tf",
                "output \"path\" { value = \"${path.module}/../v/a.yaml\" }\n",
            )
        });
        assert_reads(&repo, "v/a.yaml", &["v/README.md"]);
    }
}

#[test]
fn globs_and_what_a_chart_builds_on_count_and_a_hashed_archive_widens_nothing() {
    let repo = root(
        r#"
        data "kubectl_path_documents" "a" { pattern = "${path.module}/manifests/*.yaml" }
        data "archive_file" "c" { output_path = "c.zip" }
        resource "helm_release" "d" {
          chart    = "../../charts/web"
          hash     = filebase64sha256(data.archive_file.c.output_path)
          triggers = { where = path.module }
        }
        "#,
    );
    repo.selected_by(|| {
        repo.write(
            "charts/web/Chart.yaml",
            "dependencies:\n  - repository: file://../lib\n",
        )
    });
    for file in ["live/app/manifests/a.yaml", "charts/lib/values.yaml"] {
        assert_reads(
            &repo,
            file,
            &["live/app/README.md", "live/app/manifests/README.md"],
        );
    }
    let ran = repo.affected_by(|| repo.write("live/app/prod.tfvars", ""));
    assert_has(
        &ran.stderr,
        &["live/app/prod.tfvars: this var file changed, and no unit reads it"],
    );
}

#[test]
fn a_program_that_runs_during_the_plan_may_read_its_module_and_its_working_folder() {
    let repo = root("data \"external\" \"a\" {\n  working_dir = \"../../scripts\"\n}\n");
    for file in ["scripts/build.py", "live/app/src/main.rs"] {
        assert_reads(&repo, file, &["live/app/README.md", "src/main.rs"]);
    }
}

#[test]
fn json_syntax_is_read_like_the_native_one() {
    let repo = root("");
    let code = r#"{"module": {"m": {"source": "../../m"}}, "locals": {"a": "${file(\"a.txt\")}"}}"#;
    repo.selected_by(|| repo.write("live/app/more.tf.json", code));
    assert_reads(&repo, "live/app/a.txt", &["m/README.md"]);
    assert_eq!(
        repo.selected_by(|| repo.write("m/main.tf", "")),
        ["live/app"]
    );
}

#[test]
fn a_symlink_selects_every_root_that_holds_it() {
    let repo = root("module \"m\" {\n  source = \"./linked\"\n}\n");
    repo.write("common/providers.tf", "");
    repo.write("modules/one/main.tf", "");
    repo.write("modules/two/main.tf", "");
    repo.link("live/app/providers.tf", "../../common/providers.tf");
    repo.link("live/other/providers.tf", "../../common/providers.tf");
    repo.selected_by(|| repo.link("live/app/linked", "../../modules/one"));
    assert_eq!(
        repo.selected_by(|| repo.write("common/providers.tf", "# new\n")),
        ["live/app", "live/other"]
    );
    assert_eq!(
        repo.selected_by(|| repo.write("modules/two/main.tf", "# new\n")),
        NOTHING
    );
    assert_eq!(
        repo.selected_by(|| repo.link("live/app/linked", "../../modules/two")),
        ["live/app"]
    );
    assert_eq!(
        repo.selected_by(|| repo.write("modules/two/main.tf", "# newer\n")),
        ["live/app"]
    );
}

#[test]
fn a_module_in_a_submodule_counts_by_its_commit() {
    let repo = root("module \"m\" {\n  source = \"../../vendor/modules/m\"\n}\n");
    for digit in ["1", "2"] {
        repo.git(&[
            "update-index",
            "--add",
            "--cacheinfo",
            &format!("160000,{},vendor", digit.repeat(40)),
        ]);
        repo.git(&["commit", "--quiet", "--message", "pin"]);
    }
    assert_eq!(
        repo.run("affected --base HEAD~1 --head HEAD --format json")
            .exits(0)
            .selected(),
        ["live/app"]
    );
}

#[test]
fn watch_exclude_and_a_chosen_config_apply_to_both_sides() {
    let repo = root("");
    repo.write(
        "../chosen.yaml",
        "version: 1\nstacks: [{path: 'live/{name}', exclude: [live/other/**], watch: ['ansible/{name}/**']}]\n",
    );
    for file in [
        "ansible/app/roles/a.yaml",
        "ansible/other/a.yaml",
        "live/other/more.tf",
    ] {
        repo.write(file, "");
    }
    let ran = repo
        .run("affected --base HEAD --config ../chosen.yaml --format json")
        .exits(0);
    assert_eq!(
        ran.field("change"),
        [("live/app".into(), "changed".into())].into()
    );
    assert_eq!(
        ran.reasons("live/app"),
        ["ansible/app/roles/a.yaml: added, through `watch: ansible/app/**`"]
    );
}

#[test]
fn var_files_and_workspaces_make_several_units_of_one_root() {
    let config = r#"
version: 1
stacks:
  - {path: net, var_files: ["envs/{env}.tfvars"], workspace: "{env}", backend: {workspace_dir: "{{ env.FLEET_STATE }}/net"}}
  - {path: app, workspace: [dev, prod], after: [net], vars: {name: "app-{{ stack.workspace }}"}, backend: {workspace_dir: "{{ env.FLEET_STATE }}/app"}}
"#;
    let code = format!(
        "{BACKEND}variable \"name\" {{}}\nresource \"terraform_data\" \"a\" {{\n  input = \"${{var.name}} in ${{terraform.workspace}}\"\n}}\n"
    );
    let repo = Repo::of(&[
        ("fleetrun.yaml", config),
        ("net/main.tf", &code),
        ("app/main.tf", &code),
        ("net/envs/dev.tfvars", "name = \"small\""),
        ("net/envs/prod.tfvars", "name = \"large\""),
    ]);
    assert_eq!(
        repo.affected_by(|| repo.write("net/envs/prod.tfvars", "name = \"huge\""))
            .field("change"),
        [("net:prod".into(), "changed".into())].into()
    );
    let ran = repo.run("apply --yes --jobs 1 --format json").exits(0);
    assert_eq!(
        ran.with("status", "applied"),
        ["app:dev", "app:prod", "net:dev", "net:prod"]
    );
    assert!(
        ran.stderr.find("net:prod") < ran.stderr.find("app:prod"),
        "{}",
        ran.stderr
    );
    assert_has(
        &repo.states().concat(),
        &[
            "small in dev",
            "huge in prod",
            "app-dev in dev",
            "app-prod in prod",
        ],
    );
    repo.assert_clean();
}

#[test]
fn a_root_that_reads_another_state_waits_until_that_is_applied() {
    let config = "version: 1\nstacks:\n  - {path: net, backend: {path: '{{ env.FLEET_STATE }}/net.tfstate'}}\n  \
                  - {path: app, after: [net], vars: {states: '{{ env.FLEET_STATE }}'}, backend: {path: '{{ env.FLEET_STATE }}/app.tfstate'}}\n";
    let app = r#"
        variable "states" {}
        data "terraform_remote_state" "net" {
          backend = "local"
          config  = { path = "${var.states}/net.tfstate" }
        }
        resource "terraform_data" "a" { input = "uses ${data.terraform_remote_state.net.outputs.id}" }
    "#;
    let repo = Repo::of(&[
        ("fleetrun.yaml", config),
        (
            "net/main.tf",
            &format!("{BACKEND}output \"id\" {{ value = \"one\" }}\n"),
        ),
        ("app/main.tf", &format!("{BACKEND}{app}")),
    ]);
    repo.run("apply --yes").exits(0);
    repo.replace("net/main.tf", "one", "two");
    assert_eq!(repo.statuses("plan", 0)["app"], "deferred");
    repo.run("apply --yes").exits(0);
    assert_has(&repo.states().concat(), &["uses two"]);
}

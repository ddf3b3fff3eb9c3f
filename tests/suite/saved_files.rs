//! Files as people save them, and checkouts as git can make them.

use std::{io::Write, process::Stdio};

use serde_json::json;

use crate::support::{
    Ran, Repo, assert_has, assert_lacks,
    things::{LOCAL, THING},
};

fn utf16(text: &str) -> Vec<u8> {
    "\u{feff}"
        .encode_utf16()
        .chain(text.encode_utf16())
        .flat_map(u16::to_le_bytes)
        .collect()
}

#[test]
fn a_comment_may_be_in_any_encoding_and_a_value_may_not() {
    let repo = Repo::with_clusters(&["a"], THING);
    repo.write("root/terraform.tfvars", b"# 40 \x80 a month\nsize = 3\n");
    repo.write("clusters/a/cluster.yaml", b"# Z\xfcrich\nlabel: a\n");
    repo.write("fleetrun.yaml", utf16(&repo.read("fleetrun.yaml")));
    repo.run("apply --yes").exits(0);
    assert_eq!(repo.output("a", "size"), 3);
    repo.write(
        "clusters/a/cluster.yaml",
        b"# Z\xfcrich\nlabel: Z\xfcrich\n",
    );
    assert_has(
        &repo.run("apply --yes").exits(2).stderr,
        &["clusters/a/cluster.yaml:2", "not UTF-8"],
    );
}

#[test]
fn a_plan_is_summarized_from_standard_input_in_utf16_and_among_a_wrappers_lines() {
    let change = json!({"actions": ["create"], "after": {"dsn": "canary", "note": "##[error]x"}});
    let plan = json!({"format_version": "1.2", "resource_changes": [{"address": "a.b", "type": "a", "change": change}]});
    let repo = Repo::with_stack("", "report: {hide: [dsn]}\n");
    for input in [
        utf16(&plan.to_string()),
        format!("[command]/bin/terraform show -json\n{plan}\n::debug::done\n").into(),
    ] {
        let mut command = repo.fleetrun(&["-C", "live/a", "summarize", "-"]);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(&input).unwrap();
        let ran = Ran::from(child.wait_with_output().unwrap()).exits(0);
        assert_has(&ran.stdout, &["a.b", "## [error]x"]);
        assert_lacks(&ran.stdout, &["canary"]);
    }
}

#[test]
fn a_file_that_is_nearly_named_right_or_lies_behind_a_link_is_named() {
    let repo = Repo::with_clusters(&["a"], THING);
    repo.replace(
        "fleetrun.yaml",
        "cluster.yaml'}",
        "cluster.yaml', defaults: _defaults.yaml}",
    );
    for file in [
        "clusters/_Defaults.yaml",
        "clusters/b/Cluster.YML",
        "teams/c/cluster.yaml",
    ] {
        repo.write(file, "");
    }
    repo.link("clusters/c", "../teams/c");
    assert_has(
        &repo.run("check").exits(1).stdout,
        &[
            "error: clusters/_Defaults.yaml",
            "clusters/b/Cluster.YML",
            "clusters/c: this linked folder",
        ],
    );
    repo.git(&["mv", "fleetrun.yaml", "fleetrun.yml"]);
    assert_has(
        &repo.run("-C root check").exits(2).stderr,
        &["rename fleetrun.yml to fleetrun.yaml"],
    );
}

#[test]
fn an_absolute_link_into_the_checkout_is_followed_and_one_out_of_it_is_named() {
    let repo = Repo::with_stack(
        "module \"m\" { source = \"./inside\" }\nmodule \"n\" { source = \"./outside\" }\n",
        "",
    );
    repo.write("modules/m/main.tf", "");
    repo.link("live/a/inside", &repo.path("modules/m").to_string_lossy());
    repo.link("live/a/outside", &repo.beside("home").to_string_lossy());
    repo.commit();
    assert_eq!(
        repo.selected_by(|| repo.write("modules/m/main.tf", "# more\n")),
        ["live/a"]
    );
    assert_has(
        &repo.run("check").exits(0).stdout,
        &["live/a/outside: this link leads out of the repository"],
    );
}

/// A stack that reads a folder outside its own.
fn reading_teams() -> Repo {
    let repo = Repo::with_stack(
        "output \"seen\" { value = [for name in fileset(\"../../teams\", \"*\") : file(\"../../teams/${name}\")] }\n",
        "",
    );
    repo.write("teams/red", "r");
    repo.commit();
    repo
}

#[test]
fn a_sparse_and_partial_clone_runs_the_whole_commit_or_says_what_it_lacks() {
    let repo = reading_teams();
    repo.git(&["config", "uploadpack.allowFilter", "true"]);
    let origin = format!("file://{}", repo.path("").display());
    for clone in ["../online", "../offline"] {
        repo.git(&[
            "clone",
            "--quiet",
            "--filter=blob:none",
            "--sparse",
            &origin,
            clone,
        ]);
        repo.git(&[
            "-C",
            clone,
            "sparse-checkout",
            "set",
            "--sparse-index",
            "nothing",
        ]);
    }
    repo.run("-C ../online apply --yes").exits(0);
    assert_eq!(repo.output("a", "seen"), json!(["r"]));
    repo.git(&[
        "-C",
        "../offline",
        "remote",
        "set-url",
        "origin",
        "../nowhere",
    ]);
    assert_has(
        &repo.run("-C ../offline apply --yes").exits(2).stderr,
        &["live/a/main.tf", "cannot fetch it into this partial clone"],
    );
}

#[test]
fn the_advice_for_a_shallow_clone_brings_the_base() {
    let repo = reading_teams();
    repo.git(&["switch", "--quiet", "--create", "topic"]);
    repo.write("teams/blue", "b");
    repo.commit();
    repo.git(&[
        "clone",
        "--quiet",
        "--depth=1",
        &format!("file://{}", repo.path("").display()),
        "../clone",
    ]);
    let said = repo
        .run("-C ../clone affected --base origin/main")
        .exits(2)
        .stderr;
    let advice = said
        .split('`')
        .find(|part| part.starts_with("git fetch"))
        .unwrap();
    Ran::from(
        repo.command("sh")
            .args(["-c", &format!("cd ../clone && {advice}")])
            .output()
            .unwrap(),
    )
    .exits(0);
    assert_eq!(
        repo.run("-C ../clone affected --base origin/main --format json")
            .exits(0)
            .selected(),
        ["live/a"]
    );
}

#[test]
fn files_under_a_git_filter_are_read_as_they_are_on_disk() {
    let repo = Repo::with_clusters(&[], THING);
    repo.git(&["config", "filter.crypt.clean", "gzip -n"]);
    repo.git(&["config", "filter.crypt.smudge", "gzip -d"]);
    repo.write(
        ".gitattributes",
        "*.tfvars filter=crypt\ncluster.yaml filter=crypt\n",
    );
    repo.write("root/secret.auto.tfvars", "size = 3\n");
    for name in ["a", "b"] {
        repo.write(
            &format!("clusters/{name}/cluster.yaml"),
            format!("label: {name}\n"),
        );
    }
    repo.commit();
    repo.run("apply --yes").exits(0);
    assert_eq!(repo.output("a", "size"), 3);
    repo.remove("clusters/b");
    repo.write("root/secret.auto.tfvars", "size = 4\n");
    repo.commit();
    repo.run("apply --yes --allow-destroy").exits(0);
    assert_eq!(repo.events("destroyed"), ["b"]);
}

#[test]
fn every_edit_of_a_submodule_is_applied_and_one_that_is_not_checked_out_is_refused() {
    let module = Repo::of(&[("main.tf", "output \"v\" { value = 1 }\n")]);
    let repo = Repo::with_stack(
        "module \"m\" { source = \"../../vendor\" }\noutput \"seen\" { value = module.m.v }\n",
        "",
    );
    repo.git(&[
        "-c",
        "protocol.file.allow=always",
        "submodule",
        "add",
        "--quiet",
        &module.path("").to_string_lossy(),
        "vendor",
    ]);
    repo.commit();
    for version in 2..4 {
        repo.write(
            "vendor/main.tf",
            format!("output \"v\" {{ value = {version} }}\n"),
        );
        repo.run("apply --yes").exits(0);
        assert_eq!(repo.output("a", "seen"), version);
    }
    repo.git(&["-C", "vendor", "checkout", "."]);
    repo.run("apply --yes").exits(0);
    repo.append("live/a/main.tf", "output \"waits\" { value = 1 }\n");
    repo.commit();
    assert_eq!(repo.statuses("drift", 0)["live/a"], "no-changes");
    repo.git(&["submodule", "deinit", "--quiet", "vendor"]);
    assert_has(
        &repo.run("apply --yes").exits(1).stdout,
        &["the submodule vendor is not checked out"],
    );
}

#[test]
fn drift_is_never_measured_against_a_config_that_was_not_applied() {
    let repo = Repo::with_stack(THING, "");
    let resize = |size: u8| repo.write("live/a/terraform.tfvars", format!("size = {size}\n"));
    resize(2);
    repo.run("apply --yes").exits(0);
    resize(3);
    assert_eq!(repo.statuses("drift", 0)["live/a"], "skipped");
    resize(2);
    repo.commit();
    resize(3);
    repo.commit();
    assert_eq!(repo.statuses("drift", 0)["live/a"], "no-changes");
}

#[test]
fn reftable_works_and_sha256_is_named() {
    let repo = Repo::with_stack(
        THING,
        "    hooks: {before_plan: 'echo on $(git branch --show-current) >>$FLEET_STATE/events'}\n",
    );
    repo.remove(".git");
    repo.git(&[
        "init",
        "--quiet",
        "--initial-branch=main",
        "--ref-format=reftable",
    ]);
    repo.commit();
    assert_eq!(
        repo.selected_by(|| repo.write("live/a/terraform.tfvars", "size = 2\n")),
        ["live/a"]
    );
    repo.run("apply --yes").exits(0);
    assert_eq!(repo.events("on"), ["main"]);
    repo.remove(".git");
    repo.git(&["init", "--quiet", "--object-format=sha256"]);
    assert_has(&repo.run("check").exits(2).stderr, &["SHA-256"]);
}

#[test]
fn projects_whose_workflows_would_have_one_name_are_refused() {
    let config = "version: 1\nstacks: [{path: a}]\ngithub: {action: acme/fleetrun@v1}\n";
    let repo = Repo::of(&[
        ("测试/fleetrun.yaml", config),
        ("测试/a/main.tf", LOCAL),
        ("生产/fleetrun.yaml", config),
        ("生产/a/main.tf", LOCAL),
    ]);
    repo.run("-C 测试 workflows").exits(0);
    assert_has(
        &repo.run("-C 生产 workflows").exits(2).stderr,
        &["the projects in 测试 and 生产 would both use"],
    );
    repo.run("-C 测试 workflows --check").exits(0);
}

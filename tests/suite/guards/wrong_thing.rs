//! Values and versions that the config did not ask for.

use crate::support::{
    Repo, assert_has,
    things::{TERRAGRUNT, THING, remote_state},
};

#[test]
fn a_leftover_variable_outranks_terragrunts_inputs_only_if_the_config_says_so() {
    let mut repo = Repo::of(&[("fleetrun.yaml", TERRAGRUNT)]);
    repo.add_terragrunt_unit("a", &(remote_state("a") + "inputs = { size = 2 }\n"));
    repo.set("TF_VAR_size", 9);
    assert_has(
        &repo.run("apply --yes").exits(1).stdout,
        &["TF_VAR_size is set, and would outrank"],
    );
    repo.append("fleetrun.yaml", "external_vars: [size]\n");
    repo.run("apply --yes").exits(0);
    assert_eq!(repo.output("a", "size"), "9");
}

#[test]
fn a_version_that_mise_or_asdf_pins_is_not_passed_over() {
    for (file, text) in [
        (".tool-versions", "opentofu 1.0\n"),
        ("mise.toml", "[tools]\nopentofu = '1.0'\n"),
    ] {
        let repo = Repo::with_clusters(&["a"], THING);
        repo.write(file, text);
        assert_has(
            &repo.run("apply --yes").exits(1).stdout,
            &[&format!("{file} asks for tofu 1.0")],
        );
    }
}

#[test]
fn a_plan_that_exec_saved_is_applied_to_its_own_unit_only() {
    let repo = Repo::with_clusters(&["a", "b"], THING);
    let file = repo.beside("home/saved").display().to_string();
    repo.run(&format!("exec a:main -- plan -out={file}"))
        .exits(0);
    assert_has(
        &repo.run(&format!("exec b:main -- apply {file}")).all(),
        &["has saved for this unit"],
    );
    assert_eq!(repo.events("made"), [""; 0]);
    repo.run(&format!("exec a:main -- apply {file}")).exits(0);
    assert_eq!(repo.events("made"), ["a"]);
}

#[test]
fn autoinclude_and_a_catalogs_default_values_select_their_unit() {
    let stack = "unit \"app\" {\n  source = \"../catalog/app\"\n  path = \"app\"\n  \
                 autoinclude {\n    inputs = { name = \"one\" }\n  }\n}\n";
    let repo = Repo::of(&[
        (
            "fleetrun.yaml",
            "version: 1\ntool: terragrunt\nstacks: [{path: 'live/**'}]\n",
        ),
        ("live/terragrunt.stack.hcl", stack),
        (
            "catalog/app/terragrunt.hcl",
            "inputs = { size = values.size }\n",
        ),
        ("catalog/app/terragrunt.values.hcl", "size = 1\n"),
        ("catalog/app/main.tf", THING),
    ]);
    let app = ["live/.terragrunt-stack/app"];
    assert_eq!(
        repo.selected_by(|| repo.replace("live/terragrunt.stack.hcl", "one", "two")),
        app
    );
    assert_eq!(
        repo.selected_by(|| repo.write("catalog/app/terragrunt.values.hcl", "size = 2\n")),
        app
    );
}

#[test]
fn the_mocks_of_a_dependency_whose_path_is_computed_are_not_applied() {
    let repo = Repo::of(&[("fleetrun.yaml", TERRAGRUNT)]);
    repo.write("elsewhere/terragrunt.hcl", remote_state("elsewhere"));
    repo.write("elsewhere/main.tf", THING);
    let dependency = "dependency \"net\" {\n  config_path = run_cmd(\"--terragrunt-quiet\", \"echo\", \"../../elsewhere\")\n  \
                      mock_outputs = { size = \"MOCK\" }\n}\ninputs = { size = dependency.net.outputs.size }\n";
    repo.add_terragrunt_unit("a", &(remote_state("a") + dependency));
    assert_has(
        &repo.run("apply --yes").exits(1).stdout,
        &["waits for elsewhere to be applied"],
    );
    assert_eq!(repo.events("made"), [""; 0]);
}

#[test]
fn a_change_that_fails_everywhere_stops_after_three_clusters() {
    let repo = Repo::with_regions(&["e/a", "e/b", "e/c", "e/d", "e/e"], "", "");
    repo.write("../state/broken", "");
    assert_eq!(
        repo.status_line("apply --yes --jobs 2", 1),
        "failed failed failed skipped skipped"
    );
}

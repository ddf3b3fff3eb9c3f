//! Random repositories, applied by fleetrun and by the bare tool. After each edit their states must be equal, and
//! fleetrun must have selected each unit whose state the bare tool changed.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::{Value as Json, json};

use crate::support::{Ran, Repo, things::LOCAL};

const UNITS: [&str; 3] = ["a", "b", "c"];

/// One way for a value to reach a resource. In the texts, `UNIT` is the unit, `PREVIOUS` the one before it, `VALUE` the
/// number that edits raise, and `IS_ODD` whether that is odd. A path without `UNIT` is shared by the units that use it.
struct Feature {
    name: &'static str,
    tools: &'static [&'static str],
    /// `NAME` stands for its name. A unit's `terragrunt.hcl` is put together from the files called `hcl`, and the
    /// `inputs` in it from those called `inputs`. `entry` is for its entry in `stacks`, and `flags` for the bare tool.
    files: &'static [(&'static str, &'static str)],
}

const ALL: &[&str] = &["tofu", "terraform", "terragrunt"];
const PLAIN: &[&str] = &["tofu", "terraform"];
const TERRAGRUNT: &[&str] = &["terragrunt"];
const TAKES_IT: (&str, &str) = (
    "live/UNIT/NAME.tf",
    "variable \"NAME\" {}\nresource \"terraform_data\" \"NAME\" { input = var.NAME }\n",
);
const MODULE: &str = "resource \"terraform_data\" \"it\" { input = VALUE }\n";

const fn feature(
    name: &'static str,
    tools: &'static [&str],
    files: &'static [(&str, &str)],
) -> Feature {
    Feature { name, tools, files }
}

#[rustfmt::skip]
const FEATURES: &[Feature] = &[
    feature("auto", ALL, &[TAKES_IT, ("live/UNIT/terraform.tfvars", "NAME = 0\n"), ("live/UNIT/z.auto.tfvars.json", r#"{"NAME": VALUE}"#)]),
    feature("big", ALL, &[TAKES_IT, ("live/UNIT/NAME.auto.tfvars", "NAME = [12345678901234567890123VALUE, 0.1000000000000000000VALUE]\n")]),
    feature("read", ALL, &[("live/UNIT/NAME.tf", r#"resource "terraform_data" "NAME" { input = yamldecode(file("${path.module}/NAME.yaml")) }"#), ("live/UNIT/NAME.yaml", "a: [VALUE, null]\n")]),
    feature("listed", ALL, &[("live/UNIT/NAME.tf", r#"resource "terraform_data" "NAME" { input = fileset(path.module, "parts/*") }"#), ("live/UNIT/parts/VALUE", "")]),
    feature("typed", PLAIN, &[
        ("live/UNIT/NAME.tf", "variable \"NAME\" { type = object({ s = set(string), n = optional(number, 7), m = map(number) }) }\nresource \"terraform_data\" \"NAME\" { input = var.NAME }\n"),
        ("entry", "vars: {NAME: {s: [b, a, a], n: null, m: {x: null, y: 9007199254740993VALUE}}}"),
        ("flags", r#"-var=NAME={s=["b","a","a"],n=null,m={x=null,y=9007199254740993VALUE}}"#),
    ]),
    feature("named", PLAIN, &[TAKES_IT, ("live/UNIT/NAME.auto.tfvars", "NAME = 0\n"), ("live/UNIT/prod.tfvars", "NAME = VALUE\n"), ("entry", "var_files: [prod.tfvars]"), ("flags", "-var-file=prod.tfvars")]),
    feature("module", PLAIN, &[("live/UNIT/NAME.tf", r#"module "NAME" { source = "../../modules/NAME" }"#), ("modules/NAME/main.tf", MODULE)]),
    feature("linked", PLAIN, &[("live/UNIT/NAME.tf", r#"module "NAME" { source = "./link" }"#), ("live/UNIT/link", "-> ../../modules/NAME"), ("modules/NAME/main.tf", MODULE)]),
    feature("template", PLAIN, &[("live/UNIT/NAME.tf", r#"resource "terraform_data" "NAME" { input = templatefile("../../NAME.tftpl", { at = path.module }) }"#), ("NAME.tftpl", r#"${file("${at}/../../NAME.txt")}"#), ("NAME.txt", "VALUE")]),
    feature("early", &["tofu"], &[
        ("live/UNIT/NAME.tf", "variable \"NAME\" {}\nmodule \"NAME\" { source = \"../../modules/${var.NAME}\" }\n"), ("live/UNIT/NAME.auto.tfvars", "NAME = \"IS_ODD\"\n"),
        ("modules/true/main.tf", "resource \"terraform_data\" \"it\" { input = \"odd\" }\n"), ("modules/false/main.tf", "resource \"terraform_data\" \"it\" { input = \"even\" }\n"),
    ]),
    feature("remote", PLAIN, &[
        ("live/UNIT/NAME.tf", "variable \"states\" {}\ndata \"terraform_remote_state\" \"NAME\" {\n  backend = \"local\"\n  config = { path = \"${var.states}/PREVIOUS.tfstate\" }\n}\nresource \"terraform_data\" \"NAME\" { input = data.terraform_remote_state.NAME.outputs.out }\n"),
        ("entry", "after: [PREVIOUS]"),
    ]),
    feature("input", TERRAGRUNT, &[TAKES_IT, ("inputs", "NAME = jsonencode({ n = null, v = VALUE })")]),
    feature("shallow", TERRAGRUNT, &[TAKES_IT, ("hcl", r#"include "NAME" { path = find_in_parent_folders("NAME.hcl") }"#), ("live/NAME.hcl", "inputs = { NAME = VALUE }\n")]),
    feature("exposed", TERRAGRUNT, &[TAKES_IT, ("hcl", "include \"NAME\" {\n  path = \"../NAME.hcl\"\n  expose = true\n  merge_strategy = \"no_merge\"\n}"), ("inputs", "NAME = include.NAME.locals.it"), ("live/NAME.hcl", "locals { it = file(\"${get_repo_root()}/NAME.txt\") }\n"), ("NAME.txt", "VALUE")]),
    feature("config", TERRAGRUNT, &[TAKES_IT, ("inputs", r#"NAME = read_terragrunt_config(find_in_parent_folders("NAME.hcl")).locals.it"#), ("live/NAME.hcl", "locals { it = VALUE }\n")]),
    feature("command", TERRAGRUNT, &[TAKES_IT, ("inputs", r#"NAME = run_cmd("sh", "${get_repo_root()}/NAME.sh")"#), ("NAME.sh", "echo '{\"a\": VALUE}'\n")]),
    feature("glob", TERRAGRUNT, &[TAKES_IT, ("inputs", r#"NAME = join(",", [for path in sort(mark_glob_as_read("${get_repo_root()}/teams/*.txt")) : file(path)])"#), ("teams/VALUE.txt", "VALUE")]),
    feature("extra", TERRAGRUNT, &[TAKES_IT, ("inputs", "NAME = 0"), ("NAME.tfvars", "NAME = VALUE\n"),
        ("hcl", "terraform {\n  extra_arguments \"NAME\" {\n    commands = [\"plan\", \"apply\"]\n    optional_var_files = [\"${get_repo_root()}/NAME.tfvars\"]\n  }\n}")]),
    feature("switched", TERRAGRUNT, &[("hcl", "generate \"NAME\" {\n  path = \"NAME.tf\"\n  if_exists = \"overwrite\"\n  disable = IS_ODD\n  disable_signature = true\n  contents = \"resource \\\"terraform_data\\\" \\\"NAME\\\" {}\"\n}")]),
    feature("called", TERRAGRUNT, &[("modules/NAME/main.tf", MODULE), ("live/NAME.tftpl", "%{ for name in names }module \"${name}\" { source = \"${top}/modules/${name}\" }\n%{ endfor }"),
        ("hcl", "generate \"NAME\" {\n  path = \"NAME.tf\"\n  if_exists = \"overwrite\"\n  contents = templatefile(\"../NAME.tftpl\", { names = [\"NAME\"], top = get_repo_root() })\n}")]),
    feature("generated", TERRAGRUNT, &[("NAME.txt", "VALUE"),
        ("hcl", "generate = { NAME = {\n  path = \"NAME.tf\"\n  if_exists = \"overwrite\"\n  contents = \"resource \\\"terraform_data\\\" \\\"NAME\\\" { input = file(\\\"${get_repo_root()}/NAME.txt\\\") }\"\n} }")]),
    feature("mocked", TERRAGRUNT, &[TAKES_IT, ("inputs", "NAME = jsonencode(dependency.NAME.outputs.out)"),
        ("hcl", "include \"NAME\" {\n  path = \"../NAME.hcl\"\n  merge_strategy = \"deep\"\n}\ndependency \"NAME\" { config_path = \"../PREVIOUS\" }"),
        ("live/NAME.hcl", "dependency \"NAME\" {\n  config_path = \"unset\"\n  mock_outputs = { out = { v = \"mock\" } }\n  mock_outputs_merge_strategy_with_state = \"deep_map_only\"\n}\n")]),
    feature("optional", TERRAGRUNT, &[TAKES_IT, ("inputs", r#"NAME = try(dependency.NAME.outputs.out.v, "off")"#), ("NAME.txt", "IS_ODD"),
        ("hcl", "dependency \"NAME\" {\n  config_path = \"../PREVIOUS\"\n  enabled = run_cmd(\"cat\", \"${get_repo_root()}/NAME.txt\") == \"true\"\n}")]),
];

/// Every unit has it.
const OUTPUT: Feature = feature(
    "out",
    ALL,
    &[(
        "live/UNIT/NAME.tf",
        "output \"out\" { value = { v = VALUE, none = null, set = toset([2, 1]) } }\n",
    )],
);

struct Fleet {
    tool: &'static str,
    features: [Vec<&'static Feature>; 3],
    /// By feature and unit. Shared files take that of the last unit.
    values: BTreeMap<(&'static str, usize), u32>,
}

impl Fleet {
    fn new(tool: &'static str, rng: &mut fastrand::Rng) -> Self {
        let features = [0, 1, 2].map(|unit| {
            let needs_another = |feature: &Feature| {
                feature
                    .files
                    .iter()
                    .any(|(_, text)| text.contains("PREVIOUS"))
            };
            let fitting = FEATURES.iter().filter(|feature| {
                feature.tools.contains(&tool) && (unit > 0 || !needs_another(feature))
            });
            fitting
                .filter(|_| rng.bool())
                .chain([&OUTPUT])
                .collect_vec()
        });
        let used = features
            .iter()
            .enumerate()
            .flat_map(|(unit, chosen)| chosen.iter().map(move |feature| (feature.name, unit)));
        Self {
            tool,
            values: used.map(|key| (key, 1)).collect(),
            features,
        }
    }

    fn files(&self, unit: usize) -> Vec<(String, String)> {
        let of_feature = |feature: &&'static Feature| {
            let name = feature.name;
            let value = self.values[&(feature.name, unit)];
            let fill = move |text: &str| {
                let text = text
                    .replace("NAME", name)
                    .replace("UNIT", UNITS[unit])
                    .replace("VALUE", &value.to_string());
                text.replace("PREVIOUS", UNITS[unit.saturating_sub(1)])
                    .replace("IS_ODD", &(value % 2 == 1).to_string())
            };
            feature
                .files
                .iter()
                .map(move |(path, text)| (fill(path), fill(text)))
        };
        self.features[unit].iter().flat_map(of_feature).collect()
    }

    fn parts(&self, unit: usize, kind: &str) -> Vec<String> {
        self.files(unit)
            .into_iter()
            .filter(|(path, _)| path == kind)
            .map(|(_, text)| text)
            .collect()
    }

    fn commit_to(&self, repo: &Repo) {
        let mut config = format!(
            "version: 1\ntool: {}\nexternal_vars: [states]\nstacks:\n",
            self.tool
        );
        for (unit, name) in UNITS.iter().enumerate() {
            for (path, text) in self
                .files(unit)
                .iter()
                .filter(|(path, _)| path.contains(['/', '.']))
            {
                text.strip_prefix("-> ")
                    .map_or_else(|| repo.write(path, text), |target| repo.link(path, target));
            }
            let mut entry = self.parts(unit, "entry");
            if self.tool == "terragrunt" {
                let blocks = self.parts(unit, "hcl").join("\n");
                let inputs = self.parts(unit, "inputs").join("\n");
                let state = crate::support::things::remote_state(name);
                repo.write(
                    &format!("live/{name}/terragrunt.hcl"),
                    format!("{state}{blocks}\ninputs = {{\n{inputs}\n}}\n"),
                );
            } else {
                repo.write(&format!("live/{name}/backend.tf"), LOCAL);
                entry.push(format!(
                    "backend: {{path: '{{{{ env.FLEET_STATE }}}}/{name}.tfstate'}}"
                ));
            }
            config += &format!("  - {{path: live/{name}, {}}}\n", entry.join(", "));
        }
        repo.write("fleetrun.yaml", config);
        repo.commit();
    }

    /// Every unit, in a new clone.
    fn apply_bare(&self, repo: &Repo) {
        std::fs::remove_dir_all(repo.beside("bare")).ok();
        repo.git(&["clone", "--quiet", ".", "../bare"]);
        for (unit, name) in UNITS.iter().enumerate() {
            let states = repo.beside("bare-state");
            let run = |arguments: &[&str]| {
                let mut command = repo.command(self.tool);
                command
                    .current_dir(repo.beside(&format!("bare/live/{name}")))
                    .args(arguments);
                Ran::from(
                    command
                        .env("FLEET_STATE", &states)
                        .env("TF_VAR_states", &states)
                        .output()
                        .unwrap(),
                )
                .exits(0);
            };
            if self.tool != "terragrunt" {
                run(&[
                    "init",
                    &format!("-backend-config=path={}/{name}.tfstate", states.display()),
                ]);
            }
            let flags = self.parts(unit, "flags");
            run(&["apply", "-auto-approve"]
                .into_iter()
                .chain(flags.iter().map(String::as_str))
                .collect_vec());
        }
    }
}

/// The values, with their types, and without ids.
fn content(repo: &Repo, folder: &str) -> [Json; 3] {
    UNITS.map(|name| {
        let state: Json =
            serde_json::from_str(&repo.read(&format!("../{folder}/{name}.tfstate"))).unwrap();
        let resources = state["resources"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|resource| resource["mode"] == "managed");
        let input = |resource: &Json| {
            (
                format!("{} {}", resource["module"], resource["name"]),
                resource["instances"][0]["attributes"]["input"].clone(),
            )
        };
        json!({"outputs": state["outputs"], "inputs": resources.map(input).collect::<Json>()})
    })
}

fn compare(tool: &'static str, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut repo = Repo::empty();
    repo.set("TF_VAR_states", repo.beside("state").display());
    repo.set("TG_EXPERIMENT", "mark-many-as-read");
    let mut fleet = Fleet::new(tool, &mut rng);
    let mut before = None::<[Json; 3]>;
    for round in 0..3 {
        let edited = rng.choose_multiple(fleet.values.keys().copied(), 2 * round);
        for key in &edited {
            *fleet.values.get_mut(key).unwrap() += 1;
        }
        eprintln!("{tool}, seed {seed}: edited {edited:?}");
        fleet.commit_to(&repo);
        fleet.apply_bare(&repo);
        let expected = content(&repo, "bare-state");
        if let Some(before) = before.replace(expected.clone()) {
            let selected = repo
                .run("affected --base HEAD~ --format json")
                .exits(0)
                .field("change");
            for (name, ..) in
                itertools::izip!(UNITS, before, &expected).filter(|(_, old, new)| old != *new)
            {
                assert!(
                    selected.contains_key(&format!("live/{name}")),
                    "{tool}, seed {seed}: {name} was missed"
                );
            }
        }
        repo.run("apply --yes").exits(0);
        assert_eq!(content(&repo, "state"), expected, "{tool}, seed {seed}");
    }
}

fn compare_seeds(tool: &'static str) {
    for seed in 0..crate::support::seeds(1) {
        compare(tool, seed);
    }
}

#[test]
fn fleetrun_ends_with_the_states_of_bare_opentofu() {
    compare_seeds("tofu");
}

#[test]
fn fleetrun_ends_with_the_states_of_bare_terraform() {
    compare_seeds("terraform");
}

#[test]
fn fleetrun_ends_with_the_states_of_bare_terragrunt() {
    compare_seeds("terragrunt");
}

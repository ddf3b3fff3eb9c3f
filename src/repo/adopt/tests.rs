use std::sync::Arc;

use itertools::Itertools;

use super::{Answers, ProposedSetting, adopt};
use crate::{
    model::path::RepoPath,
    repo::{fleet::backend::StatePlace, tree::Tree},
    testing::fleet,
};

const KEYLESS: &str =
    "terraform {\n  backend \"s3\" { bucket = \"b\" }\n}\nvariable \"size\" { default = 1 }\n";
const WHOLE: &str = "terraform {\n  backend \"s3\" {\n    bucket = \"b\"\n    key = \"app\"\n  }\n}\nvariable \"size\" { default = 1 }\n";
const SIZE: &str = "size = 2\n";
const WORKFLOW: &str = ".github/workflows/deploy.yml";

/// The config, and each unit as `ID STATE VAR_FILES`. A state with a blank is `?`.
fn adopted(files: &[(&str, &str)]) -> (String, String) {
    let setting = ProposedSetting {
        home: &RepoPath::default(),
        action: "a/b@c",
        branch: "main",
        answers: &Answers::default(),
    };
    let config = adopt(&Arc::new(Tree::of(files)), &setting)
        .ok()
        .unwrap()
        .config;
    let fleet = fleet(&[files, &[("fleetrun.yaml", &config)]].concat());
    let mut units = fleet.units.values().map(|unit| {
        let state =
            StatePlace::of(unit).map_or("?".into(), |place| place.to_string().replace("s3: ", ""));
        let var_files = unit.var_files.iter().map(|file| file.seen_from(&unit.root));
        [unit.id.to_string(), state]
            .into_iter()
            .chain(var_files)
            .join(" ")
    });
    (config, units.join("; "))
}

/// The root `app` has the var files dev, prod and local.
fn run_by(file: &str, text: &str, code: &str) -> String {
    let var_files =
        ["app/dev.tfvars", "app/prod.tfvars", "app/local.tfvars"].map(|file| (file, SIZE));
    adopted(&[&var_files[..], &[("app/main.tf", code), (file, text)]].concat()).1
}

#[test]
fn every_way_to_spell_two_states_gives_those_two() {
    let steps = "steps:\n      - run: tofu init -backend-config=\"key=$KEY\"\n      - run: tofu plan -out=p -var-file=${{ matrix.env }}.tfvars && tofu apply p\n";
    let job = |matrix: &str| {
        format!(
            "jobs:\n  a:\n    strategy: {{matrix: {matrix}}}\n    env: {{KEY: '${{{{ matrix.key }}}}'}}\n    defaults: {{run: {{working-directory: ./app}}}}\n    {steps}"
        )
    };
    let action = |env, key| {
        format!(
            "  {env}:\n    steps:\n      - uses: dflook/tofu-apply@v2\n        with: {{path: app, var_file: app/{env}.tfvars, backend_config: key={key}}}\n"
        )
    };
    let scripts = [
        (WORKFLOW, job("{include: [{env: dev, key: one}, {env: prod, key: two}]}")),
        (WORKFLOW, job("{env: [dev, local, prod], exclude: [{env: local}], include: [{env: dev, key: one}, {env: prod, key: two}]}")),
        (WORKFLOW, format!("jobs:\n{}{}", action("dev", "one"), action("prod", "two"))),
        (".gitlab-ci.yml", "dev:\n  variables: {E: dev}\n  script: [cd app, terraform init -backend-config key=one, 'terraform apply -var-file ${E}.tfvars']\n\
          prod:\n  script: [terraform -chdir=$CI_PROJECT_DIR/app init -backend-config=key=two, terraform -chdir=app apply -var-file=prod.tfvars]\n".into()),
        ("Makefile", "TF := terraform -chdir=app\ndev:\n\t@$(TF) init -backend-config=key=one\n\t$(TF) apply -var-file=dev.tfvars\n\
          prod:\n\tcd app && terraform init \\\n\t  -backend-config='key=two' && terraform apply -var-file=prod.tfvars\n".into()),
        ("bin/up.sh", "HERE=\"$(cd \"$(dirname \"$0\")\" && pwd)\"\r\ncd \"$HERE/../app\"\r\nterraform init -backend-config=key=one\r\nterraform apply -var-file=dev.tfvars # first\r\n\
          export TF_CLI_ARGS_init=-backend-config=key=two\r\nterraform init\r\nterraform apply -var-file=prod.tfvars\r\n".into()),
    ];
    for (file, text) in scripts {
        assert_eq!(
            run_by(file, &text, KEYLESS),
            "app:dev b/one dev.tfvars; app:prod b/two prod.tfvars",
            "{text}"
        );
    }
}

#[test]
fn what_a_script_leaves_open_is_a_blank_and_never_another_state_s_address() {
    let applies = "terraform apply -var-file=dev.tfvars\n";
    let scripts = [
        (
            "app/up.sh",
            format!(
                "if [ $1 = dev ]; then\n  terraform init -backend-config=key=one\nelse\n  terraform init -backend-config=key=two\nfi\n{applies}"
            ),
        ),
        (
            "app/up.sh",
            format!(
                "KEY=one\n[ -n \"$1\" ] && KEY=two\nterraform init -backend-config=key=$KEY\n{applies}"
            ),
        ),
        (
            "app/up.sh",
            format!(
                "case $1 in\n  a) KEY=one ;;\nesac\nterraform init -backend-config=key=$KEY\n{applies}"
            ),
        ),
        (
            "app/up.sh",
            format!("terraform init -backend-config=key=$(whoami)/app\n{applies}"),
        ),
        (
            "app/Makefile",
            format!("KEY ?= one\nall:\n\tterraform init -backend-config=key=$(KEY)\n\t{applies}"),
        ),
        (
            "app/Makefile",
            format!(
                "a:\n\tterraform init -backend-config=key=one\nb:\n\tterraform init -backend-config=key=two\nc:\n\t{applies}"
            ),
        ),
        (
            WORKFLOW,
            format!(
                "jobs:\n  a:\n    steps:\n      - run: terraform -chdir=app init -backend-config=key=one\n  b:\n    steps:\n      - run: cd app; {applies}"
            ),
        ),
    ];
    for (file, text) in scripts {
        assert_eq!(run_by(file, &text, KEYLESS), "app ? dev.tfvars", "{text}");
    }
}

#[test]
fn var_files_without_a_run_get_no_workspace_and_runs_with_one_address_get_none() {
    assert_eq!(
        run_by("README.md", "", WHOLE),
        "app:dev ? dev.tfvars; app:local ? local.tfvars; app:prod ? prod.tfvars"
    );
    let by_account =
        "terraform apply -var-file=dev.tfvars\nterraform apply -var-file=prod.tfvars\n";
    assert_eq!(
        run_by("app/up.sh", by_account, WHOLE),
        "app:dev ? dev.tfvars; app:prod ? prod.tfvars"
    );
    let outside = adopted(&[("app/main.tf", WHOLE), ("sizes/prod.tfvars", SIZE)]);
    assert_eq!(outside.1, "app ?");
    assert!(outside.0.contains("No unit has them: sizes/prod.tfvars"));
}

#[test]
fn a_variable_ties_a_file_to_a_state_and_the_owner_is_asked() {
    let make = "plan:\n\tterraform -chdir=$(ROOT) init -backend-config=key=$(ROOT)/$(ENV)\n\tterraform -chdir=$(ROOT) plan -var-file=envs/$(ENV).tfvars\n";
    let files = [
        ("Makefile", make),
        ("app/main.tf", KEYLESS),
        ("app/envs/dev.tfvars", SIZE),
        ("app/envs/prod.tfvars", SIZE),
        ("dns/main.tf", KEYLESS),
    ];
    let (config, units) = adopted(&files);
    assert_eq!(
        units,
        "app:dev b/app/dev envs/dev.tfvars; app:prod b/app/prod envs/prod.tfvars; dns ?"
    );
    assert!(
        config.contains("envs/{env}.tfvars")
            && config.contains("is app deployed as its entry says, with"),
        "{config}"
    );
    let (config, with_a_template) =
        adopted(&[&files[..], &[("app/envs/template.tfvars", SIZE)]].concat());
    assert_eq!(with_a_template, units);
    assert!(config.contains("- name: dev"), "{config}");
}

#[test]
fn a_run_is_for_its_own_folder_alone() {
    let workflow = "jobs:\n  a:\n    steps:\n      - run: terraform init -backend-config=key=edge && terraform apply\n        working-directory: net-edge\n";
    let files = [
        (WORKFLOW, workflow),
        ("net/main.tf", KEYLESS),
        ("net-edge/main.tf", KEYLESS),
        ("net-edge/inner/main.tf", KEYLESS),
    ];
    assert_eq!(
        adopted(&files).1,
        "net ?; net-edge b/edge; net-edge/inner ?"
    );
}

#[test]
fn projects_of_atlantis_that_differ_in_their_backend_alone_are_two_units() {
    let flow = |name| {
        format!(
            "  {name}: {{plan: {{steps: [{{init: {{extra_args: [-backend-config=key={name}]}}}}]}}}}\n"
        )
    };
    let file = format!(
        "projects:\n  - {{name: a, dir: app, workflow: a}}\n  - {{name: b, dir: app, workflow: b}}\nworkflows:\n{}{}",
        flow("a"),
        flow("b")
    );
    assert_eq!(
        adopted(&[("atlantis.yaml", &file), ("app/main.tf", KEYLESS)]).1,
        "app:a b/a; app:b b/b"
    );
}

#[test]
fn no_mix_of_a_script_s_pieces_keeps_init_from_writing_a_config_that_loads() {
    let pieces = [
        "terraform",
        "init",
        "apply",
        "workspace select",
        "cd",
        "app",
        "..",
        "-var-file=",
        "-backend-config=",
        "key=",
        "$A",
        "A=$A$A",
        "${{ x }}",
        "{{",
        "‹",
        "›",
        "⌂",
        "dev.tfvars",
        "\"",
        "'",
        "\n",
        "\n\t",
        "&&",
        "(",
        ")",
        "fi",
        "if",
        "for",
        ":",
        "é",
        "$(dirname $0)",
    ];
    let mut rng = fastrand::Rng::with_seed(3);
    for round in 0..300 {
        let text = (0..rng.usize(..60))
            .map(|_| {
                format!(
                    "{}{}",
                    rng.choice(pieces).unwrap(),
                    rng.choice(["", " "]).unwrap()
                )
            })
            .join("");
        let file = ["app/up.sh", "app/Makefile", "README.md"][round % 3];
        assert!(run_by(file, &text, KEYLESS).starts_with("app"), "{text}");
    }
}

#[test]
fn workspaces_come_from_the_commands_that_name_them_and_one_that_is_not_named_is_a_blank() {
    let code = format!("{WHOLE}locals {{ env = terraform.workspace }}\n");
    let readme = "[app] $ terraform workspace new qa\n[app] $ terraform workspace new live\n$ terraform workspace select qa\n$ terraform plan\n";
    assert_eq!(
        adopted(&[("app/main.tf", &code), ("app/README.md", readme)]).1,
        "app:live b/env:/live/app; app:qa b/env:/qa/app"
    );
    let workflow =
        "jobs:\n  a:\n    steps:\n      - run: app/init.sh $ENV && terraform -chdir=app apply\n";
    let files = [
        ("app/main.tf", &*code),
        (WORKFLOW, workflow),
        ("app/init.sh", "terraform workspace select $1\n"),
    ];
    assert_eq!(adopted(&files).1, "app ?");
}

#[test]
fn terragrunt_gets_the_variables_of_its_workflow_and_what_no_workflow_runs_is_manual() {
    let root = "remote_state {\n  backend = \"s3\"\n  config = { bucket = get_env(\"STAGE\"), key = path_relative_to_include(), profile = get_env(\"WHO\") }\n}\n";
    let unit = "include { path = find_in_parent_folders(\"root.hcl\") }\nterraform { source = \"git::https://example.com/m\" }\n";
    let job = |stage| {
        format!(
            "  {stage}:\n    env: {{STAGE: {stage}}}\n    steps:\n      - run: cd $STAGE/app && terragrunt apply\n"
        )
    };
    let workflow = format!("jobs:\n{}{}", job("dev"), job("prod"));
    let (config, _) = adopted(&[
        ("root.hcl", root),
        ("dev/app/terragrunt.hcl", unit),
        ("prod/app/terragrunt.hcl", unit),
        ("prod/old/terragrunt.hcl", unit),
        (WORKFLOW, &workflow),
    ]);
    for part in [
        "env: {STAGE: dev}",
        "env: {STAGE: prod}",
        "what are WHO?",
        "path: prod/old\n    manual: true",
    ] {
        assert!(config.contains(part), "{part} in {config}");
    }
}

#[test]
fn a_file_that_a_script_loads_gives_its_plain_values_and_hides_the_defaults_that_it_replaces() {
    let loading = |load: &str, prod: &str| {
        let script = format!(
            "KEY=default\n{load}\nterraform init -backend-config=key=$KEY\nterraform apply -var-file=$1.tfvars\n"
        );
        let files = [
            ("app/main.tf", KEYLESS),
            ("app/dev.tfvars", SIZE),
            ("app/prod.tfvars", SIZE),
            ("app/dev.ini", "# The state\r\nKEY=one\r\n"),
            ("app/prod.ini", prod),
            ("app/last.sh", "KEY=$(whoami)\n"),
            ("app/up.sh", &script),
        ];
        adopted(&files).1
    };
    let plain = "export KEY=\"two\"\n";
    assert_eq!(
        loading("source ./$1.ini", plain),
        "app:dev b/one dev.tfvars; app:prod b/two prod.tfvars"
    );
    for open in ["KEY=$OTHER\n", "if test -n x; then\nKEY=two\nfi\n"] {
        assert_eq!(
            loading(". ./$1.ini", open),
            "app:dev b/one dev.tfvars; app:prod ? prod.tfvars"
        );
    }
    for load in [
        "[ -f $1.ini ] && source $1.ini",
        "source $2.ini",
        "source $1.ini\nsource last.sh",
        "source $1.ini\n[ -n \"$2\" ] && KEY=other",
    ] {
        assert_eq!(
            loading(load, plain),
            "app:dev ? dev.tfvars; app:prod ? prod.tfvars",
            "{load}"
        );
    }
}

#[test]
fn a_terragrunt_folder_whose_include_is_not_found_is_named_and_is_not_taken_for_removed() {
    for path in ["find_in_parent_folders(\"root.hcl\")", "\"../root.hcl\""] {
        let unit = format!("include {{ path = {path} }}\n");
        let files = [("app/main.tf", WHOLE), ("dns/terragrunt.hcl", &unit)];
        let (config, units) = adopted(&files);
        assert_eq!(units, "app b/app");
        assert!(config.contains("is mended: dns"), "{config}");
        let fleet = fleet(&[&files[..], &[("fleetrun.yaml", &config)]].concat());
        assert!(fleet.may_be_a_stack(&RepoPath::default().child("dns")));
        let is_about_it = |message: &str| message.contains("this includes is not found");
        assert!(
            fleet
                .problems
                .iter()
                .any(|problem| is_about_it(&problem.message))
        );
    }
}

#[test]
fn beside_backends_a_root_without_one_is_a_unit_only_if_its_state_is_in_git() {
    let local = "provider \"aws\" {}\nresource \"aws_s3_bucket\" \"states\" {}\n";
    let roots = [("tf/app/main.tf", WHOLE), ("tf/bootstrap/main.tf", local)];
    let with_state = [&roots[..], &[("tf/bootstrap/terraform.tfstate", "{}")]].concat();
    for (files, units) in [(&roots[..], 1), (&with_state, 2)] {
        let config = adopted(files).0;
        assert!(config.contains("path: tf/**"), "{config}");
        assert_eq!(config.contains("give them one: tf/bootstrap"), units == 1);
        let fleet = fleet(&[files, &[("fleetrun.yaml", &config)]].concat());
        assert_eq!(fleet.units.len(), units);
        assert!(fleet.problems.is_empty());
    }
    assert!(adopted(&roots[1..]).1.starts_with("tf/bootstrap local"));
}

#[test]
fn a_name_that_a_run_passes_for_one_root_is_a_var_file_beside_another() {
    let workflow = "jobs:\n  a:\n    steps:\n      - run: |\n          terraform -chdir=app apply \\\n            -var-file=\"values.ci\" \\\n            -auto-approve\n";
    let (config, units) = adopted(&[
        ("app/main.tf", WHOLE),
        ("app/values.ci", SIZE),
        ("db/main.tf", &WHOLE.replace("app", "db")),
        ("db/values.ci", SIZE),
        ("db/values.old", SIZE),
        (WORKFLOW, workflow),
    ]);
    assert_eq!(units, "app b/app values.ci; db b/db values.ci");
    assert!(config.contains("is db deployed as its entry says, with values.ci"));
}

#[test]
fn two_stores_that_differ_in_their_endpoints_hold_two_states() {
    let at = |host: &str| {
        WHOLE.replace(
            "    key",
            &format!("    endpoints = {{ s3 = \"https://{host}.example.com\" }}\n    key"),
        )
    };
    let roots = |hosts: [&str; 2]| {
        let other = WHOLE.replace("app", "other");
        adopted(&[
            ("a/main.tf", &at(hosts[0])),
            ("b/main.tf", &at(hosts[1])),
            ("c/main.tf", &other),
        ])
        .1
    };
    assert_eq!(roots(["one", "two"]), "a b/app; b b/app; c b/other");
    assert_eq!(roots(["one", "one"]), "c b/other");
}

/// The code of `app` has a whole address, which each pipeline replaces.
#[test]
fn steps_that_take_flags_as_inputs_or_from_earlier_steps_are_runs() {
    let github = |env: &str, key: &str| {
        format!(
            r#"  {env}:
    steps:
      - id: paths
        run: |
          echo "KEY={key}" >> "$GITHUB_OUTPUT"
          {{
            echo "FILE={env}.tfvars"
          }} >> $GITHUB_ENV
      - run: |
          cd app
          terraform init -backend-config="key=${{{{ steps.paths.outputs.KEY }}}}"
          terraform apply -var-file=$FILE
"#
        )
    };
    let azure = |env: &str, key: &str, task: &str| {
        format!(
            "  - job: {env}
    variables: [{{name: key, value: {key}}}, {{group: shared}}]
    steps:
      - task: {task}
        inputs: {{command: init, workingDirectory: $(System.DefaultWorkingDirectory)/app, backendAWSKey: $(key)}}
      - task: {task}
        inputs: {{command: apply, workingDirectory: app, commandOptions: -var-file={env}.tfvars}}
"
        )
    };
    let cloud_build = "steps:
  - {name: 'hashicorp/terraform:1.9', dir: app, args: [init, -backend-config=key=one]}
  - {name: 'hashicorp/terraform:1.9', dir: app, args: [apply, -var-file=dev.tfvars]}
  - {name: tools, entrypoint: terraform, dir: app, args: [init, -backend-config=key=two]}
  - {name: tools, entrypoint: sh, env: [STAGE=prod], args: [-c, 'cd app && terraform apply -var-file=$$STAGE.tfvars']}
";
    let pipelines = [
        (
            WORKFLOW,
            format!("jobs:\n{}{}", github("dev", "one"), github("prod", "two")),
        ),
        (
            "azure-pipelines.yml",
            format!(
                "jobs:\n{}{}",
                azure("dev", "one", "TerraformTaskV4@4"),
                azure("prod", "two", "TerraformCLI@1")
            ),
        ),
        ("cloudbuild.yaml", cloud_build.to_owned()),
    ];
    for (file, text) in pipelines {
        assert_eq!(
            run_by(file, &text, WHOLE),
            "app:dev b/one dev.tfvars; app:prod b/two prod.tfvars",
            "{text}"
        );
    }
}

#[test]
fn a_step_s_output_that_depends_on_a_condition_is_a_blank() {
    let workflow = "jobs:
  a:
    steps:
      - id: pick
        run: |
          echo KEY=one >> $GITHUB_OUTPUT
          if [ $GITHUB_REF = main ]; then
            echo KEY=two >> $GITHUB_OUTPUT
          fi
      - run: cd app; terraform init -backend-config=key=${{ steps.pick.outputs.KEY }}; terraform apply -var-file=dev.tfvars
";
    assert_eq!(run_by(WORKFLOW, workflow, WHOLE), "app ? dev.tfvars");
}

#[test]
fn a_backend_that_terragrunt_generates_is_read_only_where_it_is_certain() {
    let state = |settings: &str, key: &str, in_unit: &str| {
        let root = format!(
            "generate \"backend\" {{\n  path = \"backend.tf\"\n  {settings}\n  contents = <<EOF\n\
             terraform {{\n  backend \"s3\" {{\n    bucket = \"b\"\n    key = \"{key}\"\n  }}\n}}\nEOF\n}}\n"
        );
        let unit = format!(
            "include {{ path = find_in_parent_folders(\"root.hcl\") }}\n\
             terraform {{\n  source = \"git::https://example.com/m\"\n{in_unit}}}\n"
        );
        adopted(&[("root.hcl", &root), ("dev/app/terragrunt.hcl", &unit)]).1
    };
    let overwrites = "if_exists = \"overwrite\"";
    let by_folder = "${path_relative_to_include()}/state";
    assert_eq!(state(overwrites, by_folder, ""), "dev/app b/dev/app/state");

    let more_settings = "extra_arguments \"key\" {\n  commands = [\"init\"]\n  arguments = [\"-backend-config=key=other\"]\n}\n";
    let may_be_off = format!("{overwrites}\n  disable = get_env(\"LOCAL\") == \"1\"");
    let uncertain = [
        state(overwrites, "${get_env(\"STAGE\")}/state", ""),
        state("if_exists = \"skip\"", by_folder, ""),
        state(&may_be_off, by_folder, ""),
        state(overwrites, by_folder, more_settings),
    ];
    assert_eq!(uncertain, ["dev/app ?"; 4]);
}

//! A secret of one state does not show in the plan of a unit that takes it.

use crate::support::{
    Repo, assert_has, assert_lacks,
    things::{BY_NAME, LOCAL, STACKS},
};

const SECRET: &str = r#"
output "password" {
  value     = "canary-hunter-two"
  sensitive = true
}
output "host" { value = "db.example.com" }
"#;

#[test]
fn a_secret_from_a_state_that_is_no_units_is_hidden_with_all_that_is_made_of_it() {
    let repo =
        Repo::of(&[("fleetrun.yaml", &format!("{STACKS}{BY_NAME}")), ("live/db/main.tf", &format!("{LOCAL}{SECRET}"))]);
    repo.run("apply --yes").exits(0);
    repo.remove("live/db");
    repo.remove(".fleetrun");
    let reader = r#"
data "terraform_remote_state" "db" {
  backend = "local"
  config  = { path = "STATE" }
}
locals { db = data.terraform_remote_state.db.outputs }
resource "terraform_data" "app" {
  input = { host = local.db.host, plain = local.db.password, loud = upper(local.db.password) }
}
"#;
    let state = repo.beside("state/db.tfstate");
    repo.write("live/app/main.tf", format!("{LOCAL}{}", reader.replace("STATE", state.to_str().unwrap())));
    let printed = repo.run("plan").exits(0).all();
    assert_has(&printed, &["db.example.com", "(sensitive)"]);
    assert_lacks(&printed.to_lowercase(), &["hunter"]);
}

#[test]
fn a_variable_that_a_sensitive_output_feeds_is_sensitive_without_a_mark() {
    let stage = |name: &str| {
        format!("root: {name}, scope: fleet, backend: {{path: '{{{{ env.FLEET_STATE }}}}/{name}.tfstate'}}")
    };
    let config = format!("version: 1\nstages:\n  db: {{{}}}\n  app: {{{}, needs: [db]}}\n", stage("db"), stage("app"));
    let app = r#"
variable "password" {}
variable "host" {}
resource "terraform_data" "app" {
  input = { host = var.host, loud = upper(var.password) }
}
output "loud" { value = replace(var.password, "-", " ") }
"#;
    let repo = Repo::of(&[
        ("fleetrun.yaml", &config),
        ("db/main.tf", &format!("{LOCAL}{SECRET}")),
        ("app/main.tf", &format!("{LOCAL}{app}")),
    ]);
    let printed = repo.run("apply --yes").exits(0).all();
    assert_has(&printed, &["db.example.com"]);
    assert_lacks(&printed.to_lowercase(), &["hunter"]);
}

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

fn stage(name: &str) -> String {
    format!(
        "root: {name}, scope: fleet, backend: {{path: '{{{{ env.FLEET_STATE }}}}/{name}.tfstate'}}"
    )
}

/// The stage `app` has this code, and needs `db`, which has `SECRET`.
fn pair(app: &str) -> Repo {
    let config = format!(
        "version: 1\nstages:\n  db: {{{}}}\n  app: {{{}, needs: [db]}}\n",
        stage("db"),
        stage("app")
    );
    let [db, app] = [SECRET, app].map(|code| format!("{LOCAL}{code}"));
    Repo::of(&[
        ("fleetrun.yaml", &config),
        ("db/main.tf", &db),
        ("app/main.tf", &app),
    ])
}

#[test]
fn a_secret_from_a_state_that_is_no_units_is_hidden_with_all_that_is_made_of_it() {
    let repo = Repo::of(&[
        ("fleetrun.yaml", &format!("{STACKS}{BY_NAME}")),
        ("live/db/main.tf", &format!("{LOCAL}{SECRET}")),
    ]);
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
    repo.write(
        "live/app/main.tf",
        format!(
            "{LOCAL}{}",
            reader.replace("STATE", state.to_str().unwrap())
        ),
    );
    let printed = repo.run("plan").exits(0).all();
    assert_has(&printed, &["db.example.com", "(sensitive)"]);
    assert_lacks(&printed.to_lowercase(), &["hunter"]);
}

#[test]
fn a_variable_that_a_sensitive_output_feeds_is_sensitive_without_a_mark() {
    let app = r#"
variable "password" {}
variable "host" {}
resource "terraform_data" "app" {
  input = { host = var.host, loud = upper(var.password) }
}
output "loud" { value = replace(var.password, "-", " ") }
"#;
    let repo = pair(app);
    let printed = repo.run("apply --yes").exits(0).all();
    assert_has(&printed, &["db.example.com"]);
    assert_lacks(&printed.to_lowercase(), &["hunter"]);
}

fn applied_pair(app: &str) -> Repo {
    let repo = pair(app);
    repo.run("apply --yes").exits(0);
    repo
}

#[test]
fn the_change_that_stops_using_a_secret_does_not_show_its_old_value() {
    let repo = applied_pair(
        "variable \"password\" {}\nresource \"terraform_data\" \"app\" { input = title(var.password) }\n",
    );
    repo.write(
        "app/main.tf",
        format!("{LOCAL}resource \"terraform_data\" \"app\" {{ input = \"from a vault\" }}\n"),
    );
    for forgets in [false, true] {
        if forgets {
            repo.remove(".fleetrun");
        }
        let printed = repo.run("plan --base HEAD").exits(0).all();
        assert_has(&printed, &["update terraform_data.app"]);
        assert_lacks(&printed.to_lowercase(), &["hunter"]);
    }
}

#[test]
fn a_secret_two_states_away_is_known_without_a_ledger() {
    let repo = applied_pair(
        "variable \"password\" {}\noutput \"dsn\" { value = \"pw=${var.password}\" }\n",
    );
    repo.remove(".fleetrun");
    repo.append(
        "fleetrun.yaml",
        &format!("  web: {{{}, needs: [app]}}\n", stage("web")),
    );
    repo.write(
        "web/main.tf",
        format!("{LOCAL}variable \"dsn\" {{}}\nresource \"terraform_data\" \"web\" {{ input = var.dsn }}\n"),
    );
    let printed = repo.run("plan --only web").exits(0).all();
    assert_has(&printed, &["create terraform_data.web"]);
    assert_lacks(&printed, &["hunter"]);
}

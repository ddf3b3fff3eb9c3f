use super::{KEEPS_PLAN, connected, record_plan};
use crate::support::{Repo, assert_has, team::Team};

const NETWORK: &str = r#"
terraform {
  backend "local" {}
}
provider "aws" {}
locals {
  for_people = [443]

  for_machines = [10250]
}
resource "aws_vpc" "main" { cidr_block = "10.0.0.0/16" }
resource "aws_security_group" "nodes" {
  name   = "nodes"
  vpc_id = aws_vpc.main.id
  dynamic "ingress" {
    for_each = concat(local.for_people, local.for_machines)
    content {
      protocol    = "tcp"
      from_port   = ingress.value
      to_port     = ingress.value
      cidr_blocks = ["10.0.0.0/16"]
    }
  }
}
"#;

#[test]
#[ignore = "needs the servers of scripts/test-real"]
fn two_pull_requests_each_open_a_port_and_both_land() {
    let config = format!(
        "version: 1\nstacks: [{{path: network, backend: {{path: '{{{{ env.FLEET_STATE }}}}/network.tfstate'}}, {KEEPS_PLAN}}}]\n"
    );
    let repo = connected(Repo::of(&[
        ("fleetrun.yaml", &config),
        ("network/main.tf", NETWORK),
    ]));
    let team = Team::adopt(repo, "").recorded();
    let first = team.propose(|repo| repo.replace("network/main.tf", "[443]", "[443, 22]"));
    record_plan(&team.repo, "ports-first");
    let second = team.propose(|repo| repo.replace("network/main.tf", "[10250]", "[10250, 53]"));
    record_plan(&team.repo, "ports-second");
    team.merge(first);
    team.merge(second).in_one_job().exits(0);
    record_plan(&team.repo, "ports-both");
    assert_eq!(team.status(), ["network current"]);
    assert_has(
        &team.repo.states().concat().replace(' ', ""),
        &["\"to_port\":22", "\"to_port\":53"],
    );
}

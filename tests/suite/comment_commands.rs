//! `/fleetrun` comments.

use serde_json::json;

use crate::support::{Ran, assert_has, team::Team};

/// Returns the step's exit status, and what it started on GitHub.
fn say(team: &Team, author: &str, number: u64, text: &str) -> (i32, String) {
    let event = json!({"issue": {"number": number, "pull_request": {}}, "comment": {"id": 9, "user": {"login": author}, "body": text}});
    let ran: Ran = team.start("issue_comment", event).in_one_job();
    (
        ran.code,
        std::mem::take(&mut team.github.state().started).join("; "),
    )
}

#[test]
fn only_people_with_write_access_are_obeyed_and_a_fork_gets_no_credentials() {
    let team = Team::with_two_waves();
    team.github
        .state()
        .permissions
        .extend([("writer".into(), "write"), ("reader".into(), "read")]);
    let number = team.propose(|repo| repo.write("prod/terraform.tfvars", "size = 2\n"));
    for (author, text) in [
        ("reader", "/fleetrun plan"),
        ("stranger", "/fleetrun retry"),
        ("writer", "try /fleetrun plan"),
    ] {
        assert_eq!(say(&team, author, number, text), (0, String::new()));
    }
    let obeyed = |text, started: &str| {
        assert_eq!(
            say(&team, "writer", number, text),
            (
                0,
                format!("{started}; reactions {{\"content\":\"rocket\"}}")
            )
        )
    };
    let refused = |text| {
        assert_eq!(
            say(&team, "writer", number, text),
            (2, "reactions {\"content\":\"confused\"}".into())
        )
    };
    let dispatch = |branch: &str, mut inputs: serde_json::Value| {
        let origin = json!({"version": 1, "origin": {"trigger": "on-behalf", "person": "writer", "earlier": null}});
        inputs["started-by"] = origin.to_string().into();
        format!(
            "fleetrun-apply.yml/dispatches {}",
            json!({"ref": format!("refs/heads/{branch}"), "inputs": inputs})
        )
    };
    obeyed("/fleetrun plan\r\nplease", &format!("{number}/rerun {{}}"));
    obeyed(
        "/fleetrun retry",
        &format!("{number}/rerun-failed-jobs {{}}"),
    );
    let asked = json!({"units": "pro*", "pull": number.to_string()});
    obeyed("/fleetrun plan pro*", &dispatch("topic", asked.clone()));
    refused("/fleetrun accept");
    refused("/fleetrun apply");
    team.github.state().pulls.get_mut(&number).unwrap().is_fork = true;
    refused("/fleetrun plan pro*");

    team.merge(number);
    team.dispatch(asked).in_one_job().exits(0);
    assert_has(&team.github.state().comments[1].1, &["1 unit changes"]);
    let run = team.push(|repo| {
        repo.append("fleetrun.yaml", "  commands: true\n");
        repo.write("prod/terraform.tfvars", "size = 3\n");
    });
    run.in_one_job().exits(1);
    let comment = team.github.rollout_comment(number);
    obeyed(
        "/fleetrun accept",
        &dispatch(
            "main",
            json!({"accept": comment.split_once("accept: ").unwrap().1[..16]}),
        ),
    );
    obeyed(
        "/fleetrun retry",
        &dispatch("main", json!({"apply": "true"})),
    );
}

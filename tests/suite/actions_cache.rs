//! Jobs share modules through the Actions cache, and an apply takes nothing on its word.

use crate::support::{
    Repo, assert_has,
    team::Team,
    things::{BY_NAME, LOCAL, STACKS},
};

fn release(module: &Repo, code: &str) {
    module.write("main.tf", code);
    module.commit();
    module.git(&["tag", "--force", "v1.0.0"]);
}

fn call(module: &Repo, reference: &str) -> String {
    format!(
        "module \"m\" {{ source = \"git::file://{}?ref={reference}\" }}\n",
        module.path("").display()
    )
}

fn team(code: &str) -> Team {
    let config = format!("{STACKS}{BY_NAME}tool: tofu\n");
    Team::on_github(Repo::of(&[
        ("fleetrun.yaml", &config),
        ("live/a/main.tf", &format!("{LOCAL}{code}")),
    ]))
}

fn add_an_output(repo: &Repo) {
    repo.append("live/a/main.tf", "output \"new\" { value = 1 }\n");
}

/// The blob of the only entry.
fn entry(team: &Team) -> usize {
    let cache = team.github.state().cache.clone();
    assert_eq!(cache.len(), 1, "{cache:?}");
    cache.into_values().sum()
}

#[test]
fn a_pull_request_takes_a_pinned_module_from_the_cache_and_an_apply_downloads_it() {
    let module = Repo::empty();
    module.link("linked.tf", "inner/link");
    module.link("inner/link", "../outputs.txt");
    module.write("outputs.txt", "output \"o\" { value = \"first-canary\" }\n");
    release(&module, "");
    let team = team(&format!(
        "{}output \"o\" {{ value = module.m.o }}\n",
        call(&module, "v1.0.0")
    ));
    assert_has(
        &team.push_run().in_one_job().exits(1).stdout,
        &["1 unit held"],
    );
    let at = entry(&team);
    assert!(
        team.github.state().artifacts[at]
            .blob
            .starts_with(b"age-encryption.org")
    );

    // Only a moved tag shows where a module came from.
    module.replace("outputs.txt", "first", "second");
    release(&module, "");
    let number = team.propose(add_an_output);
    assert_has(&team.github.only_comment(), &["first-canary"]);
    assert_has(
        &team.merge(number).in_one_job().all(),
        &["held", "second-canary"],
    );
}

#[test]
fn nothing_is_cached_if_it_may_move_or_the_cache_is_off_and_an_outage_fails_no_plan() {
    let inner = Repo::of(&[("main.tf", "")]);
    let outer = Repo::empty();
    release(&outer, &call(&inner, "main"));
    let team = team(&call(&outer, "v1.0.0"));
    team.propose(add_an_output);
    team.propose(|repo| repo.write("live/a/main.tf", format!("{LOCAL}{}", call(&inner, "main"))));
    inner.git(&["branch", "release/1.2.0"]);
    team.propose(|repo| {
        repo.write(
            "live/a/main.tf",
            format!("{LOCAL}{}", call(&inner, "release/1.2.0")),
        )
    });
    release(&outer, "");
    team.propose(|repo| {
        add_an_output(repo);
        repo.append("fleetrun.yaml", "github: {cache: false}\n");
    });
    let number = team.open(add_an_output);
    team.github.state().outage = 1;
    assert_has(
        &team.plan(number).exits(0).all(),
        &["Going on without the Actions cache"],
    );
    assert!(team.github.state().cache.is_empty());
    team.plan(number).exits(0);
    entry(&team);
}

//! Runs each command of the operator's guides, and finds in its output what the page shows.

use std::collections::VecDeque;

use regex::Regex;

use crate::support::{Ran, Repo, assert_has, team::Team, things::HttpBackend};

/// The `console` blocks of one section, in order.
struct Section(VecDeque<&'static str>);

impl Section {
    fn all(page: &'static str) -> Vec<(&'static str, Self)> {
        let sections = page.split("\n## ").skip(1);
        let blocks = |text: &'static str| {
            text.split("```")
                .filter_map(|block| block.strip_prefix("console"))
                .collect()
        };
        sections
            .map(|text| (text.lines().next().unwrap(), Self(blocks(text))))
            .collect()
    }

    /// The last command of the block must exit with `code`, and the others with 0.
    #[track_caller]
    fn run_next(&mut self, repo: &Repo, code: i32) {
        let commands: Vec<_> = self.0.pop_front().unwrap().split("\n$ ").skip(1).collect();
        let mut exports = String::new();
        for (position, text) in commands.iter().enumerate() {
            let (line, shown) = text.split_once('\n').unwrap_or((text, ""));
            if line.starts_with("export ") {
                exports = format!("{line};");
            }
            let ran = Ran::from(
                repo.command("sh")
                    .args(["-c", &format!("exec 2>&1; {exports} {line}")])
                    .output()
                    .unwrap(),
            );
            let printed = ran
                .exits(if position + 1 == commands.len() {
                    code
                } else {
                    0
                })
                .stdout;
            let printed = console::strip_ansi_codes(&printed);
            assert!(
                pattern(shown).is_match(&printed),
                "$ {line}\n{printed}\nThe page shows:\n{shown}"
            );
        }
    }
}

/// `…` stands for anything. Times, hashes, ports and the width of columns may differ.
fn pattern(shown: &str) -> Regex {
    let changing =
        Regex::new(r"\d{4}\\?-?\d\d\\?-?\d\dT[\d:]+Z|\b[0-9a-f]{7}\b|:\d{4,5}\b").unwrap();
    let escaped = regex::escape(shown.trim());
    let words: Vec<_> = changing
        .split(&escaped)
        .map(|part| part.split_whitespace().collect::<Vec<_>>().join(r"\s*"))
        .collect();
    Regex::new(&format!(
        r"(?s)^\s*{}\s*$",
        words.join(r"\s*\S+\s*").replace('…', ".*")
    ))
    .unwrap()
}

fn put_on_the_path(repo: &mut Repo) {
    let path = format!(
        "{}:{}",
        repo.binary.parent().unwrap().display(),
        crate::support::path()
    );
    repo.set("PATH", path);
}

/// The demo fleet on GitHub.
fn demo(backend: &HttpBackend) -> Team {
    let mut repo = Repo::empty();
    repo.run("init --example demo").exits(0);
    let config = repo.read("fleetrun.yaml");
    let path = Regex::new(r#"path: "\{\{ env.DEMO_STATE.*?\}\}(.*)""#).unwrap();
    let http = format!(
        r#"{{address: "{0}$1", lock_address: "{0}$1", unlock_address: "{0}$1"}}"#,
        backend.url
    );
    repo.write(
        "fleetrun.yaml",
        &*path.replace_all(config.split_once("github:").unwrap().0, http),
    );
    for root in ["fleet", "cluster", "addons"] {
        repo.replace(
            &format!("terraform/{root}/main.tf"),
            "backend \"local\"",
            "backend \"http\"",
        );
    }
    repo.remove("clusters/prod/westeurope/prod-04");
    put_on_the_path(&mut repo);
    repo.set("TF_CLI_ARGS_plan", "-lock-timeout=0s");
    repo.set("FLEETRUN_HANDOFF_KEY", crate::support::runner::KEY);
    repo.commit();
    Team::adopt(repo, "").recorded()
}

#[test]
fn every_command_of_the_runbook_does_what_the_page_shows() {
    let backend = HttpBackend::start();
    let team = demo(&backend);
    let repo = &team.repo;
    // Opens a pull request with the edits that the page has just made, and merges it.
    let merge = || {
        repo.git(&["stash", "--quiet"]);
        team.land(|repo| drop(repo.git(&["stash", "pop"])))
    };
    let state = |name: &str| {
        String::from_utf8_lossy(&backend.store().states[&format!("/{name}.tfstate")]).into_owned()
    };
    for (title, mut section) in Section::all(include_str!("../../docs/guides/runbook.md")) {
        repo.git(&["switch", "--quiet", "main"]);
        match title {
            "Look at a unit" => {
                let mut run = team.land(|repo| {
                    repo.append(
                        "clusters/prod/eastus/prod-01/cluster.yaml",
                        "kubernetes: {version: '1.31'}\n",
                    )
                });
                for _ in 0..3 {
                    section.run_next(repo, 0);
                }
                run.from(1).exits(0);
            }
            "Repair drift" => {
                let state = state("staging-01/addons").replace("4.11.0", "4.10.1");
                backend
                    .store()
                    .states
                    .insert("/staging-01/addons.tfstate".into(), state.into());
                section.run_next(repo, 0);
                repo.run("apply --yes --only staging/eastus/staging-01:addons --reason drift")
                    .exits(0);
            }
            "Move a resource" => {
                section.run_next(repo, 0);
                merge().in_one_job().exits(0);
                assert_has(&state("prod-03/addons"), &["gateway"]);
            }
            "Import a resource" => {
                section.run_next(repo, 0);
                merge().in_one_job().exits(0);
                assert_has(&state("prod-01/cluster"), &["pool-7", "large"]);
            }
            "Open a stuck lock" => {
                let run = team.land(|repo| {
                    repo.append(
                        "clusters/prod/eastus/prod-02/cluster.yaml",
                        "node_pools: {apps: {count: 4}}\n",
                    )
                });
                backend.lock("/prod-02/cluster.tfstate", "7d1f0c52");
                run.in_one_job().exits(1);
                for _ in 0..2 {
                    section.run_next(repo, 0);
                }
                team.dispatch(serde_json::json!({"apply": "true"}))
                    .in_one_job()
                    .exits(0);
            }
            "Rename or move a unit" => {
                for _ in 0..2 {
                    section.run_next(repo, 0);
                }
                merge().in_one_job().exits(0);
                assert_has(&state("staging-03/addons"), &["api.staging-03"]);
            }
            "Remove a unit" => {
                section.run_next(repo, 0);
                merge().in_one_job().exits(1);
                section.run_next(repo, 0);
                assert_has(&state("prod-03/cluster"), &["node_pool"]);
            }
            "When GitHub is down" => {
                team.land(|repo| {
                    repo.append(
                        "clusters/prod/eastus/prod-01/cluster.yaml",
                        "ingress: {chart_version: 4.11.2}\n",
                    )
                });
                for _ in 0..2 {
                    section.run_next(repo, 0);
                }
                repo.git(&["switch", "--quiet", "--discard-changes", "main"]);
                let same_edit = |repo: &Repo| {
                    repo.append(
                        "clusters/prod/eastus/prod-02/cluster.yaml",
                        "ingress: {chart_version: 4.11.2}\n",
                    )
                };
                team.land(same_edit).in_one_job().exits(0);
                for name in ["prod-01/addons", "prod-02/addons"] {
                    assert_has(&state(name), &["4.11.2"]);
                }
            }
            "Recover a state that was not saved" => {
                team.push(|repo| repo.replace("terraform/fleet/main.tf", "premium", "standard"));
                backend.store().refuses_writes = true;
                section.run_next(repo, 1);
                backend.store().refuses_writes = false;
                section.run_next(repo, 0);
                assert!(
                    team.status().iter().all(|line| line.ends_with(" current")),
                    "{:?}",
                    team.status()
                );
            }
            _ => section.run_next(repo, 0),
        }
        assert!(section.0.is_empty(), "a block of {title:?} was not run");
    }
}

#[test]
fn every_command_of_rolling_out_does_what_the_page_shows() {
    let page = include_str!("../../docs/guides/rolling-out.md");
    let mut repo = Repo::empty();
    put_on_the_path(&mut repo);
    repo.set("GIT_AUTHOR_NAME", "oncall");
    repo.run("init --example demo").exits(0);
    repo.run("apply --yes").exits(0);
    repo.commit();
    let waves = page
        .split("```")
        .find_map(|block| block.strip_prefix("yaml\n"))
        .unwrap();
    let config = repo.read("fleetrun.yaml");
    repo.write(
        "fleetrun.yaml",
        &*Regex::new(r"waves:\n(  - .*\n)+")
            .unwrap()
            .replace(&config, waves),
    );
    repo.commit();
    for (title, mut section) in Section::all(page) {
        while !section.0.is_empty() {
            section.run_next(&repo, 0);
        }
        if title == "Upgrade" {
            let (first_screen, _) = include_str!("../../README.md").split_once("\n## ").unwrap();
            let block = first_screen
                .split("```")
                .find_map(|block| block.strip_prefix("console"));
            Section(block.into_iter().collect()).run_next(&repo, 0);
        }
    }
}

//! A unit's identity is its state: renames, copies and changed keys lose nothing and build nothing twice.

use std::fs;

use serde_json::{Value as Json, json};

use crate::support::{
    Repo, assert_has,
    team::Team,
    things::{HttpBackend, LOCAL, STACKS, TERRAGRUNT, THING, remote_state},
};

const NONE: [&str; 0] = [];
const DESTROY: &str = "apply --yes --allow-destroy";

/// A stack whose state's address cannot be told from its code.
fn write_stack(repo: &Repo, folder: &str, key: &str, thing: &str) {
    let backend = format!(
        "variable \"states\" {{ default = \"\" }}\nterraform {{\n  backend \"local\" {{ path = \"${{var.states}}/{key}.tfstate\" }}\n}}\n"
    );
    repo.write(&format!("live/{folder}/backend.tf"), backend);
    repo.write(
        &format!("live/{folder}/main.tf"),
        THING.replace("\"net\"", &format!("\"{thing}\"")),
    );
}

fn stacks(names: &[&str]) -> Repo {
    let mut repo = Repo::of(&[("fleetrun.yaml", STACKS)]);
    repo.set("TF_VAR_states", repo.beside("state").display());
    for name in names {
        write_stack(&repo, name, name, name);
    }
    repo.commit();
    repo
}

fn copy_state(repo: &Repo, from: &str, to: &str) {
    repo.write(
        &format!("../state/{to}.tfstate"),
        repo.read(&format!("../state/{from}.tfstate")),
    );
}

/// Leaves the ledger as a release that kept no lineages would have written it.
fn forget_lineages(repo: &Repo) {
    let store = sled::open(repo.path(".fleetrun/store")).unwrap();
    let units = store.open_tree("units").unwrap();
    for (id, record) in units.iter().map(Result::unwrap) {
        let mut record: Json = serde_json::from_slice(&record).unwrap();
        assert!(
            record
                .as_object_mut()
                .unwrap()
                .insert("state".into(), json!({}))
                .is_some()
        );
        units.insert(id, record.to_string().as_bytes()).unwrap();
    }
    store.flush().unwrap();
    // sled lets go of its lock some time after it is dropped.
    drop((units, store));
    let log = std::fs::File::open(repo.path(".fleetrun/store/db")).unwrap();
    crate::support::wait_until("the store is free", || {
        log.try_lock().is_ok() && log.unlock().is_ok()
    });
}

#[test]
fn a_move_that_keeps_its_state_needs_no_consent() {
    for has_lineages in [true, false] {
        let repo = Repo::of(&[("fleetrun.yaml", TERRAGRUNT)]);
        repo.add_terragrunt_unit("net", &remote_state("net"));
        repo.commit();
        repo.run("apply --yes").exits(0);
        if !has_lineages {
            forget_lineages(&repo);
        }
        repo.git(&["mv", "live/net", "live/network"]);
        repo.append(
            "live/network/main.tf",
            "resource \"terraform_data\" \"more\" {}\n",
        );
        repo.commit();
        assert_has(
            &repo.run("apply --yes").exits(0).stdout,
            &["its state now belongs to live/network"],
        );
        assert_eq!(
            repo.statuses("status", 0),
            [("live/network".into(), "current".into())].into()
        );
        assert_eq!(
            [repo.events("made"), repo.events("destroyed")],
            [vec!["net"], vec![]]
        );
    }
}

#[test]
fn the_old_name_is_not_destroyed_while_the_new_one_is_left_out_of_the_run() {
    let repo = Repo::with_clusters(&["old"], THING);
    repo.run("apply --yes").exits(0);
    repo.git(&["mv", "clusters/old", "clusters/new"]);
    copy_state(&repo, "old", "new");
    assert_has(
        &repo.run(&format!("{DESTROY} --only old")).exits(0).stdout,
        &["new:main, which is yet to be applied"],
    );
    repo.run(DESTROY).exits(0);
    assert_eq!(
        [repo.events("made"), repo.events("destroyed")],
        [vec!["old"], vec![]]
    );
    assert_eq!(repo.statuses("status", 0).len(), 1);
}

#[test]
fn nothing_is_destroyed_while_a_new_units_state_cannot_be_read() {
    let repo = stacks(&["a"]);
    repo.run("apply --yes").exits(0);
    repo.git(&["mv", "live/a", "live/b"]);
    repo.append(
        "live/b/main.tf",
        "module \"gone\" { source = \"./gone\" }\n",
    );
    assert_has(
        &repo
            .run(&format!("{DESTROY} --only live/a"))
            .exits(1)
            .stdout,
        &["live/b may have taken its state over"],
    );
    assert_eq!(repo.events("destroyed"), NONE);
}

#[test]
fn a_state_that_is_empty_older_or_another_holds_the_unit_until_it_is_forgotten() {
    let repo = stacks(&["a", "other"]);
    repo.run("apply --yes").exits(0);
    repo.run("forget live/other").exits(0);
    repo.remove("live/other");
    copy_state(&repo, "a", "backup");
    repo.write("live/a/terraform.tfvars", "size = 2\n");
    repo.run("apply --yes").exits(0);
    for (key, said) in [
        ("new", "is now empty"),
        ("backup", "an older copy"),
        ("other", "another lineage"),
    ] {
        write_stack(&repo, "a", key, "a");
        assert_has(
            &repo.run(DESTROY).exits(1).stdout,
            &["1 unit held", said, "fleetrun forget"],
        );
    }
    assert_eq!(
        [repo.events("made"), repo.events("destroyed")],
        [vec!["a", "other"], vec![]]
    );
    write_stack(&repo, "a", "backup", "a");
    repo.run("forget live/a").exits(0);
    repo.run("apply --yes").exits(0);
    assert_eq!(repo.output("backup", "size"), 2);
}

#[test]
fn a_ledger_without_lineages_still_guards_against_a_new_key_and_a_copied_unit() {
    let repo = stacks(&["a"]);
    repo.run("apply --yes").exits(0);
    forget_lineages(&repo);
    write_stack(&repo, "a", "new", "a");
    assert_has(&repo.run("apply --yes").exits(1).stdout, &["is now empty"]);
    write_stack(&repo, "a", "a", "a");
    write_stack(&repo, "copy", "a", "copy");
    assert_has(
        &repo.run("apply --yes").exits(1).stdout,
        &["belongs to live/a"],
    );

    repo.remove(".fleetrun");
    assert_eq!(
        repo.statuses("apply --yes --only live/copy", 1)["live/copy"],
        "held"
    );
    assert_eq!(
        [repo.events("made"), repo.events("destroyed")],
        [vec!["a"], vec![]]
    );
}

#[test]
fn a_destroy_that_finds_no_state_is_not_done() {
    let mut repo = stacks(&["a", "b"]);
    repo.run("apply --yes").exits(0);
    repo.remove("live/b");
    repo.set("TF_VAR_states", repo.beside("home").display());
    assert_eq!(repo.statuses(DESTROY, 1)["live/b"], "held");
    repo.set("TF_VAR_states", repo.beside("state").display());
    repo.run(DESTROY).exits(0);
    assert_eq!(repo.events("destroyed"), ["b"]);
}

#[test]
fn with_a_base_and_no_ledger_a_removed_unit_is_destroyed_and_a_moved_one_is_not() {
    let repo = stacks(&["gone", "moved"]);
    repo.run("apply --yes").exits(0);
    repo.remove(".fleetrun");
    repo.remove("live/gone");
    repo.git(&["mv", "live/moved", "live/here"]);
    repo.commit();
    repo.run(&format!("{DESTROY} --base HEAD~1")).exits(0);
    assert_eq!(repo.events("destroyed"), ["gone"]);
}

#[test]
fn a_unit_whose_files_cannot_be_read_is_not_removed() {
    let repo = stacks(&["broken", "linked", "dangling", "huge"]);
    repo.run("apply --yes").exits(0);
    repo.write("live/broken/backend.tf", "terraform {\n  back");
    repo.git(&["mv", "live/linked", "elsewhere"]);
    repo.link("live/linked", "../elsewhere");
    repo.link("live/dangling/backend.tf", "../../shared/backend.tf");
    repo.append("live/huge/backend.tf", &"# filler\n".repeat(500_000));
    let ran = repo.run(DESTROY).exits(0);
    assert_has(
        &ran.stdout,
        &[
            "live/broken/backend.tf",
            "live/linked",
            "live/dangling/backend.tf",
            "live/huge/backend.tf",
        ],
    );

    let fleet = Repo::with_clusters(&["a", "b"], THING);
    fleet.run("apply --yes").exits(0);
    fleet.git(&["mv", "clusters/b/cluster.yaml", "clusters/b/Cluster.yml"]);
    assert_has(
        &fleet.run(DESTROY).exits(0).stdout,
        &["clusters/b/Cluster.yml", "call it cluster.yaml"],
    );
    assert_eq!(
        [repo.events("destroyed"), fleet.events("destroyed")],
        [NONE, NONE]
    );
}

#[test]
fn in_actions_a_move_to_a_later_wave_needs_no_label_and_a_new_key_is_held() {
    let repo = stacks(&["dev"]);
    repo.append(
        "fleetrun.yaml",
        "unreviewed: warn\nwaves:\n  - {name: dev, when: stack.name == 'dev'}\n  - {name: prod}\n",
    );
    let team = Team::adopt(repo, "").recorded();
    assert_has(&team.ledger_file("units/live%2Fdev.json"), &["\"lineage\""]);
    let mut moved = team.push(|repo| drop(repo.git(&["mv", "live/dev", "live/prod"])));
    assert_has(
        &moved.from(1).exits(0).stdout,
        &["its state now belongs to live/prod"],
    );
    assert_eq!(team.status(), ["live/prod current"]);

    let mut rekeyed = team.push(|repo| write_stack(repo, "prod", "prod", "dev"));
    assert_has(&rekeyed.from(1).exits(1).stdout, &["is now empty"]);
    copy_state(&team.repo, "dev", "prod");
    team.repo.remove("../state/dev.tfstate");
    team.dispatch(json!({"apply": "true"})).from(1).exits(0);

    // With consent, and the old name's wave first.
    team.push(|repo| {
        repo.remove("live/prod");
        write_stack(repo, "dev", "again", "dev");
    });
    copy_state(&team.repo, "prod", "again");
    team.dispatch(json!({"apply": "true", "allow-destroy": "true"}))
        .from(1)
        .exits(0);
    assert_eq!(
        [team.repo.events("made"), team.repo.events("destroyed")],
        [vec!["dev"], vec![]]
    );
    assert_eq!(team.status(), ["live/dev current"]);
}

#[test]
fn a_state_that_was_migrated_to_a_new_lineage_is_not_destroyed_under_its_old_name() {
    let repo = Repo::with_clusters(&["old"], THING);
    repo.run("apply --yes").exits(0);
    repo.git(&["mv", "clusters/old", "clusters/new"]);
    copy_state(&repo, "old", "new");
    repo.replace(
        "../state/new.tfstate",
        "\"lineage\":\"",
        "\"lineage\":\"new-",
    );
    assert_has(
        &repo.run(DESTROY).exits(0).stdout,
        &["its state now belongs to new:main"],
    );
    assert_eq!(
        [repo.events("made"), repo.events("destroyed")],
        [vec!["old"], vec![]]
    );
}

#[test]
fn a_state_that_was_split_by_copying_is_two_states() {
    let repo = stacks(&["a", "b"]);
    repo.run("apply --yes").exits(0);
    let lineage = |key: &str| {
        serde_json::from_str::<Json>(&repo.read(&format!("../state/{key}.tfstate"))).unwrap()["lineage"].to_string()
    };
    repo.replace("../state/b.tfstate", &lineage("b"), &lineage("a"));
    repo.remove(".fleetrun");
    repo.run("apply --yes --jobs 1").exits(0);
    repo.remove("live/b");
    repo.run(DESTROY).exits(0);
    assert_eq!(repo.events("destroyed"), ["b"]);
}

#[test]
fn a_new_name_is_no_way_round_a_missing_state() {
    let mut repo = Repo::with_stack(THING, "");
    repo.replace("fleetrun.yaml", "{{ stack.name }}", "one");
    repo.commit();
    repo.run("apply --yes").exits(0);
    repo.git(&["mv", "live/a", "live/b"]);
    repo.set("FLEET_STATE", repo.beside("home").display());
    assert_has(
        &repo.run(DESTROY).exits(1).stdout,
        &["it takes over from live/a, whose state is not there"],
    );
    assert!(!repo.beside("home/events").exists());
}

#[test]
fn of_two_new_units_on_one_backend_without_locks_one_is_held() {
    let backend = HttpBackend::start();
    let mut repo = stacks(&["a", "b"]);
    let code = "variable \"states\" { default = \"\" }\nterraform {\n  backend \"http\" { address = \"${var.states}/one\" }\n}\n";
    for name in ["a", "b"] {
        repo.write(&format!("live/{name}/backend.tf"), code);
    }
    repo.set("TF_VAR_states", &backend.url);
    assert_eq!(
        repo.run("apply --yes --format json")
            .exits(1)
            .with("status", "held")
            .len(),
        1
    );
    assert_eq!(repo.events("made").len(), 1);
}

/// One unit of a random history. Its resource keeps its name wherever the unit goes.
#[derive(Clone)]
struct Living {
    thing: String,
    folder: String,
    key: String,
    /// The key that its code has by mistake.
    wrong_key: Option<String>,
}

struct History {
    repo: Repo,
    rng: fastrand::Rng,
    living: Vec<Living>,
    removed: Vec<String>,
    names: usize,
    has_plain_addresses: bool,
    told: Vec<String>,
}

impl History {
    fn name(&mut self) -> String {
        self.names += 1;
        // Ids are taken in order, so a new one must be able to come first.
        format!("{}{}", self.rng.lowercase(), self.names)
    }

    fn write(&mut self, unit: &Living) {
        let key = unit.wrong_key.as_ref().unwrap_or(&unit.key);
        let folder = format!("live/{}", unit.folder);
        write_stack(&self.repo, &unit.folder, key, &unit.thing);
        self.repo.write(
            &format!("{folder}/terraform.tfvars"),
            format!("size = {}\n", self.rng.u8(..2)),
        );
        // A shared key that shows in the code is refused by `check`, and nothing would run.
        if self.has_plain_addresses && unit.wrong_key.is_none() {
            let path = self.repo.beside(&format!("state/{key}.tfstate"));
            self.repo.write(
                &format!("{folder}/backend.tf"),
                LOCAL.replace("{}", &format!("{{ path = {path:?} }}")),
            );
        }
    }

    fn add(&mut self, wrong_key: Option<String>) {
        let unit = Living {
            thing: self.name(),
            folder: self.name(),
            key: self.name(),
            wrong_key,
        };
        self.write(&unit);
        self.living.push(unit);
    }

    /// Does one thing to a unit that is applied and in order.
    fn change(&mut self, position: usize) {
        let old = self.living[position].clone();
        let fresh = self.name();
        let is_shadowed = self
            .living
            .iter()
            .any(|other| other.wrong_key.as_ref() == Some(&old.key));
        let mut unit = old.clone();
        let what = [
            "move",
            "rename",
            "re-key",
            "wrong key",
            "copy",
            "copy with its key",
            "remove",
        ][self.rng.usize(..7)];
        self.told.push(format!("{what} {}", old.folder));
        match what {
            "move" => unit.folder = fresh,
            "rename" | "re-key" if !is_shadowed => {
                copy_state(&self.repo, &old.key, &fresh);
                if self.rng.bool() {
                    fs::remove_file(self.repo.beside(&format!("state/{}.tfstate", old.key)))
                        .unwrap();
                }
                unit.folder = if what == "rename" {
                    fresh.clone()
                } else {
                    unit.folder
                };
                unit.key = fresh;
            }
            "wrong key" => unit.wrong_key = Some(fresh),
            "copy" => self.add(None),
            "copy with its key" => self.add(Some(old.key.clone())),
            "remove" if !is_shadowed && self.living.len() > 2 => {
                self.repo.remove(&format!("live/{}", old.folder));
                self.removed.push(self.living.remove(position).thing);
                return;
            }
            _ => {}
        }
        self.repo.remove(&format!("live/{}", old.folder));
        self.write(&unit);
        self.living[position] = unit;
    }

    fn mend(&mut self, is_sure: bool) {
        for position in 0..self.living.len() {
            if self.living[position].wrong_key.is_some() && (is_sure || self.rng.bool()) {
                self.living[position].wrong_key = None;
                self.write(&self.living[position].clone());
                self.told
                    .push(format!("mend {}", self.living[position].folder));
            }
        }
    }

    fn apply(&mut self) -> i32 {
        self.repo.commit();
        let ran = self.repo.run(DESTROY);
        self.told.push(ran.stderr);
        let made = self.repo.events("made");
        let destroyed = self.repo.events("destroyed");
        let story = self.told.join("\n");
        assert!(
            ran.code < 2 && made.windows(2).all(|pair| pair[0] != pair[1]),
            "made {made:?} in:\n{story}"
        );
        assert!(
            destroyed.iter().all(|thing| self.removed.contains(thing)),
            "destroyed {destroyed:?} in:\n{story}"
        );
        ran.code
    }
}

#[test]
fn at_random_no_living_unit_loses_a_resource_or_gains_a_second_copy() {
    for seed in 0..crate::support::seeds(2) {
        let mut history = History {
            repo: stacks(&[]),
            rng: fastrand::Rng::with_seed(seed),
            living: Vec::new(),
            removed: Vec::new(),
            names: 0,
            has_plain_addresses: seed % 2 == 1,
            told: vec![format!("seed {seed}")],
        };
        // All units have the same code, so each new one would be held as a rename of one that is removed.
        history
            .repo
            .append("fleetrun.yaml", "from_scratch: ['*']\n");
        for _ in 0..3 {
            history.add(None);
        }
        assert_eq!(history.apply(), 0);
        for _ in 0..7 {
            let made = history.repo.events("made");
            let sound = history
                .living
                .iter()
                .filter(|unit| unit.wrong_key.is_none() && made.contains(&unit.thing));
            let mut things: Vec<_> = sound.map(|unit| unit.thing.clone()).collect();
            history.mend(false);
            // One change each: a new name and an empty state at once are a removal and an addition.
            history.rng.shuffle(&mut things);
            for thing in things.iter().take(history.rng.usize(1..4)) {
                let position = history
                    .living
                    .iter()
                    .position(|unit| unit.thing == *thing)
                    .unwrap();
                history.change(position);
            }
            history.apply();
        }
        history.mend(true);
        assert_eq!(history.apply(), 0, "{}", history.told.join("\n"));
        history.removed.sort();
        assert_eq!(
            history.repo.events("destroyed"),
            history.removed,
            "{}",
            history.told.join("\n")
        );
        assert_eq!(
            history.repo.events("made").len(),
            history.living.len() + history.removed.len()
        );
    }
}

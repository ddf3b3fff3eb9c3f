//! Plans with the real tools, and their summary.

use std::time::Instant;

use itertools::Itertools;

use crate::{
    repositories,
    support::{Pull, Ran, Repo, assert_has, assert_lacks, runner::ACTION},
    table::{beside, growth, measure, peer, row_without_memory},
};

/// The bare tool is given the very variables and backends that fleetrun works out.
pub fn without_a_provider() {
    let repo = repositories::clusters(40);
    repo.run("apply --yes").exits(0);
    // The tool is run with `-chdir=…/.fleetrun/work/UNIT/ROOT`, where ROOT is the root's path in the checkout.
    let keep = r#"folder=${2#*/.fleetrun/work/}; unit=${folder%%/*}
for word; do case $word in -backend-config=*) name=backend ;; -var-file=*) name=variables ;; *) continue ;; esac
cp "${word#*=}" "$HOME/$name-$unit.json"; done
test "$3" != plan || echo "${folder#"$unit"} $unit" >>"$HOME/units"; exec "$@""#;
    repo.script("../keep", keep);
    repo.write(
        "../keeping.yaml",
        repo.read("fleetrun.yaml") + "wrapper: [../keep]\n",
    );
    repo.replace("clusters/_defaults.yaml", "1.30", "1.31");
    repo.run("--config ../keeping.yaml plan --all").exits(0);
    let planned = repo.run("plan --all --format json").exits(0);
    assert_eq!(
        [
            planned.with("status", "changes").len(),
            repo.read("../home/units").lines().count()
        ],
        [40, 81]
    );

    let bare = r#"export TF_DATA_DIR=$HOME/data-$2 TF_IN_AUTOMATION=1 CHECKPOINT_DISABLE=1; cd "$1"; set -e
variables=$HOME/variables-$2.json; test -e "$variables" || variables=
tofu init -input=false -reconfigure -backend-config="$HOME/backend-$2.json"
tofu plan -input=false -out="$HOME/plan-$2" ${variables:+-var-file=$variables}
tofu show -json "$HOME/plan-$2""#;
    repo.script("../bare", bare);
    let [theirs, ours] = measure(
        5,
        [
            (&repo, "xargs -P 4 -L 1 ../bare <$HOME/units"),
            (&repo, "$FLEETRUN plan --all --jobs 4"),
        ],
    );
    peer("bare `tofu`, 81 units", theirs);
    beside("`plan`, those 40 clusters", ours, "bare", theirs, 1.1);
}

pub fn terragrunt() {
    beside_run_all(&repositories::terragrunt(10), "20 units", 1.1);
    let mut repo = repositories::terragrunt(10);
    repositories::load_azurerm(
        &mut repo,
        &["tf/shared/modules/dns", "tf/shared/modules/talos"],
    );
    beside_run_all(&repo, "20 units with azurerm", 0.9);
}

fn beside_run_all(repo: &Repo, units: &str, goal: f64) {
    repo.run("apply --yes").exits(0);
    repo.replace("tf/shared/modules/dns/main.tf", "300", "60");
    assert_eq!(
        repo.run("plan --all --format json")
            .exits(0)
            .with("status", "changes")
            .len(),
        10
    );
    let all = "cd tf/deployment; terragrunt run --all --non-interactive --parallelism 4 --out-dir $HOME/plans --json-out-dir $HOME/json -- plan";
    measure(1, [(repo, all)]);
    assert_has(
        &repo.read("../home/json/prod/c01-dns/tfplan.json"),
        &["\"update\""],
    );
    let [theirs, ours] = measure(3, [(repo, all), (repo, "$FLEETRUN plan --all --jobs 4")]);
    peer(&format!("`terragrunt run --all`, {units}"), theirs);
    beside("`plan`, those units", ours, "`run --all`", theirs, goal);
}

/// Both sides start as from a fresh checkout.
pub fn with_azurerm() {
    let repo = repositories::loading_azurerm(20);
    repo.run("apply --yes").exits(0);
    let bare = r#"export TF_DATA_DIR=$HOME/data/$1 TF_IN_AUTOMATION=1 CHECKPOINT_DISABLE=1; set -e
release=$(cut -d' ' -f2 c/_defaults.yaml); cd tf
tofu init -input=false -backend-config="path=$FLEET_STATE/$1"
tofu plan -input=false -var="release=$release" -out="$TF_DATA_DIR/plan"
tofu show -json "$TF_DATA_DIR/plan""#;
    repo.script("../bare", bare);
    let theirs = "rm -rf $HOME/data; ls c | grep -v yaml | xargs -P 4 -L 1 ../bare";
    let ours = "rm -rf .fleetrun; $FLEETRUN plan --all --jobs 4";
    for (release, status, kind, goal) in [
        (1, "changes", "all with changes", 0.65),
        (0, "no-changes", "no changes", 0.40),
    ] {
        repo.write("c/_defaults.yaml", format!("release: {release}\n"));
        repo.commit();
        assert_eq!(
            repo.run("plan --all --format json")
                .exits(0)
                .with("status", status)
                .len(),
            20
        );
        let [theirs, ours] = measure(3, [(&repo, theirs), (&repo, ours)]);
        peer(
            &format!("bare `tofu`, 20 clusters with azurerm, {kind}"),
            theirs,
        );
        beside("`plan`, those clusters", ours, "bare", theirs, goal);
    }
}

/// Each time is that of all the workflow's jobs, one after another, with their checkouts.
pub fn second_push() {
    let repo = repositories::clusters(200);
    repo.append("fleetrun.yaml", &format!("github: {{action: {ACTION}}}\n"));
    repo.run("workflows").exits(0);
    repo.run("apply --yes").exits(0);
    let pull = Pull::open(repo);
    let push = |run: u64| {
        let head = pull.push();
        let start = Instant::now();
        (
            pull.run_the_workflow(run, head, "topic"),
            start.elapsed().as_secs_f64(),
        )
    };
    pull.repo.replace("clusters/_defaults.yaml", "1.30", "1.31");
    let (_, first) = push(1);
    assert_has(&pull.github.only_comment(), &["200 units change"]);
    let change_one = |run: u64| {
        let file = format!("clusters/prod/region000/aks-prod-0{run}/cluster.yaml");
        pull.repo.append(&file, "kubernetes: {version: '1.30.9'}\n");
        let (log, seconds) = push(run);
        assert_has(&log, &["1 unit changes", "1.30.9"]);
        assert_lacks(&log, &["1.31"]);
        assert_has(
            &pull.github.only_comment(),
            &["200 units change", "1.30.9", "Not planned again"],
        );
        seconds
    };
    let second = (2..7)
        .map(change_one)
        .sorted_by(f64::total_cmp)
        .nth(2)
        .unwrap();
    let percent = second / first * 100.0;
    let result = format!("{percent:.1}% of the first, which took {first:.0} s");
    row_without_memory(
        "a second push, to 1 of a pull request's 200 clusters",
        second,
        result,
        "under 5%",
        percent < 5.0,
    );
}

pub fn summarize() {
    let [small, large] = [100, 1_000].map(repositories::plans);
    let line = "$FLEETRUN summarize *.json";
    let output = large
        .command("sh")
        .args(["-c", line])
        .env("FLEETRUN", env!("CARGO_BIN_EXE_fleetrun"))
        .output()
        .unwrap();
    assert_has(
        &Ran::from(output).exits(0).stdout,
        &["1000 units change (300000 to update)"],
    );
    let [small, large] = measure(3, [(&small, line), (&large, line)]);
    growth(
        "`summarize`, 1,000 plans of 300 changes",
        large,
        "100 plans",
        small,
    );
}

//! A month of merges, with one `apply` a day. libfaketime moves the clock.

use std::{collections::BTreeMap, fs, time::Instant};

use crate::{repositories, table::row_without_memory};

const CLUSTERS: usize = 100;
const DAYS: usize = 30;
const COMMITS_A_DAY: usize = 4;
const MOST_DAYS_BEHIND: usize = 12;

pub fn replay() {
    let mut repo = repositories::scripted(CLUSTERS);
    repo.run("apply --yes").exits(0);
    repo.replace("fleetrun.yaml", "name: dev,", "name: dev, bake: 12h,");
    repo.replace(
        "fleetrun.yaml",
        "name: staging,",
        "name: staging, bake: 36h,",
    );
    repo.replace(
        "fleetrun.yaml",
        "name: prod",
        "name: prod, batches: [1, 10%, 100%]",
    );
    repo.commit();
    let library = format!(
        "/usr/lib/{}-linux-gnu/faketime/libfaketime.so.1",
        std::env::consts::ARCH
    );
    assert!(fs::exists(&library).unwrap(), "install libfaketime");
    repo.set("LD_PRELOAD", library);
    repo.set("FAKETIME_DONT_FAKE_MONOTONIC", 1);

    let mut rng = fastrand::Rng::with_seed(1);
    // Releases only rise. For each cluster, those that main has wanted it to run, each with its day.
    let mut wanted: Vec<BTreeMap<usize, usize>> = vec![BTreeMap::new(); CLUSTERS];
    let mut is_pinned = [false; CLUSTERS];
    let mut most_behind = 0;
    let mut seconds = 0.0;
    for day in 1..=DAYS + MOST_DAYS_BEHIND {
        for release in (day * COMMITS_A_DAY..(day + 1) * COMMITS_A_DAY).filter(|_| day <= DAYS) {
            if release % 8 == 0 {
                repo.write("c/_defaults.yaml", format!("release: {release}\n"));
                repo.commit();
                for cluster in (0..CLUSTERS).filter(|cluster| !is_pinned[*cluster]) {
                    wanted[cluster].insert(release, day);
                }
            } else {
                // Pins are kept to prod, so that the earlier waves still try each release.
                let cluster = rng.usize(..CLUSTERS / 10) * 10 + rng.usize(2..6);
                repositories::pin_release(&repo, cluster, release);
                is_pinned[cluster] = true;
                wanted[cluster].insert(release, day);
            }
        }
        repo.set("FAKETIME", format!("+{day}d"));
        let start = Instant::now();
        let ran = repo.run("apply --yes");
        seconds += start.elapsed().as_secs_f64();
        for (cluster, releases) in wanted.iter().enumerate() {
            let runs: usize = repo
                .read(&format!("../state/c{cluster:04}"))
                .trim()
                .parse()
                .unwrap();
            if let Some((_, since)) = releases.range(runs + 1..).next() {
                most_behind = most_behind.max(day - since + 1);
                assert!(
                    day < DAYS + MOST_DAYS_BEHIND,
                    "c{cluster:04} ends behind: {}",
                    ran.all()
                );
            }
        }
    }
    let work = format!(
        "a month of {} merges to {CLUSTERS} clusters, all of its applies",
        DAYS * COMMITS_A_DAY
    );
    let goal = format!("at most {MOST_DAYS_BEHIND} days");
    row_without_memory(
        &work,
        seconds,
        format!("no cluster is over {most_behind} days behind"),
        &goal,
        most_behind <= MOST_DAYS_BEHIND,
    );
}

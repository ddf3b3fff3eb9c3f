pub mod actions;
mod expressions;
pub mod github;
mod promotion;
mod pull;
mod repo;
pub mod runner;
mod snapshot;
pub mod team;
mod terminal;
pub mod things;

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

pub use pull::Pull;
pub use repo::{Ran, Repo, copy_folder, fixture};
pub use snapshot::Snapshot;

/// PATH, with the tools that scripts/tools installed.
pub fn path() -> String {
    format!(
        "{}/target/tools/bin:{}",
        env!("CARGO_MANIFEST_DIR"),
        std::env::var("PATH").unwrap()
    )
}

pub fn tool(name: &str) -> PathBuf {
    let found = std::env::split_paths(&path())
        .map(|folder| folder.join(name))
        .find(|file| file.exists());
    found.unwrap_or_else(|| panic!("{name} is not installed: run scripts/test, which installs it"))
}

/// How many random stories a test tells. `SEEDS=100` asks for more.
pub fn seeds(by_default: u64) -> u64 {
    std::env::var("SEEDS").map_or(by_default, |seeds| seeds.parse().unwrap())
}

/// As the tools name it.
pub fn platform() -> String {
    let arch = if cfg!(target_arch = "x86_64") {
        "amd64"
    } else {
        "arm64"
    };
    format!("{}_{arch}", std::env::consts::OS.replace("macos", "darwin"))
}

/// The deadline only keeps a broken test from hanging.
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(
            start.elapsed() < Duration::from_secs(120),
            "gave up waiting until {what}"
        );
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "expected {part:?} in:\n{text}");
    }
}

#[track_caller]
pub fn assert_lacks(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(!text.contains(part), "did not expect {part:?} in:\n{text}");
    }
}

/// The entries of a job output that holds a matrix.
pub fn matrix_entries(output: &str) -> Vec<serde_json::Value> {
    serde_json::from_str(&serde_json::from_str::<String>(output).unwrap()).unwrap()
}

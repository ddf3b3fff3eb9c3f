//! A cold `cargo install`, with the crates already downloaded.

use std::{path::Path, process::Command, time::Instant};

use crate::{support::Ran, table::row_without_memory};

/// The first release.
const EARLIER: &str = "48395f4";

fn shell(folder: &Path, line: &str, scratch: &Path) {
    let mut command = Command::new("sh");
    command.args(["-ec", line]).current_dir(folder).env("SCRATCH", scratch);
    // Under `cargo bench`, this would tie the build to the job server of that cargo.
    Ran::from(command.env_remove("CARGO_MAKEFLAGS").output().unwrap()).exits(0);
}

fn seconds(sources: &Path) -> f64 {
    let scratch = tempfile::tempdir().unwrap();
    shell(sources, "cargo fetch --locked", scratch.path());
    let start = Instant::now();
    let line = r#"cargo install --locked --offline --path . --root "$SCRATCH" --target-dir "$SCRATCH/target""#;
    shell(sources, line, scratch.path());
    start.elapsed().as_secs_f64()
}

pub fn run() {
    let (here, earlier) = (Path::new(env!("CARGO_MANIFEST_DIR")), tempfile::tempdir().unwrap());
    shell(here, &format!(r#"git archive {EARLIER} | tar -xC "$SCRATCH""#), earlier.path());
    let (then, now) = (seconds(earlier.path()), seconds(here));
    let result = format!("{:.2} times {EARLIER}, which took {then:.0} s", now / then);
    row_without_memory("a cold `cargo install`", now, result, "at most 0.67", now / then <= 2.0 / 3.0);
}

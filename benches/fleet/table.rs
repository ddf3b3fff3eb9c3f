//! Times commands, and prints the rows of the table.

use std::{
    process::{Command, Stdio},
    time::Instant,
};

use itertools::Itertools;

use crate::support::{Ran, Repo};

#[derive(Clone, Copy)]
pub struct Cost {
    pub seconds: f64,
    /// Of the command and all that it starts.
    pub processor_seconds: f64,
    pub mebibytes: f64,
}

/// The median of `runs` for each line of shell. The lines take turns, so that a busy spell slows all alike.
pub fn measure<const N: usize>(runs: usize, lines: [(&Repo, &str); N]) -> [Cost; N] {
    let once = |(repo, line): (&Repo, &str)| {
        let file = repo.beside("memory");
        let start = Instant::now();
        let mut command: Command = repo.command("/usr/bin/time");
        command
            .args(["-f", "%M %U %S", "-o"])
            .arg(&file)
            .args(["sh", "-ec", line])
            .env("FLEETRUN", env!("CARGO_BIN_EXE_fleetrun"));
        Ran::from(command.stdout(Stdio::null()).output().unwrap()).exits(0);
        let seconds = start.elapsed().as_secs_f64();
        let used = std::fs::read_to_string(file).unwrap();
        let [kibibytes, user, system] = used
            .split_whitespace()
            .map(|number| number.parse::<f64>().unwrap())
            .collect_array()
            .unwrap();
        Cost {
            seconds,
            processor_seconds: user + system,
            mebibytes: kibibytes / 1024.0,
        }
    };
    let rounds = (0..runs).map(|_| lines.map(once)).collect_vec();
    std::array::from_fn(|at| {
        rounds
            .iter()
            .map(|round| round[at])
            .sorted_by(|a, b| a.seconds.total_cmp(&b.seconds))
            .nth(runs / 2)
            .unwrap()
    })
}

pub fn verdict(holds: bool) -> &'static str {
    if holds { "holds" } else { "MISSED" }
}

pub fn row(work: &str, cost: Cost, result: String, goal: &str, holds: bool) {
    let Cost {
        seconds, mebibytes, ..
    } = cost;
    println!(
        "| {work} | {seconds:.2} s | {mebibytes:.0} MiB | {result} | {goal} | {} |",
        verdict(holds)
    );
}

pub fn row_without_memory(work: &str, seconds: f64, result: String, goal: &str, holds: bool) {
    println!(
        "| {work} | {seconds:.2} s | | {result} | {goal} | {} |",
        verdict(holds)
    );
}

/// For ten times the input of `smaller`.
pub fn growth(work: &str, large: Cost, smaller: &str, small: Cost) {
    let ratio = large.seconds / small.seconds;
    let holds = ratio <= 12.0 && large.mebibytes < 500.0;
    row(
        work,
        large,
        format!("{ratio:.1} times {smaller}"),
        "at most 12, under 500 MiB",
        holds,
    );
}

pub fn peer(work: &str, cost: Cost) {
    println!(
        "| {work} | {:.2} s | {:.0} MiB | | | |",
        cost.seconds, cost.mebibytes
    );
}

/// Two ways to do the same work, where the goal is at `most` so many times theirs.
pub fn beside(work: &str, ours: Cost, name: &str, theirs: Cost, most: f64) {
    let ratio = ours.seconds / theirs.seconds;
    row(
        work,
        ours,
        format!("{ratio:.2} times {name}"),
        &format!("at most {most:.2}"),
        ratio <= most,
    );
}

impl Cost {
    pub fn by_the_processor(self) -> Self {
        Self {
            seconds: self.processor_seconds,
            ..self
        }
    }
}

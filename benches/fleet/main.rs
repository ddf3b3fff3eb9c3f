//! Measures fleetrun beside its peers, and prints each ratio against its goal. Every answer is checked
//! before it is timed. Arguments pick the parts to run. It needs GNU time.

mod ledger;
mod month;
mod plans;
mod repositories;
mod rollout;
mod selection;
#[allow(dead_code, unused_imports)]
#[path = "../../tests/suite/support/mod.rs"]
mod support;
mod table;

use itertools::Itertools;

fn main() {
    let wanted = std::env::args()
        .skip(1)
        .filter(|argument| !argument.starts_with('-'))
        .collect_vec();
    println!("| Work | Time | Memory | Result | Goal | |\n|---|---|---|---|---|---|");
    let parts: [(&str, fn()); 13] = [
        ("selection", selection::ordinary),
        ("accidents", selection::accidents),
        ("plan", plans::without_a_provider),
        ("azurerm", plans::with_azurerm),
        ("terragrunt", plans::terragrunt),
        ("push", plans::second_push),
        ("summarize", plans::summarize),
        ("rollout", rollout::run),
        ("reconcile", ledger::reconcile),
        ("commits", ledger::new_commits),
        ("drift", ledger::applied_at_many_commits),
        ("apply", ledger::applies),
        ("month", month::replay),
    ];
    for (name, part) in parts {
        if wanted.is_empty() || wanted.iter().any(|argument| argument == name) {
            part();
        }
    }
    let bytes = std::fs::metadata(env!("CARGO_BIN_EXE_fleetrun"))
        .unwrap()
        .len();
    println!("\nThe binary is {:.0} MB.", bytes as f64 / 1e6);
}

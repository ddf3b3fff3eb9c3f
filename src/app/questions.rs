//! Asks the person at the terminal to pick some units.

use std::{
    collections::BTreeSet,
    io::{self, IsTerminal},
};

use anyhow::{Context, Result, ensure};

use crate::{model::id::UnitId, repo::config::pattern::wildcard, system::terminal};

/// A unit, a remark on it, and whether it is picked unless the answer says otherwise.
pub type Choice<'a> = (&'a UnitId, &'a str, bool);

pub fn can_be_asked() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

pub fn choose(question: &str, choices: &[Choice<'_>]) -> Result<BTreeSet<UnitId>> {
    terminal::note(question);
    for (position, (id, remark, is_picked)) in choices.iter().enumerate() {
        let mark = if *is_picked { '*' } else { ' ' };
        terminal::note(format!("{mark} {:>3}  {id}  {remark}", position + 1).trim_end());
    }
    loop {
        terminal::note("Give numbers or globs, or `none`. Enter takes those with a star:");
        let answer = io::stdin()
            .lines()
            .next()
            .context("the question got no answer, so nothing was written")??;
        match picked(&answer, choices) {
            Ok(ids) => return Ok(ids),
            Err(error) => terminal::note(&error.to_string()),
        }
    }
}

fn picked(answer: &str, choices: &[Choice<'_>]) -> Result<BTreeSet<UnitId>> {
    let mut ids = BTreeSet::new();
    if answer.trim().is_empty() {
        ids.extend(
            choices
                .iter()
                .filter(|(.., is_picked)| *is_picked)
                .map(|(id, ..)| (*id).clone()),
        );
    }
    for word in answer
        .split([' ', ','])
        .filter(|word| !["", "none"].contains(word))
    {
        let glob = wildcard(word).ok();
        let is_meant = |(id, number): &(&UnitId, usize)| {
            word.parse() == Ok(*number)
                || glob.as_ref().is_some_and(|glob| glob.is_match(id.as_str()))
        };
        let meant: Vec<_> = choices
            .iter()
            .map(|(id, ..)| *id)
            .zip(1..)
            .filter(is_meant)
            .collect();
        ensure!(!meant.is_empty(), "`{word}` is none of those.");
        ids.extend(meant.into_iter().map(|(id, _)| id.clone()));
    }
    Ok(ids)
}

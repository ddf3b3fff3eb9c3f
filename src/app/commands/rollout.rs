//! `fleetrun rollout`, and its commands `pause`, `resume` and `promote`.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use crate::{
    app::{
        Exit, Format,
        driver::recorder::Recorder,
        ledger_location::LedgerLocation,
        new_commits, print_blocks,
        project::{Project, refuse_errors},
        standings,
    },
    formats::v1::json,
    model::{
        id::{CommitNumber, UnitId},
        text::{count, suggest, visible},
    },
    repo::{
        affected::{Selection, filter::Filter},
        check,
        config::Config,
        fleet::Fleet,
    },
    report::{
        self,
        workflows::{self, WorkflowKind},
    },
    rollout::{
        history::Actor,
        ledger::{Command, CommandKind, Ledger, LedgerEvent, TypedCommand, due},
        overview,
    },
    system::{
        clock, secrets,
        store::{branch::Branch, held::HeldStore, shared, sled::Store},
        terminal::{self, print_json},
    },
};

/// Enough for a sentence and a link.
const MAX_REASON_CHARS: usize = 300;

pub fn show(project: &Project, location: &LedgerLocation, format: Format) -> Result<Exit> {
    let mut ledger = location.read(project)?;
    let head = head_of(project, &mut ledger, location)?;
    let decisions = standings::look(&head, &mut ledger);
    let rows = secrets::scrubbed(overview::rows(&head, &ledger, &decisions));
    match format {
        Format::Json => print_json(&json::rollout(&rows)),
        _ => print_blocks(&[report::status::waves(&rows)], format),
    }
    .map(|()| Exit::Success)
}

/// Actions rolls out the newest commit that it has seen, whatever is checked out here.
fn head_of(project: &Project, ledger: &mut Ledger, location: &LedgerLocation) -> Result<Fleet> {
    let commit = ledger.head().and_then(|head| head.commit.clone()).filter(|_| location.branch().is_some());
    let head = project.fleet(commit.map(|commit| project.fetch_commit(&commit)).transpose()?.as_ref())?;
    refuse_errors(check::before_selecting(&head))?;
    new_commits::catch_up(project, ledger, &head).map(|()| head)
}

/// From a terminal, where no run follows the command.
pub fn give_by_hand(project: &Project, location: &LedgerLocation, typed: &TypedCommand, by: &str) -> Result<Exit> {
    location.ensure_it_is_heard(project)?;
    if let Some(branch) = location.branch()
        && typed.kind == CommandKind::Promote
    {
        note_main(project, location, branch)?;
    }
    let exit = give(project, location, typed, by)?;
    if location.branch().is_some() && typed.kind != CommandKind::Pause {
        let workflow = workflows::name(&project.home, WorkflowKind::Apply);
        terminal::note(&format!("To start one now: gh workflow run {workflow}.yml -f apply=true"));
    }
    Ok(exit)
}

/// A hotfix is promoted right after its merge, which no run may have seen yet.
fn note_main(project: &Project, location: &LedgerLocation, ledger_branch: &Branch) -> Result<()> {
    let note = |ledger: &mut Ledger| {
        let branch = head_of(project, ledger, location)?.config.github.branch.clone();
        let Some(tip) = project.repository.remote.tip(&branch)? else { return Ok(()) };
        let head = project.fleet(Some(&project.fetch_commit(&tip)?))?;
        refuse_errors(check::before_selecting(&head))?;
        new_commits::catch_up(project, ledger, &head)
    };
    ledger_branch.update("Note the newest commits", note, |ledger| standings::page(project, ledger), &[]).map(drop)
}

/// A `--reason` as the ledger keeps it.
pub fn reason(typed: &str) -> Result<String> {
    let reason = secrets::scrubbed(typed.split_whitespace().join(" "));
    ensure!(
        (1..=MAX_REASON_CHARS).contains(&reason.chars().count()),
        "the reason is empty, or longer than {MAX_REASON_CHARS} characters\n  fix: say in a few words why, for whoever finds the rollout like this"
    );
    Ok(reason)
}

/// `by` is who gives it.
pub fn give(project: &Project, location: &LedgerLocation, typed: &TypedCommand, by: &str) -> Result<Exit> {
    let reason = typed.reason.as_deref().map(reason).transpose()?;
    let TypedCommand { kind, wave, only, .. } = typed;
    let (wave, only, by, at) = (wave.clone(), only.clone(), by.to_owned(), clock::now());
    let command = Command { kind: *kind, wave, only, reason, by, at, sequence: CommitNumber::NONE };
    let record = |ledger: &mut Ledger| record(project, ledger, command.clone(), location);
    let said = if let Some(branch) = location.branch() {
        let message = format!("{kind:?} {}", typed.wave.as_deref().unwrap_or("every wave"));
        branch.update(&message, record, |ledger| standings::page(project, ledger), &[])?.1.2
    } else {
        let folder = project.make_store_folder()?;
        match Store::open_if_free(&folder)? {
            Some(store) => {
                Recorder::saving_to(&HeldStore::of(store), Actor::default())?.update("Note a command", &[], record)?.2
            }
            None => {
                let mut ledger = location.read(project)?;
                let seen = ledger.head_sequence();
                let (command, units, said) = record(&mut ledger)?;
                ensure!(
                    command.sequence == seen,
                    "another fleetrun is running, and has not seen your newest change\n  fix: wait for it to finish, or interrupt it, and promote again"
                );
                shared::post(&folder, &command, &units).map(|()| said)?
            }
        }
    };
    terminal::print(&visible(&said)).map(|()| Exit::Success)
}

/// Returns the command as it was recorded, the units that it promotes, and what to tell the operator.
fn record(
    project: &Project,
    ledger: &mut Ledger,
    mut command: Command,
    location: &LedgerLocation,
) -> Result<(Command, Vec<UnitId>, String)> {
    let which = command.wave.as_ref().map_or("every wave".to_owned(), |wave| format!("wave {wave}"));
    let next = if location.branch().is_some() { "The next run of the apply workflow" } else { "The next apply" };
    let (units, said) = match command.kind {
        CommandKind::Promote => {
            let head = head_of(project, ledger, location)?;
            let units = to_promote(&head, ledger, &command)?;
            let is_gone = |wave: &str| head.config.position_of(wave).is_none();
            let said = match (units.len(), ledger.pause_of(command.wave.as_deref().unwrap_or_default(), is_gone)) {
                (0, _) => format!("Nothing is due in {which}, so nothing was promoted."),
                (units, Some(_)) => {
                    format!("Promoted {} in {which}. It is paused, so resume it too.", count(units, "unit"))
                }
                (units, None) => format!(
                    "Promoted {} in {which}. {next} waits for no earlier wave, bake, soak or window.",
                    count(units, "unit")
                ),
            };
            (units, said)
        }
        kind => {
            // Pausing everything must work even while the config is broken.
            // And a wave that was renamed while it was paused can be resumed by its old name.
            let was_paused = |wave: &&String| ledger.commands.iter().any(|own| own.wave.as_ref() == Some(*wave));
            if let Some(wave) = command.wave.as_ref().filter(|wave| kind == CommandKind::Pause || !was_paused(wave)) {
                let seen = ledger.head().and_then(|head| head.commit.as_ref()).filter(|_| location.branch().is_some());
                let tree = project.tree(seen.map(|commit| project.fetch_commit(commit)).transpose()?.as_ref())?;
                position_of(&*project.config(&tree)?, wave)?;
            }
            let said = match kind {
                CommandKind::Pause => {
                    format!("Paused {which}. Applies that are running will finish, and no more will start.")
                }
                _ => format!("Resumed {which}. {next} goes on with what is due."),
            };
            (Vec::new(), said)
        }
    };
    command.sequence = ledger.head_sequence();
    ledger.record(LedgerEvent::Command(&command, &units), command.at);
    Ok((command, units, said))
}

fn position_of(config: &Config, wave: &str) -> Result<usize> {
    let known = || suggest(wave, config.waves.iter().map(|wave| wave.name.as_str()));
    config.position_of(wave).with_context(|| format!("there is no wave `{wave}`\n  fix: {}", known()))
}

fn to_promote(head: &Fleet, ledger: &mut Ledger, command: &Command) -> Result<Vec<UnitId>> {
    let position = position_of(&head.config, command.wave.as_deref().unwrap_or_default())?;
    ledger.record(LedgerEvent::Step { head, requested: &Selection::new() }, command.at);
    let filter = Filter::new(&command.only)?.checked(head.units.keys().chain(ledger.units.keys()))?;
    Ok(due::to_promote(head, ledger, position, command.at).into_iter().filter(|id| filter.takes(id)).collect())
}

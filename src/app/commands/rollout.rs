//! `fleetrun rollout`, and how its commands reach the ledger.

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::steer::{Steering, position_of};
use crate::{
    app::{
        Exit, Format,
        ledger_location::LedgerLocation,
        new_commits,
        open_ledger::OpenLedger,
        print_blocks,
        project::{Project, refuse_errors},
        standings,
    },
    formats::v1::json,
    model::{
        id::{CommitId, CommitNumber, UnitId},
        text::visible,
    },
    repo::{check, fleet::Fleet},
    report::{
        self,
        document::{Block, words},
        workflows::{self, WorkflowKind},
    },
    rollout::{
        changes,
        forecast::Forecast,
        history::Actor,
        ledger::{Command, CommandKind, Event, Ledger, TypedCommand},
        overview, reconcile, steering,
    },
    system::{
        clock, secrets,
        store::{held::HeldStore, shared, sled::Store},
        terminal::{self, print_json},
    },
};

/// Enough for a sentence and a link.
const MAX_REASON_CHARS: usize = 300;

pub fn show(project: &Project, location: &LedgerLocation, format: Format) -> Result<Exit> {
    let mut ledger = location.read(project)?;
    let (head, _) = head_of(project, &mut ledger, location)?;
    let decisions = standings::look(&head, &mut ledger);
    let rows = secrets::scrubbed(overview::rows(&head, &ledger, &decisions));
    let mut changes = changes::under_way(&head, &ledger);
    if !changes.is_empty() {
        let forecast = Forecast::of(&head, &ledger, clock::now());
        for change in &mut changes {
            forecast.date(change);
        }
    }
    secrets::scrub(&mut changes);
    if format == Format::Json {
        print_json(&json::rollout(&rows, &changes))?;
        return Ok(Exit::Success);
    }
    let mut blocks = vec![report::status::waves(&rows)];
    if !changes.is_empty() {
        blocks.push(Block::Heading(words("Changes under way")));
        blocks.push(report::status::changes(&head.config, &changes));
    }
    print_blocks(&blocks, format)?;
    Ok(Exit::Success)
}

/// Actions rolls out the newest commit that it has seen, whatever is checked out here. `ledger` is a copy, and the
/// events that bring it up to that commit are returned too.
fn head_of(
    project: &Project,
    ledger: &mut Ledger,
    location: &LedgerLocation,
) -> Result<(Fleet, Vec<Event>)> {
    let head = project.fleet(commit_on_origin(project, ledger, location)?.as_ref())?;
    refuse_errors(check::before_selecting(&head))?;
    let events = new_commits::catch_up(project, ledger, &head)?;
    Ok((head, events))
}

/// Fetches the head of origin's ledger. `None` for a checkout's ledger, which follows the working tree.
fn commit_on_origin(
    project: &Project,
    ledger: &Ledger,
    location: &LedgerLocation,
) -> Result<Option<CommitId>> {
    if location.branch().is_some()
        && let Some(head) = ledger.head()
        && let Some(commit) = &head.commit
    {
        return Ok(Some(project.fetch_commit(commit)?));
    }
    Ok(None)
}

/// Gives a command from a terminal, where no run follows the command.
pub fn give_by_hand(
    project: &Project,
    location: &LedgerLocation,
    typed: &TypedCommand,
    by: &str,
) -> Result<Exit> {
    location.ensure_it_is_heard(project)?;
    if location.branch().is_some() && (typed.kind == CommandKind::Promote || typed.change.is_some())
    {
        note_main(project, location)?;
    }
    let exit = give(project, location, typed, by)?;
    if location.branch().is_some() && typed.kind != CommandKind::Pause {
        let workflow = workflows::name(&project.home, WorkflowKind::Apply);
        terminal::note(&format!(
            "No run starts by itself. Start one with: gh workflow run {workflow}.yml -f apply=true\nIf Actions is down: fleetrun apply --reason TEXT"
        ));
    }
    Ok(exit)
}

/// A hotfix is promoted right after its merge, which no run may have seen yet.
pub fn note_main(project: &Project, location: &LedgerLocation) -> Result<()> {
    OpenLedger::open(project, location)?
        .recorder(Actor::default())?
        .append("Note the newest commits", |ledger| {
            let mut ledger = ledger.clone();
            let (seen, mut events) = head_of(project, &mut ledger, location)?;
            if let Some(tip) = project.repository.remote.tip(&seen.config.github.branch)? {
                let head = project.fleet(Some(&project.fetch_commit(&tip)?))?;
                refuse_errors(check::before_selecting(&head))?;
                events.extend(new_commits::catch_up(project, &mut ledger, &head)?);
            }
            Ok(events)
        })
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

/// `by` is who gives the command.
pub fn give(
    project: &Project,
    location: &LedgerLocation,
    typed: &TypedCommand,
    by: &str,
) -> Result<Exit> {
    let reason = typed.reason.as_deref().map(reason).transpose()?;
    let TypedCommand {
        kind, wave, only, ..
    } = typed;
    let command = Command {
        kind: *kind,
        wave: wave.clone(),
        change: None,
        only: only.clone(),
        reason,
        by: by.to_owned(),
        at: clock::now(),
        head: CommitNumber::NONE,
    };
    let open = match location.branch() {
        Some(_) => Some(OpenLedger::open(project, location)?),
        None => Store::open_if_free(&project.make_store_folder()?)?
            .map(|store| OpenLedger::Store(Box::new(HeldStore::of(store)))),
    };
    let mut said = String::new();
    if let Some(open) = open {
        let about = wave.as_ref().or(typed.change.as_ref());
        let what = format!("{kind:?} {}", about.map_or("every wave", String::as_str));
        open.recorder(Actor::default())?.append(&what, |ledger| {
            let given = GivenCommand::to(project, location, ledger, command.clone(), typed)?;
            said = given.said;
            Ok([
                given.catching_up,
                vec![Event::Command(given.command, given.promoted)],
            ]
            .concat())
        })?;
    } else {
        let ledger = location.read(project)?;
        let given = GivenCommand::to(project, location, &ledger, command, typed)?;
        ensure!(
            given.command.head == ledger.head_number(),
            "another fleetrun is running, and has not seen your newest change\n  fix: wait for it to finish, or interrupt it, and give the command again"
        );
        shared::post(&project.store_folder(), &given.command, &given.promoted)?;
        said = given.said;
    }
    terminal::print(&said.lines().map(visible).join("\n"))?;
    Ok(Exit::Success)
}

/// A command, as it is to be recorded.
struct GivenCommand {
    command: Command,
    promoted: Vec<UnitId>,
    /// The events that go before the command, so that the command covers the newest commit.
    catching_up: Vec<Event>,
    /// What to tell the operator.
    said: String,
}

impl GivenCommand {
    fn to(
        project: &Project,
        location: &LedgerLocation,
        ledger: &Ledger,
        command: Command,
        typed: &TypedCommand,
    ) -> Result<Self> {
        let which = command
            .wave
            .as_ref()
            .map_or("every wave".to_owned(), |wave| format!("wave {wave}"));
        let next = if location.branch().is_some() {
            "The next run of the apply workflow"
        } else {
            "The next apply"
        };
        if command.kind == CommandKind::Promote || typed.change.is_some() {
            let mut ledger = ledger.clone();
            let (head, mut catching_up) = head_of(project, &mut ledger, location)?;
            let upkeep = reconcile::upkeep(&head, &ledger, command.at);
            ledger.record_all(&upkeep, command.at);
            catching_up.extend(upkeep);
            let find = |text: &String| {
                steering::find_change(&ledger, text, project.repository.commit(text).ok().as_ref())
            };
            let change = typed.change.as_ref().map(find).transpose()?;
            let command = Command {
                change,
                head: ledger.head_number(),
                ..command
            };
            let steering = Steering {
                project,
                head: &head,
                ledger: &ledger,
                command: &command,
                next,
            };
            let (promoted, said) = steering.check()?;
            return Ok(Self {
                command,
                promoted,
                catching_up,
                said,
            });
        }
        // Pausing everything must work even while the config is broken.
        // And a wave that was renamed while it was paused can be resumed by its old name.
        let is_a_pause = command.kind == CommandKind::Pause;
        let was_paused = |wave: &String| {
            ledger
                .commands
                .iter()
                .any(|earlier| earlier.wave.as_ref() == Some(wave))
        };
        if let Some(wave) = &command.wave
            && (is_a_pause || !was_paused(wave))
        {
            let tree = project.tree(commit_on_origin(project, ledger, location)?.as_ref())?;
            position_of(&*project.config(&tree)?, wave)?;
        }
        let said = if is_a_pause {
            format!("Paused {which}. Applies that are running will finish, and no more will start.")
        } else {
            format!("Resumed {which}. {next} goes on with what is due.")
        };
        Ok(Self {
            command: Command {
                head: ledger.head_number(),
                ..command
            },
            promoted: Vec::new(),
            catching_up: Vec::new(),
            said,
        })
    }
}

//! An apply from a laptop, on the ledger's branch.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;

use super::apply::{self, Flags};
use crate::{
    app::{
        Exit, Format,
        checkout::Checkout,
        driver::{Driver, recorder::Recorder},
        ledger_location::LedgerLocation,
        new_commits,
        open_ledger::OpenLedger,
        project::Project,
    },
    model::text::some_of,
    repo::fleet::Fleet,
    report::workflows::{self, WorkflowKind},
    rollout::{
        changes,
        history::Actor,
        ledger::{Event, Holder, Ledger, Reservation, due},
        reconcile,
        run::takeover,
    },
    system::{clock, outside_files, store::shared, terminal},
    worker::RunOptions,
};

/// How long an interrupted tool may take to save its state.
const GRACE: Duration = Duration::from_secs(15 * 60);

pub async fn run(
    project: &Project,
    location: &LedgerLocation,
    flags: &Flags,
    mut options: RunOptions,
    actor: Actor,
    format: Format,
) -> Result<Exit> {
    flags.ensure_it_can_be_confirmed()?;
    ensure!(
        actor.reason.is_some(),
        "this fleet's ledger is on origin, and an apply from here passes over its reviews and approvals\n  fix: merge the change instead; or say why with --reason"
    );
    ensure!(
        flags.choice.base.is_none(),
        "the ledger on origin says what is due\n  fix: leave out --base"
    );
    let commit = project.repository.commit("HEAD")?;
    let checkout = Checkout::of_commit(project, &commit, &options)?;
    let open = OpenLedger::open(project, location)?;
    ensure_is_main(project, location, &checkout.fleet, &open.read()?)?;
    ensure_has_no_other_code(project, &checkout.fleet)?;
    ensure_nothing_is_left_behind(project, &checkout.fleet, &open.read()?)?;
    // Nobody can ask a laptop whether it is still running, so it promises when it will have stopped.
    let most = Duration::from_secs(60 * checkout.fleet.config.github.apply_timeout_minutes as u64);
    let latest = Instant::now() + most;
    let deadline = options.deadline.map_or(latest, |asked| asked.min(latest));
    options.deadline = Some(deadline);
    let worker = project.worker(&checkout.fleet, &options)?;
    let until = clock::now().plus(deadline.saturating_duration_since(Instant::now()) + GRACE);
    let holder = Holder::Laptop(actor.name.clone().unwrap_or_default(), until);
    let recorder = open.recorder(actor)?;
    begin(project, location, &checkout, flags, &recorder)?;
    let driver = Driver::new(project, &worker, recorder, open.key(&options));
    let exit =
        apply::apply_and_report(&checkout, driver, &open, flags, &options, holder, format).await?;
    if !due::units(&checkout.fleet, &open.read()?, |_| true).is_empty() {
        let workflow = workflows::name(&project.home, WorkflowKind::Apply);
        terminal::note(&format!(
            "More is due. For Actions to go on with it: gh workflow run {workflow}.yml -f apply=true"
        ));
    }
    Ok(exit)
}

/// Only main is applied, as the next run in Actions would take any other change back.
fn ensure_is_main(
    project: &Project,
    location: &LedgerLocation,
    fleet: &Fleet,
    ledger: &Ledger,
) -> Result<()> {
    let repository = &project.repository;
    let branch = &fleet.config.github.branch;
    let fix = "for a change that cannot be merged, use `fleetrun exec UNIT -- apply`";
    ensure!(
        repository.clean_head()?.is_some(),
        "only what is on {branch} is applied, and this checkout has edits\n  fix: commit and push them, or stash them; {fix}"
    );
    let commit = repository.commit("HEAD")?;
    if let LedgerLocation::LastCopy(_) = location {
        // Nothing can be pushed now, so a commit on top of all that is known of the branch must do.
        let fetched = repository
            .commit(&format!("refs/remotes/origin/{branch}"))
            .ok();
        for known in fetched
            .iter()
            .chain(ledger.head().and_then(|head| head.commit.as_ref()))
        {
            ensure!(
                *known == commit || repository.descends(&commit, known),
                "only what is on {branch} is applied, and this checkout lacks {}, which was last seen there\n  fix: check that commit out; {fix}",
                known.short()
            );
        }
        return Ok(());
    }
    let tip = repository
        .remote
        .tip(branch)?
        .with_context(|| format!("origin has no branch {branch}"))?;
    ensure!(
        tip == commit,
        "only what is on {branch} is applied, and origin has that at {}, not {}\n  fix: pull it, or push to it; {fix}",
        tip.short(),
        commit.short()
    );
    Ok(())
}

/// A new ledger on origin knows none of this checkout's pauses, aborts and bakes, and would apply all of main at once.
fn ensure_nothing_is_left_behind(
    project: &Project,
    fleet: &Fleet,
    on_origin: &Ledger,
) -> Result<()> {
    if on_origin.head().is_some() || !project.store_folder().exists() {
        return Ok(());
    }
    let local = shared::read(&project.store_folder(), clock::now())?;
    let paused = fleet
        .config
        .waves
        .iter()
        .filter_map(|wave| reconcile::pause(&fleet.config, &local, wave));
    let mut left = paused.map(|pause| pause.to_string()).collect_vec();
    left.extend(
        changes::under_way(fleet, &local)
            .iter()
            .map(|change| format!("{} is under way", change.name)),
    );
    ensure!(
        left.is_empty(),
        "origin has no ledger yet, and a new one would not know what this checkout's does: {}\n  fix: finish that here first, without --remote; `fleetrun rollout` shows it",
        some_of(left.iter().unique(), 5)
    );
    Ok(())
}

/// Refuses code that git ignores, as the ledger would say that main alone was applied.
fn ensure_has_no_other_code(project: &Project, fleet: &Fleet) -> Result<()> {
    let folders = fleet
        .units
        .values()
        .flat_map(|unit| unit.code.sources.iter().chain([&unit.root]))
        .unique();
    let files = folders
        .flat_map(|folder| outside_files::code(project.repository.top(), &fleet.tree, folder))
        .collect_vec();
    ensure!(
        files.is_empty(),
        "the tool would load code that git ignores, and that {} therefore lacks: {}\n  fix: move it away, or commit it",
        fleet.config.github.branch,
        some_of(&files, 10)
    );
    Ok(())
}

fn begin(
    project: &Project,
    location: &LedgerLocation,
    checkout: &Checkout,
    flags: &Flags,
    recorder: &Recorder<'_>,
) -> Result<()> {
    let fleet = &checkout.fleet;
    recorder.append("Begin an apply", |ledger| {
        // A run may have seen a commit that was pushed just now.
        ensure_is_main(project, location, fleet, ledger)?;
        let mut ledger = ledger.clone();
        let mut events = new_commits::catch_up(project, &mut ledger, fleet)?;
        let selection = checkout.select(&flags.choice, &ledger)?;
        let freeing =
            takeover::for_a_laptop(fleet, &ledger, &selection, flags.takes_over, clock::now());
        events.extend(freeing.map_err(|(wave, reservation)| taken(wave, reservation))?);
        if flags.choice.only.is_empty() {
            events.push(Event::Retried);
        }
        Ok(events)
    })
}

fn taken(wave: &str, reservation: &Reservation) -> anyhow::Error {
    let (who, end) = match &reservation.holder {
        Holder::Laptop(by, _) => (
            format!("{by}, with `apply --remote`"),
            "wait for that apply".to_owned(),
        ),
        Holder::Jobs(Some(run)) => (
            format!("run {run}"),
            format!("let it finish, or `gh run cancel {run}`"),
        ),
        Holder::Jobs(None) | Holder::Process => (
            "a run in Actions".to_owned(),
            "let it finish, or cancel it".to_owned(),
        ),
    };
    anyhow!(
        "wave {wave} is taken by {who}\n  fix: {end}; or if you know that it is not applying, pass --take-over"
    )
}

//! An apply from a laptop, on the ledger's branch.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::apply::{self, Flags};
use crate::{
    app::{
        Exit, Format,
        checkout::Checkout,
        driver::{Driver, Guard, recorder::Recorder, rollout::News},
        ledger_location::LedgerLocation,
        new_commits,
        open_ledger::OpenLedger,
        project::Project,
    },
    model::{id::UnitId, outcome::Stop, reason::Reason, text::some_of},
    repo::fleet::Fleet,
    report::workflows::{self, WorkflowKind},
    rollout::{
        history::Actor,
        ledger::{Ledger, LedgerEvent, WaveAssignment, due},
        result::UnitResult,
    },
    system::{clock, outside_files, terminal},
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
    ensure!(flags.choice.base.is_none(), "the ledger on origin says what is due\n  fix: leave out --base");
    let commit = project.repository.commit("HEAD")?;
    let checkout = Checkout::of_commit(project, &commit, &options)?;
    let open = OpenLedger::open(project, location)?;
    ensure_is_main(project, location, &checkout.fleet, &open.read()?)?;
    ensure_has_no_other_code(project, &checkout.fleet)?;
    // Nobody can ask a laptop whether it is still running, so it promises when it will have stopped.
    let most = Duration::from_secs(60 * checkout.fleet.config.github.apply_timeout_minutes as u64);
    let deadline = options.deadline.into_iter().fold(Instant::now() + most, Instant::min);
    options.deadline = Some(deadline);
    let worker = project.worker(&checkout.fleet, &options)?;
    let mut recorder = open.recorder(project, actor)?;
    recorder.assigns_until = Some(clock::now().plus(deadline.saturating_duration_since(Instant::now()) + GRACE));
    begin(project, location, &checkout, flags, &recorder)?;

    let mut driver = Driver::new(project, &worker, recorder, open.key(&options));
    driver.guard = Some(&OnTheBranch);
    let look_for_news = |driver: &Driver<'_>, _| {
        driver.recorder.take_news()?;
        Ok(if driver.recorder.ledger().is_at(driver.worker.head) {
            News::Nothing
        } else {
            News::Stop(Reason::Superseded)
        })
    };
    let exit = apply::apply_and_report(&checkout, driver, flags, &look_for_news, format).await?;
    if !due::units(&checkout.fleet, &open.read()?, |_| true).is_empty() {
        let workflow = workflows::name(&project.home, WorkflowKind::Apply);
        terminal::note(&format!(
            "More is due. For Actions to go on with it: gh workflow run {workflow}.yml -f apply=true"
        ));
    }
    Ok(exit)
}

/// Otherwise the next run in Actions would take the change back.
fn ensure_is_main(project: &Project, location: &LedgerLocation, fleet: &Fleet, ledger: &Ledger) -> Result<()> {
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
        let fetched = repository.commit(&format!("refs/remotes/origin/{branch}")).ok();
        for known in fetched.iter().chain(ledger.head().and_then(|head| head.commit.as_ref())) {
            ensure!(
                *known == commit || repository.descends(&commit, known),
                "only what is on {branch} is applied, and this checkout lacks {}, which was last seen there\n  fix: check that commit out; {fix}",
                known.short()
            );
        }
        return Ok(());
    }
    let tip = repository.remote.tip(branch)?.with_context(|| format!("origin has no branch {branch}"))?;
    ensure!(
        tip == commit,
        "only what is on {branch} is applied, and origin has that at {}, not {}\n  fix: pull it, or push to it; {fix}",
        tip.short(),
        commit.short()
    );
    Ok(())
}

/// The ledger would say that main was applied.
fn ensure_has_no_other_code(project: &Project, fleet: &Fleet) -> Result<()> {
    let folders = fleet.units.values().flat_map(|unit| unit.code.sources.iter().chain([&unit.root])).unique();
    let files =
        folders.flat_map(|folder| outside_files::code(project.repository.top(), &fleet.tree, folder)).collect_vec();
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
    let (fleet, now) = (&checkout.fleet, clock::now());
    recorder.update("Begin an apply", &[], |ledger| {
        // A run may have seen a commit that was pushed just now.
        ensure_is_main(project, location, fleet, ledger)?;
        new_commits::catch_up(project, ledger, fleet)?;
        let selection = checkout.select(&flags.choice, ledger)?;
        let waves =
            selection.keys().map(|id| due::wave_of(fleet, fleet.units.get(id), ledger.get(id))).unique().collect_vec();
        for (wave, own) in
            in_the_way(ledger, |wave| fleet.config.position_of(wave).is_some_and(|own| waves.contains(&own)))
        {
            let has_run_out = own.laptop.as_ref().is_some_and(|laptop| laptop.until < now);
            ensure!(flags.takes_over || has_run_out, "{}", holder(&wave, &own));
            ledger.record(LedgerEvent::Withdrawn(own.id), now);
            ledger.record(LedgerEvent::AssignmentOver(own.id), now);
        }
        if flags.choice.only.is_empty() {
            ledger.record(LedgerEvent::Retried, now);
        }
        Ok(())
    })
}

fn in_the_way(ledger: &Ledger, is_needed: impl Fn(&str) -> bool) -> Vec<(String, WaveAssignment)> {
    ledger.standing().filter(|(wave, _)| is_needed(wave)).map(|(wave, own)| (wave.to_owned(), own.clone())).collect()
}

fn holder(wave: &str, assignment: &WaveAssignment) -> String {
    let (who, end) = match (&assignment.laptop, assignment.run) {
        (Some(laptop), _) => (format!("{}, with `apply --remote`", laptop.by), "wait for that apply".to_owned()),
        (None, Some(run)) => (format!("run {run}"), format!("let it finish, or `gh run cancel {run}`")),
        (None, None) => ("a run in Actions".to_owned(), "let it finish, or cancel it".to_owned()),
    };
    format!("wave {wave} is taken by {who}\n  fix: {end}; or if you know that it is not applying, pass --take-over")
}

struct OnTheBranch;

impl Guard for OnTheBranch {
    fn may_start(&self, driver: &Driver<'_>, _: &UnitId) -> Result<(), Stop> {
        let (ledger, own) = (driver.recorder.ledger(), driver.recorder.attempt().assignment);
        let is_still_ours = ledger.standing().any(|(_, assignment)| assignment.id == own);
        if is_still_ours && ledger.is_at(driver.worker.head) { Ok(()) } else { Err(Stop::Skipped(Reason::Superseded)) }
    }

    fn has_ended(&self, _: &Driver<'_>, _: &UnitResult) {}
}

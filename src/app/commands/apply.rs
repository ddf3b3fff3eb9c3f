//! An apply from a terminal or a script: what it refuses, how it asks, and when it destroys.

use std::collections::BTreeSet;

use anyhow::Result;
use itertools::Itertools;

use crate::{
    app::{past::Past, project::Project, removal::Request},
    model::{
        id::{CommitId, UnitId},
        outcome::{Cause, Outcome, Status},
    },
    repo::{affected::Selection, fleet::Fleet},
    report::Report,
    rollout::{due, record::Ledger, removal},
    system::{terminal, tool::process::Interrupt},
    worker::{Job, Mode, Run},
};

/// `None` if the user declines.
pub async fn run(project: &Project, job: Job<'_>, mut ledger: Ledger, confirmed: bool) -> Result<Option<Vec<Outcome>>> {
    let (fleet, asked) = (job.fleet, job.selection);
    let overtaken = overtaken(project, fleet, &ledger, asked);
    if !overtaken.is_empty() {
        return Ok(Some(overtaken));
    }
    if let Some(base) = job.base.filter(|_| job.allow_destroy) {
        due::presume_applied(base, asked, &mut ledger);
    }
    let mut outcomes = due::frozen(fleet, asked);
    let mut selection = asked.clone();
    selection.retain(|id, _| fleet.units.get(id).is_some_and(|unit| !unit.is_frozen()));
    let drive = async |run: &Run<'_>| match confirmed {
        true => Ok(Some(run.walk(Mode::Apply).await)),
        false => apply_in_rounds(run, &job.setup.tools.interrupt).await,
    };
    let run = Run::new(Job { selection: &selection, ..job.clone() }, ledger);
    let Some(done) = drive(&run).await? else { return Ok(None) };
    let has_trouble = done.iter().any(|outcome| outcome.is_trouble(true));
    outcomes.extend(done);

    // Last, so that nothing which stays still uses what goes.
    let ledger = run.ledger();
    let known = due::removed(fleet, &ledger);
    let past = Past::load(project, &ledger, known.keys());
    let mut removed = removal::moved(fleet, &past.units(), &ledger, job.template_env);
    let is_open = |id: &UnitId, removed: &[Outcome]| removed.iter().all(|outcome| outcome.id != *id);
    // With `--base`, a unit may have been applied from another checkout, and is then only listed.
    let units: BTreeSet<_> = known.keys().filter(|id| asked.contains_key(id) && is_open(id, &removed)).collect();
    if !has_trouble && !units.is_empty() {
        let request = Request { units, has_consent: job.allow_destroy };
        let Some((more, _)) = crate::app::removal::run(&run, &past, &request, &drive).await? else { return Ok(None) };
        removed.extend(more);
    }
    for moved in removed.iter().filter(|outcome| matches!(outcome.cause, Some(Cause::StateTakenOver(_)))) {
        job.store.iter().try_for_each(|store| store.write(&moved.id, None))?;
    }
    outcomes.extend(removal::listed(asked).filter(|outcome| is_open(&outcome.id, &removed)));
    Ok(Some([outcomes, removed].concat()))
}

/// The units that a newer commit has left otherwise than this one would. One that was reset away no longer counts.
fn overtaken(project: &Project, fleet: &Fleet, ledger: &Ledger, selection: &Selection) -> Vec<Outcome> {
    let differing = selection.keys().filter_map(|id| {
        let applied = ledger.get(id)?.applied.as_ref()?;
        let differs = fleet.units.get(id).is_none_or(|unit| unit.fingerprint != applied.fingerprint);
        Some((applied.commit.as_ref().filter(|_| differs)?, id))
    });
    let head = project.repository.head();
    let is_newer = |commit: &CommitId| {
        head.as_ref().is_some_and(|head| head != commit && project.repository.descends(commit, head))
            && project.repository.remote.is_reachable(commit)
    };
    let newer = differing.into_group_map().into_iter().filter(|(commit, _)| is_newer(commit));
    newer.flat_map(|(_, ids)| ids).map(|id| Outcome::stopped(id.clone(), Status::Held, Cause::Superseded)).collect()
}

/// Plans what can be planned, asks, and applies those very plans. Units that were deferred can then be
/// planned in turn, so nothing is applied unseen.
async fn apply_in_rounds(run: &Run<'_>, interrupt: &Interrupt) -> Result<Option<Vec<Outcome>>> {
    let deferred = |outcomes: &[Outcome]| outcomes.iter().filter(|outcome| outcome.status == Status::Deferred).count();
    let mut waiting = usize::MAX;
    loop {
        let mut planned = run.walk(Mode::PlanAndSave).await;
        planned.retain(|outcome| outcome.status != Status::Applied);
        if planned.iter().any(|outcome| outcome.status == Status::Changes) && !interrupt.is_raised() {
            terminal::note(&format!("\n{}", Report { outcomes: planned, ..Report::default() }.text()));
            if !confirm(interrupt).await? {
                return Ok(None);
            }
        }
        let outcomes = run.walk(Mode::ApplySaved).await;
        if deferred(&outcomes) == 0 || deferred(&outcomes) >= std::mem::replace(&mut waiting, deferred(&outcomes)) {
            return Ok(Some(outcomes));
        }
    }
}

async fn confirm(interrupt: &Interrupt) -> Result<bool> {
    terminal::note("Apply these plans? Type yes to go on:");
    let answer = tokio::task::spawn_blocking(|| std::io::stdin().lines().next().transpose());
    tokio::select! {
        answer = answer => Ok(answer??.is_some_and(|line| ["yes", "y"].contains(&line.trim().to_lowercase().as_str()))),
        () = interrupt.raised() => Ok(false),
    }
}

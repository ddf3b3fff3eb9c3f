//! `fleetrun apply`.

use std::{collections::BTreeSet, io::IsTerminal};

use anyhow::{Result, anyhow, ensure};
use itertools::Itertools;

use crate::{
    app::{
        Exit, Format,
        applied_configs::AppliedConfigs,
        checkout::{Checkout, Choice},
        driver::{Driver, recorder::Recorder},
        print_report,
        project::Project,
    },
    model::{
        cause::Cause,
        id::{CommitId, UnitId},
        outcome::{Outcome, Stop},
    },
    plan::approval::{Approval, Consent},
    repo::{affected::Selection, fleet::Fleet},
    report::Report,
    rollout::{assignment::Task, due, ledger::Ledger, removal, result, result::Event, upstream::Wanted},
    system::terminal,
    worker::{Declined, RunOptions, Worker},
};

pub async fn run(
    project: &Project,
    choice: &Choice,
    options: &RunOptions,
    approval: Approval,
    consent: Consent,
    format: Format,
) -> Result<Exit> {
    ensure!(
        !matches!(approval, Approval::AtTerminal) || std::io::stdin().is_terminal(),
        "there is no terminal at which to confirm the apply\n  fix: pass --yes"
    );
    let checkout = Checkout::load(project, choice.base.as_ref(), options)?;
    let worker = project.worker(&checkout.fleet, options)?;
    let mut driver = Driver::new(&worker, Recorder::saving_to(&checkout.store)?, checkout.store.key.clone());
    let selection = checkout.select(choice, &driver.recorder.ledger())?;
    let mut outcomes = superseded(project, &checkout.fleet, &driver.recorder.ledger(), &selection);
    if outcomes.is_empty() {
        if let Some(base) = checkout.base.fleet() {
            driver.at_base = base.units.keys().cloned().collect();
            if consent == Consent::Given {
                driver.recorder.assume(|ledger| removal::presume_applied(base, &selection, ledger));
            }
        }
        outcomes = match apply(project, &driver, &selection, approval, consent).await {
            Err(error) if error.is::<Declined>() => {
                terminal::note(&error.to_string());
                return Ok(Exit::Failure);
            }
            outcomes => outcomes?,
        };
    }
    print_report(Report { applied: true, ..checkout.report(project, outcomes) }, format)
}

async fn apply(
    project: &Project,
    driver: &Driver<'_>,
    selection: &Selection,
    approval: Approval,
    consent: Consent,
) -> Result<Vec<Outcome>> {
    let Worker { fleet, template_env, .. } = driver.worker;
    let mut units = selection.clone();
    units.retain(|id, _| fleet.units.get(id).is_some_and(|unit| !unit.is_frozen()));
    let applied =
        result::outcomes(driver.run(Task::Apply(approval.clone(), consent), units, Wanted::new()).await?.units);

    // Removals come last, so that nothing which stays still uses what goes.
    let in_ledger = due::removed(fleet, &driver.recorder.ledger());
    let configs = AppliedConfigs::load(project, &driver.recorder.ledger(), in_ledger.keys());
    let mut removed = removal::moved(fleet, &configs.units(), &driver.recorder.ledger(), template_env);
    let is_open = |id: &UnitId, removed: &[Outcome]| removed.iter().all(|outcome| outcome.id != *id);
    let open: BTreeSet<_> = in_ledger.keys().filter(|id| selection.contains_key(id) && is_open(id, &removed)).collect();
    if !open.is_empty() && !applied.iter().any(|outcome| outcome.fails_the_run(true)) {
        removed.extend(result::outcomes(driver.remove(&configs, &open, approval, consent).await?));
    }
    for moved in removed.iter().filter(|outcome| outcome.has_moved()) {
        driver.recorder.record(&moved.id, Event::Ended(&moved.clone().into())).map_err(|error| anyhow!("{error}"))?;
    }
    // With `--base`, a removed unit may have been applied from another checkout, and is then only listed.
    let listed = removal::listed(selection).filter(|outcome| is_open(&outcome.id, &removed)).collect();
    Ok([due::frozen(fleet, selection), applied, listed, removed].concat())
}

/// The units that a newer commit has left otherwise than this one would. A commit that was reset away does not count.
fn superseded(project: &Project, fleet: &Fleet, ledger: &Ledger, selection: &Selection) -> Vec<Outcome> {
    let differing = selection.keys().filter_map(|id| {
        let applied = ledger.applied(id)?;
        let differs = fleet.units.get(id).is_none_or(|unit| unit.fingerprint != applied.fingerprint);
        Some((applied.commit.as_ref().filter(|_| differs)?, id))
    });
    let head = project.repository.head();
    let is_newer = |commit: &CommitId| {
        head.as_ref().is_some_and(|head| head != commit && project.repository.descends(commit, head))
            && project.repository.remote.is_reachable(commit)
    };
    let newer = differing.into_group_map().into_iter().filter(|(commit, _)| is_newer(commit));
    newer.flat_map(|(_, ids)| ids).map(|id| Outcome::stopped(id.clone(), Stop::Held(Cause::Superseded))).collect()
}

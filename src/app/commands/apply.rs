//! `fleetrun apply`.

use std::{cell::RefCell, io::IsTerminal, mem, rc::Rc};

use anyhow::{Result, ensure};
use itertools::Itertools;

use crate::{
    app::{
        Exit, Format,
        applied_configs::AppliedConfigs,
        checkout::{Checkout, UnitChoice},
        driver::{
            Driver,
            rollout::{News, Rollout},
        },
        ledger_location::LedgerLocation,
        new_commits,
        open_ledger::OpenLedger,
        outside_inputs, print_report,
        project::Project,
    },
    model::{
        id::CommitId,
        outcome::{Outcome, Stop},
        reason::Reason,
    },
    plan::approval::{Approval, Consent},
    repo::{affected::Selection, fleet::Fleet},
    report::Report,
    rollout::{
        history::Actor,
        ledger::{Ledger, LedgerEvent, due},
        reconcile::{Failures, Request, Scope},
        removal,
        result::{self, Event},
    },
    system::{clock, terminal},
    worker::{Declined, RunOptions, Worker},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Soaks {
    WaitOut,
    /// The run ends, and a later one goes on.
    Leave,
}

/// The flags of an apply.
pub struct Flags {
    pub choice: UnitChoice,
    pub approval: Approval,
    pub consent: Consent,
    pub soaks: Soaks,
    /// The person vouches that no other run is applying the same waves.
    pub takes_over: bool,
}

impl Flags {
    pub fn ensure_it_can_be_confirmed(&self) -> Result<()> {
        ensure!(
            !matches!(self.approval, Approval::AtTerminal) || std::io::stdin().is_terminal(),
            "there is no terminal at which to confirm the apply\n  fix: pass --yes"
        );
        Ok(())
    }
}

/// On the checkout's own ledger.
pub async fn run(
    project: &Project,
    location: &LedgerLocation,
    flags: &Flags,
    options: &RunOptions,
    actor: Actor,
    format: Format,
) -> Result<Exit> {
    flags.ensure_it_can_be_confirmed()?;
    let checkout = Checkout::load(project, flags.choice.base.as_ref(), options)?;
    let open = OpenLedger::open(project, location)?;
    let worker = project.worker(&checkout.fleet, options)?;
    let driver = Driver::new(project, &worker, open.recorder(project, actor)?, open.key(options));
    let (branch, last) = (project.repository.branch(), RefCell::new(project.repository.head()));
    let look_for_news =
        |_: &Driver<'_>, has_soaked| Ok(news(project, branch.as_ref(), &mut last.borrow_mut(), has_soaked));
    apply_and_report(&checkout, driver, flags, &look_for_news, format).await
}

/// As in `Rollout`.
type LookForNews<'a> = dyn Fn(&Driver<'_>, bool) -> Result<News> + 'a;

pub async fn apply_and_report<'a>(
    checkout: &'a Checkout,
    mut driver: Driver<'a>,
    flags: &Flags,
    look_for_news: &LookForNews<'_>,
    format: Format,
) -> Result<Exit> {
    let (project, choice) = (driver.project, &flags.choice);
    (driver.base, driver.resources) = (checkout.base.fleet(), choice.resources.clone());
    driver.recorder.update("Note inputs that have changed", &[], |ledger| {
        outside_inputs::compare(project, &checkout.fleet, driver.worker.template_env, &driver.key, ledger);
        Ok(())
    })?;
    let selection = checkout.select(choice, &driver.recorder.ledger())?;
    let mut outcomes = superseded(project, &checkout.fleet, &driver.recorder.ledger(), &selection);
    if outcomes.is_empty() {
        if let Some(base) = driver.base {
            let has_consent = flags.consent == Consent::Given;
            driver
                .recorder
                .assume(|ledger| removal::presume_applied(base, &checkout.fleet, &selection, has_consent, ledger));
        }
        outcomes = match apply(&driver, &selection, flags, look_for_news).await {
            Err(error) if error.is::<Declined>() => {
                terminal::note(&error.to_string());
                return Ok(Exit::Failure);
            }
            outcomes => outcomes?,
        };
    }
    let failure = choice.resources.failure(&checkout.fleet, &outcomes);
    print_report(Report { applied: true, failure, ..checkout.report(project, outcomes) }, format)
}

async fn apply(
    driver: &Driver<'_>,
    selection: &Selection,
    Flags { choice, approval, consent, soaks, .. }: &Flags,
    look_for_news: &LookForNews<'_>,
) -> Result<Vec<Outcome>> {
    let (project, Worker { fleet, template_env, .. }) = (driver.project, driver.worker);
    let names_units = !choice.only.is_empty();
    let is_named = choice.base.is_some() || choice.all || names_units || !choice.resources.is_empty();
    let scope = if is_named { Scope::Named(selection) } else { Scope::Due };
    // With `--base`, a removed unit may have been applied from another checkout, and is then only listed.
    let mut requested = scope.named().clone();
    requested.retain(|id, _| fleet.units.contains_key(id));
    driver.recorder.update("Note what is due", &[], |ledger| {
        ensure!(
            fleet.tree.commit.is_none() || ledger.is_at(fleet),
            "a newer commit has just been seen\n  fix: pull it, and run again"
        );
        new_commits::catch_up(project, ledger, fleet)?;
        ledger.record(LedgerEvent::Step { head: fleet, requested: &Selection::new() }, clock::now());
        ledger.record(LedgerEvent::Requested(&requested), clock::now());
        Ok(())
    })?;
    let reader = Request::of_a_reader(&driver.recorder.ledger());
    let permission = || (approval.clone(), *consent);
    let rollout = Rollout {
        request: Request { scope, names_units, failures: Failures::Retry, ..reader },
        selection,
        applies: &|_| permission(),
        removals: permission(),
        waits_out: &|_, _| *soaks == Soaks::WaitOut,
        checks_health: true,
        look_for_news: &|has_soaked| look_for_news(driver, has_soaked),
    };
    let mut outcomes = result::outcomes(driver.roll_out(&rollout).await?.units);

    let in_ledger = due::removed(fleet, &driver.recorder.ledger());
    let configs = AppliedConfigs::load(project, &driver.recorder.ledger(), in_ledger.keys());
    let moved = removal::moved(fleet, &configs.units(), &driver.recorder.ledger(), template_env);
    let head = driver.recorder.ledger().head_sequence();
    driver.recorder.go_on_unassigned(head);
    for moved in moved {
        driver.recorder.record(&moved.id, Event::Ended(&moved.clone().into()))?;
        outcomes.retain(|outcome| outcome.id != moved.id);
        outcomes.push(moved);
    }
    Ok(outcomes)
}

/// A revert or a freeze that is committed during an apply, or written during a soak, stops the units that it concerns.
/// `branch` is the one that the apply began on, and `last` the commit that was looked at last.
fn news(project: &Project, branch: Option<&String>, last: &mut Option<CommitId>, has_soaked: bool) -> News {
    // Another branch says nothing about this rollout.
    if project.repository.branch().as_ref() != branch {
        return News::Nothing;
    }
    let head = project.repository.head();
    if mem::replace(last, head.clone()) == head && !has_soaked {
        return News::Nothing;
    }
    match project.fleet(None) {
        Ok(fleet) => News::Config(Rc::new(fleet)),
        Err(_) => News::Stop(Reason::Waiting("the config has changed since this run began, and now has errors".into())),
    }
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
    newer.flat_map(|(_, ids)| ids).map(|id| Outcome::stopped(id.clone(), Stop::Held(Reason::Superseded))).collect()
}

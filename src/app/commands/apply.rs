//! `fleetrun apply`.

use std::{cell::RefCell, collections::HashMap, io::IsTerminal, rc::Rc, time::Duration};

use anyhow::{Result, ensure};
use futures_util::{FutureExt, future::LocalBoxFuture};

use crate::{
    app::{
        Exit, Format,
        applied_configs::AppliedConfigs,
        checkout::{Checkout, UnitChoice},
        driver::{
            Driver,
            rollout::{Applying, Occasion, Surroundings},
        },
        ledger_location::LedgerLocation,
        new_commits,
        notices::Messenger,
        open_ledger::OpenLedger,
        outside_inputs, print_report,
        project::Project,
    },
    model::{
        id::{CommitId, UnitId},
        outcome::{Outcome, Stop},
        reason::Reason,
        time::Moment,
    },
    plan::approval::{Approval, Consent},
    repo::{affected::Selection, fleet::Fleet},
    report::Report,
    rollout::{
        history::{Actor, EventKind, HistoryEvent},
        ledger::{
            Event, Holder, Ledger,
            due::{self, Naming},
        },
        reconcile::ReadyUnits,
        removal, result,
        run::{Applier, News},
        run_results,
    },
    system::{
        clock,
        store::{Entry, held::HeldStore, shared},
        terminal,
    },
    worker::{Declined, RunOptions, Worker},
};

/// How often a soak looks for a `rollout promote` or `pause`.
const POLL: Duration = Duration::from_secs(1);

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

/// Applies with the ledger that this checkout keeps.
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
    let driver = Driver::new(project, &worker, open.recorder(actor)?, open.key(options));
    apply_and_report(
        &checkout,
        driver,
        &open,
        flags,
        options,
        Holder::Process,
        format,
    )
    .await
}

pub async fn apply_and_report<'a>(
    checkout: &'a Checkout,
    mut driver: Driver<'a>,
    open: &OpenLedger<'_>,
    flags: &Flags,
    options: &RunOptions,
    holder: Holder,
    format: Format,
) -> Result<Exit> {
    let project = driver.project;
    let choice = &flags.choice;
    let fleet = &checkout.fleet;
    driver.base = checkout.base.fleet();
    driver.resources = choice.resources.clone();
    driver
        .recorder
        .append("Note inputs that have changed", |ledger| {
            Ok(outside_inputs::changes(
                project,
                fleet,
                driver.worker.template_env,
                &driver.key,
                ledger,
            ))
        })?;
    let selection = checkout.select(choice, &driver.recorder.ledger())?;
    let overtaken = overtaken_units(project, fleet, &driver.recorder.ledger(), &selection);
    if !overtaken.is_empty() {
        return print_report(
            Report {
                applied: true,
                ..checkout.report(project, overtaken)
            },
            format,
        );
    }

    let names_units = !choice.only.is_empty();
    let is_named =
        choice.base.is_some() || choice.all || names_units || !choice.resources.is_empty();
    let named = is_named.then(|| selection.clone());
    begin(&driver, &selection, named.as_ref(), flags)?;
    let messenger = Messenger::on_a_laptop(fleet, &options.env);
    if matches!(holder, Holder::Laptop(..)) && !selection.is_empty() {
        messenger.note_by_hand(&driver.recorder, "apply");
    }
    messenger.note(&driver.recorder);
    let applier = Applier::on_a_laptop(
        &driver.recorder.ledger(),
        named,
        names_units,
        holder,
        flags.soaks == Soaks::WaitOut,
    );
    let laptop = Laptop {
        open,
        flags,
        branch: project.repository.branch(),
        last_commit: project.repository.head().into(),
    };
    let applying = Applying::new(applier, &laptop);
    let driver = driver.applying(&applying);
    let results = match driver.roll_out(&applying, &selection).await {
        Err(error) if error.is::<Declined>() => {
            terminal::note(&error.to_string());
            let event = Event::Withdrawn(selection.keys().cloned().collect());
            driver
                .recorder
                .append("Withdraw the request", |_| Ok(vec![event.clone()]))?;
            return Ok(Exit::Failure);
        }
        results => results?,
    };
    let mut outcomes = result::outcomes(results.units);
    record_moves(&driver, &mut outcomes)?;
    messenger.tell(&driver.recorder).await;
    let failed_checks = run_results::failed_checks(
        &driver.recorder.ledger(),
        applying.applier.borrow().first_number,
    );
    let failures = choice
        .resources
        .failure(fleet, &outcomes)
        .into_iter()
        .chain(failed_checks);
    let failure = failures.reduce(|all, next| format!("{all}\n{next}"));
    print_report(
        Report {
            applied: true,
            failure,
            ..checkout.report(project, outcomes)
        },
        format,
    )
}

/// Tells the ledger of the checkout's commits, and of what the flags ask for.
fn begin(
    driver: &Driver<'_>,
    selection: &Selection,
    named: Option<&Selection>,
    flags: &Flags,
) -> Result<()> {
    let fleet = driver.worker.fleet;
    driver.recorder.append_entry(|ledger| {
        ensure!(
            fleet.tree.commit.is_none() || ledger.is_at(fleet),
            "a newer commit has just been seen\n  fix: pull it, and run again"
        );
        let has_consent = flags.consent == Consent::Given;
        let mut events = match driver.base {
            Some(base) => removal::presuming_applied(base, fleet, selection, has_consent, ledger),
            None => Vec::new(),
        };
        let mut ledger = ledger.clone();
        ledger.record_all(&events, clock::now());
        events.extend(new_commits::catch_up(driver.project, &mut ledger, fleet)?);
        if let Some(named) = named {
            events.extend(due::requesting(
                fleet,
                &ledger,
                named,
                if flags.choice.only.is_empty() {
                    Naming::AllOrBase
                } else {
                    Naming::Only
                },
            ));
        }
        let mut entry = Entry::new("Note what is due", events);
        if has_consent && !selection.is_empty() {
            let commit = ledger.commit_id(ledger.head_number());
            let consent = HistoryEvent::new(
                EventKind::Consent,
                None,
                commit,
                driver.recorder.actor.clone(),
                clock::now(),
            );
            entry.history.push(HistoryEvent {
                detail: Some("--allow-destroy".to_owned()),
                ..consent
            });
        }
        Ok(entry)
    })
}

/// A removal that was left open turns out to be a move once the unit that has its state is applied.
fn record_moves(driver: &Driver<'_>, outcomes: &mut Vec<Outcome>) -> Result<()> {
    let Worker {
        fleet,
        template_env,
        ..
    } = driver.worker;
    let removed = due::removed(fleet, &driver.recorder.ledger());
    let configs = AppliedConfigs::load(driver.project, &driver.recorder.ledger(), removed.keys());
    let moved = removal::moved(
        fleet,
        &configs.units(),
        &driver.recorder.ledger(),
        template_env,
    );
    let head = driver.recorder.ledger().head_number();
    driver.recorder.begin_unreserved(head);
    for moved in moved {
        driver.recorder.record_end(&moved.clone().into())?;
        outcomes.retain(|outcome| outcome.id != moved.id);
        outcomes.push(moved);
    }
    Ok(())
}

struct Laptop<'a> {
    open: &'a OpenLedger<'a>,
    flags: &'a Flags,
    /// The branch that the apply began on.
    branch: Option<String>,
    /// The commit that was looked at last.
    last_commit: RefCell<Option<CommitId>>,
}

impl Surroundings for Laptop<'_> {
    /// A revert or a freeze that is committed during an apply, or written during a soak, counts from the next batch on.
    fn look(&self, driver: &Driver<'_>, occasion: Occasion, news: &mut News) -> Result<()> {
        driver.recorder.refresh()?;
        let repository = &driver.project.repository;
        // On origin's ledger only main counts, and another branch says nothing about this rollout.
        if occasion == Occasion::BeforeAUnit
            || matches!(self.open, OpenLedger::Branch(_))
            || repository.branch() != self.branch
        {
            return Ok(());
        }
        let commit = repository.head();
        if self.last_commit.replace(commit.clone()) != commit || occasion == Occasion::AfterASoak {
            match driver.project.fleet(None) {
                Ok(fleet) => news.newer = Some(Rc::new(fleet)),
                Err(_) => news.stop_for(Reason::NewerConfigHasErrors),
            }
        }
        Ok(())
    }

    fn permission(&self, _: &Driver<'_>, _: &ReadyUnits) -> (Approval, Consent) {
        (self.flags.approval.clone(), self.flags.consent)
    }

    fn wait<'w>(&'w self, driver: &'w Driver<'_>, until: Moment) -> LocalBoxFuture<'w, Result<()>> {
        self.soak(driver, until).boxed_local()
    }
}

impl Laptop<'_> {
    /// Meanwhile other commands, such as `exec`, can use the checkout.
    async fn soak(&self, driver: &Driver<'_>, until: Moment) -> Result<()> {
        let interrupt = driver.worker.interrupt();
        let store = if let OpenLedger::Store(store) = self.open {
            Some(&**store)
        } else {
            None
        };
        driver.worker.storage().release();
        if let Some(store) = store {
            store.release();
        }
        while clock::now() <= until && !interrupt.is_raised() {
            let ledger = match store {
                Some(store) => shared::read(&store.folder, clock::now())?,
                None => self.open.read()?,
            };
            if ledger.commands != driver.recorder.ledger().commands {
                break;
            }
            tokio::time::timeout(POLL, interrupt.raised()).await.ok();
        }
        let mut has_said_so = false;
        while !take_back(store, driver.worker)? {
            ensure!(
                !interrupt.is_raised(),
                "interrupted while another fleetrun had this checkout; the next apply goes on"
            );
            if !has_said_so {
                terminal::note("Waiting for another fleetrun in this checkout.");
                has_said_so = true;
            }
            tokio::time::timeout(POLL, interrupt.raised()).await.ok();
        }
        Ok(())
    }
}

/// Takes the store and then the worker's folders, in the order of every command. False while another process has either.
fn take_back(store: Option<&HeldStore>, worker: &Worker<'_>) -> Result<bool> {
    if let Some(store) = store
        && !store.take_back()?
    {
        return Ok(false);
    }
    Ok(worker.storage().take_back()?)
}

/// The units that a newer commit has left otherwise than this one would. A commit that was reset away does not count.
fn overtaken_units(
    project: &Project,
    fleet: &Fleet,
    ledger: &Ledger,
    selection: &Selection,
) -> Vec<Outcome> {
    let mut by_commit: HashMap<&CommitId, Vec<&UnitId>> = HashMap::new();
    for id in selection.keys() {
        if let Some(applied) = ledger.applied(id)
            && let Some(commit) = &applied.commit
            && fleet
                .units
                .get(id)
                .is_none_or(|unit| unit.fingerprint != applied.fingerprint)
        {
            by_commit.entry(commit).or_default().push(id);
        }
    }
    let head = project.repository.head();
    let is_newer = |commit: &CommitId| {
        head.as_ref()
            .is_some_and(|head| head != commit && project.repository.descends(commit, head))
            && project.repository.remote.is_reachable(commit)
    };
    let newer = by_commit.into_iter().filter(|(commit, _)| is_newer(commit));
    newer
        .flat_map(|(_, ids)| ids)
        .map(|id| Outcome::stopped(id.clone(), Stop::Held(Reason::Superseded)))
        .collect()
}

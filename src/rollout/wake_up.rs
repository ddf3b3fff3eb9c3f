//! Whether a rollout needs its schedule. A fleet in which nothing waits for a time costs no job.

use super::{
    ledger::{Holder, Ledger},
    reconcile::{self, Decisions, ReconcileRequest},
    run::takeover,
};
use crate::{model::time::Moment, repo::fleet::Fleet};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WakeUpNeed {
    ARunNow,
    AnotherLook,
    /// Whatever waits, waits for a person or a merge, and either starts a run.
    Nothing,
}

/// For a wake-up. `live_runs` are those that have reserved a wave and are not over.
pub fn need(head: &Fleet, ledger: &Ledger, live_runs: &[u64], now: Moment) -> WakeUpNeed {
    let decisions = decide(head, ledger, now);
    if decisions.has_work() || !takeover::in_actions(ledger, ledger, live_runs, now).is_empty() {
        WakeUpNeed::ARunNow
    } else if waits_for_a_time(head, ledger, &decisions, now) {
        WakeUpNeed::AnotherLook
    } else {
        WakeUpNeed::Nothing
    }
}

/// For a run between two waves, or at its end. Work that it leaves ready is for a next run, whose start may get lost.
pub fn is_wanted(head: &Fleet, ledger: &Ledger, is_run_over: bool, now: Moment) -> bool {
    let decisions = decide(head, ledger, now);
    waits_for_a_time(head, ledger, &decisions, now) || is_run_over && decisions.has_work()
}

fn decide(head: &Fleet, ledger: &Ledger, now: Moment) -> Decisions {
    let mut ledger = ledger.clone();
    ledger.record_all(&reconcile::upkeep(head, &ledger, now), now);
    reconcile::reconcile(head, &ledger, ReconcileRequest::of_a_reader(&ledger), now)
}

fn waits_for_a_time(head: &Fleet, ledger: &Ledger, decisions: &Decisions, now: Moment) -> bool {
    let mut holders = ledger
        .open_reservations()
        .map(|(_, reservation)| &reservation.holder);
    holders.any(|holder| matches!(holder, Holder::Laptop(..)))
        || !decisions.health_checks.is_empty()
        || !decisions.waits.is_empty() && may_be_baking(head, ledger, now)
        || decisions
            .waits
            .values()
            .any(|reason| reason.until().is_some())
}

/// A unit that is held, or has failed, gives that as its reason. Yet a later commit that mends it may be baking.
fn may_be_baking(head: &Fleet, ledger: &Ledger, now: Moment) -> bool {
    let longest = head
        .config
        .waves
        .iter()
        .map(|wave| wave.bake.max(wave.soak))
        .max()
        .unwrap_or_default();
    let mut applies = ledger.units.values().flat_map(|record| &record.applies);
    applies.any(|apply| now < apply.ended_at.plus(longest))
}

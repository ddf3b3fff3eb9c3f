//! What a run does, as it begins, about the reservations of others.

use super::Layout;
use crate::{
    model::time::Moment,
    repo::{affected::Selection, fleet::Fleet},
    rollout::ledger::{Event, Holder, Ledger, Reservation, due},
};

/// One process holds a checkout's store at a time, so whoever made its open reservations is gone.
pub fn in_a_store(ledger: &Ledger) -> Vec<Event> {
    ledger
        .open_reservations()
        .flat_map(|(_, reservation)| ledger.abandoning(reservation))
        .collect()
}

/// The runs of which GitHub must be asked whether they are over. Without a concurrency group, a reservation is all that
/// keeps two applies apart.
pub fn runs_to_ask_about(ledger: &Ledger, layout: Layout, this_run: u64) -> Vec<u64> {
    if layout != Layout::Matrix {
        return Vec::new();
    }
    let runs = ledger
        .open_reservations()
        .filter_map(|(_, reservation)| reservation.run());
    runs.filter(|run| *run != this_run).collect()
}

/// Ends the reservations that nobody is left to report on. `live_runs` are the runs that were asked about, and are not
/// over.
pub fn in_actions(ledger: &Ledger, asked: &Ledger, live_runs: &[u64], now: Moment) -> Vec<Event> {
    let mut events = Vec::new();
    for (wave, reservation) in ledger.open_reservations() {
        let was_there = asked
            .reservations
            .get(wave)
            .is_some_and(|earlier| earlier.id == reservation.id);
        let is_holder_gone = match reservation.holder {
            Holder::Laptop(_, until) => until < now,
            Holder::Jobs(Some(run)) => !live_runs.contains(&run),
            Holder::Jobs(None) | Holder::Process => true,
        };
        if was_there && is_holder_gone {
            events.extend(ledger.abandoning(reservation));
        }
    }
    events
}

/// Frees the waves of `selection` for a laptop. Fails with a reservation that is in the way, unless the person
/// `vouches` that no other run is applying.
pub fn for_a_laptop<'a>(
    head: &Fleet,
    ledger: &'a Ledger,
    selection: &Selection,
    vouches: bool,
    now: Moment,
) -> Result<Vec<Event>, (&'a str, &'a Reservation)> {
    let is_needed = |wave: &str| {
        let wave_of = |id| due::wave_of(head, head.units.get(id), ledger.get(id));
        head.config
            .position_of(wave)
            .is_some_and(|position| selection.keys().any(|id| wave_of(id) == position))
    };
    let mut events = Vec::new();
    for (wave, reservation) in ledger
        .open_reservations()
        .filter(|(wave, _)| is_needed(wave))
    {
        let has_run_out = matches!(reservation.holder, Holder::Laptop(_, until) if until < now);
        if !vouches && !has_run_out {
            return Err((wave, reservation));
        }
        events.push(Event::Cancelled(reservation.id));
        events.extend(ledger.abandoning(reservation));
    }
    Ok(events)
}

/// Ends the reservations of a run whose job died before it could record them.
pub fn after_a_death(ledger: &Ledger, run: u64) -> Vec<Event> {
    let of_the_run = ledger
        .open_reservations()
        .filter(|(_, reservation)| reservation.run() == Some(run));
    of_the_run
        .flat_map(|(_, reservation)| ledger.abandoning(reservation))
        .collect()
}

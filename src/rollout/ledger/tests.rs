use std::collections::BTreeMap;

use super::*;
use crate::model::{digest::Digest, id::CommitNumber};

fn unit() -> UnitId {
    UnitId::new("a")
}

/// A step is an event of the unit, and the reservation that it belongs to, as in `started 2`.
fn after(steps: &str) -> Ledger {
    let mut ledger = Ledger::default();
    for (second, step) in steps.split(", ").enumerate() {
        let (name, number) = step.split_once(' ').unwrap();
        let attempt = Attempt {
            reservation: ReservationId(number.parse().unwrap()),
            commit: CommitNumber(1),
        };
        let ended = |ending, applied| {
            UnitEvent::Ended(UnitEnd {
                has_failed_verify: false,
                ending,
                has_changed: true,
                applied,
                held_plan: None,
                undo: None,
            })
        };
        let event = match name {
            "started" => UnitEvent::Started(None),
            "exec" => UnitEvent::ExecStarted(None),
            "changed-by-exec" => UnitEvent::ChangedByExec,
            "not-started" => UnitEvent::NotStarted,
            "applied" => ended(Ending::Done, Some(Applied::default())),
            "destroyed" => ended(Ending::Done, None),
            "failed" => ended(Ending::Failed, None),
            "held" => ended(Ending::Held, None),
            "targeted" => ended(Ending::Targeted, None),
            other => panic!("there is no event {other}"),
        };
        ledger.record(&Event::Unit(unit(), event, attempt), Moment(second as u64));
    }
    ledger
}

fn reservation(id: u64, holder: Holder) -> Reservation {
    let units = BTreeMap::from([(unit(), CommitNumber(1))]);
    Reservation {
        id: ReservationId(id),
        units,
        holder,
        awaits: None,
        is_cancelled: false,
    }
}

#[test]
fn a_unit_is_current_only_when_all_that_began_has_finished() {
    for (steps, is_current) in [
        ("started 1", false),
        ("started 1, applied 1", true),
        ("started 1, failed 1", false),
        ("started 1, failed 1, started 2, applied 2", true),
        ("applied 1, started 2, targeted 2", false),
        ("applied 1, held 2", true),
        ("applied 1, exec 2, not-started 2", true),
        ("applied 1, exec 2, changed-by-exec 2", false),
        // A job reports after a command that came later.
        (
            "applied 1, exec 3, changed-by-exec 3, started 2, applied 2",
            false,
        ),
        ("applied 1, started 3, started 2, applied 2", false),
    ] {
        assert_eq!(
            after(steps).units[&unit()].is_current(Digest::default()),
            is_current,
            "{steps}"
        );
    }
}

#[test]
fn a_failure_dates_from_the_first_of_its_kind_and_ends_with_a_success() {
    for (steps, failure) in [
        ("applied 1, failed 2, failed 3", Some((Moment(1), false))),
        ("applied 1, failed 2, held 3", Some((Moment(2), true))),
        ("applied 1, failed 2, applied 3", None),
    ] {
        let ledger = after(steps);
        let found = ledger.units[&unit()]
            .failure
            .as_ref()
            .map(|failure| (failure.since, failure.is_held));
        assert_eq!(found, failure, "{steps}");
    }
}

#[test]
fn a_record_lasts_as_long_as_anything_may_exist() {
    for (steps, is_kept) in [
        ("started 1, failed 1", true),
        ("started 1, not-started 1", false),
        ("applied 1, started 2, failed 2", true),
        ("applied 1, started 2, destroyed 2", false),
    ] {
        assert_eq!(after(steps).get(&unit()).is_some(), is_kept, "{steps}");
    }
}

#[test]
fn reserving_is_not_starting_unless_a_job_has_left_no_result() {
    let laptop = Holder::Laptop("operator".into(), Moment(9));
    for (holder, is_current) in [
        (Holder::Process, true),
        (laptop, true),
        (Holder::Jobs(Some(7)), false),
    ] {
        let mut ledger = after("applied 1");
        let reservation = reservation(2, holder);
        ledger.record(
            &Event::Reserved("prod".into(), reservation.clone()),
            Moment(1),
        );
        assert!(ledger.units[&unit()].is_current(Digest::default()));
        assert_eq!(ledger.reservation_of(&unit()), Some(&reservation));

        ledger.record_all(&ledger.abandoning(&reservation), Moment(2));
        assert_eq!(
            ledger.units[&unit()].is_current(Digest::default()),
            is_current
        );
        assert_eq!(ledger.open_reservations().count(), 0);
        assert_eq!(ledger.next_number(), ReservationId(3));
    }
}

#[test]
fn a_wave_stops_when_its_jobs_are_declined_or_lost_twice_in_a_row() {
    use JobsEnd::{Declined, Lost, Reported};
    for (ends, stop) in [
        (&[Lost][..], Some(StopReason::LostOnce)),
        (&[Lost, Lost], Some(StopReason::LostTwice)),
        (&[Lost, Reported], None),
        (&[Declined, Reported], Some(StopReason::Declined)),
    ] {
        let mut ledger = Ledger::default();
        for end in ends {
            ledger.record(&Event::JobsEnded("prod".into(), *end), Moment(1));
        }
        assert_eq!(ledger.stops.get("prod").copied(), stop, "{ends:?}");
        ledger.record(&Event::Retried, Moment(2));
        assert!(ledger.stops.is_empty());
    }
}

#[test]
fn the_last_pause_or_resume_of_a_wave_counts() {
    for (commands, is_paused) in [
        ("pause prod", true),
        ("pause staging", false),
        ("pause all", true),
        ("pause all, resume prod", false),
        ("pause prod, resume staging", true),
        ("pause prod, promote prod", true),
        ("pause prod, resume all", false),
        // The wave may be prod under its old name.
        ("pause gone", true),
        ("pause gone, resume gone", false),
    ] {
        let mut ledger = Ledger::default();
        for (kind, wave) in commands
            .split(", ")
            .map(|command| command.split_once(' ').unwrap())
        {
            let command = Command {
                change: None,
                kind: CommandKind::named(kind).unwrap(),
                wave: Some(wave.to_owned()).filter(|wave| wave != "all"),
                only: Vec::new(),
                reason: None,
                by: "operator".into(),
                at: Moment(1),
                head: CommitNumber::NONE,
            };
            ledger.record(&Event::Command(command, Vec::new()), Moment(1));
        }
        assert_eq!(
            ledger.pause_of("prod", |wave| wave == "gone").is_some(),
            is_paused,
            "{commands}"
        );
    }
}

#[test]
fn a_record_that_cannot_be_saved_stays_as_it_was() {
    let mut ledger = after("applied 1");
    let before = ledger.units.clone();
    let attempt = Attempt {
        reservation: ReservationId(2),
        commit: CommitNumber(1),
    };
    let started = Event::Unit(unit(), UnitEvent::Started(None), attempt);
    assert_eq!(
        ledger.record_if_saved(&unit(), &started, Moment(1), |_| Err("the disk is full")),
        Err("the disk is full")
    );
    assert_eq!(ledger.units, before);
}

//! Hotfixes, aborts and dates, as stories. `testing/story.rs` explains the steps.

use crate::testing::story::{Keys, story};

const BAKE: Keys<'_> = Keys {
    staging: "bake: 48h",
    prod: "",
    top: "",
};
const CANARY: Keys<'_> = Keys {
    staging: "",
    prod: "batches: [1, 100%], soak: 4h",
    top: "",
};
const BOTH: Keys<'_> = Keys {
    staging: BAKE.staging,
    ..CANARY
};
const ROLLBACK: Keys<'_> = Keys {
    prod: "batches: [1, 100%], soak: 4h, health: slo, on_failure: rollback",
    ..CANARY
};

#[test]
fn a_hotfix_goes_alone_past_a_bake() {
    story(
        BAKE,
        "all: release: 2; apply; prod/b: size: 9; apply; runs 2/1 1/1 1/1; promote prod c2; apply; runs 2/1 1/1 1/9; \
        prod/b waits release 2 (c1) has run in staging; wait 49; apply; prod/b ran 1/1 1/9 2/9",
    );
}

#[test]
fn a_hotfix_stays_while_the_unit_gets_the_commits_before_it() {
    story(
        BAKE,
        "all: release: 2; apply; wait 30; staging/s: size: 3 + prod: size: 3; apply; prod/b: size: 9; promote prod c3; apply; \
        wait 19; apply; runs 2/3 2/1 2/9; prod/b ran 1/1 1/9 2/9",
    );
}

#[test]
fn a_hotfix_goes_in_batches_and_waits_for_no_soak() {
    story(
        BOTH,
        "all: release: 2; apply; prod: size: 9; break prod/a; promote prod c2; apply; runs 2/1 1/1 1/1; mend; apply; runs 2/1 1/9 1/9",
    );
}

#[test]
fn a_hotfix_to_a_file_proves_nothing_of_its_earlier_edits() {
    story(
        BAKE,
        "code: locals { a = 1 }; apply; code: locals { a = 1 }\nlocals { b = 1 }; apply; promote prod c2; apply; \
        prod/a ran 1/1 1/1; prod/a waits tf/main.tf; wait 49; apply; prod/a ran 1/1 1/1 1/1",
    );
}

#[test]
fn a_hotfix_waives_no_pause_and_no_freeze() {
    story(
        BAKE,
        "all: release: 2; apply; prod: size: 9; pause prod; promote prod c2; apply; runs 2/1 1/1 1/1; \
        prod/a: frozen: true; resume prod; apply; runs 2/1 1/1 1/9",
    );
}

#[test]
fn a_hotfix_that_main_reverts_first_is_never_applied() {
    story(
        BAKE,
        "all: release: 2; apply; prod/b: size: 9; promote prod c2; prod/b:; apply; wait 49; apply; prod/b ran 1/1 2/1",
    );
}

#[test]
fn promoting_a_whole_wave_refuses_a_change_that_has_failed() {
    story(
        BAKE,
        "break staging/s; all: release: 2; apply; refused promote prod; promote prod c1; apply; runs 1/1 2/1 2/1",
    );
    story(
        BAKE,
        "break staging/s; all: release: 2; apply; mend; all: release: 3; apply; promote prod; apply; runs 3/1 3/1 3/1",
    );
}

#[test]
fn a_frozen_unit_that_failed_stops_no_promotion_if_the_rest_of_its_wave_runs_the_change() {
    story(
        Keys::default(),
        "staging/t:; apply; break staging/t; all: release: 2; apply; refused promote prod; \
        staging/t: frozen: true; apply; prod/a ran 1/1; promote prod; apply; prod/a ran 1/1 2/1",
    );
    story(
        BAKE,
        "break staging/s; all: release: 2; apply; staging/s: frozen: true; refused promote prod",
    );
}

#[test]
fn an_abort_holds_until_main_replaces_the_value() {
    story(
        CANARY,
        "all: release: 2; apply; runs 2/1 2/1 1/1; abort c1; apply; runs 1/1 1/1 1/1; wait 10; all: size: 2; apply; runs 1/1 1/1 1/1; \
        prod/b waits was aborted by operator; all: release: 3; apply; wait 5; apply; runs 3/2 3/2 3/2",
    );
}

#[test]
fn an_abort_keeps_later_changes_and_brings_none() {
    story(
        BOTH,
        "all: release: 2; apply; wait 49; apply; staging/s: size: 5 + prod/a: size: 5; apply; runs 2/5 2/1 1/1; \
        abort c1; apply; runs 1/5 1/1 1/1; all: release: 1; apply; runs 1/5 1/1 1/1; wait 49; apply; runs 1/5 1/5 1/1",
    );
}

#[test]
fn an_abort_keeps_a_later_change_that_is_complete() {
    story(
        BAKE,
        "all: release: 2; apply; staging/s: size: 5; apply; apply; abort c1; apply; runs 1/5 1/1 1/1",
    );
}

#[test]
fn a_window_does_not_delay_an_abort() {
    let keys = Keys {
        prod: "batches: [1, 100%], soak: 4h, window: {from: '00:00', to: '01:00'}",
        ..CANARY
    };
    story(
        keys,
        "all: release: 2; apply; wait 2; abort c1; apply; runs 1/1 1/1 1/1",
    );
}

#[test]
fn an_abort_takes_a_hotfix_off() {
    story(
        BAKE,
        "all: release: 2; apply; prod/b: size: 9; promote prod c2; apply; abort c2; apply; runs 2/1 1/1 1/1; \
        refused promote prod c2; wait 49; apply; runs 2/1 2/1 2/1",
    );
}

#[test]
fn a_change_that_is_resumed_bakes_anew() {
    story(
        BOTH,
        "all: release: 2; apply; wait 49; apply; abort c1; apply; resume c1; apply; runs 2/1 1/1 1/1; wait 49; apply; runs 2/1 2/1 1/1",
    );
}

#[test]
fn an_abort_ends_the_promotions_of_its_change() {
    story(
        BAKE,
        "all: release: 2; apply; promote prod; abort c1; apply; resume c1; apply; runs 2/1 1/1 1/1",
    );
}

#[test]
fn a_stepwise_value_stays_when_its_change_is_aborted() {
    story(
        Keys {
            top: "stepwise: [release]",
            ..CANARY
        },
        "all: release: 2; apply; abort c1; wait 5; apply; runs 2/1 2/1 1/1",
    );
}

#[test]
fn an_edit_of_a_file_from_before_the_abort_does_not_replace_the_aborted_one() {
    story(
        BAKE,
        "code: locals { a = 1 }; apply; code: locals { a = 1 }\nlocals { b = 1 }; apply; abort c1; apply; wait 49; apply; \
        staging/s ran 1/1 1/1 1/1 1/1; prod/a ran 1/1; prod/a waits was aborted; code: locals { b = 1 }; apply; wait 49; apply; prod/a ran 1/1 1/1",
    );
}

#[test]
fn a_change_that_is_not_under_way_is_refused() {
    story(
        CANARY,
        "all: release: 2; apply; refused abort c7; wait 5; apply; wait 5; apply; refused abort c1",
    );
}

#[test]
fn a_sick_canary_is_rolled_back_and_asked_again() {
    story(
        ROLLBACK,
        "all: release: 2; apply; sick; wait 1; apply; runs 1/1 1/1 1/1; checks 2; prod/b waits the health check of wave prod failed; \
        well; resume c1; apply; runs 2/1 2/1 1/1",
    );
}

#[test]
fn a_failed_verify_is_rolled_back_and_a_failed_apply_is_not() {
    story(
        ROLLBACK,
        "unverified prod/a; all: release: 2; apply; prod/a ran 1/1 2/1 1/1; runs 1/1 1/1 1/1",
    );
    story(
        ROLLBACK,
        "break prod/a; all: release: 2; apply; runs 2/1 1/1 1/1",
    );
}

#[test]
fn a_rollback_leaves_alone_what_the_wave_has_proven() {
    let keys = Keys {
        staging: "bake: 2h, health: slo, on_failure: rollback",
        ..CANARY
    };
    story(
        keys,
        "all: release: 2; apply; wait 3; apply; all: size: 2; apply; sick; wait 1; apply; runs 2/1 2/1 1/1",
    );
}

#[test]
fn a_date_adds_up_bakes_soaks_and_windows() {
    story(
        BOTH,
        "all: release: 2; prod by 52 c1; apply; wait 20; prod by 32 c1; prod/b: size: 9; promote prod c2; prod by 0 c2",
    );
    story(
        Keys {
            prod: "window: {days: [fri]}",
            ..BAKE
        },
        "all: release: 2; apply; prod by 96 c1",
    );
}

#[test]
fn there_is_no_date_behind_a_pause_a_failure_or_an_abort() {
    story(BOTH, "all: release: 2; apply; pause prod; prod never c1");
    story(
        BOTH,
        "break staging/s; all: release: 2; apply; prod never c1",
    );
    story(BOTH, "all: release: 2; apply; abort c1; prod never c1");
}

#[test]
fn an_abort_goes_back_to_what_each_unit_ran_and_not_to_what_it_skipped() {
    story(
        BOTH,
        "all: release: 2; apply; all: release: 3; apply; wait 49; apply; runs 3/1 3/1 1/1; abort c2; apply; \
        staging/s ran 1/1 2/1 3/1 2/1; prod/a ran 1/1 3/1 1/1",
    );
}

#[test]
fn the_revert_that_follows_a_rollback_is_not_aborted() {
    story(
        ROLLBACK,
        "all: release: 2; apply; sick; wait 1; apply; well; all: release: 1; apply; \
        all: size: 2; apply; wait 5; apply; runs 1/2 1/2 1/2",
    );
}

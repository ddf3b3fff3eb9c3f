//! One test for each rule of docs/reference/rollout.md. `testing::story` explains the steps.

use crate::testing::story::{Keys, story};

const PLAIN: Keys<'_> = Keys {
    staging: "",
    prod: "",
    top: "",
};
const BAKE: Keys<'_> = Keys {
    staging: "bake: 24h",
    ..PLAIN
};
const HEALTH: Keys<'_> = Keys {
    staging: "bake: 24h, health: slo",
    ..PLAIN
};
const CANARY: Keys<'_> = Keys {
    prod: "batches: [1, 100%]",
    ..PLAIN
};
const SOAK: Keys<'_> = Keys {
    prod: "batches: [1, 100%], soak: 6h",
    ..PLAIN
};

#[test]
fn a_value_is_proven_once_it_has_run_for_the_whole_bake() {
    story(
        BAKE,
        "all: release: 2; apply; runs 2/1 1/1 1/1; wait 20; prod/a waits release 2 (c1) has run in staging for 20 h of 24",
    );
    story(
        BAKE,
        "all: release: 2; apply; wait 23; apply; apply prod/a; runs 2/1 1/1 1/1; wait 1; apply; runs 2/1 2/1 2/1",
    );
    story(BAKE, "all: release: 2; wait 30; apply; runs 2/1 1/1 1/1");
}

#[test]
fn a_unit_gets_the_newest_commit_whose_edits_are_proven() {
    story(
        BAKE,
        "all: release: 2; apply; wait 20; all: size: 2; apply; wait 5; apply; runs 2/2 2/1 2/1",
    );
    story(
        PLAIN,
        "all: release: 2; apply staging/s; break staging/s; all: size: 2; apply; runs 2/1 2/1 2/1",
    );
    // What counts is the difference from what a unit runs, and not the commits between.
    story(
        PLAIN,
        "all: release: 2, size: 2; apply staging/s; break staging/s; all: release: 1; apply; runs 2/2 1/2 1/2; prod/a ran 1/1 1/2",
    );
}

#[test]
fn an_edit_that_no_earlier_wave_gets_waits_for_none() {
    story(
        BAKE,
        "prod/b: release: 1; all: release: 2; apply; prod/b: release: 1, size: 5; prod/a: size: 5; apply; runs 2/1 1/1 1/5",
    );
    // Equal values alone link nothing.
    story(
        BAKE,
        "staging/s: size: 2; apply; prod/a: size: 2; apply; runs 1/2 1/2 1/1",
    );
    story(
        BAKE,
        "staging/s: size: 2 + prod/a: size: 2; apply; runs 1/2 1/1 1/1",
    );
}

#[test]
fn a_change_that_failed_rides_to_prod_on_nothing() {
    for top in ["promotion: in-order", "promotion: per-change"] {
        let failed = "break staging/s; all: release: 2; apply";
        let keys = Keys { top, ..PLAIN };
        story(
            keys,
            &format!(
                "{failed}; prod/a: size: 5; apply prod/a; runs 1/1 1/1 1/1; prod/a waits release 2 (c1) failed in staging/s:s"
            ),
        );
        story(
            keys,
            &format!("{failed}; staging/s: frozen: true; apply; runs 1/1 1/1 1/1"),
        );
        story(
            keys,
            &format!("{failed}; forget staging/s; apply; runs 1/1 1/1 1/1"),
        );
    }
}

#[test]
fn a_failure_stops_an_unrelated_change_only_in_order() {
    let steps = "break staging/s; staging/s: size: 4; prod/a: size: 5; apply";
    story(
        Keys {
            top: "promotion: in-order",
            ..PLAIN
        },
        &format!("{steps}; runs 1/1 1/1 1/1"),
    );
    story(PLAIN, &format!("{steps}; runs 1/1 1/5 1/1"));
}

#[test]
fn no_evidence_is_not_a_pass() {
    story(
        BAKE,
        "staging/s: frozen: true; all: release: 2; apply; wait 99; apply; runs 1/1 1/1 1/1; prod/a waits has run nowhere in wave staging",
    );
    story(
        PLAIN,
        "staging/s: frozen: true; all: release: 2; apply; runs 1/1 2/1 2/1",
    );
    story(
        BAKE,
        "staging/t:; apply; staging/s: frozen: true; all: release: 2; apply; wait 25; apply; runs 1/1 2/1 2/1 2/1",
    );
    // A destroy runs none of what was merged before it.
    story(
        BAKE,
        "all: release: 2; remove staging/s; apply; wait 99; apply; apply; runs - 1/1 1/1; promote prod; apply; runs - 2/1 2/1",
    );
    story(
        BAKE,
        "all: release: 2; staging/s: release: 1; apply; wait 99; apply; runs 1/1 1/1 1/1",
    );
}

#[test]
fn a_new_cluster_neither_restarts_a_bake_nor_skips_one() {
    // What one cluster alone has had is nothing to wait for.
    story(
        SOAK,
        "prod/a: size: 2; apply; prod/c: size: 2; prod/a:; apply; runs 1/1 1/1 1/1 1/2",
    );
    story(
        BAKE,
        "all: release: 2; apply; wait 20; staging/t:; apply; wait 5; apply; runs 2/1 2/1 2/1 2/1",
    );
    story(
        BAKE,
        "all: release: 2; apply; prod/c:; apply; runs 2/1 1/1 1/1; wait 25; apply; runs 2/1 2/1 2/1 2/1",
    );
}

#[test]
fn a_value_that_is_replaced_before_its_time_is_up_is_never_proven() {
    story(
        BAKE,
        "all: release: 2; apply; wait 1; all: release: 3; apply; wait 23; apply; runs 3/1 1/1 1/1; wait 2; apply; prod/a ran 1/1 3/1",
    );
    story(
        HEALTH,
        "all: release: 2; sick; apply; wait 25; apply; all: release: 3; apply; well; apply; runs 3/1 1/1 1/1; wait 25; apply; prod/a ran 1/1 3/1",
    );
}

#[test]
fn a_wave_keeps_a_value_once_later_units_have_waited_a_whole_bake() {
    let waited =
        "all: release: 2; apply; wait 13; all: release: 3; apply; wait 13; all: release: 4; apply";
    story(
        BAKE,
        &format!(
            "{waited}; runs 3/1 1/1 1/1; staging/s waits staging keeps release 3 (c2); wait 12; apply; runs 4/1 3/1 3/1"
        ),
    );
    story(
        BAKE,
        &format!("{waited}; promote staging; apply; runs 4/1 1/1 1/1"),
    );
    story(
        BAKE,
        &format!("{waited}; all: release: 2; apply; runs 2/1 1/1 1/1"),
    );
}

#[test]
fn the_clusters_of_a_wave_do_not_take_turns_as_the_canary() {
    let days = (2..8)
        .map(|release| format!("all: release: {release}; apply; wait 24; "))
        .collect::<String>();
    let keys = Keys {
        staging: "batches: [1, 100%], soak: 30h",
        ..PLAIN
    };
    story(
        keys,
        &format!("staging/t:; apply; {days} prod/a ran 1/1 3/1 5/1"),
    );
}

#[test]
fn the_cluster_that_is_furthest_behind_goes_first() {
    story(
        SOAK,
        "all: release: 2; apply; wait 1; all: release: 3; apply; runs 3/1 2/1 3/1",
    );
}

#[test]
fn proof_is_withdrawn_when_its_wave_is_taken_back() {
    let taken_back =
        "all: release: 2; apply staging/s; staging/s: release: 1; apply; runs 1/1 1/1 1/1";
    story(
        PLAIN,
        &format!(
            "{taken_back}; prod/a waits was taken back from staging/s:s; staging/s:; apply; runs 2/1 2/1 2/1"
        ),
    );
    let failed = "break staging/s; all: release: 2; apply; mend";
    story(
        PLAIN,
        &format!(
            "{failed}; staging/s: release: 3; apply; runs 3/1 1/1 1/1; prod/a waits release 2 (c1) failed in staging/s:s"
        ),
    );
    story(
        PLAIN,
        &format!("{failed}; remove staging/s; apply; runs - 1/1 1/1"),
    );
    // Taking back one edit of a commit leaves the proof of the others.
    story(
        BAKE,
        "all: release: 2 + staging/s: size: 5; apply; staging/s:; apply; wait 25; apply; runs 2/1 2/1 2/1",
    );
}

#[test]
fn nobody_gets_a_value_that_main_has_gone_back_on() {
    story(
        BAKE,
        "all: release: 2; apply; wait 25; break staging/s; all: release: 1; apply; prod/a ran 1/1",
    );
}

#[test]
fn going_back_keeps_the_order_and_skips_the_waits() {
    let rolled_out = "all: release: 2; apply; wait 25; apply; wait 7; apply; runs 2/1 2/1 2/1";
    let keys = Keys {
        prod: SOAK.prod,
        ..BAKE
    };
    story(
        keys,
        &format!("{rolled_out}; all: release: 1; apply; runs 1/1 1/1 1/1"),
    );
    story(
        keys,
        &format!("{rolled_out}; break staging/s; all: release: 1; apply; runs 2/1 2/1 2/1"),
    );
    story(
        keys,
        &format!("{rolled_out}; break prod/a; all: release: 1; apply; runs 1/1 2/1 2/1"),
    );
    story(
        keys,
        &format!("{rolled_out}; all: release: 1; apply; all: release: 2; apply; runs 2/1 1/1 1/1"),
    );
}

#[test]
fn some_commits_cannot_be_skipped() {
    let keys = Keys {
        top: "stepwise: [release]",
        ..PLAIN
    };
    story(
        keys,
        "pause prod; all: release: 2; apply; all: release: 3; apply; resume prod; apply; prod/a ran 1/1 2/1 3/1",
    );
    story(
        PLAIN,
        "pause prod; all: release: 2; apply; all: release: 3; apply; resume prod; apply; prod/a ran 1/1 3/1",
    );
    let moved = "code: moved {, from = a.old, to = a.new, }, resource \"a\" \"new\" {}";
    let tidied = "code: resource \"a\" \"new\" {}";
    story(
        PLAIN,
        &format!(
            "pause prod; {moved}; apply; {tidied} + all: size: 2; apply; resume prod; apply; prod/a ran 1/1 1/1 1/2"
        ),
    );
}

#[test]
fn a_step_that_only_does_harm_is_skipped() {
    let keys = Keys {
        top: "stepwise: [release]",
        ..HEALTH
    };
    let start = "all: release: 1.30.1; promote prod; apply; wait 25; apply; all: release: 1.31.0";
    let mended =
        "all: release: 1.31.1; mend; apply; well; wait 25; apply; prod/a ran 1/1 1.30.1/1 1.31.1/1";
    story(
        keys,
        &format!("{start}; break staging/s; apply; {mended}; staging/s ran 1/1 1.30.1/1 1.31.1/1"),
    );
    story(keys, &format!("{start}; apply; sick; apply; {mended}"));
    story(
        keys,
        &format!(
            "{start}; apply; all: release: 1.32.0; apply; wait 25; apply; prod/a ran 1/1 1.30.1/1 1.31.0/1 1.32.0/1"
        ),
    );

    let import =
        "code: import {, to = a.typo, id = 1, }, resource \"a\" \"typo\" {} + all: size: 2";
    let deleted = "code: resource \"a\" \"typo\" {} + all: size: 3";
    story(
        PLAIN,
        &format!(
            "break staging/s; {import}; apply; mend; {deleted}; apply; staging/s ran 1/1 1/3; prod/a ran 1/1 1/3"
        ),
    );
}

#[test]
fn the_items_of_a_list_have_edits_of_their_own() {
    let start = "all: release: [1,1]; promote prod; apply; wait 25; all: release: [1,2]; apply";
    story(
        BAKE,
        &format!(
            "{start}; prod: release: [9,2]; apply; prod/a waits release[1] 2 (c2) has run in staging"
        ),
    );
}

#[test]
fn a_canary_soaks_and_must_really_get_the_edit() {
    story(
        SOAK,
        "all: release: 2; apply; runs 2/1 2/1 1/1; wait 5; prod/b waits has run in an earlier batch of prod for 5 h of 6; wait 2; apply; runs 2/1 2/1 2/1",
    );
    // Every unit's code changes, and the plan of prod/a stays empty.
    story(
        SOAK,
        "prod/a: release: 1 + prod/c:; apply; code: # note + all: release: 2; apply; apply; runs 2/1 1/1 2/1 1/1",
    );
    story(SOAK, "code: # note; apply; prod/b waits it does not wait");
}

#[test]
fn a_canary_that_failed_is_got_round_only_by_a_pin_and_a_promotion() {
    let failed = "break prod/a; all: release: 2; apply; apply prod/b; runs 2/1 1/1 1/1; mend";
    story(CANARY, &format!("{failed}; apply; runs 2/1 2/1 2/1"));
    story(
        CANARY,
        &format!(
            "{failed}; prod/a: release: 1; apply; prod/b waits was taken back from prod/a:s; promote prod; apply; runs 2/1 1/1 2/1"
        ),
    );
}

#[test]
fn a_removal_is_an_edit() {
    story(
        PLAIN,
        "break staging/s; remove staging/s + remove prod/a; apply; runs 1/1 1/1 1/1; mend; apply; runs - - 1/1",
    );
    story(
        SOAK,
        "remove prod/a + remove prod/b; apply; runs 1/1 - 1/1; wait 7; apply; runs 1/1 - -",
    );
    story(PLAIN, "pause prod; remove prod/a; apply; runs 1/1 1/1 1/1");
}

#[test]
fn health_is_asked_at_each_wake_up_and_when_the_time_is_up() {
    story(
        HEALTH,
        "all: release: 2; apply; checks 0; wait 1; apply; checks 1; wait 24; apply; checks 2; runs 2/1 2/1 2/1; apply; checks 2",
    );
    story(
        HEALTH,
        "all: release: 2; apply; wait 25; sick; apply; runs 2/1 1/1 1/1; prod/a waits the health check of wave staging failed; well; apply; runs 2/1 2/1 2/1",
    );
    let keys = Keys {
        prod: "batches: [1, 100%], health: slo",
        ..PLAIN
    };
    story(keys, "all: release: 2; apply; checks 2; runs 2/1 2/1 2/1");
    story(keys, "sick; all: release: 2; apply; runs 2/1 2/1 1/1");
}

#[test]
fn a_check_that_passes_later_does_not_clear_a_value_that_has_gone() {
    story(
        HEALTH,
        "all: release: 2; apply; sick; apply; staging/s: release: 3; apply; well; wait 25; apply; runs 3/1 1/1 1/1; prod/a waits failed the health check of wave staging",
    );
}

#[test]
fn a_promotion_waives_waits_for_what_is_due_and_no_pause() {
    story(
        BAKE,
        "all: release: 2; promote prod; all: size: 2; apply; runs 2/2 2/1 2/1",
    );
    story(
        BAKE,
        "all: release: 2; pause prod; promote prod; apply; runs 2/1 1/1 1/1; resume prod; apply; runs 2/1 2/1 2/1",
    );
}

#[test]
fn nothing_starts_outside_a_window_or_during_a_freeze() {
    // A story begins at midnight in UTC, which is nine in Tokyo.
    let window = Keys {
        prod: "window: {from: '12:00', to: '14:00', zone: Asia/Tokyo}",
        ..PLAIN
    };
    story(
        window,
        "all: release: 2; apply; runs 2/1 1/1 1/1; prod/a waits the window of wave prod opens at 2027-01-04; wait 3; apply; runs 2/1 2/1 2/1",
    );
    let frozen = Keys {
        prod: "frozen: {until: 2027-01-06, reason: year end}",
        ..PLAIN
    };
    story(
        frozen,
        "all: release: 2; apply; runs 2/1 1/1 1/1; prod/a waits its wave is frozen until 2027-01-06; wait 72; apply; runs 2/1 2/1 2/1",
    );
}

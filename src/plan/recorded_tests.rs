//! On plans of the real kubernetes, helm and aws providers, which scripts/test-real has recorded.

use itertools::Itertools;

use super::{json::PlanJson, review::ReviewedChanges};
use crate::model::{hash_key::HashKey, plain_words::PlainWords, secret::Scrubber};

macro_rules! recorded {
    ($name:literal) => {
        PlanJson::parse(include_str!(concat!(
            "../../tests/fixtures/plans/",
            $name,
            ".json"
        )))
        .unwrap()
    };
}

#[test]
fn two_reviews_cover_one_release_or_security_group_and_neither_does_alone() {
    let key = HashKey::of_store([1; 32]);
    for plans in [
        [
            recorded!("helm-first"),
            recorded!("helm-second"),
            recorded!("helm-both"),
        ],
        [
            recorded!("ports-first"),
            recorded!("ports-second"),
            recorded!("ports-both"),
        ],
    ] {
        let [first, second, both] =
            plans.map(|plan| plan.changes(&Default::default(), &Default::default()));
        let [first, second] = [first.review(&key), second.review(&key)];
        let unreviewed = |changes| {
            ReviewedChanges {
                changes,
                ..Default::default()
            }
            .unreviewed(&both, &key)
        };
        assert_eq!(
            unreviewed([first.clone(), second.clone()].concat()),
            [""; 0]
        );
        assert!(!unreviewed(first).is_empty() && !unreviewed(second).is_empty());
    }
}

#[test]
fn of_a_secret_and_of_marked_values_only_the_password_is_masked_elsewhere() {
    let mut words = PlainWords::default();
    words.add("user = payments, replicas = 3, password");
    let mut scrubber = Scrubber::default();
    recorded!("helm-both").add_secrets(&Default::default(), &|word| words.has(word), &mut scrubber);
    assert_eq!(
        scrubber
            .scrub("payments false \"replicas\": 3 Zq81xK4mPw77")
            .unwrap(),
        "payments false \"replicas\": 3 (sensitive)"
    );
}

#[test]
fn a_delete_names_its_object_a_manifest_changes_once_and_nothing_has_drifted() {
    let (plan, _) =
        recorded!("helm-second").summarize(&Default::default(), &[], &Scrubber::default());
    let paths = |address: &str| {
        let change = plan
            .changes
            .iter()
            .find(|change| change.address == address)
            .unwrap();
        change.edits.iter().map(|edit| &edit.path).join(" ")
    };
    assert_eq!(
        paths("kubernetes_config_map_v1.team[\"payments\"]"),
        "metadata[0].name metadata[0].namespace"
    );
    assert_eq!(paths("kubernetes_manifest.version"), "manifest.data.tag");
    assert_eq!(plan.drift, []);
}

#[test]
fn a_release_that_leaves_the_code_while_its_cluster_is_down_is_noticed() {
    assert_eq!(
        recorded!("helm-unreachable").releases_dropped_unseen(),
        ["helm_release.alone"]
    );
    assert_eq!(recorded!("helm-both").releases_dropped_unseen(), [""; 0]);
}

//! What a reviewer was shown of a plan, and whether a later plan stays within it.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde_json::Value as Json;

use super::pieces::Pieces;
use crate::model::{
    digest::{Digest, Hasher},
    hash_key::HashKey,
    id::PullNumber,
    plan::ChangeAction,
    secret::{Scrub, Scrubber},
    value::Value,
};

const TAINTED: &str = "replace_because_tainted";
const BY_REQUEST: &str = "replace_by_request";
/// A larger change to one attribute is reviewed only as a whole, since reviews are kept for every unit.
const MAX_PIECES: usize = 200;

/// A plan's changes with their real values, secrets included. These never leave the job.
#[derive(Clone, Default)]
pub struct PlannedChanges(pub Vec<PlannedChange>);

#[derive(Clone)]
pub struct PlannedChange {
    pub address: String,
    pub action: ChangeAction,
    pub is_output: bool,
    pub deposed: bool,
    pub reason: Option<String>,
    /// By path: every value of what is created, and only the changed ones of what is updated.
    pub values: BTreeMap<String, PlannedValue>,
    /// By attribute, for an object that exists.
    pub pieces: BTreeMap<String, Pieces>,
    /// By path: every value of the object that the change replaces.
    pub replaced: Option<BTreeMap<String, PlannedValue>>,
    /// A hash of the whole object, as the plan found the object.
    pub before: Digest,
    /// The paths whose values come from outputs that the unit was deferred for.
    pub awaited: Vec<String>,
}

#[derive(Clone, PartialEq)]
pub enum PlannedValue {
    Unknown,
    Null,
    Known { value: Json, is_secret: bool },
}

/// What one pull request's plan showed for one unit.
#[derive(Clone, Debug, PartialEq)]
pub enum Review {
    Planned(Vec<ReviewedChange>),
    /// The unit could not be planned yet. Holds its fingerprint at the time.
    Deferred(Digest),
    /// What destroying the unit would delete.
    RemovalPlanned(Vec<ReviewedChange>),
    /// An earlier release showed only that the unit is removed. Such a review covers no delete.
    Removed,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ReviewedChange {
    pub address: String,
    pub action: ChangeAction,
    pub values: BTreeMap<String, ReviewedValue>,
    /// Keyed hashes of the changed lines and members. Empty without a key.
    pub pieces: BTreeSet<Digest>,
    /// A keyed hash of the object that the plan started from. `None` without a key, or if there was no plan.
    pub before: Option<Digest>,
}

/// What a review keeps of a value.
#[derive(Clone, Debug, PartialEq)]
pub enum ReviewedValue {
    /// Matches any value. It was unknown until apply, differs in every plan, or is a secret with no key to hash it.
    Any,
    Null,
    Hash(Digest),
    KeyedHash(Digest),
}

/// What all the reviews of one unit allow its apply to do.
#[derive(Clone, Debug, Default)]
pub struct ReviewedChanges {
    pub changes: Vec<ReviewedChange>,
    /// The unit was deferred in a pull request, so its apply may create anything, and update what follows from the
    /// outputs that it was waiting for.
    pub was_deferred: bool,
    /// A commit that the unit is to get was pushed past review.
    pub has_unreviewed_commits: bool,
    /// The addresses that a pull request with the destroy label would delete or replace.
    pub consented: BTreeSet<String>,
    /// Whether any of the unit's pull requests has the destroy label.
    pub has_destroy_label: bool,
    /// The changes of a held plan that a person has accepted. They are in `changes` too.
    pub accepted: Vec<ReviewedChange>,
    pub pulls: BTreeSet<PullNumber>,
}

/// Whether the action makes a new object, all of whose values are then listed.
pub fn creates(action: &ChangeAction) -> bool {
    matches!(
        action,
        ChangeAction::Create
            | ChangeAction::Replace
            | ChangeAction::CreateThenDelete
            | ChangeAction::ForgetAndCreate
    )
}

/// Whether either path is within the other.
fn overlaps(path: &str, other: &str) -> bool {
    is_within(path, other) || is_within(other, path)
}

fn is_within(path: &str, outer: &str) -> bool {
    path.strip_prefix(outer)
        .is_some_and(|rest| outer.is_empty() || rest.is_empty() || rest.starts_with(['.', '[']))
}

impl Scrub for PlannedChanges {
    /// Marks as secret the values that hold a known secret. Nothing is masked, since masked texts cannot be compared.
    fn scrub(&mut self, scrubber: &Scrubber) {
        for change in &mut self.0 {
            for planned in change.values.values_mut() {
                if let PlannedValue::Known { value, is_secret } = planned {
                    *is_secret |= scrubber.finds(value);
                }
            }
        }
    }
}

impl PlannedChanges {
    /// A token differs in every plan, and changes no resource. So only its arrival is reviewed, and not its value.
    pub fn leave_open(&mut self, output: &str) {
        let address = format!("output.{output}");
        self.0
            .retain(|change| change.address != address || change.action != ChangeAction::Update);
        for change in self.0.iter_mut().filter(|change| change.address == address) {
            change.values = BTreeMap::from([(String::new(), PlannedValue::Unknown)]);
        }
    }

    /// Whether both plans do the same, whichever of their values were known to be secret.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let key = HashKey::of_store([0; 32]);
        self.review(&key) == other.review(&key)
    }

    /// What a plan that takes these changes back may do. The values are left open, since they are only allowed to a
    /// config that is again the very one from before.
    pub fn undo(&self) -> Vec<ReviewedChange> {
        self.0
            .iter()
            .filter(|change| !change.deposed)
            .filter_map(PlannedChange::undo)
            .collect()
    }

    pub fn review(&self, key: &HashKey) -> Vec<ReviewedChange> {
        self.0.iter().map(|change| change.review(key)).collect()
    }
}

/// Sets a value to `Any` wherever it differs in `other`, a plan of the same code. Returns those attributes' names.
pub fn allow_varying_values(
    changes: &mut [ReviewedChange],
    other: &[ReviewedChange],
) -> Vec<String> {
    let others: BTreeMap<&str, &ReviewedChange> = other
        .iter()
        .map(|change| (change.address.as_str(), change))
        .collect();
    let mut places = Vec::new();
    for change in changes {
        let Some(other) = others.get(change.address.as_str()) else {
            continue;
        };
        for (path, kept) in &mut change.values {
            if *kept != ReviewedValue::Any
                && other.values.get(path).is_some_and(|theirs| theirs != kept)
            {
                *kept = ReviewedValue::Any;
                places.push(change_at(&change.address, path));
            }
        }
    }
    places
}

fn change_at(address: &str, path: &str) -> String {
    if path.is_empty() {
        address.to_owned()
    } else {
        format!("{path} of {address}")
    }
}

impl PlannedChange {
    /// The change that takes this change back, with its values left open. `None` if the action has no opposite.
    fn undo(&self) -> Option<ReviewedChange> {
        let (action, paths) = match &self.action {
            ChangeAction::Create => (ChangeAction::Delete, Vec::new()),
            ChangeAction::Update => (ChangeAction::Update, self.values.keys().cloned().collect()),
            ChangeAction::Delete => (ChangeAction::Create, vec![String::new()]),
            ChangeAction::Replace | ChangeAction::CreateThenDelete => {
                (self.action.clone(), vec![String::new()])
            }
            ChangeAction::Keep
            | ChangeAction::Forget
            | ChangeAction::ForgetAndCreate
            | ChangeAction::Invoke
            | ChangeAction::Unknown(_) => {
                return None;
            }
        };
        let values = paths
            .into_iter()
            .map(|path| (path, ReviewedValue::Any))
            .collect();
        Some(ReviewedChange {
            address: self.address.clone(),
            action,
            values,
            pieces: BTreeSet::new(),
            before: None,
        })
    }

    fn review(&self, key: &HashKey) -> ReviewedChange {
        let values = self
            .values
            .iter()
            .map(|(path, planned)| (path.clone(), self.review_value(path, planned, key)));
        ReviewedChange {
            address: self.address.clone(),
            action: self.action.clone(),
            values: values.collect(),
            pieces: self.review_pieces(key),
            before: self.keyed_before(key),
        }
    }

    fn review_pieces(&self, key: &HashKey) -> BTreeSet<Digest> {
        let Some(key) = &key.private else {
            return BTreeSet::new();
        };
        let attributes = self.pieces.values().map(Pieces::digests);
        let digests = attributes
            .filter(|digests| digests.len() <= MAX_PIECES)
            .flatten();
        digests.map(|digest| Digest::keyed(key, digest)).collect()
    }

    /// The attributes whose every changed line or member is in one of `reviews`.
    fn reviewed_in_pieces(&self, reviews: &[&ReviewedChange], key: &HashKey) -> Vec<&String> {
        let Some(key) = &key.private else {
            return Vec::new();
        };
        let is_reviewed = |digest| {
            let keyed = Digest::keyed(key, digest);
            reviews
                .iter()
                .any(|reviewed| reviewed.pieces.contains(&keyed))
        };
        let covered = self
            .pieces
            .iter()
            .filter(|(_, pieces)| pieces.are_all(&is_reviewed));
        covered.map(|(attribute, _)| attribute).collect()
    }

    fn review_value(&self, path: &str, planned: &PlannedValue, key: &HashKey) -> ReviewedValue {
        match (planned, &key.private) {
            (PlannedValue::Null, _) => ReviewedValue::Null,
            (PlannedValue::Unknown, _)
            | (
                PlannedValue::Known {
                    is_secret: true, ..
                },
                None,
            ) => ReviewedValue::Any,
            (PlannedValue::Known { value, .. }, None) => {
                ReviewedValue::Hash(self.hash(path, value))
            }
            (PlannedValue::Known { value, .. }, Some(key)) => {
                ReviewedValue::KeyedHash(Digest::keyed(key, self.hash(path, value)))
            }
        }
    }

    /// The address and path are hashed too, so that the hashes do not reveal that two attributes are equal.
    fn hash(&self, path: &str, value: &Json) -> Digest {
        Hasher::default()
            .add(&self.address)
            .add(path)
            .add(Value::from(value).digest())
            .finish()
    }

    fn keyed_before(&self, key: &HashKey) -> Option<Digest> {
        Some(Digest::keyed(
            key.private.as_ref()?,
            Hasher::default()
                .add(&self.address)
                .add(self.before)
                .finish(),
        ))
    }

    /// What is left to review of this change in a unit that was deferred. A value that is unknown follows from another
    /// change.
    fn besides_awaited(&self) -> Option<Self> {
        if self.is_output {
            return None;
        }
        match self.action {
            ChangeAction::Create | ChangeAction::Keep => None,
            ChangeAction::Update => {
                let is_awaited =
                    |path: &str| self.awaited.iter().any(|awaited| overlaps(path, awaited));
                let mut rest = self.clone();
                rest.values
                    .retain(|path, value| *value != PlannedValue::Unknown && !is_awaited(path));
                (!rest.values.is_empty()).then_some(rest)
            }
            _ => Some(self.clone()),
        }
    }

    /// Whether this is the `reviewed` action, or what remains of it after an apply that stopped half-way.
    fn follows_from(&self, reviewed: &ChangeAction) -> bool {
        if self.action == *reviewed {
            return true;
        }
        match &self.action {
            ChangeAction::Keep => true,
            ChangeAction::Create | ChangeAction::Update if self.is_output => {
                *reviewed != ChangeAction::Delete
            }
            ChangeAction::Create | ChangeAction::Update => creates(reviewed),
            ChangeAction::Delete => self.deposed && creates(reviewed),
            ChangeAction::Replace | ChangeAction::CreateThenDelete => {
                creates(reviewed) && self.reason.as_deref() == Some(TAINTED)
            }
            ChangeAction::Forget
            | ChangeAction::ForgetAndCreate
            | ChangeAction::Invoke
            | ChangeAction::Unknown(_) => false,
        }
    }

    fn agrees(
        &self,
        path: &str,
        planned: &PlannedValue,
        reviewed: &ReviewedChange,
        key: &HashKey,
    ) -> bool {
        let mut outer =
            std::iter::once(0).chain(path.match_indices(['.', '[']).map(|(end, _)| end));
        if outer.any(|end| reviewed.values.get(&path[..end]) == Some(&ReviewedValue::Any)) {
            return true;
        }
        match (planned, reviewed.values.get(path)) {
            (_, Some(ReviewedValue::Any)) | (PlannedValue::Null, Some(ReviewedValue::Null)) => true,
            (PlannedValue::Null, None) => creates(&reviewed.action),
            (PlannedValue::Known { value, .. }, Some(ReviewedValue::Hash(hash))) => {
                self.hash(path, value) == *hash
            }
            (PlannedValue::Known { value, .. }, Some(ReviewedValue::KeyedHash(hash))) => key
                .private
                .is_some_and(|key| Digest::keyed(&key, self.hash(path, value)) == *hash),
            _ => false,
        }
    }

    /// A replacement may keep a value that its review did not have, as when another pull request was applied first.
    fn keeps(&self, path: &str, planned: &PlannedValue) -> bool {
        let Some(old_values) = &self.replaced else {
            return false;
        };
        match (planned, old_values.get(path)) {
            (
                PlannedValue::Known { value, .. },
                Some(PlannedValue::Known {
                    value: old_value, ..
                }),
            ) => value == old_value,
            (PlannedValue::Null, None) => {
                !old_values.keys().any(|old_path| overlaps(old_path, path))
            }
            _ => false,
        }
    }

    /// Whether this change has a value at `path`, above it or below it.
    fn sets(&self, path: &str) -> bool {
        self.values.contains_key(path)
            || self.values.keys().any(|set_path| overlaps(set_path, path))
    }

    /// One line for each way in which this change goes beyond `reviews`, the reviewed changes at its address.
    fn unreviewed(&self, reviews: &[&ReviewedChange], key: &HashKey) -> Vec<String> {
        if !reviews
            .iter()
            .any(|reviewed| self.follows_from(&reviewed.action))
        {
            return vec![format!(
                "{} {}: in no review",
                self.action.verb(),
                self.address
            )];
        }
        let mut values = self.values.iter().collect_vec();
        // For a new object, omitting a value that the review showed is a difference too.
        if creates(&self.action) {
            for path in reviews.iter().flat_map(|reviewed| reviewed.values.keys()) {
                if !self.sets(path) {
                    values.push((path, &PlannedValue::Null));
                }
            }
        }
        let in_pieces = self.reviewed_in_pieces(reviews, key);
        let mut lines = Vec::new();
        for (path, planned) in values {
            let is_covered = self.keeps(path, planned)
                || in_pieces.iter().any(|attribute| is_within(path, attribute))
                || reviews
                    .iter()
                    .any(|reviewed| self.agrees(path, planned, reviewed, key));
            if !is_covered {
                lines.push(format!(
                    "{}: not the value reviewed",
                    change_at(&self.address, path)
                ));
            }
        }
        lines.into_iter().unique().collect()
    }
}

impl ReviewedChange {
    /// The same change to the same attributes, whatever their values. `None` for a change that only deletes.
    pub fn with_any_values(&self) -> Option<Self> {
        if self.action == ChangeAction::Delete {
            return None;
        }
        let values = self
            .values
            .keys()
            .map(|path| (path.clone(), ReviewedValue::Any));
        Some(Self {
            values: values.collect(),
            before: None,
            ..self.clone()
        })
    }
}

impl ReviewedChanges {
    /// What is left to review of a plan that a person asked for with `-replace`: all but those replacements, and the
    /// values that follow from them.
    pub fn besides_replacements(&self, planned_changes: &PlannedChanges) -> PlannedChanges {
        let is_requested = |change: &PlannedChange| change.reason.as_deref() == Some(BY_REQUEST);
        let follows = |change: &PlannedChange| {
            change.action == ChangeAction::Update
                && change
                    .values
                    .values()
                    .all(|value| *value == PlannedValue::Unknown)
        };
        if self.has_unreviewed_commits || !planned_changes.0.iter().any(is_requested) {
            return planned_changes.clone();
        }
        let rest = planned_changes
            .0
            .iter()
            .filter(|change| !is_requested(change) && !follows(change));
        PlannedChanges(rest.cloned().collect())
    }

    /// For a unit whose state was changed by hand. Keeps only what was reviewed of the objects as they are now, since
    /// an earlier review may cover undoing the manual change without having shown that to the reviewer.
    pub fn of_present_objects(&self, planned_changes: &PlannedChanges, key: &HashKey) -> Self {
        let present: BTreeSet<Digest> = planned_changes
            .0
            .iter()
            .filter_map(|change| change.keyed_before(key))
            .collect();
        let mut kept = Self {
            was_deferred: false,
            ..self.clone()
        };
        kept.changes.retain(|change| {
            change
                .before
                .is_some_and(|before| present.contains(&before))
        });
        kept
    }

    /// One line for each thing that `planned_changes` does and no review shows.
    pub fn unreviewed(&self, planned_changes: &PlannedChanges, key: &HashKey) -> Vec<String> {
        let by_address = self
            .changes
            .iter()
            .into_group_map_by(|reviewed| reviewed.address.as_str());
        let mut lines = Vec::new();
        for change in &planned_changes.0 {
            let reviews = by_address
                .get(change.address.as_str())
                .map_or(&[][..], Vec::as_slice);
            if !self.was_deferred {
                lines.extend(change.unreviewed(reviews, key));
            } else if let Some(rest) = change.besides_awaited() {
                lines.extend(rest.unreviewed(reviews, key));
            }
        }
        lines
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::plan;

    /// One resource's change, as `show -json` has it.
    fn plan(actions: &[&str], before: Json, after: Json, more: Json) -> PlannedChanges {
        let mut entry = json!({"address": "a.b", "change": {"actions": actions, "before": before, "after": after}});
        for (name, value) in more.as_object().into_iter().flatten() {
            let holder = if name.starts_with("after_") {
                &mut entry["change"]
            } else {
                &mut entry
            };
            holder[name] = value.clone();
        }
        let text = json!({"resource_changes": [entry]}).to_string();
        plan::json::PlanJson::parse(&text)
            .unwrap()
            .changes(&Default::default(), &Default::default())
    }

    fn update(before: Json, after: Json) -> PlannedChanges {
        plan(&["update"], before, after, Json::Null)
    }

    fn create(after: Json) -> PlannedChanges {
        plan(&["create"], Json::Null, after, Json::Null)
    }

    fn keyed() -> HashKey {
        HashKey::from_handoff_key(Some(&"key".into()))
    }

    fn unreviewed(reviews: &[&PlannedChanges], fresh: &PlannedChanges) -> Vec<String> {
        let reviewed = reviews
            .iter()
            .flat_map(|planned_changes| planned_changes.review(&keyed()))
            .collect();
        ReviewedChanges {
            changes: reviewed,
            ..ReviewedChanges::default()
        }
        .unreviewed(fresh, &keyed())
    }

    #[test]
    fn order_and_format_do_not_matter_and_one_value_does() {
        let reviewed = create(
            serde_json::from_str(r#"{"n": 1.0, "policy": "{\"x\": 1, \"y\": 2}", "tags": {}}"#)
                .unwrap(),
        );
        assert!(
            unreviewed(
                &[&reviewed],
                &create(json!({"policy": "{\"y\":2,\"x\":1}", "n": 1}))
            )
            .is_empty()
        );
        assert_eq!(
            unreviewed(
                &[&reviewed],
                &create(json!({"policy": "{\"y\":2,\"x\":1}", "n": 2}))
            ),
            ["n of a.b: not the value reviewed"]
        );
        assert_eq!(
            unreviewed(&[&reviewed], &create(json!({"n": 1}))),
            ["policy of a.b: not the value reviewed"]
        );
    }

    #[test]
    fn two_reviews_add_up_and_drift_is_in_neither() {
        let before = json!({"x": 1, "y": 1, "z": 1});
        let first = update(before.clone(), json!({"x": 2, "y": 1, "z": 1}));
        let second = update(before.clone(), json!({"x": 1, "y": 2, "z": 1}));
        let both = json!({"x": 2, "y": 2, "z": 1});
        assert!(unreviewed(&[&first, &second], &update(before.clone(), both.clone())).is_empty());
        assert_eq!(
            unreviewed(&[&first], &update(before, both.clone())),
            ["y of a.b: not the value reviewed"]
        );
        assert_eq!(
            unreviewed(
                &[&first, &second],
                &update(json!({"x": 1, "y": 1, "z": 9}), both)
            )
            .len(),
            1
        );
    }

    #[test]
    fn a_replacement_may_keep_what_another_pull_request_has_set_since_its_review() {
        let replace = |before, after| plan(&["delete", "create"], before, after, Json::Null);
        let reviewed = replace(
            json!({"x": 1, "y": 1, "z": 1}),
            json!({"x": 1, "y": 2, "z": 1}),
        );
        assert!(
            unreviewed(
                &[&reviewed],
                &replace(json!({"x": 2, "y": 1}), json!({"x": 2, "y": 2}))
            )
            .is_empty()
        );
        assert_eq!(
            unreviewed(
                &[&reviewed],
                &replace(json!({"x": 2, "y": 1, "z": 1}), json!({"x": 3, "y": 2}))
            ),
            [
                "x of a.b: not the value reviewed",
                "z of a.b: not the value reviewed"
            ]
        );
    }

    #[test]
    fn an_unknown_value_matches_any_and_the_rest_of_a_half_done_apply_counts() {
        let reviewed = plan(
            &["create"],
            Json::Null,
            json!({"x": 1}),
            json!({"after_unknown": {"net": true}}),
        );
        let after = json!({"x": 1, "net": {"ids": [7]}});
        assert!(unreviewed(&[&reviewed], &create(after.clone())).is_empty());
        let replace = |reason| {
            plan(
                &["delete", "create"],
                json!({"x": 1}),
                after.clone(),
                json!({"action_reason": reason}),
            )
        };
        assert!(unreviewed(&[&reviewed], &replace(TAINTED)).is_empty());
        assert_eq!(
            unreviewed(&[&reviewed], &replace("replace_by_triggers")),
            ["replace a.b: in no review"]
        );
        assert!(unreviewed(&[&replace("replace_by_triggers")], &create(after)).is_empty());
        let delete = |more| plan(&["delete"], json!({"x": 1}), Json::Null, more);
        assert!(unreviewed(&[&reviewed], &delete(json!({"deposed": "0a"}))).is_empty());
        assert_eq!(unreviewed(&[&reviewed], &delete(Json::Null)).len(), 1);
    }

    #[test]
    fn undoing_an_apply_covers_the_way_back_and_no_other_attribute() {
        let undo = |applied: &PlannedChanges, fresh: &PlannedChanges| {
            ReviewedChanges {
                changes: applied.undo(),
                ..ReviewedChanges::default()
            }
            .unreviewed(fresh, &keyed())
        };
        let old = json!({"x": 1, "tags": null, "list": [1, 2]});
        let new = json!({"x": 2, "tags": {"a": 1}, "list": [1]});
        let applied = update(old.clone(), new.clone());
        assert!(undo(&applied, &update(new, old)).is_empty());
        assert_eq!(
            undo(&applied, &update(json!({"y": 1}), json!({"y": 2}))),
            ["y of a.b: not the value reviewed"]
        );
        let delete = plan(&["delete"], json!({"x": 1}), Json::Null, Json::Null);
        assert!(undo(&create(json!({"x": 1})), &delete).is_empty());
        assert!(undo(&delete, &create(json!({"x": 1}))).is_empty());
        assert_eq!(undo(&applied, &delete), ["delete a.b: in no review"]);
    }

    #[test]
    fn after_a_change_by_hand_only_a_review_of_the_changed_object_counts() {
        let replace = |size| {
            plan(
                &["delete", "create"],
                json!({"size": size}),
                json!({"size": 1}),
                Json::Null,
            )
        };
        let is_covered = |reviewed: &PlannedChanges| {
            let changes = [reviewed.review(&keyed()), reviewed.undo()].concat();
            let reviews = ReviewedChanges {
                changes,
                was_deferred: true,
                ..ReviewedChanges::default()
            };
            reviews
                .of_present_objects(&replace(9), &keyed())
                .unreviewed(&replace(9), &keyed())
                .is_empty()
        };
        assert_eq!(
            [is_covered(&replace(1)), is_covered(&replace(9))],
            [false, true]
        );
    }

    #[test]
    fn a_deferred_unit_may_create_and_follow_what_it_waited_for() {
        let deferred = ReviewedChanges {
            was_deferred: true,
            ..ReviewedChanges::default()
        };
        assert!(
            deferred
                .unreviewed(&create(json!({"x": 1})), &keyed())
                .is_empty()
        );
        let before = json!({"host": {"name": "a"}, "size": 1});
        for (size, is_covered) in [(1, true), (2, false)] {
            let mut fresh = update(before.clone(), json!({"host": {"name": "b"}, "size": size}));
            assert!(!deferred.unreviewed(&fresh, &keyed()).is_empty());
            fresh.0[0].awaited = vec!["host".into()];
            assert_eq!(deferred.unreviewed(&fresh, &keyed()).is_empty(), is_covered);
        }
        for actions in [
            &["delete"][..],
            &["create", "delete"],
            &["forget"],
            &["melt"],
        ] {
            assert_eq!(
                deferred
                    .unreviewed(&plan(actions, json!({}), json!({}), Json::Null), &keyed())
                    .len(),
                1
            );
        }
    }

    #[test]
    fn without_the_key_a_review_is_the_same_whatever_the_secret() {
        let with = |pin: &str| {
            plan(
                &["create"],
                Json::Null,
                json!({"pin": pin}),
                json!({"after_sensitive": {"pin": true}}),
            )
        };
        assert_eq!(
            with("1").review(&HashKey::from_handoff_key(None)),
            with("2").review(&HashKey::from_handoff_key(None))
        );
        assert_ne!(
            with("1").review(&keyed()),
            with("1").review(&HashKey::from_handoff_key(Some(&"other".into())))
        );
        assert_eq!(unreviewed(&[&with("1")], &with("2")).len(), 1);
    }
}

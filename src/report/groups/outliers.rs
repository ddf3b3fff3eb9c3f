//! Groups that are nearly alike: those that stray from a larger one, and those that differ in values alone.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use indexmap::IndexMap;
use itertools::Itertools;

use super::{Group, Outlier};
use crate::model::plan::{AttributeEdit, Change, Delta};

/// How many of the largest groups an outlier is compared with.
const MAX_REFERENCES: usize = 20;
/// Fewer lookalikes than this are easier to read one by one.
const MIN_LOOKALIKES: usize = 3;

/// Merges single-unit groups that differ only in values, such as their subnet, into one group that lists those values.
/// Larger groups keep their positions, since outliers refer to them by index.
pub(super) fn gather_lookalikes(
    all: Vec<Group>,
    mut outliers: Option<&mut Vec<Outlier>>,
) -> Vec<Group> {
    let (mut groups, lone): (Vec<Group>, Vec<Group>) =
        all.into_iter().partition(|group| group.alone.is_none());
    let mut by_shape: IndexMap<Vec<Change>, Vec<Group>> = IndexMap::new();
    for group in lone {
        by_shape
            .entry(
                group
                    .changes
                    .iter()
                    .map(|change| without_values(change))
                    .collect(),
            )
            .or_default()
            .push(group);
    }
    for (shape, mut alike) in by_shape
        .into_iter()
        .sorted_by_key(|(_, alike)| Reverse(alike.len()))
    {
        if alike.len() < MIN_LOOKALIKES {
            for group in alike {
                groups.push(Group {
                    changes: group.alone.clone().unwrap_or_default(),
                    ..group
                });
            }
            continue;
        }
        let deviants = if outliers.is_some() {
            take_outliers(&mut alike)
        } else {
            Vec::new()
        };
        let family = merge(shape, alike);
        if let Some(outliers) = &mut outliers {
            outliers.extend(
                deviants
                    .into_iter()
                    .map(|group| Outlier::new(group, groups.len(), &family)),
            );
        }
        groups.push(family);
    }
    groups
}

fn without_values(change: &Change) -> Change {
    let blank = |edit: &AttributeEdit| AttributeEdit {
        delta: Delta::Varies,
        ..edit.clone()
    };
    Change {
        edits: change.edits.iter().map(blank).collect(),
        ..change.clone()
    }
}

fn without_edits(change: &Change) -> Change {
    Change {
        edits: Vec::new(),
        ..change.clone()
    }
}

/// Makes one group of the groups in `alike`. `shared` holds the changes that they all have, without values.
fn merge(mut shared: Vec<Change>, alike: Vec<Group>) -> Group {
    for (position, change) in shared.iter_mut().enumerate() {
        for (line, edit) in change.edits.iter_mut().enumerate() {
            let mut deltas = alike
                .iter()
                .map(|group| &group.changes[position].edits[line].delta);
            edit.delta = deltas.all_equal_value().map_or(Delta::Varies, Clone::clone);
        }
    }
    let mut variants = Vec::new();
    for group in &alike {
        let label = group.subjects.iter().map(|only| &only.label).join("");
        let changes = group
            .changes
            .iter()
            .zip(&shared)
            .filter_map(|(change, shared)| varying_part(change, shared));
        variants.push((label, changes.collect()));
    }
    Group {
        variants,
        subjects: alike.into_iter().flat_map(|group| group.subjects).collect(),
        changes: shared.into_iter().map(Arc::new).collect(),
        alone: None,
    }
}

/// `change` with only the edits that vary in `shared`. `None` if no edit varies.
fn varying_part(change: &Change, shared: &Change) -> Option<Arc<Change>> {
    let varying = change
        .edits
        .iter()
        .zip(&shared.edits)
        .filter(|(_, shared_edit)| shared_edit.delta == Delta::Varies);
    let edits = varying.map(|(edit, _)| edit.clone()).collect_vec();
    if edits.is_empty() {
        return None;
    }
    Some(Arc::new(Change {
        edits,
        ..change.clone()
    }))
}

/// The groups in `alike` all change the same attributes. Removes and returns the groups that differ from a value that
/// at least three quarters share.
fn take_outliers(alike: &mut Vec<Group>) -> Vec<Group> {
    let deltas_by_group = alike
        .iter()
        .map(|group| {
            group
                .changes
                .iter()
                .flat_map(|change| &change.edits)
                .map(|edit| &edit.delta)
                .collect_vec()
        })
        .collect_vec();
    let mut norms = Vec::new();
    for line in 0..deltas_by_group.first().map_or(0, Vec::len) {
        let frequencies = deltas_by_group.iter().map(|deltas| deltas[line]).counts();
        if let Some((usual, _)) = frequencies
            .into_iter()
            .find(|(_, times)| times * 4 >= alike.len() * 3)
        {
            norms.push((line, usual));
        }
    }
    let is_outlier = deltas_by_group
        .iter()
        .map(|deltas| norms.iter().any(|(line, usual)| deltas[*line] != *usual))
        .collect_vec();
    if is_outlier.iter().filter(|is_outlier| !**is_outlier).count() < MIN_LOOKALIKES {
        return Vec::new();
    }
    let mut is_outlier = is_outlier.into_iter();
    alike
        .extract_if(.., |_| is_outlier.next() == Some(true))
        .collect()
}

pub(super) fn split_off_outliers(all: Vec<Group>) -> (Vec<Group>, Vec<Outlier>) {
    let mut groups = Vec::new();
    let mut outliers = Vec::new();
    for group in all {
        match nearest_larger_group(&group, &groups) {
            Some(nearest) => outliers.push(Outlier::new(group, nearest, &groups[nearest])),
            None => groups.push(group),
        }
    }
    (groups, outliers)
}

/// The position in `others` of the group that is most like `group`. Only a much larger group counts, and only if
/// `group` touches at least half of its changes. The first of equals wins.
fn nearest_larger_group(group: &Group, others: &[Group]) -> Option<usize> {
    let size = group.subjects.len();
    let much_larger_size = (3 * size).min(size * size + 1);
    let addresses: BTreeSet<&str> = group
        .changes
        .iter()
        .map(|change| change.address.as_str())
        .collect();
    // Equal changes are interned, so they have equal pointers.
    let pointers: BTreeSet<_> = group.changes.iter().map(Arc::as_ptr).collect();
    let mut candidates = Vec::new();
    for (position, other) in others.iter().enumerate().take(MAX_REFERENCES) {
        if other.subjects.len() < much_larger_size {
            continue;
        }
        let touched = other
            .changes
            .iter()
            .filter(|change| addresses.contains(change.address.as_str()))
            .count();
        let same = other
            .changes
            .iter()
            .filter(|change| pointers.contains(&Arc::as_ptr(change)))
            .count();
        let distance = group.changes.len() + other.changes.len() - same - touched;
        if touched * 2 >= other.changes.len() {
            candidates.push((distance, position));
        }
    }
    candidates.into_iter().min().map(|(_, position)| position)
}

impl Outlier {
    fn new(group: Group, nearest: usize, reference: &Group) -> Self {
        Self {
            differing: differing_changes(&group, reference),
            lacks: lacking_changes(&group, reference),
            group,
            nearest,
        }
    }
}

/// What tells the object of a change from the other objects in a plan.
fn object_key(change: &Change) -> (&str, bool) {
    (&change.address, change.deposed)
}

/// The changes of `group` that `reference` lacks, or has with other values.
fn differing_changes(group: &Group, reference: &Group) -> Vec<Arc<Change>> {
    let usual_changes: HashMap<_, _> = reference
        .changes
        .iter()
        .map(|change| (object_key(change), change))
        .collect();
    let mut differing = Vec::new();
    for change in &group.changes {
        if let Some(usual) = usual_changes.get(&object_key(change))
            && without_edits(usual) == without_edits(change)
        {
            let edits = change
                .edits
                .iter()
                .filter(|edit| !covers(usual, edit))
                .cloned()
                .collect_vec();
            if !edits.is_empty() {
                differing.push(Arc::new(Change {
                    edits,
                    ..without_edits(change)
                }));
            }
        } else {
            differing.push(change.clone());
        }
    }
    differing
}

/// Whether `change` has `edit`, or a value that varies at the same path.
fn covers(change: &Change, edit: &AttributeEdit) -> bool {
    change
        .edits
        .iter()
        .any(|other| other == edit || other.path == edit.path && other.delta == Delta::Varies)
}

/// The changes of `reference` that `group` lacks, as `Outlier::lacks` holds them.
fn lacking_changes(group: &Group, reference: &Group) -> Vec<(Arc<Change>, Option<String>)> {
    let changes: HashMap<_, _> = group
        .changes
        .iter()
        .map(|change| (object_key(change), change))
        .collect();
    let mut lacking = Vec::new();
    for usual in &reference.changes {
        let Some(&change) = changes.get(&object_key(usual)) else {
            lacking.push((usual.clone(), None));
            continue;
        };
        if change == usual || change.action != usual.action {
            continue;
        }
        for usual_edit in &usual.edits {
            if change.edits.iter().all(|edit| edit.path != usual_edit.path) {
                lacking.push((usual.clone(), Some(usual_edit.path.clone())));
            }
        }
    }
    lacking
}

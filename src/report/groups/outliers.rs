//! Groups that are nearly alike: those that stray from a larger one, and those that differ in values alone.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use indexmap::IndexMap;
use itertools::Itertools;

use super::{Group, Outlier};
use crate::model::plan::{Change, Delta, Edit};

/// How many of the largest groups an outlier is compared with.
const MAX_REFERENCES: usize = 20;
/// Fewer lookalikes than this are easier to read one by one.
const MIN_LOOKALIKES: usize = 3;

/// Merges single-unit groups that differ only in values, such as their subnet, into one group that lists those values.
/// Larger groups keep their positions, since outliers refer to them by index.
pub(super) fn gather_lookalikes(all: Vec<Group>, mut outliers: Option<&mut Vec<Outlier>>) -> Vec<Group> {
    let (mut groups, lone): (Vec<Group>, Vec<Group>) = all.into_iter().partition(|group| group.alone.is_none());
    let shape = |change: &Change| {
        let blank = |edit: &Edit| Edit { delta: Delta::Varies, ..edit.clone() };
        Change { edits: change.edits.iter().map(blank).collect(), ..change.clone() }
    };
    let mut by_shape: IndexMap<Vec<Change>, Vec<Group>> = IndexMap::new();
    for group in lone {
        by_shape.entry(group.changes.iter().map(|change| shape(change)).collect()).or_default().push(group);
    }
    for (mut shared, mut alike) in by_shape.into_iter().sorted_by_key(|(_, alike)| Reverse(alike.len())) {
        if alike.len() < MIN_LOOKALIKES {
            groups.extend(
                alike.into_iter().map(|group| Group { changes: group.alone.clone().unwrap_or_default(), ..group }),
            );
            continue;
        }
        let deviants = if outliers.is_some() { take_outliers(&mut alike) } else { Vec::new() };
        for (position, change) in shared.iter_mut().enumerate() {
            for (line, edit) in change.edits.iter_mut().enumerate() {
                let mut deltas = alike.iter().map(|group| &group.changes[position].edits[line].delta);
                edit.delta = deltas.all_equal_value().map_or(Delta::Varies, Clone::clone);
            }
        }
        let own_part = |(own, shared): (&Arc<Change>, &Change)| {
            let varying = own.edits.iter().zip(&shared.edits).filter(|(_, shared)| shared.delta == Delta::Varies);
            let edits = varying.map(|(own, _)| own.clone()).collect_vec();
            (!edits.is_empty()).then(|| Arc::new(Change { edits, ..(**own).clone() }))
        };
        let variant = |group: &Group| {
            (
                group.subjects.iter().map(|only| &only.label).join(""),
                group.changes.iter().zip(&shared).filter_map(own_part).collect(),
            )
        };
        let family = Group {
            variants: alike.iter().map(variant).collect(),
            subjects: alike.into_iter().flat_map(|group| group.subjects).collect(),
            changes: shared.into_iter().map(Arc::new).collect(),
            alone: None,
        };
        if let Some(outliers) = &mut outliers {
            outliers.extend(deviants.into_iter().map(|group| Outlier::new(group, groups.len(), &family)));
        }
        groups.push(family);
    }
    groups
}

/// `alike` all change the same attributes. Removes and returns those that differ from a value that at least three
/// quarters share.
fn take_outliers(alike: &mut Vec<Group>) -> Vec<Group> {
    let deltas = alike
        .iter()
        .map(|group| group.changes.iter().flat_map(|change| &change.edits).map(|edit| &edit.delta).collect_vec())
        .collect_vec();
    let usual = |line: usize| {
        deltas.iter().map(|own| own[line]).counts().into_iter().find(|(_, times)| times * 4 >= deltas.len() * 3)
    };
    let norms = (0..deltas.first().map_or(0, Vec::len)).filter_map(|line| Some((line, usual(line)?.0))).collect_vec();
    let is_outlier = deltas.iter().map(|own| norms.iter().any(|(line, usual)| own[*line] != *usual)).collect_vec();
    if is_outlier.iter().filter(|is_outlier| !**is_outlier).count() < MIN_LOOKALIKES {
        return Vec::new();
    }
    let mut is_outlier = is_outlier.into_iter();
    alike.extract_if(.., |_| is_outlier.next() == Some(true)).collect()
}

pub(super) fn split_off_outliers(all: Vec<Group>) -> (Vec<Group>, Vec<Outlier>) {
    let (mut groups, mut outliers): (Vec<Group>, Vec<Outlier>) = Default::default();
    for group in all {
        let size = group.subjects.len();
        let addresses: BTreeSet<&str> = group.changes.iter().map(|change| change.address.as_str()).collect();
        let is_much_larger = |other: &Group| other.subjects.len() >= (3 * size).min(size * size + 1);
        let likeness = |(position, other): (usize, &Group)| {
            let touched = other.changes.iter().filter(|change| addresses.contains(change.address.as_str())).count();
            let own: BTreeSet<_> = group.changes.iter().map(Arc::as_ptr).collect();
            let same = other.changes.iter().filter(|change| own.contains(&Arc::as_ptr(change))).count();
            (touched * 2 >= other.changes.len())
                .then_some((Reverse(group.changes.len() + other.changes.len() - same - touched), Reverse(position)))
        };
        let references = groups.iter().enumerate().take(MAX_REFERENCES).filter(|(_, other)| is_much_larger(other));
        let Some((_, Reverse(nearest))) = references.filter_map(likeness).max() else {
            groups.push(group);
            continue;
        };
        outliers.push(Outlier::new(group, nearest, &groups[nearest]));
    }
    (groups, outliers)
}

impl Outlier {
    fn new(group: Group, nearest: usize, reference: &Group) -> Self {
        let key = |change: &'_ Arc<Change>| (change.address.clone(), change.deposed);
        let theirs: HashMap<_, _> = reference.changes.iter().map(|change| (key(change), change)).collect();
        let ours: HashMap<_, _> = group.changes.iter().map(|change| (key(change), change)).collect();
        let bare = |change: &Change| Change { edits: Vec::new(), ..change.clone() };
        let own_part = |change: &Arc<Change>| {
            let Some(other) = theirs.get(&key(change)).filter(|other| bare(other) == bare(change)) else {
                return Some(change.clone());
            };
            let is_shared = |edit: &Edit| {
                other
                    .edits
                    .iter()
                    .any(|theirs| theirs == edit || theirs.path == edit.path && theirs.delta == Delta::Varies)
            };
            let edits = change.edits.iter().filter(|edit| !is_shared(edit)).cloned().collect_vec();
            (!edits.is_empty()).then(|| Arc::new(Change { edits, ..bare(change) }))
        };
        let lacking = |change: &Arc<Change>| match ours.get(&key(change)) {
            None => vec![(change.clone(), None)],
            Some(own) if own == &change || own.action != change.action => Vec::new(),
            Some(own) => {
                let untouched = change.edits.iter().filter(|edit| own.edits.iter().all(|ours| ours.path != edit.path));
                untouched.map(|edit| (change.clone(), Some(edit.path.clone()))).collect()
            }
        };
        let (own, lacks) =
            (group.changes.iter().filter_map(own_part).collect(), reference.changes.iter().flat_map(lacking).collect());
        Self { group, nearest, own, lacks }
    }
}

//! Groups units by what changes in them, and finds those that differ from the rest.

mod outliers;
mod spellings;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use indexmap::IndexMap;
use itertools::Itertools;

use self::{
    outliers::{gather_lookalikes, split_off_outliers},
    spellings::{Spellings, factored},
};
use super::names::UnitNames;
use crate::model::{
    outcome::Outcome,
    plan::{Action, Change},
};

/// A unit, or one cluster's part of a state that holds many clusters.
#[derive(Clone)]
pub struct GroupSubject {
    pub label: String,
    pub is_cluster: bool,
}

pub struct Group {
    pub subjects: Vec<GroupSubject>,
    /// Sorted by danger.
    pub changes: Vec<Arc<Change>>,
    /// Where the subjects get the same changes with values of their own: each one's label and values.
    pub variants: Vec<(String, Vec<Arc<Change>>)>,
    /// If the group has only one subject: its changes with no names replaced by placeholders.
    alone: Option<Vec<Arc<Change>>>,
}

/// A small group whose changes are nearly those of a larger one.
pub struct Outlier {
    pub group: Group,
    /// The index of that larger group in `Analysis::groups`.
    pub nearest: usize,
    /// Its changes that the larger group lacks, or has with other values.
    pub own: Vec<Arc<Change>>,
    /// The larger group's changes that it lacks, each with the missing attribute, or `None` if all of it is missing.
    pub lacks: Vec<(Arc<Change>, Option<String>)>,
}

/// One delete or replacement, with every subject in which it happens.
pub struct Danger {
    pub change: Change,
    pub subjects: Vec<GroupSubject>,
    pub is_protected: bool,
}

pub struct Analysis {
    /// The worst action first, and then the rarest, which is the likeliest to be a mistake.
    pub dangers: Vec<Danger>,
    pub outliers: Vec<Outlier>,
    /// The largest first.
    pub groups: Vec<Group>,
    pub drift: Vec<Group>,
}

struct Share<'a> {
    subject: GroupSubject,
    names: UnitNames,
    changes: Vec<&'a Change>,
    protected: &'a [String],
}

impl Analysis {
    pub fn of(outcomes: &[Outcome]) -> Self {
        let changing = outcomes.iter().flat_map(|outcome| shares(outcome, outcome.changes())).collect_vec();
        let drifting = outcomes
            .iter()
            .flat_map(|outcome| shares(outcome, outcome.plan.as_ref().map_or(&[], |plan| &plan.drift)))
            .collect_vec();
        let (groups, mut outliers) = split_off_outliers(group(&changing));
        let groups = gather_lookalikes(groups, Some(&mut outliers));
        outliers.sort_by_key(|outlier| {
            (!outlier.own.iter().any(|change| change.is_dangerous()), outlier.group.subjects.len())
        });
        Self { dangers: dangers(&changing), outliers, groups, drift: gather_lookalikes(group(&drifting), None) }
    }
}

fn shares<'a>(outcome: &'a Outcome, changes: &'a [Change]) -> Vec<Share<'a>> {
    let members: BTreeSet<&str> = outcome.plan.iter().flat_map(|plan| &plan.members).map(String::as_str).collect();
    let member = |change: &&'a Change| {
        change.address.split("[\"").skip(1).filter_map(|rest| members.get(rest.split_once("\"]")?.0).copied()).next()
    };
    let mut by_member: BTreeMap<Option<&str>, Vec<&Change>> = BTreeMap::new();
    changes.iter().for_each(|change| by_member.entry(member(&change)).or_default().push(change));
    let share = |(member, changes): (Option<&str>, _)| Share {
        subject: GroupSubject {
            label: member.map_or_else(|| outcome.id.to_string(), |member| format!("{}[\"{member}\"]", outcome.id)),
            is_cluster: outcome.is_cluster || member.is_some(),
        },
        names: UnitNames::new(
            member.map(|member| ("cluster".to_owned(), member.to_owned())).into_iter().chain(outcome.names.clone()),
        ),
        changes,
        protected: &outcome.protected,
    };
    by_member.into_iter().map(share).collect()
}

fn group(shares: &[Share<'_>]) -> Vec<Group> {
    let spellings = Spellings::count(shares);
    let mut interned: indexmap::IndexSet<Arc<Change>> = indexmap::IndexSet::new();
    let mut by_changes: IndexMap<Vec<usize>, Vec<&Share<'_>>> = IndexMap::new();
    for share in shares {
        let changes =
            share.changes.iter().map(|change| interned.insert_full(Arc::new(spellings.common(change, &share.names))).0);
        by_changes.entry(changes.sorted().collect()).or_default().push(share);
    }
    let group = |(changes, shares): (Vec<usize>, Vec<&Share<'_>>)| Group {
        subjects: shares.iter().map(|share| share.subject.clone()).collect(),
        changes: by_danger(changes.iter().map(|position| interned[*position].clone())),
        variants: Vec::new(),
        alone: shares
            .iter()
            .exactly_one()
            .ok()
            .map(|only| by_danger(only.changes.iter().map(|change| Arc::new((*change).clone())))),
    };
    by_changes
        .into_iter()
        .map(group)
        .sorted_by_key(|group| {
            (Reverse(group.subjects.len()), !group.changes.iter().any(|change| change.is_dangerous()))
        })
        .collect()
}

fn by_danger(changes: impl Iterator<Item = Arc<Change>>) -> Vec<Arc<Change>> {
    changes.sorted_by(|a, b| (a.kind.is_none(), a).cmp(&(b.kind.is_none(), b))).collect()
}

fn dangers(shares: &[Share<'_>]) -> Vec<Danger> {
    let mut dangers: IndexMap<_, (BTreeSet<&str>, Vec<GroupSubject>)> = IndexMap::new();
    for share in shares {
        for change in share.changes.iter().filter(|change| change.is_dangerous()) {
            let general =
                Change { address: factored(&change.address, &share.names), edits: Vec::new(), ..(*change).clone() };
            let (addresses, subjects) =
                dangers.entry((general, share.protected.contains(&change.address))).or_default();
            addresses.insert(&change.address);
            subjects.push(share.subject.clone());
        }
    }
    let danger = |((mut change, is_protected), (addresses, subjects)): ((Change, bool), (BTreeSet<&str>, _))| {
        if let Ok(only) = addresses.into_iter().exactly_one() {
            change.address = only.to_owned();
        }
        Danger { change, subjects, is_protected }
    };
    let rank = |danger: &Danger| (!danger.is_protected, danger.change.action >= Action::Replace, danger.subjects.len());
    dangers.into_iter().map(danger).sorted_by_key(rank).collect()
}

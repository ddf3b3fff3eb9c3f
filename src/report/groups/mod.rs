//! Groups units by what changes in them, and finds those that differ from the rest.

mod outliers;
mod spellings;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;

use self::{
    outliers::{gather_lookalikes, split_off_outliers},
    spellings::{Spellings, factored},
};
use super::names::UnitNames;
use crate::model::{
    outcome::Outcome,
    plan::{Change, ChangeAction},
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
    /// The index of the larger group in `Analysis::groups`.
    pub nearest: usize,
    /// The outlier's changes that the larger group lacks, or has with other values.
    pub differing: Vec<Arc<Change>>,
    /// The larger group's changes that the outlier lacks, each with the missing attribute, or `None` if the whole
    /// change is missing.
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
        let changing = outcomes
            .iter()
            .flat_map(|outcome| shares(outcome, outcome.changes()))
            .collect_vec();
        let drifting = outcomes
            .iter()
            .flat_map(|outcome| {
                shares(
                    outcome,
                    outcome.plan.as_ref().map_or(&[], |plan| &plan.drift),
                )
            })
            .collect_vec();
        let (groups, mut outliers) = split_off_outliers(group(&changing));
        let groups = gather_lookalikes(groups, Some(&mut outliers));
        outliers.sort_by_key(|outlier| {
            (
                !outlier.differing.iter().any(|change| change.is_dangerous()),
                outlier.group.subjects.len(),
            )
        });
        Self {
            dangers: dangers(&changing),
            outliers,
            groups,
            drift: gather_lookalikes(group(&drifting), None),
        }
    }
}

fn shares<'a>(outcome: &'a Outcome, changes: &'a [Change]) -> Vec<Share<'a>> {
    let members: BTreeSet<&str> = outcome
        .plan
        .iter()
        .flat_map(|plan| &plan.members)
        .map(String::as_str)
        .collect();
    let mut by_member: BTreeMap<Option<&str>, Vec<&Change>> = BTreeMap::new();
    for change in changes {
        by_member
            .entry(member_in(&change.address, &members))
            .or_default()
            .push(change);
    }
    let mut shares = Vec::new();
    for (member, changes) in by_member {
        let mut label = outcome.id.to_string();
        let mut names = Vec::new();
        if let Some(member) = member {
            label.push_str(&format!("[\"{member}\"]"));
            names.push(("cluster".to_owned(), member.to_owned()));
        }
        names.extend(outcome.names.clone());
        shares.push(Share {
            subject: GroupSubject {
                label,
                is_cluster: outcome.is_cluster || member.is_some(),
            },
            names: UnitNames::new(names),
            changes,
            protected: &outcome.protected,
        });
    }
    shares
}

/// The first instance key in `address` that is one of `members`.
fn member_in<'a>(address: &str, members: &BTreeSet<&'a str>) -> Option<&'a str> {
    address.split("[\"").skip(1).find_map(|rest| {
        let (key, _) = rest.split_once("\"]")?;
        members.get(key).copied()
    })
}

fn group(shares: &[Share<'_>]) -> Vec<Group> {
    let spellings = Spellings::count(shares);
    let mut interned: IndexSet<Arc<Change>> = IndexSet::new();
    let mut by_changes: IndexMap<Vec<usize>, Vec<&Share<'_>>> = IndexMap::new();
    for share in shares {
        let changes = share.changes.iter().map(|change| {
            interned
                .insert_full(Arc::new(spellings.common(change, &share.names)))
                .0
        });
        by_changes
            .entry(changes.sorted().collect())
            .or_default()
            .push(share);
    }
    let mut groups = Vec::new();
    for (positions, shares) in by_changes {
        let alone = match shares.as_slice() {
            [only] => Some(by_danger(
                only.changes
                    .iter()
                    .map(|change| Arc::new((*change).clone())),
            )),
            _ => None,
        };
        groups.push(Group {
            subjects: shares.iter().map(|share| share.subject.clone()).collect(),
            changes: by_danger(positions.iter().map(|position| interned[*position].clone())),
            variants: Vec::new(),
            alone,
        });
    }
    groups.sort_by_key(|group| {
        (
            Reverse(group.subjects.len()),
            !group.changes.iter().any(|change| change.is_dangerous()),
        )
    });
    groups
}

fn by_danger(changes: impl Iterator<Item = Arc<Change>>) -> Vec<Arc<Change>> {
    changes
        .sorted_by(|a, b| (a.kind.is_none(), a).cmp(&(b.kind.is_none(), b)))
        .collect()
}

fn dangers(shares: &[Share<'_>]) -> Vec<Danger> {
    let mut by_change: IndexMap<_, (BTreeSet<&str>, Vec<GroupSubject>)> = IndexMap::new();
    for share in shares {
        for change in share.changes.iter().filter(|change| change.is_dangerous()) {
            let general = Change {
                address: factored(&change.address, &share.names),
                edits: Vec::new(),
                ..(*change).clone()
            };
            let (addresses, subjects) = by_change
                .entry((general, share.protected.contains(&change.address)))
                .or_default();
            addresses.insert(&change.address);
            subjects.push(share.subject.clone());
        }
    }
    let mut dangers = Vec::new();
    for ((mut change, is_protected), (addresses, subjects)) in by_change {
        if let Ok(only) = addresses.into_iter().exactly_one() {
            change.address = only.to_owned();
        }
        dangers.push(Danger {
            change,
            subjects,
            is_protected,
        });
    }
    dangers.sort_by_key(|danger| {
        (
            !danger.is_protected,
            danger.change.action >= ChangeAction::Replace,
            danger.subjects.len(),
        )
    });
    dangers
}

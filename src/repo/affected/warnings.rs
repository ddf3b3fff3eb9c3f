//! Warns of edits that do less than their author is likely to think.

use itertools::Itertools;

use super::{
    Base, KeyPath, Place, Problem, SelectedAs, Selection, fold, reasons,
    renames::{self, Lookalikes},
};
use crate::{
    model::time::Moment,
    repo::{
        config::FILE_NAME,
        fleet::{
            Fleet,
            unit::Unit,
            wave_places::{self, WavePlace},
        },
    },
};

/// Warns of edits that have less effect than their author probably expects.
pub fn warnings(base: &Base, head: &Fleet, selection: &Selection, now: Moment) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (id, selected) in selection.iter() {
        if selected.change != SelectedAs::Downstream
            && let Some(unit) = head.units.get(id)
        {
            problems.extend(frozen(head, unit, now));
            problems.extend(manual(unit));
        }
    }
    if let Some(base) = base.fleet() {
        problems.extend(unread_var_files(base, head));
        problems.extend(orphans(base, head, selection));
        problems.extend(held_back(base, head, selection));
        problems.extend(skipped_guards(base, head, now));
    }
    fold(problems)
}

fn manual(unit: &Unit) -> Option<Problem> {
    if !unit.config.is_manual {
        return None;
    }
    let fix = "after the merge, name it in `--only`, or in `units` of a manual run";
    Some(
        unit.config
            .at
            .child("manual")
            .place()
            .warning("a manual unit is planned, and not applied", fix)
            .about(&unit.id),
    )
}

fn frozen(head: &Fleet, unit: &Unit, now: Moment) -> Option<Problem> {
    let (scope, _) = head.freeze(unit, now)?;
    let (place, subject) = match (scope, &unit.cluster, head.config.wave(unit.wave)) {
        ("cluster", Some(cluster), _) => (
            cluster.place(&KeyPath::dotted("frozen")),
            cluster.id.as_str(),
        ),
        ("wave", _, Some(wave)) => (wave.at.child("frozen").place(), wave.name.as_str()),
        _ => (unit.config.at.child("frozen").place(), unit.id.as_str()),
    };
    let fix = format!("remove `frozen` to apply changes to this {scope}");
    Some(
        place
            .warning(format!("a frozen {scope} is planned, and not applied"), fix)
            .about(subject),
    )
}

fn unread_var_files(base: &Fleet, head: &Fleet) -> Vec<Problem> {
    let edited = head
        .unread_var_files
        .iter()
        .filter(|(file, digest)| base.unread_var_files.get(*file) != Some(digest));
    let message = "this var file changed, and no unit reads it";
    edited
        .map(|(file, _)| Place::file(file).warning(message, "name it in a stack's `var_files`"))
        .collect()
}

fn skipped_guards(base: &Fleet, head: &Fleet, now: Moment) -> Vec<Problem> {
    let warn = |(unit, left): (&Unit, WavePlace)| {
        let message = format!(
            "this moves units past a bake, an approval or a freeze that they had in wave {}",
            left.wave
        );
        let fix = "if that is meant, give their next change the label fleetrun:destroy, or --allow-destroy";
        head.config
            .at
            .child("waves")
            .place()
            .warning(message, fix)
            .about(&unit.id)
    };
    wave_places::moved_past_a_guard(base, head, now)
        .into_iter()
        .map(warn)
        .collect()
}

fn held_back<'a>(
    base: &'a Fleet,
    head: &'a Fleet,
    selection: &'a Selection,
) -> impl Iterator<Item = Problem> {
    let digests = |unit: &Unit| unit.ignored.iter().map(|reads| reads.digest).collect_vec();
    let is_held_back = move |unit: &&Unit| {
        let is_planned = selection
            .get(&unit.id)
            .is_some_and(|selected| selected.change != SelectedAs::Downstream);
        !is_planned
            && base
                .units
                .get(&unit.id)
                .is_some_and(|old| digests(old) != digests(unit))
    };
    head.units
        .values()
        .filter(|unit| !unit.config.ignore.is_empty())
        .filter(is_held_back)
        .map(|unit| {
            let message = "a file that this reads has changed, and `ignore` holds the change back";
            let fix =
                "it is planned with the unit's next change; to take it now, remove the pattern";
            unit.config
                .at
                .child("ignore")
                .place()
                .warning(message, fix)
                .about(&unit.id)
        })
}

/// Warns of states that would be orphaned: removing or moving a folder does not destroy its resources.
fn orphans(base: &Fleet, head: &Fleet, selection: &Selection) -> Vec<Problem> {
    let with = |change: SelectedAs| {
        selection
            .iter()
            .filter(move |(_, selected)| selected.change == change)
            .map(|(id, _)| id)
    };
    let added = with(SelectedAs::Added).filter_map(|id| head.units.get(id));
    let added =
        added.filter(|new| head.moved_from(new, base).is_none() && !head.is_from_scratch(new));
    let mut removed = with(SelectedAs::Removed)
        .filter(|id| head.moves.to(id).is_none())
        .filter_map(|id| base.units.get(id))
        .peekable();
    if removed.peek().is_none() {
        return Vec::new();
    }
    let added = Lookalikes::among(&added.map(|unit| (head, unit)).collect_vec());
    fold(removed.map(|old| orphan(head, old, added.of(base, old))))
}

/// The warning for the removed unit `old`. `lookalike` is the added unit that `old` seems to have become.
fn orphan(head: &Fleet, old: &Unit, lookalike: Option<&Unit>) -> Problem {
    let place = Place::file(reasons::defining_file(old));
    if let Some(new) = lookalike {
        let [from, to] = renames::names_in_entry(old, new);
        return place.warning(
            format!("{from} seems to have moved to {to}: its state would be orphaned, and its resources created again"),
            format!("add `moved: [{}]` to {FILE_NAME}", renames::entry_of_moved(old, new)),
        );
    }
    let name = if old.stage.is_none() {
        "this stack".to_owned()
    } else if let Some(cluster) = &old.cluster
        && !head.clusters.contains_key(&cluster.id)
    {
        cluster.id.to_string()
    } else {
        old.id.to_string()
    };
    place.warning(
        format!("{name} is removed, and its state would be orphaned"),
        "destroy it with --allow-destroy or the label fleetrun:destroy, or `forget` it to keep its resources",
    )
}

//! Warns of edits that do less than their author is likely to think.

use super::{Base, Change, KeyPath, Place, Problem, Selection, fold, reasons};
use crate::{
    model::time::Moment,
    repo::fleet::{Fleet, unit::Unit},
};

/// Warns of edits that have less effect than their author probably expects.
pub fn warnings(base: &Base, head: &Fleet, selection: &Selection, now: Moment) -> Vec<Problem> {
    let units = selection
        .iter()
        .filter(|(_, selected)| selected.change != Change::Downstream)
        .filter_map(|(id, _)| head.units.get(id));
    let frozen = units.filter_map(|unit| {
        let (on, _) = head.freeze(unit, now)?;
        let (place, subject) = match (on, &unit.cluster, head.config.wave(unit.wave)) {
            ("cluster", Some(cluster), _) => (cluster.place(&KeyPath::dotted("frozen")), cluster.id.as_str()),
            ("wave", _, Some(wave)) => (wave.at.child("frozen").place(), wave.name.as_str()),
            _ => (unit.config.at.child("frozen").place(), unit.id.as_str()),
        };
        let fix = format!("remove `frozen` to apply changes to this {on}");
        Some(place.warning(format!("a frozen {on} is planned, and not applied"), fix).about(subject))
    });
    let Some(base) = base.fleet() else { return fold(frozen) };
    let edited = head.unread_var_files.iter().filter(|(file, digest)| base.unread_var_files.get(*file) != Some(digest));
    let unread = edited.map(|(file, _)| {
        Place::file(file).warning("this var file changed, and no unit reads it", "name it in a stack's `var_files`")
    });
    fold(unread.chain(frozen).chain(orphans(base, head, selection)))
}

/// Warns of states that would be orphaned: removing or moving a folder does not destroy its resources.
fn orphans(base: &Fleet, head: &Fleet, selection: &Selection) -> Vec<Problem> {
    let with =
        |change: Change| selection.iter().filter(move |(_, selected)| selected.change == change).map(|(id, _)| id);
    let added: Vec<&Unit> = with(Change::Added).filter_map(|id| head.units.get(id)).collect();
    let warn = |old: &Unit| {
        let (place, name) = (
            Place::file(reasons::defining_file(old)),
            old.cluster.as_ref().map_or(old.id.to_string(), |cluster| cluster.id.to_string()),
        );
        match added.iter().find(|new| looks_moved(old, new)) {
            Some(new) => place.warning(
                format!(
                    "{name} seems to have moved to {}: its state would be orphaned, and its resources created again",
                    reasons::defining_file(new)
                ),
                "move the state to the new unit's key before applying, unless the key stays the same",
            ),
            None => place.warning(
                format!(
                    "{} is removed, and its state would be orphaned",
                    if old.stage.is_some() { &name } else { "this stack" }
                ),
                "destroy it with --allow-destroy or the label fleetrun:destroy, or `forget` it to keep its resources",
            ),
        }
    };
    fold(with(Change::Removed).filter_map(|id| base.units.get(id)).map(warn))
}

fn looks_moved(old: &Unit, new: &Unit) -> bool {
    match (&old.cluster, &new.cluster) {
        (Some(old), Some(new)) => {
            old.id != new.id
                && (old.file.parent().name() == new.file.parent().name() || old.own_text() == new.own_text())
        }
        (None, None) => {
            let own = |unit: &Unit| -> Vec<_> {
                let files = unit.reads.iter().flat_map(|reads| &reads.files);
                files.filter(|(path, _)| path.parent() == unit.root).map(|(_, read)| read.digest).collect()
            };
            old.root.name() == new.root.name() || own(old) == own(new)
        }
        _ => false,
    }
}

//! A plan that starts from nothing is right for a new unit. For any other, it builds a second copy beside the first.

use super::{
    ledger::{Ledger, due},
    moves,
};
use crate::{
    model::{id::UnitId, path::RepoPath},
    repo::{
        affected::renames::{self, Lookalikes},
        fleet::{Fleet, unit::Unit},
        tree::Tree,
    },
};

/// What the ledger says of a unit's state.
pub enum Recorded {
    Nothing,
    /// The state was empty when it was last seen, as after a destroy.
    Empty,
    Resources,
}

pub fn recorded(fleet: &Fleet, ledger: &Ledger, id: &UnitId) -> Recorded {
    let recorded_id = match moves::pending_from(fleet, ledger, id) {
        Some(old_id) if moves::may_need_a_copy(fleet, ledger, id) => old_id,
        _ => id,
    };
    let Some(record) = ledger.get(recorded_id) else {
        return Recorded::Nothing;
    };
    match &record.state.last_seen {
        Some(state) if state.has_resources => Recorded::Resources,
        Some(_) => Recorded::Empty,
        None if record.applied.is_some() => Recorded::Resources,
        None => Recorded::Nothing,
    }
}

/// The units that `head` has removed, and whose resources are still there.
pub fn removed_but_built(head: &Fleet, ledger: &Ledger) -> Vec<UnitId> {
    due::removed(head, ledger)
        .into_keys()
        .filter(|id| matches!(recorded(head, ledger, id), Recorded::Resources))
        .collect()
}

/// The entry of `to_confirm` that names the unit, its folder or its stage.
pub fn open_guess<'a>(fleet: &'a Fleet, unit: &Unit) -> Option<&'a String> {
    let folder = unit.root.seen_from(&fleet.config.home);
    let names = [
        Some(unit.id.as_str()),
        Some(&folder),
        unit.stage.as_ref().map(|stage| stage.name.as_str()),
    ];
    let is_a_name = |word: &str| {
        names.contains(&Some(word)) || names.contains(&Some(word.trim_end_matches(['.', ':'])))
    };
    let names_the_unit =
        |entry: &&String| entry.split([' ', ',', ';', '`', '\'', '"']).any(is_a_name);
    fleet.config.to_confirm.iter().find(names_the_unit)
}

/// The files and folders without which the unit would not exist.
pub fn defining_paths(unit: &Unit) -> Vec<&RepoPath> {
    let mut paths = vec![unit.generated_in.as_ref().unwrap_or(&unit.root)];
    paths.extend(unit.cluster.iter().map(|cluster| &cluster.file));
    paths.extend(unit.each.iter().map(|file| &file.path));
    paths.retain(|path| !path.is_top());
    paths
}

/// The entry of `moved` that is missing, if `unit` is like one that `then` had and `head` has removed. `fleet` is the
/// fleet of `unit`.
pub fn renamed_since(then: &Fleet, head: &Fleet, fleet: &Fleet, unit: &Unit) -> Option<String> {
    let removed = then
        .units
        .values()
        .filter(|old| head.has_removed(&old.id) && head.moves.to(&old.id).is_none());
    let old =
        Lookalikes::among(&removed.map(|old| (then, old)).collect::<Vec<_>>()).of(fleet, unit)?;
    Some(renames::entry_of_moved(old, unit))
}

/// Whether `then` had a folder whose code is now gone, and that had a stack's name or its very files.
pub fn has_moved_folder(then: &Tree, fleet: &Fleet, unit: &Unit) -> bool {
    if unit.stage.is_some() {
        return false;
    }
    let is_code = |file: &&RepoPath| {
        [".tf", ".tofu", "terragrunt.hcl"]
            .iter()
            .any(|end| file.name().ends_with(end))
    };
    let code: Vec<&RepoPath> = fleet.tree.inside(&unit.root).filter(is_code).collect();
    let Some(first) = code.first() else {
        return false;
    };
    let namesakes = then
        .entries()
        .keys()
        .filter(|file| file.name() == first.name());
    let mut folders = namesakes
        .filter(|file| fleet.tree.kind(file).is_none())
        .map(RepoPath::parent);
    folders.any(|folder| {
        let is_same =
            |file: &&RepoPath| then.digest(&folder.child(file.name())) == fleet.tree.digest(file);
        folder.name() == unit.root.name() || code.iter().all(is_same)
    })
}

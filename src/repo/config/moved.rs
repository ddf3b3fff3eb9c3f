//! The entries of `moved`, and the ids that they give a unit.

use super::source::At;
use crate::model::id::UnitId;

pub struct Moved {
    pub at: At,
    pub from: String,
    pub to: String,
}

/// `id` with `new` in place of `old`, which is the whole id, its cluster or folder, a folder above, or its stage.
fn renamed(id: &UnitId, old: &str, new: &str) -> Option<UnitId> {
    if let Some(rest) = id.as_str().strip_prefix(old)
        && (rest.is_empty() || rest.starts_with([':', '/']))
    {
        return Some(UnitId::new(format!("{new}{rest}")));
    }
    let before_stage = id
        .as_str()
        .strip_suffix(old)
        .filter(|start| start.ends_with(':'))?;
    Some(UnitId::new(format!("{before_stage}{new}")))
}

impl Moved {
    pub fn old_id(&self, new: &UnitId) -> Option<UnitId> {
        renamed(new, &self.to, &self.from)
    }
}

/// Every id that `id` may have had, the most recent first. Each is given with the entries that lead to it.
/// An id that `exists` is another unit's by now, so the ids before it are not followed.
pub fn earlier_ids<'a>(
    entries: &'a [Moved],
    id: &UnitId,
    exists: impl Fn(&UnitId) -> bool,
) -> Vec<(UnitId, Vec<&'a Moved>)> {
    /// Entries that all apply to one id can be combined in very many orders.
    const MOST: usize = 64;
    let mut found = vec![(id.clone(), Vec::<&Moved>::new())];
    for position in 0..MOST {
        let Some((later, used)) = found.get(position).cloned() else {
            break;
        };
        if position > 0 && exists(&later) {
            continue;
        }
        for entry in entries {
            let is_used = used
                .iter()
                .any(|used_entry| std::ptr::eq(*used_entry, entry));
            if !is_used
                && let Some(earlier) = entry.old_id(&later)
                && found.iter().all(|(found_id, _)| *found_id != earlier)
            {
                found.push((earlier, [&used[..], &[entry]].concat()));
            }
        }
    }
    found.split_off(1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::repo::config::source::SourceFile;

    fn earlier(entries: &[(&str, &str)], id: &str) -> Vec<String> {
        let at = At::top(&SourceFile::new("fleetrun.yaml", ""));
        let entry = |(from, to): &(&str, &str)| Moved {
            at: at.clone(),
            from: (*from).into(),
            to: (*to).into(),
        };
        let entries: Vec<Moved> = entries.iter().map(entry).collect();
        earlier_ids(&entries, &UnitId::new(id), |id| id.as_str() == "kept")
            .into_iter()
            .map(|(id, _)| id.to_string())
            .collect()
    }

    #[test]
    fn an_entry_names_a_unit_a_cluster_a_folder_or_a_stage_and_never_part_of_a_name() {
        assert_eq!(earlier(&[("p/a:x", "p/b:y")], "p/b:y"), ["p/a:x"]);
        assert_eq!(earlier(&[("p/a", "p/b")], "p/b:y"), ["p/a:y"]);
        assert_eq!(earlier(&[("old", "p")], "p/b:y"), ["old/b:y"]);
        assert_eq!(earlier(&[("x", "y")], "p/b:y"), ["p/b:x"]);
        assert!(earlier(&[("p/a", "p/b"), ("x", "y")], "p/bb:yy").is_empty());
    }

    #[test]
    fn entries_combine_and_a_circle_ends() {
        assert_eq!(earlier(&[("a", "b"), ("b", "c")], "c:s"), ["b:s", "a:s"]);
        assert_eq!(
            earlier(&[("a", "b"), ("x", "y")], "b:y"),
            ["a:y", "b:x", "a:x"]
        );
        assert_eq!(earlier(&[("a", "b"), ("b", "a")], "a"), ["b"]);
        assert_eq!(earlier(&[("a", "kept"), ("kept", "c")], "c"), ["kept"]);
        assert_eq!(earlier(&[("a/old", "a")], "a"), ["a/old"]);
    }
}

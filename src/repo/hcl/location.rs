//! Where a path in the code leads, as far as it is known.

use super::partial::{HOLE, TOP};
use crate::model::path::RepoPath;

/// Where a path leads.
pub enum Location {
    Exact(RepoPath),
    /// Some file below `folder`, whose path from there begins with `start` and ends with `end`.
    Somewhere {
        folder: RepoPath,
        start: String,
        end: String,
    },
    Outside,
}

pub fn locate(path: &str, from: &RepoPath) -> Location {
    let (base, path) = match path.rsplit_once(TOP) {
        Some((_, rest)) => (RepoPath::default(), rest.trim_start_matches('/')),
        None if path.starts_with('~') => return Location::Outside,
        None => (from.clone(), path),
    };
    let Some((known, rest)) = path.split_once(HOLE) else {
        return base.join(path).map_or(Location::Outside, Location::Exact);
    };
    let (folder, start) = known.split_at(known.rfind('/').map_or(0, |slash| slash + 1));
    let Some(folder) = base.join(folder) else { return Location::Outside };
    // Only the file's name is relied on: `/./` and `/../` may stand anywhere before it.
    let end = rest.rsplit([HOLE, '/']).next().unwrap_or_default().to_owned();
    match rest.split('/').filter(|part| *part == "..").count() {
        0 => Location::Somewhere { folder, start: start.to_owned(), end },
        ups => {
            Location::Somewhere { folder: folder.ancestors().nth(ups).unwrap_or_default(), start: String::new(), end }
        }
    }
}

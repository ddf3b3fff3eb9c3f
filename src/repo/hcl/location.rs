//! Where a path in the code leads, as far as it is known.

use super::partial::{HOLE, TOP};
use crate::model::path::RepoPath;

/// Where a path leads.
pub enum SourceLocation {
    Exact(RepoPath),
    /// Some file below `folder`, whose path from there begins with `start` and ends with `end`.
    Somewhere {
        folder: RepoPath,
        start: String,
        end: String,
    },
    Outside,
}

pub fn locate(path: &str, from: &RepoPath) -> SourceLocation {
    let (base, path) = match path.rsplit_once(TOP) {
        Some((_, rest)) => (RepoPath::default(), rest.trim_start_matches('/')),
        None if path.starts_with('~') => return SourceLocation::Outside,
        None => (from.clone(), path),
    };
    let Some((known, rest)) = path.split_once(HOLE) else {
        return base
            .join(path)
            .map_or(SourceLocation::Outside, SourceLocation::Exact);
    };
    let (folder, start) = known.split_at(known.rfind('/').map_or(0, |slash| slash + 1));
    let Some(folder) = base.join(folder) else {
        return SourceLocation::Outside;
    };
    // Only the file's name is relied on: `/./` and `/../` may stand anywhere before it.
    let end = rest
        .rsplit([HOLE, '/'])
        .next()
        .unwrap_or_default()
        .to_owned();
    match rest.split('/').filter(|part| *part == "..").count() {
        0 => SourceLocation::Somewhere {
            folder,
            start: start.to_owned(),
            end,
        },
        ups => SourceLocation::Somewhere {
            folder: folder.ancestors().nth(ups).unwrap_or_default(),
            start: String::new(),
            end,
        },
    }
}

//! Paths inside the repository.

use std::{borrow::Borrow, fmt, sync::Arc};

/// A path from the repository's top, with `/` separators and no `.` or `..`. The top itself is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RepoPath(Arc<str>);

impl RepoPath {
    /// For paths that git or a directory walk produced, which are clean already.
    pub fn from_clean(path: impl Into<Arc<str>>) -> Self {
        Self(path.into())
    }

    /// `None` when the result would lie outside the repository.
    pub fn join(&self, relative: &str) -> Option<Self> {
        if relative.starts_with('/') {
            return None;
        }
        let mut parts: Vec<&str> = self.parts().collect();
        for part in relative.split('/') {
            match part {
                "" | "." => {}
                ".." => {
                    parts.pop()?;
                }
                name => parts.push(name),
            }
        }
        Some(Self(parts.join("/").into()))
    }

    pub fn child(&self, name: &str) -> Self {
        if self.is_top() {
            Self(name.into())
        } else {
            Self(format!("{}/{name}", self.0).into())
        }
    }

    /// The folder that holds this path. The top is its own parent.
    pub fn parent(&self) -> Self {
        Self(
            self.0
                .rsplit_once('/')
                .map_or("", |(folder, _)| folder)
                .into(),
        )
    }

    /// This path, then each folder above it, ending at the top.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> + use<> {
        std::iter::successors(Some(self.clone()), |path| {
            (!path.is_top()).then(|| path.parent())
        })
    }

    pub fn name(&self) -> &str {
        self.0.rsplit_once('/').map_or(&self.0, |(_, name)| name)
    }

    pub fn parts(&self) -> impl Iterator<Item = &str> {
        self.0.split('/').filter(|part| !part.is_empty())
    }

    /// The rest of this path, if it is `folder` or lies below it.
    pub fn below(&self, folder: &Self) -> Option<&str> {
        let rest = self.0.strip_prefix(&*folder.0)?;
        if folder.is_top() || rest.is_empty() {
            Some(rest)
        } else {
            rest.strip_prefix('/')
        }
    }

    /// This path as seen from `folder`, with `..` where needed.
    pub fn seen_from(&self, folder: &Self) -> String {
        let shared = self
            .parts()
            .zip(folder.parts())
            .take_while(|(a, b)| a == b)
            .count();
        let up = folder.parts().skip(shared).map(|_| "..");
        let parts: Vec<&str> = up.chain(self.parts().skip(shared)).collect();
        if parts.is_empty() {
            ".".into()
        } else {
            parts.join("/")
        }
    }

    pub fn is_top(&self) -> bool {
        self.0.is_empty()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for RepoPath {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for RepoPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if self.is_top() { "." } else { &self.0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joining_never_leaves_the_repository() {
        let folder = RepoPath::from_clean("a/b");
        assert_eq!(
            folder.join("../c/./d/"),
            Some(RepoPath::from_clean("a/c/d"))
        );
        assert_eq!(folder.join("../../.."), None);
        assert_eq!(folder.join("/etc"), None);
    }

    #[test]
    fn a_sibling_with_the_same_prefix_is_not_below() {
        let folder = RepoPath::from_clean("a/b");
        assert_eq!(RepoPath::from_clean("a/b/c").below(&folder), Some("c"));
        assert_eq!(RepoPath::from_clean("a/bc").below(&folder), None);
        assert_eq!(RepoPath::from_clean("a/c").seen_from(&folder), "../c");
    }
}

//! Path patterns with named captures, and plain globs.

use std::collections::BTreeMap;

use globset::{GlobBuilder, GlobMatcher};
use regex::Regex;

use crate::model::path::RepoPath;

pub type Captures = BTreeMap<String, String>;

/// `{name}` and `*` match within one folder name; `**` matches any number of folders.
pub struct Pattern {
    /// The part before the first wildcard.
    pub fixed: RepoPath,
    regex: Regex,
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.regex.as_str() == other.regex.as_str()
    }
}

impl Pattern {
    /// `text` is relative to `folder`.
    pub fn new(folder: &RepoPath, text: &str) -> Result<Self, String> {
        let whole = folder.join(text).ok_or("it leads outside the repository")?;
        // The folder's name is no pattern, even if it has `{` or `*` in it.
        let folder_depth = if whole.below(folder).is_some() {
            folder.parts().count()
        } else {
            0
        };
        let is_literal = |(position, part): &(usize, &str)| {
            *position < folder_depth || !part.contains(['{', '*'])
        };
        let fixed: Vec<&str> = whole
            .parts()
            .enumerate()
            .take_while(is_literal)
            .map(|(_, part)| part)
            .collect();
        let mut source: String = fixed
            .iter()
            .map(|part| format!("/{}", regex::escape(part)))
            .collect();
        for part in whole.parts().skip(fixed.len()) {
            source.push_str(&regex_for_part(part)?);
        }
        let regex = Regex::new(&format!("^{source}$"))
            .map_err(|_| "a capture's name must be one word, used once")?;
        Ok(Self {
            fixed: RepoPath::from_clean(fixed.join("/")),
            regex,
        })
    }

    pub fn captures(&self, path: &RepoPath) -> Option<Captures> {
        let subject = if path.is_top() {
            String::new()
        } else {
            format!("/{path}")
        };
        let found = self.regex.captures(&subject)?;
        Some(
            self.names()
                .filter_map(|name| Some((name.to_owned(), found.name(name)?.as_str().to_owned())))
                .collect(),
        )
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.regex.capture_names().flatten()
    }
}

/// The regular expression for one part of a pattern, with the slash before that part.
fn regex_for_part(part: &str) -> Result<String, String> {
    if part == "**" {
        return Ok("(?:/[^/]+)*".into());
    }
    let mut source = String::from("/");
    let mut rest = part;
    while let Some(start) = rest.find(['{', '*']) {
        source.push_str(&regex::escape(&rest[..start]));
        if let Some(after) = rest[start..].strip_prefix('*') {
            source.push_str("[^/]*");
            rest = after;
        } else {
            let (name, after) = rest[start + 1..]
                .split_once('}')
                .ok_or("a `{` is never closed")?;
            source.push_str(&format!("(?P<{name}>[^/]+)"));
            rest = after;
        }
    }
    source.push_str(&regex::escape(rest));
    Ok(source)
}

/// Puts each capture's value in place of its `{name}`.
pub fn fill(text: &str, captures: &Captures) -> String {
    captures
        .iter()
        .fold(text.to_owned(), |text, (name, value)| {
            text.replace(&format!("{{{name}}}"), value)
        })
}

/// A glob over paths, in which `*` stays within one folder. A glob that names a folder covers all its files.
pub struct Glob {
    pub fixed: RepoPath,
    matcher: GlobMatcher,
}

impl Glob {
    pub fn new(folder: &RepoPath, text: &str) -> Result<Self, String> {
        let whole = folder.join(text).ok_or("it leads outside the repository")?;
        let fixed: Vec<&str> = whole
            .parts()
            .take_while(|part| !part.contains(['*', '?', '[', '{', '\\']))
            .collect();
        let glob = GlobBuilder::new(whole.as_str())
            .literal_separator(true)
            .build()
            .map_err(|error| error.kind().to_string())?;
        Ok(Self {
            fixed: RepoPath::from_clean(fixed.join("/")),
            matcher: glob.compile_matcher(),
        })
    }

    pub fn matches(&self, path: &RepoPath) -> bool {
        self.matcher.is_match(path.as_str())
    }

    pub fn covers(&self, path: &RepoPath) -> bool {
        if path.ancestors().any(|above| self.matches(&above)) {
            return true;
        }
        // `folder/**` covers the folder itself too.
        self.matcher.glob().glob().ends_with("/**") && self.matcher.is_match(format!("{path}/"))
    }
}

/// A glob over names, in which `*` matches any text.
pub fn wildcard(text: &str) -> Result<GlobMatcher, String> {
    Ok(globset::Glob::new(text)
        .map_err(|error| error.kind().to_string())?
        .compile_matcher())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn captures_take_one_folder_and_a_double_star_any_number() {
        let pattern = Pattern::new(&RepoPath::default(), "live/{env}/**/x-{name}").unwrap();
        let captures = |path| {
            pattern
                .captures(&RepoPath::from_clean(path))
                .map(|found| fill("{env} {name}", &found))
        };
        assert_eq!(pattern.fixed.as_str(), "live");
        assert_eq!(captures("live/prod/x-a").as_deref(), Some("prod a"));
        assert_eq!(
            captures("live/prod/eu/west/x-é b").as_deref(),
            Some("prod é b")
        );
        assert_eq!(captures("live/x-a"), None);
    }
}

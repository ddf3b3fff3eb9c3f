//! The modules that code asks for at one exact version. Only an exact version is the same in every
//! download.

use std::sync::LazyLock;

use regex::Regex;

use super::syntax::{Body, Expr};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModuleCall {
    pub name: String,
    pub source: String,
    /// Empty unless the module is from a registry.
    pub version: String,
}

fn text(expression: &Expr) -> Option<String> {
    if let Expr::Text(text) = expression {
        Some(text.clone())
    } else {
        None
    }
}

/// The `module` blocks of one file. `None` if any module is neither local nor pinned, or if the code does not show it.
pub fn pinned_calls(file: &Body) -> Option<Vec<ModuleCall>> {
    let mut calls = Vec::new();
    for block in file.blocks_of("module") {
        let version = match block.body.get("version") {
            Some(version) => text(version)?,
            None => String::new(),
        };
        let call = ModuleCall {
            name: block.label().into(),
            source: text(block.body.get("source")?)?,
            version,
        };
        if !call.is_local() && !is_pinned(&call.source, &call.version) {
            return None;
        }
        calls.push(call);
    }
    Some(calls)
}

impl ModuleCall {
    pub fn is_local(&self) -> bool {
        self.source.starts_with("./") || self.source.starts_with("../")
    }
}

/// A `ref` such as `v1` or `1.2` is often moved to the newest release, so a pin needs all three numbers.
pub fn is_pinned(source: &str, version: &str) -> bool {
    static PATTERNS: LazyLock<Option<(Regex, Regex)>> = LazyLock::new(|| {
        let reference = Regex::new(
            r"[?&](ref|version)=([0-9a-f]{40}|([A-Za-z][0-9A-Za-z_-]*[-/])?v?[0-9]+\.[0-9]+\.[0-9]+)(&|$)",
        );
        reference
            .ok()
            .zip(Regex::new(r"^ *=? *v?[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.]+)? *$").ok())
    });
    let Some((reference, exact)) = &*PATTERNS else {
        return false;
    };
    reference.is_match(source) || exact.is_match(version)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::repo::hcl::syntax::parse;

    #[test]
    fn a_module_is_pinned_by_a_commit_a_release_or_an_exact_version() {
        let is_pinned = |body: &str| {
            pinned_calls(&parse("a.tf", &format!("module \"m\" {{\n{body}\n}}")).unwrap())
        };
        let git = |end: &str| format!("source = \"git::https://example.com/m.git{end}\"");
        let registry = |version: &str| format!("source = \"a/b/c\"\nversion = {version}");
        let commit = format!("?ref={}", "a1".repeat(20));
        let pinned = [
            &commit,
            "?ref=v1.2.3",
            "//inner?depth=1&ref=vpc/1.2.3",
            "?ref=vpc-v1.2.3&depth=1",
        ]
        .map(git);
        for body in pinned
            .into_iter()
            .chain(["\"1.2.3\"", "\"= 1.2.3-rc.1\""].map(registry))
        {
            assert!(is_pinned(&body).is_some(), "{body}");
        }
        let moving = [
            "",
            "?ref=main",
            "?ref=v1",
            "?ref=v1.2",
            "?ref=v1.2.3-fixes",
            "?ref=${var.ref}",
        ]
        .map(git);
        let ranges = [
            "\"~> 1.2.3\"",
            "\">= 1.2.3\"",
            "\"1.2.3, < 2\"",
            "var.version",
            "null",
        ]
        .map(registry);
        for body in moving
            .into_iter()
            .chain(ranges)
            .chain(["version = \"1.2.3\"".into()])
        {
            assert_eq!(is_pinned(&body), None, "{body}");
        }
    }
}

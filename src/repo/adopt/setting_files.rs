//! Finds var files and backend files, and the root that each is for.

use std::collections::BTreeSet;

use globset::{Glob, GlobMatcher};
use itertools::Itertools;

use super::{
    repo_scan::RepoScan,
    scaffolding::is_scaffolding,
    scripts::{self, Usage},
    words,
};
use crate::{
    model::path::RepoPath,
    repo::{
        fleet::backend,
        hcl::{module::Module, terraform},
    },
};

pub const ENDINGS: [&str; 7] = [
    ".tfvars.json",
    ".tfvars",
    ".tfbackend",
    ".hcl",
    ".conf",
    ".config",
    ".backend",
];

/// The var files and backend files of a repository.
pub struct SettingFiles(Vec<SettingFile>);

struct SettingFile {
    path: RepoPath,
    /// The variables or backend settings that the file sets.
    names: BTreeSet<String>,
}

impl SettingFiles {
    pub fn read(scan: &RepoScan<'_>) -> Self {
        let mut files = Vec::new();
        for path in scan.files() {
            if may_hold_settings(path)
                && !is_loaded_by_the_tool(scan, path)
                && !path.parent().parts().any(is_scaffolding)
            {
                let names = terraform::var_file(scan.reader, path).into_keys().collect();
                files.push(SettingFile {
                    path: path.clone(),
                    names,
                });
            }
        }
        Self(files)
    }

    /// The var files and the backend files that seem to be for `root`.
    pub fn of(
        &self,
        scan: &RepoScan<'_>,
        root: &RepoPath,
        module: &Module,
        usage: &Usage,
    ) -> [Vec<&RepoPath>; 2] {
        let matcher = RootMatcher {
            scan,
            root,
            module,
            usage,
            given: globs_in_scripts(usage),
        };
        let mut var_files = Vec::new();
        let mut backend_files = Vec::new();
        for file in &self.0 {
            if matcher.configures_the_backend(file) {
                if matcher.takes(file, SettingKind::Backend) {
                    backend_files.push(&file.path);
                }
            } else if file.path.name().contains(".tfvars")
                && matcher.takes(file, SettingKind::Variables)
            {
                var_files.push(&file.path);
            }
        }
        [
            matcher.prefer_inner(var_files),
            matcher.prefer_inner(backend_files),
        ]
    }
}

fn may_hold_settings(file: &RepoPath) -> bool {
    let name = file.name();
    ENDINGS.iter().any(|end| name.ends_with(end))
        && (name.contains(".tfvars")
            || file.as_str().contains("backend")
            || file.as_str().contains("state")
            || name.ends_with(".conf"))
}

/// Whether the tool reads `file` without being told to.
fn is_loaded_by_the_tool(scan: &RepoScan<'_>, file: &RepoPath) -> bool {
    let name = file.name().trim_end_matches(".json");
    (name == "terraform.tfvars" || name.ends_with(".auto.tfvars"))
        && !scan.module(&file.parent()).files.is_empty()
}

/// A glob for each var file and backend file that scripts pass to the tool.
fn globs_in_scripts(usage: &Usage) -> Vec<GlobMatcher> {
    let mut globs = Vec::new();
    for (word, _) in usage.var_files.iter().chain(&usage.backend) {
        if !word.contains(['/', '.']) {
            continue;
        }
        let pattern = scripts::filled(word, |_| "*".into());
        let pattern = format!(
            "**/{}",
            pattern
                .trim_start_matches(['.', '/'])
                .trim_start_matches("*/")
        );
        if let Ok(glob) = Glob::new(&pattern) {
            globs.push(glob.compile_matcher());
        }
    }
    globs
}

fn is_named_for(file: &RepoPath, root: &RepoPath) -> bool {
    file.parts()
        .any(|part| part.split('.').next() == Some(root.name()))
}

#[derive(Clone, Copy, PartialEq)]
enum SettingKind {
    Variables,
    Backend,
}

/// Decides which setting files are for one root.
struct RootMatcher<'a> {
    scan: &'a RepoScan<'a>,
    root: &'a RepoPath,
    module: &'a Module,
    usage: &'a Usage,
    /// Globs for the files that scripts give to the root.
    given: Vec<GlobMatcher>,
}

impl RootMatcher<'_> {
    fn declares(&self, variable: &str) -> bool {
        self.module.variables.contains_key(variable)
    }

    fn is_given(&self, file: &RepoPath) -> bool {
        self.given.iter().any(|glob| glob.is_match(file.as_str()))
    }

    fn configures_the_backend(&self, file: &SettingFile) -> bool {
        let path_says_so = words(file.path.as_str())
            .iter()
            .any(|word| word.contains("backend"));
        file.names.iter().any(|name| backend::locates(name))
            && (path_says_so || !file.names.iter().any(|name| self.declares(name)))
    }

    fn takes(&self, file: &SettingFile, kind: SettingKind) -> bool {
        let RepoScan { roots, others, .. } = self.scan;
        let path = &file.path;
        if let Some(owner) = path
            .parent()
            .ancestors()
            .find(|above| roots.contains_key(above) || others.contains(above))
        {
            if owner == *self.root {
                return true;
            }
            // Roots of one account often share the backend files of the root that made the bucket.
            return kind == SettingKind::Backend
                && self.is_given(path)
                && self
                    .usage
                    .backend
                    .iter()
                    .any(|(word, _)| word.split('/').contains(&owner.name()));
        }
        if roots.keys().any(|root| is_named_for(path, root)) {
            return is_named_for(path, self.root);
        }
        if self.is_among_other_roots(path) {
            return false;
        }
        match kind {
            SettingKind::Variables => self.is_fed_by(file),
            SettingKind::Backend => self.is_given(path) || roots.len() == 1,
        }
    }

    /// `team/tfvars/prod.tfvars` is only for the roots below `team`, if `team` has any.
    fn is_among_other_roots(&self, file: &RepoPath) -> bool {
        let holds = |folder: &RepoPath, root: &RepoPath| root.ancestors().contains(folder);
        let nearest = file
            .parent()
            .ancestors()
            .find(|above| self.scan.roots.keys().any(|root| holds(above, root)));
        nearest.is_some_and(|above| !holds(&above, self.root))
    }

    fn is_fed_by(&self, file: &SettingFile) -> bool {
        let declared = file.names.iter().filter(|name| self.declares(name)).count();
        let is_required = |name: &String| {
            self.module
                .variables
                .get(name)
                .is_some_and(|variable| variable.default.is_none())
        };
        let is_needed = file.names.iter().any(is_required);
        declared > 0 && (self.is_given(&file.path) || is_needed && 2 * declared > file.names.len())
    }

    /// A file inside the root belongs to that root more surely than any file outside.
    fn prefer_inner<'f>(&self, mut files: Vec<&'f RepoPath>) -> Vec<&'f RepoPath> {
        let is_inner = |file: &RepoPath| file.below(self.root).is_some();
        if files.iter().any(|file| is_inner(file)) {
            files.retain(|file| is_inner(file) || self.is_given(file));
        }
        files
    }
}

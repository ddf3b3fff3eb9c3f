//! The var files and backend files of a repository.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{repo_scan::RepoScan, scaffolding::is_scaffolding, scripts::Script, shell, words};
use crate::{
    model::path::RepoPath,
    repo::{fleet::backend, hcl::terraform},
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

pub struct SettingFiles(pub BTreeMap<RepoPath, SettingFile>);

pub struct SettingFile {
    /// The variables or backend settings that the file sets.
    pub names: BTreeSet<String>,
    pub is_for_a_backend: bool,
    /// The nearest folder above the file that has code, or else the one root that its folder is named after.
    pub owner: Option<RepoPath>,
}

impl SettingFiles {
    pub fn read(scan: &RepoScan<'_>, scripts: &[Script]) -> Self {
        let passed = names_passed_as_var_files(scripts);
        let mut files = BTreeMap::new();
        for path in scan.files() {
            let is_passed = passed.contains(path.name());
            if !is_passed && !is_named_like_settings(path)
                || is_a_pattern(path)
                || is_loaded_by_the_tool(scan, path)
            {
                continue;
            }
            let names: BTreeSet<String> =
                terraform::var_file(scan.reader, path).into_keys().collect();
            let owner = path
                .parent()
                .ancestors()
                .find(|above| scan.roots.contains_key(above) || scan.others.contains(above));
            let namesake = || {
                scan.roots
                    .keys()
                    .filter(|root| root.name() == path.parent().name())
                    .exactly_one()
                    .ok()
                    .cloned()
            };
            let owner = owner.or_else(namesake);
            let module = owner.as_ref().map(|owner| scan.module(owner));
            let is_declared = |name: &String| {
                module
                    .as_ref()
                    .is_some_and(|module| module.variables.contains_key(name))
            };
            let is_for_a_backend = names.iter().any(|name| backend::locates(name))
                && (path.as_str().contains("backend")
                    || !names.iter().any(is_declared)
                        && names.iter().all(|name| {
                            is_a_backend_setting(name) || !path.name().contains(".tfvars")
                        }));
            if is_for_a_backend || is_passed || path.name().contains(".tfvars") {
                files.insert(
                    path.clone(),
                    SettingFile {
                        names,
                        is_for_a_backend,
                        owner,
                    },
                );
            }
        }
        Self(files)
    }

    /// The var files and the backend files in the folder of `root`.
    pub fn inside(&self, root: &RepoPath) -> [Vec<&RepoPath>; 2] {
        [false, true].map(|is_for_a_backend| {
            let is_wanted = |file: &SettingFile| {
                file.owner.as_ref() == Some(root) && file.is_for_a_backend == is_for_a_backend
            };
            self.0
                .iter()
                .filter(|(_, file)| is_wanted(file))
                .map(|(path, _)| path)
                .collect()
        })
    }
}

fn is_a_backend_setting(name: &str) -> bool {
    backend::locates(name)
        || backend::is_credential(name)
        || name.starts_with("use_")
        || [
            "region",
            "profile",
            "encrypt",
            "dynamodb_table",
            "role_arn",
            "resource_group_name",
            "subscription_id",
            "tenant_id",
            "kms_key_id",
            "acl",
        ]
        .contains(&name)
}

/// A var file may have any name, and one that is passed for one root is likely to be one beside the others too.
fn names_passed_as_var_files(scripts: &[Script]) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for line in scripts.iter().flat_map(|script| script.text.lines()) {
        if line.contains("-var-file") {
            let words = shell::words(line.trim_end_matches('\\'));
            for path in shell::values_of(&words, "var-file") {
                names.extend(path.rsplit('/').next().map(str::to_owned));
            }
        }
    }
    names
}

fn is_named_like_settings(file: &RepoPath) -> bool {
    let name = file.name();
    let may_be_named_so = name.contains(".tfvars")
        || name.ends_with(".conf")
        || ["backend", "state"]
            .iter()
            .any(|word| file.as_str().contains(word));
    ENDINGS.iter().any(|end| name.ends_with(end)) && may_be_named_so
}

fn is_a_pattern(file: &RepoPath) -> bool {
    file.parent().parts().any(is_scaffolding)
        || file.name().contains("{{")
        || words(file.name()).iter().any(|word| is_scaffolding(word))
}

/// Whether the tool reads `file` without being told to.
pub fn is_loaded_by_the_tool(scan: &RepoScan<'_>, file: &RepoPath) -> bool {
    let name = file.name().trim_end_matches(".json");
    (name == "terraform.tfvars" || name.ends_with(".auto.tfvars"))
        && !scan.module(&file.parent()).files.is_empty()
}

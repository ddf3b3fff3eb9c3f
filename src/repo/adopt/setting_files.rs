//! Finds var files and backend files, and the root that each is for.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::{
    scaffolding::is_scaffolding,
    scripts::{self, Usage},
    survey::RepoScan,
    words,
};
use crate::{
    model::path::RepoPath,
    repo::{
        fleet::backend,
        hcl::{module::Module, terraform},
    },
};

pub const ENDINGS: [&str; 7] = [".tfvars.json", ".tfvars", ".tfbackend", ".hcl", ".conf", ".config", ".backend"];

/// The var files and backend files of a repository, with the names that each sets.
pub struct SettingFiles(Vec<(RepoPath, BTreeSet<String>)>);

impl SettingFiles {
    pub fn read(survey: &RepoScan<'_>) -> Self {
        let may_be_one = |file: &&RepoPath| {
            let (name, is_of_vars) = (file.name(), file.name().contains(".tfvars"));
            ENDINGS.iter().any(|end| name.ends_with(end))
                && (is_of_vars
                    || file.as_str().contains("backend")
                    || file.as_str().contains("state")
                    || name.ends_with(".conf"))
        };
        let is_loaded = |file: &RepoPath| {
            let name = file.name().trim_end_matches(".json");
            (name == "terraform.tfvars" || name.ends_with(".auto.tfvars"))
                && !survey.module(&file.parent()).files.is_empty()
        };
        let files = survey
            .files()
            .filter(may_be_one)
            .filter(|file| !is_loaded(file) && !file.parent().parts().any(is_scaffolding));
        Self(files.map(|file| (file.clone(), terraform::var_file(survey.reader, file).into_keys().collect())).collect())
    }

    /// The var files and the backend files that seem to be for `root`.
    pub fn of(&self, survey: &RepoScan<'_>, root: &RepoPath, module: &Module, usage: &Usage) -> [Vec<&RepoPath>; 2] {
        let is_declared = |name: &&String| module.variables.contains_key(*name);
        let is_for_the_backend = |(file, names): &&(RepoPath, BTreeSet<String>)| {
            let says_so = words(file.as_str()).iter().any(|word| word.contains("backend"));
            names.iter().any(|name| backend::locates(name)) && (says_so || !names.iter().any(|name| is_declared(&name)))
        };
        let owner = |file: &RepoPath| {
            file.parent().ancestors().find(|above| survey.roots.contains_key(above) || survey.others.contains(above))
        };
        let given = usage.var_files.iter().chain(&usage.backend).filter(|(word, _)| word.contains(['/', '.']));
        let matcher = |(word, _): &(String, RepoPath)| {
            let pattern = scripts::filled(word, |_| "*".into());
            let pattern = format!("**/{}", pattern.trim_start_matches(['.', '/']).trim_start_matches("*/"));
            Some(globset::Glob::new(&pattern).ok()?.compile_matcher())
        };
        let given = given.filter_map(matcher).collect_vec();
        let is_given = |file: &RepoPath| given.iter().any(|glob| glob.is_match(file.as_str()));
        let is_named_for =
            |file: &RepoPath, root: &RepoPath| file.parts().any(|part| part.split('.').next() == Some(root.name()));
        // `team/tfvars/prod.tfvars` is for the roots below `team`, if it has any.
        let is_among_others = |file: &RepoPath| {
            let holds = |above: &RepoPath, root: &RepoPath| root.ancestors().contains(above);
            let nearest = file.parent().ancestors().find(|above| survey.roots.keys().any(|own| holds(above, own)));
            nearest.is_some_and(|above| !holds(&above, root))
        };
        let is_own = |(file, names): &&(RepoPath, BTreeSet<String>), is_of_vars: bool| match owner(file) {
            Some(owner) if owner == *root => true,
            // Roots of one account often share the backend files of the one that made the bucket.
            Some(owner) => {
                let names_it = |(word, _): &(String, RepoPath)| word.split('/').contains(&owner.name());
                !is_of_vars && is_given(file) && usage.backend.iter().any(names_it)
            }
            None if survey.roots.keys().any(|other| is_named_for(file, other)) => is_named_for(file, root),
            None if is_among_others(file) => false,
            None if is_of_vars => {
                let feeds = names.iter().filter(is_declared).count();
                let is_needed =
                    names.iter().any(|name| module.variables.get(name).is_some_and(|own| own.default.is_none()));
                feeds > 0 && (is_given(file) || is_needed && 2 * feeds > names.len())
            }
            None => is_given(file) || survey.roots.len() == 1,
        };
        let (for_backend, others): (Vec<_>, Vec<_>) = self.0.iter().partition(is_for_the_backend);
        let of_vars = others.into_iter().filter(|own| own.0.name().contains(".tfvars") && is_own(own, true));
        let own = [of_vars.collect_vec(), for_backend.into_iter().filter(|own| is_own(own, false)).collect()];
        own.map(|files| {
            // Files inside the root speak for it more surely than any outside.
            let has_inner = files.iter().any(|(file, _)| file.below(root).is_some());
            files
                .into_iter()
                .map(|(file, _)| file)
                .filter(|file| !has_inner || file.below(root).is_some() || is_given(file))
                .collect()
        })
    }
}

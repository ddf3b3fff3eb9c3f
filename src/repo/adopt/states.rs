//! The states of one plain root: one for each of its var files, backend files or workspaces.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{
    entry::StackEntry,
    scaffolding::is_scaffolding,
    scripts::{self, Usage},
    series::{ENV, Series, readings},
    setting_files::SettingFiles,
    survey::RepoScan,
    words, workspaces,
};
use crate::{
    model::{path::RepoPath, text::some_of},
    repo::{fleet::backend, hcl::module::Module},
};

const ENV_TEMPLATE: &str = "{{ stack.env }}";
/// Names of var files that go with every environment.
const SHARED: [&str; 9] = ["all", "base", "common", "default", "defaults", "global", "secret", "secrets", "shared"];

/// What goes into one entry, and what is left in doubt.
struct Reading<'a> {
    entry: StackEntry,
    doubts: Vec<String>,
    /// The root, as ids spell it.
    id: String,
    module: &'a Module,
    usage: &'a Usage,
}

pub fn entry(survey: &RepoScan<'_>, root: &RepoPath, files: &SettingFiles, usage: &Usage) -> (StackEntry, Vec<String>) {
    let module = survey.module(root);
    let mut own = Reading {
        entry: StackEntry::of(root),
        doubts: Vec::new(),
        id: root.seen_from(survey.home),
        module: &module,
        usage,
    };
    let [var_files, mut backend_files] = files.of(survey, root, &module, usage);
    // A file from elsewhere would point a complete backend at another's state.
    let may_override = |file: &RepoPath| !usage.backend.is_empty() && file.below(root).is_some();
    backend_files.retain(|file| own.is_incomplete() || module.backend().is_some() && may_override(file));
    let of_vars = own.add_var_files(&var_files);
    let of_backend = own.add_backend_files(&backend_files, of_vars.as_ref());
    let is_anothers = |path: &&String| path.starts_with("../") && !path.split(['/', '.']).contains(&root.name());
    own.doubts.extend(
        own.entry.backend_files.iter().find(is_anothers).map(|path| {
            format!("the backend of {} is taken from {path}, outside its folder, which is a guess", own.id)
        }),
    );
    let has_several = of_vars.is_some() || of_backend.is_some();
    if own.entry.backend_files.is_empty() {
        own.add_backend_settings(has_several);
    }
    let differ = of_backend.is_some() || own.entry.backend.iter().any(|(_, value)| value.contains(ENV_TEMPLATE));
    match has_several {
        true => own.tell_states_apart(differ),
        false => own.add_named_workspaces(),
    }
    (own.entry, own.doubts)
}

pub fn has_several(survey: &RepoScan<'_>, root: &RepoPath, files: &SettingFiles) -> bool {
    files.of(survey, root, &survey.module(root), &Usage::default()).iter().any(|own| own.len() > 1)
}

/// Whether the backend block leaves it to `init` to say where the state is.
pub fn is_incomplete(module: &Module) -> bool {
    module.backend().is_some_and(|block| {
        let writes = |name: &str| block.body.get(name).is_some() || block.body.blocks_of(name).next().is_some();
        let names_it = block.body.attributes.iter().any(|own| backend::locates(&own.name)) || writes("workspaces");
        !names_it || backend::required(block.label()).iter().any(|name| !writes(name))
    })
}

impl Reading<'_> {
    fn is_incomplete(&self) -> bool {
        is_incomplete(self.module)
    }

    fn leave_out(&mut self, name: &str) {
        self.entry.exclude.insert(globset::escape(&format!("{}:{name}", self.id)));
    }

    fn add_var_files(&mut self, files: &[&RepoPath]) -> Option<Series> {
        let root = self.entry.folder.clone();
        let says = |file: &RepoPath, is_it: &dyn Fn(&str) -> bool| words(file.name()).iter().any(|word| is_it(word));
        let is_shared = |file: &RepoPath| file.name().split('.').next().is_some_and(|stem| SHARED.contains(&stem));
        let (shared, own): (Vec<_>, Vec<_>) =
            files.iter().copied().filter(|file| !says(file, &is_scaffolding)).partition(|file| is_shared(file));
        let given =
            self.usage.var_files.iter().map(|(word, _)| scripts::filled(word.trim_start_matches("./"), |_| ENV.into()));
        let mut series = Series::of(&root, &own, None, &given.collect_vec());
        let rest = own
            .iter()
            .copied()
            .filter(|file| series.as_ref().is_none_or(|series| !series.files.values().contains(file)))
            .collect_vec();
        // A second series with the same names, such as one of secrets.
        let second = series.as_ref().and_then(|first| {
            Series::of(&root, &rest, Some(first), &[]).filter(|own| own.files.keys().eq(first.files.keys()))
        });
        let rest = rest
            .into_iter()
            .filter(|file| second.as_ref().is_none_or(|own| !own.files.values().contains(file)))
            .collect_vec();
        let only = rest.iter().exactly_one().ok().filter(|_| series.is_none());

        // Such as `prod/common.tfvars`, which no other environment may get.
        let of_one = series.as_ref().and_then(|first| Series::of(&root, &shared, Some(first), &[]));
        let shared = shared.iter().filter(|file| of_one.as_ref().is_none_or(|own| !own.files.values().contains(*file)));
        let mut single = shared.chain(only).map(|file| file.seen_from(&root)).collect_vec();
        if let Some((own, first)) = of_one.as_ref().zip(series.as_ref()) {
            if first.files.keys().all(|name| own.files.contains_key(name)) {
                single.push(own.pattern.clone());
                own.files.keys().filter(|name| !first.files.contains_key(*name)).for_each(|name| self.leave_out(name));
            } else {
                self.doubts
                    .push(format!("{} is not given {}, which only some of its states have", self.id, own.pattern));
            }
        }
        let is_given = |path: &&String| {
            self.usage.var_files.iter().any(|(word, _)| word.ends_with(path.trim_start_matches(['.', '/'])))
        };
        let guessed = single.iter().filter(|path| !is_given(path)).join(", ");
        self.doubts.extend(
            (!guessed.is_empty()).then(|| format!("{} is given {guessed} in `var_files`, which is a guess", self.id)),
        );
        if only.is_none() && !rest.is_empty() {
            self.doubts.push(format!(
                "{} may have more states, as these var files fit no pattern: {}",
                self.id,
                some_of(&rest, 10)
            ));
        }
        self.entry.var_files =
            single.into_iter().chain(series.iter().chain(&second).map(|own| own.pattern.clone())).collect();
        if let Some(series) = &mut series {
            let others =
                files.iter().filter(|file| !own.contains(file)).flat_map(|file| readings(&file.seen_from(&root)));
            others.filter(|(pattern, _)| *pattern == series.pattern).for_each(|(_, name)| self.leave_out(&name));
            self.entry.evidence.push(format!("a state for each {}", series.pattern));
        }
        series
    }

    fn add_backend_files(&mut self, files: &[&RepoPath], of_vars: Option<&Series>) -> Option<Series> {
        let root = self.entry.folder.clone();
        let files = files
            .iter()
            .copied()
            .filter(|file| !words(file.name()).iter().any(|word| is_scaffolding(word)))
            .collect_vec();
        let Some(series) = Series::of(&root, &files, of_vars, &[]) else {
            match files[..] {
                [] => {}
                [only] => self.entry.backend_files.push(only.seen_from(&root)),
                _ => self.doubts.push(format!(
                    "{} has backend files that fit no pattern: {}",
                    self.id,
                    some_of(&files, 10)
                )),
            }
            return None;
        };
        let names = of_vars.iter().flat_map(|own| own.files.keys()).chain(series.files.keys());
        let has_both =
            |name: &String| series.files.contains_key(name) && of_vars.is_none_or(|own| own.files.contains_key(name));
        let halves = names.filter(|name| !has_both(name)).collect_vec();
        halves.iter().for_each(|name| self.leave_out(name));
        if !halves.is_empty() {
            self.doubts.push(format!(
                "left out of {}, for want of a var file or a backend file: {}",
                self.id,
                some_of(halves, 20)
            ));
        }
        self.entry.backend_files.push(series.pattern.clone());
        self.entry.evidence.push(format!("its backend is in {}", series.pattern));
        Some(series)
    }

    /// Whether a script's variable stands for the environment.
    fn is_env(&self, name: &str) -> bool {
        let in_file_name = |(word, _): &(String, RepoPath)| scripts::variables(word).last() == Some(name);
        let is_called_so = ["env", "environment", "stage", "workspace"]
            .contains(&name.to_lowercase().trim_start_matches("deploy_").trim_start_matches("tf_"));
        is_called_so || self.usage.var_files.iter().any(in_file_name)
    }

    /// Those that scripts pass, and that the code does not write.
    fn add_backend_settings(&mut self, has_several: bool) {
        let Some(block) = self.module.backend().filter(|_| self.is_incomplete()) else { return };
        let given = self
            .usage
            .backend
            .iter()
            .filter_map(|(word, file)| word.split_once('=').map(|(name, value)| (name, (value, file))));
        let given = given.filter(|(name, _)| block.body.get(name).is_none() && !backend::is_credential(name));
        let given: BTreeMap<_, _> = given.into_group_map().into_iter().collect();
        for (name, values) in given {
            let Ok((value, file)) = values.into_iter().exactly_one() else { continue };
            let template = |name: &str| match has_several && self.is_env(name) {
                true => ENV_TEMPLATE.to_owned(),
                false => format!("{{{{ vars.{} }}}}", name.to_uppercase().replace('-', "_")),
            };
            self.entry.backend.push((name.to_owned(), scripts::filled(value, template)));
            let doubt = format!(
                "the `backend` of {} is taken from {file}; check it, and set the variables that it reads",
                self.id
            );
            self.doubts.push(doubt);
        }
    }

    /// For a root with a series of files. `differ` says whether the backend's settings differ already.
    fn tell_states_apart(&mut self, differ: bool) {
        let is_per_env = |word: &str| scripts::variables(word).exactly_one().is_ok_and(|name| self.is_env(name));
        let selected = self.usage.workspaces.iter().find(|(word, _)| is_per_env(word));
        let block = self.module.backend();
        let given = |name: &&str| {
            block.is_some_and(|own| own.body.get(name).is_some())
                || self.entry.backend.iter().any(|(own, _)| own == name)
        };
        let missing =
            block.iter().flat_map(|own| backend::required(own.label())).filter(|name| !given(name)).collect_vec();
        match selected {
            Some((word, file)) if !differ || self.module.reads_workspace || !self.is_incomplete() => {
                self.entry.workspaces.push(scripts::filled(word, |_| ENV_TEMPLATE.into()));
                self.entry.evidence.push(format!("a workspace for each, as in {file}"));
            }
            _ if differ || self.module.evaluates_early && !self.module.reads_workspace => {}
            // `check` warns of what is missing. No name is made up for a key, since any would give an empty state.
            _ if !self.module.reads_workspace && self.entry.backend_files.is_empty() && missing.contains(&&"key") => {}
            _ if !self.module.reads_workspace && self.entry.backend_files.is_empty() && !missing.is_empty() => {
                self.entry.backend.push((missing[0].to_string(), format!("FILL-IN-{ENV_TEMPLATE}")));
                self.doubts.push(format!(
                    "no file gives the backend of {} its `{}`, so that is a placeholder",
                    self.id, missing[0]
                ));
            }
            _ => {
                self.entry.workspaces.push(ENV_TEMPLATE.into());
                self.doubts.push(format!("{} gets a workspace of each var file's name, which is a guess", self.id));
            }
        }
    }

    fn add_named_workspaces(&mut self) {
        let is_a_name = |word: &&String| word.chars().all(|c| c.is_alphanumeric() || "-_".contains(c));
        let in_scripts =
            self.usage.workspaces.iter().filter(|(_, file)| !file.name().ends_with(".md")).map(|(word, _)| word);
        let open = in_scripts.clone().flat_map(|word| scripts::variables(word)).unique().join(", ");
        let in_scripts = in_scripts.filter(is_a_name).cloned().collect_vec();
        let is_by_prefix = self
            .module
            .backend()
            .into_iter()
            .flat_map(|own| own.body.blocks_of("workspaces"))
            .any(|own| own.body.get("name").is_none());
        if !self.module.reads_workspace && !is_by_prefix {
            return;
        }
        let mut in_code = workspaces::in_lookups(self.module);
        // That key is mostly a fallback.
        in_code.retain(|name| name != "default");
        let (names, source) = if in_code.is_empty() { (in_scripts, "scripts") } else { (in_code, "maps in its code") };
        if names.is_empty() {
            self.entry.is_manual = true;
            self.doubts.push(format!(
                "{} uses workspaces that no file names, so it is `manual`; list them in `workspace`",
                self.id
            ));
        } else {
            let more = if open.is_empty() { open } else { format!(", and scripts select others by {open}") };
            self.doubts.push(format!(
                "the workspaces of {} are taken from {source}{more}; compare them with `workspace list`",
                self.id
            ));
            self.entry.evidence.push(format!("workspaces from {source}"));
            self.entry.workspaces = names;
        }
    }
}

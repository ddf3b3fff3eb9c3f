//! The states of one plain root: one for each of its var files, backend files or workspaces.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{
    entry::StackEntry,
    repo_scan::RepoScan,
    scaffolding::is_scaffolding,
    scripts::{self, Usage},
    series::{ENV, Series, readings},
    setting_files::SettingFiles,
    words, workspaces,
};
use crate::{
    model::{path::RepoPath, text::some_of},
    repo::{fleet::backend, hcl::module::Module},
};

const ENV_TEMPLATE: &str = "{{ stack.env }}";
/// Names of var files that go with every environment.
const SHARED: [&str; 9] = [
    "all", "base", "common", "default", "defaults", "global", "secret", "secrets", "shared",
];

/// What goes into one entry, and what is left in doubt.
struct Reading<'a> {
    entry: StackEntry,
    doubts: Vec<String>,
    /// The root, as ids spell it.
    id: String,
    module: &'a Module,
    usage: &'a Usage,
}

pub fn entry(
    scan: &RepoScan<'_>,
    root: &RepoPath,
    files: &SettingFiles,
    usage: &Usage,
) -> (StackEntry, Vec<String>) {
    let module = scan.module(root);
    let mut reading = Reading {
        entry: StackEntry::of(root),
        doubts: Vec::new(),
        id: root.seen_from(scan.home),
        module: &module,
        usage,
    };
    let [var_files, mut backend_files] = files.of(scan, root, &module, usage);
    if !reading.is_incomplete() {
        // A file from elsewhere would point a complete backend at another root's state.
        let scripts_override = module.backend().is_some() && !usage.backend.is_empty();
        backend_files.retain(|file| scripts_override && file.below(root).is_some());
    }
    let of_vars = reading.add_var_files(&var_files);
    let of_backend = reading.add_backend_files(&backend_files, of_vars.as_ref());
    let is_of_another_root =
        |path: &&String| path.starts_with("../") && !path.split(['/', '.']).contains(&root.name());
    if let Some(path) = reading.entry.backend_files.iter().find(is_of_another_root) {
        reading.doubts.push(format!(
            "the backend of {} is taken from {path}, outside its folder, which is a guess",
            reading.id
        ));
    }
    let has_several = of_vars.is_some() || of_backend.is_some();
    if reading.entry.backend_files.is_empty() {
        reading.add_backend_settings(has_several);
    }
    if has_several {
        let backends_differ = of_backend.is_some()
            || reading
                .entry
                .backend
                .iter()
                .any(|(_, value)| value.contains(ENV_TEMPLATE));
        reading.tell_states_apart(backends_differ);
    } else {
        reading.add_named_workspaces();
    }
    (reading.entry, reading.doubts)
}

/// Whether `root` has several var files or several backend files.
pub fn has_several(scan: &RepoScan<'_>, root: &RepoPath, files: &SettingFiles) -> bool {
    let [var_files, backend_files] = files.of(scan, root, &scan.module(root), &Usage::default());
    var_files.len() > 1 || backend_files.len() > 1
}

fn is_named_as_scaffolding(file: &RepoPath) -> bool {
    words(file.name()).iter().any(|word| is_scaffolding(word))
}

fn is_shared(file: &RepoPath) -> bool {
    file.name()
        .split('.')
        .next()
        .is_some_and(|stem| SHARED.contains(&stem))
}

/// Whether the backend block leaves it to `init` to say where the state is.
pub fn is_incomplete(module: &Module) -> bool {
    module.backend().is_some_and(|block| {
        let writes = |name: &str| {
            block.body.get(name).is_some() || block.body.blocks_of(name).next().is_some()
        };
        let names_its_state = block
            .body
            .attributes
            .iter()
            .any(|attribute| backend::locates(&attribute.name))
            || writes("workspaces");
        !names_its_state
            || backend::required(block.label())
                .iter()
                .any(|name| !writes(name))
    })
}

impl Reading<'_> {
    fn is_incomplete(&self) -> bool {
        is_incomplete(self.module)
    }

    fn leave_out(&mut self, name: &str) {
        self.entry
            .exclude
            .insert(globset::escape(&format!("{}:{name}", self.id)));
    }

    /// Returns the series of var files that gives the root several states, if there is one.
    fn add_var_files(&mut self, files: &[&RepoPath]) -> Option<Series> {
        let root = self.entry.folder.clone();
        let in_use = files
            .iter()
            .copied()
            .filter(|file| !is_named_as_scaffolding(file));
        let (mut shared, specific): (Vec<_>, Vec<_>) = in_use.partition(|file| is_shared(file));
        let given = self
            .usage
            .var_files
            .iter()
            .map(|(word, _)| scripts::filled(word.trim_start_matches("./"), |_| ENV.into()));
        let Some(series) = Series::of(&root, &specific, None, &given.collect_vec()) else {
            self.entry.var_files = shared.iter().map(|file| file.seen_from(&root)).collect();
            if let [only] = specific[..] {
                self.entry.var_files.push(only.seen_from(&root));
            }
            self.doubt_guessed_var_files();
            if specific.len() > 1 {
                self.doubt_unmatched_var_files(&specific);
            }
            return None;
        };

        let mut unmatched = specific
            .iter()
            .copied()
            .filter(|file| !series.contains(file))
            .collect_vec();
        // A second series with the same names, such as one of secrets.
        let second = Series::of(&root, &unmatched, Some(&series), &[])
            .filter(|second| second.files.keys().eq(series.files.keys()));
        if let Some(second) = &second {
            unmatched.retain(|file| !second.contains(file));
        }
        // A file such as `prod/common.tfvars` is shared within one environment, and no other environment may get it.
        let shared_series = Series::of(&root, &shared, Some(&series), &[]);
        if let Some(shared_series) = &shared_series {
            shared.retain(|file| !shared_series.contains(file));
        }
        self.entry.var_files = shared.iter().map(|file| file.seen_from(&root)).collect();
        if let Some(shared_series) = &shared_series {
            self.add_shared_series(shared_series, &series);
        }
        self.doubt_guessed_var_files();
        if !unmatched.is_empty() {
            self.doubt_unmatched_var_files(&unmatched);
        }

        self.entry.var_files.push(series.pattern.clone());
        if let Some(second) = second {
            self.entry.var_files.push(second.pattern);
        }
        // Shared files and examples may fit the pattern too, and must not become states.
        for file in files.iter().filter(|file| !specific.contains(file)) {
            for (pattern, name) in readings(&file.seen_from(&root)) {
                if pattern == series.pattern {
                    self.leave_out(&name);
                }
            }
        }
        self.entry
            .evidence
            .push(format!("a state for each {}", series.pattern));
        Some(series)
    }

    /// Adds `shared` to the var files, if it has a file for each state of `states`.
    fn add_shared_series(&mut self, shared: &Series, states: &Series) {
        if !states
            .files
            .keys()
            .all(|name| shared.files.contains_key(name))
        {
            self.doubts.push(format!(
                "{} is not given {}, which only some of its states have",
                self.id, shared.pattern
            ));
            return;
        }
        self.entry.var_files.push(shared.pattern.clone());
        for name in shared.files.keys() {
            if !states.files.contains_key(name) {
                self.leave_out(name);
            }
        }
    }

    /// Adds a doubt about the var files that the entry has so far, and that no script passes.
    fn doubt_guessed_var_files(&mut self) {
        let is_given = |path: &str| {
            self.usage
                .var_files
                .iter()
                .any(|(word, _)| word.ends_with(path.trim_start_matches(['.', '/'])))
        };
        let guessed = self
            .entry
            .var_files
            .iter()
            .filter(|path| !is_given(path))
            .join(", ");
        if !guessed.is_empty() {
            self.doubts.push(format!(
                "{} is given {guessed} in `var_files`, which is a guess",
                self.id
            ));
        }
    }

    fn doubt_unmatched_var_files(&mut self, files: &[&RepoPath]) {
        self.doubts.push(format!(
            "{} may have more states, as these var files fit no pattern: {}",
            self.id,
            some_of(files, 10)
        ));
    }

    fn add_backend_files(
        &mut self,
        files: &[&RepoPath],
        of_vars: Option<&Series>,
    ) -> Option<Series> {
        let root = self.entry.folder.clone();
        let files = files
            .iter()
            .copied()
            .filter(|file| !is_named_as_scaffolding(file))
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
        let names = of_vars
            .iter()
            .flat_map(|of_vars| of_vars.files.keys())
            .chain(series.files.keys());
        let has_both = |name: &String| {
            series.files.contains_key(name)
                && of_vars.is_none_or(|of_vars| of_vars.files.contains_key(name))
        };
        let unpaired = names.filter(|name| !has_both(name)).collect_vec();
        for name in &unpaired {
            self.leave_out(name);
        }
        if !unpaired.is_empty() {
            self.doubts.push(format!(
                "left out of {}, for want of a var file or a backend file: {}",
                self.id,
                some_of(unpaired, 20)
            ));
        }
        self.entry.backend_files.push(series.pattern.clone());
        self.entry
            .evidence
            .push(format!("its backend is in {}", series.pattern));
        Some(series)
    }

    /// Whether a script's variable stands for the environment.
    fn is_env(&self, name: &str) -> bool {
        let in_file_name =
            |(word, _): &(String, RepoPath)| scripts::variables(word).last() == Some(name);
        let is_called_so = ["env", "environment", "stage", "workspace"].contains(
            &name
                .to_lowercase()
                .trim_start_matches("deploy_")
                .trim_start_matches("tf_"),
        );
        is_called_so || self.usage.var_files.iter().any(in_file_name)
    }

    /// Adds the backend settings that scripts pass, and that the code does not write.
    fn add_backend_settings(&mut self, has_several: bool) {
        let Some(block) = self.module.backend() else {
            return;
        };
        if !self.is_incomplete() {
            return;
        }
        let mut given: BTreeMap<&str, Vec<(&str, &RepoPath)>> = BTreeMap::new();
        for (word, file) in &self.usage.backend {
            if let Some((name, value)) = word.split_once('=')
                && block.body.get(name).is_none()
                && !backend::is_credential(name)
            {
                given.entry(name).or_default().push((value, file));
            }
        }
        for (name, values) in given {
            let [(value, file)] = values[..] else {
                continue;
            };
            let value = scripts::filled(value, |variable| {
                if has_several && self.is_env(variable) {
                    ENV_TEMPLATE.to_owned()
                } else {
                    format!(
                        "{{{{ vars.{} }}}}",
                        variable.to_uppercase().replace('-', "_")
                    )
                }
            });
            self.entry.backend.push((name.to_owned(), value));
            self.doubts.push(format!(
                "the `backend` of {} is taken from {file}; check it, and set the variables that it reads",
                self.id
            ));
        }
    }

    /// The settings that the backend requires, and that neither the code nor the entry gives.
    fn missing_backend_settings(&self) -> Vec<&'static str> {
        let Some(block) = self.module.backend() else {
            return Vec::new();
        };
        let is_given = |name: &str| {
            block.body.get(name).is_some()
                || self.entry.backend.iter().any(|(given, _)| given == name)
        };
        backend::required(block.label())
            .iter()
            .copied()
            .filter(|name| !is_given(name))
            .collect()
    }

    /// Gives each file of the root's series a separate state. `backends_differ` says whether the backend's settings
    /// differ between the files already.
    fn tell_states_apart(&mut self, backends_differ: bool) {
        let reads_workspace = self.module.reads_workspace;
        let is_per_env = |word: &str| {
            scripts::variables(word)
                .exactly_one()
                .is_ok_and(|name| self.is_env(name))
        };
        if let Some((word, file)) = self
            .usage
            .workspaces
            .iter()
            .find(|(word, _)| is_per_env(word))
            && (!backends_differ || reads_workspace || !self.is_incomplete())
        {
            self.entry
                .workspaces
                .push(scripts::filled(word, |_| ENV_TEMPLATE.into()));
            self.entry
                .evidence
                .push(format!("a workspace for each, as in {file}"));
            return;
        }
        if backends_differ || self.module.evaluates_early && !reads_workspace {
            return;
        }
        let missing = self.missing_backend_settings();
        if reads_workspace || !self.entry.backend_files.is_empty() || missing.is_empty() {
            self.entry.workspaces.push(ENV_TEMPLATE.into());
            self.doubts.push(format!(
                "{} gets a workspace of each var file's name, which is a guess",
                self.id
            ));
            return;
        }
        // No name is made up for a key, since any would give an empty state. `check` warns of what is missing.
        if !missing.contains(&"key") {
            let name = missing[0];
            self.entry
                .backend
                .push((name.to_owned(), format!("FILL-IN-{ENV_TEMPLATE}")));
            self.doubts.push(format!(
                "no file gives the backend of {} its `{name}`, so that is a placeholder",
                self.id
            ));
        }
    }

    fn add_named_workspaces(&mut self) {
        let is_by_prefix = self.module.backend().is_some_and(|backend| {
            backend
                .body
                .blocks_of("workspaces")
                .any(|block| block.body.get("name").is_none())
        });
        if !self.module.reads_workspace && !is_by_prefix {
            return;
        }
        let selected = self
            .usage
            .workspaces
            .iter()
            .filter(|(_, file)| !file.name().ends_with(".md"))
            .map(|(word, _)| word);
        let variables = selected
            .clone()
            .flat_map(|word| scripts::variables(word))
            .unique()
            .join(", ");
        let is_a_name = |word: &&String| {
            word.chars()
                .all(|c| c.is_alphanumeric() || "-_".contains(c))
        };
        let in_scripts = selected.filter(is_a_name).cloned().collect_vec();
        let mut in_code = workspaces::in_lookups(self.module);
        // The key `default` is mostly a fallback.
        in_code.retain(|name| name != "default");
        let (names, source) = if in_code.is_empty() {
            (in_scripts, "scripts")
        } else {
            (in_code, "maps in its code")
        };
        if names.is_empty() {
            self.entry.is_manual = true;
            self.doubts.push(format!(
                "{} uses workspaces that no file names, so it is `manual`; list them in `workspace`",
                self.id
            ));
        } else {
            let more = if variables.is_empty() {
                String::new()
            } else {
                format!(", and scripts select others by {variables}")
            };
            self.doubts.push(format!(
                "the workspaces of {} are taken from {source}{more}; compare them with `workspace list`",
                self.id
            ));
            self.entry
                .evidence
                .push(format!("workspaces from {source}"));
            self.entry.workspaces = names;
        }
    }
}

//! Writes `stacks` for all roots, and mends what `check` would refuse.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{
    Adoption, ConfigWriter,
    entry::StackEntry,
    environments,
    projects::ListedProject,
    repo_scan::{FolderKind, RepoScan},
    scripts::Scripts,
    setting_files::SettingFiles,
    states, terramate,
};
use crate::{
    model::{path::RepoPath, text::some_of},
    repo::{
        check,
        fleet::{Fleet, backend, unit::Unit},
        hcl::terragrunt::stack::STACK_FILE,
    },
};

struct StackGroup<'a> {
    scan: &'a RepoScan<'a>,
    /// One or more entries for each root.
    entries: Vec<StackEntry>,
    /// The folders that no entry with a wildcard may take.
    others: BTreeSet<RepoPath>,
    doubts: Vec<String>,
}

pub fn adopt(
    writer: &ConfigWriter<'_>,
    scan: &RepoScan<'_>,
    scripts: &Scripts,
    projects: &[ListedProject],
) -> Option<Adoption> {
    let mut stacks = StackGroup {
        scan,
        entries: Vec::new(),
        others: scan.others.clone(),
        doubts: scan.doubts.clone(),
    };
    stacks.add_entries(writer, scripts, projects);
    let fleet = writer.load(&stacks.yaml())?;
    stacks.leave_out_shared_states(&fleet);
    stacks.add_external_vars(&fleet);
    stacks.name_remote_units(&fleet);
    stacks.name_environment_variables(&fleet);

    let fleet = writer.load(&stacks.yaml())?;
    let evidence = fleet
        .units
        .values()
        .map(|unit| (unit.id.clone(), stacks.evidence(unit)))
        .collect();
    Some(Adoption {
        config: writer.config(
            &(stacks.yaml() + &environments::waves(&fleet)),
            &stacks.doubts,
        ),
        evidence,
    })
}

impl StackGroup<'_> {
    fn add_entries(
        &mut self,
        writer: &ConfigWriter<'_>,
        scripts: &Scripts,
        projects: &[ListedProject],
    ) {
        let scan = self.scan;
        let home = scan.home;
        let files = SettingFiles::read(scan);
        let terramate = terramate::TerramateStacks::read(scan);
        for (root, kind) in &scan.roots {
            let mut entries = Vec::new();
            for project in projects.iter().filter(|project| project.folder == *root) {
                let (mut entry, doubt) =
                    project.entry(scan.reader.tree, *kind == FolderKind::Terragrunt);
                project.add_order(&mut entry, home, projects);
                if entry.tool == Some(writer.tool.tool) {
                    entry.tool = None;
                }
                self.doubts.extend(doubt);
                entries.push(entry);
            }
            if entries.is_empty() && matches!(kind, FolderKind::Backend | FolderKind::NoBackend) {
                let usage = scripts.usage(home, root, |folder| scan.roots.contains_key(folder));
                let (entry, doubts) = states::entry(scan, root, &files, &usage);
                self.doubts.extend(doubts);
                entries.push(entry);
            }
            if entries.is_empty() {
                entries.push(StackEntry::of(root));
            }
            for entry in &mut entries {
                entry.is_without_backend = *kind == FolderKind::NoBackend;
                entry.is_wildcard = *kind == FolderKind::StackFile;
                terramate.add_to(entry, scan);
            }
            self.entries.extend(entries);
        }
    }

    /// Roots without special settings share entries with wildcards, which also find the roots that are added later.
    fn yaml(&self) -> String {
        let home = self.scan.home;
        let mut entries = Vec::new();
        let mut plain_by_top: BTreeMap<RepoPath, Vec<&RepoPath>> = BTreeMap::new();
        for entry in &self.entries {
            let is_plain = StackEntry {
                is_wildcard: false,
                ..entry.clone()
            }
            .is_plain();
            let is_hidden = entry
                .folder
                .seen_from(home)
                .split('/')
                .any(|part| part.starts_with('.'));
            // The project's folder itself has no top folder.
            let top = entry
                .folder
                .ancestors()
                .take_while(|above| above != home)
                .last();
            match top {
                Some(top) if is_plain && !is_hidden => {
                    plain_by_top.entry(top).or_default().push(&entry.folder)
                }
                _ => entries.push(entry.clone()),
            }
        }
        for (top, roots) in plain_by_top {
            let is_above_all =
                |above: &RepoPath| roots.iter().all(|root| root.ancestors().contains(above));
            let start = if roots.len() > 1 {
                roots[0].clone()
            } else {
                roots[0].parent()
            };
            let folder = start
                .ancestors()
                .find(is_above_all)
                .filter(|above| above != home)
                .unwrap_or(top);
            entries.push(StackEntry {
                is_wildcard: true,
                ..StackEntry::of(&folder)
            });
        }
        let entries = entries
            .into_iter()
            .map(|entry| self.with_exclusions(entry).yaml(home))
            .join("");
        format!(
            "\n# Each root that `path` matches is a unit. `**` matches any depth, and the first entry that matches wins.\nstacks:\n{entries}"
        )
    }

    fn with_exclusions(&self, mut entry: StackEntry) -> StackEntry {
        if !entry.is_wildcard {
            return entry;
        }
        let holds_a_root = |folder: &RepoPath| {
            self.entries
                .iter()
                .any(|entry| entry.folder.ancestors().contains(folder))
        };
        for other in &self.others {
            if other.below(&entry.folder).is_some()
                && let Some(highest) = other
                    .ancestors()
                    .take_while(|above| !holds_a_root(above))
                    .last()
            {
                entry
                    .exclude
                    .insert(globset::escape(&highest.seen_from(self.scan.home)));
            }
        }
        entry
    }

    fn entries_of<'a>(&'a mut self, unit: &'a Unit) -> impl Iterator<Item = &'a mut StackEntry> {
        self.entries
            .iter_mut()
            .filter(|entry| entry.folder == *unit.generated_in.as_ref().unwrap_or(&unit.root))
    }

    /// Where the files give several units one state, something outside the files tells those units apart. Applied as
    /// they are, each would destroy what the other made.
    fn leave_out_shared_states(&mut self, fleet: &Fleet) {
        let address = |unit| backend::address_hash(unit, &fleet.config, &Default::default());
        let groups = fleet
            .units
            .values()
            .filter_map(|unit| Some((address(unit)?, unit)))
            .into_group_map();
        let units = groups
            .into_values()
            .filter(|units| units.len() > 1)
            .flatten()
            .sorted_by_key(|unit| &unit.id)
            .collect_vec();
        for unit in &units {
            let id = unit.id.as_str();
            if id.contains(':') || unit.generated_in.is_some() {
                for entry in self.entries_of(unit) {
                    entry.exclude.insert(globset::escape(id));
                }
            } else {
                self.entries.retain(|entry| entry.folder != unit.root);
                self.others.insert(unit.root.clone());
            }
        }
        if !units.is_empty() {
            let ids = some_of(units.iter().map(|unit| &unit.id), 30);
            self.doubts.push(format!(
                "left out, since the files give them one state with another: {ids}"
            ));
        }
    }

    fn add_external_vars(&mut self, fleet: &Fleet) {
        let mut unfed_roots = BTreeSet::new();
        for unit in fleet.units.values() {
            let variables = check::unfed(fleet, unit, &Default::default());
            if !variables.is_empty() {
                unfed_roots.insert(unit.root.seen_from(self.scan.home));
            }
            for entry in self.entries_of(unit) {
                entry
                    .external_vars
                    .extend(variables.iter().map(|(name, _)| (*name).clone()));
            }
        }
        if !unfed_roots.is_empty() {
            self.doubts.push(format!(
                "no file feeds the variables in `external_vars`, so they must arrive as TF_VAR_, for {}",
                some_of(unfed_roots, 10)
            ));
        }
    }

    fn name_remote_units(&mut self, fleet: &Fleet) {
        let is_remote = |unit: &&Unit| {
            unit.generated_in.is_some()
                && unit
                    .code
                    .terragrunt
                    .as_ref()
                    .is_some_and(|terragrunt| terragrunt.includes.is_empty())
                && unit.code.sources.is_empty()
        };
        let remote_units = fleet.units.values().filter(is_remote);
        let files = remote_units
            .filter_map(|unit| Some(unit.generated_in.as_ref()?.child(STACK_FILE)))
            .unique()
            .collect_vec();
        if !files.is_empty() {
            self.doubts.push(format!(
                "the units of {} come from remote sources, so their order is taken from the paths in their `values`",
                some_of(files, 10)
            ));
        }
    }

    /// One folder may stand for several environments, which a pipeline tells apart by an environment variable.
    fn name_environment_variables(&mut self, fleet: &Fleet) {
        let files_of = |unit: &Unit| {
            let includes = unit
                .code
                .terragrunt
                .iter()
                .flat_map(|terragrunt| terragrunt.includes.iter().cloned());
            includes
                .chain([unit.root.child("terragrunt.hcl")])
                .collect_vec()
        };
        for file in fleet.units.values().flat_map(files_of).unique() {
            let text = fleet.tree.text(&file).unwrap_or_default();
            let names = environment_variables_with_defaults(&text);
            if !names.is_empty()
                && ["remote_state", "backend \""]
                    .iter()
                    .any(|sign| text.contains(sign))
            {
                self.doubts.push(format!(
                    "{file} sets the backend and reads {} from the environment; if that picks among several states, only one has a unit",
                    some_of(names, 10)
                ));
            }
        }
    }

    fn evidence(&self, unit: &Unit) -> String {
        let root = unit.generated_in.as_ref().unwrap_or(&unit.root);
        let kind = match self.scan.roots.get(root) {
            Some(FolderKind::Backend) => "a backend block",
            Some(FolderKind::NoBackend) => "a root without a backend",
            Some(FolderKind::StackFile) => STACK_FILE,
            Some(FolderKind::Terragrunt) | None => "terragrunt.hcl",
        };
        let mut evidence = vec![kind];
        if let Some(entry) = self.entries.iter().find(|entry| entry.folder == *root) {
            evidence.extend(entry.evidence.iter().map(String::as_str));
        }
        evidence.join("; ")
    }
}

/// The names that `text` passes to `get_env` with a default. Without a default, Terragrunt fails until the variable is
/// set.
fn environment_variables_with_defaults(text: &str) -> Vec<&str> {
    let calls = text
        .split("get_env(\"")
        .skip(1)
        .filter_map(|call| call.split_once('"'));
    calls
        .filter(|(_, rest)| rest.starts_with(','))
        .map(|(name, _)| name)
        .unique()
        .collect()
}

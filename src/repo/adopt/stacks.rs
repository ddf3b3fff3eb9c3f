//! Writes `stacks` for all roots, and mends what `check` would refuse.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::{
    Adoption, ConfigWriter,
    entry::StackEntry,
    environments,
    projects::ListedProject,
    scripts::Scripts,
    setting_files::SettingFiles,
    states,
    survey::{FolderKind, RepoScan},
    terramate,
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
    survey: &'a RepoScan<'a>,
    /// One or more for each root.
    entries: Vec<StackEntry>,
    /// The folders that no entry with a wildcard may take.
    others: BTreeSet<RepoPath>,
    doubts: Vec<String>,
}

pub fn adopt(
    writer: &ConfigWriter<'_>,
    survey: &RepoScan<'_>,
    scripts: &Scripts,
    projects: &[ListedProject],
) -> Option<Adoption> {
    let mut stacks =
        StackGroup { survey, entries: Vec::new(), others: survey.others.clone(), doubts: survey.doubts.clone() };
    stacks.add_entries(writer, scripts, projects);
    let fleet = writer.load(&stacks.yaml())?;
    stacks.leave_out_shared_states(&fleet);
    stacks.add_external_vars(&fleet);
    stacks.name_remote_units(&fleet);
    stacks.name_environment_variables(&fleet);

    let fleet = writer.load(&stacks.yaml())?;
    let evidence = fleet.units.values().map(|unit| (unit.id.clone(), stacks.evidence(unit))).collect();
    Some(Adoption { config: writer.config(&(stacks.yaml() + &environments::waves(&fleet)), &stacks.doubts), evidence })
}

impl StackGroup<'_> {
    fn add_entries(&mut self, writer: &ConfigWriter<'_>, scripts: &Scripts, projects: &[ListedProject]) {
        let (survey, home) = (self.survey, self.survey.home);
        let (files, terramate) = (SettingFiles::read(survey), terramate::TerramateStacks::read(survey));
        for (root, kind) in &survey.roots {
            let mut entries = Vec::new();
            for project in projects.iter().filter(|project| project.folder == *root) {
                let (mut entry, doubt) = project.entry(survey.reader.tree, *kind == FolderKind::Terragrunt);
                project.add_order(&mut entry, home, projects);
                entry.tool.take_if(|tool| *tool == writer.tool.tool);
                self.doubts.extend(doubt);
                entries.push(entry);
            }
            if entries.is_empty() && matches!(kind, FolderKind::Backend | FolderKind::NoBackend) {
                let usage = scripts.usage(home, root, |folder| survey.roots.contains_key(folder));
                let (entry, doubts) = states::entry(survey, root, &files, &usage);
                self.doubts.extend(doubts);
                entries.push(entry);
            }
            entries.extend(entries.is_empty().then(|| StackEntry::of(root)));
            for entry in &mut entries {
                (entry.is_without_backend, entry.is_wildcard) =
                    (*kind == FolderKind::NoBackend, *kind == FolderKind::StackFile);
                terramate.add_to(entry, survey);
            }
            self.entries.extend(entries);
        }
    }

    /// The roots that need nothing of their own share entries with wildcards, which also find those that are added later.
    fn yaml(&self) -> String {
        let home = self.survey.home;
        let is_visible = |entry: &StackEntry| {
            entry.folder == *home || !entry.folder.seen_from(home).split('/').any(|part| part.starts_with('.'))
        };
        let is_plain =
            |entry: &StackEntry| StackEntry { is_wildcard: false, ..entry.clone() }.is_plain() && is_visible(entry);
        let (plain, own): (Vec<_>, Vec<_>) =
            self.entries.iter().partition(|entry| is_plain(entry) && entry.folder != *home);
        let top = |entry: &&StackEntry| entry.folder.ancestors().take_while(|above| above != home).last();
        let groups = plain.into_iter().into_group_map_by(top).into_iter().sorted_by_key(|(top, _)| top.clone());
        let shared = groups.filter_map(|(_, entries)| {
            let is_above_all = |above: &RepoPath| entries.iter().all(|entry| entry.folder.ancestors().contains(above));
            let start = if entries.len() > 1 { entries[0].folder.clone() } else { entries[0].folder.parent() };
            let folder = start.ancestors().find(is_above_all).filter(|above| above != home);
            Some(StackEntry { is_wildcard: true, ..StackEntry::of(&folder.or(top(&entries[0]))?) })
        });
        let entries =
            own.into_iter().cloned().chain(shared).map(|entry| self.with_exclusions(entry).yaml(home)).join("");
        format!(
            "\n# Each root that `path` matches is a unit. `**` matches any depth, and the first entry that matches wins.\nstacks:\n{entries}"
        )
    }

    fn with_exclusions(&self, mut entry: StackEntry) -> StackEntry {
        let holds_a_root = |folder: &RepoPath| self.entries.iter().any(|own| own.folder.ancestors().contains(folder));
        for other in self.others.iter().filter(|other| entry.is_wildcard && other.below(&entry.folder).is_some()) {
            let highest = other.ancestors().take_while(|above| !holds_a_root(above)).last();
            entry.exclude.extend(highest.map(|folder| globset::escape(&folder.seen_from(self.survey.home))));
        }
        entry
    }

    fn entries_of<'a>(&'a mut self, unit: &'a Unit) -> impl Iterator<Item = &'a mut StackEntry> {
        self.entries.iter_mut().filter(|entry| entry.folder == *unit.generated_in.as_ref().unwrap_or(&unit.root))
    }

    /// Something tells them apart that is not in the files. Applied as they are, each would destroy what the other made.
    fn leave_out_shared_states(&mut self, fleet: &Fleet) {
        let address = |unit| backend::address_hash(unit, &fleet.config, &Default::default());
        let groups = fleet.units.values().filter_map(|unit| Some((address(unit)?, unit))).into_group_map();
        let units =
            groups.into_values().filter(|units| units.len() > 1).flatten().sorted_by_key(|unit| &unit.id).collect_vec();
        for unit in &units {
            let id = unit.id.as_str();
            if id.contains(':') || unit.generated_in.is_some() {
                self.entries_of(unit).for_each(|entry| entry.exclude.extend([globset::escape(id)]));
            } else {
                self.entries.retain(|entry| entry.folder != unit.root);
                self.others.insert(unit.root.clone());
            }
        }
        let ids = units.iter().map(|unit| &unit.id);
        self.doubts.extend(
            (!units.is_empty())
                .then(|| format!("left out, since the files give them one state with another: {}", some_of(ids, 30))),
        );
    }

    fn add_external_vars(&mut self, fleet: &Fleet) {
        let mut needy = BTreeSet::new();
        for unit in fleet.units.values() {
            let names = check::unfed(fleet, unit, &Default::default());
            needy.extend((!names.is_empty()).then(|| unit.root.seen_from(self.survey.home)));
            self.entries_of(unit)
                .for_each(|entry| entry.external_vars.extend(names.iter().map(|(name, _)| (*name).clone())));
        }
        self.doubts.extend((!needy.is_empty()).then(|| {
            format!(
                "no file feeds the variables in `external_vars`, so they must arrive as TF_VAR_, for {}",
                some_of(needy, 10)
            )
        }));
    }

    fn name_remote_units(&mut self, fleet: &Fleet) {
        let is_remote = |unit: &&Unit| {
            unit.generated_in.is_some()
                && unit.code.terragrunt.as_ref().is_some_and(|own| own.includes.is_empty())
                && unit.code.sources.is_empty()
        };
        let files = fleet
            .units
            .values()
            .filter(is_remote)
            .filter_map(|unit| Some(unit.generated_in.as_ref()?.child(STACK_FILE)));
        let files = files.unique().collect_vec();
        self.doubts.extend((!files.is_empty()).then(|| {
            format!(
                "the units of {} come from remote sources, so their order is taken from the paths in their `values`",
                some_of(files, 10)
            )
        }));
    }

    /// One folder may stand for several environments, which a pipeline tells apart by such a variable.
    fn name_environment_variables(&mut self, fleet: &Fleet) {
        let of_unit = |unit: &Unit| {
            let includes = unit.code.terragrunt.iter().flat_map(|own| own.includes.iter().cloned());
            includes.chain([unit.root.child("terragrunt.hcl")]).collect_vec()
        };
        // Without a default, Terragrunt fails until the variable is set.
        let with_a_default = |rest: &str| Some(rest.split_once('"').filter(|own| own.1.starts_with(','))?.0.to_owned());
        for file in fleet.units.values().flat_map(of_unit).unique() {
            let text = fleet.tree.text(&file).unwrap_or_default();
            let names = text.split("get_env(\"").skip(1).filter_map(with_a_default).unique().collect_vec();
            if !names.is_empty() && ["remote_state", "backend \""].iter().any(|sign| text.contains(sign)) {
                self.doubts.push(format!(
                    "{file} sets the backend and reads {} from the environment; if that picks among several states, only one has a unit",
                    some_of(names, 10)
                ));
            }
        }
    }

    fn evidence(&self, unit: &Unit) -> String {
        let root = unit.generated_in.as_ref().unwrap_or(&unit.root);
        let kind = match self.survey.roots.get(root) {
            Some(FolderKind::Backend) => "a backend block",
            Some(FolderKind::NoBackend) => "a root without a backend",
            Some(FolderKind::StackFile) => STACK_FILE,
            Some(FolderKind::Terragrunt) | None => "terragrunt.hcl",
        };
        let more =
            self.entries.iter().find(|entry| entry.folder == *root).into_iter().flat_map(|entry| &entry.evidence);
        [kind].into_iter().chain(more.map(String::as_str)).join("; ")
    }
}

//! Writes `stacks` for all roots, and mends what `check` would refuse.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{
    Adoption, ConfigWriter, blanks,
    deployments::{self, Deployment, Deployments},
    entry::{ProposedState, StackEntry},
    environments,
    projects::ListedProject,
    repo_scan::{FolderKind, RepoScan},
    scripts::{Script, ScriptKind},
    setting_files::SettingFiles,
    states, terragrunt_env, terramate,
};
use crate::{
    model::{id::UnitId, path::RepoPath, text::some_of},
    repo::{
        check,
        config::BLANK,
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
    scripts: &[Script],
    projects: &[ListedProject],
) -> Option<Adoption> {
    let mut stacks = StackGroup {
        scan,
        entries: Vec::new(),
        others: scan.others.clone(),
        doubts: scan.doubts.clone(),
    };
    let answers = writer.setting.answers;
    let files = SettingFiles::read(scan, scripts);
    let deployments = deployments::read(scan, &files, scripts);
    stacks.add_entries(writer, &files, &deployments, projects);
    stacks.set_aside_what_no_pipeline_runs(&deployments, projects);
    let unsure = stacks.keep_the_deployed(answers.deployed.as_ref());
    let fleet = writer.load(&stacks.yaml())?;
    stacks.add_external_vars(&fleet);
    stacks
        .doubts
        .extend(blanks::add(&mut stacks.entries, &fleet, &files));
    if answers.deployed.is_none() {
        stacks.name_unread_var_files(&fleet, &files);
    }
    stacks.name_remote_units(&fleet);
    stacks.name_unreadable_roots(&fleet);

    stacks.leave_out_shared_states(&writer.load(&stacks.yaml())?);
    let fleet = writer.load(&stacks.yaml())?;
    let evidence = fleet
        .units
        .values()
        .map(|unit| (unit.id.clone(), stacks.evidence(unit)))
        .collect();
    stacks.fold(writer, &fleet);
    let waves = environments::Waves::of(&fleet, answers.production.as_ref());
    let (env, questions) = terragrunt_env::of_waves(&fleet, &waves, &deployments);
    stacks.doubts.extend(questions);
    if answers.production.is_none() && fleet.units.len() > 1 {
        stacks.doubts.push("which units are production? `waves` goes by the names in their ids, and cannot tell more".into());
    }
    Some(Adoption {
        config: writer.config(&(stacks.yaml() + &waves.yaml(&env)), &stacks.doubts),
        evidence,
        unsure,
        production: waves.production(),
    })
}

impl StackGroup<'_> {
    fn add_entries(
        &mut self,
        writer: &ConfigWriter<'_>,
        files: &SettingFiles,
        deployments: &Deployments<'_>,
        projects: &[ListedProject],
    ) {
        let scan = self.scan;
        let home = scan.home;

        let is_terragrunt =
            |folder: &RepoPath| Some(*scan.roots.get(folder)? == FolderKind::Terragrunt);
        let terramate = terramate::TerramateStacks::read(scan);
        for (root, kind) in &scan.roots {
            let mut entries = Vec::new();
            for project in projects.iter().filter(|project| project.folder == *root) {
                let (mut entry, doubt) =
                    project.entry(scan.reader.tree, projects, *kind == FolderKind::Terragrunt);
                project.add_order(&mut entry, home, projects, is_terragrunt);
                if entry.tool == Some(writer.tool.tool) {
                    entry.tool = None;
                }
                self.doubts.extend(doubt);
                entries.push(entry);
            }
            if entries.is_empty() && matches!(kind, FolderKind::Backend | FolderKind::NoBackend) {
                let (entry, doubts) = states::entry(
                    scan,
                    root,
                    files,
                    deployments.get(root).map_or(&[], Vec::as_slice),
                );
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

    /// Where the pipelines run most roots, the others may be retired, or not ready. So they are applied only by name.
    fn set_aside_what_no_pipeline_runs(
        &mut self,
        deployments: &Deployments<'_>,
        projects: &[ListedProject],
    ) {
        let is_of_a_pipeline = |found: &Deployment<'_>| found.script.kind <= ScriptKind::Pipeline;
        let in_pipelines = |root: &RepoPath| {
            deployments
                .get(root)
                .into_iter()
                .flatten()
                .filter(|found| is_of_a_pipeline(found))
                .collect_vec()
        };
        let applied = self
            .scan
            .roots
            .keys()
            .filter(|root| in_pipelines(root).iter().any(|found| found.run.applies));
        if projects.is_empty() && 2 * applied.count() > self.scan.roots.len() {
            for entry in &mut self.entries {
                entry.is_manual = !entry.is_wildcard && in_pipelines(&entry.folder).is_empty();
            }
        }
        let manual = self
            .entries
            .iter()
            .filter(|entry| entry.is_manual)
            .map(|entry| entry.folder.seen_from(self.scan.home))
            .unique()
            .collect_vec();
        if !manual.is_empty() {
            self.doubts.push(format!(
                "are these deployed? Nothing runs them by itself today, so they are `manual`: {}",
                some_of(manual, 30)
            ));
        }
    }

    /// Returns the units that only the owner can vouch for. Without the owner's answer, that is an open question.
    fn keep_the_deployed(
        &mut self,
        deployed: Option<&BTreeSet<UnitId>>,
    ) -> BTreeMap<UnitId, String> {
        let home = self.scan.home;
        let mut unsure = BTreeMap::new();
        for entry in self.entries.iter_mut().filter(|entry| entry.is_unsure) {
            let mut kept = Vec::new();
            for state in &entry.states {
                let id = entry.id_of(state, home);
                if deployed.is_none_or(|deployed| deployed.contains(&id)) {
                    kept.push(state.clone());
                }
                unsure.insert(
                    id,
                    state
                        .var_files
                        .iter()
                        .chain(&state.backend_files)
                        .join(", "),
                );
            }
            entry.states = if kept.is_empty() {
                vec![ProposedState::default()]
            } else {
                kept
            };
            if deployed.is_none() {
                let files = entry
                    .states
                    .iter()
                    .flat_map(|state| state.var_files.iter().chain(&state.backend_files));
                let files = some_of(files.filter(|file| *file != BLANK).unique(), 10);
                let id = entry.folder.seen_from(home);
                self.doubts.push(if files.is_empty() {
                    format!("is {id} deployed as its entry says, and in no other workspace or way?")
                } else {
                    format!("is {id} deployed as its entry says, with {files}, and in no other workspace or way?")
                });
            }
        }
        unsure
    }

    fn name_unread_var_files(&mut self, fleet: &Fleet, files: &SettingFiles) {
        let unread = blanks::unread_var_files(fleet, files);
        if !unread.is_empty() {
            self.doubts.push(format!(
                "are these var files deployed? No unit has them: {}",
                some_of(unread.keys(), 20)
            ));
        }
    }

    /// Rows become a pattern only if that makes the very same units.
    fn fold(&mut self, writer: &ConfigWriter<'_>, fleet: &Fleet) {
        let rows = self.entries.clone();
        self.entries.iter_mut().for_each(StackEntry::fold);
        if self.entries != rows
            && !writer
                .load(&self.yaml())
                .is_some_and(|folded| folded.units.keys().eq(fleet.units.keys()))
        {
            self.entries = rows;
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
                "what tells the states of these apart? Each has the same address as another, so they are left out: {ids}"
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

    fn name_unreadable_roots(&mut self, fleet: &Fleet) {
        let with_units: BTreeSet<&RepoPath> = fleet.units.values().map(|unit| &unit.root).collect();
        let roots = self.scan.roots.keys();
        let unreadable = roots
            .filter(|root| fleet.may_be_a_stack(root) && !with_units.contains(root))
            .map(|root| root.seen_from(self.scan.home))
            .collect_vec();
        if !unreadable.is_empty() {
            self.doubts.push(format!(
                "are these deployed? They are no units until what `fleetrun check` says of them is mended: {}",
                some_of(unreadable, 30)
            ));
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

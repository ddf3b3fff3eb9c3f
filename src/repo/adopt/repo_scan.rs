//! Which folders are roots, and which only look so.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use itertools::Itertools;

use super::{
    projects::{self, ListedProject},
    scaffolding::is_scaffolding,
    words,
};
use crate::{
    model::{path::RepoPath, text::some_of},
    repo::{
        config::Tool,
        hcl::{
            SourceLocation, constant_settings,
            module::Module,
            reader::Reader,
            syntax::Expr,
            terraform::LOCK_FILE,
            terragrunt::{
                self,
                stack::{STACK_FILE, is_a_pattern},
            },
        },
    },
};

const DOWNLOADED: [&str; 6] = [
    ".terraform",
    ".terragrunt-cache",
    ".terragrunt-stack",
    ".fleetrun",
    "node_modules",
    "vendor",
];
const RETIRED: [&str; 4] = ["archive", "archived", "decommissioned", "deprecated"];
const PLACEHOLDERS: [&str; 7] = [
    "{{",
    "#{",
    "<",
    "changeme",
    "change_me",
    "replace_me",
    "your-",
];

#[derive(Clone, Copy, PartialEq)]
pub enum FolderKind {
    Backend,
    NoBackend,
    Terragrunt,
    StackFile,
}

pub struct RepoScan<'a> {
    pub reader: &'a Reader<'a>,
    pub home: &'a RepoPath,
    pub roots: BTreeMap<RepoPath, FolderKind>,
    /// The folders that an entry with a wildcard would take or warn of, and that are no roots.
    pub others: BTreeSet<RepoPath>,
    pub doubts: Vec<String>,
}

#[derive(Default)]
struct RootCandidates {
    /// The folders that could be roots.
    kinds: BTreeMap<RepoPath, FolderKind>,
    /// The folders that other code takes for a part of itself.
    parts: BTreeSet<RepoPath>,
}

impl<'a> RepoScan<'a> {
    pub fn of(reader: &'a Reader<'a>, home: &'a RepoPath, projects: &[ListedProject]) -> Self {
        let doubts = projects::unreadable(reader.tree, home);
        let mut scan = Self {
            reader,
            home,
            roots: BTreeMap::new(),
            others: BTreeSet::new(),
            doubts,
        };
        let atmos_file = scan.files().find(|file| file.name() == "atmos.yaml");
        let mut candidates = RootCandidates::default();
        scan.add_terraform_folders(&mut candidates);
        scan.add_terragrunt_folders(&mut candidates);

        let mut left_out: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
        for (folder, kind) in candidates.kinds {
            let is_listed = projects.iter().any(|project| project.folder == folder);
            let is_component =
                atmos_file.is_some() && folder.parts().any(|part| part == "components");
            if is_listed {
                scan.roots.insert(folder, kind);
            } else if is_component
                || candidates.parts.contains(&folder)
                || scan.is_a_module(&folder, kind)
            {
                scan.others.insert(folder);
            } else if let Some((cause, top)) = scan.cause_to_leave_out(&folder, kind) {
                scan.others.insert(folder);
                if kind != FolderKind::NoBackend {
                    left_out
                        .entry(cause)
                        .or_default()
                        .insert(top.seen_from(home));
                }
            } else {
                scan.roots.insert(folder, kind);
            }
        }
        scan.leave_out_roots_without_a_state(projects);
        for project in projects {
            if !scan.module(&project.folder).files.is_empty() {
                scan.roots
                    .entry(project.folder.clone())
                    .or_insert(FolderKind::NoBackend);
            }
        }
        for (cause, folders) in left_out {
            scan.doubts.push(format!(
                "left out, as it seems to be {cause}: {}",
                some_of(folders, 20)
            ));
        }
        if let Some(file) = atmos_file {
            scan.doubts.push(format!(
                "{file} is of Atmos, whose stacks are not read, so its components are left out; write them as `stages`"
            ));
        }
        scan
    }

    /// Beside roots with backends, one without is mostly run once by hand, as to make their bucket. Its state is then on
    /// some laptop or gone, and an apply would make its resources again.
    fn leave_out_roots_without_a_state(&mut self, projects: &[ListedProject]) {
        if self
            .roots
            .values()
            .all(|kind| *kind == FolderKind::NoBackend)
        {
            return;
        }
        let mut left_out = Vec::new();
        for (root, kind) in &self.roots {
            let is_a_state = |file: &RepoPath| file.name().ends_with(".tfstate");
            if *kind == FolderKind::NoBackend
                && !self.reader.tree.under(root).any(is_a_state)
                && projects.iter().all(|project| project.folder != *root)
            {
                left_out.push(root.clone());
            }
        }
        if left_out.is_empty() {
            return;
        }
        self.roots.retain(|root, _| !left_out.contains(root));
        self.doubts.push(format!(
            "where are the states of these? They have no backend, and no state in git, so they are left out until you give them one: {}",
            some_of(left_out.iter().map(|root| root.seen_from(self.home)), 20)
        ));
        self.others.extend(left_out);
    }

    pub fn files(&self) -> impl Iterator<Item = &'a RepoPath> + use<'a> {
        self.reader
            .tree
            .under(self.home)
            .filter(|file| !file.parts().any(|part| DOWNLOADED.contains(&part)))
    }

    pub fn module(&self, folder: &RepoPath) -> Arc<Module> {
        Module::peek(self.reader, folder, Tool::Terragrunt)
    }

    fn add_terraform_folders(&self, candidates: &mut RootCandidates) {
        let is_code = |file: &&RepoPath| {
            [".tf", ".tofu"]
                .iter()
                .any(|end| file.name().trim_end_matches(".json").ends_with(end))
        };
        for folder in self.files().filter(is_code).map(RepoPath::parent).unique() {
            let module = self.module(&folder);
            candidates.parts.extend(self.linked_folders(&folder));
            if let Some(kind) = self.kind_of_root(&folder, &module) {
                candidates.kinds.insert(folder.clone(), kind);
            }
            // An example calls the root that it shows.
            let is_an_example = folder.parts().any(is_scaffolding);
            for block in module.blocks_of("module") {
                if let Some(Expr::Text(source)) = block.body.get("source")
                    && source.starts_with('.')
                    && let Some(called) = folder.join(source)
                    && (!is_an_example || self.module(&called).backend().is_none())
                {
                    candidates.parts.insert(called);
                }
            }
        }
    }

    /// The folders that manage nothing themselves, and whose files `folder` links to.
    fn linked_folders(&self, folder: &RepoPath) -> Vec<RepoPath> {
        let tree = self.reader.tree;
        let targets = tree
            .inside(folder)
            .filter_map(|file| tree.file(file))
            .map(|file| file.parent());
        let manages_nothing = |other: &RepoPath| {
            ["resource", "module"]
                .iter()
                .all(|kind| self.module(other).blocks_of(kind).next().is_none())
        };
        targets
            .filter(|other| other != folder)
            .unique()
            .filter(manages_nothing)
            .collect()
    }

    /// `None` if the code in `folder` does not look like a root.
    fn kind_of_root(&self, folder: &RepoPath, module: &Module) -> Option<FolderKind> {
        let tree = self.reader.tree;
        let has_problems = !module.problems.is_empty();
        let mentions_a_backend = |file: &RepoPath| {
            tree.text(file)
                .is_ok_and(|text| text.contains("backend \""))
        };
        if module.backend().is_some() || has_problems && module.files.iter().any(mentions_a_backend)
        {
            return Some(FolderKind::Backend);
        }
        let has_block = |kind| module.blocks_of(kind).next().is_some();
        let is_typical_of_a_root = |file: &RepoPath| {
            [LOCK_FILE, "terraform.tfstate", "stack.tm.hcl"].contains(&file.name())
                || file.name().contains(".tfvars")
        };
        // A folder without resources or modules holds files that others link to or generate from.
        let manages_something = has_block("resource") || has_block("module") || has_problems;
        if manages_something
            && (has_block("provider") || tree.inside(folder).any(is_typical_of_a_root))
        {
            return Some(FolderKind::NoBackend);
        }
        None
    }

    fn add_terragrunt_folders(&self, candidates: &mut RootCandidates) {
        let tree = self.reader.tree;
        let files = self
            .files()
            .filter(|file| file.name().starts_with("terragrunt."));
        for folder in files.map(RepoPath::parent).unique() {
            let stack_file = folder.child(STACK_FILE);
            if tree.file(&stack_file).is_some() {
                candidates
                    .kinds
                    .insert(folder.clone(), FolderKind::StackFile);
                let components = terragrunt::stack::components(
                    Reader::new(tree, self.reader.cache),
                    &stack_file,
                );
                let sources = components.iter().flatten().filter_map(|component| {
                    exact(terragrunt::source_location(&component.source, &folder))
                });
                candidates.parts.extend(sources);
            }
            let Some(file) = terragrunt::config_file(tree, &folder) else {
                continue;
            };
            let settings = terragrunt::read(&Reader::new(tree, self.reader.cache), &folder, &file);
            let sources = settings.source.iter().flat_map(|source| source.choices());
            let sources =
                sources.filter_map(|source| exact(terragrunt::source_location(source, &folder)));
            let included = settings
                .includes
                .iter()
                .filter(|file| file.name() == "terragrunt.hcl")
                .map(RepoPath::parent);
            candidates
                .parts
                .extend(sources.chain(included).filter(|other| *other != folder));
            candidates.kinds.insert(folder, FolderKind::Terragrunt);
        }
    }

    fn is_a_module(&self, folder: &RepoPath, kind: FolderKind) -> bool {
        let mut names = folder
            .parts()
            .skip(self.home.parts().count())
            .flat_map(words);
        let is_among_modules = names.any(|word| ["module", "modules"].contains(&word.as_str()));
        match kind {
            FolderKind::NoBackend => is_among_modules,
            // A module that Terragrunt runs has an empty backend block, which Terragrunt fills in.
            FolderKind::Backend => {
                is_among_modules
                    && self.has_an_empty_backend(folder)
                    && self.files().any(|file| file.name() == "terragrunt.hcl")
            }
            FolderKind::Terragrunt => is_a_pattern(self.reader, &folder.child("terragrunt.hcl")),
            FolderKind::StackFile => is_a_pattern(self.reader, &folder.child(STACK_FILE)),
        }
    }

    fn has_an_empty_backend(&self, folder: &RepoPath) -> bool {
        self.module(folder)
            .backend()
            .is_some_and(|block| block.body.attributes.is_empty() && block.body.blocks.is_empty())
    }

    /// Why `folder` seems not to be in use, and the folder, at or above it, that shows so.
    fn cause_to_leave_out(
        &self,
        folder: &RepoPath,
        kind: FolderKind,
    ) -> Option<(&'static str, RepoPath)> {
        let ancestors = folder
            .ancestors()
            .take_while(|above| above != self.home)
            .collect_vec();
        let highest = |matches: &dyn Fn(&str) -> bool| {
            ancestors
                .iter()
                .rfind(|above| matches(above.name()))
                .cloned()
        };
        let is_a_test = |name: &str| kind == FolderKind::NoBackend && name == "test";
        if let Some(top) = highest(&is_scaffolding).or(highest(&is_a_test)) {
            Some(("scaffolding or an example", top))
        } else if let Some(top) = highest(&is_retired) {
            Some(("no longer in use", top))
        } else if has_a_placeholder_in_backend(&self.module(folder)) {
            Some((
                "a pattern, with a placeholder in its backend",
                folder.clone(),
            ))
        } else {
            None
        }
    }
}

fn is_retired(name: &str) -> bool {
    RETIRED.contains(&name.to_lowercase().trim_start_matches(['_', '.']))
}

fn has_a_placeholder_in_backend(module: &Module) -> bool {
    let settings = module
        .backend()
        .and_then(|block| constant_settings(&block.body).pairs())
        .unwrap_or_default();
    settings
        .iter()
        .filter_map(|(_, value)| value.exact())
        .any(|text| {
            text.matches("__").count() > 1
                || PLACEHOLDERS
                    .iter()
                    .any(|sign| text.to_lowercase().contains(sign))
        })
}

fn exact(location: Option<SourceLocation>) -> Option<RepoPath> {
    if let Some(SourceLocation::Exact(folder)) = location {
        Some(folder)
    } else {
        None
    }
}

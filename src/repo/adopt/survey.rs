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

const DOWNLOADED: [&str; 6] =
    [".terraform", ".terragrunt-cache", ".terragrunt-stack", ".fleetrun", "node_modules", "vendor"];
const RETIRED: [&str; 4] = ["archive", "archived", "decommissioned", "deprecated"];
const PLACEHOLDERS: [&str; 7] = ["{{", "#{", "<", "changeme", "change_me", "replace_me", "your-"];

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

impl<'a> RepoScan<'a> {
    pub fn of(reader: &'a Reader<'a>, home: &'a RepoPath, projects: &[ListedProject]) -> Self {
        let (roots, others, doubts) = (BTreeMap::new(), BTreeSet::new(), projects::unreadable(reader.tree, home));
        let mut survey = Self { reader, home, roots, others, doubts };
        let atmos = survey.files().filter(|file| file.name() == "atmos.yaml").collect_vec();
        let (found, parts) = survey.candidates();
        let mut left_out: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
        for (folder, kind) in &found {
            let is_named = projects.iter().any(|project| project.folder == *folder);
            let is_component = !atmos.is_empty() && folder.parts().any(|part| part == "components");
            if !is_named && (is_component || parts.contains(folder) || survey.is_a_module(folder, *kind)) {
                survey.others.insert(folder.clone());
            } else if let Some((cause, top)) = survey.cause_to_leave_out(folder, *kind).filter(|_| !is_named) {
                survey.others.insert(folder.clone());
                left_out
                    .entry(cause)
                    .or_default()
                    .extend((*kind != FolderKind::NoBackend).then(|| top.seen_from(home)));
            } else {
                survey.roots.insert(folder.clone(), *kind);
            }
        }
        for project in projects.iter().filter(|project| !survey.module(&project.folder).files.is_empty()).collect_vec()
        {
            survey.roots.entry(project.folder.clone()).or_insert(FolderKind::NoBackend);
        }
        let left_out = left_out.iter().filter(|(_, folders)| !folders.is_empty());
        let doubt = |(cause, folders)| format!("left out, as it seems to be {cause}: {}", some_of(folders, 20));
        survey.doubts.extend(left_out.map(doubt));
        survey.doubts.extend(atmos.first().map(|file| {
            format!(
                "{file} is of Atmos, whose stacks are not read, so its components are left out; write them as `stages`"
            )
        }));
        survey
    }

    pub fn files(&self) -> impl Iterator<Item = &'a RepoPath> + use<'a> {
        self.reader.tree.under(self.home).filter(|file| !file.parts().any(|part| DOWNLOADED.contains(&part)))
    }

    pub fn module(&self, folder: &RepoPath) -> Arc<Module> {
        Module::peek(self.reader, folder, Tool::Terragrunt)
    }

    /// What could be a root, and the folders that other code takes for a part of itself.
    fn candidates(&self) -> (BTreeMap<RepoPath, FolderKind>, BTreeSet<RepoPath>) {
        let (mut found, mut parts, tree) = (BTreeMap::new(), BTreeSet::new(), self.reader.tree);
        let is_code =
            |file: &&RepoPath| [".tf", ".tofu"].iter().any(|end| file.name().trim_end_matches(".json").ends_with(end));
        for folder in self.files().filter(is_code).map(RepoPath::parent).unique() {
            let module = self.module(&folder);
            let is_beside = |file: &RepoPath| {
                [LOCK_FILE, "terraform.tfstate", "stack.tm.hcl"].contains(&file.name())
                    || file.name().contains(".tfvars")
            };
            let mentions_one = |file: &RepoPath| tree.text(file).is_ok_and(|text| text.contains("backend \""));
            let has_backend =
                module.backend().is_some() || !module.problems.is_empty() && module.files.iter().any(mentions_one);
            let has = |kind| module.blocks_of(kind).next().is_some();
            // Without either, it holds files that others link to or generate from.
            let manages_something = has("resource") || has("module") || !module.problems.is_empty();
            let seems_a_root = manages_something && (has("provider") || tree.inside(&folder).any(is_beside));
            found.extend(
                (has_backend || seems_a_root)
                    .then(|| (folder.clone(), if has_backend { FolderKind::Backend } else { FolderKind::NoBackend })),
            );
            let called = module.blocks_of("module").filter_map(|block| match block.body.get("source") {
                Some(Expr::Text(source)) if source.starts_with('.') => folder.join(source),
                _ => None,
            });
            // An example calls the root that it shows.
            let is_an_example = folder.parts().any(is_scaffolding);
            parts.extend(called.filter(|called| !is_an_example || self.module(called).backend().is_none()));
        }
        for folder in self.files().filter(|file| file.name().starts_with("terragrunt.")).map(RepoPath::parent).unique()
        {
            if tree.file(&folder.child(STACK_FILE)).is_some() {
                found.insert(folder.clone(), FolderKind::StackFile);
                let own =
                    terragrunt::stack::components(Reader::new(tree, self.reader.cache), &folder.child(STACK_FILE));
                parts.extend(
                    own.iter().flatten().filter_map(|own| exact(terragrunt::source_location(&own.source, &folder))),
                );
            }
            let Some(file) = terragrunt::config_file(tree, &folder) else { continue };
            let settings = terragrunt::read(&Reader::new(tree, self.reader.cache), &folder, &file);
            let sources = settings.source.iter().flat_map(|source| source.choices());
            let sources = sources.filter_map(|source| exact(terragrunt::source_location(source, &folder)));
            let included = settings.includes.iter().filter(|own| own.name() == "terragrunt.hcl").map(RepoPath::parent);
            parts.extend(sources.chain(included).filter(|other| *other != folder));
            found.insert(folder, FolderKind::Terragrunt);
        }
        (found, parts)
    }

    fn is_a_module(&self, folder: &RepoPath, kind: FolderKind) -> bool {
        let mut names = folder.parts().skip(self.home.parts().count()).flat_map(words);
        let is_among_modules = names.any(|word| ["module", "modules"].contains(&word.as_str()));
        let reads_values = |name: &str| is_a_pattern(self.reader, &folder.child(name));
        let has_an_empty_backend = || {
            self.module(folder)
                .backend()
                .is_some_and(|own| own.body.attributes.is_empty() && own.body.blocks.is_empty())
        };
        match kind {
            FolderKind::NoBackend => is_among_modules,
            // Terragrunt's modules have one for it to fill in.
            FolderKind::Backend => {
                is_among_modules && has_an_empty_backend() && self.files().any(|file| file.name() == "terragrunt.hcl")
            }
            FolderKind::Terragrunt => reads_values("terragrunt.hcl"),
            FolderKind::StackFile => reads_values(STACK_FILE),
        }
    }

    /// With the folder that says so.
    fn cause_to_leave_out(&self, folder: &RepoPath, kind: FolderKind) -> Option<(&'static str, RepoPath)> {
        let above = folder.ancestors().take_while(|above| above != self.home).collect_vec();
        let is_retired = |name: &str| RETIRED.contains(&name.to_lowercase().trim_start_matches(['_', '.']));
        let named = |is_it: &dyn Fn(&str) -> bool| above.iter().rfind(|above| is_it(above.name())).cloned();
        let is_a_test = |name: &str| kind == FolderKind::NoBackend && name == "test";
        let module = self.module(folder);
        let settings = module.backend().and_then(|block| constant_settings(&block.body).pairs()).unwrap_or_default();
        let has_placeholder = settings.iter().filter_map(|(_, value)| value.exact()).any(|text| {
            text.matches("__").count() > 1 || PLACEHOLDERS.iter().any(|sign| text.to_lowercase().contains(sign))
        });
        let scaffolding = named(&is_scaffolding).or(named(&is_a_test)).map(|top| ("scaffolding or an example", top));
        scaffolding
            .or(named(&is_retired).map(|top| ("no longer in use", top)))
            .or(has_placeholder.then(|| ("a pattern, with a placeholder in its backend", folder.clone())))
    }
}

fn exact(location: Option<SourceLocation>) -> Option<RepoPath> {
    if let Some(SourceLocation::Exact(folder)) = location { Some(folder) } else { None }
}

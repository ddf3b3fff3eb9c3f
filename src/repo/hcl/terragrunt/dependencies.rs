//! `dependency` and `dependencies` blocks: as the code shows them, and as Terragrunt says that they are.

use serde_json::Value as Json;

use super::TerragruntFile;
use crate::{
    model::{key::KeyPath, output::OutputNames, path::RepoPath, problem::Place},
    repo::hcl::{
        location::{SourceLocation, locate},
        partial::{Fields, Partial},
        syntax::HclBlock,
    },
};

#[derive(Clone)]
pub struct Dependency {
    pub place: Place,
    /// Set if the block is one of the unit's own blocks, whose uses can be traced.
    pub label: Option<String>,
    /// `None` when the path is not known.
    pub folder: Option<RepoPath>,
    pub outputs: OutputNames,
    /// False if Terragrunt must be asked whether the dependency is enabled, where it leads, or what its mocks do.
    pub is_certain: bool,
    /// Whether `mock_outputs` stand in for the outputs whatever the state holds.
    pub always_mocked: bool,
    pub has_mocks: bool,
    /// The places in the outputs that a mock fills if an applied state lacks them.
    pub merged_mocks: Vec<KeyPath>,
}

impl Dependency {
    /// A dependency that Terragrunt reports and the code did not show. All of its outputs may be used.
    pub fn unread(label: &str, place: Place) -> Self {
        Self {
            place,
            label: Some(label.to_owned()),
            folder: None,
            outputs: OutputNames::All,
            is_certain: false,
            always_mocked: false,
            has_mocks: false,
            merged_mocks: Vec::new(),
        }
    }

    /// This dependency, updated with the `block` that `terragrunt render --json` gives for it. `None` if the dependency
    /// is disabled. `locate` finds a `config_path`.
    pub fn as_rendered(
        &self,
        block: &Json,
        locate: impl Fn(&str) -> Option<RepoPath>,
    ) -> Option<Self> {
        if !block.is_object() || block["enabled"] == false {
            return None;
        }
        let mocks = &block["mock_outputs"];
        let depth = match block["mock_outputs_merge_strategy_with_state"].as_str() {
            Some("deep_map_only") => usize::MAX,
            Some("no_merge") => 0,
            Some(_) => 1,
            None => usize::from(block["mock_outputs_merge_with_state"] == true),
        };
        Some(Self {
            folder: block["config_path"].as_str().and_then(locate),
            is_certain: true,
            always_mocked: !mocks.is_null() && block["skip"] == true,
            has_mocks: !mocks.is_null(),
            merged_mocks: paths_in(mocks, &KeyPath::default(), depth),
            ..self.clone()
        })
    }
}

/// The path of every key in `value`, down to `depth` levels.
fn paths_in(value: &Json, start: &KeyPath, depth: usize) -> Vec<KeyPath> {
    let mut paths = Vec::new();
    if depth > 0
        && let Some(entries) = value.as_object()
    {
        for (key, inner) in entries {
            let path = start.child(key);
            paths.push(path.clone());
            paths.extend(paths_in(inner, &path, depth - 1));
        }
    }
    paths
}

impl TerragruntFile<'_> {
    pub(super) fn dependency(&self, block: &HclBlock, values: &Fields) {
        let label = (self.folder == self.shared.unit).then(|| block.label().to_owned());
        let mut all = self.shared.dependencies.borrow_mut();
        let earlier: Vec<Dependency> = all
            .extract_if(.., |dependency| {
                label.is_some() && dependency.label == label
            })
            .collect();
        // Terragrunt evaluates an exposed include by itself too, and so reads the dependency as the include names it.
        let mut exposed = Vec::new();
        if self.shared.exposes_includes.get() {
            for dependency in earlier
                .iter()
                .filter(|dependency| self.has_config(dependency))
            {
                exposed.push(Dependency {
                    label: None,
                    ..dependency.clone()
                });
            }
        }

        let is_enabled = values.get("enabled").map_or(Some(true), Partial::truth);
        let mut targets = if is_enabled == Some(false) {
            Vec::new()
        } else if let Some(path) = values.get("config_path") {
            self.targets(block, path, OutputNames::All, values)
        } else {
            earlier.clone()
        };
        exposed.retain(|dependency| {
            targets
                .iter()
                .all(|target| target.folder != dependency.folder)
        });
        all.extend(exposed);
        let is_one_block = earlier.is_empty() && targets.len() == 1 && is_enabled.is_some();
        for target in &mut targets {
            target.label.clone_from(&label);
            target.is_certain &= is_one_block;
        }
        all.extend(targets);
    }

    fn has_config(&self, dependency: &Dependency) -> bool {
        dependency
            .folder
            .as_ref()
            .is_some_and(|folder| super::config_file(self.shared.reader.tree, folder).is_some())
    }

    pub(super) fn order(&self, block: &HclBlock, values: &Fields) {
        for paths in values.get("paths").into_iter().flat_map(Partial::choices) {
            for path in paths.items().unwrap_or(&[Partial::Unknown]) {
                let found = self.targets(block, path, OutputNames::nothing(), values);
                self.shared.dependencies.borrow_mut().extend(found);
            }
        }
    }

    /// One dependency for each folder that `path` may be.
    fn targets(
        &self,
        block: &HclBlock,
        path: &Partial,
        outputs: OutputNames,
        values: &Fields,
    ) -> Vec<Dependency> {
        let mocks = values.get("mock_outputs");
        let may_be = |name: &str| {
            values.get(name).is_some_and(|value| {
                value.truth() != Some(false) && value.exact() != Some("no_merge")
            })
        };
        let strategy = "mock_outputs_merge_strategy_with_state";
        let merges = may_be(strategy) || may_be("mock_outputs_merge_with_state");
        let pairs = if merges && let Some(mocks) = mocks {
            mocks.pairs()
        } else {
            Some(Vec::new())
        };
        let names: Vec<_> = pairs
            .iter()
            .flatten()
            .filter_map(|(name, _)| name.exact())
            .collect();
        let is_shallow = values
            .get(strategy)
            .is_none_or(|value| matches!(value.exact(), Some("shallow" | "no_merge")));
        let skips = values
            .get("skip_outputs")
            .map_or(Some(false), Partial::truth);
        let is_plain = pairs
            .as_ref()
            .is_some_and(|pairs| pairs.len() == names.len())
            && is_shallow
            && skips.is_some();
        let target = |choice: &Partial| {
            let folder = match locate(&choice.spelled(), self.folder) {
                SourceLocation::Exact(path) if self.shared.reader.tree.file(&path).is_some() => {
                    Some(path.parent())
                }
                SourceLocation::Exact(path) => self.shared.reader.follow(&path),
                _ => None,
            };
            Dependency {
                place: Place::line(self.path, block.line),
                label: None,
                is_certain: folder.is_some() && (mocks.is_none() || is_plain),
                folder,
                outputs: outputs.clone(),
                has_mocks: mocks.is_some(),
                always_mocked: mocks.is_some() && skips != Some(false),
                merged_mocks: names
                    .iter()
                    .map(|name| KeyPath::default().child(name))
                    .collect(),
            }
        };
        path.choices()
            .iter()
            .filter(|choice| **choice != Partial::Failed)
            .map(target)
            .collect()
    }
}

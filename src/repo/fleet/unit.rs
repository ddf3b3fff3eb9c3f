//! One state: what it runs, and what it needs.

use std::{collections::BTreeSet, sync::Arc};

use super::{code::Code, each::EachFile};
use crate::{
    model::{
        digest::Digest,
        id::{GitHubVariable, UnitId},
        output::OutputNames,
        path::RepoPath,
        problem::{Place, Problem},
        reason::Reason,
        value::Value,
    },
    repo::{
        config::{
            Sensitive, Stage, Tool, UnitConfig,
            cluster::Cluster,
            pattern::Captures,
            setting::{RenderFailure, Setting},
            template::Scope,
        },
        hcl::{module::Variable, reads::Reads, terraform::Assignments},
    },
};

/// A unit before it has a fingerprint.
#[derive(Clone)]
pub struct Draft {
    pub id: UnitId,
    pub stage: Option<Arc<Stage>>,
    pub cluster: Option<Arc<Cluster>>,
    pub each: Option<Arc<EachFile>>,
    pub captures: Arc<Captures>,
    pub root: RepoPath,
    pub tool: Tool,
    pub config: Arc<UnitConfig>,
    /// What the unit's templates see before the unit runs.
    pub scope: Scope,
    pub workspace: Option<Setting>,
    pub var_files: Vec<RepoPath>,
    pub backend_files: Vec<RepoPath>,
    /// The folder of the terragrunt.stack.hcl that generates the unit's root.
    pub generated_in: Option<RepoPath>,
    pub code: Arc<Code>,
    pub needs: Vec<Need>,
}

/// Two fleets share a unit that is the same in both.
#[derive(Clone)]
pub struct Unit(pub(super) Arc<Fingerprinted>);

#[derive(Clone)]
pub struct Fingerprinted {
    pub(super) draft: Draft,
    /// `vars`, with whatever is known only at run time left pending.
    pub variables: Value,
    /// What the unit's var files set.
    pub assigned: Assignments,
    /// What the unit's backend files set.
    pub backend_assigned: Assignments,
    /// Whether one of the unit's var files cannot be read. Such a file may set any variable.
    pub has_unread_var_file: bool,
    /// Whether the unit reads a state that no unit was found for.
    pub reads_unknown_state: bool,
    /// Whether it reads more such states than its config names in `after`, `needs` and `not_after`.
    pub reads_without_an_order: bool,
    /// All of the config that shapes the unit's plan, as data, so that two sides can be compared key by key.
    pub settings: Value,
    pub reads: Vec<Arc<Reads>>,
    /// The files that the unit reads, and that `ignore` keeps out of `reads` and the fingerprint.
    pub ignored: Vec<Arc<Reads>>,
    /// A position in the config's waves.
    pub wave: Option<usize>,
    pub fingerprint: Digest,
    /// Equal for units whose files ask for the same version of the tool.
    pub pins: Digest,
    pub publishes: Vec<Published>,
    /// Part of the unit could not be read, so its fingerprint says nothing.
    pub broken: bool,
}

/// An output that becomes a GitHub variable.
#[derive(Clone)]
pub struct Published {
    pub variable: GitHubVariable,
    pub output: String,
    pub sensitive: Sensitive,
}

#[derive(Clone, PartialEq)]
pub struct Need {
    pub unit: UnitId,
    /// The outputs that make a difference. None, if only the order matters.
    pub used: OutputNames,
    pub link: Link,
    pub place: Arc<Place>,
}

#[derive(Clone, PartialEq)]
pub enum Link {
    /// fleetrun hands the outputs over, so planned ones will do.
    Passed {
        alias: Arc<str>,
        /// Set where a stage needs every cluster or every file of another, and `needs.ALIAS` is a map of them.
        entry: Option<Arc<str>>,
        /// The variables that take the output of the same name.
        variables: Arc<BTreeSet<String>>,
    },
    /// The unit reads the other's state itself, so the other must be applied first.
    State,
}

impl std::ops::Deref for Unit {
    type Target = Fingerprinted;

    fn deref(&self) -> &Fingerprinted {
        &self.0
    }
}

impl std::ops::Deref for Fingerprinted {
    type Target = Draft;

    fn deref(&self) -> &Draft {
        &self.draft
    }
}

impl Draft {
    pub fn why_it_never_runs(&self) -> Option<Reason> {
        if !self.config.blanks.is_empty() {
            return Some(Reason::HasBlanks);
        }
        let settings = self.code.terragrunt.as_ref()?;
        settings.excluded.then_some(Reason::Excluded)
    }

    /// The `tool` of the unit's config, or the one that its `terraform_binary` names.
    pub fn named_tool(&self) -> Tool {
        let binary = self
            .code
            .terragrunt
            .as_ref()
            .and_then(|settings| settings.binary.as_deref());
        if binary == Some(Tool::Terraform.program()) {
            Tool::Terraform
        } else {
            self.config.tool
        }
    }

    pub fn blame(&self, failure: RenderFailure<'_>) -> Problem {
        if let Some(cluster) = &self.cluster {
            return cluster.blame(failure);
        }
        if let Some(layer) = self.each.as_ref().and_then(|file| file.layer.as_ref())
            && let Some(key) = &failure.error.key
            && let Some(key_in_file) = key.strip_prefix(&["each".into(), "doc".into()])
        {
            let message = format!(
                "{}, and {} reads it",
                failure.error.message,
                failure.written.at.place()
            );
            return layer
                .source
                .place(&key_in_file.iter().collect())
                .error(message, failure.error.fix.clone());
        }
        failure.problem().about(&self.id)
    }

    /// The doc of the unit's cluster, or the content of its `each` file.
    pub fn doc(&self) -> Option<Value> {
        self.cluster
            .as_ref()
            .map(|cluster| cluster.doc.clone())
            .or_else(|| self.each.as_ref().map(|file| file.doc()))
    }

    /// A setting that is left out gives null.
    pub fn render(&self, setting: &Setting, scope: &Scope) -> Result<Value, Problem> {
        Ok(setting
            .render(scope)
            .map_err(|failure| self.blame(failure))?
            .unwrap_or_default())
    }

    pub fn variable(&self, name: &str) -> Option<&Variable> {
        self.code.module.as_ref()?.variables.get(name)
    }

    /// Whether code that we cannot see may use the variables too.
    pub fn has_unseen_code(&self) -> bool {
        self.code.module.is_none()
            || self
                .code
                .terragrunt
                .as_ref()
                .is_some_and(|settings| settings.generates_code)
    }

    pub fn may_take(&self, variable: &str) -> bool {
        self.has_unseen_code() || self.variable(variable).is_some()
    }

    /// The variables that upstream outputs feed by name.
    pub fn passed_variables(&self) -> impl Iterator<Item = &str> {
        let sets = self.needs.iter().filter_map(|need| {
            if let Link::Passed { variables, .. } = &need.link {
                Some(variables)
            } else {
                None
            }
        });
        sets.flat_map(|variables| variables.iter().map(String::as_str))
    }
}

impl Unit {
    /// The names and ids that tell this unit from similar ones, each after the key that it has in the path or the doc.
    pub fn identifying_names(&self) -> Vec<(String, String)> {
        let mut names: Vec<(String, String)> =
            Captures::clone(&self.captures).into_iter().collect();
        let values = self
            .cluster
            .iter()
            .filter_map(|cluster| cluster.doc.get("cluster"))
            .flat_map(Value::entries);
        for (key, value) in values {
            if key.ends_with("_id")
                && let Some(id) = value.as_str()
            {
                names.push((key.to_owned(), id.to_owned()));
            }
        }
        names
    }
}

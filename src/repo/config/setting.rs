//! A config value with templates anywhere inside it.

use std::sync::Arc;

use serde_json::Value as Json;

use super::{
    source::At,
    template::{Scope, Template, TemplateError},
};
use crate::model::{problem::Problem, value::Value};

/// A template that knows where it was written.
pub struct WrittenTemplate {
    pub template: Template,
    pub at: At,
}

#[derive(Clone)]
pub enum Setting {
    Fixed(Value),
    Template(Arc<WrittenTemplate>),
    List(Vec<Setting>),
    Map(Vec<(String, Setting)>),
}

/// A template's failure, before it is attributed to the template or to a cluster's file.
pub struct RenderFailure<'a> {
    pub written: &'a WrittenTemplate,
    pub error: TemplateError,
}

impl WrittenTemplate {
    pub fn expression(source: &str, at: At) -> Result<Self, Problem> {
        let template =
            Template::expression(source).map_err(|error| at.error(error.message, error.fix))?;
        Ok(Self { template, at })
    }

    pub fn render(&self, scope: &Scope) -> Result<Option<Value>, RenderFailure<'_>> {
        self.template.render(scope).map_err(|error| RenderFailure {
            written: self,
            error,
        })
    }

    pub fn holds(&self, scope: &Scope) -> Result<bool, RenderFailure<'_>> {
        self.template.holds(scope).map_err(|error| RenderFailure {
            written: self,
            error,
        })
    }
}

impl RenderFailure<'_> {
    /// Reports the failure at the template itself.
    pub fn problem(self) -> Problem {
        self.written.at.error(self.error.message, self.error.fix)
    }
}

impl Setting {
    pub fn new(value: &Json, at: &At) -> Result<Self, Problem> {
        Ok(match value {
            Json::String(text) if text.contains("{{") || text.contains("{%") => {
                let template =
                    Template::text(text).map_err(|error| at.error(error.message, error.fix))?;
                Self::Template(Arc::new(WrittenTemplate {
                    template,
                    at: at.clone(),
                }))
            }
            Json::Array(items) => {
                let items = items
                    .iter()
                    .enumerate()
                    .map(|(position, item)| Self::new(item, &at.child(position)));
                Self::List(items.collect::<Result<_, _>>()?)
            }
            Json::Object(entries) => {
                let entries = entries
                    .iter()
                    .map(|(key, item)| Ok((key.clone(), Self::new(item, &at.child(key))?)));
                Self::Map(entries.collect::<Result<_, Problem>>()?)
            }
            fixed => Self::Fixed(fixed.into()),
        })
    }

    pub fn templates(&self) -> Vec<&WrittenTemplate> {
        match self {
            Self::Fixed(_) => Vec::new(),
            Self::Template(written) => vec![written],
            Self::List(items) => items.iter().flat_map(Self::templates).collect(),
            Self::Map(entries) => entries
                .iter()
                .flat_map(|(_, item)| item.templates())
                .collect(),
        }
    }

    pub fn get(&self, key: &str) -> Option<&Setting> {
        self.entries()
            .find(|(name, _)| *name == key)
            .map(|(_, item)| item)
    }

    /// The innermost setting along `path`, and the rest of the path. `None` if a map lacks the key.
    pub fn descend<'p>(&self, path: &'p [String]) -> (Option<&Setting>, &'p [String]) {
        match (self, path.split_first()) {
            (Self::Map(_), Some((key, rest))) => self
                .get(key)
                .map_or((None, path), |inner| inner.descend(rest)),
            _ => (Some(self), path),
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = (&str, &Setting)> {
        let entries = if let Self::Map(entries) = self {
            entries.as_slice()
        } else {
            &[]
        };
        entries.iter().map(|(key, item)| (key.as_str(), item))
    }

    /// `None` if the value is `omit`.
    pub fn render(&self, scope: &Scope) -> Result<Option<Value>, RenderFailure<'_>> {
        self.render_by(&mut |written| written.render(scope))
    }

    /// Builds the value, calling `leaf` to render each template.
    pub fn render_by<'a, E>(
        &'a self,
        leaf: &mut impl FnMut(&'a WrittenTemplate) -> Result<Option<Value>, E>,
    ) -> Result<Option<Value>, E> {
        Ok(Some(match self {
            Self::Fixed(value) => value.clone(),
            Self::Template(written) => return leaf(written),
            Self::List(items) => Value::list(
                items
                    .iter()
                    .filter_map(|item| item.render_by(leaf).transpose())
                    .collect::<Result<Vec<_>, E>>()?,
            ),
            Self::Map(entries) => {
                let mut rendered = Vec::new();
                for (key, item) in entries {
                    if let Some(value) = item.render_by(leaf)? {
                        rendered.push((key.as_str(), value));
                    }
                }
                Value::map(rendered)
            }
        }))
    }
}

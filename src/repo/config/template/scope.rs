//! What a template can see, and the conversion of values to and from Jinja.

use std::{collections::BTreeMap, sync::Arc};

use minijinja::{
    Error, ErrorKind,
    value::{Enumerator, Object, ObjectRepr, Value as Jinja, ValueKind},
};

use crate::{
    model::{key::KeyPath, value::Value},
    repo::config::yaml::MAX_DEPTH,
};

const MAX_ITEMS: usize = 1_000_000;

/// What templates see as `env` (environment variables) and `vars` (GitHub variables).
#[derive(Clone, Debug, Default)]
pub struct TemplateEnv {
    env: Value,
    variables: Arc<GitHubVariables>,
}

/// GitHub variables, whose names ignore case.
#[derive(Debug, Default)]
struct GitHubVariables(BTreeMap<String, String>);

/// The names that a template can use: the doc's top-level keys, and the `bound` names, which take precedence.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    doc: Option<Value>,
    bound: Vec<(&'static str, Value)>,
    variables: Option<Arc<GitHubVariables>>,
}

/// The value of `omit`.
#[derive(Debug)]
pub struct Omit;

impl TemplateEnv {
    pub fn new(
        env: &BTreeMap<String, String>,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Self {
        let variables = variables
            .into_iter()
            .map(|(name, value)| (name.to_uppercase(), value))
            .collect();
        let env = Value::map(
            env.iter()
                .map(|(name, value)| (name.as_str(), Value::text(value.as_str()))),
        );
        Self {
            env,
            variables: Arc::new(GitHubVariables(variables)),
        }
    }

    pub fn env(&self, name: &str) -> Option<&str> {
        self.env.get(name)?.as_str()
    }

    /// `name` is in upper case.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.0.get(name).map(String::as_str)
    }
}

impl Scope {
    pub fn of(doc: Option<&Value>) -> Self {
        Self {
            doc: doc.cloned(),
            ..Self::default()
        }
    }

    pub fn with(mut self, name: &'static str, value: Value) -> Self {
        self.bound.push((name, value));
        self
    }

    pub fn within(self, template_env: &TemplateEnv) -> Self {
        Self {
            variables: Some(template_env.variables.clone()),
            ..self.with("env", template_env.env.clone())
        }
    }

    fn get(&self, name: &str) -> Option<&Value> {
        match self.bound.iter().rfind(|(bound, _)| *bound == name) {
            Some((_, value)) => Some(value),
            None if name == "doc" => self.doc.as_ref(),
            None if super::RUN_TIME.contains(&name) => None,
            None => self.doc.as_ref()?.get(name),
        }
    }

    pub fn at(&self, path: &[String]) -> Option<&Value> {
        let (name, rest) = path.split_first()?;
        self.get(name)?.at(rest)
    }

    pub(super) fn has_variable(&self, path: &KeyPath) -> bool {
        let Some(variables) = &self.variables else {
            return false;
        };
        path.starts("vars")
            && path
                .get(1)
                .is_none_or(|name| variables.0.contains_key(&name.to_uppercase()))
    }

    /// The keys at `path`, for suggestions.
    pub(super) fn names(&self, path: &[String]) -> Vec<String> {
        let holder = if path.is_empty() {
            self.doc.as_ref()
        } else {
            self.at(path)
        };
        holder
            .into_iter()
            .flat_map(Value::entries)
            .map(|(key, _)| key.to_owned())
            .collect()
    }

    pub(super) fn context(&self) -> Jinja {
        Jinja::from_object(self.clone())
    }
}

impl Object for Scope {
    fn get_value(self: &Arc<Self>, key: &Jinja) -> Option<Jinja> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, name: &str) -> Option<Jinja> {
        if name == "vars" {
            self.variables.clone().map(Jinja::from_dyn_object)
        } else {
            self.get(name).map(to_jinja)
        }
    }
}

impl Object for GitHubVariables {
    fn get_value(self: &Arc<Self>, key: &Jinja) -> Option<Jinja> {
        self.0
            .get(&key.as_str()?.to_uppercase())
            .map(|value| value.as_str().into())
    }
}

impl Object for Omit {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}

/// A list or map handed to Jinja without copying it.
#[derive(Debug)]
struct Borrowed(Value);

impl Object for Borrowed {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        if matches!(self.0, Value::List(_)) {
            ObjectRepr::Seq
        } else {
            ObjectRepr::Map
        }
    }

    fn get_value(self: &Arc<Self>, key: &Jinja) -> Option<Jinja> {
        let found = match (&self.0, key.as_str()) {
            (Value::List(items), _) => items.get(key.as_usize()?),
            (map, Some(key)) => map.get(key),
            (map, None) => map.get(&key.to_string()),
        };
        found.map(to_jinja)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Jinja> {
        self.0.get(key).map(to_jinja)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        match &self.0 {
            Value::List(items) => Enumerator::Seq(items.len()),
            map => Enumerator::Values(map.entries().map(|(key, _)| key.into()).collect()),
        }
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        match &self.0 {
            Value::List(items) => Some(items.len()),
            Value::Map(entries) => Some(entries.len()),
            _ => None,
        }
    }
}

pub fn to_jinja(value: &Value) -> Jinja {
    match value {
        Value::Null => Jinja::from(()),
        Value::Pending(_) => Jinja::UNDEFINED,
        Value::Bool(truth) => (*truth).into(),
        Value::Number(number) => match (number.as_i64(), number.as_i128()) {
            (Some(small), _) => small.into(),
            (None, Some(large)) => large.into(),
            (None, None) => number.as_f64().unwrap_or(f64::NAN).into(),
        },
        Value::Text(text) => text.clone().into(),
        Value::List(_) | Value::Map(_) => Jinja::from_object(Borrowed(value.clone())),
    }
}

/// `None` if the value is `omit`.
pub fn from_jinja(value: &Jinja) -> Result<Option<Value>, Error> {
    convert(value, 0, &mut 0)
}

fn convert(value: &Jinja, depth: usize, items: &mut usize) -> Result<Option<Value>, Error> {
    let invalid = |what: &str| {
        Error::new(
            ErrorKind::InvalidOperation,
            format!("{what} cannot be a value"),
        )
    };
    *items += 1;
    if depth > MAX_DEPTH || *items > MAX_ITEMS {
        return Err(ErrorKind::OutOfFuel.into());
    }
    if let Some(Borrowed(lent)) = value.downcast_object_ref() {
        return Ok(Some(lent.clone()));
    }
    if value.downcast_object_ref::<Omit>().is_some() {
        return Ok(None);
    }
    Ok(Some(match value.kind() {
        ValueKind::Undefined => return Err(ErrorKind::UndefinedError.into()),
        ValueKind::None => Value::Null,
        ValueKind::Bool => Value::Bool(value.is_true()),
        ValueKind::Number => Value::Number(
            value
                .to_string()
                .parse()
                .map_err(|_| invalid("an infinite number"))?,
        ),
        ValueKind::String => Value::text(value.as_str().unwrap_or_default()),
        ValueKind::Seq | ValueKind::Iterable => {
            let converted = value
                .try_iter()?
                .filter_map(|item| convert(&item, depth + 1, items).transpose());
            Value::list(converted.collect::<Result<Vec<_>, _>>()?)
        }
        ValueKind::Map => {
            let mut entries = Vec::new();
            for key in value.try_iter()? {
                if let Some(item) = convert(&value.get_item(&key)?, depth + 1, items)? {
                    entries.push((key.to_string(), item));
                }
            }
            Value::map(entries)
        }
        other => return Err(invalid(&format!("a {other}"))),
    }))
}

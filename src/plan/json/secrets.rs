//! Which values of a plan are masked wherever they turn up, and not only where the plan marks them.
//!
//! What the code declares as sensitive always is. A provider marks more than is secret: a whole Kubernetes Secret, or all
//! the values of a Helm release. Of those, what is in clear in the repository or the plan is hidden at its mark alone.

use std::{cell::LazyCell, collections::HashSet};

use serde_json::Value as Json;

use super::{any_true, schema};
use crate::model::{
    plain_words::{self, PlainWords},
    plan::Hiding,
    secret::{MIN_INSIDE, Scrubber},
};

/// Whether the repository has a word.
pub type IsInRepository<'a> = &'a dyn Fn(&str) -> bool;

pub fn collect(
    raw: &schema::JsonPlan,
    hiding: &Hiding,
    is_in_repository: IsInRepository<'_>,
    secrets: &mut Scrubber,
) {
    let declared = raw
        .configuration
        .iter()
        .flat_map(|configuration| &configuration.root_module.variables);
    for (name, _) in declared.filter(|(_, variable)| variable.sensitive) {
        if let Some(variables) = &raw.variables
            && let Some(variable) = variables.get(name)
        {
            secrets.add_json(&variable.value);
        }
    }
    for (name, change) in raw.output_changes.iter().flatten() {
        for (value, marks) in change.sides() {
            if any_true(marks) {
                for text in Texts::of(value, marks).marked {
                    secrets.add(&text);
                }
            }
            collect_hidden(value, "output", vec![name.clone()], hiding, secrets);
        }
    }
    let entries = || {
        raw.resource_changes
            .iter()
            .chain(&raw.resource_drift)
            .flatten()
    };
    for entry in entries() {
        for (value, _) in entry.change.sides() {
            collect_hidden(value, &entry.kind, Vec::new(), hiding, secrets);
        }
    }

    let sides: Vec<_> = entries().flat_map(|entry| entry.change.sides()).collect();
    let in_configuration = LazyCell::new(|| {
        let mut words = PlainWords::default();
        if let Some(configuration) = &raw.configuration {
            words.add(configuration.text.get());
        }
        words
    });
    let is_known = |word: &str| is_in_repository(word) || in_configuration.has(word);
    // Data sources are in the prior state only.
    collect_marked(&sides, raw.prior_state.as_ref(), &is_known, secrets);
}

/// `text` is `show -json` of a state.
pub fn collect_from_state(
    text: &str,
    is_in_repository: IsInRepository<'_>,
    secrets: &mut Scrubber,
) {
    if let Ok(state) = serde_json::from_str(text) {
        collect_marked(&[], Some(&state), is_in_repository, secrets);
    }
}

/// `sides` are objects, each with its marks.
fn collect_marked(
    sides: &[(&Json, &Json)],
    state: Option<&schema::JsonState>,
    is_known: IsInRepository<'_>,
    secrets: &mut Scrubber,
) {
    let in_state = state.map(schema::JsonState::resources).unwrap_or_default();
    let marks_in_state = in_state.iter().map(|resource| &resource.sensitive_values);
    if !sides
        .iter()
        .map(|(_, marks)| *marks)
        .chain(marks_in_state)
        .any(any_true)
    {
        return;
    }
    let mut objects: Vec<Texts> = sides
        .iter()
        .map(|(value, marks)| Texts::of(value, marks))
        .collect();
    for resource in in_state {
        if let Some(values) = &resource.values
            && let Ok(values) = serde_json::from_str(values.get())
        {
            objects.push(Texts::of(&values, &resource.sensitive_values));
        }
    }

    let mut in_clear: HashSet<&str> = objects
        .iter()
        .flat_map(|object| &object.unmarked)
        .map(String::as_str)
        .collect();
    for echo in objects.iter().flat_map(Texts::echoes) {
        in_clear.remove(echo);
    }
    let is_public = |text: &str| in_clear.contains(text) || plain_words::is_made_of(text, is_known);
    for text in objects.iter().flat_map(|object| &object.marked) {
        secrets.add_unless(text, is_public);
    }
}

/// The strings and long numbers of one object.
#[derive(Default)]
struct Texts {
    marked: Vec<String>,
    unmarked: Vec<String>,
}

impl Texts {
    fn of(value: &Json, marks: &Json) -> Self {
        let mut texts = Self::default();
        texts.add(value, marks);
        texts
    }

    fn add(&mut self, value: &Json, marks: &Json) {
        let is_marked = *marks == true;
        let texts = if is_marked {
            &mut self.marked
        } else {
            &mut self.unmarked
        };
        match value {
            Json::String(text) => texts.push(text.clone()),
            Json::Number(number) if number.as_str().len() >= MIN_INSIDE => {
                texts.push(number.to_string())
            }
            Json::Array(items) => {
                for (position, item) in items.iter().enumerate() {
                    self.add(item, if is_marked { marks } else { &marks[position] });
                }
            }
            Json::Object(entries) => {
                for (key, item) in entries {
                    self.add(item, if is_marked { marks } else { &marks[key] });
                }
            }
            _ => {}
        }
    }

    /// The marked texts that the provider has copied to an attribute without a mark. Such a copy makes nothing public.
    fn echoes(&self) -> impl Iterator<Item = &str> {
        let is_copied = |text: &&String| self.unmarked.iter().any(|other| other.contains(*text));
        self.marked.iter().filter(is_copied).map(String::as_str)
    }
}

fn collect_hidden(
    value: &Json,
    kind: &str,
    mut path: Vec<String>,
    hiding: &Hiding,
    secrets: &mut Scrubber,
) {
    if !hiding.attributes.is_empty() {
        collect_named(value, &mut path, &|path| hiding.names(kind, path), secrets);
    }
}

/// Adds the parts of `value` whose paths the user hides.
fn collect_named(
    value: &Json,
    path: &mut Vec<String>,
    is_hidden: &dyn Fn(&[String]) -> bool,
    secrets: &mut Scrubber,
) {
    if is_hidden(path) {
        secrets.add_json(value);
        return;
    }
    match value {
        Json::Array(items) => {
            for item in items {
                collect_named(item, path, is_hidden, secrets);
            }
        }
        Json::Object(entries) => {
            for (key, item) in entries {
                path.push(key.clone());
                collect_named(item, path, is_hidden, secrets);
                path.pop();
            }
        }
        _ => {}
    }
}

//! Evaluates expressions over partial values. The purpose is to find the files that they read.

mod files;
mod functions;
mod opaque_reads;

use std::{cell::RefCell, collections::HashMap, sync::Arc};

use super::{
    partial::{Fields, HOLE, Partial},
    reader::Reader,
    syntax::{Accessor, Body, Expr, For},
};
use crate::model::path::RepoPath;

pub use self::opaque_reads::note_paths_in;

/// What names and functions mean in one kind of file.
pub trait NamedValues {
    /// `name.key`, or all of `name`.
    fn member(&self, name: &str, key: Option<&str>) -> Partial;

    fn call(&self, _function: &str, _arguments: &[Partial]) -> Option<Partial> {
        None
    }
}

/// For expressions that cannot refer to anything, such as those in a var file.
pub struct NoNames;

impl NamedValues for NoNames {
    fn member(&self, _: &str, _: Option<&str>) -> Partial {
        Partial::Unknown
    }
}

/// Values that are computed on first use. A value that depends on itself is unknown.
#[derive(Default)]
pub struct Lazy(RefCell<HashMap<String, Partial>>);

impl Lazy {
    pub fn get(&self, name: &str, compute: impl FnOnce() -> Partial) -> Partial {
        if let Some(known) = self.0.borrow().get(name) {
            return known.clone();
        }
        self.0
            .borrow_mut()
            .insert(name.to_owned(), Partial::Unknown);
        let value = compute();
        self.0.borrow_mut().insert(name.to_owned(), value.clone());
        value
    }
}

pub struct Eval<'a> {
    pub reader: &'a Reader<'a>,
    pub names: &'a dyn NamedValues,
    /// Where relative paths start.
    pub folder: &'a RepoPath,
    pub bound: Vec<(String, Partial)>,
}

impl<'a> Eval<'a> {
    pub fn new(reader: &'a Reader<'a>, names: &'a dyn NamedValues, folder: &'a RepoPath) -> Self {
        Self {
            reader,
            names,
            folder,
            bound: Vec::new(),
        }
    }

    pub fn attribute(&mut self, body: &Body, name: &str) -> Option<Partial> {
        body.get(name).map(|expression| self.value(expression))
    }

    /// A body's attributes as a map.
    pub fn attributes(&mut self, body: &Body) -> Fields {
        body.attributes
            .iter()
            .map(|attribute| (attribute.name.as_str().into(), self.value(&attribute.value)))
            .collect()
    }

    /// Binds `name` to what a `for_each` over `collection` gives: any of its keys and values.
    pub fn bind_each(&mut self, name: &str, collection: &Partial) {
        let unknown = || vec![(Partial::Unknown, Partial::Unknown)];
        let possible = collection
            .choices()
            .iter()
            .filter(|choice| !matches!(choice, Partial::Failed | Partial::Null));
        let (keys, values): (Vec<_>, Vec<_>) = possible
            .flat_map(|choice| choice.pairs().unwrap_or_else(unknown))
            .unzip();
        self.bound.push((
            name.to_owned(),
            Partial::map([
                ("key", Partial::one_of(keys)),
                ("value", Partial::one_of(values)),
            ]),
        ));
    }

    pub fn value(&mut self, expression: &Expr) -> Partial {
        let reader = self.reader;
        let value = reader.nested(|| self.compute(expression));
        reader.spend(value.choices().len() - 1);
        value
    }

    fn compute(&mut self, expression: &Expr) -> Partial {
        match expression {
            Expr::Null => Partial::Null,
            Expr::Bool(truth) => Partial::Bool(*truth),
            Expr::Number(number) => Partial::Number(*number),
            Expr::Text(text) => Partial::text(text),
            Expr::Template(parts) => {
                let mut text = Partial::text("");
                for part in parts {
                    text = Partial::combine(&[text, self.value(part)], |both| {
                        Partial::text(
                            both.iter()
                                .map(Partial::spelled)
                                .collect::<Vec<_>>()
                                .concat(),
                        )
                    });
                }
                text
            }
            Expr::List(items) => Partial::list(items.iter().map(|item| self.value(item))),
            Expr::Object(entries) => fields(
                entries
                    .iter()
                    .map(|(key, value)| (self.value(key), self.value(value)))
                    .collect(),
            ),
            Expr::Name(name) => self.named(name, &[]),
            Expr::Get(base, steps) => match &**base {
                Expr::Name(name) => self.named(name, steps),
                other => {
                    let value = self.value(other);
                    self.walk(value, steps)
                }
            },
            Expr::Call(function, arguments) => self.call(function, arguments),
            Expr::If(parts) => {
                // Both arms are evaluated, so that the files of both count: the environment may override a variable in
                // the condition.
                let [condition, yes, no] = parts.each_ref().map(|part| self.value(part));
                match condition.truth() {
                    Some(true) => yes,
                    Some(false) => no,
                    None => Partial::one_of([yes, no]),
                }
            }
            Expr::For(each) => {
                let over = self.value(&each.over);
                let over = if self.reader.has_steps_to_spare() {
                    over
                } else {
                    Partial::Unknown
                };
                over.each(|collection| self.repeat(each, collection))
            }
        }
    }

    fn named(&mut self, name: &str, steps: &[Accessor]) -> Partial {
        let bound = self
            .bound
            .iter()
            .rfind(|(bound, _)| bound == name)
            .map(|(_, value)| value.clone());
        match (bound, steps) {
            (Some(value), _) => self.walk(value, steps),
            (None, [Accessor::Key(key), rest @ ..]) => {
                self.walk(self.names.member(name, Some(key)), rest)
            }
            (None, _) => self.walk(self.names.member(name, None), steps),
        }
    }

    fn walk(&mut self, value: Partial, steps: &[Accessor]) -> Partial {
        let Some((step, rest)) = steps.split_first() else {
            return value;
        };
        let next = match step {
            Accessor::Key(key) => value.get(key),
            Accessor::Index(index) => {
                let keys = self.value(index);
                if keys.choices().len() * value.choices().len() > 4096 {
                    value.get(&HOLE.to_string())
                } else {
                    keys.each(|key| {
                        if *key == Partial::Failed {
                            Partial::Failed
                        } else {
                            value.get(&key.spelled())
                        }
                    })
                }
            }
            Accessor::Splat => {
                return value.each(|choice| match choice.items() {
                    Some(items) => {
                        Partial::list(items.iter().map(|item| self.walk(item.clone(), rest)))
                    }
                    None => {
                        self.reader.remember_paths(choice);
                        self.walk(Partial::Unknown, rest)
                    }
                });
            }
        };
        let reader = self.reader;
        reader.nested(|| self.walk(next, rest))
    }

    fn call(&mut self, function: &str, arguments: &[Expr]) -> Partial {
        if let ("yamldecode" | "jsondecode", [Expr::Call(inner, path)]) = (function, arguments)
            && let ("file", [path]) = (inner.as_str(), path.as_slice())
        {
            let path = self.value(path);
            return self.decode_file(function, &path);
        }
        let mut values: Vec<Partial> = arguments
            .iter()
            .map(|argument| self.value(argument))
            .collect();
        let spreads = matches!(arguments.last(), Some(Expr::Call(spread, _)) if spread == "...");
        if spreads && let Some(last) = values.pop() {
            return last.each(|choice| {
                self.apply(
                    function,
                    &[&values, choice.items().unwrap_or(&[Partial::Unknown])].concat(),
                )
            });
        }
        self.apply(function, &values)
    }

    fn apply(&mut self, function: &str, arguments: &[Partial]) -> Partial {
        let special = self
            .names
            .call(function, arguments)
            .or_else(|| self.file_function(function, arguments));
        special.unwrap_or_else(|| functions::call(self.reader, function, arguments))
    }

    fn repeat(&mut self, each: &For, collection: &Partial) -> Partial {
        if matches!(collection, Partial::Failed | Partial::Null) {
            return Partial::Failed;
        }
        let pairs = collection.pairs();
        let counted = pairs
            .as_ref()
            .is_some_and(|pairs| pairs.iter().all(|(key, _)| *key != Partial::Unknown));
        let mut certain = counted;
        let mut results = Vec::new();
        for (key, value) in pairs.unwrap_or_else(|| vec![(Partial::Unknown, Partial::Unknown)]) {
            let outer = self.bound.len();
            if let Some(key_name) = &each.key_name {
                self.bound.push((key_name.clone(), key));
            }
            self.bound.push((each.value_name.clone(), value));
            let kept = each
                .condition
                .as_ref()
                .map_or(Some(true), |condition| self.value(condition).truth());
            certain &= kept.is_some();
            if kept != Some(false) {
                let result_key = each
                    .key
                    .as_ref()
                    .map_or(Partial::Null, |key| self.value(key));
                let result_value = self.value(&each.value);
                results.push((result_key, result_value));
            }
            self.bound.truncate(outer);
        }
        // A key that is not fully known becomes a `HOLE`, so remember any path in it first.
        for (key, _) in &results {
            if key.exact().is_none() {
                self.reader.remember_paths(key);
            }
        }
        let values = || results.iter().map(|(_, value)| value.clone());
        if each.grouped || each.key.is_none() && !counted {
            for (_, value) in &results {
                self.reader.remember_paths(value);
            }
            return Partial::Unknown;
        }
        match (&each.key, certain) {
            (Some(_), true) => fields(results),
            (Some(_), false) => Partial::one_of([fields(results), Partial::Map(Arc::default())]),
            (None, true) => Partial::list(values()),
            // Any of the items may come first, or none.
            (None, false) => Partial::one_of([
                Partial::list(values()),
                Partial::list([Partial::one_of(values())]),
                Partial::list([]),
            ]),
        }
    }
}

/// Builds a map. Each key that is not fully known becomes `HOLE` and its position, so that such keys stay distinct.
fn fields(entries: Vec<(Partial, Partial)>) -> Partial {
    let name = |position: usize, key: &Partial| {
        let spelled = key.spelled();
        if spelled.contains(HOLE) {
            format!("{HOLE}{position}").into()
        } else {
            spelled
        }
    };
    Partial::map(
        entries
            .into_iter()
            .enumerate()
            .map(|(position, (key, value))| (name(position, &key), value)),
    )
}

/// A block's attributes and inner blocks, as far as they are literals.
pub fn constant_settings(body: &Body) -> Partial {
    let attributes = body
        .attributes
        .iter()
        .map(|attribute| (attribute.name.as_str(), literal(&attribute.value)));
    Partial::map(
        attributes.chain(
            body.blocks
                .iter()
                .map(|block| (block.kind.as_str(), constant_settings(&block.body))),
        ),
    )
}

fn literal(expression: &Expr) -> Partial {
    match expression {
        Expr::Text(text) => Partial::text(text),
        Expr::Bool(truth) => Partial::Bool(*truth),
        Expr::Object(entries) => {
            let mut fields = Vec::new();
            for (key, value) in entries {
                let Expr::Text(key) = key else {
                    return Partial::Unknown;
                };
                fields.push((key.as_str(), literal(value)));
            }
            Partial::map(fields)
        }
        _ => Partial::Unknown,
    }
}

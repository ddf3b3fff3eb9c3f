//! Follows a source through one expression or block.

use std::collections::BTreeMap;

use super::{
    Purpose,
    parts::{ANY, Parts},
};
use crate::repo::hcl::syntax::{Accessor, Body, Expr, For, HclBlock};

/// Arguments that say how a block is run. They are no part of the block's object.
const META_ARGUMENTS: [&str; 7] = [
    "count",
    "for_each",
    "depends_on",
    "provider",
    "lifecycle",
    "provisioner",
    "connection",
];

/// What each name holds of the source: `var`, `local`, `module`, `data`, a resource's type, or an iterator.
pub type FlowNames = BTreeMap<String, Parts>;

#[derive(Clone)]
pub struct Tracer<'a> {
    names: &'a FlowNames,
    /// An iterator hides the entry of `names`, and any earlier iterator, that has the same name.
    iterators: Vec<(&'a str, Parts)>,
    purpose: Purpose,
}

impl<'a> Tracer<'a> {
    pub fn new(names: &'a FlowNames, purpose: Purpose) -> Self {
        Self {
            names,
            iterators: Vec::new(),
            purpose,
        }
    }

    fn with(&self, name: &'a str, parts: Parts) -> Self {
        let mut inner = self.clone();
        inner.iterators.push((name, parts));
        inner
    }

    /// A tracer that also knows `name.key` and `name.value` for each element of `collection`.
    fn with_each(&self, name: &'a str, collection: &Parts) -> Self {
        let key = if collection.is_whole() {
            Parts::whole().under("key")
        } else {
            Parts::default()
        };
        self.with(
            name,
            Parts::from_iter([key, collection.at(ANY).under("value")]),
        )
    }

    /// The arguments of one instance of a resource or a module call.
    pub fn arguments(&self, block: &'a HclBlock) -> Parts {
        let collection = block
            .body
            .get("for_each")
            .map(|each| self.value(each))
            .unwrap_or_default();
        let attributes = block
            .body
            .attributes
            .iter()
            .filter(|attribute| !META_ARGUMENTS.contains(&attribute.name.as_str()));
        let blocks = block
            .body
            .blocks
            .iter()
            .filter(|inner| !META_ARGUMENTS.contains(&inner.kind.as_str()));
        let tracer = self.with_each("each", &collection);
        let attributes =
            attributes.map(|attribute| tracer.value(&attribute.value).under(&attribute.name));
        attributes
            .chain(blocks.map(|inner| tracer.nested_block(inner)))
            .collect()
    }

    fn body(&self, body: &'a Body) -> Parts {
        let attributes = body
            .attributes
            .iter()
            .map(|attribute| self.value(&attribute.value).under(&attribute.name));
        attributes
            .chain(body.blocks.iter().map(|block| self.nested_block(block)))
            .collect()
    }

    fn nested_block(&self, block: &'a HclBlock) -> Parts {
        if block.kind != "dynamic" {
            return as_object_or_list(&block.kind, &self.body(&block.body));
        }
        let collection = block
            .body
            .get("for_each")
            .map(|each| self.value(each))
            .unwrap_or_default();
        if collection.is_whole() {
            return collection.under(block.label());
        }
        let iterator = match block.body.get("iterator") {
            Some(Expr::Name(name)) => name,
            _ => block.label(),
        };
        let tracer = self.with_each(iterator, &collection);
        let content: Parts = block
            .body
            .blocks_of("content")
            .map(|content| tracer.body(&content.body))
            .collect();
        as_object_or_list(block.label(), &content)
    }

    pub fn value(&self, expression: &'a Expr) -> Parts {
        match expression {
            Expr::Null | Expr::Bool(_) | Expr::Number(_) | Expr::Text(_) => Parts::default(),
            Expr::Name(name) => {
                let iterator = self
                    .iterators
                    .iter()
                    .rfind(|(iterator, _)| iterator == name)
                    .map(|(_, parts)| parts);
                iterator
                    .or(self.names.get(name))
                    .cloned()
                    .unwrap_or_default()
            }
            Expr::Template(pieces) => self.any_of(pieces).blurred(),
            Expr::List(items) => self.any_of(items).under(ANY),
            Expr::Object(entries) => entries
                .iter()
                .map(|(key, value)| self.entry(key, value))
                .collect(),
            Expr::Get(base, steps) => self.steps(self.value(base), steps),
            Expr::If(parts) => {
                Parts::from_iter([self.value(&parts[0]).blurred(), self.any_of(&parts[1..])])
            }
            Expr::For(each) => self.for_each(each),
            Expr::Call(function, arguments) => self.call(function, arguments),
        }
    }

    fn any_of(&self, expressions: &'a [Expr]) -> Parts {
        expressions
            .iter()
            .map(|expression| self.value(expression))
            .collect()
    }

    fn entry(&self, key: &'a Expr, value: &'a Expr) -> Parts {
        Parts::from_iter([
            self.value(key).blurred(),
            self.value(value).under(spelled(key)),
        ])
    }

    fn steps(&self, base: Parts, steps: &'a [Accessor]) -> Parts {
        match steps {
            [] => base,
            [Accessor::Key(key), rest @ ..] => self.steps(base.at(key), rest),
            [Accessor::Index(index), rest @ ..] => self.steps(
                Parts::from_iter([base.at(ANY), self.value(index).blurred()]),
                rest,
            ),
            // A splat takes a single object as a list of one. The later steps may apply to each element or to the list.
            [Accessor::Splat, rest @ ..] => {
                let is_a_list = base.paths().any(|path| path.starts(ANY));
                let element = self.steps(if is_a_list { base.at(ANY) } else { base }, rest);
                Parts::from_iter([element.under(ANY), element])
            }
        }
    }

    fn for_each(&self, each: &'a For) -> Parts {
        let collection = self.value(&each.over);
        if collection.is_whole() {
            return collection;
        }
        let mut tracer = self.with(&each.value_name, collection.at(ANY));
        if let Some(name) = &each.key_name {
            tracer = tracer.with(name, Parts::default());
        }
        let choosing: Parts = each
            .key
            .iter()
            .chain(&each.condition)
            .map(|part| tracer.value(part))
            .collect();
        let element = tracer.value(&each.value);
        let element = if each.grouped {
            element.under(ANY)
        } else {
            element
        };
        Parts::from_iter([choosing.blurred(), element.under(ANY)])
    }

    fn call(&self, function: &str, arguments: &'a [Expr]) -> Parts {
        match (function, arguments) {
            ("nonsensitive", _) if self.purpose == Purpose::Secrets => Parts::default(),
            (
                "try" | "coalesce" | "coalescelist" | "merge" | "concat" | "tolist" | "tomap"
                | "toset" | "sensitive" | "nonsensitive",
                _,
            ) => self.any_of(arguments),
            // These functions look at the shape of an object, and not at the secret inside it.
            ("keys" | "length" | "can", [value])
            | ("==" | "!=", [value, Expr::Null] | [Expr::Null, value])
                if self.purpose == Purpose::Secrets && !self.value(value).is_whole() =>
            {
                Parts::default()
            }
            ("one" | "...", _) => self.any_of(arguments).at(ANY),
            ("values", _) => self.any_of(arguments).at(ANY).under(ANY),
            ("lookup" | "element", [collection, key, default @ ..]) => Parts::from_iter([
                self.value(collection).at(spelled(key)),
                self.value(key).blurred(),
                self.any_of(default),
            ]),
            _ => self.any_of(arguments).blurred(),
        }
    }
}

/// Only the provider knows whether the nested blocks called `name` make one object or a list, so both count.
fn as_object_or_list(name: &str, content: &Parts) -> Parts {
    Parts::from_iter([content.under(name), content.under(ANY).under(name)])
}

fn spelled(key: &Expr) -> &str {
    if let Expr::Text(key) = key { key } else { ANY }
}

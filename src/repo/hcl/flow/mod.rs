//! Where a value that one unit takes from another ends up in the code: through variables, locals, modules and
//! resources.
//!
//! The tools follow a value in this way only if the value is marked sensitive, and the mark is lost between two
//! states.

mod expressions;
mod parts;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc};

use self::expressions::{FlowNames, Tracer};
use super::syntax::{Body, HclBlock};
use crate::model::{key::KeyPath, output::OutputNames, state::SecretPlaces};

pub use self::parts::{ANY, Parts};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// What would show the value. The trace ends at `nonsensitive`, and at what a provider answers.
    Secrets,
    /// What may change with the value, such as all that a data source finds with the value.
    Effects,
}

#[derive(Default)]
pub struct Sources {
    /// Parts of the root's `var`.
    pub variables: Parts,
    /// The outputs that count as a source, in every `terraform_remote_state`.
    pub remote_outputs: OutputNames,
    /// Whether all that any data source finds counts as a source.
    pub data_sources: bool,
}

/// The blocks of a root and of all its modules. The root's key is empty, and that of `module.a.module.b` is `a.b`.
pub type Modules = BTreeMap<String, Vec<HclBlock>>;

/// The parts of each resource and of each root output that come from the sources.
#[derive(Default)]
pub struct Flow {
    /// By address, without instance keys.
    reached: BTreeMap<String, Parts>,
}

impl Sources {
    pub fn is_empty(&self) -> bool {
        self.variables.is_empty() && self.remote_outputs.is_nothing() && !self.data_sources
    }
}

impl Flow {
    pub fn trace(modules: &Modules, sources: &Sources, purpose: Purpose) -> Self {
        let mut flow = Self::default();
        let root_names = FlowNames::from([("var".to_owned(), sources.variables.clone())]);
        let mut names = BTreeMap::from([(String::new(), root_names)]);
        loop {
            let mut found = Vec::new();
            for (key, blocks) in modules {
                let module = TracedModule {
                    key,
                    modules,
                    sources,
                    purpose,
                };
                let tracer = Tracer::new(names.entry(key.clone()).or_default(), purpose);
                for block in blocks {
                    if let Some(finding) = module.trace(block, &tracer, &mut flow) {
                        found.push(finding);
                    }
                }
            }
            let mut has_grown = false;
            for FlowFinding {
                module,
                name,
                parts,
            } in found
            {
                has_grown |= names
                    .entry(module)
                    .or_default()
                    .entry(name)
                    .or_default()
                    .add(parts);
            }
            if !has_grown {
                return flow;
            }
        }
    }

    /// `address` names a resource's instance, or is `output.NAME`.
    pub fn parts_of(&self, address: &str) -> Option<&Parts> {
        self.reached.get(&without_instance_keys(address))
    }

    pub fn places(&self) -> SecretPlaces {
        let reached = self.reached.iter().filter(|(_, parts)| !parts.is_empty());
        reached
            .map(|(address, parts)| {
                (
                    address.clone(),
                    parts.paths().map(|path| path.to_vec()).collect(),
                )
            })
            .collect()
    }

    pub fn of_places(places: &SecretPlaces) -> Self {
        let mut flow = Self::default();
        for (address, paths) in places {
            flow.reached.insert(
                address.clone(),
                paths.iter().map(KeyPath::from_iter).collect(),
            );
        }
        flow
    }
}

/// The parts of a Terragrunt unit's `inputs` that come from `dependencies`, the given parts of `dependency`.
pub fn through_inputs(configs: &[Arc<Body>], dependencies: Parts, purpose: Purpose) -> Parts {
    let names = FlowNames::from([("dependency".to_owned(), dependencies)]);
    let tracer = Tracer::new(&names, purpose);
    configs
        .iter()
        .filter_map(|config| config.get("inputs"))
        .map(|inputs| tracer.value(inputs))
        .collect()
}

/// Parts of what a name holds in a module.
struct FlowFinding {
    module: String,
    name: String,
    parts: Parts,
}

impl FlowFinding {
    fn new(module: &str, name: &str, parts: Parts) -> Self {
        Self {
            module: module.to_owned(),
            name: name.to_owned(),
            parts,
        }
    }
}

struct TracedModule<'a> {
    key: &'a str,
    modules: &'a Modules,
    sources: &'a Sources,
    purpose: Purpose,
}

impl TracedModule<'_> {
    fn trace<'a>(
        &self,
        block: &'a HclBlock,
        tracer: &Tracer<'a>,
        flow: &mut Flow,
    ) -> Option<FlowFinding> {
        match (block.kind.as_str(), block.labels.as_slice()) {
            ("locals", _) => {
                let locals = block
                    .body
                    .attributes
                    .iter()
                    .map(|local| tracer.value(&local.value).under(&local.name));
                Some(FlowFinding::new(self.key, "local", locals.collect()))
            }
            ("module", [name]) => {
                let child = if self.key.is_empty() {
                    name.clone()
                } else {
                    format!("{}.{name}", self.key)
                };
                let parts = tracer.arguments(block);
                // Code that is not known may do anything with its arguments.
                if !self.modules.contains_key(&child) {
                    flow.reached
                        .entry(format!("module.{child}"))
                        .or_default()
                        .add(parts.clone());
                }
                Some(FlowFinding::new(&child, "var", parts))
            }
            ("output", [name]) => {
                let parts = tracer.value(block.body.get("value")?);
                if self.key.is_empty() {
                    flow.reached
                        .entry(format!("output.{name}"))
                        .or_default()
                        .add(parts);
                    return None;
                }
                let (caller, call) = self.key.rsplit_once('.').unwrap_or(("", self.key));
                let calls = self
                    .modules
                    .get(caller)?
                    .iter()
                    .filter(|block| block.kind == "module" && block.label() == call);
                Some(FlowFinding::new(
                    caller,
                    "module",
                    calls
                        .map(|call| instances(call, parts.under(name)))
                        .collect(),
                ))
            }
            ("resource", [kind, name]) => {
                let parts = tracer.arguments(block);
                let calls = self
                    .key
                    .split('.')
                    .filter(|call| !call.is_empty())
                    .map(|call| format!("module.{call}."));
                let address = format!("{}{kind}.{name}", calls.collect::<String>());
                flow.reached.entry(address).or_default().add(parts.clone());
                Some(FlowFinding::new(self.key, kind, instances(block, parts)))
            }
            ("data", [kind, _]) => {
                let mut parts = tracer.arguments(block);
                if self.purpose == Purpose::Effects {
                    parts = parts.blurred();
                }
                if self.sources.data_sources {
                    parts = Parts::whole();
                } else if kind == "terraform_remote_state" || kind == "tfe_outputs" {
                    parts.add(self.remote_outputs(kind));
                }
                Some(FlowFinding::new(
                    self.key,
                    "data",
                    instances(block, parts).under(kind),
                ))
            }
            _ => None,
        }
    }

    fn remote_outputs(&self, kind: &str) -> Parts {
        match &self.sources.remote_outputs {
            OutputNames::All => Parts::whole(),
            // The `tfe` provider marks what is sensitive itself.
            OutputNames::These(_) if kind == "tfe_outputs" => Parts::default(),
            OutputNames::These(names) => names
                .iter()
                .map(|name| Parts::whole().under(name).under("outputs"))
                .collect(),
        }
    }
}

/// The parts of a block's name, if each of its instances has `parts`.
fn instances(block: &HclBlock, parts: Parts) -> Parts {
    let is_repeated = block.body.get("count").is_some() || block.body.get("for_each").is_some();
    let name = block.labels.last().map_or("", String::as_str);
    if is_repeated {
        parts.under(ANY).under(name)
    } else {
        parts.under(name)
    }
}

fn without_instance_keys(address: &str) -> String {
    let mut plain = String::new();
    let mut characters = address.chars();
    let mut is_in_brackets = false;
    let mut is_quoted = false;
    while let Some(character) = characters.next() {
        match character {
            '\\' => {
                // Skip the escaped character.
                characters.next();
            }
            '"' => is_quoted = !is_quoted,
            '[' | ']' if !is_quoted => is_in_brackets = character == '[',
            _ if !is_in_brackets => plain.push(character),
            _ => {}
        }
    }
    plain
}

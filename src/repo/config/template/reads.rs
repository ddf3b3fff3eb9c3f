//! The paths that a template reads, taken from its compiled instructions. minijinja's own
//! `undeclared_variables` misses reads inside slices and `set`, and a missed read is a missed unit.

use minijinja::machinery::{Instruction, get_compiled_template};

use crate::model::key::KeyPath;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TemplateRead {
    pub path: KeyPath,
    /// Only tested, as in `if needs.mgmt`: nothing inside the value is used.
    pub shallow: bool,
    /// The template also works if the value is absent, as with `| default(...)`.
    pub optional: bool,
}

pub fn of(template: &minijinja::Template<'_, '_>) -> Vec<TemplateRead> {
    let instructions = &get_compiled_template(template).instructions;
    let all: Vec<&Instruction<'_>> = (0..)
        .map_while(|position| instructions.get(position))
        .collect();
    let mut reads = Vec::new();
    for (position, instruction) in all.iter().enumerate() {
        let Instruction::Lookup(name) = instruction else {
            continue;
        };
        if *name == "omit" {
            continue;
        }
        let mut keys = vec![name.to_string()];
        let mut rest = &all[position + 1..];
        loop {
            rest = match rest {
                [Instruction::GetAttr(key), rest @ ..] => {
                    keys.push(key.to_string());
                    rest
                }
                [Instruction::LoadConst(key), Instruction::GetItem, rest @ ..]
                    if key.as_str().is_some() || key.as_usize().is_some() =>
                {
                    keys.push(key.to_string());
                    rest
                }
                _ => break,
            };
        }
        let shallow = match rest.first() {
            Some(
                Instruction::JumpIfFalse(_) | Instruction::JumpIfFalseOrPop(_) | Instruction::Not,
            ) => true,
            Some(Instruction::PerformTest(test, ..)) => {
                ["none", "defined", "undefined"].contains(test)
            }
            _ => false,
        };
        let next_filter = rest
            .iter()
            .find(|next| !matches!(next, Instruction::LoadConst(_)));
        let optional = shallow
            || matches!(
                next_filter,
                Some(Instruction::ApplyFilter("default" | "d" | "dig", ..))
            );
        reads.push(TemplateRead {
            path: keys.into_iter().collect(),
            shallow,
            optional,
        });
    }
    reads.sort();
    reads.dedup();
    reads
}

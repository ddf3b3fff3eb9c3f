//! HCL reduced to what evaluation needs.

mod json;
pub mod printer;

use hcl_edit::{
    Span, expr as source,
    expr::{BinaryOperator, ObjectKey, TraversalOperator, UnaryOperator},
    structure::{self, Structure},
    template::{Directive, Element},
};

use crate::model::{
    key::KeyPath,
    problem::{Place, Problem},
};

/// The most places in one file that are rewritten so that hcl-edit accepts them.
const MAX_REWRITES: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct Body {
    pub attributes: Vec<Attribute>,
    pub blocks: Vec<HclBlock>,
}

#[derive(Clone, Debug)]
pub struct Attribute {
    pub name: String,
    pub value: Expr,
    pub line: usize,
}

#[derive(Clone, Debug)]
pub struct HclBlock {
    pub kind: String,
    pub labels: Vec<String>,
    pub body: Body,
    pub line: usize,
}

#[derive(Clone, Debug)]
pub enum Expr {
    Null,
    Bool(bool),
    Number(f64),
    Text(String),
    Template(Vec<Expr>),
    List(Vec<Expr>),
    Object(Vec<(Expr, Expr)>),
    Name(String),
    Get(Box<Expr>, Vec<Accessor>),
    /// A function call, or an operator named by its symbol. An expanded last argument (`xs...`) is wrapped in a call of
    /// `...`.
    Call(String, Vec<Expr>),
    If(Box<[Expr; 3]>),
    For(Box<For>),
}

#[derive(Clone, Debug)]
pub enum Accessor {
    Key(String),
    Index(Expr),
    Splat,
}

#[derive(Clone, Debug)]
pub struct For {
    pub key_name: Option<String>,
    pub value_name: String,
    pub over: Expr,
    pub key: Option<Expr>,
    pub value: Expr,
    pub grouped: bool,
    pub condition: Option<Expr>,
}

pub fn parse(file: &str, text: &str) -> Result<Body, Problem> {
    if file.ends_with(".json") {
        return json::parse(file, text);
    }
    let mut text = text.to_owned();
    let mut parsed = hcl_edit::parser::parse_body(&text);
    let mut joined = Vec::new();
    for turn in 0..MAX_REWRITES {
        let Err(error) = &parsed else { break };
        if error.message().contains("redefined object key") {
            disguise_key(&mut text, error.location().offset(), turn);
        } else if let Some(offset) = break_in_for(&text, error.location().offset()) {
            text.replace_range(offset..=offset, " ");
            joined.push(offset);
        } else {
            break;
        }
        parsed = hcl_edit::parser::parse_body(&text);
    }
    let body = parsed.map_err(|error| {
        Place::line(file, error.location().line() + joined.len()).error(
            format!("not valid HCL: {}", error.message()),
            "mend the syntax there",
        )
    })?;
    let mut breaks: Vec<usize> = text
        .match_indices('\n')
        .map(|(offset, _)| offset)
        .chain(joined)
        .collect();
    breaks.sort_unstable();
    Ok(lower_body(&body, &breaks))
}

/// The line break beside an operator at which hcl-edit has stopped. Terraform allows such a break in the value
/// of an object's `for`.
fn break_in_for(text: &str, stop: usize) -> Option<usize> {
    const OPERATORS: [char; 13] = [
        '?', ':', '&', '|', '+', '-', '*', '/', '%', '=', '!', '<', '>',
    ];
    let before = text.get(..stop)?.trim_end();
    let after = text.get(stop..)?.trim_start();
    let offset = before.len()
        + text
            .get(before.len()..text.len() - after.len())?
            .find('\n')?;
    let is_commented = before
        .lines()
        .next_back()
        .is_some_and(|line| line.contains('#') || line.contains("//"));
    let is_in_a_for = before.rsplit("\n}").next()?.contains("=>");
    let goes_on =
        after.starts_with(OPERATORS) || after.starts_with('.') || before.ends_with(OPERATORS);
    (is_in_a_for && goes_on && !is_commented).then_some(offset)
}

/// Terraform lets an object repeat a key, and hcl-edit does not. So the repeat is rewritten as an
/// expression that looks unlike any other and gives the same key.
fn disguise_key(text: &mut String, start: usize, turn: usize) {
    let Some(rest) = text.get(start..) else {
        return;
    };
    let (word, after) = rest.split_at(
        rest.find(|c: char| !c.is_alphanumeric() && !"_-".contains(c))
            .unwrap_or(0),
    );
    let key = if word.is_empty() || after.starts_with(['.', '(']) {
        word.to_owned()
    } else {
        format!("\"{word}\"")
    };
    text.replace_range(
        start..start + word.len(),
        &format!("false ? {turn} : {key}"),
    );
}

pub fn parse_template(text: &str) -> Option<Expr> {
    hcl_edit::parser::parse_template(text)
        .ok()
        .map(|template| lower_template(template.iter()))
}

pub fn parse_expression(text: &str) -> Option<Expr> {
    hcl_edit::parser::parse_expr(text)
        .ok()
        .map(|expression| lower(&expression))
}

fn lower_body(body: &structure::Body, breaks: &[usize]) -> Body {
    let mut lowered = Body::default();
    for item in body.iter() {
        let line = 1 + item.span().map_or(0, |span| {
            breaks.partition_point(|offset| *offset < span.start)
        });
        match item {
            Structure::Attribute(attribute) => {
                lowered.attributes.push(Attribute {
                    name: attribute.key.as_str().to_owned(),
                    value: lower(&attribute.value),
                    line,
                });
            }
            Structure::Block(block) => lowered.blocks.push(HclBlock {
                kind: block.ident.as_str().to_owned(),
                labels: block
                    .labels
                    .iter()
                    .map(|label| label.as_str().to_owned())
                    .collect(),
                body: lower_body(&block.body, breaks),
                line,
            }),
        }
    }
    lowered
}

fn lower(expression: &source::Expression) -> Expr {
    use source::Expression as E;
    match expression {
        E::Null(_) => Expr::Null,
        E::Bool(truth) => Expr::Bool(**truth),
        E::Number(number) => Expr::Number(number.as_f64().unwrap_or_default()),
        E::String(text) => Expr::Text(text.as_str().to_owned()),
        E::Array(items) => Expr::List(items.iter().map(lower).collect()),
        E::Object(entries) => {
            let key = |key: &ObjectKey| match key {
                ObjectKey::Ident(name) => Expr::Text(name.as_str().to_owned()),
                ObjectKey::Expression(computed) => lower(computed),
            };
            Expr::Object(
                entries
                    .iter()
                    .map(|(name, value)| (key(name), lower(value.expr())))
                    .collect(),
            )
        }
        E::StringTemplate(template) => lower_template(template.iter()),
        E::HeredocTemplate(heredoc) => lower_template(heredoc.template.iter()),
        E::Parenthesis(inner) => lower(inner.inner()),
        E::Variable(name) => Expr::Name(name.as_str().to_owned()),
        E::Conditional(choice) => Expr::If(Box::new(
            [&choice.cond_expr, &choice.true_expr, &choice.false_expr].map(lower),
        )),
        E::FuncCall(call) => {
            let mut arguments: Vec<Expr> = call.args.iter().map(lower).collect();
            if call.args.expand_final()
                && let Some(last) = arguments.pop()
            {
                arguments.push(Expr::Call("...".into(), vec![last]));
            }
            let is_builtin = call
                .name
                .namespace
                .iter()
                .all(|part| part.as_str() == "core");
            Expr::Call(
                if is_builtin {
                    call.name.name.as_str().to_owned()
                } else {
                    "provider".into()
                },
                arguments,
            )
        }
        E::Traversal(traversal) => Expr::Get(
            Box::new(lower(&traversal.expr)),
            traversal
                .operators
                .iter()
                .map(|step| lower_step(step))
                .collect(),
        ),
        E::UnaryOp(unary) => Expr::Call(
            if *unary.operator == UnaryOperator::Not {
                "!"
            } else {
                "negate"
            }
            .into(),
            vec![lower(&unary.expr)],
        ),
        E::BinaryOp(binary) => Expr::Call(
            BinaryOperator::as_str(&binary.operator).into(),
            vec![lower(&binary.lhs_expr), lower(&binary.rhs_expr)],
        ),
        E::ForExpr(each) => Expr::For(Box::new(For {
            key_name: each
                .intro
                .key_var
                .as_ref()
                .map(|name| name.as_str().to_owned()),
            value_name: each.intro.value_var.as_str().to_owned(),
            over: lower(&each.intro.collection_expr),
            key: each.key_expr.as_ref().map(lower),
            value: lower(&each.value_expr),
            grouped: each.grouping,
            condition: each.cond.as_ref().map(|condition| lower(&condition.expr)),
        })),
    }
}

fn lower_step(step: &TraversalOperator) -> Accessor {
    match step {
        TraversalOperator::AttrSplat(_) | TraversalOperator::FullSplat(_) => Accessor::Splat,
        TraversalOperator::GetAttr(name) => Accessor::Key(name.as_str().to_owned()),
        TraversalOperator::LegacyIndex(position) => Accessor::Key((**position).to_string()),
        TraversalOperator::Index(index) => match lower(index) {
            Expr::Text(key) => Accessor::Key(key),
            Expr::Number(position) => Accessor::Key(position.to_string()),
            computed => Accessor::Index(computed),
        },
    }
}

fn lower_template<'a>(elements: impl Iterator<Item = &'a Element>) -> Expr {
    let parts: Vec<Expr> = elements.map(lower_element).collect();
    match <[Expr; 1]>::try_from(parts) {
        // `"${x}"` is `x`, whatever its type.
        Ok([only]) => only,
        Err(parts) => Expr::Template(parts),
    }
}

fn lower_element(element: &Element) -> Expr {
    match element {
        Element::Literal(text) => Expr::Text(text.as_str().to_owned()),
        Element::Interpolation(interpolation) => lower(&interpolation.expr),
        Element::Directive(directive) => lower_directive(directive),
    }
}

fn lower_directive(directive: &Directive) -> Expr {
    match directive {
        Directive::If(choice) => {
            let condition = lower(&choice.if_expr.cond_expr);
            let if_true = lower_template(choice.if_expr.template.iter());
            let if_false = match &choice.else_expr {
                Some(otherwise) => lower_template(otherwise.template.iter()),
                None => Expr::Text(String::new()),
            };
            Expr::If(Box::new([condition, if_true, if_false]))
        }
        Directive::For(each) => {
            let parts = Expr::For(Box::new(For {
                key_name: each
                    .for_expr
                    .key_var
                    .as_ref()
                    .map(|name| name.as_str().to_owned()),
                value_name: each.for_expr.value_var.as_str().to_owned(),
                over: lower(&each.for_expr.collection_expr),
                key: None,
                value: lower_template(each.for_expr.template.iter()),
                grouped: false,
                condition: None,
            }));
            Expr::Call("join".into(), vec![Expr::Text(String::new()), parts])
        }
    }
}

impl Body {
    pub fn get(&self, name: &str) -> Option<&Expr> {
        self.attributes
            .iter()
            .rfind(|attribute| attribute.name == name)
            .map(|attribute| &attribute.value)
    }

    pub fn is_true(&self, name: &str) -> bool {
        match self.get(name) {
            Some(Expr::Bool(truth)) => *truth,
            Some(Expr::Text(text)) => text == "true",
            _ => false,
        }
    }

    pub fn blocks_of<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a HclBlock> {
        self.blocks.iter().filter(move |block| block.kind == kind)
    }

    /// Every reference to `name` at any depth, as far as its path is static.
    pub fn references(&self, name: &str, found: &mut Vec<KeyPath>) {
        for attribute in &self.attributes {
            attribute.value.references(name, found);
        }
        for block in &self.blocks {
            block.body.references(name, found);
        }
    }
}

impl HclBlock {
    pub fn label(&self) -> &str {
        self.labels.first().map_or("", String::as_str)
    }
}

impl Expr {
    /// The expressions directly inside this expression.
    pub fn parts(&self) -> Vec<&Expr> {
        match self {
            Self::Null | Self::Bool(_) | Self::Number(_) | Self::Text(_) | Self::Name(_) => {
                Vec::new()
            }
            Self::Template(items) | Self::List(items) | Self::Call(_, items) => {
                items.iter().collect()
            }
            Self::Object(entries) => entries
                .iter()
                .flat_map(|(key, value)| [key, value])
                .collect(),
            Self::If(parts) => parts.iter().collect(),
            Self::For(each) => [&each.over, &each.value]
                .into_iter()
                .chain(&each.key)
                .chain(&each.condition)
                .collect(),
            Self::Get(base, steps) => {
                let indices = steps.iter().filter_map(|step| {
                    if let Accessor::Index(index) = step {
                        Some(index)
                    } else {
                        None
                    }
                });
                [&**base].into_iter().chain(indices).collect()
            }
        }
    }

    pub fn references(&self, name: &str, found: &mut Vec<KeyPath>) {
        let is_the_name =
            |expression: &Self| matches!(expression, Self::Name(written) if written == name);
        match self {
            Self::Get(base, steps) if is_the_name(base) => {
                found.push(steps.iter().map_while(Accessor::key).collect());
                for step in steps {
                    if let Accessor::Index(index) = step {
                        index.references(name, found);
                    }
                }
            }
            _ if is_the_name(self) => found.push(KeyPath::default()),
            _ => {
                for part in self.parts() {
                    part.references(name, found);
                }
            }
        }
    }
}

impl Accessor {
    pub fn key(&self) -> Option<&str> {
        match self {
            Self::Key(key) => Some(key),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_value_of_an_objects_for_may_run_over_several_lines() {
        let lines = |value: &str| {
            let body = parse(
                "a.tf",
                &format!("a = {{\n  for k, v in x :\n  k => {value}\n}}\nb = 1\n"),
            )
            .ok()?;
            Some(
                body.attributes
                    .iter()
                    .map(|attribute| attribute.line)
                    .collect::<Vec<_>>(),
            )
        };
        for value in ["v\n  ? 1\n  : 2", "v ?\n  1 :\n  2", "v\n  && w\n  || z"] {
            assert_eq!(lines(value), Some(vec![1, 7]), "{value}");
        }
        assert!(parse("a.tf", "a = v\n  ? 1\n  : 2\n").is_err());
    }
}

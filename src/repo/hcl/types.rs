//! A variable's type: whether a value fits it, and what Terraform makes of the value.

use std::{collections::BTreeMap, sync::Arc};

use super::{partial::Partial, syntax::Expr};
use crate::model::{key::KeyPath, text::nearest, value::Value};

#[derive(Clone, Debug, Default)]
pub enum Type {
    #[default]
    Any,
    String,
    Number,
    Bool,
    List(Box<Type>),
    Set(Box<Type>),
    Map(Box<Type>),
    Tuple(Vec<Type>),
    Object(BTreeMap<String, ObjectField>),
}

#[derive(Clone, Debug)]
pub struct ObjectField {
    pub kind: Type,
    /// `Some` makes the field optional.
    pub default: Option<Partial>,
}

pub struct TypeError {
    pub path: KeyPath,
    pub message: String,
    pub fix: String,
}

impl Type {
    /// A type expression that is not understood becomes `any`, which accepts every value.
    pub fn new(expression: &Expr, constant: &mut impl FnMut(&Expr) -> Partial) -> Self {
        match expression {
            Expr::Name(name) | Expr::Text(name) => match name.as_str() {
                "string" => Self::String,
                "number" => Self::Number,
                "bool" => Self::Bool,
                "list" => Self::List(Box::default()),
                "map" => Self::Map(Box::default()),
                _ => Self::Any,
            },
            Expr::Call(name, arguments) => match (name.as_str(), arguments.as_slice()) {
                ("list", [item]) => Self::List(Self::new(item, constant).into()),
                ("set", [item]) => Self::Set(Self::new(item, constant).into()),
                ("map", [item]) => Self::Map(Self::new(item, constant).into()),
                ("optional", [kind, ..]) => Self::new(kind, constant),
                ("tuple", [Expr::List(items)]) => {
                    Self::Tuple(items.iter().map(|item| Self::new(item, constant)).collect())
                }
                ("object", [Expr::Object(entries)]) => {
                    let field = |(key, kind): &(Expr, Expr)| {
                        let Expr::Text(key) = key else { return None };
                        let default = match kind {
                            Expr::Call(name, parts) if name == "optional" => {
                                Some(parts.get(1).map_or(Partial::Null, &mut *constant))
                            }
                            _ => None,
                        };
                        Some((
                            key.clone(),
                            ObjectField {
                                kind: Self::new(kind, constant),
                                default,
                            },
                        ))
                    };
                    Self::Object(entries.iter().filter_map(field).collect())
                }
                _ => Self::Any,
            },
            _ => Self::Any,
        }
    }

    /// The value as a module sees it: defaults filled in, scalars and collections converted.
    pub fn convert(&self, value: &Partial) -> Partial {
        value.each(|value| match (self, value) {
            (Self::String, Partial::Number(_) | Partial::Bool(_)) => Partial::Text(value.spelled()),
            (Self::Bool, Partial::Text(_)) => value.truth().map_or(Partial::Unknown, Partial::Bool),
            (Self::Number, Partial::Text(text)) => {
                text.parse().map_or(Partial::Unknown, Partial::Number)
            }
            (Self::List(kind), Partial::List(items) | Partial::Set(items)) => {
                Partial::list(items.iter().map(|item| kind.convert(item)))
            }
            (Self::Set(kind), Partial::List(items) | Partial::Set(items)) => Partial::Set(
                Arc::new(items.iter().map(|item| kind.convert(item)).collect()),
            ),
            (Self::Map(kind), Partial::Map(fields)) => Partial::map(
                fields
                    .iter()
                    .map(|(key, item)| (key.clone(), kind.convert(item))),
            ),
            (Self::Object(fields), Partial::Map(_)) => {
                Partial::map(fields.iter().map(|(key, field)| {
                    let given = value.get(key).each(|given| match (given, &field.default) {
                        (Partial::Failed | Partial::Null, Some(default)) => default.clone(),
                        _ => given.clone(),
                    });
                    (key.as_str(), field.kind.convert(&given))
                }))
            }
            _ => value.clone(),
        })
    }

    pub fn type_errors(&self, value: &Value, path: &KeyPath, found: &mut Vec<TypeError>) {
        let wanted = match (self, value) {
            (Self::Any, _) | (_, Value::Null | Value::Pending(_)) => return,
            (Self::String, Value::Text(_) | Value::Number(_) | Value::Bool(_))
            | (Self::Number, Value::Number(_))
            | (Self::Bool, Value::Bool(_)) => return,
            (Self::Number, Value::Text(text)) if text.parse::<f64>().is_ok() => return,
            (Self::Bool, Value::Text(text)) if ["true", "false", "1", "0"].contains(&&**text) => {
                return;
            }
            (Self::List(kind) | Self::Set(kind), Value::List(items)) => {
                for (position, item) in items.iter().enumerate() {
                    kind.type_errors(item, &path.child(position), found);
                }
                return;
            }
            (Self::Tuple(kinds), Value::List(items)) if kinds.len() == items.len() => {
                for (position, (kind, item)) in kinds.iter().zip(items.iter()).enumerate() {
                    kind.type_errors(item, &path.child(position), found);
                }
                return;
            }
            (Self::Map(kind), Value::Map(_)) => {
                for (key, item) in value.entries() {
                    kind.type_errors(item, &path.child(key), found);
                }
                return;
            }
            (Self::Object(fields), Value::Map(_)) => {
                return object_type_errors(fields, value, path, found);
            }
            (Self::String, _) => "a string".to_owned(),
            (Self::Number, _) => "a number".to_owned(),
            (Self::Bool, _) => "a bool".to_owned(),
            (Self::List(_) | Self::Set(_), _) => "a list".to_owned(),
            (Self::Tuple(kinds), _) => format!("a list of {}", kinds.len()),
            (Self::Map(_) | Self::Object(_), _) => "a map".to_owned(),
        };
        let message = format!("is {}, where {wanted} is needed", value.kind());
        found.push(TypeError {
            path: path.clone(),
            message,
            fix: format!("make it {wanted}, or change the variable's type"),
        });
    }

    /// The parts of `value` that a root can see through the static `paths`.
    pub fn project<'t>(&'t self, value: &Value, paths: &[&[String]]) -> Value {
        let is_whole = paths.iter().any(|path| path.is_empty());
        let kept = |type_of_key: &dyn Fn(&str) -> Option<&'t Type>| {
            value.filter_map(&|key, item| {
                let below: Vec<&[String]> = if is_whole {
                    vec![&[]]
                } else {
                    paths
                        .iter()
                        .filter(|path| path[0] == key)
                        .map(|path| &path[1..])
                        .collect()
                };
                if below.is_empty() {
                    return None;
                }
                let kind = type_of_key(key)?;
                let part = kind.project(item, &below);
                // In an untyped value, `a.b` fails alike whether `a` is absent or merely lacks `b`.
                let hollow = matches!(self, Self::Any)
                    && matches!(&part, Value::Map(entries) if entries.is_empty())
                    && below.iter().all(|path| !path.is_empty());
                (!hollow).then_some(part)
            })
        };
        match (self, value) {
            // Terraform drops the attributes that an object type does not name.
            (Self::Object(fields), Value::Map(_)) => {
                kept(&|key| fields.get(key).map(|field| &field.kind))
            }
            (Self::Any, Value::Map(_)) if !is_whole => kept(&|_| Some(self)),
            // In `map(any)`, each element affects the type of the others, so such a map is kept whole.
            (Self::Map(kind), Value::Map(_)) if !kind.has_any() => kept(&|_| Some(kind)),
            _ => value.clone(),
        }
    }

    fn has_any(&self) -> bool {
        match self {
            Self::Any => true,
            Self::String | Self::Number | Self::Bool => false,
            Self::List(kind) | Self::Set(kind) | Self::Map(kind) => kind.has_any(),
            Self::Tuple(kinds) => kinds.iter().any(Self::has_any),
            Self::Object(fields) => fields.values().any(|field| field.kind.has_any()),
        }
    }
}

fn object_type_errors(
    fields: &BTreeMap<String, ObjectField>,
    value: &Value,
    path: &KeyPath,
    found: &mut Vec<TypeError>,
) {
    let mut unset: Vec<&str> = fields
        .keys()
        .map(String::as_str)
        .filter(|key| value.get(key).is_none())
        .collect();
    for (key, item) in value.entries() {
        if let Some(field) = fields.get(key) {
            field.kind.type_errors(item, &path.child(key), found);
        } else if let Some(meant) = nearest(key, unset.iter().copied()) {
            // Other extra attributes are fine: one doc serves several roots.
            unset.retain(|key| *key != meant);
            let message = "is not in the variable's type, so Terraform would drop it".to_owned();
            found.push(TypeError {
                path: path.child(key),
                message,
                fix: format!("did you mean `{meant}`?"),
            });
        }
    }
    for key in unset.into_iter().filter(|key| {
        fields
            .get(*key)
            .is_some_and(|field| field.default.is_none())
    }) {
        let fix = "set it, or make it `optional()` in the variable's type".to_owned();
        found.push(TypeError {
            path: path.child(key),
            message: "is required and not set".into(),
            fix,
        });
    }
}

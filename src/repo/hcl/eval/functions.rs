//! The operators and functions that paths are commonly built with. Any other function gives an unknown value.

use std::sync::Arc;

use itertools::Itertools;

use crate::{
    model::value::Value,
    repo::{
        config::yaml,
        hcl::{
            partial::{
                Fields, HOLE,
                Partial::{self, Bool, Failed, List, Map, Null, Number, Set, Text, Unknown},
            },
            reader::Reader,
        },
    },
};

pub fn call(reader: &Reader<'_>, function: &str, arguments: &[Partial]) -> Partial {
    match (function, arguments) {
        ("try", _) => first(arguments, |choice| *choice == Failed),
        ("coalesce", _) => first(arguments, |choice| {
            *choice == Null || choice.exact() == Some("")
        }),
        ("lookup", [map, key, default @ ..]) => {
            let found = key.each(|key| map.get(&key.spelled()));
            first(&[&[found], default].concat(), |choice| *choice == Failed)
        }
        ("can", _) => Unknown,
        ("&&" | "||", [left, right]) => match (left.truth(), right.truth(), function == "||") {
            (Some(one), _, decides) | (_, Some(one), decides) if one == decides => Bool(decides),
            (Some(_), Some(other), _) => Bool(other),
            _ => Unknown,
        },
        _ => Partial::combine(arguments, |chosen| {
            call_with_chosen(reader, function, chosen)
        }),
    }
}

/// Calls `function` with one choice of each argument.
fn call_with_chosen(reader: &Reader<'_>, function: &str, chosen: &[Partial]) -> Partial {
    let size = |argument: &Partial| match argument {
        List(items) | Set(items) => items.len(),
        Map(fields) => fields.len(),
        other => other.spelled().len(),
    };
    let is_affordable = reader.spend(1 + chosen.iter().map(size).sum::<usize>() / 16);
    if is_affordable {
        let result = scalar(function, chosen)
            .or_else(|| text(function, chosen))
            .or_else(|| collection(reader, function, chosen));
        if let Some(result) = result {
            return result;
        }
    }
    if may_pass_paths_on(function) {
        for argument in chosen {
            reader.remember_paths(argument);
        }
    }
    Unknown
}

/// Whether the result may contain a path from the arguments. False for functions that give a number, a bool or an
/// encoding.
fn may_pass_paths_on(function: &str) -> bool {
    let is_operator = !function.starts_with(char::is_alphabetic);
    let is_encoding = function.ends_with("encode") || function.starts_with("sha");
    !is_operator
        && !is_encoding
        && ![
            "length", "contains", "alltrue", "anytrue", "basename", "md5",
        ]
        .contains(&function)
}

/// For `try` and `coalesce`: the first argument that is not `passed_over`, or each that may turn out to be the first.
fn first(arguments: &[Partial], passed_over: impl Fn(&Partial) -> bool) -> Partial {
    let mut possible = Vec::new();
    for argument in arguments {
        possible.extend(
            argument
                .choices()
                .iter()
                .filter(|choice| !passed_over(choice))
                .cloned(),
        );
        let doubtful = |choice: &Partial| {
            passed_over(choice)
                || *choice == Unknown
                || matches!(choice, Text(text) if text.contains(HOLE))
        };
        if !argument.choices().iter().any(doubtful) {
            break;
        }
    }
    Partial::one_of(possible)
}

fn is_certain(value: &Partial) -> bool {
    matches!(value, Null | Bool(_) | Number(_)) || value.exact().is_some()
}

fn scalar(function: &str, arguments: &[Partial]) -> Option<Partial> {
    Some(match (function, arguments) {
        ("..." | "sensitive" | "nonsensitive" | "tomap" | "pathexpand", [value]) => value.clone(),
        ("!", [value]) => Bool(!value.truth()?),
        ("==" | "!=", [left, right]) if is_certain(left) && is_certain(right) => {
            Bool((left == right) == (function == "=="))
        }
        (
            "==" | "!=",
            [Null, Text(_) | List(_) | Set(_) | Map(_)]
            | [Text(_) | List(_) | Set(_) | Map(_), Null],
        ) => Bool(function == "!="),
        ("negate", [Number(number)]) => Number(-number),
        ("+", [Number(left), Number(right)]) => Number(left + right),
        ("-", [Number(left), Number(right)]) => Number(left - right),
        (">", [Number(left), Number(right)]) => Bool(left > right),
        ("<", [Number(left), Number(right)]) => Bool(left < right),
        _ => return None,
    })
}

fn text(function: &str, arguments: &[Partial]) -> Option<Partial> {
    let subject = arguments.first()?;
    let whole = subject.spelled();
    let text = match (function, &arguments[1..]) {
        ("tostring", []) if *subject != Null => whole.to_string(),
        ("lower", []) => whole.to_lowercase(),
        ("upper", []) => whole.to_uppercase(),
        ("trimspace", []) => whole.trim().to_owned(),
        ("chomp", []) => whole.trim_end_matches(['\r', '\n']).to_owned(),
        ("trimprefix", [prefix]) => whole
            .strip_prefix(prefix.exact()?)
            .unwrap_or(&whole)
            .to_owned(),
        ("trimsuffix", [suffix]) => whole
            .strip_suffix(suffix.exact()?)
            .unwrap_or(&whole)
            .to_owned(),
        ("basename", []) => subject
            .exact()?
            .trim_end_matches('/')
            .rsplit('/')
            .next()?
            .to_owned(),
        ("dirname", []) => match whole.rsplit_once('/') {
            Some((folder, name)) if name.contains(HOLE) => format!("{folder}/{HOLE}"),
            Some((folder, _)) => folder.to_owned(),
            None => subject.exact().map(|_| ".".to_owned())?,
        },
        ("replace", [old, new]) => match old
            .exact()?
            .strip_prefix('/')
            .and_then(|rest| rest.strip_suffix('/'))
        {
            Some(pattern) => regex::Regex::new(pattern)
                .ok()?
                .replace_all(subject.exact()?, short(new)?)
                .into_owned(),
            None => whole.replace(old.exact()?, short(new)?),
        },
        ("format", values) => format(subject.exact()?, values)?,
        ("join", [items]) => items.items()?.iter().map(Partial::spelled).join(&whole),
        ("split", [text]) => {
            return Some(Partial::list(
                text.exact()?.split(subject.exact()?).map(Partial::text),
            ));
        }
        ("startswith", [prefix]) => {
            return Some(Bool(subject.exact()?.starts_with(prefix.exact()?)));
        }
        ("endswith", [suffix]) => return Some(Bool(subject.exact()?.ends_with(suffix.exact()?))),
        ("regex", [text]) => return regex(subject.exact()?, text.exact()?),
        ("yamldecode" | "jsondecode", []) => {
            return Some((&Value::from(&yaml::parse("", subject.exact()?).ok()?)).into());
        }
        _ => return None,
    };
    Some(Partial::text(text))
}

/// The text, if it is short enough that `replace` cannot produce a huge result with it.
fn short(text: &Partial) -> Option<&str> {
    match text {
        Text(text) if text.len() <= 256 => Some(text),
        _ => None,
    }
}

fn format(pattern: &str, values: &[Partial]) -> Option<String> {
    let mut values = values.iter();
    let mut result = String::new();
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('%') {
        result.push_str(before);
        let (verb, after) =
            after.split_at(after.find(|c: char| c.is_ascii_alphabetic() || c == '%')? + 1);
        match verb {
            "%" => result.push('%'),
            "s" | "v" | "d" => result.push_str(&values.next()?.spelled()),
            _ if verb.contains('[') => return Some(format!("{result}{HOLE}")),
            _ => {
                if values.next().is_some() {
                    result.push(HOLE);
                }
            }
        }
        rest = after;
    }
    Some(result + rest)
}

fn regex(pattern: &str, text: &str) -> Option<Partial> {
    let regex = regex::Regex::new(pattern).ok()?;
    let Some(found) = regex.captures(text) else {
        return Some(Failed);
    };
    let part =
        |part: Option<regex::Match<'_>>| part.map_or(Null, |part| Partial::text(part.as_str()));
    if found.len() == 1 {
        return Some(part(found.get(0)));
    }
    let names = regex.capture_names().flatten().collect_vec();
    if names.is_empty() {
        Some(Partial::list(found.iter().skip(1).map(part)))
    } else {
        Some(Partial::map(
            names.into_iter().map(|name| (name, part(found.name(name)))),
        ))
    }
}

fn collection(reader: &Reader<'_>, function: &str, arguments: &[Partial]) -> Option<Partial> {
    let named = |fields: &Fields| !fields.keys().any(|key| key.contains(HOLE));
    Some(match (function, arguments) {
        ("merge", _) => merge(arguments),
        ("concat" | "setunion", _) => {
            let items = Arc::new(
                arguments
                    .iter()
                    .map(Partial::items)
                    .collect::<Option<Vec<_>>>()?
                    .concat(),
            );
            if function == "concat" {
                List(items)
            } else {
                Set(items)
            }
        }
        ("toset", [List(items) | Set(items)]) => Set(items.clone()),
        ("tolist", [List(items)]) => List(items.clone()),
        ("tolist" | "sort" | "distinct" | "compact", [List(items) | Set(items)]) => {
            let texts = items
                .iter()
                .map(Partial::exact)
                .collect::<Option<Vec<_>>>()?
                .into_iter();
            match function {
                "distinct" => Partial::list(texts.unique().map(Partial::text)),
                "compact" => {
                    Partial::list(texts.filter(|text| !text.is_empty()).map(Partial::text))
                }
                _ => Partial::list(texts.sorted().map(Partial::text)),
            }
        }
        ("reverse", [List(items)]) => Partial::list(items.iter().rev().cloned()),
        ("flatten", [items]) => {
            let mut flat = Vec::new();
            flatten(reader, items, &mut flat)?;
            Partial::list(flat)
        }
        ("keys", [Map(fields)]) if named(fields) => Partial::list(fields.keys().cloned().map(Text)),
        ("values", [Map(fields)]) if named(fields) => Partial::list(fields.values().cloned()),
        ("length", [List(items)]) => Number(items.len() as f64),
        ("element", [List(items), Number(position)]) => items
            .get(position.rem_euclid(items.len() as f64) as usize)?
            .clone(),
        ("element", [items, _]) => items.get(&HOLE.to_string()),
        ("slice", [List(items), Number(from), Number(to)]) => {
            Partial::list(items.get(*from as usize..*to as usize)?.to_vec())
        }
        ("contains", [List(items) | Set(items), item])
            if is_certain(item) && items.iter().all(is_certain) =>
        {
            Bool(items.contains(item))
        }
        _ => return None,
    })
}

fn merge(maps: &[Partial]) -> Partial {
    let mut merged = Fields::new();
    for (position, map) in maps.iter().enumerate() {
        let unknown = Fields::from([(HOLE.to_string().into(), Unknown)]);
        let fields = match map {
            Map(fields) => fields,
            Null => continue,
            _ => &unknown,
        };
        // A key that is not known may override any earlier key.
        let unnamed = fields
            .iter()
            .filter(|(key, _)| key.contains(HOLE))
            .map(|(_, value)| value.clone())
            .collect_vec();
        if !unnamed.is_empty() {
            let any = Partial::one_of(unnamed);
            for value in merged.values_mut() {
                *value = Partial::one_of([value.clone(), any.clone()]);
            }
            merged.insert(format!("{HOLE}{position}").into(), any);
        }
        merged.extend(
            fields
                .iter()
                .filter(|(key, _)| !key.contains(HOLE))
                .map(|(key, value)| (key.clone(), value.clone())),
        );
    }
    Map(Arc::new(merged))
}

/// Adds the innermost items of `value` to `flat`. `None` if the items cannot be listed.
fn flatten(reader: &Reader<'_>, value: &Partial, flat: &mut Vec<Partial>) -> Option<()> {
    reader.nested(|| {
        if let Some(items) = value.items() {
            for item in items {
                flatten(reader, item, flat)?;
            }
        } else if value
            .choices()
            .iter()
            .any(|choice| matches!(choice, Unknown | List(_) | Set(_)))
        {
            return None;
        } else {
            flat.push(value.clone());
        }
        Some(())
    })
}

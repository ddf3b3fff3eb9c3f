//! What only YAML's event stream shows: where a key is, how deep a file nests, and how it was spelled.
//! serde_yaml keeps none of this.

use std::collections::HashMap;

use saphyr_parser::{Event, Parser, ScalarStyle};

use crate::model::digest::{Digest, Hasher};

fn events(text: &str) -> impl Iterator<Item = (Event<'_>, usize)> {
    Parser::new_from_str(text)
        .map_while(Result::ok)
        .map(|(event, span)| (event, span.start.line()))
}

/// The line at which `[` and `{` nest past `most`. serde_yaml needs quadratic time to find that out.
pub fn too_deep(text: &str, most: usize) -> Option<usize> {
    // A text with few brackets need not be parsed.
    text.matches(['[', '{']).nth(most)?;
    let mut depth = 0usize;
    for step in Parser::new_from_str(text) {
        match step {
            Ok((Event::MappingStart(..) | Event::SequenceStart(..), span)) if depth > most => {
                return Some(span.start.line());
            }
            Ok((Event::MappingStart(..) | Event::SequenceStart(..), _)) => depth += 1,
            Ok((Event::MappingEnd | Event::SequenceEnd, _)) => depth = depth.saturating_sub(1),
            Ok(_) => {}
            Err(error) if error.info().contains("recursion limit") => {
                return Some(error.marker().line());
            }
            Err(_) => return None,
        }
    }
    None
}

/// The line of an unquoted `key: value` whose space is a no-break one, as text pasted from a web page
/// has. YAML reads the key and the value as one text, without complaint.
pub fn no_break_space(text: &str) -> Option<usize> {
    const PASTED: &str = ":\u{a0}";
    if !text.contains(PASTED) {
        return None;
    }
    let is_pasted = |event: &Event<'_>| matches!(event, Event::Scalar(text, ScalarStyle::Plain, ..) if text.contains(PASTED));
    events(text)
        .find(|(event, _)| is_pasted(event))
        .map(|(_, line)| line)
}

/// The line of `path`, or of as much of `path` as the file has.
pub fn line_of(text: &str, path: &[String]) -> Option<usize> {
    enum Collection {
        /// `key` is set between a key and its value.
        Map {
            key: Option<String>,
        },
        List {
            next_index: usize,
        },
    }
    let mut open: Vec<Collection> = Vec::new();
    let mut current_path: Vec<String> = Vec::new();
    let mut deepest_match = 0;
    let mut best_line = None;
    let mut consider = |parent: &[String], key: &str, line| {
        let depth = parent.len() + 1;
        let is_on_path =
            path.starts_with(parent) && path.get(parent.len()).is_some_and(|wanted| wanted == key);
        if is_on_path && depth > deepest_match {
            deepest_match = depth;
            best_line = Some(line);
        }
    };
    for (event, line) in events(text) {
        match event {
            Event::MappingEnd | Event::SequenceEnd => {
                open.pop();
                current_path.pop();
            }
            Event::Scalar(..)
            | Event::Alias(_)
            | Event::MappingStart(..)
            | Event::SequenceStart(..) => {
                let name = match open.last_mut() {
                    Some(Collection::Map { key: key @ None }) => {
                        let name = if let Event::Scalar(name, ..) = &event {
                            name.to_string()
                        } else {
                            String::new()
                        };
                        consider(&current_path, &name, line);
                        *key = Some(name);
                        Some(String::new())
                    }
                    Some(Collection::Map { key }) => key.take(),
                    Some(Collection::List { next_index }) => {
                        let name = next_index.to_string();
                        consider(&current_path, &name, line);
                        *next_index += 1;
                        Some(name)
                    }
                    None => None,
                };
                match event {
                    Event::MappingStart(..) => open.push(Collection::Map { key: None }),
                    Event::SequenceStart(..) => open.push(Collection::List { next_index: 0 }),
                    _ => continue,
                }
                if let Some(name) = name {
                    current_path.push(name);
                }
            }
            _ => {}
        }
    }
    best_line
}

/// A hash of a file's data that ignores comments, layout, key order and needless quotes. It holds for YAML 1.1 and 1.2:
/// `no` and `"no"` differ, as Terraform's `yamldecode` reads the first as a bool. `None` if the file cannot be parsed
/// or uses tags.
pub fn meaning(text: &str) -> Option<Digest> {
    // Each collection that has not ended yet, with its anchor and the hashes of its items. The first holds documents.
    let mut open: Vec<(usize, Vec<Digest>)> = vec![(0, Vec::new())];
    let mut anchors = HashMap::new();
    let mut has_merge_key = false;
    for step in Parser::new_from_str(text) {
        let mut hasher = Hasher::default();
        let (anchor, digest) = match step.ok()?.0 {
            Event::MappingStart(anchor, None) | Event::SequenceStart(anchor, None) => {
                open.push((anchor, Vec::new()));
                continue;
            }
            Event::MappingStart(..) | Event::SequenceStart(..) | Event::Scalar(.., Some(_)) => {
                return None;
            }
            Event::Scalar(text, style, anchor, None) => {
                has_merge_key |= text == "<<";
                let typed = style == ScalarStyle::Plain && !is_always_text(&text);
                (
                    anchor,
                    hasher
                        .add(if typed { "plain" } else { "text" })
                        .add(&*text)
                        .finish(),
                )
            }
            Event::Alias(anchor) => (0, *anchors.get(&anchor)?),
            Event::SequenceEnd => {
                let (anchor, items) = open.pop()?;
                (anchor, finish_with(hasher.add("list"), &items))
            }
            Event::MappingEnd => {
                let (anchor, items) = open.pop()?;
                let mut pairs: Vec<&[Digest]> = items.chunks(2).collect();
                // YAML parsers disagree on whether key order matters next to a merge key (`<<`), so order is then kept.
                // The sort is stable, so duplicate keys keep their order.
                if !has_merge_key {
                    pairs.sort_by_key(|pair| pair.first());
                }
                (anchor, finish_with(hasher.add("map"), &pairs.concat()))
            }
            _ => continue,
        };
        anchors.insert(anchor, digest);
        open.last_mut()?.1.push(digest);
    }
    let (_, documents) = open.pop()?;
    Some(finish_with(&mut Hasher::default(), &documents))
}

fn finish_with(hasher: &mut Hasher, items: &[Digest]) -> Digest {
    for item in items {
        hasher.add(item);
    }
    hasher.finish()
}

/// Whether an unquoted scalar is a string under YAML 1.1 and 1.2 alike.
fn is_always_text(plain: &str) -> bool {
    let keywords = [
        "y", "n", "yes", "no", "on", "off", "true", "false", "null", "~", "<<", "=", ".inf",
        "-.inf", "+.inf", ".nan",
    ];
    let numeric = plain.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c))
        && plain
            .chars()
            .all(|c| c.is_ascii_hexdigit() || "+-._:, xXoOtTzZ".contains(c))
        && plain.matches('.').count() < 2
        && plain.matches('-').count() < 4;
    !(plain.is_empty()
        || numeric
        || keywords
            .iter()
            .any(|keyword| plain.eq_ignore_ascii_case(keyword)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::key::KeyPath;

    #[test]
    fn a_key_is_found_through_lists_or_as_far_as_it_goes() {
        let text = "a:\n  b: 1\nlist:\n  - x: 1\n  - y: {z: 1}\n    b: 2\n";
        let line = |path| line_of(text, &KeyPath::dotted(path));
        assert_eq!(
            [line("a.b"), line("list.1.b"), line("a.absent"), line("b")],
            [Some(2), Some(6), Some(1), None]
        );
    }

    #[test]
    fn spelling_has_no_meaning_unless_a_reader_could_see_it() {
        assert_eq!(
            meaning("a: x\nb: [10.0.0.0/20]\n"),
            meaning("# note\nb:\n  - '10.0.0.0/20'\n\"a\": \"x\"\n")
        );
        for (one, other) in [
            ("a: no", "a: 'no'"),
            ("a: 1", "a: '1'"),
            ("[a, b]", "[b, a]"),
            ("a: b", "b: a"),
        ] {
            assert_ne!(meaning(one), meaning(other));
        }
    }
}

//! The only reader of YAML: version 1.2 with merge keys, no duplicate keys, and bounded work.

use std::{cell::Cell, fmt};

use serde::de::{self, DeserializeSeed, EnumAccess, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Number, Value as Json};

use super::outline;
use crate::model::problem::{Place, Problem};

pub const MAX_DEPTH: usize = 64;
/// Limits on a file's size once its aliases are expanded.
const MAX_VALUES: usize = 500_000;
const MAX_TEXT_BYTES: usize = 16 << 20;

/// Reads one document, keeping the order of keys. An empty file is `null`.
pub fn parse(file: &str, text: &str) -> Result<Json, Problem> {
    if let Some(line) = outline::too_deep(text, MAX_DEPTH) {
        return Err(Place::line(file, line).error(too_deep(), "flatten the structure"));
    }
    if let Some(line) = outline::no_break_space(text) {
        return Err(Place::line(file, line).error(
            "a no-break space follows the colon",
            "type an ordinary space, or quote the text",
        ));
    }
    let budget = Budget::default();
    let mut content = Json::Null;
    for document in serde_yaml::Deserializer::from_str(text) {
        let value = Node {
            budget: &budget,
            depth: 0,
        }
        .deserialize(document)
        .map_err(|error| {
            let place = Place {
                line: error.location().map(|at| at.line()),
                ..Place::file(file)
            };
            let message = error.to_string();
            let usual = if message.starts_with("repetition limit") {
                ALIAS_FIX
            } else {
                SYNTAX_FIX
            };
            place.error(message, budget.fix.get().unwrap_or(usual))
        })?;
        match (&content, value) {
            (_, Json::Null) => {}
            (Json::Null, value) => content = value,
            _ => {
                return Err(Place::file(file).error(
                    "holds more than one YAML document",
                    "remove the `---` between them",
                ));
            }
        }
    }
    if text.contains(char::REPLACEMENT_CHARACTER)
        && content.to_string().contains(char::REPLACEMENT_CHARACTER)
    {
        let is_damaged = |line: &str| {
            line.split('#')
                .next()
                .unwrap_or(line)
                .contains(char::REPLACEMENT_CHARACTER)
        };
        let place = Place {
            line: text.lines().position(is_damaged).map(|before| before + 1),
            ..Place::file(file)
        };
        return Err(place.error(
            "a value is not UTF-8 text",
            "save the file as UTF-8, and type that value again",
        ));
    }
    Ok(content)
}

const ALIAS_FIX: &str = "use fewer aliases, or split the file";
const SYNTAX_FIX: &str =
    "mend the YAML there: indent with spaces, and quote text that starts with `{{` or holds `: `";

fn too_deep() -> String {
    format!("nested deeper than the limit of {MAX_DEPTH} levels")
}

#[derive(Default)]
struct Budget {
    values: Cell<usize>,
    bytes: Cell<usize>,
    /// The fix for the current error, kept here since serde's errors carry only a message.
    fix: Cell<Option<&'static str>>,
}

#[derive(Clone, Copy)]
struct Node<'a> {
    budget: &'a Budget,
    depth: usize,
}

impl Node<'_> {
    fn refuse<T, E: de::Error>(
        self,
        message: impl fmt::Display,
        fix: &'static str,
    ) -> Result<T, E> {
        self.budget.fix.set(Some(fix));
        Err(E::custom(message))
    }

    fn spend<E: de::Error>(self, bytes: usize) -> Result<(), E> {
        let budget = self.budget;
        budget.values.set(budget.values.get() + 1);
        budget.bytes.set(budget.bytes.get() + bytes);
        if budget.values.get() > MAX_VALUES || budget.bytes.get() > MAX_TEXT_BYTES {
            let limit = format!(
                "expands past the limit of {MAX_VALUES} values or {} MiB",
                MAX_TEXT_BYTES >> 20
            );
            return self.refuse(limit, ALIAS_FIX);
        }
        if self.depth > MAX_DEPTH {
            return self.refuse(too_deep(), "flatten the structure");
        }
        Ok(())
    }

    fn inner(self) -> Self {
        Self {
            depth: self.depth + 1,
            ..self
        }
    }
}

impl<'de> DeserializeSeed<'de> for Node<'_> {
    type Value = Json;

    fn deserialize<D: de::Deserializer<'de>>(self, from: D) -> Result<Json, D::Error> {
        self.spend(0)?;
        from.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, value: $type) -> Result<Json, E> {
            Ok(value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for Node<'_> {
    type Value = Json;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_i128: i128, visit_u128: u128);

    fn visit_unit<E>(self) -> Result<Json, E> {
        Ok(Json::Null)
    }

    fn visit_none<E>(self) -> Result<Json, E> {
        Ok(Json::Null)
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Json, E> {
        match Number::from_f64(value) {
            Some(number) => Ok(number.into()),
            None => self.refuse(
                format!("{value} is not a number that Terraform accepts"),
                "quote it, or use a finite number",
            ),
        }
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Json, E> {
        self.spend(text.len())?;
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Json, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self.inner()).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Json, A::Error> {
        let mut map = Map::new();
        while let Some(key) = entries.next_key_seed(Key {
            node: self,
            taken: &map,
        })? {
            map.insert(key, entries.next_value_seed(self.inner())?);
        }
        let sources = match map.shift_remove("<<") {
            None => Vec::new(),
            Some(Json::Array(sources)) => sources,
            Some(source) => vec![source],
        };
        for source in sources {
            let Json::Object(source) = source else {
                return self.refuse(
                    "`<<` merges maps only",
                    "give it an alias of a map, or a list of them",
                );
            };
            for (key, value) in source {
                map.entry(key).or_insert(value);
            }
        }
        Ok(map.into())
    }

    fn visit_enum<A: EnumAccess<'de>>(self, tagged: A) -> Result<Json, A::Error> {
        let (tag, _) = tagged.variant::<String>()?;
        self.refuse(
            format!("the tag `!{tag}` has no meaning here"),
            "remove the tag, or quote the value",
        )
    }
}

/// Keys are read as written, so `1.30:` stays `1.30`.
struct Key<'a> {
    node: Node<'a>,
    taken: &'a Map<String, Json>,
}

impl<'de> DeserializeSeed<'de> for Key<'_> {
    type Value = String;

    fn deserialize<D: de::Deserializer<'de>>(self, from: D) -> Result<String, D::Error> {
        from.deserialize_str(self)
    }
}

impl Visitor<'_> for Key<'_> {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a plain key")
    }

    fn visit_str<E: de::Error>(self, key: &str) -> Result<String, E> {
        self.node.spend(key.len())?;
        if self.taken.contains_key(key) {
            return self
                .node
                .refuse(format!("duplicate key `{key}`"), "keep one of the two");
        }
        Ok(key.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn scalars_follow_yaml_1_2() {
        let read = parse(
            "f",
            "a: no\nb: 012345678901\nc: 2026-01-31\n1.30: 0x10\ne: ~",
        )
        .unwrap();
        assert_eq!(
            read,
            json!({"a": "no", "b": "012345678901", "c": "2026-01-31", "1.30": 16, "e": null})
        );
    }

    #[test]
    fn merge_keys_chain_and_written_keys_win() {
        let read = parse(
            "f",
            "a: &a {x: 1, y: 1}\nb: &b {<<: *a, y: 2}\nc: {z: 3, <<: [*b, {x: 9}]}",
        )
        .unwrap();
        assert_eq!(read["c"], json!({"x": 1, "y": 2, "z": 3}));
    }

    #[test]
    fn empty_documents_are_nothing() {
        for text in ["", "# note\r\n", "---\n", "---\n...\n"] {
            assert_eq!(parse("f", text).unwrap(), Json::Null);
        }
        assert_eq!(parse("f", "---\na: 1\n---\n").unwrap(), json!({"a": 1}));
    }

    #[test]
    fn a_no_break_space_after_a_key_is_refused_unless_quoted() {
        assert_eq!(
            parse("f", "a:\n  b:\u{a0}1\n").unwrap_err().place.line,
            Some(2)
        );
        assert_eq!(
            parse("f", "a: 'b:\u{a0}1'").unwrap(),
            json!({"a": "b:\u{a0}1"})
        );
    }

    #[test]
    fn a_duplicate_key_is_refused_at_its_line() {
        let problem = parse("f", "a:\n  b: 1\n  b: 2\n").unwrap_err();
        assert_eq!(problem.place.line, Some(3));
        assert!(problem.message.contains("duplicate key `b`"), "{problem}");
    }
}

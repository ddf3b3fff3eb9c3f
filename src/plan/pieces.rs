//! A change to one attribute, cut up as a reviewer sees it: into lines, and members of sets.
//!
//! Two pull requests that edit one Helm release leave a value that neither review has. Each of its pieces is in one of them.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value as Json;

use crate::model::{
    digest::{Digest, Hasher},
    value::Value,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Pieces {
    One(Digest),
    All(Vec<Pieces>),
    /// Ways to cut up the same change. A plan does not say whether a list is a set.
    AnyOf(Vec<Pieces>),
}

impl Pieces {
    /// For two values that differ. `place` stands for the attribute.
    pub fn between(place: Digest, before: &Json, after: &Json) -> Self {
        match (before, after) {
            (Json::Object(_), Json::Object(_)) => of_maps(place, before, after),
            (Json::Array(old), Json::Array(new)) => of_lists(place, old, new),
            (Json::Null, Json::Array(new)) if !new.is_empty() => of_lists(place, &[], new),
            (Json::Null, Json::Object(new)) if !new.is_empty() => of_maps(place, before, after),
            (Json::String(old), Json::String(new)) => match (as_json(old), as_json(new)) {
                (Some(old), Some(new)) => Self::between(inside(place, "(json)"), &old, &new),
                _ if old.contains('\n') || new.contains('\n') => of_lines(place, old, new),
                _ => whole(place, after),
            },
            _ => whole(place, after),
        }
    }

    pub fn digests(&self) -> Vec<Digest> {
        match self {
            Self::One(digest) => vec![*digest],
            Self::All(parts) | Self::AnyOf(parts) => parts.iter().flat_map(Self::digests).collect(),
        }
    }

    pub fn are_all(&self, is_reviewed: &dyn Fn(Digest) -> bool) -> bool {
        match self {
            Self::One(digest) => is_reviewed(*digest),
            Self::All(parts) => parts.iter().all(|part| part.are_all(is_reviewed)),
            Self::AnyOf(ways) => ways.iter().any(|way| way.are_all(is_reviewed)),
        }
    }
}

fn inside(place: Digest, step: impl AsRef<[u8]>) -> Digest {
    Hasher::default().add(place).add(step).finish()
}

fn piece(place: Digest, sign: &str, content: Digest) -> Pieces {
    Pieces::One(inside(inside(place, sign), content))
}

fn whole(place: Digest, value: &Json) -> Pieces {
    piece(place, "=", Value::from(value).digest())
}

fn as_json(text: &str) -> Option<Json> {
    if text.trim_start().starts_with(['{', '[']) {
        serde_json::from_str(text).ok()
    } else {
        None
    }
}

fn of_maps(place: Digest, before: &Json, after: &Json) -> Pieces {
    let maps = [before, after].into_iter().filter_map(Json::as_object);
    let keys: BTreeSet<&String> = maps.flat_map(|entries| entries.keys()).collect();
    let changed = keys
        .into_iter()
        .filter(|key| before.get(key) != after.get(key));
    let of_entry = |key: &String| match after.get(key) {
        Some(new) => Pieces::between(inside(place, key), &before[key], new),
        None => piece(place, "-", Digest::of(key)),
    };
    Pieces::All(changed.map(of_entry).collect())
}

fn of_lists(place: Digest, old: &[Json], new: &[Json]) -> Pieces {
    let mut ways = vec![of_members(place, &members(old), &members(new), |_| false)];
    if old.len() == new.len() {
        let changed = (0..new.len()).filter(|position| old[*position] != new[*position]);
        let in_place = |position: usize| {
            Pieces::between(
                inside(place, position.to_string()),
                &old[position],
                &new[position],
            )
        };
        ways.push(Pieces::All(changed.map(in_place).collect()));
    }
    Pieces::AnyOf(ways)
}

/// Equal items are told apart by how many come before them.
fn members(items: &[Json]) -> Vec<Digest> {
    let mut counts: HashMap<Digest, usize> = HashMap::new();
    let mut digests = Vec::new();
    for item in items {
        let digest = Value::from(item).digest();
        let count = counts.entry(digest).or_default();
        *count += 1;
        digests.push(inside(digest, count.to_string()));
    }
    digests
}

/// What a member that `is_overwritten` was does not matter, as for any old value.
fn of_members(
    place: Digest,
    old: &[Digest],
    new: &[Digest],
    is_overwritten: impl Fn(Digest) -> bool,
) -> Pieces {
    let (kept_in_old, removed) = split_by_presence(old, new);
    let (kept_in_new, added) = split_by_presence(new, old);
    let removed = removed
        .into_iter()
        .filter(|member| !is_overwritten(*member));
    let mut pieces: Vec<Pieces> = removed.map(|member| piece(place, "-", member)).collect();
    pieces.extend(added.into_iter().map(|member| piece(place, "+", member)));
    if kept_in_old != kept_in_new || pieces.is_empty() {
        pieces.push(piece(place, "order", new.iter().fold(place, inside)));
    }
    Pieces::All(pieces)
}

/// Those of `members` that `others` has too, and the rest.
fn split_by_presence(members: &[Digest], others: &[Digest]) -> (Vec<Digest>, Vec<Digest>) {
    let others: BTreeSet<&Digest> = others.iter().collect();
    members.iter().partition(|member| others.contains(member))
}

fn of_lines(place: Digest, old: &str, new: &str) -> Pieces {
    let old = lines(old);
    let new = lines(new);
    let digests =
        |lines: &[PlacedLine]| -> Vec<Digest> { lines.iter().map(|line| line.digest).collect() };
    let old_keys: HashMap<Digest, Option<Digest>> =
        old.iter().map(|line| (line.digest, line.key)).collect();
    let added = new
        .iter()
        .filter(|line| !old_keys.contains_key(&line.digest));
    let added_keys: BTreeSet<Digest> = added.filter_map(|line| line.key).collect();
    let is_overwritten = |line| old_keys[&line].is_some_and(|key| added_keys.contains(&key));
    of_members(place, &digests(&old), &digests(&new), is_overwritten)
}

/// `tag: v2` is another line under `web:` than under `worker:`.
struct PlacedLine {
    /// Of the line, the lines that it is indented under, and how many equal ones come before it.
    digest: Digest,
    /// As `digest`, for the part before `:` or `=`. `None` for a line that sets no key, or is an item of a list.
    key: Option<Digest>,
}

fn lines(text: &str) -> Vec<PlacedLine> {
    let mut headings: Vec<(usize, Digest)> = Vec::new();
    let mut counts: HashMap<Digest, usize> = HashMap::new();
    let mut placed = Vec::new();
    for line in text.split('\n') {
        let content = line.trim_start();
        let indent = line.len() - content.len();
        let above = if content.is_empty() {
            // An empty line belongs to nothing, or it would change with the line before it.
            Digest::default()
        } else {
            headings.retain(|(outer, _)| *outer < indent);
            headings
                .last()
                .map_or(Digest::default(), |(_, digest)| *digest)
        };
        let count = counts.entry(inside(above, line)).or_default();
        *count += 1;
        let digest = inside(inside(above, line), count.to_string());
        let key = line
            .split_once([':', '='])
            .filter(|_| !content.starts_with('-'));
        placed.push(PlacedLine {
            digest,
            key: key.map(|(key, _)| inside(above, key)),
        });
        if !content.is_empty() {
            headings.push((indent, digest));
        }
    }
    placed
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn is_covered(before: &Json, reviewed: &[&Json], fresh: [&Json; 2]) -> bool {
        let pieces = |before, after| Pieces::between(Digest::default(), before, after);
        let reviewed: Vec<Digest> = reviewed
            .iter()
            .flat_map(|after| pieces(before, after).digests())
            .collect();
        pieces(fresh[0], fresh[1]).are_all(&|digest| reviewed.contains(&digest))
    }

    #[test]
    fn two_edits_of_one_value_add_up_in_any_order_and_a_third_is_in_neither() {
        let shapes: [fn(&[u8]) -> Json; 4] = [
            |values| {
                let lines = values
                    .iter()
                    .enumerate()
                    .map(|(app, tag)| format!("app{app}:\n  tag: {tag}\n"));
                json!([lines.collect::<String>()])
            },
            |values| {
                let rules = values.iter().enumerate().filter(|(_, value)| **value > 0);
                rules
                    .map(|(port, net)| json!({"port": port, "from": [net]}))
                    .collect()
            },
            |values| {
                let actions = values
                    .iter()
                    .enumerate()
                    .map(|(service, level)| format!("service{service}:level{level}"));
                json!({"Statement": [{"Action": actions.collect::<Vec<_>>()}]})
                    .to_string()
                    .into()
            },
            |values| {
                let hosts = values.iter().enumerate().filter(|(_, value)| **value > 0);
                hosts
                    .map(|(host, net)| format!("allow {host}.{net};\n"))
                    .fold("# hosts\n".to_owned(), |text, line| text + &line)
                    .into()
            },
        ];
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..200 {
            let start: Vec<u8> = (0..6).map(|_| rng.u8(..3)).collect();
            let mut places: Vec<usize> = (0..6).collect();
            rng.shuffle(&mut places);
            for shape in shapes {
                let with = |edits: &[usize]| {
                    let mut values = start.clone();
                    for edit in edits {
                        values[places[*edit]] = (values[places[*edit]] + 1) % 3;
                    }
                    shape(&values)
                };
                let [base, first, second, both] = [&[][..], &[0], &[1], &[0, 1]].map(with);
                assert!(
                    is_covered(&base, &[&first, &second], [&base, &both]),
                    "{base} {both}"
                );
                assert!(
                    is_covered(&base, &[&second], [&first, &both]),
                    "{first} {both}"
                );
                assert!(
                    !is_covered(&base, &[&first], [&base, &both]),
                    "{base} {both}"
                );
                assert!(
                    !is_covered(&base, &[&first], [&with(&[2]), &first]),
                    "drift: {base} {first}"
                );
            }
        }
    }

    #[test]
    fn a_line_is_reviewed_in_its_place_and_an_order_by_itself() {
        let base = json!("a:\n  tag: 1\nb:\n  tag: 1\n");
        let reviewed = json!("a:\n  tag: 2\nb:\n  tag: 1\n");
        for fresh in [
            "a:\n  tag: 1\nb:\n  tag: 2\n",
            "b:\n  tag: 1\na:\n  tag: 2\n",
            "a:\n  tag: 2\n",
        ] {
            assert!(
                !is_covered(&base, &[&reviewed], [&base, &json!(fresh)]),
                "{fresh}"
            );
        }
        assert!(!is_covered(&json!([1]), &[], [&json!([1]), &json!([1, 1])]));
    }
}

//! Changes as the lines of a diff.

use std::sync::Arc;

use itertools::Itertools;

use super::{detail::Detail, words};
use crate::model::{
    plan::{AttributeEdit, Change, ChangeAction, Counts, Delta, Shown},
    secret::MASK,
    text::{count, shorten, some_of},
};

/// If an edit is longer than this, its old and new values each get a line.
const ONE_LINE_CHARS: usize = 96;
const MAX_NAME_CHARS: usize = 400;

pub fn lines(changes: &[Arc<Change>], detail: &Detail) -> Vec<String> {
    let mut lines = Vec::new();
    for change in changes.iter().take(detail.changes) {
        lines.push(heading(change));
        lines.extend(edits(change, detail));
    }
    if changes.len() > detail.changes {
        let rest = &changes[detail.changes..];
        lines.push(format!(
            "# … and {}",
            words::counts(&Counts::of(rest.iter().map(|change| &**change)), false)
        ));
    }
    lines
}

/// Each unit's own values, under its name.
pub fn variants(variants: &[(String, Vec<Arc<Change>>)], detail: &Detail) -> Vec<String> {
    let mut lines = Vec::new();
    for (label, changes) in variants.iter().take(detail.variants) {
        lines.push(format!("@@ {} @@", shorten(label, MAX_NAME_CHARS)));
        match changes.as_slice() {
            [only] => lines.extend(edits(only, detail)),
            several => lines.extend(self::lines(several, detail)),
        }
    }
    let rest = variants.len().saturating_sub(detail.variants);
    if rest > 0 {
        lines.push(format!("# … and the values of {rest} more"));
    }
    lines
}

fn heading(change: &Change) -> String {
    let marker = match change.action {
        ChangeAction::Create => '+',
        ChangeAction::Update
        | ChangeAction::Invoke
        | ChangeAction::Keep
        | ChangeAction::Forget
        | ChangeAction::ForgetAndCreate => '!',
        _ => '-',
    };
    let mut heading = format!("{marker} {} {}", words::verb(change), change.address);
    let notes = notes(change);
    if !notes.is_empty() {
        heading.push_str(&format!("  ({})", notes.join("; ")));
    }
    shorten(&heading, 2 * MAX_NAME_CHARS)
}

/// What a change's heading says in brackets.
fn notes(change: &Change) -> Vec<String> {
    let mut notes = Vec::new();
    match &change.action {
        ChangeAction::Unknown(name) => notes.push(format!("\"{name}\"")),
        ChangeAction::CreateThenDelete => notes.push("new one first".to_owned()),
        ChangeAction::Forget => notes.push("left running, no longer managed".to_owned()),
        _ => {}
    }
    if change.deposed {
        notes.push("a deposed object".to_owned());
    }
    if change.imported && change.action != ChangeAction::Keep {
        notes.push("imported first".to_owned());
    }
    if let Some(from) = &change.moved_from {
        notes.push(format!("moved from {from}"));
    }
    if let Some(reason) = words::reason(change) {
        notes.push(reason.to_owned());
    }
    notes
}

fn edits(change: &Change, detail: &Detail) -> Vec<String> {
    // Computed attributes are most of a plan, and say the least.
    let (computed, shown): (Vec<&AttributeEdit>, Vec<&AttributeEdit>) =
        change.edits.iter().partition(|edit| {
            edit.delta == Delta::Unknown && !edit.forces_replacement && !edit.path.is_empty()
        });
    let forcing_first = shown
        .into_iter()
        .sorted_by_key(|edit| !edit.forces_replacement);
    let mut lines = forcing_first
        .flat_map(|edit| edit_lines(edit, detail))
        .collect_vec();
    if !computed.is_empty() {
        let paths = computed.iter().map(|edit| shorten(&edit.path, 80));
        lines.push(format!(
            "#     known after apply: {}",
            some_of(paths, if detail.shed.is_empty() { 12 } else { 4 })
        ));
    }
    if lines.len() > detail.edits {
        let rest = lines.split_off(detail.edits).len();
        lines.push(format!("#     … and {}", count(rest, "more line")));
    }
    lines
}

fn edit_lines(edit: &AttributeEdit, detail: &Detail) -> Vec<String> {
    let path = if edit.path.is_empty() {
        "value".to_owned()
    } else {
        shorten(&edit.path, MAX_NAME_CHARS)
    };
    let note = if edit.forces_replacement {
        "  # forces replacement"
    } else {
        ""
    };
    let cut = |text: &str| shorten(text, detail.value_chars);
    match &edit.delta {
        Delta::Unknown => vec![format!("      {path}: (known after apply){note}")],
        Delta::Varies => vec![format!("!     {path}: ‹differs, see below›{note}")],
        Delta::Lines(lines) => [format!("      {path}:{note}")]
            .into_iter()
            .chain(
                lines
                    .iter()
                    .map(|(sign, line)| format!("{sign}       {}", cut(line))),
            )
            .collect(),
        Delta::Value(Shown::Absent, after) => {
            vec![format!("+     {path}: {}{note}", cut(&spell(after)))]
        }
        Delta::Value(before, Shown::Absent) => {
            vec![format!("-     {path}: {}{note}", cut(&spell(before)))]
        }
        Delta::Value(before, after) => {
            let (before, after) =
                around_difference(&spell(before), &spell(after), detail.value_chars);
            if path.chars().count() + before.chars().count() + after.chars().count()
                <= ONE_LINE_CHARS
            {
                vec![format!("      {path}: {before} → {after}{note}")]
            } else {
                vec![
                    format!("-     {path}: {before}"),
                    format!("+     {path}: {after}{note}"),
                ]
            }
        }
    }
}

/// Shortens two values so that what is left still shows where they differ.
fn around_difference(before: &str, after: &str, most: usize) -> (String, String) {
    let shared = before
        .chars()
        .zip(after.chars())
        .take_while(|(a, b)| a == b)
        .count();
    let skipped = if shared + 20 > most {
        shared.saturating_sub(20)
    } else {
        0
    };
    let ellipsis = if skipped > 0 { "…" } else { "" };
    let cut = |text: &str| {
        let rest: String = text.chars().skip(skipped).collect();
        shorten(&format!("{ellipsis}{rest}"), most)
    };
    (cut(before), cut(after))
}

fn spell(shown: &Shown) -> String {
    match shown {
        Shown::Absent => "null".into(),
        Shown::Sensitive => MASK.into(),
        Shown::Hidden => "(hidden)".into(),
        Shown::Literal(text) => text.clone(),
        Shown::Text(text) if text == MASK => text.clone(),
        Shown::Text(text) => serde_json::Value::from(text.as_str()).to_string(),
        Shown::List(items) => format!("[{}]", items.iter().map(spell).join(", ")),
    }
}

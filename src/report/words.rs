//! Counts and actions in words.

use crate::model::{
    plan::{Change, ChangeAction, Counts},
    text::count,
};

/// `2 to update, 1 to delete`, or once done, `2 updated, 1 deleted`.
pub fn counts(counts: &Counts, done: bool) -> String {
    let kinds = [
        (counts.create, "to create", "created"),
        (counts.update, "to update", "updated"),
        (counts.replace, "to replace", "replaced"),
        (counts.delete, "to delete", "deleted"),
        (counts.import, "to import", "imported"),
        (counts.moved, "to move", "moved"),
        (counts.forget, "to forget", "forgotten"),
        (counts.invoke, "to invoke", "invoked"),
    ];
    let mut parts = Vec::new();
    for (number, to_do, did) in kinds {
        if number > 0 {
            parts.push(format!("{number} {}", if done { did } else { to_do }));
        }
    }
    if counts.unknown > 0 {
        parts.push(count(counts.unknown, "unknown action"));
    }
    if counts.outputs > 0 {
        parts.push(count(counts.outputs, "output change"));
    }
    parts.join(", ")
}

pub fn verb(change: &Change) -> &'static str {
    match &change.action {
        ChangeAction::Keep if change.imported => "import",
        ChangeAction::Keep => "move",
        other => other.verb(),
    }
}

/// What the tool's `action_reason` means, where it tells a reviewer something.
pub fn reason(change: &Change) -> Option<&'static str> {
    Some(match change.reason.as_deref()? {
        "replace_because_tainted" => "it is tainted",
        "replace_by_request" => "by request",
        "replace_by_triggers" => "by replace_triggered_by",
        "delete_because_no_resource_config" => "no longer in the code",
        "delete_because_no_module" => "its module instance is gone",
        "delete_because_each_key" => "its for_each key is gone",
        "delete_because_count_index" => "count is lower",
        "delete_because_wrong_repetition" => "count or for_each was added or removed",
        "delete_because_no_move_target" => "moved to an address that is not in the code",
        _ => return None,
    })
}

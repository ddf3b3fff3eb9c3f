//! The words of a notice.

use crate::{
    model::text::{count, shorten, some_of, visible},
    repo::config::schema::NoticeKind,
    report::{
        self,
        document::{Block, words},
    },
    rollout::{
        history::Actor,
        ledger::{Notice, Situation},
        notices::SituationDetails,
    },
};

const MAX_NAMES: usize = 5;
const MAX_TEXT_CHARS: usize = 1500;

/// Plain text, on one line.
pub fn text(situation: &Situation, details: &SituationDetails) -> String {
    let wave = situation.wave.as_deref().unwrap_or_default();
    let change = situation
        .change
        .as_ref()
        .map_or("the rollout".to_owned(), ToString::to_string);
    let units = some_of(&details.units, MAX_NAMES);
    let text = match situation.kind {
        NoticeKind::Failed => format!(
            "Wave {wave} failed with {change}: {}.",
            causes(details).join("; ")
        ),
        NoticeKind::Held => format!("Wave {wave} holds {change}, and needs a person: {units}."),
        NoticeKind::Approval => format!(
            "Wave {wave} waits for approval in {} to give {change} to {}.",
            details.environment.as_deref().unwrap_or_default(),
            count(details.units.len(), "unit")
        ),
        NoticeKind::Done => format!("Nothing is left to roll out of {change}."),
        NoticeKind::Drift => format!("Drift was found in {units}."),
        NoticeKind::Laptop => details.by_hand.clone().unwrap_or_default(),
    };
    shorten(&visible(&text), MAX_TEXT_CHARS)
}

/// For a command that passes over reviews and approvals.
pub fn by_hand(command: &str, actor: &Actor) -> SituationDetails {
    let name = actor.name.as_deref().unwrap_or("Someone");
    let reason = actor
        .reason
        .as_ref()
        .map(|reason| format!(": {reason}"))
        .unwrap_or_default();
    let by_hand = Some(format!(
        "{name} has run fleetrun {command} from their own machine{reason}"
    ));
    SituationDetails {
        by_hand,
        ..SituationDetails::default()
    }
}

fn causes(details: &SituationDetails) -> Vec<String> {
    let mut causes = Vec::new();
    if !details.units.is_empty() {
        causes.push(format!("{} failed", some_of(&details.units, MAX_NAMES)));
    }
    if let Some(output) = &details.health_output {
        causes.push(format!(
            "its health check printed: {}",
            output.lines().next_back().unwrap_or_default()
        ));
    }
    if details.has_lost_jobs {
        causes.push("a job has twice ended without a result".to_owned());
    }
    if let Some(cause) = &details.rollback_cause {
        causes.push(format!("{cause}, so the change is aborted and rolled back"));
    }
    causes
}

/// A comment that mentions `login`. The notice is quoted, so no text in it can mention anyone else.
pub fn mention(notice: &Notice, login: Option<&str>) -> String {
    let is_a_person = |login: &&str| {
        login
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter))
    };
    let mut line = match login.filter(is_a_person) {
        Some(login) => words(format!("@{login}, this rollout has stopped. ")),
        None => words("This rollout has stopped. "),
    };
    line = line.words("Its comment above says what to do next.");
    report::to_markdown(&[Block::Paragraph(line), Block::Quote(notice.text.clone())])
}

//! Reads the first line of a comment as a `/fleetrun` command.

use super::ledger::{CommandKind, TypedCommand};
use crate::model::id::HeldId;

const USAGE: &str = "use `/fleetrun` with `plan [GLOB...]`, `retry`, `accept [ID]`, `pause [WAVE] --reason TEXT`, `resume [WAVE]`, `resume --change`, `promote WAVE [--only GLOB] --reason TEXT` or `abort --reason TEXT`";

#[derive(Debug, PartialEq)]
pub enum Asked {
    Plan(Vec<String>),
    Retry,
    Accept(Option<HeldId>),
    Command(TypedCommand),
}

/// `None` if the line is not meant for fleetrun.
///
/// `own_change` is the change of a pull request that is merged, which `promote` and `abort` then mean.
pub fn parse(line: &str, own_change: Option<&str>) -> Option<Result<Asked, String>> {
    let words: Vec<&str> = line.split_whitespace().collect();
    let asked = match words.strip_prefix(&["/fleetrun"])? {
        ["plan", only @ ..] => match only.iter().find(|word| is_a_flag(word)) {
            Some(flag) => Err(format!("`plan` does not know `{flag}`")),
            None => Ok(Asked::Plan(
                only.iter().map(|glob| unquoted(glob)).collect(),
            )),
        },
        ["retry"] => Ok(Asked::Retry),
        ["accept"] => Ok(Asked::Accept(None)),
        ["accept", id] if !is_a_flag(id) => Ok(Asked::Accept(Some(HeldId::new(*id)))),
        ["rollout", name, rest @ ..] | [name, rest @ ..] => {
            command(name, rest, own_change).map(Asked::Command)
        }
        [] => Err("there is no such command".into()),
    };
    Some(asked.map_err(|cause| format!("{cause}\n  fix: {USAGE}")))
}

/// A reason is prose, so it runs to the next flag and needs no quotes. Any other word that has no place is refused: it
/// may have been meant to narrow the command.
fn command(name: &str, words: &[&str], own_change: Option<&str>) -> Result<TypedCommand, String> {
    let kind = CommandKind::named(name).ok_or("there is no such command")?;
    let mut command = TypedCommand::new(kind);
    if matches!(kind, CommandKind::Promote | CommandKind::Abort) {
        command.change = own_change.map(str::to_owned);
    }
    let mut split_words = Vec::new();
    for word in words {
        match word.split_once('=') {
            Some((flag, value)) if is_a_flag(word) => split_words.extend([flag, value]),
            _ => split_words.push(*word),
        }
    }
    let prose = |words: &[&str]| Some(unquoted(&words.join(" "))).filter(|text| !text.is_empty());
    for part in split_words.chunk_by(|_, next| !is_a_flag(next)) {
        match part {
            ["--reason", reason @ ..] => command.reason = prose(reason),
            ["--only", glob] if kind == CommandKind::Promote => command.only.push(unquoted(glob)),
            ["--change", change] => command.change = Some(unquoted(change)),
            ["--change"] if own_change.is_some() => command.change = own_change.map(str::to_owned),
            [flag, ..] if is_a_flag(flag) => {
                return Err(format!("`{name}` cannot take `{flag}` like this"));
            }
            [change] if kind == CommandKind::Abort => command.change = Some(unquoted(change)),
            [first, ..] if first.starts_with(['"', '\'']) => command.wave = prose(part),
            [wave] => command.wave = Some((*wave).to_owned()),
            // A pause that is wider than meant does no harm, and one that is refused in an incident does.
            [wave, reason @ ..] if kind == CommandKind::Pause => {
                command.wave = Some((*wave).to_owned());
                command.reason = prose(reason);
            }
            [_, word, ..] => return Err(format!("`{name}` does not know `{word}`")),
            [] => {}
        }
    }
    if let Some(missing) = command.missing() {
        return Err(format!("`{name}` takes a {missing}"));
    }
    if let Some(surplus) = command.surplus() {
        return Err(format!("`{name}` cannot take a {surplus} like this"));
    }
    Ok(command)
}

/// A flag may also start with a single hyphen, or with the dash that a phone makes of two.
fn is_a_flag(word: &str) -> bool {
    let name = word.trim_start_matches(['-', '–', '—']);
    name.len() < word.len() && name.starts_with(char::is_alphabetic)
}

fn unquoted(text: &str) -> String {
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or(inside('\'')).unwrap_or(text).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn said(line: &str) -> String {
        match parse(line, None) {
            Some(Ok(Asked::Command(TypedCommand {
                kind,
                wave,
                only,
                reason,
                ..
            }))) => {
                format!(
                    "{} {} {only:?} {}",
                    kind.name(),
                    wave.unwrap_or("-".into()),
                    reason.unwrap_or("-".into())
                )
            }
            Some(Err(cause)) => cause.lines().next().unwrap().into(),
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn on_a_merged_pull_request_a_command_means_its_own_change() {
        for (line, expected) in [
            ("/fleetrun promote prod --reason a fix", Ok(Some("#7"))),
            (
                "/fleetrun promote prod --change #5 --reason a fix",
                Ok(Some("#5")),
            ),
            ("/fleetrun abort --reason errors", Ok(Some("#7"))),
            ("/fleetrun abort #5 --reason errors", Ok(Some("#5"))),
            ("/fleetrun resume --change", Ok(Some("#7"))),
            ("/fleetrun resume prod", Ok(None)),
            ("/fleetrun abort", Err("`abort` takes a reason")),
            (
                "/fleetrun pause --change --reason errors",
                Err("`pause` cannot take a change like this"),
            ),
            (
                "/fleetrun resume prod --change",
                Err("`resume` cannot take a wave like this"),
            ),
        ] {
            let parsed = parse(line, Some("#7")).unwrap();
            let found = match &parsed {
                Ok(Asked::Command(command)) => Ok(command.change.as_deref()),
                Ok(other) => panic!("{other:?}"),
                Err(cause) => Err(cause.lines().next().unwrap()),
            };
            assert_eq!(found, expected, "{line}");
        }
    }

    #[test]
    fn a_command_reads_as_it_does_in_a_terminal_and_as_people_write() {
        for (line, meant) in [
            ("/fleetrun pause --reason it's down", "pause - [] it's down"),
            (
                "/fleetrun rollout pause prod --reason \"error rate\"",
                "pause prod [] error rate",
            ),
            (
                "/fleetrun pause prod error rate",
                "pause prod [] error rate",
            ),
            ("/fleetrun resume 'prod east'", "resume prod east [] -"),
            ("/fleetrun resume", "resume - [] -"),
            (
                "/fleetrun promote prod --reason a fix --only 'a/*' --only b",
                "promote prod [\"a/*\", \"b\"] a fix",
            ),
            ("/fleetrun pause prod", "`pause` takes a reason"),
            ("/fleetrun promote --reason now", "`promote` takes a wave"),
            (
                "/fleetrun pause prod --only a --reason b",
                "`pause` cannot take `--only` like this",
            ),
            (
                "/fleetrun promote prod --only=a/* --reason=down - 50%",
                "promote prod [\"a/*\"] down - 50%",
            ),
            (
                "/fleetrun promote prod a --reason now",
                "`promote` does not know `a`",
            ),
            (
                "/fleetrun promote prod only a",
                "`promote` does not know `only`",
            ),
            (
                "/fleetrun promote prod --only a b --reason now",
                "`promote` cannot take `--only` like this",
            ),
            (
                "/fleetrun promote prod --reason now --onyl a",
                "`promote` cannot take `--onyl` like this",
            ),
            (
                "/fleetrun promote prod --reason now —only a",
                "`promote` cannot take `—only` like this",
            ),
            (
                "/fleetrun resume prod east",
                "`resume` does not know `east`",
            ),
            (
                "/fleetrun plan --target a.b",
                "`plan` does not know `--target`",
            ),
            ("/fleetrun apply", "there is no such command"),
            ("/fleetrunner retry", "None"),
        ] {
            assert_eq!(said(line), meant, "{line}");
        }
    }
}

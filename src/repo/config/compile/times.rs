//! The keys that say when a wave may be applied: lengths of time, `window` and `frozen`.

use std::time::Duration;

use jiff::{
    civil::{Time, Weekday},
    tz::{TimeZone, TimeZoneDatabase},
};

use super::Compiler;
use crate::{
    model::{text::nearest, time::parse_duration},
    repo::config::{
        freeze::{self, Freeze},
        schema,
        source::At,
        window::Window,
    },
};

const DAYS: [(&str, Weekday); 7] = [
    ("monday", Weekday::Monday),
    ("tuesday", Weekday::Tuesday),
    ("wednesday", Weekday::Wednesday),
    ("thursday", Weekday::Thursday),
    ("friday", Weekday::Friday),
    ("saturday", Weekday::Saturday),
    ("sunday", Weekday::Sunday),
];
const END_OF_DAY: &str = "24:00";

impl Compiler<'_> {
    pub(super) fn duration(&mut self, text: Option<&str>, at: &At) -> Duration {
        let Some(text) = text else {
            return Duration::ZERO;
        };
        if text
            .split(|c: char| !c.is_alphabetic())
            .any(|unit| unit == "M")
        {
            self.problems.push(at.error(
                format!("`{text}` could mean minutes or months"),
                "write `m` for minutes",
            ));
            return Duration::ZERO;
        }
        let unusable = |_| {
            at.error(
                format!("`{text}` is no length of time"),
                "write one such as `90s`, `10m` or `1h`",
            )
        };
        self.keep(parse_duration(text).map_err(unusable))
            .unwrap_or_default()
    }

    pub(super) fn freeze(&mut self, raw: Option<&schema::Frozen>, at: &At) -> Option<Freeze> {
        let raw = match raw? {
            schema::Frozen::Flag(is_frozen) => return is_frozen.then(Freeze::default),
            schema::Frozen::Detailed(raw) => raw,
        };
        let until = raw.until.as_ref().and_then(|text| {
            let unusable = || {
                at.child("until")
                    .error(format!("`{text}` is not a date"), freeze::UNTIL_FIX)
            };
            self.keep(freeze::parse_until(text).ok_or_else(unusable))
        });
        Some(Freeze {
            until,
            reason: raw.reason.clone(),
        })
    }

    pub(super) fn windows(&mut self, raw: Option<&schema::Windows>, at: &At) -> Vec<Window> {
        match raw {
            None => Vec::new(),
            Some(schema::Windows::One(raw)) => self.window(raw, at).into_iter().collect(),
            Some(schema::Windows::Many(all)) => {
                if all.is_empty() {
                    self.never_opens(at, "the list is empty", "add a window, or remove the key");
                }
                all.iter()
                    .enumerate()
                    .filter_map(|(position, raw)| self.window(raw, &at.child(position)))
                    .collect()
            }
        }
    }

    fn window(&mut self, raw: &schema::RawWindow, at: &At) -> Option<Window> {
        let days = match &raw.days {
            None => DAYS.map(|(_, day)| day).into(),
            Some(names) => names
                .iter()
                .filter_map(|name| self.day(name, &at.child("days")))
                .collect(),
        };
        if raw.days.as_ref().is_some_and(Vec::is_empty) {
            self.never_opens(
                &at.child("days"),
                "it has no days",
                "name some, or remove `days` for every day",
            );
        }
        let from = self.time_of_day(raw.from.as_deref().unwrap_or("00:00"), &at.child("from"));
        let to = match raw.to.as_deref() {
            None | Some(END_OF_DAY) => Some(Time::midnight()),
            Some(text) => {
                let to = self.time_of_day(text, &at.child("to"));
                if from.is_some() && to == from {
                    self.never_opens(
                        &at.child("to"),
                        "it closes as it opens",
                        "for whole days, remove `from` and `to`",
                    );
                }
                to
            }
        };
        let zone = self.time_zone(raw.zone.as_deref().unwrap_or("UTC"), &at.child("zone"));
        Some(Window {
            days,
            from: from?,
            to: to?,
            zone: zone?,
        })
    }

    fn time_zone(&mut self, name: &str, at: &At) -> Option<TimeZone> {
        // The bundled zones, so that every machine agrees.
        let zones = TimeZoneDatabase::bundled();
        if let Ok(zone) = zones.get(name)
            && !zone.is_unknown()
        {
            return Some(zone);
        }
        let known: Vec<String> = zones.available().map(|name| name.to_string()).collect();
        let fix = match nearest(name, known.iter().map(String::as_str)) {
            Some(meant) => format!("did you mean `{meant}`?"),
            None => "write an IANA name, such as `Europe/Oslo` or `UTC`".into(),
        };
        self.problems
            .push(at.error(format!("`{name}` is an unknown time zone"), fix));
        None
    }

    fn never_opens(&mut self, at: &At, cause: &str, fix: &str) {
        self.problems
            .push(at.error(format!("this window never opens, because {cause}"), fix));
    }

    fn day(&mut self, text: &str, at: &At) -> Option<Weekday> {
        let start = text.to_lowercase();
        let found = DAYS
            .iter()
            .find(|(name, _)| start.len() >= 3 && name.starts_with(&start));
        let unknown = || {
            at.error(
                format!("`{text}` is not a day"),
                "list each of mon, tue, wed, thu, fri, sat or sun",
            )
        };
        self.keep(found.map(|(_, day)| *day).ok_or_else(unknown))
    }

    fn time_of_day(&mut self, text: &str, at: &At) -> Option<Time> {
        let unusable = |_| {
            at.error(
                format!("`{text}` is not a time of day"),
                "write one from \"00:00\" to \"23:59\"",
            )
        };
        self.keep(Time::strptime("%H:%M", text).map_err(unusable))
    }
}

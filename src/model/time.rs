//! Time as data. Only `system::clock` knows what time it is.

use std::{fmt, time::Duration};

use jiff::{
    SpanRelativeTo, Timestamp, civil,
    fmt::friendly::{SpanParser, SpanPrinter},
};
use serde::{Deserialize, Serialize};

const SECONDS_PER_DAY: u64 = 24 * 60 * 60;
/// 30.44 days.
const SECONDS_PER_MONTH: u64 = 2_630_016;
/// 365.25 days.
const SECONDS_PER_YEAR: u64 = 31_557_600;

/// Seconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Moment(pub u64);

impl fmt::Display for Moment {
    /// RFC 3339 in UTC. A moment after the year 9999 is shown as the last second of that year.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A `Timestamp` ends a day before the year 9999 does, so this counts in civil time.
        let epoch = civil::date(1970, 1, 1).at(0, 0, 0, 0);
        let time = epoch.saturating_add(Duration::from_secs(self.0));
        write!(f, "{}", time.strftime("%Y-%m-%dT%H:%M:%SZ"))
    }
}

impl Moment {
    /// Rounded up to a whole second, so that no wait is cut short.
    pub fn plus(self, time: Duration) -> Self {
        Self(
            self.0
                .saturating_add(time.as_secs())
                .saturating_add(u64::from(time.subsec_nanos() > 0)),
        )
    }

    pub fn timestamp(self) -> Timestamp {
        i64::try_from(self.0)
            .ok()
            .and_then(|second| Timestamp::from_second(second).ok())
            .unwrap_or(Timestamp::MAX)
    }
}

impl From<Timestamp> for Moment {
    fn from(time: Timestamp) -> Self {
        Self(time.as_second().try_into().unwrap_or(0))
    }
}

/// Reads an RFC 3339 time, or a date in UTC, which stands for `time` on that day.
pub fn parse_moment(text: &str, time: civil::Time) -> Result<Moment, String> {
    let of_a_date = || {
        let date = civil::Date::strptime("%Y-%m-%d", text)?;
        jiff::tz::Offset::UTC.to_timestamp(date.to_datetime(time))
    };
    let parsed = text.parse::<Timestamp>().or_else(|_| of_a_date());
    parsed.map(Moment::from).map_err(|_| {
        "write a date such as 2027-01-31, or a time such as 2027-01-31T09:00:00Z".to_owned()
    })
}

/// Reads a length of time such as `90s`, `1h 30m` or `2days`. A day is 24 hours, a week is 7 days, and months and years
/// have their average length. Only `0` needs no unit.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    // jiff takes the units only from the largest down, and no fraction of a day.
    let mut whole = Duration::ZERO;
    let mut rest = text;
    loop {
        let is_of_a_number = |c: char| c.is_ascii_digit() || c == '.';
        let unit_start = rest.find(char::is_alphabetic).unwrap_or(rest.len());
        let end = rest[unit_start..]
            .find(is_of_a_number)
            .map_or(rest.len(), |length| unit_start + length);
        let (number, unit) = rest[..end].split_at(unit_start);
        let part = match number.trim().parse::<f64>() {
            Ok(number) if number.fract() > 0.0 => {
                let seconds = parse_span(&format!("1{}", unit.trim()))?.as_secs_f64() * number;
                Duration::try_from_secs_f64(seconds).map_err(|error| error.to_string())?
            }
            _ => parse_span(rest[..end].trim())?,
        };
        whole = whole.saturating_add(part);
        rest = &rest[end..];
        if rest.is_empty() {
            return Ok(whole);
        }
    }
}

fn parse_span(text: &str) -> Result<Duration, String> {
    let span = SpanParser::new()
        .parse_span(text)
        .map_err(|_| "write a length of time such as `90s`, `10m` or `1h`")?;
    if span.is_negative() {
        return Err("a length of time cannot be negative".into());
    }
    // jiff measures months and years only from a given date, so they are counted apart from the smaller units.
    let years = Duration::from_secs(u64::from(span.get_years().unsigned_abs()) * SECONDS_PER_YEAR);
    let months =
        Duration::from_secs(u64::from(span.get_months().unsigned_abs()) * SECONDS_PER_MONTH);
    let smaller_units = span.years(0).months(0);
    let rest = smaller_units
        .to_duration(SpanRelativeTo::days_are_24_hours())
        .map_err(|error| error.to_string())?;
    Ok(years + months + rest.unsigned_abs())
}

/// Writes a length of time such as `1ms`, `1h 30m` or `2d 3h`. The largest unit is a day of 24 hours.
pub fn format_duration(duration: Duration) -> String {
    let days = duration.as_secs() / SECONDS_PER_DAY;
    let rest = duration - Duration::from_secs(days * SECONDS_PER_DAY);
    let rest_text = SpanPrinter::new().unsigned_duration_to_string(&rest);
    if days == 0 {
        rest_text
    } else if rest.is_zero() {
        format!("{days}d")
    } else {
        format!("{days}d {rest_text}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_length_of_time_is_written_in_one_way_however_it_was_spelled() {
        for (text, milliseconds, written) in [
            ("0", 0, "0s"),
            ("0s", 0, "0s"),
            ("1ms", 1, "1ms"),
            ("30s", 30_000, "30s"),
            ("10m", 600_000, "10m"),
            (" 10min ", 600_000, "10m"),
            ("1h30m", 5_400_000, "1h 30m"),
            ("1h 30m", 5_400_000, "1h 30m"),
            ("1.5h", 5_400_000, "1h 30m"),
            ("24h", 86_400_000, "1d"),
            ("30m 1h", 5_400_000, "1h 30m"),
            ("1.5d", 129_600_000, "1d 12h"),
            ("2d", 172_800_000, "2d"),
            ("2days", 172_800_000, "2d"),
            ("51h", 183_600_000, "2d 3h"),
            ("1w", 604_800_000, "7d"),
            ("1month", 2_630_016_000, "30d 10h 33m 36s"),
            ("90years", 2_840_184_000_000, "32872d 12h"),
        ] {
            let duration = Duration::from_millis(milliseconds);
            assert_eq!(parse_duration(text), Ok(duration), "{text}");
            assert_eq!(format_duration(duration), written, "{text}");
        }
    }

    #[test]
    fn what_is_no_length_of_time_is_refused() {
        for text in [
            "",
            "10",
            "long",
            "30M",
            "-1h",
            "1h ago",
            "-1y",
            "99999999999999999999d",
        ] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_moment_is_shown_in_utc_up_to_the_year_9999() {
        for (seconds, shown) in [
            (0, "1970-01-01T00:00:00Z"),
            (1_800_000_001, "2027-01-15T08:00:01Z"),
            (u64::MAX, "9999-12-31T23:59:59Z"),
        ] {
            assert_eq!(Moment(seconds).to_string(), shown);
        }
    }
}

//! GitHub's dialect of cron. It has none of the usual extensions, and one bad line disables the whole workflow.

use std::{collections::BTreeSet, ops::RangeInclusive};

use itertools::Itertools;

struct CronField {
    name: &'static str,
    range: RangeInclusive<usize>,
    words: &'static [&'static str],
}

const MONTHS: [&str; 12] = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
const FIELDS: [CronField; 5] = [
    CronField { name: "minute", range: 0..=59, words: &[] },
    CronField { name: "hour", range: 0..=23, words: &[] },
    CronField { name: "day", range: 1..=31, words: &[] },
    CronField { name: "month", range: 1..=12, words: &MONTHS },
    CronField { name: "weekday", range: 0..=6, words: &["sun", "mon", "tue", "wed", "thu", "fri", "sat"] },
];

pub fn check(line: &str) -> Result<(), String> {
    let written: [&str; 5] = line.split_whitespace().collect_array().ok_or("it does not have five fields")?;
    let values = |(field, text): (&CronField, &str)| {
        let (first, last) = (field.range.start(), field.range.end());
        field.values(text).ok_or_else(|| format!("`{text}` is no {} from {first} to {last}", field.name))
    };
    let values: Vec<_> = FIELDS.iter().zip(written).map(values).try_collect()?;
    match values[0].iter().tuple_windows().any(|(minute, next)| next - minute < 5) {
        true => Err("GitHub runs a schedule every five minutes at most".into()),
        false => Ok(()),
    }
}

impl CronField {
    fn values(&self, text: &str) -> Option<BTreeSet<usize>> {
        let part = |part: &str| {
            let (span, step) = part.split_once('/').map_or((part, None), |(span, step)| (span, Some(step)));
            let (first, last) = match span.split_once('-') {
                _ if span == "*" => (*self.range.start(), *self.range.end()),
                Some((first, last)) => (self.value(first)?, self.value(last)?),
                None => (self.value(span)?, if step.is_some() { *self.range.end() } else { self.value(span)? }),
            };
            let step = step.map_or(Some(1), |step| step.parse().ok().filter(|step| *step > 0))?;
            (first <= last).then(|| (first..=last).step_by(step))
        };
        Some(text.split(',').map(part).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
    }

    fn value(&self, text: &str) -> Option<usize> {
        let named = self.words.iter().position(|word| word.eq_ignore_ascii_case(text));
        named.map(|position| position + self.range.start()).or(text.parse().ok()).filter(|own| self.range.contains(own))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_github_documents_is_accepted() {
        for line in ["17 5 * * 1-5", "*/5 * * * *", "20/15 4-6,22 1 JAN-mar sun", " 0  0 31 12 6 "] {
            assert_eq!(check(line), Ok(()), "{line}");
        }
        let bad = ["@daily", "0 0 * *", "60 * * * *", "0 24 * * *", "0 0 0 * *", "0 0 * * 7", "0 0 L * *", "0 0 ? * *"];
        for line in bad.into_iter().chain(["*/0 * * * *", "9-5 * * * *", "1, * * * *", "* * * * *", "a b c d e"]) {
            assert!(check(line).is_err(), "{line}");
        }
    }
}

//! GitHub's dialect of cron. It has none of the usual extensions, and one bad line disables the whole workflow.

use std::{collections::BTreeSet, ops::RangeInclusive};

use itertools::Itertools;

struct CronField {
    name: &'static str,
    range: RangeInclusive<usize>,
    words: &'static [&'static str],
}

const MONTHS: [&str; 12] = [
    "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec",
];
const FIELDS: [CronField; 5] = [
    CronField {
        name: "minute",
        range: 0..=59,
        words: &[],
    },
    CronField {
        name: "hour",
        range: 0..=23,
        words: &[],
    },
    CronField {
        name: "day",
        range: 1..=31,
        words: &[],
    },
    CronField {
        name: "month",
        range: 1..=12,
        words: &MONTHS,
    },
    CronField {
        name: "weekday",
        range: 0..=6,
        words: &["sun", "mon", "tue", "wed", "thu", "fri", "sat"],
    },
];

pub fn check(line: &str) -> Result<(), String> {
    let written: [&str; 5] = line
        .split_whitespace()
        .collect_array()
        .ok_or("it does not have five fields")?;
    let mut values_by_field = Vec::new();
    for (field, text) in FIELDS.iter().zip(written) {
        let Some(values) = field.values(text) else {
            return Err(format!(
                "`{text}` is no {} from {} to {}",
                field.name,
                field.range.start(),
                field.range.end()
            ));
        };
        values_by_field.push(values);
    }
    let minutes = &values_by_field[0];
    if minutes
        .iter()
        .tuple_windows()
        .any(|(minute, next)| next - minute < 5)
    {
        return Err("GitHub runs a schedule every five minutes at most".into());
    }
    Ok(())
}

impl CronField {
    /// The values that a list such as `1,10-20,30/5` stands for. `None` if any part is invalid.
    fn values(&self, text: &str) -> Option<BTreeSet<usize>> {
        let mut values = BTreeSet::new();
        for part in text.split(',') {
            let (span, step) = match part.split_once('/') {
                Some((span, step)) => (span, Some(step.parse::<usize>().ok()?)),
                None => (part, None),
            };
            let range = self.span(span, step.is_some())?;
            if range.is_empty() || step == Some(0) {
                return None;
            }
            values.extend(range.step_by(step.unwrap_or(1)));
        }
        Some(values)
    }

    /// Reads `*`, `first-last` or one value. With a step, one value runs on to the end of the field's range.
    fn span(&self, text: &str, has_step: bool) -> Option<RangeInclusive<usize>> {
        if text == "*" {
            return Some(self.range.clone());
        }
        if let Some((first, last)) = text.split_once('-') {
            return Some(self.value(first)?..=self.value(last)?);
        }
        let first = self.value(text)?;
        let last = if has_step { *self.range.end() } else { first };
        Some(first..=last)
    }

    fn value(&self, text: &str) -> Option<usize> {
        let value = match self
            .words
            .iter()
            .position(|word| word.eq_ignore_ascii_case(text))
        {
            Some(position) => position + self.range.start(),
            None => text.parse().ok()?,
        };
        self.range.contains(&value).then_some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_github_documents_is_accepted() {
        for line in [
            "17 5 * * 1-5",
            "*/5 * * * *",
            "20/15 4-6,22 1 JAN-mar sun",
            " 0  0 31 12 6 ",
        ] {
            assert_eq!(check(line), Ok(()), "{line}");
        }
        let bad = [
            "@daily",
            "0 0 * *",
            "60 * * * *",
            "0 24 * * *",
            "0 0 0 * *",
            "0 0 * * 7",
            "0 0 L * *",
            "0 0 ? * *",
        ];
        for line in bad.into_iter().chain([
            "*/0 * * * *",
            "9-5 * * * *",
            "1, * * * *",
            "* * * * *",
            "a b c d e",
        ]) {
            assert!(check(line).is_err(), "{line}");
        }
    }
}

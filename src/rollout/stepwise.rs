//! Versions that may neither go down, nor skip a minor.

use super::ledger::Ledger;
use crate::{
    model::{edit::Subject, key::KeyPath, reason::Reason, value::Value},
    repo::{
        check,
        fleet::{Fleet, unit::Unit},
    },
};

/// `1.31`, `v1.31.2` or `1.31.2-gke.100`. What is left out is the newest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Version {
    major: u64,
    minor: u64,
    patch: Option<u64>,
}

impl Version {
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text
            .trim_start_matches('v')
            .split(['-', '+'])
            .next()?
            .split('.');
        let major = numbers.next()?.parse().ok()?;
        let minor = numbers.next()?.parse().ok()?;
        Some(Self {
            major,
            minor,
            patch: numbers.next().and_then(|patch| patch.parse().ok()),
        })
    }

    pub fn is_above(self, other: Self) -> bool {
        match self.patch.zip(other.patch) {
            Some((patch, other_patch)) => {
                (self.major, self.minor, patch) > (other.major, other.minor, other_patch)
            }
            None => (self.major, self.minor) > (other.major, other.minor),
        }
    }

    pub fn has_the_minor_of(self, other: Self) -> bool {
        self.major == other.major && self.minor == other.minor
    }

    fn skips_a_minor_after(self, other: Self) -> bool {
        match self.major.checked_sub(other.major) {
            None => false,
            Some(0) => self.minor > other.minor.saturating_add(1),
            Some(majors) => majors > 1 || self.minor > 0,
        }
    }
}

/// Whether the step from `from` to `to` would be refused. Values that are no versions may take any step.
fn is_refused(from: &str, to: &str) -> bool {
    let Some((from, to)) = Version::parse(from).zip(Version::parse(to)) else {
        return false;
    };
    from.is_above(to) || to.skips_a_minor_after(from)
}

/// The step that the unit may not take. `at_base` is the unit at the base of a pull request.
///
/// `running` is asked only if it can make a difference, since a pull request has to fetch the ledger for it.
pub fn refused_step<E>(
    head: &Fleet,
    unit: &Unit,
    at_base: Option<&Unit>,
    running: impl Fn(&KeyPath) -> Result<Option<String>, E>,
) -> Result<Option<Reason>, E> {
    if head.config.stepwise.is_empty() {
        return Ok(None);
    }
    let Some(doc) = unit.doc() else {
        return Ok(None);
    };
    let doc_at_base = at_base.and_then(|unit| unit.doc());
    for path in head
        .config
        .stepwise
        .iter()
        .flat_map(|entry| check::expand(&entry.path, &doc, &doc))
    {
        let Some(to) = doc.at(&path).map(Value::to_name) else {
            continue;
        };
        let merged = doc_at_base
            .as_ref()
            .and_then(|doc| doc.at(&path))
            .map(Value::to_name);
        // The unit is given the base's value on its way, whatever it runs now.
        if merged
            .as_ref()
            .is_some_and(|merged| !is_refused(merged, &to))
        {
            continue;
        }
        let Some(from) = running(&path)?.or(merged.clone()) else {
            continue;
        };
        let is_on_the_way = |merged: &String| {
            let versions = [&from, &to, merged].map(|text| Version::parse(text));
            matches!(versions, [Some(from), Some(to), Some(merged)] if !from.is_above(to) && merged.is_above(to))
        };
        if is_refused(&from, &to) && !merged.as_ref().is_some_and(is_on_the_way) {
            return Ok(Some(Reason::NotStepwise {
                path: path.to_string(),
                from,
                to,
            }));
        }
    }
    Ok(None)
}

/// What the unit runs at `path`, if a commit that it has yet to get changes that.
pub fn running_value(ledger: &Ledger, unit: &Unit, path: &KeyPath) -> Option<String> {
    let record = ledger
        .get(&unit.id)
        .filter(|record| record.has_run() || !record.applies.is_empty())?;
    let mut edits = record
        .pending()
        .iter()
        .filter(|change| !change.is_had_alone())
        .flat_map(|change| ledger.edits_of(change));
    let is_of_the_path =
        |subject: &Subject| matches!(subject, Subject::Setting(keys) if **keys == **path);
    let (first, _) =
        edits.find(|(unit_edit, edit)| unit_edit.is_direct && is_of_the_path(&edit.subject))?;
    first.before.shown.clone()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fleet;

    #[test]
    fn a_version_goes_up_by_at_most_one_minor() {
        for (from, to, expected) in [
            ("1.30", "1.31", false),
            ("1.30.4", "v1.31.0", false),
            ("1.30.4", "1.30", false),
            ("1.9", "1.10", false),
            ("1.34", "2.0", false),
            ("1.30.4-gke.100", "1.30.5-gke.1", false),
            ("r3", "r1", false),
            ("1.30", "1.32", true),
            ("1.30", "1.29", true),
            ("1.30.4", "1.30.3", true),
            ("1.34", "2.1", true),
        ] {
            assert_eq!(is_refused(from, to), expected, "{from} to {to}");
        }
    }

    #[test]
    fn a_pull_request_is_judged_by_what_the_unit_runs_and_will_get() {
        let with = |version: &str| {
            let config = "version: 1\nclusters: {path: 'c/{name}.yaml'}\nstages: {s: {root: r}}\nstepwise: [minor]";
            fleet(&[
                ("fleetrun.yaml", config),
                ("r/main.tf", ""),
                ("c/a.yaml", &format!("minor: '{version}'")),
            ])
        };
        for (runs, merged, proposed, expected) in [
            (None, "1.30", "1.32", true),
            (None, "1.31", "1.30", true),
            (Some("1.30"), "1.31", "1.30", false),
            (Some("1.30"), "1.31", "1.32", false),
            (Some("1.30"), "1.33", "1.32", false),
            (Some("1.30"), "1.31", "1.33", true),
            (Some("1.31"), "1.32", "1.30", true),
        ] {
            let base = with(merged);
            let head = with(proposed);
            let at_base = base.units.values().next().unwrap();
            let unit = head.units.values().next().unwrap();
            let found = refused_step(&head, unit, Some(at_base), |_| {
                Ok::<_, ()>(runs.map(str::to_owned))
            });
            assert_eq!(
                found.unwrap().is_some(),
                expected,
                "{runs:?}, {merged}, {proposed}"
            );
        }
    }
}

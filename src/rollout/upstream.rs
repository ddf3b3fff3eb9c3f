//! What a unit gives to the units that need it, and whether they then run.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value as Json;

use super::{applied::Applied, ledger::Record};
use crate::{
    model::{
        id::UnitId,
        outcome::{Diagnostic, Stop},
        output::{Output, OutputNames, Outputs},
        reason::Reason,
    },
    repo::{
        affected::SelectedAs,
        fleet::unit::{Link, Need, Unit},
    },
};

pub type Upstreams = BTreeMap<UnitId, Upstream>;

/// The same whether the unit ran in this job, in another one, or long ago.
#[derive(Clone)]
pub enum Upstream {
    /// The unit did not run, so its outputs are those in its state.
    Untouched,
    Deferred,
    /// The unit failed or was held, or the unit named here did so further up.
    Stopped(UnitId),
    Gave(UpstreamOutputs),
}

#[derive(Clone)]
pub struct UpstreamOutputs {
    pub values: Arc<Outputs>,
    pub source: OutputSource,
    /// The outputs that could not be brought from another job, each with the reason.
    pub missing: Vec<(String, Diagnostic)>,
    /// The upstream's last apply with these outputs, if this job applied or read it.
    pub applied: Option<Arc<Applied>>,
}

/// A state leaves null outputs out. So the source decides whether an absent output is null, or is yet to be applied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OutputSource {
    /// A plan that has not been applied.
    Planned,
    /// A state that the upstream's present code made.
    Current,
    /// A state whose code is as at the base, and so has probably been applied. That will do for a plan only.
    Presumed,
    /// A state that older code may have made.
    Unknown,
}

/// What the units of other jobs take from one unit.
#[derive(Clone)]
pub struct RequiredNames {
    pub used: OutputNames,
    /// The outputs whose values are handed over. Of the rest it is enough to know whether they change.
    pub values: OutputNames,
}

pub type RequiredOutputs = BTreeMap<UnitId, RequiredNames>;

impl OutputSource {
    pub fn is_up_to_date(self) -> bool {
        matches!(self, Self::Planned | Self::Current)
    }
}

impl UpstreamOutputs {
    pub fn new(values: Outputs, source: OutputSource) -> Self {
        Self {
            values: Arc::new(values),
            source,
            missing: Vec::new(),
            applied: None,
        }
    }

    /// The config of an earlier commit may consume outputs that the upstream no longer has. `consumed` are the values
    /// that its last apply was given.
    pub fn add_consumed_before(&mut self, consumed: Option<&BTreeMap<String, Json>>) {
        for (name, value) in consumed.into_iter().flatten() {
            Arc::make_mut(&mut self.values)
                .entry(name.clone())
                .or_insert_with(|| Output::unchanged(value.clone()));
        }
        if !self.values.is_empty() {
            self.source = OutputSource::Current;
        }
    }

    fn changed(&self, need: &Need) -> impl Iterator<Item = (&String, &Output)> {
        self.values.iter().filter(|(name, output)| {
            (output.changed || output.value.is_none()) && need.used.has(name)
        })
    }
}

impl Upstream {
    pub fn of_stopped(id: &UnitId, stop: &Stop) -> Self {
        match stop {
            Stop::Deferred(_) | Stop::FailsUntilApplied(..) => Self::Deferred,
            Stop::Skipped(Reason::InputsUnchanged | Reason::Excluded | Reason::HasBlanks) => {
                Self::Untouched
            }
            Stop::Skipped(Reason::UpstreamStopped(first)) => Self::Stopped(first.clone()),
            _ => Self::Stopped(id.clone()),
        }
    }

    /// For a unit whose state this job cannot read.
    pub fn from_ledger(unit: &Unit, record: Option<&Record>) -> Self {
        let Some(record) = record else {
            return Self::Deferred;
        };
        let Some(applied) = &record.applied else {
            return Self::Deferred;
        };
        let id = &unit.id;
        // A frozen unit may lack an output that its code has by now, and that must not pass for null.
        let source = if record.is_current(unit.fingerprint) {
            OutputSource::Current
        } else {
            OutputSource::Unknown
        };
        let values = applied
            .shared_outputs
            .iter()
            .map(|(name, value)| (name.clone(), Output::unchanged(value.clone())));
        let explain = |name: &String| {
            let fix = "fix: run the workflow again, which reads it in its own wave. If that unit is removed too, restore it until this one is gone";
            (
                name.clone(),
                Diagnostic::new(format!("the ledger does not have `{name}` of {id}"), fix),
            )
        };
        let missing = applied.unshared_outputs.iter().map(explain).collect();
        Self::Gave(UpstreamOutputs {
            missing,
            ..UpstreamOutputs::new(values.collect(), source)
        })
    }
}

/// Whether `unit` runs, given how the units that it needs have ended. `change` is `None` for a unit that is not selected,
/// which never runs, and still passes a failure or a wait on.
pub fn may_run(
    unit: &Unit,
    change: Option<SelectedAs>,
    upstreams: &Upstreams,
    applying: bool,
) -> Result<(), Stop> {
    let needs = || {
        unit.needs
            .iter()
            .filter_map(|need| Some((need, upstreams.get(&need.unit)?)))
    };
    for (_, upstream) in needs() {
        if let Upstream::Stopped(first) = upstream {
            return Err(Stop::Skipped(Reason::UpstreamStopped(first.clone())));
        }
    }
    if let Some(reason) = unit.why_it_never_runs() {
        return Err(Stop::Skipped(reason));
    }
    let mut inputs_change = false;
    for (need, upstream) in needs() {
        let wait = |outputs: Vec<String>| {
            Err(Stop::Deferred(Reason::WaitsFor(need.unit.clone(), outputs)))
        };
        match upstream {
            Upstream::Deferred if applying || change.is_some() && !need.used.is_nothing() => {
                return wait(Vec::new());
            }
            Upstream::Gave(given) if change.is_some() => {
                inputs_change |= given.changed(need).next().is_some();
                // A unit that reads the state itself would not see what is only planned.
                let must_be_applied = |output: &Output| {
                    given.source == OutputSource::Planned
                        && (matches!(need.link, Link::State) || output.value.is_none())
                };
                let unavailable = given
                    .changed(need)
                    .filter(|(_, output)| must_be_applied(output));
                let unavailable: Vec<String> = unavailable.map(|(name, _)| name.clone()).collect();
                if !unavailable.is_empty() {
                    return wait(unavailable);
                }
            }
            _ => {}
        }
    }
    match change {
        Some(SelectedAs::Added | SelectedAs::Changed) => Ok(()),
        Some(SelectedAs::Downstream) if inputs_change => Ok(()),
        _ => Err(Stop::Skipped(Reason::InputsUnchanged)),
    }
}

/// What `consumers` take from the units that `is_producer` picks.
pub fn wanted_by<'a>(
    consumers: impl Iterator<Item = &'a Unit>,
    is_producer: impl Fn(&UnitId) -> bool,
) -> RequiredOutputs {
    let mut all = RequiredOutputs::new();
    for need in consumers
        .flat_map(|unit| &unit.needs)
        .filter(|need| is_producer(&need.unit) && !need.used.is_nothing())
    {
        let nothing = || RequiredNames {
            used: OutputNames::nothing(),
            values: OutputNames::nothing(),
        };
        let wanted = all.entry(need.unit.clone()).or_insert_with(nothing);
        wanted.used = wanted.used.and(&need.used);
        if matches!(need.link, Link::Passed { .. }) {
            wanted.values = wanted.values.and(&need.used);
        }
    }
    all
}

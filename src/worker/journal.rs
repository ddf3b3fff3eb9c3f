//! What a run writes to the ledger.

use super::Run;
use crate::{
    model::{
        digest::Digest,
        id::UnitId,
        memo::lock,
        outcome::{Diagnostic, Status},
        output::{OutputNames, Outputs},
        secret::Scrubber,
        state::StateSummary,
    },
    repo::fleet::{backend, unit::Unit},
    rollout::{
        immutable,
        inputs::Supplies,
        ownership::Answers,
        record::{Applied, Record},
        sharing,
    },
    system::{clock, secrets},
};

/// An output that holds a known secret is as sensitive as one that says so.
pub(super) fn mark_secrets(outputs: &mut Outputs, scrubber: &Scrubber) {
    for output in outputs.values_mut() {
        output.sensitive |= output.value.as_ref().is_some_and(|value| scrubber.finds(value));
    }
}

impl Run<'_> {
    /// An output also counts as changed if it differs from the ledger's: an apply that was cut short,
    /// or one made elsewhere, may have changed it without its dependents following.
    pub(super) fn compare_with_ledger(&self, id: &UnitId, outputs: &mut Outputs) {
        let seals = self.job.key.seal(outputs, &OutputNames::All);
        if let Some(applied) = lock(&self.ledger).get(id).and_then(|record| record.applied.as_ref()) {
            let is_sealed = |name: &String| self.job.key.private.is_some() || !applied.secret.contains(name);
            for (name, output) in outputs.iter_mut().filter(|(name, _)| is_sealed(name)) {
                output.changed |= applied.seals.get(name) != seals.get(name);
            }
        }
    }

    /// From here on, the state is this unit's.
    pub(super) fn begin(&self, unit: &Unit, state: Option<&StateSummary>) -> Result<(), Diagnostic> {
        self.asked.forget(&unit.id);
        self.update(&unit.id, |record| {
            (record.begun, record.attempted) = (true, self.job.setup.commit.clone());
            record.state.started_empty |= !state.is_some_and(|state| state.has_resources);
            (record.state.last_seen, record.state.address) = (state.cloned(), self.written_address(unit));
        })
    }

    /// Without the environment, which may be what is wrong.
    pub(super) fn written_address(&self, unit: &Unit) -> Option<Digest> {
        backend::identity(unit, &self.job.fleet.config, &Default::default())
    }

    pub(super) fn note_state(&self, id: &UnitId, state: &StateSummary) -> Result<(), Diagnostic> {
        let is_known = lock(&self.ledger).get(id).is_some_and(|record| record.state.last_seen.as_ref() == Some(state));
        if is_known { Ok(()) } else { self.update(id, |record| record.state.last_seen = Some(state.clone())) }
    }

    /// Units that were applied before lineages were kept get theirs, so that they need not be asked again.
    pub fn note_answers(&self, answers: &Answers) -> Result<(), Diagnostic> {
        for (id, answer) in answers {
            let fingerprint = self.job.fleet.units.get(id).map(|unit| unit.fingerprint);
            let lacks_one = |record: &Record| {
                record.state.last_seen.is_none() && fingerprint.is_some_and(|own| record.is_current(own))
            };
            let is_wanted = lock(&self.ledger).get(id).is_some_and(lacks_one);
            answer
                .iter()
                .flatten()
                .filter(|state| is_wanted && state.has_resources)
                .try_for_each(|state| self.note_state(id, state))?;
        }
        Ok(())
    }

    pub(super) fn note_trouble(&self, id: &UnitId, status: Status) -> Result<(), Diagnostic> {
        self.update(id, |record| record.note_trouble(status == Status::Held, None, clock::now()))
    }

    pub(super) fn record(&self, unit: &Unit, outputs: &Outputs, supplies: &Supplies) -> Result<(), Diagnostic> {
        let key = self.job.key;
        secrets::with(|scrubber| sharing::publishable(unit, outputs, scrubber))?;
        let at = clock::now();
        let old = lock(&self.ledger).get(&unit.id).cloned().unwrap_or_default();
        let mut applied = Applied {
            fingerprint: unit.fingerprint,
            commit: self.job.setup.commit.clone(),
            at,
            first_at: Some(old.applied.as_ref().map_or(at, |old| old.first_at.unwrap_or(old.at))),
            // An apply that did not finish may have changed any output unseen.
            seals: old
                .applied
                .filter(|_| old.trouble.is_none() && old.claims.len() < 2)
                .map(|old| old.seals)
                .unwrap_or_default(),
            immutable: immutable::seals(self.job.fleet, unit, key),
            ..Applied::default()
        };
        self.keep_outputs(&unit.id, outputs, &mut applied);
        for (id, supply) in supplies {
            let needs = unit.needs.iter().filter(|need| need.unit == *id);
            let used = needs.fold(OutputNames::nothing(), |used, need| used.and(&need.used));
            let outputs = &supply.outputs;
            let is_open = |name: &str| {
                used.has(name) && unit.variable(name).is_none_or(|variable| !variable.sensitive && !variable.ephemeral)
            };
            let open = outputs.iter().filter(|(name, output)| !output.sensitive && is_open(name));
            let values = open.filter_map(|(name, output)| Some((name.clone(), output.value.clone()?)));
            applied.handed.insert(id.clone(), values.collect());
            // What another job handed over is only a part of its unit's outputs.
            if !self.job.handed.contains_key(id) {
                self.refresh(id, outputs)?;
            }
            let mut consumed = key.seal(outputs, &used);
            if let Some(upstream) = lock(&self.ledger).get(id).and_then(|record| record.applied.as_ref()) {
                let stamps =
                    upstream.seals.iter().filter(|(name, _)| used.has(name) && upstream.secret.contains(*name));
                consumed.extend(stamps.filter(|_| key.private.is_none()).map(|(name, stamp)| (name.clone(), *stamp)));
            }
            applied.consumed.insert(id.clone(), consumed);
        }
        let applied = Some(secrets::scrubbed(applied));
        self.update(&unit.id, |record| {
            *record = Record { applied, state: std::mem::take(&mut record.state), ..Record::default() }
        })
    }

    /// An upstream that was only read may have been applied elsewhere since the ledger last saw it.
    pub(super) fn refresh(&self, id: &UnitId, outputs: &Outputs) -> Result<(), Diagnostic> {
        let Some(old) = lock(&self.ledger).get(id).and_then(|record| record.applied.clone()) else { return Ok(()) };
        let mut new = old.clone();
        self.keep_outputs(id, outputs, &mut new);
        if new == old { Ok(()) } else { self.update(id, |record| record.applied = Some(new)) }
    }

    pub(super) fn scrub_record(&self, id: &UnitId) -> Result<(), Diagnostic> {
        let Some(old) = lock(&self.ledger).get(id).and_then(|record| record.applied.clone()) else { return Ok(()) };
        let new = secrets::scrubbed(old.clone());
        if new == old { Ok(()) } else { self.update(id, |record| record.applied = Some(new)) }
    }

    fn keep_outputs(&self, id: &UnitId, outputs: &Outputs, applied: &mut Applied) {
        let present =
            outputs.iter().filter_map(|(name, output)| Some((name, output.sensitive, output.value.as_ref()?)));
        let is_shared = |name: &str| self.shared.get(id).is_some_and(|used| used.has(name));
        let (kept, withheld): (Vec<_>, Vec<_>) = present
            .filter(|(.., value)| !value.is_null())
            .partition(|(name, sensitive, _)| !sensitive && is_shared(name));
        applied.outputs = kept.into_iter().map(|(name, _, value)| (name.clone(), value.clone())).collect();
        applied.withheld = withheld.into_iter().map(|(name, ..)| name.clone()).collect();
        applied.secret = applied.withheld.iter().filter(|name| outputs[*name].sensitive).cloned().collect();
        let old = std::mem::replace(&mut applied.seals, self.job.key.seal(outputs, &OutputNames::All));
        // With no key a secret is not hashed. It gets a stamp instead, which is new whenever it changes.
        for name in &applied.secret {
            let fresh = || Digest::of(format!("{name} {:?} {:?}", applied.at, applied.commit));
            applied
                .seals
                .entry(name.clone())
                .or_insert_with(|| old.get(name).copied().filter(|_| !outputs[name].changed).unwrap_or_else(fresh));
        }
    }

    pub(super) fn forget(&self, id: &UnitId) -> Result<(), Diagnostic> {
        lock(&self.ledger).remove(id);
        self.write(id, None)
    }

    pub(super) fn update(&self, id: &UnitId, change: impl FnOnce(&mut Record)) -> Result<(), Diagnostic> {
        let mut ledger = lock(&self.ledger);
        let record = ledger.entry(id.clone()).or_default();
        change(record);
        self.write(id, Some(record))
    }

    fn write(&self, id: &UnitId, record: Option<&Record>) -> Result<(), Diagnostic> {
        let written = self.job.store.map_or(Ok(()), |store| store.write(id, record));
        written.map_err(|error| Diagnostic::new(format!("{error:#}"), "fix: free some disk space, and run again"))
    }
}

//! What an apply learns of states, so that no unit changes a state that belongs to another.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fs,
    sync::{Arc, OnceLock},
};

use futures_util::{StreamExt, stream};
use tokio::sync::OnceCell;
use tracing::info;

use self::ownership::{Addresses, KnownStates, OwnershipCheck, StateRead, StatesRead};
use super::Work;
use crate::{
    model::{
        digest::Digest,
        id::UnitId,
        memo::Memo,
        outcome::{Diagnostic, Stop},
        plan::Change,
        reason::Reason,
        state::{StateRecord, StateSummary, UnsavedState},
    },
    repo::fleet::{backend, unit::Unit},
    rollout::{ledger::UnitEvent, ownership},
    system::tool::session::Session,
    worker::Worker,
};

pub struct States {
    known: RefCell<KnownStates>,
    /// Each state is read once, however many units ask.
    read: RefCell<BTreeMap<UnitId, Arc<OnceCell<StateRead>>>>,
    /// For each backend that had no state, the unit that began to apply on it.
    first_on_backend: Memo<Digest, UnitId>,
    addresses: OnceLock<Addresses>,
}

impl States {
    pub fn new(known: KnownStates) -> Self {
        Self {
            known: known.into(),
            read: RefCell::default(),
            first_on_backend: Memo::default(),
            addresses: OnceLock::new(),
        }
    }

    pub fn note(&self, id: &UnitId, event: &UnitEvent) {
        if let UnitEvent::Started(_) = event {
            // Whoever asks from now on waits for the unit's working folder, and so for the end of the apply.
            self.read.borrow_mut().remove(id);
        }
        self.known.borrow_mut().note(id, event);
    }
}

/// A plan, and the state that it was made on.
#[derive(Clone, Copy)]
pub struct PlanOnState<'a> {
    pub unit: &'a Unit,
    pub state: Option<&'a StateSummary>,
    pub changes: &'a [Change],
}

impl Work<'_> {
    pub(super) async fn read_and_note_state(
        &self,
        id: &UnitId,
        session: &Session<'_>,
    ) -> Result<Option<StateSummary>, Stop> {
        let state = session.pull_state().await?.map(|(summary, _)| summary);
        match &state {
            Some(state) => info!(
                "{id}: its state has the lineage {}, at serial {}",
                state.lineage, state.serial
            ),
            None => info!("{id}: it has no state yet"),
        }
        self.states
            .read
            .borrow_mut()
            .insert(id.clone(), Arc::new(OnceCell::from(Ok(state.clone()))));
        self.note_unsaved_states(id, state.as_ref())?;
        Ok(state)
    }

    /// Whether something that the ledger knows nothing of has written the state, such as the bare tool.
    pub(super) fn is_written_unseen(&self, id: &UnitId, state: Option<&StateSummary>) -> bool {
        let last_seen = self.states.known.borrow().record_of(id).last_seen;
        last_seen
            .zip(state)
            .is_some_and(|(was, now)| was.lineage == now.lineage && was.serial < now.serial)
    }

    /// Why the state may belong to another unit. The check may leave `session` parked.
    pub(super) async fn doubt_about(
        &self,
        plan: PlanOnState<'_>,
        session: &mut Session<'_>,
    ) -> Result<Option<Reason>, Stop> {
        if let Some(cause) = self.check(plan, |check| check.reason_to_hold()) {
            return Ok(Some(cause));
        }
        let others = self.check(plan, |check| check.possible_owners(|| self.addresses()));
        if others.is_empty() {
            return Ok(None);
        }
        // The other units may be asking for this unit's state at the same time.
        session.park()?;
        let read = async |id: UnitId| {
            let cell = self
                .states
                .read
                .borrow_mut()
                .entry(id.clone())
                .or_default()
                .clone();
            let other = &self.access.worker.head.units[&id];
            (
                id,
                cell.get_or_init(|| self.access.read_state(other, plan.unit))
                    .await
                    .clone(),
            )
        };
        let read: StatesRead = stream::iter(others)
            .map(read)
            .buffer_unordered(self.access.worker.jobs)
            .collect()
            .await;
        let learned = self.states.known.borrow().learned_from(&read);
        for (id, record) in &learned {
            self.tell(id, UnitEvent::StateSeen(record.clone()))?;
        }
        Ok(self.check(plan, |check| {
            check.reason_to_hold_among(&read, || self.addresses())
        }))
    }

    /// Checks once more, and reports the intent to apply. It is not async, so no other unit can come in between.
    pub(super) fn begin_apply(
        &self,
        plan: PlanOnState<'_>,
        session: &Session<'_>,
    ) -> Result<(), Stop> {
        let id = &plan.unit.id;
        if let Some(cause) = self.check(plan, |check| check.reason_to_hold()) {
            return Err(Stop::Held(cause));
        }
        // Two new units on one backend without locks have no lineage yet to tell them by.
        if let Some(backend) = session.backend()
            && plan.state.is_none()
        {
            let first = self.states.first_on_backend.get(backend, || id.clone());
            if first != *id {
                return Err(Stop::Held(Reason::StateIsOwned(first)));
            }
        }
        self.tell(id, UnitEvent::Started(self.access.worker.commit.clone()))?;
        if !plan.changes.is_empty() {
            self.tell(id, UnitEvent::ChangesBegun)?;
        }
        self.update_state(id, |record| {
            record.started_empty |= !plan.state.is_some_and(|state| state.has_resources);
            record.last_seen = plan.state.cloned();
            record.address = self.written_address(plan.unit);
        })?;
        Ok(())
    }

    pub(super) fn update_state(
        &self,
        id: &UnitId,
        change: impl FnOnce(&mut StateRecord),
    ) -> Result<(), Diagnostic> {
        let old = self.states.known.borrow().record_of(id);
        let mut new = old.clone();
        change(&mut new);
        if new == old {
            Ok(())
        } else {
            self.tell(id, UnitEvent::StateSeen(new))
        }
    }

    /// Brings the unit's record in line with its files, and with the state that its backend has `now`. Returns the
    /// unsaved states that are new.
    pub(super) fn note_unsaved_states(
        &self,
        id: &UnitId,
        now: Option<&StateSummary>,
    ) -> Result<Vec<UnsavedState>, Diagnostic> {
        let old = self.states.known.borrow().record_of(id);
        let is_recovered =
            |unsaved: &UnsavedState| ownership::is_recovered(unsaved, old.last_seen.as_ref(), now);
        let (recovered, left): (Vec<_>, Vec<_>) = self
            .access
            .worker
            .unsaved_states(id)
            .into_iter()
            .partition(|(unsaved, _)| is_recovered(unsaved));
        let was_pushed = !recovered.is_empty() || old.unsaved.iter().any(is_recovered);
        for (_, file) in recovered {
            // Only the serial shows that the state was pushed, which is too little to delete the file on.
            fs::rename(&file, file.with_extension("recovered")).ok();
        }
        let new: Vec<_> = left
            .into_iter()
            .map(|(unsaved, _)| unsaved)
            .filter(|unsaved| old.unsaved.iter().all(|known| known.place != unsaved.place))
            .collect();
        self.update_state(id, |record| {
            record.unsaved.retain(|unsaved| !is_recovered(unsaved));
            record.unsaved.extend(new.iter().cloned());
            if was_pushed && let Some(now) = now {
                record.last_seen = Some(now.clone());
            }
        })?;
        Ok(new)
    }

    fn check<T>(
        &self,
        PlanOnState {
            unit,
            state,
            changes,
        }: PlanOnState<'_>,
        ask: impl FnOnce(&OwnershipCheck<'_>) -> T,
    ) -> T {
        let head = self.access.worker.head;
        let known = &self.states.known.borrow();
        ask(&OwnershipCheck {
            head,
            known,
            id: &unit.id,
            state,
            address: self.written_address(unit),
            changes,
        })
    }

    /// The hash of the state's address without the environment, since the environment may be what is wrong.
    fn written_address(&self, unit: &Unit) -> Option<Digest> {
        backend::address_hash(unit, &self.fleet.config, &Default::default())
    }

    fn addresses(&self) -> &Addresses {
        let Worker {
            head, template_env, ..
        } = self.access.worker;
        let address = |unit: &Unit| {
            Some((
                unit.id.clone(),
                backend::address_hash(unit, &head.config, template_env)?,
            ))
        };
        self.states
            .addresses
            .get_or_init(|| head.units.values().filter_map(address).collect())
    }
}

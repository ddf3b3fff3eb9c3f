//! Opens a unit's backend, where the unit may have no state yet.
//!
//! Several backends write an empty state as soon as a missing one is read. An identity that only reads cannot do that,
//! so a plan uses an empty local state in its place. And PostgreSQL lets only one state be created at a time.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

use super::{Work, upstreams::Given};
use crate::{
    model::{
        outcome::{Remark, RemarkKind},
        value::Value,
    },
    repo::fleet::{backend, unit::Unit},
    rollout::inputs::sets,
    system::tool::session::{Errors, Session},
};

/// The backends that write on the first read even in the default workspace.
const WRITE_A_DEFAULT_STATE: [&str; 4] = ["azurerm", "gcs", "kubernetes", "pg"];

impl<'a> Work<'a> {
    /// The remark says if the plan will not be made on the unit's own backend, and why.
    pub(super) async fn open_to_plan(
        &self,
        unit: &Unit,
        reader: &Unit,
        variables: &Value,
        given: &Given,
    ) -> Result<(Session<'a>, Option<Remark>), Errors> {
        let mut session = self.access.enter(unit, reader).await?;
        session.set_variables(variables)?;
        session.set_variable_types(&sets::types(unit, given))?;
        let remark = self.open_backend(&mut session, unit).await?;
        Ok((session, remark))
    }

    pub(super) async fn open_to_read(
        &self,
        unit: &Unit,
        reader: &Unit,
    ) -> Result<Session<'a>, Errors> {
        let mut session = self.access.enter_for_its_state(unit, reader).await?;
        self.open_backend(&mut session, unit).await?;
        Ok(session)
    }

    async fn open_backend(
        &self,
        session: &mut Session<'a>,
        unit: &Unit,
    ) -> Result<Option<Remark>, Errors> {
        let assignment = self.assignment;
        let is_known =
            assignment.last_runs.contains_key(&unit.id) && !assignment.moves.contains_key(&unit.id);
        match backend::kind(unit) {
            Some(kind)
                if !is_known
                    && !assignment.task.changes_anything()
                    && (kind != "local" || unit.workspace.is_some())
                    && !session.is_hosted() =>
            {
                return self.open_without_writing(session, unit, kind).await;
            }
            Some("pg") if !is_known => self.create_in_turn(session, unit).await?,
            _ => self.access.init(session, unit).await?,
        }
        Ok(None)
    }

    async fn open_without_writing(
        &self,
        session: &mut Session<'a>,
        unit: &Unit,
        kind: &str,
    ) -> Result<Option<Remark>, Errors> {
        let address = self.access.address(unit)?;
        let mut opened = self.access.init(session, unit).await;
        if let Some(name) = address.named_workspace() {
            let is_absent = match session.workspaces().await {
                Some(existing) => !existing.iter().any(|other| other == name),
                None => opened.as_ref().is_err_and(lacks_its_table),
            };
            if is_absent {
                session.work_on_an_empty_state(unit, &address).await?;
                return Ok(None);
            }
            return opened.map(|()| None);
        }
        if !WRITE_A_DEFAULT_STATE.contains(&kind) {
            return opened.map(|()| None);
        }

        // The default workspace is listed whether it has a state or not. A backend that lists, and will not open that
        // state, has refused the write.
        if opened.is_ok() {
            opened = session.pull_state().await.map(drop);
        }
        let Err(errors) = opened else {
            return Ok(None);
        };
        if !lacks_its_table(&errors) && session.workspaces().await.is_none() {
            return Err(errors);
        }
        session.work_on_an_empty_state(unit, &address).await?;
        let said = errors.iter().flat_map(|error| error.detail.lines().next());
        let text = format!(
            "Planned on an empty state, since the `{kind}` backend could not create this unit's: {}",
            itertools::join(said, " ")
        );
        Ok(Some(Remark {
            kind: RemarkKind::ToolWarning,
            text,
        }))
    }

    /// Whoever loses the race for a new state gets an error at once, whatever `-lock-timeout` says. The winner may be in
    /// another job, so a lock in this process would not do.
    async fn create_in_turn(&self, session: &mut Session<'a>, unit: &Unit) -> Result<(), Errors> {
        let mut pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(Duration::from_secs(2))
            .with_max_times(10)
            .with_jitter()
            .build();
        loop {
            let created = match self.access.init(session, unit).await {
                Ok(()) => session.pull_state().await.map(drop),
                failed => failed,
            };
            match pauses.next() {
                Some(pause) if created.is_err() && !self.interrupt().is_raised() => {
                    tokio::time::sleep(pause).await
                }
                _ => return created,
            }
        }
    }
}

/// The tools pass on PostgreSQL's message without its code.
fn lacks_its_table(errors: &Errors) -> bool {
    errors.iter().any(|error| {
        let words = itertools::join(error.detail.split_whitespace(), " ");
        words.contains("pq: relation \"") && words.contains("\" does not exist")
    })
}

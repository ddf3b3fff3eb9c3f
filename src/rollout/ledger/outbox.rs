//! What people have been told of, and what is still to be sent.

use std::collections::BTreeSet;

use crate::{
    model::change_name::ChangeName, repo::config::schema::NoticeKind,
    rollout::ledger::LedgerContents,
};

/// A webhook that is down for good must not make the ledger grow for ever.
const MAX_UNSENT: usize = 50;

/// A state that a wave or a change is in. A notice goes out when it is entered. `NoticeKind::Done` stands for a change
/// that is under way, and its notice goes out when that ends.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Situation {
    pub kind: NoticeKind,
    pub wave: Option<String>,
    pub change: Option<ChangeName>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub situation: Situation,
    pub text: String,
    /// The address of the run in Actions.
    pub url: Option<String>,
    pub to: Recipient,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Recipient {
    /// With the name of the secret that holds its address.
    Webhook(String),
    /// A new comment on the change's pull request, with the login to mention.
    Comment(Option<String>),
}

impl LedgerContents {
    pub(super) fn note_situations(&mut self, situations: &BTreeSet<Situation>, notices: &[Notice]) {
        self.situations = situations.iter().cloned().collect();
        self.outbox.extend_from_slice(notices);
        self.outbox
            .drain(..self.outbox.len().saturating_sub(MAX_UNSENT));
    }
}

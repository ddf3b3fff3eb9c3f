//! Whether a fresh plan may be applied.

use super::review::ReviewedChanges;
use crate::{
    model::outcome::{Cause, Outcome, RemarkKind, Status},
    repo::config::Unreviewed,
};

pub struct Permit<'a> {
    pub allow_destroy: bool,
    /// `None` on a laptop, where whoever runs the command is the reviewer.
    pub warrant: Option<&'a ReviewedChanges>,
    pub unreviewed: Unreviewed,
}

impl Permit<'_> {
    /// `mutated` is an immutable path whose value differs from the last apply.
    pub fn objection(&self, planned: &Outcome, mutated: Option<String>) -> Option<Cause> {
        let has = |kind| planned.remarks(kind).next().is_some();
        let consents = |address: &String| self.warrant.is_some_and(|warrant| warrant.consented.contains(address));
        let is_labelled = self.warrant.is_some_and(|warrant| warrant.is_labelled);
        if has(RemarkKind::Denial) {
            Some(Cause::Denied)
        } else if has(RemarkKind::Unreviewed) && self.unreviewed == Unreviewed::Hold {
            Some(Cause::Unreviewed)
        } else if self.allow_destroy {
            None
        } else if !planned.protected.iter().all(consents) {
            Some(Cause::NeedsConsent)
        } else {
            mutated.filter(|_| planned.status == Status::Changes && !is_labelled).map(Cause::Immutable)
        }
    }
}

//! Whether a fresh plan may be applied.

use std::{collections::BTreeMap, sync::LazyLock};

use super::review::ReviewedChanges;
use crate::{
    model::{
        id::UnitId,
        outcome::{Outcome, RemarkKind, Status},
        reason::Reason,
    },
    repo::config::Unreviewed,
};

/// How the plans of an apply are approved. There is no default, so that every caller must choose.
#[derive(Clone)]
pub enum Approval {
    /// A plan must stay within its unit's reviews. A unit that has none may change nothing.
    Reviews(BTreeMap<UnitId, ReviewedChanges>),
    /// A person has agreed beforehand to whatever is planned, as with `--yes`.
    InAdvance,
    /// The plans are shown at the terminal, and applied if the person there agrees.
    AtTerminal,
}

/// Whether `--allow-destroy` was given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Consent {
    Given,
    /// The destroy label of a pull request may still allow what that pull request showed.
    NotGiven,
}

impl Approval {
    /// `None` where a person approves in place of reviews.
    pub fn reviews_of(&self, id: &UnitId) -> Option<&ReviewedChanges> {
        static NOTHING: LazyLock<ReviewedChanges> = LazyLock::new(ReviewedChanges::default);
        match self {
            Self::Reviews(reviews) => Some(reviews.get(id).unwrap_or(&NOTHING)),
            Self::InAdvance | Self::AtTerminal => None,
        }
    }

    /// Why the unit must be held, if it must. `any_change_needs_consent` gives the cause, such as an immutable path whose
    /// value differs from the last apply.
    pub fn reason_to_hold(
        &self,
        planned: &Outcome,
        any_change_needs_consent: Option<Reason>,
        consent: Consent,
        unreviewed: Unreviewed,
    ) -> Option<Reason> {
        let reviews = self.reviews_of(&planned.id);
        let has_remark = |kind| planned.remarks(kind).next().is_some();
        let label_allows =
            |address: &String| reviews.is_some_and(|reviews| reviews.consented.contains(address));
        let has_label = reviews.is_some_and(|reviews| reviews.has_destroy_label);
        if has_remark(RemarkKind::Denial) {
            Some(Reason::Denied)
        } else if has_remark(RemarkKind::Unreviewed) && unreviewed == Unreviewed::Hold {
            Some(Reason::Unreviewed)
        } else if consent == Consent::Given {
            None
        } else if !planned.protected.iter().all(label_allows) {
            Some(Reason::NeedsConsent)
        } else if planned.status == Status::Changes && !has_label {
            any_change_needs_consent
        } else {
            None
        }
    }
}

impl Consent {
    pub fn of_flag(allow_destroy: bool) -> Self {
        if allow_destroy {
            Self::Given
        } else {
            Self::NotGiven
        }
    }
}

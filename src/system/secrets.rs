//! The process-wide scrubber. Code that meets a secret adds it here, and all output is passed through it.

use std::sync::{LazyLock, PoisonError, RwLock};

use crate::model::secret::{Scrub, Scrubber};

static SCRUBBER: LazyLock<RwLock<Scrubber>> = LazyLock::new(RwLock::default);

/// `add` must not print or log: both lock the scrubber too, which would deadlock.
pub fn learn<T>(add: impl FnOnce(&mut Scrubber) -> T) -> T {
    add(&mut SCRUBBER.write().unwrap_or_else(PoisonError::into_inner))
}

pub fn with<T>(look: impl FnOnce(&Scrubber) -> T) -> T {
    look(&SCRUBBER.read().unwrap_or_else(PoisonError::into_inner))
}

pub fn scrub(leaving: &mut impl Scrub) {
    with(|scrubber| leaving.scrub(scrubber));
}

pub fn scrubbed<T: Scrub>(mut leaving: T) -> T {
    scrub(&mut leaving);
    leaving
}

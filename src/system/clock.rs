//! What time it is.

use std::time::UNIX_EPOCH;

use crate::model::time::Moment;

pub fn now() -> Moment {
    Moment(UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs()))
}

//! Time as data. Only `system::clock` knows what time it is.

use std::{
    fmt,
    time::{Duration, UNIX_EPOCH},
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Seconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Moment(pub u64);

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const END_OF_9999: u64 = 253_402_300_799;
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(self.0.min(END_OF_9999))).fmt(f)
    }
}

impl Moment {
    /// Rounded up to a whole second, so that no wait is cut short.
    pub fn plus(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time.as_secs()).saturating_add(u64::from(time.subsec_nanos() > 0)))
    }

    pub fn timestamp(self) -> Timestamp {
        i64::try_from(self.0).ok().and_then(|second| Timestamp::from_second(second).ok()).unwrap_or(Timestamp::MAX)
    }
}

impl From<Timestamp> for Moment {
    fn from(time: Timestamp) -> Self {
        Self(time.as_second().try_into().unwrap_or(0))
    }
}

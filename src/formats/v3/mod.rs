//! Version 3 of the formats that have one.

pub mod ledger;
mod record;

const VERSION: u32 = 3;

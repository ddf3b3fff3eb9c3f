//! Version 1 of each format.

pub mod action;
pub mod cache;
pub mod handoff;
pub mod json;
pub mod ledger;
pub mod markers;
pub mod origin;
pub mod outcome;
pub mod reuse;
pub mod review;

const VERSION: u32 = 1;

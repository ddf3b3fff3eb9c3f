//! One plan: reading it, and deciding whether it may be applied.

pub mod approval;
pub mod json;
pub mod pieces;
#[cfg(test)]
mod recorded_tests;
pub mod review;
pub mod sealed;

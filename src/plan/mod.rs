//! One plan: reading it, and deciding whether it may be applied.

pub mod approval;
pub mod json;
pub mod review;

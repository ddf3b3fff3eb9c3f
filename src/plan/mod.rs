//! One plan: reading it, and deciding whether it may be applied.

pub mod json;
pub mod permit;
pub mod review;

//! What fleetrun stores or prints for programs, by version. A released format never changes its meaning.
//!
//! The types here are apart from those that the logic uses, so that either can change without the other.

#[macro_use]
mod convert;

pub mod artifacts;
pub mod job_output;
pub mod step_input;
#[cfg(test)]
mod tests;
pub mod v1;
pub mod v2;
pub mod v3;

//! What happens after a merge, as decisions: what is due, who may apply it, and within which reviews.
//! docs/architecture.md follows one merge through it.

pub mod batches;
pub mod baton;
pub mod book;
pub mod drift;
pub mod due;
pub mod environment;
pub mod gate;
pub mod identity;
pub mod immutable;
pub mod inputs;
pub mod legs;
pub mod order;
pub mod ownership;
pub mod queue;
pub mod record;
pub mod removal;
pub mod reviews;
pub mod sharing;
#[cfg(test)]
mod simulation;
pub mod status;

//! Every decision about running units: what is due, in which order, with which inputs, and what the ledger makes of
//! the results. A laptop and Actions share all of it, apart from `legs` and `wave`, which split work over jobs.

pub mod applied;
pub mod assignment;
pub mod batches;
pub mod due;
pub mod inputs;
pub mod ledger;
pub mod legs;
pub mod ownership;
pub mod publishing;
pub mod queue;
pub mod removal;
pub mod result;
pub mod reviews;
#[cfg(test)]
mod simulation;
pub mod status;
pub mod upstream;
pub mod wave;

//! Every decision about running units. `ledger` records what happens, and `reconcile` says what may happen next. A laptop
//! and Actions share all of it, apart from `legs`, `wave`, `job`, `spread`, `gate` and `request`, which are about runs
//! and their jobs.

pub mod allowed;
pub mod applied;
pub mod assignment;
pub mod comment_command;
pub mod failures;
pub mod gate;
pub mod history;
pub mod inputs;
pub mod job;
pub mod ledger;
pub mod legs;
pub mod moves;
pub mod overview;
pub mod ownership;
pub mod publishing;
pub mod queue;
pub mod reconcile;
pub mod removal;
pub mod removal_plans;
pub mod request;
pub mod result;
pub mod reuse;
pub mod reviews;
pub mod run_results;
pub mod second_copy;
pub mod shared_state;
#[cfg(test)]
mod simulation;
pub mod spread;
pub mod status;
pub mod unsent;
pub mod upstream;
pub mod wave;
pub mod why;

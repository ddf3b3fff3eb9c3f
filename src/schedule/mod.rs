//! Every decision of a run: what is due, what may start, and with which inputs. Nothing here acts.

pub mod batches;
pub mod drift;
pub mod due;
pub mod environment;
pub mod gate;
pub mod identity;
pub mod immutable;
pub mod inputs;
pub mod ownership;
pub mod permit;
pub mod queue;
pub mod removal;
pub mod sharing;

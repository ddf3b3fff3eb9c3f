//! Where the ledger is kept: in sled on a laptop, and on a git branch in Actions.

pub mod branch;
pub mod shared;
pub mod sled;

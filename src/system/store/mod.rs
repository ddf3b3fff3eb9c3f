//! Where the ledger is kept: in sled on a laptop, and on a git branch in Actions.

pub mod branch;
pub mod held;
pub mod last_copy;
pub mod shared;
pub mod sled;

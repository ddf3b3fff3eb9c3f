//! What a unit's tool is given.

pub mod environment;
pub mod identity;
pub mod terragrunt;
pub mod variables;

//! What a unit's tool is given.

pub mod command;
pub mod environment;
pub mod fed;
pub mod identity;
pub mod outside;
pub mod resources;
pub mod sets;
pub mod shown;
pub mod terragrunt;
pub mod tokens;
pub mod variables;

//! The words of the product as types. Nothing here reads a file, a clock or the environment.

pub mod difference;
pub mod digest;
pub mod entries;
pub mod id;
pub mod key;
pub mod outcome;
pub mod output;
pub mod path;
pub mod plan;
pub mod problem;
pub mod record;
pub mod review;
pub mod secret;
pub mod state;
pub mod stored;
pub mod text;
pub mod value;

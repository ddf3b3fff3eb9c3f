//! The types that all other modules share. Nothing here reads a file, a clock or the environment.

pub mod change_name;
pub mod difference;
pub mod digest;
pub mod edit;
pub mod entries;
pub mod hash_key;
pub mod id;
pub mod key;
pub mod memo;
pub mod outcome;
pub mod output;
pub mod path;
pub mod plain_words;
pub mod plan;
pub mod problem;
pub mod reason;
pub mod secret;
pub mod state;
pub mod text;
pub mod time;
pub mod value;

//! GitHub: the runner's files and variables, the REST API, artifacts and the cache.

pub mod api;
pub mod app;
pub mod artifacts;
pub mod cache;
pub mod comment;
pub mod environments;
pub mod event;
pub mod issue;
pub mod merges;
mod results;
pub mod runner;
pub mod runs;
pub mod settings;

//! A file for each command.

pub mod affected;
mod apply;
pub mod check;
pub mod drift;
pub mod graph;
pub mod init;
pub mod ledger;
pub mod recover;
pub mod render;
pub mod run;
pub mod summarize;
pub mod workflows;

//! A file for each command.

pub mod affected;
pub mod apply;
pub mod apply_remote;
pub mod check;
pub mod doctor;
pub mod drift;
pub mod exec;
pub mod forget;
pub mod graph;
pub mod init;
pub mod log;
pub mod plan;
pub mod recover;
pub mod render;
pub mod rollout;
pub mod status;
mod steer;
pub mod summarize;
pub mod verify;
pub mod why;
pub mod workflows;

//! Everything outside this process: git, the tools, GitHub, clouds, the disk and the terminal. It decides nothing.

pub mod capacity;
pub mod clock;
pub mod credentials;
pub mod git;
pub mod github;
pub mod http;
pub mod log;
pub mod outside_files;
pub mod progress;
pub mod scratch;
pub mod secrets;
pub mod store;
pub mod terminal;
pub mod tool;
pub mod workdir;

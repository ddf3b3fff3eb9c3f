//! Stories told to the real binary, with real git and real tools. Only remote services are faked.

mod action;
mod adoption;
mod applying;
mod check;
mod commands;
mod comment;
mod config;
mod credentials;
mod faults;
mod formats;
mod limits;
mod matrix;
mod operating;
mod rollout;
mod running;
mod selection;
mod selection_oracle;
mod sharing;
mod stacks;
mod support;
mod terragrunt;
mod versions;

//! fleetrun turns a change to a fleet repository into the smallest correct set of Terraform runs.
//!
//! Its interface is the command line and the GitHub Action, and the library offers exactly that.
//! docs/architecture.md follows one change through the modules. The layers with `forbid` are pure: clippy.toml lists
//! what they may not use.

mod app;
#[cfg_attr(
    not(test),
    forbid(
        clippy::disallowed_macros,
        clippy::disallowed_methods,
        clippy::disallowed_types
    )
)]
mod formats;
#[cfg_attr(
    not(test),
    forbid(
        clippy::disallowed_macros,
        clippy::disallowed_methods,
        clippy::disallowed_types
    )
)]
mod model;
#[cfg_attr(
    not(test),
    forbid(
        clippy::disallowed_macros,
        clippy::disallowed_methods,
        clippy::disallowed_types
    )
)]
mod plan;
#[cfg_attr(
    not(test),
    forbid(
        clippy::disallowed_macros,
        clippy::disallowed_methods,
        clippy::disallowed_types
    )
)]
mod repo;
#[cfg_attr(
    not(test),
    forbid(
        clippy::disallowed_macros,
        clippy::disallowed_methods,
        clippy::disallowed_types
    )
)]
mod report;
#[cfg_attr(
    not(test),
    forbid(
        clippy::disallowed_macros,
        clippy::disallowed_methods,
        clippy::disallowed_types
    )
)]
mod rollout;
#[cfg(test)]
mod simulation;
mod system;
#[cfg(test)]
mod testing;
mod worker;

use std::process::ExitCode;

/// Enough for the deepest input that the readers' limits let through. Only what is used is backed by memory.
const STACK_BYTES: usize = 128 << 20;

/// Runs fleetrun with this process's arguments and environment.
pub fn main() -> ExitCode {
    if let Some(code) = system::tool::relay::main() {
        return code;
    }
    // This fails only if the caller has set up a pool already, which then serves.
    rayon::ThreadPoolBuilder::new()
        .stack_size(STACK_BYTES)
        .build_global()
        .ok();
    match std::thread::Builder::new()
        .stack_size(STACK_BYTES)
        .spawn(app::cli::main)
    {
        Ok(thread) => thread
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        Err(error) => {
            system::terminal::note(&format!("error: cannot start: {error}"));
            ExitCode::from(2)
        }
    }
}

//! fleetrun turns a change to a fleet repository into the smallest correct set of Terraform runs.
//!
//! Its interface is the command line and the GitHub Action, and the library offers exactly that.
//! docs/architecture.md follows one change through the modules.

mod app;
mod formats;
mod model;
mod plan;
mod repo;
mod report;
mod rollout;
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
    rayon::ThreadPoolBuilder::new().stack_size(STACK_BYTES).build_global().ok();
    match std::thread::Builder::new().stack_size(STACK_BYTES).spawn(app::cli::main) {
        Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        Err(error) => {
            system::terminal::note(&format!("error: cannot start: {error}"));
            ExitCode::from(2)
        }
    }
}

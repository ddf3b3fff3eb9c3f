//! One child process, and how it is interrupted.

use std::{
    io,
    io::IsTerminal,
    os::unix::process::ExitStatusExt,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
    sync::watch,
    time::{sleep, timeout},
};

use super::pipes::Pipes;
use crate::system::terminal;

/// After an interrupt, how long a command that writes no state gets before a second, and then before it is killed.
const PATIENCE: [Duration; 2] = [Duration::from_secs(7), Duration::from_secs(3)];
/// How long output is waited for once a command has ended. A wrapper's `tee` needs a moment; a tunnel never ends.
const LAST_OUTPUT: Duration = Duration::from_secs(1);

/// One job may run several waves, and a signal is meant for them all.
static WAS_SIGNALLED: AtomicBool = AtomicBool::new(false);

/// What becomes of a command that does not end when it is interrupted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfStuck {
    /// It may be saving a state.
    Wait,
    Kill,
}

/// Raised by the first SIGINT, SIGTERM or SIGHUP, or by a timeout. Later ones are swallowed: a tool that is interrupted
/// twice exits without saving its state.
#[derive(Clone)]
pub struct Interrupt(watch::Receiver<bool>);

pub struct Finished {
    pub success: bool,
    pub stdout: String,
    pub stderr: String,
}

impl Interrupt {
    pub fn listen(deadline: Option<std::time::Instant>) -> io::Result<Self> {
        let (raise, raised) = watch::channel(WAS_SIGNALLED.load(Ordering::SeqCst));
        for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
            let (mut signals, raise) = (signal(kind)?, raise.clone());
            tokio::spawn(async move {
                while signals.recv().await.is_some() {
                    WAS_SIGNALLED.store(true, Ordering::SeqCst);
                    raise.send_replace(true);
                }
            });
        }
        if let Some(deadline) = deadline {
            raise.send_modify(|raised| *raised |= deadline <= std::time::Instant::now());
            tokio::spawn(async move {
                tokio::time::sleep_until(deadline.into()).await;
                terminal::note("The time is up, so the run is interrupted.");
                raise.send_replace(true);
            });
        }
        Ok(Self(raised))
    }

    pub fn is_raised(&self) -> bool {
        *self.0.borrow()
    }

    pub async fn raised(&self) {
        if self.0.clone().wait_for(|raised| *raised).await.is_err() {
            std::future::pending().await
        }
    }
}

/// Runs to the end, even when interrupted. `watch` sees each line as it comes, and whether it is of standard output.
pub async fn run(
    mut command: Command,
    interrupt: &Interrupt,
    if_stuck: IfStuck,
    watch: impl Fn(bool, &str),
) -> io::Result<Finished> {
    if interrupt.is_raised() {
        return Err(io::ErrorKind::Interrupted.into());
    }
    let mut pipes = Pipes::attach(&mut command)?;
    // In a group of its own, the terminal's Ctrl-C does not reach it a second time.
    let mut child = command.process_group(0).spawn()?;
    // It holds the pipes' other ends.
    drop(command);
    let pid = child.id().ok_or(io::ErrorKind::NotFound)?;
    let mut was_killed = false;
    let status = {
        let read_on = async {
            pipes.read_to_end(&watch).await.ok();
            std::future::pending().await
        };
        let stop = async {
            interrupt.raised().await;
            interrupt_once(pid);
            if if_stuck == IfStuck::Kill {
                // On the second, the tool stops waiting for its providers, and still lets go of the lock.
                sleep(PATIENCE[0]).await;
                interrupt_once(pid);
                sleep(PATIENCE[1]).await;
                was_killed = true;
                send(Signal::KILL, Family::of(pid).map_or(vec![pid], |family| family.members));
            }
            std::future::pending().await
        };
        tokio::select! {
            status = child.wait() => status,
            never = read_on => never,
            never = stop => never,
        }?
    };
    timeout(LAST_OUTPUT, pipes.read_to_end(&watch)).await.unwrap_or(Ok(()))?;
    let (stdout, mut stderr) = (pipes.stdout.into_text(), pipes.stderr.into_text());
    if was_killed {
        stderr.push_str("\nIt did not stop when interrupted, and was killed. It may have left the state locked.");
    }
    Ok(Finished { success: status.success(), stdout, stderr })
}

/// Runs with this process's own input and output. Returns the exit status as a shell gives it.
pub async fn run_attached(mut command: Command) -> io::Result<u8> {
    // Only the foreground group may read a terminal, and its Ctrl-C reaches all of that group by itself.
    let is_at_a_terminal = io::stdin().is_terminal();
    if !is_at_a_terminal {
        command.process_group(0);
    }
    let (mut interrupts, mut terminations) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut child = command.spawn()?;
    let pid = child.id().ok_or(io::ErrorKind::NotFound)?;
    let pass_on = async {
        tokio::select! {
            _ = interrupts.recv(), if !is_at_a_terminal => {}
            _ = terminations.recv() => {}
        }
        interrupt_once(pid);
        std::future::pending().await
    };
    let status = tokio::select! { status = child.wait() => status, never = pass_on => never }?;
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.and_then(|code| code.try_into().ok()).unwrap_or(1))
}

fn as_pid(number: u32) -> Option<Pid> {
    Pid::from_raw(i32::try_from(number).ok()?)
}

/// An error means that the process has just ended.
fn send(signal: Signal, processes: Vec<u32>) {
    processes.into_iter().filter_map(as_pid).for_each(|pid| kill_process(pid, signal).unwrap_or_default());
}

/// Signals the innermost tofu or terraform alone. Some wrappers forward a signal and some do not,
/// so signalling the child or its group would interrupt the tool twice or never.
fn interrupt_once(child: u32) {
    let tools = Family::of(child).map(|family| family.innermost_tools()).unwrap_or_default();
    if let Some(group) = as_pid(child).filter(|_| tools.is_empty()) {
        kill_process_group(group, Signal::INT).ok();
    }
    send(Signal::INT, tools);
}

/// A child, and all that it has started.
struct Family {
    system: System,
    members: Vec<u32>,
}

impl Family {
    fn of(child: u32) -> Option<Self> {
        let mut system = System::new().ok()?;
        system.refresh_processes_specifics(ProcessesToUpdate::All, true, ProcessRefreshKind::nothing().without_tasks());
        let mut family = Self { system, members: Vec::new() };
        let all = family.system.processes().keys().map(|pid| pid.as_u32());
        family.members = all.filter(|pid| family.ancestors(*pid).any(|above| above == child)).collect();
        Some(family)
    }

    /// From the process itself.
    fn ancestors(&self, pid: u32) -> impl Iterator<Item = u32> {
        let parent = |pid: &u32| Some(self.system.process(sysinfo::Pid::from_u32(*pid))?.parent()?.as_u32());
        std::iter::successors(Some(pid), parent)
    }

    fn innermost_tools(&self) -> Vec<u32> {
        let is_tool = |pid: &u32| {
            let process = self.system.process(sysinfo::Pid::from_u32(*pid));
            process.is_some_and(|process| {
                ["tofu", "terraform", "tofu-bin", "terraform-bin"].iter().any(|name| process.name() == *name)
            })
        };
        let tools: Vec<u32> = self.members.iter().copied().filter(is_tool).collect();
        let has_tool_below =
            |tool: u32| tools.iter().any(|other| self.ancestors(*other).skip(1).any(|above| above == tool));
        tools.iter().copied().filter(|tool| !has_tool_below(*tool)).collect()
    }
}

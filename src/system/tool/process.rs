//! One child process, and how it is interrupted.

use std::{
    io::{self, IsTerminal},
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use tokio::{
    process::{Child, Command},
    signal::unix::{SignalKind, signal},
    sync::watch,
    task::JoinSet,
    time::sleep,
};

use super::pipes::Pipes;
use crate::system::terminal;

/// After an interrupt, how long a command that writes no state gets before a second interrupt.
const BEFORE_SECOND_INTERRUPT: Duration = Duration::from_secs(7);
/// After the second interrupt, how long the command gets before it is killed.
const BEFORE_KILL: Duration = Duration::from_secs(3);

/// One job may run several waves, and a signal is meant for them all.
static WAS_SIGNALLED: AtomicBool = AtomicBool::new(false);

/// What becomes of a command that does not end when it is interrupted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfStuck {
    /// The command may be saving a state.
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

struct ChildExit {
    status: ExitStatus,
    /// Whether the child was killed because it did not stop when interrupted.
    was_killed: bool,
}

impl Interrupt {
    pub fn listen(deadline: Option<std::time::Instant>) -> io::Result<Self> {
        let (raise, raised) = watch::channel(WAS_SIGNALLED.load(Ordering::SeqCst));
        for kind in [
            SignalKind::interrupt(),
            SignalKind::terminate(),
            SignalKind::hangup(),
        ] {
            let mut signals = signal(kind)?;
            let raise = raise.clone();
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
///
/// On a runtime with worker threads, output is read and an interrupt is passed on even while the calling task is blocked.
pub async fn run(
    mut command: Command,
    interrupt: &Interrupt,
    if_stuck: IfStuck,
    watch: impl Fn(bool, &str),
) -> io::Result<Finished> {
    if interrupt.is_raised() {
        return Err(io::ErrorKind::Interrupted.into());
    }
    let (announce_end, has_ended) = watch::channel(false);
    let pipes = Pipes::attach(&mut command, has_ended)?;
    // In a process group of its own, the child does not get the terminal's Ctrl-C as a second interrupt.
    let child = command.process_group(0).spawn()?;
    // `command` holds the write ends of the pipes, which would keep them from closing.
    drop(command);
    let interrupt = interrupt.clone();
    let exit = in_a_task(async move {
        let exit = supervise(child, &interrupt, if_stuck).await;
        announce_end.send_replace(true);
        exit
    });
    let (exit, output) = tokio::join!(exit, pipes.read_to_end(watch));
    let ChildExit { status, was_killed } = exit?;
    let (stdout, mut stderr) = output?;
    if was_killed {
        stderr.push_str("\nIt did not stop when interrupted, and was killed. It may have left the state locked.");
    }
    Ok(Finished {
        success: status.success(),
        stdout,
        stderr,
    })
}

/// Starts `work` at once in a task of its own. The task is cancelled if the returned future is dropped.
fn in_a_task<T: Send + 'static>(
    work: impl Future<Output = io::Result<T>> + Send + 'static,
) -> impl Future<Output = io::Result<T>> {
    let mut task = JoinSet::new();
    task.spawn(work);
    async move { task.join_next().await.ok_or(io::ErrorKind::NotFound)?? }
}

/// Waits for the child, and passes an interrupt on. One task does both, so a child that has ended is never signalled.
async fn supervise(
    mut child: Child,
    interrupt: &Interrupt,
    if_stuck: IfStuck,
) -> io::Result<ChildExit> {
    let pid = child.id().ok_or(io::ErrorKind::NotFound)?;
    let mut was_killed = false;
    let stop = async {
        interrupt.raised().await;
        interrupt_once(pid);
        if if_stuck == IfStuck::Kill {
            // On a second interrupt, the tool stops waiting for its providers, and still lets go of the lock.
            sleep(BEFORE_SECOND_INTERRUPT).await;
            interrupt_once(pid);
            sleep(BEFORE_KILL).await;
            was_killed = true;
            send(
                Signal::KILL,
                Family::of(pid).map_or(vec![pid], |family| family.members),
            );
        }
        std::future::pending().await
    };
    let status = tokio::select! {
        biased;
        status = child.wait() => status,
        never = stop => never,
    }?;
    Ok(ChildExit { status, was_killed })
}

/// Runs with this process's own input and output. Returns the exit status as a shell gives it.
pub async fn run_attached(mut command: Command) -> io::Result<u8> {
    // Only the foreground group may read a terminal, and its Ctrl-C reaches all of that group by itself.
    let is_at_a_terminal = io::stdin().is_terminal();
    if !is_at_a_terminal {
        command.process_group(0);
    }
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut terminations = signal(SignalKind::terminate())?;
    let mut child = command.spawn()?;
    let pid = child.id().ok_or(io::ErrorKind::NotFound)?;
    let pass_on = async move {
        tokio::select! {
            _ = interrupts.recv(), if !is_at_a_terminal => {}
            _ = terminations.recv() => {}
        }
        interrupt_once(pid);
        std::future::pending().await
    };
    let wait = async move {
        tokio::select! {
            status = child.wait() => status,
            never = pass_on => never,
        }
    };
    let status = in_a_task(wait).await?;
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.and_then(|code| code.try_into().ok()).unwrap_or(1))
}

fn as_pid(number: u32) -> Option<Pid> {
    Pid::from_raw(i32::try_from(number).ok()?)
}

fn send(signal: Signal, processes: Vec<u32>) {
    for pid in processes.into_iter().filter_map(as_pid) {
        // An error means that the process has just ended.
        kill_process(pid, signal).ok();
    }
}

/// Signals the innermost tofu or terraform alone. Some wrappers forward a signal and some do not,
/// so signalling the child or its group would interrupt the tool twice or never.
fn interrupt_once(child: u32) {
    let tools = Family::of(child)
        .map(|family| family.innermost_tools())
        .unwrap_or_default();
    if tools.is_empty()
        && let Some(group) = as_pid(child)
    {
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
        system.refresh_processes_specifics(
            ProcessesToUpdate::All,
            true,
            ProcessRefreshKind::nothing().without_tasks(),
        );
        let mut family = Self {
            system,
            members: Vec::new(),
        };
        let all = family.system.processes().keys().map(|pid| pid.as_u32());
        family.members = all
            .filter(|pid| family.ancestors(*pid).any(|above| above == child))
            .collect();
        Some(family)
    }

    /// The process itself, then its parent, and so on.
    fn ancestors(&self, pid: u32) -> impl Iterator<Item = u32> {
        let parent = |pid: &u32| {
            Some(
                self.system
                    .process(sysinfo::Pid::from_u32(*pid))?
                    .parent()?
                    .as_u32(),
            )
        };
        std::iter::successors(Some(pid), parent)
    }

    fn innermost_tools(&self) -> Vec<u32> {
        let is_tool = |pid: &u32| {
            let process = self.system.process(sysinfo::Pid::from_u32(*pid));
            process.is_some_and(|process| {
                ["tofu", "terraform", "tofu-bin", "terraform-bin"]
                    .iter()
                    .any(|name| process.name() == *name)
            })
        };
        let tools: Vec<u32> = self.members.iter().copied().filter(is_tool).collect();
        let has_tool_below = |tool: u32| {
            tools
                .iter()
                .any(|other| self.ancestors(*other).skip(1).any(|above| above == tool))
        };
        tools
            .iter()
            .copied()
            .filter(|tool| !has_tool_below(*tool))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, thread};

    use super::*;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn a_child_finishes_a_megabyte_of_output_while_the_calling_task_is_blocked() {
        let folder = tempfile::tempdir().unwrap();
        let marker = folder.path().join("finished");
        let mut command = Command::new("/bin/sh");
        command
            .args(["-ec", "seq 1 200000; : > finished"])
            .current_dir(folder.path());
        let never_raised = Interrupt(watch::channel(false).1);

        let lines = RefCell::new(Vec::new());
        let block_at_the_first_line = |_, line: &str| {
            if lines.borrow().is_empty() {
                // The limit only keeps a failure from hanging.
                for _ in 0..6000 {
                    if marker.exists() {
                        break;
                    }
                    thread::sleep(Duration::from_millis(10));
                }
                assert!(marker.exists(), "the child has stalled on a full pipe");
            }
            lines.borrow_mut().push(line.to_owned());
        };
        let finished = run(
            command,
            &never_raised,
            IfStuck::Wait,
            block_at_the_first_line,
        )
        .await
        .unwrap();

        let expected: Vec<String> = (1..=200_000).map(|number| number.to_string()).collect();
        assert!(finished.success);
        assert!(
            lines.into_inner() == expected,
            "`watch` must see every line, whole and in order"
        );
        assert!(
            finished.stdout == expected.join("\n") + "\n",
            "standard output must be whole"
        );
    }
}

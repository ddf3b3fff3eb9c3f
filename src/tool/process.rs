//! One child process, and how it is interrupted.

use std::{io, process::Stdio, time::Duration};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::Command,
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use crate::terminal;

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
    pub fn listen(timeout: Option<Duration>) -> io::Result<Self> {
        let (raise, raised) = watch::channel(false);
        for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
            let (mut signals, raise) = (signal(kind)?, raise.clone());
            tokio::spawn(async move {
                while signals.recv().await.is_some() {
                    raise.send_replace(true);
                }
            });
        }
        if let Some(timeout) = timeout {
            tokio::spawn(async move {
                tokio::time::sleep(timeout).await;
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

/// Runs to the end, even when interrupted, and shows `watch` each line of standard output as it comes.
pub async fn run(mut command: Command, interrupt: &Interrupt, watch: &(dyn Fn(&str) + Sync)) -> io::Result<Finished> {
    if interrupt.is_raised() {
        return Err(io::ErrorKind::Interrupted.into());
    }
    // In a group of its own, the terminal's Ctrl-C does not reach it a second time.
    let mut child =
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let (pid, stdout, stderr) = (child.id(), child.stdout.take(), child.stderr.take());
    let (stdout, mut stderr) = stdout.zip(stderr).ok_or(io::ErrorKind::BrokenPipe)?;
    let read_stdout = async {
        let (mut lines, mut all) = (BufReader::new(stdout).split(b'\n'), String::new());
        while let Some(line) = lines.next_segment().await? {
            let line = String::from_utf8_lossy(&line);
            watch(&line);
            all.extend([&*line, "\n"]);
        }
        io::Result::Ok(all)
    };
    let mut errors = Vec::new();
    let (stdout, status) = {
        let mut work =
            std::pin::pin!(async { tokio::join!(read_stdout, stderr.read_to_end(&mut errors), child.wait()) });
        let (stdout, _, status) = tokio::select! {
            done = &mut work => done,
            () = interrupt.raised() => {
                pid.into_iter().for_each(interrupt_once);
                work.await
            }
        };
        (stdout?, status?)
    };
    Ok(Finished { success: status.success(), stdout, stderr: String::from_utf8_lossy(&errors).into_owned() })
}

/// Signals the innermost tofu or terraform alone. Some wrappers forward a signal and some do not,
/// so signalling the child or its group would interrupt the tool twice or never.
fn interrupt_once(child: u32) {
    let pid = |number: u32| Pid::from_raw(i32::try_from(number).ok()?);
    let tools = innermost_tools(child).unwrap_or_default();
    // An error means that the process has just ended.
    for tool in tools.iter().filter_map(|tool| pid(*tool)) {
        kill_process(tool, Signal::INT).ok();
    }
    if let Some(group) = pid(child).filter(|_| tools.is_empty()) {
        kill_process_group(group, Signal::INT).ok();
    }
}

fn innermost_tools(child: u32) -> Option<Vec<u32>> {
    let mut system = System::new().ok()?;
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, ProcessRefreshKind::nothing().without_tasks());
    let ancestors = |pid: sysinfo::Pid| std::iter::successors(Some(pid), |pid| system.process(*pid)?.parent());
    let is_tool = |process: &&sysinfo::Process| ["tofu", "terraform"].iter().any(|name| process.name() == *name);
    let tools: Vec<_> = system
        .processes()
        .values()
        .filter(is_tool)
        .map(sysinfo::Process::pid)
        .filter(|pid| ancestors(*pid).any(|above| above.as_u32() == child))
        .collect();
    let innermost =
        tools.iter().filter(|tool| !tools.iter().any(|other| ancestors(*other).skip(1).any(|above| above == **tool)));
    Some(innermost.map(|tool| tool.as_u32()).collect())
}

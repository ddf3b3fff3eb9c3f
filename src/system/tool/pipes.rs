//! A child's standard output and error, read so that the child does not depend on fleetrun staying alive.
//!
//! Each pipe is read in a task of its own. The caller's task may block for seconds, as when it pushes the ledger, and a
//! child whose pipe is full would stall for as long.

use std::{
    io,
    io::{PipeReader, PipeWriter},
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use tokio::{
    io::Interest,
    net::unix::pipe::Receiver,
    process::{Child, Command},
    sync::{mpsc, watch},
    time::sleep,
};

/// A tool that writes to a pipe with no reader is killed by SIGPIPE, perhaps in mid-apply with its state unsaved. So
/// this script keeps the read ends of both pipes open, as its stdin and stderr. It starts to drain them when a third
/// pipe, on its stdout, closes. That happens when fleetrun dies, or stops waiting for a hook's background process.
const HOLD_THEN_EMPTY: &str =
    "read -r _ <&1; command -p cat <&2 >/dev/null & command -p cat >/dev/null; wait";
/// How long a pipe is still read once the command has ended. A wrapper's `tee` needs a moment; a tunnel never ends.
const LAST_OUTPUT: Duration = Duration::from_secs(1);

pub struct Pipes {
    /// What the two reading tasks have found, in order, each event with whether it is of standard output.
    events: mpsc::UnboundedReceiver<(bool, PipeEvent)>,
    holder: Child,
    /// The write end of the third pipe of `HOLD_THEN_EMPTY`.
    _keeps_holder_waiting: Arc<PipeWriter>,
}

enum PipeEvent {
    Bytes(Vec<u8>),
    /// Every writer has closed the pipe.
    Closed,
    Failed(io::Error),
}

/// The task that reads one pipe.
struct PipeTask {
    /// Left blocking, since the `holder` process shares that flag. So only bytes known to be available are read.
    reader: Receiver,
    is_stdout: bool,
    events: mpsc::UnboundedSender<(bool, PipeEvent)>,
    /// The holder must not drain the pipe while this task lives. If it took bytes that this task had just counted, the
    /// task's read would block.
    _keeps_holder_waiting: Arc<PipeWriter>,
}

/// What the caller has received of one pipe.
#[derive(Default)]
struct PipeText {
    bytes: Vec<u8>,
    /// Where the line starts that `watch` has not seen yet.
    line_start: usize,
    is_closed: bool,
}

impl Pipes {
    /// Reading starts at once. `has_ended` must turn true when the command ends.
    pub fn attach(command: &mut Command, has_ended: watch::Receiver<bool>) -> io::Result<Self> {
        let (stdout, to_stdout) = io::pipe()?;
        let (stderr, to_stderr) = io::pipe()?;
        let (holder_waits_on, keeps_holder_waiting) = io::pipe()?;
        let holder = Command::new("/bin/sh")
            .args(["-c", HOLD_THEN_EMPTY])
            .env_clear()
            .current_dir("/")
            .process_group(0)
            .stdin(stdout.try_clone()?)
            .stderr(stderr.try_clone()?)
            .stdout(Stdio::from(holder_waits_on))
            .spawn()?;
        command.stdout(to_stdout).stderr(to_stderr);

        let keeps_holder_waiting = Arc::new(keeps_holder_waiting);
        let (sender, events) = mpsc::unbounded_channel();
        let pipes: [(PipeReader, bool); 2] = [(stdout, true), (stderr, false)];
        for (pipe, is_stdout) in pipes {
            let task = PipeTask {
                reader: Receiver::from_owned_fd_unchecked(pipe.into())?,
                is_stdout,
                events: sender.clone(),
                _keeps_holder_waiting: keeps_holder_waiting.clone(),
            };
            tokio::spawn(task.run(has_ended.clone()));
        }
        Ok(Self {
            events,
            holder,
            _keeps_holder_waiting: keeps_holder_waiting,
        })
    }

    /// Returns standard output and standard error, once both reading tasks have ended and `watch` has seen all that they
    /// read. `watch` sees each line, and whether the line is from standard output.
    pub async fn read_to_end(mut self, watch: impl Fn(bool, &str)) -> io::Result<(String, String)> {
        let mut stdout = PipeText::default();
        let mut stderr = PipeText::default();
        while let Some((is_stdout, event)) = self.events.recv().await {
            let text = if is_stdout { &mut stdout } else { &mut stderr };
            match event {
                PipeEvent::Bytes(bytes) => text.add(&bytes, |line| watch(is_stdout, line)),
                PipeEvent::Closed => text.close(|line| watch(is_stdout, line)),
                PipeEvent::Failed(error) => return Err(error),
            }
            // A child that never pauses must not starve the other units.
            tokio::task::yield_now().await;
        }
        if stdout.is_closed && stderr.is_closed {
            self.holder.start_kill().ok();
        }
        Ok((stdout.into_string(), stderr.into_string()))
    }
}

impl PipeTask {
    /// Ends when the pipe closes, `LAST_OUTPUT` after the command has ended, or when the caller stops waiting.
    async fn run(self, mut has_ended: watch::Receiver<bool>) {
        let time_is_up = async {
            has_ended.wait_for(|has_ended| *has_ended).await.ok();
            sleep(LAST_OUTPUT).await;
        };
        tokio::select! {
            biased;
            () = self.events.closed() => {}
            read = self.read_until_closed() => match read {
                Ok(()) => self.send(PipeEvent::Closed),
                Err(error) => self.send(PipeEvent::Failed(error)),
            },
            () = time_is_up => {
                if let Ok(bytes) = read_what_is_there(&self.reader) {
                    self.send(PipeEvent::Bytes(bytes));
                }
            }
        }
    }

    async fn read_until_closed(&self) -> io::Result<()> {
        loop {
            let ready = self.reader.ready(Interest::READABLE).await?;
            match self.reader.try_io(|| read_what_is_there(&self.reader)) {
                Ok(bytes) => self.send(PipeEvent::Bytes(bytes)),
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Err(_) if ready.is_read_closed() => return Ok(()),
                Err(_) => {}
            }
            // A child that never pauses must not starve other tasks, or keep `run` from seeing that the time is up.
            tokio::task::yield_now().await;
        }
    }

    fn send(&self, event: PipeEvent) {
        // An error means that the caller has stopped waiting, which `run` notices.
        self.events.send((self.is_stdout, event)).ok();
    }
}

impl PipeText {
    /// `watch` sees each line that `bytes` complete.
    fn add(&mut self, bytes: &[u8], watch: impl Fn(&str)) {
        let known = self.bytes.len();
        self.bytes.extend(bytes);
        for end in known..self.bytes.len() {
            if self.bytes[end] == b'\n' {
                watch(&String::from_utf8_lossy(&self.bytes[self.line_start..end]));
                self.line_start = end + 1;
            }
        }
    }

    /// `watch` sees a last line that has no line break.
    fn close(&mut self, watch: impl Fn(&str)) {
        self.is_closed = true;
        let last_line = &self.bytes[self.line_start..];
        if !last_line.is_empty() {
            watch(&String::from_utf8_lossy(last_line));
        }
    }

    fn into_string(self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }
}

fn read_what_is_there(reader: &Receiver) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; rustix::io::ioctl_fionread(reader)? as usize];
    if bytes.is_empty() {
        return Err(io::ErrorKind::WouldBlock.into());
    }
    let length = rustix::io::retry_on_intr(|| rustix::io::read(reader, &mut bytes))?;
    bytes.truncate(length);
    Ok(bytes)
}

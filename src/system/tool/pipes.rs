//! A child's standard output and error, read so that the child does not depend on fleetrun staying alive.

use std::{
    io,
    io::{PipeReader, PipeWriter},
    process::Stdio,
};

use tokio::{
    io::Interest,
    net::unix::pipe::Receiver,
    process::{Child, Command},
};

/// A tool that writes to a pipe with no reader is killed by SIGPIPE, perhaps in mid-apply with its state unsaved. So
/// this script keeps the read ends of both pipes open, as its stdin and stderr. It starts to drain them when a third
/// pipe, on its stdout, closes. That happens when fleetrun dies, or stops waiting for a hook's background process.
const HOLD_THEN_EMPTY: &str = "read -r _ <&1; command -p cat <&2 >/dev/null & command -p cat >/dev/null; wait";

pub struct Pipes {
    pub stdout: Pipe,
    pub stderr: Pipe,
    holder: Child,
    _until_dropped: PipeWriter,
}

pub struct Pipe {
    /// Left blocking, since the `holder` process shares that flag. So only bytes known to be available are read.
    reader: Receiver,
    bytes: Vec<u8>,
    line_start: usize,
}

impl Pipes {
    pub fn attach(command: &mut Command) -> io::Result<Self> {
        let [(stdout, to_stdout), (stderr, to_stderr), (waits, until_dropped)] =
            [io::pipe()?, io::pipe()?, io::pipe()?];
        let mut holder = Command::new("/bin/sh");
        holder.args(["-c", HOLD_THEN_EMPTY]).env_clear().current_dir("/").process_group(0);
        let holder =
            holder.stdin(stdout.try_clone()?).stderr(stderr.try_clone()?).stdout(Stdio::from(waits)).spawn()?;
        command.stdout(to_stdout).stderr(to_stderr);
        Ok(Self { stdout: Pipe::new(stdout)?, stderr: Pipe::new(stderr)?, holder, _until_dropped: until_dropped })
    }

    /// Returns once every writer has closed both pipes. `watch` sees each line, and whether it is from standard output.
    pub async fn read_to_end(&mut self, watch: &impl Fn(bool, &str)) -> io::Result<()> {
        let [stdout, stderr] = [true, false].map(|is_stdout| move |line: &str| watch(is_stdout, line));
        tokio::try_join!(self.stdout.read_to_end(&stdout), self.stderr.read_to_end(&stderr))?;
        self.holder.start_kill().ok();
        Ok(())
    }
}

impl Pipe {
    fn new(reader: PipeReader) -> io::Result<Self> {
        Ok(Self { reader: Receiver::from_owned_fd_unchecked(reader.into())?, bytes: Vec::new(), line_start: 0 })
    }

    async fn read_to_end(&mut self, watch: &impl Fn(&str)) -> io::Result<()> {
        loop {
            let (ready, known) = (self.reader.ready(Interest::READABLE).await?, self.bytes.len());
            match self.reader.try_io(|| read_what_is_there(&self.reader, &mut self.bytes)) {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Err(_) if ready.is_read_closed() => {
                    let last = &self.bytes[std::mem::replace(&mut self.line_start, known)..];
                    if !last.is_empty() {
                        watch(&String::from_utf8_lossy(last));
                    }
                    return Ok(());
                }
                _ => {}
            }
            for end in (known..self.bytes.len()).filter(|at| self.bytes[*at] == b'\n') {
                watch(&String::from_utf8_lossy(&self.bytes[self.line_start..end]));
                self.line_start = end + 1;
            }
            // A child that never pauses must not starve the other units.
            tokio::task::yield_now().await;
        }
    }

    pub fn into_text(mut self) -> String {
        read_what_is_there(&self.reader, &mut self.bytes).ok();
        String::from_utf8_lossy(&self.bytes).into_owned()
    }
}

fn read_what_is_there(reader: &Receiver, into: &mut Vec<u8>) -> io::Result<()> {
    let mut chunk = vec![0; rustix::io::ioctl_fionread(reader)? as usize];
    if chunk.is_empty() {
        return Err(io::ErrorKind::WouldBlock.into());
    }
    let length = rustix::io::retry_on_intr(|| rustix::io::read(reader, &mut chunk))?;
    into.extend(&chunk[..length]);
    Ok(())
}

//! fleetrun with a terminal, and someone typing at it.

use std::{
    fs::File,
    io::{Read, Write},
};

use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};

use super::Repo;

impl Repo {
    /// Types each answer once its prompt is on the screen. Returns the exit status and all that was shown.
    pub fn at_a_terminal(
        &self,
        arguments: &[&str],
        answers: &[(&str, &str)],
    ) -> (Option<i32>, String) {
        let master =
            openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        let name = ptsname(&master, Vec::new()).unwrap().into_string().unwrap();
        let end = || File::options().read(true).write(true).open(&name).unwrap();
        let mut child = self
            .fleetrun(arguments)
            .env("TERM", "xterm")
            .stdin(end())
            .stdout(end())
            .stderr(end())
            .spawn()
            .unwrap();
        let mut master = File::from(master);
        let mut screen = Vec::new();
        let mut part = [0; 4096];
        let mut answers = answers.iter().peekable();
        loop {
            while let Some((_, answer)) =
                answers.next_if(|(prompt, _)| String::from_utf8_lossy(&screen).contains(prompt))
            {
                master.write_all(answer.as_bytes()).unwrap();
            }
            // Reading fails, rather than ends, once the child has gone.
            let Ok(count @ 1..) = master.read(&mut part) else {
                break;
            };
            screen.extend(&part[..count]);
        }
        (
            child.wait().unwrap().code(),
            String::from_utf8_lossy(&screen).into_owned(),
        )
    }
}

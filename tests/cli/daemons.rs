//! Servers that last as long as the tests that use them.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use crate::support::leave_any_allocation;

const PATIENCE: Duration = Duration::from_secs(60);

pub struct Daemons {
    folder: PathBuf,
    /// Each with its log.
    running: Vec<(PathBuf, Child)>,
}

impl Daemons {
    /// They run in `folder`, and keep their logs there.
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), running: Vec::new() }
    }

    /// `timeout` ends the daemon should the test itself be killed.
    pub fn spawn(&mut self, daemon: &str, arguments: &str, environment: &[(&str, PathBuf)]) {
        let path = self.folder.join(format!("{daemon}-{}.log", self.running.len()));
        let (log, mut command) = (File::create(&path).unwrap(), Command::new("timeout"));
        leave_any_allocation(&mut command);
        command.args(["--kill-after=10", "900", daemon]).args(arguments.split(' '));
        command.envs(environment.iter().cloned()).current_dir(&self.folder);
        command.env("PATH", format!("{}:/usr/sbin", env::var("PATH").unwrap()));
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        self.running.push((path, command.spawn().unwrap()));
    }
}

impl Drop for Daemons {
    fn drop(&mut self) {
        for (log, daemon) in self.running.iter_mut().rev() {
            if thread::panicking() {
                eprintln!("-- {}\n{}", log.display(), fs::read_to_string(&log).unwrap_or_default());
            }
            // SAFETY: the child has not been waited for, so the id is still its own.
            unsafe { libc::kill(daemon.id() as libc::pid_t, libc::SIGTERM) };
            let _ = daemon.wait();
        }
    }
}

pub fn wait_until(what: &str, ready: impl Fn() -> bool) {
    let started = Instant::now();
    while !ready() {
        assert!(started.elapsed() < PATIENCE, "waited in vain for {what}; scripts/test installs the servers");
        thread::sleep(Duration::from_millis(100));
    }
}

//! A process that runs in the background, and is found again by the pid file in its folder.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rustix::process::{Signal, kill_process};

use crate::daemon::{Liveness, liveness};
use crate::program;

const KILL_TIMEOUT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(5);

pub(crate) struct Node {
    pub(crate) name: String,
    /// The subcommand that runs it.
    pub(crate) daemon: &'static str,
    pub(crate) folder: PathBuf,
}

/// A node that this process has started.
pub(crate) struct Started {
    name: String,
    child: Child,
    log_file: PathBuf,
    /// What the log held before.
    log_len: u64,
}

impl Node {
    pub(crate) fn config_file(&self) -> PathBuf {
        self.folder.join(format!("{}.toml", self.daemon))
    }

    pub(crate) fn log_file(&self) -> PathBuf {
        self.folder.join("log")
    }

    fn pid_file(&self) -> PathBuf {
        self.folder.join("pid")
    }

    pub(crate) fn is_running(&self) -> Result<bool> {
        Ok(matches!(liveness(&self.pid_file())?, Liveness::Running(_)))
    }

    /// Starts a daemon, whose configuration names the pid file.
    pub(crate) fn start(&self, die_with_us: bool) -> Result<Started> {
        let mut command = program::command()?;
        command.arg(self.daemon).arg("--config").arg(self.config_file());
        self.spawn(command.args(die_with_us.then_some("--die-with-parent")).stdin(Stdio::null()))
    }

    /// Starts a command that knows of no pid file. It holds the lock as its standard input.
    pub(crate) fn start_as(&self, mut command: Command) -> Result<Started> {
        let mut pid_file = File::create(self.pid_file())?;
        pid_file.lock()?;
        let started = self.spawn(command.stdin(pid_file.try_clone()?))?;
        match writeln!(pid_file, "{}", started.child.id()) {
            Ok(()) => Ok(started),
            Err(error) => started.kill().and(Err(error.into())),
        }
    }

    fn spawn(&self, command: &mut Command) -> Result<Started> {
        let log = File::options().append(true).create(true).open(self.log_file())?;
        let log_len = log.metadata()?.len();
        // A group of its own keeps the terminal's Ctrl-C away from it.
        command.current_dir(&self.folder).process_group(0).stdout(log.try_clone()?).stderr(log);
        let (name, log_file) = (self.name.clone(), self.log_file());
        Ok(Started { name, child: command.spawn()?, log_file, log_len })
    }

    /// Kills it, whoever has started it, and tells whether it was running.
    pub(crate) fn kill(&self) -> Result<bool> {
        let (mut was_running, deadline) = (false, Instant::now() + KILL_TIMEOUT);
        while let Liveness::Running(pid) = liveness(&self.pid_file())? {
            match pid.map(|pid| kill_process(pid, Signal::KILL)) {
                Some(Err(error)) if error != rustix::io::Errno::SRCH => {
                    bail!("cannot stop {}: {error}", self.name)
                }
                _ if Instant::now() > deadline => {
                    bail!("{} has not ended after {KILL_TIMEOUT:?}; is its drive stuck?", self.name)
                }
                _ => was_running = true,
            }
            std::thread::sleep(POLL);
        }
        Ok(was_running)
    }
}

impl Started {
    /// Fails, with the node's own words, if it has exited.
    pub(crate) fn check(&mut self) -> Result<()> {
        let Some(exit) = self.child.try_wait()? else { return Ok(()) };
        let (mut log, mut said) = (File::open(&self.log_file)?, Vec::new());
        log.seek(SeekFrom::Start(self.log_len))?;
        log.take(64 << 10).read_to_end(&mut said)?;
        let said = String::from_utf8_lossy(&said);
        let reason = said
            .rsplit_once("flashweave: ")
            .map_or_else(|| format!("{exit}\n{said}"), |(_, reason)| reason.to_owned());
        bail!("{} did not start: {}", self.name, reason.trim_end())
    }

    /// This works even before it has written its pid file.
    pub(crate) fn kill(mut self) -> Result<()> {
        self.child.kill()?;
        self.child.wait()?;
        Ok(())
    }
}

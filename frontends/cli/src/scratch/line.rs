//! A host's connection to the command, which tells it when its work is called off.

use std::io::{self, Read, Seek};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

const POLL: Duration = Duration::from_millis(50);

pub(super) struct Line {
    requests: Receiver<String>,
    has_ended: Arc<AtomicBool>,
    is_signalled: Arc<AtomicBool>,
}

impl Line {
    pub(super) fn open() -> Result<Self> {
        let (sender, requests) = mpsc::channel();
        let line = Self { requests, has_ended: Arc::default(), is_signalled: Arc::default() };
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, line.is_signalled.clone())?;
        }
        let has_ended = line.has_ended.clone();
        std::thread::Builder::new().spawn(move || {
            io::stdin().lines().map_while(Result::ok).for_each(|it| drop(sender.send(it)));
            has_ended.store(true, Relaxed);
        })?;
        Ok(line)
    }

    pub(super) fn next(&self) -> Option<String> {
        loop {
            match self.requests.recv_timeout(POLL) {
                Err(RecvTimeoutError::Timeout) if !self.is_signalled() => {}
                received => return received.ok(),
            }
        }
    }

    pub(super) fn is_signalled(&self) -> bool {
        self.is_signalled.load(Relaxed)
    }

    /// Waits a moment. It fails if the work is called off.
    pub(super) fn pause(&self) -> Result<()> {
        std::thread::sleep(POLL);
        ensure!(!self.is_signalled(), "it was ended by a signal");
        ensure!(!self.has_ended.load(Relaxed), "it was called off");
        Ok(())
    }

    /// Runs a command for as long as the work is not called off, and returns its output.
    pub(super) fn run(&self, command: &mut Command) -> Result<String> {
        let mut output = std::fs::File::from(memfd_create("output", MemfdFlags::CLOEXEC)?);
        let mut child = command.stdin(Stdio::null()).stdout(output.try_clone()?).spawn()?;
        let status = loop {
            if let Some(status) = child.try_wait()? {
                break status;
            }
            self.pause().inspect_err(|_| drop((child.kill(), child.wait())))?;
        };
        ensure!(status.success(), "it ended with {status}");
        let mut said = String::new();
        output.rewind().and_then(|()| output.read_to_string(&mut said))?;
        Ok(said)
    }
}

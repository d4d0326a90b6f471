//! Starting and stopping a lab's processes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use flashweave_client::admin::{NodeState, Status};
use flashweave_client::{Client, Config};
use rustix::process::{Signal, kill_process};

use super::folder::{Lab, Node};
use crate::daemon::{Liveness, liveness};
use crate::{interrupt, program};

const TIMEOUT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(20);

pub(crate) struct Processes<'a> {
    lab: &'a Lab,
    die_with_us: bool,
    /// Those that we started, each with the length that its log had then.
    children: BTreeMap<String, (Child, u64)>,
}

impl<'a> Processes<'a> {
    pub(crate) fn new(lab: &'a Lab, die_with_us: bool) -> Self {
        Self { lab, die_with_us, children: BTreeMap::new() }
    }

    /// Starts the nodes that are dead, and waits until all serve. Returns the names of those that it started.
    pub(crate) fn start_dead(&mut self) -> Result<(Status, Vec<String>)> {
        self.children.retain(|_, (child, _)| matches!(child.try_wait(), Ok(None)));
        let mut started = Vec::new();
        let outcome = self.bring_up(&mut started);
        if outcome.is_err() && self.lab.is_new {
            self.stop_all()?;
        }
        Ok((outcome?, started))
    }

    fn bring_up(&mut self, started: &mut Vec<String>) -> Result<Status> {
        let (nodes, deadline) = (self.lab.nodes(), Instant::now() + TIMEOUT);
        // Status takes a second when a node is frozen, and then names it.
        let client = Client::new(
            Config::load(self.lab.cluster_file())?.with_timeout(Duration::from_millis(1400)),
        )?;
        loop {
            interrupt::check()?;
            // This is asked every time, since a node that was just killed looks alive for a moment.
            let mut refusal = Ok(());
            for node in &nodes {
                if !self.children.contains_key(&node.name)
                    && matches!(liveness(&node.folder.join("pid"))?, Liveness::Dead)
                {
                    let spawned =
                        self.spawn(node).with_context(|| format!("cannot start {}", node.name));
                    refusal = refusal.and(spawned.map(|()| started.push(node.name.clone())));
                }
            }
            refusal?;
            nodes.iter().try_for_each(|node| self.check_child(node))?;
            let obstacle = match client.status() {
                Err(error) => error.to_string(),
                Ok(status) => {
                    let is_up = |node: &&Node| {
                        status.removed.contains(&node.name)
                            || status
                                .nodes
                                .iter()
                                .any(|it| it.name == node.name && it.state == NodeState::Up)
                    };
                    match nodes.iter().find(|node| !is_up(node)) {
                        None => return self.lab.mark_founded().map(|()| status),
                        Some(node) => format!(
                            "{} is not up; see {}",
                            node.name,
                            node.folder.join("log").display()
                        ),
                    }
                }
            };
            if Instant::now() > deadline {
                bail!("the cluster does not serve after {TIMEOUT:?}: {obstacle}");
            }
            sleep(POLL);
        }
    }

    fn spawn(&mut self, node: &Node) -> Result<()> {
        self.lab.check_may_start(node)?;
        let log = File::options().append(true).create(true).open(node.folder.join("log"))?;
        let log_len = log.metadata()?.len();
        let mut command = program::command()?;
        command
            .arg(node.daemon)
            .arg("--config")
            .arg(node.config_file())
            .args(self.die_with_us.then_some("--die-with-parent"));
        // A group of its own keeps the terminal's Ctrl-C away from it.
        command
            .current_dir(&node.folder)
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log);
        self.children.insert(node.name.clone(), (command.spawn()?, log_len));
        Ok(())
    }

    /// Fails, with the node's own words, if it has exited.
    fn check_child(&mut self, node: &Node) -> Result<()> {
        let Some((child, log_len)) = self.children.get_mut(&node.name) else { return Ok(()) };
        let Some(exit) = child.try_wait()? else { return Ok(()) };
        let (mut log, mut said) = (File::open(node.folder.join("log"))?, Vec::new());
        log.seek(SeekFrom::Start(*log_len))?;
        log.take(64 << 10).read_to_end(&mut said)?;
        let said = String::from_utf8_lossy(&said);
        let reason = said
            .rsplit_once("flashweave: ")
            .map_or_else(|| format!("{exit}\n{said}"), |(_, reason)| reason.to_owned());
        Err(anyhow!("{} did not start: {}", node.name, reason.trim_end()))
    }

    /// Kills a node that we started, as a crash would.
    pub(crate) fn kill(&mut self, name: &str) -> Result<()> {
        let (mut child, _) =
            self.children.remove(name).with_context(|| format!("{name} is not running"))?;
        child.kill()?;
        child.wait()?;
        Ok(())
    }

    /// Returns the names of the nodes that were running. A node has nothing to save before it ends.
    pub(crate) fn stop_all(&mut self) -> Result<Vec<String>> {
        while let Some(name) = self.children.keys().next().cloned() {
            self.kill(&name)?;
        }
        let (mut stopped, deadline) = (Vec::new(), Instant::now() + TIMEOUT);
        for node in self.lab.nodes().into_iter().rev() {
            while let Liveness::Running(pid) = liveness(&node.folder.join("pid"))? {
                match pid.map(|pid| kill_process(pid, Signal::KILL)) {
                    Some(Err(error)) if error != rustix::io::Errno::SRCH => {
                        bail!("cannot stop {}: {error}", node.name)
                    }
                    _ if Instant::now() > deadline => {
                        bail!("{} has not ended after {TIMEOUT:?}; is its drive stuck?", node.name)
                    }
                    _ if stopped.first() != Some(&node.name) => {
                        stopped.insert(0, node.name.clone())
                    }
                    _ => {}
                }
                sleep(POLL / 4);
            }
        }
        Ok(stopped)
    }
}

impl Drop for Processes<'_> {
    fn drop(&mut self) {
        if self.die_with_us {
            drop(self.stop_all());
        }
    }
}

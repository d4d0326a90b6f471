//! Starting and stopping a lab's processes.

use std::collections::BTreeMap;
use std::io;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use flashweave_client::admin::{NodeState, Status};
use flashweave_client::{Client, Config};

use super::folder::Lab;
use crate::process::{Daemon, Spawned};

const TIMEOUT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(20);

/// The daemons of a lab, whoever has started them.
pub struct LabProcesses<'a> {
    lab: &'a Lab,
    die_with_us: bool,
    /// The daemons that this process has started, by name.
    children: BTreeMap<String, Spawned>,
}

impl<'a> LabProcesses<'a> {
    /// With `die_with_us`, the daemons end when this is dropped, or when this process dies.
    pub fn new(lab: &'a Lab, die_with_us: bool) -> Self {
        Self { lab, die_with_us, children: BTreeMap::new() }
    }

    /// Starts the nodes that are dead, and waits until all serve. Returns the cluster's status, and
    /// the names of the nodes that it started. It gives up as soon as `check_interrupt` fails.
    pub fn start_dead(
        &mut self,
        check_interrupt: impl Fn() -> io::Result<()>,
    ) -> Result<(Status, Vec<String>)> {
        self.children.retain(|_, child| child.check().is_ok());
        let mut started = Vec::new();
        let outcome = self.bring_up(&mut started, check_interrupt);
        if outcome.is_err() && self.lab.is_new() {
            self.stop_all()?;
        }
        Ok((outcome?, started))
    }

    fn bring_up(
        &mut self,
        started: &mut Vec<String>,
        check_interrupt: impl Fn() -> io::Result<()>,
    ) -> Result<Status> {
        let (nodes, deadline) = (self.lab.daemons(), Instant::now() + TIMEOUT);
        // A status takes a second if a node is frozen, and then names that node. The timeout allows
        // for it.
        let client = Client::new(
            Config::load(self.lab.cluster_file())?.with_timeout(Duration::from_millis(1400)),
        )?;
        loop {
            check_interrupt()?;
            // Dead nodes are looked for in every round, since one that was just killed looks alive
            // for a moment.
            let mut refusal = Ok(());
            for node in &nodes {
                if !self.children.contains_key(node.name()) && !node.process().is_running()? {
                    let spawned =
                        self.spawn(node).with_context(|| format!("cannot start {}", node.name()));
                    refusal = refusal.and(spawned.map(|()| started.push(node.name().to_owned())));
                }
            }
            refusal?;
            self.children.values_mut().try_for_each(Spawned::check)?;
            let obstacle = match client.await_first_shards().and_then(|()| client.status()) {
                Err(error) => error.to_string(),
                Ok(status) => {
                    let is_up = |node: &&Daemon| {
                        status.removed.iter().any(|it| it == node.name())
                            || status
                                .nodes
                                .iter()
                                .any(|it| it.name == node.name() && it.state == NodeState::Up)
                    };
                    match nodes.iter().find(|node| !is_up(node)) {
                        None => return self.lab.mark_founded().map(|()| status),
                        Some(node) => {
                            format!(
                                "{} is not up; see {}",
                                node.name(),
                                node.process().log_file().display()
                            )
                        }
                    }
                }
            };
            if Instant::now() > deadline {
                bail!("the cluster does not serve after {TIMEOUT:?}: {obstacle}");
            }
            sleep(POLL);
        }
    }

    fn spawn(&mut self, node: &Daemon) -> Result<()> {
        self.lab.check_may_start(node)?;
        self.children.insert(node.name().to_owned(), node.start(self.die_with_us)?);
        Ok(())
    }

    /// Kills a node that this process has started, as a crash would.
    pub fn kill(&mut self, name: &str) -> Result<()> {
        self.children.remove(name).with_context(|| format!("{name} is not running"))?.kill()
    }

    /// Kills all nodes, and returns the names of those that were running. Killing is safe, since a
    /// node has nothing to save before it ends.
    pub fn stop_all(&mut self) -> Result<Vec<String>> {
        while let Some(name) = self.children.keys().next().cloned() {
            self.kill(&name)?;
        }
        let mut stopped = Vec::new();
        for node in self.lab.daemons().into_iter().rev() {
            if node.process().kill()? {
                stopped.insert(0, node.name().to_owned());
            }
        }
        Ok(stopped)
    }
}

impl Drop for LabProcesses<'_> {
    fn drop(&mut self) {
        if self.die_with_us {
            drop(self.stop_all());
        }
    }
}

//! Starting and stopping a lab's processes.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use flashweave_client::admin::{NodeState, Status};
use flashweave_client::{Client, Config};

use super::folder::Lab;
use crate::interrupt;
use crate::node::{Node, Started};

const TIMEOUT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(20);

pub(crate) struct Processes<'a> {
    lab: &'a Lab,
    die_with_us: bool,
    /// Those that we started.
    children: BTreeMap<String, Started>,
}

impl<'a> Processes<'a> {
    pub(crate) fn new(lab: &'a Lab, die_with_us: bool) -> Self {
        Self { lab, die_with_us, children: BTreeMap::new() }
    }

    /// Starts the nodes that are dead, and waits until all serve. Returns the names of those that it started.
    pub(crate) fn start_dead(&mut self) -> Result<(Status, Vec<String>)> {
        self.children.retain(|_, child| child.check().is_ok());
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
                if !self.children.contains_key(&node.name) && !node.is_running()? {
                    let spawned =
                        self.spawn(node).with_context(|| format!("cannot start {}", node.name));
                    refusal = refusal.and(spawned.map(|()| started.push(node.name.clone())));
                }
            }
            refusal?;
            self.children.values_mut().try_for_each(Started::check)?;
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
                        Some(node) => {
                            format!("{} is not up; see {}", node.name, node.log_file().display())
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

    fn spawn(&mut self, node: &Node) -> Result<()> {
        self.lab.check_may_start(node)?;
        self.children.insert(node.name.clone(), node.start(self.die_with_us)?);
        Ok(())
    }

    /// Kills a node that we started, as a crash would.
    pub(crate) fn kill(&mut self, name: &str) -> Result<()> {
        self.children.remove(name).with_context(|| format!("{name} is not running"))?.kill()
    }

    /// Returns the names of the nodes that were running. A node has nothing to save before it ends.
    pub(crate) fn stop_all(&mut self) -> Result<Vec<String>> {
        while let Some(name) = self.children.keys().next().cloned() {
            self.kill(&name)?;
        }
        let mut stopped = Vec::new();
        for node in self.lab.nodes().into_iter().rev() {
            if node.kill()? {
                stopped.insert(0, node.name);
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

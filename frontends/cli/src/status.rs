//! `status`.

use anyhow::Result;
use flashweave_client::Client;
use flashweave_client::admin::{DriveState, NodeState, NodeStatus, Status};
use flashweave_config::Size;

use crate::output::{self, say, table, word};

/// Show the nodes, the drives, and whether all data has all its copies
#[derive(clap::Args)]
#[command(after_help = "Example:\n  flashweave status --json")]
pub(crate) struct ShowStatus {
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

impl ShowStatus {
    pub(crate) fn run(&self, client: &Client) -> Result<()> {
        let status = client.status()?;
        if self.json {
            return output::json(&status);
        }
        let health = health(&status);
        say(format!(
            "{health}. {} of {} raw space in use.",
            Size(status.used_bytes),
            Size(status.capacity_bytes)
        ))?;
        match status.nodes.iter().filter(|node| node.state != NodeState::Up).count() {
            0 => say("")?,
            count => {
                say(format!("{count} of {} nodes are not up.", status.nodes.len())).and(say(""))?
            }
        }
        let nodes = status.nodes.iter().map(|node| {
            let role = word(node.role) + if node.leader { " (leader)" } else { "" };
            [
                node.name.clone(),
                role,
                word(node.state),
                node.pid.map_or("-".into(), |pid| pid.to_string()),
                address_in_use(node),
                node.failure_domain.clone().unwrap_or_default(),
                node.engine.clone().unwrap_or_default(),
                node.transport
                    .clone()
                    .or(node.engine.as_ref().map(|_| "-".into()))
                    .unwrap_or_default(),
            ]
        });
        table(["NODE", "ROLE", "STATE", "PID", "ADDRESS", "DOMAIN", "ENGINE", "TRANSPORT"], nodes)?;
        say("")?;
        let drives = status.nodes.iter().flat_map(|node| &node.drives).map(|drive| {
            let state = word(drive.state)
                + &drive.error.as_ref().map_or(String::new(), |error| format!(": {error}"));
            [
                drive.name.clone(),
                drive.pool.clone(),
                state,
                Size(drive.used_bytes).to_string(),
                Size(drive.capacity_bytes).to_string(),
                drive.path.clone(),
            ]
        });
        table(["DRIVE", "POOL", "STATE", "USED", "SIZE", "PATH"], drives)?;
        warn_of_fallbacks(&status);
        Ok(())
    }
}

/// A target's ports on the transport that this client uses.
fn address_in_use(node: &NodeStatus) -> String {
    let used = node.addresses.iter().filter(|it| Some(&it.transport) == node.transport.as_ref());
    let used: Vec<_> =
        used.map(|it| std::net::SocketAddr::new(it.host, it.port).to_string()).collect();
    if used.is_empty() { node.address.clone() } else { used.join(",") }
}

pub(crate) fn health(status: &Status) -> String {
    let drives = status.nodes.iter().flat_map(|node| &node.drives);
    let away = drives.filter(|drive| drive.holds_data && drive.state != DriveState::Up);
    let away: Vec<_> =
        away.map(|drive| format!("{} is {}", drive.name, word(drive.state))).collect();
    match away.len() {
        0 => "Healthy: all data has all its copies".to_owned(),
        _ => {
            format!("NOT HEALTHY: {}. Data that has no other copy cannot be read", away.join(", "))
        }
    }
}

pub(crate) fn warn_of_fallbacks(status: &Status) {
    for node in &status.nodes {
        // The client has already warned of a fall-back to TCP.
        let unreachable = node.transport_error.as_ref().filter(|_| node.transport.is_none());
        node.fallbacks
            .iter()
            .chain(unreachable)
            .for_each(|fallback| tracing::warn!("{}: {fallback}", node.name));
    }
}

//! `shard`.

use anyhow::Result;
use flashweave_client::Client;
use serde_json::json;

use crate::output::{self, say, table};

/// Manage shards. A shard is a Raft group that holds filesets, and the shards' replicas and
/// leaders are spread over the metadata nodes
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  flashweave shard add")]
pub(crate) enum ShardCommand {
    /// Add a shard while the cluster runs. New filesets are spread over all shards. A shard cannot
    /// be removed
    #[command(after_help = "Example:\n  flashweave shard add --total 3")]
    Add {
        /// Add shards until the cluster has this many
        #[arg(long, value_name = "COUNT")]
        total: Option<u32>,
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// List the shards, with their leaders and their nodes
    #[command(alias = "ls", after_help = "Example:\n  flashweave shard list --json")]
    List {
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Move one of a shard's replicas to another metadata node, while the shard serves
    ///
    /// The new node gets a copy and a vote before the old one gives up its own. The move goes on even
    /// if this command is stopped, and lasts until a metadata node is added or removed.
    #[command(
        alias = "mv",
        after_help = "Example:\n  flashweave shard move 2 --from fsd1 --to fsd6"
    )]
    Move {
        /// The shard's number, as `flashweave shard list` shows it
        shard: u32,
        /// The node that gives its replica up
        #[arg(long, value_name = "NODE")]
        from: String,
        /// The node that gets one
        #[arg(long, value_name = "NODE")]
        to: String,
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Set on how many of the metadata nodes each shard lives
    ///
    /// With 3, a shard survives the loss of one of its nodes, and with 5 of two. Without this command,
    /// every node has every shard until there are more than five nodes.
    #[command(after_help = "Example:\n  flashweave shard replicas 5")]
    Replicas {
        /// 3 or 5
        count: u32,
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
}

impl ShardCommand {
    pub(crate) fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Add { total, json: true } => {
                output::json(&json!({ "shards": client.add_shards(total)? }))
            }
            Self::Add { total, json: false } => {
                say(format!("Shards: {}.", client.add_shards(total)?))
            }
            Self::Move { shard, from, to, json } => {
                while_moving(|| Ok(client.move_replica(shard, &from, &to)?))?;
                match json {
                    true => output::json(&json!({ "shard": shard, "from": from, "to": to })),
                    false => say(format!("Shard {shard} has moved from {from} to {to}.")),
                }
            }
            Self::Replicas { count, json } => {
                while_moving(|| Ok(client.set_replicas(count)?))?;
                match json {
                    true => output::json(&json!({ "replicas": count })),
                    false => say(format!(
                        "Each shard is on {count} metadata nodes, or on all if there are fewer."
                    )),
                }
            }
            Self::List { json: true } => output::json(&client.shards()?),
            Self::List { json: false } => {
                let rows = client.shards()?.into_iter().map(|it| {
                    let moving = it.moving_to.map(|to| format!(", moving to {}", to.join(" ")));
                    [
                        it.number.to_string(),
                        it.leader,
                        it.filesets.to_string(),
                        it.inodes.to_string(),
                        it.nodes.join(" ") + &moving.unwrap_or_default(),
                    ]
                });
                table(["SHARD", "LEADER", "FILESETS", "FILES", "NODES"], rows)
            }
        }
    }
}

/// Shows a spinner for as long as a move takes.
pub(super) fn while_moving(work: impl FnOnce() -> Result<()>) -> Result<()> {
    let bar = output::progress(None);
    bar.set_style(indicatif::ProgressStyle::with_template("{spinner} moving, for {elapsed}")?);
    bar.enable_steady_tick(std::time::Duration::from_millis(200));
    work()
}

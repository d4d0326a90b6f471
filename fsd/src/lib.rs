//! The file system daemon. Each node holds a replica of the registry, and of the shards that are
//! placed on it.
//!
//! [`serve`] is the whole node, on any reactor, and [`run`] starts one from a [`Config`].
//! [`backup`] works on a node that is stopped.
//!
//! A node is made of these parts, each of which uses only those below it in the list:
//!
//! - `front` takes connections, finds out who calls, and routes each call to its group.
//! - `hosting` runs the replicas on their threads, and builds the registry and the shards on them.
//! - `registry` serves tenants, targets, namespaces and the shard map.
//! - `shard` serves files: names, leases, space, caches, and healing.
//! - `targets` knows how the drives are, chooses among them, and admits writers.
//! - `group` has what every Raft group needs: joining, sessions, backups, and a leader's duties.
//! - `process` has what the parts share, and is the only way for one to learn of another's records.
//! - `balance` spreads the shards' replicas and leaders evenly over the nodes.
//! - `storage` is the node's folder and its disk, `peers` are the other nodes, and `sizing` fits
//!   the node to its host.
#![forbid(unsafe_code)]

pub mod backup;
mod balance;
mod caller;
mod config;
mod daemon;
mod deadlines;
mod error;
mod failures;
mod front;
mod group;
mod hosting;
mod peers;
mod process;
mod registry;
mod shard;
mod sizing;
mod storage;
mod targets;

pub use config::{Config, Member};
pub use daemon::{Ports, run, serve};
pub use error::Error;
pub use storage::disk::{Space, Volume};
pub use storage::folder::{Files, Folder, has_state};

//! The file system daemon. Each node holds a replica of the registry and of every shard.
//!
//! [`serve`] is the whole node, on any reactor, and [`run`] starts one from a [`Config`].
//! [`backup`] works on a node that is stopped.
//!
//! A node is made of these parts, each of which uses only those below it in the list:
//!
//! - `front` takes connections, finds out who calls, and routes each call to its group.
//! - `hosting` runs the replicas, and builds the registry and the shards on them.
//! - `registry` serves tenants, targets, namespaces and the shard map.
//! - `shard` serves files: names, leases, space, caches, and healing.
//! - `targets` knows how the drives are, chooses among them, and admits writers.
//! - `group` has what every Raft group needs: joining, sessions, backups, and a leader's duties.
//! - `process` has what the parts share, and is the only way for one to learn of another's records.
//! - `storage` is the node's folder and its disk, and `peers` are the other nodes.
#![forbid(unsafe_code)]

pub mod backup;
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
mod storage;
mod targets;

pub use config::{Config, Member};
pub use daemon::{Ports, run, serve};
pub use error::Error;
pub use storage::disk::{Space, Volume};
pub use storage::folder::{Files, has_state};

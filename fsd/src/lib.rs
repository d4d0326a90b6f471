//! The file system daemon. Each node holds a replica of the registry and of the shard.
//!
//! [`serve`] is the whole node, on any reactor. `service` answers calls, and `lease` and `placement`
//! choose where data goes. `holders` keeps clients' caches right. `duties` is what a group's leader
//! does unasked: configuring targets, ending silent leases, fencing, and reclaiming space. [`run`]
//! starts a node from a [`Config`].
#![forbid(unsafe_code)]

mod config;
mod daemon;
mod duties;
mod holders;
mod lease;
mod node;
mod peers;
mod placement;
mod service;
mod shares;
mod status;
mod usage;
mod watch;

pub use config::{Config, Member};
pub use daemon::{Error, Files, has_state, run, serve};

//! Why a node cannot start or go on.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

/// Why a node does not run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The node's folder cannot be used.
    #[error("cannot use {}: {reason}", .path.display())]
    Folder {
        /// The folder.
        path: PathBuf,
        /// What the system said.
        reason: io::Error,
    },
    /// The node's port is taken, or may not be used.
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    /// The node's event loop cannot be started.
    #[error("cannot start a reactor: {0}")]
    Reactor(io::Error),
    /// One of the node's threads has met a bug.
    #[error("a thread has stopped; the log says why")]
    Thread,
    /// One of the node's replicas cannot go on.
    #[error("{0}{advice}", advice = if .0.is_damage() { ". See `flashweave meta restore --help`" } else { "" })]
    Replica(flashweave_raft_meta::Error),
    /// A backup cannot be used.
    #[error("{0}")]
    Backup(String),
}

impl From<flashweave_raft_meta::Error> for Error {
    fn from(error: flashweave_raft_meta::Error) -> Self {
        Self::Replica(error)
    }
}

impl Error {
    /// Whether the node should start again, and fetch a fresh replica from the others.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Replica(error) if error.is_damage())
    }
}

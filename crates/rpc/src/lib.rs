//! Metadata and management calls, pipelined over long-lived connections.
//!
//! [`serve`] answers them. A [`Peer`] calls one process; [`Quorum`] finds a Raft group's leader and
//! retries through failovers; a [`Session`] adds what makes a retried change take effect once.
#![forbid(unsafe_code)]

mod frame;
mod peer;
mod quorum;
mod server;
mod session;

pub use frame::Error;
pub use peer::Peer;
pub use quorum::Quorum;
pub use server::serve;
pub use session::Session;

/// The version in a connection's greeting. A newer one is refused.
const PROTOCOL_VERSION: u32 = 1;

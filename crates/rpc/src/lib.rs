//! Metadata and management calls, pipelined over long-lived connections.
//!
//! [`serve`] answers them, or a [`Server`] on each of several threads does.
//! A [`Peer`] calls one process, and a [`Contact`] keeps one for a host name;
//! [`Quorum`] finds a Raft group's leader and retries through failovers; a [`Session`] adds what makes
//! a retried change take effect once.
//! Every connection is TLS, on which both ends prove the key in their [`Credentials`].
#![forbid(unsafe_code)]

mod channel;
mod contact;
mod credentials;
mod frame;
mod peer;
mod quorum;
mod server;
mod session;
mod tls;

pub use contact::Contact;
pub use credentials::Credentials;
pub use frame::Error;
pub use peer::Peer;
pub use quorum::Quorum;
pub use server::{Server, Service, serve};
pub use session::Session;

/// The version in a connection's greeting. A newer one is refused.
const PROTOCOL_VERSION: u32 = 1;

//! Why a command or a connection failed.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use flashweave_nvme::tcp::Fatal;
use flashweave_nvme::{Portal, Status};

/// A failure. All but [`Error::Status`], [`Error::Unsupported`] and [`Error::Undeliverable`] end the connection.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The controller answered the command with an error.
    #[error("{0}")]
    Status(Status),
    /// The controller, or the request, does not fit what this host can do.
    #[error("{0}")]
    Unsupported(&'static str),
    /// This connection cannot write to a device's memory.
    #[error("{0}")]
    Undeliverable(Arc<io::Error>),
    /// The peer closed the connection.
    #[error("the connection was closed")]
    Closed,
    /// The socket, or the RDMA connection, failed.
    #[error("{0}")]
    Socket(Arc<io::Error>),
    /// Commands were outstanding, and nothing arrived for this long.
    #[error("no answer for {0:?}")]
    Stalled(Duration),
    /// The host's Connect or Keep Alive did not come in time.
    #[error("the keep-alive time ran out")]
    Expired,
    /// The peer broke the protocol.
    #[error("bad PDU: {what}")]
    Protocol {
        /// The status for the termination request.
        fatal: Fatal,
        /// The offset of the field at fault, where the status has one.
        field: u8,
        /// What was wrong.
        what: &'static str,
    },
    /// The peer broke the protocol over RDMA, which has no way to tell it so.
    #[error("bad capsule: {0}")]
    Capsule(&'static str),
    /// One end did not prove its secret.
    #[error("authentication failed: {0}")]
    Authentication(&'static str),
    /// The host may use only RDMA, and that failed.
    #[error("RDMA is required, and does not work to {address}: {1}", address = .0.address)]
    RdmaRequired(Portal, Arc<Error>),
    /// The peer sent a termination request, with this Fatal Error Status.
    #[error("the peer ended the connection with fatal error status {0}")]
    Terminated(u16),
}

impl Error {
    /// A header's field, at this offset, has a value that it cannot have.
    pub fn bad_field(field: u8, what: &'static str) -> Self {
        Self::Protocol { fatal: Fatal::InvalidHeaderField, field, what }
    }

    /// A breach of the protocol that is not one field's fault.
    pub fn breach(fatal: Fatal, what: &'static str) -> Self {
        Self::Protocol { fatal, field: 0, what }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Socket(Arc::new(error))
    }
}

//! Moving blobs between memory and the drives: striping, mirroring, checksums and failover.
//!
//! A [`Reader`] returns only bytes that match their checksums, from whichever copy has them. A
//! [`Writer`] is one host NQN, and an [`Appender`] fills one segment that it has leased. Repair reads by
//! [`Salvage`]. Nothing here talks to `fsd`: callers bring the records.
#![forbid(unsafe_code)]

mod buffers;
mod checksum;
mod connections;
mod pulse;
mod reader;
mod writer;

pub use buffers::{Buffers, PooledBuffer};
pub use flashweave_fabric::host::{
    Foreign, Host, Landing, Preference, Registered, Traffic, Transports,
};
pub use reader::{Blob, ReadError, Reader, Salvage, Salvaged};
pub use writer::{Appender, WriteError, Writer};

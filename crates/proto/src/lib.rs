//! Identifiers, layouts, limits, and every message that Flashweave sends or stores. No I/O.
//!
//! The message types are generated from `schema/`. [`Rpc`] pairs each call with its reply,
//! [`Failure`] is the error that crosses the wire, and [`Mirrored::spans`] is the striping arithmetic.
#![forbid(unsafe_code)]

mod activity;
mod batch;
mod calls;
mod cluster;
mod engine;
mod failure;
mod fileset;
mod geometry;
mod ids;
mod inode;
mod level;
pub mod limits;
mod lock;
mod members;
mod placement;
mod policy;
mod pool;
mod qos;
mod settings;
mod snapshot;
mod status;
mod tenant;

#[allow(clippy::large_enum_variant, reason = "messages are built once and then encoded")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/flashweave.rs"));
}

pub use calls::{Rpc, expect_reply};
pub use fileset::Place;
pub use generated::log_entry::Command;
pub use generated::request::Call;
pub use generated::response::Reply;
pub use generated::*;
pub use geometry::Span;
pub use policy::DEFAULT_POOL;
pub use pool::{Pool, last_units, mirrored_room};
pub use snapshot::SNAPSHOT_DIR_NAME;
pub use tenant::Seed;

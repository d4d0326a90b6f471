//! The metadata: deterministic state machines, the store that they live in, and Raft.
//!
//! A [`Group`] is one replica of one Raft group. It keeps its log in two [`DurableFile`]s and applies
//! committed entries to a store in a third. `machine` says what each entry does, and a [`View`] reads
//! the result. [`Stored`] is a replica that is not running. Time and messages come from outside, so
//! the simulator runs all of this unchanged.
#![forbid(unsafe_code)]

mod error;
mod file;
mod group;
mod log;
mod machine;
mod offline;
mod store;
mod stored;
mod wire;

pub use error::{Error, Fault};
pub use file::{DurableFile, GroupFiles};
pub use group::{Applied, Effects, Group, Standing, Transport};
pub use machine::{AllowList, OpenSpace, Window};
pub use store::keys::Touched;
pub use store::{CACHE_BYTES, View, check_store_version};
pub use stored::{Membership, Start, Stored};

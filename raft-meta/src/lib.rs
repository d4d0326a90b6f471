//! The metadata: deterministic state machines, the store that they live in, and Raft.
//!
//! A [`Group`] is one replica of one Raft group. It keeps its log in two [`DurableFile`]s and applies
//! committed entries to a store in a third. `machine` says what each entry does, and a [`View`] reads
//! the result. Time and messages come from outside, so the simulator runs all of this unchanged.
#![forbid(unsafe_code)]

mod error;
mod file;
mod group;
mod log;
mod machine;
mod store;
mod wire;

pub use error::{Error, Fault};
pub use file::{DurableFile, GroupFiles};
pub use group::{Effects, Group, Membership, Transport};
pub use machine::{AllowList, OpenSpace};
pub use store::View;
pub use store::keys::Touched;

//! The targets and their drives, as one shard's leader sees them.
//!
//! [`inventory::Inventory`] asks the targets how they are, and sums that up in a
//! [`survey::Survey`], from which `placement` chooses drives. In a large cluster, [`rings::Rings`]
//! narrows that choice to a few. [`admission::Admission`] tells the targets who may write where, by
//! what [`writers::WriterLedger`] has seen change. `configuration` is what the registry has them serve.

pub(crate) mod admission;
pub(crate) mod configuration;
mod held_segments;
pub(crate) mod inventory;
pub(crate) mod placement;
pub(crate) mod rings;
pub(crate) mod survey;
pub(crate) mod watch;
pub(crate) mod writers;

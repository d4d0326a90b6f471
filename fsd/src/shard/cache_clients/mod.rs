//! Cache leases: which client holds what, and what each has yet to hear.
//!
//! A lease covers one inode: its attributes, its extents, and if it is a directory all of its
//! names, present or missing. Leases live in the leader's memory alone. When an entry changes
//! something that is leased, each cache client gets an invalidation, and the change's reply waits
//! until they have acknowledged it or their leases have run out. A new leader starts by recalling
//! everything.
//!
//! The invalidation follows the entry, because only applying it tells which inodes its paths lead
//! to.
//!
//! [`table::CacheClients`] is the state, which follows the log, and [`leases::CacheLeases`] answers
//! the calls. [`delegations::Delegations`] gives a directory to one client alone.

mod cache_client;
pub(crate) mod delegations;
mod grants;
pub(crate) mod leases;
pub(crate) mod table;

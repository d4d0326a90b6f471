//! What serves a target's I/O, as its manager sees it.

use std::io;

use flashweave_proto::{
    Catalog, Confinement, DriveHealth, GroupId, QosAllocation, Served, ShardVersion,
    TargetActivity, TargetInfo,
};
use flashweave_reactor::Handle;

use crate::{Amendment, LeaseList, Smart, Writers};

/// Whom a fence waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Only the hosts of the files' subsystems, so that a slow block host delays no writer.
    Files,
    /// All hosts.
    All,
}

/// An engine. Drives are named by their place in [`Engine::info`].
///
/// It starts with what its drives' catalogs hold, and with no writers.
#[expect(async_fn_in_trait, reason = "it runs on one thread")]
pub trait Engine: 'static {
    /// The reactor that the engine is managed from.
    fn handle(&self) -> &Handle;

    /// The target's name, addresses and drives.
    fn info(&self) -> &TargetInfo;

    /// A drive's catalog, as it is stored.
    fn catalog(&self, drive: usize) -> Catalog;

    /// Whether a drive has failed.
    fn has_failed(&self, drive: usize) -> bool;

    /// Changes a drive's catalog, durably.
    async fn edit_catalog(&self, drive: usize, edit: impl Fn(&mut Catalog)) -> io::Result<()>;

    /// Serves the namespaces that the catalogs have, to the hosts that they name.
    async fn publish(&self) -> io::Result<()>;

    /// Puts one shard's allow-list in force. If leases are given, each writer may write only to its
    /// own.
    async fn set_writers(
        &self,
        list: ShardVersion,
        writers: Writers,
        leases: Option<LeaseList>,
    ) -> io::Result<()>;

    /// Brings one shard's allow-list, which must be in force, to a later version.
    async fn amend_writers(&self, list: ShardVersion, amendment: Amendment) -> io::Result<()>;

    /// Adds writers to one shard's allow-list, which must be in force, and keeps its version. The
    /// work must not depend on how many the list has.
    async fn add_writers(&self, shard: GroupId, writers: Writers) -> io::Result<()>;

    /// Replaces some writers' leases, if the engine can enforce leases. Returns whether a strip
    /// that is given back has been written to further than its writer says.
    fn confine(&self, _leases: &LeaseList) -> bool {
        false
    }

    /// Which shards' leases the engine has, or `None` if it cannot enforce leases.
    fn confinement(&self) -> Option<Confinement> {
        None
    }

    /// Puts the target's parts of the tenants' policies in force.
    async fn allocate_qos(&self, allocations: &[QosAllocation]) -> io::Result<()>;

    /// What it has done for each tenant, as of the last [`Engine::health`] or later.
    fn served(&self) -> Vec<Served>;

    /// Disconnects the hosts that are no longer allowed, and waits until their commands have drained.
    async fn fence(&self, scope: Scope) -> io::Result<()>;

    /// Frees the space of the namespaces that have left the catalogs, so that it reads as zeros.
    async fn erase_deleted(&self) -> io::Result<()>;

    /// The allow-lists in force.
    fn admitted(&self) -> Vec<ShardVersion>;

    /// The namespaces that it has and cannot serve, each with the reason.
    fn unserved(&self) -> Vec<String> {
        Vec::new()
    }

    /// The present health of each drive.
    async fn health(&self) -> io::Result<Vec<DriveHealth>>;

    /// The engine's activity so far. The manager fills in the name and the uptime.
    async fn activity(&self) -> io::Result<TargetActivity>;

    /// The SMART values of a drive that only the engine can reach.
    async fn smart(&self, _drive: usize) -> Option<Smart> {
        None
    }

    /// Ends all connections in a way that lets hosts come back, and makes every answered write durable.
    async fn stop(&self);
}

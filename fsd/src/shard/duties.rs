//! The list of what a shard's leader does unasked. Each part has the steps of its own duty.

use std::rc::Rc;

use flashweave_proto::{Done, Failure, Sweep};
use flashweave_raft_meta::Group;
use flashweave_reactor::Handle;
use futures_util::future::{join, join5};

use crate::group::duty::{ROUND, repeat, report};
use crate::group::handles::{GroupHandles, is_first};
use crate::group::leases::LeaseClocks;
use crate::group::log::propose;
use crate::group::metadata_room::MetadataRoom;
use crate::group::reception::Reception;
use crate::process::registry_reader::RegistryReader;
use crate::shard::cache_clients::delegations::Delegations;
use crate::shard::cache_clients::table::CacheClients;
use crate::shard::healing::Healing;
use crate::shard::leadership::Leadership;
use crate::shard::locks::service::LockService;
use crate::shard::open_files::OpenFiles;
use crate::shard::parts::Parts;
use crate::shard::reports::clients::Clients;
use crate::shard::snapshots::Snapshots;
use crate::shard::space::allocator::Allocator;
use crate::shard::space::reclaimer::Reclaimer;
use crate::shard::space::shares::ShareBalancer;
use crate::shard::tenants::accounts::Accounts;
use crate::shard::tenants::qos::QosAllocator;
use crate::targets::inventory::{Inventory, for_each_target};

/// Starts the duties in each term, and keeps no state of its own.
pub(crate) struct Duties {
    handle: Handle,
    registry: Rc<RegistryReader>,
    shard: Rc<Group>,
    leases: Rc<LeaseClocks>,
    reception: Rc<Reception>,
    inventory: Rc<Inventory>,
    room: Rc<MetadataRoom>,
    cache_clients: Rc<CacheClients>,
    delegations: Rc<Delegations>,
    open_files: Rc<OpenFiles>,
    locks: Rc<LockService>,
    allocator: Rc<Allocator>,
    snapshots: Rc<Snapshots>,
    shares: Rc<ShareBalancer>,
    reclaimer: Rc<Reclaimer>,
    healing: Rc<Healing>,
    accounts: Rc<Accounts>,
    qos: Rc<QosAllocator>,
    clients: Rc<Clients>,
    leadership: Leadership,
}

impl Duties {
    pub(crate) fn new(handles: &GroupHandles, parts: &Parts) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            registry: handles.registry.clone(),
            shard: handles.group.clone(),
            leases: parts.leases.clone(),
            reception: parts.reception.clone(),
            inventory: parts.inventory.clone(),
            room: parts.room.clone(),
            cache_clients: parts.cache_clients.clone(),
            delegations: parts.delegations.clone(),
            open_files: parts.open_files.clone(),
            locks: parts.locks.clone(),
            allocator: parts.allocator.clone(),
            snapshots: parts.snapshots.clone(),
            shares: parts.shares.clone(),
            reclaimer: parts.reclaimer.clone(),
            healing: parts.healing.clone(),
            accounts: parts.accounts.clone(),
            qos: parts.qos.clone(),
            clients: parts.clients.clone(),
            leadership: Leadership::new(handles),
        }
    }

    pub(crate) async fn run(&self) {
        loop {
            self.shard.while_leading(self.lead()).await;
        }
    }

    pub(crate) fn tidy(&self) {
        self.reception.tidy();
        self.healing.rest();
        self.clients.tidy(self.handle.now());
    }

    async fn lead(&self) {
        let handle = &self.handle;
        self.leadership.found().await;
        report("ending the last leader's workers", self.leases.end_workers().await);
        self.inventory.start_term();
        // The first shard's leader divides the tenants' rates.
        let rates = async {
            if is_first(&self.shard) {
                self.qos.keep_allocating().await
            }
        };
        let special = join(rates, self.leadership.keep_in_place());
        join5(
            self.leases.keep_expiring(|id| self.cache_clients.condemn(id)),
            self.look_after_targets(),
            join5(
                repeat(handle, "balancing shares", async || self.shares.balance().await),
                repeat(handle, "surveying the drives", async || self.allocator.renew_rings().await),
                self.look_after_tenants(),
                special,
                repeat(handle, "watching the disks", async || self.room.watch_disks().await),
            ),
            join5(
                repeat(handle, "passing locks on", async || self.locks.expire()),
                repeat(handle, "freeing deleted files", async || self.open_files.reap().await),
                repeat(handle, "sweeping", async || self.sweep().await),
                repeat(handle, "freeing snapshots", async || self.snapshots.prune().await),
                self.snapshots.keep_schedules(),
            ),
            self.healing.lead(),
        )
        .await;
    }

    async fn look_after_targets(&self) {
        let (handle, registry, reclaimer) = (&self.handle, &self.registry, &self.reclaimer);
        join(
            for_each_target(handle, registry, "watching a target", reclaimer, async |it, id| {
                it.watch_over(id).await
            }),
            for_each_target(
                handle,
                registry,
                "fencing and reclaiming",
                reclaimer,
                async |it, id| it.keep_reclaiming(id).await,
            ),
        )
        .await;
    }

    async fn look_after_tenants(&self) {
        // No client is answered until the default tenant has its account, so this waits less than a
        // round.
        let has_map = || self.registry.map().is_ok();
        while !has_map() {
            self.handle.timeout(ROUND / 10, self.registry.wait_until(has_map)).await;
        }
        repeat(&self.handle, "looking after tenants", async || self.accounts.keep_tenants().await)
            .await
    }

    /// Forgets settled invalidations, recalls the delegations that have no room left, and
    /// drops the extents that changes have left behind.
    async fn sweep(&self) -> Result<(), Failure> {
        self.cache_clients.tidy(self.handle.now());
        self.delegations.tidy().await?;
        if !self.room.is_enough() {
            self.delegations.recall_all().await?;
        }
        while self.shard.view()?.needs_sweep()? {
            propose::<Done>(&self.shard, Sweep {}).await?;
        }
        Ok(())
    }
}

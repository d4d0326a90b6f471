//! Building a shard's parts, each from the ones that it uses.

use std::rc::Rc;

use flashweave_segment::Host;

use crate::group::handles::GroupHandles;
use crate::group::leases::LeaseClocks;
use crate::group::metadata_room::MetadataRoom;
use crate::group::reception::Reception;
use crate::shard::cache_clients::delegations::Delegations;
use crate::shard::cache_clients::leases::CacheLeases;
use crate::shard::cache_clients::table::CacheClients;
use crate::shard::feed::Feed;
use crate::shard::fileset_steps::FilesetSteps;
use crate::shard::healing::Healing;
use crate::shard::healing::workers::Workers;
use crate::shard::locks::service::LockService;
use crate::shard::observers::Observers;
use crate::shard::open_files::OpenFiles;
use crate::shard::reports::activity::ActivityReports;
use crate::shard::reports::clients::Clients;
use crate::shard::reports::status::Status;
use crate::shard::snapshots::Snapshots;
use crate::shard::space::allocator::Allocator;
use crate::shard::space::freeing::Freeing;
use crate::shard::space::pressure::Pressure;
use crate::shard::space::raw_shares::RawShares;
use crate::shard::space::reclaimer::Reclaimer;
use crate::shard::space::shares::ShareBalancer;
use crate::shard::space::usage::UsageReports;
use crate::shard::tenants::accounts::Accounts;
use crate::shard::tenants::policies::PolicyEnforcer;
use crate::shard::tenants::qos::QosAllocator;
use crate::shard::updates::Updates;
use crate::targets::admission::Admission;
use crate::targets::inventory::Inventory;

/// The parts that calls and duties are handed to. This list is dropped once they have been handed
/// out.
pub(crate) struct Parts {
    pub(super) inventory: Rc<Inventory>,
    pub(super) room: Rc<MetadataRoom>,
    pub(super) leases: Rc<LeaseClocks>,
    pub(super) reception: Rc<Reception>,
    pub(super) feed: Rc<Feed>,
    pub(super) cache_clients: Rc<CacheClients>,
    pub(super) cache_leases: Rc<CacheLeases>,
    pub(super) delegations: Rc<Delegations>,
    pub(super) open_files: Rc<OpenFiles>,
    pub(super) locks: Rc<LockService>,
    pub(super) allocator: Rc<Allocator>,
    pub(super) updates: Rc<Updates>,
    pub(super) steps: Rc<FilesetSteps>,
    pub(super) snapshots: Rc<Snapshots>,
    pub(super) shares: Rc<ShareBalancer>,
    pub(super) reclaimer: Rc<Reclaimer>,
    pub(super) usage: Rc<UsageReports>,
    pub(super) healing: Rc<Healing>,
    pub(super) accounts: Rc<Accounts>,
    pub(super) qos: Rc<QosAllocator>,
    pub(super) policies: Rc<PolicyEnforcer>,
    pub(super) clients: Rc<Clients>,
    pub(super) activity: Rc<ActivityReports>,
    pub(super) status: Rc<Status>,
}

impl Parts {
    pub(crate) fn new(
        handles: &GroupHandles,
        observers: &Observers,
        inventory: &Rc<Inventory>,
        room: &Rc<MetadataRoom>,
    ) -> Self {
        let Observers { cache_clients, changes, pins, feed, waiters, writers } = observers.clone();
        let leases = Rc::new(LeaseClocks::new(handles));
        let admission = Rc::new(Admission::new(handles, inventory, &writers));
        let locks = Rc::new(LockService::new(handles, &waiters));
        let delegations = Rc::new(Delegations::new(handles, &cache_clients));
        let cache_leases =
            Rc::new(CacheLeases::new(handles, &leases, &cache_clients, &delegations));
        let open_files = Rc::new(OpenFiles::new(handles, &pins, &cache_clients));
        let snapshots = Rc::new(Snapshots::new(handles, room, &changes));

        let host = Host::new(&handles.process.handle);
        let pressure = Rc::new(Pressure::default());
        let shares = Rc::new(ShareBalancer::new(handles));
        let freeing = Rc::new(Freeing::new(handles, &open_files));
        let raw_shares = Rc::new(RawShares::new(handles, &freeing, &pressure));
        let allocator = Rc::new(Allocator::new(
            handles,
            inventory,
            &admission,
            &shares,
            &raw_shares,
            &freeing,
            &pressure,
        ));
        let reclaimer = Rc::new(Reclaimer::new(handles, inventory, &admission, &leases, &host));

        let workers = Rc::new(Workers::new(
            handles, inventory, &admission, &leases, &shares, &reclaimer, &host,
        ));
        let healing = Rc::new(Healing::new(
            handles, inventory, &shares, &pressure, &changes, &workers, &host,
        ));

        let accounts = Rc::new(Accounts::new(handles, &snapshots));
        let qos = Rc::new(QosAllocator::new(handles, inventory));
        let clients = Rc::new(Clients::default());
        Self {
            reception: Rc::new(Reception::new(handles, &leases)),
            updates: Rc::new(Updates::new(
                handles,
                room,
                &admission,
                &allocator,
                &freeing,
                &open_files,
                &locks,
                &cache_leases,
            )),
            steps: Rc::new(FilesetSteps::new(
                handles,
                &pins,
                &cache_clients,
                &cache_leases,
                &shares,
            )),
            usage: Rc::new(UsageReports::new(handles, room, &raw_shares)),
            policies: Rc::new(PolicyEnforcer::new(handles, inventory, &accounts, &qos)),
            activity: Rc::new(ActivityReports::new(handles, inventory, &clients)),
            status: Rc::new(Status::new(handles, inventory, &allocator, &healing)),
            inventory: inventory.clone(),
            room: room.clone(),
            leases,
            feed,
            cache_clients,
            cache_leases,
            delegations,
            open_files,
            locks,
            allocator,
            snapshots,
            shares,
            reclaimer,
            healing,
            accounts,
            qos,
            clients,
        }
    }
}

//! The registry: tenants and their keys, targets, block namespaces, and the shard map.
//!
//! [`Registry`] answers its calls, and runs its leader's duties. The other parts read it through
//! `process::registry_reader`, and change it only by calls to its leader.

mod configurator;
pub(crate) mod filesets;
mod founding;
mod namespaces;
mod placement;
mod restoration;
mod routes;

use std::rc::Rc;

use flashweave_keys::Key;
use flashweave_proto::{AddShard, Call, ClusterMap, Failure, Origin, Pass, Reply};
use flashweave_raft_meta::Group;
use flashweave_reactor::Handle;
use futures_util::future::{join, join4};

use crate::caller::Caller;
use crate::group::duty::{repeat, report};
use crate::group::handles::GroupHandles;
use crate::group::leases::LeaseClocks;
use crate::group::log::change;
use crate::group::metadata_room::MetadataRoom;
use crate::group::reception::Reception;
use crate::process::registry_reader::RegistryReader;
use crate::registry::configurator::Configurator;
use crate::registry::filesets::FilesetWorker;
use crate::registry::founding::Founder;
use crate::registry::namespaces::Namespaces;
use crate::registry::placement::Placer;
use crate::targets::inventory::{Inventory, for_each_target};

/// The registry on this node.
pub(crate) struct Registry {
    handle: Handle,
    registry: Rc<RegistryReader>,
    group: Rc<Group>,
    inventory: Rc<Inventory>,
    room: Rc<MetadataRoom>,
    leases: Rc<LeaseClocks>,
    reception: Reception,
    namespaces: Namespaces,
    configurator: Rc<Configurator>,
    founder: Founder,
    fileset_work: FilesetWorker,
    placer: Placer,
    key: Key,
}

impl Registry {
    pub(crate) fn new(handles: &GroupHandles) -> Self {
        let inventory = &Rc::new(Inventory::new(handles));
        let room = Rc::new(MetadataRoom::new(handles));
        let leases = Rc::new(LeaseClocks::new(handles));
        let reception = Reception::new(handles, &leases);
        let configurator = Rc::new(Configurator::new(handles, inventory));
        Self {
            handle: handles.process.handle.clone(),
            registry: handles.registry.clone(),
            group: handles.group.clone(),
            inventory: inventory.clone(),
            room,
            leases,
            reception,
            namespaces: Namespaces::new(handles, &configurator),
            configurator,
            founder: Founder::new(handles),
            fileset_work: FilesetWorker::new(handles),
            placer: Placer::new(handles),
            key: handles.process.quorum.credentials().key(),
        }
    }

    /// Publishes every change that was committed before the call. Only the leader can.
    pub(crate) async fn catch_up(&self) -> Result<(), Failure> {
        self.registry.latest_map(&self.group).await.map(drop)
    }

    pub(crate) async fn answer(
        &self,
        caller: Caller,
        origin: Option<Origin>,
        call: Call,
    ) -> Result<Reply, Failure> {
        self.inventory.check_not_superseded()?;
        let _timing = self.reception.admit(caller.owner, origin, &call).await?;
        if Reception::answers(&call) {
            return self.reception.answer(caller.owner, origin, call).await;
        }
        let (group, map) = (&self.group, self.registry.map()?);
        match call {
            Call::GetClusterMap(get) => {
                let mut map = ClusterMap::clone(&*self.registry.latest_map(group).await?);
                map.pass = Pass::new(caller.owner, self.key.secret());
                caller.censor_map(&mut map);
                routes::list_filesets(&mut map, &group.view()?, caller, get)?;
                Ok(map.into())
            }
            Call::FindFilesets(find) => {
                routes::find(&group.read().await?, caller, find).map(Reply::from)
            }
            Call::MoveReplica(request) => self.placer.move_replica(request).await.map(Reply::from),
            Call::SetReplicas(set) => self.placer.set_replicas(set).await.map(Reply::from),
            Call::CreateTenant(create) => change(group, origin, create).await,
            Call::DeleteTenant(delete) => change(group, origin, delete).await,
            Call::AddKey(add) => change(group, origin, add).await,
            Call::RevokeKey(revoke) => change(group, origin, revoke).await,
            Call::Policies(policies) => change(group, origin, policies).await,
            Call::AddShard(add) => {
                if map.cluster.shards() < add.shards {
                    self.room.watch_disks().await?;
                    self.room.check_for_files(0)?;
                    self.placer.place_next_shard().await?;
                }
                let founder = Some(group.own().raft_id);
                change(group, origin, AddShard { founder, ..add }).await
            }
            Call::ShardFounded(founded) => group.propose(None, founded.into()).await,
            Call::CreateFileset(create) => change(group, origin, create).await,
            Call::RemoveFileset(remove) => change(group, origin, remove).await,
            Call::MoveFileset(request) => change(group, origin, request).await,
            Call::ForgetTenant(forget) => group.propose(None, forget.into()).await,
            Call::Announce(announce) => {
                self.configurator.register(&announce).await.map(Reply::from)
            }
            Call::RequestShares(request) => group.propose(None, request.into()).await,
            Call::SetService(set) => change(group, origin, set).await,
            Call::SetMaintenance(set) => change(group, origin, set).await,
            Call::Settings(settings) => change(group, origin, settings).await,
            call => self.namespaces.answer(&map, caller, origin, call).await,
        }
    }

    /// Runs the leader's duties in every term in which this node leads.
    pub(crate) async fn run_duties(self: Rc<Self>) {
        loop {
            self.group.while_leading(self.lead()).await;
        }
    }

    /// Lets go of what has been idle. It is called now and then, whether or not this node leads.
    pub(crate) fn tidy(&self) {
        self.reception.tidy();
    }

    async fn lead(&self) {
        report("founding the registry", self.founder.found().await);
        let (handle, registry) = (&self.handle, &self.registry);
        join4(
            // The registry has no cache clients.
            self.leases.keep_expiring(drop),
            repeat(handle, "raising the feature level", async || {
                self.founder.raise_cluster_level().await
            }),
            join(
                self.fileset_work.keep_working(),
                repeat(handle, "placing the shards", async || self.placer.keep_placed().await),
            ),
            for_each_target(
                handle,
                registry,
                "configuring a target",
                &self.configurator,
                async |it, id| it.keep_configured(id).await,
            ),
        )
        .await;
    }
}

//! A shard: the files of some filesets, and the space that their data takes.
//!
//! [`Shard`] is all that the rest of the node sees of one. [`parts::Parts`] builds its parts,
//! [`service::ShardService`] hands each call to the right one, and [`duties::Duties`] runs their
//! background work while this node leads.
//!
//! A shard has no access to another's parts. It asks `process::shards` about their records, and
//! calls their leaders for anything else.

mod cache_clients;
mod duties;
mod feed;
mod fileset_steps;
mod healing;
mod leadership;
mod locks;
pub(crate) mod observers;
mod open_files;
mod parts;
mod pins;
pub(crate) mod reports;
mod service;
mod snapshots;
mod space;
mod tenants;
mod updates;

use std::rc::Rc;

use flashweave_metrics::Page;
use flashweave_proto::{Call, ClusterMap, Failure, Origin, Reply};

use crate::caller::Caller;
use crate::group::handles::GroupHandles;
use crate::group::metadata_room::MetadataRoom;
use crate::shard::duties::Duties;
use crate::shard::observers::Observers;
use crate::shard::parts::Parts;
use crate::shard::reports::metrics::ClusterMetrics;
use crate::shard::service::ShardService;
use crate::targets::inventory::Inventory;

/// One shard on this node.
pub(crate) struct Shard {
    service: ShardService,
    duties: Duties,
    metrics: ClusterMetrics,
}

impl Shard {
    pub(crate) fn new(
        handles: &GroupHandles,
        observers: &Observers,
        inventory: &Rc<Inventory>,
        room: &Rc<MetadataRoom>,
    ) -> Self {
        let parts = Parts::new(handles, observers, inventory, room);
        Self {
            service: ShardService::new(handles, &parts),
            duties: Duties::new(handles, &parts),
            metrics: ClusterMetrics::new(handles, &parts.status, &parts.clients),
        }
    }

    pub(crate) fn answer(
        &self,
        caller: Caller,
        origin: Option<Origin>,
        call: Call,
    ) -> impl Future<Output = Result<Reply, Failure>> {
        self.service.answer(caller, origin, call)
    }

    /// Runs the leader's duties in every term in which this node leads.
    pub(crate) async fn run_duties(self: Rc<Self>) {
        self.duties.run().await;
    }

    /// Lets go of what has been idle. It is called now and then, whether or not this node leads.
    pub(crate) fn tidy(&self) {
        self.duties.tidy();
    }

    /// Adds the cluster's metrics, if this node leads. Only the first shard is asked for them.
    pub(crate) async fn add_metrics(
        &self,
        page: &mut Page,
        map: &ClusterMap,
    ) -> Result<(), Failure> {
        self.metrics.add_metrics(page, map).await
    }
}

//! A shard: the files of some filesets, and the space that their data takes.
//!
//! [`Shard`] is all that the rest of the node sees of one. [`parts::Parts`] builds its parts,
//! [`service::ShardService`] hands each call to the right one, and [`duties::Duties`] runs their
//! background work while this node leads.
//!
//! A shard has no access to another's parts. It asks `process::shards` about their records, and
//! calls their leaders for anything else. [`summary::Summarizer`] and [`departures::Departures`]
//! answer such questions about this one.

mod cache_clients;
mod departures;
mod duties;
mod feed;
mod fileset_steps;
mod healing;
mod leadership;
mod locks;
mod observers;
mod open_files;
mod parts;
mod pins;
pub(crate) mod reports;
mod service;
mod snapshots;
mod space;
mod summary;
mod tenants;
mod updates;

use std::rc::Rc;

use flashweave_metrics::Page;
use flashweave_proto::{Call, ClusterMap, Failure, Origin, Reply};

use crate::caller::Caller;
use crate::group::handles::GroupHandles;
use crate::group::metadata_room::MetadataRoom;
use crate::shard::departures::Departures;
use crate::shard::duties::Duties;
use crate::shard::observers::Observers;
use crate::shard::parts::Parts;
use crate::shard::reports::metrics::ClusterMetrics;
use crate::shard::service::ShardService;
use crate::shard::summary::Summarizer;
use crate::targets::inventory::Inventory;

/// One shard on this node.
pub(crate) struct Shard {
    service: ShardService,
    duties: Duties,
    metrics: ClusterMetrics,
    summarizer: Summarizer,
    departures: Departures,
}

impl Shard {
    /// Builds the parts. The replica must not have run yet, since some follow all that it applies.
    pub(crate) fn new(handles: &GroupHandles) -> Self {
        let observers = Observers::attach(&handles.process.handle, &handles.group);
        let inventory = Rc::new(Inventory::new(handles));
        let room = Rc::new(MetadataRoom::new(handles));
        let parts = Parts::new(handles, &observers, &inventory, &room);
        Self {
            service: ShardService::new(handles, &parts),
            duties: Duties::new(handles, &parts),
            metrics: ClusterMetrics::new(handles, &parts.status, &parts.clients),
            summarizer: Summarizer::new(handles),
            departures: Departures::new(handles, &room),
        }
    }

    pub(crate) async fn answer(
        &self,
        caller: Caller,
        origin: Option<Origin>,
        call: Call,
    ) -> Result<Reply, Failure> {
        match call {
            Call::GetSummary(get) => Box::pin(self.summarizer.answer(get)).await.map(Reply::from),
            Call::GetDeparture(get) => {
                Box::pin(self.departures.describe(get)).await.map(Reply::from)
            }
            Call::ReadFrozen(read) => {
                Box::pin(self.departures.next_part(read)).await.map(Reply::from)
            }
            Call::CheckRoom(check) => self.departures.check_room(check).await.map(Reply::from),
            call => self.service.answer(caller, origin, call).await,
        }
    }

    /// Publishes the shard's summary, and runs the leader's duties in every term in which this node
    /// leads.
    pub(crate) async fn run_duties(self: Rc<Self>) {
        futures_lite::future::zip(self.duties.run(), self.summarizer.keep_publishing()).await;
    }

    /// Lets go of what has been idle. It is called now and then, whether or not this node leads.
    pub(crate) fn tidy(&self) {
        self.duties.tidy();
        self.departures.tidy();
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

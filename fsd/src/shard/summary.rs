//! Summing a shard's records up for the other shards, on this node and on others.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use flashweave_proto::{
    ClusterMap, DriveSummary, Failure, GetSummary, PoolSummary, ShardSummary, SummaryReply,
    TenantSummary,
};
use flashweave_raft_meta::{Error, Group, View};
use flashweave_reactor::Handle;

use crate::failures::still_starting;
use crate::group::handles::GroupHandles;
use crate::process::registry_reader::RegistryReader;
use crate::process::shards::snapshot_bytes_in;
use crate::process::summaries::Summaries;

/// The shortest pause between two summaries of a shard that changes.
const PAUSE: Duration = Duration::from_millis(100);
/// The pause is at least so many times as long as the last summary took.
const IDLE_FACTOR: u32 = 20;

/// Publishes the summary of this node's replica, whether or not that leads.
pub(crate) struct Summarizer {
    handle: Handle,
    registry: Rc<RegistryReader>,
    summaries: Arc<Summaries>,
    shard: Rc<Group>,
}

impl Summarizer {
    pub(crate) fn new(handles: &GroupHandles) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            registry: handles.registry.clone(),
            summaries: handles.process.summaries.clone(),
            shard: handles.group.clone(),
        }
    }

    /// Follows the replica's changes, from when there is another shard to read the summary.
    pub(crate) async fn keep_publishing(&self) {
        let has_readers = || self.registry.map().is_ok_and(|map| map.cluster.shards() > 1);
        self.registry.wait_until(has_readers).await;
        let mut published = None;
        loop {
            self.shard.wait_until(|| Some(self.shard.applied().index) != published).await;
            let started = self.handle.now();
            published = self.publish().await.ok().map(|it| it.index);
            self.handle.sleep(PAUSE.max(IDLE_FACTOR * (self.handle.now() - started))).await;
        }
    }

    pub(crate) async fn answer(&self, get: GetSummary) -> Result<SummaryReply, Failure> {
        let was_current = self.shard.was_current();
        let summary = match get.known {
            Some(known) => {
                self.shard.check_leading().await?;
                self.summaries.of(self.shard.id()).filter(|it| it.index > known)
            }
            None => Some(self.publish().await?),
        };
        let summary = summary.map(Arc::unwrap_or_clone);
        Ok(SummaryReply { summary, was_current, node: self.shard.own().node })
    }

    async fn publish(&self) -> Result<Arc<ShardSummary>, Failure> {
        let (map, view, index) =
            (self.registry.map()?, self.shard.view()?, self.shard.applied().index);
        // A replica that has just joined would show the shard as empty.
        if !view.is_initialized()? {
            return Err(still_starting());
        }
        let summary = Arc::new(self.handle.blocking(move || summarize(&map, &view, index)).await?);
        self.summaries.add(self.shard.id(), summary.clone());
        Ok(summary)
    }
}

fn summarize(map: &ClusterMap, view: &View, index: u64) -> Result<ShardSummary, Error> {
    let mut summary = ShardSummary { index, ..ShardSummary::default() };
    for (tenant, account) in view.accounts()? {
        let (files, bytes, units) = (account.files, account.bytes, view.units_of(tenant)?);
        let mut own = TenantSummary { tenant, files, bytes, units, ..TenantSummary::default() };
        if account.quota != Default::default() {
            own.snapshot_bytes = snapshot_bytes_in(view, tenant)?;
            own.unsettled_units = view.unsettled_units_of(tenant)?;
            (own.orphan_files, own.orphan_bytes) = view.orphan_charge(tenant, |_| true)?;
        }
        summary.tenants.push(own);
    }
    for drive in &map.drives {
        let live_units = view.space(drive.id)?.space.live();
        summary
            .drives
            .extend((live_units > 0).then_some(DriveSummary { drive: drive.id, live_units }));
    }
    for pool in BTreeSet::from_iter(map.drives.iter().map(|it| &it.info.pool)) {
        let orphan_bytes = view.orphan_bytes(pool, |_| true)?;
        summary.pools.push(PoolSummary { pool: pool.clone(), orphan_bytes });
    }
    Ok(summary)
}

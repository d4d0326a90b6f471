//! What one part may ask about the shards.
//!
//! The sums come from the shards' summaries, which lag by a few tenths of a second. Only a shard's
//! own records are counted as they are. Anything else is a call to one of a shard's replicas.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use flashweave_proto::{
    Account, Drive, Failure, GetSummary, GroupId, Rpc, SummaryReply, TenantId, TenantSummary,
};
use flashweave_raft_meta::{Error, Group, View};
use flashweave_rpc::Quorum;
use futures_util::future::join_all;

use crate::config::Config;
use crate::peers::Peers;
use crate::process::registry_reader::RegistryReader;
use crate::process::replicas::Replicas;
use crate::process::summaries::Summaries;

/// How often a node asks for the summary of a shard that it does not have.
const POLL: Duration = Duration::from_millis(200);

/// A count of files, and their bytes.
pub(crate) type Charge = (u64, u64);

pub(crate) fn add_charges(one: Charge, other: Charge) -> Charge {
    (one.0.saturating_add(other.0), one.1.saturating_add(other.1))
}

/// The bytes that only a tenant's snapshots keep, in one shard.
pub(crate) fn snapshot_bytes_in(view: &View, tenant: TenantId) -> Result<u64, Error> {
    let all = view.histories()?.into_iter();
    let own = all.filter(|(fileset, _)| view.tenant_of(*fileset).is_ok_and(|it| it == tenant));
    Ok(own.map(|(_, history)| history.held_bytes).fold(0, u64::saturating_add))
}

/// What this node knows of all shards, wherever they are.
#[derive(Clone)]
pub(crate) struct LocalShards {
    node: u64,
    own_address: String,
    peers: Rc<Peers>,
    quorum: Rc<Quorum>,
    registry: Rc<RegistryReader>,
    replicas: Arc<Replicas>,
    summaries: Arc<Summaries>,
    /// The shard that asks, if one does.
    own: Option<Rc<Group>>,
}

impl LocalShards {
    pub(super) fn new(
        config: &Config,
        peers: &Rc<Peers>,
        quorum: &Rc<Quorum>,
        registry: &Rc<RegistryReader>,
        replicas: &Arc<Replicas>,
        summaries: &Arc<Summaries>,
    ) -> Self {
        Self {
            node: config.own().id,
            own_address: config.own_address().to_string(),
            peers: peers.clone(),
            quorum: quorum.clone(),
            registry: registry.clone(),
            replicas: replicas.clone(),
            summaries: summaries.clone(),
            own: None,
        }
    }

    pub(super) fn seen_from(&self, shard: &Rc<Group>) -> Self {
        Self { own: Some(shard.clone()), ..self.clone() }
    }

    /// Makes a call that any replica of a shard answers. This node's is asked if it will do, since
    /// during an upgrade the others may not know the call.
    pub(crate) async fn ask<R: Rpc>(&self, shard: GroupId, call: R) -> Result<R::Reply, Failure> {
        if self.is_remote(shard) {
            return self.quorum.call(shard, call).await;
        }
        self.peers.ask_within(&self.own_address, shard, call, self.quorum.timeout()).await
    }

    fn has_subsets(&self) -> bool {
        self.registry.map().is_ok_and(|map| map.cluster.subsets().is_some())
    }

    fn is_remote(&self, shard: GroupId) -> bool {
        self.has_subsets() && !self.replicas.state(shard).was_current
    }

    /// Keeps this node's summary of a shard current whenever no replica here does. It never ends.
    pub(crate) async fn follow(&self, shard: GroupId) {
        let handle = self.quorum.handle();
        self.registry.wait_until(|| self.has_subsets()).await;
        loop {
            let known = Some(self.summaries.of(shard).map_or(0, |it| it.index));
            if self.is_remote(shard)
                && let Ok(reply) = self.quorum.call(shard, GetSummary { known }).await
            {
                self.summaries.note_leader(shard, reply.node, handle.now());
                reply.summary.into_iter().for_each(|it| self.summaries.add(shard, Arc::new(it)));
            }
            handle.sleep(POLL).await;
        }
    }

    /// Has every shard summed up anew. The answers are in the order of the shards.
    pub(crate) async fn refresh(&self) -> Result<Vec<SummaryReply>, Failure> {
        let asks = self.registry.map()?.cluster.shard_ids().map(async |shard| {
            let reply = self.ask(shard, GetSummary { known: None }).await?;
            reply.summary.iter().for_each(|it| self.summaries.add(shard, Arc::new(it.clone())));
            Ok(reply)
        });
        join_all(asks).await.into_iter().collect()
    }

    /// Whether the sums count every shard. They do not for a moment after the node has started.
    pub(crate) fn are_all_counted(&self) -> bool {
        let is_counted = |shard| Some(shard) == self.own_id() || self.summaries.of(shard).is_some();
        self.registry.map().is_ok_and(|map| map.cluster.shard_ids().all(is_counted))
    }

    /// The id of the node that leads a shard, if that is known.
    pub(crate) fn leading_node(&self, shard: GroupId) -> Option<u64> {
        let heard = || self.summaries.leader(shard, self.quorum.handle().now());
        self.replicas.state(shard).leading_node.or_else(heard)
    }

    /// Whether the registry's replica, or that of a shard which it places here, has yet to catch up.
    pub(crate) fn is_any_lagging(&self) -> bool {
        !self.groups_here().all(|it| self.replicas.state(it).was_current)
    }

    /// Whether this node has yet to be given its shards, or its vote in one of its groups.
    pub(crate) fn is_any_joining(&self) -> bool {
        let is_unplaced = self.registry.map().is_ok_and(|map| {
            map.cluster.subsets().is_some_and(|it| it.nodes.iter().all(|node| node.id != self.node))
        });
        is_unplaced || !self.groups_here().all(|it| self.replicas.state(it).has_vote)
    }

    fn groups_here(&self) -> impl Iterator<Item = GroupId> {
        let placed = self.registry.map().map_or(vec![GroupId::ROOT_SHARD], |map| {
            map.cluster.shard_ids().filter(|it| map.cluster.places_on(*it, self.node)).collect()
        });
        placed.into_iter().chain([GroupId::REGISTRY])
    }

    /// Adds what a tenant has in the other shards to its account in shard `own`.
    pub(crate) fn whole_account(
        &self,
        own: GroupId,
        tenant: TenantId,
        account: Option<Account>,
    ) -> Result<Account, Failure> {
        let add = |whole: Account, it: TenantSummary| Account {
            files: whole.files + it.files,
            bytes: whole.bytes + it.bytes,
            // The default tenant's account does not count its allocation units.
            units: whole.units + if tenant == TenantId::DEFAULT { 0 } else { it.units },
            ..whole
        };
        Ok(self.elsewhere(Some(own), tenant).fold(account.unwrap_or_default(), add))
    }

    /// Whether every shard has certainly closed a tenant's account, or has never had one. Only a
    /// replica that has caught up can show that an account is closed, and not merely yet to come.
    pub(crate) async fn have_no_account(&self, tenant: TenantId) -> Result<bool, Failure> {
        let has_none = |reply: &SummaryReply| {
            let mut tenants = reply.summary.iter().flat_map(|it| &it.tenants);
            reply.was_current && tenants.all(|it| it.tenant != tenant)
        };
        Ok(self.refresh().await?.iter().all(has_none))
    }

    /// The bytes of a tenant's files, in all shards.
    pub(crate) fn file_bytes(&self, tenant: TenantId) -> Result<u64, Failure> {
        self.sum(tenant, |it| it.bytes, |view| Ok(view.account(tenant)?.map_or(0, |it| it.bytes)))
    }

    /// The bytes that only the snapshots of a tenant with a quota keep, in all shards.
    pub(crate) fn snapshot_bytes(&self, tenant: TenantId) -> Result<u64, Failure> {
        self.sum(tenant, |it| it.snapshot_bytes, |view| snapshot_bytes_in(view, tenant))
    }

    /// The allocation units of a tenant's strips and garbage, in all shards.
    pub(crate) fn units_of(&self, tenant: TenantId) -> Result<u64, Failure> {
        self.sum(tenant, |it| it.units, |view| view.units_of(tenant))
    }

    /// For a tenant with a quota, the allocation units of its garbage, and of the unused ends of
    /// its open segments.
    pub(crate) fn unsettled_units_of(&self, tenant: TenantId) -> Result<u64, Failure> {
        self.sum(tenant, |it| it.unsettled_units, |view| view.unsettled_units_of(tenant))
    }

    /// For each of these drives, the allocation units that live strips of all shards take.
    pub(crate) fn live_units(&self, drives: &[&Drive]) -> Result<Vec<u64>, Failure> {
        let (view, others) = (self.own_view()?, self.summaries.except(self.own_id()));
        let live = |drive: &&Drive| {
            let own = view.as_ref().map(|it| it.space(drive.id)).transpose()?;
            let elsewhere = others.iter().filter_map(|summary| {
                let at = summary.drives.binary_search_by_key(&drive.id, |it| it.drive).ok()?;
                Some(summary.drives[at].live_units)
            });
            Ok(own.map_or(0, |it| it.space.live()) + elsewhere.sum::<u64>())
        };
        drives.iter().map(live).collect()
    }

    /// The bytes of a pool that deleted files still take, in the shards other than `own`.
    pub(crate) fn orphan_bytes_elsewhere(&self, own: GroupId, pool: &str) -> Result<u64, Failure> {
        let others = self.summaries.except(Some(own));
        let pools = others.iter().flat_map(|it| &it.pools).filter(|it| it.pool == pool);
        Ok(pools.map(|it| it.orphan_bytes).fold(0, u64::saturating_add))
    }

    /// What a tenant with a quota is charged for in the shards other than `own`: its deleted files,
    /// and all of its files.
    pub(crate) fn charges_elsewhere(
        &self,
        own: GroupId,
        tenant: TenantId,
    ) -> Result<(Charge, Charge), Failure> {
        Ok(self.elsewhere(Some(own), tenant).fold(((0, 0), (0, 0)), |(orphans, all), it| {
            let orphans = add_charges(orphans, (it.orphan_files, it.orphan_bytes));
            (orphans, add_charges(all, (it.files, it.bytes)))
        }))
    }

    fn sum(
        &self,
        tenant: TenantId,
        in_summary: impl Fn(TenantSummary) -> u64,
        in_view: impl Fn(&View) -> Result<u64, Error>,
    ) -> Result<u64, Failure> {
        let own = self.own_view()?.map_or(Ok(0), |view| in_view(&view))?;
        Ok(self.elsewhere(self.own_id(), tenant).map(in_summary).fold(own, u64::saturating_add))
    }

    fn elsewhere(
        &self,
        own: Option<GroupId>,
        tenant: TenantId,
    ) -> impl Iterator<Item = TenantSummary> {
        let others = self.summaries.except(own).into_iter();
        others.filter_map(move |summary| {
            summary.tenants.iter().find(|it| it.tenant == tenant).copied()
        })
    }

    fn own_id(&self) -> Option<GroupId> {
        self.own.as_ref().map(|it| it.id())
    }

    fn own_view(&self) -> Result<Option<View>, Error> {
        self.own.as_ref().map(|it| it.view()).transpose()
    }
}

//! Each tenant's root and quota in a shard, from the tenant's creation to its deletion.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use flashweave_proto::{
    Account, CloseFileset, Done, Failure, ForgetTenant, GroupId, Layout, SetFileset, TenantId,
    TenantState,
};
use flashweave_raft_meta::Group;
use flashweave_rpc::Quorum;
use futures_util::future::try_join_all;

use crate::config::Config;
use crate::group::handles::{GroupHandles, is_first};
use crate::group::log::{propose, raise_level};
use crate::process::registry_reader::RegistryReader;
use crate::process::shards::LocalShards;
use crate::shard::snapshots::Snapshots;

/// Keeps the tenants' accounts in this shard as the registry says.
pub(crate) struct Accounts {
    config: Rc<Config>,
    quorum: Rc<Quorum>,
    shards: Rc<LocalShards>,
    registry: Rc<RegistryReader>,
    shard: Rc<Group>,
    snapshots: Rc<Snapshots>,
    /// The tenants that are known to have an account.
    rooted: RefCell<BTreeSet<TenantId>>,
}

impl Accounts {
    pub(crate) fn new(handles: &GroupHandles, snapshots: &Rc<Snapshots>) -> Self {
        Self {
            config: handles.process.config.clone(),
            quorum: handles.process.quorum.clone(),
            shards: handles.process.shards.clone(),
            registry: handles.registry.clone(),
            shard: handles.group.clone(),
            snapshots: snapshots.clone(),
            rooted: RefCell::default(),
        }
    }

    /// Whether a tenant has been given its root and its account.
    pub(crate) fn has_root(&self, tenant: TenantId) -> bool {
        let mut rooted = self.rooted.borrow_mut();
        let has_account =
            || self.shard.view().and_then(|view| view.account(tenant)).is_ok_and(|it| it.is_some());
        rooted.contains(&tenant) || has_account() && rooted.insert(tenant)
    }

    /// Gives new tenants their roots, keeps quotas current, and sees deleted tenants out.
    pub(crate) async fn keep_tenants(&self) -> Result<(), Failure> {
        // The level rises first: clients are answered once their tenant has its root, and must not
        // meet a lower one.
        raise_level(&self.shard, self.registry.level()).await?;
        self.keep_quotas().await?;
        for tenant in
            self.registry.map()?.tenants.iter().filter(|it| it.state() == TenantState::Closing)
        {
            self.snapshots.delete_empty_snapshots(tenant.id).await?;
            let account = self.shard.view()?.account(tenant.id)?;
            if account.is_some_and(|it| it.files + it.units == 0) {
                propose::<Done>(&self.shard, CloseFileset { tenant: tenant.id }).await?;
            }
            if is_first(&self.shard)
                && self.shard.view()?.account(tenant.id)?.is_none()
                && self.shards.have_no_account(tenant.id).await?
            {
                let forget = ForgetTenant { tenant: tenant.id, key_serial: tenant.key_serial };
                self.quorum.call(GroupId::REGISTRY, forget).await?;
            }
        }
        Ok(())
    }

    /// Gives each active tenant its account and its present quota. Nothing is awaited between
    /// reading the map and proposing, so an older quota never follows a newer.
    pub(crate) async fn keep_quotas(&self) -> Result<(), Failure> {
        let (map, view, mut changes) = (self.registry.map()?, self.shard.view()?, Vec::new());
        for tenant in
            map.tenants.iter().filter(|it| it.has_files() && it.state() == TenantState::Active)
        {
            let (mut quota, root_layout) =
                (map.quota(tenant), Layout::standard(self.config.default_copies));
            let own = view.account(tenant.id)?;
            let whole = self.shards.whole_account(self.shard.id(), tenant.id, own)?;
            let elsewhere = |limit: Option<u64>, of: fn(Account) -> u64| {
                limit.map(|_| of(whole) - own.map_or(0, of)).filter(|&it| it > 0)
            };
            quota.bytes_elsewhere = elsewhere(quota.bytes, |it| it.bytes);
            quota.files_elsewhere = elsewhere(quota.files, |it| it.files);
            // A shard that has not been heard from has not become empty.
            if let Some(Account { quota: last, .. }) =
                own.filter(|_| !self.shards.are_all_counted())
            {
                quota.bytes_elsewhere =
                    quota.bytes.and(quota.bytes_elsewhere.max(last.bytes_elsewhere));
                quota.files_elsewhere =
                    quota.files.and(quota.files_elsewhere.max(last.files_elsewhere));
            }
            if own.is_none_or(|account| account.quota != quota) {
                let rootless = (!is_first(&self.shard)).then_some(true);
                changes.push(SetFileset { tenant: tenant.id, root_layout, quota, rootless });
            }
        }
        drop(view);
        try_join_all(changes.into_iter().map(|set| propose::<Done>(&self.shard, set)))
            .await
            .map(drop)
    }
}

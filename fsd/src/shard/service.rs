//! Handing each of a shard's calls to the part that answers it.

use std::rc::Rc;
use std::time::Duration;

use flashweave_proto::{
    Call, Clock, Code, Failure, Held, HeldReply, Origin, Renew, Reply, ShardReport,
};
use flashweave_raft_meta::Group;
use flashweave_reactor::Handle;

use crate::caller::Caller;
use crate::config::Config;
use crate::failures::still_starting;
use crate::group::handles::GroupHandles;
use crate::group::reception::Reception;
use crate::shard::cache_clients::delegations::Delegations;
use crate::shard::cache_clients::leases::CacheLeases;
use crate::shard::feed::Feed;
use crate::shard::fileset_steps::FilesetSteps;
use crate::shard::healing::Healing;
use crate::shard::locks::service::LockService;
use crate::shard::open_files::OpenFiles;
use crate::shard::parts::Parts;
use crate::shard::reports::activity::ActivityReports;
use crate::shard::reports::clients::Clients;
use crate::shard::reports::status::Status;
use crate::shard::space::usage::UsageReports;
use crate::shard::tenants::accounts::Accounts;
use crate::shard::tenants::policies::PolicyEnforcer;
use crate::shard::updates::Updates;
use crate::targets::inventory::Inventory;

/// Routes calls, and keeps no state of its own.
pub(crate) struct ShardService {
    handle: Handle,
    config: Rc<Config>,
    shard: Rc<Group>,
    inventory: Rc<Inventory>,
    reception: Rc<Reception>,
    accounts: Rc<Accounts>,
    feed: Rc<Feed>,
    cache_leases: Rc<CacheLeases>,
    delegations: Rc<Delegations>,
    open_files: Rc<OpenFiles>,
    locks: Rc<LockService>,
    updates: Rc<Updates>,
    steps: Rc<FilesetSteps>,
    usage: Rc<UsageReports>,
    healing: Rc<Healing>,
    policies: Rc<PolicyEnforcer>,
    clients: Rc<Clients>,
    activity: Rc<ActivityReports>,
    status: Rc<Status>,
}

impl ShardService {
    pub(crate) fn new(handles: &GroupHandles, parts: &Parts) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            config: handles.process.config.clone(),
            shard: handles.group.clone(),
            inventory: parts.inventory.clone(),
            reception: parts.reception.clone(),
            accounts: parts.accounts.clone(),
            feed: parts.feed.clone(),
            cache_leases: parts.cache_leases.clone(),
            delegations: parts.delegations.clone(),
            open_files: parts.open_files.clone(),
            locks: parts.locks.clone(),
            updates: parts.updates.clone(),
            steps: parts.steps.clone(),
            usage: parts.usage.clone(),
            healing: parts.healing.clone(),
            policies: parts.policies.clone(),
            clients: parts.clients.clone(),
            activity: parts.activity.clone(),
            status: parts.status.clone(),
        }
    }

    pub(crate) async fn answer(
        &self,
        caller: Caller,
        origin: Option<Origin>,
        call: Call,
    ) -> Result<Reply, Failure> {
        self.inventory.check_not_superseded()?;
        let _timing = self.reception.admit(caller.owner, origin, &call).await?;
        match call {
            Call::Renew(Renew { pins: Some(pins), .. }) => {
                self.open_files.renew_pins(caller.owner, pins).map(Reply::from)
            }
            call if Reception::answers(&call) => {
                self.reception.answer(caller.owner, origin, call).await
            }
            call => {
                let reply = self.dispatch(caller, origin, call).await;
                self.delegations.recall_for(&reply).await?;
                reply
            }
        }
    }

    async fn dispatch(
        &self,
        caller: Caller,
        origin: Option<Origin>,
        call: Call,
    ) -> Result<Reply, Failure> {
        let (shard, owner) = (&self.shard, caller.owner);
        if !self.accounts.has_root(owner.tenant) {
            return Err(still_starting());
        }
        match call {
            Call::GetStatus(_) => {
                let mut status = self.status.cluster(Duration::ZERO).await?;
                caller.censor_status(&mut status);
                Ok(status.into())
            }
            Call::FilesetStep(step) => Box::pin(self.steps.take(origin, step)).await,
            Call::GetFilesets(_) => {
                let view = shard.read().await?;
                let mut filesets = view.filesets()?;
                filesets.retain(|it| caller.sees(it.tenant));
                let inodes = if owner.administers { view.inode_count()? } else { 0 };
                Ok(ShardReport { leader: self.config.name.to_string(), inodes, filesets }.into())
            }
            Call::GetActivity(_) => Box::pin(self.activity.activity(caller)).await.map(Reply::from),
            Call::GetClock(_) => Ok(Clock { unix_ns: self.handle.unix_nanos() }.into()),
            Call::ReportMoved(it) => {
                Ok(self.clients.hear(self.handle.now(), owner.tenant, it).into())
            }
            Call::Enforce(enforce) => {
                let enforced = Box::pin(self.policies.enforce(enforce)).await?;
                Box::pin(self.delegations.recall_all()).await.map(|()| enforced.into())
            }
            Call::GetConsumption(_) => {
                Box::pin(self.activity.consumption(caller)).await.map(Reply::from)
            }
            Call::ReportDamage(report) => {
                self.healing.hear_of_damage(owner.tenant, report).map(Reply::from)
            }
            Call::CheckSegments(check) => {
                Box::pin(self.healing.check_segments(check)).await.map(Reply::from)
            }
            Call::GetExposure(get) => Box::pin(self.healing.exposure(get)).await.map(Reply::from),
            Call::GetUsage(get) => self.usage.of(owner.tenant, &get.layout).await.map(Reply::from),
            Call::Lookup(lookup) => self.open_files.look_up(lookup).await.map(Reply::from),
            Call::GetFilesInUse(_) => {
                self.open_files.files_in_use(owner.tenant).await.map(Reply::from)
            }
            Call::GetChanges(get) => {
                let view = shard.read().await?;
                get.after.iter().try_for_each(|_| view.check_serves(get.root.fileset()))?;
                Ok(self.feed.changes(shard.id(), get).into())
            }
            Call::Describe(describe) => Ok(shard.read().await?.describe(&describe)?.into()),
            Call::List(list) => {
                let view = shard.read().await?;
                let listing = view.list(&list)?;
                self.delegations.check_listing(&view, &listing).await.map(|()| listing.into())
            }
            Call::GetXattrs(get) => Ok(shard.read().await?.xattrs(get.inode)?.into()),
            Call::ListSnapshots(list) => Ok(shard.read().await?.snapshots(&list.at)?.into()),
            Call::TestLock(test) => self.locks.test(test).await.map(Reply::from),
            Call::Listen(listen) => self.cache_leases.listen(owner, listen).await.map(Reply::from),
            Call::Held(held) => Ok(Box::new(self.answer_held(caller, origin, *held).await?).into()),
            call => self.updates.apply(caller, origin, call).await,
        }
    }

    /// Answers a cache client's call, and adds the invalidations that the client has not seen.
    ///
    /// Nothing is awaited between a read, its grants and its invalidations, so no change falls
    /// between.
    async fn answer_held(
        &self,
        caller: Caller,
        origin: Option<Origin>,
        Held { seen, request }: Held,
    ) -> Result<HeldReply, Failure> {
        let (leases, id, owner) = (&self.cache_leases, seen.cache_client, caller.owner);
        let outcome = match request.and_then(|request| request.call).ok_or(Code::Invalid)? {
            Call::Describe(describe) => leases.describe(owner, id, describe).await?,
            Call::List(list) if list.at.path.is_empty() => leases.list(owner, id, list).await?,
            call => self.updates.apply(caller, origin, call).await,
        };
        leases.with_invalidations(owner, origin, seen, outcome)
    }
}

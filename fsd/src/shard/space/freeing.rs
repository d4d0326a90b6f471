//! Making changes wait for what is about to be freed, since a file is freed only after its removal
//! has returned.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use flashweave_proto::file_change::Subject;
use flashweave_proto::limits::ALLOCATION_UNIT_BYTES;
use flashweave_proto::{Code, Command, Failure, InodeId, TenantId};
use flashweave_raft_meta::Group;
use flashweave_reactor::Handle;

use crate::group::handles::GroupHandles;
use crate::process::registry_reader::RegistryReader;
use crate::process::shards::{Charge, LocalShards, add_charges};
use crate::shard::open_files::OpenFiles;
use crate::shard::pins::GATHERING;

/// The time in which this node learns what another shard has freed, and that space returns to the
/// registry.
const HANDOVER: Duration = Duration::from_secs(3);
/// This node's replica of another shard may hear of a removal only with the next heartbeat.
const REPLICA_LAG: Duration = Duration::from_millis(400);
const PAUSE: Duration = Duration::from_millis(200);

/// Tells whether space or quota is about to come free, and holds changes back until then.
pub(crate) struct Freeing {
    handle: Handle,
    shards: Rc<LocalShards>,
    registry: Rc<RegistryReader>,
    shard: Rc<Group>,
    open_files: Rc<OpenFiles>,
    pools: OtherOrphans<String>,
    tenants: OtherOrphans<TenantId>,
    /// Until when each tenant last waited for the other shards' replicas.
    caught_up_at: RefCell<BTreeMap<TenantId, Instant>>,
    /// What each tenant's changes that are on their way through the log will add.
    proposed: RefCell<BTreeMap<TenantId, Charge>>,
}

impl Freeing {
    pub(crate) fn new(handles: &GroupHandles, open_files: &Rc<OpenFiles>) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            shards: handles.process.shards.clone(),
            registry: handles.registry.clone(),
            shard: handles.group.clone(),
            open_files: open_files.clone(),
            pools: OtherOrphans::default(),
            tenants: OtherOrphans::default(),
            caught_up_at: RefCell::default(),
            proposed: RefCell::default(),
        }
    }

    /// Whether deleted files are about to give space in a pool back.
    pub(crate) fn is_freeing(&self, pool: &str) -> Result<bool, Failure> {
        let (view, now) = (self.shard.view()?, self.handle.now());
        let others = self.shards.orphan_bytes_elsewhere(self.shard.id(), pool)?;
        // Lock files and the like come and go all the time, and free nothing.
        Ok(view.needs_sweep()?
            || view.histories()?.iter().any(|(_, it)| it.pruning.is_some())
            || view.orphan_bytes(pool, |id| !self.open_files.is_open(id))? >= ALLOCATION_UNIT_BYTES
            || self.pools.may_go(pool.to_owned(), others / ALLOCATION_UNIT_BYTES, now))
    }

    /// Whether a tenant's deleted files or snapshots are about to be freed. If so, it pauses first.
    pub(crate) async fn is_freeing_for(&self, tenant: TenantId) -> Result<bool, Failure> {
        let is_freeing = self.is_pruning_for(tenant)?
            || self.shard.view()?.orphan_charge(tenant, |id| !self.open_files.is_open(id))?.1 > 0;
        if is_freeing {
            self.handle.sleep(PAUSE).await;
        }
        Ok(is_freeing)
    }

    fn is_pruning_for(&self, tenant: TenantId) -> Result<bool, Failure> {
        let view = self.shard.view()?;
        Ok(view.histories()?.iter().any(|(fileset, it)| {
            it.pruning.is_some() && view.tenant_of(*fileset).is_ok_and(|owner| owner == tenant)
        }))
    }

    /// Tells a change to come again if it should wait for something to be freed. Otherwise the
    /// caller keeps the result until the change is applied.
    pub(crate) async fn await_freeing(
        &self,
        tenant: TenantId,
        command: &Command,
    ) -> Result<Proposed<'_>, Failure> {
        let growth = self.charged_growth(tenant, command)?;
        if growth.map_or(Ok(false), |it| self.is_refused_for_other_shards(tenant, it))? {
            self.handle.sleep(self.wait_for_replicas(tenant, self.handle.now())).await;
        }
        let waits_for_quota = growth.map_or(Ok(false), |it| self.will_fit_later(tenant, it))?;
        if waits_for_quota || self.may_grow_into_garbage(command)? {
            self.handle.sleep(PAUSE).await;
            return Err(Code::Throttled.into());
        }
        let (growth, mut proposed) = (growth.unwrap_or_default(), self.proposed.borrow_mut());
        let sum = proposed.entry(tenant).or_default();
        *sum = add_charges(*sum, growth);
        Ok(Proposed { freeing: self, tenant, growth })
    }

    /// How long a change should wait for this node's replicas of the other shards. A tenant waits
    /// only now and then, since one at its quota may go on overwriting.
    fn wait_for_replicas(&self, tenant: TenantId, now: Instant) -> Duration {
        let mut all = self.caught_up_at.borrow_mut();
        all.retain(|_, at| now < *at + HANDOVER);
        all.entry(tenant).or_insert(now + REPLICA_LAG).saturating_duration_since(now)
    }

    /// What a command adds, if its tenant has a quota.
    fn charged_growth(
        &self,
        tenant: TenantId,
        command: &Command,
    ) -> Result<Option<Charge>, Failure> {
        let has_quota = self.registry.map().is_ok_and(|map| {
            map.tenant(tenant).is_some_and(|it| map.quota(it) != Default::default())
        });
        Ok(match command {
            Command::Commit(commit) if has_quota => Some(self.shard.view()?.growth(commit)),
            Command::CloneRange(clone) if has_quota => Some((0, clone.length)),
            _ => None,
        })
    }

    /// Whether the growth exceeds the quota of a tenant that has files in other shards too.
    fn is_refused_for_other_shards(
        &self,
        tenant: TenantId,
        growth: Charge,
    ) -> Result<bool, Failure> {
        let view = self.shard.view()?;
        let quota = view.account(tenant)?.unwrap_or_default().quota;
        Ok((quota.files_elsewhere(), quota.bytes_elsewhere()) != (0, 0)
            && view.excess(tenant, self.with_proposed(tenant, growth))? != (0, 0))
    }

    fn with_proposed(&self, tenant: TenantId, growth: Charge) -> Charge {
        add_charges(growth, self.proposed.borrow().get(&tenant).copied().unwrap_or_default())
    }

    /// Whether the growth may exceed the quota now, and may fit once deleted files and snapshots
    /// are freed.
    fn will_fit_later(&self, tenant: TenantId, growth: Charge) -> Result<bool, Failure> {
        let view = self.shard.view()?;
        if view.excess(tenant, self.with_proposed(tenant, growth))? == (0, 0) {
            return Ok(false);
        }
        let others = self.freed_elsewhere(tenant)?;
        let unused = view.orphan_charge(tenant, |id| !self.open_files.is_open(id))?;
        let excess = view.excess(tenant, growth)?;
        Ok(unused.0 > 0 && excess.0 <= unused.0 && excess.1 <= unused.1
            || self.is_pruning_for(tenant)?
            || self.tenants.may_go(tenant, others.0.saturating_add(others.1), self.handle.now()))
    }

    /// What this shard counts for a tenant in the others, and they have freed or may be about to.
    fn freed_elsewhere(&self, tenant: TenantId) -> Result<Charge, Failure> {
        let (orphans, held) = self.shards.charges_elsewhere(self.shard.id(), tenant)?;
        let counted = self.shard.view()?.account(tenant)?.unwrap_or_default().quota;
        let files = counted.files_elsewhere().saturating_sub(held.0);
        Ok(add_charges(orphans, (files, counted.bytes_elsewhere().saturating_sub(held.1))))
    }

    /// Whether a command names a file that has just been cut short, and has yet to be swept.
    /// Growing that would drop any number of extents in one entry.
    fn may_grow_into_garbage(&self, command: &Command) -> Result<bool, Failure> {
        let files: Vec<InodeId> = match command {
            Command::Commit(commit) => {
                let subjects = commit.files.iter().filter_map(|it| it.subject.as_ref());
                subjects
                    .filter_map(|it| if let Subject::Inode(id) = it { Some(*id) } else { None })
                    .collect()
            }
            Command::Batch(batch) => batch.file_changes().filter_map(|it| it.base()).collect(),
            Command::Truncate(it) => vec![it.inode],
            Command::Allocate(it) => vec![it.inode],
            Command::CloneRange(it) => vec![it.to],
            _ => return Ok(false),
        };
        let view = self.shard.view()?;
        Ok(files.into_iter().try_fold(false, |any, id| view.is_doomed(id).map(|it| any || it))?)
    }
}

/// What one change adds to its tenant's charge. It counts as proposed until this is dropped.
pub(crate) struct Proposed<'a> {
    freeing: &'a Freeing,
    tenant: TenantId,
    growth: Charge,
}

impl Drop for Proposed<'_> {
    fn drop(&mut self) {
        if let Some(sum) = self.freeing.proposed.borrow_mut().get_mut(&self.tenant) {
            *sum = (sum.0.saturating_sub(self.growth.0), sum.1.saturating_sub(self.growth.1));
        }
    }
}

/// What the other shards' orphans amount to. Only their own leaders know which are pinned, so an
/// amount that stays the same is taken to be pinned.
#[derive(Default)]
struct OtherOrphans<K>(RefCell<BTreeMap<K, Amount>>);

impl<K: Ord> OtherOrphans<K> {
    /// Notes the present amount, and tells whether it is still worth waiting for.
    fn may_go(&self, key: K, amount: u64, now: Instant) -> bool {
        let mut all = self.0.borrow_mut();
        let it = all.entry(key).or_insert(Amount { last: 0, until: now, limit: now });
        if std::mem::replace(&mut it.last, amount) != amount {
            if now >= it.until {
                it.limit = now + GATHERING + 2 * HANDOVER;
            }
            it.until = now + if amount > 0 { GATHERING + HANDOVER } else { HANDOVER };
        }
        now < it.until.min(it.limit)
    }
}

struct Amount {
    last: u64,
    /// The amount is worth waiting for until this time, which moves whenever the amount changes.
    until: Instant,
    /// The latest that `until` counts for, since deletions may go on without end.
    limit: Instant,
}

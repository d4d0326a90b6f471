//! Telling the targets where each writer may write: before a lease is answered, and before a seal.
//!
//! A target keeps that in memory alone, so it costs no sync. One writer and its strips go to it in a
//! call of their own, and the allow-list's changes follow in the background. The whole list is sent
//! only when the target or the leader is new, or a call has failed.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use flashweave_proto::{
    AdmittedWriter, ClusterMap, Code, Done, Failure, Fenced, Origin, Reply, Seal, Segment, Strip,
    Target, TargetId, TenantId, WriterId,
};
use flashweave_raft_meta::Group;
use flashweave_reactor::Handle;
use futures_util::future::{FutureExt, join_all, try_join_all};

use crate::group::handles::GroupHandles;
use crate::group::log::propose;
use crate::process::registry_reader::RegistryReader;
use crate::targets::held_segments::{HeldSegments, confines};
use crate::targets::inventory::Inventory;
use crate::targets::watch::{ListSource, Watch};
use crate::targets::writers::WriterLedger;

/// A seal waits this long for a target. After that, the segment's tail is deallocated like any
/// garbage.
const SEAL_PATIENCE: Duration = Duration::from_millis(500);
/// A lease reads and sends all that its writer holds, so that must be bounded.
const MAX_HELD_SEGMENTS: usize = 1024;
/// The most writers in a shard. All of them must fit one call to a target.
const MAX_WRITERS: usize = 40_000;

/// Lets one shard's writers in at the targets, and takes their segments away again.
pub(crate) struct Admission {
    handle: Handle,
    registry: Rc<RegistryReader>,
    shard: Rc<Group>,
    inventory: Rc<Inventory>,
    ledger: Rc<WriterLedger>,
}

impl Admission {
    pub(crate) fn new(
        handles: &GroupHandles,
        inventory: &Rc<Inventory>,
        ledger: &Rc<WriterLedger>,
    ) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            registry: handles.registry.clone(),
            shard: handles.group.clone(),
            inventory: inventory.clone(),
            ledger: ledger.clone(),
        }
    }

    /// Refuses a tenant's next writer once it has as many as are left for the other tenants.
    pub(crate) fn check_may_open_writer(&self, tenant: TenantId) -> Result<(), Failure> {
        let (own, all) = self.ledger.counts(tenant);
        if own + all < MAX_WRITERS {
            return Ok(());
        }
        let message =
            format!("the tenant has {own} clients writing, which is all that it may have");
        Err(Failure::new(Code::Busy, message))
    }

    /// Has a writer that holds too many segments wait until it has sealed one.
    pub(crate) fn check_may_hold_more(&self, writer: WriterId) -> Result<(), Failure> {
        if self.shard.view()?.segments_held(writer)?.len() < MAX_HELD_SEGMENTS {
            return Ok(());
        }
        let message = format!(
            "this client has {MAX_HELD_SEGMENTS} segments open, which is all that it may have"
        );
        Err(Failure::new(Code::Busy, message))
    }

    /// Returns when the targets of these strips let a writer write to all that it holds there.
    pub(crate) async fn admit(
        &self,
        writer: WriterId,
        strips: impl Iterator<Item = &Strip>,
    ) -> Result<(), Failure> {
        let (map, view, mut calls) = (self.registry.map()?, self.shard.view()?, Vec::new());
        // The writer has ended if this is a retry that came late. It learns that at its next call.
        let Some(record) = view.writer(writer)? else { return Ok(()) };
        let writer = AdmittedWriter { writer, owner: record.owner };
        let held = confines(&self.shard).then(|| HeldSegments::read(&self.shard, &[writer]));
        let held = held.transpose()?;
        for target in
            targets_of(&map, strips).into_iter().filter(|it| record.targets.contains(&it.id))
        {
            let leases = held.as_ref().map(|it| it.leases_on(&map, target.id, None)).transpose()?;
            let (watch, version) =
                (self.inventory.watch(target)?, view.allow_list_version(target.id)?);
            let source = self.source(&map, target.id);
            calls.push(async move { watch.admit_writer(source, version, writer, leases).await });
        }
        drop(view);
        try_join_all(calls).await.map(drop)
    }

    /// Brings a target's allow-list up to date, and logs the fences that this has completed.
    pub(crate) async fn fence(&self, map: &ClusterMap, target: TargetId) -> Result<(), Failure> {
        let watch = self.watch(map, target)?;
        watch.admit(self.source(map, target)).await?;
        let writers = watch.fenced();
        if !writers.is_empty() {
            propose::<Done>(&self.shard, Fenced { target, writers: writers.clone() }).await?;
            watch.forget_fenced(&writers);
        }
        Ok(())
    }

    /// Returns when a target has the shard's allow-list, and the writers that are not on it have drained.
    pub(crate) async fn drain(&self, map: &ClusterMap, target: TargetId) -> Result<(), Failure> {
        self.watch(map, target)?.push_allow_list(self.source(map, target)).await
    }

    fn watch(&self, map: &ClusterMap, target: TargetId) -> Result<Rc<Watch>, Failure> {
        self.inventory.watch(map.target(target).ok_or(Code::Internal)?)
    }

    fn source<'a>(&'a self, map: &'a ClusterMap, target: TargetId) -> ListSource<'a> {
        ListSource { map, shard: &self.shard, ledger: &self.ledger, target }
    }

    /// Takes a segment from its writer at its targets, and then seals it.
    ///
    /// What lies beyond `sent_bytes` is freed without being deallocated, so the writer's word for
    /// that counts only if every target bears it out.
    pub(crate) async fn seal(&self, origin: Origin, mut seal: Seal) -> Result<Reply, Failure> {
        let (map, mut calls) = (self.registry.map()?, Vec::new());
        if let Some(segment) = self.sealed_by(origin, &seal)?.filter(|_| confines(&self.shard)) {
            let writer = AdmittedWriter { writer: seal.writer, owner: origin.owner };
            let held = HeldSegments::read(&self.shard, &[writer])?;
            for target in targets_of(&map, segment.strips()) {
                let leases = held.leases_on(&map, target.id, Some(&seal))?;
                let (watch, map, shard) =
                    (self.inventory.watch(target)?, map.clone(), self.shard.id());
                let call = self.handle.spawn(async move {
                    watch.last_report()?;
                    watch.confine(&map.cluster, shard, leases).await.ok()
                });
                calls.push((self.inventory.watch(target)?, call.shared()));
            }
        }
        let answers =
            calls.iter().map(|(_, call)| self.handle.timeout(SEAL_PATIENCE, call.clone()));
        if join_all(answers).await.into_iter().any(|overran| overran.flatten() != Some(false)) {
            seal.sent_bytes = u64::MAX;
        }
        let reply = self.shard.propose(Some(origin), seal.into()).await;
        // A slow call needs nothing more: on its connection it is ahead of the allow-list that
        // reclaiming waits for. One that fails leaves the target's leases in doubt.
        for (watch, call) in calls {
            self.handle.detach(async move {
                if call.await.is_none() {
                    watch.doubt_leases();
                }
            });
        }
        reply
    }

    /// The segment that a seal names, if it is the caller's to seal.
    fn sealed_by(&self, origin: Origin, seal: &Seal) -> Result<Option<Segment>, Failure> {
        let view = self.shard.view()?;
        let is_own = view.has_writer(seal.writer, origin.owner)?;
        let is_held = |it: &Segment| it.writer == Some(seal.writer) && it.epoch == seal.epoch;
        Ok(view.segment(seal.segment)?.filter(|it| is_own && is_held(it)))
    }
}

fn targets_of<'a, 's>(
    map: &'a ClusterMap,
    strips: impl Iterator<Item = &'s Strip>,
) -> Vec<&'a Target> {
    let ids = BTreeSet::from_iter(strips.filter_map(|it| Some(map.drive(it.drive)?.target)));
    ids.into_iter().filter_map(|id| map.target(id)).collect()
}

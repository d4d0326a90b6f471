//! A shard's duties to each target: noting its failed drives, fencing its writers, and freeing the
//! garbage on its drives.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use event_listener::Event;
use flashweave_proto::{
    Claim, ClaimGarbage, ClusterMap, Code, Done, DriveId, EndWriter, Failure, ForgetDrive,
    FreeGarbage, MarkDrive, SealDrive, SegmentId, Strip, TargetId,
};
use flashweave_raft_meta::Group;
use flashweave_reactor::Handle;
use flashweave_segment::{Host, Writer};

use crate::group::duty::ROUND;
use crate::group::handles::GroupHandles;
use crate::group::leases::LeaseClocks;
use crate::group::log::propose;
use crate::process::registry_reader::RegistryReader;
use crate::targets::admission::Admission;
use crate::targets::inventory::Inventory;
use crate::targets::survey::Condition;

/// Fences writers and frees garbage, at each target by itself.
pub(crate) struct Reclaimer {
    handle: Handle,
    registry: Rc<RegistryReader>,
    shard: Rc<Group>,
    inventory: Rc<Inventory>,
    admission: Rc<Admission>,
    leases: Rc<LeaseClocks>,
    host: Host,
    made_garbage: Event,
    /// For each drive that is out of use, the segment up to which all of its own are sealed.
    sealed_through: RefCell<BTreeMap<DriveId, SegmentId>>,
}

impl Reclaimer {
    pub(crate) fn new(
        handles: &GroupHandles,
        inventory: &Rc<Inventory>,
        admission: &Rc<Admission>,
        leases: &Rc<LeaseClocks>,
        host: &Host,
    ) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            registry: handles.registry.clone(),
            shard: handles.group.clone(),
            inventory: inventory.clone(),
            admission: admission.clone(),
            leases: leases.clone(),
            host: host.clone(),
            made_garbage: Event::default(),
            sealed_through: RefCell::default(),
        }
    }

    /// Has garbage reclaimed at once, so that a worker's leavings are free before the next takes
    /// more.
    pub(crate) fn hurry(&self) {
        self.made_garbage.notify(usize::MAX);
    }

    /// Looks after a target in every round, and whenever it is hurried, until that fails.
    pub(crate) async fn keep_reclaiming(&self, id: TargetId) -> Result<(), Failure> {
        loop {
            let made_garbage = self.made_garbage.listen();
            self.look_after(id).await?;
            self.handle.timeout(ROUND, made_garbage).await;
        }
    }

    /// Asks a target how it is, and logs what follows for its drives. This runs apart from
    /// reclaiming, so that a slow Deallocate cannot hold it up.
    pub(crate) async fn watch_over(&self, id: TargetId) -> Result<(), Failure> {
        let (map, shard) = (self.registry.map()?, &self.shard);
        let target = map.target(id).ok_or(Code::Internal)?;
        let report = self.inventory.report_of(target, ROUND / 2).await;
        let drives = self.inventory.survey_target(&map, &shard.view()?, target)?;
        for it in drives.iter().filter(|it| it.space.drive == it.drive.id) {
            let (drive, lost) = (it.drive.id, it.condition == Condition::Lost);
            let has_failed = report.as_ref().is_some_and(|report| !report.drive_works(&it.drive));
            let sealed_through = self.sealed_through.borrow_mut().remove(&drive);
            if has_failed || lost {
                self.seal_drive(drive, sealed_through).await?;
            }
            if it.drive.is_removed() && it.space.live() == 0 {
                propose::<Done>(shard, ForgetDrive { drive, was_last: map.is_removed(id) }).await?;
            } else if lost != it.space.lost() {
                let news = if lost {
                    "is given up, and its data will be copied again"
                } else {
                    "is no longer lost"
                };
                tracing::warn!("drive {} {news}", map.drive_name(drive));
                propose::<Done>(shard, MarkDrive { drive, lost: Some(lost), swept_by: None })
                    .await?;
            }
        }
        Ok(())
    }

    /// Ends the writers that hold a segment on a drive. This is repeated for as long as the drive is
    /// out of use, so it remembers how far it has looked.
    async fn seal_drive(&self, drive: DriveId, known: Option<SegmentId>) -> Result<(), Failure> {
        let view = self.shard.view()?;
        if view.has_open_segments(drive, known)? {
            drop(view);
            return propose::<Done>(&self.shard, SealDrive { drive }).await.map(drop);
        }
        self.sealed_through.borrow_mut().insert(drive, view.last_segment()?);
        Ok(())
    }

    /// Brings a target's allow-list up to date, confirms its fences, and frees its garbage.
    async fn look_after(&self, id: TargetId) -> Result<(), Failure> {
        let (map, shard) = (self.registry.map()?, &self.shard);
        let target = map.target(id).ok_or(Code::Internal)?;
        let mut surveyed = self.inventory.survey_target(&map, &shard.view()?, target)?;
        surveyed.retain(|it| it.answers && !it.drive.is_removed());
        // What a failing drive cannot deallocate must not hold up the others' garbage.
        surveyed.sort_by_key(|it| it.condition != Condition::Up);
        if surveyed.is_empty() {
            return Ok(());
        }
        for it in surveyed.iter().filter(|it| it.space.unswept()) {
            self.sweep_drive(&map, id, it.drive.id).await?;
        }
        loop {
            self.admission.fence(&map, id).await?;
            let mut is_done = true;
            for drives in surveyed.chunk_by(|_, next| next.condition == Condition::Up) {
                let drives: Vec<_> = drives.iter().map(|it| it.drive.id).collect();
                if shard.view()?.has_reclaimable(id, &drives)? {
                    is_done = false;
                    self.reclaim(&map, id, drives).await?;
                }
            }
            if is_done {
                return Ok(());
            }
        }
    }

    /// Frees garbage that nothing can still arrive at: Deallocate, Flush, and only then free.
    async fn reclaim(
        &self,
        map: &ClusterMap,
        target: TargetId,
        drives: Vec<DriveId>,
    ) -> Result<(), Failure> {
        let claim: Claim = propose(&self.shard, ClaimGarbage { target, drives }).await?;
        self.deallocate(map, target, &claim).await?;
        propose::<Done>(&self.shard, FreeGarbage { claim }).await.map(drop)
    }

    /// Deallocates the free addresses of a drive, which may hold what was written after a backup.
    async fn sweep_drive(
        &self,
        map: &ClusterMap,
        target: TargetId,
        drive: DriveId,
    ) -> Result<(), Failure> {
        let Claim { writer, .. } =
            propose(&self.shard, ClaimGarbage { target, drives: Vec::new() }).await?;
        let (runs, tenants) =
            (self.shard.view()?.free_runs(drive)?, map.tenants.iter().filter(|it| it.has_files()));
        let strips = tenants
            .flat_map(|it| runs.iter().map(|&run| Strip { tenant: it.id.stored(), ..run }))
            .collect();
        self.deallocate(map, target, &Claim { writer, strips }).await?;
        propose::<Done>(&self.shard, MarkDrive { drive, lost: None, swept_by: Some(writer) })
            .await?;
        propose::<Done>(&self.shard, EndWriter { writer, confirmed: true }).await.map(drop)
    }

    /// Deallocates a claim's strips. If that fails, the claim's writer is fenced.
    async fn deallocate(
        &self,
        map: &ClusterMap,
        target: TargetId,
        claim: &Claim,
    ) -> Result<(), Failure> {
        let deallocate = async {
            // The answer to an allow-list shows that the writers who are not on it have drained. A
            // report does not.
            self.admission.drain(map, target).await?;
            let nqn = map.cluster.writer_nqn(self.shard.id(), claim.writer);
            Ok(Writer::new(&self.host, nqn, Vec::new()).deallocate(map, &claim.strips).await?)
        };
        let outcome = self.leases.while_renewing(claim.writer, deallocate).await;
        if outcome.is_err() {
            propose::<Done>(&self.shard, EndWriter { writer: claim.writer, confirmed: false })
                .await?;
        }
        outcome
    }
}

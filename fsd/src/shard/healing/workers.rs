//! `fsd` as a writer. It is logged, admitted and fenced like any client's.

use std::rc::Rc;
use std::time::Duration;

use flashweave_proto::limits::{ALLOCATION_UNIT_BYTES, MAX_STRIP_UNITS};
use flashweave_proto::{
    Allowance, Claim, ClaimStrips, Done, EndWriter, Failure, FilesetId, Layout, OpenWriter,
    PlaceSegment, Seal, Segment, Strip,
};
use flashweave_raft_meta::Group;
use flashweave_reactor::Handle;
use flashweave_segment::{Appender, Host, Writer};

use crate::group::handles::GroupHandles;
use crate::group::leases::LeaseClocks;
use crate::group::log::propose;
use crate::process::registry_reader::RegistryReader;
use crate::shard::healing::mover::destination::{Destination, Worker};
use crate::shard::healing::plan::compact::no_room;
use crate::shard::space::reclaimer::Reclaimer;
use crate::shard::space::shares::ShareBalancer;
use crate::targets::admission::Admission;
use crate::targets::inventory::Inventory;
use crate::targets::placement::{longest_strip, place};
use crate::targets::survey::Condition;

/// How long a step waits for garbage to be reclaimed, or for a larger share.
const GARBAGE_WAIT: Duration = Duration::from_secs(2);

/// Opens writers for healing, and gets them space.
pub(crate) struct Workers {
    handle: Handle,
    registry: Rc<RegistryReader>,
    shard: Rc<Group>,
    inventory: Rc<Inventory>,
    admission: Rc<Admission>,
    leases: Rc<LeaseClocks>,
    shares: Rc<ShareBalancer>,
    reclaimer: Rc<Reclaimer>,
    host: Host,
}

impl Workers {
    pub(crate) fn new(
        handles: &GroupHandles,
        inventory: &Rc<Inventory>,
        admission: &Rc<Admission>,
        leases: &Rc<LeaseClocks>,
        shares: &Rc<ShareBalancer>,
        reclaimer: &Rc<Reclaimer>,
        host: &Host,
    ) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            registry: handles.registry.clone(),
            shard: handles.group.clone(),
            inventory: inventory.clone(),
            admission: admission.clone(),
            leases: leases.clone(),
            shares: shares.clone(),
            reclaimer: reclaimer.clone(),
            host: host.clone(),
        }
    }

    /// Runs work under a new writer. Whatever it has claimed and not used is then reclaimed.
    pub(crate) async fn with_worker<T>(
        &self,
        work: impl AsyncFnOnce(&Worker) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let cluster = self.registry.map()?.cluster.clone();
        let id = propose(&self.shard, OpenWriter {}).await?;
        let io = Writer::new(&self.host, cluster.writer_nqn(self.shard.id(), id), Vec::new());
        let worker = Worker { id, io: Rc::new(io) };
        let outcome = self.leases.while_renewing(id, work(&worker)).await;
        propose::<Done>(&self.shard, EndWriter { writer: id, confirmed: worker.io.is_quiet() })
            .await?;
        self.note_garbage();
        outcome
    }

    /// Allocates strips for a worker on the drives that they name, and admits it there.
    pub(crate) async fn claim_strips(
        &self,
        worker: &Worker,
        strips: Vec<Strip>,
        allowance: Allowance,
    ) -> Result<Vec<Strip>, Failure> {
        let claim = ClaimStrips { writer: worker.id, strips, allowance: allowance.into() };
        let Claim { strips, .. } = propose(&self.shard, claim).await?;
        self.admission.admit(worker.id, strips.iter()).await?;
        Ok(strips)
    }

    /// Has the garbage that a step has made reclaimed at once.
    pub(crate) fn note_garbage(&self) {
        self.reclaimer.hurry();
    }

    /// How large a new segment of one column can be. While that is less than is `wanted`, it waits
    /// a little for garbage to be reclaimed. With room for the longest strips, any size will do.
    pub(crate) async fn room(
        &self,
        layout: &Layout,
        wanted: u64,
        allowance: Allowance,
    ) -> Result<u64, Failure> {
        let deadline = self.handle.now() + GARBAGE_WAIT;
        loop {
            drop(self.handle.timeout(GARBAGE_WAIT, self.shares.balance()).await);
            let survey = self.inventory.survey().await?;
            let candidates = survey.candidates(&layout.pool, || 0, |it| it.room(allowance));
            let room = match longest_strip(&candidates, layout.copies()) {
                MAX_STRIP_UNITS.. => u64::MAX,
                units => units * ALLOCATION_UNIT_BYTES,
            };
            let mut drives = survey.pool(&layout.pool);
            let is_coming = drives.any(|it| it.condition == Condition::Up && it.space.garbage > 0);
            if room >= wanted || !is_coming || self.handle.now() >= deadline {
                return Ok(room);
            }
            self.handle.sleep(GARBAGE_WAIT / 200).await;
        }
    }

    /// Runs work that fills a new segment of about this size, or as large as there is room for.
    pub(crate) async fn with_destination<T>(
        &self,
        fileset: FilesetId,
        layout: &Layout,
        wanted_copies: u32,
        bytes: u64,
        allowance: Allowance,
        work: impl AsyncFnOnce(&Destination<'_>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (survey, tenant) =
            (self.inventory.survey().await?, self.shard.view()?.tenant_of(fileset)?);
        let candidates =
            survey.candidates(&layout.pool, || self.handle.random(), |it| it.room(allowance));
        let placement = place(&candidates, layout, bytes).ok_or_else(|| no_room(layout))?;
        self.with_worker(async |worker| {
            let place = PlaceSegment {
                writer: worker.id,
                chunk_bytes: layout.chunk_bytes,
                strip_units: placement.strip_units,
                columns: placement.columns,
                wanted_copies: Some(wanted_copies).filter(|&wanted| wanted > layout.copies()),
                allowance: Some(allowance.into()),
                tenant: tenant.stored(),
                fileset: fileset.stored(tenant),
            };
            let segment: Segment = propose(&self.shard, place).await?;
            self.admission.admit(worker.id, segment.strips()).await?;
            let seal = Seal {
                writer: worker.id,
                segment: segment.id,
                epoch: segment.epoch,
                sent_bytes: 0,
            };
            let appender = Appender::new(&worker.io, segment)?;
            let destination = Destination { worker, map: survey.map.clone(), appender };
            let output = work(&destination).await?;
            if let Some(sent_bytes) = destination.appender.answered_bytes() {
                propose::<Done>(&self.shard, Seal { sent_bytes, ..seal }).await?;
            }
            Ok(output)
        })
        .await
    }
}

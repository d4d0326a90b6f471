//! `fsd` as a writer. It is logged, admitted and fenced like any client's.

use std::rc::Rc;

use flashweave_proto::{
    Allowance, BlobPlace, ClusterMap, Code, Done, EndWriter, Failure, FilesetId, Layout, NewBlob,
    OpenWriter, PlaceSegment, Seal, Segment, WriterId,
};
use flashweave_segment::{Appender, Blob, PooledBuffer, Writer};

use crate::node::{Node, propose};
use crate::placement::place;

/// Blobs that are on their way at once.
pub(super) const DEPTH: usize = 4;

pub(super) struct Worker {
    pub(super) id: WriterId,
    pub(super) io: Rc<Writer>,
}

/// A worker's own segment, which it fills with data that is moved.
pub(super) struct Destination<'a> {
    pub(super) worker: &'a Worker,
    pub(super) map: Rc<ClusterMap>,
    pub(super) appender: Appender,
}

impl Destination<'_> {
    pub(super) async fn write(
        &self,
        place: BlobPlace,
        data: PooledBuffer,
    ) -> Result<NewBlob, Failure> {
        let place =
            self.appender.write(&self.map, place, data.freeze(place.length as usize)).await?;
        Ok(NewBlob { place, epoch: self.appender.segment().epoch })
    }

    pub(super) async fn flush(&self, blobs: impl Iterator<Item = &NewBlob>) -> Result<(), Failure> {
        let drives = blobs.flat_map(|blob| self.appender.drives(&blob.place)).collect();
        Ok(self.worker.io.flush(&self.map, &drives).await?)
    }
}

impl Node {
    /// Runs work under a new writer. Whatever it has claimed and not used is then reclaimed.
    pub(super) async fn with_worker<T>(
        &self,
        work: impl AsyncFnOnce(&Worker) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let cluster = self.map()?.cluster.clone();
        let id = propose(&self.shard, OpenWriter {}).await?;
        let io =
            Writer::new(&self.healing.host, cluster.writer_nqn(self.shard.id(), id), Vec::new());
        let worker = Worker { id, io: Rc::new(io) };
        let outcome = self.while_renewing(id, work(&worker)).await;
        propose::<Done>(&self.shard, EndWriter { writer: id, confirmed: worker.io.is_quiet() })
            .await?;
        self.healing.made_garbage.notify(usize::MAX);
        outcome
    }

    /// Runs work that fills a new segment of about this size, or as large as there is room for.
    pub(super) async fn with_destination<T>(
        &self,
        fileset: FilesetId,
        layout: &Layout,
        wanted_copies: u32,
        bytes: u64,
        allowance: Allowance,
        work: impl AsyncFnOnce(&Destination<'_>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (survey, tenant) = (self.survey().await?, self.shard.view()?.tenant_of(fileset)?);
        let candidates =
            survey.candidates(&layout.pool, || self.handle.random(), |it| it.room(allowance));
        let Some(placement) = place(&candidates, layout, bytes) else {
            let message =
                format!("pool {} has no room for {} copies", layout.pool, layout.copies());
            return Err(Failure::new(Code::NoSpace, message));
        };
        self.with_worker(async |worker| {
            let place = PlaceSegment {
                writer: worker.id,
                chunk_bytes: layout.chunk_bytes,
                strip_clusters: placement.strip_clusters,
                columns: placement.columns,
                wanted_copies: Some(wanted_copies).filter(|&wanted| wanted > layout.copies()),
                allowance: Some(allowance.into()),
                tenant: tenant.stored(),
                fileset: fileset.stored(tenant),
            };
            let segment: Segment = propose(&self.shard, place).await?;
            self.admit_on(segment.strips()).await?;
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

    /// Waits for the budget.
    pub(super) async fn pace(&self, bytes: u64) {
        // The shards share the bandwidth evenly.
        let shards = self.map().map_or(1, |map| map.cluster.shards());
        self.healing
            .pace
            .wait(bytes * u64::from(shards), || {
                self.map().map(|map| map.settings).unwrap_or_default()
            })
            .await;
    }

    /// Reads a part of a blob, checked. Whatever is wrong with its copies will be looked into.
    pub(super) async fn read_blob(
        &self,
        map: &ClusterMap,
        segment: &Segment,
        place: BlobPlace,
        offset: usize,
        to: &mut [u8],
    ) -> Result<(), Failure> {
        let reader = &self.healing.reader;
        let outcome =
            reader.read(Blob { map, geometry: segment.mirrored()?, place }, offset, to).await;
        self.healing
            .suspects
            .borrow_mut()
            .extend(reader.new_suspects().iter().map(|it| it.segment));
        outcome.map_err(|error| {
            Failure::new(
                Code::Unreachable,
                format!("segment {} cannot be read: {error}", segment.id),
            )
        })
    }
}

//! Writing: append to every copy, and flush on the connections that carried the writes.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use crc_fast::crc32_iscsi;
use event_listener::Event;
use flashweave_fabric::host::{Controller, Host, Namespace};
use flashweave_fabric::{Digests, Error};
use flashweave_proto::limits::{BLOCK_BYTES, MAX_BLOB_BYTES, MAX_SMALL_BLOB_BYTES};
use flashweave_proto::{
    BlobPlace, ClusterMap, Code, DriveId, EngineKind, Failure, Mirrored, Segment, Strip, TargetId,
    TenantId,
};
use flashweave_reactor::Handle;
use futures_lite::future;
use futures_util::future::try_join_all;

use crate::checksum;
use crate::connections::{Connections, Volume};
use crate::pulse::Pulse;

/// A writer's time-out. It is longer than a reader's, since a Flush may have a large cache to
/// empty.
const PATIENCE: Duration = Duration::from_secs(10);

/// A command failed. Nothing that the writer has not yet flushed can be relied on.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot write to {name}: {error}")]
pub struct WriteError {
    /// The drive.
    pub drive: DriveId,
    name: String,
    error: Error,
}

impl WriteError {
    /// Whether the way to the drive's target is at fault, rather than the drive.
    pub fn is_of_target(&self) -> bool {
        !matches!(self.error, Error::Status(_))
    }

    /// Whether the target was only silent. It may be frozen, or just busy.
    pub fn is_silence(&self) -> bool {
        matches!(self.error, Error::Stalled(_))
    }
}

impl From<WriteError> for Failure {
    fn from(error: WriteError) -> Self {
        Self::new(Code::Unavailable, error.to_string())
    }
}

/// One host NQN that may write. After its first failure it sends nothing more.
///
/// It uses both digests: a bit flipped on the way in would otherwise be stored, or would send a
/// write to another's blocks, and be found only when it is too late to write again.
pub struct Writer {
    handle: Handle,
    nqn: String,
    connections: Connections,
    pulses: RefCell<BTreeMap<(TargetId, TenantId), Rc<Pulse>>>,
    /// The volumes that it has sent anything to. Only `fsd`'s writers have several on one drive.
    volumes: RefCell<BTreeSet<Volume>>,
    /// The drives whose targets get the whole of [`PATIENCE`], even if they seem frozen.
    indulged: Vec<DriveId>,
    /// Until this time, every target gets the whole of [`PATIENCE`].
    patient_until: Option<Instant>,
    failure: RefCell<Option<WriteError>>,
    /// Commands that were started and have not succeeded. Cancelled ones stay counted.
    unanswered: Cell<usize>,
    /// The commands that are running now, each by its drive and the order that it started in.
    running: RefCell<BTreeSet<(DriveId, u64)>>,
    started: Cell<u64>,
    ended: Event,
}

/// An entry of [`Writer::running`].
struct Running<'a>(&'a Writer, (DriveId, u64));

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.running.borrow_mut().remove(&self.1);
        self.0.ended.notify(usize::MAX);
    }
}

impl Writer {
    /// A writer that is not yet connected to anything.
    ///
    /// It soon gives up on a target that seems frozen, but not for the `indulged` drives. Those are the
    /// ones that the last writer gave up on: if they are used again, there is nowhere else to go.
    pub fn new(host: &Host, nqn: String, indulged: Vec<DriveId>) -> Self {
        let (handle, connections) =
            (host.handle().clone(), Connections::new(host, Digests::BOTH, PATIENCE, false));
        let (pulses, failure, unanswered, running, started, ended) = Default::default();
        Self {
            handle,
            nqn,
            connections,
            pulses,
            volumes: RefCell::default(),
            indulged,
            patient_until: None,
            failure,
            unanswered,
            running,
            started,
            ended,
        }
    }

    /// Has the writer wait for every target that seems frozen, until this time.
    pub fn patient_until(self, patient_until: Option<Instant>) -> Self {
        Self { patient_until, ..self }
    }

    /// Whether every command that it has sent was answered, so that it can end without a fence.
    pub fn is_quiet(&self) -> bool {
        self.unanswered.get() == 0
    }

    /// Makes durable the writes to these drives that have completed.
    pub async fn flush(
        &self,
        map: &ClusterMap,
        drives: &BTreeSet<DriveId>,
    ) -> Result<(), WriteError> {
        let used: Vec<_> =
            self.volumes.borrow().iter().copied().filter(|it| drives.contains(&it.drive)).collect();
        let flushes = used.into_iter().map(async |volume @ Volume { drive, .. }| {
            if is_spdk(map, drive) {
                self.outwait(drive).await;
            }
            self.run(map, volume, async |controller, namespace| controller.flush(namespace).await)
                .await
        });
        try_join_all(flushes).await?;
        self.failure.borrow().clone().map_or(Ok(()), Err)
    }

    /// Writes whole blocks at an offset in one strip, as one of so many copies.
    pub async fn write(
        &self,
        map: &ClusterMap,
        strip: Strip,
        offset: u64,
        blocks: Bytes,
        copies: u32,
    ) -> Result<(), WriteError> {
        let offset = address_in(strip, offset, &blocks);
        self.run(map, strip.into(), async move |controller, namespace| {
            controller.write_copy(namespace, offset, &blocks, copies).await
        })
        .await
    }

    /// As [`Writer::write`], and makes the blocks durable. A native target does both in one round trip.
    async fn write_through(
        &self,
        map: &ClusterMap,
        strip: Strip,
        offset: u64,
        blocks: Bytes,
        copies: u32,
    ) -> Result<(), WriteError> {
        if is_spdk(map, strip.drive) {
            self.write(map, strip, offset, blocks, copies).await?;
            return Box::pin(self.flush(map, &[strip.drive].into())).await;
        }
        let offset = address_in(strip, offset, &blocks);
        self.run(map, strip.into(), async move |controller, namespace| {
            controller.write_copy_through(namespace, offset, &blocks, copies).await
        })
        .await
    }

    /// Gives up the contents of strips, durably.
    pub async fn deallocate(&self, map: &ClusterMap, strips: &[Strip]) -> Result<(), WriteError> {
        let mut ranges = BTreeMap::<_, Vec<_>>::new();
        strips
            .iter()
            .for_each(|&strip| ranges.entry(Volume::from(strip)).or_default().push(strip.bytes()));
        let commands = ranges.iter().map(|(&volume, ranges)| {
            self.run(map, volume, async |controller, namespace| {
                controller.deallocate(namespace, ranges).await
            })
        });
        try_join_all(commands).await?;
        self.flush(map, &ranges.into_keys().map(|it| it.drive).collect()).await
    }

    /// Waits for the commands that have been started on a drive.
    ///
    /// SPDK stores a new allocation unit's mapping as part of the first write there, and answers
    /// later ones without waiting for that. So those are durable only when the first has been
    /// answered too.
    async fn outwait(&self, drive: DriveId) {
        let earlier = (drive, 0)..(drive, self.started.get());
        while self.running.borrow().range(earlier.clone()).next().is_some() {
            self.ended.listen().await;
        }
    }

    async fn run(
        &self,
        map: &ClusterMap,
        volume @ Volume { drive, tenant }: Volume,
        command: impl AsyncFnOnce(&Controller, Namespace) -> Result<(), Error>,
    ) -> Result<(), WriteError> {
        if let Some(failure) = self.failure.borrow().clone() {
            return Err(failure);
        }
        self.unanswered.set(self.unanswered.get() + 1);
        let running = Running(self, (drive, self.started.replace(self.started.get() + 1)));
        self.running.borrow_mut().insert(running.1);
        self.volumes.borrow_mut().insert(volume);
        let attempt = async {
            let (controller, namespace) =
                self.connections.to(map, volume, || self.nqn.clone()).await?;
            command(&controller, namespace).await
        };
        let target = map.drive(drive).map(|drive| drive.target).unwrap_or_default();
        let pulse = self.pulses.borrow_mut().entry((target, tenant)).or_default().clone();
        let frozen = async {
            let portals = || map.target(target).map_or(1, |target| target.info.portals().len());
            let is_connected = || self.connections.controller(map, volume).is_some();
            let ping = async || self.connections.is_held_back(map, volume).await.map(drop);
            loop {
                let error = pulse.stopped(&self.handle, portals, is_connected, ping).await;
                let is_patient = self.patient_until.is_some_and(|end| self.handle.now() < end);
                if !is_patient && !self.indulged.contains(&drive) {
                    return Err(error);
                }
            }
        };
        future::or(attempt, frozen).await.map_err(|error| {
            self.failure
                .borrow_mut()
                .get_or_insert(WriteError { drive, name: map.drive_name(drive), error })
                .clone()
        })?;
        pulse.hear(self.handle.now());
        self.unanswered.set(self.unanswered.get() - 1);
        Ok(())
    }
}

fn is_spdk(map: &ClusterMap, drive: DriveId) -> bool {
    let target = map.drive(drive).and_then(|drive| map.target(drive.target));
    target.is_some_and(|target| target.info.engine() == EngineKind::Spdk)
}

/// Where blocks at an offset in a strip lie in its namespace.
fn address_in(strip: Strip, offset: u64, blocks: &[u8]) -> u64 {
    let address = strip.bytes().start + offset;
    assert!(address + blocks.len() as u64 <= strip.bytes().end, "a write stays in its strip");
    address
}

/// Fills one leased segment, from its start. No byte of it is written twice.
pub struct Appender {
    writer: Rc<Writer>,
    segment: Segment,
    geometry: Mirrored,
    end: Cell<u64>,
    /// Blobs that were started and have not succeeded. Cancelled ones stay counted.
    unanswered: Cell<usize>,
}

impl Appender {
    /// An appender for a segment that `writer` has just leased.
    pub fn new(writer: &Rc<Writer>, segment: Segment) -> Result<Self, Failure> {
        let geometry = segment.mirrored()?.clone();
        Ok(Self {
            writer: writer.clone(),
            segment,
            geometry,
            end: Cell::new(0),
            unanswered: Cell::new(0),
        })
    }

    /// The segment, as it was leased.
    pub fn segment(&self) -> &Segment {
        &self.segment
    }

    /// How far writes have reached, if every one of them was answered.
    pub fn answered_bytes(&self) -> Option<u64> {
        (self.unanswered.get() == 0).then(|| self.end.get())
    }

    /// Sets room aside for a blob of `len` bytes; or, if that is large, for as many whole blocks of
    /// it as fit. `None` means that the segment is full.
    pub fn reserve(&self, len: usize) -> Option<BlobPlace> {
        let room_beside_page =
            (self.segment.capacity_bytes - self.end.get()).saturating_sub(BLOCK_BYTES as u64);
        self.reserve_whole(match len {
            0..=MAX_SMALL_BLOB_BYTES => len,
            _ => len.min(MAX_BLOB_BYTES).min(room_beside_page as usize),
        })
    }

    /// Sets room aside for a blob of just `len` bytes, if it fits.
    pub fn reserve_whole(&self, len: usize) -> Option<BlobPlace> {
        let offset = self.end.get();
        // One CRC can vouch only for what one copy returns, so a blob over two columns needs a page.
        let paged = len > MAX_SMALL_BLOB_BYTES || self.geometry.spans(offset, len).count() > 1;
        let place =
            BlobPlace { segment: self.segment.id, offset, length: len as u32, crc: 0, paged };
        (len > 0 && place.end() <= self.segment.capacity_bytes).then(|| {
            self.end.set(place.end());
            place
        })
    }

    /// Writes a blob to every copy, and returns its place with its checksum.
    ///
    /// `blocks` is its data, padded to whole blocks. Being immutable, it is still what was
    /// checksummed when it reaches the socket.
    pub async fn write(
        &self,
        map: &ClusterMap,
        place: BlobPlace,
        blocks: Bytes,
    ) -> Result<BlobPlace, WriteError> {
        self.write_blob(map, place, blocks, false).await
    }

    /// As [`Appender::write`], and makes the blob durable, so that it needs no flush.
    pub async fn write_through(
        &self,
        map: &ClusterMap,
        place: BlobPlace,
        blocks: Bytes,
    ) -> Result<BlobPlace, WriteError> {
        self.write_blob(map, place, blocks, true).await
    }

    async fn write_blob(
        &self,
        map: &ClusterMap,
        place: BlobPlace,
        blocks: Bytes,
        is_through: bool,
    ) -> Result<BlobPlace, WriteError> {
        let data = &blocks[..place.length as usize];
        let page = if place.paged { checksum::page_of(data).into() } else { Bytes::new() };
        let crc = crc32_iscsi(if place.paged { &page } else { data });
        let parts = [(place.offset, &blocks), (place.page_offset(), &page)];
        let spans = parts.into_iter().flat_map(|(offset, bytes)| {
            self.geometry.spans(offset, bytes.len()).map(move |span| (span, bytes))
        });
        let writes = spans.flat_map(|(span, bytes)| {
            let copies = &self.geometry.columns[span.column].copies;
            let (offset, count) = (span.strip_offset, copies.len() as u32);
            copies.iter().map(move |&strip| {
                let blocks = bytes.slice(span.within.clone());
                async move {
                    match is_through {
                        true => {
                            Box::pin(self.writer.write_through(map, strip, offset, blocks, count))
                                .await
                        }
                        false => self.writer.write(map, strip, offset, blocks, count).await,
                    }
                }
            })
        });
        self.unanswered.set(self.unanswered.get() + 1);
        try_join_all(writes).await?;
        self.unanswered.set(self.unanswered.get() - 1);
        Ok(BlobPlace { crc, ..place })
    }

    /// The drives that must be flushed for a blob to be durable.
    pub fn drives(&self, place: &BlobPlace) -> impl Iterator<Item = DriveId> {
        let spans = self
            .geometry
            .spans(place.offset, (place.end() - place.offset) as usize)
            .take(self.geometry.columns.len());
        spans.flat_map(|span| &self.geometry.columns[span.column].copies).map(|strip| strip.drive)
    }
}

//! A stream: one segment after another, each larger than the last, that runs are appended to.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use bytes::Bytes;
use flashweave_proto::limits::{
    ALLOCATION_UNIT_BYTES, BLOCK_BYTES, MAX_BLOB_BYTES, MAX_STRIP_UNITS,
};
use flashweave_proto::{
    BlobPlace, ClusterMap, Code, Failure, FilesetId, Layout, LeaseSegment, Seal,
};
use flashweave_reactor::Turnstile;
use flashweave_segment::Appender;
use futures_channel::oneshot;
use futures_util::future::try_join_all;

use super::writer::{ShardWriter, ShardWriters};
use crate::meta::{Journey, Result};

/// How many times larger each segment is than the one before.
const GROWTH: u64 = 4;
/// How often a lease that loses a race for its space is asked for again. Failing instead would cost the
/// whole commit an attempt.
const RACES: u32 = 3;
/// A shared segment's space comes back only when its last file goes, so it stays small.
const MAX_SHARED_BYTES: u64 = 16 << 20;

pub(crate) struct Stream {
    fileset: FilesetId,
    layout: Layout,
    current: RefCell<Option<Rc<Lease>>>,
    next_bytes: Cell<u64>,
    max_bytes: u64,
    leasing: Turnstile<Failure>,
    was_used: Cell<bool>,
}

/// A segment that this client holds. It is given back when the stream has moved on, and each of its
/// blobs has been committed or given up.
pub(super) struct Lease {
    writer: Rc<ShardWriter>,
    appender: Appender,
    map: Rc<ClusterMap>,
}

/// A blob that is on every copy.
pub(super) struct Stored {
    pub(super) lease: Rc<Lease>,
    pub(super) place: BlobPlace,
    /// It has left the drives' caches.
    pub(super) is_durable: Cell<bool>,
}

impl Stream {
    /// A stream for the small files of one layout.
    pub(super) fn shared(fileset: FilesetId, layout: Layout) -> Rc<Self> {
        Self::new(fileset, layout, ALLOCATION_UNIT_BYTES, MAX_SHARED_BYTES)
    }

    /// A stream for one large file, so that deleting it frees whole segments.
    pub(crate) fn own(fileset: FilesetId, layout: Layout) -> Rc<Self> {
        let columns = u64::from(layout.stripe_count);
        let first_strip_bytes = layout.chunk_bytes.max(MAX_BLOB_BYTES as u64);
        Self::new(
            fileset,
            layout,
            columns * first_strip_bytes,
            columns * MAX_STRIP_UNITS * ALLOCATION_UNIT_BYTES,
        )
    }

    fn new(fileset: FilesetId, layout: Layout, first_bytes: u64, max_bytes: u64) -> Rc<Self> {
        Rc::new(Self {
            fileset,
            layout,
            current: RefCell::default(),
            next_bytes: Cell::new(first_bytes),
            max_bytes,
            leasing: Turnstile::default(),
            was_used: Cell::new(true),
        })
    }

    /// Whether anything was stored since the last call.
    pub(super) fn take_was_used(&self) -> bool {
        self.was_used.replace(false)
    }

    /// Writes the first `len` bytes of `blocks` as one blob; or as several, where a segment ends.
    /// `placed` is told as soon as they have their space. If a caller `is_waiting` for them, a small blob
    /// is written through the drives' caches, which saves the round trip of a flush.
    pub(super) async fn store(
        &self,
        writers: &ShardWriters,
        blocks: &Bytes,
        len: usize,
        placed: oneshot::Sender<()>,
        is_waiting: bool,
    ) -> Result<Vec<Stored>> {
        writers.note_use();
        self.was_used.set(true);
        let mut parts = Vec::new();
        let mut done = 0;
        while done < len {
            let (lease, place) = match self.try_reserve(len - done) {
                Some(reserved) => reserved,
                None => self.leasing.pass(self.reserve(writers, len - done)).await?,
            };
            let end = done + place.length as usize;
            parts.push((lease, place, blocks.slice(done..end.next_multiple_of(BLOCK_BYTES))));
            done = end;
        }
        _ = placed.send(());
        let writes = parts.into_iter().map(async |(lease, place, blocks)| {
            let is_through = is_waiting && !place.paged;
            let written = match is_through {
                true => lease.appender.write_through(&lease.map, place, blocks).await,
                false => lease.appender.write(&lease.map, place, blocks).await,
            };
            Ok(Stored {
                is_durable: Cell::new(is_through),
                place: written.map_err(|error| writers.write_failed(&lease.writer, &error))?,
                lease,
            })
        });
        try_join_all(writes).await
    }

    fn try_reserve(&self, len: usize) -> Option<(Rc<Lease>, BlobPlace)> {
        let lease = self.current.borrow().clone().filter(|lease| !lease.writer.is_abandoned())?;
        lease.appender.reserve(len).map(|place| (lease, place))
    }

    async fn reserve(&self, writers: &ShardWriters, len: usize) -> Result<(Rc<Lease>, BlobPlace)> {
        let (meta, mut journey, mut refusals) = (writers.meta(), Journey::default(), 0);
        loop {
            if let Some(reserved) = self.try_reserve(len) {
                return Ok(reserved);
            }
            self.current.take();
            let writer = writers.get(meta.shard_of(self.fileset)).await?;
            let wanted_bytes = self.next_bytes.get().max((len + 2 * BLOCK_BYTES) as u64);
            let avoid = writers.drives_to_avoid();
            let leased = meta
                .change_in(
                    writer.shard(),
                    LeaseSegment {
                        fileset: self.fileset.stored(meta.tenant()),
                        writer: writer.id(),
                        layout: self.layout.clone(),
                        wanted_bytes,
                        avoid,
                    },
                )
                .await;
            if let Err(failure) = &leased
                && failure.code() == Code::Moved
            {
                meta.await_route(self.fileset, failure.clone(), &mut journey).await?;
                continue;
            }
            if leased.as_ref().is_err_and(|it| it.code() == Code::Busy) && refusals < RACES {
                refusals += 1;
                continue;
            }
            // Unless it was plainly refused, the writer may now hold a segment that we know nothing of.
            let segment = leased.inspect_err(|failure| {
                writers.note_refusal(failure);
                if !matches!(
                    failure.code(),
                    Code::Busy | Code::NoSpace | Code::QuotaExceeded | Code::Invalid
                ) {
                    writer.abandon();
                }
            })?;
            let map = meta
                .maps()
                .covering([&segment].into_iter())
                .await
                .inspect_err(|_| writer.abandon())?;
            writers.note_copies(&segment);
            let appender = Appender::new(writer.io(), segment).inspect_err(|_| writer.abandon())?;
            self.next_bytes.set(self.max_bytes.min(wanted_bytes * GROWTH));
            *self.current.borrow_mut() = Some(Rc::new(Lease { writer, appender, map }));
        }
    }
}

impl Lease {
    pub(super) fn writer(&self) -> &Rc<ShardWriter> {
        &self.writer
    }

    pub(super) fn appender(&self) -> &Appender {
        &self.appender
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (writer, segment) = (&self.writer, self.appender.segment());
        match self.appender.answered_bytes() {
            Some(sent_bytes) if !writer.is_abandoned() => {
                writer.start(
                    Seal {
                        writer: writer.id(),
                        segment: segment.id,
                        epoch: segment.epoch,
                        sent_bytes,
                    },
                    writer.clone(),
                );
            }
            // A seal promises that nothing more can arrive at the segment, which only a fence can
            // ensure here.
            _ => writer.abandon(),
        }
    }
}

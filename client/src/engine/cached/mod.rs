//! Reading through the cache on this host's disk. Whatever goes wrong with that, the targets serve.
//!
//! The disk's threads use buffers of their own, never a caller's, so that a read can leave them behind.

mod fill;
mod lane;
mod tally;

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use flashweave_cache::{Cache, Claim, Found, Moment, Origin, Piece, Purpose};
use flashweave_proto::ClusterMap;
use flashweave_segment::{Blob, Buffers, ReadError, Reader};
use futures_util::future::try_join_all;

use self::fill::Fills;
use self::lane::{Lane, Lapse};
use self::tally::Tally;
use super::Engine;
use super::read::Part;
use super::upkeep::Chores;

const READ_THREADS: usize = 32;
const WRITE_THREADS: usize = 4;

pub(crate) struct Cached {
    cache: Arc<Cache>,
    purpose: Purpose,
    patience: Duration,
    buffers: Buffers,
    /// Apart from the writes, which may wait for another process's lock.
    reads: Lane,
    writes: Lane,
    fills: Rc<Fills>,
    chores: Rc<Chores>,
    tally: Tally,
    /// It has had no room for a piece.
    pub(crate) is_full: Cell<bool>,
}

impl Engine {
    /// Reads go through this cache from now on, and wait so long for its disk.
    pub(crate) fn use_cache(&self, cache: Cache, purpose: Purpose, patience: Duration) {
        let cached = self.cached.get_or_init(|| {
            Rc::new(Cached {
                cache: Arc::new(cache),
                purpose,
                patience,
                buffers: self.buffers.clone(),
                reads: Lane::new(&self.handle, READ_THREADS, patience, purpose != Purpose::Read),
                writes: Lane::new(&self.handle, WRITE_THREADS, patience, purpose != Purpose::Read),
                fills: Rc::default(),
                chores: Chores::new(&self.handle),
                tally: Tally::default(),
                is_full: Cell::new(false),
            })
        });
        cached.start_sharing_counts(&self.handle);
    }
}

impl Cached {
    /// As [`Reader::read`].
    pub(super) async fn read(
        self: &Rc<Self>,
        reader: &Reader,
        map: &ClusterMap,
        part: &Part<'_>,
        mut to: &mut [u8],
    ) -> Result<(), ReadError> {
        let origin = Origin {
            cluster: map.cluster.id,
            tenant: map.pass.owner.tenant,
            fileset: part.segment.owner(),
            blob: part.id,
            place: part.place,
        };
        let (blob, mut offset, mut reads) = (part.blob(map), part.blob_offset, Vec::new());
        while !to.is_empty() {
            let Some(piece) = Piece::at(origin, offset) else {
                reader.read(blob, offset, to).await?;
                break;
            };
            let (start, len) =
                (offset - piece.in_blob().start, to.len().min(piece.in_blob().end - offset));
            let part = to.split_off_mut(..len).unwrap_or_default();
            reads.push(self.read_piece(reader, blob, piece, start..start + len, part));
            offset += len;
        }
        try_join_all(reads).await.map(drop)
    }

    async fn read_piece(
        self: &Rc<Self>,
        reader: &Reader,
        blob: Blob<'_>,
        piece: Piece,
        part: Range<usize>,
        to: &mut [u8],
    ) -> Result<(), ReadError> {
        let mut fill = self.fills.of(&piece);
        if fill.is_none() {
            match self.look_up(piece, part.clone(), to).await {
                Ok(()) => return Ok(()),
                Err(Some(claim)) => fill = self.begin_fill(piece, claim).await,
                Err(None) => {}
            }
        }
        self.count(|it| {
            (it.misses, it.miss_bytes) = (it.misses + 1, it.miss_bytes + to.len() as u64)
        });
        if let Some(fill) = fill {
            match Box::pin(self.fetch(&fill, reader, blob)).await {
                Ok(data) => {
                    to.copy_from_slice(&data[part]);
                    return Ok(());
                }
                // The damage, or the target that is down, may have only what was not asked for.
                Err(_) if part != piece.whole() => {}
                Err(error) => return Err(error),
            }
        }
        Box::pin(reader.read(blob, piece.in_blob().start + part.start, to)).await
    }

    /// Fills `to`; or else tells the piece's claim, if it is worth storing.
    async fn look_up(
        &self,
        piece: Piece,
        part: Range<usize>,
        to: &mut [u8],
    ) -> Result<(), Option<Claim>> {
        if !self.reads.is_fit() {
            return Err(None);
        }
        let (buffers, purpose, wanted) = (self.buffers.clone(), self.purpose, part.clone());
        let lookup = self.call(&self.reads, move |cache| {
            let mut scratch = buffers.take(piece.scratch_bytes(&wanted));
            let found = cache.look_up(&piece, &wanted, purpose, Moment::now(), &mut scratch)?;
            Ok((found, (found == Found::Hit).then_some(scratch)))
        });
        match lookup.await.ok_or(None)? {
            (_, Some(frames)) => {
                piece.unpack(&part, &frames, to);
                self.count(|it| {
                    (it.hits, it.hit_bytes) = (it.hits + 1, it.hit_bytes + to.len() as u64)
                });
                Ok(())
            }
            (Found::Damaged(claim), _) => {
                self.count(|it| it.damaged += 1);
                self.warn("it has lost or changed some data");
                Err(Some(claim))
            }
            (Found::Miss(Some(claim)), _) => Err(Some(claim)),
            _ => {
                self.is_full.set(true);
                Err(None)
            }
        }
    }

    /// Makes the cache if it is missing. It fails if that is set up wrongly, but not for a fault of the disk.
    pub(crate) async fn prepare(&self) -> Result<(), String> {
        let refusal = self.call(&self.reads, |cache| match cache.prepare() {
            Err(error) if !error.is_of_the_disk() => Ok(Some(error)),
            prepared => prepared.map(|()| None),
        });
        refusal.await.flatten().map_or(Ok(()), |error| Err(self.describe(error)))
    }

    /// Waits until what has been read is stored and counted, or the disk has taken too long.
    pub(crate) async fn settle(&self) {
        self.chores.all_finished().await;
        self.share_counts().await;
    }

    /// `None` if it failed, which has then been counted.
    async fn call<T: Send + 'static>(
        &self,
        lane: &Lane,
        job: impl FnOnce(&Cache) -> Result<T, flashweave_cache::Error> + Send + 'static,
    ) -> Option<T> {
        let cache = self.cache.clone();
        let error = match lane.run(move || job(&cache)).await {
            Ok(Ok(outcome)) => return Some(outcome),
            Ok(Err(error)) => error.to_string(),
            Err(Lapse::NoThread(error)) => format!("it has no thread: {error}"),
            Err(Lapse::Blocked) => return None,
            Err(Lapse::Stalled) => {
                self.count(|it| it.stalls += 1);
                self.fail(format!("its disk has not answered within {:?}", self.patience));
                return None;
            }
        };
        lane.rest();
        self.count(|it| it.errors += 1);
        self.fail(error);
        None
    }
}

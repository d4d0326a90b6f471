//! The disk that a node's folder is on, and the reserve that lets the node go on when that is full.
//!
//! The reserve is a file that holds space and nothing else. A write that finds the disk full takes
//! from it, so deletions can still be logged even if another program has filled the disk.

use std::cell::Cell;
use std::fmt::Debug;
use std::fs::File;
use std::io;
use std::io::ErrorKind::{QuotaExceeded, StorageFull};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use flashweave_proto::{Fullness, MetadataDisk};
use flashweave_raft_meta::DurableFile;
use rustix::fs::{FallocateFlags, fallocate, fstatvfs};

/// The reserve is a quarter of a small disk, and at most 64 MiB.
const RESERVE: (u64, u64) = (4, 64 << 20);
/// What must be free beside the reserve, for the changes that are already on their way: an eighth
/// of a small disk, and at most 256 MiB.
const MARGIN: (u64, u64) = (8, 256 << 20);
/// A write that fails takes at least this much of the reserve.
const RELEASE_BYTES: u64 = 1 << 20;
const READING_AGE: Duration = Duration::from_millis(10);

/// Held while the reserve is measured and changed, which the threads that write do too.
static RESIZING: Mutex<()> = Mutex::new(());

/// A disk's bytes.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    /// The disk's size.
    pub capacity: u64,
    /// What a write could take.
    pub free: u64,
    /// What the node's reserve holds.
    pub reserve: u64,
}

/// The file system that has a node's folder.
pub trait Volume: Debug + Send + Sync {
    /// Measures the file system.
    fn space(&self) -> io::Result<Space>;
    /// Makes the reserve hold so many bytes.
    fn set_reserve(&self, bytes: u64) -> io::Result<()>;
}

/// The reserve's file stands for the file system that it is on.
impl Volume for File {
    fn space(&self) -> io::Result<Space> {
        let (found, reserve) = (fstatvfs(self)?, self.metadata()?.blocks() * 512);
        let [capacity, free] = [found.f_blocks, found.f_bavail].map(|it| it * found.f_frsize);
        Ok(Space { capacity, free, reserve })
    }

    fn set_reserve(&self, bytes: u64) -> io::Result<()> {
        let grows = bytes > self.space()?.reserve;
        self.set_len(bytes)?;
        if grows { Ok(fallocate(self, FallocateFlags::empty(), 0, bytes)?) } else { Ok(()) }
    }
}

impl Space {
    fn part(self, (divisor, most): (u64, u64)) -> u64 {
        most.min(self.capacity / divisor)
    }

    /// What would be free with the whole reserve held, which is less than nothing once that is
    /// drawn on.
    fn beside_reserve(self) -> i64 {
        (self.free + self.reserve) as i64 - self.part(RESERVE) as i64
    }
}

/// How full a node's disk is. Each thread has a clone, which takes its own readings.
#[derive(Clone)]
pub(crate) struct Disk {
    volume: Arc<dyn Volume>,
    last: Cell<Option<(Instant, Space)>>,
    /// What the stores' files take, and how much of that deletions have emptied. They do not
    /// shrink.
    stores: Arc<[AtomicU64; 2]>,
}

impl Disk {
    pub(crate) fn new(volume: Arc<dyn Volume>) -> Self {
        Self { volume, last: Cell::default(), stores: Arc::default() }
    }

    /// None for a file system that does not tell its size.
    fn space(&self, now: Instant) -> Option<Space> {
        if self.last.get().is_none_or(|(at, _)| now - at >= READING_AGE) {
            self.last.set(self.volume.space().ok().map(|it| (now, it)));
        }
        self.last.get().map(|it| it.1).filter(|it| it.capacity > 0)
    }

    pub(crate) fn report(&self, now: Instant) -> Option<MetadataDisk> {
        let (space, [taken, emptied]) = (self.space(now)?, self.stores());
        // A store cannot use all of its holes.
        let free_bytes = (space.beside_reserve() + emptied as i64 / 2).max(0) as u64;
        let margin = space.part(MARGIN);
        let fullness = if free_bytes < margin || self.is_critical(now) {
            Fullness::Full
        } else if free_bytes < (2 * margin).max(taken.saturating_sub(emptied) / 5)
            || space.beside_reserve() < 0
        {
            Fullness::NearlyFull
        } else {
            Fullness::Roomy
        };
        Some(MetadataDisk { capacity_bytes: space.capacity, free_bytes, fullness: fullness.into() })
    }

    /// Whether half of the reserve is used up. The stores' holes make up for a part of that.
    pub(crate) fn is_critical(&self, now: Instant) -> bool {
        self.space(now).is_some_and(|it| {
            let (left, reserve) = (it.free + it.reserve, it.part(RESERVE));
            left + (self.stores()[1] / 2).min(reserve / 4) < reserve / 2
        })
    }

    /// Whether the disk is so full that the stores' holes are worth measuring.
    pub(crate) fn is_tight(&self, now: Instant, stores_bytes: u64) -> bool {
        self.space(now).is_some_and(|it| {
            it.beside_reserve() < (2 * it.part(MARGIN)).max(stores_bytes / 5) as i64
        })
    }

    pub(crate) fn note_stores(&self, taken: u64, occupied: u64) {
        self.stores[0].store(taken, Relaxed);
        self.stores[1].store(taken.saturating_sub(occupied), Relaxed);
    }

    fn stores(&self) -> [u64; 2] {
        self.stores.each_ref().map(|it| it.load(Relaxed))
    }

    /// Brings the reserve to its size, as far as the disk has room. Without one, a node still runs.
    pub(crate) fn refill(&self) {
        let _alone = RESIZING.lock();
        let Ok(space) = self.volume.space() else { return };
        let wanted = space.part(RESERVE).min(space.reserve + space.free / 2);
        if wanted.abs_diff(space.reserve) >= RELEASE_BYTES.min(space.part(RESERVE) / 16)
            && let Err(error) = self.volume.set_reserve(wanted)
        {
            tracing::debug!("no reserve can be set aside on the metadata's disk: {error}");
        }
    }
}

/// A file whose writes draw on the reserve.
#[derive(Debug)]
pub(crate) struct Cushioned(pub(crate) Arc<dyn DurableFile>, pub(crate) Arc<dyn Volume>);

impl Cushioned {
    fn with_room(&self, bytes: usize, change: impl Fn() -> io::Result<()>) -> io::Result<()> {
        loop {
            match change() {
                Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded) => {
                    let _alone = RESIZING.lock();
                    // Another thread may have made room meanwhile.
                    if change().is_ok() {
                        return Ok(());
                    }
                    let reserve = self.1.space()?.reserve;
                    self.1.set_reserve(reserve.saturating_sub(RELEASE_BYTES + bytes as u64))?;
                    if self.1.space()?.reserve >= reserve {
                        return Err(error);
                    }
                }
                outcome => return outcome,
            }
        }
    }
}

impl DurableFile for Cushioned {
    fn size(&self) -> io::Result<u64> {
        self.0.size()
    }

    fn allocated(&self) -> io::Result<u64> {
        self.0.allocated()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read(offset, buffer)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.with_room(bytes.len(), || self.0.write(offset, bytes))
    }

    fn resize(&self, len: u64) -> io::Result<()> {
        self.with_room(0, || self.0.resize(len))
    }

    /// A sync that has failed may have dropped what was written, so it is never repeated.
    fn sync(&self) -> io::Result<()> {
        self.0.sync()
    }
}

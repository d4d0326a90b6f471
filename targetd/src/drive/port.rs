//! One reactor's I/O to one drive: allocating, zeroing, flushing, and saving the catalog.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use flashweave_proto::limits::{ALLOCATION_UNIT_BYTES, BLOCK_BYTES};
use flashweave_proto::{Catalog, Reservations};
use flashweave_reactor::{Buffer, Disk, DiskOp, Handle, Pool};
use futures_util::future::join_all;

use super::format;
use super::grace::Counters;
use super::map::runs;
use super::{Drive, Pin, Volume, is_full};
use crate::lock;

/// How many blocks of the map are written at once.
const MAP_WRITE_DEPTH: usize = 64;

/// A drive that takes this long over one block has hung. Linux's NVMe driver allows the same.
const HUNG_SECONDS: u64 = 30;

/// The pause between attempts to write the drive's own records to a file system that is full.
const FULL_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct Port {
    pub(crate) drive: Arc<Drive>,
    pub(crate) disk: Rc<dyn Disk>,
    handle: Handle,
    pool: Rc<RefCell<Pool>>,
    counters: Arc<Counters>,
}

impl Port {
    pub(crate) fn new(
        handle: &Handle,
        drive: &Arc<Drive>,
        disk: Rc<dyn Disk>,
        pool: &Rc<RefCell<Pool>>,
    ) -> Self {
        Self {
            drive: drive.clone(),
            disk,
            handle: handle.clone(),
            pool: pool.clone(),
            counters: drive.grace.join(),
        }
    }

    /// Where a byte of a volume lies on the drive, if it is mapped. That holds until [`Port::unpin`].
    pub(crate) fn locate(&self, volume: &Volume, offset: u64) -> Option<(u64, Pin)> {
        let pin = self.drive.grace.pin(&self.counters);
        let Some(unit) = volume.unit(address_of(offset)) else {
            self.unpin(pin);
            return None;
        };
        Some((self.offset_of(unit) + offset % ALLOCATION_UNIT_BYTES, pin))
    }

    pub(crate) fn unpin(&self, pin: Pin) {
        self.counters.unpin(pin);
    }

    /// Maps the allocation unit that holds `offset`.
    ///
    /// Flashweave's writers start again when a connection breaks. Other hosts reconnect and assume
    /// that what was answered is still there, so their mappings are saved at once.
    pub(crate) async fn allocate(&self, volume: &Volume, offset: u64) -> io::Result<()> {
        if !volume.is_block {
            return self.map(volume, address_of(offset)).await;
        }
        volume.settling.fetch_add(1, SeqCst);
        let result = async {
            self.map(volume, address_of(offset)).await?;
            self.flush().await
        };
        let result = result.await;
        volume.settling.fetch_sub(1, SeqCst);
        result
    }

    /// Readies an allocation unit for many small writes, each with a sync, and maps it.
    ///
    /// In a file, a sync after a write into a hole also saves the file system's own records, which takes
    /// several times as long. So the hole is filled first, in one go.
    pub(crate) async fn allocate_filled(&self, volume: &Volume, offset: u64) -> io::Result<()> {
        if self.disk.has_holes() {
            // Whoever finds no free unit meanwhile waits for this turn.
            let _turn = self.drive.zeroing.acquire().await;
            let is_needed = volume.unit(address_of(offset)).is_none();
            if let Some(unit) = is_needed.then(|| lock(&self.drive.map).take_next()).flatten() {
                let len = ALLOCATION_UNIT_BYTES as usize;
                let mut zeros = self.pool.borrow_mut().take(len);
                zeros.fill(0);
                // If this fails, the unit reads as zeros all the same, and the write itself tells why.
                let written =
                    self.disk.run(self.offset_of(unit), DiskOp::Write(zeros, 0..len)).await;
                written.into_iter().flatten().for_each(|it| self.pool.borrow_mut().give(it));
                lock(&self.drive.map).put_back(unit);
            }
        }
        self.allocate(volume, offset).await
    }

    async fn map(&self, volume: &Volume, address: u32) -> io::Result<()> {
        let try_map = || {
            let mut map = lock(&self.drive.map);
            if volume.deleted.load(SeqCst) {
                Err(io::ErrorKind::NotFound)
            } else {
                Ok(map.try_map(volume, address))
            }
        };
        if try_map()? {
            return Ok(());
        }
        let _turn = self.drive.zeroing.acquire().await;
        while !try_map()? {
            let units = lock(&self.drive.map).take_unknown().ok_or(io::ErrorKind::StorageFull)?;
            self.zero_and_release(units).await?;
        }
        Ok(())
    }

    /// Whether a volume has these bytes at `offset`.
    pub(crate) async fn holds(
        &self,
        volume: &Volume,
        mut offset: u64,
        mut expected: &[u8],
    ) -> io::Result<bool> {
        // The buffer for a comparison is outside the budget, so only a few run at once.
        let _turn = self.drive.comparing.acquire().await;
        while !expected.is_empty() {
            let len = expected
                .len()
                .min((ALLOCATION_UNIT_BYTES - offset % ALLOCATION_UNIT_BYTES) as usize);
            let part = expected.split_off(..len).unwrap_or_default();
            let is_same = match self.locate(volume, offset) {
                None => format::is_blank(part),
                Some((place, pin)) => {
                    let buffer = self.pool.borrow_mut().take(len);
                    let read = self.disk.run(place, DiskOp::Read(buffer, 0..len)).await;
                    self.unpin(pin);
                    let buffer = read?.expect("a read gives its buffer back");
                    let is_same = buffer.starts_with(part);
                    self.pool.borrow_mut().give(buffer);
                    is_same
                }
            };
            if !is_same {
                return Ok(false);
            }
            offset += len as u64;
        }
        Ok(true)
    }

    /// Makes ranges of a volume read as zeros, and frees the whole allocation units in them.
    pub(crate) async fn zero(
        &self,
        volume: &Volume,
        mut ranges: Vec<Range<u64>>,
    ) -> io::Result<()> {
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, last| {
            next.start <= last.end && {
                last.end = last.end.max(next.end);
                true
            }
        });
        let mut freed = Vec::new();
        let mut edges = Vec::new();
        for Range { start, end } in ranges {
            let whole_start = start.next_multiple_of(ALLOCATION_UNIT_BYTES).min(end);
            let whole_end = (end - end % ALLOCATION_UNIT_BYTES).max(whole_start);
            edges.extend(
                [start..whole_start, whole_end..end].into_iter().filter(|edge| !edge.is_empty()),
            );
            let mut map = lock(&self.drive.map);
            freed.extend(
                (address_of(whole_start)..address_of(whole_end))
                    .filter_map(|address| map.unmap(volume, address)),
            );
        }
        self.free(freed).await?;
        for edge in edges {
            if let Some((offset, pin)) = self.locate(volume, edge.start) {
                let result = self.disk.run(offset, DiskOp::Zero(edge.end - edge.start)).await;
                self.unpin(pin);
                result?;
            }
        }
        Ok(())
    }

    /// Brings allocation units that were just unmapped back into use.
    async fn free(&self, mut units: Vec<u32>) -> io::Result<()> {
        if units.is_empty() {
            return Ok(());
        }
        self.drive.grace.wait(&self.handle).await;
        self.flush().await?;
        units.sort_unstable();
        let mut result = Ok(());
        for run in runs(units) {
            result = result.and(self.zero_and_release(run).await);
        }
        result
    }

    async fn zero_and_release(&self, units: Range<u32>) -> io::Result<()> {
        let result = self
            .disk
            .run(
                self.offset_of(units.start),
                DiskOp::Zero(units.len() as u64 * ALLOCATION_UNIT_BYTES),
            )
            .await;
        lock(&self.drive.map).release(units, result.is_ok());
        result.map(drop)
    }

    /// Makes every completed write durable, and the map with it. Callers that wait together share one flush.
    pub(crate) async fn flush(&self) -> io::Result<()> {
        let drive = &*self.drive;
        let started_before = drive.flushes_started.load(SeqCst);
        let _turn = drive.flushing.acquire().await;
        drive.check()?;
        if drive.flushes_finished.load(SeqCst) > started_before {
            return Ok(());
        }
        let number = drive.flushes_started.fetch_add(1, SeqCst) + 1;
        let changes = lock(&drive.map).take_changes();
        if changes.sync_first {
            self.vital(0, DiskOp::Sync).await?;
        }
        for blocks in changes.blocks.chunks(MAP_WRITE_DEPTH) {
            join_all(blocks.iter().map(|(offset, bytes)| self.write(*offset, bytes)))
                .await
                .into_iter()
                .try_for_each(|result| result)?;
        }
        self.vital(0, DiskOp::Sync).await?;
        drive.flushes_finished.store(number, SeqCst);
        Ok(())
    }

    /// Changes the catalog, durably, and then the volumes to match.
    ///
    /// Returns the volumes that are gone, which the caller must [`Port::erase`].
    pub(crate) async fn edit_catalog(
        &self,
        edit: impl Fn(&mut Catalog),
    ) -> io::Result<Vec<Arc<Volume>>> {
        let edited = || {
            let old = self.drive.catalog();
            let mut new = old.clone();
            edit(&mut new);
            (new != old).then_some((old, new))
        };
        if edited().is_none() {
            return Ok(Vec::new());
        }
        // Linux reports a failed write-back to one sync only, so a Flush must not run beside this one.
        let _turn = self.drive.flushing.acquire().await;
        self.drive.check()?;
        let Some((old, catalog)) = edited() else { return Ok(Vec::new()) };
        let mut generation = lock(&self.drive.contents).generation;
        for (offset, bytes) in format::catalog_writes(&old, &catalog, &mut generation)? {
            self.write(offset, &bytes).await?;
            self.vital(0, DiskOp::Sync).await?;
        }
        let mut contents = lock(&self.drive.contents);
        let mut deleted = std::mem::take(&mut contents.volumes);
        let volumes = catalog.namespaces.iter().map(|entry| {
            let volume = match deleted.iter().position(|volume| volume.owner == entry.owner) {
                Some(at) => deleted.swap_remove(at),
                None => Arc::new(Volume::new(entry)),
            };
            volume.grow(entry.spec.units);
            volume
        });
        let volumes = volumes.collect();
        let retired =
            deleted.iter().map(|volume| volume.tally.total()).chain([contents.retired]).sum();
        *contents = super::Contents { generation, catalog, volumes, retired };
        Ok(deleted)
    }

    /// Changes a volume's reservations, durably if they are to persist, unless `change` refuses.
    ///
    /// It returns only when no command that the old ones let through is still on the drive.
    pub(crate) async fn change_reservations<T, E>(
        &self,
        volume: &Volume,
        change: impl FnOnce(&Reservations) -> Result<(Reservations, T), E>,
    ) -> io::Result<Result<T, E>> {
        let _alone = volume.gate.write().await;
        let (state, output) = match change(&volume.reservations()) {
            Ok(changed) => changed,
            Err(refusal) => return Ok(Err(refusal)),
        };
        // The generation starts again at a power-on.
        let stored = state.persists.then(|| Reservations { generation: 0, ..state.clone() });
        self.edit_catalog(|catalog| {
            let entries = catalog.namespaces.iter_mut().filter(|entry| entry.owner == volume.owner);
            entries.for_each(|entry| entry.reservations = stored.clone());
        })
        .await?;
        volume.set_reservations(state);
        self.drive.grace.wait(&self.handle).await;
        Ok(Ok(output))
    }

    /// Reads the label, so that a drive which has died or hung fails even while nobody uses it.
    pub(crate) async fn feel(&self) -> io::Result<()> {
        self.drive.check()?;
        let buffer = self.pool.borrow_mut().take(BLOCK_BYTES);
        let mut read = std::pin::pin!(self.vital(0, DiskOp::Read(buffer, 0..BLOCK_BYTES)));
        // The wait is counted a second at a time, so that a process which was stopped does not
        // blame its drive.
        for _ in 0..HUNG_SECONDS {
            if let Some(outcome) = self.handle.timeout(Duration::from_secs(1), &mut read).await {
                return outcome;
            }
        }
        self.drive.fail(&io::Error::other(format!("it has not answered for {HUNG_SECONDS} s")));
        self.drive.check()
    }

    /// Frees the allocation units of a volume that the catalog no longer has.
    pub(crate) async fn erase(&self, volume: &Volume) -> io::Result<()> {
        volume.deleted.store(true, SeqCst);
        self.zero(volume, Vec::from_iter(Some(0..volume.bytes()))).await
    }

    /// Writes some of the drive's own records. Their space is set aside, but a file system that copies
    /// on write can still refuse. Nothing is lost by that, so it waits for room, and reads go on.
    async fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut has_waited = false;
        loop {
            let mut buffer = self.pool.borrow_mut().take(bytes.len());
            buffer[..bytes.len()].copy_from_slice(bytes);
            match self.disk.run(offset, DiskOp::Write(buffer, 0..bytes.len())).await {
                Err(error) if is_full(&error) => {
                    if !std::mem::replace(&mut has_waited, true) {
                        let name = &self.drive.info.name;
                        tracing::warn!("drive {name} waits for room in its file system: {error}");
                    }
                    self.handle.sleep(FULL_PAUSE).await;
                }
                outcome => return self.conclude(outcome),
            }
        }
    }

    /// Runs a sync, or I/O on the drive's own records. If it fails, so does the drive.
    async fn vital(&self, offset: u64, op: DiskOp) -> io::Result<()> {
        self.conclude(self.disk.run(offset, op).await)
    }

    fn conclude(&self, outcome: io::Result<Option<Buffer>>) -> io::Result<()> {
        let buffer = outcome.inspect_err(|error| self.drive.fail(error))?;
        buffer.into_iter().for_each(|buffer| self.pool.borrow_mut().give(buffer));
        Ok(())
    }

    fn offset_of(&self, unit: u32) -> u64 {
        self.drive.data_offset + u64::from(unit) * ALLOCATION_UNIT_BYTES
    }
}

fn address_of(offset: u64) -> u32 {
    (offset / ALLOCATION_UNIT_BYTES) as u32
}

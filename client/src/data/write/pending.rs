//! One file's writes that are not committed yet. This file does no I/O.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Instant;

use flashweave_proto::limits::MAX_BLOB_BYTES;
use flashweave_reactor::Pool;
use flashweave_segment::PooledBuffer;
use futures_channel::oneshot;

use super::buffer::{Tail, WriteBuffer};
use super::run::Run;
use crate::data::budget::Permit;

/// The buffer that is being filled (the tail), and the runs that came before it.
pub(crate) struct PendingWrites {
    buffer: Arc<WriteBuffer>,
    /// The tail's share of the write-behind budget.
    tail_permit: Cell<Option<Permit>>,
    /// In the order in which they were written. Appended runs get their offsets at the commit.
    runs: RefCell<Vec<Run>>,
    /// The memory that the runs take.
    run_bytes: Cell<usize>,
    /// How far the uncommitted runs reach in the file, including those of a commit in progress.
    written_end: Cell<u64>,
    dirty_since: Cell<Option<Instant>>,
    /// The buffer's count of writes when their time was last asked for, and the time that was given.
    written_at: Cell<Option<(u64, i64)>>,
}

impl PendingWrites {
    pub(crate) fn new(append: bool) -> Self {
        Self {
            buffer: Arc::new(WriteBuffer::new(append)),
            tail_permit: Cell::new(None),
            runs: RefCell::default(),
            run_bytes: Cell::new(0),
            written_end: Cell::new(0),
            dirty_since: Cell::new(None),
            written_at: Cell::new(None),
        }
    }

    pub(crate) fn buffer(&self) -> &Arc<WriteBuffer> {
        &self.buffer
    }

    /// Whether there may be writes that are not committed.
    pub(crate) fn is_dirty(&self) -> bool {
        self.written_end.get() > 0 || self.buffer.tail().is_some()
    }

    pub(crate) fn dirty_since(&self) -> Option<Instant> {
        self.dirty_since.get()
    }

    pub(crate) fn has_tail(&self) -> bool {
        self.buffer.tail().as_ref().is_some_and(|tail| tail.len > 0)
    }

    pub(crate) fn run_count(&self) -> usize {
        self.runs.borrow().len()
    }

    /// How many bytes the runs write.
    pub(crate) fn written_bytes(&self) -> u64 {
        self.runs.borrow().iter().map(Run::bytes).sum()
    }

    pub(crate) fn run_bytes(&self) -> usize {
        self.run_bytes.get()
    }

    /// The size that a file of `committed_size` has with these writes.
    pub(crate) fn file_size(&self, committed_size: u64) -> u64 {
        let size = committed_size.max(self.written_end.get());
        match self.buffer.tail().as_ref().filter(|tail| tail.len > 0) {
            Some(tail) if self.buffer.appends() => size + tail.len as u64,
            Some(tail) => size.max(tail.offset + tail.len as u64),
            None => size,
        }
    }

    /// The time of the latest write, if that is not committed. A write reads no clock, so its time is
    /// that of the first call here after it.
    pub(crate) fn written_ns(&self, now_ns: impl FnOnce() -> i64) -> Option<i64> {
        let writes = self.buffer.writes();
        if self.written_at.get().is_none_or(|(count, _)| count != writes) {
            self.written_at.set(Some((writes, now_ns())));
        }
        self.written_at.get().filter(|_| self.is_dirty()).map(|(_, time_ns)| time_ns)
    }

    /// The size of the buffer that a write needs, and whether that buffer takes over the tail's bytes.
    pub(crate) fn next_buffer(&self, offset: u64, len: usize) -> (usize, bool) {
        let tail = self.buffer.tail();
        let last = tail.as_ref().filter(|tail| self.buffer.continues(tail, offset));
        let (held, grows) = last.map_or((0, false), |it| (it.len, self.can_grow(it, offset, len)));
        // Small files get small buffers, and a long run of writes soon gets the largest.
        (Pool::size_for((held + len).max(4 * held).min(MAX_BLOB_BYTES)), grows)
    }

    /// Whether a write can join the tail's bytes in a larger buffer.
    fn can_grow(&self, tail: &Tail, offset: u64, len: usize) -> bool {
        let least = if self.buffer.appends() { len } else { 1 };
        self.buffer.continues(tail, offset) && tail.len + least <= MAX_BLOB_BYTES
    }

    /// Makes `buffer` the tail, for a write of `len` bytes at `offset`. The old tail's bytes move into it
    /// if the write continues them. Otherwise `dispatch` is called, and must take the old tail.
    pub(crate) fn renew_tail(
        &self,
        (offset, len): (u64, usize),
        buffer: PooledBuffer,
        permit: Permit,
        now: Instant,
        dispatch: impl FnOnce(),
    ) {
        let mut new = Tail { offset, len: 0, buffer };
        // Since the size was chosen, another thread may have written, or a commit may have taken the tail.
        let fits = |tail: &mut Tail| self.can_grow(tail, offset, len) && tail.len < permit.bytes();
        let old = self.buffer.tail().take_if(fits);
        match old {
            Some(old) => {
                new.buffer[..old.len].copy_from_slice(&old.buffer[..old.len]);
                (new.offset, new.len) = (old.offset, old.len);
            }
            None => dispatch(),
        }
        *self.buffer.tail() = Some(new);
        self.tail_permit.set(Some(permit));
        self.dirty_since.set(self.dirty_since.get().or(Some(now)));
    }

    /// Removes the tail, and returns it unless it is empty.
    pub(crate) fn take_tail(&self) -> Option<(Tail, Permit)> {
        let (tail, permit) = (self.buffer.tail().take(), self.tail_permit.take());
        tail.filter(|tail| tail.len > 0).zip(permit)
    }

    /// Adds a run that ends at `end` in the file, and takes `bytes` of memory.
    pub(crate) fn push(&self, run: Run, end: u64, bytes: usize) {
        self.written_end.set(self.written_end.get().max(end));
        self.run_bytes.set(self.run_bytes.get() + bytes);
        self.runs.borrow_mut().push(run);
    }

    /// Hands the runs to a commit.
    pub(crate) fn take_runs(&self, now: Instant) -> Vec<Run> {
        self.run_bytes.set(0);
        self.dirty_since.set(self.buffer.tail().as_ref().map(|_| now));
        self.runs.take()
    }

    /// The signals of the runs that nobody has yet seen get their space.
    pub(crate) fn take_placements(&self) -> Vec<oneshot::Receiver<()>> {
        self.runs.borrow_mut().iter_mut().filter_map(Run::take_placement).collect()
    }

    /// Notes that the runs that were taken are committed, and that the inode has their size.
    pub(crate) fn note_committed(&self) {
        if self.runs.borrow().is_empty() {
            self.written_end.set(0);
        }
    }
}

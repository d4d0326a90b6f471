//! One opening of a file.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use flashweave_proto::{Allocate, Amount, CloneRange, Code, Failure};

use super::vfs::Vfs;
use crate::data::OpenFile;
use crate::data::read_ahead::{Data, RangeReader};
use crate::data::write::WriteBuffer;
use crate::error::{Error, ErrorKind, Result};
use crate::meta::{Pin, Purpose};
use crate::vfs::state::{OpenInode, stale_if_missing};

/// An open file, which stays readable and writable when its last name goes.
///
/// After a commit fails, every write and sync fails through the handles that were open by then.
pub struct Handle {
    open: Rc<OpenInode>,
    vfs: Rc<Vfs>,
    /// The file that this handle writes to. After a failure, `open` has a new one for reading.
    file: Rc<OpenFile>,
    reader: Rc<RangeReader>,
    has_reported: Cell<bool>,
    /// How often the log had lost steps when this was opened, or last synced.
    losses: Cell<u64>,
    /// Tells the leader that the file is open for writing, so that it is not archived.
    _pin: Option<Pin>,
}

/// Lets any thread write to a handle, as long as that needs nothing but a copy.
#[derive(Clone)]
pub struct WriteHandle {
    write_buffer: Arc<WriteBuffer>,
    is_privileged: Arc<AtomicBool>,
}

impl WriteHandle {
    /// Does all of [`Handle::write`], or tells that it has done nothing.
    pub fn try_write(&self, offset: Option<u64>, data: &[u8]) -> bool {
        // Such a write may have to drop the file's privileges first.
        !self.is_privileged.load(Ordering::Relaxed) && self.write_buffer.absorb_whole(offset, data)
    }
}

impl Vfs {
    /// Opens a file. It shows all that any client has closed or synced by now.
    pub async fn open(self: &Rc<Self>, inode: u64) -> Result<Handle> {
        let _pin = Some(self.engine().data().pins().pin(self.id(inode), Purpose::Write));
        Ok(Handle { _pin, ..self.open_read_only(inode).await? })
    }

    /// Opens a file that will not be changed through this handle.
    pub async fn open_read_only(self: &Rc<Self>, inode: u64) -> Result<Handle> {
        let map = self.describe(self.id(inode)).await?;
        let may_be_reaped = || {
            let (inode, now) = (&map.inode, self.meta().handle().now());
            inode.links == 0
                && inode.unnamed_in.is_none()
                && !self.open_inodes().lingering(now).contains(&inode.id)
        };
        let open = match self.open_inodes().get(map.inode.id) {
            Some(open) => open,
            None if may_be_reaped() => return Err(stale_if_missing(Code::NotFound.into())),
            None => self.open_inodes().insert(map)?,
        };
        let file = open.working_file()?;
        Ok(Handle {
            open,
            file,
            vfs: self.clone(),
            reader: RangeReader::new(),
            has_reported: Cell::new(false),
            losses: Cell::new(self.log().losses()),
            _pin: None,
        })
    }
}

impl Handle {
    pub(super) fn vfs(&self) -> &Rc<Vfs> {
        &self.vfs
    }

    pub(super) fn open_inode(&self) -> &Rc<OpenInode> {
        &self.open
    }

    /// The version of the contents that the handle last knew of. See
    /// [`Metadata::version`](crate::Metadata::version).
    pub fn version(&self) -> u64 {
        self.open.file().view().inode().data_version.unwrap_or(0)
    }

    /// The size that the handle last knew of, with this client's writes that are not yet committed.
    pub fn size(&self) -> u64 {
        let file = self.open.file();
        if file.check().is_ok() { file.size() } else { file.view().inode().size }
    }

    /// A way to write from other threads.
    pub fn write_handle(&self) -> WriteHandle {
        WriteHandle {
            write_buffer: self.file.write_buffer().clone(),
            is_privileged: self.open.is_privileged().clone(),
        }
    }

    /// Reads `len` bytes, unless the file ends first. This client's own writes are committed before.
    pub async fn read(&self, offset: u64, len: usize) -> Result<Data> {
        let file = self.committed().await?;
        let read = self.reader.read(&file, self.vfs.reading_budget(), offset, len);
        read.await.map_err(stale_if_missing)
    }

    /// Finds the next data from `offset` on, or without `data` the next hole, as `lseek` does. The file's
    /// end counts as a hole, and beyond that there is neither.
    pub async fn seek(&self, offset: u64, data: bool) -> Result<Option<u64>> {
        self.committed().await?.view().seek(offset, data).await.map_err(stale_if_missing)
    }

    async fn committed(&self) -> Result<Rc<OpenFile>> {
        // A failure is reported to the handles that wrote, and not to a reader.
        drop(self.open.file().sync().await);
        let vfs = &self.vfs;
        if !vfs.cache().borrow().contains(self.open.id()) {
            Box::pin(vfs.describe(self.open.id())).await?;
        }
        Ok(self.open.working_file()?)
    }

    /// Writes at an offset; or with none, wherever the file ends when the write is committed.
    pub async fn write(&self, offset: Option<u64>, data: &[u8]) -> Result<()> {
        let _turn = self.open.turn_to_write().await;
        let written = async {
            self.file.set_append(offset.is_none()).await?;
            offset.into_iter().for_each(|offset| self.open.note_write_at(offset));
            self.file.write_at(offset.unwrap_or(0), data).await
        };
        self.report(written.await)
    }

    /// Returns when all that was written to the file through this client is durable and committed, and so
    /// is every earlier change of this client's.
    pub async fn sync(&self) -> Result<()> {
        let synced = async {
            self.file.sync().await?;
            self.open.file().sync().await?;
            self.vfs.meta().send_unsent().await;
            self.file.check()?;
            let log = self.vfs.log();
            let earlier = log.check_since(self.losses.replace(log.losses()));
            self.vfs.open_inodes().report(self.open.id()).and(earlier)
        };
        self.report(synced.await)
    }

    /// Syncs for a close, if the file is new or has been changed. One that is
    /// [written behind](Vfs::write_behind) only gets its space.
    pub async fn close(&self) -> Result<()> {
        if self.leave_behind().await {
            return Ok(());
        }
        let is_shown_early = self.vfs.cache().borrow().overlay().touches(self.open.id());
        if is_shown_early || self.open.file().is_dirty() {
            return self.sync().await;
        }
        self.report(self.file.check().and_then(|()| self.vfs.open_inodes().report(self.open.id())))
    }

    async fn leave_behind(&self) -> bool {
        let delegations = self.vfs.delegations();
        let Some(directory) =
            delegations.unseen_in(self.open.id()).filter(|_| delegations.writes_behind())
        else {
            return false;
        };
        if !Rc::ptr_eq(&self.file, &self.open.file()) || !self.file.place_writes().await {
            return false;
        }
        let Some(bytes) = self.file.loggable_bytes() else { return false };
        delegations.prepare(directory, Amount { files: 0, bytes }).await.is_ok()
            && self.vfs.early().write_behind(&self.open).is_some()
    }

    /// Commits what was written since the last sync. If that fails, the file's next sync fails too.
    pub async fn finish(&self) -> Result<()> {
        if self.leave_behind().await {
            return Ok(());
        }
        let Some(failure) = self.file.sync().await.err().filter(|_| !self.has_reported.get())
        else {
            return Ok(());
        };
        self.vfs.open_inodes().keep_unreported(self.open.id(), failure.clone());
        Err(failure.into())
    }

    /// Cuts the file, or extends it with a hole.
    pub async fn set_len(&self, size: u64) -> Result<()> {
        self.report(self.file.set_size(size).await)?;
        if size == 0 {
            // Nothing is left that an earlier failure could concern.
            drop(self.vfs.open_inodes().report(self.open.id()));
        }
        Ok(())
    }

    /// Makes a range a hole, or grows the file to the range's end, or both.
    ///
    /// Every write goes to fresh space, so none can be set aside for a range. Without `punch`, this
    /// only checks that the pool has room now.
    pub async fn allocate(&self, mut range: Range<u64>, punch: bool, extend: bool) -> Result<()> {
        let (vfs, inode) = (&self.vfs, self.open.id());
        self.sync().await?;
        if !punch {
            let needed = (range.end - range.start)
                .saturating_sub(vfs.attributes(inode.value).await?.allocated);
            if needed > vfs.usage(inode.value).await?.free {
                return Err(Error::new(ErrorKind::NoSpace, "No space left on device"));
            }
        }
        while (punch || extend) && !range.is_empty() {
            let (offset, length) = (range.start, range.end - range.start);
            let locked_by = self.file.locked_by();
            let step = vfs
                .meta()
                .change(Allocate { inode, offset, length, punch, extend, locked_by })
                .await;
            range.start += step.map_err(stale_if_missing)?.bytes;
        }
        Ok(())
    }

    /// Copies the start of a range from another file, by sharing its data, and tells how much that
    /// was. Where the two cannot share, as with different layouts, it is [`ErrorKind::Unsupported`].
    pub async fn clone_from(
        &self,
        source: &Self,
        range: Range<u64>,
        to_offset: u64,
    ) -> Result<u64> {
        source.committed().await?;
        self.sync().await?;
        let (from, to, length) = (source.open.id(), self.open.id(), range.end - range.start);
        let locked_by = self.file.locked_by();
        let clone = CloneRange { from, from_offset: range.start, to, to_offset, length, locked_by };
        Ok(self.vfs.meta().change(clone).await.map_err(stale_if_missing)?.bytes)
    }

    fn report(&self, outcome: std::result::Result<(), Failure>) -> Result<()> {
        if outcome.is_err() && self.file.check().is_err() && !self.has_reported.replace(true) {
            self.open.note_reported(&self.file);
        }
        outcome.map_err(stale_if_missing)
    }
}

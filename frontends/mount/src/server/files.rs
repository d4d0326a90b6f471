//! The calls on open files: opening, reading, writing, syncing and closing.

use std::ops::Range;

use flashweave_client::vfs::{Data, LockOwner};

use super::Server;
use super::open::OpenFile;
use super::shortcuts::Write;
use super::waiting::Caller;
use crate::errno::{Errno, Result};

/// The most that one request copies, so that its count fits the reply.
const MAX_COPY_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy)]
pub(crate) struct Read {
    pub(crate) handle: u64,
    pub(crate) offset: u64,
    pub(crate) len: usize,
    /// It fills the kernel's pages, not the caller's buffer.
    pub(crate) into_pages: bool,
}

/// A file that has been opened for the kernel.
#[derive(Clone, Copy)]
pub(crate) struct Opened {
    pub(crate) handle: u64,
    /// Its reads and writes bypass the kernel's pages.
    pub(crate) is_direct: bool,
}

impl Server {
    pub(crate) async fn open(&self, pid: u32, inode: u64, flags: i32) -> Result<Opened> {
        let file = self.files.open(self.jobs.meter_of(pid).await, inode, flags).await?;
        file.validate_pages().await;
        // Neither a mapping nor `sendfile` asks for the size, so it must be right by now.
        let (end, size) = (file.inode.end(), file.handle.size());
        if file.access.reads && end.promise(size) < size {
            Box::pin(self.sizes.prepare_size(&file.inode, size)).await;
        }
        Ok(self.hand_out(file, pid))
    }

    pub(super) fn hand_out(&self, file: OpenFile, thread: u32) -> Opened {
        let (handle, access) = (self.new_handle(), file.access);
        self.shortcuts.add(handle, &file);
        self.files.insert(handle, file, thread);
        Opened { handle, is_direct: access.direct }
    }

    pub(crate) async fn read(&self, thread: u32, read: Read) -> Result<Data> {
        let file = self.files.get(read.handle)?;
        file.add_reader(read.handle, thread);
        if read.into_pages {
            file.inode.end().note_paged(read.handle);
        }
        let data = loop {
            let data = file.handle.read(read.offset, read.len).await?;
            let (is_padded, end) =
                (read.into_pages && data.bytes() < read.len, read.offset + data.bytes() as u64);
            if !is_padded || file.inode.end().try_pad(end, || file.handle.size()) {
                break data;
            }
        };
        file.meter.add_read(data.bytes());
        Ok(data)
    }

    pub(crate) async fn write(&self, caller: Caller, write: Write, data: &[u8]) -> Result<()> {
        let file = self.files.get(write.handle)?;
        let take = async {
            if write.drop_privileges {
                self.vfs.drop_privileges(file.inode.number).await?;
            }
            if write.passes_pages(file.access, &file.inode.users) && file.inode.may_be_mapped() {
                self.kernel.drop_pages(file.inode.number, write.pages(data.len())).await;
            }
            Ok(file.handle.write(write.place(), data).await?)
        };
        self.waits.attend(caller, take).await?;
        file.meter.add_written(data.len());
        self.after_write(caller, write, data.len()).await
    }

    /// Drops the pages that a write has gone round, which not every kernel does itself, and makes
    /// the kernel ready for the new size.
    ///
    /// The bytes are taken by now, so it never says EINTR: the caller would append them again.
    pub(crate) async fn after_write(&self, caller: Caller, write: Write, len: usize) -> Result<()> {
        let file = self.files.get(write.handle)?;
        let finish = async {
            if write.passes_pages(file.access, &file.inode.users) {
                self.kernel.drop_pages(file.inode.number, write.pages(len)).await;
            }
            if !write.from_pages {
                self.sizes
                    .prepare_write(&file.inode, write.offset + len as u64, write.through_pages)
                    .await;
            }
            Ok(if write.sync { file.handle.sync().await } else { Ok(()) })
        };
        match self.waits.attend(caller, finish).await {
            Ok(synced) => Ok(synced?),
            Err(_) if write.sync => Err(Errno::EIO),
            Err(_) => Ok(()),
        }
    }

    pub(crate) async fn sync(&self, handle: u64) -> Result<()> {
        Ok(self.files.get(handle)?.handle.sync().await?)
    }

    pub(crate) async fn sync_directory(&self) -> Result<()> {
        Ok(self.vfs.sync_early_changes().await?)
    }

    /// Handles the close of a descriptor: gives up its owner's locks, and commits what was written.
    pub(crate) async fn flush(&self, handle: u64, owner: u64) -> Result<()> {
        let file = self.files.get(handle)?;
        let unlocked = self.unlock_all(&file, LockOwner::Posix(owner));
        let synced = if file.access.commits() { file.handle.close().await } else { Ok(()) };
        unlocked.await;
        self.announce_close(&file, handle).await;
        Ok(synced?)
    }

    /// Closes a handle whose last descriptor and mapping have gone. Nobody waits for this, or hears
    /// of its failure.
    pub(crate) async fn release(&self, handle: u64) {
        let Some(file) = self.files.remove(handle) else { return };
        self.shortcuts.remove(handle);
        self.release_locks(&file, handle).await;
        if file.access.writes
            && let Err(error) = file.handle.finish().await
        {
            tracing::error!(
                "what was last written to inode {} is lost: {error}",
                file.inode.number
            );
        }
        self.files.close(file);
    }

    pub(crate) async fn allocate(&self, handle: u64, range: Range<u64>, mode: i32) -> Result<()> {
        let punch = match mode & !libc::FALLOC_FL_KEEP_SIZE {
            0 => false,
            libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE => true,
            _ => return Err(Errno::EOPNOTSUPP),
        };
        let extend = mode & libc::FALLOC_FL_KEEP_SIZE == 0;
        let (file, end) = (self.files.get(handle)?, range.end);
        file.handle.allocate(range, punch, extend).await?;
        // The kernel raises its size itself, and what that adds is zeros.
        extend.then(|| file.inode.end().note_write(end, false));
        Ok(())
    }

    pub(crate) async fn seek(&self, handle: u64, offset: i64, whence: i32) -> Result<i64> {
        let data = match whence {
            libc::SEEK_DATA => true,
            libc::SEEK_HOLE => false,
            _ => return Err(Errno::EINVAL),
        };
        let (file, offset) =
            (self.files.get(handle)?, u64::try_from(offset).map_err(|_| Errno::ENXIO)?);
        self.files.write_back(file.inode.number).await;
        Ok(file.handle.seek(offset, data).await?.ok_or(Errno::ENXIO)? as i64)
    }

    /// Copies a range by sharing its data. If that fails, the kernel reads and writes instead.
    pub(crate) async fn copy(&self, from: (u64, u64), to: (u64, u64), len: u64) -> Result<u32> {
        let (source, target) = (self.files.get(from.0)?, self.files.get(to.0)?);
        let range = from.1..from.1.saturating_add(len.min(MAX_COPY_BYTES));
        let copied = target.handle.clone_from(&source.handle, range, to.1).await?;
        if copied > 0 {
            self.sizes.prepare_write(&target.inode, to.1 + copied, false).await;
        }
        Ok(copied as u32)
    }
}

//! The table of open files, and the state that the handles of one file share.
//!
//! Reads go through the kernel's pages, and so do the writes of a handle that can be mapped. Those
//! of one that only writes, or appends, go round them: that saves a copy, and the kernel would cut
//! an append in two at a page's end, where another node's could come between.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use async_lock::Semaphore;
use flashweave_client::vfs::{Handle, LockOwner, Meter, Vfs, is_read_only};

use super::page_writes::PageWrites;
use crate::end::End;
use crate::errno::{Errno, Result};
use crate::kernel::{ALL_PAGES, Kernel};

/// The most rounds of write-back, which ends the wait for a mapping that is written without a pause.
const WRITE_BACK_ROUNDS: usize = 64;

pub(super) struct OpenFiles {
    vfs: Rc<Vfs>,
    kernel: Rc<Kernel>,
    by_handle: RefCell<HashMap<u64, Rc<OpenFile>>>,
    inodes: RefCell<HashMap<u64, Weak<OpenInode>>>,
}

pub(super) struct OpenFile {
    pub(super) handle: Handle,
    pub(super) inode: Rc<OpenInode>,
    /// The meter of the job that has opened it.
    pub(super) meter: Arc<Meter>,
    pub(super) access: Access,
}

#[derive(Clone, Copy)]
pub(super) struct Access {
    pub(super) reads: bool,
    pub(super) writes: bool,
    /// Its reads and writes go round the kernel's pages.
    pub(super) direct: bool,
    /// It has `O_DIRECT`, for which the kernel bypasses its pages by itself.
    uncached: bool,
    /// It may have created the file.
    creates: bool,
}

impl Access {
    /// Whether closing it may have something to commit.
    pub(super) fn commits(self) -> bool {
        self.writes || self.creates
    }
}

/// What the handles of one file share.
pub(super) struct OpenInode {
    pub(super) number: u64,
    pub(super) users: Arc<Users>,
    /// Handles through which pages can get dirty.
    mappers: Cell<usize>,
    direct_writers: Cell<usize>,
    /// Who has taken locks, and through which handle.
    pub(super) lockers: RefCell<BTreeSet<(u64, LockOwner)>>,
    /// Held while a closed handle's locks are given up, which its process does not wait for.
    pub(super) releasing: Semaphore,
    /// Held while the kernel is made ready for a larger size.
    pub(super) growing: Semaphore,
    kernel: Rc<Kernel>,
}

/// The part of an [`OpenInode`] that the kernel's threads look at too.
pub(super) struct Users {
    readers: AtomicUsize,
    pub(super) has_locked: AtomicBool,
    end: Arc<End>,
    pub(super) page_writes: Arc<PageWrites>,
}

impl OpenFiles {
    pub(super) fn new(vfs: Rc<Vfs>, kernel: Rc<Kernel>) -> Self {
        Self { vfs, kernel, by_handle: RefCell::default(), inodes: RefCell::default() }
    }

    /// Opens an inode with `open`'s flags. The kernel cannot use it before [`OpenFiles::insert`].
    pub(super) async fn open(
        &self,
        meter: Arc<Meter>,
        number: u64,
        flags: i32,
    ) -> Result<OpenFile> {
        let mode = flags & libc::O_ACCMODE;
        let (reads, writes) = (mode != libc::O_WRONLY, mode != libc::O_RDONLY);
        if writes && is_read_only(number) {
            return Err(Errno::EROFS);
        }
        let handle = if writes {
            self.vfs.open(number).await?
        } else {
            self.vfs.open_read_only(number).await?
        };
        let direct = writes && (!reads || flags & libc::O_APPEND != 0);
        let inode =
            self.inode(number).unwrap_or_else(|| Rc::new(OpenInode::new(number, &self.kernel)));
        self.inodes.borrow_mut().insert(number, Rc::downgrade(&inode));
        let [uncached, creates] = [libc::O_DIRECT, libc::O_CREAT].map(|it| flags & it != 0);
        let access = Access { reads, writes, direct, uncached, creates };
        let file = OpenFile { handle, inode, meter, access };
        file.count(1);
        Ok(file)
    }

    /// Gives an open file the handle that the kernel will know it by.
    pub(super) fn insert(&self, handle: u64, file: OpenFile, thread: u32) {
        let access = file.access;
        // A file that has just been created gets its first pages through this handle.
        if access.reads {
            self.kernel.expect_pages(file.inode.number, &file.inode.users.end);
        }
        if !access.direct && !access.uncached {
            file.inode.users.end.note_paged(handle);
        }
        file.add_reader(handle, thread);
        self.by_handle.borrow_mut().insert(handle, Rc::new(file));
    }

    /// Takes a handle out of use. [`OpenFiles::close`] must follow.
    pub(super) fn remove(&self, handle: u64) -> Option<Rc<OpenFile>> {
        let file = self.by_handle.borrow_mut().remove(&handle)?;
        file.inode.users.end.remove_handle(handle);
        Some(file)
    }

    /// Drops a removed file, and forgets its inode if nothing else has that open.
    pub(super) fn close(&self, file: Rc<OpenFile>) {
        let number = file.inode.number;
        drop(file);
        if self.inode(number).is_none() {
            self.inodes.borrow_mut().remove(&number);
        }
    }

    pub(super) fn get(&self, handle: u64) -> Result<Rc<OpenFile>> {
        Ok(self.by_handle.borrow().get(&handle).ok_or(Errno::EBADF)?.clone())
    }

    pub(super) fn inode(&self, inode: u64) -> Option<Rc<OpenInode>> {
        self.inodes.borrow().get(&inode).and_then(Weak::upgrade)
    }

    pub(super) fn is_written(&self, inode: u64) -> bool {
        self.inode(inode).is_some_and(|it| it.mappers.get() + it.direct_writers.get() > 0)
    }

    pub(super) async fn write_back(&self, inode: u64) {
        if let Some(open) = self.inode(inode) {
            open.write_back().await;
        }
    }

    pub(super) async fn write_all_back(&self) {
        let inodes: Vec<_> = self.inodes.borrow().keys().copied().collect();
        for inode in inodes {
            self.write_back(inode).await;
        }
    }
}

impl Users {
    pub(super) fn has_readers(&self) -> bool {
        self.readers.load(SeqCst) > 0
    }

    /// Records a write up to `end`, and returns whether its reply must wait for the file's readers.
    /// [`End::must_reach`] and [`End::note_write`] give the reasons.
    pub(super) fn note_write(&self, end: u64, through_pages: bool) -> bool {
        !through_pages && self.has_readers() && self.end.must_reach(end)
            || self.end.note_write(end, through_pages) && self.has_readers()
    }
}

impl Drop for OpenInode {
    fn drop(&mut self) {
        self.kernel.keep_marks(self.number, self.users.end.marks());
    }
}

impl OpenInode {
    fn new(number: u64, kernel: &Rc<Kernel>) -> Self {
        let (readers, has_locked, mappers, direct_writers, lockers) = Default::default();
        let end = Arc::new(End::new(kernel.marks(number)));
        Self {
            number,
            users: Arc::new(Users { readers, has_locked, end, page_writes: Arc::default() }),
            mappers,
            direct_writers,
            lockers,
            releasing: Semaphore::new(1),
            growing: Semaphore::new(1),
            kernel: kernel.clone(),
        }
    }

    pub(super) fn end(&self) -> &End {
        &self.users.end
    }

    /// Whether a handle is open through which the kernel's pages can get dirty.
    pub(super) fn may_be_mapped(&self) -> bool {
        self.mappers.get() > 0
    }

    /// Has the kernel hand over what was written to the file's mappings, and takes it all.
    ///
    /// Before Linux 6.16 a page is clean as soon as its write-back begins, so dropping it does not
    /// wait for that write. The kernel may also hold more such writes back until these are answered.
    pub(super) async fn write_back(&self) {
        for _ in (0..WRITE_BACK_ROUNDS).filter(|_| self.mappers.get() > 0) {
            self.kernel.drop_pages(self.number, ALL_PAGES).await;
            let before = self.users.page_writes.count_if_idle();
            self.kernel.outwait_queue().await;
            self.users.page_writes.outwait(async || self.kernel.pause().await).await;
            if before.is_some() && before == self.users.page_writes.count_if_idle() {
                break;
            }
        }
    }
}

impl OpenFile {
    /// Makes sure that the kernel has no pages from before what the client now knows.
    pub(super) async fn validate_pages(&self) {
        if self.access.reads {
            if self.inode.direct_writers.get() > 0 {
                self.inode.kernel.doubt_pages(self.inode.number);
            }
            self.inode.kernel.validate_pages(self.inode.number, self.handle.version()).await;
        }
    }

    pub(super) fn add_reader(&self, handle: u64, thread: u32) {
        if self.access.reads {
            self.inode.users.end.add_reader(handle, thread);
        }
    }

    fn count(&self, more: isize) {
        let Access { reads, writes, direct, .. } = self.access;
        let add =
            |count: usize, counts: bool| count.wrapping_add_signed(more * isize::from(counts));
        self.inode.mappers.update(|count| add(count, reads && writes));
        self.inode.direct_writers.update(|count| add(count, direct && writes));
        let readers = &self.inode.users.readers;
        readers.store(add(readers.load(SeqCst), reads), SeqCst);
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        self.count(-1);
        // A write that has failed may still show in the kernel's pages.
        if self.access.writes {
            self.inode.kernel.doubt_pages(self.inode.number);
        }
    }
}

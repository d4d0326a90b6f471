//! The writes and closes that the kernel's threads answer themselves, without the server's thread.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, PoisonError, RwLock};

use flashweave_client::vfs::{Meter, WriteHandle};

use super::open::{Access, OpenFile, Users};
use super::page_writes::PageWrite;
use super::timings::Timings;
use crate::kernel::ALL_PAGES;

/// What the kernel's threads need to answer a write or a close by themselves.
#[derive(Default)]
pub(crate) struct Shortcuts {
    handles: RwLock<HashMap<u64, Shortcut>>,
    timings: Arc<Timings>,
}

struct Shortcut {
    write_handle: WriteHandle,
    meter: Arc<Meter>,
    access: Access,
    users: Arc<Users>,
}

#[derive(Clone, Copy)]
pub(crate) struct Write {
    pub(crate) handle: u64,
    /// For an append, where the kernel takes the end to be.
    pub(crate) offset: u64,
    pub(crate) append: bool,
    /// It brings a mapping's dirty pages.
    pub(crate) from_pages: bool,
    /// The kernel has also copied it into its pages.
    pub(crate) through_pages: bool,
    pub(crate) drop_privileges: bool,
    /// The kernel does not follow a write that goes round its pages with a sync of its own.
    pub(crate) sync: bool,
}

impl Shortcuts {
    pub(crate) fn timings(&self) -> &Arc<Timings> {
        &self.timings
    }

    pub(super) fn add(&self, handle: u64, file: &OpenFile) {
        let shortcut = Shortcut {
            write_handle: file.handle.write_handle(),
            meter: file.meter.clone(),
            access: file.access,
            users: file.inode.users.clone(),
        };
        self.edit(|all| drop(all.insert(handle, shortcut)));
    }

    pub(super) fn remove(&self, handle: u64) {
        self.edit(|all| drop(all.remove(&handle)));
    }

    /// Makes a write if that is only a copy into the client's buffer. Returns `None` if it is not,
    /// or else whether [`super::Server::after_write`] must follow.
    pub(crate) fn try_write(&self, write: Write, data: &[u8]) -> Option<bool> {
        let shortcuts = self.handles.read().unwrap_or_else(PoisonError::into_inner);
        let shortcut = shortcuts.get(&write.handle)?;

        let passes_pages = || write.passes_pages(shortcut.access, &shortcut.users);
        let end = write.offset + data.len() as u64;
        let must_wait = || !write.from_pages && shortcut.users.note_write(end, write.through_pages);
        // A reader may come during the copy, so it is looked for after it too.
        (!write.sync && !passes_pages() && shortcut.write_handle.try_write(write.place(), data))
            .then(|| shortcut.meter.add_written(data.len()))
            .map(|()| must_wait() || passes_pages())
    }

    /// Has [`super::open::OpenInode::write_back`] wait for a write that brings dirty pages.
    pub(crate) fn begin_page_write(&self, write: Write) -> Option<PageWrite> {
        let handle = write.from_pages.then_some(write.handle)?;
        let shortcuts = self.handles.read().unwrap_or_else(PoisonError::into_inner);
        Some(shortcuts.get(&handle)?.users.page_writes.begin())
    }

    /// Whether closing a descriptor has nothing to commit, and no lock to give up.
    pub(crate) fn closes_quietly(&self, handle: u64) -> bool {
        let shortcuts = self.handles.read().unwrap_or_else(PoisonError::into_inner);
        shortcuts
            .get(&handle)
            .is_some_and(|it| !it.access.commits() && !it.users.has_locked.load(SeqCst))
    }

    fn edit(&self, edit: impl FnOnce(&mut HashMap<u64, Shortcut>)) {
        edit(&mut self.handles.write().unwrap_or_else(PoisonError::into_inner));
    }
}

impl Write {
    pub(super) fn place(self) -> Option<u64> {
        (!self.append).then_some(self.offset)
    }

    /// Whether it goes round pages that somebody may read.
    pub(super) fn passes_pages(self, access: Access, users: &Users) -> bool {
        access.direct && !self.from_pages && users.has_readers()
    }

    pub(super) fn pages(self, len: usize) -> Range<u64> {
        self.offset..if self.append { ALL_PAGES.end } else { self.offset + len as u64 }
    }
}

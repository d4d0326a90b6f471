//! Reading directories.
//!
//! The cluster lists by name, and the kernel asks by position. A handle remembers only the names of
//! its last reply, since that is as far as a reader goes back unless it seeks.

use std::ffi::{OsStr, OsString};

use fuser::Errno;

use super::Server;
use crate::convert::{self, Result};
use crate::kernel::Entry;

/// `.` and `..` come first.
const DOTS: u64 = 2;
/// What a reply's entry takes at least, without attributes.
const ENTRY_BYTES: usize = 32;
const SEEK_ENTRIES: u64 = 1024;

#[derive(Default)]
pub(super) struct Cursor {
    /// How many names come before `names[0]`, itself included.
    first: u64,
    names: Vec<OsString>,
}

impl Server {
    pub(crate) fn open_directory(&self) -> u64 {
        let handle = self.new_handle();
        self.listings.borrow_mut().insert(handle, Cursor::default());
        handle
    }

    pub(crate) fn close_directory(&self, handle: u64) {
        self.listings.borrow_mut().remove(&handle);
    }

    /// Gives `add` the entries from a position on, each with the next position, until it is full.
    /// With `plus`, the kernel takes each as the answer to a lookup.
    pub(crate) async fn list(
        &self,
        (directory, handle): (u64, u64),
        position: u64,
        (room, plus): (usize, bool),
        mut add: impl FnMut(&OsStr, &Entry, u64) -> bool,
    ) -> Result<()> {
        let parent = if position < DOTS { self.vfs.parent(directory).await? } else { directory };
        let first = position.saturating_sub(DOTS);
        let Some(after) = self.name_before(directory, handle, first).await? else { return Ok(()) };
        let entries =
            self.vfs.list(directory, &after, room / ENTRY_BYTES / if plus { 5 } else { 1 }).await?;

        for (next, name, inode) in [(1, ".", directory), (2, "..", parent)] {
            if position < next {
                add(
                    name.as_ref(),
                    &Entry::unlent(convert::blank(self.kernel.root.node(inode))),
                    next,
                );
            }
        }
        let mut names = vec![after];
        for (next, found) in (DOTS + first + 1..).zip(entries) {
            let entry = match plus {
                true => self.kernel.entry(directory, &found.name, Some(&found.metadata)),
                false => Entry::unlent(convert::attributes(self.kernel.root, &found.metadata)),
            };
            if add(&found.name, &entry, next) {
                break;
            }
            plus.then(|| self.kernel.count(found.metadata.inode));
            names.push(found.name);
        }
        self.listings
            .borrow_mut()
            .entry(handle)
            .and_modify(|cursor| *cursor = Cursor { first, names });
        Ok(())
    }

    /// The last of the first `count` names, if there are that many.
    async fn name_before(
        &self,
        directory: u64,
        handle: u64,
        count: u64,
    ) -> Result<Option<OsString>> {
        let (mut passed, mut name) = {
            let listings = self.listings.borrow();
            let Cursor { first, names } = listings.get(&handle).ok_or(Errno::EBADF)?;
            let known = (*first..).zip(names).take_while(|(at, _)| *at <= count).last();
            known.map_or((0, OsString::new()), |(at, name)| (at, name.clone()))
        };
        while passed < count {
            let mut page =
                self.vfs.list(directory, &name, SEEK_ENTRIES.min(count - passed) as usize).await?;
            passed += page.len() as u64;
            let Some(last) = page.pop() else { return Ok(None) };
            name = last.name;
        }
        Ok(Some(name))
    }
}

//! Reading directories.
//!
//! The cluster lists by name, and the kernel asks by position. A handle remembers which name each
//! of its positions follows, so a position stays valid whatever names come and go.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use flashweave_client::{ErrorKind, FileType, Metadata};

use super::Server;
use super::positions::Positions;
use crate::errno::{Errno, Result};
use crate::stat::{Attributes, Entry};

/// `.` and `..` come first.
const DOTS: u64 = 2;
/// What a reply's entry takes at least, without attributes.
const ENTRY_BYTES: usize = 32;
const SEEK_ENTRIES: u64 = 1024;
/// Beyond this, for all handles together, the one that has the most forgets its oldest positions.
const POSITIONS_BYTES: usize = 64 << 20;

/// What the kernel is told of an entry.
enum Listed {
    Whole(Box<Metadata>),
    Bare(u64, FileType),
}

/// The directories that are open, by their handles.
#[derive(Default)]
pub(super) struct Listings(RefCell<State>);

#[derive(Default)]
struct State {
    open: HashMap<u64, Listing>,
    bytes: usize,
}

#[derive(Default)]
struct Listing {
    positions: Positions,
    /// Where the last reply started. A reader that goes straight on needs nothing before that.
    reading_at: u64,
}

impl Listings {
    fn edit<T>(&self, handle: u64, edit: impl FnOnce(&mut Listing) -> T) -> Result<T> {
        let State { open, bytes } = &mut *self.0.borrow_mut();
        let listing = open.get_mut(&handle).ok_or(Errno::EBADF)?;
        *bytes -= listing.positions.bytes();
        let outcome = edit(listing);
        *bytes += listing.positions.bytes();
        while *bytes > POSITIONS_BYTES
            && let Some(Listing { positions, .. }) = open
                .values_mut()
                .filter(|it| it.positions.can_forget_before(it.reading_at))
                .max_by_key(|it| it.positions.bytes())
        {
            *bytes -= positions.bytes();
            positions.forget_oldest();
            *bytes += positions.bytes();
        }
        Ok(outcome)
    }
}

impl Server {
    pub(crate) fn open_directory(&self) -> u64 {
        let handle = self.new_handle();
        self.listings.0.borrow_mut().open.insert(handle, Listing::default());
        handle
    }

    pub(crate) fn close_directory(&self, handle: u64) {
        let State { open, bytes } = &mut *self.listings.0.borrow_mut();
        *bytes -= open.remove(&handle).map_or(0, |it| it.positions.bytes());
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
        let parent = match position {
            DOTS.. => directory,
            _ => match self.vfs.parent(directory).await {
                // As Linux answers for a deleted directory. The C library takes that for its end.
                Err(error) if error.kind() == ErrorKind::Stale => return Err(Errno::ENOENT),
                parent => parent?,
            },
        };
        let first = position.saturating_sub(DOTS);
        let Some(after) = self.name_at(directory, handle, first).await? else { return Ok(()) };
        let limit = room / ENTRY_BYTES / if plus { 5 } else { 1 };
        let after = OsStr::from_bytes(&after);
        let entries: Vec<_> = if plus {
            let ask = async || self.vfs.list(directory, after, limit).await;
            let found = self.sizes.ask_prepared(ask, |it| &it.metadata).await?;
            found.into_iter().map(|it| (it.name, Listed::Whole(Box::new(it.metadata)))).collect()
        } else {
            let found = self.vfs.list_names(directory, after, limit).await?;
            found.into_iter().map(|(name, inode, kind)| (name, Listed::Bare(inode, kind))).collect()
        };

        for (next, name, inode) in [(1, ".", directory), (2, "..", parent)] {
            if position < next {
                add(name.as_ref(), &Entry::uncached(Attributes::blank(inode)), next);
            }
        }
        self.listings.edit(handle, |Listing { positions, reading_at }| {
            *reading_at = first;
            // Names that are read again keep their positions, as far as nothing has changed.
            let known = positions.names_from(first + 1).zip(&entries);
            let kept = known.take_while(|(name, it)| name == it.0.as_bytes()).count() as u64;
            for (index, (name, listed)) in (1..).zip(entries) {
                let next = if index <= kept { first + index } else { positions.last().0 + 1 };
                let (entry, shown) = match listed {
                    Listed::Whole(metadata) => {
                        let shown = self.sizes.limit_size(*metadata);
                        (self.entry((directory, &name), &shown), Some(shown))
                    }
                    Listed::Bare(inode, file_type) => (
                        Entry::uncached(Attributes { file_type, ..Attributes::blank(inode) }),
                        None,
                    ),
                };
                if add(&name, &entry, DOTS + next) {
                    break;
                }
                shown.inspect(|it| self.kernel.count(&it.metadata));
                (index > kept).then(|| positions.push(name.as_bytes()));
            }
        })
    }

    /// The name that a position follows. One that the handle has not given out is found by counting.
    async fn name_at(&self, directory: u64, handle: u64, position: u64) -> Result<Option<Vec<u8>>> {
        if position == 0 {
            return Ok(Some(Vec::new()));
        }
        loop {
            let last = |it: &mut Listing| (it.positions.last().0, it.positions.last().1.to_vec());
            let (count, name) = self.listings.edit(handle, last)?;
            if count >= position {
                break;
            }
            let limit = SEEK_ENTRIES.min(position - count) as usize;
            let page = self.vfs.list_names(directory, OsStr::from_bytes(&name), limit).await?;
            if page.is_empty() {
                return Ok(None);
            }
            self.listings.edit(handle, |listing| {
                page.iter()
                    .for_each(|it| listing.reading_at = listing.positions.push(it.0.as_bytes()));
            })?;
        }
        let name = self.listings.edit(handle, |it| it.positions.names_from(position).next())?;
        if name.is_none() {
            tracing::warn!(
                "directory {directory} is so large that its early positions are forgotten"
            );
            return Err(Errno::EINVAL);
        }
        Ok(name)
    }
}

//! What an open file knows of its inode and its extents.

use std::collections::BTreeMap;
use std::rc::Rc;

use flashweave_proto::{FileMap, Inode};

/// Enough for 512 GiB in blobs of full size.
const CACHED_MAP_PAGES: usize = 256;

/// Blobs never change, so a stale map reads old bytes or fails its checksums, and is then fetched again.
pub(crate) struct Known {
    pub(crate) inode: Inode,
    /// By their start.
    pages: BTreeMap<u64, Rc<FileMap>>,
    /// Rises when the contents change, which outdates pages that are on their way.
    pub(super) resets: u64,
    /// A page has been replaced, so whoever else has kept it has a stale one.
    pub(crate) has_moved: bool,
}

impl Known {
    pub(super) fn new(page: FileMap) -> Self {
        Self {
            inode: page.inode.clone(),
            pages: BTreeMap::from([(page.start, Rc::new(page))]),
            resets: 0,
            has_moved: false,
        }
    }

    /// Takes in a state of the inode unless it is an older one. Tells whether the contents have changed.
    pub(super) fn learn(&mut self, inode: Inode) -> bool {
        if inode.data_version < self.inode.data_version {
            return false;
        }
        let changed = !inode.has_contents_of(&self.inode);
        if changed {
            self.pages.clear();
            self.resets += 1;
        }
        self.inode = inode;
        changed
    }

    pub(crate) fn page_at(&self, offset: u64) -> Option<Rc<FileMap>> {
        let mut before = self.pages.range(..=offset);
        before.next_back().map(|(_, page)| page.clone()).filter(|page| offset < page.end)
    }

    pub(crate) fn pages(&self) -> impl Iterator<Item = &Rc<FileMap>> {
        self.pages.values()
    }

    /// Keeps a page, if it is of the present contents.
    pub(crate) fn add(&mut self, page: Rc<FileMap>) {
        if page.inode.has_contents_of(&self.inode) {
            if self.pages.len() == CACHED_MAP_PAGES {
                self.pages.clear();
            }
            let old = self.pages.insert(page.start, page.clone());
            self.has_moved |= old.is_some_and(|old| !old.extents.is_empty() && old != page);
        }
    }
}

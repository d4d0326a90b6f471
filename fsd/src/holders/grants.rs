//! Which holder has a lease on which inode.
//!
//! Inodes are numbered in the order they are created, so a data set's lie together. One word has a
//! bit for each of 64 neighbours, and a holder of a million files costs under a megabyte.

use std::collections::{BTreeMap, BTreeSet};

use flashweave_proto::{HolderId, InodeId};

/// The most records for one holder.
const MAX_RECORDS: usize = 1 << 18;
/// A holder that has had this many notices of an inode, and has not asked about it since, is
/// spared any more. Otherwise a busy directory's writers would wait for all who ever looked in it.
const WASTED_NOTICES: u32 = 128;

#[derive(Default)]
pub(super) struct Grants {
    words: BTreeMap<(u64, HolderId), u64>,
    holders: BTreeMap<HolderId, Holdings>,
}

#[derive(Default)]
struct Holdings {
    words: BTreeSet<u64>,
    notices: BTreeMap<InodeId, u32>,
}

impl Grants {
    pub(super) fn give(&mut self, holder: HolderId, inode: InodeId) {
        let (word, bit) = place(inode);
        *self.words.entry((word, holder)).or_default() |= bit;
        let holdings = self.holders.entry(holder).or_default();
        holdings.words.insert(word);
        holdings.notices.remove(&inode);
    }

    pub(super) fn take(&mut self, holder: HolderId, inode: InodeId) {
        let (word, bit) = place(inode);
        let holdings = self.holders.entry(holder).or_default();
        holdings.notices.remove(&inode);
        let bits = self.words.entry((word, holder)).or_default();
        *bits &= !bit;
        if *bits == 0 {
            self.words.remove(&(word, holder));
            holdings.words.remove(&word);
        }
    }

    pub(super) fn take_all(&mut self, holder: HolderId) {
        for word in self.holders.remove(&holder).unwrap_or_default().words {
            self.words.remove(&(word, holder));
        }
    }

    pub(super) fn holders_of(&self, inode: InodeId) -> Vec<HolderId> {
        let (word, bit) = place(inode);
        let near = self.words.range((word, 0.into())..(word + 1, 0.into()));
        near.filter(|(_, bits)| *bits & bit != 0).map(|((_, holder), _)| *holder).collect()
    }

    /// Counts a notice, and tells whether it is one too many.
    pub(super) fn is_wasted(&mut self, holder: HolderId, inode: InodeId) -> bool {
        if self.is_full(holder) {
            return true;
        }
        let count = self.holders.entry(holder).or_default().notices.entry(inode).or_default();
        *count += 1;
        *count > WASTED_NOTICES
    }

    pub(super) fn is_full(&self, holder: HolderId) -> bool {
        self.holders.get(&holder).is_some_and(|it| it.words.len() + it.notices.len() >= MAX_RECORDS)
    }
}

fn place(inode: InodeId) -> (u64, u64) {
    (inode.value / 64, 1 << (inode.value % 64))
}

//! The change feed: which inodes of each fileset have lately changed, for clients' listings.
//!
//! Every replica keeps it in memory, so it outlasts a failover. It starts afresh when a replica
//! restarts or takes a snapshot from the leader, and for a fileset when that arrives in the shard.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};

use flashweave_proto::{Changes, FeedPosition, FilesetId, GetChanges, GroupId, InodeId};
use flashweave_raft_meta::{Applied, Touched};

/// The most changes that are kept, over all filesets. All of them fit one reply.
const MAX_CHANGES: usize = 1 << 18;
/// A change replaces an earlier one to the same inode, if that is among the last so many. So a
/// directory that is being filled, or a log that grows, does not use up the feed.
const MERGED_CHANGES: usize = 8;

/// One shard's recent changes.
#[derive(Default)]
pub(crate) struct Feed(RefCell<Logs>);

#[derive(Default)]
struct Logs {
    /// It has seen the entries after this index, up to `last`.
    floor: u64,
    last: u64,
    filesets: BTreeMap<FilesetId, Log>,
    /// The number of changes in all logs.
    changes: usize,
}

#[derive(Default)]
struct Log {
    /// It may lack changes up to this index.
    floor: u64,
    /// The index of each change's entry and the number of its inode, oldest first.
    changes: VecDeque<(u64, u64)>,
}

impl Feed {
    pub(crate) fn note(&self, applied: &Applied) {
        let logs = &mut *self.0.borrow_mut();
        let (before, last) = (applied.indexes.start() - 1, *applied.indexes.end());
        if logs.last != before {
            *logs = Logs { floor: before, ..Logs::default() };
        }
        logs.last = last;
        for touched in applied.effects.iter().flat_map(|it| &it.touched) {
            match *touched {
                Touched::Inode(inode) => logs.add(inode),
                Touched::Created(root) if root.is_root() => {
                    logs.filesets.entry(root.fileset()).or_default().floor = last
                }
                _ => {}
            }
        }
    }

    pub(crate) fn changes(&self, shard: GroupId, get: GetChanges) -> Changes {
        let (logs, quiet) = (self.0.borrow(), Log::default());
        let log = logs.filesets.get(&get.root.fileset()).unwrap_or(&quiet);
        let covered = logs.floor.max(log.floor)..=logs.last;
        let after = get.after.filter(|it| it.shard == shard && covered.contains(&it.index));
        let is_new = |&&(index, _): &&(u64, u64)| after.is_some_and(|it| index > it.index);
        Changes {
            position: FeedPosition { shard, index: logs.last },
            complete: after.is_some(),
            numbers: log.changes.iter().rev().take_while(is_new).map(|it| it.1).collect(),
        }
    }
}

impl Logs {
    fn add(&mut self, inode: InodeId) {
        let changes = &mut self.filesets.entry(inode.fileset()).or_default().changes;
        let mut latest = changes.len().saturating_sub(MERGED_CHANGES)..changes.len();
        match latest.find(|&at| changes[at].1 == inode.number()) {
            Some(at) => _ = changes.remove(at),
            None => self.changes += 1,
        }
        changes.push_back((self.last, inode.number()));
        if self.changes > MAX_CHANGES {
            self.trim();
        }
    }

    /// Takes from the busiest filesets, so that they cannot push a quiet one's changes out. It frees
    /// much at once, since it looks at every fileset.
    fn trim(&mut self) {
        while self.changes > MAX_CHANGES - MAX_CHANGES / 64 {
            let busiest = self.filesets.values().map(|it| it.changes.len()).max();
            let Some(busiest @ 1..) = busiest else { return };
            let kept = busiest - busiest.div_ceil(8);
            for log in self.filesets.values_mut().filter(|it| it.changes.len() > kept) {
                let count = log.changes.len() - kept;
                let dropped = log.changes.drain(..count).next_back();
                log.floor = log.floor.max(dropped.map_or(0, |(index, _)| index));
                log.changes.shrink_to(2 * kept);
                self.changes -= count;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use flashweave_raft_meta::Effects;

    use super::*;

    const SHARD: GroupId = GroupId::ROOT_SHARD;

    fn note(feed: &Feed, index: u64, inodes: impl IntoIterator<Item = (u64, u64)>) {
        let inode = |(fileset, number)| FilesetId::from(fileset).root().sibling(number).unwrap();
        let touched = inodes.into_iter().map(inode).map(Touched::Inode).collect();
        let effects = vec![Effects { origin: None, touched }];
        feed.note(&Applied { indexes: index..=index, leading_term: None, effects });
    }

    fn after(feed: &Feed, fileset: u64, index: u64) -> Option<BTreeSet<u64>> {
        let after = Some(FeedPosition { shard: SHARD, index });
        let found =
            feed.changes(SHARD, GetChanges { root: FilesetId::from(fileset).root(), after });
        found.complete.then(|| found.numbers.into_iter().collect())
    }

    #[test]
    fn it_gives_exactly_the_inodes_that_have_changed_after_any_position() {
        let (feed, mut random, mut all) =
            (Feed::default(), fastrand::Rng::with_seed(1), Vec::new());
        for index in 1..300 {
            all.push((random.u64(1..3), random.u64(2..20)));
            note(&feed, index, all.last().copied());
            let from = random.usize(..=all.len());
            let wanted = all[from..].iter().filter(|it| it.0 == 1).map(|it| it.1).collect();
            assert_eq!(after(&feed, 1, from as u64), Some(wanted));
        }
        assert_eq!(after(&feed, 1, 300), None);
        note(&feed, 301, []);
        assert_eq!((after(&feed, 1, 299), after(&feed, 1, 300)), (None, Some([].into())));
    }

    #[test]
    fn a_busy_fileset_loses_its_own_oldest_changes_and_says_so() {
        let feed = Feed::default();
        note(&feed, 1, [(1, 7)]);
        (2..6).for_each(|index| note(&feed, index, (2..MAX_CHANGES as u64 / 2).map(|it| (2, it))));
        assert_eq!((after(&feed, 1, 0), after(&feed, 2, 2)), (Some([7].into()), None));
        assert_eq!(after(&feed, 2, 4).unwrap().len(), MAX_CHANGES / 2 - 2);
        assert!(feed.0.borrow().changes <= MAX_CHANGES);
    }
}

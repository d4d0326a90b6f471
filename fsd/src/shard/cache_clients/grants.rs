//! Which cache client has a lease on which inode.
//!
//! Inodes are numbered in the order they are created, so a data set's lie together. One word has a
//! bit for each of 64 neighbours, and a cache client of a million files costs under a megabyte.

use std::collections::{BTreeMap, BTreeSet};

use flashweave_proto::{CacheClientId, InodeId};

/// The most records for one cache client.
const MAX_RECORDS: usize = 1 << 18;
/// The most records for all cache clients of a shard, which take about 200 MiB.
const MAX_SHARD_RECORDS: usize = 1 << 21;
/// A cache client that has had this many invalidations of an inode, and has not asked about it
/// since, is spared any more. Otherwise a busy directory's writers would wait for all who ever
/// looked in it.
const WASTED_INVALIDATIONS: u32 = 128;

#[derive(Default)]
pub(super) struct Grants {
    words: BTreeMap<(u64, CacheClientId), u64>,
    cache_clients: BTreeMap<CacheClientId, Holdings>,
    /// How many counts of invalidations the holdings have together.
    counts: usize,
}

#[derive(Default)]
struct Holdings {
    words: BTreeSet<u64>,
    invalidations: BTreeMap<InodeId, u32>,
}

impl Holdings {
    fn records(&self) -> usize {
        self.words.len() + self.invalidations.len()
    }
}

impl Grants {
    pub(super) fn give(&mut self, cache_client: CacheClientId, inode: InodeId) {
        let (word, bit) = place(inode);
        *self.words.entry((word, cache_client)).or_default() |= bit;
        let holdings = self.cache_clients.entry(cache_client).or_default();
        holdings.words.insert(word);
        self.counts -= usize::from(holdings.invalidations.remove(&inode).is_some());
    }

    pub(super) fn take(&mut self, cache_client: CacheClientId, inode: InodeId) {
        let (word, bit) = place(inode);
        let holdings = self.cache_clients.entry(cache_client).or_default();
        self.counts -= usize::from(holdings.invalidations.remove(&inode).is_some());
        let bits = self.words.entry((word, cache_client)).or_default();
        *bits &= !bit;
        if *bits == 0 {
            self.words.remove(&(word, cache_client));
            holdings.words.remove(&word);
        }
    }

    pub(super) fn take_all(&mut self, cache_client: CacheClientId) {
        let holdings = self.cache_clients.remove(&cache_client).unwrap_or_default();
        self.counts -= holdings.invalidations.len();
        for word in holdings.words {
            self.words.remove(&(word, cache_client));
        }
    }

    pub(super) fn cache_clients_of(&self, inode: InodeId) -> Vec<CacheClientId> {
        let (word, bit) = place(inode);
        let near = self.words.range((word, 0.into())..(word + 1, 0.into()));
        near.filter(|(_, bits)| *bits & bit != 0)
            .map(|((_, cache_client), _)| *cache_client)
            .collect()
    }

    /// Counts an invalidation, and tells whether it is one too many.
    pub(super) fn is_wasted(&mut self, cache_client: CacheClientId, inode: InodeId) -> bool {
        if self.is_full(cache_client) {
            return true;
        }
        let count = self
            .cache_clients
            .entry(cache_client)
            .or_default()
            .invalidations
            .entry(inode)
            .or_default();
        self.counts += usize::from(*count == 0);
        *count += 1;
        *count > WASTED_INVALIDATIONS
    }

    /// The cache client with the most leases, if all of them together have too many.
    pub(super) fn excess_holder(&self) -> Option<CacheClientId> {
        let all =
            (self.words.len() + self.counts > MAX_SHARD_RECORDS).then_some(&self.cache_clients)?;
        all.iter().max_by_key(|(_, it)| it.records()).map(|(&id, _)| id)
    }

    pub(super) fn is_full(&self, cache_client: CacheClientId) -> bool {
        self.cache_clients.get(&cache_client).is_some_and(|it| it.records() >= MAX_RECORDS)
    }
}

fn place(inode: InodeId) -> (u64, u64) {
    (inode.value / 64, 1 << (inode.value % 64))
}

#[cfg(test)]
mod tests {
    use super::{Grants, MAX_SHARD_RECORDS};

    #[test]
    fn when_a_shard_has_too_many_leases_the_client_with_the_most_loses_its_own() {
        let mut grants = Grants::default();
        for (client, words) in [(1, 5), (2, 9), (3, 7)] {
            (0..words).for_each(|word| grants.give(client.into(), (64 * word).into()));
        }
        grants.is_wasted(2.into(), 0.into());
        assert_eq!((grants.excess_holder(), grants.counts), (None, 1));
        grants.counts += MAX_SHARD_RECORDS - 21;
        assert_eq!(grants.excess_holder(), Some(2.into()));
        grants.take_all(2.into());
        assert_eq!(grants.excess_holder(), None);
    }
}

//! Finding what has run out, without looking at what has not.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

/// Keys that each run out at some time.
pub(crate) struct Deadlines<K> {
    by_key: BTreeMap<K, Instant>,
    by_time: BTreeSet<(Instant, K)>,
}

impl<K> Default for Deadlines<K> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), by_time: BTreeSet::new() }
    }
}

impl<K: Copy + Ord> Deadlines<K> {
    pub(crate) fn len(&self) -> usize {
        self.by_key.len()
    }

    pub(crate) fn contains(&self, key: K) -> bool {
        self.by_key.contains_key(&key)
    }

    /// Gives a key a deadline, in place of any that it has.
    pub(crate) fn set(&mut self, key: K, deadline: Instant) {
        if let Some(old) = self.by_key.insert(key, deadline) {
            self.by_time.remove(&(old, key));
        }
        self.by_time.insert((deadline, key));
    }

    pub(crate) fn remove(&mut self, key: K) {
        if let Some(old) = self.by_key.remove(&key) {
            self.by_time.remove(&(old, key));
        }
    }

    /// The keys whose deadlines have come, earliest first.
    pub(crate) fn due(&self, now: Instant) -> impl Iterator<Item = K> {
        self.by_time.iter().take_while(move |(deadline, _)| *deadline <= now).map(|&(_, key)| key)
    }

    /// Removes the key with the earliest deadline, if that has come.
    pub(crate) fn pop_due(&mut self, now: Instant) -> Option<K> {
        let key = self.due(now).next()?;
        self.remove(key);
        Some(key)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_key_is_due_once_and_only_at_its_last_deadline() {
        let (start, mut deadlines) = (Instant::now(), Deadlines::default());
        let after = |seconds| start + Duration::from_secs(seconds);
        for (key, seconds) in [('a', 1), ('b', 3), ('c', 2), ('d', 1), ('a', 9)] {
            deadlines.set(key, after(seconds));
        }
        deadlines.remove('d');
        assert_eq!(String::from_iter(std::iter::from_fn(|| deadlines.pop_due(after(3)))), "cb");
        assert_eq!((deadlines.len(), deadlines.pop_due(after(9))), (1, Some('a')));
    }
}

//! The waiters for one file's locks, and whose turn it is.

use std::collections::BTreeMap;

use event_listener::{Event, EventListener};
use flashweave_proto::{CacheClientId, Lock};

/// What is waited for: whether by `flock`, the mode, and the range.
type Want = (bool, i32, u64, u64);

/// Names a waiter: what it waits for, and who it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WaiterKey(Want, CacheClientId, u64);

impl WaiterKey {
    pub(super) fn of(lock: &Lock) -> Self {
        Self((lock.flock, lock.mode, lock.start, lock.end), lock.cache_client, lock.owner)
    }

    pub(super) fn is_for_sign(&self) -> bool {
        let (_, _, start, end) = self.0;
        (start..end) == Lock::UNLOCK_SIGN
    }
}

struct Waiter {
    lock: Lock,
    /// Lower ones came earlier.
    ticket: u64,
    called: Event,
}

/// One file's waiters. Those that want the same stand in one line, of which only the head need be
/// looked at.
#[derive(Default)]
pub(super) struct Queue {
    last_ticket: u64,
    waiters: BTreeMap<WaiterKey, Waiter>,
    /// The waiters whose turn has not come, by their tickets. No line is empty.
    lines: BTreeMap<Want, BTreeMap<u64, WaiterKey>>,
    /// The locks of the others. None of them excludes another.
    turns: BTreeMap<WaiterKey, Lock>,
    /// How many times a waiter has been looked at.
    #[cfg(test)]
    looks: usize,
}

impl Queue {
    pub(super) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub(super) fn has_turn(&self, key: WaiterKey) -> bool {
        self.turns.contains_key(&key)
    }

    /// The locks whose waiters' turn has come.
    pub(super) fn turns(&self) -> impl Iterator<Item = &Lock> {
        self.turns.values()
    }

    /// Adds a waiter at the end, unless it is there, and tells whether it is new. The listener wakes
    /// when its turn comes or it leaves.
    pub(super) fn join(&mut self, lock: Lock) -> (bool, EventListener) {
        let (key, mut is_new) = (WaiterKey::of(&lock), false);
        let waiter = self.waiters.entry(key).or_insert_with(|| {
            (self.last_ticket, is_new) = (self.last_ticket + 1, true);
            self.lines.entry(key.0).or_default().insert(self.last_ticket, key);
            Waiter { lock, ticket: self.last_ticket, called: Event::new() }
        });
        (is_new, waiter.called.listen())
    }

    /// Removes a waiter, and tells whether it was its turn.
    pub(super) fn leave(&mut self, key: WaiterKey) -> bool {
        if let Some(waiter) = self.waiters.remove(&key) {
            self.step_out_of_line(key, waiter.ticket);
            waiter.called.notify(usize::MAX);
        }
        self.turns.remove(&key).is_some()
    }

    /// Puts a waiter that could not use its turn back in its old place, and tells whether it had one.
    pub(super) fn step_back(&mut self, key: WaiterKey) -> bool {
        let had_turn = self.turns.remove(&key).is_some();
        if had_turn {
            self.lines.entry(key.0).or_default().insert(self.waiters[&key].ticket, key);
        }
        had_turn
    }

    /// Gives a turn to each waiter, earliest first, that neither a held lock nor a turn excludes, and
    /// returns those.
    ///
    /// A waiter that is excluded holds up no later one. Otherwise programs would deadlock that do not
    /// on a local file system.
    pub(super) fn serve(&mut self, held: &[Lock]) -> Vec<WaiterKey> {
        let heads = self.lines.values().filter_map(BTreeMap::first_key_value);
        let mut next = BTreeMap::from_iter(heads.map(|(&ticket, &key)| (ticket, key)));
        let mut called = Vec::new();
        while let Some((ticket, key)) = next.pop_first() {
            #[cfg(test)]
            {
                self.looks += 1;
            }
            let Waiter { lock, called: event, .. } = &self.waiters[&key];
            let obstacle = held.iter().chain(self.turns()).find(|it| it.excludes(lock)).copied();
            let follower = match obstacle {
                // That excludes the whole line, but for its own owner.
                Some(obstacle) => Some(WaiterKey(key.0, obstacle.cache_client, obstacle.owner)),
                None => {
                    event.notify(usize::MAX);
                    self.turns.insert(key, *lock);
                    self.step_out_of_line(key, ticket);
                    called.push(key);
                    self.lines.get(&key.0).and_then(|it| it.range(ticket..).next()).map(|it| *it.1)
                }
            };
            let follower = follower.filter(|&it| !self.has_turn(it));
            let follower = follower.and_then(|it| Some((self.waiters.get(&it)?.ticket, it)));
            next.extend(follower.filter(|&(later, _)| later > ticket));
        }
        called
    }

    fn step_out_of_line(&mut self, key: WaiterKey, ticket: u64) {
        if let Some(line) = self.lines.get_mut(&key.0) {
            line.remove(&ticket);
            if line.is_empty() {
                self.lines.remove(&key.0);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use flashweave_proto::LockMode;

    use super::*;

    fn lock(owner: u64, mode: LockMode, start: u64, end: u64) -> Lock {
        Lock { owner, mode: mode.into(), start, end, ..Lock::default() }
    }

    #[test]
    fn handing_a_lock_on_looks_at_two_waiters_however_many_there_are() {
        let (mut queue, sole) = (Queue::default(), |owner| lock(owner, LockMode::Sole, 0, 9));
        (0..10_000).rev().for_each(|owner| drop(queue.join(sole(owner))));
        for owner in (9_900..10_000).rev() {
            let key = WaiterKey::of(&sole(owner));
            assert_eq!((queue.serve(&[]), std::mem::take(&mut queue.looks)), (vec![key], 2));
            assert!(queue.leave(key));
        }
    }

    #[test]
    fn turns_go_to_just_those_that_a_walk_through_all_waiters_in_order_finds() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut any = || {
            let (mode, start) =
                ([LockMode::Shared, LockMode::Sole][random.usize(..2)], random.u64(..3));
            lock(random.u64(..4), mode, start, random.u64(start + 1..4))
        };
        for round in 0..5000 {
            let (mut queue, mut waiting) = (Queue::default(), Vec::new());
            let held = Vec::from_iter((0..round % 3).map(|_| any()));
            (0..12).map(|_| any()).for_each(|it| waiting.extend(queue.join(it).0.then_some(it)));
            let mut taken = held.clone();
            for wanted in waiting {
                if !taken.iter().any(|it| it.excludes(&wanted)) {
                    taken.push(wanted);
                }
            }
            let expected = Vec::from_iter(taken[held.len()..].iter().map(WaiterKey::of));
            assert_eq!(queue.serve(&held), expected);
            expected.iter().for_each(|&key| assert!(queue.step_back(key)));
            assert_eq!(queue.serve(&held), expected, "they have kept their places");
        }
    }
}

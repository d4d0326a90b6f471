//! The queues of all files, and dropping the waiters that have gone silent.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use event_listener::EventListener;
use flashweave_proto::{InodeId, Lock};
use flashweave_raft_meta::{Effects, Error, Touched, View};

use crate::deadlines::Deadlines;
use crate::shard::cache_clients::leases::LONG_POLL;
use crate::shard::locks::queue::{Queue, WaiterKey};

/// How long a waiter has to take its lock once its turn has come, or to ask again once a call has ended.
const PATIENCE: Duration = Duration::from_secs(1);
/// Beyond so many waiters in a shard, further ones get no place.
const MAX_WAITERS: usize = 1 << 18;

/// One shard's waiters for locks.
#[derive(Default)]
pub(crate) struct Waiters(RefCell<Table>);

#[derive(Default)]
struct Table {
    /// The term that all of this belongs to.
    term: u64,
    /// None is empty.
    queues: BTreeMap<InodeId, Queue>,
    deadlines: Deadlines<(InodeId, WaiterKey)>,
}

/// How a waiter stands.
pub(super) enum Standing {
    /// It may try to take its lock.
    Called,
    /// The listener wakes when that has changed.
    Waiting(EventListener),
    /// There are too many waiters.
    TurnedAway,
}

impl Waiters {
    /// Takes in what the leader has just applied.
    pub(crate) fn applied(
        &self,
        now: Instant,
        term: u64,
        view: &View,
        effects: &[Effects],
    ) -> Result<(), Error> {
        let table = &mut *self.0.borrow_mut();
        if table.term != term {
            *table = Table { term, ..Table::default() };
        }
        effects.iter().flat_map(|it| &it.touched).try_for_each(|touched| match *touched {
            Touched::Locks(inode) => table.serve(now, view, inode),
            _ => Ok(()),
        })
    }

    /// Gives a waiter a place, or lets it keep the one that it has for one more call.
    pub(super) fn join(
        &self,
        now: Instant,
        view: &View,
        inode: InodeId,
        lock: Lock,
    ) -> Result<Standing, Error> {
        let (table, key) = (&mut *self.0.borrow_mut(), WaiterKey::of(&lock));
        if table.deadlines.len() >= MAX_WAITERS && !table.deadlines.contains((inode, key)) {
            return Ok(Standing::TurnedAway);
        }
        let queue = table.queues.entry(inode).or_default();
        if queue.has_turn(key) {
            return Ok(Standing::Called);
        }
        let (is_new, listener) = queue.join(lock);
        table.deadlines.set((inode, key), now + LONG_POLL + PATIENCE);
        if is_new {
            table.serve(now, view, inode)?;
        }
        Ok(Standing::Waiting(listener))
    }

    /// Removes the waiter for a lock, which has taken it or has given up.
    pub(super) fn leave(
        &self,
        now: Instant,
        view: &View,
        inode: InodeId,
        lock: &Lock,
    ) -> Result<(), Error> {
        self.0.borrow_mut().leave(now, view, inode, WaiterKey::of(lock))
    }

    /// Has the waiter for a lock wait on in its old place, if it was refused in its turn. A change
    /// that was already on its way through the log can cause that.
    pub(super) fn step_back(
        &self,
        now: Instant,
        view: &View,
        inode: InodeId,
        lock: &Lock,
    ) -> Result<(), Error> {
        let table = &mut *self.0.borrow_mut();
        match table.queues.get_mut(&inode).is_some_and(|it| it.step_back(WaiterKey::of(lock))) {
            true => table.serve(now, view, inode),
            false => Ok(()),
        }
    }

    /// Drops the waiters that have not asked again, or have not used their turns.
    pub(super) fn expire(&self, now: Instant, view: &View) -> Result<(), Error> {
        let table = &mut *self.0.borrow_mut();
        // All go before any is served, since a turn would give a silent one more time.
        let silent = Vec::from_iter(table.deadlines.due(now));
        let mut freed = Vec::from_iter(silent.into_iter().filter(|it| table.remove(it.0, it.1)));
        freed.dedup_by_key(|(inode, _)| *inode);
        freed.into_iter().try_for_each(|(inode, _)| table.serve(now, view, inode))
    }

    pub(super) fn has_any(&self, inode: InodeId) -> bool {
        self.0.borrow().queues.contains_key(&inode)
    }

    /// The first lock that stands in the way of one: either it is held, or its waiter's turn has come.
    pub(super) fn obstacle(
        &self,
        view: &View,
        inode: InodeId,
        wanted: &Lock,
    ) -> Result<Option<Lock>, Error> {
        let (table, held) = (self.0.borrow(), view.locks_on(inode)?);
        let turns = table.queues.get(&inode).into_iter().flat_map(Queue::turns);
        let obstacles = held.iter().chain(turns).filter(|it| it.excludes(wanted));
        Ok(obstacles.min_by_key(|it| it.start).copied())
    }
}

impl Table {
    fn serve(&mut self, now: Instant, view: &View, inode: InodeId) -> Result<(), Error> {
        while let Some(queue) = self.queues.get_mut(&inode) {
            let called = queue.serve(&view.locks_on(inode)?);
            called.iter().for_each(|&key| self.deadlines.set((inode, key), now + PATIENCE));
            // Those who wait for the sign of an unlock to go will not take it, so they need no turn.
            let watchers = Vec::from_iter(called.into_iter().filter(WaiterKey::is_for_sign));
            if watchers.is_empty() {
                break;
            }
            watchers.into_iter().for_each(|key| _ = self.remove(inode, key));
        }
        Ok(())
    }

    fn leave(
        &mut self,
        now: Instant,
        view: &View,
        inode: InodeId,
        key: WaiterKey,
    ) -> Result<(), Error> {
        if self.remove(inode, key) { self.serve(now, view, inode) } else { Ok(()) }
    }

    /// Removes a waiter, and tells whether it was its turn.
    fn remove(&mut self, inode: InodeId, key: WaiterKey) -> bool {
        self.deadlines.remove((inode, key));
        let Some(queue) = self.queues.get_mut(&inode) else { return false };
        let had_turn = queue.leave(key);
        if queue.is_empty() {
            self.queues.remove(&inode);
        }
        had_turn
    }
}

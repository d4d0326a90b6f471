//! Deadlines.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use crate::Handle;

#[derive(Default)]
pub(crate) struct Timers {
    /// The second part of the key fires equal deadlines in the order they were made.
    waiting: RefCell<BTreeMap<(Instant, u64), Waker>>,
    made: Cell<u64>,
    fired_until: Cell<Option<Instant>>,
}

impl Timers {
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.waiting.borrow().first_key_value().map(|(key, _)| key.0)
    }

    pub(crate) fn fire(&self, now: Instant) {
        self.fired_until.set(Some(now));
        while self.next_deadline().is_some_and(|deadline| deadline <= now) {
            let due = self.waiting.borrow_mut().pop_first();
            due.into_iter().for_each(|(_, waker)| waker.wake());
        }
    }
}

/// A future that is ready from its deadline on.
pub struct Sleep {
    handle: Handle,
    key: (Instant, u64),
}

impl Sleep {
    pub(crate) fn until(handle: &Handle, deadline: Instant) -> Self {
        let made = &handle.timers().made;
        Self { handle: handle.clone(), key: (deadline, made.replace(made.get() + 1)) }
    }

    /// Has a task woken when the reactor finds it due, which is never before its next look at the
    /// sockets and drives.
    pub fn arm(&self, waker: &Waker) {
        let mut waiting = self.handle.timers().waiting.borrow_mut();
        waiting.entry(self.key).or_insert_with(|| waker.clone()).clone_from(waker);
    }

    /// When it is due.
    pub fn deadline(&self) -> Instant {
        self.key.0
    }

    /// Whether the reactor has seen its deadline pass. Unlike polling, this does not read the clock.
    pub fn has_fired(&self) -> bool {
        self.handle.timers().fired_until.get().is_some_and(|now| now >= self.key.0)
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.handle.now() >= self.key.0 {
            return Poll::Ready(());
        }
        self.arm(cx.waker());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.handle.timers().waiting.borrow_mut().remove(&self.key);
    }
}

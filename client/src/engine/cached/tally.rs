//! Telling what has happened: to the log, and to the counts that all of a cache's users share.

use std::cell::{Cell, OnceCell};
use std::fmt::Display;
use std::rc::Rc;
use std::time::{Duration, Instant};

use flashweave_cache::{Counts, Purpose};
use flashweave_reactor::Handle;

use super::Cached;

/// A loader's worker ends with no goodbye, and what it has counted since is lost.
const SHARE_EVERY: Duration = Duration::from_millis(250);
const WARN_EVERY: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Tally {
    counts: Cell<Counts>,
    /// How much of that has been added to the shared counts.
    shared: async_lock::Mutex<Counts>,
    first_failure: OnceCell<String>,
    warned_at: Cell<Option<Instant>>,
}

impl Cached {
    /// Its own.
    pub(crate) fn counts(&self) -> Counts {
        self.tally.counts.get()
    }

    /// The first error or stall, in words.
    pub(crate) fn failure(&self) -> Option<&str> {
        self.tally.first_failure.get().map(String::as_str)
    }

    pub(super) fn count(&self, change: impl FnOnce(&mut Counts)) {
        let mut counts = self.counts();
        change(&mut counts);
        self.tally.counts.set(counts);
    }

    pub(super) fn describe(&self, why: impl Display) -> String {
        crate::cache::describe(self.cache.folder(), why)
    }

    pub(super) fn fail(&self, why: String) {
        self.tally.first_failure.get_or_init(|| self.describe(&why));
        if self.purpose == Purpose::Read {
            self.warn(&why);
        }
    }

    pub(super) fn warn(&self, why: &str) {
        if self.tally.warned_at.get().is_none_or(|at| at.elapsed() > WARN_EVERY) {
            self.tally.warned_at.set(Some(Instant::now()));
            tracing::warn!("{}; reading from the targets", self.describe(why));
        }
    }

    pub(super) fn start_sharing_counts(self: &Rc<Self>, handle: &Handle) {
        let (timer, weak) = (handle.clone(), Rc::downgrade(self));
        handle.detach(async move {
            loop {
                timer.sleep(SHARE_EVERY).await;
                let Some(cached) = weak.upgrade() else { return };
                if cached.writes.is_fit() {
                    cached.share_counts().await;
                }
            }
        });
    }

    pub(super) async fn share_counts(&self) {
        let mut shared = self.tally.shared.lock().await;
        let counts = match (self.purpose, self.counts()) {
            (Purpose::Read, counts) => counts,
            // Warming says nothing about how well the cache serves.
            (_, it) => Counts { hits: 0, misses: 0, hit_bytes: 0, miss_bytes: 0, ..it },
        };
        let more = counts.since(*shared);
        if more == Counts::default() {
            return;
        }
        // A call that has stalled still ends some time, and must not be made again.
        let is_blocked = self.writes.is_blocked();
        let is_added = self.call(&self.writes, move |cache| Ok(cache.count(more).is_ok())).await;
        if is_added.unwrap_or(!is_blocked && self.writes.is_blocked()) {
            *shared = counts;
        }
    }
}

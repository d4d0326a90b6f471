//! Keeping the cache in step with the leader: notices, renewals, and reads under a lease.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use event_listener::Event;
use flashweave_proto::limits::CACHE_LEASE;
use flashweave_proto::notice::News;
use flashweave_proto::{
    Code, Cursor, Describe, Failure, FileMap, HolderId, InodeId, Listen, Notice, Notices,
    OpenHolder, Rpc,
};

use super::cache::Cache;
use super::{Change, Vfs};
use crate::engine::{Hearer, Retries};

/// Counted from when it was asked for, and short of the leader's count, whose clock may be faster.
const TRUSTED: Duration = CACHE_LEASE.saturating_sub(Duration::from_millis(500));
const PAUSE: Duration = Duration::from_millis(200);
/// An answer that is further behind than this is asked for again.
const RECENT_NOTICES: usize = 1024;

pub(super) struct Leases {
    /// Absent until the client is a holder.
    cursor: Cell<Option<Cursor>>,
    /// The notices up to the cursor.
    recent: RefCell<VecDeque<Notice>>,
    trusted_until: Cell<Instant>,
    answered_at: Cell<Instant>,
    /// Why it is not a holder.
    refusal: RefCell<Option<Failure>>,
    /// An attempt to become one has ended.
    tried: Event,
}

impl Leases {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            cursor: Cell::new(None),
            recent: RefCell::default(),
            trusted_until: Cell::new(now),
            answered_at: Cell::new(now),
            refusal: RefCell::default(),
            tried: Event::new(),
        }
    }

    pub(super) fn end(&self) -> Option<HolderId> {
        self.recent.take();
        self.cursor.take().map(|cursor| cursor.holder)
    }

    pub(super) async fn holder(&self) -> Result<HolderId, Failure> {
        if self.cursor.get().is_none() {
            self.tried.listen().await;
        }
        let refusal = || self.refusal.borrow().clone().unwrap_or(Code::HolderExpired.into());
        Ok(self.cursor.get().ok_or_else(refusal)?.holder)
    }
}

impl Hearer for Vfs {
    fn cursor(&self) -> Cursor {
        self.leases.cursor.get().unwrap_or_default()
    }

    fn hear(&self, Notices { last, notices }: Notices) {
        let Some(cursor) = self.leases.cursor.get().filter(|it| it.holder == last.holder) else {
            return;
        };
        if (last.term, last.number) <= (cursor.term, cursor.number) {
            return;
        }
        let unseen = last.number - if last.term == cursor.term { cursor.number } else { 0 };
        let seen = notices.len().saturating_sub(unseen as usize);
        self.leases.cursor.set(Some(last));
        self.cache.borrow_mut().make_room();
        // Where numbers are skipped, the first notice recalls everything.
        for notice in notices.into_iter().skip(seen) {
            self.announce(&notice);
            self.cache.borrow_mut().apply(&notice);
            let recent = &mut *self.leases.recent.borrow_mut();
            if matches!(notice.news, Some(News::AllRecalled(_))) {
                recent.clear();
            }
            recent.drain(..usize::from(recent.len() == RECENT_NOTICES));
            recent.push_back(notice);
        }
    }
}

impl Vfs {
    /// For how much longer what calls have returned may be kept.
    pub fn lease_left(&self) -> Duration {
        self.leases.trusted_until.get().saturating_duration_since(self.engine.handle().now())
    }

    /// How long ago the metadata nodes last answered. They do about once a second.
    pub fn silence(&self) -> Duration {
        self.engine.handle().now() - self.leases.answered_at.get()
    }

    fn announce(&self, notice: &Notice) {
        let change = match &notice.news {
            Some(News::Created(_)) => return,
            Some(News::Name(_)) if notice.own => return,
            Some(News::Name(it)) => {
                Change::Name { directory: it.directory.value, name: OsStr::from_bytes(&it.name) }
            }
            Some(News::Changed(map)) => {
                if map.inode.links == 0 && self.cache.borrow().is_named(map.inode.id) {
                    self.open.linger(map.inode.id, self.engine.handle().now());
                }
                if let Some(open) = self.open.get(map.inode.id) {
                    open.learn(map);
                    if !notice.own {
                        open.announce(&map.inode);
                    }
                }
                Change::Attributes { inode: map.inode.id.value, own: notice.own }
            }
            Some(News::Destroyed(id)) => {
                let last = self.cache.borrow().get(*id).map(|map| map.inode.into());
                Change::Destroyed { inode: id.value, last }
            }
            Some(News::Recalled(id)) => {
                self.open.get(*id).iter().for_each(|open| open.renew_lease());
                Change::Recalled(id.value)
            }
            Some(News::AllRecalled(_)) | None => {
                self.open.all().iter().for_each(|open| open.renew_lease());
                Change::AllRecalled
            }
        };
        self.tell(change);
    }

    pub(super) fn tell(&self, change: Change<'_>) {
        if let Some(observer) = &*self.observer.borrow() {
            observer.changed(change);
        }
    }

    /// Becomes a holder, and stays one.
    pub(super) async fn listen(self: Rc<Self>) {
        for round in 1.. {
            let outcome = match self.leases.cursor.get() {
                Some(settled) => self.listen_once(settled, round).await,
                None => self.become_holder().await,
            };
            match outcome {
                Ok(()) => self.leases.answered_at.set(self.engine.handle().now()),
                Err(failure) if failure.code() == Code::HolderExpired => {
                    tracing::warn!("{failure}");
                    self.leases.end();
                    self.leases.trusted_until.set(self.engine.handle().now());
                    self.cache.borrow_mut().clear();
                    self.open.lose_locks(&failure);
                }
                Err(_) => self.sleep(PAUSE).await,
            }
        }
    }

    async fn become_holder(&self) -> Result<(), Failure> {
        let opened = self.engine.change(OpenHolder {}).await;
        self.leases.refusal.replace(opened.as_ref().err().cloned());
        self.leases.tried.notify(usize::MAX);
        self.leases.cursor.set(Some(Cursor { holder: opened?, term: 0, number: 0 }));
        Ok(())
    }

    async fn listen_once(&self, settled: Cursor, round: u64) -> Result<(), Failure> {
        let observer = self.observer.borrow().clone();
        if let Some(observer) = observer {
            observer.settled().await;
        }
        let asked = self.engine.handle().now();
        let (mut open, lingering) = (self.open.inodes(), self.open.lingering(asked));
        open.retain(|&inode| !self.cache.borrow().is_named(inode));
        let notices = self.engine.query(Listen { settled, round, open, lingering }).await?;
        let term = notices.last.term;
        self.hear(notices);
        if term == self.cursor().term {
            self.leases.trusted_until.set(asked + TRUSTED);
        }
        Ok(())
    }

    /// Answers from the cache, into which it first puts the leader's answer if need be.
    pub(super) async fn cached<R: Rpc, T>(
        &self,
        find: impl Fn(&Cache) -> Option<T>,
        query: impl Fn() -> R,
        put: impl Fn(&mut Cache, Result<R::Reply, Failure>) -> Result<(), Failure>,
    ) -> Result<T, Failure> {
        if !self.lease_left().is_zero()
            && let Some(found) = find(&self.cache.borrow())
        {
            return Ok(found);
        }
        let mut retries = Retries::default();
        loop {
            let asked = async {
                self.leases.holder().await?;
                self.engine.query_held(self, query()).await
            };
            let (answer, at) = match Box::pin(asked).await {
                Err(failure) if failure.code() == Code::HolderExpired => {
                    retries.after(&self.engine, failure).await?;
                    continue;
                }
                outcome => outcome?,
            };
            // Notices that have overtaken the answer are applied again, on top of it.
            let (cursor, recent) = (self.cursor(), self.leases.recent.borrow());
            if (at.holder, at.term) == (cursor.holder, cursor.term)
                && let Some(first) = recent.len().checked_sub((cursor.number - at.number) as usize)
            {
                let cache = &mut *self.cache.borrow_mut();
                cache.make_room();
                put(cache, answer)?;
                recent.range(first..).for_each(|notice| cache.apply(notice));
                if let Some(found) = find(cache) {
                    return Ok(found);
                }
            }
        }
    }

    /// An inode with its first extents. An open file learns of it too.
    pub(super) async fn describe(&self, inode: InodeId) -> crate::Result<FileMap> {
        let put = |cache: &mut Cache, answer: Result<_, _>| answer.map(|map| cache.put(&map));
        let map = self.cached(|cache| cache.get(inode), || Describe { inode, name: None }, put);
        let map = map.await.map_err(super::attributes::stale_if_missing)?;
        self.open.get(inode).iter().for_each(|open| open.learn(&map));
        Ok(map)
    }
}

//! The entry point of the API by inode, and its life from start to close.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use async_lock::{Semaphore, SemaphoreGuard};
use flashweave_proto::{FileMap, InodeId};

use crate::data::Budget;
use crate::data::write::ChangeLog;
use crate::engine::Engine;
use crate::error::Result;
use crate::meta::MetaClient;
use crate::vfs::state::{
    Cache, Coherence, Delegations, EarlyChanges, Numbers, Observer, OpenInodes,
};

/// The inode of the default tenant's root directory. [`Vfs::root`] gives any tenant's.
pub const ROOT: u64 = InodeId::ROOT.value;

/// Whether an inode is the root directory of a tenant, or of another fileset.
pub fn is_root(inode: u64) -> bool {
    InodeId::from(inode).is_root()
}

/// Whether an inode is in a snapshot, or is `.snapshots` itself.
pub fn is_read_only(inode: u64) -> bool {
    InodeId::from(inode).is_read_only()
}

/// The most data that reads have asked for and not yet handed over.
const READING_BYTES: usize = 32 << 20;
/// The most waits for locks at once. Each takes up one of the calls that a connection may have in
/// progress, and renewals need some of those.
const LOCK_WAITS: usize = 512;

/// One client of the cluster, by inode.
pub struct Vfs {
    engine: Rc<Engine>,
    coherence: Rc<Coherence>,
    numbers: RefCell<Numbers>,
    reading: Rc<Budget>,
    lock_waits: Semaphore,
}

impl Vfs {
    /// Starts on an engine that has no other `Vfs`, and caches about `cache_bytes` of metadata.
    pub fn new(engine: &Rc<Engine>, cache_bytes: usize) -> Rc<Self> {
        Rc::new(Self {
            engine: engine.clone(),
            coherence: Coherence::start(engine.data(), cache_bytes),
            numbers: RefCell::default(),
            reading: Budget::new(READING_BYTES),
            lock_waits: Semaphore::new(LOCK_WAITS),
        })
    }

    /// Commits all that is written, and gives back the leases and locks. Nothing may use it afterwards.
    pub async fn close(&self) -> Result<()> {
        let early = self.sync_early_changes().await;
        let synced = early.and(self.open_inodes().sync_all().await.map_err(Into::into));
        self.coherence.close().await;
        self.engine.close().await;
        synced
    }

    /// The inode of the tenant's root directory.
    pub fn root(&self) -> u64 {
        InodeId::root_of(self.meta().tenant()).value
    }

    /// Sets who is told of changes.
    pub fn observe(&self, observer: Rc<dyn Observer>) {
        self.coherence.announcer().set(Some(observer));
    }

    /// For how much longer what calls have returned may be kept.
    pub fn lease_left(&self) -> Duration {
        self.coherence.leases().time_left()
    }

    /// How long ago the metadata nodes last answered. They do about once a second.
    pub fn silence(&self) -> Duration {
        self.coherence.leases().silence()
    }

    /// Stops `close` and `rename` from waiting for new files' commits. A file that was closed and not synced
    /// may then be lost if this client dies within a moment.
    pub fn write_behind(&self) {
        self.delegations().write_behind();
    }

    /// Commits the changes that have been shown early, and fails if any of them has been lost.
    pub async fn sync_early_changes(&self) -> Result<()> {
        Ok(self.early().sync().await?)
    }

    /// Waits for a time.
    pub fn sleep(&self, duration: Duration) -> impl Future<Output = ()> + use<> {
        self.engine.handle().sleep(duration)
    }

    /// Starts a task on the client's thread.
    pub fn detach(&self, task: impl Future<Output = ()> + 'static) {
        self.engine.handle().detach(task);
    }

    pub(super) fn engine(&self) -> &Engine {
        &self.engine
    }

    pub(super) fn meta(&self) -> &MetaClient {
        self.engine.meta()
    }

    pub(super) fn coherence(&self) -> &Coherence {
        &self.coherence
    }

    pub(super) fn cache(&self) -> &RefCell<Cache> {
        self.coherence.cache()
    }

    pub(super) fn open_inodes(&self) -> &Rc<OpenInodes> {
        self.coherence.open()
    }

    pub(super) fn delegations(&self) -> &Rc<Delegations> {
        self.coherence.delegations()
    }

    pub(super) fn log(&self) -> &ChangeLog {
        self.engine.data().log()
    }

    pub(super) fn early(&self) -> &Rc<EarlyChanges> {
        self.coherence.early()
    }

    pub(super) fn reading_budget(&self) -> &Rc<Budget> {
        &self.reading
    }

    pub(super) async fn turn_to_wait_for_lock(&self) -> SemaphoreGuard<'_> {
        self.lock_waits.acquire().await
    }

    pub(super) fn describe(&self, inode: InodeId) -> impl Future<Output = Result<FileMap>> {
        self.coherence.describe(inode)
    }

    pub(super) fn id(&self, inode: u64) -> InodeId {
        self.numbers.borrow().id(inode)
    }

    pub(super) fn number(&self, id: InodeId) -> u64 {
        self.numbers.borrow_mut().number(id)
    }
}

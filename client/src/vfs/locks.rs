//! Locks that every client sees. Taking one brings the cache up to date, and giving one up commits.

use std::ops::Range;
use std::time::Duration;

use flashweave_proto::{Code, Failure, HolderId, LockMode, SetLock, TestLock};
use futures_lite::future::yield_now;

use super::Handle;
use crate::Result;
use crate::engine::Retries;

const LEASE_PAUSE: Duration = Duration::from_millis(50);

/// Who has a lock, among one client's users. The two kinds do not see each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LockOwner {
    /// Of `flock`'s locks.
    Flock(u64),
    /// Of `fcntl`'s.
    Posix(u64),
}

/// A lock on a range of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lock {
    /// Whose it is.
    pub owner: LockOwner,
    /// It excludes all others, not only those that are exclusive.
    pub exclusive: bool,
    /// The bytes.
    pub range: Range<u64>,
    /// The process that has it. Zero for another client's.
    pub pid: u32,
}

impl Lock {
    /// Every byte that a file can have.
    pub const WHOLE_FILE: Range<u64> = 0..1 << 63;

    fn to_wire(&self, holder: HolderId) -> flashweave_proto::Lock {
        let (LockOwner::Flock(owner) | LockOwner::Posix(owner)) = self.owner;
        flashweave_proto::Lock {
            holder,
            owner,
            flock: matches!(self.owner, LockOwner::Flock(_)),
            mode: if self.exclusive { LockMode::Sole } else { LockMode::Shared }.into(),
            start: self.range.start,
            end: self.range.end,
            pid: self.pid,
        }
    }
}

impl Handle {
    /// Takes a lock, in place of what its owner has in that range, unless another is in the way.
    ///
    /// A file in a snapshot has no writer to exclude, so everybody gets any lock on it.
    pub async fn try_lock(&self, lock: &Lock) -> Result<bool> {
        let (open, mut retries) = (&self.open, Retries::default());
        if open.inode.is_read_only() {
            return Ok(true);
        }
        let count = |more| {
            let mut owners = open.lock_owners.borrow_mut();
            let count = owners.remove(&lock.owner).unwrap_or(0).saturating_add_signed(more);
            owners.extend((count > 0).then_some((lock.owner, count)));
        };
        // It may take the place of an exclusive lock.
        if !lock.exclusive && self.has_locks(lock.owner) {
            open.file().sync().await?;
        }
        loop {
            // Counted first: if this call is cancelled, the lock may be taken all the same.
            count(1);
            let set = async {
                let holder = open.vfs.holder_for(open.inode).await?;
                let set = SetLock { inode: open.inode, lock: lock.to_wire(holder) };
                open.vfs.engine.change(set).await?;
                // The reply may be one that was remembered from before the holder ended.
                let is_alive = async || open.vfs.holder_for(open.inode).await == Ok(holder);
                while open.vfs.lease_left().is_zero() && is_alive().await {
                    open.vfs.sleep(LEASE_PAUSE).await;
                }
                if is_alive().await { Ok(holder) } else { Err(Failure::from(Code::HolderExpired)) }
            };
            match set.await {
                Ok(holder) => {
                    count(1);
                    open.working_file()?.locked_by.set(Some(holder));
                    open.vfs.describe(open.inode).await?;
                    return Ok(true);
                }
                Err(failure) if failure.code() == Code::WouldBlock => {
                    count(-1);
                    return Ok(false);
                }
                Err(failure) if failure.code() == Code::HolderExpired => {
                    count(-1);
                    retries.after(&open.vfs.engine, failure).await?;
                }
                Err(failure) => return Err(failure.into()),
            }
        }
    }

    /// The first lock that is in the way of this one.
    pub async fn conflict(&self, lock: &Lock) -> Result<Option<Lock>> {
        self.test(lock, false).await
    }

    /// Waits until no lock is in the way of this one. Another may be by the time it is tried.
    pub async fn wait_for(&self, lock: &Lock) -> Result<()> {
        loop {
            let turn = self.open.vfs.lock_waits.acquire().await;
            if self.test(lock, true).await?.is_none() {
                return Ok(());
            }
            drop(turn);
            yield_now().await;
        }
    }

    async fn test(&self, lock: &Lock, wait: bool) -> Result<Option<Lock>> {
        let (vfs, inode) = (&self.open.vfs, self.open.inode);
        let holder = vfs.holder_for(inode).await?;
        let found = vfs.engine.query(TestLock { inode, lock: lock.to_wire(holder), wait }).await?;
        Ok(found.locks.first().map(|found| Lock {
            owner: if found.flock { LockOwner::Flock } else { LockOwner::Posix }(found.owner),
            exclusive: found.mode() == LockMode::Sole,
            range: found.start..found.end,
            pid: if found.holder == holder { found.pid } else { 0 },
        }))
    }

    /// Whether an owner may have locks on this file, through any handle.
    pub fn has_locks(&self, owner: LockOwner) -> bool {
        self.open.lock_owners.borrow().contains_key(&owner)
    }

    /// Commits what is written, and then gives up an owner's locks in a range, even if that failed.
    ///
    /// If it is cancelled, the locks may stay until it is called again, or the client ends.
    pub async fn unlock(&self, owner: LockOwner, range: Range<u64>) -> Result<()> {
        let open = &self.open;
        if !self.has_locks(owner) {
            return Ok(());
        }
        let synced = open.file().sync().await;
        let (is_all, attempts) =
            (range == Lock::WHOLE_FILE, open.lock_owners.borrow().get(&owner).copied());
        let lock = Lock { owner, exclusive: false, range, pid: 0 };
        let mut lock = lock.to_wire(open.vfs.holder_for(open.inode).await?);
        lock.set_mode(LockMode::Unlocked);
        open.vfs.engine.change(SetLock { inode: open.inode, lock }).await?;
        let owners = &mut *open.lock_owners.borrow_mut();
        if is_all && owners.get(&owner).copied() == attempts {
            owners.remove(&owner);
        }
        if owners.is_empty() {
            open.file().locked_by.set(None);
        }
        Ok(synced?)
    }
}

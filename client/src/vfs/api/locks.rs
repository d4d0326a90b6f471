//! Locks that every client sees. Taking one brings the cache up to date, and giving one up commits.

use std::ops::Range;
use std::rc::{Rc, Weak};
use std::time::Duration;

use flashweave_proto::{CacheClientId, Code, Failure, LockMode, SetLock, TestLock};
use futures_lite::future::yield_now;

use super::handle::Handle;
use super::vfs::Vfs;
use crate::error::Result;
use crate::meta::Retries;
use crate::vfs::state::{LockOwner, OpenInode};

const LEASE_PAUSE: Duration = Duration::from_millis(50);
const UNLOCK_SIGN: Range<u64> = flashweave_proto::Lock::UNLOCK_SIGN;
/// For how long the sign is shown, if no unlock follows.
const UNLOCK_SIGN_LIFETIME: Duration = Duration::from_secs(1);
/// The longest wait for a sign to go. An owner may keep showing it, or may have died.
const UNLOCK_PATIENCE: Duration = Duration::from_secs(2);

/// A lock on a range of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lock {
    /// Whose it is.
    pub owner: LockOwner,
    /// Whether it excludes shared locks too.
    pub exclusive: bool,
    /// The bytes.
    pub range: Range<u64>,
    /// The process that has it. Zero for another client's.
    pub pid: u32,
}

impl Lock {
    /// Every byte that a file can have.
    pub const WHOLE_FILE: Range<u64> = 0..1 << 63;

    fn to_wire(&self, cache_client: CacheClientId) -> flashweave_proto::Lock {
        let (LockOwner::Flock(owner) | LockOwner::Posix(owner)) = self.owner;
        flashweave_proto::Lock {
            cache_client,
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
        let (vfs, open, mut retries) = (self.vfs(), self.open_inode(), Retries::default());
        if open.id().is_read_only() {
            return Ok(true);
        }
        let count = |more| open.lock_holders().add_attempts(lock.owner, more);
        // A shared lock may replace the owner's exclusive one, so what was written under that is committed.
        if !lock.exclusive && self.has_locks(lock.owner) {
            open.file().sync().await?;
        }
        loop {
            // Counted first: if this call is cancelled, the lock may be taken all the same.
            count(1);
            let set = async {
                let cache_client = vfs.coherence().cache_client_for(open.id()).await?;
                let set =
                    SetLock { inode: open.id(), lock: lock.to_wire(cache_client), overtakes: None };
                vfs.meta().change(set).await?;
                // The reply may be one that was remembered from before the cache client ended.
                let is_alive =
                    async || vfs.coherence().cache_client_for(open.id()).await == Ok(cache_client);
                while vfs.lease_left().is_zero() && is_alive().await {
                    vfs.sleep(LEASE_PAUSE).await;
                }
                if is_alive().await {
                    Ok(cache_client)
                } else {
                    Err(Failure::from(Code::CacheClientExpired))
                }
            };
            match set.await {
                Ok(cache_client) => {
                    count(1);
                    open.working_file()?.set_locked_by(Some(cache_client));
                    vfs.describe(open.id()).await?;
                    return Ok(true);
                }
                Err(failure) if failure.code() == Code::WouldBlock => {
                    count(-1);
                    return Ok(false);
                }
                Err(failure) if failure.code() == Code::CacheClientExpired => {
                    count(-1);
                    retries.after(vfs.meta().quorum(), failure).await?;
                }
                Err(failure) => return Err(failure.into()),
            }
        }
    }

    /// The first lock that is in the way of this one, once the unlocks that are
    /// [announced](Self::announce_unlock) have been made.
    pub async fn conflict(&self, lock: &Lock) -> Result<Option<Lock>> {
        let sign = Lock { exclusive: true, range: UNLOCK_SIGN, ..lock.clone() };
        if self.test(lock).await?.is_none() {
            return Ok(None);
        }
        let handle = self.vfs().meta().handle();
        handle.timeout(UNLOCK_PATIENCE, self.wait_for(&sign)).await.transpose()?;
        self.test(lock).await
    }

    /// Tells every client that an owner may give up all its locks within a second. Whoever finds
    /// one of them in the way waits to see if it does.
    pub async fn announce_unlock(&self, owner: LockOwner) -> Result<()> {
        let (vfs, open) = (self.vfs(), self.open_inode());
        let now = || vfs.meta().handle().now();
        let mut announced = open.lock_holders().announced_unlocks().await;
        if !self.has_locks(owner) {
            return Ok(());
        }
        if announced.insert(owner, now() + UNLOCK_SIGN_LIFETIME).is_none() {
            vfs.detach(withdraw_announcement(vfs.clone(), Rc::downgrade(open), owner));
            set_lock(vfs, open, owner, UNLOCK_SIGN, LockMode::Shared).await?;
            announced.insert(owner, now() + UNLOCK_SIGN_LIFETIME);
        }
        Ok(())
    }

    /// Waits for a lock's turn, behind those that have waited for longer. The lock is then kept free
    /// for a second, in which [`Handle::try_lock`] is likely to get it.
    pub async fn wait_for(&self, lock: &Lock) -> Result<()> {
        let mut place = Place { vfs: self.vfs(), test: None };
        loop {
            let turn = self.vfs().turn_to_wait_for_lock().await;
            let test = TestLock { wait: true, ..self.question(lock).await? };
            place.test = Some(test);
            if self.vfs().meta().query(test).await?.locks.is_empty() {
                place.test = None;
                return Ok(());
            }
            drop(turn);
            yield_now().await;
        }
    }

    async fn question(&self, lock: &Lock) -> Result<TestLock> {
        let inode = self.open_inode().id();
        let cache_client = self.vfs().coherence().cache_client_for(inode).await?;
        Ok(TestLock { inode, lock: lock.to_wire(cache_client), ..TestLock::default() })
    }

    async fn test(&self, lock: &Lock) -> Result<Option<Lock>> {
        let test = self.question(lock).await?;
        let found = self.vfs().meta().query(test).await?;
        Ok(found.locks.first().map(|found| Lock {
            owner: if found.flock { LockOwner::Flock } else { LockOwner::Posix }(found.owner),
            exclusive: found.mode() == LockMode::Sole,
            range: found.start..found.end,
            pid: if found.cache_client == test.lock.cache_client { found.pid } else { 0 },
        }))
    }

    /// Whether an owner may have locks on this file, through any handle.
    pub fn has_locks(&self, owner: LockOwner) -> bool {
        self.open_inode().lock_holders().attempts(owner).is_some()
    }

    /// Commits what is written, and then gives up an owner's locks in a range, even if that failed.
    ///
    /// If it is cancelled, the locks may stay until it is called again, or the client ends.
    pub async fn unlock(&self, owner: LockOwner, range: Range<u64>) -> Result<()> {
        let (vfs, open) = (self.vfs(), self.open_inode());
        if !self.has_locks(owner) {
            return Ok(());
        }
        let synced = open.file().sync().await;
        let (is_all, attempts) = (range == Lock::WHOLE_FILE, open.lock_holders().attempts(owner));
        let mut announced = open.lock_holders().announced_unlocks().await;
        let range = if is_all { 0..UNLOCK_SIGN.end } else { range };
        set_lock(vfs, open, owner, range, LockMode::Unlocked).await?;
        if is_all {
            announced.remove(&owner);
            open.lock_holders().forget(owner, attempts);
        }
        if open.lock_holders().is_empty() {
            open.file().set_locked_by(None);
        }
        Ok(synced?)
    }
}

/// A place in the leader's queue for a lock. It is given up if its wait is cancelled or fails.
struct Place<'a> {
    vfs: &'a Rc<Vfs>,
    test: Option<TestLock>,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let Some(test) = self.test else { return };
        let (vfs, test) =
            (self.vfs.clone(), TestLock { wait: false, gives_up: Some(true), ..test });
        // If this fails, the place runs out by itself.
        self.vfs.detach(async move { drop(vfs.meta().query(test).await) });
    }
}

/// Makes a change that no other lock can be in the way of.
async fn set_lock(
    vfs: &Vfs,
    open: &OpenInode,
    owner: LockOwner,
    range: Range<u64>,
    mode: LockMode,
) -> Result<()> {
    let lock = Lock { owner, exclusive: false, range, pid: 0 };
    let mut lock = lock.to_wire(vfs.coherence().cache_client_for(open.id()).await?);
    lock.set_mode(mode);
    vfs.meta().change(SetLock { inode: open.id(), lock, overtakes: None }).await?;
    Ok(())
}

async fn withdraw_announcement(vfs: Rc<Vfs>, open: Weak<OpenInode>, owner: LockOwner) {
    loop {
        vfs.sleep(UNLOCK_SIGN_LIFETIME / 4).await;
        let Some(open) = open.upgrade() else { return };
        let mut announced = open.lock_holders().announced_unlocks().await;
        let Some(&until) = announced.get(&owner) else { return };
        if until <= vfs.meta().handle().now() {
            announced.remove(&owner);
            // If this fails, the sign goes with the owner's locks.
            return drop(set_lock(&vfs, &open, owner, UNLOCK_SIGN, LockMode::Unlocked).await);
        }
    }
}

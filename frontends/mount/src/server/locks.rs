//! `flock` and `fcntl`.

use std::sync::atomic::Ordering::SeqCst;

use flashweave_client::vfs::{Lock, LockOwner};
use fuser::Errno;

use super::files::OpenFile;
use super::{Caller, Server};
use crate::convert::Result;

pub(crate) struct LockRequest {
    pub(crate) handle: u64,
    pub(crate) owner: LockOwner,
    /// `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    pub(crate) kind: i32,
    pub(crate) first: u64,
    pub(crate) last: u64,
    pub(crate) pid: u32,
}

impl LockRequest {
    fn lock(&self) -> Lock {
        let range = self.first..self.last.saturating_add(1).min(Lock::WHOLE_FILE.end);
        Lock { owner: self.owner, exclusive: self.kind == libc::F_WRLCK, range, pid: self.pid }
    }
}

impl Server {
    pub(crate) async fn test_lock(&self, request: LockRequest) -> Result<Option<Lock>> {
        let file = self.file(request.handle)?;
        drop(file.inode.releasing.acquire().await);
        Ok(file.handle.conflict(&request.lock()).await?)
    }

    pub(crate) async fn set_lock(
        &self,
        caller: Caller,
        request: LockRequest,
        wait: bool,
    ) -> Result<()> {
        let (file, lock) = (self.file(request.handle)?, request.lock());
        if !lock.exclusive && file.handle.has_locks(lock.owner) {
            self.write_back(file.inode.number).await;
        }
        if request.kind == libc::F_UNLCK {
            return Ok(file.handle.unlock(lock.owner, lock.range).await?);
        }
        file.inode.users.has_locked.store(true, SeqCst);
        file.inode.lockers.borrow_mut().insert((request.handle, lock.owner));
        drop(file.inode.releasing.acquire().await);
        while !file.handle.try_lock(&lock).await? {
            // As on Linux, or two who share a lock and both want it alone would wait for ever.
            if let LockOwner::Flock(_) = lock.owner {
                file.handle.unlock(lock.owner, Lock::WHOLE_FILE).await?;
            }
            if !wait {
                return Err(Errno::EAGAIN.into());
            }
            self.interruptibly(caller, async { Ok(file.handle.wait_for(&lock).await?) }).await?;
        }
        // Another of its threads may have closed a descriptor meanwhile.
        file.inode.lockers.borrow_mut().insert((request.handle, lock.owner));
        self.kernel.validate_pages(file.inode.number, file.handle.version()).await;
        Ok(())
    }

    pub(super) async fn unlock_all(&self, file: &OpenFile, owner: LockOwner) -> Result<()> {
        if file.handle.has_locks(owner) {
            self.write_back(file.inode.number).await;
        }
        let unlocked = file.handle.unlock(owner, Lock::WHOLE_FILE).await;
        if !file.handle.has_locks(owner) {
            file.inode.lockers.borrow_mut().retain(|(_, locker)| *locker != owner);
        }
        Ok(unlocked?)
    }

    /// Gives up the locks that belong to the handle itself: `flock`'s, and `F_OFD_SETLK`'s.
    pub(super) async fn release_locks(&self, file: &OpenFile, handle: u64) {
        let lockers = file.inode.lockers.borrow().clone();
        let owners = lockers.into_iter().filter(|(through, _)| *through == handle);
        let mut turn = None;
        for (_, owner) in owners {
            if turn.is_none() {
                turn = Some(file.inode.releasing.acquire().await);
            }
            // Only with a time-out can the cluster's silence fail this.
            while self.unlock_all(file, owner).await.is_err() && file.handle.has_locks(owner) {
                self.vfs.sleep(std::time::Duration::from_secs(1)).await;
            }
        }
    }
}

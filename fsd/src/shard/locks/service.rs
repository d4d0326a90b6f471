//! The calls that take, test and wait for locks.

use std::rc::Rc;

use flashweave_proto::limits::PIN_LEVEL;
use flashweave_proto::{Code, Failure, Locks, Origin, Reply, SetLock, TestLock};
use flashweave_raft_meta::{Group, View};
use flashweave_reactor::Handle;

use crate::group::handles::GroupHandles;
use crate::group::log::change;
use crate::shard::cache_clients::leases::LONG_POLL;
use crate::shard::locks::waiters::{Standing, Waiters};

/// Answers the calls about locks, and keeps no state of its own.
pub(crate) struct LockService {
    handle: Handle,
    shard: Rc<Group>,
    waiters: Rc<Waiters>,
}

impl LockService {
    pub(crate) fn new(handles: &GroupHandles, waiters: &Rc<Waiters>) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            shard: handles.group.clone(),
            waiters: waiters.clone(),
        }
    }

    /// Takes, changes or gives up a lock, unless that would overtake a waiter.
    ///
    /// A refusal goes through the log too. Otherwise another copy of the call could still take the lock.
    pub(crate) async fn set(&self, origin: Option<Origin>, set: SetLock) -> Result<Reply, Failure> {
        let SetLock { inode, lock, .. } = set;
        // A lock that is held now may be free by the time this is applied, and then is a waiter's.
        let overtakes = self.shard.level() >= PIN_LEVEL
            && self.waiters.has_any(inode)
            && self.waiters.obstacle(&self.current_view()?, inode, &lock)?.is_some();
        let set = SetLock { overtakes: overtakes.then_some(true), ..set };
        let reply = change(&self.shard, origin, set).await?;
        if self.waiters.has_any(inode) {
            let (now, view) = (self.handle.now(), self.shard.view()?);
            match &reply {
                Reply::Failure(failure) if failure.code() == Code::WouldBlock => {
                    self.waiters.step_back(now, &view, inode, &lock)?
                }
                _ => self.waiters.leave(now, &view, inode, &lock)?,
            }
        }
        Ok(reply)
    }

    /// The lock that stands in the way of another, if any. A call may first wait a while for its turn.
    pub(crate) async fn test(&self, test: TestLock) -> Result<Locks, Failure> {
        let TestLock { inode, lock, .. } = test;
        if test.gives_up() {
            self.waiters.leave(self.handle.now(), &self.shard.view()?, inode, &lock)?;
            return Ok(Locks::default());
        }
        if test.wait {
            let standing =
                self.waiters.join(self.handle.now(), &self.current_view()?, inode, lock)?;
            match standing {
                Standing::Called => {}
                Standing::Waiting(called) => _ = self.handle.timeout(LONG_POLL, called).await,
                Standing::TurnedAway => self.handle.sleep(LONG_POLL).await,
            }
            // What a waiter is told is only a hint to try, so it needs no round of Raft.
            self.shard.check_leading().await?;
        } else {
            drop(self.shard.read().await?);
        }
        let view = self.current_view()?;
        view.check_serves(inode.fileset())?;
        Ok(Locks { locks: Vec::from_iter(self.waiters.obstacle(&view, inode, &lock)?) })
    }

    /// Passes on the turns of waiters that have gone silent.
    pub(crate) fn expire(&self) -> Result<(), Failure> {
        self.current_view().map(drop)
    }

    /// The records, once no silent waiter is in anybody's way.
    fn current_view(&self) -> Result<View, Failure> {
        let view = self.shard.view()?;
        self.waiters.expire(self.handle.now(), &view)?;
        Ok(view)
    }
}

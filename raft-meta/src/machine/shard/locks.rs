//! Cache clients, and their locks. A lock lives until it is given up, or its cache client ends.

use flashweave_proto::limits::{MAX_LOCKS, PIN_LEVEL};
use flashweave_proto::{
    CacheClient, CacheClientId, Code, Done, InodeId, Lock, LockMode, Locks, SessionId, SetLock,
};

use super::inodes;
use crate::error::refuse;
use crate::machine::next;
use crate::store::keys::{self, Sequence};
use crate::store::{Change, Records};
use crate::{Error, Fault, View};

pub(super) fn open_cache_client(
    change: &mut Change<'_>,
    session: Option<SessionId>,
) -> Result<CacheClientId, Fault> {
    // Store the count of inodes now, since a mount will ask for it.
    inodes::count(change, 0)?;
    let id = next(change, Sequence::CacheClient)?;
    change.put(
        &keys::cache_client(id),
        &CacheClient { session: session.ok_or(Code::SessionExpired)?, owner: change.owner },
    )?;
    Ok(id)
}

pub(super) fn end_cache_client(
    change: &mut Change<'_>,
    cache_client: CacheClientId,
) -> Result<(), Error> {
    for record in change.scan(keys::files_locked(cache_client).all(), usize::MAX)? {
        let inode = record.key.number(1).into();
        let mut locks = locks_on(change, inode)?;
        locks.retain(|lock| lock.cache_client != cache_client);
        store(change, inode, cache_client, locks)?;
    }
    super::delegation::end_all(change, cache_client)?;
    change.delete(&keys::cache_client(cache_client))
}

/// Refuses a change that was made under a cache client's locks, if that client has ended.
pub(super) fn check_cache_client(
    change: &Change<'_>,
    cache_client: Option<CacheClientId>,
) -> Result<(), Fault> {
    if let Some(cache_client) = cache_client {
        change.get(&keys::cache_client(cache_client))?.ok_or(Code::CacheClientExpired)?;
    }
    Ok(())
}

pub(super) fn set(change: &mut Change<'_>, set: SetLock) -> Result<(), Fault> {
    let SetLock { inode, lock, .. } = set;
    check_cache_client(change, Some(lock.cache_client))?;
    if lock.start >= lock.end {
        return refuse(Code::Invalid, "a lock covers at least one byte");
    }
    let held = locks_on(change, inode)?;
    if set.overtakes() && change.level >= PIN_LEVEL || held.iter().any(|it| it.excludes(&lock)) {
        return Err(Code::WouldBlock.into());
    }
    let (before, after) = (held.len(), with(held, lock));
    if after.len() > MAX_LOCKS.max(before) {
        return refuse(Code::TooManyLocks, format!("a file has at most {MAX_LOCKS} locks"));
    }
    Ok(store(change, inode, lock.cache_client, after)?)
}

/// A file's locks after `new` has replaced what its owner had in its range, and has merged with its
/// neighbours of the same mode.
fn with(held: Vec<Lock>, mut new: Lock) -> Vec<Lock> {
    let (start, end) = (new.start, new.end);
    let mut locks = Vec::with_capacity(held.len() + 2);
    for old in held {
        if !old.has_owner_of(&new) || old.end < start || end < old.start {
            locks.push(old);
        } else if old.mode == new.mode {
            (new.start, new.end) = (new.start.min(old.start), new.end.max(old.end));
        } else {
            let rests = [Lock { end: start, ..old }, Lock { start: end, ..old }];
            locks.extend(rests.into_iter().filter(|rest| rest.start < rest.end));
        }
    }
    locks.extend(Some(new).filter(|new| new.mode() != LockMode::Unlocked));
    locks
}

fn locks_on(records: &impl Records, inode: InodeId) -> Result<Vec<Lock>, Error> {
    Ok(records.get(&keys::locks_on(inode))?.unwrap_or_default().locks)
}

/// Stores a file's locks, of which only those of `cache_client` have changed.
fn store(
    change: &mut Change<'_>,
    inode: InodeId,
    cache_client: CacheClientId,
    locks: Vec<Lock>,
) -> Result<(), Error> {
    let has_any = locks.iter().any(|lock| lock.cache_client == cache_client);
    change.set(&keys::file_locked(cache_client, inode), has_any.then_some(&Done {}))?;
    change.set(&keys::locks_on(inode), Some(&Locks { locks }).filter(|it| !it.locks.is_empty()))
}

impl View {
    /// The cache clients that have not ended.
    pub fn cache_clients(&self) -> Result<Vec<(CacheClientId, CacheClient)>, Error> {
        self.iter(keys::cache_clients().all())?
            .map(|record| record.map(|record| (record.key.number(0).into(), record.value)))
            .collect()
    }

    /// The cache clients that began after this one, and have not ended.
    pub fn cache_clients_after(&self, after: CacheClientId) -> Result<Vec<CacheClientId>, Error> {
        self.numbers_after(keys::cache_clients(), after.value)
    }

    /// The files that have locks.
    pub fn locked_files(&self) -> Result<impl Iterator<Item = Result<InodeId, Error>>, Error> {
        Ok(self.iter(keys::locks().all())?.map(|record| Ok(record?.key.number(0).into())))
    }

    /// A cache client, unless it has ended.
    pub fn cache_client(&self, id: CacheClientId) -> Result<Option<CacheClient>, Error> {
        self.get(&keys::cache_client(id))
    }

    /// The locks on a file.
    pub fn locks_on(&self, inode: InodeId) -> Result<Vec<Lock>, Error> {
        locks_on(self, inode)
    }
}

#[cfg(test)]
mod tests {
    use flashweave_proto::{Lock, LockMode};

    use super::with;

    #[test]
    fn an_owners_locks_are_the_fewest_that_give_each_byte_its_last_mode() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut locks, mut model) = (Vec::new(), [[LockMode::Unlocked as i32; 24]; 2]);
        for _ in 0..5000 {
            let (owner, mode, start) = (random.u64(0..2), random.i32(0..3), random.u64(0..24));
            let end = random.u64(start + 1..=24);
            locks = with(locks, Lock { owner, mode, start, end, ..Lock::default() });
            model[owner as usize][start as usize..end as usize].fill(mode);
            let mut bytes = [[0; 24]; 2];
            for lock in &locks {
                bytes[lock.owner as usize][lock.start as usize..lock.end as usize].fill(lock.mode);
            }
            assert_eq!(bytes, model);
            let runs = model.iter().flat_map(|modes| modes.chunk_by(|a, b| a == b));
            assert_eq!(locks.len(), runs.filter(|run| run[0] != 0).count());
        }
    }
}

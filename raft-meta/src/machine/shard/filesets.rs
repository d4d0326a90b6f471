//! Each tenant's root, and what keeps one tenant from using what another has opened.
//!
//! `fsd` refuses other tenants' inodes by their numbers. Writers and cache clients are checked here, since
//! a number that means nothing when a request arrives may be another's by the time it is applied.

use flashweave_proto::{Account, Code, Command, InodeId, SetFileset, TenantId};

use super::{accounts, inodes, snapshots, tree};
use crate::error::refuse;
use crate::machine::may_use;
use crate::store::{Change, Records, keys};
use crate::{Error, Fault};

pub(super) fn set(change: &mut Change<'_>, set: SetFileset) -> Result<(), Error> {
    let account = accounts::open(change, set.tenant)?;
    let root = InodeId::root_of(set.tenant);
    if !set.rootless() && change.get(&keys::inode(root))?.is_none() {
        inodes::count(change, 1)?;
        tree::make_root(change, root, set.root_layout)?;
    }
    change.put(&keys::account(set.tenant), &Account { quota: set.quota, ..account })
}

pub(super) fn close(change: &mut Change<'_>, tenant: TenantId) -> Result<(), Fault> {
    let Some(account) = change.get(&keys::account(tenant))? else { return Ok(()) };
    if account.files + account.units > 0 || tenant == TenantId::DEFAULT {
        return refuse(Code::NotEmpty, "the tenant still has files or space");
    }
    snapshots::forget(change, tenant.into())?;
    if let Some(root) = change.get(&keys::inode(InodeId::root_of(tenant)))? {
        inodes::destroy(change, &root)?;
    }
    Ok(change.delete(&keys::account(tenant))?)
}

/// Refuses a client's command that names another's writer or cache client, as if that had ended.
pub(super) fn check_owner(change: &Change<'_>, command: &Command) -> Result<(), Fault> {
    let (writer, cache_clients) = match command {
        Command::Commit(commit) => {
            (commit.writer, commit.files.iter().filter_map(|it| it.locked_by).collect())
        }
        Command::Batch(batch) => {
            (batch.writer, batch.file_changes().filter_map(|it| it.locked_by).collect())
        }
        Command::EndWriter(end) => (Some(end.writer), Vec::new()),
        Command::PlaceSegment(place) => (Some(place.writer), Vec::new()),
        Command::Seal(seal) => (Some(seal.writer), Vec::new()),
        Command::Rewrite(rewrite) => (Some(rewrite.writer), Vec::new()),
        Command::Truncate(truncate) => (None, Vec::from_iter(truncate.locked_by)),
        Command::Allocate(allocate) => (None, Vec::from_iter(allocate.locked_by)),
        Command::CloneRange(clone) => (None, Vec::from_iter(clone.locked_by)),
        Command::EndCacheClient(end) => (None, vec![end.cache_client]),
        Command::SetLock(set) => (None, vec![set.lock.cache_client]),
        _ => return Ok(()),
    };
    let writer = writer.map(|id| change.get(&keys::writer(id))).transpose()?.flatten();
    if writer.is_some_and(|it| !may_use(change.owner, it.owner)) {
        return Err(Code::LeaseLost.into());
    }
    for id in cache_clients {
        if change.get(&keys::cache_client(id))?.is_some_and(|it| !may_use(change.owner, it.owner)) {
            return Err(Code::CacheClientExpired.into());
        }
    }
    Ok(())
}

//! Directories that are delegated to a cache client, and the numbers of the files that it shows there
//! before their commit.
//!
//! Everyone else is refused a delegated directory's names and attributes, until the delegation has ended.

use flashweave_proto::limits::{PIN_LEVEL, RESERVED_INODES};
use flashweave_proto::{
    Amount, CacheClientId, Code, Counter, Delegate, Delegation, EndDelegation, Failure, FileKind,
    FilesetId, Inode, InodeId, Terms,
};

use super::{presence, reserves};
use crate::error::refuse;
use crate::machine::may_use;
use crate::store::keys::{self, Sequence};
use crate::store::{Change, Record, Records};
use crate::{Error, Fault, View};

/// Refuses a delegated directory's names to all but its delegate.
pub(super) fn check_open(records: &impl Records, directory: InodeId) -> Result<(), Fault> {
    match records.get(&keys::delegation(directory))? {
        Some(delegation) if Some(delegation.session) != records.reader() => {
            Err(Failure { onward: Some(directory.into()), ..Code::Delegated.into() }.into())
        }
        _ => Ok(()),
    }
}

/// Refuses a delegated directory's attributes to all but its delegate, whose changes alter its times,
/// and depend on its layout and its group.
pub(super) fn check_attributes(records: &impl Records, inode: &Inode) -> Result<(), Fault> {
    if inode.kind() == FileKind::Directory && records.feature_level()? >= PIN_LEVEL {
        check_open(records, inode.id)?;
    }
    Ok(())
}

pub(super) fn grant(change: &mut Change<'_>, ask: Delegate) -> Result<Terms, Fault> {
    let Delegate { cache_client, directory, with_bytes } = ask;
    let delegation = to_sender(change, cache_client)?.ok_or(Code::CacheClientExpired)?;
    let inode = change.get(&keys::inode(directory))?.ok_or(Code::NotFound)?;
    if inode.kind() != FileKind::Directory || directory.is_read_only() {
        return Err(Code::NotDirectory.into());
    }
    check_open(change, directory)?;
    let tenant = presence::tenant_of(change, directory.fileset())?;
    let needs_reserve = reserves::has_quota(change, tenant)?.then_some(true);
    change.put(&keys::delegation(directory), &Delegation { needs_reserve, ..delegation })?;
    Ok(Terms { added: reserves::fill(change, tenant, delegation, with_bytes)?, ..Terms::default() })
}

/// Delegates a directory as it is created. That brings no reserve, so it is not done under a quota.
pub(super) fn grant_new(
    change: &mut Change<'_>,
    directory: InodeId,
    id: CacheClientId,
) -> Result<(), Error> {
    let tenant = presence::tenant_of(change, directory.fileset())?;
    match to_sender(change, id)? {
        Some(it) if !reserves::has_quota(change, tenant)? => {
            change.put(&keys::delegation(directory), &it)
        }
        _ => Ok(()),
    }
}

/// Delegates a new directory to the sender, if the sender holds the directory above it.
pub(super) fn inherit(change: &mut Change<'_>, above: InodeId, new: InodeId) -> Result<(), Error> {
    match change.get(&keys::delegation(above))?.filter(|it| Some(it.session) == change.session) {
        Some(delegation) => change.put(&keys::delegation(new), &delegation),
        None => Ok(()),
    }
}

/// A delegation to a cache client, if that is the sender of the entry.
fn to_sender(
    change: &Change<'_>,
    cache_client: CacheClientId,
) -> Result<Option<Delegation>, Error> {
    let found = change.get(&keys::cache_client(cache_client))?;
    let session = found.map(|it| it.session).filter(|&it| Some(it) == change.session);
    Ok(session.map(|session| Delegation { cache_client, session, needs_reserve: None }))
}

/// Whether the sender holds a directory since before its tenant had a quota.
pub(super) fn is_own_before_quota(change: &Change<'_>, directory: InodeId) -> Result<bool, Error> {
    let found = change.get(&keys::delegation(directory))?;
    Ok(found.is_some_and(|it| Some(it.session) == change.session && !it.needs_reserve()))
}

pub(super) fn is_own(change: &Change<'_>, directory: InodeId) -> Result<bool, Error> {
    Ok(change
        .get(&keys::delegation(directory))?
        .is_some_and(|it| Some(it.session) == change.session))
}

pub(super) fn end(change: &mut Change<'_>, end: &EndDelegation) -> Result<(), Error> {
    let found = change.get(&keys::cache_client(end.cache_client))?;
    let Some(cache_client) = found.filter(|it| may_use(change.owner, it.owner)) else {
        return Ok(());
    };
    for key in end.directories.iter().map(|&it| keys::delegation(it)) {
        if change.get(&key)?.is_some_and(|it| it.cache_client == end.cache_client) {
            change.delete(&key)?;
        }
    }
    if end.releases_reserve() { reserves::release(change, cache_client.session) } else { Ok(()) }
}

pub(super) fn end_all(change: &mut Change<'_>, cache_client: CacheClientId) -> Result<(), Error> {
    if let Some(record) = change.get(&keys::cache_client(cache_client))? {
        reserves::release(change, record.session)?;
    }
    let all = change.scan(keys::delegations().all(), usize::MAX)?;
    all.iter()
        .filter(|it| it.value.cache_client == cache_client)
        .try_for_each(|it| change.delete(&it.key))
}

/// Sets a range of inode numbers aside for a delegate, and returns the first.
pub(super) fn reserve(change: &mut Change<'_>, beside: InodeId) -> Result<InodeId, Fault> {
    let last = change.require(&keys::counter(Sequence::Inode))?.value;
    change.put(&keys::counter(Sequence::Inode), &Counter { value: last + RESERVED_INODES })?;
    beside.sibling(last + RESERVED_INODES).ok_or(Code::NoSpace)?;
    Ok(beside.sibling(last + 1).ok_or(Code::NoSpace)?)
}

/// Refuses a number that a file has, or that the shard may yet give to one.
pub(super) fn check_reserved(
    change: &Change<'_>,
    directory: InodeId,
    id: InodeId,
) -> Result<(), Fault> {
    let last = directory.sibling(change.require(&keys::counter(Sequence::Inode))?.value);
    let is_given = id > directory.fileset().root() && Some(id) <= last && !id.is_read_only();
    if !is_given
        || change.get(&keys::inode(id))?.is_some()
        || change.get(&keys::doomed_file(id))?.is_some()
    {
        return refuse(Code::Invalid, "that inode's number was not set aside");
    }
    Ok(())
}

impl View {
    /// The cache client that a directory is delegated to.
    pub fn delegate(&self, directory: InodeId) -> Result<Option<CacheClientId>, Error> {
        Ok(self.get(&keys::delegation(directory))?.map(|it| it.cache_client))
    }

    /// Whether a directory is not delegated, unless to this view's reader.
    pub fn is_open(&self, directory: InodeId) -> bool {
        check_open(self, directory).is_ok()
    }

    /// The delegates and their directories, in one fileset or in all.
    pub fn delegations(
        &self,
        fileset: Option<FilesetId>,
    ) -> Result<Vec<(CacheClientId, InodeId)>, Error> {
        let all = || keys::delegations().all();
        let range = fileset.map_or_else(all, |it| keys::delegations().within(it.inodes()));
        self.iter(range)?
            .map(|it| it.map(|it| (it.value.cache_client, it.key.number(0).into())))
            .collect()
    }

    /// The delegations whose tenants have since been given a quota, or have come close to theirs.
    pub fn uncovered_delegations(&self) -> Result<Vec<(CacheClientId, InodeId)>, Error> {
        let (mut found, mut from) = (Vec::new(), 0);
        while let Some(first) = self.first(keys::delegations().from(from))? {
            let fileset = InodeId::from(first.key.number(0)).fileset();
            let tenant = self.tenant_of(fileset)?;
            from = fileset.inodes().end;
            if reserves::has_quota(self, tenant)? {
                let has_room = reserves::spares(self, tenant, Amount::default(), 1)?;
                for Record { key, value } in
                    self.scan(keys::delegations().within(fileset.inodes()), usize::MAX)?
                {
                    let is_covered =
                        has_room && value.needs_reserve() && self.has_reserve(value.session)?;
                    found.extend(
                        (!is_covered).then_some((value.cache_client, key.number(0).into())),
                    );
                }
            }
        }
        Ok(found)
    }
}

//! What each tenant has, and its quota. Nothing is counted for a tenant that has no account yet.

use flashweave_config::Size;
use flashweave_proto::limits::{MIN_RECORD_BYTES, PIN_LEVEL};
use flashweave_proto::{Account, Code, FileKind, FilesetId, Inode, InodeId, TenantId};

use crate::error::refuse;
use crate::store::{Change, Records, keys};
use crate::{Error, Fault, View};

/// The bytes that an inode counts for. Holes are free, and a clone costs as much as a copy.
pub(super) fn held_bytes(inode: &Inode) -> u64 {
    match inode.kind() {
        FileKind::File => inode
            .extent_bytes
            .map_or(inode.size, |bytes| inode.size.min(bytes + inode.inline.len() as u64)),
        _ => 0,
    }
}

/// Books an inode's change, before it is stored or deleted.
pub(super) fn book(change: &mut Change<'_>, id: InodeId, new: Option<&Inode>) -> Result<(), Error> {
    if id.is_root() {
        return Ok(());
    }
    let old = change.get(&keys::inode(id))?;
    book_difference(change, id, old.as_ref(), new)
}

/// Books the difference between two states of an inode, for a caller that already has the stored
/// one.
pub(super) fn book_difference(
    change: &mut Change<'_>,
    id: InodeId,
    old: Option<&Inode>,
    new: Option<&Inode>,
) -> Result<(), Error> {
    let [old, new] = [old, new].map(|inode| inode.map_or((0, 0), |inode| (1, held_bytes(inode))));
    if old == new {
        return Ok(());
    }
    book_in(change, id.fileset(), |files, bytes| {
        *files = (*files + new.0).saturating_sub(old.0);
        *bytes = bytes.saturating_add(new.1).saturating_sub(old.1);
    })
}

/// Charges blobs that only snapshots have to the newest snapshot that is no newer than `epoch`.
pub(super) fn book_held(
    change: &mut Change<'_>,
    fileset: FilesetId,
    epoch: u32,
    more: i64,
) -> Result<(), Error> {
    if let Some(mut it) = change.last(keys::snapshots(fileset).within(0..u64::from(epoch) + 1))? {
        it.value.held_bytes = it.value.held_bytes.saturating_add_signed(more);
        change.put(&it.key, &it.value)?;
    }
    let mut history = change.require(&keys::history(fileset))?;
    history.held_bytes = history.held_bytes.saturating_add_signed(more);
    change.put(&keys::history(fileset), &history)?;
    book_bytes(change, fileset, more)
}

pub(super) fn book_bytes(
    change: &mut Change<'_>,
    fileset: FilesetId,
    more: i64,
) -> Result<(), Error> {
    book_in(change, fileset, |_, bytes| *bytes = bytes.saturating_add_signed(more))
}

fn book_in(
    change: &mut Change<'_>,
    fileset: FilesetId,
    book: impl Fn(&mut u64, &mut u64),
) -> Result<(), Error> {
    let (key, mut tenant) = (keys::fileset(fileset), fileset.as_tenant());
    if let Some(mut nested) = change.get(&key)? {
        book(&mut nested.files, &mut nested.bytes);
        change.put(&key, &nested)?;
        tenant = nested.tenant;
    }
    edit(change, tenant, |account| book(&mut account.files, &mut account.bytes))
}

/// Books the growth of the records. It is called last, when nothing of the entry can be taken back
/// any more.
pub(in crate::machine) fn book_records(change: &mut Change<'_>) -> Result<(), Error> {
    let growth = std::mem::take(&mut change.growth);
    for (fileset, more) in growth.into_iter().filter(|it| it.1 != 0) {
        if change.level >= PIN_LEVEL {
            let tenant = change.get(&keys::fileset(fileset))?.map(|it| it.tenant);
            edit(change, tenant.unwrap_or(fileset.as_tenant()), |account| {
                account.record_bytes = Some(account.record_bytes().saturating_add_signed(more))
            })?;
        }
    }
    Ok(())
}

/// Runs a client's change, and refuses it if it has added to records that then take too much.
pub(super) fn within_records<T>(
    change: &mut Change<'_>,
    step: impl FnOnce(&mut Change<'_>) -> Result<T, Fault>,
) -> Result<T, Fault> {
    let growth = |change: &Change<'_>| change.growth.values().sum::<i64>();
    let (before, output) = (growth(change), step(change)?);
    match change.owner.filter(|_| growth(change) > before) {
        Some(owner) => check_records(change, owner.tenant).map(|()| output),
        None => Ok(output),
    }
}

/// Refuses an entry if, with its records, the tenant's records would exceed their limit.
pub(super) fn check_records(change: &Change<'_>, tenant: TenantId) -> Result<(), Fault> {
    let account = change.get(&keys::account(tenant))?.unwrap_or_default();
    let bytes = account.record_bytes().saturating_add_signed(change.growth.values().sum());
    match account.quota.bytes.map(|capacity| capacity.max(MIN_RECORD_BYTES)) {
        Some(limit) if bytes > limit && change.level >= PIN_LEVEL => exceeded(format!(
            "the tenant's names, extents and extended attributes, with their versions in snapshots, may take {}",
            Size(limit)
        )),
        _ => Ok(()),
    }
}

fn exceeded<T>(limit: String) -> Result<T, Fault> {
    refuse(
        Code::QuotaExceeded,
        format!("Disk quota exceeded: {limit}. Delete some, or have its policy changed"),
    )
}

/// A fileset's files and bytes, without those of the filesets below it.
pub(super) fn of(records: &impl Records, fileset: FilesetId) -> Result<(u64, u64), Error> {
    if let Some(nested) = records.get(&keys::fileset(fileset))? {
        return Ok((nested.files, nested.bytes));
    }
    let whole = records.get(&keys::account(fileset.as_tenant()))?.unwrap_or_default();
    let nested = records.values(keys::filesets().all())?;
    let own = nested.iter().filter(|it| it.tenant == fileset.as_tenant());
    Ok(own.fold((whole.files, whole.bytes), |(files, bytes), it| {
        (files.saturating_sub(it.files), bytes.saturating_sub(it.bytes))
    }))
}

/// Gives a tenant an account, unless it has one.
pub(super) fn open(change: &mut Change<'_>, tenant: TenantId) -> Result<Account, Error> {
    let account = change.get(&keys::account(tenant))?.unwrap_or_default();
    change.put(&keys::account(tenant), &account).map(|()| account)
}

/// Refuses space to a tenant that has been deleted since the space was planned. `None` is the
/// default tenant, as in a strip.
pub(super) fn check_exists(change: &Change<'_>, tenant: Option<TenantId>) -> Result<(), Fault> {
    match tenant {
        Some(tenant) if change.get(&keys::account(tenant))?.is_none() => Err(Code::NotFound.into()),
        _ => Ok(()),
    }
}

/// Books allocation units that a tenant takes or gives back. `None` is the default tenant, as in a
/// strip.
pub(super) fn book_units(
    change: &mut Change<'_>,
    tenant: Option<TenantId>,
    more: i64,
) -> Result<(), Error> {
    tenant.map_or(Ok(()), |it| {
        edit(change, it, |account| account.units = account.units.saturating_add_signed(more))
    })
}

/// Runs a client's change, and refuses it if it has added to what is then above the quota.
///
/// A file that the change replaces still counts until it is freed, but not against its replacement.
pub(super) fn within_quota<T>(
    change: &mut Change<'_>,
    step: impl FnOnce(&mut Change<'_>) -> Result<T, Fault>,
) -> Result<T, Fault> {
    let Some(tenant) = change.owner.map(|owner| owner.tenant) else { return step(change) };
    let key = keys::account(tenant);
    let Some(before) = change.get(&key)?.filter(|it| it.quota != Default::default()) else {
        return step(change);
    };
    change.orphaned = None;
    let (output, after) = (within_records(change, step)?, change.require(&key)?);
    let excess = |quota: Option<u64>, elsewhere: u64, before: u64, after: u64, replaced: u64| {
        quota.filter(|&quota| {
            after > before.max(quota.saturating_sub(elsewhere).saturating_add(replaced))
        })
    };
    let (files, bytes) = change.orphaned.map_or((0, 0), |bytes| (1, bytes));
    let quota = after.quota;
    let limit = if let Some(bytes) =
        excess(quota.bytes, quota.bytes_elsewhere(), before.bytes, after.bytes, bytes)
    {
        format!("the tenant's files may hold {}", Size(bytes))
    } else if let Some(files) =
        excess(quota.files, quota.files_elsewhere(), before.files, after.files, files)
    {
        format!("the tenant may have {files} files and directories")
    } else {
        return Ok(output);
    };
    exceeded(limit)
}

/// What a fileset's inodes and snapshots add up to, by reading all of its inodes.
pub(super) fn count(records: &impl Records, fileset: FilesetId) -> Result<Account, Error> {
    let bytes = records.get(&keys::history(fileset))?.map_or(0, |it| it.held_bytes);
    let mut inodes = records.iter(keys::inodes().within(fileset.inodes()))?;
    inodes.try_fold(Account { bytes, ..Account::default() }, |sum, record| {
        let inode = record?.value;
        Ok(Account {
            files: sum.files + u64::from(!inode.id.is_root()),
            bytes: sum.bytes.saturating_add(held_bytes(&inode)),
            ..sum
        })
    })
}

fn edit(
    change: &mut Change<'_>,
    tenant: TenantId,
    edit: impl FnOnce(&mut Account),
) -> Result<(), Error> {
    let Some(mut account) = change.get(&keys::account(tenant))? else { return Ok(()) };
    edit(&mut account);
    change.put(&keys::account(tenant), &account)
}

impl View {
    /// What a tenant has, once it has its root.
    pub fn account(&self, tenant: TenantId) -> Result<Option<Account>, Error> {
        self.get(&keys::account(tenant))
    }

    /// By how many files and bytes a tenant would exceed its quota, if it had this many more.
    pub fn excess(
        &self,
        tenant: TenantId,
        (files, bytes): (u64, u64),
    ) -> Result<(u64, u64), Error> {
        let account = self.account(tenant)?.unwrap_or_default();
        let quota = account.quota;
        let above = |parts: [u64; 3], quota: Option<u64>| {
            quota.map_or(0, |it| parts.into_iter().fold(0, u64::saturating_add).saturating_sub(it))
        };
        Ok((
            above([files, account.files, quota.files_elsewhere()], quota.files),
            above([bytes, account.bytes, quota.bytes_elsewhere()], quota.bytes),
        ))
    }

    /// The files and bytes that a tenant is charged for those of its orphans that are `wanted`. Where there
    /// are too many to count quickly, it gives the largest numbers.
    pub fn orphan_charge(
        &self,
        tenant: TenantId,
        wanted: impl Fn(InodeId) -> bool,
    ) -> Result<(u64, u64), Error> {
        const ORPHANS: usize = 4096;
        let is_own = |id: InodeId| self.tenant_of(id.fileset()).is_ok_and(|it| it == tenant);
        let orphans = self.orphans(ORPHANS, |id| is_own(id) && wanted(id))?;
        if orphans.len() == ORPHANS {
            return Ok((u64::MAX, u64::MAX));
        }
        orphans.into_iter().try_fold((0, 0), |(files, bytes): (u64, u64), id| {
            Ok((files + 1, bytes.saturating_add(held_bytes(&self.require(&keys::inode(id))?))))
        })
    }
}

//! Reserves: parts of a tenant's quota that are set aside for a delegate.
//!
//! A delegate shows a new file before its commit, so the quota must not refuse that file later. What it
//! may show is therefore bounded beforehand, and the leader recalls reserves that others need.

use flashweave_proto::limits::MIN_RECORD_BYTES;
use flashweave_proto::{Account, Amount, Delegation, Quota, Reserve, SessionId, TenantId};

use crate::store::{Change, Records, keys};
use crate::{Error, View};

/// What a delegate's reserve is filled up to.
const FULL: Amount = Amount { files: 1024, bytes: 64 << 20 };
/// All reserves of a shard together are given no more than this fraction of what the quota has left.
const ROOM_DIVISOR: u64 = 4;

/// Fills a delegate's reserve up, and returns what that has added; or `None` if there is no quota.
pub(super) fn fill(
    change: &mut Change<'_>,
    tenant: TenantId,
    Delegation { cache_client, session, .. }: Delegation,
    with_bytes: bool,
) -> Result<Option<Amount>, Error> {
    let Some(account) = limited_account(change, tenant)? else {
        return release(change, session).map(|()| None);
    };
    let left = change.get(&keys::reserve(session))?.unwrap_or_default().left;
    let total = reserved(change, tenant)?;
    let spare = room(&account).map(|it| it / ROOM_DIVISOR).minus(total);
    let mut added = FULL.minus(left).zip(spare, u64::min);
    added.bytes *= u64::from(with_bytes);
    let records_limit = account.quota.bytes.map_or(u64::MAX, |it| it.max(MIN_RECORD_BYTES));
    if account.record_bytes() > records_limit / 2 {
        added = Amount::default();
    }
    change.put(&keys::reserved(tenant), &total.plus(added))?;
    change
        .put(&keys::reserve(session), &Reserve { cache_client, tenant, left: left.plus(added) })?;
    Ok(Some(added))
}

/// Takes an amount from a session's reserve, and tells whether that had enough.
pub(super) fn draw(
    change: &mut Change<'_>,
    session: SessionId,
    amount: Amount,
) -> Result<bool, Error> {
    let Some(reserve) = change.get(&keys::reserve(session))? else { return Ok(false) };
    if reserve.left.covers(amount) {
        change.put(
            &keys::reserve(session),
            &Reserve { left: reserve.left.minus(amount), ..reserve },
        )?;
        lower_total(change, reserve.tenant, amount)?;
    }
    Ok(reserve.left.covers(amount))
}

pub(super) fn release(change: &mut Change<'_>, session: SessionId) -> Result<(), Error> {
    let Some(reserve) = change.get(&keys::reserve(session))? else { return Ok(()) };
    change.delete(&keys::reserve(session))?;
    lower_total(change, reserve.tenant, reserve.left)
}

fn lower_total(change: &mut Change<'_>, tenant: TenantId, amount: Amount) -> Result<(), Error> {
    let total = reserved(change, tenant)?.minus(amount);
    change.set(&keys::reserved(tenant), Some(&total).filter(|it| **it != Amount::default()))
}

/// Whether a tenant can grow by so much, and still keep `times` as much room as its reserves have.
pub(super) fn spares(
    records: &impl Records,
    tenant: TenantId,
    growth: Amount,
    times: u64,
) -> Result<bool, Error> {
    let Some(total) = records.get(&keys::reserved(tenant))? else { return Ok(true) };
    let left = limited_account(records, tenant)?.map(|it| room(&it).minus(growth));
    Ok(left.is_none_or(|left| left.covers(total.map(|it| it * times))))
}

pub(super) fn has_quota(records: &impl Records, tenant: TenantId) -> Result<bool, Error> {
    Ok(limited_account(records, tenant)?.is_some())
}

fn limited_account(records: &impl Records, tenant: TenantId) -> Result<Option<Account>, Error> {
    Ok(records.get(&keys::account(tenant))?.filter(|it| it.quota != Quota::default()))
}

fn reserved(records: &impl Records, tenant: TenantId) -> Result<Amount, Error> {
    Ok(records.get(&keys::reserved(tenant))?.unwrap_or_default())
}

/// What a tenant's quota has left.
fn room(Account { quota, files, bytes, .. }: &Account) -> Amount {
    let limit =
        Amount { files: quota.files.unwrap_or(u64::MAX), bytes: quota.bytes.unwrap_or(u64::MAX) };
    let elsewhere = Amount { files: quota.files_elsewhere(), bytes: quota.bytes_elsewhere() };
    limit.minus(elsewhere).minus(Amount { files: *files, bytes: *bytes })
}

impl View {
    /// The reserves that are to be recalled before a tenant grows by so much. That happens well before
    /// they would be in the way, since other changes may be on their way through the log.
    pub fn reserves_in_the_way(
        &self,
        tenant: TenantId,
        growth: Amount,
    ) -> Result<Vec<Reserve>, Error> {
        let mut all = if spares(self, tenant, growth, 2)? { Vec::new() } else { self.reserves()? };
        all.retain(|it| it.tenant == tenant);
        Ok(all)
    }

    /// Whether a tenant has set any of its quota aside.
    pub fn has_reserves(&self, tenant: TenantId) -> Result<bool, Error> {
        Ok(self.get(&keys::reserved(tenant))?.is_some())
    }

    /// Whether a session has a reserve.
    pub fn has_reserve(&self, session: SessionId) -> Result<bool, Error> {
        Ok(self.get(&keys::reserve(session))?.is_some())
    }

    fn reserves(&self) -> Result<Vec<Reserve>, Error> {
        self.values(keys::reserves().all())
    }
}

//! Running totals of allocation units, so that a lease need not go through all drives or all writers.
//!
//! They are kept from the entry on that raises the shard to level 6. Below that they are counted when
//! they are asked for.

use std::collections::BTreeMap;

use flashweave_proto::limits::PIN_LEVEL;
use flashweave_proto::{Counter, Segment, Strip, TenantId};

use crate::store::{Change, Records, keys};
use crate::{Error, View};

/// Starts to keep the totals, if the shard's level has just come to allow that.
pub(in crate::machine) fn start(change: &mut Change<'_>) -> Result<(), Error> {
    if change.feature_level()? < PIN_LEVEL || are_kept(change)? {
        return Ok(());
    }
    for (tenant, value) in count_unsettled(change)? {
        change.put(&keys::unsettled_units(tenant), &Counter { value })?;
    }
    change.put(&keys::default_units(), &Counter { value: count_default(change)? })
}

/// Books allocation units that the default tenant takes or gives back. The others' are in their
/// accounts.
pub(super) fn book_default(change: &mut Change<'_>, more: i64) -> Result<(), Error> {
    let Some(Counter { value }) = change.get(&keys::default_units())? else { return Ok(()) };
    change.put(&keys::default_units(), &Counter { value: value.saturating_add_signed(more) })
}

/// Books garbage, or the unused end of an open segment. `None` is the default tenant, as in a strip.
pub(super) fn book_unsettled(
    change: &mut Change<'_>,
    tenant: Option<TenantId>,
    more: i64,
) -> Result<(), Error> {
    if more == 0 || !are_kept(change)? {
        return Ok(());
    }
    let key = keys::unsettled_units(tenant.unwrap_or(TenantId::DEFAULT));
    let value = change.get(&key)?.unwrap_or_default().value.saturating_add_signed(more);
    change.set(&key, Some(&Counter { value }).filter(|_| value > 0))
}

/// Books that so many allocation units are no longer in a segment's unused end.
pub(super) fn settle(change: &mut Change<'_>, segment: &Segment, units: u64) -> Result<(), Error> {
    book_unsettled(change, segment.strips().next().and_then(|it| it.tenant), -(units as i64))
}

/// The allocation units beyond the committed length of a segment, while that is open.
pub(super) fn unused_units(segment: &Segment) -> u64 {
    let (Some(_), Ok(geometry)) = (segment.writer, segment.mirrored()) else { return 0 };
    let columns = geometry.columns.iter().enumerate().map(|(number, column)| {
        let kept = geometry.column_units(number, segment.committed_bytes);
        column.units().saturating_sub(kept) * column.copies.len() as u64
    });
    columns.sum()
}

fn are_kept(records: &impl Records) -> Result<bool, Error> {
    Ok(records.get(&keys::default_units())?.is_some())
}

fn count_default(records: &impl Records) -> Result<u64, Error> {
    let all: u64 = records.values(keys::spaces().all())?.iter().map(|it| it.used).sum();
    let others: u64 = records.values(keys::accounts().all())?.iter().map(|it| it.units).sum();
    Ok(all.saturating_sub(others))
}

/// The unsettled allocation units of each tenant that has any.
fn count_unsettled(records: &impl Records) -> Result<BTreeMap<TenantId, u64>, Error> {
    let mut sums = BTreeMap::new();
    let mut add = |strip: &Strip, units: u64| *sums.entry(strip.tenant()).or_default() += units;
    for writer in records.keys(keys::writers().all())? {
        for id in records.values(keys::segments_held(writer.number(0).into()).all())? {
            let segment = records.require(&keys::segment(id))?;
            segment.strips().take(1).for_each(|strip| add(strip, unused_units(&segment)));
        }
    }
    for space in records.values(keys::spaces().all())?.iter().filter(|it| it.garbage > 0) {
        let garbage = records.values(keys::garbage_on(space.drive).all())?;
        garbage.iter().for_each(|it| add(&it.strip, it.strip.units));
    }
    sums.retain(|_, units| *units > 0);
    Ok(sums)
}

impl View {
    /// The allocation units of a tenant's strips and garbage.
    pub fn units_of(&self, tenant: TenantId) -> Result<u64, Error> {
        if tenant != TenantId::DEFAULT {
            return Ok(self.account(tenant)?.unwrap_or_default().units);
        }
        self.get(&keys::default_units())?.map_or_else(|| count_default(self), |it| Ok(it.value))
    }

    /// How many of a tenant's allocation units are garbage, or are leased to writers and not yet
    /// committed to.
    pub fn unsettled_units_of(&self, tenant: TenantId) -> Result<u64, Error> {
        Ok(match are_kept(self)? {
            true => self.get(&keys::unsettled_units(tenant))?.unwrap_or_default().value,
            false => count_unsettled(self)?.remove(&tenant).unwrap_or(0),
        })
    }

    /// Checks the totals against what they add up.
    pub(super) fn check_totals(&self) -> Result<(), Error> {
        let Some(default) = self.get(&keys::default_units())? else { return Ok(()) };
        let unsettled = self.scan(keys::all_unsettled_units().all(), usize::MAX)?;
        let unsettled = unsettled.iter().map(|it| (it.key.number(0).into(), it.value.value));
        match default.value == count_default(self)? && unsettled.eq(count_unsettled(self)?) {
            true => Ok(()),
            false => Err(Error::Damaged("a total of allocation units is wrong".into())),
        }
    }
}

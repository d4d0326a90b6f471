//! The shard's space on each drive: how many allocation units it may use, and which addresses are free.
//!
//! Its quota is never above what the registry has granted. So it lowers the quota before it tells
//! the registry, and raises it only after the registry has answered. The drive's reserve lies beyond
//! all grants, and only `fsd`'s own workers reach into it.

use flashweave_proto::{
    Allowance, Code, DriveId, DriveSpace, Garbage, Share, Shares, Strip, TargetId, TenantId,
    WriterId,
};

use super::{accounts, totals};
use crate::error::refuse;
use crate::store::{Change, Records, keys};
use crate::{Error, Fault, View};

/// The shard's space on one drive.
#[derive(Clone, Copy, Debug, Default)]
pub struct OpenSpace {
    /// The quota and the totals.
    pub space: DriveSpace,
    longest_run: u64,
}

impl OpenSpace {
    /// The longest strip that could be allocated now.
    pub fn longest_strip(&self, allowance: Allowance) -> u64 {
        self.longest_run.min(self.space.room(allowance))
    }
}

pub(super) fn want(change: &mut Change<'_>, wishes: &[Share]) -> Result<Shares, Error> {
    let mut shares = Vec::new();
    for wish in wishes {
        let mut space = change.get(&keys::space(wish.drive))?.unwrap_or(DriveSpace {
            drive: wish.drive,
            target: wish.target,
            ..DriveSpace::default()
        });
        space.wanted = wish.units.max(space.used);
        space.quota = space.quota.min(space.wanted);
        let overdrawn = space.used.saturating_sub(space.quota);
        if let Some(fair) = wish.reserve {
            space.reserve = Some(space.reserve().min(fair.max(overdrawn)));
        }
        space.serial += 1;
        space.asking = true;
        change.put(&keys::space(space.drive), &space)?;
        let (reserve, held) =
            (wish.reserve.and(space.reserve), wish.reserve.and(Some(space.quota)));
        shares.push(Share { serial: space.serial, units: space.wanted, reserve, held, ..*wish });
    }
    Ok(Shares { shares })
}

pub(super) fn granted(change: &mut Change<'_>, shares: &[Share]) -> Result<(), Error> {
    for share in shares {
        let Some(space) =
            change.get(&keys::space(share.drive))?.filter(|space| space.serial == share.serial)
        else {
            continue;
        };
        let addresses = space.addresses.max(share.addresses);
        add_free_run(
            change,
            Strip {
                drive: space.drive,
                first_unit: share.first_address() + space.addresses,
                units: addresses - space.addresses,
                tenant: None,
            },
        )?;
        change.put(
            &keys::space(space.drive),
            &DriveSpace {
                quota: share.units,
                asking: false,
                addresses,
                reserve: share.reserve,
                ..space
            },
        )?;
    }
    Ok(())
}

/// Gives a strip its addresses, from the shortest free run that holds it.
pub(super) fn allocate(
    change: &mut Change<'_>,
    Strip { drive, units, tenant, .. }: Strip,
    allowance: Allowance,
) -> Result<(Strip, TargetId), Fault> {
    let space = change.get(&keys::space(drive))?.filter(|space| units <= space.room(allowance));
    let run = change.first(keys::free_runs_by_length(drive).from(units))?;
    let (Some(space), Some(run)) = (space, run.map(|record| record.value)) else {
        return refuse(Code::Busy, "another writer took the space first");
    };
    remove_free_run(change, run)?;
    add_free_run(
        change,
        Strip { first_unit: run.first_unit + units, units: run.units - units, ..run },
    )?;
    change.put(&keys::space(drive), &DriveSpace { used: space.used + units, ..space })?;
    book_units(change, tenant, units as i64)?;
    Ok((Strip { units, tenant, ..run }, space.target))
}

/// Takes a strip over from another shard, or with a `sign` of -1 gives it up. The room that is left
/// stays the same, and any answer that the registry still owes is void.
pub(super) fn transfer(
    change: &mut Change<'_>,
    strip: Strip,
    target: TargetId,
    sign: i64,
) -> Result<(), Error> {
    let (key, more) = (keys::space(strip.drive), sign * strip.units as i64);
    if more == 0 {
        return Ok(());
    }
    let mut space = change.get(&key)?.unwrap_or(DriveSpace {
        drive: strip.drive,
        target,
        ..DriveSpace::default()
    });
    space.used = space.used.saturating_add_signed(more);
    space.quota = space.quota.saturating_add_signed(more);
    (space.adopted, space.serial, space.asking) =
        (Some(space.adopted() + more), space.serial + 1, true);
    change.put(&key, &space)?;
    book_units(change, strip.tenant, more)
}

/// Makes a strip garbage, which still counts as used.
pub(super) fn discard(
    change: &mut Change<'_>,
    strip: Strip,
    after: Option<WriterId>,
) -> Result<(), Error> {
    if strip.units == 0 {
        return Ok(());
    }
    change.put(&keys::garbage(strip.drive, strip.first_unit), &Garbage { strip, after })?;
    totals::book_unsettled(change, strip.tenant, strip.units as i64)?;
    account(change, strip.drive, |space| space.garbage += strip.units)
}

/// Takes a strip out of the garbage, if that is where this writer's claim has it.
pub(super) fn redeem(change: &mut Change<'_>, strip: Strip, writer: WriterId) -> Result<(), Fault> {
    let key = keys::garbage(strip.drive, strip.first_unit);
    if change.get(&key)? != Some(Garbage { strip, after: Some(writer) }) {
        return Err(Code::LeaseLost.into());
    }
    change.delete(&key)?;
    totals::book_unsettled(change, strip.tenant, -(strip.units as i64))?;
    Ok(account(change, strip.drive, |space| space.garbage -= strip.units)?)
}

/// Drops all records of a drive on which there is only garbage.
pub(super) fn forget(change: &mut Change<'_>, drive: DriveId) -> Result<(), Error> {
    for garbage in change.scan(keys::garbage_on(drive).all(), usize::MAX)? {
        let strip = garbage.value.strip;
        book_units(change, strip.tenant, -(strip.units as i64))?;
        totals::book_unsettled(change, strip.tenant, -(strip.units as i64))?;
        change.delete(&garbage.key)?;
    }
    for run in change.values(keys::free_runs(drive).all())? {
        remove_free_run(change, run)?;
    }
    change.delete(&keys::space(drive))
}

/// Frees a strip that takes no space on its drive, and that no command is on its way to.
pub(super) fn free(change: &mut Change<'_>, strip: Strip) -> Result<(), Error> {
    // A column with no allocation units is never moved, so its drive may have been removed.
    if strip.units == 0 {
        return Ok(());
    }
    account(change, strip.drive, |space| space.used -= strip.units)?;
    book_units(change, strip.tenant, -(strip.units as i64))?;
    add_free_run(change, Strip { tenant: None, ..strip })
}

fn book_units(change: &mut Change<'_>, tenant: Option<TenantId>, more: i64) -> Result<(), Error> {
    match tenant {
        None => totals::book_default(change, more),
        tenant => accounts::book_units(change, tenant, more),
    }
}

fn account(
    change: &mut Change<'_>,
    drive: DriveId,
    edit: impl FnOnce(&mut DriveSpace),
) -> Result<(), Error> {
    let mut space = change.require(&keys::space(drive))?;
    edit(&mut space);
    change.put(&keys::space(drive), &space)
}

fn add_free_run(change: &mut Change<'_>, mut run: Strip) -> Result<(), Error> {
    if run.units == 0 {
        return Ok(());
    }
    let before = change
        .last(keys::free_runs(run.drive).within(0..run.first_unit))?
        .map(|record| record.value);
    let before = before.filter(|before| before.first_unit + before.units == run.first_unit);
    let after = change.get(&keys::free_run(run.drive, run.first_unit + run.units))?;
    for neighbour in [before, after].into_iter().flatten() {
        remove_free_run(change, neighbour)?;
        run.first_unit = run.first_unit.min(neighbour.first_unit);
        run.units += neighbour.units;
    }
    change.put(&keys::free_run(run.drive, run.first_unit), &run)?;
    change.put(&keys::free_run_by_length(&run), &run)
}

fn remove_free_run(change: &mut Change<'_>, run: Strip) -> Result<(), Error> {
    change.delete(&keys::free_run(run.drive, run.first_unit))?;
    change.delete(&keys::free_run_by_length(&run))
}

impl View {
    /// The shard's space on a drive, which is all zeros before its first grant.
    pub fn space(&self, drive: DriveId) -> Result<OpenSpace, Error> {
        let space = self.get(&keys::space(drive))?.unwrap_or_default();
        let longest_run =
            self.last(keys::free_runs_by_length(drive).all())?.map_or(0, |run| run.value.units);
        Ok(OpenSpace { space, longest_run })
    }

    /// A drive's free addresses.
    pub fn free_runs(&self, drive: DriveId) -> Result<Vec<Strip>, Error> {
        self.values(keys::free_runs(drive).all())
    }
}

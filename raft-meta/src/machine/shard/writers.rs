//! Writers: who may send writes to which target, and what must wait until they no longer can.
//!
//! A writer is admitted on a target by its first lease there. If it ends with commands unanswered,
//! its admissions stay, revoked, until each target confirms the fence. Garbage that it may still
//! write to waits for that. Deallocate is a write too, so `fsd` reclaims garbage as a writer.

use flashweave_proto::limits::{ALLOCATION_UNIT_BYTES, MAX_STRIP_UNITS};
use flashweave_proto::segment::Geometry;
use flashweave_proto::{
    Admission, AdmittedWriter, Claim, ClaimGarbage, Code, Column, Counter, DriveId, Fenced,
    Garbage, Mirrored, Owner, PlaceSegment, Segment, SegmentId, SessionId, Strip, TargetId, Writer,
    WriterId,
};

use super::segments::{self, Sent};
use super::{inodes, space, totals};
use crate::error::refuse;
use crate::machine::{may_use, next};
use crate::store::keys::{self, Sequence};
use crate::store::{Change, Records};
use crate::{Error, Fault, View};

/// The most strips in one claim.
const CLAIM_STRIPS: usize = 256;

/// Who may write to one target.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AllowList {
    /// The log index at which it last changed.
    pub version: u64,
    /// The writers that are admitted.
    pub writers: Vec<AdmittedWriter>,
    /// The writers that are no longer admitted, and whose fence the target has yet to confirm.
    pub revoked: Vec<WriterId>,
}

impl AllowList {
    fn add(&mut self, writer: WriterId, admission: Admission) {
        match admission {
            Admission { revoked: true, .. } => self.revoked.push(writer),
            Admission { owner, .. } => self.writers.push(AdmittedWriter { writer, owner }),
        }
    }
}

pub(super) fn open(change: &mut Change<'_>, session: Option<SessionId>) -> Result<WriterId, Error> {
    let id = next(change, Sequence::Writer)?;
    change.put(&keys::writer(id), &Writer { session, targets: Vec::new(), owner: change.owner })?;
    Ok(id)
}

pub(super) fn end(change: &mut Change<'_>, id: WriterId, confirmed: bool) -> Result<(), Error> {
    let Some(writer) = change.get(&keys::writer(id))? else { return Ok(()) };
    for segment in change.values(keys::segments_held(id).all())? {
        let sent = if confirmed { Sent::Answered(u64::MAX) } else { Sent::Unknown };
        segments::seal(change, change.require(&keys::segment(segment))?, sent)?;
    }
    for target in writer.targets {
        set_admission(
            change,
            target,
            id,
            (!confirmed).then_some(Admission { revoked: true, owner: writer.owner }),
        )?;
    }
    change.delete(&keys::writer(id))
}

/// Ends the writers that hold a segment on a lost drive. Sealing those segments alone would leave
/// their tails on the other drives waiting for as long as the writers live.
pub(super) fn end_on_drive(change: &mut Change<'_>, drive: DriveId) -> Result<(), Error> {
    writers_on(change, drive)?.into_iter().try_for_each(|writer| end(change, writer, false))
}

/// Ends the writers that hold a segment that `is_meant` selects, and has them fenced.
pub(super) fn end_holding(
    change: &mut Change<'_>,
    is_meant: impl Fn(&Segment) -> bool,
) -> Result<(), Error> {
    let all = change.keys(keys::writers().all())?.into_iter().map(|key| key.number(0).into());
    holders(change, all, is_meant)?.into_iter().try_for_each(|writer| end(change, writer, false))
}

/// The writers that hold a segment on a drive. The search goes through those that are admitted on
/// its target, since they are far fewer than its segments.
fn writers_on(records: &impl Records, drive: DriveId) -> Result<Vec<WriterId>, Error> {
    let Some(space) = records.get(&keys::space(drive))? else { return Ok(Vec::new()) };
    let admitted = records.keys(keys::admissions(space.target).all())?;
    holders(records, admitted.iter().map(|key| key.number(1).into()), |segment| {
        segment.strips().any(|strip| strip.drive == drive)
    })
}

/// Those of some writers that hold a segment that `is_meant` selects.
fn holders(
    records: &impl Records,
    among: impl Iterator<Item = WriterId>,
    is_meant: impl Fn(&Segment) -> bool,
) -> Result<Vec<WriterId>, Error> {
    let mut writers = Vec::new();
    for writer in among {
        for id in records.values(keys::segments_held(writer).all())? {
            let segment = records.require(&keys::segment(id))?;
            writers.extend(segment.writer.filter(|_| is_meant(&segment)));
        }
    }
    Ok(writers)
}

pub(super) fn fenced(change: &mut Change<'_>, fenced: &Fenced) -> Result<(), Error> {
    for &writer in &fenced.writers {
        let key = keys::admission(fenced.target, writer);
        if change.get(&key)?.is_some_and(|admission| admission.revoked) {
            change.delete(&key)?;
        }
    }
    Ok(())
}

pub(super) fn lease(change: &mut Change<'_>, place: &PlaceSegment) -> Result<Segment, Fault> {
    let strip_bytes = place.strip_units.min(MAX_STRIP_UNITS) * ALLOCATION_UNIT_BYTES;
    let whole_chunks = place.columns.len() == 1 || strip_bytes.is_multiple_of(place.chunk_bytes);
    if !(1..=MAX_STRIP_UNITS).contains(&place.strip_units)
        || place.columns.is_empty()
        || place.chunk_bytes == 0
        || !whole_chunks
    {
        return refuse(Code::Invalid, "a segment needs columns, and strips of whole chunks");
    }
    super::accounts::check_exists(change, place.tenant)?;
    if let Some(fileset) = place.fileset
        && super::presence::tenant_of(change, fileset)?.stored() != place.tenant
    {
        return Err(Code::NotFound.into());
    }
    let mut columns = Vec::new();
    for column in &place.columns {
        let mut copies = Vec::new();
        for &drive in &column.drives {
            let wanted =
                Strip { drive, first_unit: 0, units: place.strip_units, tenant: place.tenant };
            let (strip, target) = space::allocate(change, wanted, place.allowance())?;
            admit(change, place.writer, target)?;
            copies.push(strip);
        }
        columns.push(Column { copies });
    }
    let segment = Segment {
        id: next(change, Sequence::Segment)?,
        epoch: 1,
        version: 1,
        writer: Some(place.writer),
        wanted_copies: place.wanted_copies,
        fileset: place.fileset,
        capacity_bytes: strip_bytes * columns.len() as u64,
        geometry: Some(Geometry::Mirrored(Mirrored { chunk_bytes: place.chunk_bytes, columns })),
        ..Segment::default()
    };
    change.put(&keys::segment_held(place.writer, segment.id), &segment.id)?;
    totals::book_unsettled(change, place.tenant, totals::unused_units(&segment) as i64)?;
    segments::store(change, &segment)?;
    Ok(segment)
}

pub(super) fn claim_garbage(change: &mut Change<'_>, claim: &ClaimGarbage) -> Result<Claim, Fault> {
    let garbage = reclaimable(change, claim.target, &claim.drives)?;
    let writer = open(change, None)?;
    admit(change, writer, claim.target)?;
    for &Garbage { strip, .. } in &garbage {
        change.put(
            &keys::garbage(strip.drive, strip.first_unit),
            &Garbage { strip, after: Some(writer) },
        )?;
    }
    Ok(Claim { writer, strips: garbage.iter().map(|garbage| garbage.strip).collect() })
}

pub(super) fn free_garbage(change: &mut Change<'_>, claim: &Claim) -> Result<(), Fault> {
    change.get(&keys::writer(claim.writer))?.ok_or(Code::LeaseLost)?;
    for &strip in &claim.strips {
        space::redeem(change, strip, claim.writer)?;
        space::free(change, strip)?;
    }
    Ok(end(change, claim.writer, true)?)
}

pub(super) fn admit(change: &mut Change<'_>, id: WriterId, target: TargetId) -> Result<(), Fault> {
    let mut writer = change.get(&keys::writer(id))?.ok_or(Code::LeaseLost)?;
    if !writer.targets.contains(&target) {
        writer.targets.push(target);
        change.put(&keys::writer(id), &writer)?;
        set_admission(change, target, id, Some(Admission { revoked: false, owner: writer.owner }))?;
    }
    Ok(())
}

fn set_admission(
    change: &mut Change<'_>,
    target: TargetId,
    writer: WriterId,
    admission: Option<Admission>,
) -> Result<(), Error> {
    match admission {
        Some(admission) => change.put(&keys::admission(target, writer), &admission)?,
        None => change.delete(&keys::admission(target, writer))?,
    }
    change.put(&keys::allow_list_version(target), &Counter { value: inodes::version(change)? })
}

/// Garbage on these drives of one target, to which nothing can still arrive.
fn reclaimable(
    records: &impl Records,
    target: TargetId,
    drives: &[DriveId],
) -> Result<Vec<Garbage>, Error> {
    let mut found = Vec::new();
    for &drive in drives {
        for record in records.iter(keys::garbage_on(drive).all())? {
            let garbage = record?.value;
            if garbage
                .after
                .map(|writer| records.get(&keys::admission(target, writer)))
                .transpose()?
                .flatten()
                .is_none()
            {
                found.push(garbage);
            }
            if found.len() == CLAIM_STRIPS {
                return Ok(found);
            }
        }
    }
    Ok(found)
}

impl View {
    /// The version of a target's allow-list, which rises whenever that changes.
    pub fn allow_list_version(&self, target: TargetId) -> Result<u64, Error> {
        Ok(self.get(&keys::allow_list_version(target))?.map_or(0, |version| version.value))
    }

    /// Who may write to a target.
    pub fn allow_list(&self, target: TargetId) -> Result<AllowList, Error> {
        let mut list =
            AllowList { version: self.allow_list_version(target)?, ..AllowList::default() };
        for record in self.scan(keys::admissions(target).all(), usize::MAX)? {
            list.add(record.key.number(1).into(), record.value);
        }
        Ok(list)
    }

    /// The part of a target's allow-list that is about these writers.
    pub fn allow_list_among(
        &self,
        target: TargetId,
        writers: impl IntoIterator<Item = WriterId>,
    ) -> Result<AllowList, Error> {
        let mut list =
            AllowList { version: self.allow_list_version(target)?, ..AllowList::default() };
        for writer in writers {
            if let Some(admission) = self.get(&keys::admission(target, writer))? {
                list.add(writer, admission);
            }
        }
        Ok(list)
    }

    /// The segments that a writer holds.
    pub fn segments_held(&self, writer: WriterId) -> Result<Vec<Segment>, Error> {
        let held = self.values(keys::segments_held(writer).all())?;
        held.into_iter().map(|id| self.require(&keys::segment(id))).collect()
    }

    /// The last segment that this shard has made.
    pub fn last_segment(&self) -> Result<SegmentId, Error> {
        Ok(self.get(&keys::counter(Sequence::Segment))?.unwrap_or_default().value.into())
    }

    /// Whether a writer holds a segment that lies on this drive. `sealed_through` is what
    /// [`View::last_segment`] was when none did, if that is known. Only later ones are then read.
    pub fn has_open_segments(
        &self,
        drive: DriveId,
        sealed_through: Option<SegmentId>,
    ) -> Result<bool, Error> {
        let Some(sealed) = sealed_through else { return Ok(!writers_on(self, drive)?.is_empty()) };
        let later = sealed.value + 1..self.last_segment()?.value + 1;
        for record in self.iter(keys::segments_on(drive).within(later))? {
            if self.require(&keys::segment(record?.value))?.writer.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether a writer has not ended, and this caller may use it.
    pub fn has_writer(&self, id: WriterId, caller: Option<Owner>) -> Result<bool, Error> {
        Ok(self.get(&keys::writer(id))?.is_some_and(|writer| may_use(caller, writer.owner)))
    }

    /// A writer, unless it has ended.
    pub fn writer(&self, id: WriterId) -> Result<Option<Writer>, Error> {
        self.get(&keys::writer(id))
    }

    /// Whether any writer has not ended.
    pub fn has_writers(&self) -> Result<bool, Error> {
        Ok(self.first(keys::writers().all())?.is_some())
    }

    /// The writers that were opened after this one, and have not ended.
    pub fn writers_after(&self, after: WriterId) -> Result<Vec<WriterId>, Error> {
        self.numbers_after(keys::writers(), after.value)
    }

    /// The writers that have not ended.
    pub fn writers(&self) -> Result<Vec<(WriterId, Writer)>, Error> {
        self.iter(keys::writers().all())?
            .map(|record| record.map(|record| (record.key.number(0).into(), record.value)))
            .collect()
    }

    /// Whether these drives of one target hold garbage that may be reclaimed now.
    pub fn has_reclaimable(&self, target: TargetId, drives: &[DriveId]) -> Result<bool, Error> {
        Ok(!reclaimable(self, target, drives)?.is_empty())
    }
}

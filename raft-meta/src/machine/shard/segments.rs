//! Segments, and the blobs in them. A segment goes when it is sealed and its last blob has gone.

use flashweave_proto::limits::{BLOCK_BYTES, MAX_BLOB_BYTES, MAX_SMALL_BLOB_BYTES};
use flashweave_proto::segment::Geometry;
use flashweave_proto::{
    Blob, BlobId, BlobPlace, Code, DriveId, Seal, Segment, SegmentId, Strip, WriterId,
};

use super::{accounts, presence, space, totals};
use crate::error::refuse;
use crate::machine::next;
use crate::store::keys::{self, Sequence};
use crate::store::{Change, Records};
use crate::{Error, Fault, View};

/// What is known of the commands that a segment's writer sent.
#[derive(Clone, Copy)]
pub(super) enum Sent {
    /// All were answered, and none reached beyond this offset.
    Answered(u64),
    /// Some may still arrive.
    Unknown,
}

/// The segment, if this writer still holds it at this epoch.
pub(super) fn held(
    change: &Change<'_>,
    writer: WriterId,
    id: SegmentId,
    epoch: u64,
) -> Result<Segment, Fault> {
    let segment = change.get(&keys::segment(id))?;
    Ok(segment
        .filter(|segment| segment.writer == Some(writer) && segment.epoch == epoch)
        .ok_or(Code::LeaseLost)?)
}

/// Records a blob, with one reference, in a segment whose lease has been checked.
pub(super) fn add_blob(change: &mut Change<'_>, place: BlobPlace) -> Result<BlobId, Fault> {
    let id = next(change, Sequence::Blob)?;
    occupy(change, id, Blob { place, references: 1, ..Blob::default() })?;
    Ok(id)
}

/// Stores a blob's record, and gives it its place in a segment whose lease has been checked.
pub(super) fn occupy(change: &mut Change<'_>, id: BlobId, blob: Blob) -> Result<(), Fault> {
    let place = blob.place;
    let mut segment = change.require(&keys::segment(place.segment))?;
    let len = place.length as usize;
    let before = change.last(keys::blobs_in(segment.id).within(0..place.end()))?;
    let occupied_until = before
        .map(|record| change.require(&keys::blob(record.value)))
        .transpose()?
        .map_or(0, |blob| blob.place.end());
    let fits = len <= MAX_BLOB_BYTES
        && place.offset >= occupied_until
        && place.end() <= segment.capacity_bytes;
    let checkable = || {
        Ok::<_, Fault>(
            place.paged
                || len <= MAX_SMALL_BLOB_BYTES
                    && segment.mirrored()?.spans(place.offset, len).count() == 1,
        )
    };
    if !fits || !place.offset.is_multiple_of(BLOCK_BYTES as u64) || !checkable()? {
        return refuse(
            Code::Invalid,
            format!("no blob of {len} bytes can lie at {} in segment {}", place.offset, segment.id),
        );
    }
    change.put(&keys::blob(id), &blob)?;
    change.put(&keys::blob_in(segment.id, place.offset), &id)?;
    let unused = totals::unused_units(&segment);
    segment.committed_bytes = segment.committed_bytes.max(place.end());
    totals::settle(change, &segment, unused - totals::unused_units(&segment))?;
    segment.live_blobs += 1;
    segment.live_bytes += place.footprint();
    Ok(change.put(&keys::segment(segment.id), &segment)?)
}

pub(super) fn add_references(change: &mut Change<'_>, id: BlobId, count: i32) -> Result<(), Error> {
    let blob = change.require(&keys::blob(id))?;
    recount(
        change,
        id,
        blob,
        Blob { references: blob.references.saturating_add_signed(count), ..blob },
    )
}

/// Drops one of a blob's references from snapshots.
pub(super) fn drop_kept(change: &mut Change<'_>, id: BlobId) -> Result<(), Error> {
    let blob = change.require(&keys::blob(id))?;
    let kept = blob.kept().checked_sub(1).filter(|&it| it > 0);
    recount(change, id, blob, Blob { kept, held_at: kept.and(blob.held_at), ..blob })
}

fn recount(change: &mut Change<'_>, id: BlobId, old: Blob, new: Blob) -> Result<(), Error> {
    let is_held = |blob: Blob| blob.references == 0 && blob.kept.is_some();
    let more = (i64::from(is_held(new)) - i64::from(is_held(old))) * i64::from(old.place.length);
    if more != 0 {
        let fileset = change.require(&keys::segment(old.place.segment))?.owner();
        accounts::book_held(change, fileset, old.held_at(), more)?;
    }
    if new.references > 0 || is_held(new) {
        return change.put(&keys::blob(id), &new);
    }
    change.delete(&keys::blob(id))?;
    vacate(change, old.place)
}

/// Frees a blob's place, and the whole segment if that is sealed and now empty.
pub(super) fn vacate(change: &mut Change<'_>, place: BlobPlace) -> Result<(), Error> {
    change.delete(&keys::blob_in(place.segment, place.offset))?;
    let mut segment = change.require(&keys::segment(place.segment))?;
    segment.live_blobs -= 1;
    segment.live_bytes -= place.footprint();
    if segment.live_blobs == 0 && segment.writer.is_none() {
        return trim(change, segment, u64::MAX);
    }
    change.put(&keys::segment(segment.id), &segment)
}

pub(super) fn give_back(change: &mut Change<'_>, request: &Seal) -> Result<(), Fault> {
    let segment = held(change, request.writer, request.segment, request.epoch)?;
    Ok(seal(change, segment, Sent::Answered(request.sent_bytes))?)
}

/// Ends the lease, and frees all beyond the committed length.
pub(super) fn seal(change: &mut Change<'_>, mut segment: Segment, sent: Sent) -> Result<(), Error> {
    totals::settle(change, &segment, totals::unused_units(&segment))?;
    let Some(writer) = segment.writer.take() else { return Ok(()) };
    change.delete(&keys::segment_held(writer, segment.id))?;
    segment.epoch += 1;
    let touched_bytes = match sent {
        Sent::Answered(bytes) => bytes.max(segment.committed_bytes),
        Sent::Unknown => {
            segment.unconfirmed = Some(writer);
            u64::MAX
        }
    };
    trim(change, segment, touched_bytes)
}

/// Cuts a segment off after its last blob, if it is sealed.
pub(super) fn shorten(change: &mut Change<'_>, id: SegmentId) -> Result<(), Error> {
    let segment = change.get(&keys::segment(id))?.filter(|segment| segment.writer.is_none());
    let Some((segment, last)) = segment.zip(change.last(keys::blobs_in(id).all())?) else {
        return Ok(());
    };
    let committed_bytes = change.require(&keys::blob(last.value))?.place.end();
    if committed_bytes == segment.committed_bytes {
        return Ok(());
    }
    trim(change, Segment { committed_bytes, ..segment }, u64::MAX)
}

/// Cuts a sealed segment down to what is live. What lies beyond `touched_bytes` was never written,
/// so it needs no Deallocate and is free at once.
pub(super) fn trim(
    change: &mut Change<'_>,
    mut segment: Segment,
    touched_bytes: u64,
) -> Result<(), Error> {
    let kept_bytes = if segment.live_blobs == 0 { 0 } else { segment.committed_bytes };
    let touched_bytes = touched_bytes.min(segment.capacity_bytes);
    unlist(change, &segment)?;
    let Some(Geometry::Mirrored(geometry)) = &mut segment.geometry else {
        return Err(Error::Newer(format!("segment {} has an unknown geometry", segment.id)));
    };
    for column in 0..geometry.columns.len() {
        let [kept, touched] =
            [kept_bytes, touched_bytes].map(|bytes| geometry.column_units(column, bytes));
        for strip in &mut geometry.columns[column].copies {
            let part = |from: u64, to: u64| Strip {
                first_unit: strip.first_unit + from,
                units: to - from,
                ..*strip
            };
            space::discard(change, part(kept, touched), segment.unconfirmed)?;
            space::free(change, part(touched, strip.units))?;
            strip.units = kept;
        }
    }
    if kept_bytes == 0 {
        change.delete(&keys::flaws(segment.id))?;
        return change.delete(&keys::segment(segment.id));
    }
    segment.capacity_bytes = kept_bytes;
    segment.version += 1;
    store(change, &segment)
}

/// Takes a segment out of the lists that [`store`] puts it in.
pub(super) fn unlist(change: &mut Change<'_>, segment: &Segment) -> Result<(), Error> {
    for strip in segment.strips() {
        change.delete(&keys::segment_on(strip.drive, segment.id))?;
    }
    change.delete(&keys::short_segment(segment.id))
}

/// Stores a segment, and lists it under the drives that it lies on, and as short of copies if it is.
pub(super) fn store(change: &mut Change<'_>, segment: &Segment) -> Result<(), Error> {
    let is_enough = |wanted: &mut u32| {
        segment.columns().all(|it| it.units() == 0 || it.copies.len() >= *wanted as usize)
    };
    let mut segment = segment.clone();
    segment.wanted_copies.take_if(is_enough);
    let segment = &segment;
    if segment.wanted_copies.is_some() {
        change.put(&keys::short_segment(segment.id), &segment.id)?;
    }
    for strip in segment.strips().filter(|strip| strip.units > 0) {
        change.put(&keys::segment_on(strip.drive, segment.id), &segment.id)?;
    }
    change.put(&keys::segment(segment.id), segment)
}

impl View {
    /// A segment, unless it has gone.
    pub fn segment(&self, id: SegmentId) -> Result<Option<Segment>, Error> {
        self.get(&keys::segment(id))
    }

    /// The segments after this one, in order.
    pub fn segments_after(
        &self,
        after: SegmentId,
    ) -> Result<impl Iterator<Item = Result<Segment, Error>>, Error> {
        let all = self.iter(keys::segments().from(after.value.saturating_add(1)))?;
        Ok(all.map(|record| Ok(record?.value)))
    }

    /// The segments that have a strip on this drive.
    pub fn segments_on(
        &self,
        drive: DriveId,
    ) -> Result<impl Iterator<Item = Result<Segment, Error>>, Error> {
        self.segments_on_from(drive, SegmentId::default())
    }

    /// The segments that have a strip on this drive, from `first` on.
    pub fn segments_on_from(
        &self,
        drive: DriveId,
        first: SegmentId,
    ) -> Result<impl Iterator<Item = Result<Segment, Error>>, Error> {
        let ids = self.iter(keys::segments_on(drive).from(first.value))?;
        Ok(ids.map(|record| self.require(&keys::segment(record?.value))))
    }

    /// A segment's blobs, in the order of their offsets. It is refused while the segment's fileset
    /// is moving, since only some may be here.
    pub fn blobs_in(
        &self,
        segment: SegmentId,
    ) -> Result<impl DoubleEndedIterator<Item = Result<(BlobId, BlobPlace), Error>>, Fault> {
        presence::check_segment(self, segment)?;
        Ok(self.present_blobs(segment)?)
    }

    pub(super) fn present_blobs(
        &self,
        segment: SegmentId,
    ) -> Result<impl DoubleEndedIterator<Item = Result<(BlobId, BlobPlace), Error>>, Error> {
        Ok(self.iter(keys::blobs_in(segment).all())?.map(|record| {
            let id = record?.value;
            Ok((id, self.require(&keys::blob(id))?.place))
        }))
    }

    /// Whether a copy of any file's data lies on this drive.
    pub fn holds_data(&self, drive: DriveId) -> Result<bool, Error> {
        for segment in self.segments_on(drive)? {
            if segment?.live_blobs > 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

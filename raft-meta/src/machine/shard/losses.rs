//! Which files have bytes with no good copy. Nothing leads from a blob to its files, so this reads
//! every extent and every name. It is for a thread of its own, and only when something is lost.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use flashweave_proto::{BlobId, BlobPlace, ByteRange, DriveId, InodeId, LostFile, Segment};

use crate::store::{Records, keys};
use crate::{Error, View};

/// Beyond this many blobs, enough files will have been found.
const MAX_BLOBS: usize = 1 << 18;
const MAX_RANGES: usize = 16;

/// For each blob that is hit, the ranges in it.
type Hits = BTreeMap<BlobId, Vec<Range<u64>>>;

impl View {
    /// Up to `limit` files that are hit by noted flaws, or by the loss of these drives; and whether
    /// there are more.
    pub fn lost_files(
        &self,
        drives: &BTreeSet<DriveId>,
        limit: usize,
    ) -> Result<(Vec<LostFile>, bool), Error> {
        let hits = self.hit_blobs(drives)?;
        let (mut files, mut more) = (BTreeMap::<InodeId, Vec<_>>::new(), hits.len() >= MAX_BLOBS);
        for record in self.iter(keys::all_extents().all())?.take_while(|_| !hits.is_empty()) {
            let record = record?;
            let (inode, extent) = (record.key.number(0).into(), record.value);
            let (start, length) = (u64::from(extent.blob_offset), u64::from(extent.length));
            for hit in hits.get(&extent.blob).into_iter().flatten() {
                let [from, to] = [hit.start, hit.end]
                    .map(|at| record.key.offset() + at.saturating_sub(start).min(length));
                if from < to && self.get(&keys::inode(inode))?.is_some() {
                    files.entry(inode).or_default().push(from..to);
                }
            }
            if files.len() > limit {
                (more, _) = (true, files.pop_last());
                break;
            }
        }
        let mut paths = self.paths(files.keys().copied().collect())?;
        let files = files.into_iter().map(|(inode, ranges)| LostFile {
            inode,
            path: paths.remove(&inode),
            tenant: None,
            ranges: ByteRange::joined(ranges, MAX_RANGES),
        });
        Ok((files.collect(), more))
    }

    fn hit_blobs(&self, drives: &BTreeSet<DriveId>) -> Result<Hits, Error> {
        let (flaws, mut hits) = (self.all_flaws()?, Hits::new());
        let dead_columns = |segment: &Segment| -> Vec<bool> {
            let columns = segment.columns();
            columns.map(|it| it.copies.iter().all(|strip| drives.contains(&strip.drive))).collect()
        };
        let mut ids: BTreeSet<_> =
            flaws.iter().filter(|it| !it.1.lost.is_empty()).map(|it| *it.0).collect();
        for &drive in drives {
            for segment in self.segments_on(drive)? {
                let segment = segment?;
                ids.extend(dead_columns(&segment).contains(&true).then_some(segment.id));
            }
        }
        for id in ids {
            let segment = self.require(&keys::segment(id))?;
            let (dead, Ok(geometry)) = (dead_columns(&segment), segment.mirrored()) else {
                continue;
            };
            for blob in self.present_blobs(id)? {
                let (blob, place) = blob?;
                let spans = geometry.spans(place.offset, place.footprint() as usize);
                let away = spans.filter(|span| dead[span.column]);
                let rotten = flaws.get(&id).into_iter().flat_map(|flaws| &flaws.lost).map(|lost| {
                    let [start, end] = [lost.start, lost.end]
                        .map(|at| at.clamp(place.offset, place.end()) - place.offset);
                    start..end
                });
                let ranges =
                    away.map(|it| it.within.start as u64..it.within.end as u64).chain(rotten);
                let ranges = unreadable(place, ranges.filter(|it| !it.is_empty()).collect());
                hits.extend((!ranges.is_empty()).then_some((blob, ranges)));
            }
            if hits.len() >= MAX_BLOBS {
                break;
            }
        }
        Ok(hits)
    }

    /// One path from its fileset's root, for each of these inodes that has a name.
    fn paths(&self, mut wanted: BTreeSet<InodeId>) -> Result<BTreeMap<InodeId, Vec<u8>>, Error> {
        let (mut paths, mut directories) = (BTreeMap::new(), BTreeMap::new());
        for record in self.iter(keys::all_entries().all())? {
            if wanted.is_empty() {
                break;
            }
            let record = record?;
            if wanted.remove(&record.value.inode) {
                let above = self.directory_path(record.key.number(0).into(), &mut directories)?;
                paths.insert(record.value.inode, [&above, &b"/"[..], record.key.name()].concat());
            }
        }
        Ok(paths)
    }

    fn directory_path(
        &self,
        directory: InodeId,
        known: &mut BTreeMap<InodeId, Vec<u8>>,
    ) -> Result<Vec<u8>, Error> {
        let (mut path, mut at) = (Vec::new(), directory);
        while let Some(parent) = self.require(&keys::inode(at))?.parent.filter(|_| !at.is_root()) {
            if let Some(above) = known.get(&at) {
                path.splice(..0, above.iter().copied());
                break;
            }
            for record in self.iter(keys::entries(parent).all())? {
                let record = record?;
                if record.value.inode == at {
                    path.splice(..0, [b"/", record.key.name()].concat());
                    break;
                }
            }
            at = parent;
        }
        known.insert(directory, path.clone());
        Ok(path)
    }
}

/// What cannot be read of a blob that lacks these ranges. Without its checksums, that is all of it.
fn unreadable(place: BlobPlace, lacking: Vec<Range<u64>>) -> Vec<Range<u64>> {
    let checksums_start = if place.paged { place.page_offset() - place.offset } else { 0 };
    match lacking.iter().any(|range| range.end > checksums_start) {
        true => Vec::from_iter(Some(0..place.length.into())),
        false => lacking,
    }
}

//! Drives, segments and windows for the planners' tests.

use std::sync::Arc;

use flashweave_proto::limits::ALLOCATION_UNIT_BYTES;
use flashweave_proto::segment::Geometry;
use flashweave_proto::{
    BlobPlace, Column, Drive, DriveInfo, DriveSpace, Extent, InodeId, Layout, MappedExtent,
    Mirrored, Segment, Strip,
};
use flashweave_raft_meta::Window;

use crate::shard::healing::plan::rebuild::Rebuild;
use crate::targets::survey::{Condition, Survey, Surveyed};

const DRIVE_UNITS: u64 = 1000;

/// Drives 0, 1 and so on of one pool, each with its failure domain and the allocation units in use.
pub(crate) fn survey(drives: &[(&str, u64)]) -> Survey {
    let drives = (0u64..).zip(drives).map(|(id, &(domain, used))| {
        let info = DriveInfo {
            pool: Layout::standard(1).pool,
            units: DRIVE_UNITS,
            ..DriveInfo::default()
        };
        let surveyed = Surveyed {
            drive: Drive { id: id.into(), info, ..Drive::default() },
            domain: domain.into(),
            space: DriveSpace { quota: DRIVE_UNITS, used, ..DriveSpace::default() },
            longest_strip: DRIVE_UNITS - used,
            condition: Condition::Up,
            answers: true,
            away_for: None,
            is_resting: false,
            host_room: u64::MAX,
            planned: 0,
        };
        (id.into(), surveyed)
    });
    Survey { map: Arc::default(), drives: drives.collect() }
}

pub(crate) fn set_condition(survey: &mut Survey, drive: u64, condition: Condition) {
    let it = survey.drives.get_mut(&drive.into()).unwrap();
    (it.condition, it.answers) =
        (condition, matches!(condition, Condition::Up | Condition::Leaving));
}

/// A sealed segment of one column, with a copy on each of these drives.
pub(crate) fn segment(id: u64, drives: &[u64], units: u64) -> Segment {
    let strip = |&drive: &u64| Strip { drive: drive.into(), units, ..Strip::default() };
    let columns = vec![Column { copies: drives.iter().map(strip).collect() }];
    Segment {
        id: id.into(),
        capacity_bytes: units * ALLOCATION_UNIT_BYTES,
        geometry: Some(Geometry::Mirrored(Mirrored { chunk_bytes: 1 << 20, columns })),
        ..Segment::default()
    }
}

/// The drives that a rebuild writes to.
pub(crate) fn new_drives(rebuild: &Rebuild) -> Vec<u64> {
    rebuild.swaps.iter().map(|swap| swap.new.drive.value).collect()
}

/// The start of a file, in so many whole blobs of this length.
pub(crate) fn window(blobs: u64, length: u32) -> Window {
    let extent = |number: u64| MappedExtent {
        offset: number * u64::from(length),
        extent: Extent { length, blob: number.into(), blob_offset: 0 },
        place: BlobPlace { length, ..BlobPlace::default() },
    };
    Window {
        inode: InodeId::ROOT,
        layout: Layout::standard(2),
        extents: (0..blobs).map(extent).collect(),
        held_bytes: blobs * u64::from(length),
        data_version: 1,
    }
}

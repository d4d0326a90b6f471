//! The drive's side of the map: who owns each allocation unit, and which are free. No I/O.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::ops::Range;

use flashweave_proto::limits::BLOCK_BYTES;

use super::Volume;
use super::format::{self, ENTRIES_PER_BLOCK, MAP_OFFSET, MapEntry};

/// How many allocation units are zeroed in one go, ahead of need.
const ZEROING_BATCH: u32 = 64;

pub(super) struct UnitMap {
    entries: Vec<MapEntry>,
    /// Blocks of `entries` that differ from the drive's.
    changed: BTreeSet<usize>,
    /// Free units that are known to read as zeros. The drive's size bounds this and `unknown`.
    zeroed: VecDeque<u32>,
    /// Free units with unknown contents: a crash may leave data in units that the map never
    /// recorded.
    unknown: VecDeque<Range<u32>>,
    zeroed_since_sync: bool,
}

/// What a flush must write.
pub(super) struct Changes {
    /// The drive must be synced before the blocks are written: the zeros of some newly mapped units
    /// may still be in its cache, with old data behind them.
    pub(super) sync_first: bool,
    /// The map's changed blocks, each with its offset on the drive.
    pub(super) blocks: Vec<(u64, Vec<u8>)>,
}

impl UnitMap {
    pub(super) fn new(entries: Vec<MapEntry>) -> Self {
        let free = (0..).zip(&entries).filter(|(_, entry)| entry.owner == 0).map(|(unit, _)| unit);
        Self {
            unknown: runs(free).into(),
            entries,
            changed: BTreeSet::new(),
            zeroed: VecDeque::new(),
            zeroed_since_sync: false,
        }
    }

    /// Gives an address an allocation unit, unless it has one. Fails if no zeroed unit is at hand.
    pub(super) fn try_map(&mut self, volume: &Volume, address: u32) -> bool {
        if volume.unit(address).is_none() {
            let Some(unit) = self.zeroed.pop_front() else { return false };
            self.set(unit, MapEntry { owner: volume.owner.into(), address: address.into() });
            volume.map(address, unit);
        }
        true
    }

    /// Takes the unit that would be mapped next, until [`UnitMap::put_back`].
    pub(super) fn take_next(&mut self) -> Option<u32> {
        self.zeroed.pop_front()
    }

    /// Takes back a unit that still reads as zeros.
    pub(super) fn put_back(&mut self, unit: u32) {
        self.zeroed.push_front(unit);
    }

    /// Unmaps an address, and returns its allocation unit. The unit is not free until
    /// [`UnitMap::release`].
    pub(super) fn unmap(&mut self, volume: &Volume, address: u32) -> Option<u32> {
        volume.unmap(address).inspect(|&unit| self.set(unit, MapEntry::default()))
    }

    /// Takes some free allocation units to be zeroed and then released.
    pub(super) fn take_unknown(&mut self) -> Option<Range<u32>> {
        let run = self.unknown.pop_front()?;
        let end = run.end.min(run.start + ZEROING_BATCH);
        if end < run.end {
            self.unknown.push_front(end..run.end);
        }
        Some(run.start..end)
    }

    pub(super) fn release(&mut self, units: Range<u32>, zeroed: bool) {
        if zeroed {
            self.zeroed.extend(units);
            self.zeroed_since_sync = true;
        } else {
            self.unknown.push_back(units);
        }
    }

    /// Takes the map's changed blocks. The caller must write them, and then sync.
    pub(super) fn take_changes(&mut self) -> Changes {
        let encode = |block: usize| {
            let mut bytes = vec![0; BLOCK_BYTES];
            format::encode_map(
                self.entries.chunks(ENTRIES_PER_BLOCK).nth(block).unwrap_or_default(),
                &mut bytes,
            );
            (MAP_OFFSET + (block * BLOCK_BYTES) as u64, bytes)
        };
        let blocks: Vec<_> = mem::take(&mut self.changed).into_iter().map(encode).collect();
        Changes { sync_first: mem::take(&mut self.zeroed_since_sync) && !blocks.is_empty(), blocks }
    }

    fn set(&mut self, unit: u32, entry: MapEntry) {
        self.entries[unit as usize] = entry;
        self.changed.insert(unit as usize / ENTRIES_PER_BLOCK);
    }
}

/// Joins rising numbers into ranges.
pub(super) fn runs(units: impl IntoIterator<Item = u32>) -> Vec<Range<u32>> {
    let mut runs: Vec<Range<u32>> = Vec::new();
    for unit in units {
        match runs.last_mut() {
            Some(run) if run.end == unit => run.end += 1,
            _ => runs.push(unit..unit + 1),
        }
    }
    runs
}

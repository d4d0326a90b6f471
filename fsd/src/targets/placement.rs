//! Choosing a segment's drives and size. It is a pure function of its arguments.

use std::collections::BTreeMap;

use flashweave_proto::limits::{ALLOCATION_UNIT_BYTES, MAX_STRIP_UNITS};
use flashweave_proto::{DriveId, Layout, PlacedColumn};

/// A drive mirrors with those this near to it on the ring: 16 others. That keeps down the number of
/// pairs whose joint loss would lose data, and still spreads a repair.
pub(super) const PARTNER_REACH: usize = 8;

/// One drive of the layout's pool.
#[derive(Clone, Debug)]
pub(crate) struct Candidate<'a> {
    pub(crate) drive: DriveId,
    pub(crate) domain: &'a str,
    /// Allocation units that may be taken from it. Zero for a drive that is to be placed around.
    pub(crate) room: u64,
    /// Among drives with room, the lowest goes first.
    pub(crate) rank: u64,
    /// It is on the writer's host. If any is, each column's first copy must be on such a one.
    pub(crate) is_local: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Placement {
    pub(crate) strip_units: u64,
    pub(crate) columns: Vec<PlacedColumn>,
}

/// A segment of about `wanted_bytes`. Where there is little room, it has shorter strips, and then
/// fewer columns.
pub(crate) fn place(
    candidates: &[Candidate<'_>],
    layout: &Layout,
    wanted_bytes: u64,
) -> Option<Placement> {
    let ring = Vec::from_iter(ring(candidates).into_iter().enumerate());
    let chunk_units = layout.chunk_bytes.div_ceil(ALLOCATION_UNIT_BYTES);
    let (mut columns, mut strip_units) = full_size(layout, wanted_bytes);
    loop {
        let shortest = if columns == 1 { 1 } else { chunk_units };
        if let Some(columns) = choose(&ring, ring.len(), columns, layout.copies(), strip_units) {
            return Some(Placement { strip_units, columns });
        }
        match (strip_units > shortest, columns > 1) {
            (true, _) => strip_units = (strip_units / shortest * 3 / 4).max(1) * shortest,
            (false, true) => columns /= 2,
            (false, false) => return None,
        }
    }
}

/// The number of columns and the length of the strips that a segment has where there is room.
pub(super) fn full_size(layout: &Layout, wanted_bytes: u64) -> (u64, u64) {
    let columns = wanted_bytes.div_ceil(layout.chunk_bytes).clamp(1, layout.stripe_count.into());
    let units = wanted_bytes.div_ceil(columns * ALLOCATION_UNIT_BYTES).clamp(1, MAX_STRIP_UNITS);
    let shortest =
        if columns == 1 { 1 } else { layout.chunk_bytes.div_ceil(ALLOCATION_UNIT_BYTES) };
    (columns, units.next_multiple_of(shortest))
}

/// How long the strips of one column with so many copies can be.
pub(crate) fn longest_strip(candidates: &[Candidate<'_>], copies: u32) -> u64 {
    let mut domains = BTreeMap::<_, u64>::new();
    for candidate in candidates {
        let room = domains.entry(candidate.domain).or_default();
        *room = candidate.room.max(*room);
    }
    let mut rooms = Vec::from_iter(domains.into_values());
    rooms.sort_unstable_by(|a, b| b.cmp(a));
    rooms.get((copies as usize).saturating_sub(1)).copied().unwrap_or(0)
}

/// A drive for one more copy of a column, in a failure domain that none of its `kept` copies is in.
pub(crate) fn place_copy(
    candidates: &[Candidate<'_>],
    kept: &[(DriveId, &str)],
    units: u64,
) -> Option<DriveId> {
    let ring = ring(candidates);
    let partners: Vec<_> = kept
        .iter()
        .filter_map(|(drive, _)| ring.iter().position(|it| it.drive == *drive))
        .collect();
    let fits = |&at: &usize| {
        units <= ring[at].room && kept.iter().all(|(_, domain)| *domain != ring[at].domain)
    };
    let is_far = |at| !partners.iter().all(|&other| are_near(ring.len(), at, other));
    (0..ring.len())
        .filter(fits)
        .min_by_key(|&at| (is_far(at), ring[at].rank))
        .map(|at| ring[at].drive)
}

fn are_near(ring_len: usize, a: usize, b: usize) -> bool {
    a.abs_diff(b).min(ring_len - a.abs_diff(b)) <= PARTNER_REACH
}

/// The drives in a circle, on which each failure domain's are evenly spread.
pub(super) fn ring<'c, 'a>(candidates: &'c [Candidate<'a>]) -> Vec<&'c Candidate<'a>> {
    let mut domains = BTreeMap::<_, Vec<_>>::new();
    candidates
        .iter()
        .for_each(|candidate| domains.entry(candidate.domain).or_default().push(candidate));
    let angles = domains.values().flat_map(|drives| {
        (0u64..).zip(drives).map(|(n, &drive)| (((2 * n + 1) << 32) / drives.len() as u64, drive))
    });
    let mut ring: Vec<_> = angles.collect();
    ring.sort_by_key(|&(angle, _)| angle);
    ring.into_iter().map(|(_, drive)| drive).collect()
}

/// Chooses among some of the drives of a ring of `ring_len`. Each comes with its place on that.
pub(super) fn choose(
    seats: &[(usize, &Candidate<'_>)],
    ring_len: usize,
    columns: u64,
    copies: u32,
    strip_units: u64,
) -> Option<Vec<PlacedColumn>> {
    let mut strips = vec![0; seats.len()];
    let has_local = seats.iter().any(|(_, it)| it.is_local);

    let mut column = || {
        let mut chosen: Vec<usize> = Vec::new();
        for _ in 0..copies {
            let fits = |&at: &usize| {
                let (_, drive) = seats[at];
                (strips[at] + 1) * strip_units <= drive.room
                    && (drive.is_local || !has_local || !chosen.is_empty())
                    && chosen.iter().all(|&other| seats[other].1.domain != drive.domain)
            };
            // A far partner is better than no write.
            let best = (0..seats.len()).filter(fits).min_by_key(|&at| {
                (
                    !chosen.iter().all(|&other| are_near(ring_len, seats[at].0, seats[other].0)),
                    strips[at],
                    seats[at].1.rank,
                )
            })?;
            strips[best] += 1;
            chosen.push(best);
        }
        Some(PlacedColumn { drives: chosen.into_iter().map(|at| seats[at].1.drive).collect() })
    };
    (0..columns).map(|_| column()).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use flashweave_proto::Layout;

    use super::{Candidate, place};

    const DOMAINS: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

    fn drives(domains: usize, each: usize, room: u64) -> Vec<Candidate<'static>> {
        (0..domains * each)
            .map(|n| Candidate {
                drive: (n as u64).into(),
                domain: DOMAINS[n / each],
                room,
                rank: 0,
                is_local: false,
            })
            .collect()
    }

    #[test]
    fn copies_never_share_a_failure_domain_and_no_drive_is_overfilled() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut candidates = drives(random.usize(1..=6), random.usize(1..=4), 0);
            candidates.iter_mut().for_each(|drive| {
                (drive.room, drive.rank) = (random.u64(0..4) * random.u64(0..100), random.u64(..))
            });
            let layout = Layout {
                stripe_count: random.u32(1..=16),
                chunk_bytes: 4096 << random.u32(0..=14),
                ..Layout::standard(random.u32(1..=3))
            };
            let with_room: BTreeSet<_> = candidates
                .iter()
                .filter(|drive| drive.room > 0)
                .map(|drive| drive.domain)
                .collect();
            let placement = place(&candidates, &layout, 1 << random.u32(0..40));
            assert_eq!(placement.is_some(), with_room.len() >= layout.copies() as usize);
            let Some(placement) = placement else { continue };
            assert!(
                placement.columns.len() == 1
                    || (placement.strip_units << 20).is_multiple_of(layout.chunk_bytes)
            );
            for column in placement.columns {
                let domains: BTreeSet<_> = column
                    .drives
                    .iter()
                    .map(|drive| candidates[drive.value as usize].domain)
                    .collect();
                assert_eq!(domains.len(), layout.copies() as usize);
                for drive in column.drives {
                    let room = &mut candidates[drive.value as usize].room;
                    *room = room.checked_sub(placement.strip_units).expect("overfilled");
                }
            }
        }
    }

    #[test]
    fn more_columns_than_drives_share_the_drives_evenly() {
        let placement = place(
            &drives(4, 1, 1000),
            &Layout { stripe_count: 8, ..Layout::standard(2) },
            32 << 20,
        )
        .unwrap();
        assert_eq!((placement.columns.len(), placement.strip_units), (8, 4));
        for drive in 0..4 {
            assert_eq!(
                placement
                    .columns
                    .iter()
                    .filter(|column| column.drives.contains(&drive.into()))
                    .count(),
                4
            );
        }
    }

    #[test]
    fn local_drives_take_one_copy_of_each_column_even_if_the_strips_must_be_shorter() {
        for (room, strip_units) in [(1000, 8), (8, 4)] {
            let mut candidates = drives(4, 2, 1000);
            for drive in &mut candidates[2..4] {
                (drive.is_local, drive.rank, drive.room) = (true, u64::MAX, room);
            }
            let placement = place(&candidates, &Layout::standard(2), 32 << 20).unwrap();
            let strips_on = |drive: u64| {
                placement.columns.iter().filter(|it| it.drives.contains(&drive.into())).count()
            };
            assert_eq!((placement.columns.len(), placement.strip_units), (4, strip_units));
            assert_eq!([2, 3].map(strips_on), [2, 2]);
        }
    }

    #[test]
    fn a_drive_pairs_with_at_most_sixteen_others() {
        let (mut random, mut candidates) = (fastrand::Rng::with_seed(2), drives(6, 12, 1000));
        let mut partners = BTreeMap::<_, BTreeSet<_>>::new();
        for _ in 0..2000 {
            candidates.iter_mut().for_each(|drive| drive.rank = random.u64(..));
            for column in place(&candidates, &Layout::standard(3), 1 << 30).unwrap().columns {
                column.drives.iter().for_each(|&drive| {
                    partners
                        .entry(drive)
                        .or_default()
                        .extend(column.drives.iter().copied().filter(|&other| other != drive))
                });
            }
        }
        assert_eq!(partners.len(), 72);
        assert!(partners.values().all(|others| (8..=16).contains(&others.len())));
    }
}

//! Where each writer may write: the strips that are leased to it.
//!
//! [`LeaseBook`] lies in the target's directory, and is changed under its lock. Each queue has a copy of
//! its writer's strips in a [`LeaseView`], which it renews only when a command lies outside them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use flashweave_proto::limits::{ALLOCATION_UNIT_BYTES, MAX_COPIES};
use flashweave_proto::{
    Cluster, Confinement, GroupId, LeasedStrip, Leases, SegmentId, TenantId, WriterLeases,
};

use crate::{Amendment, Writers, lock};

/// A bit in [`Lease::touched`] that forbids further writes.
const CLOSED: u64 = 1 << 63;

/// What one shard has said of some writers' strips.
pub struct LeaseList {
    shard: GroupId,
    version: u64,
    is_whole: bool,
    /// Each with its host NQN.
    writers: Vec<(String, WriterLeases)>,
}

/// One leased strip.
struct Lease {
    segment: SegmentId,
    nsid: u32,
    units: Range<u64>,
    copies: u32,
    /// How many of its allocation units have been reached by commands, with [`CLOSED`] as the top
    /// bit.
    touched: AtomicU64,
}

/// A writer's leases, sorted by namespace and address.
type Strips = Arc<[Arc<Lease>]>;

/// One writer's leases.
pub(crate) struct Holdings {
    /// Whether the writer's shard sends leases. A shard of an older release does not, and then its
    /// writers may write anywhere.
    is_binding: Arc<AtomicBool>,
    /// The strips, and the version of the list that they came from.
    strips: Mutex<(u64, Strips)>,
}

/// The leases of all writers.
#[derive(Default)]
pub(crate) struct LeaseBook(BTreeMap<GroupId, ShardLeases>);

#[derive(Default)]
struct ShardLeases {
    is_binding: Arc<AtomicBool>,
    has_had_all: bool,
    /// By host NQN.
    writers: BTreeMap<String, Arc<Holdings>>,
    /// Those of the writers that may not be on the allow-list.
    doubtful: BTreeSet<String>,
}

/// One queue's cached copy of its writer's leases.
pub(crate) struct LeaseView {
    holdings: Arc<Holdings>,
    known: RefCell<Strips>,
}

impl LeaseList {
    pub(crate) fn new(cluster_id: u64, shard: GroupId, leases: Leases) -> Self {
        let (cluster, Leases { version, writers, is_whole }) =
            (Cluster::with_id(cluster_id), leases);
        let writers = writers.into_iter().map(|it| (cluster.writer_nqn(shard, it.writer), it));
        Self { shard, version, is_whole, writers: writers.collect() }
    }

    /// The allocation units that writers say they have not touched, in the strips that they give
    /// back.
    pub(crate) fn untouched(&self) -> impl Iterator<Item = (TenantId, u32, Range<u64>)> {
        self.writers.iter().flat_map(|(_, writer)| {
            writer.strips.iter().filter_map(|strip| {
                let all = units_of(strip);
                Some((
                    writer.tenant,
                    strip.nsid,
                    all.start.saturating_add(strip.touched_units?)..all.end,
                ))
            })
        })
    }
}

fn units_of(strip: &LeasedStrip) -> Range<u64> {
    strip.first_unit..strip.first_unit.saturating_add(strip.units)
}

impl Lease {
    fn new(strip: &LeasedStrip) -> Self {
        Self {
            segment: strip.segment,
            nsid: strip.nsid,
            units: units_of(strip),
            copies: strip.copies.clamp(1, MAX_COPIES),
            touched: AtomicU64::new(0),
        }
    }

    fn is_open(&self) -> bool {
        self.touched.load(SeqCst) & CLOSED == 0
    }

    /// Forbids further writes, and returns how many of the allocation units were touched.
    fn close(&self) -> u64 {
        self.touched.fetch_or(CLOSED, SeqCst) & !CLOSED
    }

    /// Records that a command reaches up to the allocation unit `end`. Returns false if the lease
    /// is closed.
    fn touch(&self, end: u64) -> bool {
        let reached = end - self.units.start;
        let raise = |touched| (touched < reached).then_some(reached);
        let (Ok(before) | Err(before)) = self.touched.try_update(SeqCst, SeqCst, raise);
        before & CLOSED == 0
    }
}

impl Holdings {
    /// Replaces its strips, unless it has later ones, and closes those that are given back. Tells
    /// whether one of them was touched further than is said.
    ///
    /// A strip that stays keeps its state, so a lease that is repeated does not open it again.
    fn replace(&self, version: u64, strips: &[LeasedStrip]) -> bool {
        let (known, current) = &mut *lock(&self.strips);
        let mut old = BTreeMap::from_iter(
            current.iter().map(|it| ((it.segment, it.nsid, it.units.start), it.clone())),
        );
        let (mut new, mut overran) = (Vec::new(), false);
        for strip in strips {
            let kept = old.remove(&(strip.segment, strip.nsid, strip.first_unit));
            let lease = kept.unwrap_or_else(|| Arc::new(Lease::new(strip)));
            overran |= strip.touched_units.is_some_and(|said| lease.close() > said);
            new.push(lease);
        }
        if version >= *known {
            old.values().for_each(|gone| _ = gone.close());
            new.sort_by_key(|it| (it.nsid, it.units.start));
            (*known, *current) = (version, new.into());
        }
        overran
    }
}

impl ShardLeases {
    /// Drops the leases of the doubtful writers that an allow-list lacks. `read_at` is the log index
    /// that the list was read at.
    fn prune(&mut self, admitted: &Writers, read_at: u64) {
        for nqn in std::mem::take(&mut self.doubtful) {
            // A new writer's leases may have overtaken an allow-list that does not have it yet.
            let is_newer = self.writers.get(&nqn).is_some_and(|it| lock(&it.strips).0 > read_at);
            match (admitted.contains_key(&nqn), is_newer) {
                (true, _) => {}
                (false, true) => _ = self.doubtful.insert(nqn),
                (false, false) => _ = self.writers.remove(&nqn),
            }
        }
    }
}

impl LeaseBook {
    /// A writer's leases, which may be yet to come.
    pub(crate) fn holdings(&mut self, shard: GroupId, host_nqn: &str) -> Arc<Holdings> {
        let ShardLeases { is_binding, writers, doubtful, .. } = self.0.entry(shard).or_default();
        let new = || {
            doubtful.insert(host_nqn.to_owned());
            Arc::new(Holdings { is_binding: is_binding.clone(), strips: Mutex::default() })
        };
        writers.entry(host_nqn.to_owned()).or_insert_with(new).clone()
    }

    /// Puts a list in force, and tells whether a strip that it gives back was touched further than it says.
    pub(crate) fn update(&mut self, list: &LeaseList) -> bool {
        self.0.entry(list.shard).or_default().has_had_all |= list.is_whole;
        let mut overran = false;
        for (nqn, writer) in &list.writers {
            overran |= self.holdings(list.shard, nqn).replace(list.version, &writer.strips);
        }
        overran
    }

    /// Whether an allow-list that comes with this list would admit writers whose strips have not
    /// arrived.
    pub(crate) fn awaits_all(&self, list: &LeaseList) -> bool {
        !list.is_whole && !self.0.get(&list.shard).is_some_and(|it| it.has_had_all)
    }

    /// Follows a shard's allow-list, and the leases that came with it.
    pub(crate) fn admit(&mut self, shard: GroupId, admitted: &Writers, list: Option<&LeaseList>) {
        if let Some(list) = list {
            self.update(list);
        }
        let leases = self.0.entry(shard).or_default();
        leases.is_binding.store(list.is_some(), SeqCst);
        leases.doubtful.extend(leases.writers.keys().cloned());
        leases.prune(admitted, list.map_or(u64::MAX, |it| it.version));
    }

    /// Follows an amendment, which has left these writers admitted.
    pub(crate) fn amend(&mut self, shard: GroupId, admitted: &Writers, amendment: &Amendment) {
        let leases = self.0.entry(shard).or_default();
        leases.doubtful.extend(amendment.removed.iter().cloned());
        leases.prune(admitted, amendment.read_at);
    }

    pub(crate) fn confinement(&self) -> Confinement {
        let whole = self.0.iter().filter(|(_, it)| it.has_had_all);
        Confinement { shards: whole.map(|(&shard, _)| shard).collect() }
    }
}

impl LeaseView {
    pub(crate) fn new(holdings: Arc<Holdings>) -> Self {
        Self { holdings, known: RefCell::default() }
    }

    /// How many copies a write of these bytes has. `claimed` is what its host says.
    pub(crate) fn copies(&self, nsid: u32, bytes: &Range<u64>, claimed: u32) -> u32 {
        match self.holdings.is_binding.load(SeqCst) {
            true => self.with_lease(nsid, bytes, |it| it.copies).unwrap_or(1),
            false => claimed,
        }
    }

    /// Whether these bytes may be changed now. If so, they count as touched.
    pub(crate) fn claim(&self, nsid: u32, bytes: &Range<u64>) -> bool {
        let end = bytes.end.div_ceil(ALLOCATION_UNIT_BYTES);
        bytes.is_empty()
            || !self.holdings.is_binding.load(SeqCst)
            || self.with_lease(nsid, bytes, |it| it.touch(end)) == Some(true)
    }

    /// Visits the open lease that has all of these bytes.
    fn with_lease<T>(
        &self,
        nsid: u32,
        bytes: &Range<u64>,
        visit: impl Fn(&Lease) -> T,
    ) -> Option<T> {
        let (first, end) =
            (bytes.start / ALLOCATION_UNIT_BYTES, bytes.end.div_ceil(ALLOCATION_UNIT_BYTES));
        let search = || {
            let known = self.known.borrow();
            let after = known.partition_point(|it| (it.nsid, it.units.start) <= (nsid, first));
            let lease = known[..after].last()?;
            (lease.nsid == nsid && end <= lease.units.end && lease.is_open()).then(|| visit(lease))
        };
        search().or_else(|| {
            self.known.replace(lock(&self.holdings.strips).1.clone());
            search()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARD: GroupId = GroupId::ROOT_SHARD;

    /// One writer's strips of four allocation units, each by its segment, its address, and what is said to be touched.
    fn list(version: u64, strips: &[(u64, u64, Option<u64>)]) -> LeaseList {
        let strip = |&(segment, first_unit, touched_units): &(u64, _, _)| LeasedStrip {
            segment: segment.into(),
            nsid: 1,
            first_unit,
            units: 4,
            copies: 2,
            touched_units,
        };
        let writer =
            WriterLeases { strips: strips.iter().map(strip).collect(), ..WriterLeases::default() };
        LeaseList::new(1, SHARD, Leases { version, writers: vec![writer], is_whole: false })
    }

    fn view(book: &mut LeaseBook, list: Option<&LeaseList>) -> LeaseView {
        let nqn = Cluster::with_id(1).writer_nqn(SHARD, 0.into());
        book.admit(SHARD, &[(nqn.clone(), None)].into(), list);
        LeaseView::new(book.holdings(SHARD, &nqn))
    }

    fn unit(number: u64) -> Range<u64> {
        number * ALLOCATION_UNIT_BYTES..(number + 1) * ALLOCATION_UNIT_BYTES
    }

    #[test]
    fn a_late_or_repeated_list_neither_takes_a_lease_nor_opens_a_closed_one() {
        let mut book = LeaseBook::default();
        book.update(&list(5, &[(1, 8, None)]));
        book.admit(SHARD, &Writers::new(), Some(&list(4, &[])));
        let view = view(&mut book, Some(&list(4, &[])));
        assert!(view.claim(1, &unit(9)) && !view.claim(2, &unit(9)));
        assert!(book.update(&list(6, &[(1, 8, Some(1))])), "it has touched two");
        book.update(&list(7, &[(1, 8, None)]));
        assert!(!view.claim(1, &unit(8)));
        book.update(&list(8, &[(2, 8, None)]));
        assert!(view.claim(1, &unit(8)), "the address is leased anew");
        assert!(!book.update(&list(9, &[(2, 8, Some(1))])));
    }

    #[test]
    fn a_writer_is_taken_at_its_word_only_while_its_shard_sends_no_leases() {
        let mut book = LeaseBook::default();
        let outcome = |view: LeaseView| {
            (view.claim(1, &unit(0)), [0, 8].map(|at| view.copies(1, &unit(at), 3)))
        };
        assert_eq!(outcome(view(&mut book, None)), (true, [3, 3]));
        assert_eq!(outcome(view(&mut book, Some(&list(1, &[(1, 8, None)])))), (false, [1, 2]));
    }
}

//! Placing a segment in a large cluster, with work that does not depend on the number of drives.
//!
//! A recent survey is kept, with each pool's ring. A lease chooses among the drives on one arc of the
//! ring, and then looks afresh at just those that it has chosen.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use flashweave_proto::limits::MAX_STRIP_UNITS;
use flashweave_proto::{Allowance, DriveId, Failure, Layout};

use crate::targets::placement::{Candidate, PARTNER_REACH, Placement, choose, full_size, ring};
use crate::targets::survey::{Survey, Surveyed};

/// So many arcs are tried before a lease goes by a survey of all drives.
const ATTEMPTS: usize = 4;

/// A survey that may be out of date, arranged for placing.
pub(crate) struct Rings {
    survey: Survey,
    pools: BTreeMap<String, Ring>,
    machines: BTreeMap<IpAddr, BTreeSet<DriveId>>,
}

struct Ring {
    drives: Vec<DriveId>,
    places: BTreeMap<DriveId, usize>,
    /// The places that an arc may lie around: those of the drives that had the most room.
    centres: Vec<usize>,
    overdraft: u64,
}

/// What a lease asks for.
pub(crate) struct Wish<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) wanted_bytes: u64,
    /// The writer's host, if its drives go first.
    pub(crate) machine: Option<IpAddr>,
    /// How many allocation units a drive may give.
    pub(crate) room: &'a dyn Fn(&Surveyed) -> u64,
    /// Whether a drive on the writer's host is still preferred.
    pub(crate) is_preferred: &'a dyn Fn(&Surveyed) -> bool,
}

impl Rings {
    pub(crate) fn new(survey: Survey) -> Self {
        let names = BTreeSet::from_iter(survey.drives.values().map(|it| &it.drive.info.pool));
        let pools =
            names.into_iter().map(|name| (name.clone(), Ring::new(&survey, name))).collect();
        Self { machines: survey.drives_by_machine(), survey, pools }
    }

    /// A pool's [overdraft](Survey::overdraft) at the time of the survey.
    pub(crate) fn overdraft(&self, pool: &str) -> u64 {
        self.pools.get(pool).map_or(0, |it| it.overdraft)
    }

    /// A segment of the full size and with all copies, if one is found on a few arcs. `look` tells
    /// how a drive is now.
    pub(crate) fn place(
        &mut self,
        wish: &Wish<'_>,
        random: impl Fn() -> u64,
        look: impl Fn(DriveId) -> Result<Surveyed, Failure>,
    ) -> Result<Option<Placement>, Failure> {
        for _ in 0..ATTEMPTS {
            if let Some(placement) = self.propose(wish, &random)
                && self.confirm(wish, &placement, &look)?
            {
                return Ok(Some(placement));
            }
        }
        Ok(None)
    }

    fn propose(&self, wish: &Wish<'_>, random: impl Fn() -> u64) -> Option<Placement> {
        let (pool, copies) = (&wish.layout.pool, wish.layout.copies());
        let (ring, drives) = (self.pools.get(pool)?, &self.survey.drives);
        let (columns, strip_units) = full_size(wish.layout, wish.wanted_bytes);
        let on_host = wish.machine.and_then(|it| self.machines.get(&it)).into_iter().flatten();
        let local = on_host.filter(|it| (wish.is_preferred)(&drives[it]));
        let local = BTreeSet::from_iter(local.filter_map(|it| ring.places.get(it).copied()));
        let places = if local.is_empty() {
            let centre = *ring.centres.get(random() as usize % ring.centres.len().max(1))?;
            BTreeSet::from_iter(
                ring.arc(centre, PARTNER_REACH + columns as usize * copies as usize),
            )
        } else {
            local.iter().flat_map(|&centre| ring.arc(centre, PARTNER_REACH)).collect()
        };
        let candidates = Vec::from_iter(places.iter().map(|place| {
            let it = &drives[&ring.drives[*place]];
            let room = if it.is_in(pool) { (wish.room)(it) } else { 0 };
            Candidate { is_local: local.contains(place), ..it.candidate(random(), room) }
        }));
        let seats = Vec::from_iter(places.into_iter().zip(&candidates));
        let columns = choose(&seats, ring.drives.len(), columns, copies, strip_units)?;
        Some(Placement { strip_units, columns })
    }

    /// Brings a placement's drives up to date, and tells whether they can still take it.
    fn confirm(
        &mut self,
        wish: &Wish<'_>,
        placement: &Placement,
        look: impl Fn(DriveId) -> Result<Surveyed, Failure>,
    ) -> Result<bool, Failure> {
        let (mut needs, mut holds) = (BTreeMap::<_, u64>::new(), true);
        for &drive in placement.columns.iter().flat_map(|it| &it.drives) {
            *needs.entry(drive).or_default() += placement.strip_units;
        }
        for (drive, units) in needs {
            let now = look(drive)?;
            holds &= now.is_in(&wish.layout.pool)
                && now.domain == self.survey.drives[&drive].domain
                && units <= (wish.room)(&now);
            self.survey.drives.insert(drive, now);
        }
        Ok(holds)
    }
}

impl Ring {
    fn new(survey: &Survey, pool: &str) -> Self {
        let room = |it: &Surveyed| it.room(Allowance::Quota).min(MAX_STRIP_UNITS);
        let candidates = survey.candidates(pool, || 0, room);
        let ring = ring(&candidates);
        let enough = ring.iter().map(|it| it.room).max().unwrap_or(0).div_ceil(2);
        Self {
            drives: ring.iter().map(|it| it.drive).collect(),
            places: ring.iter().map(|it| it.drive).zip(0..).collect(),
            centres: (0..ring.len()).filter(|&place| ring[place].room >= enough).collect(),
            overdraft: survey.overdraft(pool),
        }
    }

    /// The places within `reach` of one, on either side.
    fn arc(&self, centre: usize, reach: usize) -> impl Iterator<Item = usize> + use<> {
        let len = self.drives.len();
        let first = centre + len - reach.min(len);
        (first..first + len.min(2 * reach + 1)).map(move |place| place % len)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use flashweave_proto::{Drive, DriveInfo, DriveSpace};

    use super::*;
    use crate::targets::survey::Condition;

    const UNITS: u64 = 100_000;

    /// A drive of a cluster that has ten on each host.
    fn drive(id: u64, used: u64) -> Surveyed {
        let info = DriveInfo { pool: Layout::standard(1).pool, units: UNITS, ..Default::default() };
        Surveyed {
            drive: Drive { id: id.into(), info, ..Drive::default() },
            domain: (id / 10).to_string(),
            space: DriveSpace { quota: UNITS, used, ..DriveSpace::default() },
            longest_strip: UNITS - used,
            condition: Condition::Up,
            answers: true,
            away_for: None,
            is_resting: false,
            host_room: u64::MAX,
            planned: 0,
        }
    }

    /// Rings that were made once, and what the drives hold by now.
    struct Cluster {
        rings: Rings,
        used: Vec<u64>,
        random: RefCell<fastrand::Rng>,
        /// How often a drive was weighed, and how often one was looked at afresh.
        work: [Cell<u64>; 2],
    }

    impl Cluster {
        fn new(used: Vec<u64>) -> Self {
            let drives = (0..).zip(&used).map(|(id, &used)| (id.into(), drive(id, used))).collect();
            let rings = Rings::new(Survey { map: Default::default(), drives });
            Self {
                rings,
                used,
                random: fastrand::Rng::with_seed(1).into(),
                work: Default::default(),
            }
        }

        /// Leases four columns of 64 allocation units, with two copies.
        fn lease(&mut self, machine: Option<IpAddr>) -> Option<Vec<[u64; 2]>> {
            let count = |kind: usize| self.work[kind].set(self.work[kind].get() + 1);
            let room = |it: &Surveyed| {
                count(0);
                it.room(Allowance::Quota)
            };
            let look = |id: DriveId| {
                count(1);
                Ok(drive(id.value, self.used[id.value as usize]))
            };
            let layout = &Layout::standard(2);
            let wish = Wish {
                layout,
                wanted_bytes: 256 << 20,
                machine,
                room: &room,
                is_preferred: &|_| true,
            };
            let random = || self.random.borrow_mut().u64(..);
            let columns = self.rings.place(&wish, random, look).unwrap()?.columns;
            let pairs = Vec::from_iter(columns.iter().map(|it| [0, 1].map(|n| it.drives[n].value)));
            pairs.iter().flatten().for_each(|&drive| self.used[drive as usize] += 64);
            Some(pairs)
        }
    }

    #[test]
    fn a_lease_looks_at_no_more_drives_among_five_thousand_than_among_fifty() {
        let [few, many] = [50, 5000].map(|drives| {
            let mut cluster = Cluster::new(vec![0; drives]);
            cluster.lease(None).unwrap();
            cluster.work.map(Cell::into_inner)
        });
        assert_eq!((few, many[1]), (many, 8));
    }

    #[test]
    fn drives_fill_evenly_and_each_pairs_with_sixteen_others_at_most_in_other_domains() {
        let mut cluster = Cluster::new(vec![0; 500]);
        let mut partners = BTreeMap::<_, BTreeSet<_>>::new();
        for [one, other] in Vec::from_iter((0..20_000).flat_map(|_| cluster.lease(None).unwrap())) {
            assert_ne!(one / 10, other / 10);
            partners.entry(one).or_default().insert(other);
            partners.entry(other).or_default().insert(one);
        }
        assert!(partners.values().all(|it| (8..=16).contains(&it.len())));
        let spread = cluster.used.iter().max().unwrap() - cluster.used.iter().min().unwrap();
        assert!(spread < UNITS / 50, "the drives differ by {spread} allocation units");
    }

    #[test]
    fn a_drive_that_has_filled_since_the_survey_is_not_chosen() {
        let mut cluster = Cluster::new(vec![0; 40]);
        cluster.used.iter_mut().step_by(3).for_each(|used| *used = UNITS - 63);
        let pairs = Vec::from_iter((0..50).filter_map(|_| cluster.lease(None)).flatten());
        assert!(pairs.len() >= 4 * 48 && pairs.iter().flatten().all(|drive| drive % 3 > 0));
    }

    #[test]
    fn the_few_drives_that_have_room_are_found() {
        let mut cluster =
            Cluster::new((0..500).map(|id| if id < 480 { UNITS } else { 0 }).collect());
        assert!((0..100).all(|_| cluster.lease(None).is_some()));
    }

    #[test]
    fn the_first_copies_go_to_different_drives_of_the_writers_host() {
        let (mut cluster, machine) = (Cluster::new(vec![0; 500]), IpAddr::from([127, 0, 0, 1]));
        cluster.rings.machines.insert(machine, (70..80).map(DriveId::from).collect());
        let firsts =
            BTreeSet::from_iter(cluster.lease(Some(machine)).unwrap().iter().map(|it| it[0]));
        assert!(firsts.len() == 4 && firsts.iter().all(|drive| drive / 10 == 7));
    }
}

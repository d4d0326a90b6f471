//! Leasing a segment: place it, log it, and admit its writer on its targets.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use flashweave_proto::{
    Allowance, Code, DriveId, Failure, Layout, LeaseSegment, Origin, PlaceSegment, Refusal,
    Segment, TenantId, expect_reply,
};
use flashweave_raft_meta::Group;
use flashweave_reactor::Handle;

use crate::config::Config;
use crate::group::handles::{GroupHandles, is_first};
use crate::process::registry_reader::RegistryReader;
use crate::shard::space::freeing::Freeing;
use crate::shard::space::layouts::{is_working, within_reach};
use crate::shard::space::pressure::{Pressure, Want};
use crate::shard::space::raw_shares::RawShares;
use crate::shard::space::refusals::Refusals;
use crate::shard::space::shares::ShareBalancer;
use crate::targets::admission::Admission;
use crate::targets::inventory::Inventory;
use crate::targets::placement::{Placement, place};
use crate::targets::rings::{Rings, Wish};
use crate::targets::survey::{Condition, Survey, Surveyed};

/// One lease takes at most this fraction of what a drive has left, so that it starves no other
/// writer.
const FAIR_DIVISOR: u64 = 4;
/// A drive on the writer's own host is preferred only while it has this many allocation units left.
const LOCAL_UNITS: u64 = 16;
/// While any lease has been placed this lately, one that waits for a grant is only queueing.
const PROGRESS: Duration = Duration::from_secs(5);
const QUEUE_PAUSE: Duration = Duration::from_millis(100);
/// The time in which the other shards give up what they do not use of a drive that has filled.
const YIELDING: Duration = Duration::from_millis(1500);
/// With no more drives than this, surveying them all costs a lease no more than an arc would.
const FEW_DRIVES: usize = 16;
/// How often the rings are made anew, and for how long they are used if that fails.
const RINGS_RENEWAL: Duration = Duration::from_secs(2);
const RINGS_LIFETIME: Duration = Duration::from_secs(10);

/// How many allocation units a drive may give.
type Room<'a> = dyn Fn(&Surveyed) -> u64 + 'a;

/// Leases segments to clients' writers.
pub(crate) struct Allocator {
    handle: Handle,
    config: Rc<Config>,
    registry: Rc<RegistryReader>,
    shard: Rc<Group>,
    inventory: Rc<Inventory>,
    admission: Rc<Admission>,
    shares: Rc<ShareBalancer>,
    raw_shares: Rc<RawShares>,
    freeing: Rc<Freeing>,
    pressure: Rc<Pressure>,
    /// With the time of their survey. A cluster of few drives has none.
    rings: RefCell<Option<(Instant, Rings)>>,
    /// The allocation units of leases that are on their way through the log.
    planned: RefCell<BTreeMap<DriveId, u64>>,
    /// When a lease first found no space, since the last one that did.
    starved_since: Cell<Option<Instant>>,
    refusals: Refusals,
}

impl Allocator {
    pub(crate) fn new(
        handles: &GroupHandles,
        inventory: &Rc<Inventory>,
        admission: &Rc<Admission>,
        shares: &Rc<ShareBalancer>,
        raw_shares: &Rc<RawShares>,
        freeing: &Rc<Freeing>,
        pressure: &Rc<Pressure>,
    ) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            config: handles.process.config.clone(),
            registry: handles.registry.clone(),
            shard: handles.group.clone(),
            inventory: inventory.clone(),
            admission: admission.clone(),
            shares: shares.clone(),
            raw_shares: raw_shares.clone(),
            freeing: freeing.clone(),
            pressure: pressure.clone(),
            rings: RefCell::default(),
            planned: RefCell::default(),
            starved_since: Cell::default(),
            refusals: Refusals::default(),
        }
    }

    /// Why leases have lately been refused.
    pub(crate) fn refusals(&self) -> Vec<Refusal> {
        self.refusals.lately(self.handle.now())
    }

    /// Surveys the drives of a large cluster now and then, so that its leases need not.
    pub(crate) async fn renew_rings(&self) -> Result<(), Failure> {
        let is_fresh = |(made, _): &(Instant, _)| self.handle.now() - *made < RINGS_RENEWAL;
        if self.registry.map()?.drives.len() > FEW_DRIVES
            && !self.rings.borrow().as_ref().is_some_and(is_fresh)
        {
            let rings = Rings::new(self.inventory.survey().await?);
            self.rings.replace(Some((self.handle.now(), rings)));
        }
        Ok(())
    }

    pub(crate) async fn lease(
        &self,
        origin: Origin,
        machine: Option<IpAddr>,
        mut request: LeaseSegment,
    ) -> Result<Segment, Failure> {
        request.layout.check()?;
        let remembered = self.shard.view()?.remembered(origin)?;
        let reply = match remembered {
            Some(reply) => reply,
            None => {
                let tenant = origin.owner.map_or(TenantId::DEFAULT, |it| it.tenant);
                self.admission.check_may_hold_more(request.writer)?;
                request.wanted_bytes = self.raw_shares.within_share(tenant, &request).await?;
                let plan = self.plan(tenant.stored(), machine, &request).await;
                self.refusals.note(&request.layout, plan.as_ref().err(), self.handle.now());
                let plan = plan?;
                let _earmark = Earmark::new(self, &plan);
                self.shard.propose(Some(origin), plan.into()).await?
            }
        };
        let segment: Segment = expect_reply(reply)?;
        // The segment cannot simply be taken back: a retry of this call may have handed it out.
        let admitted = self.admission.admit(segment.writer.unwrap_or_default(), segment.strips());
        admitted.await.map_err(|failure| {
            Failure::new(Code::LeaseLost, format!("a target did not admit the writer: {failure}"))
        })?;
        Ok(segment)
    }

    async fn plan(
        &self,
        tenant: Option<TenantId>,
        machine: Option<IpAddr>,
        request: &LeaseSegment,
    ) -> Result<PlaceSegment, Failure> {
        if let Some(fileset) = request.fileset {
            self.shard.view()?.check_serves(fileset)?;
        } else if !is_first(&self.shard) {
            return Err(Code::Moved.into());
        }
        let machine = machine.filter(|_| self.config.prefer_local);
        let placement = match self.place_on_arc(machine, request)? {
            Some(placement) => placement,
            None => self.place_anywhere(machine, request).await?,
        };
        let (layout, owner) = (&request.layout, tenant.unwrap_or(TenantId::DEFAULT));
        self.starved_since.take();
        self.pressure.note_lease(owner, &layout.pool);
        let is_short =
            placement.columns.iter().any(|it| it.drives.len() < layout.copies() as usize);
        Ok(PlaceSegment {
            writer: request.writer,
            chunk_bytes: layout.chunk_bytes,
            strip_units: placement.strip_units,
            columns: placement.columns,
            wanted_copies: is_short.then(|| layout.copies()),
            allowance: None,
            fileset: request.fileset.and_then(|it| it.stored(owner)),
            tenant,
        })
    }

    /// Places a segment by looking at a few drives, if the cluster is large and those have room.
    fn place_on_arc(
        &self,
        machine: Option<IpAddr>,
        request: &LeaseSegment,
    ) -> Result<Option<Placement>, Failure> {
        let mut rings = self.rings.borrow_mut();
        let rings = rings.as_mut().filter(|(made, _)| self.handle.now() - *made < RINGS_LIFETIME);
        let Some((_, rings)) = rings else { return Ok(None) };
        let (map, view) = (self.registry.map()?, self.shard.view()?);
        let terms = self.terms(request, rings.overdraft(&request.layout.pool));
        let wish = Wish {
            layout: &request.layout,
            wanted_bytes: request.wanted_bytes,
            machine,
            room: &|it| terms.room_unless_avoided(it),
            is_preferred: &|it| terms.is_preferred(it),
        };
        let look =
            |id| self.inventory.survey_drive(&map, &view, map.drive(id).ok_or(Code::Internal)?);
        rings.place(&wish, || self.handle.random(), look)
    }

    /// Places a segment by a survey of all drives. Where it must, the segment is smaller or has fewer
    /// copies than was asked for.
    async fn place_anywhere(
        &self,
        machine: Option<IpAddr>,
        request: &LeaseSegment,
    ) -> Result<Placement, Failure> {
        // If the registry is out of reach, what has been granted may still do.
        drop(self.handle.timeout(Duration::from_millis(250), self.shares.balance()).await);
        let survey = self.inventory.survey().await?;
        let layout = &match within_reach(&survey, &request.layout) {
            // Every writer asks again at once, for as long as the outage lasts.
            Err(failure) if failure.code() == Code::Busy => {
                self.handle.sleep(QUEUE_PAUSE).await;
                return Err(failure);
            }
            layout => layout?,
        };
        let (pool, terms) = (&layout.pool, self.terms(request, survey.overdraft(&layout.pool)));
        let local = machine.and_then(|ip| survey.drives_by_machine().remove(&ip));
        // A local drive that only lacks a grant is waited for, as a whole pool would be.
        let mut local = local.unwrap_or_default();
        local.retain(|drive| survey.drives.get(drive).is_some_and(|it| terms.is_preferred(it)));
        let try_with = |room: &Room<'_>| {
            let mut candidates = survey.candidates(pool, || self.handle.random(), room);
            candidates.iter_mut().for_each(|it| it.is_local = local.contains(&it.drive));
            place(&candidates, layout, request.wanted_bytes)
        };
        let placement = try_with(&|it| terms.room_unless_avoided(it));
        if let Some(placement) = placement.or_else(|| try_with(&|it| terms.room(it))) {
            return Ok(placement);
        }
        let potential = |it: &Surveyed| terms.potential(it);
        Err(self.refusal(&survey, layout, &potential, &|room| try_with(room).is_some()).await?)
    }

    fn terms<'a>(&'a self, request: &'a LeaseSegment, overdraft: u64) -> Terms<'a> {
        Terms { avoid: &request.avoid, planned: &self.planned, overdraft }
    }

    /// Finds out why a lease could not be placed, and so whether its writer is to wait or to give
    /// up. `fits` tells whether it could be if each drive had the given room.
    async fn refusal(
        &self,
        survey: &Survey,
        layout: &Layout,
        potential: &Room<'_>,
        fits: &dyn Fn(&Room<'_>) -> bool,
    ) -> Result<Failure, Failure> {
        let (copies, pool) = (layout.copies(), &layout.pool);
        let names = |wanted: &dyn Fn(&Surveyed) -> bool| {
            let drives = survey.pool(pool).filter(|it| wanted(it));
            drives.map(|it| survey.map.drive_name(it.drive.id)).collect::<Vec<_>>().join(", ")
        };
        let is_up = |it: &Surveyed| it.condition == Condition::Up;
        let now = self.handle.now();
        let since = self.starved_since.get().unwrap_or(now);
        self.starved_since.set(Some(since));
        let starved_for = now - since;
        let is_granting = fits(&|it| u64::from(is_up(it)) * potential(it));
        // These waits are answered with `Throttled`. On `Busy`, a write would give up the part that
        // it has got, and get it again for ever.
        let is_yielded_to = survey.map.cluster.shards() > 1 && starved_for < YIELDING;
        let is_admitting = !is_granting && fits(&|it| u64::from(is_working(it)) * potential(it));
        if is_yielded_to || is_admitting || is_granting && starved_for < PROGRESS {
            self.handle.sleep(QUEUE_PAUSE).await;
            return Ok(Code::Throttled.into());
        }
        let is_coming = is_granting || self.freeing.is_freeing(pool)?;
        let (code, message) = if is_coming {
            (Code::Busy, format!("space in pool {pool} is still being granted or reclaimed"))
        } else if fits(potential) {
            let down = names(&|it| !is_up(it));
            (
                Code::Busy,
                format!(
                    "too few failure domains of pool {pool} can take {copies} copies, with these drives down: {down}"
                ),
            )
        } else if let Some(failure) =
            self.pressure.make_room(&self.handle, Want::Pool(pool.clone())).await
        {
            return Ok(failure);
        } else {
            let full = names(&|it| potential(it) == 0);
            (
                Code::NoSpace,
                format!(
                    "No space left on device: pool {pool} has no room for {copies} copies (full: {full}). Delete files, or add drives"
                ),
            )
        };
        Ok(Failure::new(code, message))
    }
}

/// Keeps a plan's space from other plans, which cannot see it until it is applied.
struct Earmark<'a> {
    allocator: &'a Allocator,
    drives: Vec<DriveId>,
    units: u64,
}

impl<'a> Earmark<'a> {
    fn new(allocator: &'a Allocator, plan: &PlaceSegment) -> Self {
        let drives = plan.columns.iter().flat_map(|it| &it.drives).copied().collect();
        let earmark = Self { allocator, drives, units: plan.strip_units };
        earmark.count(1);
        earmark
    }

    fn count(&self, sign: i64) {
        let planned = &mut *self.allocator.planned.borrow_mut();
        for &drive in &self.drives {
            let units = planned.entry(drive).or_default();
            *units = units.saturating_add_signed(sign * self.units as i64);
        }
    }
}

impl Drop for Earmark<'_> {
    fn drop(&mut self) {
        self.count(-1);
    }
}

/// What one lease may take of each drive.
struct Terms<'a> {
    avoid: &'a [DriveId],
    planned: &'a RefCell<BTreeMap<DriveId, u64>>,
    /// What repair and compaction have taken of one drive's reserve stays free on the others.
    overdraft: u64,
}

impl Terms<'_> {
    /// What a drive could take once grants and reclaiming have caught up.
    fn potential(&self, drive: &Surveyed) -> u64 {
        let space = &drive.space;
        let granted = (space.quota + drive.drive.spare_units())
            .saturating_sub(space.live() + drive.drive.working_units());
        granted.min(drive.host_room.saturating_add(space.garbage)).saturating_sub(self.overdraft)
    }

    fn room(&self, drive: &Surveyed) -> u64 {
        let planned = self.planned.borrow().get(&drive.drive.id).copied().unwrap_or(0);
        let fair = self.potential(drive).div_ceil(FAIR_DIVISOR);
        drive.room(Allowance::Quota).saturating_sub(planned).min(fair)
    }

    fn room_unless_avoided(&self, drive: &Surveyed) -> u64 {
        if self.is_avoided(drive) { 0 } else { self.room(drive) }
    }

    /// Whether a drive on the writer's own host goes first.
    fn is_preferred(&self, drive: &Surveyed) -> bool {
        drive.condition == Condition::Up
            && self.potential(drive) >= LOCAL_UNITS
            && !self.is_avoided(drive)
    }

    fn is_avoided(&self, drive: &Surveyed) -> bool {
        drive.is_resting || self.avoid.contains(&drive.drive.id)
    }
}

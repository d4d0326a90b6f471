//! Keeping in touch with the targets, and judging their drives by what they say.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use flashweave_proto::{
    Allowance, ClusterMap, Code, Drive, DriveHealth, DriveId, Failure, Service, Target, TargetId,
    TargetReport,
};
use flashweave_raft_meta::{Group, View};
use flashweave_reactor::Handle;
use flashweave_rpc::Quorum;
use futures_util::future::join_all;

use crate::failures::superseded;
use crate::group::duty::{ROUND, repeat};
use crate::group::handles::GroupHandles;
use crate::process::registry_reader::RegistryReader;
use crate::targets::survey::{Condition, Survey, Surveyed};
use crate::targets::watch::{Watch, parse_address, serves};

/// The shard's duties ask every target more often than this, so only a new leader has to.
const REPORT_AGE: Duration = Duration::from_secs(5);
/// No replica lags this far behind a target's version. A recovery makes that leap further.
const RECOVERY_GAP: u64 = 1 << 20;

/// What one group knows of the targets.
pub(crate) struct Inventory {
    handle: Handle,
    quorum: Rc<Quorum>,
    registry: Rc<RegistryReader>,
    shard: Rc<Group>,
    watches: RefCell<BTreeMap<TargetId, Rc<Watch>>>,
    /// When each drive was last known to serve, or else when this node came to lead.
    served_at: RefCell<BTreeMap<DriveId, Instant>>,
    /// The targets obey a group that was founded anew, without this node.
    is_superseded: Cell<bool>,
}

impl Inventory {
    pub(crate) fn new(handles: &GroupHandles) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            quorum: handles.process.quorum.clone(),
            registry: handles.registry.clone(),
            shard: handles.group.clone(),
            watches: RefCell::default(),
            served_at: RefCell::default(),
            is_superseded: Cell::default(),
        }
    }

    /// Gives every drive its full time to come back, since this node has only begun to watch.
    pub(crate) fn start_term(&self) {
        self.served_at.take();
    }

    /// Fails once a target has shown that this node's metadata is from before a restore or a
    /// recovery.
    pub(crate) fn check_not_superseded(&self) -> Result<(), Failure> {
        if self.is_superseded.get() { Err(superseded()) } else { Ok(()) }
    }

    /// The link to a target. It is made anew if the target's address has changed.
    pub(crate) fn watch(&self, target: &Target) -> Result<Rc<Watch>, Failure> {
        let address = parse_address(&target.info.manage_address)?;
        let mut watches = self.watches.borrow_mut();
        let known = watches.get(&target.id).filter(|watch| watch.address() == address).cloned();
        let watch = known.unwrap_or_else(|| {
            Rc::new(Watch::new(&self.handle, address, self.quorum.credentials(), &target.info.name))
        });
        watches.insert(target.id, watch.clone());
        Ok(watch)
    }

    /// How all drives are. A target is asked only if its last report is old.
    pub(crate) async fn survey(&self) -> Result<Survey, Failure> {
        let map = self.registry.map()?;
        join_all(map.targets.iter().map(|target| self.report_of(target, REPORT_AGE))).await;
        // Nothing is awaited from here on, so whatever is placed by it goes by the latest map.
        let (map, view) = (self.registry.map()?, self.shard.view()?);
        let drives = map.drives.iter().map(|it| Ok((it.id, self.survey_drive(&map, &view, it)?)));
        let drives = drives.collect::<Result<_, Failure>>()?;
        Ok(Survey { map, drives })
    }

    /// A target's report. One that was removed is not asked, once nothing lies on it.
    pub(crate) async fn report_of(
        &self,
        target: &Target,
        max_age: Duration,
    ) -> Option<Rc<TargetReport>> {
        let map = self.registry.map().ok()?;
        let is_empty = |drive: &Drive| {
            self.shard.view().and_then(|it| it.space(drive.id)).is_ok_and(|it| it.space.live() == 0)
        };
        if map.is_removed(target.id) && map.drives_of(target.id).all(is_empty) {
            return None;
        }
        let report = self.watch(target).ok()?.report(max_age).await?;
        if report.configured > target.version + RECOVERY_GAP && !self.is_superseded.replace(true) {
            tracing::error!("{}", superseded());
        }
        Some(report)
    }

    /// One target's drives, by what it last said.
    pub(crate) fn survey_target(
        &self,
        map: &ClusterMap,
        view: &View,
        target: &Target,
    ) -> Result<Vec<Surveyed>, Failure> {
        map.drives_of(target.id).map(|drive| self.survey_drive(map, view, drive)).collect()
    }

    /// One drive, by what its target last said.
    pub(crate) fn survey_drive(
        &self,
        map: &ClusterMap,
        view: &View,
        drive: &Drive,
    ) -> Result<Surveyed, Failure> {
        let target = map.target(drive.target).ok_or(Code::Internal)?;
        let (watch, now) = (self.watch(target)?, self.handle.now());
        let (report, is_resting) = (watch.last_report(), map.is_in_maintenance(target.id));
        let (open, answers) = (view.space(drive.id)?, serves(report.as_deref(), drive));
        let health = report.as_ref().and_then(|report| report.health(drive));
        let writable_at = watch.writable_at().filter(|_| answers);
        let mut served_at = self.served_at.borrow_mut();
        let served_at = served_at.entry(drive.id).or_insert(now);
        *served_at = writable_at.unwrap_or(*served_at);
        let away_for = writable_at.is_none().then(|| now - *served_at);
        let is_leaving =
            drive.service() == Service::Draining || health.is_some_and(|it| it.is_failing());
        let is_given_up = open.space.lost() || health.is_some_and(|it| it.failure.is_some());
        let condition = match away_for {
            _ if drive.is_gone_for_good() => Condition::Gone,
            None if is_leaving => Condition::Leaving,
            None => Condition::Up,
            Some(_) if is_leaving || is_given_up => Condition::Lost,
            Some(away) if away >= map.settings.repair_after() && !is_resting => Condition::Lost,
            Some(_) => Condition::Away,
        };
        let (drive, domain) = (drive.clone(), target.info.failure_domain.clone());
        let host_room = health.map_or(u64::MAX, DriveHealth::host_room);
        Ok(Surveyed {
            drive,
            domain,
            space: open.space,
            longest_strip: open.longest_strip(Allowance::Reserve),
            condition,
            answers,
            away_for,
            is_resting,
            host_room,
            planned: 0,
        })
    }
}

/// Repeats a duty for each target, in a task of its own, so that a slow target holds up no other.
pub(crate) async fn for_each_target<P: 'static>(
    handle: &Handle,
    registry: &RegistryReader,
    what: &'static str,
    part: &Rc<P>,
    duty: impl AsyncFn(&P, TargetId) -> Result<(), Failure> + Copy + 'static,
) {
    let mut tasks = BTreeMap::new();
    loop {
        // A replica can also become current by a heartbeat, with nothing to apply.
        let has_more = || registry.map().is_ok_and(|map| map.targets.len() > tasks.len());
        handle.timeout(ROUND, registry.wait_until(has_more)).await;
        for id in registry.map().iter().flat_map(|map| &map.targets).map(|target| target.id) {
            tasks.entry(id).or_insert_with(|| {
                let (clock, part) = (handle.clone(), part.clone());
                handle.spawn(
                    async move { repeat(&clock, what, async || duty(&part, id).await).await },
                )
            });
        }
    }
}

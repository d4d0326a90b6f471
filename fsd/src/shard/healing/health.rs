//! What status says of the data.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use flashweave_proto::{Code, DriveId, Exposure, Failure, GetExposure, Health, LostFile};
use flashweave_raft_meta::Group;
use flashweave_reactor::Handle;
use futures_util::future::join_all;

use crate::group::handles::GroupHandles;
use crate::process::registry_reader::RegistryReader;
use crate::shard::healing::meter::Meters;
use crate::shard::healing::search::Search;
use crate::shard::space::pressure::Pressure;
use crate::targets::inventory::Inventory;
use crate::targets::survey::{Condition, Survey};

const LISTED_FILES: usize = 1000;
/// A slow search is shared by the repeats of the call that has started it.
const EXPOSURE_AGE: Duration = Duration::from_secs(2);

type Drives = BTreeSet<DriveId>;

/// Reports on lost and exposed data. Its searches run on another thread.
pub(crate) struct HealthReports {
    handle: Handle,
    registry: Rc<RegistryReader>,
    shard: Rc<Group>,
    inventory: Rc<Inventory>,
    pressure: Rc<Pressure>,
    meters: Rc<Meters>,
    /// By the drives that are dead: the files that have lost bytes, and whether there are more.
    losses: Search<Drives, (Vec<LostFile>, bool)>,
    /// By the drives that are silent: the data that is only on those.
    unreadable: Search<Drives, Exposure>,
    /// By the drives that would leave and those that are silent: the data that would be out of
    /// reach.
    exposure: Search<(Drives, Drives), Exposure>,
}

impl HealthReports {
    pub(crate) fn new(
        handles: &GroupHandles,
        inventory: &Rc<Inventory>,
        pressure: &Rc<Pressure>,
        meters: &Rc<Meters>,
    ) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            registry: handles.registry.clone(),
            shard: handles.group.clone(),
            inventory: inventory.clone(),
            pressure: pressure.clone(),
            meters: meters.clone(),
            losses: Search::default(),
            unreadable: Search::default(),
            exposure: Search::default(),
        }
    }

    /// The data that would be out of reach if some drives left now.
    pub(crate) async fn exposure(&self, get: GetExposure) -> Result<Exposure, Failure> {
        let map = self.registry.map()?;
        join_all(map.targets.iter().map(|it| self.inventory.report_of(it, Duration::ZERO))).await;
        let question = (BTreeSet::from_iter(get.drives), silent(&self.inventory.survey().await?));
        let view = self.shard.read().await?;
        let search = move |(leaving, silent): &(_, _)| view.exposure(leaving, silent).ok();
        if let Some(time) = self.handle.now().checked_sub(EXPOSURE_AGE) {
            self.exposure.forget_before(time);
        }
        let found = self.exposure.ask(&self.handle, question, EXPOSURE_AGE, search).await;
        found.inspect(|_| self.exposure.forget()).ok_or(Code::Throttled.into())
    }

    async fn unreadable_bytes(&self, survey: &Survey, age: Duration) -> Result<u64, Failure> {
        let (silent, view) = (silent(survey), self.shard.view()?);
        if silent.is_empty() {
            self.unreadable.forget();
            return Ok(0);
        }
        let search = move |silent: &_| view.exposure(silent, silent).ok();
        let found = self.unreadable.ask(&self.handle, silent, age, search).await;
        Ok(found.map_or(0, |it| it.unmirrored_bytes + it.mirrored_bytes))
    }

    pub(crate) async fn health(&self, search_age: Duration) -> Result<Health, Failure> {
        let (survey, view) = (self.inventory.survey().await?, self.shard.view()?);
        let flaws = view.all_flaws()?;
        let is_gaining = self.pressure.is_gaining(self.handle.now());
        let mut health = Health {
            short_segments: view.short_segments()?.len() as u64,
            bad_copies: flaws.values().map(|flaws| flaws.bad.len() as u64).sum(),
            work: self.meters.read(),
            scrub: view.scrub()?,
            rebalancing: view.is_rebalancing()?,
            unreadable_bytes: Some(self.unreadable_bytes(&survey, search_age).await?),

            in_flux: (is_gaining || view.has_writers()?).then_some(true),
            ..Health::default()
        };
        let dead = survey.drives.values().filter(|it| {
            matches!(it.condition, Condition::Lost | Condition::Gone)
                && !it.answers
                && it.space.live() > 0
        });
        let (dead, losses) = (BTreeSet::from_iter(dead.map(|it| it.drive.id)), &self.losses);
        let is_certain = flaws.values().any(|flaws| !flaws.lost.is_empty());
        if dead.is_empty() && !is_certain {
            losses.forget();
            return Ok(health);
        }
        let search = move |dead: &_| view.lost_files(dead, LISTED_FILES).ok();
        let found = losses.ask(&self.handle, dead, search_age, search).await;
        (health.lost_files, health.more_lost) = found.unwrap_or((Vec::new(), true));
        for file in &mut health.lost_files {
            let nested = self.registry.fileset(file.inode.fileset())?;
            file.tenant =
                nested.as_ref().and_then(|it| it.tenant).or(Some(file.inode.fileset().as_tenant()));
            if let Some((path, nested)) = file.path.as_mut().zip(nested) {
                path.splice(..0, [b"/", nested.path()].concat());
            }
        }
        Ok(health)
    }
}

/// The drives that have data, and do not answer.
fn silent(survey: &Survey) -> BTreeSet<DriveId> {
    let silent = survey.drives.values().filter(|it| !it.answers && it.space.live() > 0);
    silent.map(|it| it.drive.id).collect()
}

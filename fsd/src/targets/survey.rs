//! How every drive is, as the shard's leader sees it at one moment. All placing starts from this.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use flashweave_proto::{Allowance, ClusterMap, Drive, DriveId, DriveSpace, Service, Target};

use crate::targets::placement::Candidate;
use crate::targets::watch::parse_address;

/// What a drive is good for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Up,
    /// It serves, and is to be emptied: it is being drained, or fails many commands.
    Leaving,
    /// It does not serve, and is expected back.
    Away,
    /// Its data is to be copied again, though it may yet come back.
    Lost,
    /// It will never come back.
    Gone,
}

impl Condition {
    pub(crate) fn is_to_be_emptied(self) -> bool {
        !matches!(self, Self::Up | Self::Away)
    }
}

/// One drive of a survey.
pub(crate) struct Surveyed {
    pub(crate) drive: Drive,
    pub(crate) domain: String,
    /// The shard's accounts of the drive.
    pub(crate) space: DriveSpace,
    /// The longest strip that the shard could allocate on it, with all of its reserve.
    pub(crate) longest_strip: u64,
    pub(crate) condition: Condition,
    /// It can be read, whatever else is wrong with it.
    pub(crate) answers: bool,
    /// For how long it has not taken writes.
    pub(crate) away_for: Option<Duration>,
    /// Its target is in maintenance, so it is placed around where that can be done.
    pub(crate) is_resting: bool,
    /// The allocation units that the disk under it has room for, if it is a file.
    pub(crate) host_room: u64,
    /// Allocation units that the plan at hand will put on it, less those that it will take away.
    pub(crate) planned: i64,
}

impl Surveyed {
    /// What files and block namespaces take of it, once the plan is carried out.
    pub(crate) fn filled(&self) -> u64 {
        (self.space.live() + self.drive.block_units).saturating_add_signed(self.planned)
    }

    /// Whether it belongs to a pool, up or not.
    pub(crate) fn is_in(&self, pool: &str) -> bool {
        self.drive.info.pool == pool
            && !self.drive.missing
            && self.drive.service() == Service::InUse
    }

    /// It as a drive for placing: emptier ones first, and by chance among those that are about as full.
    pub(crate) fn candidate(&self, random: u64, room: u64) -> Candidate<'_> {
        let fullness = (self.filled() + self.space.garbage) * 256 / self.drive.info.units.max(1);
        let rank = u64::from(self.is_resting) << 63 | fullness << 32 | random >> 32;
        Candidate { drive: self.drive.id, domain: &self.domain, room, rank, is_local: false }
    }

    /// What new strips may take of it.
    pub(crate) fn room(&self, allowance: Allowance) -> u64 {
        let room = self
            .longest_strip
            .min(self.space.room(allowance))
            .min(self.host_room)
            .saturating_sub(self.planned.max(0) as u64);
        if self.condition == Condition::Up { room } else { 0 }
    }
}

/// All drives, with the map that they were read by.
pub(crate) struct Survey {
    pub(crate) map: Arc<ClusterMap>,
    pub(crate) drives: BTreeMap<DriveId, Surveyed>,
}

impl Survey {
    /// A drive that the registry's replica here has yet to hear of counts as away.
    pub(crate) fn condition(&self, drive: DriveId) -> Condition {
        self.drives.get(&drive).map_or(Condition::Away, |it| it.condition)
    }

    /// Each drive's condition, and whether it answers. Plans are made anew when this changes.
    pub(crate) fn conditions(&self) -> Vec<(Condition, bool)> {
        self.drives.values().map(|it| (it.condition, it.answers)).collect()
    }

    /// The drives that are not worth asking.
    pub(crate) fn silent(&self) -> BTreeSet<DriveId> {
        self.drives.values().filter(|it| !it.answers).map(|it| it.drive.id).collect()
    }

    /// The drives that belong to a pool, up or not.
    pub(crate) fn pool(&self, pool: &str) -> impl Iterator<Item = &Surveyed> {
        self.drives.values().filter(move |it| it.is_in(pool))
    }

    /// For each address, the drives of the targets that serve there.
    pub(crate) fn drives_by_machine(&self) -> BTreeMap<IpAddr, BTreeSet<DriveId>> {
        let mut machines = BTreeMap::<_, BTreeSet<_>>::new();
        for drive in &self.map.drives {
            let Some(Target { info, .. }) = self.map.target(drive.target) else { continue };
            let all = info.more_tcp_addresses.iter().chain([&info.nvme_address]);
            for address in all.flat_map(|it| parse_address(it)) {
                machines.entry(address.ip()).or_default().insert(drive.id);
            }
        }
        machines
    }

    /// What repair and compaction have taken of the reserves of a pool's drives.
    pub(crate) fn overdraft(&self, pool: &str) -> u64 {
        let overdrawn = |it: &Surveyed| {
            (it.space.live()).saturating_sub(it.space.quota + it.drive.spare_units())
        };
        self.pool(pool).filter(|it| it.condition == Condition::Up).map(overdrawn).sum()
    }

    /// The pool of a segment that has a strip on this drive.
    pub(crate) fn pool_of(&self, drive: DriveId) -> &str {
        self.drives.get(&drive).map_or("", |it| &it.drive.info.pool)
    }

    /// A pool's drives for placing.
    pub(crate) fn candidates(
        &self,
        pool: &str,
        random: impl Fn() -> u64,
        room: impl Fn(&Surveyed) -> u64,
    ) -> Vec<Candidate<'_>> {
        self.pool(pool).map(|it| it.candidate(random(), room(it))).collect()
    }
}

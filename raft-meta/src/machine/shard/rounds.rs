//! How far the scrub has come, and whether the drives are being evened out.

use flashweave_proto::limits::CLUSTER_BYTES;
use flashweave_proto::{Code, Done, Scrub, SetRebalancing};

use crate::error::refuse;
use crate::store::{Change, Records, keys};
use crate::{Error, Fault, View};

/// Starts from the first segment, even if a scrub is under way.
pub(super) fn start_scrub(change: &mut Change<'_>, requested: bool) -> Result<Scrub, Error> {
    let clusters: u64 = change.values(keys::spaces().all())?.iter().map(|it| it.live()).sum();
    let scrub = Scrub {
        round: change.get(&keys::scrub())?.map_or(0, |last| last.round) + 1,
        requested,
        started_ns: change.time_ns,
        last: change.last(keys::segments().all())?.map(|last| last.value.id).unwrap_or_default(),
        total_bytes: clusters * CLUSTER_BYTES,
        ..Scrub::default()
    };
    change.put(&keys::scrub(), &scrub)?;
    Ok(scrub)
}

pub(super) fn save_scrub(change: &mut Change<'_>, scrub: &Scrub) -> Result<(), Fault> {
    if change.get(&keys::scrub())?.is_none_or(|stored| stored.round != scrub.round) {
        return refuse(Code::Stale, "another scrub has started");
    }
    Ok(change.put(&keys::scrub(), scrub)?)
}

pub(super) fn set_rebalancing(change: &mut Change<'_>, set: SetRebalancing) -> Result<(), Error> {
    change.set(&keys::rebalancing(), set.on.then_some(&Done {}))
}

impl View {
    /// The present or last scrub.
    pub fn scrub(&self) -> Result<Option<Scrub>, Error> {
        self.get(&keys::scrub())
    }

    /// Whether data is being moved to even the drives out.
    pub fn is_rebalancing(&self) -> Result<bool, Error> {
        Ok(self.get(&keys::rebalancing())?.is_some())
    }
}

//! Moving strips from the fuller drives of a pool to the emptier ones.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use flashweave_proto::limits::ALLOCATION_UNIT_BYTES;
use flashweave_proto::{Done, DriveId, Failure, SegmentId, SetRebalancing, WorkKind};
use flashweave_raft_meta::Group;
use flashweave_reactor::Handle;
use futures_lite::future;

use crate::config::Config;
use crate::group::handles::GroupHandles;
use crate::group::log::propose;
use crate::shard::healing::meter::Meters;
use crate::shard::healing::plan::rebalance::{
    add_moves, excess_units, fullest_first, should_rebalance,
};
use crate::shard::healing::plan::rebuild::{Rebuild, is_full};
use crate::shard::healing::rebuild::Rebuilder;
use crate::shard::space::shares::ShareBalancer;
use crate::targets::inventory::Inventory;
use crate::targets::survey::Survey;

/// When the drives differ and no strip can move, rebalancing does not start by itself for this
/// long.
const PAUSE: Duration = Duration::from_secs(30);
/// Segments that are looked at before the reactor does something else.
const SCAN_SEGMENTS: usize = 256;
/// How many times one step goes on to a drive's next page of segments.
const STEP_PAGES: usize = 16;

/// How far the search for strips to move has come.
#[derive(Default)]
struct Pass {
    /// Where the next step starts on each drive, unless that is at its first segment.
    cursors: BTreeMap<DriveId, SegmentId>,
    has_found_any: bool,
}

/// Evens out the drives, a batch at a time.
pub(crate) struct Rebalancer {
    handle: Handle,
    config: Rc<Config>,
    shard: Rc<Group>,
    inventory: Rc<Inventory>,
    shares: Rc<ShareBalancer>,
    meters: Rc<Meters>,
    rebuilder: Rc<Rebuilder>,
    pass: RefCell<Pass>,
}

impl Rebalancer {
    pub(crate) fn new(
        handles: &GroupHandles,
        inventory: &Rc<Inventory>,
        shares: &Rc<ShareBalancer>,
        meters: &Rc<Meters>,
        rebuilder: &Rc<Rebuilder>,
    ) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            config: handles.process.config.clone(),
            shard: handles.group.clone(),
            inventory: inventory.clone(),
            shares: shares.clone(),
            meters: meters.clone(),
            rebuilder: rebuilder.clone(),
            pass: RefCell::default(),
        }
    }

    /// Moves one batch if that is called for, and tells whether it has got further.
    pub(crate) async fn rebalance(&self, is_needed: bool) -> Result<bool, Failure> {
        let (mut survey, now) = (self.inventory.survey().await?, self.handle.now());
        let is_on = self.shard.view()?.is_rebalancing()?;

        // Drives are meant to differ where writers keep to their own.
        let may_start = !self.config.prefer_local && self.rebuilder.setbacks().may_rebalance(now);
        if !(is_on || is_needed || may_start && should_rebalance(&survey)) {
            return Ok(false);
        }
        if self.shares.balance().await.is_ok() {
            survey = self.inventory.survey().await?;
        }
        let left = excess_units(&survey);
        let batch = loop {
            match self.plan_moves(&mut survey).await? {
                Some(batch) => break batch,
                // A writer that waits must not be refused before all strips have been looked at.
                None if is_needed => {}
                None => return Ok(true),
            }
        };
        self.meters.set_left(
            WorkKind::Rebalance,
            if batch.is_empty() { 0 } else { left * ALLOCATION_UNIT_BYTES },
        );
        if is_on == batch.is_empty() {
            propose::<Done>(&self.shard, SetRebalancing { on: !is_on }).await?;
        }
        if batch.is_empty() {
            self.rebuilder.setbacks().pause_rebalancing(now + PAUSE);
            return Ok(false);
        }
        let outcomes = self.rebuilder.rebuild_all(&survey, &batch).await?;
        for (rebuild, outcome) in batch.iter().zip(&outcomes) {
            if let Err(failure) = outcome {
                self.rebuilder.note_failure(rebuild, failure);
            }
        }
        if let [Err(failure), ..] = &outcomes[..]
            && outcomes.iter().all(Result::is_err)
        {
            self.meters.hinder(WorkKind::Rebalance, failure.message.clone());
            return Ok(false);
        }
        Ok(true)
    }

    /// Reads on through the segments of the fullest drives, a page at a time, until a batch is planned.
    /// The batch is empty if nothing can move, and absent if the next step must search on.
    async fn plan_moves(&self, survey: &mut Survey) -> Result<Option<Vec<Rebuild>>, Failure> {
        let (mut batch, mut pass, mut pages_left) = (Vec::new(), self.pass.take(), STEP_PAGES);
        for source in fullest_first(survey) {
            while pages_left > 0 && !is_full(&batch) {
                let (view, first) = (self.shard.view()?, pass.cursors.get(&source).copied());
                let page = view.segments_on_from(source, first.unwrap_or_default())?;
                let mut page = page.take(SCAN_SEGMENTS + 1).collect::<Result<Vec<_>, _>>()?;
                drop(view);
                let next = (page.len() > SCAN_SEGMENTS).then(|| page.pop()).flatten();
                let random = || self.handle.random();
                let wants_more =
                    add_moves(&mut batch, survey, source, page, &self.rebuilder.setbacks(), random);
                future::yield_now().await;
                let Some(next) = next.filter(|_| wants_more) else { break };
                pass.cursors.insert(source, next.id);
                pages_left -= 1;
            }
        }
        if batch.is_empty() && pages_left > 0 {
            // What has moved may have made room for strips that the cursors had passed.
            return Ok((pass.cursors.is_empty() || !pass.has_found_any).then_some(batch));
        }
        pass.has_found_any |= !batch.is_empty();
        self.pass.replace(pass);
        Ok(Some(batch).filter(|it| !it.is_empty()))
    }
}

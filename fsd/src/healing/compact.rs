//! Moving live blobs out of segments that are partly dead.
//!
//! Blobs leave from a segment's end, and the segment is cut off behind them. So each step gives back
//! about what it takes, and however little room there is, the reserve is enough to go on.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use event_listener::Event;
use flashweave_proto::limits::{BLOCK_BYTES, CLUSTER_BYTES};
use flashweave_proto::{
    Allowance, BlobId, BlobPlace, Code, Done, Failure, Flaws, Layout, Move, MoveBlobs, Segment,
    SegmentId, WorkKind,
};
use futures_lite::future;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::Healing;
use super::defragment::Sweep;
use super::worker::{DEPTH, Destination};
use crate::node::{Node, propose};
use crate::survey::{Condition, Survey};

/// A segment with less than this much live, in percent, is worth moving if space is wanted.
const SPARSE_PERCENT: u64 = 92;
/// With less than this, it always is.
const MOSTLY_DEAD_PERCENT: u64 = 50;
/// Space is wanted while more than this much of what is in use, in percent, lies dead in sparse segments.
const WASTE_PERCENT: u64 = 8;
/// What is being deleted or overwritten right now may soon need no moving at all.
pub(super) const SETTLE: Duration = Duration::from_secs(3);
/// A segment that could not be emptied is left alone for this long.
const SHUN: Duration = Duration::from_secs(10);
/// And one that came out sparse for lack of room, which moving it again would not change.
const LONG_SHUN: Duration = Duration::from_secs(600);
/// A step's data lies on the drives twice for a moment. So it moves this fraction of what is in use,
/// within these bounds. Below the first, rounding to clusters would make the new segments sparse too.
const STEP_DIVISOR: u64 = 128;
const STEP_BYTES: [u64; 2] = [16 << 20, 128 << 20];
const STEP_BLOBS: usize = 8192;
const SCAN_SEGMENTS: usize = 4096;
/// A new segment has one more column for each so many bytes, as far as its sources had them.
const COLUMN_BYTES: u64 = 16 << 20;
/// How long a writer that finds the pool full waits to hear whether compaction can help.
const SQUEEZE: Duration = Duration::from_millis(700);

/// Writers that have found a pool full, and the answer to them.
#[derive(Default)]
pub(super) struct Pressure {
    asked: Cell<u64>,
    /// The last request that it has had a step for.
    answered: Cell<u64>,
    /// The steps that got further.
    steps: Cell<u64>,
    was_asked: Event,
    was_answered: Event,
}

impl Healing {
    /// Has compaction run at once, beyond its budget. Tells whether that may yet make room.
    pub(crate) async fn squeeze(&self) -> bool {
        let pressure = &self.pressure;
        let (request, steps) = (pressure.asked.get() + 1, pressure.steps.get());
        pressure.asked.set(request);
        pressure.was_asked.notify(1);
        let answer = async {
            while pressure.answered.get() < request {
                pressure.was_answered.listen().await;
            }
            pressure.steps.get() > steps
        };
        self.host.handle().timeout(SQUEEZE, answer).await.unwrap_or(true)
    }

    /// Whether a writer is waiting for room.
    pub(super) fn is_pressed(&self) -> bool {
        self.pressure.asked.get() > self.pressure.answered.get()
    }
}

/// What one leader knows of the sparse segments.
struct Sparse {
    /// Each with the time from which it may be moved, and whether a want of space overrides that.
    segments: BTreeMap<SegmentId, (Segment, Instant, bool)>,
    /// The first reading of all segments has come this far.
    scan_after: Option<SegmentId>,
}

fn percent_live(segment: &Segment) -> u64 {
    segment.live_bytes * 100 / (segment.clusters() * CLUSTER_BYTES).max(1)
}

impl Sparse {
    fn consider(&mut self, id: SegmentId, segment: Option<Segment>, now: Instant) {
        let known = self.segments.remove(&id);
        if let Some(segment) =
            segment.filter(|it| it.holder.is_none() && percent_live(it) < SPARSE_PERCENT)
        {
            // What was shunned gets a new chance when more of it has died.
            let known = known
                .filter(|(old, _, may_hurry)| *may_hurry || old.live_bytes == segment.live_bytes);
            let (from, may_hurry) =
                known.map_or((now + SETTLE, true), |(_, from, may_hurry)| (from, may_hurry));
            self.segments.insert(id, (segment, from, may_hurry));
        }
    }

    fn shun(&mut self, id: SegmentId, until: Instant) {
        self.segments
            .entry(id)
            .and_modify(|(_, from, may_hurry)| (*from, *may_hurry) = (until, false));
    }

    /// Segments of one kind whose blobs take fewer clusters together, the sparsest first; their
    /// new layout; and all that is worth moving, in bytes.
    fn choose(
        &self,
        survey: &Survey,
        now: Instant,
        step_bytes: u64,
        is_pressed: bool,
    ) -> Option<(Vec<Segment>, Layout, u64)> {
        let all = || self.segments.values().map(|(segment, ..)| segment);
        let dead =
            |it: &Segment| (it.clusters() * CLUSTER_BYTES - it.live_bytes) * u64::from(it.copies());
        let used: u64 = survey.drives.values().map(|it| it.open.space.live() * CLUSTER_BYTES).sum();
        let is_wanted = is_pressed || all().map(dead).sum::<u64>() * 100 > used * WASTE_PERCENT;
        let mut kinds = BTreeMap::<_, Vec<&Segment>>::new();
        for (segment, from, may_hurry) in self.segments.values() {
            let is_sound = |drive| survey.condition(drive) == Condition::Up;
            if let (Some(strip), Ok(geometry)) = (segment.strips().next(), segment.mirrored())
                && (*from <= now || is_wanted && *may_hurry)
                && (is_wanted || percent_live(segment) < MOSTLY_DEAD_PERCENT)
                && segment.strips().all(|strip| strip.clusters == 0 || is_sound(strip.drive))
            {
                // What is short of copies stays so, until repair can do something about it.
                let present = segment.columns().map(|it| it.copies.len() as u32).max().unwrap_or(0);
                let kind =
                    (survey.pool_of(strip.drive), present, segment.copies(), geometry.chunk_bytes);
                kinds.entry(kind).or_default().push(segment);
            }
        }
        let left = kinds.values().flatten().map(|it| it.live_bytes).sum();
        let choices =
            kinds.into_iter().filter_map(|((pool, copies, _, chunk_bytes), mut segments)| {
                segments.sort_by_key(|segment| percent_live(segment));
                let (mut live, mut before, mut widest) = (0, 0, 1);
                let mut plans = segments.iter().zip(1..).map(|(segment, count)| {
                    (live, before) = (live + segment.live_bytes, before + segment.clusters());
                    widest = widest.max(segment.columns().count() as u64);
                    let columns = (live.min(step_bytes) / COLUMN_BYTES).clamp(1, widest);
                    let gain = (before + 1).saturating_sub(live.div_ceil(CLUSTER_BYTES) + columns);
                    (gain, count, columns, live >= step_bytes || count == segments.len())
                });
                let (gain, count, columns, _) =
                    plans.find(|&(gain, .., is_enough)| gain > 0 && is_enough)?;
                segments.truncate(count);
                let layout = Layout {
                    stripe_count: columns as u32,
                    chunk_bytes,
                    pool: pool.to_owned(),
                    ..Layout::standard(copies)
                };
                Some((gain, segments.into_iter().cloned().collect(), layout))
            });
        choices.max_by_key(|(gain, ..)| *gain).map(|(_, segments, layout)| (segments, layout, left))
    }
}

impl Node {
    /// Compacts segments and rewrites fragmented files, for as long as this node leads.
    pub(crate) async fn keep_compact(&self, round: Duration) {
        let (pressure, mut sweep) = (&self.healing.pressure, Sweep::new(self.handle.now()));
        let mut sparse =
            Sparse { segments: BTreeMap::new(), scan_after: Some(SegmentId::default()) };
        loop {
            let (request, step_bytes) =
                (pressure.asked.get(), self.step_bytes().unwrap_or(STEP_BYTES[0]));
            // Rewriting a file frees nothing until its old segments are compacted, so that comes first.
            let mut step = self.compact(&mut sparse, step_bytes).await;
            if step != Ok(true) {
                step = self.defragment(&mut sweep, step_bytes).await;
            }
            // What is free may all lie in one failure domain.
            if step != Ok(true) && self.healing.is_pressed() {
                step = self.rebalance(true).await;
            }
            let got_further = step.unwrap_or_else(|failure| {
                tracing::debug!("compaction got no further: {failure}");
                false
            });
            pressure.answered.set(request);
            pressure.steps.set(pressure.steps.get() + u64::from(got_further));
            pressure.was_answered.notify(usize::MAX);
            if !self.healing.is_pressed() {
                let pause = if got_further { round / 10 } else { round };
                future::or(pressure.was_asked.listen(), self.handle.sleep(pause)).await;
            }
            future::yield_now().await;
        }
    }

    fn step_bytes(&self) -> Result<u64, Failure> {
        let view = self.shard.view()?;
        let used = self
            .map()?
            .drives
            .iter()
            .map(|it| view.space(it.id).map(|it| it.space.used))
            .sum::<Result<u64, _>>()?;
        Ok((used * CLUSTER_BYTES / STEP_DIVISOR).clamp(STEP_BYTES[0], STEP_BYTES[1]))
    }

    /// Takes one step, and tells whether there was one to take.
    async fn compact(&self, sparse: &mut Sparse, step_bytes: u64) -> Result<bool, Failure> {
        let (view, now) = (self.shard.view()?, self.handle.now());
        for id in self.healing.changes.segments.take() {
            sparse.consider(id, view.segment(id)?, now);
        }
        if let Some(after) = sparse.scan_after {
            let page =
                view.segments_after(after)?.take(SCAN_SEGMENTS).collect::<Result<Vec<_>, _>>()?;
            sparse.scan_after = page.get(SCAN_SEGMENTS - 1).map(|last| last.id);
            page.into_iter().for_each(|segment| sparse.consider(segment.id, Some(segment), now));
            return Ok(true);
        }
        drop(view);
        let survey = if sparse.segments.is_empty() { None } else { Some(self.survey().await?) };
        let choice =
            survey.and_then(|it| sparse.choose(&it, now, step_bytes, self.healing.is_pressed()));
        self.healing.meters.set_left(WorkKind::Compaction, choice.as_ref().map_or(0, |it| it.2));
        let Some((sources, layout, _)) = choice else { return Ok(false) };

        let mut blobs = Vec::new();
        for source in &sources {
            let view = self.shard.view()?;
            let own = view.blobs_in(source.id)?.rev().take(STEP_BLOBS - blobs.len());
            let (own, Flaws { bad, lost }) =
                (own.collect::<Result<Vec<_>, _>>()?, view.flaws(source.id)?);
            // What was lost of files that have been deleted since is in nobody's way.
            let is_hit = |(_, place): &(_, BlobPlace)| {
                lost.iter().any(|it| it.start < place.end() && place.offset < it.end)
            };
            if !bad.is_empty() || own.iter().any(is_hit) {
                sparse.shun(source.id, now + SHUN);
                return Ok(true);
            }
            blobs.extend(own.into_iter().map(|blob| (source, blob)));
        }
        let bytes = blobs
            .iter()
            .map(|(_, (_, place))| room_for(place, &layout))
            .sum::<u64>()
            .min(step_bytes);
        let moved = self.with_destination(
            &layout,
            sources[0].copies(),
            bytes,
            Allowance::Reserve,
            async |to| {
                let mut room = to.appender.segment().capacity_bytes;
                let fitting = blobs.iter().take_while(|(_, (_, place))| {
                    room.checked_sub(room_for(place, &layout)).map(|left| room = left).is_some()
                });
                self.move_blobs(to, &blobs[..fitting.count()]).await?;
                Ok(Some(to.appender.segment())
                    .filter(|it| it.capacity_bytes < bytes)
                    .map(|it| it.id))
            },
        );
        match moved.await {
            Ok(None) => {}
            Ok(Some(cramped)) => {
                sparse.consider(cramped, self.shard.view()?.segment(cramped)?, now);
                sparse.shun(cramped, now + LONG_SHUN);
            }
            Err(failure)
                if failure.code() == Code::Busy
                    || failure.code() == Code::NoSpace && self.awaits_garbage(&layout).await? =>
            {
                self.handle.sleep(SQUEEZE / 4).await
            }
            Err(failure) => {
                tracing::info!("segment {} was not compacted: {failure}", sources[0].id);
                sources.iter().for_each(|source| sparse.shun(source.id, self.handle.now() + SHUN));
            }
        }
        Ok(true)
    }

    /// Whether room is on its way back.
    async fn awaits_garbage(&self, layout: &Layout) -> Result<bool, Failure> {
        let survey = self.survey().await?;
        Ok(survey
            .pool(&layout.pool)
            .any(|it| it.condition == Condition::Up && it.open.space.garbage > 0))
    }

    async fn move_blobs(
        &self,
        to: &Destination<'_>,
        blobs: &[(&Segment, (BlobId, BlobPlace))],
    ) -> Result<(), Failure> {
        let reserved = blobs.iter().rev().map_while(|&(source, (blob, from))| {
            Some((source, blob, from, to.appender.reserve_whole(from.length as usize)?))
        });
        let copies = stream::iter(reserved).map(async |(source, blob, from, place)| {
            if !self.healing.is_pressed() {
                self.pace(place.footprint() * u64::from(source.copies())).await;
            }
            let mut data = self.healing.buffers.take(from.length as usize);
            self.read_blob(&to.map, source, from, 0, &mut data[..from.length as usize]).await?;
            self.healing.meters.advance(WorkKind::Compaction, from.footprint());
            Ok::<_, Failure>(Move { blob, from, to: to.write(place, data).await? })
        });
        let moves: Vec<_> = copies.buffered(2 * DEPTH).try_collect().await?;
        if moves.is_empty() {
            return Err(Failure::new(Code::NoSpace, "there is no room for a whole blob"));
        }
        to.flush(moves.iter().map(|it| &it.to)).await?;
        propose::<Done>(&self.shard, MoveBlobs { writer: to.worker.id, moves }).await.map(drop)
    }
}

/// The most that a blob takes in a new segment. If it comes to lie in two columns, it needs a page.
fn room_for(place: &BlobPlace, layout: &Layout) -> u64 {
    let may_straddle =
        layout.stripe_count > 1 && !place.paged && place.length as usize > BLOCK_BYTES;
    place.footprint() + if may_straddle { BLOCK_BYTES as u64 } else { 0 }
}

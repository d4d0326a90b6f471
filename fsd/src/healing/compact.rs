//! Moving live blobs out of segments that are partly dead.
//!
//! Blobs leave from a segment's end, and the segment is cut off behind them. So each step gives back
//! about what it takes, and however little room there is, the reserve is enough to go on.

use std::time::Duration;

use flashweave_proto::limits::{BLOCK_BYTES, CLUSTER_BYTES};
use flashweave_proto::{
    Allowance, BlobId, BlobPlace, Code, Done, Failure, Flaws, Layout, Move, MoveBlobs, Segment,
    SegmentId, WorkKind,
};
use futures_lite::future;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::defragment::Sweep;
use super::sparse::Sparse;
use super::worker::{DEPTH, Destination};
use crate::condition::Condition;
use crate::node::{Node, propose};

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
const GARBAGE_PAUSE: Duration = Duration::from_millis(175);

impl Node {
    /// Compacts segments and rewrites fragmented files, for as long as this node leads.
    pub(crate) async fn keep_compact(&self, round: Duration) {
        let (pressure, mut sweep) = (&self.healing.pressure, Sweep::new(self.handle.now()));
        let mut sparse =
            Sparse { segments: Default::default(), scan_after: Some(SegmentId::default()) };
        loop {
            let (request, step_bytes) =
                (pressure.asked.get(), self.step_bytes().unwrap_or(STEP_BYTES[0]));
            // Rewriting a file frees nothing until its old segments are compacted, so that comes first.
            let mut step = self.compact(&mut sparse, step_bytes).await;
            if step != Ok(true) {
                step = self.defragment(&mut sweep, step_bytes).await;
            }
            // What is free may all lie in one failure domain.
            if step != Ok(true) && self.healing.pressure.is_pressed() {
                step = self.rebalance(true).await;
            }
            let got_further = step.unwrap_or_else(|failure| {
                tracing::debug!("compaction got no further: {failure}");
                false
            });
            pressure.answered.set(request);
            pressure.steps.set(pressure.steps.get() + u64::from(got_further));
            pressure.was_answered.notify(usize::MAX);
            if !self.healing.pressure.is_pressed() {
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
        let choice = survey
            .and_then(|it| sparse.choose(&it, now, step_bytes, self.healing.pressure.is_pressed()));
        self.healing.meters.set_left(WorkKind::Compaction, choice.as_ref().map_or(0, |it| it.2));
        let Some((sources, layout, _)) = choice else { return Ok(false) };

        let mut blobs = Vec::new();
        for source in &sources {
            let view = self.shard.view()?;
            let Ok(own) = view.blobs_in(source.id) else {
                sparse.shun(source.id, now + SHUN);
                return Ok(true);
            };
            let own = own.rev().take(STEP_BLOBS - blobs.len());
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
            sources[0].owner(),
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
                self.handle.sleep(GARBAGE_PAUSE).await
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
            if !self.healing.pressure.is_pressed() {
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

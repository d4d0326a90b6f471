//! The segments that are partly dead, and which of them to compact next.

use std::collections::BTreeMap;
use std::time::Instant;

use flashweave_proto::limits::CLUSTER_BYTES;
use flashweave_proto::{Layout, Segment, SegmentId};

use super::changes::SETTLE;
use crate::condition::Condition;
use crate::survey::Survey;

/// A segment with less than this much live, in percent, is worth moving if space is wanted.
const SPARSE_PERCENT: u64 = 92;
/// With less than this, it always is.
const MOSTLY_DEAD_PERCENT: u64 = 50;
/// Space is wanted while more than this much of what is in use, in percent, lies dead in sparse segments.
const WASTE_PERCENT: u64 = 8;
/// A new segment has one more column for each so many bytes, as far as its sources had them.
const COLUMN_BYTES: u64 = 16 << 20;

/// What one leader knows of the sparse segments.
pub(super) struct Sparse {
    /// Each with the time from which it may be moved, and whether a want of space overrides that.
    pub(super) segments: BTreeMap<SegmentId, (Segment, Instant, bool)>,
    /// The first reading of all segments has come this far.
    pub(super) scan_after: Option<SegmentId>,
}

fn percent_live(segment: &Segment) -> u64 {
    segment.live_bytes * 100 / (segment.clusters() * CLUSTER_BYTES).max(1)
}

impl Sparse {
    pub(super) fn consider(&mut self, id: SegmentId, segment: Option<Segment>, now: Instant) {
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

    pub(super) fn shun(&mut self, id: SegmentId, until: Instant) {
        self.segments
            .entry(id)
            .and_modify(|(_, from, may_hurry)| (*from, *may_hurry) = (until, false));
    }

    /// Segments of one kind whose blobs take fewer clusters together, the sparsest first; their
    /// new layout; and all that is worth moving, in bytes.
    pub(super) fn choose(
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
                let kind = (
                    survey.pool_of(strip.drive),
                    present,
                    segment.copies(),
                    geometry.chunk_bytes,
                    segment.owner(),
                );
                kinds.entry(kind).or_default().push(segment);
            }
        }
        let left = kinds.values().flatten().map(|it| it.live_bytes).sum();
        let choices =
            kinds.into_iter().filter_map(|((pool, copies, _, chunk_bytes, _), mut segments)| {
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

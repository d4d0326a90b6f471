//! The latest summary that this node has of each shard, from its own replica or from the leader.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use flashweave_proto::{GroupId, ShardSummary};

/// A node that has not answered as a shard's leader for this long may no longer be that.
const LEADER_AGE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Heard {
    summary: Option<Arc<ShardSummary>>,
    /// The id of the node that last answered as its leader, and when.
    leader: Option<(u64, Instant)>,
}

/// The summaries, for all threads.
#[derive(Default)]
pub(crate) struct Summaries(Mutex<BTreeMap<GroupId, Heard>>);

impl Summaries {
    /// Keeps a summary, unless a later one is known.
    pub(crate) fn add(&self, shard: GroupId, summary: Arc<ShardSummary>) {
        let mut all = self.all();
        let known = &mut all.entry(shard).or_default().summary;
        if known.as_ref().is_none_or(|it| it.index <= summary.index) {
            *known = Some(summary);
        }
    }

    pub(crate) fn of(&self, shard: GroupId) -> Option<Arc<ShardSummary>> {
        self.all().get(&shard)?.summary.clone()
    }

    /// Those of all shards but one.
    pub(crate) fn except(&self, own: Option<GroupId>) -> Vec<Arc<ShardSummary>> {
        let all = self.all();
        all.iter().filter(|it| Some(*it.0) != own).filter_map(|it| it.1.summary.clone()).collect()
    }

    pub(crate) fn note_leader(&self, shard: GroupId, node: u64, now: Instant) {
        self.all().entry(shard).or_default().leader = Some((node, now));
    }

    pub(crate) fn leader(&self, shard: GroupId, now: Instant) -> Option<u64> {
        let (node, at) = self.all().get(&shard)?.leader?;
        (now < at + LEADER_AGE).then_some(node)
    }

    fn all(&self) -> MutexGuard<'_, BTreeMap<GroupId, Heard>> {
        self.0.lock().expect("no thread panics while it holds this")
    }
}

//! Which replicas run on this node, on which threads, and how each of them stands.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use flashweave_proto::GroupId;
use flashweave_proto::limits::MAX_SHARDS;
use flashweave_raft_meta::Standing;

/// Stands for no thread.
const NOWHERE: usize = usize::MAX;

/// What a replica has last said of itself, which is at most a moment old.
#[derive(Clone, Copy, Default)]
pub(crate) struct ReplicaState {
    /// Its files have been read, or found to be of no use.
    pub(crate) is_read: bool,
    /// Absent until it runs.
    pub(crate) standing: Option<Standing>,
    pub(crate) is_leading: bool,
    /// The id of the node that leads, if that is known.
    pub(crate) leading_node: Option<u64>,
    /// It has caught up with a leader since it started.
    pub(crate) was_current: bool,
    pub(crate) has_vote: bool,
}

/// The node's replicas, for all threads.
pub(crate) struct Replicas {
    states: Mutex<BTreeMap<GroupId, ReplicaState>>,
    /// By the groups' numbers. Every request looks here, so it takes no lock.
    threads: [AtomicUsize; 1 + MAX_SHARDS as usize],
}

impl Default for Replicas {
    fn default() -> Self {
        Self { states: Mutex::default(), threads: std::array::from_fn(|_| NOWHERE.into()) }
    }
}

impl Replicas {
    /// Notes that a replica is about to start on a thread.
    pub(crate) fn add(&self, group: GroupId, thread: usize) {
        self.update(group, ReplicaState::default());
        self.threads[group.number() as usize].store(thread, Relaxed);
    }

    pub(crate) fn remove(&self, group: GroupId) {
        self.threads[group.number() as usize].store(NOWHERE, Relaxed);
        self.states().remove(&group);
    }

    pub(crate) fn update(&self, group: GroupId, state: ReplicaState) {
        self.states().insert(group, state);
    }

    pub(crate) fn thread_of(&self, group: GroupId) -> Option<usize> {
        let thread = self.threads.get(usize::try_from(group.number()).ok()?)?.load(Relaxed);
        (thread != NOWHERE).then_some(thread)
    }

    /// How a replica stands. One that does not run here has done nothing yet.
    pub(crate) fn state(&self, group: GroupId) -> ReplicaState {
        self.states().get(&group).copied().unwrap_or_default()
    }

    pub(crate) fn all(&self) -> BTreeMap<GroupId, ReplicaState> {
        self.states().clone()
    }

    fn states(&self) -> MutexGuard<'_, BTreeMap<GroupId, ReplicaState>> {
        self.states.lock().expect("no thread panics while it holds this")
    }
}

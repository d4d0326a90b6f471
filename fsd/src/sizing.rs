//! How many threads and shards, and how much cache, suit a node's host.

use std::fs;
use std::ops::Range;

use flashweave_proto::limits::MAX_SHARDS;
use flashweave_raft_meta::CACHE_BYTES;

/// The thread that runs the registry, and accepts connections.
pub(crate) const MAIN_THREAD: usize = 0;
const MAX_FRONT_THREADS: usize = 4;
/// More threads than this would have nothing to do.
pub(crate) const MAX_THREADS: usize = 1 + MAX_FRONT_THREADS + MAX_SHARDS as usize;
/// On a host with no more cores than this, hand-offs between threads cost more than they gain.
const FEW_CORES: usize = 4;
/// A new cluster gives each replica so many cores: for its thread, its syncs and the network.
const CORES_PER_REPLICA: usize = 4;
/// Each shard has addresses of its own on every drive. With so many, a drive can still have 128 TiB.
const MAX_FIRST_SHARDS: usize = 16;
/// The stores' caches take one part in this many of the memory.
const CACHE_DIVISOR: u64 = 8;

/// What a node may use of its host. The default is the smallest host.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Host {
    cores: usize,
    memory_bytes: u64,
    /// How many other metadata nodes run on it, as in a lab.
    neighbours: usize,
}

impl Host {
    /// This host, within the limits of the process's control group.
    pub(crate) fn measure(neighbours: usize) -> Self {
        let system = rustix::system::sysinfo();
        let installed = (system.totalram as u64).saturating_mul(system.mem_unit.into());
        Self {
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            memory_bytes: installed.min(memory_limit().unwrap_or(u64::MAX)),
            neighbours,
        }
    }

    pub(crate) fn threads(self) -> usize {
        if self.cores <= FEW_CORES { 1 } else { self.cores.min(MAX_THREADS) }
    }

    /// The shards of a new cluster of so many such nodes, `replicas` of which have each shard.
    pub(crate) fn shards(self, nodes: usize, replicas: usize) -> u32 {
        match self.cores / (1 + self.neighbours) / CORES_PER_REPLICA {
            0 | 1 => 1,
            each => (each * nodes / replicas).min(MAX_FIRST_SHARDS) as u32,
        }
    }

    pub(crate) fn cache_bytes(self) -> u64 {
        self.memory_bytes / CACHE_DIVISOR / (1 + self.neighbours as u64)
    }
}

/// The lowest limit of the process's control group and of those above it.
fn memory_limit() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let limits = std::path::Path::new(own).ancestors().filter_map(|group| {
        let file = std::path::Path::new("/sys/fs/cgroup").join(group).join("memory.max");
        fs::read_to_string(file).ok()?.trim().parse().ok()
    });
    limits.min()
}

/// One store's part of a node's cache, while the node has so many shards. A store keeps its part
/// until the node starts again, so the first leaves some for those that may follow.
pub(crate) fn store_cache_bytes(total: u64, shards: usize) -> usize {
    ((total / shards.max(2) as u64) as usize).max(CACHE_BYTES)
}

/// What each of a node's threads is for. With few threads, the main one does the other jobs too.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ThreadRoles {
    /// They shake hands with new connections.
    pub(crate) front: Range<usize>,
    pub(crate) shards: Range<usize>,
}

impl ThreadRoles {
    pub(crate) fn of(threads: usize) -> Self {
        let first_shard = 1 + ((threads + 4) / 8).min(MAX_FRONT_THREADS);
        let or_main = |it: Range<usize>| if it.is_empty() { MAIN_THREAD..1 } else { it };
        Self { front: or_main(1..first_shard), shards: or_main(first_shard..threads) }
    }

    /// A thread's name, as `top` and the metrics show it.
    pub(crate) fn name(&self, thread: usize) -> String {
        match thread.checked_sub(self.shards.start) {
            _ if thread == MAIN_THREAD => "0".into(),
            Some(number) => format!("shards-{}", number + 1),
            None => format!("front-{thread}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(cores: usize, neighbours: usize) -> Host {
        Host { cores, memory_bytes: 64 << 30, neighbours }
    }

    #[test]
    fn a_small_host_runs_one_thread_and_one_shard_and_a_large_one_more() {
        assert_eq!([2, 4, 16, 256].map(|it| host(it, 0).threads()), [1, 1, 16, MAX_THREADS]);
        assert_eq!([2, 7, 16, 256].map(|it| host(it, 0).shards(3, 3)), [1, 1, 4, 16]);
        assert_eq!([host(4, 0), host(16, 0), host(16, 5)].map(|it| it.shards(6, 3)), [1, 8, 1]);
        assert_eq!(store_cache_bytes(host(16, 0).cache_bytes(), 4), 2 << 30);
        assert_eq!(store_cache_bytes(Host::default().cache_bytes(), 1), CACHE_BYTES);
    }

    #[test]
    fn every_job_has_a_thread_and_each_shard_has_its_own_on_the_largest_host() {
        let roles = |threads| {
            let ThreadRoles { front, shards } = ThreadRoles::of(threads);
            (front, shards)
        };
        assert_eq!([1, 2, 4].map(roles), [(0..1, 0..1), (0..1, 1..2), (1..2, 2..4)]);
        assert_eq!(roles(16), (1..3, 3..16));
        assert_eq!(roles(MAX_THREADS).1.len(), MAX_SHARDS as usize);
    }
}

//! A thin namespace's side of the map: from its addresses to the drive's clusters.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use flashweave_proto::limits::CLUSTER_BYTES;
use flashweave_proto::{CatalogEntry, NamespaceSpec};

const LEAF_ENTRIES: usize = 4096;

/// One namespace on one drive. Any reactor may look up; changes are made under the drive's map lock.
pub(crate) struct Volume {
    pub(crate) spec: NamespaceSpec,
    pub(super) owner: u32,
    /// Each entry is one more than the cluster's number, or zero.
    leaves: Box<[OnceLock<Box<[AtomicU32]>>]>,
    mapped: AtomicU64,
    pub(super) deleted: AtomicBool,
    /// New mappings that must be on the drive before any write is answered, and are not yet.
    pub(super) settling: AtomicU32,
}

impl Volume {
    pub(super) fn new(entry: &CatalogEntry) -> Self {
        let leaves = (0..(entry.spec.clusters as usize).div_ceil(LEAF_ENTRIES))
            .map(|_| OnceLock::new())
            .collect();
        let (mapped, deleted, settling) = Default::default();
        Self { spec: entry.spec.clone(), owner: entry.owner, leaves, mapped, deleted, settling }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.spec.clusters * CLUSTER_BYTES
    }

    pub(crate) fn mapped_clusters(&self) -> u64 {
        self.mapped.load(Relaxed)
    }

    pub(crate) fn is_settling(&self) -> bool {
        self.settling.load(SeqCst) > 0
    }

    pub(super) fn cluster(&self, address: u32) -> Option<u32> {
        self.entry(address)?.load(SeqCst).checked_sub(1)
    }

    pub(super) fn map(&self, address: u32, cluster: u32) {
        let leaf = self.leaves[address as usize / LEAF_ENTRIES]
            .get_or_init(|| (0..LEAF_ENTRIES).map(|_| AtomicU32::new(0)).collect());
        leaf[address as usize % LEAF_ENTRIES].store(cluster + 1, SeqCst);
        self.mapped.fetch_add(1, Relaxed);
    }

    pub(super) fn unmap(&self, address: u32) -> Option<u32> {
        let cluster = self.entry(address)?.swap(0, SeqCst).checked_sub(1)?;
        self.mapped.fetch_sub(1, Relaxed);
        Some(cluster)
    }

    fn entry(&self, address: u32) -> Option<&AtomicU32> {
        Some(&self.leaves[address as usize / LEAF_ENTRIES].get()?[address as usize % LEAF_ENTRIES])
    }
}

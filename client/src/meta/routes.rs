//! Which shard has each of the tenant's filesets, and at which path. This file does no I/O.

use std::collections::BTreeMap;

use flashweave_proto::{ClusterMap, Fileset, FilesetId, GroupId, InodeId, Location, TenantId};

/// One tenant's filesets, as the last cluster map showed them. If the map lacks the filesets, these
/// are the ones that the client has met.
pub(super) struct Routes {
    tenant: TenantId,
    by_path: BTreeMap<Vec<u8>, InodeId>,
    /// Each one's shard and path.
    by_id: BTreeMap<FilesetId, (GroupId, Vec<u8>)>,
    /// The tenant has filesets, known here or not.
    has_nested: bool,
    /// The paths of the filesets that were removed last, by their roots.
    former: BTreeMap<InodeId, Vec<u8>>,
}

impl Routes {
    pub(super) fn new(tenant: TenantId) -> Self {
        let (by_path, by_id, has_nested, former) = Default::default();
        Self { tenant, by_path, by_id, has_nested, former }
    }

    pub(super) fn learn(&mut self, map: &ClusterMap) {
        self.has_nested = !map.shards_of(self.tenant).is_empty();
        if !map.lacks_filesets() {
            self.update(&self.known(), map.cluster.nested());
        }
    }

    /// Takes the filesets that were found. Any other of those that were `sought` is gone.
    pub(super) fn update<'a>(
        &mut self,
        sought: &[FilesetId],
        found: impl Iterator<Item = &'a Fileset>,
    ) {
        let mut gone = BTreeMap::new();
        for id in sought {
            let Some((_, path)) = self.by_id.remove(id) else { continue };
            if self.by_path.get(&path) == Some(&id.root()) {
                self.by_path.remove(&path);
            }
            gone.insert(id.root(), path);
        }
        for fileset in found.filter(|it| it.tenant == Some(self.tenant)) {
            gone.remove(&fileset.root);
            self.by_path.insert(fileset.path().to_vec(), fileset.root);
            self.by_id.insert(fileset.root.fileset(), (fileset.shard, fileset.path().to_vec()));
        }
        if !gone.is_empty() {
            self.former = gone;
        }
    }

    /// The filesets below the tenant's root that it has routes to.
    pub(super) fn known(&self) -> Vec<FilesetId> {
        self.by_id.keys().copied().collect()
    }

    /// The shard where a fileset was last seen. An unknown fileset is looked for in the first shard.
    pub(super) fn shard_of(&self, fileset: FilesetId) -> GroupId {
        self.by_id.get(&fileset).map_or(GroupId::ROOT_SHARD, |it| it.0)
    }

    pub(super) fn knows(&self, fileset: FilesetId) -> bool {
        fileset == self.tenant.into() || self.by_id.contains_key(&fileset)
    }

    /// Whether the tenant has any fileset below its root.
    pub(super) fn has_nested_filesets(&self) -> bool {
        self.has_nested
    }

    /// The path that a removed fileset had.
    pub(super) fn former_path(&self, root: InodeId) -> Option<Vec<u8>> {
        self.former.get(&root).cloned()
    }

    /// Makes a path from the tenant's root start at the root of the last fileset that it names.
    pub(super) fn skip_to_last_fileset(&self, at: &mut Location) {
        if self.by_path.is_empty() {
            return;
        }
        let start = at.path.iter().take_while(|&&byte| byte == b'/').count();
        let mut ends = (start..=at.path.len())
            .rev()
            .filter(|&end| at.path.get(end).is_none_or(|&byte| byte == b'/'));
        if let Some((end, &root)) =
            ends.find_map(|end| Some((end, self.by_path.get(&at.path[start..end])?)))
        {
            at.base = root;
            at.path.drain(..at.path.len().min(end + 1));
        }
    }
}

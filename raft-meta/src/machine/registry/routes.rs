//! The records of the shard map: each fileset by its number and by its path, and their counts.
//!
//! Below [`PLACEMENT_LEVEL`] the cluster's own record lists all filesets instead. A command then
//! works on these records all the same, between [`unpack`] and [`store`].

use flashweave_proto::limits::PLACEMENT_LEVEL;
use flashweave_proto::{Cluster, Fileset, FilesetCounts, FilesetId, TenantId};

use crate::store::{Change, Records, keys};
use crate::{Error, View};

/// The cluster's record, after the filesets that it lists have been given records of their own.
pub(super) fn unpack(change: &mut Change<'_>) -> Result<Cluster, Error> {
    let mut cluster = change.require(&keys::cluster())?;
    for fileset in cluster.filesets.extract_if(.., |it| it.path.is_some()) {
        insert(change, &fileset)?;
    }
    Ok(cluster)
}

/// Writes the cluster's record back, with the filesets in it if the entry's level has them there.
pub(super) fn store(change: &mut Change<'_>, mut cluster: Cluster) -> Result<(), Error> {
    if change.level < PLACEMENT_LEVEL {
        for fileset in change.values(keys::routes().all())? {
            delete(change, &fileset)?;
            cluster.filesets.push(fileset);
        }
        cluster.filesets.sort_by_key(|it| it.root);
    }
    change.put(&keys::cluster(), &cluster)
}

pub(super) fn insert(change: &mut Change<'_>, fileset: &Fileset) -> Result<(), Error> {
    let (id, tenant) = (fileset.root.fileset(), fileset.tenant.unwrap_or_default());
    change.put(&keys::route(id), fileset)?;
    change.put(&keys::route_at(tenant, fileset.path()), &id)?;
    count(change, fileset, 1)
}

pub(super) fn delete(change: &mut Change<'_>, fileset: &Fileset) -> Result<(), Error> {
    change.delete(&keys::route(fileset.root.fileset()))?;
    change.delete(&keys::route_at(fileset.tenant.unwrap_or_default(), fileset.path()))?;
    count(change, fileset, -1)
}

fn count(change: &mut Change<'_>, fileset: &Fileset, by: i32) -> Result<(), Error> {
    let (tenant, shard) = (fileset.tenant.unwrap_or_default(), fileset.shard.number() as usize);
    let key = keys::fileset_counts(tenant);
    let mut counts = change.get(&key)?.unwrap_or(FilesetCounts { tenant, by_shard: Vec::new() });
    counts.by_shard.resize(counts.by_shard.len().max(shard), 0);
    counts.by_shard[shard - 1] = counts.by_shard[shard - 1].saturating_add_signed(by);
    change.set(&key, Some(&counts).filter(|it| it.total() > 0))
}

/// A fileset that is not a tenant's root, in whichever record it is.
pub(super) fn find(records: &impl Records, id: FilesetId) -> Result<Option<Fileset>, Error> {
    match records.get(&keys::route(id))? {
        Some(fileset) => Ok(Some(fileset)),
        None => Ok(records.get(&keys::cluster())?.and_then(|it| it.fileset(id).cloned())),
    }
}

/// The first of a tenant's filesets that have records of their own, by their paths.
pub(super) fn of_tenant(
    records: &impl Records,
    tenant: TenantId,
    limit: usize,
) -> Result<Vec<Fileset>, Error> {
    let ids = records.scan(keys::route_at(tenant, &[]).all(), limit)?;
    ids.into_iter().map(|id| records.require(&keys::route(id.value))).collect()
}

/// The fileset that a tenant's path lies in, not counting one at that very path.
pub(super) fn above(
    change: &Change<'_>,
    tenant: TenantId,
    path: &[u8],
) -> Result<Option<Fileset>, Error> {
    for end in (0..path.len()).rev().filter(|&end| path[end] == b'/') {
        if let Some(id) = change.get(&keys::route_at(tenant, &path[..end]))? {
            return change.require(&keys::route(id)).map(Some);
        }
    }
    Ok(None)
}

/// Whether a tenant has a fileset at a path, or below it.
pub(super) fn is_taken(change: &Change<'_>, tenant: TenantId, path: &[u8]) -> Result<bool, Error> {
    let below = keys::route_at(tenant, &[path, b"/"].concat()).all();
    Ok(change.get(&keys::route_at(tenant, path))?.is_some() || change.first(below)?.is_some())
}

impl View {
    /// A fileset of the shard map that has a record of its own. The cluster's record lists any other.
    pub fn route(&self, id: FilesetId) -> Result<Option<Fileset>, Error> {
        self.get(&keys::route(id))
    }

    /// The first of those, by their numbers, from beyond `after`.
    pub fn routes(&self, after: Option<FilesetId>, limit: usize) -> Result<Vec<Fileset>, Error> {
        let range = keys::routes().from(after.map_or(0, |it| it.value.saturating_add(1)));
        Ok(self.scan(range, limit)?.into_iter().map(|it| it.value).collect())
    }

    /// All of those that one tenant has.
    pub fn routes_of(&self, tenant: TenantId) -> Result<Vec<Fileset>, Error> {
        of_tenant(self, tenant, usize::MAX)
    }
}

//! Which hosts a subsystem lets in, and with which secret. Both engines go by this.

use std::collections::BTreeMap;

use flashweave_proto::{Access, AdmittedWriter, Cluster, GroupId, KeyId, Owner, Seed};

/// What a host may do, once it has proven the secret that follows from the seed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Permit {
    pub(crate) may_write: bool,
    /// The seed is absent in a subsystem that lets any host in.
    pub(crate) seed: Option<Seed>,
}

/// The writers that one shard has admitted, by their NQNs. A writer that belongs to `fsd` itself
/// has no owner.
pub type Writers = BTreeMap<String, Option<Owner>>;

/// What has changed in a shard's allow-list.
pub struct Amendment {
    pub(crate) admitted: Writers,
    /// By their NQNs.
    pub(crate) removed: Vec<String>,
    /// The log index that it was read at.
    pub(crate) read_at: u64,
}

impl Amendment {
    pub(crate) fn apply(&self, writers: &mut Writers) {
        writers.extend(self.admitted.clone());
        self.removed.iter().for_each(|nqn| _ = writers.remove(nqn));
    }
}

pub(crate) fn writers(cluster_id: u64, shard: GroupId, writers: &[AdmittedWriter]) -> Writers {
    let cluster = Cluster::with_id(cluster_id);
    writers.iter().map(|it| (cluster.writer_nqn(shard, it.writer), it.owner)).collect()
}

/// The hosts that a subsystem's own record names.
pub(crate) fn named_hosts(
    cluster_id: u64,
    access: &Access,
) -> impl Iterator<Item = (String, Permit)> {
    let cluster = Cluster::with_id(cluster_id);
    let readers = access.keys.iter().map(move |&key| {
        (cluster.reader_nqn(key), Permit { may_write: false, seed: Some(Seed::Key(key)) })
    });
    readers.chain(
        access
            .hosts
            .iter()
            .map(|host| (host.clone(), Permit { may_write: true, seed: Some(access.seed()) })),
    )
}

/// What an admitted writer may do in a subsystem. The permit ends when the writer's key is revoked.
pub(crate) fn writers_permit(access: &Access, owner: Option<Owner>) -> Option<Permit> {
    let key = owner.map_or(KeyId::NODES, |owner| owner.key);
    (access.admits_writers && access.keys.contains(&key))
        .then_some(Permit { may_write: true, seed: Some(Seed::Key(key)) })
}

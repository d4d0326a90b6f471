//! Which metadata nodes have each shard.

use crate::{Cluster, GroupId, Placement};

impl Cluster {
    /// The ids of the nodes that are to have a shard, unless all are.
    pub fn replica_set(&self, shard: GroupId) -> Option<&[u64]> {
        self.placement.as_ref()?.replica_set(shard)
    }

    /// Whether a node is to have a replica of a shard.
    pub fn places_on(&self, shard: GroupId, node: u64) -> bool {
        self.replica_set(shard).is_none_or(|nodes| nodes.contains(&node))
    }

    /// The placement, once shards live on only some of the nodes.
    pub fn subsets(&self) -> Option<&Placement> {
        self.placement.as_ref().filter(|it| !it.shards.is_empty())
    }
}

impl Placement {
    /// The ids of the nodes that are to have a shard, unless all are.
    pub fn replica_set(&self, shard: GroupId) -> Option<&[u64]> {
        let set = self.shards.get(shard.number().checked_sub(1)? as usize)?;
        Some(&set.nodes[..]).filter(|nodes| !nodes.is_empty())
    }

    /// The names of the nodes in a shard's replica set.
    pub fn names_of(&self, shard: GroupId) -> Vec<String> {
        let set = self.replica_set(shard);
        let nodes = self.nodes.iter().filter(|it| set.is_none_or(|set| set.contains(&it.id)));
        nodes.map(|it| it.name.clone()).collect()
    }
}

//! Deciding which nodes have each shard.
//!
//! While there are few nodes, each has every shard. Beyond that, each shard gets a replica set,
//! which is chosen anew only when a node comes or goes, so an administrator's moves last until then.
//! The shards' Raft groups follow their sets by themselves.

use std::rc::Rc;

use flashweave_proto::limits::{PLACEMENT_LEVEL, REPLICA_COUNTS};
use flashweave_proto::{
    AddShard, Cluster, Code, Done, Failure, GetMembers, GroupId, MetadataNode, MoveReplica,
    Placement, ReplicaSet, SetReplicas,
};
use flashweave_raft_meta::Group;
use flashweave_reactor::Handle;
use flashweave_rpc::Quorum;

use crate::balance::{even_out, fill_sets};
use crate::config::Config;
use crate::group::duty::ROUND;
use crate::group::handles::GroupHandles;
use crate::group::log::propose;

/// With up to so many nodes, each has every shard, unless an administrator says otherwise.
const FEW_NODES: usize = 5;

/// What a new cluster starts with. One that is founded by five nodes is meant to survive the loss
/// of two, so it keeps five replicas as it grows.
pub(crate) fn first_placement(config: &Config) -> Placement {
    let nodes = config.nodes.len();
    let replicas = REPLICA_COUNTS[usize::from(nodes == FEW_NODES)];
    let first_shards = Some(config.first_shards(nodes.min(replicas as usize)));
    Placement { version: 1, replicas: Some(replicas), first_shards, ..Placement::default() }
}

/// The registry's leader's part in placing shards.
pub(crate) struct Placer {
    handle: Handle,
    quorum: Rc<Quorum>,
    group: Rc<Group>,
}

impl Placer {
    pub(crate) fn new(handles: &GroupHandles) -> Self {
        let (handle, quorum) = (handles.process.handle.clone(), handles.process.quorum.clone());
        Self { handle, quorum, group: handles.group.clone() }
    }

    /// Fits the replica sets to the nodes, and gives a new cluster its shards.
    pub(crate) async fn keep_placed(&self) -> Result<(), Failure> {
        if self.group.level() < PLACEMENT_LEVEL {
            return Ok(());
        }
        self.replan(0, None).await?;
        loop {
            let cluster = self.cluster()?;
            let shards = cluster.placement.as_ref().map_or(0, Placement::first_shards);
            if cluster.shards() >= shards || cluster.founder.is_some() {
                return Ok(());
            }
            self.place_next_shard().await?;
            let founder = Some(self.group.own().raft_id);
            propose::<Done>(&self.group, AddShard { shards, founder }).await?;
            let is_founded = || self.cluster().is_ok_and(|it| it.founder.is_none());
            self.handle.timeout(ROUND, self.group.wait_until(is_founded)).await;
        }
    }

    /// Chooses the nodes of the shard that will be added next, so that no other joins it.
    pub(crate) async fn place_next_shard(&self) -> Result<(), Failure> {
        if self.group.level() < PLACEMENT_LEVEL { Ok(()) } else { self.replan(1, None).await }
    }

    pub(crate) async fn set_replicas(&self, set: SetReplicas) -> Result<Done, Failure> {
        if !REPLICA_COUNTS.contains(&set.replicas) {
            return Err(invalid(format!("a shard has 3 or 5 replicas, not {}", set.replicas)));
        }
        self.replan(0, Some(set.replicas)).await.map(|()| Done {})
    }

    /// Puts one node in another's place in a shard's set, unless that has been done.
    pub(crate) async fn move_replica(&self, request: MoveReplica) -> Result<Done, Failure> {
        let (MoveReplica { shard, from, to }, number) = (&request, request.shard.number());
        let cluster = self.group.read().await?.cluster()?;
        if cluster.shard_ids().all(|it| it != *shard) {
            let count = cluster.shards();
            return Err(invalid(format!("there is no shard {number}: the cluster has {count}")));
        }
        let Some(mut placement) =
            cluster.subsets().filter(|it| it.replica_set(*shard).is_some()).cloned()
        else {
            return Err(invalid(
                "every metadata node has every shard. Add nodes, or see `flashweave shard replicas --help`",
            ));
        };
        let id_of = |name: &String| {
            let node = placement.nodes.iter().find(|it| it.name == *name);
            let why =
                format!("there is no metadata node {name:.64?}; `flashweave status` lists them");
            node.map(|it| it.id).ok_or(Failure::new(Code::NotFound, why))
        };
        let (old, new, names) = (id_of(from)?, id_of(to)?, placement.names_of(*shard).join(", "));
        let set = &mut placement.shards[number as usize - 1].nodes;
        match (set.iter().position(|&it| it == old), set.contains(&new)) {
            (Some(place), false) => set[place] = new,
            (None, true) => return Ok(Done {}),
            (Some(_), true) => {
                return Err(invalid(format!("{to} has shard {number} already: it is on {names}")));
            }
            (None, false) => {
                return Err(invalid(format!(
                    "{from} does not have shard {number}: it is on {names}"
                )));
            }
        }
        self.commit(placement).await.map(|()| Done {})
    }

    /// Gives the shards, and so many `more`, sets of the present nodes, if they need any.
    async fn replan(&self, more: u32, replicas: Option<u32>) -> Result<(), Failure> {
        let cluster = self.cluster()?;
        if cluster.subsets().is_none() {
            if replicas.is_none() && self.group.members().ids(true).len() <= FEW_NODES {
                return Ok(());
            }
            // The first shard is founded only if all nodes are there for it, so that comes first.
            self.quorum.call(GroupId::ROOT_SHARD, GetMembers {}).await?;
        }
        // Another change may get in between, in which case the plan is made again.
        loop {
            let cluster = self.cluster()?;
            let shards = cluster.shards() + more.max(cluster.founder.is_some().into());
            let old = cluster.placement.unwrap_or_default();
            let new = plan(&old, self.nodes(&old), shards, replicas.or(old.replicas));
            match if new == old { Ok(()) } else { self.commit(new).await } {
                Err(failure) if failure.code() == Code::Stale => {}
                outcome => return outcome,
            }
        }
    }

    /// The nodes to choose among. One that has lost its files has no vote for a while, and keeps its
    /// shards.
    fn nodes(&self, old: &Placement) -> Vec<MetadataNode> {
        let members = self.group.members().members.into_iter();
        let chosen = members.filter(|it| it.votes || old.nodes.iter().any(|old| old.id == it.node));
        let mut nodes =
            Vec::from_iter(chosen.map(|it| MetadataNode { id: it.node, name: it.name }));
        nodes.sort_by_key(|it| it.id);
        nodes
    }

    async fn commit(&self, placement: Placement) -> Result<(), Failure> {
        let next = Placement { version: placement.version + 1, ..placement };
        propose::<Done>(&self.group, next).await.map(drop)
    }

    fn cluster(&self) -> Result<Cluster, Failure> {
        Ok(self.group.view()?.cluster()?)
    }
}

fn plan(
    old: &Placement,
    nodes: Vec<MetadataNode>,
    shards: u32,
    replicas: Option<u32>,
) -> Placement {
    let mut new = Placement { nodes, replicas, ..old.clone() };
    let ids = Vec::from_iter(new.nodes.iter().map(|it| it.id));
    let mut sets = Vec::from_iter(old.shards.iter().map(|it| it.nodes.clone()));
    sets.resize(sets.len().max(shards as usize), Vec::new());
    fill_sets(&mut sets, &ids, new.replicas() as usize);
    if !old.nodes.iter().map(|it| it.id).eq(ids.iter().copied()) || new.replicas() != old.replicas()
    {
        even_out(&mut sets, &ids);
    }
    new.shards = sets.into_iter().map(|nodes| ReplicaSet { nodes }).collect();
    new
}

fn invalid(why: impl Into<String>) -> Failure {
    Failure::new(Code::Invalid, why.into())
}

//! Founding a shard, and keeping its replicas and its lead on the right nodes.
//!
//! A node that a shard is placed on joins it by itself. The leader only dismisses the others, once
//! all of those have their votes, so a move never leaves the shard with fewer replicas.

use std::rc::Rc;
use std::time::Duration;

use flashweave_proto::{
    Done, Failure, GetNodeReport, GroupId, InitShard, Layout, Member, RemoveMember, ShardFounded,
};
use flashweave_raft_meta::Group;
use flashweave_reactor::Handle;
use flashweave_rpc::Quorum;

use crate::balance::choose_leaders;
use crate::config::Config;
use crate::group::duty::{ROUND, repeat, report};
use crate::group::handles::{GroupHandles, is_first};
use crate::group::log::propose;
use crate::peers::Peers;
use crate::process::registry_reader::RegistryReader;
use crate::process::shards::LocalShards;

/// How long a new shard waits for all nodes to join, before a majority will do.
const GATHERING: Duration = Duration::from_secs(5);
/// A change of leader recalls every lease, so it is made only once the same node has been due for
/// this long.
const STEADY: Duration = Duration::from_secs(2);

/// Founds this shard, and hands its lead to the node whose turn it is.
pub(crate) struct Leadership {
    handle: Handle,
    config: Rc<Config>,
    peers: Rc<Peers>,
    quorum: Rc<Quorum>,
    shards: Rc<LocalShards>,
    registry: Rc<RegistryReader>,
    shard: Rc<Group>,
}

impl Leadership {
    pub(crate) fn new(handles: &GroupHandles) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            config: handles.process.config.clone(),
            peers: handles.process.peers.clone(),
            quorum: handles.process.quorum.clone(),
            shards: handles.process.shards.clone(),
            registry: handles.registry.clone(),
            shard: handles.group.clone(),
        }
    }

    /// Gives a new shard its first records, and returns when the registry lists it.
    pub(crate) async fn found(&self) {
        if !self.shard.view().and_then(|view| view.is_initialized()).unwrap_or(false) {
            let further = (!is_first(&self.shard)).then(|| self.shard.id());
            let root_layout = Layout::standard(self.config.default_copies);
            let founded = propose::<Done>(&self.shard, InitShard { root_layout, further }).await;
            report("founding the shard", founded);
        }
        self.await_listing().await;
    }

    /// Tells the registry once enough nodes have joined a further shard, and returns when the
    /// registry lists it.
    async fn await_listing(&self) {
        let since = self.handle.now();
        while !is_first(&self.shard)
            && !self
                .registry
                .map()
                .is_ok_and(|map| map.cluster.shard_ids().any(|it| it == self.shard.id()))
        {
            let (all, joined) = match self.replica_set() {
                Some(nodes) => (
                    nodes.len(),
                    self.voters().iter().filter(|it| nodes.contains(&it.node)).count(),
                ),
                None => (self.registry.members().ids(true).len(), self.voters().len()),
            };
            let are_enough =
                joined >= all || 2 * joined > all && self.handle.now() - since > GATHERING;
            if are_enough && self.registry.map().is_ok() {
                let founded = ShardFounded { shard: self.shard.id() };
                report("founding a shard", self.quorum.call(GroupId::REGISTRY, founded).await);
            }
            self.handle.sleep(ROUND / 10).await;
        }
    }

    /// Runs for as long as this node leads.
    pub(crate) async fn keep_in_place(&self) {
        let dismissing =
            repeat(&self.handle, "moving a replica", async || self.dismiss_one().await);
        futures_lite::future::zip(dismissing, self.keep_spread()).await;
    }

    /// Removes a member that the shard is no longer placed on, once those that it is placed on all
    /// vote. If that member is this one, it hands the lead over, and its successor removes it.
    async fn dismiss_one(&self) -> Result<(), Failure> {
        let Some(nodes) = self.replica_set() else { return Ok(()) };
        let (placed, surplus): (Vec<_>, Vec<_>) =
            self.shard.members().members.into_iter().partition(|it| nodes.contains(&it.node));
        if surplus.is_empty() || placed.iter().filter(|it| it.votes).count() < nodes.len() {
            return Ok(());
        }
        match surplus.into_iter().find(|it| it.raft_id != self.shard.own().raft_id) {
            Some(Member { name, .. }) => {
                self.quorum.call(self.shard.id(), RemoveMember { name }).await?;
            }
            None => {
                for member in placed {
                    self.hand_over_to(member.raft_id, &member.address).await;
                }
            }
        }
        Ok(())
    }

    /// Hands the lead to the node whose turn it is. The first shard's stays where it was elected.
    async fn keep_spread(&self) {
        while !is_first(&self.shard) {
            let wished = self.rightful_leader();
            self.handle.sleep(STEADY).await;
            let Some((raft_id, address)) =
                self.rightful_leader().filter(|it| Some(it) == wished.as_ref())
            else {
                continue;
            };
            if raft_id != self.shard.own().raft_id {
                self.hand_over_to(raft_id, &address).await;
            }
        }
    }

    /// Hands the lead over, if that replica and its node are ready for it.
    async fn hand_over_to(&self, raft_id: u64, address: &str) {
        if self.shard.has_caught_up(raft_id) {
            let report = self.peers.ask(address, self.shard.id(), GetNodeReport {}).await;
            if report.is_ok_and(|it| !it.lagging() && !it.joining()) {
                self.handle.timeout(ROUND, self.shard.hand_over(&[raft_id])).await;
            }
        }
    }

    /// The Raft id and the address of the node whose turn it is to lead this shard.
    fn rightful_leader(&self) -> Option<(u64, String)> {
        let (first, map) =
            (self.shards.leading_node(GroupId::ROOT_SHARD)?, self.registry.map().ok()?);
        let voters = self.voters();
        let all = Vec::from_iter(voters.iter().map(|it| it.node));
        let sets = map.cluster.shard_ids().map(|it| map.cluster.replica_set(it).unwrap_or(&all));
        let leaders = choose_leaders(&Vec::from_iter(sets), first);
        let node = *leaders.get(self.shard.id().number() as usize - 1)?;
        voters.into_iter().find(|it| it.node == node).map(|it| (it.raft_id, it.address))
    }

    /// The ids of the nodes that the shard is placed on, unless it is on all.
    fn replica_set(&self) -> Option<Vec<u64>> {
        self.registry.map().ok()?.cluster.replica_set(self.shard.id()).map(<[_]>::to_vec)
    }

    fn voters(&self) -> Vec<Member> {
        self.shard.members().members.into_iter().filter(|it| it.votes).collect()
    }
}

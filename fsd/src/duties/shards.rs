//! A further shard's own duties: saying when it is founded, and being led by the right node.

use std::time::Duration;

use flashweave_proto::{GetNodeReport, GroupId, ShardFounded};

use super::{ROUND, report};
use crate::node::Node;

/// How long a new shard waits for all nodes to join, before a majority will do.
const GATHERING: Duration = Duration::from_secs(5);
/// A change of leader recalls every lease, so it is made only for a wish that has lasted this long.
const STEADY: Duration = Duration::from_secs(2);

impl Node {
    /// Returns when the registry lists this shard.
    pub(super) async fn await_founding(&self) {
        let since = self.handle.now();
        while !self.is_first()
            && !self.map().is_ok_and(|map| map.cluster.shard_ids().any(|it| it == self.shard.id()))
        {
            let [all, joined] =
                [&self.registry, &self.shard].map(|it| it.members().ids(true).len());
            let are_enough =
                joined >= all || 2 * joined > all && self.handle.now() - since > GATHERING;
            if are_enough && self.registry.was_current() {
                let founded = ShardFounded { shard: self.shard.id() };
                report("founding a shard", self.quorum.call(GroupId::REGISTRY, founded).await);
            }
            self.handle.sleep(ROUND / 10).await;
        }
    }

    /// Hands the lead to the node whose turn it is: shards go round the nodes, from the first one's leader.
    pub(super) async fn keep_spread(&self) {
        loop {
            let wished = self.rightful_leader();
            self.handle.sleep(STEADY).await;
            let Some((raft_id, address)) =
                self.rightful_leader().filter(|it| Some(it) == wished.as_ref())
            else {
                continue;
            };
            if raft_id == self.shard.own().raft_id || !self.shard.has_caught_up(raft_id) {
                continue;
            }
            let report = self.peers.ask(&address, self.shard.id(), GetNodeReport {}).await;
            if report.is_ok_and(|it| !it.lagging() && !it.joining()) {
                self.handle.timeout(ROUND, self.shard.hand_over(&[raft_id])).await;
            }
        }
    }

    fn rightful_leader(&self) -> Option<(u64, String)> {
        let first = self.shards.borrow().get(&GroupId::ROOT_SHARD)?.leading_node()?;
        let mut voters = self.shard.members().members;
        voters.retain(|it| it.votes);
        voters.sort_by_key(|it| it.node);
        let place =
            voters.iter().position(|it| it.node == first)? + self.shard.id().number() as usize - 1;
        let member = voters.swap_remove(place % voters.len());
        Some((member.raft_id, member.address))
    }
}

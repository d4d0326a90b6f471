//! The cluster's state, as it is at the moment of asking.

use std::rc::Rc;
use std::time::Duration;

use flashweave_proto::{
    ClusterStatus, DriveStatus, Failure, GetNodeReport, GetStatus, Member, NodeReport, TargetStatus,
};
use flashweave_raft_meta::Group;
use flashweave_rpc::Quorum;
use futures_util::future::{join, join_all, try_join, try_join_all};

use crate::group::handles::{GroupHandles, is_first};
use crate::peers::Peers;
use crate::process::registry_reader::RegistryReader;
use crate::shard::healing::Healing;
use crate::shard::space::allocator::Allocator;
use crate::targets::inventory::Inventory;
use crate::targets::survey::Condition;

/// Answers the calls for the cluster's status.
pub(crate) struct Status {
    peers: Rc<Peers>,
    quorum: Rc<Quorum>,
    registry: Rc<RegistryReader>,
    shard: Rc<Group>,
    inventory: Rc<Inventory>,
    allocator: Rc<Allocator>,
    healing: Rc<Healing>,
}

impl Status {
    pub(crate) fn new(
        handles: &GroupHandles,
        inventory: &Rc<Inventory>,
        allocator: &Rc<Allocator>,
        healing: &Rc<Healing>,
    ) -> Self {
        Self {
            peers: handles.process.peers.clone(),
            quorum: handles.process.quorum.clone(),
            registry: handles.registry.clone(),
            shard: handles.group.clone(),
            inventory: inventory.clone(),
            allocator: allocator.clone(),
            healing: healing.clone(),
        }
    }

    /// This shard's status. The first shard adds the others' to its own. The list of lost files may
    /// be `search_age` old.
    pub(crate) async fn cluster(&self, search_age: Duration) -> Result<ClusterStatus, Failure> {
        let further =
            self.registry.map()?.cluster.shard_ids().skip(1).filter(|_| is_first(&self.shard));
        let parts = try_join_all(further.map(|shard| self.quorum.call(shard, GetStatus {})));
        let (mut status, parts) = try_join(self.own_status(search_age), parts).await?;
        parts.into_iter().for_each(|part| status.add(part));
        Ok(status)
    }

    async fn own_status(&self, search_age: Duration) -> Result<ClusterStatus, Failure> {
        let (map, members, all) =
            (self.registry.map()?, self.shard.members(), self.registry.members());
        let mut listed = Vec::from_iter(&members.members);
        // The first shard reports on every node, including those that it is not placed on.
        if is_first(&self.shard) && map.cluster.subsets().is_some() {
            let is_other = |it: &&Member| members.members.iter().all(|own| own.node != it.node);
            listed.extend(all.members.iter().filter(is_other));
        }
        listed.sort_by_key(|member| member.node);
        let nodes = listed.iter().map(async |member| {
            let report = self.peers.ask(&member.address, self.shard.id(), GetNodeReport {}).await;
            // A deposed leader may not know it yet. The read below proves that this node leads.
            let leader = member.node == self.shard.own().node;
            let is_member = members.members.iter().any(|it| it.node == member.node);
            let is_behind =
                (is_member && !self.shard.has_caught_up(member.raft_id)).then_some(true);
            report.map_or_else(
                |_| silent(member),
                |it| NodeReport { leader, lagging: it.lagging.or(is_behind), ..it },
            )
        });
        let reports =
            map.targets.iter().map(|target| self.inventory.report_of(target, Duration::ZERO));
        let (nodes, reports) = join(join_all(nodes), join_all(reports)).await;
        let mut health = self.healing.health(search_age).await?;
        health.refusals = self.allocator.refusals();
        let view = self.shard.read().await?;
        let mut targets = Vec::new();
        for (target, report) in map.targets.iter().zip(reports) {
            let mut drives = Vec::new();
            for it in self.inventory.survey_target(&map, &view, target)? {
                let (id, away_for) = (
                    it.drive.id,
                    it.away_for.filter(|_| it.condition == Condition::Away && !it.is_resting),
                );
                drives.push(DriveStatus {
                    used_units: it.space.used,
                    garbage_units: Some(it.space.garbage),
                    holds_data: view.holds_data(id)?
                        || map.namespaces.iter().any(|it| it.drive == id && !it.deleting),
                    repair_in_ms: away_for.map(|away| {
                        map.settings.repair_after().saturating_sub(away).as_millis() as u64
                    }),
                    drive: it.drive,
                });
            }
            targets.push(TargetStatus {
                target: target.clone(),
                report: report.as_deref().cloned(),
                drives,
            });
        }
        let is_back = |name: &String| listed.iter().any(|member| member.name == *name);
        let retired = if map.cluster.subsets().is_some() { &all.retired } else { &members.retired };
        let removed = retired.iter().map(|it| it.name.clone()).filter(|name| !is_back(name));
        let removed_nodes = Vec::from_iter(std::collections::BTreeSet::from_iter(removed));
        Ok(ClusterStatus { nodes, targets, health, removed_nodes })
    }
}

fn silent(member: &Member) -> NodeReport {
    NodeReport {
        name: member.name.clone(),
        address: member.address.clone(),
        ..NodeReport::default()
    }
}

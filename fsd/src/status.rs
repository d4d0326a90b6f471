//! The cluster's state, as it is at the moment of asking.

use std::time::Duration;

use flashweave_proto::{
    ClusterStatus, DriveStatus, Failure, GetNodeReport, Member, NodeReport, TargetStatus,
};
use futures_util::future::{join, join_all};

use crate::condition::Condition;
use crate::node::Node;

impl Node {
    pub(crate) fn report(&self) -> NodeReport {
        NodeReport {
            pid: Some(self.pid),
            leader: self.shard.is_leading(),
            joining: (!self.registry.has_vote() || !self.shard.has_vote()).then_some(true),
            ..silent(&self.shard.own())
        }
    }

    pub(crate) async fn status(&self) -> Result<ClusterStatus, Failure> {
        let (map, members) = (self.map()?, self.shard.members());
        let mut listed = Vec::from_iter(&members.members);
        listed.sort_by_key(|member| member.node);
        let nodes = listed.iter().map(async |member| {
            let report = self.peers.ask(&member.address, self.shard.id(), GetNodeReport {}).await;
            // A deposed leader may not know it yet. The read below proves that this node leads.
            let leader = member.raft_id == self.shard.own().raft_id;
            report.map_or_else(|_| silent(member), |report| NodeReport { leader, ..report })
        });
        let reports = map.targets.iter().map(|target| self.report_of(target, Duration::ZERO));
        let (nodes, reports) = join(join_all(nodes), join_all(reports)).await;
        let health = self.health().await?;
        let view = self.shard.read().await?;
        let mut targets = Vec::new();
        for (target, report) in map.targets.iter().zip(reports) {
            let mut drives = Vec::new();
            for it in self.survey_target(&map, &view, target)? {
                let (id, away_for) =
                    (it.drive.id, it.away_for.filter(|_| it.condition == Condition::Away));
                drives.push(DriveStatus {
                    used_clusters: it.open.space.used,
                    garbage_clusters: Some(it.open.space.garbage),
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
        let removed =
            members.retired.iter().map(|it| it.name.clone()).filter(|name| !is_back(name));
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

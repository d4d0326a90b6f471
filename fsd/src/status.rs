//! The cluster's state, as it is at the moment of asking.

use std::time::Duration;

use flashweave_proto::{
    ClusterStatus, DriveStatus, Failure, GetNodeReport, NodeReport, TargetStatus,
};
use futures_util::future::{join, join_all};

use crate::Member;
use crate::node::Node;

/// A node that takes longer than this counts as down. The client must not give up first.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

impl Node {
    pub(crate) fn report(&self) -> NodeReport {
        NodeReport {
            pid: Some(self.pid),
            leader: self.shard.is_leading(),
            ..silent(self.config.own())
        }
    }

    pub(crate) async fn status(&self) -> Result<ClusterStatus, Failure> {
        let map = self.map()?;
        let nodes = self.config.nodes.iter().map(async |node| {
            let report = self.peers.0[&node.id]
                .call(self.shard.id(), GetNodeReport {}, ANSWER_TIMEOUT)
                .await;
            // A deposed leader may not know it yet. The read below proves that this node leads.
            report.map_or_else(
                |_| silent(node),
                |report| NodeReport { leader: node.name == self.config.name, ..report },
            )
        });
        let reports = map.targets.iter().map(async |target| {
            self.handle
                .timeout(ANSWER_TIMEOUT, self.watch(target).ok()?.report(Duration::ZERO))
                .await
                .flatten()
        });
        let (nodes, reports) = join(join_all(nodes), join_all(reports)).await;
        let view = self.shard.read().await?;
        let mut targets = Vec::new();
        for (target, report) in map.targets.iter().zip(reports) {
            let mut drives = Vec::new();
            for drive in map.drives_of(target.id) {
                drives.push(DriveStatus {
                    drive: drive.clone(),
                    used_clusters: view.space(drive.id)?.space.used,
                    holds_data: view.holds_data(drive.id)?
                        || map.namespaces.iter().any(|it| it.drive == drive.id && !it.deleting),
                });
            }
            targets.push(TargetStatus {
                target: target.clone(),
                report: report.as_deref().cloned(),
                drives,
            });
        }
        Ok(ClusterStatus { nodes, targets })
    }
}

fn silent(node: &Member) -> NodeReport {
    NodeReport {
        name: node.name.to_string(),
        address: node.address.0.to_string(),
        pid: None,
        leader: false,
    }
}

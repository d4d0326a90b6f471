//! Whether one node may be stopped, and maintenance, which tells the cluster that it will be.

use std::collections::BTreeSet;

use flashweave_config::Size;
use flashweave_proto::limits::PIN_LEVEL;
use flashweave_proto::{ClusterMap, Code, Exposure, Failure, GetExposure, SetMaintenance};
use serde::Serialize;

use super::{DriveState, Fullness, NodeState, NodeStatus, Role, Status};
use crate::{Client, Error, Result};

/// What stopping a node would do, with all nodes that are in maintenance taken to be stopped.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct StopCheck {
    /// What would be out of reach because other nodes are, and need not be once those are back.
    pub hazards: Vec<String>,
    /// What would be out of reach however long one waits, since only this node has it.
    pub outages: Vec<String>,
    /// What would only have to wait, or be written with fewer copies.
    pub notes: Vec<String>,
}

impl Client {
    /// Looks at what stopping a target or a metadata node now would do.
    ///
    /// Until all metadata nodes are upgraded, it is [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn check_stop(&self, name: &str) -> Result<StopCheck> {
        let (status, map) = (self.status()?, self.map_for_stopping()?);
        let mut check = StopCheck::default();
        for node in named(&status, name)? {
            match node.role {
                Role::Fsd => {
                    let fsds = || status.nodes.iter().filter(|it| it.role == Role::Fsd);
                    check_quorum(&Vec::from_iter(fsds()), "", name, &mut check);
                    for shard in map.cluster.shard_ids() {
                        let holders =
                            map.cluster.subsets().map_or(Vec::new(), |it| it.names_of(shard));
                        if holders.iter().any(|it| it == name) {
                            let members =
                                Vec::from_iter(fsds().filter(|it| holders.contains(&it.name)));
                            check_quorum(
                                &members,
                                &format!(" with shard {}", shard.number()),
                                name,
                                &mut check,
                            );
                        }
                    }
                }
                Role::Target => {
                    check_data(self.exposure(&map, name)?, &mut check);
                    check_namespaces(&map, name, &mut check);
                    check_writes(&status, node, map.settings.min_copies(), &mut check);
                }
            }
        }
        Ok(check)
    }

    /// Starts or ends a node's maintenance, and tells whether it was in it. It checks nothing.
    ///
    /// A target in maintenance gets new data only if no other will do, and its grace time never runs out.
    pub fn set_maintenance(&self, name: &str, on: bool) -> Result<bool> {
        let was_on = self.map_for_stopping()?.cluster.in_maintenance.iter().any(|it| it == name);
        if !was_on {
            named(&self.status()?, name)?;
        }
        let set = SetMaintenance { node: name.to_owned(), on };
        self.runtime().run(async |inside| inside.engine.change_registry(set).await.map(|_| was_on))
    }

    fn map_for_stopping(&self) -> Result<ClusterMap> {
        self.runtime().run(async |inside| match inside.engine.fresh_map().await? {
            map if map.feature_level() >= PIN_LEVEL => Ok(ClusterMap::clone(&map)),
            _ => Err(Failure::new(
                Code::Unsupported,
                "that needs all of the metadata nodes upgraded",
            )),
        })
    }

    /// What more would be unreadable without this target, in all shards.
    fn exposure(&self, map: &ClusterMap, name: &str) -> Result<Exposure> {
        let of = |with_it: bool| {
            let targets = map.targets.iter().filter(|it| match it.info.name == name {
                true => with_it,
                false => map.is_in_maintenance(it.id),
            });
            let drives =
                Vec::from_iter(targets.flat_map(|it| map.drives_of(it.id)).map(|it| it.id));
            self.runtime().run(async |inside| {
                let mut sum = Exposure::default();
                for shard in map.cluster.shard_ids().filter(|_| !drives.is_empty()) {
                    let part =
                        inside.engine.call(shard, GetExposure { drives: drives.clone() }).await?;
                    sum.unmirrored_bytes += part.unmirrored_bytes;
                    sum.mirrored_bytes += part.mirrored_bytes;
                }
                Ok(sum)
            })
        };
        let (without, with) = (of(false)?, of(true)?);
        let unmirrored_bytes = with.unmirrored_bytes.saturating_sub(without.unmirrored_bytes);
        Ok(Exposure { unmirrored_bytes, ..with })
    }
}

fn named<'a>(status: &'a Status, name: &str) -> Result<Vec<&'a NodeStatus>> {
    let nodes = Vec::from_iter(status.nodes.iter().filter(|it| it.name == name));
    let why = || format!("there is no node {name:.64?}; `flashweave status` lists them");
    if nodes.is_empty() { Err(Error::from(Failure::new(Code::NotFound, why()))) } else { Ok(nodes) }
}

/// Checks one group, whose members are the metadata nodes that `which` describes.
fn check_quorum(members: &[&NodeStatus], which: &str, name: &str, check: &mut StopCheck) {
    let is_ready = |it: &NodeStatus| it.state == NodeState::Up && !it.lagging && !it.maintenance;
    let left = members.iter().filter(|it| it.name != name && is_ready(it)).count();
    if 2 * left <= members.len() {
        let list = if left + 1 == members.len() { &mut check.outages } else { &mut check.hazards };
        list.push(format!(
            "only {left} of {} metadata nodes{which} would serve, which is no quorum",
            members.len()
        ));
        return;
    }
    let has_room =
        |it: &NodeStatus| it.disk.as_ref().is_none_or(|it| it.fullness != Fullness::Full);
    let roomy = || members.iter().filter(|it| is_ready(it) && has_room(it));
    let [before, after] = [roomy().count(), roomy().filter(|it| it.name != name).count()];
    if 2 * after <= members.len() && 2 * before > members.len() {
        check.hazards.push(format!(
            "only {after} of {} metadata nodes{which} would have room on their disks",
            members.len()
        ));
    }
}

fn check_data(Exposure { unmirrored_bytes, mirrored_bytes }: Exposure, check: &mut StopCheck) {
    check.hazards.extend((mirrored_bytes > 0).then(|| {
        format!("about {} of mirrored data would have no copy on a node that is up and not in maintenance", Size(mirrored_bytes))
    }));
    check.outages.extend((unmirrored_bytes > 0).then(|| {
        format!("about {} of files with one copy could not be read", Size(unmirrored_bytes))
    }));
}

fn check_namespaces(map: &ClusterMap, name: &str, check: &mut StopCheck) {
    let is_there = |drive| {
        map.drive(drive).and_then(|it| map.target(it.target)).is_some_and(|it| it.info.name == name)
    };
    let there = map.namespaces.iter().filter(|it| !it.deleting && is_there(it.drive));
    check
        .outages
        .extend(there.map(|it| format!("block namespace {} would not be served", it.name)));
}

fn check_writes(status: &Status, target: &NodeStatus, min_copies: u32, check: &mut StopCheck) {
    for pool in BTreeSet::from_iter(target.drives.iter().map(|it| &it.pool)) {
        let serves = |node: &&NodeStatus| {
            let mut drives = node.drives.iter().filter(|it| it.pool == *pool && !it.draining);
            node.name != target.name
                && !node.maintenance
                && drives.any(|it| it.state == DriveState::Up)
        };
        let left =
            BTreeSet::from_iter(status.nodes.iter().filter(serves).map(|it| &it.failure_domain))
                .len();
        check.notes.extend((left < min_copies as usize).then(|| {
            format!("writes to pool {pool} that need {} copies or more would wait", left + 1)
        }));
    }
}

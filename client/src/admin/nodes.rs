//! Taking drives, targets and metadata nodes out of the cluster, and reading out its metadata.
//!
//! Where a call takes a name, that is a target's, such as `t1`, or one drive's, such as `t1/d0`. A drive
//! that replaces another has the same name, so its number may follow, as in `t1/d0@7`.

use std::collections::BTreeSet;

use flashweave_proto::limits::ALLOCATION_UNIT_BYTES;
use flashweave_proto::{
    BackupPart, Cluster, ClusterMap, ClusterStatus, Code, Drive, DriveStatus, Export, Failure,
    GetMembers, GroupId, InodeId, MoveReplica, RemoveMember, Service, SetService,
};

use super::diagnosis::cluster_status;
use crate::engine::Engine;
use crate::meta::{Retries, registry};
use crate::{Client, Error, Result};

/// The shards come first, so that the registry which follows knows all of their drives.
fn groups(cluster: &Cluster) -> Vec<GroupId> {
    cluster.shard_ids().chain([GroupId::REGISTRY]).collect()
}

/// A drive that a removal would take.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DoomedDrive {
    /// The drive's name with its number, as in `t1/d0@7`. No other drive ever has that name.
    pub exact_name: String,
    /// Its target no longer has it.
    pub missing: bool,
    /// What files take on it.
    pub file_bytes: u64,
    /// The block namespaces on it.
    pub namespaces: Vec<String>,
}

impl Client {
    /// Starts to move all files' data off drives, which take no new data. If they are dead, their
    /// data is rebuilt from the other copies at once. Returns the drives' names.
    pub fn drain(&self, name: &str) -> Result<Vec<String>> {
        self.runtime().run(async |inside| {
            let engine = &inside.engine;
            let (map, status) = (engine.fresh_map().await?, cluster_status(engine).await?);
            let drives = find(&map, name)?;
            check_drain(engine, &map, &status, name, &drives).await?;
            set_service(engine, &map, &drives, Service::Draining).await
        })
    }

    /// The drives that removing `name` would take, which are none if that has been done. It changes
    /// nothing, and fails if the removal would be refused.
    pub fn plan_removal(&self, name: &str, force: bool) -> Result<Vec<DoomedDrive>> {
        self.runtime().run(async |inside| {
            let engine = &inside.engine;
            super::tenant::check_is_administrator(engine)?;
            let (map, status) = (engine.fresh_map().await?, cluster_status(engine).await?);
            if named(&map, name)?.iter().all(|drive| drive.is_removed()) {
                return Ok(Vec::new());
            }
            let drives = find_doomed(&map, name, force)?;
            if !force {
                drives.iter().try_for_each(|drive| check_no_namespace(&map, drive))?;
                check_drain(engine, &map, &status, name, &drives).await?;
            }
            let describe = |drive: &&Drive| {
                let mut all = status.targets.iter().flat_map(|target| &target.drives);
                let found = all.find(|it| it.drive.id == drive.id);
                let units = found.map_or(0, |it| it.used_units.saturating_sub(it.garbage_units()));
                let namespaces = map.namespaces.iter().filter(|it| it.drive == drive.id);
                DoomedDrive {
                    exact_name: exact_name(&map, drive),
                    missing: drive.missing,
                    file_bytes: units * ALLOCATION_UNIT_BYTES,
                    namespaces: namespaces.map(|it| it.name.clone()).collect(),
                }
            };
            Ok(drives.iter().map(describe).collect())
        })
    }

    /// Ends a drain, so that the drives take data again. Returns their names.
    pub fn resume(&self, name: &str) -> Result<Vec<String>> {
        self.runtime().run(async |inside| {
            let map = inside.engine.fresh_map().await?;
            set_service(&inside.engine, &map, &find(&map, name)?, Service::InUse).await
        })
    }

    /// Removes drives that have been drained, for good. Returns their names.
    ///
    /// With `force` they need not be empty: whatever only they hold is lost, block namespaces too.
    /// A drive that has replaced a removed one must be named with its number. So must, with `force`,
    /// each drive of a target that has had one removed.
    pub fn remove_drives(&self, name: &str, force: bool) -> Result<Vec<String>> {
        self.runtime().run(async |inside| {
            // It is the leader that places data, so it is the leader that must know of the drain.
            let (map, status) =
                (inside.engine.fresh_map().await?, cluster_status(&inside.engine).await?);
            let drives = find_doomed(&map, name, force)?;
            if let Some(drive) = drives.iter().find(|drive| !force && !is_drained(&status, drive)) {
                check_no_namespace(&map, drive)?;
                let message = format!("{} has not been drained", map.drive_name(drive.id));
                return Err(Failure::new(Code::NotEmpty, message));
            }
            set_service(&inside.engine, &map, &drives, Service::Removed).await
        })
    }

    /// Whether a metadata node is a member, rather than one that has been removed.
    pub fn has_metadata_node(&self, name: &str) -> Result<bool> {
        self.runtime().run(async |inside| is_member(&inside.engine, name).await)
    }

    /// Removes a metadata node, dead or alive, unless the others would have no quorum. If it has been
    /// removed already, that changes nothing. Its shards first move to nodes that lack them, if any do.
    pub fn remove_metadata_node(&self, name: &str) -> Result<()> {
        self.runtime().run(async |inside| {
            is_member(&inside.engine, name).await?;
            move_replicas_off(&inside.engine, name).await?;
            for group in groups(&inside.engine.fresh_map().await?.cluster) {
                inside.engine.call(group, RemoveMember { name: name.to_owned() }).await?;
            }
            Ok(())
        })
    }

    /// Reads out all metadata while the cluster runs, each group as it stood at one moment. It fails
    /// if the shard map changes meanwhile, since the groups would then not fit together.
    pub fn export_metadata<E: From<Error>>(
        &self,
        mut take: impl FnMut(&BackupPart) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let before =
            self.runtime().run(async |inside| registry::await_idle(inside.engine.meta()).await)?;
        for group in groups(&before) {
            let transfer =
                self.runtime().run(async |inside| Ok(inside.engine.handle().random()))?;
            let mut next = Some(Vec::new());
            while let Some(after) = next {
                let part = self.runtime().run(async |inside| {
                    inside.engine.call(group, Export { transfer, after }).await
                })?;
                take(&part)?;
                next = part.records.last().map(|last| last.key.clone());
            }
        }
        let after = self
            .runtime()
            .run(async |inside| Ok(inside.engine.fresh_map().await?.cluster.clone()))?;
        // A restore places the shards anew, so their replicas may have moved.
        if (Cluster { placement: None, ..after }) != (Cluster { placement: None, ..before }) {
            return Err(Error::from(Failure::new(
                Code::Busy,
                "a fileset or a shard was changed meanwhile; try again",
            ))
            .into());
        }
        Ok(())
    }
}

/// Moves each of a node's replicas to the running node that has the fewest, so that no shard is ever
/// short of one.
async fn move_replicas_off(engine: &Engine, name: &str) -> std::result::Result<(), Failure> {
    let mut map = engine.fresh_map().await?;
    if map.cluster.subsets().is_none() {
        return Ok(());
    }
    let running = cluster_status(engine).await?.nodes;
    for shard in map.cluster.shard_ids() {
        let Some(placement) = map.cluster.subsets() else { break };
        let holders = placement.names_of(shard);
        let spare = placement.nodes.iter().filter(|node| {
            !holders.contains(&node.name)
                && running.iter().any(|it| it.name == node.name && it.pid.is_some())
        });
        let load = |id| placement.shards.iter().filter(|it| it.nodes.contains(&id)).count();
        if holders.iter().any(|it| it == name)
            && let Some(to) = spare.min_by_key(|it| load(it.id))
        {
            engine
                .move_replica(MoveReplica { shard, from: name.into(), to: to.name.clone() })
                .await?;
            map = engine.fresh_map().await?;
        }
    }
    Ok(())
}

/// Whether a metadata node is a member of any group. Fails for a name that no node has ever had.
async fn is_member(engine: &Engine, name: &str) -> std::result::Result<bool, Failure> {
    let mut was_member = false;
    for group in groups(&engine.fresh_map().await?.cluster) {
        let all = engine.call(group, GetMembers {}).await?;
        if all.members.iter().any(|member| member.name == name) {
            return Ok(true);
        }
        was_member |= all.retired.iter().any(|member| member.name == name);
    }
    let message = format!("there is no metadata node {name:.64?}; `flashweave status` lists them");
    if was_member { Ok(false) } else { Err(Failure::new(Code::NotFound, message)) }
}

fn exact_name(map: &ClusterMap, drive: &Drive) -> String {
    format!("{}@{}", map.drive_name(drive.id), drive.id)
}

/// The drives that a name stands for, including those that have been removed. Fails if there is none.
fn named<'a>(map: &'a ClusterMap, name: &str) -> std::result::Result<Vec<&'a Drive>, Failure> {
    let is_named = |drive: &&Drive| {
        map.target(drive.target).is_some_and(|it| it.info.name == name)
            || map.drive_name(drive.id) == name
            || exact_name(map, drive) == name
    };
    let drives: Vec<_> = map.drives.iter().filter(is_named).collect();
    let message =
        format!("there is no target or drive {name:.64?}; `flashweave status` lists them");
    if drives.is_empty() { Err(Failure::new(Code::NotFound, message)) } else { Ok(drives) }
}

fn find<'a>(map: &'a ClusterMap, name: &str) -> std::result::Result<Vec<&'a Drive>, Failure> {
    let mut drives = named(map, name)?;
    drives.retain(|drive| !drive.is_removed());
    // A drive that was swapped for another of the same name is the one that can be meant to go.
    if name.contains('/') && drives.iter().any(|drive| drive.missing) {
        drives.retain(|drive| drive.missing);
    }
    match drives.is_empty() {
        true => Err(Failure::new(Code::NotFound, format!("{name} has been removed"))),
        false => Ok(drives),
    }
}

/// The drives that a removal of `name` would take. Refuses a name that could mean other drives too.
fn find_doomed<'a>(
    map: &'a ClusterMap,
    name: &str,
    force: bool,
) -> std::result::Result<Vec<&'a Drive>, Failure> {
    let (drives, all) = (find(map, name)?, named(map, name)?);
    let names = Vec::from_iter(drives.iter().map(|drive| exact_name(map, drive))).join(" and ");
    let message = match drives[..] {
        _ if !name.contains('/') && force && all.iter().any(|drive| drive.is_removed()) => format!(
            "drives of {name} have been removed already, and it has others now. To give those up too, name each: {names}"
        ),
        _ if !name.contains('/') => return Ok(drives),
        [only] if !only.missing && all.iter().any(|drive| drive.is_removed()) => format!(
            "{name} has been removed already, and a new drive has its name. To remove that one too, name it as {names}"
        ),
        [_, _, ..] if force => format!("{name} stands for the missing drives {names}; name one"),
        _ => return Ok(drives),
    };
    Err(Failure::new(Code::Invalid, message))
}

fn check_no_namespace(map: &ClusterMap, drive: &Drive) -> std::result::Result<(), Failure> {
    let Some(namespace) = map.namespaces.iter().find(|it| it.drive == drive.id && !it.deleting)
    else {
        return Ok(());
    };
    let message = format!(
        "block namespace {} lies on {}, and cannot be moved; delete it first",
        namespace.name,
        map.drive_name(drive.id)
    );
    Err(Failure::new(Code::NotEmpty, message))
}

/// Refuses to take away drives that serve, if too few failure domains would be left.
async fn check_drain(
    engine: &Engine,
    map: &ClusterMap,
    status: &ClusterStatus,
    name: &str,
    drives: &[&Drive],
) -> std::result::Result<(), Failure> {
    let layout = engine.inode(InodeId::ROOT.into(), true).await?.layout;
    let staying = map.drives.iter().filter(|it| {
        it.info.pool == layout.pool && it.service() == Service::InUse && !drives.contains(it)
    });
    let domains = BTreeSet::from_iter(
        staying.filter_map(|it| Some(&map.target(it.target)?.info.failure_domain)),
    );
    let serves = |drive: &&Drive| {
        let mut reports = status.targets.iter().flat_map(|target| &target.report);
        drive.info.pool == layout.pool && reports.any(|report| report.drive_works(drive))
    };
    if domains.len() < layout.copies() as usize && drives.iter().any(serves) {
        let (pool, copies, count) = (&layout.pool, layout.copies(), domains.len());
        let message = format!(
            "fw:/ keeps {copies} copies, and without {name} pool {pool} would have {count} failure domains; add a target first"
        );
        return Err(Failure::new(Code::Invalid, message));
    }
    Ok(())
}

fn is_drained(status: &ClusterStatus, drive: &Drive) -> bool {
    let is_empty = |it: &DriveStatus| !it.holds_data && it.used_units == it.garbage_units();
    let mut all = status.targets.iter().flat_map(|target| &target.drives);
    all.any(|it| it.drive.id == drive.id && it.drive.service() == Service::Draining && is_empty(it))
}

async fn set_service(
    engine: &Engine,
    map: &ClusterMap,
    drives: &[&Drive],
    service: Service,
) -> std::result::Result<Vec<String>, Failure> {
    let ids: Vec<_> = drives.iter().map(|drive| drive.id).collect();
    engine.change_registry(SetService { drives: ids.clone(), service: service.into() }).await?;
    // Waiting for the leader makes sure that the caller's next look at the status shows the change.
    let mut retries = Retries::default();
    loop {
        let targets = cluster_status(engine).await?.targets;
        let mut named =
            targets.iter().flat_map(|it| &it.drives).filter(|it| ids.contains(&it.drive.id));
        if named.all(|it| it.drive.service() == service) {
            return Ok(ids.into_iter().map(|id| map.drive_name(id)).collect());
        }
        retries
            .after(
                engine.meta().quorum(),
                Failure::new(
                    Code::Pending,
                    "the change is recorded, and the leader has yet to hear of it",
                ),
            )
            .await?;
    }
}

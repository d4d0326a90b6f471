//! Taking drives, targets and metadata nodes out of the cluster, and reading out its metadata.
//!
//! Where a call takes a name, that is a target's, such as `t1`, or one drive's, such as `t1/d0`.

use std::collections::BTreeSet;

use flashweave_proto::{
    BackupPart, Cluster, ClusterMap, ClusterStatus, Code, Drive, DriveStatus, Export, Failure,
    GetMembers, GetStatus, GroupId, InodeId, RemoveMember, Service, SetService,
};

use crate::engine::Engine;
use crate::{Client, Error, Result};

/// The shards come first, so that the registry which follows knows all of their drives.
fn groups(cluster: &Cluster) -> Vec<GroupId> {
    cluster.shard_ids().chain([GroupId::REGISTRY]).collect()
}

impl Client {
    /// Starts to move all files' data off drives, which take no new data. If they are dead, their
    /// data is rebuilt from the other copies at once. Returns the drives' names.
    pub fn drain(&self, name: &str) -> Result<Vec<String>> {
        self.runtime.run(async |inside| {
            let engine = &inside.engine;
            let (map, status) = (engine.fresh_map().await?, engine.query(GetStatus {}).await?);
            let drives = find(&map, name)?;
            let layout = engine.inode(InodeId::ROOT.into(), true).await?.layout;
            let staying = map.drives.iter().filter(|it| {
                it.info.pool == layout.pool && it.service() == Service::InUse && !drives.contains(it)
            });
            let domains = BTreeSet::from_iter(staying.filter_map(|it| Some(&map.target(it.target)?.info.failure_domain)));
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
            set_service(engine, &map, &drives, Service::Draining).await
        })
    }

    /// Ends a drain, so that the drives take data again. Returns their names.
    pub fn resume(&self, name: &str) -> Result<Vec<String>> {
        self.runtime.run(async |inside| {
            let map = inside.engine.fresh_map().await?;
            set_service(&inside.engine, &map, &find(&map, name)?, Service::InUse).await
        })
    }

    /// Removes drives that have been drained, for good. Returns their names.
    ///
    /// With `force` they need not be empty: whatever only they hold is lost, block namespaces too.
    pub fn remove_drives(&self, name: &str, force: bool) -> Result<Vec<String>> {
        self.runtime.run(async |inside| {
            // It is the leader that places data, so it is the leader that must know of the drain.
            let (map, status) =
                (inside.engine.fresh_map().await?, inside.engine.query(GetStatus {}).await?);
            let drives = find(&map, name)?;
            if let Some(drive) = drives.iter().find(|drive| !force && !is_drained(&status, drive)) {
                let name = map.drive_name(drive.id);
                let message = match map
                    .namespaces
                    .iter()
                    .find(|it| it.drive == drive.id && !it.deleting)
                {
                    Some(namespace) => format!(
                        "block namespace {} lies on {name}, and cannot be moved; delete it first",
                        namespace.name
                    ),
                    None => format!("{name} has not been drained"),
                };
                return Err(Failure::new(Code::NotEmpty, message));
            }
            set_service(&inside.engine, &map, &drives, Service::Removed).await
        })
    }

    /// Removes a metadata node, dead or alive, unless the others would have no quorum.
    pub fn remove_metadata_node(&self, name: &str) -> Result<()> {
        self.runtime.run(async |inside| {
            let (mut names, groups) =
                (BTreeSet::new(), groups(&inside.engine.fresh_map().await?.cluster));
            for &group in &groups {
                let members = inside.engine.call(group, GetMembers {}).await?.members;
                names.extend(members.into_iter().map(|member| member.name));
            }
            if !names.contains(name) {
                let message = format!(
                    "there is no metadata node {name:.64?}; `flashweave status` lists them"
                );
                return Err(Failure::new(Code::NotFound, message));
            }
            for group in groups {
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
        let before = self.runtime.run(async |inside| inside.engine.await_idle().await)?;
        for group in groups(&before) {
            let transfer = self.runtime.run(async |inside| Ok(inside.engine.handle().random()))?;
            let mut next = Some(Vec::new());
            while let Some(after) = next {
                let part = self.runtime.run(async |inside| {
                    inside.engine.call(group, Export { transfer, after }).await
                })?;
                take(&part)?;
                next = part.records.last().map(|last| last.key.clone());
            }
        }
        if self
            .runtime
            .run(async |inside| Ok(inside.engine.fresh_map().await?.cluster != before))?
        {
            return Err(Error::from(Failure::new(
                Code::Busy,
                "a fileset or a shard was changed meanwhile; try again",
            ))
            .into());
        }
        Ok(())
    }
}

fn find<'a>(map: &'a ClusterMap, name: &str) -> std::result::Result<Vec<&'a Drive>, Failure> {
    let is_named = |drive: &&Drive| {
        map.target(drive.target).is_some_and(|it| it.info.name == name)
            || map.drive_name(drive.id) == name
    };
    let named: Vec<_> = map.drives.iter().filter(is_named).collect();
    let mut drives: Vec<_> = named.iter().copied().filter(|drive| !drive.is_removed()).collect();
    // A drive that was swapped for another of the same name is the one that can be meant to go.
    if name.contains('/') && drives.iter().any(|drive| drive.missing) {
        drives.retain(|drive| drive.missing);
    }
    let message = match (drives.is_empty(), named.is_empty()) {
        (false, _) => return Ok(drives),
        (true, false) => format!("{name} has been removed"),
        (true, true) => {
            format!("there is no target or drive {name:.64?}; `flashweave status` lists them")
        }
    };
    Err(Failure::new(Code::NotFound, message))
}

fn is_drained(status: &ClusterStatus, drive: &Drive) -> bool {
    let is_empty = |it: &DriveStatus| !it.holds_data && it.used_clusters == it.garbage_clusters();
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
    // So that the caller's next look at the status shows it.
    let mut retries = crate::engine::Retries::default();
    loop {
        let targets = engine.query(GetStatus {}).await?.targets;
        let mut named =
            targets.iter().flat_map(|it| &it.drives).filter(|it| ids.contains(&it.drive.id));
        if named.all(|it| it.drive.service() == service) {
            return Ok(ids.into_iter().map(|id| map.drive_name(id)).collect());
        }
        retries
            .after(
                engine,
                Failure::new(
                    Code::Pending,
                    "the change is recorded, and the leader has yet to hear of it",
                ),
            )
            .await?;
    }
}

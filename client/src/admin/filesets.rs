//! Filesets, and the shards that hold them.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use flashweave_proto::{
    Cluster, Code, CreateFileset, Failure, FilesetWork, GetFilesets, GetMembers, GroupId, InodeId,
    MoveFileset, MoveReplica, RemoveFileset, SetReplicas, ShardReport, fileset_work::Task,
};
use futures_util::future::try_join_all;
use serde::Serialize;

use crate::attributes::os_string;
use crate::engine::Engine;
use crate::{Client, Result};

/// A subtree whose metadata lies in one shard.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Fileset {
    /// The fileset's path from its tenant's root.
    #[serde(serialize_with = "lossy")]
    pub path: PathBuf,
    /// Whose it is.
    pub tenant: String,
    /// The number of its shard. The first is 1.
    pub shard: u32,
    /// The shard that it is on its way to.
    pub moving_to: Option<u32>,
    /// Its files and directories.
    pub files: u64,
    /// The bytes that its files hold, counting one copy.
    pub bytes: u64,
}

/// A Raft group that holds filesets.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Shard {
    /// The shard's number. The first is 1, and holds the tenants' roots.
    pub number: u32,
    /// The metadata node that leads it.
    pub leader: String,
    /// The metadata nodes that have a replica of it, with a vote.
    pub nodes: Vec<String>,
    /// The nodes that are to have it, while its replicas are moving.
    pub moving_to: Option<Vec<String>>,
    /// How many filesets it holds, not counting the tenants' roots.
    pub filesets: usize,
    /// Its files and directories.
    pub inodes: u64,
}

impl Client {
    /// The caller's filesets, without its root. An administrator gets all tenants'.
    pub fn filesets(&self) -> Result<Vec<Fileset>> {
        self.runtime().run(async |inside| {
            let map = inside.engine.fresh_map().await?;
            let (cluster, reports) = (&map.cluster, reports(&inside.engine, &map.cluster).await?);
            let accounts = reports.iter().zip(cluster.shard_ids()).flat_map(|(report, shard)| {
                report.filesets.iter().map(move |it| ((shard, it.fileset.root()), it))
            });
            let accounts = BTreeMap::from_iter(accounts);
            let all = inside.engine.meta().maps().all_filesets(&map).await?;
            let filesets = all.iter().map(|it| {
                let account = accounts.get(&(it.shard, it.root));
                let moving_to =
                    match cluster.pending_work().filter(|work| work.fileset.root == it.root) {
                        Some(FilesetWork { task: Some(Task::MoveTo(to)), .. }) => {
                            Some(to.number() as u32)
                        }
                        _ => None,
                    };
                Fileset {
                    path: Path::new("/").join(os_string(it.path().to_vec())),
                    tenant: it
                        .tenant
                        .and_then(|id| map.tenant(id))
                        .map(|it| it.name.clone())
                        .unwrap_or_default(),
                    shard: it.shard.number() as u32,
                    moving_to,
                    files: account.map_or(0, |it| it.files),
                    bytes: account.map_or(0, |it| it.bytes),
                }
            });
            let mut filesets: Vec<_> = filesets.collect();
            filesets.sort_by(|a, b| (&a.tenant, &a.path).cmp(&(&b.tenant, &b.path)));
            Ok(filesets)
        })
    }

    /// Creates an empty directory that is a fileset, in this shard or else in the one with the fewest.
    /// Returns the shard.
    pub fn create_fileset(
        &self,
        path: impl AsRef<Path>,
        mode: u32,
        shard: Option<u32>,
    ) -> Result<u32> {
        let (uid, gid) = self.runtime().owner();
        self.at(path.as_ref(), async |engine, at| {
            let create =
                CreateFileset { path: at.path, shard: shard.map(GroupId::shard), mode, uid, gid };
            Ok(engine.carry_out(create).await?.fileset.shard.number() as u32)
        })
    }

    /// Removes a fileset that is empty.
    pub fn remove_fileset(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.at(path, async |engine, _| {
            engine
                .carry_out(RemoveFileset { root: find(engine, None, path).await? })
                .await
                .map(drop)
        })
    }

    /// Moves a fileset of this tenant, or else of the caller's, to another shard. Its data stays where
    /// it is, and changes to it wait meanwhile. The move goes on if the caller stops waiting.
    pub fn move_fileset(
        &self,
        tenant: Option<&str>,
        path: impl AsRef<Path>,
        shard: u32,
    ) -> Result<()> {
        let path = path.as_ref();
        self.at(path, async |engine, _| {
            let request =
                MoveFileset { root: find(engine, tenant, path).await?, to: GroupId::shard(shard) };
            engine.carry_out(request).await.map(drop)
        })
    }

    /// The shards.
    pub fn shards(&self) -> Result<Vec<Shard>> {
        self.runtime().run(async |inside| {
            super::tenant::check_is_administrator(&inside.engine)?;
            let cluster = &inside.engine.fresh_map().await?.cluster;
            let members = cluster.shard_ids().map(|it| inside.engine.call(it, GetMembers {}));
            let (reports, members) =
                (reports(&inside.engine, cluster).await?, try_join_all(members).await?);
            let shards =
                reports.into_iter().zip(members).zip(1..).map(|((report, mut all), number)| {
                    all.members.sort_by_key(|it| it.node);
                    let nodes = Vec::from_iter(
                        all.members.into_iter().filter(|it| it.votes).map(|it| it.name),
                    );
                    let placed = cluster.subsets().map(|it| it.names_of(GroupId::shard(number)));
                    Shard {
                        number,
                        leader: report.leader,
                        moving_to: placed.filter(|it| *it != nodes),
                        nodes,
                        filesets: report.filesets.len(),
                        inodes: report.inodes,
                    }
                });
            Ok(shards.collect())
        })
    }

    /// Moves a shard's replica from one metadata node to another, while the shard serves. The move
    /// goes on if the caller stops waiting.
    pub fn move_replica(&self, shard: u32, from: &str, to: &str) -> Result<()> {
        let request =
            MoveReplica { shard: GroupId::shard(shard), from: from.into(), to: to.into() };
        self.runtime().run(async |inside| inside.engine.move_replica(request).await)
    }

    /// Has each shard live on 3 or 5 of the metadata nodes, and returns when all do.
    pub fn set_replicas(&self, replicas: u32) -> Result<()> {
        self.runtime().run(async |inside| {
            inside.engine.call(GroupId::REGISTRY, SetReplicas { replicas }).await?;
            inside.engine.await_placement().await
        })
    }

    /// Returns when a new cluster has all the shards that it is founded with.
    pub fn await_first_shards(&self) -> Result<()> {
        self.runtime().run(async |inside| {
            let cluster = &inside.engine.fresh_map().await?.cluster;
            match cluster.placement.as_ref().map_or(0, |it| it.first_shards()) {
                shards if shards > cluster.shards() => {
                    inside.engine.add_shards(shards).await.map(drop)
                }
                _ => Ok(()),
            }
        })
    }

    /// Adds shards until there are so many, or else adds one. Returns how many there are.
    pub fn add_shards(&self, total: Option<u32>) -> Result<u32> {
        self.runtime().run(async |inside| {
            let shards = total.unwrap_or(inside.engine.fresh_map().await?.cluster.shards() + 1);
            inside.engine.add_shards(shards).await
        })
    }
}

async fn reports(
    engine: &Engine,
    cluster: &Cluster,
) -> std::result::Result<Vec<ShardReport>, Failure> {
    try_join_all(cluster.shard_ids().map(|shard| engine.call(shard, GetFilesets {}))).await
}

async fn find(
    engine: &Engine,
    tenant: Option<&str>,
    path: &Path,
) -> std::result::Result<InodeId, Failure> {
    let map = engine.fresh_map().await?;
    let tenant = match tenant {
        Some(name) => map.living_tenants().find(|it| it.name == name).map(|it| it.id),
        None => Some(engine.meta().tenant()),
    };
    let all = engine.meta().maps().all_filesets(&map).await?;
    let (root, mut own) = (Path::new("/"), all.iter().filter(|it| it.tenant == tenant));
    let found = own.find(|it| root.join(std::ffi::OsStr::from_bytes(it.path())) == root.join(path));
    found.map(|it| it.root).ok_or_else(|| {
        Failure::new(
            Code::NotFound,
            "there is no such fileset; `flashweave fileset list` shows them",
        )
    })
}

fn lossy<S: serde::Serializer>(path: &Path, to: S) -> std::result::Result<S::Ok, S::Error> {
    path.to_string_lossy().serialize(to)
}

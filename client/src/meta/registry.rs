//! Operations on the whole cluster that take several calls: they ask every shard, or record a change in
//! the registry and then wait until it has been carried out.

use std::time::Duration;

use flashweave_proto::fileset_work::Task;
use flashweave_proto::{
    AddShard, BlockNamespace, Cluster, Code, Enforce, Failure, FilesInUse, FilesetWork,
    GetFilesInUse, GetMembers, GroupId, MoveReplica, Rpc, Scrub, StartScrub,
};
use futures_util::future::try_join_all;
use serde::Serialize;

use super::Result;
use super::client::MetaClient;
use super::retries::Retries;

/// How often, at the least, the registry is asked whether a change to the filesets has ended.
const POLL: Duration = Duration::from_millis(20);

/// The report that a change holds at every target that answers.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct InForce {
    /// The targets that did not answer. Each takes the change up within a second of answering again.
    pub silent_targets: Vec<String>,
    /// After a key's revocation: the block namespaces whose hosts have lost their secrets, and need new ones.
    pub rotated_namespaces: Vec<String>,
}

/// Changes a block namespace, and waits until its target has carried that out, which may take
/// longer than one call. `again` must change nothing more.
pub(crate) async fn change_namespace(
    meta: &MetaClient,
    change: impl Rpc<Reply = BlockNamespace>,
    again: impl Rpc<Reply = BlockNamespace> + Clone,
) -> Result<Option<BlockNamespace>> {
    let (mut outcome, mut retries) = (meta.change_registry(change).await, Retries::default());
    while let Some(failure) = outcome.as_ref().err().filter(|it| it.code() == Code::Pending) {
        retries.after(meta.quorum(), failure.clone()).await?;
        outcome = match meta.change_registry(again.clone()).await {
            Err(failure) if failure.code() == Code::NotFound => return Ok(None),
            outcome => outcome,
        };
    }
    outcome.map(Some)
}

/// Adds shards until there are so many, and returns how many there are.
pub(crate) async fn add_shards(meta: &MetaClient, shards: u32) -> Result<u32> {
    let (mut retries, mut last) = (Retries::default(), 0);
    loop {
        let map = meta.maps().fresh().await?;
        if map.cluster.shards() >= shards {
            return enforce(meta, true).await.map(|_| map.cluster.shards());
        }
        if map.cluster.founder.is_none() {
            meta.change_registry(AddShard { shards, founder: None }).await?;
        }
        if std::mem::replace(&mut last, map.cluster.shards()) != map.cluster.shards() {
            retries = Retries::default();
        }
        let message = "the shard is recorded, and is founded when a majority of the metadata nodes has joined it";
        retries.after(meta.quorum(), Failure::new(Code::Pending, message)).await?;
    }
}

/// Returns once each shard's voting members are just the nodes that it is placed on. A copy may take
/// any time, so it gives up only on a node that does not begin to join.
pub(crate) async fn await_placement(meta: &MetaClient, shards: &[GroupId]) -> Result<()> {
    for &shard in shards {
        let mut retries = Retries::default();
        loop {
            let (map, members) =
                (meta.maps().fresh().await?, meta.call(shard, GetMembers {}).await?.members);
            let Some(placement) = map.cluster.subsets() else { break };
            let names = placement.names_of(shard);
            let is_member = |name: &&String| members.iter().any(|it| it.name == **name);
            let why = match names.iter().find(|name| !is_member(name)) {
                Some(name) => format!("{name} has yet to join it; is that node running?"),
                None if members.iter().any(|it| !it.votes && names.contains(&it.name)) => {
                    retries = Retries::default();
                    meta.handle().sleep(5 * POLL).await;
                    continue;
                }
                None if members.len() == names.len() => break,
                None => "its old replicas are yet to be dismissed".to_owned(),
            };
            let why = format!("shard {} goes on moving by itself, but {why}", shard.number());
            retries.after(meta.quorum(), Failure::new(Code::Pending, why)).await?;
        }
    }
    Ok(())
}

/// Moves one of a shard's replicas to another node, and returns when it has moved.
pub(crate) async fn move_replica(meta: &MetaClient, request: MoveReplica) -> Result<()> {
    let (shard, mut retries) = (request.shard, Retries::default());
    while let Err(failure) = meta.call(GroupId::REGISTRY, request.clone()).await {
        if failure.code() != Code::Stale {
            return Err(failure);
        }
        retries.after(meta.quorum(), failure).await?;
    }
    await_placement(meta, &[shard]).await
}

/// Begins a change to the filesets, and waits for its end. It tries again while a file is in the way.
pub(crate) async fn carry_out(
    meta: &MetaClient,
    request: impl Rpc<Reply = FilesetWork> + Clone,
) -> Result<FilesetWork> {
    let mut retries = Retries::default();
    loop {
        let outcome = async {
            let begun = meta.change_registry(request.clone()).await?;
            outcome_of(meta, &begun).await.map(|()| begun)
        };
        match outcome.await {
            Err(failure) if failure.code() == Code::Busy => {
                retries.after(meta.quorum(), failure).await?
            }
            outcome => return outcome,
        }
        meta.handle().sleep(10 * POLL).await;
    }
}

async fn outcome_of(meta: &MetaClient, work: &FilesetWork) -> Result<()> {
    let (id, mut pause) = (work.fileset.root.fileset(), POLL / 10);
    loop {
        let map = meta.maps().fresh().await?;
        if map.cluster.pending_work().is_some_and(|it| it.serial == work.serial) {
            meta.handle().sleep(pause).await;
            pause = POLL.min(pause * 3 / 2);
            continue;
        }
        let shard = match map.lacks_filesets() {
            true => meta.maps().find(&[id]).await?.pop().map(|it| it.shard),
            false => map.cluster.fileset(id).map(|it| it.shard),
        };
        let is_done = match work.task {
            Some(Task::Remove(_)) => shard.is_none(),
            Some(Task::MoveTo(to)) => shard == Some(to),
            _ => shard.is_some(),
        };
        // If another work has taken its place, only trying again shows why it has failed.
        return match map.cluster.work.clone().filter(|it| it.serial == work.serial) {
            Some(ended) => ended.failure.map_or(Ok(()), Err),
            None if is_done => Ok(()),
            None => Err(Failure::new(Code::Busy, "other filesets are being changed")),
        };
    }
}

/// The shard map, once no fileset is being changed.
pub(crate) async fn await_idle(meta: &MetaClient) -> Result<Cluster> {
    let mut retries = Retries::default();
    loop {
        let map = meta.maps().fresh().await?;
        if map.cluster.pending_work().is_none() {
            return Ok(map.cluster.clone());
        }
        retries.after(meta.quorum(), Code::Moved.into()).await?;
    }
}

/// Starts a scrub in every shard. The first shard comes last, since the status shows that shard's round.
pub(crate) async fn start_scrub(meta: &MetaClient) -> Result<Scrub> {
    let mut scrub = Scrub::default();
    for shard in (1..=meta.maps().fresh().await?.cluster.shards()).rev() {
        scrub = meta.change_in(GroupId::shard(shard), StartScrub { requested: true }).await?;
    }
    Ok(scrub)
}

/// Waits until the tenants' present policies hold everywhere. With `hosts`, it waits for their keys too.
pub(crate) async fn enforce(meta: &MetaClient, hosts: bool) -> Result<InForce> {
    let (version, mut retries) = (meta.maps().fresh().await?.tenancy.version, Retries::default());
    loop {
        match meta.query(Enforce { version, hosts }).await {
            Err(failure) if failure.code() == Code::Pending => {
                retries.after(meta.quorum(), failure).await?
            }
            outcome => {
                return outcome
                    .map(|it| InForce { silent_targets: it.silent_targets, ..InForce::default() });
            }
        }
    }
}

/// What any client of this tenant has open for writing, or has locked.
pub(crate) async fn files_in_use(meta: &MetaClient) -> Result<FilesInUse> {
    let shards = meta.maps().fresh().await?.cluster.shard_ids();
    let mut all = FilesInUse::default();
    for part in try_join_all(shards.map(|it| meta.call(it, GetFilesInUse {}))).await? {
        all.written.extend(part.written);
        all.locked.extend(part.locked);
    }
    Ok(all)
}

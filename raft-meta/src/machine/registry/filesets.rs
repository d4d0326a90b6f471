//! The shard map: adding shards, and beginning and ending the work on filesets.

use flashweave_proto::fileset_work::Task;
use flashweave_proto::limits::{MAX_FILESET_PATH_BYTES, MAX_FILESETS, MAX_SHARDS, PLACEMENT_LEVEL};
use flashweave_proto::{
    AddShard, AdvanceWork, Cluster, Code, CreateFileset, Done, Fileset, FilesetCounts, FilesetId,
    FilesetWork, GroupId, InodeId, Location, MoveFileset, Placement, Target, TenantId, WorkStage,
};

use super::{routes, tenants};
use crate::error::refuse;
use crate::store::{Change, Records, keys};
use crate::{Error, Fault};

/// The limits below [`PLACEMENT_LEVEL`]: on shards, on filesets, and on one tenant's filesets.
const LOWER_LIMITS: (u32, usize, usize) = (16, 2048, 512);

pub(super) fn place(change: &mut Change<'_>, placement: Placement) -> Result<(), Fault> {
    let cluster = change.require(&keys::cluster())?;
    if placement.version != cluster.placement.as_ref().map_or(0, |it| it.version) + 1 {
        return refuse(Code::Stale, "the placement of the shards has changed meanwhile");
    }
    Ok(change.put(&keys::cluster(), &Cluster { placement: Some(placement), ..cluster })?)
}

pub(super) fn add_shard(change: &mut Change<'_>, add: AddShard) -> Result<(), Fault> {
    let cluster = change.require(&keys::cluster())?;
    let most = if change.level < PLACEMENT_LEVEL { LOWER_LIMITS.0 } else { MAX_SHARDS };
    if add.shards > most {
        return refuse(Code::TooLarge, format!("a cluster has at most {most} shards"));
    }
    if add.shards <= cluster.shards() || cluster.founder.is_some() {
        return Ok(());
    }
    for drive in change.values(keys::drives().all())? {
        if !drive.is_removed() && drive.address_units() * u64::from(add.shards) > u32::MAX.into() {
            let name = drive.info.name;
            return refuse(Code::TooLarge, format!("drive {name} is too large for so many shards"));
        }
    }
    Ok(change.put(&keys::cluster(), &Cluster { founder: add.founder, ..cluster })?)
}

/// Records that a new shard is ready. Every namespace of files grows by that shard's addresses.
pub(super) fn shard_founded(change: &mut Change<'_>, shard: GroupId) -> Result<(), Error> {
    let cluster = change.require(&keys::cluster())?;
    let shards = cluster.shards() + 1;
    if cluster.founder.is_none() || shard != GroupId::shard(shards) {
        return Ok(());
    }
    change.put(&keys::cluster(), &Cluster { shards: Some(shards), founder: None, ..cluster })?;
    for target in change.values(keys::targets().all())? {
        change.put(&keys::target(target.id), &Target { version: target.version + 1, ..target })?;
    }
    tenants::raise_version(change)
}

pub(super) fn create(change: &mut Change<'_>, create: CreateFileset) -> Result<FilesetWork, Fault> {
    let (cluster, path) = (idle_cluster(change)?, plain_path(&create.path)?);
    let tenant = change.owner.map_or(TenantId::DEFAULT, |owner| owner.tenant);
    if routes::is_taken(change, tenant, &path)? {
        return Err(Code::Exists.into());
    }
    let counts = change.values(keys::all_fileset_counts().all())?;
    check_room_for_fileset(change.level, &counts, tenant)?;
    // The tenants' roots count as one fileset.
    let load = |shard: &GroupId| {
        let nested = counts.iter().filter_map(|it| it.by_shard.get(shard.number() as usize - 1));
        nested.sum::<u32>() + u32::from(*shard == GroupId::ROOT_SHARD)
    };
    let emptiest = cluster.shard_ids().min_by_key(load).unwrap_or(GroupId::ROOT_SHARD);
    let fileset = Fileset {
        root: new_id(change)?.root(),
        shard: existing_shard(&cluster, create.shard.unwrap_or(emptiest))?,
        tenant: Some(tenant),
        path: Some(path),
    };
    routes::insert(change, &fileset)?;
    begin(change, cluster, fileset, Task::Create(create))
}

fn check_room_for_fileset(
    level: u32,
    counts: &[FilesetCounts],
    tenant: TenantId,
) -> Result<(), Fault> {
    let (_, most, most_own) = LOWER_LIMITS;
    let all: usize = counts.iter().map(FilesetCounts::total).sum();
    let own = counts.iter().find(|it| it.tenant == tenant).map_or(0, FilesetCounts::total);
    let why = if level < PLACEMENT_LEVEL && (own >= most_own || all >= most) {
        format!("a tenant has at most {most_own} filesets, and a cluster {most}")
    } else if all >= MAX_FILESETS {
        format!("a cluster has at most {MAX_FILESETS} filesets")
    } else if own >= most_own && all + most >= MAX_FILESETS && tenant != TenantId::DEFAULT {
        format!(
            "the cluster's last {most} filesets are kept for tenants with fewer than {most_own}"
        )
    } else {
        return Ok(());
    };
    refuse(Code::TooLarge, why)
}

pub(super) fn remove(change: &mut Change<'_>, root: InodeId) -> Result<FilesetWork, Fault> {
    let cluster = idle_cluster(change)?;
    let is_own = |it: &Fileset| change.owner.is_none_or(|owner| it.tenant == Some(owner.tenant));
    let fileset = change.get(&keys::route(root.fileset()))?.filter(is_own).ok_or(Code::NotFound)?;
    begin(change, cluster, fileset, Task::Remove(Done {}))
}

pub(super) fn relocate(
    change: &mut Change<'_>,
    request: MoveFileset,
) -> Result<FilesetWork, Fault> {
    let cluster = idle_cluster(change)?;
    let fileset = change.get(&keys::route(request.root.fileset()))?.ok_or(Code::NotFound)?;
    if existing_shard(&cluster, request.to)? == fileset.shard {
        routes::store(change, cluster)?;
        return Ok(FilesetWork {
            fileset,
            stage: WorkStage::Ended.into(),
            ..FilesetWork::default()
        });
    }
    begin(change, cluster, fileset, Task::MoveTo(request.to))
}

/// Moves the work on a fileset to its next stage. A leader that was deposed may still be at work,
/// so the request must name the present stage.
pub(super) fn advance(change: &mut Change<'_>, advance: AdvanceWork) -> Result<(), Fault> {
    let mut cluster = routes::unpack(change)?;
    let is_due = |it: &&mut FilesetWork| (it.serial, it.stage) == (advance.serial, advance.from);
    let work = cluster.work.as_mut().filter(is_due).ok_or(Code::Stale)?;
    work.stage = advance.to;
    work.failure = advance.failure.or(work.failure.take());
    let listed = change.get(&keys::route(work.fileset.root.fileset()))?;
    match (listed, &work.task, work.stage(), work.failure.is_some()) {
        (Some(fileset), Some(Task::Create(_)), WorkStage::Ended, true)
        | (Some(fileset), Some(Task::Remove(_)), WorkStage::Ended, false) => {
            routes::delete(change, &fileset)?
        }
        (Some(fileset), &Some(Task::MoveTo(shard)), WorkStage::Switched, _) => {
            routes::delete(change, &fileset)?;
            routes::insert(change, &Fileset { shard, ..fileset })?;
            cluster.moves = (change.level >= PLACEMENT_LEVEL).then(|| cluster.moves() + 1);
        }
        _ => {}
    }
    Ok(routes::store(change, cluster)?)
}

fn begin(
    change: &mut Change<'_>,
    cluster: Cluster,
    fileset: Fileset,
    task: Task,
) -> Result<FilesetWork, Fault> {
    let tenant = fileset.tenant.unwrap_or(TenantId::DEFAULT);
    let above = routes::above(change, tenant, fileset.path())?;
    let (parent_shard, base, path) = above
        .and_then(|it| Some((it.shard, it.root, it.rest_of(fileset.path())?)))
        .unwrap_or((GroupId::ROOT_SHARD, InodeId::root_of(tenant), fileset.path()));
    let work = FilesetWork {
        serial: change.index,
        parent_shard,
        at: Location { base, path: path.to_vec() },
        task: Some(task),
        fileset: fileset.clone(),
        ..FilesetWork::default()
    };
    routes::store(change, Cluster { work: Some(work.clone()), ..cluster })?;
    Ok(work)
}

fn idle_cluster(change: &mut Change<'_>) -> Result<Cluster, Fault> {
    let cluster = routes::unpack(change)?;
    match cluster.pending_work() {
        Some(_) => refuse(Code::Busy, "another fileset is being created, moved or removed"),
        None => Ok(cluster),
    }
}

fn existing_shard(cluster: &Cluster, shard: GroupId) -> Result<GroupId, Fault> {
    if cluster.shard_ids().any(|it| it == shard) {
        return Ok(shard);
    }
    let (number, count) = (shard.number(), cluster.shards());
    refuse(
        Code::Invalid,
        format!(
            "there is no shard {number}: the cluster has {count}. `flashweave shard add` adds one"
        ),
    )
}

/// Picks an unused fileset number. It is drawn from the clock, so that a number is unlikely to come
/// again, even after a restore.
fn new_id(change: &Change<'_>) -> Result<FilesetId, Error> {
    let mut number =
        (change.time_ns as u64 ^ change.index).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    loop {
        let id = FilesetId::from(number % (InodeId::FILESETS - 1));
        if id.as_tenant() > TenantId::DEFAULT
            && change.get(&keys::route(id))?.is_none()
            && change.get(&keys::tenant(id.as_tenant()))?.is_none()
        {
            return Ok(id);
        }
        number += 1;
    }
}

fn plain_path(path: &[u8]) -> Result<Vec<u8>, Fault> {
    let names: Vec<_> =
        path.split(|&byte| byte == b'/').filter(|it| !matches!(*it, b"" | b".")).collect();
    match names.join(&b'/') {
        path if path.is_empty() => Err(Code::Exists.into()),
        _ if names.contains(&&b".."[..]) => {
            refuse(Code::Invalid, "a fileset's path cannot have \"..\" in it")
        }
        path if path.len() > MAX_FILESET_PATH_BYTES => refuse(
            Code::NameTooLong,
            format!(
                "File name too long: a fileset's path has at most {MAX_FILESET_PATH_BYTES} bytes"
            ),
        ),
        path => Ok(path),
    }
}

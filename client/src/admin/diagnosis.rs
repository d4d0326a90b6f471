//! Fetching the cluster's status, and finding what in it needs an administrator.

use flashweave_config::Size;
use flashweave_proto::{ClusterStatus, Failure, GetClock, GetStatus};
use futures_util::future::try_join_all;

use super::{
    Disk, DriveState, DriveStatus, Fullness, PoolStatus, StalledPool, Status, Warning, WarningKind,
    WorkKind,
};
use crate::engine::Engine;
use crate::{Client, Result};

impl Client {
    /// Asks every node how it is.
    pub fn status(&self) -> Result<Status> {
        self.runtime().run(async |inside| {
            let (engine, status) = (&inside.engine, cluster_status(&inside.engine).await?);
            let status = Status::new(engine, status, &*engine.fresh_map().await?).await;
            Ok(Status { warnings: warnings(&status), ..status })
        })
    }
}

/// The first shard gathers the status of all, and would get the blame for one that is down. So each
/// of the others is first asked something itself.
pub(super) async fn cluster_status(engine: &Engine) -> std::result::Result<ClusterStatus, Failure> {
    let map = engine.fresh_map().await?;
    let further = map.cluster.shard_ids().skip(1);
    try_join_all(further.map(|shard| engine.call(shard, GetClock {}))).await?;
    engine.query(GetStatus {}).await
}

fn warnings(status: &Status) -> Vec<Warning> {
    let mut all = Vec::from_iter(unreadable(status).into_iter().chain(lost(status)));
    all.extend(status.writes_waiting.iter().map(stalled));
    for pool in &status.pools {
        let is_told = status.writes_waiting.iter().any(|it| it.pool == pool.name);
        all.extend(pool_space(pool).into_iter().chain(waiting(pool).filter(|_| !is_told)));
    }
    for node in &status.nodes {
        let advice = "make room on it, or delete snapshots or files";
        let what = format!("the metadata disk of {}", node.name);
        all.extend(disk_space(WarningKind::MetadataSpace, &what, node.disk, advice));
        for drive in &node.drives {
            all.extend(blocks_away(drive).into_iter().chain(failed(drive)));
            let what = format!("the disk under {} ({})", drive.name, drive.path);
            all.extend(disk_space(
                WarningKind::HostSpace,
                &what,
                drive.host_disk,
                "make room on it",
            ));
        }
        all.extend(node.maintenance.then(|| Warning {
            kind: WarningKind::Maintenance,
            critical: false,
            message: match node.drives.is_empty() {
                true => format!("{} is in maintenance", node.name),
                false => format!(
                    "{} is in maintenance, so its data is not rebuilt if it is away",
                    node.name
                ),
            },
            advice: "end that with `flashweave target maintenance NAME off`",
        }));
    }
    let compaction = status.work.iter().filter(|it| it.kind == WorkKind::Compaction);
    all.extend(compaction.filter_map(|it| it.obstacle.as_ref()).map(|obstacle| Warning {
        kind: WarningKind::Compaction,
        critical: false,
        message: format!("compaction makes no progress: {obstacle}"),
        advice: "delete files, add drives, or bring back those that are away",
    }));
    all.sort_by_key(|it| !it.critical);
    all
}

fn unreadable(status: &Status) -> Option<Warning> {
    (status.unreadable_bytes > 0).then(|| Warning {
        kind: WarningKind::Unreadable,
        critical: true,
        message: format!(
            "DATA CANNOT BE READ: about {} have no copy on a drive that answers",
            Size(status.unreadable_bytes)
        ),
        advice: "bring back a drive that is away",
    })
}

fn lost(status: &Status) -> Option<Warning> {
    (!status.lost_files.is_empty()).then(|| Warning {
        kind: WarningKind::Lost,
        critical: true,
        message: "some files have bytes with no good copy".into(),
        advice: "bring back a drive that has them, or write them again, or delete the files",
    })
}

fn blocks_away(drive: &DriveStatus) -> Option<Warning> {
    let serves = matches!(drive.state, DriveState::Up | DriveState::Failing);
    (drive.block_bytes > 0 && !serves).then(|| Warning {
        kind: WarningKind::Unreadable,
        critical: true,
        message: format!("the block namespaces on {} are not served", drive.name),
        advice: "bring that drive back, or delete them",
    })
}

fn failed(drive: &DriveStatus) -> Option<Warning> {
    let what = match drive.state {
        DriveState::Failed => "has failed",
        DriveState::Failing => "is failing",
        _ => return None,
    };
    let message = format!("drive {} {what}", drive.name);
    Some(Warning { kind: WarningKind::Drive, critical: false, message, advice: "replace it" })
}

fn stalled(StalledPool { pool, domains, domains_up: up, min_copies }: &StalledPool) -> Warning {
    let message = match up {
        0 => format!("WRITES WAIT in pool {pool}: none of its drives is up"),
        _ => format!(
            "WRITES WAIT in pool {pool}, if they need {} copies or more: it has {up} of {domains} \
             failure domains up, and `repair set --min-copies` is {min_copies}",
            up + 1
        ),
    };
    Warning {
        kind: WarningKind::WritesWaiting,
        critical: true,
        message,
        advice: "bring a target back",
    }
}

fn waiting(pool: &PoolStatus) -> Option<Warning> {
    let message = format!("WRITES WAIT in pool {}: {}", pool.name, pool.obstacle.as_ref()?);
    let advice = "see that enough of its drives are up and have room";
    Some(Warning { kind: WarningKind::WritesWaiting, critical: true, message, advice })
}

fn pool_space(pool: &PoolStatus) -> Option<Warning> {
    let disk = Disk { free_bytes: pool.free_bytes, fullness: pool.fullness };
    let what = format!("pool {}", pool.name);
    disk_space(
        WarningKind::PoolSpace,
        &what,
        Some(disk),
        "delete files or snapshots, or add drives",
    )
}

fn disk_space(
    kind: WarningKind,
    what: &str,
    disk: Option<Disk>,
    advice: &'static str,
) -> Option<Warning> {
    let Disk { free_bytes, fullness } = disk?;
    let message = match fullness {
        Fullness::Roomy => return None,
        Fullness::NearlyFull => format!("{what} is nearly full, with {} free", Size(free_bytes)),
        Fullness::Full => format!("{what} is full"),
    };
    Some(Warning { kind, critical: fullness == Fullness::Full, message, advice })
}

//! The registry: targets, drives, block namespaces, and each shard's share of the drives.
//!
//! Every cluster of a drive is reserved, granted, set aside for a block namespace, or spare. That
//! is why thin namespaces never run out of physical space.

use flashweave_config::{Name, Size};
use flashweave_nvme::fabrics::MAX_NQN_BYTES;
use flashweave_proto::limits::{CLUSTER_BYTES, MAX_NSID};
use flashweave_proto::{
    Access, BlockNamespace, Cluster, ClusterMap, Code, Command, CreateNamespace, Drive, Failure,
    Fileset, Grant, GroupId, InodeId, Reply, RequestShares, Share, Shares, Target, TargetId,
    TargetInfo,
};

use super::{done, next, wrong_group};
use crate::error::refuse;
use crate::store::keys::{self, Sequence};
use crate::store::{Change, Records};
use crate::{Error, Fault, View};

/// With these two, a drive's namespaces always fit its catalog.
const MAX_NAMESPACES_PER_DRIVE: usize = 48;
const MAX_HOSTS_PER_NAMESPACE: usize = 16;

pub(super) fn execute(change: &mut Change<'_>, command: Command) -> Result<Reply, Fault> {
    match command {
        Command::InitRegistry(init) => Ok(done(initialize(change, init.cluster_id)?)),
        Command::RegisterTarget(info) => register(change, info).map(done),
        Command::CreateNamespace(create) => create_namespace(change, create).map(Reply::from),
        Command::DeleteNamespace(delete) => delete_namespace(change, &delete.name).map(Reply::from),
        Command::ForgetNamespaces(forget) => Ok(done(forget_namespaces(change, &forget.uuids)?)),
        Command::RequestShares(request) => grant(change, &request).map(Reply::from),
        _ => wrong_group(),
    }
}

impl View {
    /// All of the registry, or `None` before the cluster is founded.
    pub fn cluster_map(&self) -> Result<Option<ClusterMap>, Error> {
        let Some(cluster) = self.get(&keys::cluster())? else { return Ok(None) };
        Ok(Some(ClusterMap {
            cluster,
            targets: self.values(keys::targets().all())?,
            drives: self.values(keys::drives().all())?,
            namespaces: self.values(keys::block_namespaces().all())?,
        }))
    }
}

fn initialize(change: &mut Change<'_>, id: u64) -> Result<(), Error> {
    if change.get(&keys::cluster())?.is_some() {
        return Ok(());
    }
    change.put(
        &keys::cluster(),
        &Cluster {
            id,
            filesets: vec![Fileset { root: InodeId::ROOT, shard: GroupId::ROOT_SHARD }],
        },
    )
}

fn find_target(change: &Change<'_>, name: &str) -> Result<Option<Target>, Error> {
    Ok(change.values(keys::targets().all())?.into_iter().find(|target| target.info.name == name))
}

fn register(change: &mut Change<'_>, info: TargetInfo) -> Result<(), Fault> {
    let mut target = match find_target(change, &info.name)? {
        Some(known) if known.info.failure_domain != info.failure_domain => {
            let (name, domain) = (&info.name, &known.info.failure_domain);
            return refuse(
                Code::Invalid,
                format!(
                    "target {name} must keep failure_domain = {domain:?}: copies were placed by it"
                ),
            );
        }
        Some(target) => target,
        None => Target { id: next(change, Sequence::Target)?, ..Target::default() },
    };
    let mut known = change.values(keys::drives().all())?;
    known
        .iter_mut()
        .filter(|drive| drive.target == target.id)
        .for_each(|drive| drive.missing = true);
    for drive_info in &info.drives {
        match known.iter_mut().find(|drive| drive.info.uuid == drive_info.uuid) {
            Some(drive) if drive.target == target.id && drive.missing => {
                (drive.info, drive.missing) = (drive_info.clone(), false)
            }
            Some(drive) => {
                let (name, other) = (&drive_info.name, &drive.info);
                return refuse(
                    Code::Exists,
                    format!(
                        "drive {name} has the label of drive {} ({}); a drive cannot be copied, or moved to another target",
                        other.name, other.path
                    ),
                );
            }
            None if target.last_nsid == MAX_NSID => {
                return refuse(
                    Code::TooLarge,
                    format!("a target can have had at most {MAX_NSID} drives"),
                );
            }
            None => {
                target.last_nsid += 1;
                let id = next(change, Sequence::Drive)?;
                known.push(Drive {
                    id,
                    target: target.id,
                    info: drive_info.clone(),
                    nsid: target.last_nsid,
                    ..Drive::default()
                });
            }
        }
    }
    for drive in known.iter().filter(|drive| drive.target == target.id) {
        change.put(&keys::drive(drive.id), drive)?;
    }
    Ok(change
        .put(&keys::target(target.id), &Target { info, version: target.version + 1, ..target })?)
}

fn create_namespace(
    change: &mut Change<'_>,
    create: CreateNamespace,
) -> Result<BlockNamespace, Fault> {
    let CreateNamespace { name, target, clusters, uuid, any_host, hosts } = create;
    name.parse::<Name>().map_err(|invalid| Failure::new(Code::Invalid, invalid.0))?;
    if let Some(host) = hosts.iter().find(|host| {
        !host.starts_with("nqn.") || host.len() > MAX_NQN_BYTES || host.contains(char::is_control)
    }) {
        return refuse(
            Code::Invalid,
            format!(
                "{host:.240?} is not a host NQN: one starts with \"nqn.\" and has at most {MAX_NQN_BYTES} bytes, as in /etc/nvme/hostnqn"
            ),
        );
    }
    if hosts.len() > MAX_HOSTS_PER_NAMESPACE {
        return refuse(
            Code::Invalid,
            format!("a namespace allows at most {MAX_HOSTS_PER_NAMESPACE} hosts by name"),
        );
    }
    if clusters == 0 || uuid.len() != 16 {
        return refuse(Code::Invalid, "a namespace needs a size above zero, and a UUID");
    }
    let namespaces = change.values(keys::block_namespaces().all())?;
    if let Some(other) = namespaces.iter().find(|other| other.name == name) {
        return refuse(
            Code::Exists,
            format!(
                "namespace {name} {}",
                if other.deleting { "is still being deleted" } else { "already exists" }
            ),
        );
    }
    let Some(target) = find_target(change, &target)? else {
        return refuse(
            Code::NotFound,
            format!("there is no target {target:.64?}; `flashweave status` lists them"),
        );
    };
    let has_room = |drive: &Drive| {
        namespaces.iter().filter(|other| other.drive == drive.id).count() < MAX_NAMESPACES_PER_DRIVE
    };
    let drives = change
        .values(keys::drives().all())?
        .into_iter()
        .filter(|drive| drive.target == target.id && !drive.missing);
    let Some(mut drive) = drives.filter(has_room).max_by_key(Drive::spare_clusters) else {
        return refuse(
            Code::NoSpace,
            format!(
                "each drive of {} has its {MAX_NAMESPACES_PER_DRIVE} block namespaces",
                target.info.name
            ),
        );
    };
    if drive.spare_clusters() < clusters {
        let (wanted, spare) = (
            Size(clusters.saturating_mul(CLUSTER_BYTES)),
            Size(drive.spare_clusters() * CLUSTER_BYTES),
        );
        return refuse(
            Code::NoSpace,
            format!(
                "No space left on {} for {wanted}: its emptiest drive has {spare} to spare",
                target.info.name
            ),
        );
    }
    drive.block_clusters += clusters;
    let access = Access { any_host, hosts, ..Access::default() };
    let namespace =
        BlockNamespace { name, uuid, drive: drive.id, clusters, access, deleting: false };
    change.put(&keys::drive(drive.id), &drive)?;
    change.put(&keys::block_namespace(&namespace.name), &namespace)?;
    reconfigure(change, target.id)?;
    Ok(namespace)
}

fn delete_namespace(change: &mut Change<'_>, name: &str) -> Result<BlockNamespace, Fault> {
    let Some(mut namespace) = change.get(&keys::block_namespace(name))? else {
        return refuse(
            Code::NotFound,
            format!("there is no namespace {name:.64?}; `flashweave namespace list` shows them"),
        );
    };
    namespace.deleting = true;
    change.put(&keys::block_namespace(name), &namespace)?;
    reconfigure(change, change.require(&keys::drive(namespace.drive))?.target)?;
    Ok(namespace)
}

fn forget_namespaces(change: &mut Change<'_>, uuids: &[Vec<u8>]) -> Result<(), Error> {
    for namespace in change.values(keys::block_namespaces().all())? {
        if namespace.deleting && uuids.contains(&namespace.uuid) {
            let mut drive = change.require(&keys::drive(namespace.drive))?;
            drive.block_clusters -= namespace.clusters;
            change.put(&keys::drive(drive.id), &drive)?;
            change.delete(&keys::block_namespace(&namespace.name))?;
        }
    }
    Ok(())
}

fn reconfigure(change: &mut Change<'_>, id: TargetId) -> Result<(), Error> {
    let target = change.require(&keys::target(id))?;
    change.put(&keys::target(id), &Target { version: target.version + 1, ..target })
}

fn grant(change: &mut Change<'_>, request: &RequestShares) -> Result<Shares, Fault> {
    // A second shard would need addresses of its own in each namespace.
    if request.shard != GroupId::ROOT_SHARD {
        return refuse(Code::NotFound, format!("there is no shard {}", request.shard));
    }
    let mut shares = Vec::new();
    for wanted in &request.shares {
        let mut drive = change.get(&keys::drive(wanted.drive))?.ok_or(Code::NotFound)?;
        let old = drive
            .grants
            .extract_if(.., |grant| grant.shard == request.shard)
            .last()
            .unwrap_or_default();
        let clusters = wanted.clusters.min(drive.spare_clusters());
        let grant = if wanted.serial > old.serial {
            Grant { shard: request.shard, serial: wanted.serial, clusters }
        } else {
            old
        };
        drive.grants.push(grant);
        change.put(&keys::drive(drive.id), &drive)?;
        shares.push(Share {
            drive: drive.id,
            target: drive.target,
            serial: grant.serial,
            clusters: grant.clusters,
            addresses: drive.address_clusters(),
        });
    }
    Ok(Shares { shares })
}

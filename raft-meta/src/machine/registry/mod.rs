//! The registry: targets, drives, tenants, block namespaces, and each shard's share of the drives.
//!
//! Every allocation unit of a drive is reserved, granted, set aside for a block namespace, or
//! spare. That is why thin namespaces never run out of physical space.

mod filesets;
mod namespaces;
mod restoration;
mod routes;
mod tenants;

use flashweave_proto::limits::MAX_NSID;
use flashweave_proto::{
    Cluster, ClusterMap, Code, Command, Drive, EngineKind, Fileset, Grant, GroupId, InodeId, Reply,
    RequestShares, Service, SetService, Share, Shares, Target, TargetInfo,
};

use super::{done, next, wrong_group};
use crate::error::refuse;
use crate::store::keys::{self, Sequence};
use crate::store::{Change, Records};
use crate::{Error, Fault, View};

pub(super) fn execute(change: &mut Change<'_>, command: Command) -> Result<Reply, Fault> {
    match command {
        Command::InitRegistry(init) => Ok(done(initialize(change, init.cluster_id)?)),
        Command::RegisterTarget(info) => register(change, info).map(done),
        Command::CreateNamespace(create) => namespaces::create(change, create).map(Reply::from),
        Command::UpdateNamespace(update) => namespaces::update(change, update).map(Reply::from),
        Command::DeleteNamespace(delete) => namespaces::delete(change, &delete).map(Reply::from),
        Command::ForgetNamespaces(forget) => Ok(done(namespaces::forget(change, &forget.uuids)?)),
        Command::InitTenants(init) => tenants::initialize(change, init).map(done),
        Command::CreateTenant(create) => tenants::create(change, create).map(done),
        Command::DeleteTenant(delete) => tenants::delete(change, delete.tenant).map(done),
        Command::ForgetTenant(forget) => tenants::forget(change, forget).map(done),
        Command::AddKey(add) => tenants::add_key(change, add).map(done),
        Command::RevokeKey(revoke) => tenants::revoke_key(change, revoke.key).map(done),
        Command::LearnAccess(learned) => Ok(done(restoration::learn(change, &learned)?)),
        Command::Policies(policies) => tenants::set_policies(change, &policies).map(Reply::from),
        Command::RequestShares(request) => grant(change, &request).map(Reply::from),
        Command::AddShard(add) => filesets::add_shard(change, add).map(done),
        Command::Placement(placement) => filesets::place(change, placement).map(done),
        Command::ShardFounded(it) => Ok(done(filesets::shard_founded(change, it.shard)?)),
        Command::CreateFileset(create) => filesets::create(change, create).map(Reply::from),
        Command::RemoveFileset(it) => filesets::remove(change, it.root).map(Reply::from),
        Command::MoveFileset(request) => filesets::relocate(change, request).map(Reply::from),
        Command::AdvanceWork(advance) => filesets::advance(change, advance).map(done),
        Command::SetService(set) => set_service(change, &set).map(done),
        Command::SetMaintenance(set) => {
            let mut cluster = change.require(&keys::cluster())?;
            cluster.in_maintenance.retain(|name| *name != set.node);
            cluster.in_maintenance.extend(set.on.then_some(set.node));
            Ok(done(change.put(&keys::cluster(), &cluster)?))
        }
        Command::Settings(wanted) => {
            let settings = change.get(&keys::settings())?.unwrap_or_default().changed(&wanted)?;
            change.put(&keys::settings(), &settings)?;
            Ok(settings.into())
        }
        _ => wrong_group(),
    }
}

/// Readies a restored registry. Targets refuse a configuration that is older than their last, so
/// every version leaps ahead.
pub(super) fn refound(change: &mut Change<'_>) -> Result<(), Error> {
    restoration::begin(change)?;
    for target in change.values(keys::targets().all())? {
        let version = change.index.max(target.version + 1);
        change.put(&keys::target(target.id), &Target { version, ..target })?;
    }
    // A shard that was being added holds nothing yet, so it is given up.
    if let Some(mut cluster) = change.get(&keys::cluster())? {
        // This node has every shard, and they spread again as other nodes join.
        if let Some(placement) = &mut cluster.placement {
            placement.nodes.clear();
            placement.shards.iter_mut().for_each(|set| set.nodes.clear());
        }
        change.put(&keys::cluster(), &Cluster { founder: None, ..cluster })?;
    }
    tenants::raise_version(change)
}

fn set_service(change: &mut Change<'_>, set: &SetService) -> Result<(), Fault> {
    for &id in &set.drives {
        let mut drive = change.get(&keys::drive(id))?.ok_or(Code::NotFound)?;
        if drive.is_removed() && set.service() != Service::Removed {
            let name = &drive.info.name;
            return refuse(
                Code::Invalid,
                format!("drive {name} was removed; wipe it to add it anew"),
            );
        }
        drive.service = Some(set.service);
        if drive.is_removed() {
            (drive.grants, drive.block_units) = Default::default();
            for namespace in change.values(keys::block_namespaces().all())? {
                if namespace.drive == id {
                    change.delete(&keys::block_namespace(&namespace.name))?;
                }
            }
        }
        change.put(&keys::drive(id), &drive)?;
    }
    Ok(())
}

impl View {
    /// The cluster's own record, which is empty before the cluster is founded.
    pub fn cluster(&self) -> Result<Cluster, Error> {
        Ok(self.get(&keys::cluster())?.unwrap_or_default())
    }
    /// All of the registry but the filesets that have records of their own, or `None` before the cluster is founded.
    pub fn cluster_map(&self) -> Result<Option<ClusterMap>, Error> {
        cluster_map(self)
    }
}

fn cluster_map(records: &impl Records) -> Result<Option<ClusterMap>, Error> {
    let Some(cluster) = records.get(&keys::cluster())? else { return Ok(None) };
    Ok(Some(ClusterMap {
        cluster,
        targets: records.values(keys::targets().all())?,
        drives: records.values(keys::drives().all())?,
        namespaces: records.values(keys::block_namespaces().all())?,
        settings: records.get(&keys::settings())?.unwrap_or_default(),
        tenants: records.values(keys::tenants().all())?,
        tenancy: records.get(&keys::tenancy())?.unwrap_or_default(),
        pass: Default::default(),
        feature_level: Some(records.feature_level()?),
        fileset_counts: records.values(keys::all_fileset_counts().all())?,
        lacks_filesets: None,
    }))
}

fn initialize(change: &mut Change<'_>, id: u64) -> Result<(), Error> {
    if change.get(&keys::cluster())?.is_some() {
        return Ok(());
    }
    change.put(
        &keys::cluster(),
        &Cluster {
            id,
            filesets: vec![Fileset {
                root: InodeId::ROOT,
                shard: GroupId::ROOT_SHARD,
                ..Fileset::default()
            }],
            ..Cluster::default()
        },
    )
}

fn find_target(change: &Change<'_>, name: &str) -> Result<Option<Target>, Error> {
    Ok(change.values(keys::targets().all())?.into_iter().find(|target| target.info.name == name))
}

fn register(change: &mut Change<'_>, info: TargetInfo) -> Result<(), Fault> {
    let mut known = change.values(keys::drives().all())?;
    let is_in_use =
        |target: &Target| known.iter().any(|it| it.target == target.id && !it.is_removed());
    let mut target = match find_target(change, &info.name)? {
        Some(known) if known.info.failure_domain != info.failure_domain && is_in_use(&known) => {
            let (name, domain) = (&info.name, &known.info.failure_domain);
            return refuse(
                Code::Invalid,
                format!(
                    "target {name} must keep failure_domain = {domain:?}: copies were placed by it"
                ),
            );
        }
        Some(target) => target,
        // After a restore, a target may have seen versions that the registry does not know of.
        None => Target {
            id: next(change, Sequence::Target)?,
            version: change.index,
            ..Target::default()
        },
    };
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
    let is_spdk = info.engine() == EngineKind::Spdk;
    change
        .put(&keys::target(target.id), &Target { info, version: target.version + 1, ..target })?;
    if is_spdk { tenants::check_engines(change) } else { Ok(()) }
}

fn grant(change: &mut Change<'_>, request: &RequestShares) -> Result<Shares, Fault> {
    let cluster = change.require(&keys::cluster())?;
    if cluster.shard_ids().all(|it| it != request.shard) {
        return refuse(Code::NotFound, format!("there is no shard {}", request.shard.number()));
    }
    let mut shares = Vec::new();
    for wanted in &request.shares {
        let mut drive = change.get(&keys::drive(wanted.drive))?.ok_or(Code::NotFound)?;
        let old = drive
            .grants
            .extract_if(.., |grant| grant.shard == request.shard)
            .last()
            .unwrap_or_default();
        // The strips of a fileset that is moving are held by two shards, which may then have more than there is.
        let units = wanted.units.min(drive.spare_units()).max(wanted.held());
        let fair = drive.fair_reserve(cluster.shards()).min(drive.reserve_left_for(request.shard));
        let reserve = wanted.reserve.map(|held| held.max(fair));
        let grant = if wanted.serial > old.serial {
            Grant { shard: request.shard, serial: wanted.serial, units, reserve }
        } else {
            old
        };
        drive.grants.push(grant);
        change.put(&keys::drive(drive.id), &drive)?;
        shares.push(Share {
            drive: drive.id,
            target: drive.target,
            serial: grant.serial,
            units: grant.units,
            addresses: drive.address_units(),
            reserve: Some(grant.reserve.unwrap_or(drive.reserve_units())),
            first_address: Some((request.shard.number() - 1) * drive.address_units())
                .filter(|&it| it > 0),
            held: None,
        });
    }
    Ok(Shares { shares })
}

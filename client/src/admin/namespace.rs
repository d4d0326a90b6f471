//! Block namespaces, for any NVMe over Fabrics host.
//!
//! A name is one of the caller's own tenant. An administrator reaches another's as `tenant/name`.

use std::rc::Rc;

use flashweave_keys::Secret;
use flashweave_proto::limits::ALLOCATION_UNIT_BYTES;
use flashweave_proto::{
    BlockNamespace, ClusterMap, ClusterStatus, Code, CreateNamespace, DeleteNamespace, Failure,
    GetHostSecret, GroupId, Rpc, Tenant, UpdateNamespace,
};
use serde::Serialize;
use uuid::Uuid;

use super::Address;
use super::diagnosis::cluster_status;
use crate::engine::Engine;
use crate::meta::registry::change_namespace;

use crate::{Client, Result};

/// Who may connect to a namespace.
#[derive(Clone, Debug)]
pub enum Hosts {
    /// Whoever reaches the port.
    Any,
    /// The hosts with these NQNs, each with its secret.
    Named(Vec<String>),
}

/// Whether a namespace is served as it is described.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NamespaceState {
    /// The namespace is served as described.
    Up,
    /// Its target has yet to carry out a change, to this namespace or another.
    Pending,
    /// Its target does not answer, or its drive has failed or is missing.
    Down,
    /// It keeps its name and its space until its drive has confirmed that it is gone.
    Deleting,
}

/// A block namespace: namespace 1 of a subsystem of its own, with blocks of 4 KiB and one copy.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Namespace {
    /// Its name.
    pub name: String,
    /// Whose it is.
    pub tenant: String,
    /// Whether it is served.
    pub state: NamespaceState,
    /// Its subsystem.
    pub nqn: String,
    /// Its identifier, which hosts see as its UUID and NGUID.
    pub uuid: String,
    /// Every port of its target. A host that connects to several has that many paths.
    pub addresses: Vec<Address>,
    /// The IP address of the first port, which is TCP.
    pub host: String,
    /// The port number of the first port.
    pub port: u16,
    /// Its size.
    pub size_bytes: u64,
    /// The drive that it is cut from.
    pub drive: String,
    /// Whether any host may connect.
    pub allow_any_host: bool,
    /// The hosts that may connect.
    pub allowed_hosts: Vec<String>,
    /// Its cap on commands.
    pub max_iops: Option<u64>,
    /// Its cap on bandwidth.
    pub max_bytes_per_second: Option<u64>,
}

/// What to change about a namespace. The default changes nothing.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct NamespaceChange {
    /// A size that is no smaller. It is rounded up to whole MiB.
    pub size: Option<u64>,
    /// Whether any host may connect.
    pub allow_any_host: Option<bool>,
    /// Hosts to add.
    pub allow_hosts: Vec<String>,
    /// Hosts to take away.
    pub remove_hosts: Vec<String>,
    /// Gives its hosts new secrets, and disconnects them.
    pub rotate_secrets: bool,
    /// A new cap on commands per second. Zero lifts the cap.
    pub max_iops: Option<u64>,
    /// A new cap on bandwidth. Zero lifts the cap.
    pub max_bytes_per_second: Option<u64>,
}

impl Client {
    /// Creates a namespace on a target's emptiest drive. Its size is rounded up to whole MiB.
    ///
    /// It takes space on the drive only as it is written, but all of its size is set aside for it.
    pub fn create_namespace(
        &self,
        name: &str,
        target: &str,
        size: u64,
        hosts: Hosts,
    ) -> Result<Namespace> {
        let (any_host, hosts) = match hosts {
            Hosts::Any => (true, Vec::new()),
            Hosts::Named(hosts) => (false, hosts),
        };
        self.runtime().run(async |inside| {
            let name = &full_name(&*inside.engine.fresh_map().await?, name);
            let (uuid, units) = (
                inside.engine.handle().random_uuid().to_vec(),
                size.div_ceil(ALLOCATION_UNIT_BYTES),
            );
            let create = CreateNamespace {
                name: name.to_owned(),
                target: target.to_owned(),
                units,
                uuid,
                any_host,
                hosts,
                file_bytes: None,
            };
            carry_out(&inside.engine, name, create).await
        })
    }

    /// Changes a namespace while it is in use. When this returns, its hosts have been told of a new
    /// size, and those that lost their permission are disconnected, with no command left running.
    pub fn change_namespace(&self, name: &str, change: NamespaceChange) -> Result<Namespace> {
        let update = |name| UpdateNamespace {
            name,
            rotate: Some(change.rotate_secrets),
            file_bytes: None,
            units: change.size.map(|size| size.div_ceil(ALLOCATION_UNIT_BYTES)),
            any_host: change.allow_any_host,
            add_hosts: change.allow_hosts,
            remove_hosts: change.remove_hosts,
            max_iops: change.max_iops,
            max_bytes_per_second: change.max_bytes_per_second,
        };
        self.runtime().run(async |inside| {
            let name = full_name(&*inside.engine.fresh_map().await?, name);
            carry_out(&inside.engine, &name, update(name.clone())).await
        })
    }

    /// The DH-HMAC-CHAP secret of one of a namespace's hosts. It is the same for a tenant's other
    /// namespaces, unless they were made on either side of a revocation or have been rotated.
    pub fn host_secret(&self, name: &str, host_nqn: &str) -> Result<Secret> {
        self.runtime().run(async |inside| {
            let namespace = full_name(&*inside.engine.fresh_map().await?, name);
            let found = inside
                .engine
                .call(GroupId::REGISTRY, GetHostSecret { namespace, host: host_nqn.to_owned() })
                .await?;
            Ok(Secret::from_bytes(found.secret.try_into().map_err(|_| Code::Internal)?))
        })
    }

    /// One block namespace.
    pub fn namespace(&self, name: &str) -> Result<Namespace> {
        let map = self
            .runtime()
            .run(async |inside| inside.engine.fresh_map().await.map(Rc::unwrap_or_clone))?;
        let wanted = short_name(&map, &full_name(&map, name));
        let missing = || {
            Failure::new(
                Code::NotFound,
                format!("there is no namespace {name}; `flashweave namespace list` shows them"),
            )
        };
        Ok(self.namespaces()?.into_iter().find(|it| it.name == wanted).ok_or_else(missing)?)
    }

    /// All block namespaces, by name.
    pub fn namespaces(&self) -> Result<Vec<Namespace>> {
        self.runtime().run(async |inside| {
            let (map, status) =
                (inside.engine.fresh_map().await?, cluster_status(&inside.engine).await?);
            map.namespaces.iter().map(|it| describe(&map, it, state(&map, &status, it))).collect()
        })
    }

    /// Disconnects a namespace's hosts, and deletes it with its data.
    pub fn delete_namespace(&self, name: &str) -> Result<()> {
        self.runtime().run(async |inside| {
            // The call may be repeated, and must not then hit a new namespace of the same name.
            let map = inside.engine.fresh_map().await?;
            let name = full_name(&map, name);
            let uuid = map.namespaces.iter().find(|it| it.name == name).map(|it| it.uuid.clone());
            let delete = DeleteNamespace { name, uuid: Some(uuid.unwrap_or_default()) };
            change_namespace(inside.engine.meta(), delete.clone(), delete).await.map(drop)
        })
    }
}

fn own_prefix(map: &ClusterMap) -> String {
    map.tenant(map.pass.owner.tenant).map(Tenant::prefix).unwrap_or_default()
}

/// A name as the registry has it.
fn full_name(map: &ClusterMap, name: &str) -> String {
    match name.split_once('/') {
        None => own_prefix(map) + name,
        Some((Tenant::DEFAULT, own)) if !own.contains('/') => own.to_owned(),
        Some(_) => name.to_owned(),
    }
}

fn short_name(map: &ClusterMap, name: &str) -> String {
    name.strip_prefix(&own_prefix(map)).unwrap_or(name).to_owned()
}

async fn carry_out(
    engine: &Engine,
    name: &str,
    change: impl Rpc<Reply = BlockNamespace>,
) -> std::result::Result<Namespace, Failure> {
    let nothing = UpdateNamespace { name: name.to_owned(), ..UpdateNamespace::default() };
    let deleted =
        || Failure::new(Code::NotFound, format!("namespace {name} was deleted meanwhile"));
    let changed = change_namespace(engine.meta(), change, nothing).await?.ok_or_else(deleted)?;
    describe(&*engine.fresh_map().await?, &changed, NamespaceState::Up)
}

fn state(map: &ClusterMap, status: &ClusterStatus, namespace: &BlockNamespace) -> NamespaceState {
    let serving = map.drive(namespace.drive).and_then(|drive| {
        let status = status.targets.iter().find(|it| it.target.id == drive.target)?;
        Some((status.report.as_ref().filter(|report| report.drive_works(drive))?, &status.target))
    });
    match serving {
        _ if namespace.deleting => NamespaceState::Deleting,
        None => NamespaceState::Down,
        Some((report, target)) if report.configured < target.version => NamespaceState::Pending,
        Some(_) => NamespaceState::Up,
    }
}

fn describe(
    map: &ClusterMap,
    namespace: &BlockNamespace,
    state: NamespaceState,
) -> std::result::Result<Namespace, Failure> {
    let target = map.drive(namespace.drive).and_then(|drive| map.target(drive.target));
    let addresses = Address::all(&target.ok_or(Code::Internal)?.info);
    let Address { host, port, .. } = addresses.first().ok_or(Code::Internal)?.clone();
    Ok(Namespace {
        name: short_name(map, &namespace.name),
        tenant: map.tenant(namespace.access.tenant()).map(|it| it.name.clone()).unwrap_or_default(),
        state,
        nqn: map.cluster.block_nqn(namespace),
        uuid: Uuid::from_slice(&namespace.uuid).unwrap_or_default().to_string(),
        addresses,
        host: host.to_string(),
        port,
        max_iops: Some(namespace.caps.iops).filter(|&cap| cap > 0),
        max_bytes_per_second: Some(namespace.caps.bytes_per_second).filter(|&cap| cap > 0),
        size_bytes: namespace.units * ALLOCATION_UNIT_BYTES,
        drive: map.drive_name(namespace.drive),
        allow_any_host: namespace.access.any_host,
        allowed_hosts: namespace.access.hosts.clone(),
    })
}

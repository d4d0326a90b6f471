//! Block namespaces, for any NVMe over Fabrics host.

use std::net::SocketAddr;

use flashweave_proto::limits::CLUSTER_BYTES;
use flashweave_proto::{
    BlockNamespace, ClusterMap, Code, CreateNamespace, DeleteNamespace, Failure,
};
use serde::Serialize;

use crate::{Client, Result};

/// Who may connect to a namespace.
#[derive(Clone, Debug)]
pub enum Hosts {
    /// Whoever reaches the port.
    Any,
    /// The hosts with these NQNs.
    Named(Vec<String>),
}

/// A block namespace: namespace 1 of a subsystem of its own, with blocks of 4 KiB and one copy.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Namespace {
    /// Its name.
    pub name: String,
    /// Its subsystem.
    pub nqn: String,
    /// Its target's IP address.
    pub host: String,
    /// Its target's NVMe/TCP port.
    pub port: u16,
    /// Its size.
    pub size_bytes: u64,
    /// The drive that it is cut from.
    pub drive: String,
    /// Whether any host may connect.
    pub allow_any_host: bool,
    /// The hosts that may connect.
    pub allowed_hosts: Vec<String>,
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
        self.runtime.run(async |inside| {
            let engine = &inside.engine;
            let (name, target, uuid) =
                (name.to_owned(), target.to_owned(), engine.handle().random_uuid().to_vec());
            let created = engine
                .change_registry(CreateNamespace {
                    name,
                    target,
                    clusters: size.div_ceil(CLUSTER_BYTES),
                    uuid,
                    any_host,
                    hosts,
                })
                .await?;
            describe(&*engine.fresh_map().await?, &created)
        })
    }

    /// All block namespaces, by name.
    pub fn namespaces(&self) -> Result<Vec<Namespace>> {
        self.runtime.run(async |inside| {
            let map = inside.engine.fresh_map().await?;
            map.namespaces
                .iter()
                .filter(|namespace| !namespace.deleting)
                .map(|namespace| describe(&map, namespace))
                .collect()
        })
    }

    /// Disconnects a namespace's hosts, and deletes it with its data.
    pub fn delete_namespace(&self, name: &str) -> Result<()> {
        self.runtime.run(async |inside| {
            inside.engine.change_registry(DeleteNamespace { name: name.to_owned() }).await.map(drop)
        })
    }
}

fn describe(
    map: &ClusterMap,
    namespace: &BlockNamespace,
) -> std::result::Result<Namespace, Failure> {
    let target = map.drive(namespace.drive).and_then(|drive| map.target(drive.target));
    let address: SocketAddr =
        target.and_then(|target| target.info.nvme_address.parse().ok()).ok_or(Code::Internal)?;
    Ok(Namespace {
        name: namespace.name.clone(),
        nqn: map.cluster.block_nqn(namespace),
        host: address.ip().to_string(),
        port: address.port(),
        size_bytes: namespace.clusters * CLUSTER_BYTES,
        drive: map.drive_name(namespace.drive),
        allow_any_host: namespace.access.any_host,
        allowed_hosts: namespace.access.hosts.clone(),
    })
}

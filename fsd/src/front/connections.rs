//! Counting each tenant's connections, so that none can take all of a node's file descriptors.

use std::sync::{Arc, Mutex, MutexGuard};

use flashweave_metrics::Page;
use flashweave_proto::{ClusterMap, Code, Failure, Owner, TenantId};
use flashweave_qos::ConnectionLimit;

use crate::process::registry_reader::RegistryReader;

/// Whom a connection counts against: a tenant, and whether its key is an administrator's. So the
/// default tenant's jobs cannot lock the administrators out.
type Party = (TenantId, bool);

/// The clients' open connections to this node, on all of its threads.
pub(crate) struct Connections {
    node: String,
    limit: Mutex<ConnectionLimit<Party>>,
}

/// A client's connection, which is counted until this is dropped.
pub(crate) struct Counted(Arc<Connections>, Party);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.limit().close(self.1);
    }
}

impl Connections {
    pub(crate) fn new(node: String, descriptors: usize) -> Self {
        Self { node, limit: ConnectionLimit::new(descriptors).into() }
    }

    fn limit(&self) -> MutexGuard<'_, ConnectionLimit<Party>> {
        self.limit.lock().expect("no thread panics while it holds this")
    }

    /// Counts one more connection, unless its tenant has all that it may.
    pub(crate) fn open(
        self: &Arc<Self>,
        registry: &RegistryReader,
        owner: Owner,
    ) -> Result<Counted, Failure> {
        let party = (owner.tenant, owner.administers);
        if self.limit().open(party) {
            return Ok(Counted(self.clone(), party));
        }
        let (map, held) = (registry.map()?, self.limit().held(party));
        let (tenant, name) = (map.tenant(owner.tenant).map_or("", |it| &it.name), &self.node);
        let why = format!(
            "tenant {tenant} has {held} connections to {name}, which is all that it may have. End some of its processes, or raise that node's limit on open files"
        );
        Err(Failure::new(Code::Busy, why))
    }

    pub(crate) fn add_metrics(&self, page: &mut Page, map: &ClusterMap) {
        for tenant in map.living_tenants().filter(|it| it.has_files()) {
            let held = |administers| self.limit().held((tenant.id, administers));
            let (labels, count) = ([("tenant", &*tenant.name)], held(false) + held(true));
            page.gauge("metadata_connections", "Of clients", &labels, count as f64);
        }
    }
}

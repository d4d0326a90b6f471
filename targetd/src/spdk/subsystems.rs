//! `nvmf_tgt`'s subsystems: what each has been told, and bringing that to what it should be.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use std::rc::Rc;

use flashweave_nvme::Portal;
use flashweave_nvme::fabrics::DISCOVERY_NQN;
use flashweave_proto::limits::MAX_NSID;
use flashweave_proto::{Access, Caps, NamespaceSpec, Seed, TenantId};
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::keyring::Keyring;
use super::reservations;
use super::rpc::Rpc;
use crate::{Scope, Writers, access, serial_number};

/// How long one call waits for a removed host's commands. The fence looks for itself afterwards.
const DRAIN_MS: u32 = 200;

pub(super) struct Subsystems {
    rpc: Rc<Rpc>,
    portals: Vec<Portal>,
    by_nqn: BTreeMap<String, Subsystem>,
    keyring: Keyring,
    /// The caps that `nvmf_tgt` has been given, by bdev.
    caps: BTreeMap<String, Caps>,
}

#[derive(Default)]
struct Subsystem {
    cluster_id: u64,
    access: Access,
    /// This and `hosts` are what `nvmf_tgt` has been told, which lags behind `access` if a call has
    /// failed.
    any_host: bool,
    hosts: BTreeMap<String, Seed>,
    /// Each with its bdev.
    namespaces: BTreeMap<u32, (NamespaceSpec, String)>,
    listeners: BTreeSet<Portal>,
    /// A host has lost its permission, and has not yet been seen to be gone.
    needs_fence: bool,
}

#[derive(Deserialize)]
struct Controller {
    hostnqn: String,
}

pub(super) fn listen_address(portal: Portal) -> Value {
    json!({
        "trtype": portal.transport.name(),
        "adrfam": if portal.address.is_ipv4() { "ipv4" } else { "ipv6" },
        "traddr": portal.address.ip().to_string(),
        "trsvcid": portal.address.port().to_string(),
    })
}

impl Subsystems {
    pub(super) fn new(rpc: &Rc<Rpc>, keyring: Keyring) -> Self {
        Self {
            rpc: rpc.clone(),
            portals: Vec::new(),
            by_nqn: BTreeMap::new(),
            keyring,
            caps: BTreeMap::new(),
        }
    }

    /// Every namespace, with its bdev.
    pub(super) fn volumes(&self) -> impl Iterator<Item = (&NamespaceSpec, &str)> {
        self.by_nqn
            .values()
            .flat_map(|it| it.namespaces.values())
            .map(|(spec, bdev)| (spec, bdev.as_str()))
    }

    /// Gives each bdev its caps.
    pub(super) async fn set_caps(&mut self, wanted: BTreeMap<String, Caps>) -> io::Result<()> {
        self.caps.retain(|bdev, _| wanted.contains_key(bdev));
        for (bdev, caps) in wanted {
            if self.caps.get(&bdev).copied().unwrap_or_default() != caps {
                set_caps(&self.rpc, &bdev, caps).await?;
                self.caps.insert(bdev, caps);
            }
        }
        Ok(())
    }

    /// Whether a namespace is served just as this says.
    pub(super) fn has(&self, spec: &NamespaceSpec) -> bool {
        let known =
            self.by_nqn.get(&spec.subsystem_nqn).and_then(|it| it.namespaces.get(&spec.nsid));
        known.is_some_and(|(known, _)| known == spec)
    }

    /// Whether a subsystem has a namespace.
    pub(super) fn has_subsystem(&self, nqn: &str) -> bool {
        self.by_nqn.get(nqn).is_some_and(|it| !it.namespaces.is_empty())
    }

    /// Serves a namespace from a bdev, or changes how it is served. Its hosts wait for [`Subsystems::open`].
    pub(super) async fn put(
        &mut self,
        cluster_id: u64,
        spec: &NamespaceSpec,
        bdev: &str,
    ) -> io::Result<()> {
        let (nqn, is_block) = (&spec.subsystem_nqn, !spec.access.admits_writers);
        // After a restore, a new block namespace may have the name of one that is still served.
        if is_block && self.volumes().any(|(it, known)| it.subsystem_nqn == *nqn && known != bdev) {
            self.keep_only(&self.by_nqn.keys().filter(|it| *it != nqn).cloned().collect()).await?;
        }
        if !self.by_nqn.contains_key(nqn) {
            let params = json!({
                "nqn": nqn,
                "serial_number": serial_number(nqn),
                "model_number": "Flashweave on SPDK",
                "max_namespaces": if is_block { 1 } else { MAX_NSID },
            });
            self.rpc.order("nvmf_create_subsystem", params).await?;
        }

        let subsystem = self.by_nqn.entry(nqn.clone()).or_default();
        if !subsystem.namespaces.contains_key(&spec.nsid) {
            let uuid = Uuid::from_slice(&spec.uuid).unwrap_or_default();
            let mut namespace = json!({ "bdev_name": bdev, "nsid": spec.nsid, "uuid": uuid.to_string(), "nguid": uuid.simple().to_string() });
            if is_block {
                // `nvmf_tgt` runs in the state folder.
                namespace["ptpl_file"] = reservations::file_name(bdev).into();
            }
            self.rpc
                .order("nvmf_subsystem_add_ns", json!({ "nqn": nqn, "namespace": namespace }))
                .await?;
        }
        subsystem.namespaces.insert(spec.nsid, (spec.clone(), bdev.to_owned()));
        (subsystem.cluster_id, subsystem.access) = (cluster_id, spec.access.clone());
        Ok(())
    }

    /// Deletes all subsystems but these, which ends their hosts' connections and commands.
    pub(super) async fn keep_only(&mut self, nqns: &BTreeSet<String>) -> io::Result<()> {
        while let Some(nqn) = self.by_nqn.keys().find(|nqn| !nqns.contains(*nqn)).cloned() {
            // Lift the caps first. The deletion waits for the commands that a cap holds back, which
            // could take minutes.
            for (_, bdev) in self.by_nqn[&nqn].namespaces.values() {
                if self.caps.remove(bdev).is_some() {
                    drop(set_caps(&self.rpc, bdev, Caps::default()).await);
                }
            }
            self.rpc.order("nvmf_delete_subsystem", json!({ "nqn": nqn })).await?;
            self.by_nqn.remove(&nqn);
        }
        Ok(())
    }

    /// Gives each subsystem the hosts that it should have, and then its ports.
    pub(super) async fn open(&mut self, writers: &Writers) -> io::Result<()> {
        for (nqn, subsystem) in &mut self.by_nqn {
            subsystem.set_hosts(&self.rpc, &mut self.keyring, nqn, writers).await?;
            for &portal in &self.portals {
                subsystem.listen(&self.rpc, nqn, portal).await?;
            }
        }
        let is_used =
            |host: &str, seed| self.by_nqn.values().any(|it| it.hosts.get(host) == Some(&seed));
        self.keyring.keep_only(&self.rpc, is_used).await
    }

    /// Lets these writers in, and leaves the other hosts as they are.
    pub(super) async fn add_writers(&mut self, writers: &Writers) -> io::Result<()> {
        for (nqn, subsystem) in &mut self.by_nqn {
            for (host, &owner) in writers {
                let seed = access::writers_permit(&subsystem.access, owner).and_then(|it| it.seed);
                if let Some(seed) = seed.filter(|_| !subsystem.hosts.contains_key(host)) {
                    add_host(&self.rpc, &mut self.keyring, nqn, host, seed).await?;
                    subsystem.hosts.insert(host.clone(), seed);
                }
            }
        }
        Ok(())
    }

    /// Opens a port, for the subsystems that there are and those that come.
    pub(super) async fn add_portal(&mut self, portal: Portal) -> io::Result<()> {
        for (nqn, subsystem) in &mut self.by_nqn {
            subsystem.listen(&self.rpc, nqn, portal).await?;
        }
        Subsystem::default().listen(&self.rpc, DISCOVERY_NQN, portal).await?;
        self.portals.push(portal);
        Ok(())
    }

    /// Disconnects the hosts that are not allowed, and tells whether none was left.
    ///
    /// Removing a host may time out, and then says nothing of it when repeated. Its controller is the
    /// proof: that goes only after the last command of its last queue.
    pub(super) async fn try_fence(&mut self, scope: Scope) -> io::Result<bool> {
        let is_due =
            |it: &Subsystem| it.needs_fence && (scope == Scope::All || it.access.admits_writers);
        for (nqn, subsystem) in self.by_nqn.iter_mut().filter(|(_, it)| is_due(it)) {
            let connected: Vec<Controller> =
                self.rpc.ask("nvmf_subsystem_get_controllers", json!({ "nqn": nqn })).await?;
            let outlaws: BTreeSet<_> = connected
                .into_iter()
                .map(|it| it.hostnqn)
                .filter(|host| !subsystem.any_host && !subsystem.hosts.contains_key(host))
                .collect();
            subsystem.needs_fence = !outlaws.is_empty();
            for host in outlaws {
                // Only a host on the list can be disconnected. One that came in as "any host" under a
                // name that the list does not take goes only with the port, as does everyone else.
                // For that moment it needs a secret which nobody has been given.
                let seed = Seed::Blocks(TenantId::UPKEEP, 0);
                if add_host(&self.rpc, &mut self.keyring, nqn, &host, seed).await.is_ok() {
                    remove_host(&self.rpc, nqn, &host).await?;
                    continue;
                }
                for portal in subsystem.listeners.clone() {
                    let params = json!({ "nqn": nqn, "listen_address": listen_address(portal) });
                    self.rpc.order("nvmf_subsystem_remove_listener", params).await?;
                    subsystem.listeners.remove(&portal);
                    subsystem.listen(&self.rpc, nqn, portal).await?;
                }
            }
        }
        Ok(!self.by_nqn.values().any(is_due))
    }
}

impl Subsystem {
    async fn set_hosts(
        &mut self,
        rpc: &Rpc,
        keyring: &mut Keyring,
        nqn: &str,
        writers: &Writers,
    ) -> io::Result<()> {
        let admitted = writers.iter().filter_map(|(host, &owner)| {
            Some((host.clone(), access::writers_permit(&self.access, owner)?))
        });
        let permits = access::named_hosts(self.cluster_id, &self.access).chain(admitted);
        let (wanted, any_host): (BTreeMap<_, _>, _) = (
            permits.filter_map(|(host, it)| Some((host, it.seed?))).collect(),
            &self.access.any_host,
        );
        for (host, &seed) in &wanted {
            let known = self.hosts.get(host).copied();
            if known == Some(seed) {
                continue;
            }
            // The host may be connected without having proven this secret. Removing it disconnects
            // it.
            if known.is_none() && self.any_host {
                add_host(rpc, keyring, nqn, host, seed).await?;
            }
            if known.is_some() || self.any_host {
                remove_host(rpc, nqn, host).await?;
                self.hosts.remove(host);
            }
            add_host(rpc, keyring, nqn, host, seed).await?;
            self.hosts.insert(host.clone(), seed);
        }
        if self.any_host != *any_host {
            self.needs_fence |= self.any_host;
            rpc.order(
                "nvmf_subsystem_allow_any_host",
                json!({ "nqn": nqn, "allow_any_host": any_host }),
            )
            .await?;
            self.any_host = *any_host;
        }
        for host in
            Vec::from_iter(self.hosts.keys().filter(|host| !wanted.contains_key(*host)).cloned())
        {
            self.needs_fence = true;
            remove_host(rpc, nqn, &host).await?;
            self.hosts.remove(&host);
        }
        Ok(())
    }

    async fn listen(&mut self, rpc: &Rpc, nqn: &str, portal: Portal) -> io::Result<()> {
        if !self.listeners.contains(&portal) {
            rpc.order(
                "nvmf_subsystem_add_listener",
                json!({ "nqn": nqn, "listen_address": listen_address(portal) }),
            )
            .await?;
            self.listeners.insert(portal);
        }
        Ok(())
    }
}

async fn set_caps(rpc: &Rpc, bdev: &str, caps: Caps) -> io::Result<()> {
    let params = json!({ "name": bdev, "rw_ios_per_sec": caps.iops, "rw_mbytes_per_sec": caps.bytes_per_second >> 20 });
    rpc.order("bdev_set_qos_limit", params).await
}

async fn add_host(
    rpc: &Rpc,
    keyring: &mut Keyring,
    nqn: &str,
    host: &str,
    seed: Seed,
) -> io::Result<()> {
    let [own, controllers] = keyring.provide(rpc, host, seed).await?;
    let params =
        json!({ "nqn": nqn, "host": host, "dhchap_key": own, "dhchap_ctrlr_key": controllers });
    rpc.order("nvmf_subsystem_add_host", params).await
}

/// Takes a host off the list. If `nvmf_tgt` answers at all it has done that, drained or not.
async fn remove_host(rpc: &Rpc, nqn: &str, host: &str) -> io::Result<()> {
    match rpc
        .order(
            "nvmf_subsystem_remove_host",
            json!({ "nqn": nqn, "host": host, "timeout_ms": DRAIN_MS }),
        )
        .await
    {
        Err(error) if rpc.lost().is_some() => Err(error),
        _ => Ok(()),
    }
}

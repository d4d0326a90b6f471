//! One `nvmf_tgt`, as its manager sees it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use async_lock::{Mutex, Semaphore};
use flashweave_keys::Key;
use flashweave_nvme::Portal;
use flashweave_proto::limits::MAX_TENANTS;
use flashweave_proto::{
    Catalog, CatalogEntry, Counters, DriveHealth, GroupId, Load, QosAllocation, Served,
    ShardVersion, TargetActivity, TargetInfo, TenantId,
};
use flashweave_reactor::Handle;
use serde_json::{Value, json};

use super::activity::{self, Connections, IoStatistics};
use super::caps::Capping;
use super::drive::{self, Drive};
use super::keyring::Keyring;
use super::medium::Medium;
use super::reservations;
use super::rpc::Rpc;
use super::subsystems::Subsystems;
use super::window::Windows;
use crate::queue::MAX_TRANSFER_BYTES;
use crate::startup::{Fallbacks, take_port};
use crate::{Amendment, Config, Engine, Error, LeaseList, Scope, Smart, Writers, meter};

const FENCE_PAUSE: Duration = Duration::from_millis(20);
/// More than a drive's block namespaces and its windows.
const SUBSYSTEMS_PER_DRIVE: usize = 64;

pub(super) struct Spdk {
    rpc: Rc<Rpc>,
    windows: Windows,
    info: TargetInfo,
    media: Rc<Vec<Medium>>,
    drives: Vec<Drive>,
    state_dir: PathBuf,
    subsystems: Mutex<Subsystems>,
    unserved: RefCell<Vec<String>>,
    /// Each shard's writers, and the version of the last list that was put in force.
    writers: RefCell<BTreeMap<GroupId, Writers>>,
    admitted: RefCell<BTreeMap<GroupId, u64>>,
    /// Each volume's counters, by drive and bdev. A volume that is deleted keeps its last entry.
    counters: RefCell<BTreeMap<(usize, String), Counters>>,
    /// Each volume's tenant and load, by drive and bdev. A deleted volume keeps its entry here too.
    loads: RefCell<BTreeMap<(usize, String), (TenantId, Load)>>,
    connections: Connections,
    capping: RefCell<Capping>,
    /// Allows one probe at a time, so that probes do not pile up on an `nvmf_tgt` that is frozen.
    probing: Semaphore,
}

impl Spdk {
    /// Sets up an `nvmf_tgt` that has just been started. Its ports open last.
    pub(super) async fn start(
        config: &Config,
        key: &Key,
        media: &Rc<Vec<Medium>>,
        rpc: &Rc<Rpc>,
        fallbacks: &mut Fallbacks,
    ) -> Result<Self, Error> {
        let windows = initialize(config, rpc).await.map_err(Error::Spdk)?;
        let mut drives = Vec::new();
        for (index, (drive, medium)) in config.drives.iter().zip(media.iter()).enumerate() {
            let opening = Drive::open(
                &windows,
                medium,
                format!("drive{index}"),
                &config.cluster,
                drive.info(),
            );
            drives.push(opening.await.map_err(|reason| drive.refuse(reason))?);
        }
        let keyring =
            Keyring::new(&config.spdk.state_dir, key.secret().clone()).map_err(Error::Spdk)?;
        let (info, unserved, writers, admitted, counters) = Default::default();
        let mut engine = Self {
            rpc: rpc.clone(),
            windows,
            info,
            media: media.clone(),
            drives,
            state_dir: config.spdk.state_dir.clone(),
            subsystems: Mutex::new(Subsystems::new(rpc, keyring)),
            loads: RefCell::default(),
            connections: Connections::default(),
            capping: RefCell::default(),
            unserved,
            writers,
            admitted,
            counters,
            probing: Semaphore::new(1),
        };
        engine.publish().await.map_err(Error::Spdk)?;
        let portals = open_portals(config, rpc, engine.subsystems.get_mut(), fallbacks).await?;
        engine.info = config
            .target_info(&portals, engine.drives.iter().map(|drive| drive.info.clone()).collect());
        rpc.mark_started();
        Ok(engine)
    }

    /// Serves one namespace, or changes how it is served.
    async fn serve(
        &self,
        subsystems: &mut Subsystems,
        drive: &Drive,
        existing: &[drive::Volume],
        entry: &CatalogEntry,
    ) -> io::Result<()> {
        let bdev = drive.provide(&self.rpc, existing, entry.owner, entry.spec.units).await?;
        if !subsystems.has_subsystem(&entry.spec.subsystem_nqn) {
            reservations::prepare(&self.state_dir, &bdev)?;
        }
        subsystems.put(drive.catalog().cluster_id(), &entry.spec, &bdev).await
    }

    fn all_writers(&self) -> Writers {
        self.writers.borrow().values().flat_map(Writers::clone).collect()
    }

    /// Gives `nvmf_tgt` the writers, which are those of this list.
    async fn open_to(&self, list: ShardVersion) -> io::Result<()> {
        self.subsystems.lock().await.open(&self.all_writers()).await?;
        self.admitted.borrow_mut().insert(list.shard, list.version);
        Ok(())
    }

    async fn set_caps(&self, subsystems: &mut Subsystems) -> io::Result<()> {
        let caps = self.capping.borrow_mut().divide(subsystems.volumes());
        subsystems.set_caps(caps).await
    }
}

async fn initialize(config: &Config, rpc: &Rc<Rpc>) -> io::Result<Windows> {
    rpc.wait_until_listening().await;
    // SPDK must not examine a drive, and perhaps write to it, before we know whose drive it is.
    rpc.order("bdev_set_options", json!({ "bdev_auto_examine": false })).await?;
    let max_subsystems = SUBSYSTEMS_PER_DRIVE * (config.drives.len() + 1) + MAX_TENANTS;
    rpc.order("nvmf_set_max_subsystems", json!({ "max_subsystems": max_subsystems })).await?;
    rpc.order("framework_start_init", Value::Null).await?;
    create_transport(config, rpc, "tcp").await?;
    Windows::new(rpc).await
}

async fn create_transport(config: &Config, rpc: &Rpc, name: &str) -> io::Result<()> {
    // Each transport caches a quarter of SPDK's 8,192 small and 1,024 large buffers. By default two
    // transports would want them all.
    let [small, large] = [2048, 256].map(|count| count / config.reactor_cores().len());
    let params = json!({
        "trtype": name,
        "max_io_size": MAX_TRANSFER_BYTES,
        "iobuf_small_cache_size": small,
        "iobuf_large_cache_size": large,
    });
    rpc.order("nvmf_create_transport", params).await
}

async fn open_portals(
    config: &Config,
    rpc: &Rpc,
    subsystems: &mut Subsystems,
    fallbacks: &mut Fallbacks,
) -> Result<Vec<Portal>, Error> {
    let mut portals = Vec::new();
    for address in config.listen.iter() {
        // Bind the port here first, because SPDK would not say why it cannot have it.
        drop(take_port(address, std::net::TcpListener::bind)?);
        subsystems
            .add_portal(Portal::tcp(address))
            .await
            .map_err(|error| Error::Listen(address, error))?;
        portals.push(Portal::tcp(address));
    }
    let mut has_transport = false;
    for address in config.listen_rdma.iter() {
        let open = async {
            if !has_transport {
                // Check here first, because SPDK would not say what is missing.
                flashweave_rdma::check(config.spdk.memory.0)?;
                create_transport(config, rpc, "rdma").await?;
                has_transport = true;
            }
            subsystems.add_portal(Portal::rdma(address)).await
        };
        match open.await {
            Ok(()) => portals.push(Portal::rdma(address)),
            Err(error) => fallbacks.add_rdma(address, &error),
        }
    }
    Ok(portals)
}

impl Engine for Spdk {
    fn handle(&self) -> &Handle {
        &self.rpc.handle
    }

    fn info(&self) -> &TargetInfo {
        &self.info
    }

    fn catalog(&self, drive: usize) -> Catalog {
        self.drives[drive].catalog()
    }

    fn has_failed(&self, drive: usize) -> bool {
        self.drives[drive].failure().is_some()
    }

    async fn edit_catalog(&self, drive: usize, edit: impl Fn(&mut Catalog)) -> io::Result<()> {
        self.drives[drive].edit_catalog(edit).await
    }

    async fn publish(&self) -> io::Result<()> {
        let mut subsystems = self.subsystems.lock().await;
        let (existing, mut nqns) = (drive::volumes(&self.rpc).await?, BTreeSet::new());
        let mut unserved = Vec::new();
        for drive in &self.drives {
            for entry in drive.catalog().namespaces {
                let (nqn, is_block) =
                    (&entry.spec.subsystem_nqn, !entry.spec.access.admits_writers);
                match drive.failure() {
                    _ if nqn.is_empty() => continue,
                    // A failed drive's catalog no longer changes, so it could go on admitting a
                    // host that was removed.
                    Some(_) if is_block => continue,
                    None if !subsystems.has(&entry.spec) => {
                        match self.serve(&mut subsystems, drive, &existing, &entry).await {
                            // One namespace that cannot come back must not keep the others away.
                            Err(error)
                                if is_block
                                    && !subsystems.has_subsystem(nqn)
                                    && self.rpc.lost().is_none() =>
                            {
                                unserved.push(format!("{nqn} is not served: {error}"));
                                continue;
                            }
                            served => served?,
                        }
                    }
                    _ => {}
                }
                nqns.insert(nqn.clone());
            }
        }
        self.unserved.replace(unserved);
        subsystems.keep_only(&nqns).await?;
        self.set_caps(&mut subsystems).await?;
        subsystems.open(&self.all_writers()).await
    }

    async fn set_writers(
        &self,
        list: ShardVersion,
        writers: Writers,
        _: Option<LeaseList>,
    ) -> io::Result<()> {
        self.writers.borrow_mut().insert(list.shard, writers);
        self.open_to(list).await
    }

    async fn amend_writers(&self, list: ShardVersion, amendment: Amendment) -> io::Result<()> {
        amendment.apply(self.writers.borrow_mut().entry(list.shard).or_default());
        self.open_to(list).await
    }

    async fn add_writers(&self, shard: GroupId, mut new: Writers) -> io::Result<()> {
        self.writers.borrow_mut().entry(shard).or_default().extend(new.clone());
        let mut subsystems = self.subsystems.lock().await;
        // A later list may have removed some during the wait for the lock.
        new.retain(|nqn, _| self.writers.borrow()[&shard].contains_key(nqn));
        subsystems.add_writers(&new).await
    }

    async fn allocate_qos(&self, allocations: &[QosAllocation]) -> io::Result<()> {
        self.capping.borrow_mut().allocate_qos(allocations);
        self.set_caps(&mut *self.subsystems.lock().await).await
    }

    fn served(&self) -> Vec<Served> {
        self.capping.borrow().served()
    }

    async fn fence(&self, scope: Scope) -> io::Result<()> {
        while !self.subsystems.lock().await.try_fence(scope).await? {
            self.rpc.handle.sleep(FENCE_PAUSE).await;
        }
        Ok(())
    }

    async fn erase_deleted(&self) -> io::Result<()> {
        for volume in drive::volumes(&self.rpc).await? {
            let is_deleted = |drive: &Drive| {
                let is_gone =
                    |owner| drive.catalog().namespaces.iter().all(|entry| entry.owner != owner);
                drive.failure().is_none() && drive.owner(&volume).is_some_and(is_gone)
            };
            if self.drives.iter().any(is_deleted) {
                drop(std::fs::remove_file(
                    self.state_dir.join(reservations::file_name(&volume.uuid)),
                ));
                drive::erase(&self.windows, &volume).await?;
            }
        }
        Ok(())
    }

    fn admitted(&self) -> Vec<ShardVersion> {
        self.admitted
            .borrow()
            .iter()
            .map(|(&shard, &version)| ShardVersion { shard, version })
            .collect()
    }

    fn unserved(&self) -> Vec<String> {
        self.unserved.borrow().clone()
    }

    async fn health(&self) -> io::Result<Vec<DriveHealth>> {
        let _turn = self.probing.acquire().await;
        let volumes = drive::volumes(&self.rpc).await?;
        let IoStatistics { bdevs, .. } = IoStatistics::ask(&self.rpc).await?;
        let (mut all, now) = (Vec::new(), self.rpc.handle.now());
        for (index, (drive, medium)) in self.drives.iter().zip(self.media.iter()).enumerate() {
            if !drive.is_present(&volumes) {
                drive.fail("SPDK no longer has it");
            } else if let Ok(Some(warning)) = medium.warning(&self.rpc, &drive.medium_name).await {
                drive.fail(warning);
            }
            let own = || volumes.iter().filter(|volume| drive.owner(volume).is_some());
            let (mut counters, catalog) = (self.counters.borrow_mut(), drive.catalog());
            for volume in own() {
                let entry =
                    catalog.namespaces.iter().find(|it| Some(it.owner) == drive.owner(volume));
                if let Some((entry, bdev)) =
                    entry.zip(bdevs.iter().find(|bdev| bdev.name == volume.uuid))
                {
                    self.capping.borrow_mut().observe(
                        now,
                        &entry.spec,
                        &bdev.name,
                        bdev.counters(),
                    );
                }
            }
            for bdev in bdevs.iter().filter(|bdev| own().any(|volume| volume.uuid == bdev.name)) {
                counters.insert((index, bdev.name.clone()), bdev.counters());
            }
            all.push(DriveHealth {
                uuid: drive.info.uuid.clone(),
                failure: drive.failure().cloned(),
                mapped_units: own().map(|volume| volume.num_allocated_clusters).sum(),
                counters: counters
                    .iter()
                    .filter(|((of, _), _)| *of == index)
                    .map(|(_, it)| *it)
                    .sum(),
                host_free_bytes: None,
            });
        }
        Ok(all)
    }

    async fn activity(&self) -> io::Result<TargetActivity> {
        let connections = self.connections.count(&self.rpc, &self.subsystems).await?;
        let turn = self.probing.acquire().await;
        let (statistics, busy_ns) =
            (IoStatistics::ask(&self.rpc).await?, activity::busy_ns(&self.rpc).await?);
        drop(turn);
        for (spec, bdev) in self.subsystems.lock().await.volumes() {
            let drive = self.drives.iter().position(|drive| drive.info.uuid == spec.drive);
            if let Some((drive, load)) = drive.zip(statistics.load(bdev)) {
                self.loads.borrow_mut().insert((drive, bdev.into()), (spec.access.tenant(), load));
            }
        }
        let loads = self.loads.borrow().clone();
        let loads = loads.into_iter().map(|((drive, _), (tenant, load))| (tenant, drive, load));
        let drives = vec![Load::default(); self.drives.len()];
        Ok(TargetActivity { busy_ns, ..meter::summarize(drives, loads, &connections) })
    }

    async fn smart(&self, drive: usize) -> Option<Smart> {
        let page = self.media[drive].health(&self.rpc, &self.drives[drive].medium_name).await;
        page.ok()?.map(Smart::from)
    }

    /// Does nothing, since `nvmf_tgt` drains its hosts and closes its stores when it is told to
    /// end.
    async fn stop(&self) {}
}

//! What all reactors share: the subsystems, who may connect to them, and who has.

use flashweave_keys::Secret;
use flashweave_nvme::Status;
use flashweave_nvme::fabrics::{CONTROLLER_ID_LIMIT, DISCOVERY_NQN};
use flashweave_nvme::log::Event;
use flashweave_proto::limits::OPERATION;
use flashweave_proto::{
    Access, Cluster, Confinement, GroupId, KeyId, Policy, Seed, ShardVersion, TargetInfo, TenantId,
};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crate::access::{self, Amendment, Permit, Writers};
use crate::caps::Caps;
use crate::connections::{Connections, Party};
use crate::controller::{Association, Controller, Journal, Signal, Standing};
use crate::drive::Volume;
use crate::leases::{LeaseBook, LeaseList};
use crate::meter::Meters;
use crate::scheduler::{Board, Capacity, Payer};
use crate::{Drive, lock};

/// A storage node. Its lock is taken to connect and to manage, never to read or write.
pub struct Target {
    pub(crate) info: TargetInfo,
    pub(crate) drives: Vec<Arc<Drive>>,
    pub(crate) board: Arc<Board>,
    pub(crate) meters: Meters,
    pub(crate) connections: Arc<Connections>,
    /// The nodes' secret, from which the hosts' secrets are derived.
    secret: Secret,
    lanes: AtomicUsize,
    directory: Mutex<Directory>,
    controller_ended: event_listener::Event,
}

/// A volume, with the index of its drive.
pub(crate) type Namespace = (usize, Arc<Volume>);

/// What a controller is found by: its subsystem, its identifier there, and its host's identifier.
type ControllerKey = (String, u16, [u8; 16]);

fn controller_key(association: &Association, id: u16) -> ControllerKey {
    (association.subsystem_nqn.clone(), id, association.host_id)
}

#[derive(Default)]
struct Directory {
    subsystems: BTreeMap<String, Subsystem>,
    /// Rises when the subsystems, or who may use them, change.
    generation: u64,
    /// Each shard's allow-list, with its version. It is never stored: a target restarts with none.
    writers: BTreeMap<GroupId, (u64, Writers)>,
    leases: LeaseBook,
    controllers: BTreeMap<ControllerKey, Arc<Controller>>,
    last_controller_id: u16,
    /// The drives whose failure the hosts have been told of.
    failed_drives: BTreeSet<usize>,
    /// The target is stopping.
    is_closed: bool,
}

#[derive(Default)]
struct Subsystem {
    access: Access,
    /// The version of the catalog that `access` is from.
    configured: u64,
    hosts: BTreeMap<String, Permit>,
    /// The caps of the subsystem's block namespace, if it has one.
    caps: Option<Arc<Caps>>,
    namespaces: BTreeMap<u32, Namespace>,
    /// The namespaces' sizes, as the hosts were last told.
    sizes: BTreeSet<(u32, u64)>,
}

impl Directory {
    /// What a host may do in a subsystem, or `None` if it may not even connect.
    fn permit(&self, subsystem_nqn: &str, host_nqn: &str) -> Option<Permit> {
        if subsystem_nqn == DISCOVERY_NQN {
            return Some(Permit { may_write: false, seed: None });
        }
        let Subsystem { access, hosts, .. } = self.subsystems.get(subsystem_nqn)?;
        let as_writer = || {
            access::writers_permit(
                access,
                *self.writers.values().find_map(|(_, writers)| writers.get(host_nqn))?,
            )
        };
        let as_anyone = access.any_host.then_some(Permit { may_write: true, seed: None });
        hosts.get(host_nqn).copied().or_else(as_writer).or(as_anyone)
    }

    /// The next identifier that a subsystem has free, so that no tenant can take another's.
    ///
    /// A large job has more processes than there are identifiers. Only our own hosts use the files'
    /// subsystems, so there it is enough that each host's are distinct.
    fn free_id(&self, association: &Association, is_for_files: bool) -> Option<u16> {
        let (mut first, mut last) =
            (controller_key(association, 0), controller_key(association, 0));
        if !is_for_files {
            (first.2, last.2) = ([0; 16], [u8::MAX; 16]);
        }
        let mut ids =
            (self.last_controller_id + 1..CONTROLLER_ID_LIMIT).chain(1..=self.last_controller_id);
        ids.find(|&id| {
            (first.1, last.1) = (id, id);
            self.controllers.range::<ControllerKey, _>(&first..=&last).next().is_none()
        })
    }

    fn outlaws(&self) -> impl Iterator<Item = &Arc<Controller>> {
        self.controllers.values().filter(|it| {
            self.is_closed
                || self.permit(&it.subsystem_nqn, &it.host_nqn) != Some(it.standing.permit)
        })
    }
}

impl Target {
    /// A target that serves what its drives' catalogs hold. `info` gets its drives from `drives`,
    /// and `secret` is the nodes' secret.
    pub fn new(
        info: TargetInfo,
        drives: Vec<Drive>,
        secret: Secret,
        capacity: &Capacity,
    ) -> Arc<Self> {
        let board = Arc::new(Board::new(capacity));
        let info =
            TargetInfo { drives: drives.iter().map(|drive| drive.info.clone()).collect(), ..info };
        let drives = drives.into_iter().map(Arc::new).collect();
        let (meters, lanes, directory, controller_ended) = Default::default();
        let connections = Connections::new();
        let target = Self {
            info,
            drives,
            board,
            meters,
            connections,
            secret,
            lanes,
            directory,
            controller_ended,
        };
        target.publish_namespaces(0);
        Arc::new(target)
    }

    pub(crate) fn next_lane_number(&self) -> usize {
        self.lanes.fetch_add(1, Ordering::Relaxed)
    }

    /// Makes the subsystems match the drives' catalogs, and tells the hosts what has changed.
    pub(crate) fn publish_namespaces(&self, now: u64) {
        let mut subsystems = BTreeMap::<String, Subsystem>::new();
        for (index, drive) in self.drives.iter().enumerate() {
            let catalog = drive.catalog();
            for (spec, volume) in drive.namespaces() {
                if spec.subsystem_nqn.is_empty() {
                    continue;
                }
                let subsystem = subsystems.entry(spec.subsystem_nqn).or_default();
                // Take access from the newest catalog, since a drive that has failed is no longer
                // told of revoked keys.
                if subsystem.configured <= catalog.configured {
                    subsystem.hosts =
                        access::named_hosts(catalog.cluster_id(), &spec.access).collect();
                    (subsystem.access, subsystem.configured) = (spec.access, catalog.configured);
                }
                if volume.is_block {
                    volume.caps.set(
                        now,
                        spec.caps.bytes_per_second,
                        spec.caps.iops * OPERATION,
                        Policy::default().burst_ms(),
                    );
                    subsystem.caps = Some(volume.caps.clone());
                }
                subsystem.namespaces.insert(spec.nsid, (index, volume));
                subsystem.sizes.insert((spec.nsid, spec.units));
            }
        }
        let directory = &mut *lock(&self.directory);
        let (old, new) =
            (std::mem::replace(&mut directory.subsystems, subsystems), &directory.subsystems);
        let is_same = |(old, new): (&Subsystem, &Subsystem)| old.access == new.access;
        let rediscover = !old.keys().eq(new.keys()) || !old.values().zip(new.values()).all(is_same);
        directory.generation += u64::from(rediscover);
        for controller in directory.controllers.values() {
            let nqn = &controller.subsystem_nqn;
            if let Some((old, new)) = old.get(nqn).zip(new.get(nqn)) {
                let changed = old.sizes.symmetric_difference(&new.sizes);
                changed.for_each(|&(nsid, _)| {
                    controller.journal(|journal| journal.namespace_changed(nsid))
                });
            } else if controller.is_discovery() && rediscover {
                controller.journal(|journal| journal.raise(Event::DiscoveryChanged));
            }
        }
    }

    /// Writes to the journals of some controllers.
    pub(crate) fn tell(&self, is_for: impl Fn(&Controller) -> bool, news: impl Fn(&mut Journal)) {
        let directory = lock(&self.directory);
        directory.controllers.values().filter(|it| is_for(it)).for_each(|it| it.journal(&news));
    }

    /// Tells the hosts of each drive that has failed, once.
    pub(crate) fn announce_failed_drives(&self) {
        let directory = &mut *lock(&self.directory);
        for index in (0..self.drives.len()).filter(|&index| self.drives[index].has_failed()) {
            if directory.failed_drives.insert(index) {
                let is_hit =
                    |it: &Subsystem| it.namespaces.values().any(|(drive, _)| *drive == index);
                let controllers = directory.controllers.values();
                controllers
                    .filter(|it| directory.subsystems.get(&it.subsystem_nqn).is_some_and(is_hit))
                    .for_each(|it| it.journal(|journal| journal.raise(Event::ReliabilityDegraded)));
            }
        }
    }

    /// The allow-lists in force.
    pub(crate) fn admitted(&self) -> Vec<ShardVersion> {
        let directory = lock(&self.directory);
        directory
            .writers
            .iter()
            .map(|(&shard, &(version, _))| ShardVersion { shard, version })
            .collect()
    }

    pub(crate) fn set_writers(
        &self,
        list: ShardVersion,
        writers: Writers,
        leases: Option<&LeaseList>,
    ) {
        let mut directory = lock(&self.directory);
        // The answer shows `fsd` that it must send all leases. Until then writers try again to connect,
        // whereas a write that is denied would fail.
        if leases.is_some_and(|it| directory.leases.awaits_all(it)) {
            return;
        }
        directory.leases.admit(list.shard, &writers, leases);
        directory.writers.insert(list.shard, (list.version, writers));
    }

    pub(crate) fn amend_writers(&self, list: ShardVersion, amendment: &Amendment) {
        let directory = &mut *lock(&self.directory);
        if let Some((version, writers)) = directory.writers.get_mut(&list.shard) {
            *version = list.version;
            amendment.apply(writers);
            directory.leases.amend(list.shard, writers, amendment);
        }
    }

    pub(crate) fn add_writers(&self, shard: GroupId, new: Writers) {
        lock(&self.directory).writers.entry(shard).and_modify(|(_, writers)| writers.extend(new));
    }

    /// Replaces some writers' leases, and tells whether a strip that is given back has been written to
    /// further than its writer says. What was written before a restart shows only in the map.
    pub(crate) fn confine(&self, leases: &LeaseList) -> bool {
        let mut directory = lock(&self.directory);
        directory.leases.update(leases)
            || leases.untouched().any(|(tenant, nsid, mut units)| {
                let is_meant =
                    |it: &&Subsystem| it.access.admits_writers && it.access.tenant() == tenant;
                let files = directory.subsystems.values().find(is_meant);
                let volume = files.and_then(|it| it.namespaces.get(&nsid));
                volume.is_some_and(|(_, volume)| units.any(|it| volume.is_mapped(it)))
            })
    }

    pub(crate) fn confinement(&self) -> Confinement {
        lock(&self.directory).leases.confinement()
    }

    /// Disconnects the hosts that are no longer allowed, and waits until those that `is_awaited`
    /// selects have drained.
    pub(crate) async fn fence(&self, is_awaited: impl Fn(&Controller) -> bool) {
        loop {
            let ended = self.controller_ended.listen();
            let awaited = lock(&self.directory)
                .outlaws()
                .inspect(|it| it.close())
                .filter(|it| is_awaited(it))
                .count();
            if awaited == 0 {
                return;
            }
            ended.await;
        }
    }

    /// Disconnects all hosts, lets no more in, and waits until their commands have drained.
    pub(crate) async fn close(&self) {
        lock(&self.directory).is_closed = true;
        self.fence(|_| true).await;
    }

    /// Each tenant's queues.
    pub(crate) fn queue_counts(&self) -> BTreeMap<TenantId, u64> {
        let mut counts = BTreeMap::new();
        for controller in lock(&self.directory).controllers.values() {
            if let Some(payer) = &controller.standing.payer {
                *counts.entry(payer.tenant()).or_default() += controller.queue_count() as u64;
            }
        }
        counts
    }

    /// Makes a controller for a host that has connected an admin queue.
    pub(crate) fn create_controller(
        &self,
        association: Association,
        admin: Arc<Signal>,
    ) -> Result<Arc<Controller>, Status> {
        let directory = &mut *lock(&self.directory);
        // Linux's host tries again after this status, and after no other refusal.
        if directory.is_closed {
            return Err(Status::CONTROLLER_BUSY);
        }
        let Association { subsystem_nqn, host_nqn, .. } = &association;
        let subsystem = directory.subsystems.get(subsystem_nqn);
        // The status must not tell an unauthenticated host whether a tenant or a namespace of some
        // name exists.
        let refusal = if subsystem.is_some() || Cluster::may_have(subsystem_nqn) {
            Status::CONNECT_INVALID_HOST
        } else {
            Status::CONNECT_INVALID_PARAMETERS
        };
        let permit = directory.permit(subsystem_nqn, host_nqn).ok_or(refusal)?;
        let is_upkeep = permit.seed == Some(Seed::Key(KeyId::NODES));
        let payer = subsystem.map(|it| {
            let tenant = if is_upkeep { TenantId::UPKEEP } else { it.access.tenant() };
            Payer { account: self.board.account(tenant), namespace: it.caps.clone() }
        });
        let party = match subsystem.filter(|_| permit.seed.is_some()) {
            _ if is_upkeep => Party::Nodes,
            Some(it) => Party::Tenant(it.access.tenant()),
            None => Party::Guests,
        };
        let is_for_files = subsystem.is_some_and(|it| it.access.admits_writers);
        let is_block = subsystem.is_some() && !is_for_files;
        let id =
            directory.free_id(&association, is_for_files).ok_or(Status::TOO_MANY_CONNECTIONS)?;
        let mut lists = directory.writers.iter().filter(|_| is_for_files && !is_upkeep);
        let shard = lists.find(|(_, (_, writers))| writers.contains_key(host_nqn));
        let leases = shard.map(|(&shard, _)| directory.leases.holdings(shard, host_nqn));
        let key = controller_key(&association, id);
        let standing = Standing { permit, is_block, payer, party, leases };
        let controller = Arc::new(Controller::new(id, association, standing, admin));
        directory.last_controller_id = id;
        directory.controllers.insert(key, controller.clone());
        Ok(controller)
    }

    pub(crate) fn controller(&self, association: &Association, id: u16) -> Option<Arc<Controller>> {
        let directory = lock(&self.directory);
        directory
            .controllers
            .get(&controller_key(association, id))
            .filter(|it| ****it == *association)
            .cloned()
    }

    /// Records that a queue's last command has ended.
    pub(crate) fn queue_drained(&self, controller: &Controller, queue_id: u16) {
        if controller.remove_queue(queue_id) {
            lock(&self.directory).controllers.remove(&controller_key(controller, controller.id));
            self.controller_ended.notify(usize::MAX);
        }
    }

    pub(crate) fn namespaces(&self, subsystem_nqn: &str) -> BTreeMap<u32, Namespace> {
        lock(&self.directory)
            .subsystems
            .get(subsystem_nqn)
            .map(|subsystem| subsystem.namespaces.clone())
            .unwrap_or_default()
    }

    /// The secrets of which a controller's host must prove one, if there are any. For discovery, they
    /// are those that the host has in any subsystem.
    pub(crate) fn secrets(&self, controller: &Controller) -> Vec<(Seed, Secret)> {
        let mut seeds = BTreeSet::from_iter(controller.standing.permit.seed);
        if controller.is_discovery() {
            let directory = lock(&self.directory);
            seeds.extend(
                directory
                    .subsystems
                    .keys()
                    .filter_map(|nqn| directory.permit(nqn, &controller.host_nqn)?.seed),
            );
        }
        seeds
            .into_iter()
            .map(|seed| (seed, seed.secret(&self.secret).of_host(&controller.host_nqn)))
            .collect()
    }

    /// The generation of the discovery log, and the subsystems that a host may connect to with the
    /// secret that it has proven.
    pub(crate) fn discover(&self, host_nqn: &str, proven: Option<Seed>) -> (u64, Vec<String>) {
        let directory = lock(&self.directory);
        let is_open = |nqn: &&String| {
            directory.permit(nqn, host_nqn).is_some_and(|it| it.seed.is_none() || it.seed == proven)
        };
        (directory.generation, directory.subsystems.keys().filter(is_open).cloned().collect())
    }
}

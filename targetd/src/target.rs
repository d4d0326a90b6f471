//! What all reactors share: the subsystems, who may connect to them, and who has.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use event_listener::Event;
use flashweave_nvme::Status;
use flashweave_nvme::fabrics::{CONTROLLER_ID_LIMIT, DISCOVERY_NQN};
use flashweave_proto::{Access, GroupId, ShardVersion, TargetInfo, TargetReport};

use crate::controller::{Closer, Controller};
use crate::drive::Volume;
use crate::{Drive, lock};

/// A storage node. Its lock is taken to connect and to manage, never to read or write.
pub struct Target {
    pub(crate) info: TargetInfo,
    pub(crate) drives: Vec<Arc<Drive>>,
    pid: u32,
    fallbacks: Vec<String>,
    directory: Mutex<Directory>,
    controller_ended: Event,
}

/// A volume, with the index of its drive.
pub(crate) type Namespace = (usize, Arc<Volume>);

#[derive(Default)]
struct Directory {
    subsystems: BTreeMap<String, Subsystem>,
    /// Rises when the subsystems change.
    generation: u64,
    /// Each shard's allow-list, with its version. It is never stored: a target restarts with none.
    writers: BTreeMap<GroupId, (u64, BTreeSet<String>)>,
    controllers: BTreeMap<u16, Arc<Controller>>,
    last_controller_id: u16,
}

#[derive(Default)]
struct Subsystem {
    access: Access,
    namespaces: BTreeMap<u32, Namespace>,
}

impl Directory {
    /// Whether a host may write to a subsystem, or `None` if it may not even connect.
    fn permission(&self, subsystem_nqn: &str, host_nqn: &str) -> Option<bool> {
        if subsystem_nqn == DISCOVERY_NQN {
            return Some(false);
        }
        let access = &self.subsystems.get(subsystem_nqn)?.access;
        let listed = |hosts: &[String]| hosts.iter().any(|host| host == host_nqn);
        let admitted = access.admits_writers
            && self.writers.values().any(|(_, writers)| writers.contains(host_nqn));
        let may_write = access.any_host || admitted || listed(&access.hosts);
        (may_write || listed(&access.readers)).then_some(may_write)
    }

    fn outlaws(&self) -> impl Iterator<Item = &Arc<Controller>> {
        let allowed = |it: &Controller| {
            self.permission(&it.subsystem_nqn, &it.host_nqn) == Some(it.may_write)
        };
        self.controllers.values().filter(move |controller| !allowed(controller))
    }
}

impl Target {
    /// A target that serves what its drives' catalogs hold. `info` gets its drives from `drives`.
    pub fn new(
        info: TargetInfo,
        drives: Vec<Drive>,
        pid: u32,
        fallbacks: Vec<String>,
    ) -> Arc<Self> {
        let info =
            TargetInfo { drives: drives.iter().map(|drive| drive.info.clone()).collect(), ..info };
        let drives = drives.into_iter().map(Arc::new).collect();
        let target = Self {
            info,
            drives,
            pid,
            fallbacks,
            directory: Mutex::default(),
            controller_ended: Event::new(),
        };
        target.publish_namespaces();
        Arc::new(target)
    }

    pub(crate) fn report(&self) -> TargetReport {
        let working = self.drives.iter().filter(|drive| !drive.has_failed());
        let admitted = lock(&self.directory)
            .writers
            .iter()
            .map(|(&shard, &(version, _))| ShardVersion { shard, version })
            .collect();
        TargetReport {
            info: self.info.clone(),
            pid: self.pid,
            configured: working.map(|drive| drive.catalog().configured).min().unwrap_or(0),
            admitted,
            drives: self.drives.iter().map(|drive| drive.health()).collect(),
            fallbacks: self.fallbacks.clone(),
            cluster_id: self.drives.iter().find_map(|drive| drive.catalog().cluster_id),
        }
    }

    /// Makes the subsystems match the drives' catalogs.
    pub(crate) fn publish_namespaces(&self) {
        let mut subsystems = BTreeMap::<String, Subsystem>::new();
        for (index, drive) in self.drives.iter().enumerate() {
            for volume in drive.volumes() {
                let subsystem = subsystems.entry(volume.spec.subsystem_nqn.clone()).or_default();
                subsystem.access = volume.spec.access.clone();
                subsystem.namespaces.insert(volume.spec.nsid, (index, volume));
            }
        }
        let mut directory = lock(&self.directory);
        directory.subsystems = subsystems;
        directory.generation += 1;
    }

    pub(crate) fn set_writers(&self, list: ShardVersion, writers: Vec<String>) {
        lock(&self.directory)
            .writers
            .insert(list.shard, (list.version, writers.into_iter().collect()));
    }

    /// Disconnects the hosts that are no longer allowed, and waits until their commands have drained.
    pub(crate) async fn fence(&self) {
        loop {
            let ended = self.controller_ended.listen();
            if lock(&self.directory).outlaws().inspect(|controller| controller.close()).count() == 0
            {
                return;
            }
            ended.await;
        }
    }

    /// Makes a controller for a host that has connected an admin queue.
    pub(crate) fn create_controller(
        &self,
        subsystem_nqn: &str,
        host_nqn: &str,
        host_id: [u8; 16],
        admin: Arc<Closer>,
    ) -> Result<Arc<Controller>, Status> {
        let mut directory = lock(&self.directory);
        let known = directory.subsystems.contains_key(subsystem_nqn);
        let refusal =
            if known { Status::CONNECT_INVALID_HOST } else { Status::CONNECT_INVALID_PARAMETERS };
        let may_write = directory.permission(subsystem_nqn, host_nqn).ok_or(refusal)?;
        let mut ids = (directory.last_controller_id + 1..CONTROLLER_ID_LIMIT)
            .chain(1..=directory.last_controller_id);
        let id = ids
            .find(|id| !directory.controllers.contains_key(id))
            .ok_or(Status::CONTROLLER_BUSY)?;
        let controller =
            Arc::new(Controller::new(id, subsystem_nqn, host_nqn, host_id, may_write, admin));
        directory.last_controller_id = id;
        directory.controllers.insert(id, controller.clone());
        Ok(controller)
    }

    pub(crate) fn controller(&self, id: u16) -> Option<Arc<Controller>> {
        lock(&self.directory).controllers.get(&id).cloned()
    }

    /// Records that a queue's last command has ended.
    pub(crate) fn queue_drained(&self, controller: &Controller, queue_id: u16) {
        if controller.remove_queue(queue_id) {
            lock(&self.directory).controllers.remove(&controller.id);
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

    /// The generation of the discovery log, and the subsystems that this host may connect to.
    pub(crate) fn discover(&self, host_nqn: &str) -> (u64, Vec<String>) {
        let directory = lock(&self.directory);
        let allowed =
            directory.subsystems.keys().filter(|nqn| directory.permission(nqn, host_nqn).is_some());
        (directory.generation, allowed.cloned().collect())
    }
}

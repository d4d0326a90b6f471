//! The nodes of a simulated cluster: starting them, and crashing them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use flashweave_client::engine::Engine;
use flashweave_daemon::Supervisor;
use flashweave_fsd::{Config, Files, Folder, Ports};
use flashweave_keys::{Key, Role, Secret};
use flashweave_proto::{
    ClusterStatus, CreateTenant, DEFAULT_POOL, DriveInfo, GetStatus, GroupId, KeyRecord, KeyRole,
    Member, NamedPolicy, Policies, Policy, TargetInfo,
};
use flashweave_raft_meta::{Error, GroupFiles, Membership, Start, Stored};
use flashweave_reactor::{Disk, Handle};
use flashweave_rpc::Credentials;
use flashweave_targetd::{Capacity, Drive, Lane, Manager, Native, Target, serve_tcp};

use crate::file::{POWER_CUT, SimFile};
use crate::network::address;
use crate::{Machine, SimDisk, SimVolume, World};

/// The simulated cluster's name.
pub const CLUSTER: &str = "sim";
const FIRST_FSD: Machine = 1;
const FIRST_TARGET: Machine = 10;
const MAX_SHARDS: usize = 4;
/// Each metadata node has one of these numbers of threads, so that every way to run one is tried.
const THREADS: [usize; 3] = [1, 6, 2];
const NVME_PORT: u16 = 4420;
const RPC_PORT: u16 = 7420;
/// Small, so that logs are compacted, and snapshots sent, all the time.
const LOG_BYTES: u64 = 128 << 10;
/// Longer than any outage, so that every call has a definite outcome.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(200);

/// The nodes' key.
pub fn node_key() -> Key {
    static KEY: LazyLock<Key> = LazyLock::new(|| Key::of_nodes(Secret::from_bytes([1; 32])));
    KEY.clone()
}

/// Those of the nodes.
pub fn node_credentials() -> Rc<Credentials> {
    Credentials::for_simulation(CLUSTER, node_key())
}

/// The size of a cluster.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// How many metadata nodes.
    pub fsds: u8,
    /// How many targets, each with one drive.
    pub targets: u8,
    /// The size of each drive.
    pub drive_bytes: u64,
    /// Each target's budget for buffers.
    pub buffer_bytes: usize,
    /// Each target's `network_bandwidth`. Nothing else makes the simulated network the bottleneck.
    pub network_bytes_per_second: Option<u64>,
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            fsds: 3,
            targets: 3,
            drive_bytes: 128 << 20,
            buffer_bytes: 16 << 20,
            network_bytes_per_second: None,
        }
    }
}

/// The nodes, and what they store.
pub struct Cluster {
    world: Rc<World>,
    handle: Handle,
    shape: Shape,
    /// For each metadata node, the store and the two logs of the registry, and then of each shard.
    files: RefCell<Vec<[[SimFile; 3]; 1 + MAX_SHARDS]>>,
    volumes: RefCell<BTreeMap<Machine, Arc<SimVolume>>>,
    disks: RefCell<Vec<SimDisk>>,
    /// The metadata nodes whose files were ever damaged.
    damaged: RefCell<Vec<Machine>>,
    /// Of the metadata nodes' latest runs.
    supervisors: RefCell<BTreeMap<Machine, Supervisor>>,
}

impl Cluster {
    /// Starts every node, and waits until all serve.
    pub async fn start(world: &Rc<World>, handle: &Handle, shape: Shape) -> Rc<Self> {
        let files = RefCell::new((0..shape.fsds).map(|_| Default::default()).collect());
        let disks = RefCell::new((0..shape.targets).map(|_| SimDisk::new(world)).collect());
        let (world, handle, damaged) = (world.clone(), handle.clone(), RefCell::default());
        let (supervisors, volumes) = Default::default();
        let cluster =
            Rc::new(Self { world, handle, shape, files, volumes, disks, damaged, supervisors });
        cluster.restart_dead().await;
        cluster
    }

    /// The metadata nodes' machines.
    pub fn fsds(&self) -> Vec<Machine> {
        (FIRST_FSD..FIRST_FSD + self.files.borrow().len() as Machine).collect()
    }

    /// The targets' machines.
    pub fn targets(&self) -> Vec<Machine> {
        (FIRST_TARGET..FIRST_TARGET + self.disks.borrow().len() as Machine).collect()
    }

    /// All nodes' machines.
    pub fn nodes(&self) -> Vec<Machine> {
        [self.fsds(), self.targets()].concat()
    }

    /// A target's drive.
    pub fn disk(&self, target: Machine) -> SimDisk {
        self.disks.borrow()[usize::from(target - FIRST_TARGET)].clone()
    }

    /// A metadata node's disk.
    pub fn volume(&self, fsd: Machine) -> Arc<SimVolume> {
        let new = || Arc::new(SimVolume::new(self.files_of(fsd).collect()));
        self.volumes.borrow_mut().entry(fsd).or_insert_with(new).clone()
    }

    /// Starts one more target.
    pub fn add_target(self: &Rc<Self>) -> Machine {
        let node = FIRST_TARGET + self.disks.borrow().len() as Machine;
        self.disks.borrow_mut().push(SimDisk::new(&self.world));
        self.revive(node);
        node
    }

    /// Starts one more metadata node.
    pub fn add_fsd(self: &Rc<Self>) -> Machine {
        let node = FIRST_FSD + self.files.borrow().len() as Machine;
        self.files.borrow_mut().push(Default::default());
        self.revive(node);
        node
    }

    /// Kills a node, and gives it a blank drive or an empty folder.
    pub fn wipe(&self, node: Machine) {
        self.kill(node);
        match node.checked_sub(FIRST_TARGET) {
            Some(target) => {
                self.disks.borrow_mut()[usize::from(target)] = SimDisk::new(&self.world)
            }
            None => {
                self.damaged.borrow_mut().push(node);
                self.files_of(node).for_each(|file| file.erase());
            }
        }
    }

    /// Flips so many bits in a metadata node's stores, or else in its logs.
    pub fn rot_metadata(&self, fsd: Machine, in_stores: bool, bits: usize) {
        self.damaged.borrow_mut().push(fsd);
        let files =
            self.files_of(fsd).enumerate().filter(|(number, _)| in_stores == (number % 3 == 0));
        for (_, file) in files {
            (0..bits).for_each(|_| file.rot(self.world.pick(0..u64::MAX)));
        }
    }

    /// Where a metadata node listens, or where a target is managed.
    pub fn rpc_address(&self, node: Machine) -> SocketAddr {
        address(node, RPC_PORT)
    }

    /// Where the metadata nodes listen.
    pub fn metadata(&self) -> Vec<SocketAddr> {
        self.fsds().into_iter().map(|fsd| self.rpc_address(fsd)).collect()
    }

    /// An administrator's client, in the process that has this handle.
    pub fn client(&self, handle: &Handle) -> Rc<Engine> {
        self.client_with(handle, node_key().first_administrator())
    }

    /// Creates a tenant, and returns its first key once that works.
    pub async fn add_tenant(&self, engine: &Engine, name: &str, number: u8) -> Key {
        let key =
            node_key().sibling(Role::ReadWrite, number.into(), Secret::from_bytes([number; 32]));
        let record = KeyRecord {
            public_key: key.public().0.to_vec(),
            role: KeyRole::Writer.into(),
            created_ns: 0,
        };
        let create = CreateTenant { name: name.into(), id: u64::from(number).into(), key: record };
        engine.change_registry(create).await.expect("the tenant is new");
        engine.enforce(true).await.expect("the cluster is up");
        key
    }

    /// Replaces all policies, and returns once they hold.
    pub async fn apply(&self, engine: &Engine, policies: &[(&str, Policy)]) {
        let policies = policies
            .iter()
            .map(|&(tenant, policy)| NamedPolicy { tenant: tenant.into(), policy })
            .collect();
        engine.change_registry(Policies { policies }).await.expect("the policies are valid");
        engine.enforce(false).await.expect("the cluster is up");
    }

    /// The same, with any key.
    pub fn client_with(&self, handle: &Handle, key: Key) -> Rc<Engine> {
        Engine::new(
            handle,
            &Credentials::for_simulation(CLUSTER, key),
            &self.metadata(),
            CLIENT_TIMEOUT,
            Default::default(),
        )
    }

    /// The cluster's status.
    pub async fn status(&self) -> ClusterStatus {
        self.client(&self.handle).query(GetStatus {}).await.expect("the cluster has a quorum")
    }

    /// Starts the nodes that are dead, and waits until all serve.
    pub async fn restart_dead(self: &Rc<Self>) {
        loop {
            self.nodes().into_iter().for_each(|node| self.revive(node));
            let ClusterStatus { nodes, targets, .. } = self.status().await;
            let serves = |target: &&flashweave_proto::TargetStatus| {
                target
                    .report
                    .as_ref()
                    .is_some_and(|it| it.configured > 0 && it.info == target.target.info)
            };
            if targets.iter().filter(serves).count() == self.targets().len()
                && nodes.len() == self.fsds().len()
                && nodes.iter().all(|node| node.pid.is_some() && !node.joining())
            {
                return;
            }
            self.handle.sleep(Duration::from_millis(100)).await;
        }
    }

    /// Starts a node, if it is dead.
    pub fn revive(self: &Rc<Self>, node: Machine) {
        if !self.world.is_running(node) {
            let handle = self.world.boot(node);
            if node < FIRST_TARGET {
                self.start_fsd(node, &handle)
            } else {
                self.start_target(node, &handle)
            }
        }
    }

    /// Asks a metadata node to stop. When it has, it starts again.
    pub fn restart_gracefully(&self, fsd: Machine) {
        self.supervisors.borrow()[&fsd].request_stop();
    }

    /// Kills a node's process. What it wrote stays in its machine's caches.
    pub fn kill(&self, node: Machine) {
        match node {
            FIRST_TARGET.. => self.disk(node).disown(),
            _ => self.files_of(node).for_each(|file| file.disown()),
        }
        self.world.kill(node);
    }

    /// Kills a node's process, and loses any part of what it had not synced.
    pub fn cut_power(&self, node: Machine) {
        self.kill(node);
        match node {
            FIRST_TARGET.. => self.disk(node).lose_cache(),
            _ => self.files_of(node).for_each(|file| file.lose_cache(self.world.pick(0..u64::MAX))),
        }
    }

    /// Takes back [`Cluster::cut_power_at_next_sync`], if that has not happened yet.
    pub(crate) fn spare(&self, fsd: Machine) {
        self.files_of(fsd).for_each(|file| file.die_at_next_sync(false));
    }

    /// Has a metadata node lose power between a write to one of its files and that file's sync.
    pub(crate) fn cut_power_at_next_sync(&self, fsd: Machine) {
        self.files_of(fsd)
            .filter(|_| self.world.one_in(2))
            .for_each(|file| file.die_at_next_sync(true));
    }

    /// Whether a metadata node has any files of a shard.
    pub fn has_shard(&self, fsd: Machine, shard: u32) -> bool {
        let files = &self.files.borrow()[usize::from(fsd - FIRST_FSD)][shard as usize];
        files.iter().any(|file| file.allocated() > 0)
    }

    /// Copies a shard's files from one metadata node to another, both of which are dead.
    pub fn copy_shard(&self, shard: u32, from: Machine, to: Machine) {
        let files = self.files.borrow();
        let [from, to] = [from, to].map(|fsd| &files[usize::from(fsd - FIRST_FSD)][shard as usize]);
        to.iter().zip(from).for_each(|(to, from)| to.overwrite_with(from));
    }

    /// Checks the shards' invariants, in what a metadata node would recover if it crashed now.
    pub fn check_invariants(&self, fsd: Machine) {
        (1..=MAX_SHARDS).for_each(|shard| self.check_shard(fsd, shard));
    }

    fn check_shard(&self, fsd: Machine, shard: usize) {
        let files =
            self.files.borrow()[usize::from(fsd - FIRST_FSD)][shard].each_ref().map(SimFile::copy);
        files.iter().for_each(SimFile::disown);
        let own = Member { node: fsd.into(), ..Member::default() };
        let membership = Membership {
            cluster: CLUSTER.into(),
            group: GroupId::shard(shard as u32),
            own,
            listed: Vec::new(),
        };
        let checked = Stored::open(
            membership,
            group_files(&files, &Arc::new(SimVolume::new(Vec::new()))),
            Start::Resume,
            0,
        );
        match checked {
            Ok(stored) => stored
                .view()
                .and_then(|view| view.check_invariants())
                .expect("the shard's invariants hold"),
            // It is about to join.
            Err(Error::Blank) => {}
            Err(error) => {
                assert!(self.may_be_damaged(fsd) && error.is_damage(), "fsd{fsd}: {error}")
            }
        }
    }

    /// A node that is cut off while it sets up a new replica finds that damaged, and starts again.
    fn may_be_damaged(&self, fsd: Machine) -> bool {
        self.damaged.borrow().contains(&fsd)
    }

    fn files_of(&self, fsd: Machine) -> impl Iterator<Item = SimFile> + use<> {
        self.files.borrow()[usize::from(fsd - FIRST_FSD)].clone().into_iter().flatten()
    }

    /// A metadata node's configuration and files.
    pub fn fsd(&self, node: Machine) -> (Config, Files) {
        let member = |id: &Machine| {
            format!(
                "[[node]]\nid = {id}\nname = 'fsd{id}'\naddress = '{}'\n",
                self.rpc_address(*id)
            )
        };
        let members: String = self.fsds().iter().map(member).collect();
        let (copies, join) = (self.shape.targets.min(2), node >= FIRST_FSD + self.shape.fsds);
        let threads = THREADS[usize::from(node) % THREADS.len()];
        let config = format!(
            "cluster = '{CLUSTER}'\nname = 'fsd{node}'\ndata_dir = ''\ndefault_copies = {copies}\nlog_size = {LOG_BYTES}\njoin = {join}\nthreads = {threads}\n{members}"
        );
        let (volume, own) =
            (self.volume(node), &self.files.borrow()[usize::from(node - FIRST_FSD)]);
        let files = Files::new(volume.clone(), SimFolder { files: own.clone(), volume });
        (toml::from_str(&config).expect("valid"), files)
    }

    fn start_fsd(self: &Rc<Self>, node: Machine, handle: &Handle) {
        let (config, files) = self.fsd(node);
        let listener = handle.listen(self.rpc_address(node)).expect("listening cannot fail");
        let (ports, supervisor) =
            (Ports { calls: listener, metrics: None }, Supervisor::simulated(node.into()));
        self.supervisors.borrow_mut().insert(node, supervisor.clone());
        let serving = flashweave_fsd::serve(
            handle.clone(),
            config,
            node_credentials(),
            files,
            ports,
            supervisor,
        );
        let cluster = self.clone();
        handle.detach(async move {
            let Err(error) = serving.await else {
                return cluster.world.clone().after(Duration::ZERO, move || {
                    cluster.kill(node);
                    cluster.revive(node);
                });
            };
            let (is_damage, error) =
                (error.is_damage() && cluster.may_be_damaged(node), format!("{error:?}"));
            assert!(
                is_damage || error.contains(POWER_CUT) || error.contains("PreviousIo"),
                "fsd{node} stopped: {error}"
            );
            cluster.world.clone().after(Duration::ZERO, move || {
                cluster.cut_power(node);
                // As the daemon does.
                if is_damage {
                    cluster.revive(node);
                }
            });
        });
    }

    fn start_target(&self, node: Machine, handle: &Handle) {
        let (own, shape, metadata) = (handle.clone(), self.shape, self.metadata());
        let disk: Rc<dyn Disk> = Rc::new(self.disk(node));
        handle.detach(async move {
            let info =
                DriveInfo { name: "d0".into(), pool: DEFAULT_POOL.into(), ..DriveInfo::default() };
            let drive = match Drive::open(
                own.clone(),
                disk.clone(),
                shape.drive_bytes,
                CLUSTER.into(),
                info,
            )
            .await
            {
                Err(error) if error.to_string().contains("simulated") => return,
                opened => opened.expect("a drive recovers"),
            };
            let [nvme, rpc] = [NVME_PORT, RPC_PORT].map(|port| address(node, port));
            let name = format!("t{node}");
            let info = TargetInfo {
                failure_domain: name.clone(),
                name,
                nvme_address: nvme.to_string(),
                manage_address: rpc.to_string(),
                ..TargetInfo::default()
            };
            let capacity =
                Capacity { drives: vec![3 << 30], network: shape.network_bytes_per_second };
            let lane = Lane::new(
                &own,
                &Target::new(info, vec![drive], node_key().secret().clone(), &capacity),
                [disk],
                shape.buffer_bytes,
            );
            let [nvme, rpc] =
                [nvme, rpc].map(|address| own.listen(address).expect("listening cannot fail"));
            let manager = Rc::new(Manager::new(
                Native::new(lane.clone()),
                Supervisor::simulated(node.into()),
                Vec::new(),
            ));
            own.detach(manager.serve(rpc, node_credentials(), metadata));
            while let Ok(socket) = nvme.accept().await {
                own.detach(serve_tcp(lane.clone(), socket));
            }
        });
    }
}

/// A metadata node's folder.
struct SimFolder {
    files: [[SimFile; 3]; 1 + MAX_SHARDS],
    volume: Arc<SimVolume>,
}

impl Folder for SimFolder {
    fn open(&self, group: GroupId) -> Result<GroupFiles, flashweave_fsd::Error> {
        Ok(group_files(&self.files[group.number() as usize], &self.volume))
    }

    fn has(&self, group: GroupId) -> bool {
        let files = self.files.get(group.number() as usize);
        files.is_some_and(|files| files.iter().any(|file| file.allocated() > 0))
    }

    fn remove(&self, group: GroupId) {
        self.files[group.number() as usize].iter().for_each(SimFile::erase);
    }
}

fn group_files(files: &[SimFile; 3], volume: &Arc<SimVolume>) -> GroupFiles {
    let [store, first, second] = files.each_ref().map(|file| file.open(volume.clone()));
    GroupFiles { store, logs: [first, second], sums: None }
}

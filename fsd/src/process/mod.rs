//! What the parts of one node share.
//!
//! A node runs on several threads. [`Shared`] is all that they have in common, and each has a
//! [`Process`] with handles of its own. What one part tells the others, it publishes as plain
//! values: the registry its map, through [`registry_reader::RegistryReader`]; each replica its
//! state, in [`replicas::Replicas`]; and each shard a summary of its records, which
//! [`shards::LocalShards`] adds up.

pub(crate) mod registry_reader;
pub(crate) mod replicas;
pub(crate) mod requests;
pub(crate) mod shards;
pub(crate) mod summaries;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use flashweave_daemon::Supervisor;
use flashweave_raft_meta::Group;
use flashweave_reactor::Handle;
use flashweave_rpc::{Credentials, Quorum};

use crate::config::Config;
use crate::peers::Peers;
use crate::process::registry_reader::{Publications, RegistryReader};
use crate::process::replicas::Replicas;
use crate::process::requests::{Meters, Requests};
use crate::process::shards::LocalShards;
use crate::process::summaries::Summaries;
use crate::storage::disk::Disk;
use crate::storage::folder::Files;

/// How long a call to another group's leader may take. It may itself wait for a target.
const QUORUM_TIMEOUT: Duration = Duration::from_secs(6);

/// What exists once in a node. A clone can be sent to another thread.
#[derive(Clone)]
pub(crate) struct Shared {
    config: Config,
    supervisor: Supervisor,
    disk: Disk,
    registry: Arc<Publications>,
    replicas: Arc<Replicas>,
    summaries: Arc<Summaries>,
    meters: Arc<Meters>,
}

impl Shared {
    pub(crate) fn new(
        handle: &Handle,
        config: Config,
        files: &Files,
        supervisor: &Supervisor,
    ) -> Self {
        Self {
            config,
            supervisor: supervisor.clone(),
            disk: Disk::new(files.volume.clone()),
            registry: Arc::default(),
            replicas: Arc::default(),
            summaries: Arc::default(),
            meters: Arc::new(Meters::new(handle.now())),
        }
    }
}

/// One thread's handles. Each part keeps only those that it uses.
#[derive(Clone)]
pub(crate) struct Process {
    pub(crate) handle: Handle,
    pub(crate) config: Rc<Config>,
    pub(crate) supervisor: Supervisor,
    pub(crate) peers: Rc<Peers>,
    /// For calls to other groups, whose leaders may be other nodes.
    pub(crate) quorum: Rc<Quorum>,
    pub(crate) requests: Rc<Requests>,
    pub(crate) disk: Rc<Disk>,
    pub(crate) registry: Rc<RegistryReader>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) summaries: Arc<Summaries>,
    pub(crate) shards: Rc<LocalShards>,
}

impl Process {
    pub(crate) fn new(handle: &Handle, shared: Shared, credentials: &Rc<Credentials>) -> Self {
        let Shared { config, supervisor, disk, registry, replicas, summaries, meters } = shared;
        let addresses =
            Vec::from_iter(config.nodes.iter().map(|node| match node.name == config.name {
                true => config.own_address().into(),
                false => node.address.clone(),
            }));
        let quorum = Rc::new(Quorum::new(handle, credentials, &addresses, QUORUM_TIMEOUT));
        let peers = Rc::new(Peers::new(handle, credentials));
        let registry = Rc::new(RegistryReader::new(registry, credentials.key()));
        let shards = LocalShards::new(&config, &peers, &quorum, &registry, &replicas, &summaries);
        Self {
            handle: handle.clone(),
            config: Rc::new(config),
            supervisor,
            peers,
            quorum,
            requests: Rc::new(Requests::new(handle, &replicas, meters)),
            disk: Rc::new(disk),
            registry,
            replicas,
            summaries,
            shards: Rc::new(shards),
        }
    }

    /// The same handles for the parts of one shard, which count its records as they are.
    pub(crate) fn for_shard(&self, shard: &Rc<Group>) -> Self {
        Self { shards: Rc::new(self.shards.seen_from(shard)), ..self.clone() }
    }
}

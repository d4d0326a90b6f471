//! `fsd`'s configuration file. `docs/reference/configuration.md` describes each key.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use flashweave_config::{
    Endpoint, Error, Invalid, ListenAddress, Name, Size, Version, relative_to,
};
use flashweave_keys::Key;
use flashweave_metrics::TokenFile;
use flashweave_proto::limits::{MAX_MEMBERS, MAX_SHARDS};
use flashweave_proto::{GetMembers, GroupId, Layout};
use flashweave_raft_meta::Membership;
use flashweave_reactor::{Reactor, Spin};
use flashweave_rpc::Credentials;
use futures_util::future::join_all;
use serde::Deserialize;

use crate::peers::Peers;
use crate::sizing::{Host, MAX_THREADS};

/// One metadata node.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The file's format.
    #[serde(default)]
    pub version: Version,
    /// The cluster that it belongs to.
    pub cluster: Name,
    /// Which of the nodes it is.
    pub name: Name,
    /// Where it keeps its logs and stores.
    pub data_dir: PathBuf,
    /// The file with the nodes' key.
    #[serde(default = "default_key_file")]
    pub key_file: PathBuf,
    /// The copies in the root directory's layout, when the cluster is founded.
    #[serde(default = "default_copies")]
    pub default_copies: u32,
    /// A writer's first copy goes to a target with the writer's own address, while that has room.
    #[serde(default)]
    pub prefer_local: bool,
    /// A Raft log is compacted when it has grown by this much.
    #[serde(default = "default_log_size")]
    pub log_size: Size,
    /// The most threads that it serves on.
    threads: Option<usize>,
    /// The memory for the caches of all its shards' stores.
    cache_size: Option<Size>,
    /// How many shards the cluster gets when it is founded.
    shards: Option<u32>,
    /// What the three settings above go by where they are left out.
    #[serde(skip)]
    host: Host,
    /// Where Prometheus scrapes it.
    pub metrics: Option<ListenAddress>,
    metrics_token_file: Option<PathBuf>,
    /// What a scrape must show.
    #[serde(skip)]
    pub(crate) metrics_token: TokenFile,
    /// A file that holds the process id, and is locked while the process lives.
    pub pid_file: Option<PathBuf>,
    /// It is being added to a cluster that runs, and so never founds one.
    #[serde(default)]
    pub join: bool,
    /// The metadata nodes, this one too. The founders all have the same list.
    #[serde(rename = "node")]
    pub nodes: Vec<Member>,
    /// What this node's own host name stood for when the file was read.
    #[serde(skip)]
    looked_up: Option<SocketAddr>,
}

/// One of the metadata nodes.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Member {
    /// Its number, which never changes.
    pub id: u64,
    /// Its name.
    pub name: Name,
    /// Where it listens.
    pub address: Endpoint,
}

impl Config {
    /// Reads and checks a file. Relative paths in it start from its folder.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let mut config: Self = flashweave_config::load(path)?;
        let checked = config.check().and_then(|()| config.settle_own_address());
        checked.map_err(|reason| Error::invalid(path, reason))?;
        let machine = config.own_address().ip();
        let is_here = |it: SocketAddr| it.ip() == machine || it.ip().is_loopback();
        let others = config.nodes.iter().filter(|it| it.name != config.name);
        config.host =
            Host::measure(others.filter(|it| it.address.ip().is_some_and(is_here)).count());
        if config.metrics.is_some() {
            let named = config.metrics_token_file.as_ref().map(|it| relative_to(path, it));
            config.metrics_token = TokenFile::find(named, path)?;
        }
        config
            .pid_file
            .iter_mut()
            .chain([&mut config.data_dir, &mut config.key_file])
            .for_each(|named| *named = relative_to(path, named));
        Ok(config)
    }

    /// Asks the other listed nodes, and names the one that leads a quorum, if any does. It blocks.
    pub fn find_other_leader(&self, key: &Key) -> Result<Option<String>, crate::error::Error> {
        let reactor = Reactor::new(Spin::NEVER).map_err(crate::error::Error::Reactor)?;
        let peers = Peers::new(reactor.handle(), &Credentials::new(&self.cluster, key.clone()));
        let others = Vec::from_iter(self.nodes.iter().filter(|it| it.name != self.name).cloned());
        Ok(reactor.block_on(async move {
            let asks = others.iter().map(async |node| {
                let address = node.address.to_string();
                let members = peers.ask(&address, GroupId::REGISTRY, GetMembers {}).await;
                members.is_ok().then(|| node.name.to_string())
            });
            join_all(asks).await.into_iter().flatten().next()
        }))
    }

    /// This node, in a configuration that has been checked.
    pub(crate) fn own(&self) -> &Member {
        self.nodes.iter().find(|node| node.name == self.name).expect("the node is in its own list")
    }

    pub(crate) fn threads(&self) -> usize {
        self.threads.unwrap_or(self.host.threads()).min(MAX_THREADS)
    }

    pub(crate) fn cache_bytes(&self) -> u64 {
        self.cache_size.map_or(self.host.cache_bytes(), |it| it.0)
    }

    /// The shards of a new cluster, if each is on so many of the listed nodes.
    pub(crate) fn first_shards(&self, replicas: usize) -> u32 {
        self.shards.unwrap_or(self.host.shards(self.nodes.len(), replicas))
    }

    /// Where it listens.
    pub(crate) fn own_address(&self) -> SocketAddr {
        self.looked_up.or(self.own().address.ip()).expect("its name is looked up as it is loaded")
    }

    /// The members that a group starts with. This node is listed by its IP address, since the
    /// others learn the address from it, and every release can read one.
    pub(crate) fn membership(&self, group: GroupId) -> Membership {
        let founder = |node: &Member| flashweave_proto::Member {
            node: node.id,
            name: node.name.to_string(),
            address: match node.name == self.name {
                true => self.own_address().to_string(),
                false => node.address.to_string(),
            },
            raft_id: node.id,
            votes: true,
        };
        let (own, listed) = (founder(self.own()), self.nodes.iter().map(founder).collect());
        Membership { cluster: self.cluster.to_string(), group, own, listed }
    }

    fn settle_own_address(&mut self) -> Result<(), Invalid> {
        let own = &self.own().address;
        let address = own.look_up().map_err(|error| {
            Invalid(format!("this node cannot listen on {own}, which does not resolve: {error}"))
        })?;
        if self.metrics.is_some_and(|it| it.clashes_with(address)) {
            return Err(Invalid("metrics and this node's address need different ports".into()));
        }
        self.looked_up = Some(address);
        Ok(())
    }

    fn check(&self) -> Result<(), Invalid> {
        let count = self.nodes.len();
        let distinct = |key: fn(&Member) -> String| {
            self.nodes.iter().map(key).collect::<BTreeSet<_>>().len() == count
        };
        let fault = if count > MAX_MEMBERS {
            format!("there can be at most {MAX_MEMBERS} [[node]] tables, not {count}")
        } else if !distinct(|node| node.id.to_string())
            || !distinct(|node| node.name.to_string())
            || !distinct(|node| node.address.to_string())
        {
            "each [[node]] needs an id, a name and an address of its own".to_owned()
        } else if self.nodes.iter().any(|node| node.id == 0) {
            "a node's id is at least 1".to_owned()
        } else if self.nodes.iter().all(|node| node.name != self.name) {
            format!("name is {}, but no [[node]] has that name", self.name)
        } else if let Err(failure) = Layout::standard(self.default_copies).check() {
            format!("default_copies: {failure}")
        } else if !(Size(64 << 10)..=Size(1 << 30)).contains(&self.log_size) {
            "log_size must be from 64KiB to 1GiB".to_owned()
        } else if self.threads == Some(0) {
            "threads must be at least 1; leave it out to go by the host's cores".to_owned()
        } else if self.shards.is_some_and(|it| !(1..=MAX_SHARDS).contains(&it)) {
            format!("shards must be from 1 to {MAX_SHARDS}")
        } else {
            return Ok(());
        };
        Err(Invalid(fault))
    }
}

fn default_key_file() -> PathBuf {
    "node.key".into()
}

fn default_copies() -> u32 {
    2
}

fn default_log_size() -> Size {
    Size(8 << 20)
}

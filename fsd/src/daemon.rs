//! Starting a node.

use std::cell::OnceCell;
use std::fs::{self, File, TryLockError};
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use flashweave_keys::{Key, PublicKey};
use flashweave_proto::{Code, Failure, GroupId, Origin, Reply, Request};
use flashweave_raft_meta::GroupFiles;
use flashweave_reactor::{Handle, Listener, Reactor, Spin, outwait_predecessor};
use flashweave_rpc::{Credentials, Quorum, Service};
use futures_channel::oneshot;
use futures_lite::future;

use crate::callers::Caller;
use crate::node::{Node, Observers};
use crate::peers::Peers;
use crate::replica::{Replica, starting};
use crate::watch::CALL_TIMEOUT;
use crate::{Config, duties};

pub(crate) const GROUP_NAMES: [&str; 2] = ["registry", "shard"];
/// A replica that is damaged this often in one process has a fault that a fresh copy does not cure.
const RESTARTS: usize = 8;

/// Why a node does not run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Its folder cannot be used.
    #[error("cannot use {}: {reason}", .path.display())]
    Folder {
        /// The folder.
        path: PathBuf,
        /// What the system said.
        reason: io::Error,
    },
    /// Its port is not to be had.
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    /// It has no event loop.
    #[error("cannot start a reactor: {0}")]
    Reactor(io::Error),
    /// One of its replicas cannot go on.
    #[error("{0}{advice}", advice = if .0.is_damage() { ". See `flashweave meta restore --help`" } else { "" })]
    Replica(flashweave_raft_meta::Error),
    /// A backup cannot be used.
    #[error("{0}")]
    Backup(String),
}

impl From<flashweave_raft_meta::Error> for Error {
    fn from(error: flashweave_raft_meta::Error) -> Self {
        Self::Replica(error)
    }
}

impl Error {
    /// Whether the node should start again, and fetch a fresh replica from the others.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Replica(error) if error.is_damage())
    }
}

/// What a node stores.
#[derive(Clone)]
pub struct Files {
    /// Its replica of the registry.
    pub registry: GroupFiles,
    /// Its replica of the shard.
    pub shard: GroupFiles,
}

/// Runs a node until it cannot go on. It is stopped by being killed, which is always safe.
pub fn run(config: Config, key: &Key) -> Result<std::convert::Infallible, Error> {
    let (_lock, files) = open_folder(&config.data_dir)?;
    for _ in 0..RESTARTS {
        let Err(error) = run_once(config.clone(), key, files.clone());
        // Nothing of the last run may still write to the files.
        let stores = [&files.registry, &files.shard].map(|it| it.logs.iter().chain([&it.store]));
        let is_let_go =
            || stores.clone().into_iter().flatten().all(|it| Arc::strong_count(it) == 1);
        if !error.is_damage()
            || config.nodes.len() == 1
            || outwait_predecessor(|| is_let_go().then_some(()).ok_or(()), |()| true).is_err()
        {
            return Err(error);
        }
        tracing::error!("starting again, since a replica is damaged");
    }
    run_once(config, key, files)
}

fn run_once(config: Config, key: &Key, files: Files) -> Result<std::convert::Infallible, Error> {
    let reactor = Reactor::new(Spin::NEVER).map_err(Error::Reactor)?;
    if let Some(reason) = reactor.fallback_reason() {
        tracing::warn!("io_uring is not available ({reason}): using epoll");
    }
    let address = config.own().address.0;
    let listener = outwait_predecessor(
        || reactor.handle().listen(address),
        |error| error.kind() == io::ErrorKind::AddrInUse,
    );
    let listener = listener.map_err(|error| Error::Listen(address, error))?;
    tracing::info!("metadata node {} listens on {address}", config.name);
    let credentials = Credentials::new(&config.cluster, key.clone());
    Err(reactor.block_on(serve(
        reactor.handle().clone(),
        config,
        credentials,
        files,
        listener,
        std::process::id(),
    )))
}

/// Recovers a node from its files, and serves until it cannot go on. `pid` is for its status.
pub async fn serve(
    handle: Handle,
    config: Config,
    credentials: Rc<Credentials>,
    files: Files,
    listener: Box<dyn Listener>,
    pid: u32,
) -> Error {
    let addresses: Vec<_> = config.nodes.iter().map(|node| node.address.0).collect();
    let quorum = Rc::new(Quorum::new(&handle, &credentials, &addresses, 3 * CALL_TIMEOUT));
    let peers = Rc::new(Peers::new(&handle, &credentials));
    let [registry, shard] = [GroupId::REGISTRY, GroupId::ROOT_SHARD]
        .map(|group| Replica::new(&handle, &config, group, &peers, &quorum));
    let front = Rc::new(Front {
        registry,
        shard,
        node: OnceCell::new(),
        own_key: credentials.cluster_key(),
    });
    let _server =
        handle.spawn(flashweave_rpc::serve(handle.clone(), listener, credentials, front.clone()));

    // Each group runs as soon as it can. Another node may need its vote before this one can join the other.
    let observers = Observers::default();
    let run = async |replica: &Replica, files, opened: oneshot::Sender<_>| {
        let group = replica.open(files).await?;
        if group.id() == GroupId::ROOT_SHARD {
            observers.attach(&handle, &group);
        }
        drop(opened.send(group.clone()));
        let joining = async {
            replica.join().await;
            future::pending().await
        };
        Err(future::or(handle.spawn(group.run()), joining).await)
    };
    let ((registry_sender, registry), (shard_sender, shard)) =
        (oneshot::channel(), oneshot::channel());
    let groups = future::or(
        run(&front.registry, files.registry, registry_sender),
        run(&front.shard, files.shard, shard_sender),
    );
    let duties = async {
        if let (Ok(registry), Ok(shard)) = (registry.await, shard.await) {
            let node =
                Node::new(&handle, config, [registry, shard], peers, quorum, &observers, pid);
            let node = front.node.get_or_init(|| Rc::new(node));
            let of_registry = handle.spawn(duties::of_registry(node.clone()));
            future::zip(of_registry, handle.spawn(duties::of_shard(node.clone()))).await;
        }
        future::pending().await
    };
    let Err(error): Result<std::convert::Infallible, _> = future::or(groups, duties).await;
    Error::Replica(error)
}

/// What answers calls: the replicas at first, and the node once both of them run.
struct Front {
    registry: Replica,
    shard: Replica,
    node: OnceCell<Rc<Node>>,
    own_key: PublicKey,
}

impl Front {
    fn node(&self) -> Result<&Rc<Node>, Failure> {
        self.node.get().ok_or_else(starting)
    }
}

impl Service for Front {
    async fn admit(&self, key: PublicKey) -> Result<(), Failure> {
        if key == self.own_key { Ok(()) } else { self.node()?.identify(key).await.map(drop) }
    }

    async fn doubt(&self, key: PublicKey) {
        match self.node.get().filter(|_| key != self.own_key) {
            Some(node) => node.registry.wait_until(|| node.caller(key).is_none()).await,
            None => future::pending().await,
        }
    }

    async fn answer(&self, key: PublicKey, request: Request) -> Result<Reply, Failure> {
        // A call that races its key's revocation goes to another node, and hears of it there.
        let caller = if key == self.own_key {
            Caller::NODE
        } else {
            self.node()?.caller(key).ok_or(Code::NotLeader)?
        };
        let mut call = request.call.ok_or_else(crate::service::unknown_call)?;
        caller.confine(&mut call)?;
        let origin = request.origin.map(|origin| Origin { owner: Some(caller.owner), ..origin });
        let replica = match request.group {
            GroupId::REGISTRY => &self.registry,
            GroupId::ROOT_SHARD => &self.shard,
            other => {
                return Err(Failure::new(Code::NotFound, format!("there is no group {other}")));
            }
        };
        match replica.answer(call).await {
            Ok(reply) => reply,
            Err(call) => self.node()?.answer(request.group, caller, origin, call).await,
        }
    }
}

/// Whether a node has stored its replicas in this folder.
pub fn has_state(data_dir: &Path) -> bool {
    GROUP_NAMES.iter().all(|name| GroupFiles::exist(data_dir, name))
}

/// Locks a node's folder, and opens its files.
pub(crate) fn open_folder(folder: &Path) -> Result<(File, Files), Error> {
    try_open_folder(folder).map_err(|reason| Error::Folder { path: folder.to_owned(), reason })
}

fn try_open_folder(folder: &Path) -> io::Result<(File, Files)> {
    fs::create_dir_all(folder)?;
    File::open(folder.parent().unwrap_or(folder))?.sync_all()?;
    let lock = File::open(folder)?;
    outwait_predecessor(|| lock.try_lock(), |error| matches!(error, TryLockError::WouldBlock))
        .map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("it is in use by another fsd"),
            TryLockError::Error(error) => error,
        })?;
    let [registry, shard] = GROUP_NAMES.map(|name| GroupFiles::open(folder, name));
    Ok((lock, Files { registry: registry?, shard: shard? }))
}

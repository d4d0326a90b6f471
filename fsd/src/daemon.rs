//! Starting a node.

use std::fs::{self, File, TryLockError};
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use flashweave_raft_meta::GroupFiles;
use flashweave_reactor::{Handle, Listener, Reactor, Spin, outwait_predecessor};
use futures_lite::future;

use crate::node::Node;
use crate::{Config, duties};

const GROUP_NAMES: [&str; 2] = ["registry", "shard"];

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
    #[error(transparent)]
    Replica(#[from] flashweave_raft_meta::Error),
}

/// What a node stores.
pub struct Files {
    /// Its replica of the registry.
    pub registry: GroupFiles,
    /// Its replica of the shard.
    pub shard: GroupFiles,
}

/// Runs a node until it cannot go on. It is stopped by being killed, which is always safe.
pub fn run(config: Config) -> Result<std::convert::Infallible, Error> {
    let folder = &config.data_dir;
    let (_lock, files) =
        open_folder(folder).map_err(|reason| Error::Folder { path: folder.clone(), reason })?;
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
    Err(reactor.block_on(serve(
        reactor.handle().clone(),
        config,
        files,
        listener,
        std::process::id(),
    )))
}

/// Recovers a node from its files, and serves until it cannot go on. `pid` is for its status.
pub async fn serve(
    handle: Handle,
    config: Config,
    files: Files,
    listener: Box<dyn Listener>,
    pid: u32,
) -> Error {
    let node = match Node::open(&handle, config, files.registry, files.shard, pid) {
        Ok(node) => Rc::new(node),
        Err(error) => return error.into(),
    };
    let (cluster, answerer) = (node.config.cluster.to_string(), node.clone());
    let _tasks = [
        handle.spawn(flashweave_rpc::serve(
            handle.clone(),
            listener,
            cluster,
            async move |request| answerer.answer(request).await,
        )),
        handle.spawn(duties::of_registry(node.clone())),
        handle.spawn(duties::of_shard(node.clone())),
    ];
    future::or(handle.spawn(node.registry.clone().run()), handle.spawn(node.shard.clone().run()))
        .await
        .into()
}

/// Whether a node has stored its replicas in this folder.
pub fn has_state(data_dir: &Path) -> bool {
    GROUP_NAMES.iter().all(|name| GroupFiles::exist(data_dir, name))
}

fn open_folder(folder: &Path) -> io::Result<(File, Files)> {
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

//! The client as asynchronous code on one reactor: its metadata side and its data side, put together.
//!
//! [`Client`](crate::Client) and [`Vfs`](crate::vfs::Vfs) run an [`Engine`] on a thread, and the simulator
//! runs it on virtual time. The engine builds the parts, starts their upkeep, closes them in order, and
//! passes calls on. It speaks in the wire's own types, and is not a stable interface.

mod thread;
mod upkeep;

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use flashweave_config::Endpoint;
use flashweave_keys::Key;
use flashweave_proto::{
    ClusterMap, Create, FilesInUse, FilesetWork, GroupId, Inode, Location, Rename, Rpc, Scrub,
};
use flashweave_reactor::Handle;
use flashweave_rpc::{Credentials, Quorum};
use flashweave_segment::{Traffic, Transports};
use futures_lite::future::zip;

pub(crate) use self::thread::start_on_thread;
use self::upkeep::Upkeep;
pub use crate::data::OpenFile;
pub use crate::data::bulk::migrate::Migration;
pub use crate::data::bulk::restore::{Restored, Scope};
pub use crate::data::read_ahead::{ReadAhead, Window};
use crate::data::{DataPath, bulk};
use crate::listing::Listing;
use crate::meta::registry::{self, InForce};
use crate::meta::{Chores, MetaClient, Meters, Result, tree};

/// How long closing waits for the cluster. Whatever is not given back by then expires by itself.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

/// One client.
pub struct Engine {
    meta: Rc<MetaClient>,
    data: Rc<DataPath>,
    meters: Rc<Meters>,
    chores: Rc<Chores>,
    upkeep: Upkeep,
}

impl Engine {
    /// A client of the cluster whose metadata nodes are at these addresses.
    pub fn new(
        handle: &Handle,
        credentials: &Rc<Credentials>,
        metadata: &[impl Clone + Into<Endpoint>],
        timeout: Duration,
        transports: Transports,
    ) -> Rc<Self> {
        let meta = MetaClient::new(Quorum::new(handle, credentials, metadata, timeout));
        let (meters, chores) = (Meters::new(&meta), Chores::new(handle));
        let data = DataPath::new(&meta, &meters, &chores, transports);
        Rc::new(Self { upkeep: Upkeep::start(&data), meta, data, meters, chores })
    }

    /// Gives back the client's segments, writers and sessions. Its files must have been dropped.
    pub async fn close(&self) {
        self.upkeep.stop();
        self.data.committer().release_all();
        let farewell = async {
            zip(self.data.pins().close(), self.chores.all_finished()).await;
            self.meta.close_sessions().await;
        };
        zip(self.handle().timeout(CLOSE_TIMEOUT, farewell), self.meters.report_last()).await;
        if let Some(cache) = self.data.reader().disk_cache() {
            cache.settle().await;
        }
    }

    pub(crate) fn meta(&self) -> &Rc<MetaClient> {
        &self.meta
    }

    pub(crate) fn data(&self) -> &Rc<DataPath> {
        &self.data
    }

    pub(crate) fn meters(&self) -> &Rc<Meters> {
        &self.meters
    }

    /// The reactor that the client runs on.
    pub fn handle(&self) -> &Handle {
        self.meta.handle()
    }

    /// The key that the client uses now.
    pub fn key(&self) -> Key {
        self.meta.quorum().credentials().key()
    }

    /// What the client has moved to and from the targets.
    pub fn traffic(&self) -> Traffic {
        self.data.reader().traffic()
    }

    /// Asks the shard that has what the query names. A query that names nothing goes to the first shard.
    pub fn query<R: Rpc>(&self, query: R) -> impl Future<Output = Result<R::Reply>> {
        self.meta.query(query)
    }

    /// Sends a call to one group. The call must be safe to repeat.
    pub fn call<R: Rpc>(&self, group: GroupId, call: R) -> impl Future<Output = Result<R::Reply>> {
        self.meta.call(group, call)
    }

    /// Makes a change, once, in the shard that has what it names.
    pub fn change<R: Rpc>(&self, change: R) -> impl Future<Output = Result<R::Reply>> {
        self.meta.change(change)
    }

    /// Makes a change, once, in the given shard.
    pub fn change_in<R: Rpc>(
        &self,
        shard: GroupId,
        change: R,
    ) -> impl Future<Output = Result<R::Reply>> {
        self.meta.change_in(shard, change)
    }

    /// Makes a change, once, in the registry.
    pub fn change_registry<R: Rpc>(&self, change: R) -> impl Future<Output = Result<R::Reply>> {
        self.meta.change_registry(change)
    }

    /// The inode that a path leads to.
    pub fn inode(&self, at: Location, follow: bool) -> impl Future<Output = Result<Inode>> {
        self.meta.inode(at, follow)
    }

    /// The registry, as of this call or later.
    pub fn fresh_map(&self) -> impl Future<Output = Result<Rc<ClusterMap>>> {
        self.meta.maps().fresh()
    }

    /// Removes a directory and all below it.
    pub async fn remove_tree(&self, at: Location) -> Result<()> {
        tree::remove(&self.meta, at).await
    }

    /// What any client of this tenant has open for writing, or has locked.
    pub async fn files_in_use(&self) -> Result<FilesInUse> {
        registry::files_in_use(&self.meta).await
    }

    /// Moves one of a shard's replicas to another node, and returns when it has moved.
    pub async fn move_replica(&self, request: flashweave_proto::MoveReplica) -> Result<()> {
        registry::move_replica(&self.meta, request).await
    }

    /// Returns when every shard is on just the nodes that it is placed on.
    pub async fn await_placement(&self) -> Result<()> {
        let shards = Vec::from_iter(self.fresh_map().await?.cluster.shard_ids());
        registry::await_placement(&self.meta, &shards).await
    }

    /// Adds shards until there are so many, and returns how many there are.
    pub async fn add_shards(&self, shards: u32) -> Result<u32> {
        registry::add_shards(&self.meta, shards).await
    }

    /// Begins a change to the filesets, and waits for its end.
    pub async fn carry_out(
        &self,
        request: impl Rpc<Reply = FilesetWork> + Clone,
    ) -> Result<FilesetWork> {
        registry::carry_out(&self.meta, request).await
    }

    /// Starts a scrub in every shard.
    pub async fn start_scrub(&self) -> Result<Scrub> {
        registry::start_scrub(&self.meta).await
    }

    /// Waits until the tenants' present policies hold everywhere. With `hosts`, it waits for their keys too.
    pub async fn enforce(&self, hosts: bool) -> Result<InForce> {
        registry::enforce(&self.meta, hosts).await
    }

    /// Lists all files below a directory.
    pub async fn list_files(&self, root: &Path) -> crate::error::Result<Listing<Vec<u8>>> {
        Listing::of_tree(&self.meta, root).await
    }

    /// The numbers of a listing's files that are now read by their paths.
    pub async fn changed_files<B>(&self, listing: &Listing<B>) -> crate::error::Result<Vec<usize>> {
        listing.changed_files(&self.meta).await
    }

    /// Creates a file, a directory or a symlink that has no data to store.
    pub fn create(&self, create: Create) -> impl Future<Output = Result<Inode>> {
        self.data.committer().create(create)
    }

    /// Renames, once all that this client has written to what moves is committed.
    pub async fn rename(&self, rename: Rename) -> Result<()> {
        bulk::rename::rename(&self.data, rename).await
    }

    /// Creates files with these contents, in order. Each appears whole or not at all.
    pub async fn write_files(&self, files: Vec<(Create, &[u8])>) -> Vec<Result<()>> {
        bulk::whole_files::write_files(&self.data, files).await
    }

    /// Gives `create.at` a file with the bytes and the layout of another in its fileset, in one step.
    pub async fn clone_file(&self, source: &Inode, create: Create) -> Result<()> {
        bulk::clone::clone_file(&self.data, source, create).await
    }

    /// Finds what a restore of a path from a snapshot's root is to change.
    pub async fn scope(&self, root: Inode, names: Vec<Vec<u8>>) -> Result<Scope> {
        bulk::restore::scope(&self.meta, root, names).await
    }

    /// Makes a path what it was at a snapshot.
    pub async fn restore(&self, scope: Scope, progress: impl Fn(Restored)) -> Result<Restored> {
        bulk::restore::restore(&self.data, scope, progress).await
    }
}

// The constructors below take an engine, so they live here: the data side knows of no engine.

impl OpenFile {
    /// Opens a file that exists.
    pub async fn open(engine: &Engine, at: Location, append: bool) -> Result<Rc<Self>> {
        engine.data.open(at, append).await
    }

    /// Creates a file and opens it. By its mode, `create` may instead open one that exists, or make one
    /// that has no name until it is committed with one.
    pub async fn create(engine: &Engine, create: Create, append: bool) -> Result<Rc<Self>> {
        engine.data.create(create, append).await
    }
}

impl Migration {
    /// Starts on a file whose inode has its new layout.
    pub fn new(engine: &Engine, inode: Inode) -> Self {
        Self::start(&engine.data, inode)
    }
}

//! Sending each call to the shard that has its fileset.
//!
//! The client's routes are only a guess. A shard that finds a path's end in another fileset, or that no
//! longer has a fileset, does nothing and says so. The call is then redirected.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::time::Duration;

use flashweave_proto::limits::MAX_PATH_BYTES;
use flashweave_proto::{
    Call, Code, Cursor, Failure, FileMap, FilesetId, GroupId, Inode, InodeId, Location, Lookup,
    Place, Reply, Rpc, TenantId, expect_reply,
};
use flashweave_reactor::Handle;
use flashweave_rpc::{Quorum, Session};
use futures_util::future::{LocalBoxFuture, join_all};

use super::Result;
use super::cluster_map::ClusterMaps;
use super::listener::{self, CacheListener};
use super::retries::Retries;

/// The most times that one path may pass from one fileset to another.
const MAX_HOPS: usize = 300;
/// The pause between a call's attempts on a fileset that is moving.
const MOVE_PAUSE: Duration = Duration::from_millis(150);

/// Changes that the client has shown to its user and has not sent yet. Any call that names a path or an
/// inode may depend on them, so they are sent first.
pub(crate) trait UnsentChanges {
    /// Sends the changes, if there are any, and waits until all are answered.
    fn send(self: Rc<Self>) -> Option<LocalBoxFuture<'static, ()>>;
}

/// How often one call has been redirected and retried.
#[derive(Default)]
pub(crate) struct Journey {
    hops: usize,
    retries: Retries,
}

/// The client's connection to the metadata nodes.
pub(crate) struct MetaClient {
    handle: Handle,
    tenant: TenantId,
    quorum: Rc<Quorum>,
    sessions: RefCell<BTreeMap<GroupId, Rc<Session>>>,
    maps: ClusterMaps,
    /// Set if this is a cache client.
    listener: OnceCell<Weak<dyn CacheListener>>,
    /// Set if this client may show changes before their commit.
    unsent: OnceCell<Weak<dyn UnsentChanges>>,
    /// How far the leader's clock is known to be ahead of this host's.
    skew_ns: Cell<i64>,
}

impl MetaClient {
    pub(crate) fn new(quorum: Quorum) -> Rc<Self> {
        let tenant = u64::from(quorum.credentials().key().tenant).into();
        let quorum = Rc::new(quorum);
        Rc::new(Self {
            handle: quorum.handle().clone(),
            tenant,
            maps: ClusterMaps::new(&quorum, tenant),
            quorum,
            sessions: RefCell::default(),
            listener: OnceCell::new(),
            unsent: OnceCell::new(),
            skew_ns: Cell::new(0),
        })
    }

    pub(crate) fn handle(&self) -> &Handle {
        &self.handle
    }

    pub(crate) fn tenant(&self) -> TenantId {
        self.tenant
    }

    pub(crate) fn quorum(&self) -> &Rc<Quorum> {
        &self.quorum
    }

    pub(crate) fn maps(&self) -> &ClusterMaps {
        &self.maps
    }

    /// Makes this a cache client, whose changes bring invalidations back.
    pub(crate) fn attach_cache(
        &self,
        listener: Weak<dyn CacheListener>,
        unsent: Weak<dyn UnsentChanges>,
    ) {
        let is_first = self.listener.set(listener).is_ok() && self.unsent.set(unsent).is_ok();
        assert!(is_first, "an engine has one cache");
    }

    pub(crate) fn is_cache_client(&self) -> bool {
        self.listener.get().is_some()
    }

    /// Returns when the shards have answered every change that this client has shown ahead of them.
    pub(crate) async fn send_unsent(&self) {
        if let Some(sent) = self.unsent.get().and_then(Weak::upgrade).and_then(UnsentChanges::send)
        {
            sent.await;
        }
    }

    /// The wall clock, corrected by as much as it is known to differ from the leader's.
    pub(crate) fn leader_time_ns(&self) -> i64 {
        self.handle.unix_nanos().saturating_add(self.skew_ns.get())
    }

    /// Learns from a reading of the leader's clock that was asked for at `asked_ns`, and has just arrived.
    pub(crate) fn learn_leader_time(&self, leader_ns: i64, asked_ns: i64) {
        let (least, most) = (leader_ns - self.handle.unix_nanos(), leader_ns - asked_ns);
        self.skew_ns.set(self.skew_ns.get().max(least).min(most));
    }

    /// The session that makes each change to a group take effect only once.
    pub(crate) fn session(&self, group: GroupId) -> Rc<Session> {
        self.sessions
            .borrow_mut()
            .entry(group)
            .or_insert_with(|| Rc::new(Session::new(&self.quorum, group)))
            .clone()
    }

    pub(crate) async fn close_sessions(&self) {
        let sessions = self.sessions.borrow().clone();
        join_all(sessions.values().map(|session| session.close())).await;
    }

    /// Asks the shard that has what the query names. A query that names nothing goes to the first shard.
    pub(crate) async fn query<R: Rpc>(&self, query: R) -> Result<R::Reply> {
        expect_reply(self.query_any(query.into()).await?)
    }

    async fn query_any(&self, mut query: Call) -> Result<Reply> {
        let mut reply = self
            .routed(&mut query, async |shard, call| self.quorum.call_any(shard, call).await)
            .await?;
        if let Reply::Listing(listing) = &mut reply {
            for junction in listing.entries.iter_mut().filter(|it| it.inode.id.is_root()) {
                match Box::pin(self.inode(junction.inode.id.into(), false)).await {
                    Err(failure) if failure.code() == Code::NotFound => {}
                    root => junction.inode = root?,
                }
            }
        }
        Ok(reply)
    }

    /// Sends a call to one group. The call must be safe to repeat.
    pub(crate) async fn call<R: Rpc>(&self, group: GroupId, call: R) -> Result<R::Reply> {
        self.quorum.call(group, call).await
    }

    /// Makes a change, once, in the shard that has what it names.
    pub(crate) async fn change<R: Rpc>(&self, change: R) -> Result<R::Reply> {
        expect_reply(
            self.routed(&mut change.into(), async |shard, call| self.change_any(shard, call).await)
                .await?,
        )
    }

    /// Makes a change, once, in the given shard.
    pub(crate) async fn change_in<R: Rpc>(&self, shard: GroupId, change: R) -> Result<R::Reply> {
        expect_reply(self.change_any(shard, &change.into()).await?)
    }

    async fn change_any(&self, shard: GroupId, change: &Call) -> Result<Reply> {
        match self.listener.get().and_then(Weak::upgrade) {
            Some(listener) => {
                Box::pin(self.change_as_cache_client(&*listener, shard, change)).await
            }
            None => self.session(shard).change_any(change).await,
        }
    }

    /// Changes the registry, once.
    pub(crate) async fn change_registry<R: Rpc>(&self, change: R) -> Result<R::Reply> {
        self.session(GroupId::REGISTRY).change(change).await
    }

    async fn change_as_cache_client(
        &self,
        cache: &dyn CacheListener,
        shard: GroupId,
        change: &Call,
    ) -> Result<Reply> {
        let reply =
            self.session(shard).change(listener::wrap(cache, shard, change.clone())).await?;
        listener::unwrap(cache, shard, *reply).0
    }

    /// Reads under a cache lease. The answer holds at the returned cursor, which the cache may have passed.
    pub(crate) async fn query_under_lease<R: Rpc>(
        &self,
        cache: &dyn CacheListener,
        shard: GroupId,
        query: R,
    ) -> Result<(Result<R::Reply>, Cursor)> {
        let reply = self.quorum.call(shard, listener::wrap(cache, shard, query.into())).await?;
        match listener::unwrap(cache, shard, *reply) {
            (Err(failure), _) if matches!(failure.code(), Code::Moved | Code::Delegated) => {
                Err(failure)
            }
            (answer, cursor) => {
                Ok((answer.and_then(expect_reply), cursor.ok_or(Code::CacheClientExpired)?))
            }
        }
    }

    /// The inode that a path leads to.
    pub(crate) async fn inode(&self, at: Location, follow: bool) -> Result<Inode> {
        Ok(self.query(Lookup { at, follow, map_from: None }).await?.inode)
    }

    /// What a path leads to, with the first page of its map.
    pub(crate) async fn first_page(&self, at: Location) -> Result<FileMap> {
        self.query(Lookup { at, follow: true, map_from: Some(0) }).await
    }

    /// The shard where a fileset was last seen.
    pub(crate) fn shard_of(&self, fileset: FilesetId) -> GroupId {
        self.maps.routes().shard_of(fileset)
    }

    /// Makes a path start in the last fileset that it names, and returns that fileset.
    pub(crate) fn aim(&self, at: &mut Location) -> FilesetId {
        let root = InodeId::root_of(self.tenant);
        if at.base == InodeId::ROOT {
            at.base = root;
        }
        // A cache client names the very directory that it means, so its paths are left alone.
        if at.base == root && !self.is_cache_client() {
            self.maps.routes().skip_to_last_fileset(at);
        }
        at.base.fileset()
    }

    /// Follows the start of a path that is too long for one call, since a tree can be of any depth.
    pub(crate) async fn shorten(&self, at: &mut Location) -> Result<()> {
        let last_name = at.path.iter().rposition(|&byte| byte != b'/').unwrap_or(0);
        let mut start = 0;
        while at.path.len() - start > MAX_PATH_BYTES
            && let head = &at.path[start..last_name.min(start + MAX_PATH_BYTES)]
            && let Some(slash) = head.iter().rposition(|&byte| byte == b'/')
        {
            let head = Location { base: at.base, path: head[..=slash].to_vec() };
            let found = Box::pin(self.query(Lookup { at: head, follow: true, map_from: None }));
            (at.base, start) = (found.await?.inode.id, start + slash + 1);
        }
        at.path.drain(..start);
        Ok(())
    }

    /// Points a path at the fileset where, by a failure, it continues. Any other failure is returned.
    pub(crate) async fn redirect(
        &self,
        at: &mut Location,
        mut failure: Failure,
        journey: &mut Journey,
    ) -> Result<()> {
        let former = self.maps.routes().former_path(at.base).filter(|_| !self.is_cache_client());
        *at = match (failure.onward.take(), former) {
            _ if failure.code() == Code::Delegated => {
                return journey.retries.after(&self.quorum, failure).await;
            }
            (Some(onward), _) => onward,
            // Something else may have the fileset's name by now.
            (None, Some(path)) if failure.code() == Code::NotFound => {
                Location::from_root(if at.path.is_empty() {
                    path
                } else {
                    [&path[..], &at.path].join(&b'/')
                })
            }
            _ => return Err(failure),
        };
        journey.hops += 1;
        if journey.hops > MAX_HOPS {
            return Err(Failure::new(Code::SymlinkLoop, "Too many levels of symbolic links"));
        }
        if !self.maps.routes().knows(at.base.fileset()) && at.base != InodeId::ROOT {
            self.maps.locate(&[at.base.fileset()]).await?;
        }
        Ok(())
    }

    /// After [`Code::Moved`], returns when it is worth asking again. A move may take any time.
    pub(crate) async fn await_route(
        &self,
        fileset: FilesetId,
        failure: Failure,
        journey: &mut Journey,
    ) -> Result<()> {
        let asked = self.shard_of(fileset);
        let map = self.maps.locate(&[fileset]).await?;
        if !self.maps.routes().knows(fileset) {
            return Err(Code::NotFound.into());
        }
        if asked == self.shard_of(fileset)
            && map.cluster.pending_work().is_some_and(|it| it.fileset.root == fileset.root())
        {
            self.handle.sleep(MOVE_PAUSE).await;
            return Ok(());
        }
        journey.retries.after(&self.quorum, failure).await
    }

    /// Sends a call until it has reached its fileset. Its paths are left as they were last sent.
    async fn routed(
        &self,
        call: &mut Call,
        send: impl AsyncFn(GroupId, &Call) -> Result<Reply>,
    ) -> Result<Reply> {
        let (mut journey, mut is_settled) = (Journey::default(), false);
        if !call.places().is_empty() {
            self.send_unsent().await;
        }
        for place in call.places() {
            if let Place::Path(at) = place {
                self.shorten(at).await?;
            }
        }
        loop {
            let mut first = None;
            for place in call.places() {
                first.get_or_insert(match place {
                    Place::Path(at) => self.aim(at),
                    Place::Inode(&mut InodeId::ROOT) => self.tenant.into(),
                    Place::Inode(id) => id.fileset(),
                });
            }
            let fileset = first.unwrap_or(self.tenant.into());
            let failure = match send(self.shard_of(fileset), call).await {
                Err(it)
                    if matches!(it.code(), Code::Moved | Code::Elsewhere | Code::CrossFileset) =>
                {
                    it
                }
                Err(it) if it.code() == Code::Delegated => {
                    journey.retries.after(&self.quorum, it).await?;
                    continue;
                }
                outcome => return outcome,
            };
            Box::pin(self.reroute(call, fileset, failure, &mut journey, &mut is_settled)).await?;
        }
    }

    async fn reroute(
        &self,
        call: &mut Call,
        fileset: FilesetId,
        mut failure: Failure,
        journey: &mut Journey,
        is_settled: &mut bool,
    ) -> Result<()> {
        if failure.code() == Code::Moved {
            let Err(gone) = self.await_route(fileset, failure, journey).await else {
                return Ok(());
            };
            failure = gone;
        }
        match &mut call.places()[..] {
            [Place::Path(at)] => self.redirect(at, failure, journey).await,
            // The shard does not say which of two paths has left, so each is followed by itself.
            places @ [_, _] if !std::mem::replace(is_settled, true) => {
                for place in places {
                    if let Place::Path(at) = place {
                        **at = Box::pin(self.settle(at.clone(), false)).await?;
                    }
                }
                Ok(())
            }
            _ => Err(failure),
        }
    }

    /// Rewrites a path to start in the fileset that it ends in. The path need not lead to anything.
    async fn settle(&self, at: Location, follow: bool) -> Result<Location> {
        let mut call = Call::from(Lookup { at, follow, map_from: None });
        match self
            .routed(&mut call, async |shard, call| self.quorum.call_any(shard, call).await)
            .await
        {
            Err(failure) if failure.code() == Code::Unavailable => Err(failure),
            _ => Ok(Lookup::try_from(call).map_err(|_| Code::Internal)?.at),
        }
    }

    /// Rewrites a path to start in the fileset that it ends in. That takes a request only if the tenant
    /// has filesets below its root.
    pub(crate) async fn settle_if_nested(&self, mut at: Location) -> Result<Location> {
        self.shorten(&mut at).await?;
        if !self.maps.routes().has_nested_filesets() {
            Ok(at)
        } else {
            Box::pin(self.settle(at, true)).await
        }
    }
}

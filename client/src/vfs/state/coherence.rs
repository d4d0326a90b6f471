//! Keeping the cache in step with each shard's leader: invalidations, renewals, and reads under a lease.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::rc::{Rc, Weak};
use std::time::Duration;

use flashweave_proto::invalidation::News;
use flashweave_proto::{
    CacheClientId, Code, Cursor, Describe, EndCacheClient, Failure, FileMap, GroupId, InodeId,
    Invalidation, Invalidations, Listen, OpenCacheClient, Rpc,
};
use flashweave_reactor::Task;
use futures_util::future::join_all;

use super::cache::Cache;
use super::delegation::Delegations;
use super::early::EarlyChanges;
use super::leases::{Leases, ShardLease};
use super::observer::{Announcer, Change};
use super::open::OpenInodes;
use crate::data::DataPath;
use crate::data::write::ChangeLog;
use crate::error::{Error, ErrorKind};
use crate::meta::{CacheListener, Journey, MetaClient, Retries};

/// The pause before a failed renewal is tried again.
const PAUSE: Duration = Duration::from_millis(200);
/// How long closing waits for the shards. A lease that is not given back by then expires by itself.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

/// Listens to each shard that the client has used, and passes every invalidation on to the parts that it
/// concerns. All reads of metadata go through [`Coherence::cached`], so that none overtakes one.
pub(crate) struct Coherence {
    own: Weak<Self>,
    meta: Rc<MetaClient>,
    cache: Rc<RefCell<Cache>>,
    announcer: Rc<Announcer>,
    leases: Rc<Leases>,
    open: Rc<OpenInodes>,
    delegations: Rc<Delegations>,
    early: Rc<EarlyChanges>,
    /// A task for each shard.
    listening: RefCell<Vec<Task<()>>>,
}

impl Coherence {
    /// Builds the mount's state, and makes the client a cache client that keeps about `cache_bytes`.
    pub(crate) fn start(data: &Rc<DataPath>, cache_bytes: usize) -> Rc<Self> {
        let meta = data.meta();
        let cache = Rc::new(RefCell::new(Cache::new(cache_bytes, meta.handle().random())));
        let (announcer, leases) = (Announcer::new(), Leases::new(meta.handle()));
        let open = OpenInodes::new(data, &cache);
        let delegations = Delegations::new(meta, &leases, data.log());
        let coherence = Rc::new_cyclic(|own| Self {
            own: own.clone(),
            meta: meta.clone(),
            early: EarlyChanges::new(data, &cache, &delegations, &open, &announcer),
            delegations,
            cache,
            announcer,
            leases,
            open,
            listening: RefCell::default(),
        });
        meta.attach_cache(
            Rc::<Self>::downgrade(&coherence),
            Rc::<ChangeLog>::downgrade(data.log()),
        );
        coherence.lease_in(GroupId::ROOT_SHARD);
        coherence
    }

    /// Stops listening, and gives back the leases, and with them the locks and the delegations.
    pub(crate) async fn close(&self) {
        self.listening.take();
        self.delegations.stop();
        let ends = self.leases.end_all().into_iter().map(|(shard, cache_client)| {
            self.meta.change_in(shard, EndCacheClient { cache_client })
        });
        self.meta.handle().timeout(CLOSE_TIMEOUT, join_all(ends)).await;
        self.announcer.set(None);
    }

    pub(crate) fn cache(&self) -> &RefCell<Cache> {
        &self.cache
    }

    pub(crate) fn announcer(&self) -> &Announcer {
        &self.announcer
    }

    pub(crate) fn leases(&self) -> &Leases {
        &self.leases
    }

    pub(crate) fn open(&self) -> &Rc<OpenInodes> {
        &self.open
    }

    pub(crate) fn delegations(&self) -> &Rc<Delegations> {
        &self.delegations
    }

    pub(crate) fn early(&self) -> &Rc<EarlyChanges> {
        &self.early
    }

    /// What the client is known by in the shard that has an inode.
    pub(crate) async fn cache_client_for(&self, inode: InodeId) -> Result<CacheClientId, Failure> {
        self.lease_in(self.meta.shard_of(inode.fileset())).cache_client().await
    }

    /// Answers from the cache with `find`. If that finds nothing, this sends `query` to the shard that has
    /// `inode`, has `put` store the answer, and looks again.
    pub(crate) async fn cached<R: Rpc, T>(
        &self,
        inode: InodeId,
        find: impl Fn(&Cache) -> Option<T>,
        query: impl Fn() -> R,
        put: impl Fn(&mut Cache, Result<R::Reply, Failure>) -> Result<(), Failure>,
    ) -> Result<T, Failure> {
        if !self.leases.time_left().is_zero()
            && let Some(found) = find(&self.cache.borrow())
        {
            return Ok(found);
        }
        let (mut retries, mut journey) = (Retries::default(), Journey::default());
        // The overlay lies over any answer, so the log need go first only if the shard lacks the inode, or
        // if an answer was not enough.
        let mut needs_log = self.cache.borrow().overlay().created(inode).is_some();
        loop {
            let lease = self.lease_in(self.meta.shard_of(inode.fileset()));
            if std::mem::replace(&mut needs_log, true) {
                self.meta.send_unsent().await;
            }
            let asked = async {
                lease.cache_client().await?;
                self.meta.query_under_lease(self, lease.shard(), query()).await
            };
            let (answer, at) = match Box::pin(asked).await {
                Err(failure) if failure.code() == Code::Moved => {
                    Box::pin(self.meta.await_route(inode.fileset(), failure, &mut journey)).await?;
                    continue;
                }
                Err(failure)
                    if matches!(failure.code(), Code::CacheClientExpired | Code::Delegated) =>
                {
                    retries.after(self.meta.quorum(), failure).await?;
                    continue;
                }
                outcome => outcome?,
            };
            // Invalidations that have overtaken the answer are applied again, on top of it.
            if let Some(count) = lease.overtaking(at) {
                let cache = &mut *self.cache.borrow_mut();
                cache.make_room();
                put(cache, answer)?;
                lease.replay_last(count, |invalidation| cache.apply(invalidation));
                if let Some(found) = find(cache) {
                    return Ok(found);
                }
            }
        }
    }

    /// An inode with its first extents. If the file is open, it learns them too.
    pub(crate) async fn describe(&self, inode: InodeId) -> Result<FileMap, Error> {
        let put = |cache: &mut Cache, answer: Result<_, _>| answer.map(|map| cache.put(&map));
        let map =
            self.cached(inode, |cache| cache.get(inode), || Describe { inode, name: None }, put);
        let map = map.await.map_err(stale_if_missing)?;
        self.open.get(inode).iter().for_each(|open| open.learn(&map));
        Ok(map)
    }

    /// The lease in a shard. The first call for a shard starts to listen there.
    fn lease_in(&self, shard: GroupId) -> Rc<ShardLease> {
        self.leases.get(shard).unwrap_or_else(|| {
            let lease = self.leases.add(shard);
            let task =
                self.own.upgrade().map(|own| self.meta.handle().spawn(own.listen(lease.clone())));
            self.listening.borrow_mut().extend(task);
            lease
        })
    }

    /// Becomes a cache client in a shard, and stays one.
    async fn listen(self: Rc<Self>, lease: Rc<ShardLease>) {
        let (handle, shard) = (self.meta.handle(), lease.shard());
        for round in 1.. {
            let outcome = match lease.cursor() {
                Some(settled) => self.listen_once(&lease, settled, round).await,
                None => lease.begin(self.meta.change_in(shard, OpenCacheClient {}).await),
            };
            match outcome {
                Ok(()) => lease.note_answer(handle.now()),
                Err(failure) if failure.code() == Code::CacheClientExpired => {
                    tracing::warn!("{failure}");
                    self.delegations.end_all(shard, None);
                    lease.expire(handle.now());
                    self.cache.borrow_mut().clear();
                    self.open.lose_locks(&failure, |it| self.meta.shard_of(it.fileset()) == shard);
                }
                // A key that is refused is no outage.
                Err(failure) if failure.code() == Code::Denied => {
                    lease.note_answer(handle.now());
                    handle.sleep(PAUSE).await;
                }
                Err(_) => handle.sleep(PAUSE).await,
            }
        }
    }

    /// Acknowledges the invalidations up to `settled`, waits for more, and so renews the lease.
    async fn listen_once(
        &self,
        lease: &ShardLease,
        settled: Cursor,
        round: u64,
    ) -> Result<(), Failure> {
        self.announcer.settled().await;
        let (shard, asked) = (lease.shard(), self.meta.handle().now());
        let (mut open, lingering) = (self.open.inodes(), self.open.lingering(asked));
        open.retain(|&inode| !self.cache.borrow().is_named(inode));
        let invalidations =
            self.meta.call(shard, Listen { settled, round, open, lingering }).await?;
        let term = invalidations.last.term;
        self.receive(shard, invalidations);
        if term == self.cursor(shard).term {
            lease.renew(asked);
        }
        Ok(())
    }

    /// Passes an invalidation on to all but the cache, which still has the state from before it.
    fn pass_on(&self, shard: GroupId, invalidation: &Invalidation) {
        if let Some(News::Name(it)) = &invalidation.news {
            self.early.forget_loss(it.directory, &it.name);
        }
        let change = match &invalidation.news {
            Some(News::Entrusted(_)) => return,
            Some(News::Reclaimed(directory)) => {
                return self.delegations.end_all(shard, Some(*directory));
            }
            Some(News::Created(map)) => {
                return self.open.get(map.inode.id).iter().for_each(|it| it.learn(map));
            }
            Some(News::Name(_)) if invalidation.own => return,
            Some(News::Name(it)) => {
                Change::Name { directory: it.directory.value, name: OsStr::from_bytes(&it.name) }
            }
            Some(News::Changed(map)) => {
                if map.inode.links == 0 && self.cache.borrow().is_named(map.inode.id) {
                    self.open.linger(map.inode.id, self.meta.handle().now());
                }
                if let Some(open) = self.open.get(map.inode.id) {
                    open.learn(map);
                    if !invalidation.own {
                        open.announce(&map.inode, &self.announcer);
                    }
                }
                Change::Attributes(map.inode.id.value)
            }
            Some(News::Destroyed(id)) => {
                let last = self.cache.borrow().get(*id).map(|map| map.inode.into());
                Change::Destroyed { inode: id.value, last }
            }
            Some(News::Recalled(id)) => {
                self.open.get(*id).iter().for_each(|open| self.lease_again(open.id()));
                Change::Recalled(id.value)
            }
            Some(News::AllRecalled(_)) | None => {
                self.open.all().iter().for_each(|open| self.lease_again(open.id()));
                self.delegations.end_all(shard, None);
                Change::AllRecalled
            }
        };
        self.announcer.tell(change);
    }

    /// Takes an open file's recalled lease again. No read would ask for it while the observer caches the
    /// file's data; and if the fileset has moved, only this tells the new shard that the file is open.
    fn lease_again(&self, inode: InodeId) {
        let Some(own) = self.own.upgrade() else { return };
        self.meta.handle().detach(async move {
            while own.open.get(inode).is_some() {
                match own.describe(inode).await {
                    Ok(map) => {
                        let open = own.open.get(inode);
                        return open.iter().for_each(|it| it.announce(&map.inode, &own.announcer));
                    }
                    Err(error) if error.kind() == ErrorKind::Unavailable => {
                        own.meta.handle().sleep(PAUSE).await
                    }
                    Err(_) => return,
                }
            }
        });
    }
}

impl CacheListener for Coherence {
    fn cursor(&self, shard: GroupId) -> Cursor {
        self.leases.cursor(shard)
    }

    fn receive(&self, shard: GroupId, Invalidations { last, invalidations }: Invalidations) {
        let Some(lease) = self.leases.get(shard) else { return };
        let Some(seen) = lease.advance(last, invalidations.len()) else { return };
        self.cache.borrow_mut().make_room();
        // A gap in the numbers needs no care here: the batch then starts by recalling everything.
        for invalidation in invalidations.into_iter().skip(seen) {
            self.pass_on(shard, &invalidation);
            self.cache.borrow_mut().apply(&invalidation);
            lease.remember(invalidation);
        }
    }
}

/// The error for a call that names only inodes. If one of those is missing, it has been deleted.
pub(crate) fn stale_if_missing(failure: Failure) -> Error {
    match failure.code() {
        Code::NotFound => Error::new(ErrorKind::Stale, "another client has deleted it"),
        _ => failure.into(),
    }
}

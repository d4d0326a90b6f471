//! Granting delegations, and recalling them for whoever needs their directories.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use flashweave_proto::file_outcome::Outcome;
use flashweave_proto::limits::{MAX_ENDED_DELEGATIONS, MAX_UNSENT_STEPS};
use flashweave_proto::{
    Amount, CacheClientId, Code, Command, Delegate, Done, EndDelegation, Failure, FileKind,
    FilesetId, InodeId, Listing, Origin, Reply, TenantId,
};
use flashweave_raft_meta::{Group, View};
use flashweave_reactor::Handle;
use futures_util::future::try_join_all;

use crate::group::handles::GroupHandles;
use crate::group::log::{change, propose};
use crate::process::registry_reader::RegistryReader;
use crate::shard::cache_clients::table::CacheClients;

/// How long a call waits for a delegation to end. Its client then asks again.
const RECALL_WAIT: Duration = Duration::from_millis(500);
/// For how long a directory that another client has needed is not delegated.
const CONTENTION: Duration = Duration::from_secs(2);
/// The log of a tenant with a cap on its operations holds what the cap allows in this fraction of a second.
const UNSENT_DIVISOR: u64 = 10;

/// What has lately been recalled.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    Directory(InodeId),
    Fileset(FilesetId),
}

/// The leader's side of delegations.
pub(crate) struct Delegations {
    handle: Handle,
    registry: Rc<RegistryReader>,
    shard: Rc<Group>,
    cache_clients: Rc<CacheClients>,
    /// What is not delegated, and until when.
    contended: RefCell<BTreeMap<Scope, Instant>>,
}

impl Delegations {
    pub(crate) fn new(handles: &GroupHandles, cache_clients: &Rc<CacheClients>) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            registry: handles.registry.clone(),
            shard: handles.group.clone(),
            cache_clients: cache_clients.clone(),
            contended: RefCell::default(),
        }
    }

    /// Delegates a directory, unless another client is using it.
    ///
    /// A cache lease counts as use. Recalling one could hold every change up for a second, until its
    /// client's kernel has let go. An idle lease ends by itself, after a number of changes.
    pub(crate) async fn grant(&self, origin: Origin, ask: Delegate) -> Result<Reply, Failure> {
        let Delegate { cache_client, directory, .. } = ask;
        let is_leased = self
            .cache_clients
            .table(self.shard.leading_term())?
            .is_leased_to_others(directory, cache_client);
        if (is_leased || self.is_contended(directory))
            && self.shard.view()?.remembered(origin)?.is_none()
        {
            return Err(Failure::new(Code::WouldBlock, "another client is using the directory"));
        }
        let mut reply = change(&self.shard, Some(origin), ask).await?;
        if let Reply::Terms(terms) = &mut reply {
            let (map, tenant) = (self.registry.map()?, origin.owner.unwrap_or_default().tenant);
            let cap = map.tenant(tenant).and_then(|it| it.policy.max_metadata_ops);
            terms.max_unsent = cap.map(|it| (it / UNSENT_DIVISOR).clamp(1, MAX_UNSENT_STEPS));
            terms.unix_ns = Some(self.handle.unix_nanos());
        }
        Ok(reply)
    }

    fn is_contended(&self, directory: InodeId) -> bool {
        let (all, now) = (self.contended.borrow(), self.handle.now());
        let scopes = [Scope::Directory(directory), Scope::Fileset(directory.fileset())];
        scopes.iter().any(|it| all.get(it).is_some_and(|&until| now < until))
    }

    fn contend(&self, scope: Scope) {
        self.contended.borrow_mut().insert(scope, self.handle.now() + CONTENTION);
    }

    /// If a call was refused for a delegation, returns once asking again is worth while.
    pub(crate) async fn recall_for(&self, reply: &Result<Reply, Failure>) -> Result<(), Failure> {
        let found = match reply {
            Ok(reply) => obstacle(reply),
            Err(failure) => obstacle_of(failure),
        };
        let Some((directory, code)) = found else { return Ok(()) };
        // Work on a whole fileset would never get its turn while mounts go on to other directories.
        if code == Code::Busy {
            return Box::pin(self.recall_fileset(directory.fileset())).await.map(drop);
        }
        Box::pin(self.recall_directories(vec![directory])).await.map(drop)
    }

    /// Refuses a listing that shows the times of directories which are delegated to others, after it
    /// has recalled them. If it does not refuse, it has not waited.
    pub(crate) async fn check_listing(
        &self,
        view: &View,
        listing: &Listing,
    ) -> Result<(), Failure> {
        let inodes = listing.entries.iter().map(|it| &it.inode);
        let directories = inodes.filter(|it| it.kind() == FileKind::Directory && !it.id.is_root());
        let closed = Vec::from_iter(directories.map(|it| it.id).filter(|&it| !view.is_open(it)));
        if closed.is_empty() {
            return Ok(());
        }
        Box::pin(self.recall_directories(closed)).await?;
        Err(Code::Delegated.into())
    }

    /// Recalls what a command must see, or would use up. It tells the command to come again if that
    /// takes long.
    pub(crate) async fn make_way(
        &self,
        tenant: TenantId,
        command: &Command,
    ) -> Result<(), Failure> {
        let is_clear = match command {
            Command::CreateSnapshot(it) => {
                Box::pin(self.recall_fileset(it.at.base.fileset())).await?
            }
            Command::Commit(it) if self.shard.view()?.has_reserves(tenant)? => {
                let (files, bytes) = self.shard.view()?.growth(it);
                Box::pin(self.recall_reserves(tenant, Amount { files, bytes })).await?
            }
            Command::CloneRange(it) => {
                Box::pin(self.recall_reserves(tenant, Amount { files: 0, bytes: it.length }))
                    .await?
            }
            _ => true,
        };
        if is_clear { Ok(()) } else { Err(Code::Throttled.into()) }
    }

    /// Recalls every delegation, so that its mount asks again and gets the present terms.
    pub(crate) async fn recall_all(&self) -> Result<(), Failure> {
        let all = self.shard.view()?.delegations(None)?;
        self.recall(all).await.map(drop)
    }

    /// Recalls the delegations that their tenant's quota no longer has room for.
    pub(crate) async fn tidy(&self) -> Result<(), Failure> {
        let now = self.handle.now();
        self.contended.borrow_mut().retain(|_, until| now < *until);
        let uncovered = self.shard.view()?.uncovered_delegations()?;
        self.recall(uncovered).await.map(drop)
    }

    async fn recall_fileset(&self, fileset: FilesetId) -> Result<bool, Failure> {
        self.contend(Scope::Fileset(fileset));
        let all = self.shard.view()?.delegations(Some(fileset))?;
        self.recall(all).await
    }

    async fn recall_directories(&self, directories: Vec<InodeId>) -> Result<bool, Failure> {
        let (view, mut held) = (self.shard.view()?, Vec::new());
        for directory in directories {
            self.contend(Scope::Directory(directory));
            held.extend(view.delegate(directory)?.map(|it| (it, directory)));
        }
        drop(view);
        self.recall(held).await
    }

    async fn recall_reserves(&self, tenant: TenantId, growth: Amount) -> Result<bool, Failure> {
        let reserves = self.shard.view()?.reserves_in_the_way(tenant, growth)?;
        let holders = reserves.iter().map(|it| (it.cache_client, BTreeSet::new()));
        self.recall_from(holders.collect()).await
    }

    /// Tells whether these delegations have ended.
    async fn recall(&self, held: Vec<(CacheClientId, InodeId)>) -> Result<bool, Failure> {
        let mut by_client = BTreeMap::<_, BTreeSet<_>>::new();
        held.into_iter().for_each(|(id, it)| _ = by_client.entry(id).or_default().insert(it));
        self.recall_from(by_client).await
    }

    async fn recall_from(
        &self,
        all: BTreeMap<CacheClientId, BTreeSet<InodeId>>,
    ) -> Result<bool, Failure> {
        let recalls = all.into_iter().map(|(id, directories)| self.recall_one(id, directories));
        Ok(try_join_all(recalls).await?.into_iter().all(|has_ended| has_ended))
    }

    /// Asks a delegate to end its delegations, and waits for these, or with none for its reserve. If
    /// the delegate takes too long, or its lease has run out, they are ended without it.
    async fn recall_one(
        &self,
        cache_client: CacheClientId,
        directories: BTreeSet<InodeId>,
    ) -> Result<bool, Failure> {
        let (now, term) = (self.handle.now(), self.shard.leading_term());
        let (session, is_awaited) =
            self.cache_clients.table(term)?.recall_delegations(cache_client, &directories, now);
        if !is_awaited {
            let releases_reserve = Some(true).filter(|_| directories.is_empty());
            let directories = directories.into_iter().take(MAX_ENDED_DELEGATIONS).collect();
            let end = EndDelegation { cache_client, directories, releases_reserve };
            return propose::<Done>(&self.shard, end).await.map(|_| false);
        }
        let is_held = |view: View| match (directories.is_empty(), session) {
            (true, Some(session)) => view.has_reserve(session).unwrap_or(false),
            _ => directories
                .iter()
                .any(|&it| view.delegate(it).is_ok_and(|it| it == Some(cache_client))),
        };
        let ended = self.shard.wait_until(|| !self.shard.view().is_ok_and(is_held));
        Ok(self.handle.timeout(RECALL_WAIT, ended).await.is_some())
    }
}

/// The directory whose delegation has stood in a call's way, and how the call was refused.
fn obstacle(reply: &Reply) -> Option<(InodeId, Code)> {
    let in_file = |outcome: &Outcome| match outcome {
        Outcome::Failure(failure) => obstacle_of(failure),
        Outcome::Inode(_) => None,
    };
    match reply {
        Reply::Failure(failure) => obstacle_of(failure),
        Reply::Committed(it) => it.files.iter().flat_map(|it| &it.outcome).find_map(in_file),
        Reply::Batched(it) => obstacle_of(it.failure.as_ref()?),
        Reply::Held(held) => obstacle(held.response.as_ref()?.reply.as_ref()?),
        _ => None,
    }
}

fn obstacle_of(failure: &Failure) -> Option<(InodeId, Code)> {
    let code = Some(failure.code()).filter(|it| matches!(it, Code::Delegated | Code::Busy));
    failure.onward.as_ref().map(|at| at.base).zip(code)
}

//! Running a node's replicas: the registry's, and one of each shard that is placed on the node.
//!
//! [`Hosting`] lives on the main thread. It decides which replicas run, keeps their files, and gives
//! each shard one of the [`threads::Threads`]. There [`groups::Groups`] runs it, with all its parts.

pub(crate) mod groups;
pub(crate) mod threads;

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use flashweave_metrics::Page;
use flashweave_proto::limits::MAX_SHARDS;
use flashweave_proto::{Cluster, GroupId};
use flashweave_raft_meta::Group;
use futures_lite::future;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;

use crate::error::Error;
use crate::hosting::groups::{Groups, Hosted};
use crate::hosting::threads::Threads;
use crate::process::Process;
use crate::process::replicas::ReplicaState;
use crate::shard::Shard;
use crate::sizing::{MAIN_THREAD, store_cache_bytes};
use crate::storage::folder::Files;

/// How often the registry's replica is looked at until its files have been read.
const OPENING_POLL: Duration = Duration::from_millis(5);
/// The pause before a shard that has left may come back. The registry's replica here may lag.
const RETURN_PAUSE: Duration = Duration::from_secs(1);

type Endless = Result<Infallible, Error>;

/// All groups on this node.
pub(crate) struct Hosting {
    process: Process,
    files: Files,
    /// Those of the main thread.
    groups: Rc<Groups>,
    threads: Threads,
}

impl Hosting {
    pub(crate) fn new(
        process: &Process,
        files: Files,
        groups: &Rc<Groups>,
        threads: Threads,
    ) -> Self {
        process.replicas.add(GroupId::REGISTRY, MAIN_THREAD);
        Self { process: process.clone(), files, groups: groups.clone(), threads }
    }

    /// Whether every replica's files have been read, or found to be of no use.
    pub(crate) fn are_replicas_read(&self) -> bool {
        self.process.replicas.all().values().all(|it| it.is_read)
    }

    /// Has other nodes lead the groups that this one leads. The caller must set a time limit.
    pub(crate) async fn hand_over(&self) {
        let shards = self.for_each_shard(async |shard| shard.replica().hand_over().await);
        future::zip(self.groups.registry().replica().hand_over(), shards).await;
    }

    /// Adds how the threads and the replicas are, and the cluster's metrics if this node leads the
    /// first shard.
    pub(crate) async fn add_metrics(&self, mut page: Page) -> Page {
        for (thread, name) in self.threads.started() {
            let busy = self.threads.mailbox(thread).run(async |groups| groups.busy_time()).await;
            busy.into_iter().for_each(|busy| page.reactor(&name, busy));
        }
        self.groups.registry().replica().report();
        self.for_each_shard(async |shard| shard.replica().report()).await;
        for (group, state) in self.process.replicas.all() {
            add_raft(&mut page, &group.name(), state);
        }
        let (Some(thread), Ok(map)) =
            (self.process.replicas.thread_of(GroupId::ROOT_SHARD), self.process.registry.map())
        else {
            return page;
        };
        let add = async move |groups: Rc<Groups>| {
            if let Some(first) = groups.shard(GroupId::ROOT_SHARD)
                && let Ok(first) = first.service()
            {
                drop(first.add_metrics(&mut page, &map).await);
            }
            page
        };
        match self.threads.mailbox(thread).run(add).await {
            Some(page) => page,
            // The node is about to end.
            None => future::pending().await,
        }
    }

    /// Runs until a replica cannot go on.
    ///
    /// Each runs as soon as it can. Another node may need its vote before this one can join the
    /// others.
    pub(crate) async fn run(&self) -> Endless {
        let registry = self.groups.run_registry(self.files.of(GroupId::REGISTRY)?);
        future::or(future::or(registry, self.run_shards()), self.keep_reserve()).await
    }

    /// Looks after each shard, from when the registry lists it or has chosen its founder.
    async fn run_shards(&self) -> Endless {
        let (mut running, mut count) = (FuturesUnordered::new(), 1);
        running.push(self.keep_shard(GroupId::ROOT_SHARD));
        loop {
            let listed =
                |cluster: &Cluster| cluster.shards() + u32::from(cluster.founder.is_some());
            let added = async {
                self.wait_until_stored(|cluster, _| listed(cluster) > count).await;
                None
            };
            future::or(running.next(), added).await.transpose()?;
            count += 1;
            running.push(self.keep_shard(GroupId::shard(count)));
        }
    }

    /// Runs a replica of a shard whenever this node has one or is to have one, and otherwise keeps
    /// only its summary.
    async fn keep_shard(&self, shard: GroupId) -> Endless {
        let hosting = async {
            loop {
                if !self.files.has(shard) {
                    self.wait_until_wanted(shard).await;
                }
                self.run_shard(shard).await?;
                self.process.replicas.remove(shard);
                self.files.remove(shard);
                self.process.handle.sleep(RETURN_PAUSE).await;
            }
        };
        let following = async {
            self.process.shards.follow(shard).await;
            future::pending().await
        };
        future::or(hosting, following).await
    }

    async fn run_shard(&self, shard: GroupId) -> Result<(), Error> {
        let files = self.files.of(shard)?;
        let stored = (1..=MAX_SHARDS).filter(|it| self.files.has(GroupId::shard(*it))).count();
        let cache_bytes = store_cache_bytes(self.process.config.cache_bytes(), stored);
        let run = async move |groups: Rc<Groups>| groups.run_shard(shard, files, cache_bytes).await;
        self.threads.assign(shard, &self.process.replicas)?.run(run).await.ok_or(Error::Thread)?
    }

    /// Waits until a shard may be placed here, or is to be founded here. The replica asks the
    /// registry's leader before it joins, so a guess will do.
    async fn wait_until_wanted(&self, shard: GroupId) {
        let (replica, node) = (self.groups.registry().replica(), self.process.config.own().id);
        while !replica.is_read() {
            self.process.handle.sleep(OPENING_POLL).await;
        }
        // A node with no registry may be about to found the cluster.
        if replica.group().is_some() {
            self.wait_until_stored(|cluster, registry| {
                let is_new = shard == GroupId::shard(cluster.shards() + 1);
                cluster.places_on(shard, node)
                    || is_new && cluster.founder == Some(registry.own().raft_id)
            })
            .await;
        }
    }

    /// Waits for a condition on what the registry's replica has stored, however old that is.
    async fn wait_until_stored(&self, condition: impl Fn(&Cluster, &Group) -> bool) {
        let holds = |registry: &Group| {
            registry.view().and_then(|it| it.cluster()).is_ok_and(|it| condition(&it, registry))
        };
        let replica = self.groups.registry().replica();
        self.process.registry.wait_until(|| replica.group().is_some_and(holds)).await;
    }

    /// Keeps the disk's reserve whole. While the disk is tight, it also measures what deletions have
    /// emptied of the stores.
    async fn keep_reserve(&self) -> Endless {
        const ROUND: Duration = Duration::from_secs(1);
        let Process { handle, disk, replicas, .. } = &self.process;
        let mut measured = Vec::new();
        loop {
            disk.refill();
            let (started, taken) = (handle.now(), self.files.stores_bytes());
            let shards = replicas.all().into_iter().filter(|it| it.0 != GroupId::REGISTRY);
            let applied = Vec::from_iter(shards.map(|it| it.1.standing.map(|it| it.applied)));
            if !disk.is_tight(started, taken) {
                disk.note_stores(taken, taken);
                measured.clear();
            } else if applied != measured {
                disk.note_stores(taken, self.occupied_bytes().await.unwrap_or(taken));
                measured = applied;
            }
            handle.sleep(ROUND.max(10 * (handle.now() - started))).await;
        }
    }

    /// What the records take of the shards' stores. It reads all of them, away from the reactors.
    async fn occupied_bytes(&self) -> Option<u64> {
        let views =
            self.for_each_shard(async |shard| shard.replica().group().map(Group::view)).await;
        let measure = move || {
            views.into_iter().flatten().map(|it| it?.occupied_bytes()).sum::<Result<u64, _>>()
        };
        self.process.handle.blocking(measure).await.ok()
    }

    /// Runs a job for each shard on this node, on that shard's thread.
    async fn for_each_shard<T: Send + 'static>(
        &self,
        job: impl AsyncFnOnce(Rc<Hosted<Shard>>) -> T + Copy + Send + 'static,
    ) -> Vec<T> {
        let replicas = &self.process.replicas;
        let runs = replicas.all().into_keys().map(async |id| {
            let run = async move |groups: Rc<Groups>| Some(job(groups.shard(id)?).await);
            self.threads.mailbox(replicas.thread_of(id)?).run(run).await?
        });
        join_all(runs).await.into_iter().flatten().collect()
    }
}

fn add_raft(page: &mut Page, name: &str, state: ReplicaState) {
    let labels = [("group", name)];
    page.flag("raft_leader", "It leads", &labels, state.is_leading);
    let Some(it) = state.standing else { return };
    page.flag("raft_has_leader", "It knows of a leader", &labels, it.has_leader);
    page.gauge("raft_term", "Rises with each election", &labels, it.term as f64);
    page.gauge("raft_committed_index", "As far as it knows", &labels, it.committed as f64);
    page.gauge("raft_applied_index", "The last entry in its store", &labels, it.applied as f64);
}

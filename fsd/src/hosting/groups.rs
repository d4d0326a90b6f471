//! The replicas of one thread, each with the `Registry` or `Shard` that serves it.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use flashweave_proto::{Failure, GroupId};
use flashweave_raft_meta::{CACHE_BYTES, Group, GroupFiles};
use futures_lite::future;

use crate::error::Error;
use crate::failures::starting;
use crate::group::handles::GroupHandles;
use crate::group::replica::Replica;
use crate::process::Process;
use crate::registry::Registry;
use crate::shard::Shard;

/// How often the parts let go of what has been idle.
const TIDY_EVERY: Duration = Duration::from_secs(10);
/// A replica can catch up by a heartbeat or a snapshot, of which its observer does not hear.
const PUBLISH_EVERY: Duration = Duration::from_millis(50);

/// One group on this node: its replica, and the `Registry` or `Shard` that serves it.
pub(crate) struct Hosted<S> {
    replica: Replica,
    service: OnceCell<Rc<S>>,
}

impl<S> Hosted<S> {
    fn new(process: &Process, group: GroupId) -> Self {
        Self { replica: Replica::new(process, group), service: OnceCell::new() }
    }

    pub(crate) fn replica(&self) -> &Replica {
        &self.replica
    }

    pub(crate) fn service(&self) -> Result<&S, Failure> {
        self.service.get().map(|it| &**it).ok_or_else(starting)
    }
}

/// The groups that run on one thread.
pub(crate) struct Groups {
    process: Process,
    /// It runs only on the main thread.
    registry: Hosted<Registry>,
    shards: RefCell<BTreeMap<GroupId, Rc<Hosted<Shard>>>>,
}

impl Groups {
    pub(crate) fn new(process: &Process) -> Self {
        let registry = Hosted::new(process, GroupId::REGISTRY);
        Self { process: process.clone(), registry, shards: RefCell::default() }
    }

    /// For how long this thread has had work.
    pub(super) fn busy_time(&self) -> Duration {
        self.process.handle.busy_time().get()
    }

    pub(crate) fn registry(&self) -> &Hosted<Registry> {
        &self.registry
    }

    pub(crate) fn shard(&self, group: GroupId) -> Option<Rc<Hosted<Shard>>> {
        self.shards.borrow().get(&group).cloned()
    }

    /// Runs the registry's replica until that cannot go on.
    pub(super) async fn run_registry(&self, files: GroupFiles) -> Result<Infallible, Error> {
        let Process { handle, registry: reader, .. } = &self.process;
        let opened = self.registry.replica.open(files, CACHE_BYTES).await?;
        let group = opened.expect("every node has the registry");
        // Each change is published before anyone hears of it.
        let publisher = reader.clone();
        group.observe(move |group, _| publisher.publish(group));
        let new = || Rc::new(Registry::new(&GroupHandles::new(self.process.clone(), &group)));
        let registry = self.registry.service.get_or_init(new);
        let _duties = handle.spawn(registry.clone().run_duties());
        let publishing = async {
            loop {
                reader.publish(&group)?;
                let index = group.applied().index;
                let pause = if reader.was_current() { TIDY_EVERY / 10 } else { PUBLISH_EVERY };
                handle.timeout(pause, group.wait_until(|| group.applied().index != index)).await;
            }
        };
        let running = self.run(&self.registry.replica, &group, || registry.tidy());
        future::or(publishing, running).await?;
        unreachable!("the registry's replica is never dismissed")
    }

    /// Runs a shard's replica until it cannot go on, or is no longer needed.
    pub(super) async fn run_shard(
        &self,
        id: GroupId,
        files: GroupFiles,
        cache_bytes: usize,
    ) -> Result<(), Error> {
        let hosted = Rc::new(Hosted::new(&self.process, id));
        self.shards.borrow_mut().insert(id, hosted.clone());
        if let Some(group) = hosted.replica.open(files, cache_bytes).await? {
            let handles = GroupHandles::new(self.process.for_shard(&group), &group);
            let shard = hosted.service.get_or_init(|| Rc::new(Shard::new(&handles)));
            let _duties = self.process.handle.spawn(shard.clone().run_duties());
            self.run(&hosted.replica, &group, || shard.tidy()).await?;
            tracing::info!("shard {} has moved to other nodes", id.number());
        }
        self.shards.borrow_mut().remove(&id);
        Ok(())
    }

    async fn run(
        &self,
        replica: &Replica,
        group: &Rc<Group>,
        tidy: impl Fn(),
    ) -> Result<(), Error> {
        let handle = &self.process.handle;
        let failure = async { Err(handle.spawn(group.clone().run()).await.into()) };
        let tidying = async {
            loop {
                handle.sleep(TIDY_EVERY).await;
                tidy();
            }
        };
        let upkeep = future::or(replica.keep_reporting(group), tidying);
        let dismissal = async {
            future::or(replica.stay(group), upkeep).await;
            Ok(())
        };
        future::or(failure, dismissal).await
    }
}

//! The registry's duty to carry out the work on filesets, a step in one shard at a time.
//!
//! Any stage can be run again from its start. A move goes:
//!
//! 1. The source freezes the fileset, and its writers are fenced. Up to here, it can be called off.
//! 2. The records are copied from one of the source's replicas. Then the source stops answering
//!    for the fileset, and recalls its leases.
//! 3. The shard map names the destination, which starts to answer. The source drops its records.

use std::rc::Rc;
use std::time::Duration;

use flashweave_proto::fileset_step::Action;
use flashweave_proto::fileset_work::Task;
use flashweave_proto::{
    Adopt, AdvanceWork, Arrive, CheckRoom, Cluster, Code, CreateFileset, Done, DriveSite, Failure,
    FilesetStep, FilesetWork, GetDeparture, GroupId, Inode, Junction, KeyValue, LastStep, MakeRoot,
    ReadFrozen, Release, WorkStage,
};
use flashweave_raft_meta::Group;
use flashweave_reactor::Handle;
use flashweave_rpc::{Quorum, Session};
use futures_lite::future::zip;

use crate::failures::still_starting;
use crate::group::duty::{ROUND, report};
use crate::group::handles::GroupHandles;
use crate::group::log::propose;
use crate::process::registry_reader::RegistryReader;
use crate::process::shards::LocalShards;

/// A target that has not confirmed a fence by then is taken to be down, and the move is called off.
const FENCING: Duration = Duration::from_secs(10);

/// The steps of one work in one shard.
struct Steps<'a> {
    work: &'a FilesetWork,
    session: Session,
}

impl Steps<'_> {
    async fn take(&self, action: Action) -> Result<Inode, Failure> {
        let (serial, fileset) = (self.work.serial, self.work.fileset.root.fileset());
        self.session.change(FilesetStep { serial, fileset, action: Some(action) }).await
    }

    /// Takes a work's first step. The inner error is the shard's final refusal, and the outer one
    /// is worth a retry.
    async fn attempt(&self, action: Action) -> Result<Result<Inode, Failure>, Failure> {
        use Code::{
            Busy, Exists, Invalid, NameTooLong, NotDirectory, NotEmpty, NotFound, ReadOnly,
            TooLarge,
        };
        match self.take(action).await {
            Err(it)
                if !matches!(
                    it.code(),
                    Busy | Exists
                        | Invalid
                        | NameTooLong
                        | NotDirectory
                        | NotEmpty
                        | NotFound
                        | ReadOnly
                        | TooLarge
                ) =>
            {
                Err(it)
            }
            outcome => Ok(outcome),
        }
    }
}

/// Creates, removes and moves filesets, by calls to the shards' leaders.
pub(crate) struct FilesetWorker {
    handle: Handle,
    quorum: Rc<Quorum>,
    shards: Rc<LocalShards>,
    registry: Rc<RegistryReader>,
    group: Rc<Group>,
}

impl FilesetWorker {
    pub(crate) fn new(handles: &GroupHandles) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            quorum: handles.process.quorum.clone(),
            shards: handles.process.shards.clone(),
            registry: handles.registry.clone(),
            group: handles.group.clone(),
        }
    }

    pub(crate) async fn keep_working(&self) {
        let pending =
            || self.registry.map().ok().and_then(|map| map.cluster.pending_work().cloned());
        loop {
            self.handle.timeout(4 * ROUND, self.registry.wait_until(|| pending().is_some())).await;
            let Some(work) = pending() else { continue };
            let other = if let Some(Task::MoveTo(to)) = work.task { to } else { work.parent_shard };
            let [own, other] = [work.fileset.shard, other]
                .map(|it| Steps { work: &work, session: Session::new(&self.quorum, it) });
            let outcome = async {
                let (to, failure) = self.run_stage(&own, &other).await?;
                let advance =
                    AdvanceWork { serial: work.serial, from: work.stage, to: to.into(), failure };
                propose::<Done>(&self.group, advance).await
            };
            let outcome = outcome.await;
            zip(own.session.close(), other.session.close()).await;
            if outcome.is_err() {
                report("changing a fileset", outcome);
                self.handle.sleep(ROUND).await;
            }
        }
    }

    /// Returns the next stage. `other` is the shard above, or the one that the fileset moves to.
    async fn run_stage(
        &self,
        own: &Steps<'_>,
        other: &Steps<'_>,
    ) -> Result<(WorkStage, Option<Failure>), Failure> {
        let work = own.work;
        let junction = Junction { at: work.at.clone(), root: work.fileset.root };
        let refusal = match (work.task.as_ref().ok_or(Code::Internal)?, work.stage()) {
            (Task::Create(create), _) => match other.attempt(Action::Graft(junction)).await? {
                Ok(above) => own.take(make_root(work, create, above)).await.map(|_| None)?,
                Err(refusal) => Some(refusal),
            },
            (Task::Remove(_), _) => match own.attempt(Action::Dissolve(Done {})).await? {
                Ok(_) => other.take(Action::Prune(junction)).await.map(|_| None)?,
                Err(refusal) => Some(refusal),
            },
            (Task::MoveTo(to), WorkStage::Begun) => {
                let get = GetDeparture { fileset: work.fileset.root.fileset(), serial: None };
                let files = self.shards.ask(work.fileset.shard, get).await?.files;
                match self.shards.ask(*to, CheckRoom { files }).await {
                    Err(refusal) if refusal.code() == Code::NoSpace => {
                        return Ok((WorkStage::Aborted, Some(refusal)));
                    }
                    outcome => outcome?,
                };
                match own.attempt(Action::Freeze(Done {})).await? {
                    Ok(_) => return self.await_fences(work).await,
                    Err(refusal) => Some(refusal),
                }
            }
            (Task::MoveTo(_), WorkStage::Copying) => {
                self.copy(own, other).await?;
                own.take(Action::Leave(Done {})).await?;
                return Ok((WorkStage::Switched, None));
            }
            (Task::MoveTo(_), WorkStage::Switched) => {
                other.take(Action::Settle(Done {})).await?;
                let release = |part: Vec<KeyValue>| {
                    Action::Release(Release { keys: part.into_iter().map(|it| it.key).collect() })
                };
                self.send_records(own, true, release).await?;
                own.take(Action::Settle(Done {})).await.map(|_| None)?
            }
            (Task::MoveTo(_), _) => own.take(Action::Settle(Done {})).await.map(|_| None)?,
        };
        Ok((WorkStage::Ended, refusal))
    }

    async fn await_fences(
        &self,
        work: &FilesetWork,
    ) -> Result<(WorkStage, Option<Failure>), Failure> {
        let deadline = self.handle.now() + FENCING;
        while self.departure(work).await?.is_none() {
            if self.handle.now() > deadline {
                let message = "a target that its files were being written to does not answer; bring that back, or remove it";
                return Ok((WorkStage::Aborted, Some(Failure::new(Code::Unreachable, message))));
            }
            self.handle.sleep(ROUND / 5).await;
        }
        Ok((WorkStage::Copying, None))
    }

    async fn copy(&self, source: &Steps<'_>, destination: &Steps<'_>) -> Result<(), Failure> {
        let arrive = self.departure(source.work).await?.ok_or_else(still_starting)?;
        destination.take(Action::Arrive(arrive)).await?;
        let drives: Vec<_> = self
            .registry
            .map()?
            .drives
            .iter()
            .map(|it| DriveSite { drive: it.id, target: it.target })
            .collect();
        self.send_records(destination, false, |records| {
            Action::Adopt(Adopt { records, drives: drives.clone() })
        })
        .await
    }

    async fn send_records(
        &self,
        to: &Steps<'_>,
        leaving: bool,
        action: impl Fn(Vec<KeyValue>) -> Action,
    ) -> Result<(), Failure> {
        let (FilesetWork { serial, fileset, .. }, transfer) = (to.work, self.handle.random());
        for sequence in 0.. {
            let (serial, id) = (*serial, fileset.root.fileset());
            let read = ReadFrozen { fileset: id, serial, leaving, transfer, sequence };
            let part = self.shards.ask(fileset.shard, read).await?;
            to.take(action(part.records)).await?;
            if part.is_last {
                break;
            }
        }
        Ok(())
    }

    /// What the destination must know first, once the targets have shut out the frozen fileset's
    /// writers.
    async fn departure(&self, work: &FilesetWork) -> Result<Option<Arrive>, Failure> {
        let get = GetDeparture { fileset: work.fileset.root.fileset(), serial: Some(work.serial) };
        Ok(self.shards.ask(work.fileset.shard, get).await?.arrive)
    }
}

/// Whether the work can go on from these last steps of the shards, which are given in their order.
///
/// In a running cluster it always can. One node's replicas may each have stopped elsewhere.
pub(crate) fn are_in_step(cluster: &Cluster, steps: &[LastStep]) -> bool {
    let (pending, serial) =
        (cluster.pending_work(), cluster.work.as_ref().map_or(0, |it| it.serial));
    let is_astray = |it: &LastStep| {
        it.serial > serial || it.transit.is_some() && (it.serial < serial || pending.is_none())
    };
    if steps.iter().any(is_astray) {
        return false;
    }
    let Some(work) = pending else { return true };
    let rank = |shard: GroupId| {
        let last = steps.get(shard.number() as usize - 1);
        last.filter(|it| it.serial == serial).map_or(0, |it| it.rank)
    };
    let (own, above) = (rank(work.fileset.shard), rank(work.parent_shard));
    let [frozen, left, settled] =
        [Action::Freeze, Action::Leave, Action::Settle].map(|it| it(Done {}).rank());
    match (&work.task, work.stage()) {
        (Some(Task::Create(_)), _) => own == 0 || above > 0,
        (Some(Task::MoveTo(to)), WorkStage::Begun) => own <= frozen && rank(*to) == 0,
        (Some(Task::MoveTo(to)), WorkStage::Copying) => {
            (frozen..=left).contains(&own) && rank(*to) < left
        }
        // Nothing else shows that the destination has all the records.
        (Some(Task::MoveTo(to)), WorkStage::Switched) => own >= frozen && rank(*to) == settled,
        (Some(Task::MoveTo(to)), _) => rank(*to) == 0,
        _ => above == 0 || own > 0,
    }
}

fn make_root(work: &FilesetWork, create: &CreateFileset, above: Inode) -> Action {
    let &CreateFileset { mode, uid, gid, .. } = create;
    let mut root = Inode {
        mode,
        uid,
        gid,
        parent: Some(above.id),
        layout: above.layout.clone(),
        ..Inode::junction(work.fileset.root)
    };
    root.inherit_group(&above);
    Action::MakeRoot(MakeRoot { root, tenant: work.fileset.tenant.unwrap_or_default() })
}

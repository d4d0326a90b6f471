//! A mount's log: the changes that it has shown before their commit, in order.
//!
//! One batch is on its way at a time, and takes all that has gathered behind the last. So the shards apply
//! the steps in order, and what survives a crash is a prefix. A step that fails takes the later ones
//! with it, since they may depend on it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use event_listener::Event;
use flashweave_proto::file_outcome::Outcome;
use flashweave_proto::limits::MAX_UNSENT_STEPS;
use flashweave_proto::{Batched, Code, Failure, FilesetId, Inode, Step};
use futures_util::future::LocalBoxFuture;

use super::commit::Committer;
use super::run::Draft;
use crate::meta::{MetaClient, RETRY_PAUSE, Result, UnsentChanges};

/// How long steps gather while nobody waits for them. A small file is written and closed in less, so
/// its creation needs no commit of its own.
const GATHERING: Duration = Duration::from_millis(5);
/// Even if each of these steps is a symlink with the longest target, they fit one change.
const BATCH_STEPS: usize = 512;

/// What has become of a step.
pub(crate) struct Fate {
    /// For a write, the file as the write has left it.
    pub(crate) outcome: Result<Option<Inode>>,
    /// The step's data, if that has certainly not been committed.
    pub(crate) unused: Option<Draft>,
}

struct Entry {
    fileset: FilesetId,
    step: Step,
    draft: Draft,
    done: Box<dyn FnOnce(Fate)>,
}

/// The queue of steps, and the task that sends them.
pub(crate) struct ChangeLog {
    meta: Rc<MetaClient>,
    committer: Rc<Committer>,
    unsent: RefCell<VecDeque<Entry>>,
    /// Steps are numbered from 1. These are the last that was appended, the last that somebody waits
    /// for, and the last whose fate is known.
    appended: Cell<u64>,
    awaited: Cell<u64>,
    settled: Cell<u64>,
    limit: Cell<u64>,
    last_fileset: Cell<Option<FilesetId>>,
    /// How often steps have been lost, and why they last were.
    losses: Cell<u64>,
    last_loss: RefCell<Option<Failure>>,
    is_sending: Cell<bool>,
    urged: Event,
    progressed: Event,
}

impl ChangeLog {
    pub(crate) fn new(meta: &Rc<MetaClient>, committer: &Rc<Committer>) -> Rc<Self> {
        Rc::new(Self {
            meta: meta.clone(),
            committer: committer.clone(),
            unsent: RefCell::default(),
            appended: Cell::new(0),
            awaited: Cell::new(0),
            settled: Cell::new(0),
            limit: Cell::new(MAX_UNSENT_STEPS),
            last_fileset: Cell::new(None),
            losses: Cell::new(0),
            last_loss: RefCell::default(),
            is_sending: Cell::new(false),
            urged: Event::new(),
            progressed: Event::new(),
        })
    }

    /// Whether every step's fate is known.
    pub(crate) fn is_empty(&self) -> bool {
        self.settled.get() == self.appended.get()
    }

    /// Whether its last step is in this fileset, and is not settled. A step in another fileset could hold
    /// the log up for as long as that fileset moves, or its shard is down.
    pub(crate) fn ends_in(&self, fileset: FilesetId) -> bool {
        !self.is_empty() && self.last_fileset.get() == Some(fileset)
    }

    /// How often steps have been lost.
    pub(crate) fn losses(&self) -> u64 {
        self.losses.get()
    }

    /// Fails if steps have been lost since [`ChangeLog::losses`] gave this count.
    pub(crate) fn check_since(&self, losses: u64) -> Result<()> {
        let cause = self.last_loss.borrow().clone().filter(|_| self.losses.get() > losses);
        cause.map_or(Ok(()), |cause| {
            Err(Failure::new(
                cause.code(),
                format!("an earlier change of this mount is lost: {cause}"),
            ))
        })
    }

    /// The number that the next step will have.
    pub(crate) fn next_number(&self) -> u64 {
        self.appended.get() + 1
    }

    /// Sets how many steps the log should hold at most, if that is fewer than usual.
    pub(crate) fn set_limit(&self, steps: Option<u64>) {
        self.limit.set(steps.unwrap_or(u64::MAX).clamp(1, MAX_UNSENT_STEPS));
    }

    /// Waits until the log has room for a step.
    pub(crate) async fn room(&self) {
        while self.appended.get() - self.settled.get() >= self.limit.get() {
            self.settle(self.settled.get() + 1).await;
        }
    }

    /// Appends a step. A write has its data in `draft`, and no action. `done` is told the step's fate,
    /// before anyone who waits for the log goes on.
    pub(crate) fn append(
        self: &Rc<Self>,
        fileset: FilesetId,
        step: Step,
        draft: Draft,
        done: impl FnOnce(Fate) + 'static,
    ) {
        self.appended.set(self.next_number());
        self.last_fileset.set(Some(fileset));
        if step.shown_ns.is_none() || self.unsent.borrow().len() + 1 >= BATCH_STEPS {
            self.urge(self.appended.get());
        }
        self.unsent.borrow_mut().push_back(Entry { fileset, step, draft, done: Box::new(done) });
        if !self.is_sending.replace(true) {
            self.meta.handle().detach(self.clone().send_all());
        }
    }

    /// Waits until the fate of all steps so far is known.
    pub(crate) async fn flush(&self) {
        self.settle(self.appended.get()).await;
    }

    async fn settle(&self, number: u64) {
        while self.settled.get() < number {
            self.urge(number);
            self.progressed.listen().await;
        }
    }

    fn urge(&self, number: u64) {
        self.awaited.set(self.awaited.get().max(number));
        self.urged.notify(1);
    }

    async fn send_all(self: Rc<Self>) {
        while !self.is_empty() {
            if self.awaited.get() <= self.settled.get() {
                self.meta.handle().timeout(GATHERING, self.urged.listen()).await;
            }
            self.send_batch().await;
            self.progressed.notify(usize::MAX);
        }
        self.is_sending.set(false);
    }

    async fn send_batch(&self) {
        let (mut steps, mut drafts, mut dones) = (Vec::new(), Vec::new(), Vec::new());
        let Some(fileset) = self.unsent.borrow().front().map(|it| it.fileset) else { return };
        let next = || self.unsent.borrow_mut().pop_front_if(|it| it.fileset == fileset);
        for Entry { step, draft, done, .. } in std::iter::from_fn(next).take(BATCH_STEPS) {
            steps.push(step);
            drafts.push(draft);
            dones.push(done);
        }
        let answer = self.committer.commit_steps(fileset, &steps, &mut drafts).await;
        let is_known = !answer.as_ref().is_err_and(may_have_been_applied);
        let Batched { applied, failure, writes } = answer
            .unwrap_or_else(|failure| Batched { failure: Some(failure), ..Batched::default() });
        let mut entries = Vec::from_iter(steps.into_iter().zip(drafts).zip(dones));
        // Another mount has got a directory that this one had lost, and the leader is recalling that.
        let is_held_up = failure.as_ref().is_some_and(|it| it.code() == Code::Delegated);
        if is_held_up {
            for ((step, draft), done) in entries.drain(entries.len().min(applied as usize)..).rev()
            {
                self.unsent.borrow_mut().push_front(Entry { fileset, step, draft, done });
            }
        }
        let failure = failure.filter(|_| !is_held_up);
        if failure.is_some() {
            self.losses.update(|count| count + 1);
            self.last_loss.replace(failure.clone());
        }
        let mut writes = writes.into_iter().map(|it| it.outcome);
        for (at, ((step, draft), done)) in (0..).zip(entries) {
            let outcome = match (&step.action, draft.refusal()) {
                _ if at >= applied => Err(failure.clone().unwrap_or(Code::Internal.into())),
                (Some(_), _) => Ok(None),
                (None, Some(refusal)) => Err(refusal),
                (None, None) => match writes.next().flatten() {
                    Some(Outcome::Inode(inode)) => Ok(Some(inode)),
                    Some(Outcome::Failure(failure)) => Err(failure),
                    None => Err(Code::Internal.into()),
                },
            };
            let unused = (outcome.is_err() && is_known).then_some(draft);
            self.finish(done, Fate { outcome, unused });
        }
        if let Some(failure) = failure {
            for Entry { draft, done, .. } in self.unsent.take() {
                self.finish(done, Fate { outcome: Err(failure.clone()), unused: Some(draft) });
            }
        }
        if is_held_up {
            self.meta.handle().sleep(RETRY_PAUSE).await;
        }
    }

    fn finish(&self, done: Box<dyn FnOnce(Fate)>, fate: Fate) {
        self.settled.set(self.settled.get() + 1);
        done(fate);
    }
}

/// Whether a batch that has failed as a whole may have been applied all the same. A refusal for space
/// comes before it is proposed, and after any other failure its answer may have been lost.
fn may_have_been_applied(failure: &Failure) -> bool {
    !matches!(failure.code(), Code::NoSpace | Code::QuotaExceeded)
}

impl UnsentChanges for ChangeLog {
    fn send(self: Rc<Self>) -> Option<LocalBoxFuture<'static, ()>> {
        (!self.is_empty()).then(|| Box::pin(async move { self.flush().await }) as _)
    }
}

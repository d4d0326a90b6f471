//! From runs to a commit: store, flush, commit. After a failure, all three are done again elsewhere.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use flashweave_proto::file_change::Subject;
use flashweave_proto::file_outcome::Outcome;
use flashweave_proto::{
    Batch, Batched, Code, Commit, Create, FileChange, FilesetId, Inode, Layout, Rpc, Step, WriterId,
};
use flashweave_segment::PooledBuffer;

use super::run::{Draft, Run};
use super::stream::{Stored, Stream};
use super::writer::{ShardWriter, ShardWriters};
use crate::data::budget::Permit;
use crate::meta::{Journey, MetaClient, Meters, Result, Retries};

/// Makes runs durable and commits them. It owns the client's writers, and the streams that files share.
pub(crate) struct Committer {
    meta: Rc<MetaClient>,
    meters: Rc<Meters>,
    shared_streams: RefCell<BTreeMap<(FilesetId, Layout), Rc<Stream>>>,
    writers: Rc<ShardWriters>,
}

impl Committer {
    pub(crate) fn new(meta: &Rc<MetaClient>, meters: &Rc<Meters>, writers: ShardWriters) -> Self {
        let (meta, meters, writers) = (meta.clone(), meters.clone(), Rc::new(writers));
        Self { meta, meters, shared_streams: RefCell::default(), writers }
    }

    pub(crate) fn writers(&self) -> &ShardWriters {
        &self.writers
    }

    /// The stream that packs the small files of one fileset and layout side by side.
    pub(crate) fn shared_stream(&self, fileset: FilesetId, layout: Layout) -> Rc<Stream> {
        self.shared_streams
            .borrow_mut()
            .entry((fileset, layout))
            .or_insert_with_key(|(_, layout)| Stream::shared(fileset, layout.clone()))
            .clone()
    }

    /// Lets go of the streams and writers that nothing has used since the last call. An idle stream holds
    /// a segment, which counts against the tenant and cannot be compacted.
    pub(crate) fn release_idle(&self) {
        self.shared_streams.borrow_mut().retain(|_, stream| stream.take_was_used());
        self.writers.retire_idle();
    }

    /// Lets go of all streams and writers. Each ends when its last run has gone.
    pub(crate) fn release_all(&self) {
        self.shared_streams.take();
        self.writers.retire_all();
    }

    /// Starts to store the first `len` bytes of a buffer. Without a stream they will go into the inode.
    /// `is_waiting` says that a commit of little else is about to follow.
    pub(crate) fn start_run(
        &self,
        offset: u64,
        buffer: PooledBuffer,
        len: usize,
        permit: Permit,
        stream: Option<Rc<Stream>>,
        is_waiting: bool,
    ) -> Run {
        self.meters.count_written(len);
        Run::start(&self.writers, offset, buffer, len, permit, stream, is_waiting)
    }

    /// Creates a file, a directory or a symlink that has no data to store.
    pub(crate) async fn create(&self, mut create: Create) -> Result<Inode> {
        let mut journey = Journey::default();
        self.meta.shorten(&mut create.at).await?;
        loop {
            let fileset = self.meta.aim(&mut create.at);
            let change = FileChange {
                subject: Some(Subject::Create(create.clone())),
                ..FileChange::default()
            };
            match self.commit_one(fileset, Draft::new(change, Vec::new())).await {
                Err(failure) => {
                    Box::pin(self.meta.redirect(&mut create.at, failure, &mut journey)).await?
                }
                created => return created,
            }
        }
    }

    pub(crate) async fn commit_one(&self, fileset: FilesetId, draft: Draft) -> Result<Inode> {
        self.commit(fileset, vec![draft]).await?.pop().ok_or(Code::Internal)?
    }

    /// Commits to one fileset in one Raft entry, and returns each file's outcome.
    pub(crate) async fn commit(
        &self,
        fileset: FilesetId,
        mut drafts: Vec<Draft>,
    ) -> Result<Vec<Result<Inode>>> {
        let commit = |writer, drafts: &[Draft]| Commit {
            writer,
            files: drafts.iter().filter_map(Draft::change).collect(),
        };
        let committed = self.store_and_send(fileset, &mut drafts, commit).await?;
        let mut outcomes = committed.files.into_iter().map(|file| match file.outcome {
            Some(Outcome::Inode(inode)) => Ok(inode),
            Some(Outcome::Failure(failure)) => Err(failure),
            None => Err(Code::Internal.into()),
        });
        let outcome = |draft: &Draft| draft.refusal().map(Err).or_else(|| outcomes.next());
        Ok(drafts.iter().map(outcome).collect::<Option<_>>().ok_or(Code::Internal)?)
    }

    /// Commits steps of the log in one Raft entry. A step without an action writes its draft.
    pub(super) async fn commit_steps(
        &self,
        fileset: FilesetId,
        steps: &[Step],
        drafts: &mut [Draft],
    ) -> Result<Batched> {
        let whole = |(step, draft): (&Step, &Draft)| Step {
            action: step.action.clone().or_else(|| Some(draft.action())),
            ..*step
        };
        let batch = |writer, drafts: &[Draft]| Batch {
            writer,
            steps: steps.iter().zip(drafts).map(whole).collect(),
        };
        self.store_and_send(fileset, drafts, batch).await
    }

    /// Makes the drafts durable, and sends the change that `change` makes of them and their writer.
    async fn store_and_send<R: Rpc>(
        &self,
        fileset: FilesetId,
        drafts: &mut [Draft],
        change: impl Fn(Option<WriterId>, &[Draft]) -> R,
    ) -> Result<R::Reply> {
        let (mut retries, mut journey) = (Retries::default(), Journey::default());
        loop {
            match self.try_commit(fileset, drafts, &change).await {
                Err(failure) if failure.code() == Code::Moved => {
                    Box::pin(self.meta.await_route(fileset, failure, &mut journey)).await?
                }
                // Both codes mean that the commit was certainly not applied.
                Err(failure) if matches!(failure.code(), Code::LeaseLost | Code::Busy) => {
                    retries.after(self.meta.quorum(), failure).await?
                }
                outcome => return outcome,
            }
        }
    }

    /// Stores and flushes the runs. Returns the writer of their blobs, or `None` if all are inline.
    pub(crate) async fn make_durable(
        &self,
        drafts: &mut [Draft],
    ) -> Result<Option<Rc<ShardWriter>>> {
        self.store_all(drafts).await?;
        let blobs = || drafts.iter().flat_map(Draft::blobs);
        let writer = blobs().next().map(|stored| stored.lease.writer().clone());
        // The blobs have two writers only if the first was abandoned, or the fileset has moved in between.
        let is_usable = |it: &ShardWriter| {
            !it.is_abandoned() && writer.as_ref().is_some_and(|first| first.shard() == it.shard())
        };
        if !blobs().all(|stored| is_usable(stored.lease.writer())) {
            let shard = blobs().last().map(|stored| stored.lease.writer().shard());
            blobs()
                .map(|stored| stored.lease.writer())
                .filter(|it| Some(it.shard()) != shard)
                .for_each(|it| it.abandon());
            return Err(Code::LeaseLost.into());
        }
        let cached = || blobs().filter(|stored| !stored.is_durable.get());
        if let Some(writer) = writer.as_ref().filter(|_| cached().next().is_some()) {
            self.flush(writer, cached()).await?;
            blobs().for_each(|stored| stored.is_durable.set(true));
        }
        Ok(writer)
    }

    async fn try_commit<R: Rpc>(
        &self,
        fileset: FilesetId,
        drafts: &mut [Draft],
        change: impl Fn(Option<WriterId>, &[Draft]) -> R,
    ) -> Result<R::Reply> {
        let writer = self.make_durable(drafts).await?;
        let change = change(writer.as_ref().map(|it| it.id()), drafts);
        let shard = writer.as_ref().map_or(self.meta.shard_of(fileset), |it| it.shard());
        let answer = self.meta.change_in(shard, change).await;
        answer.inspect_err(|failure| writer.iter().for_each(|it| it.heed(failure)))
    }

    async fn store_all(&self, drafts: &mut [Draft]) -> Result<()> {
        drafts.iter_mut().for_each(|draft| draft.start_storing(&self.writers));
        let mut outcome = Ok(());
        for draft in drafts {
            outcome = outcome.and(draft.finish_storing().await);
        }
        outcome
    }

    async fn flush(
        &self,
        writer: &ShardWriter,
        blobs: impl Iterator<Item = &Stored>,
    ) -> Result<()> {
        let (mut drives, mut segments) = (BTreeSet::new(), Vec::new());
        for Stored { lease, place, .. } in blobs {
            drives.extend(lease.appender().drives(place));
            segments.push(lease.appender().segment());
        }
        segments.dedup_by_key(|segment| segment.id);
        let map = self.meta.maps().covering(segments.into_iter()).await?;
        writer
            .io()
            .flush(&map, &drives)
            .await
            .map_err(|error| self.writers.write_failed(writer, &error))
    }
}

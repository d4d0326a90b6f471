//! Written bytes on their way to a commit.

use std::rc::Rc;

use bytes::Bytes;
use flashweave_proto::limits::MAX_INLINE_BYTES;
use flashweave_proto::piece::Content;
use flashweave_proto::step::Action;
use flashweave_proto::{Code, Failure, FileChange, MarkTorn, NewBlob, Piece};
use flashweave_reactor::Task;
use flashweave_segment::PooledBuffer;
use futures_channel::oneshot;
use futures_util::future::OptionFuture;

use super::stream::{Stored, Stream};
use super::writer::ShardWriters;
use crate::data::budget::Permit;
use crate::meta::Result;

/// Bytes that lie together in a file, from when they are written until they are committed.
pub(crate) struct Run {
    offset: u64,
    len: usize,
    /// The bytes, padded to whole blocks.
    blocks: Bytes,
    /// Where the bytes are stored, or `None` if they go into the inode.
    stream: Option<Rc<Stream>>,
    storing: Option<Task<Result<Vec<Stored>>>>,
    stored: Vec<Stored>,
    /// Wakes when the run has been given its space in a segment.
    placed: Option<oneshot::Receiver<()>>,
    _permit: Permit,
}

/// One file's part in a commit. `change` gets its pieces from `runs`.
#[derive(Default)]
pub(crate) struct Draft {
    change: FileChange,
    runs: Vec<Run>,
    /// Why the file's data cannot be stored. The other files of the commit go on without it.
    refusal: Option<Failure>,
}

impl Draft {
    pub(crate) fn new(change: FileChange, mut runs: Vec<Run>) -> Self {
        if change.append {
            runs.iter_mut().fold(0, |offset, run| {
                run.offset = offset;
                offset + run.len as u64
            });
        }
        Self { change, runs, refusal: None }
    }

    pub(crate) fn refused(failure: Failure) -> Self {
        Self { change: FileChange::default(), runs: Vec::new(), refusal: Some(failure) }
    }

    /// Where the runs were stored.
    pub(crate) fn pieces(&self) -> Result<Vec<Piece>> {
        let pieces = || Ok(self.runs.iter().flat_map(Run::pieces).collect());
        self.refusal.clone().map_or_else(pieces, Err)
    }

    /// The change that commits the stored runs, or `None` if the draft has been refused.
    pub(super) fn change(&self) -> Option<FileChange> {
        Some(FileChange { pieces: self.pieces().ok()?, ..self.change.clone() })
    }

    /// The step that commits the stored runs. If the draft has been refused, it marks the file as torn.
    pub(super) fn action(&self) -> Action {
        let torn = || MarkTorn { inode: self.change.base().unwrap_or_default(), torn: true };
        self.change().map_or_else(|| Action::MarkTorn(torn()), Action::File)
    }

    pub(crate) fn refusal(&self) -> Option<Failure> {
        self.refusal.clone()
    }

    pub(super) fn blobs(&self) -> impl Iterator<Item = &Stored> {
        self.runs.iter().flat_map(|run| &run.stored)
    }

    /// Starts to store again the runs whose writer has been abandoned, or that have failed.
    pub(super) fn start_storing(&mut self, writers: &Rc<ShardWriters>) {
        self.runs.iter_mut().for_each(|run| run.store(writers, false));
    }

    /// Waits for every run, even after one has failed, since cancelling a write would cost a fence.
    pub(super) async fn finish_storing(&mut self) -> Result<()> {
        let mut failure = None;
        for run in &mut self.runs {
            match OptionFuture::from(run.storing.take()).await {
                Some(Ok(stored)) => run.stored = stored,
                Some(Err(error)) if matches!(error.code(), Code::NoSpace | Code::Invalid) => {
                    self.refusal = Some(error)
                }
                Some(Err(error)) => failure = failure.or(Some(error)),
                None => {}
            }
        }
        if self.refusal.is_some() {
            self.runs.clear();
        }
        failure.map_or(Ok(()), Err)
    }
}

impl Run {
    /// Starts to store the first `len` bytes of a buffer.
    pub(super) fn start(
        writers: &Rc<ShardWriters>,
        offset: u64,
        buffer: PooledBuffer,
        len: usize,
        permit: Permit,
        stream: Option<Rc<Stream>>,
        is_waiting: bool,
    ) -> Self {
        let mut run = Self {
            offset,
            len,
            blocks: buffer.freeze(len),
            stream,
            storing: None,
            stored: Vec::new(),
            placed: None,
            _permit: permit,
        };
        run.store(writers, is_waiting);
        run
    }

    pub(crate) fn fits_inode(offset: u64, len: usize) -> bool {
        offset + len as u64 <= MAX_INLINE_BYTES as u64
    }

    pub(super) fn bytes(&self) -> u64 {
        self.len as u64
    }

    pub(super) fn take_placement(&mut self) -> Option<oneshot::Receiver<()>> {
        self.placed.take()
    }

    /// Starts to store the run, unless that is under way or was done by a writer that can still commit.
    fn store(&mut self, writers: &Rc<ShardWriters>, is_waiting: bool) {
        if self.stored.iter().any(|stored| stored.lease.writer().is_abandoned()) {
            self.stored.clear();
        }
        if let Some(stream) =
            self.stream.clone().filter(|_| self.storing.is_none() && self.stored.is_empty())
        {
            let (own, blocks, len) = (writers.clone(), self.blocks.clone(), self.len);
            let (sender, placed) = oneshot::channel();
            self.placed = Some(placed);
            self.storing =
                Some(writers.meta().handle().spawn(async move {
                    stream.store(&own, &blocks, len, sender, is_waiting).await
                }));
        }
    }

    fn pieces(&self) -> Vec<Piece> {
        if self.stream.is_none() {
            return vec![Piece {
                offset: self.offset,
                content: Some(Content::Inline(self.blocks[..self.len].to_vec())),
            }];
        }
        let mut end = self.offset;
        let piece = |Stored { lease, place, .. }: &Stored| {
            let offset = end;
            end += u64::from(place.length);
            Piece {
                offset,
                content: Some(Content::Blob(NewBlob {
                    place: *place,
                    epoch: lease.appender().segment().epoch,
                })),
            }
        };
        self.stored.iter().map(piece).collect()
    }
}

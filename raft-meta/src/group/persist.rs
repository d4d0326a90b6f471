//! Writing the log, and compacting it.

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use flashweave_proto::{LogBatch, LogPosition, RaftEntry};
use raft::Ready;
use raft::eraftpb::Message;

use super::Group;
use crate::log::Entries;
use crate::{Error, wire};

/// This fraction of the log's size limit stays after a compaction.
const KEPT_DIVISOR: u64 = 8;
/// For how long the reactor polls once a write has begun: until a fast disk has synced it, and the next
/// change of a busy client has come.
const AWAKE: Duration = Duration::from_micros(400);

/// What Raft has asked to be stored since the last write. A leader's `max_uncommitted_size` bounds
/// its own, and its `max_inflight_msgs` bounds a follower's.
#[derive(Default)]
pub(super) struct Unsaved {
    /// The number of the last `Ready` in it, or zero.
    ready: u64,
    must_write: bool,
    entries: Vec<RaftEntry>,
    snapshot: Option<LogPosition>,
    /// Messages that may be sent only when the rest is durable.
    messages: Vec<Message>,
    /// The store is durable up to this index, so the log need no longer hold it.
    pub(super) checkpoint: Option<u64>,
}

impl Unsaved {
    /// Takes what must be stored from a `Ready`, and puts it into the log in memory at once.
    pub(super) fn add(&mut self, ready: &mut Ready, log: &mut Entries) {
        self.ready = ready.number();
        self.must_write |= ready.must_sync();
        if let Some(position) = wire::snapshot_position(ready.snapshot()) {
            log.restart_at(position);
            self.snapshot = Some(position);
        }
        for entry in ready.take_entries().into_iter().map(wire::entry_from_raft) {
            log.append(entry.clone());
            self.entries.push(entry);
        }
        if let Some(state) = ready.hs() {
            (log.term, log.vote) = (state.term, state.vote);
        }
        self.messages.extend(ready.take_persisted_messages());
    }
}

impl Group {
    pub(super) async fn persist(self: Rc<Self>) -> Result<Infallible, Error> {
        let mut file = self.log_file.take().expect("a group is run once");
        // The size of the file when a checkpoint was last asked for, or when it was last rewritten.
        let mut settled_bytes = 0;
        loop {
            let unsaved = self.unsaved.take();
            if unsaved.ready == 0 && unsaved.checkpoint.is_none() {
                self.log_has_work.listen().await;
                continue;
            }
            let rewrite = unsaved.snapshot.is_some() || unsaved.checkpoint.is_some();
            if rewrite || unsaved.must_write {
                let batch = self.next_batch(rewrite, unsaved.checkpoint, unsaved.entries);
                if let Some(position) = unsaved.snapshot {
                    self.install_snapshot(position).await?;
                }
                let salt = self.handle.random();
                self.handle.stay_awake(AWAKE);
                let write = move || {
                    if rewrite { file.rewrite(&batch, salt) } else { file.append(&batch) }
                        .map(|()| file)
                };
                file = self.handle.blocking(write).await.map_err(Error::Log)?;
            }
            if rewrite {
                settled_bytes = file.bytes();
            } else if file.bytes() > settled_bytes + self.log_bytes {
                settled_bytes = file.bytes();
                self.ask_for_checkpoint();
            }
            if unsaved.ready != 0 {
                self.with_raft(|raft| raft.on_persist_ready(unsaved.ready));
            }
            if let Some(position) = unsaved.snapshot {
                self.with_raft(|raft| raft.advance_apply_to(position.index));
            }
            self.send(unsaved.messages);
        }
    }

    fn next_batch(
        &self,
        rewrite: bool,
        checkpoint: Option<u64>,
        entries: Vec<RaftEntry>,
    ) -> LogBatch {
        let limit = checkpoint.map(|checkpoint| checkpoint.min(self.needed_after_snapshots()));
        let mut raft = self.raft.borrow_mut();
        let log = raft.mut_store();
        if let Some(limit) = limit {
            log.compact(limit, self.log_bytes / KEPT_DIVISOR);
        }
        if rewrite {
            log.to_batch()
        } else {
            LogBatch { term: log.term, vote: log.vote, base: None, entries }
        }
    }
}

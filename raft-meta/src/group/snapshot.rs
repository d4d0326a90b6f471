//! Snapshots: a follower that the log has left behind gets the leader's records, in chunks.
//!
//! The follower keeps them aside until the last, which carries Raft's own message. Only if Raft
//! accepts that do they replace its records, in one transaction.

use std::rc::Rc;
use std::time::{Duration, Instant};

use flashweave_proto::{Code, Failure, LogPosition, RaftMessage, SnapshotChunk};
use raft::SnapshotStatus;

use super::Group;
use crate::{Error, View};

const CHUNK_BYTES: usize = 1 << 20;
/// How long the log waits for a follower that has been sent a snapshot, to install it and catch up.
const CATCH_UP: Duration = Duration::from_secs(60);

pub(super) struct Outgoing {
    index: u64,
    /// When the last chunk was taken. It is absent while the snapshot is being sent.
    sent_at: Option<Instant>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Incoming {
    #[default]
    None,
    /// The transfer, and the sequence number of the chunk that is due.
    Receiving(u64, u64),
    /// Raft has accepted the snapshot, so its received records must stay as they are.
    Installing,
}

impl Group {
    /// The index after which followers will need the log, once they have their snapshots.
    pub(super) fn needed_after_snapshots(&self) -> u64 {
        let (raft, now) = (&self.raft.borrow().raft, self.handle.now());
        let mut outgoing = self.outgoing.borrow_mut();
        outgoing.retain(|_, it| it.sent_at.is_none_or(|sent_at| now - sent_at < CATCH_UP));
        let matched = |to| raft.prs().get(to).map_or(u64::MAX, |progress| progress.matched);
        outgoing.iter().map(|(&to, it)| it.index.max(matched(to))).min().unwrap_or(u64::MAX)
    }

    pub(super) fn start_snapshot(self: &Rc<Self>, address: String, mut message: RaftMessage) {
        // Entries may have been applied since Raft asked, but a later snapshot is just as good.
        let (position, view, to) = (self.applied(), self.view(), message.to);
        (message.snapshot, message.members) = (Some(position), Some(self.members()));
        if self.outgoing.borrow().get(&to).is_some_and(|it| it.sent_at.is_none()) {
            return;
        }
        let index = position.index;
        self.outgoing.borrow_mut().insert(to, Outgoing { index, sent_at: None });
        let group = self.clone();
        self.handle.detach(async move {
            let sent = async { group.send_snapshot(&view?, address, message).await }.await;
            let status = if matches!(sent, Ok(true)) {
                let sent_at = Some(group.handle.now());
                group.outgoing.borrow_mut().insert(to, Outgoing { index, sent_at });
                SnapshotStatus::Finish
            } else {
                group.outgoing.borrow_mut().remove(&to);
                SnapshotStatus::Failure
            };
            sent.err().into_iter().for_each(|error| group.fail(error));
            group.with_raft(|raft| raft.report_snapshot(to, status));
        });
    }

    async fn send_snapshot(
        &self,
        view: &View,
        address: String,
        message: RaftMessage,
    ) -> Result<bool, Error> {
        let mut chunk =
            SnapshotChunk { transfer: self.handle.random(), ..SnapshotChunk::default() };
        let mut last_key = Vec::new();
        while self.leads_in.get() == message.term {
            let records = view.export(&last_key, CHUNK_BYTES.min(self.log_bytes as usize))?;
            let Some(last) = records.last() else {
                return Ok(self
                    .transport
                    .send_chunk(
                        address,
                        self.id(),
                        SnapshotChunk { install: Some(message), ..chunk },
                    )
                    .await);
            };
            last_key = last.key.clone();
            if !self
                .transport
                .send_chunk(address.clone(), self.id(), SnapshotChunk { records, ..chunk.clone() })
                .await
            {
                break;
            }
            chunk.sequence += 1;
        }
        Ok(false)
    }

    /// Takes a part of a snapshot from the leader.
    pub async fn receive_chunk(&self, chunk: SnapshotChunk) -> Result<(), Failure> {
        let SnapshotChunk { transfer, sequence, records, install } = chunk;
        let _turn = self.store_turn.acquire().await;
        match self.incoming.get() {
            Incoming::Receiving(current, due) if (current, due) == (transfer, sequence) => {}
            Incoming::None | Incoming::Receiving(..) if sequence == 0 => {}
            _ => return Err(Failure::new(Code::Busy, "that chunk of a snapshot is not due")),
        }
        let store = self.store.clone();
        if let Err(error) = self.handle.blocking(move || store.stage(sequence == 0, &records)).await
        {
            self.fail(error);
            return Err(Code::Internal.into());
        }
        self.incoming.set(Incoming::Receiving(transfer, sequence + 1));
        if let Some(message) = install.filter(|message| message.snapshot.is_some()) {
            self.step_checked(message);
            self.incoming.set(if self.raft.borrow().snap().is_some() {
                Incoming::Installing
            } else {
                Incoming::None
            });
        }
        Ok(())
    }

    pub(super) async fn install_snapshot(&self, position: LogPosition) -> Result<(), Error> {
        let _turns = (self.store_turn.acquire().await, self.apply_turn.acquire().await);
        let store = self.store.clone();
        self.handle.blocking(move || store.install(position)).await?;
        self.raft.borrow_mut().mut_store().applied = position;
        self.adopt_members()?;
        self.incoming.set(Incoming::None);
        self.progressed.notify(usize::MAX);
        tracing::info!("installed a snapshot of group {} at index {}", self.id(), position.index);
        Ok(())
    }

    fn fail(&self, error: Error) {
        self.failure.borrow_mut().get_or_insert(error);
        self.raft_has_work.notify(1);
    }
}

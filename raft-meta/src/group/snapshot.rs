//! Snapshots: a follower that the log has left behind gets the leader's records, in chunks.
//!
//! The follower keeps them aside until the last, which carries Raft's own message. Only if Raft
//! accepts that do they replace its records, in one transaction.

use std::rc::Rc;

use flashweave_proto::{Code, Failure, LogPosition, RaftMessage, SnapshotChunk};
use raft::SnapshotStatus;

use super::Group;
use crate::{Error, View};

const CHUNK_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Incoming {
    #[default]
    None,
    /// The transfer, and the sequence number of the chunk that is due.
    Receiving(u64, u64),
    /// Raft has accepted what is staged, which must now stay as it is.
    Installing,
}

impl Group {
    pub(super) fn start_snapshot(self: &Rc<Self>, mut message: RaftMessage) {
        // Entries may have been applied since Raft asked. A later snapshot serves it as well.
        let (position, view, to) = (self.applied(), self.view(), message.to);
        message.snapshot = Some(position);
        if self.outgoing.borrow().contains_key(&to) {
            return;
        }
        self.outgoing.borrow_mut().insert(to, position.index);
        let group = self.clone();
        self.handle.detach(async move {
            let sent = async { group.send_snapshot(&view?, message).await }.await;
            let status = if matches!(sent, Ok(true)) {
                SnapshotStatus::Finish
            } else {
                SnapshotStatus::Failure
            };
            group.outgoing.borrow_mut().remove(&to);
            sent.err().into_iter().for_each(|error| group.fail(error));
            group.with_raft(|raft| raft.report_snapshot(to, status));
        });
    }

    async fn send_snapshot(&self, view: &View, message: RaftMessage) -> Result<bool, Error> {
        let mut chunk =
            SnapshotChunk { transfer: self.handle.random(), ..SnapshotChunk::default() };
        let mut last_key = Vec::new();
        while self.leads_in.get() == message.term {
            let records = view.export(&last_key, CHUNK_BYTES.min(self.log_bytes as usize))?;
            let Some(last) = records.last() else {
                return Ok(self
                    .transport
                    .send_chunk(
                        self.id(),
                        message.to,
                        SnapshotChunk { install: Some(message), ..chunk },
                    )
                    .await);
            };
            last_key = last.key.clone();
            if !self
                .transport
                .send_chunk(self.id(), message.to, SnapshotChunk { records, ..chunk.clone() })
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
        let _turn = self.store_turn.acquire().await;
        let store = self.store.clone();
        self.handle.blocking(move || store.install(position)).await?;
        self.raft.borrow_mut().mut_store().applied = position;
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

//! Applying committed entries.

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use flashweave_proto::{GroupId, LogEntry, LogPosition, RaftEntry};
use futures_lite::future;
use prost::Message;

use super::write_back::{BACKLOG_BYTES, WRITE_BACK_BYTES};
use super::{Applied, Effects, Group};
use crate::{Error, machine};

/// The most entries' bytes in one batch. The reactor does nothing else while a batch is applied.
const BATCH_BYTES: usize = 256 << 10;

/// How long a shard's follower lets entries gather. Nobody waits for it, and larger batches cost
/// less.
const FOLLOWER_PAUSE: Duration = Duration::from_millis(20);

const PATROL_PAUSE: Duration = Duration::from_millis(100);

impl Group {
    pub(super) async fn apply(self: Rc<Self>) -> Result<Infallible, Error> {
        loop {
            if self.unapplied.borrow().is_empty() {
                self.store_has_work.listen().await;
                if self.leads_in.get() == 0 && self.id() != GroupId::REGISTRY {
                    self.handle.sleep(FOLLOWER_PAUSE).await;
                }
                continue;
            }
            let has_room = || self.store.unwritten_bytes() < BACKLOG_BYTES;
            self.wait_until(|| has_room() && self.members_are_durable.get()).await;
            let turn = self.apply_turn.acquire().await;
            let was_written = self.store.unwritten_bytes() == 0;
            self.apply_batch(&self.next_to_apply())?;
            if was_written || self.store.unwritten_bytes() >= WRITE_BACK_BYTES {
                self.table_has_work.notify(1);
            }
            drop(turn);
            future::yield_now().await;
        }
    }

    /// Reads slowly through a store that was opened unchecked, so that rot is found while the other
    /// replicas are good.
    pub(super) async fn patrol(self: Rc<Self>) -> Result<Infallible, Error> {
        let mut next = self.store.is_unchecked().then(Vec::new);
        while let Some(after) = next {
            self.handle.sleep(PATROL_PAUSE).await;
            next = self.view()?.export(&after, BATCH_BYTES)?.pop().map(|last| last.key);
        }
        future::pending().await
    }

    fn next_to_apply(&self) -> Vec<RaftEntry> {
        let mut unapplied = self.unapplied.borrow_mut();
        let mut bytes = 0;
        let full = unapplied.iter().position(|entry| {
            bytes += entry.data.len();
            bytes >= BATCH_BYTES
        });
        let count = full.map_or(unapplied.len(), |last| last + 1);
        // Skip the entries that a snapshot has overtaken.
        let applied = self.applied().index;
        unapplied.drain(..count).filter(|entry| entry.index > applied).collect()
    }

    fn apply_batch(&self, entries: &[RaftEntry]) -> Result<(), Error> {
        let Some(last) =
            entries.last().map(|last| LogPosition { index: last.index, term: last.term })
        else {
            return Ok(());
        };
        let observer = self.observer.get();
        let mut effects = Vec::new();
        let replies = self.store.apply(last, |change| {
            let commands = entries.iter().filter(|entry| !entry.data.is_empty());
            let replies = commands.map(|entry| {
                let decoded = LogEntry::decode(entry.data.clone()).map_err(|error| {
                    Error::Damaged(format!("log entry {}: {error}", entry.index))
                })?;
                let origin = decoded.origin;
                let reply = machine::apply(change, self.id(), entry.index, decoded)?;
                effects.extend(observer.map(|_| Effects { origin, touched: change.touched() }));
                Ok((entry.index, reply))
            });
            replies.collect::<Result<Vec<_>, Error>>()
        })?;
        if entries.iter().any(RaftEntry::changes_members) {
            // Checkpoint the new members. Replicas that crashed back to older members could all
            // wait for the vote of one that is gone.
            self.members_are_durable.set(false);
            self.ask_for_checkpoint();
            self.adopt_members()?;
        }
        self.with_raft(|raft| {
            raft.mut_store().applied = last;
            raft.advance_apply_to(last.index);
        });
        if let Some(observer) = observer {
            let indexes = entries[0].index..=last.index;
            observer(self, Applied { indexes, leading_term: self.leading_term(), effects })?;
        }
        // Proposals are dropped when the term ends, so an index can only mean the entry that was proposed.
        for (index, reply) in replies {
            if let Some(proposer) = self.proposals.borrow_mut().remove(&index) {
                drop(proposer.send(reply));
            }
        }
        self.progressed.notify(usize::MAX);
        Ok(())
    }
}

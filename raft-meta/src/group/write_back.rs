//! Putting applied changes into the store's file, away from the reactor, and making checkpoints.

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use super::Group;
use crate::Error;

/// Changes are written back when they take this much memory, or when the first is this old.
pub(super) const WRITE_BACK_BYTES: usize = 2 << 20;
const WRITE_BACK_AGE: Duration = Duration::from_millis(500);
/// No entry is applied while this much waits for a write-back.
pub(super) const BACKLOG_BYTES: usize = 4 * WRITE_BACK_BYTES;

impl Group {
    pub(super) fn ask_for_checkpoint(&self) {
        self.wants_checkpoint.set(true);
        self.table_has_work.notify(1);
    }

    pub(super) async fn write_back(self: Rc<Self>) -> Result<Infallible, Error> {
        loop {
            self.wait_for_changes(1).await;
            self.handle.timeout(WRITE_BACK_AGE, self.wait_for_changes(WRITE_BACK_BYTES)).await;
            let _turn = self.store_turn.acquire().await;
            let (store, index) = (self.store.clone(), self.applied().index);
            if self.wants_checkpoint.take() {
                self.handle.blocking(move || store.checkpoint()).await?;
                // A change of members that was applied meanwhile has asked for another checkpoint.
                self.members_are_durable.update(|are| are || !self.wants_checkpoint.get());
                self.unsaved.borrow_mut().checkpoint = Some(index);
                self.log_has_work.notify(1);
            } else {
                self.handle.blocking(move || store.write_back()).await?;
            }
            self.progressed.notify(usize::MAX);
        }
    }

    async fn wait_for_changes(&self, bytes: usize) {
        while !self.wants_checkpoint.get() && self.store.unwritten_bytes() < bytes {
            self.table_has_work.listen().await;
        }
    }
}

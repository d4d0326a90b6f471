//! How a writer that finds a pool full has compaction run at once.

use std::cell::Cell;
use std::time::Duration;

use event_listener::Event;
use flashweave_reactor::Handle;

/// How long a writer that finds the pool full waits to hear whether compaction can help.
const SQUEEZE: Duration = Duration::from_millis(700);

/// Writers that have found a pool full, and the answer to them.
#[derive(Default)]
pub(crate) struct Pressure {
    pub(super) asked: Cell<u64>,
    /// The last request that it has had a step for.
    pub(super) answered: Cell<u64>,
    /// The steps that got further.
    pub(super) steps: Cell<u64>,
    pub(super) was_asked: Event,
    pub(super) was_answered: Event,
}

impl Pressure {
    /// Has compaction run at once, beyond its budget. Tells whether that may yet make room.
    pub(crate) async fn squeeze(&self, handle: &Handle) -> bool {
        let (request, steps) = (self.asked.get() + 1, self.steps.get());
        self.asked.set(request);
        self.was_asked.notify(1);
        let answer = async {
            while self.answered.get() < request {
                self.was_answered.listen().await;
            }
            self.steps.get() > steps
        };
        handle.timeout(SQUEEZE, answer).await.unwrap_or(true)
    }

    /// Whether a writer is waiting for room.
    pub(super) fn is_pressed(&self) -> bool {
        self.asked.get() > self.answered.get()
    }
}

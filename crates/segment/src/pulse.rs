//! Telling a target that is frozen from one that is busy.
//!
//! A Flush may rightly take seconds. But a target that runs answers a Keep Alive at once.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use flashweave_fabric::Error;
use flashweave_fabric::host::Controller;
use flashweave_reactor::{Handle, Turnstile};

/// A target is asked when it has answered nothing for this long.
const QUIET: Duration = Duration::from_millis(500);
const ANSWER: Duration = Duration::from_secs(1);

/// What one writer has heard of one target.
#[derive(Default)]
pub(crate) struct Pulse {
    heard_at: Cell<Option<Instant>>,
    asking: Turnstile<Error>,
}

impl Pulse {
    pub(crate) fn hear(&self, now: Instant) {
        self.heard_at.set(Some(now));
    }

    /// Returns if the target stops answering. While there is no controller, each of its
    /// `portals` gets as long to connect as an answer may take.
    pub(crate) async fn stopped(
        &self,
        handle: &Handle,
        portals: impl Fn() -> usize,
        controller: impl Fn() -> Option<Rc<Controller>>,
    ) -> Error {
        loop {
            handle.sleep(QUIET).await;
            let ask = async {
                if self.heard_at.get().is_some_and(|heard| handle.now() - heard < QUIET) {
                    return Ok(());
                }
                let (limit, asked) =
                    (ANSWER * controller().map_or_else(&portals, |_| 1) as u32, handle.now());
                let answer = async {
                    loop {
                        match controller() {
                            Some(controller) => return controller.ping().await,
                            None => handle.sleep(QUIET / 10).await,
                        }
                    }
                };
                match handle.timeout(limit, answer).await {
                    Some(answered) => answered.map(|()| self.hear(handle.now())),
                    // It is this process that has stood still; or the target has answered other commands.
                    None if handle.now() - asked > limit + QUIET => Ok(()),
                    None if self.heard_at.get() > Some(asked) => Ok(()),
                    None => Err(Error::Stalled(QUIET + limit)),
                }
            };
            if let Err(error) = self.asking.pass(ask).await {
                return error;
            }
        }
    }
}

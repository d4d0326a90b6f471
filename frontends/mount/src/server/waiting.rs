//! When a call that waits may be given up.
//!
//! The kernel interrupts a request for any signal, a timer's too, and programs do not expect a file
//! system to fail for that. So a signal ends a call only once the call is stuck.

use std::time::{Duration, Instant};

use fuser::Errno;
use futures_lite::future;

use super::Server;
use crate::convert::Result;

const LOOK_EVERY: Duration = Duration::from_millis(50);
/// Longer than a failover.
const SILENCE: Duration = Duration::from_secs(3);
/// With the metadata nodes answering, longer than the wait for a frozen client's lease.
const STUCK: Duration = Duration::from_secs(7);

/// Whose request it is.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub(crate) request: u64,
    pub(crate) pid: u32,
}

struct Waiting<'a>(&'a Server, u64);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.borrow_mut().remove(&self.1);
    }
}

impl Server {
    /// Runs a call's work, unless the call is interrupted while it is stuck.
    pub(crate) async fn attend<T>(
        &self,
        caller: Caller,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        future::or(work, async {
            let _waiting = Waiting(self, caller.request);
            self.waiting.borrow_mut().insert(caller.request, false);
            let started = Instant::now();
            for looks in 0u64.. {
                self.vfs.sleep(LOOK_EVERY).await;
                let is_stuck = self.vfs.silence() > SILENCE || started.elapsed() > STUCK;
                if is_stuck
                    && (self.is_interrupted(caller)
                        || looks % 20 == 0 && is_being_killed(caller.pid))
                {
                    break;
                }
            }
            Err(Errno::EINTR.into())
        })
        .await
    }

    /// Within [`Server::attend`], a wait that any signal ends.
    pub(super) async fn interruptibly<T>(
        &self,
        caller: Caller,
        wait: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        future::or(wait, async {
            while !self.is_interrupted(caller) {
                self.vfs.sleep(LOOK_EVERY).await;
            }
            Err(Errno::EINTR.into())
        })
        .await
    }

    pub(crate) fn interrupt(&self, request: u64) {
        self.waiting.borrow_mut().entry(request).and_modify(|interrupted| *interrupted = true);
    }

    fn is_interrupted(&self, caller: Caller) -> bool {
        self.waiting.borrow().get(&caller.request) == Some(&true)
    }
}

/// A process that a signal has ended closes its files with no signal pending, so no interrupt comes.
fn is_being_killed(pid: u32) -> bool {
    const PF_SIGNALED: u32 = 0x400;
    let status = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    // The flags are the seventh field after the name, which may itself hold anything.
    let fields =
        status.rsplit(|&byte| byte == b')').next().and_then(|rest| str::from_utf8(rest).ok());
    let flags = fields.and_then(|fields| fields.split_whitespace().nth(6)?.parse::<u32>().ok());
    flags.is_some_and(|flags| flags & PF_SIGNALED != 0)
}

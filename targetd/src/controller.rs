//! A controller: one host's association with one subsystem, and its queues.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use flashweave_nvme::Status;
use flashweave_nvme::fabrics::{DISCOVERY_NQN, property};

use crate::lock;

/// The most I/O queues of one controller.
pub(crate) const MAX_IO_QUEUES: u16 = 128;

/// Its queues may be on different reactors.
pub(crate) struct Controller {
    pub(crate) id: u16,
    pub(crate) subsystem_nqn: String,
    pub(crate) host_nqn: String,
    pub(crate) host_id: [u8; 16],
    pub(crate) may_write: bool,
    state: Mutex<State>,
}

struct State {
    /// The CC property.
    configuration: u32,
    io_queues: u16,
    closed: bool,
    /// A queue stays here until its last command has ended.
    queues: BTreeMap<u16, Arc<Closer>>,
}

impl State {
    fn close(&mut self) {
        self.closed = true;
        self.queues.values().for_each(|queue| queue.close());
    }
}

/// Tells a queue, on whichever reactor, to close.
pub(crate) struct Closer {
    closed: AtomicBool,
    waker: Waker,
}

impl Closer {
    pub(crate) fn new(waker: &Waker) -> Arc<Self> {
        Arc::new(Self { closed: AtomicBool::new(false), waker: waker.clone() })
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }

    fn close(&self) {
        self.closed.store(true, Ordering::Release);
        self.waker.wake_by_ref();
    }
}

impl Controller {
    pub(crate) fn new(
        id: u16,
        subsystem_nqn: &str,
        host_nqn: &str,
        host_id: [u8; 16],
        may_write: bool,
        admin: Arc<Closer>,
    ) -> Self {
        let state = State {
            configuration: 0,
            io_queues: MAX_IO_QUEUES,
            closed: false,
            queues: BTreeMap::from([(0, admin)]),
        };
        Self {
            id,
            subsystem_nqn: subsystem_nqn.to_owned(),
            host_nqn: host_nqn.to_owned(),
            host_id,
            may_write,
            state: Mutex::new(state),
        }
    }

    pub(crate) fn is_discovery(&self) -> bool {
        self.subsystem_nqn == DISCOVERY_NQN
    }

    pub(crate) fn configuration(&self) -> u32 {
        lock(&self.state).configuration
    }

    /// Writes CC. Clearing its enable bit resets the controller, which ends the I/O queues.
    pub(crate) fn configure(&self, configuration: u32) {
        let mut state = lock(&self.state);
        state.configuration = configuration;
        if configuration & property::CC_ENABLE == 0 {
            state.queues.range(1..).for_each(|(_, queue)| queue.close());
        }
    }

    /// Reads CSTS. A reset is not over while an I/O queue still has commands on a drive.
    pub(crate) fn status(&self) -> u32 {
        let state = lock(&self.state);
        let ready = state.configuration & property::CC_ENABLE != 0 || state.queues.len() > 1;
        let shut_down = state.configuration & property::CC_SHUTDOWN != 0;
        u32::from(ready) | if shut_down { property::CSTS_SHUTDOWN_COMPLETE } else { 0 }
    }

    pub(crate) fn io_queues(&self) -> u16 {
        lock(&self.state).io_queues
    }

    pub(crate) fn set_io_queues(&self, wanted: u16) -> Result<(), Status> {
        let mut state = lock(&self.state);
        if state.queues.len() > 1 {
            return Err(Status::SEQUENCE_ERROR);
        }
        state.io_queues = wanted.min(MAX_IO_QUEUES);
        Ok(())
    }

    pub(crate) fn add_io_queue(&self, id: u16, closer: Arc<Closer>) -> Result<(), Status> {
        let mut state = lock(&self.state);
        if id > state.io_queues || self.is_discovery() {
            return Err(Status::CONNECT_INVALID_PARAMETERS);
        }
        if state.closed
            || state.configuration & property::CC_ENABLE == 0
            || state.queues.contains_key(&id)
        {
            return Err(Status::SEQUENCE_ERROR);
        }
        state.queues.insert(id, closer);
        Ok(())
    }

    /// Ends the association: tells every queue to close, and takes no more.
    pub(crate) fn close(&self) {
        lock(&self.state).close();
    }

    /// Forgets a queue that has drained, and tells whether it was the last. The admin queue takes
    /// the association with it.
    pub(crate) fn remove_queue(&self, id: u16) -> bool {
        let mut state = lock(&self.state);
        state.queues.remove(&id);
        if id == 0 {
            state.close();
        }
        state.queues.is_empty()
    }
}

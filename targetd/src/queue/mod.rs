//! A queue pair, apart from its transport: what each command means.
//!
//! The transport asks [`Queue::data_len`] what a command moves, gets that into or out of a buffer,
//! and calls [`Queue::start`]. A command that has to wait comes back through [`Queue::done`], and
//! goes on with [`Queue::resume`]. `docs/target.md` lists the commands.

mod admin;
mod connect;
mod identify;
mod io;
mod log;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use flashweave_nvme::fabrics::{self, ConnectData};
use flashweave_nvme::{Command, Completion, Status};
use flashweave_reactor::{Buffer, Completions};

use self::io::Phase;
use crate::Lane;
use crate::controller::{Closer, Controller};
use crate::target::Namespace;

/// The most data in one command.
pub(crate) const MAX_TRANSFER_BYTES: usize = 1 << 20;
/// The most data in a command's own capsule.
pub(crate) const IN_CAPSULE_BYTES: usize = 16 << 10;
/// The most entries in a queue.
const MAX_DEPTH: u16 = 1024;
/// NVM Express 1.4.
const VERSION: u32 = 0x0001_0400;
const FIRMWARE: &str = env!("CARGO_PKG_VERSION");
const MAX_EVENT_REQUESTS: u8 = 4;
/// Keep-alive times are rounded up to this.
const KEEP_ALIVE_STEP_MS: u32 = 1000;
/// Linux opens all of its connections before it sends Connect on any.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// A command, from its arrival to its answer.
pub(crate) struct Request {
    pub(crate) command: Command,
    /// The bytes that it moves.
    pub(crate) len: usize,
    pub(crate) buffer: Option<Buffer>,
    /// Of `len`, what the drive has dealt with.
    moved: usize,
    phase: Phase,
}

impl Request {
    pub(crate) fn new(command: Command, len: usize) -> Self {
        Self { command, len, buffer: None, moved: 0, phase: Phase::Last }
    }

    fn data(&mut self) -> &mut [u8] {
        &mut self.buffer.as_deref_mut().unwrap_or_default()[..self.len]
    }
}

/// Where a command stands.
pub(crate) enum Step {
    /// It has ended, with this status and these result dwords.
    Done(Status, u64),
    /// A completion with its tag will come.
    Waiting,
    /// It waits for an event, holds nothing, and may never end.
    Parked,
}

impl From<Result<u64, Status>> for Step {
    fn from(result: Result<u64, Status>) -> Self {
        result.map_or_else(
            |status| Self::Done(status, 0),
            |result| Self::Done(Status::SUCCESS, result),
        )
    }
}

pub(crate) struct Queue {
    lane: Rc<Lane>,
    pub(crate) done: Rc<Completions>,
    closer: Arc<Closer>,
    /// The port that the host reached, for the discovery log.
    address: SocketAddr,
    /// Set by Connect, with what follows.
    controller: Option<Arc<Controller>>,
    id: u16,
    depth: u16,
    flow_control: bool,
    head: u16,
    /// A copy, so that I/O takes no lock.
    namespaces: BTreeMap<u32, Namespace>,
    keep_alive: Duration,
    last_heard: Instant,
    event_requests: u8,
    event_configuration: u32,
}

impl Queue {
    /// A queue that awaits its Connect. `waker` is woken when it must close.
    pub(crate) fn new(lane: &Rc<Lane>, address: SocketAddr, waker: &Waker) -> Self {
        Self {
            lane: lane.clone(),
            done: Rc::default(),
            closer: Closer::new(waker),
            address,
            controller: None,
            id: 0,
            depth: 2,
            flow_control: true,
            head: 0,
            namespaces: BTreeMap::new(),
            keep_alive: CONNECT_TIMEOUT,
            last_heard: lane.handle.now(),
            event_requests: 0,
            event_configuration: 0,
        }
    }

    /// The most commands that the host may have outstanding.
    pub(crate) fn depth(&self) -> usize {
        self.depth.into()
    }

    /// Whether the host needs a response capsule for every command, to learn the queue's head.
    pub(crate) fn has_flow_control(&self) -> bool {
        self.flow_control
    }

    /// Whether its controller was reset, fenced or lost.
    pub(crate) fn must_close(&self) -> bool {
        self.closer.is_closed()
    }

    /// When it must close unless a Connect or a Keep Alive comes.
    pub(crate) fn expiry(&self) -> Option<Instant> {
        (!self.keep_alive.is_zero()).then(|| self.last_heard + self.keep_alive)
    }

    /// Takes a command off the queue, and tells how many bytes it moves.
    pub(crate) fn data_len(&mut self, command: &Command) -> Result<usize, Status> {
        self.head = self.head.wrapping_add(1);
        if self.head >= self.depth {
            self.head = 0;
        }
        if command.flags & Command::FUSED != 0 {
            return Err(Status::INVALID_FIELD);
        }
        let len = match (command.fabrics_type(), &self.controller) {
            (Some(fabrics::CONNECT), None) => size_of::<ConnectData>(),
            (Some(fabrics::CONNECT), Some(_)) | (_, None) => return Err(Status::SEQUENCE_ERROR),
            _ if self.id == 0 => admin::data_len(command),
            _ => self.io_data_len(command)?,
        };
        if len > MAX_TRANSFER_BYTES {
            return Err(Status::INVALID_FIELD);
        }
        if (command.sgl.length.get() as usize) < len {
            return Err(Status::SGL_LENGTH_INVALID);
        }
        Ok(len)
    }

    /// Runs a command whose buffer is in place. `tag` names it in [`Queue::done`].
    pub(crate) fn start(&mut self, tag: u32, request: &mut Request) -> Step {
        match &self.controller {
            None => self.connect(request),
            // It was taken before another Connect had succeeded, and has passed none of this queue's checks.
            Some(_) if request.command.fabrics_type() == Some(fabrics::CONNECT) => {
                Err(Status::SEQUENCE_ERROR).into()
            }
            Some(_) if self.id != 0 => self.start_io(tag, request),
            Some(controller) => self.start_admin(&controller.clone(), tag, request),
        }
    }

    /// The completion queue entry for a command that has ended.
    pub(crate) fn completion(&self, command: &Command, status: Status, result: u64) -> Completion {
        let sq_head = if self.flow_control { self.head } else { u16::MAX }.into();
        Completion {
            result: result.into(),
            sq_head,
            sq_id: self.id.into(),
            cid: command.cid,
            status: status.to_wire().into(),
        }
    }

    /// Leaves the controller. No command may be waiting: this is what a fence waits for.
    pub(crate) fn leave(&mut self) {
        if let Some(controller) = self.controller.take() {
            self.lane.target.queue_drained(&controller, self.id);
        }
    }
}

//! A connection's PDUs, and the way of each command through them.
//!
//! A command with data waits in `queued` for its share of the buffer budget. A write then asks for
//! its data with an R2T. The socket is read all the while, because the data that would free a buffer
//! may lie behind a command that needs one. In-capsule data cannot wait, so it is taken regardless;
//! when the budget is short, that is bounded by reading no further while a command is on a drive.

use std::collections::VecDeque;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use flashweave_fabric::{Digests, Error, Header, Inbound, Outbound, Pdu};
use flashweave_nvme::tcp::{Fatal, Initialize, Terminate, Transfer, flag, kind};
use flashweave_nvme::{Command, Sgl, Status};
use flashweave_reactor::{Buffer, Pool, Socket};
use slab::Slab;

use crate::Lane;
use crate::queue::{IN_CAPSULE_BYTES, MAX_TRANSFER_BYTES, Queue, Request, Step};

/// Receive or send this much at a time: enough to pay for the system call, and little enough that it
/// is still in the cache, and that the drive gets new commands meanwhile.
const BATCH_BYTES: usize = 512 << 10;
/// More answers than any queue's worth: the host is sending without reading.
const MAX_UNREAD_ANSWER_BYTES: usize = 128 << 10;
/// Give other connections a turn after moving this much.
const TURN_BYTES: u64 = 1 << 20;

struct Slot {
    request: Request,
    /// Its part of the budget.
    reserved: usize,
    /// How much has come of the data that an R2T asked for, while more is due.
    solicited: Option<usize>,
    /// It will fail with this, once its data has been taken off the socket.
    failure: Option<Status>,
}

pub(super) struct Connection {
    lane: Rc<Lane>,
    pub(super) queue: Queue,
    inbound: Inbound,
    outbound: Outbound<Buffer>,
    initialized: bool,
    /// By tag.
    slots: Slab<Slot>,
    queued: VecDeque<usize>,
    /// The slot whose data is next on the socket, and where in its buffer that goes.
    arriving: Option<(usize, std::ops::Range<usize>)>,
    /// Commands that a completion will come for.
    waiting: usize,
    /// Of the budget: by slots, and by data that is being sent.
    held_bytes: usize,
    /// It has given back budget that others were waiting for, and lets them go first.
    yielding: bool,
}

impl Connection {
    pub(super) fn new(lane: &Rc<Lane>, queue: Queue) -> Self {
        let (inbound, outbound, slots, queued) = Default::default();
        Self {
            lane: lane.clone(),
            queue,
            inbound,
            outbound,
            initialized: false,
            slots,
            queued,
            arriving: None,
            waiting: 0,
            held_bytes: 0,
            yielding: false,
        }
    }

    pub(super) fn bytes_moved(&self) -> u64 {
        self.inbound.bytes_received() + self.outbound.bytes_sent()
    }

    pub(super) fn waits_for_host(&self) -> bool {
        self.waiting == 0
            && (self.held_bytes > 0
                || self.outbound.queued_bytes() > 0
                || self.inbound.has_staged())
    }

    /// Does what can be done now, and arranges to be woken for the rest.
    pub(super) fn turn(&mut self, cx: &mut Context<'_>, socket: &dyn Socket) -> Result<(), Error> {
        if self.queue.must_close() {
            return Err(Error::Closed);
        }
        self.yielding = false;
        let turn_ends = self.bytes_moved() + TURN_BYTES;
        loop {
            let backlog = self.outbound.queued_bytes();
            let mut worked = self.reap();
            worked |= self.receive(cx, socket)?;
            worked |= self.start_queued(cx);
            _ = self.send(cx, socket)?;
            if !worked && self.outbound.queued_bytes() == backlog {
                break;
            }
            // Requests to a drive leave only when the reactor has control.
            if self.waiting > 0 || self.bytes_moved() >= turn_ends {
                cx.waker().wake_by_ref();
                break;
            }
        }
        self.queue.done.wake_on_push(cx.waker());
        self.inbound.rest(&mut self.lane.pool.borrow_mut());
        Ok(())
    }

    pub(super) fn flush(
        &mut self,
        cx: &mut Context<'_>,
        socket: &dyn Socket,
    ) -> Poll<Result<(), Error>> {
        while self.outbound.queued_bytes() > 0 {
            ready!(self.send(cx, socket))?;
        }
        Poll::Ready(Ok(()))
    }

    fn send(&mut self, cx: &mut Context<'_>, socket: &dyn Socket) -> Poll<Result<(), Error>> {
        let mut released = 0;
        let poll = self.outbound.poll_send(cx, socket, BATCH_BYTES, |buffer| {
            released += buffer.len();
            self.lane.pool.borrow_mut().give(buffer);
        });
        self.release(released);
        poll
    }

    /// Goes on with the commands whose completions have come.
    fn reap(&mut self) -> bool {
        let mut worked = false;
        while let Some(completion) = self.queue.done.pop() {
            let tag = completion.tag as usize;
            self.waiting -= 1;
            let step = self.queue.resume(&mut self.slots[tag].request, completion);
            self.follow(tag, step);
            worked = true;
        }
        worked
    }

    /// Handles what one read of the socket brings.
    fn receive(&mut self, cx: &mut Context<'_>, socket: &dyn Socket) -> Result<bool, Error> {
        let mut worked = false;
        let batch_ends = self.inbound.bytes_received() + BATCH_BYTES as u64;
        while self.may_receive() && self.receive_pdu(cx, socket)?.is_ready() {
            worked = true;
            self.reap();
            if self.inbound.bytes_received() > batch_ends {
                break;
            }
        }
        Ok(worked)
    }

    /// A pause for the budget's sake cannot last, because it needs a completion that is sure to come.
    fn may_receive(&self) -> bool {
        let host_reads = self.outbound.queued_bytes() <= self.held_bytes + MAX_UNREAD_ANSWER_BYTES;
        host_reads && !(self.waiting > 0 && self.lane.is_short())
    }

    fn receive_pdu(
        &mut self,
        cx: &mut Context<'_>,
        socket: &dyn Socket,
    ) -> Poll<Result<(), Error>> {
        if self.arriving.is_none() {
            let pdu =
                ready!(self.inbound.poll_header(cx, socket, &mut self.lane.pool.borrow_mut()))?;
            match (pdu.header, self.initialized) {
                (Header::IcRequest(request), false) => self.initialize(&request)?,
                (Header::Command(command), true) => self.accept(&command, pdu.data_len)?,
                (Header::HostData(transfer), true) => self.expect_data(&transfer, &pdu)?,
                (Header::IcRequest(_) | Header::Command(_) | Header::HostData(_), _) => {
                    return Poll::Ready(Err(Error::breach(
                        Fatal::SequenceError,
                        "an ICReq must come first, and only once",
                    )));
                }
                _ => {
                    return Poll::Ready(Err(Error::bad_field(
                        0,
                        "a PDU that a host does not send",
                    )));
                }
            }
        }
        if let Some((tag, range)) = self.arriving.clone() {
            let slot = &mut self.slots[tag];
            let to = slot
                .request
                .buffer
                .as_deref_mut()
                .map_or(&mut [][..], |buffer| &mut buffer[range.clone()]);
            if !ready!(self.inbound.poll_data(cx, socket, to))? {
                slot.failure.get_or_insert(Status::TRANSIENT_TRANSPORT_ERROR);
            }
            self.arriving = None;
            slot.solicited =
                slot.solicited.map(|_| range.end).filter(|&received| received < slot.request.len);
            if slot.solicited.is_none() {
                self.start(tag);
            }
        }
        Poll::Ready(Ok(()))
    }

    fn initialize(&mut self, request: &Initialize) -> Result<(), Error> {
        if request.version != 0 {
            return Err(Error::Protocol {
                fatal: Fatal::UnsupportedParameter,
                field: 8,
                what: "unknown PDU format version",
            });
        }
        if request.alignment > 31 {
            return Err(Error::bad_field(10, "the data alignment is out of range"));
        }
        let digests = Digests::from_flags(request.digests);
        let response = Initialize {
            digests: digests.flags(),
            limit: (MAX_TRANSFER_BYTES as u32).into(),
            ..Initialize::default()
        };
        self.outbound.push(kind::IC_RESPONSE, &response);
        self.outbound.configure(digests, request.alignment);
        self.inbound.set_digests(digests);
        self.initialized = true;
        Ok(())
    }

    fn accept(&mut self, command: &Command, capsule_len: usize) -> Result<(), Error> {
        if capsule_len > IN_CAPSULE_BYTES {
            return Err(Error::breach(Fatal::DataLimitExceeded, "too much data in a capsule"));
        }
        if self.slots.len() >= self.queue.depth() {
            return Err(Error::breach(Fatal::SequenceError, "more commands than the queue holds"));
        }
        let checked =
            self.queue.data_len(command).and_then(|len| check_sgl(command, len, capsule_len));
        let len = checked.unwrap_or(0);
        let tag = self.slots.insert(Slot {
            request: Request::new(*command, len),
            reserved: 0,
            solicited: None,
            failure: checked.err(),
        });
        if capsule_len > 0 {
            if len > 0 {
                self.reserve(tag);
                self.take_buffer(tag);
            }
            self.arriving = Some((tag, 0..len));
        } else if len > 0 {
            self.queued.push_back(tag);
        } else {
            self.start(tag);
        }
        Ok(())
    }

    fn expect_data(&mut self, transfer: &Transfer, pdu: &Pdu) -> Result<(), Error> {
        let tag = usize::from(transfer.tag.get());
        let Some(Slot { request, solicited: Some(received), .. }) = self.slots.get(tag) else {
            return Err(Error::bad_field(10, "data that no R2T asked for"));
        };
        let range = *received..received + pdu.data_len;
        if transfer.cid != request.command.cid {
            return Err(Error::bad_field(8, "data for another command than its R2T's"));
        }
        if transfer.offset.get() as usize != range.start || range.end > request.len {
            return Err(Error::breach(
                Fatal::DataOutOfRange,
                "data out of order, or beyond the command's",
            ));
        }
        // Taken only now, so that it is the one that was used last.
        self.take_buffer(tag);
        self.arriving = Some((tag, range));
        Ok(())
    }

    fn start_queued(&mut self, cx: &mut Context<'_>) -> bool {
        let mut worked = false;
        // A memory drive answers at once, so this also ends when a batch is ready to be sent.
        let limit = self.outbound.queued_bytes() + BATCH_BYTES;
        while let Some(&tag) = self.queued.front().filter(|_| self.outbound.queued_bytes() < limit)
        {
            let Request { command, len, .. } = self.slots[tag].request;
            if self.yielding {
                cx.waker().wake_by_ref();
                break;
            }
            if !self.lane.has_room(self.held_bytes, Pool::size_for(len)) {
                if self.held_bytes == 0 {
                    self.lane.wake_on_release(cx.waker());
                }
                break;
            }
            self.queued.pop_front();
            self.reserve(tag);
            if command.sends_data() {
                self.slots[tag].solicited = Some(0);
                let r2t = Transfer {
                    cid: command.cid,
                    tag: (tag as u16).into(),
                    length: (len as u32).into(),
                    ..Transfer::default()
                };
                self.outbound.push(kind::R2T, &r2t);
            } else {
                self.take_buffer(tag);
                self.start(tag);
                self.reap();
            }
            worked = true;
        }
        worked
    }

    fn start(&mut self, tag: usize) {
        let slot = &mut self.slots[tag];
        let step = match slot.failure {
            Some(status) => Step::Done(status, 0),
            None => self.queue.start(tag as u32, &mut slot.request),
        };
        self.follow(tag, step);
    }

    fn follow(&mut self, tag: usize, step: Step) {
        match step {
            Step::Waiting => self.waiting += 1,
            Step::Parked => self.discard(tag),
            Step::Done(status, result) => self.answer(tag, status, result),
        }
    }

    fn answer(&mut self, tag: usize, status: Status, result: u64) {
        let slot = &mut self.slots[tag];
        let Request { command, len, .. } = slot.request;
        let mut needs_response = true;
        if let Some(buffer) =
            slot.request.buffer.take_if(|_| status == Status::SUCCESS && !command.sends_data())
        {
            // Its part of the budget now goes with the buffer.
            slot.reserved = 0;
            needs_response = self.queue.has_flow_control() || result != 0;
            let flags = if needs_response { flag::LAST } else { flag::LAST | flag::SUCCESS };
            let header =
                Transfer { cid: command.cid, length: (len as u32).into(), ..Transfer::default() };
            self.outbound.push_with_data(kind::C2H_DATA, flags, &header, buffer, 0..len);
        }
        if needs_response {
            self.outbound.push(kind::RESPONSE, &self.queue.completion(&command, status, result));
        }
        self.discard(tag);
    }

    fn reserve(&mut self, tag: usize) {
        let slot = &mut self.slots[tag];
        slot.reserved = Pool::size_for(slot.request.len);
        self.held_bytes += slot.reserved;
        self.lane.reserve(slot.reserved);
    }

    fn take_buffer(&mut self, tag: usize) {
        let Request { buffer, len, .. } = &mut self.slots[tag].request;
        buffer.get_or_insert_with(|| self.lane.pool.borrow_mut().take(*len));
    }

    fn discard(&mut self, tag: usize) {
        let slot = self.slots.remove(tag);
        slot.request.buffer.into_iter().for_each(|buffer| self.lane.pool.borrow_mut().give(buffer));
        self.release(slot.reserved);
    }

    fn release(&mut self, bytes: usize) {
        if bytes > 0 {
            self.held_bytes -= bytes;
            self.yielding |= self.lane.is_contended();
            self.lane.release(bytes);
        }
    }

    /// Queues a termination request, if the host is at fault, and tells whether it did.
    pub(super) fn termination_request(&mut self, error: &Error) -> bool {
        let &Error::Protocol { fatal, field, .. } = error else { return false };
        let refused = self.inbound.last_header();
        let mut buffer = self.lane.pool.borrow_mut().take(refused.len());
        buffer[..refused.len()].copy_from_slice(refused);
        self.held_bytes += buffer.len();
        self.lane.reserve(buffer.len());
        let header = Terminate {
            status: (fatal as u16).into(),
            information: u32::from(field).into(),
            ..Terminate::default()
        };
        self.outbound.push_with_data(kind::C2H_TERMINATE, 0, &header, buffer, 0..refused.len());
        true
    }

    /// Waits for the commands that have reached a drive, answers none, and leaves the controller.
    pub(super) fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Some(completion) = self.queue.done.pop() {
            let request = &mut self.slots[completion.tag as usize].request;
            if !matches!(self.queue.resume(request, completion), Step::Waiting) {
                self.waiting -= 1;
            }
        }
        if self.waiting > 0 {
            self.queue.done.wake_on_push(cx.waker());
            return Poll::Pending;
        }
        self.queue.leave();
        Poll::Ready(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let pool = &mut *self.lane.pool.borrow_mut();
        self.inbound.close(pool);
        self.outbound.close(|buffer| pool.give(buffer));
        self.slots
            .drain()
            .filter_map(|slot| slot.request.buffer)
            .for_each(|buffer| pool.give(buffer));
        self.lane.release(self.held_bytes);
    }
}

/// Checks that a command's data is where its data pointer says. Returns `len`.
fn check_sgl(command: &Command, len: usize, capsule_len: usize) -> Result<usize, Status> {
    match command.sgl.identifier {
        _ if len == 0 => Ok(0),
        Sgl::TRANSPORT if capsule_len == 0 => Ok(len),
        Sgl::IN_CAPSULE if !command.sends_data() => Err(Status::SGL_TYPE_INVALID),
        Sgl::IN_CAPSULE if command.sgl.address != 0 => Err(Status::SGL_OFFSET_INVALID),
        Sgl::IN_CAPSULE if command.sgl.length.get() as usize != capsule_len => {
            Err(Status::SGL_LENGTH_INVALID)
        }
        Sgl::IN_CAPSULE => Ok(len),
        _ => Err(Status::SGL_TYPE_INVALID),
    }
}

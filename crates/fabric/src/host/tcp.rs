//! A host's queue pair over TCP.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use async_lock::Semaphore;
use bytes::Bytes;
use flashweave_nvme::tcp::{ADMIN_CAPSULE_DATA_BYTES, Fatal, Initialize, Transfer, flag, kind};
use flashweave_nvme::{Command, Sgl, Status};
use flashweave_reactor::{Socket, Task};
use slab::Slab;

use super::link::{Purpose, Stall};
use super::{Host, Options};
use crate::{Error, Header, Inbound, Outbound, Pdu};

/// Data that the controller has asked for joins the stream about this much at a time. So a Flush does
/// not wait behind all later writes, and a digest is computed just before its bytes are sent.
const DATA_BATCH_BYTES: usize = 256 << 10;

/// A read lands straight in the caller's buffer, yet the queue pair keeps no pointer to it. When a
/// command's data is next on the socket, the connection's task wakes that command's future, which
/// receives the data itself. So a buffer is written only while it is lent.
pub(super) struct Link {
    shared: Rc<Shared>,
    _task: Task<()>,
}

struct Shared {
    host: Host,
    is_admin: bool,
    free_slots: Semaphore,
    state: RefCell<State>,
}

struct State {
    socket: Result<Box<dyn Socket>, Error>,
    inbound: Inbound,
    outbound: Outbound<Bytes>,
    /// The PDUs that R2Ts have asked for and that are not yet in `outbound`, with their flags.
    asked: VecDeque<(Transfer, u8)>,
    /// By command identifier.
    slots: Slab<Slot>,
    /// The data that is next on the socket.
    arriving: Option<(Transfer, u8)>,
    in_capsule_bytes: usize,
    max_data_pdu_bytes: usize,
    task: Option<Waker>,
}

#[derive(Default)]
struct Slot {
    to_send: Bytes,
    sent: usize,
    to_receive: usize,
    received: usize,
    /// An authentication message may be shorter than the room that was offered.
    may_be_short: bool,
    damaged: bool,
    outcome: Option<Result<u64, Status>>,
    waker: Option<Waker>,
    /// Its future was dropped. The identifier stays taken until the controller answers.
    abandoned: bool,
}

impl Link {
    pub(super) async fn open(
        host: &Host,
        address: SocketAddr,
        options: &Options,
        purpose: Purpose,
    ) -> Result<Self, Error> {
        let Options { digests, patience, .. } = *options;
        let socket = host.handle.connect(address)?;
        let (mut inbound, mut outbound) = (Inbound::default(), Outbound::default());
        outbound.push(
            kind::IC_REQUEST,
            &Initialize { digests: digests.flags(), ..Initialize::default() },
        );
        let exchange = poll_fn(|cx| {
            ready!(outbound.poll_flush(cx, &*socket, drop))?;
            inbound.poll_header(cx, &*socket, &mut host.staging.borrow_mut())
        });
        let answer =
            host.handle.timeout(patience, exchange).await.unwrap_or(Err(Error::Stalled(patience)));
        inbound.close(&mut host.staging.borrow_mut());
        let Header::IcResponse(agreed) = answer?.header else {
            return Err(Error::breach(Fatal::SequenceError, "expected an ICResp"));
        };
        if agreed.version != 0
            || agreed.alignment > 31
            || agreed.limit < 4096
            || agreed.digests != digests.flags()
        {
            return Err(Error::breach(
                Fatal::UnsupportedParameter,
                "the ICResp does not grant what was asked",
            ));
        }
        inbound.set_digests(digests);
        outbound.configure(digests, agreed.alignment);
        let state = State {
            socket: Ok(socket),
            inbound,
            outbound,
            asked: VecDeque::new(),
            slots: Slab::new(),
            arriving: None,
            in_capsule_bytes: ADMIN_CAPSULE_DATA_BYTES,
            max_data_pdu_bytes: agreed.limit.get() as usize,
            task: None,
        };
        let shared = Rc::new(Shared {
            host: host.clone(),
            is_admin: purpose.queue_id == 0,
            free_slots: Semaphore::new(usize::from(purpose.depth) - 1),
            state: RefCell::new(state),
        });
        Ok(Self {
            _task: host.handle.spawn(shared.clone().run(Stall::new(patience, &purpose))),
            shared,
        })
    }

    pub(super) fn set_in_capsule_bytes(&self, limit: usize) {
        self.shared.state.borrow_mut().in_capsule_bytes = limit;
    }

    pub(super) fn is_alive(&self) -> bool {
        self.shared.state.borrow().socket.is_ok()
    }

    pub(super) async fn execute(
        &self,
        command: Command,
        to_send: Bytes,
        buffer: &mut [u8],
        to_receive: usize,
    ) -> Result<u64, Error> {
        let is_fabrics = command.fabrics_type().is_some();
        if !self.shared.is_admin && !is_fabrics {
            self.shared
                .host
                .count(|traffic| traffic.tcp_bytes += (to_send.len() + to_receive) as u64);
        }
        let permit = self.shared.free_slots.acquire().await;
        let cid = self.shared.state.borrow_mut().submit(
            command,
            Slot { to_send, to_receive, may_be_short: is_fabrics, ..Slot::default() },
        )?;
        permit.forget();
        let _held = Held { shared: &self.shared, cid };
        poll_fn(|cx| self.shared.poll_command(cx, cid, buffer)).await
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.shared.fail(&mut self.shared.state.borrow_mut(), Error::Closed);
    }
}

/// A command identifier that a future is waiting on.
struct Held<'a> {
    shared: &'a Shared,
    cid: usize,
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let mut state = self.shared.state.borrow_mut();
        if state.slots[self.cid].outcome.is_some() || state.socket.is_err() {
            state.slots.remove(self.cid);
            self.shared.free_slots.add_permits(1);
        } else {
            state.slots[self.cid].abandoned = true;
            state.wake_task();
        }
    }
}

impl Shared {
    /// The connection's task: sends, parses headers, and watches for a stall.
    async fn run(self: Rc<Self>, mut stall: Stall) {
        let error = poll_fn(|cx| {
            let state = &mut *self.state.borrow_mut();
            state.task = Some(cx.waker().clone());
            if let Poll::Ready(Err(error)) = self.pump(cx, state) {
                return Poll::Ready(error);
            }
            state.inbound.rest(&mut self.host.staging.borrow_mut());
            stall.poll(
                cx,
                &self.host.handle,
                !state.slots.is_empty(),
                state.inbound.bytes_received(),
            )
        })
        .await;
        self.fail(&mut self.state.borrow_mut(), error);
    }

    fn pump(&self, cx: &mut Context<'_>, state: &mut State) -> Poll<Result<(), Error>> {
        let received = self.receive(cx, state)?;
        loop {
            state.queue_asked(DATA_BATCH_BYTES);
            let socket = state.socket.as_deref().map_err(Error::clone)?;
            ready!(state.outbound.poll_flush(cx, socket, drop))?;
            if state.asked.is_empty() {
                return received.map(Ok);
            }
        }
    }

    /// Handles PDUs until the socket is empty, or a command's future must take its data.
    fn receive(&self, cx: &mut Context<'_>, state: &mut State) -> Poll<Result<(), Error>> {
        loop {
            if let Some((transfer, _)) = state.arriving {
                let slot = &mut state.slots[transfer.cid.get().into()];
                if !slot.abandoned {
                    slot.waker.take().into_iter().for_each(Waker::wake);
                    return Poll::Pending;
                }
                ready!(self.receive_data(cx, state, &mut []))?;
            }
            let socket = state.socket.as_deref().map_err(Error::clone)?;
            let pdu =
                ready!(state.inbound.poll_header(cx, socket, &mut self.host.staging.borrow_mut()))?;
            match pdu.header {
                Header::Response(completion) => {
                    self.complete(state, completion.cid.get(), completion.outcome())?
                }
                Header::ReadyToTransfer(transfer) => state.note_r2t(transfer)?,
                Header::ControllerData(transfer) => state.expect_data(transfer, &pdu)?,
                _ => {
                    return Poll::Ready(Err(Error::bad_field(
                        0,
                        "a PDU that a controller does not send",
                    )));
                }
            }
        }
    }

    fn receive_data(
        &self,
        cx: &mut Context<'_>,
        state: &mut State,
        buffer: &mut [u8],
    ) -> Poll<Result<(), Error>> {
        let (transfer, flags) = state.arriving.expect("the caller saw data arriving");
        let socket = state.socket.as_deref().map_err(Error::clone)?;
        let window = buffer.get_mut(transfer.offset.get() as usize..).unwrap_or_default();
        let intact = ready!(state.inbound.poll_data(cx, socket, window))?;
        state.arriving = None;
        let slot = &mut state.slots[transfer.cid.get().into()];
        slot.received += transfer.length.get() as usize;
        slot.damaged |= !intact;
        if flags & flag::SUCCESS != 0 {
            self.complete(state, transfer.cid.get(), Ok(0))?;
        }
        Poll::Ready(Ok(()))
    }

    fn complete(
        &self,
        state: &mut State,
        cid: u16,
        outcome: Result<u64, Status>,
    ) -> Result<(), Error> {
        // Its data must not follow a later command that has the same identifier.
        if state.asked.iter().any(|(transfer, _)| transfer.cid.get() == cid) {
            state.queue_asked(usize::MAX);
        }
        let slot = state.outstanding(cid)?;
        if outcome.is_ok() && slot.received != slot.to_receive && !slot.may_be_short {
            return Err(Error::breach(Fatal::SequenceError, "success before all of the data"));
        }
        slot.outcome = Some(if slot.damaged {
            outcome.and(Err(Status::TRANSIENT_TRANSPORT_ERROR))
        } else {
            outcome
        });
        slot.waker.take().into_iter().for_each(Waker::wake);
        if slot.abandoned {
            state.slots.remove(cid.into());
            self.free_slots.add_permits(1);
        }
        Ok(())
    }

    fn poll_command(
        &self,
        cx: &mut Context<'_>,
        cid: usize,
        buffer: &mut [u8],
    ) -> Poll<Result<u64, Error>> {
        let state = &mut *self.state.borrow_mut();
        if state.arriving.is_some_and(|(transfer, _)| usize::from(transfer.cid.get()) == cid)
            && let Poll::Ready(result) = self.receive_data(cx, state, buffer)
        {
            result.unwrap_or_else(|error| self.fail(state, error));
            state.wake_task();
        }
        let slot = &mut state.slots[cid];
        match (slot.outcome, &state.socket) {
            (Some(outcome), _) => Poll::Ready(outcome.map_err(Error::Status)),
            (None, Err(error)) => Poll::Ready(Err(error.clone())),
            (None, Ok(_)) => {
                slot.waker = Some(cx.waker().clone());
                Poll::Pending
            }
        }
    }

    fn fail(&self, state: &mut State, error: Error) {
        if state.socket.is_ok() {
            state.socket = Err(error);
            state.arriving = None;
            state.inbound.close(&mut self.host.staging.borrow_mut());
            state.outbound.close(drop);
            state.asked.clear();
            state.slots.iter_mut().filter_map(|(_, slot)| slot.waker.take()).for_each(Waker::wake);
            // Abandoned commands will never give their slots back, and others may be waiting for one.
            self.free_slots.add_permits(1);
        }
    }
}

impl State {
    fn submit(&mut self, mut command: Command, slot: Slot) -> Result<usize, Error> {
        self.socket.as_ref().map_err(Error::clone)?;
        let len = slot.to_send.len();
        command.cid = (self.slots.vacant_key() as u16).into();
        command.sgl = Sgl {
            length: ((len + slot.to_receive) as u32).into(),
            identifier: Sgl::TRANSPORT,
            ..Sgl::default()
        };
        if (1..=self.in_capsule_bytes).contains(&len) {
            command.sgl.identifier = Sgl::IN_CAPSULE;
            self.outbound.push_with_data(kind::COMMAND, 0, &command, slot.to_send.clone(), 0..len);
        } else {
            self.outbound.push(kind::COMMAND, &command);
        }
        self.wake_task();
        Ok(self.slots.insert(slot))
    }

    fn outstanding(&mut self, cid: u16) -> Result<&mut Slot, Error> {
        let slot = self.slots.get_mut(cid.into()).filter(|slot| slot.outcome.is_none());
        slot.ok_or(Error::bad_field(8, "no such command is outstanding"))
    }

    fn note_r2t(&mut self, r2t: Transfer) -> Result<(), Error> {
        let slot = self.outstanding(r2t.cid.get())?;
        let start = r2t.offset.get() as usize;
        let end = start + r2t.length.get() as usize;
        if start != slot.sent || start == end || end > slot.to_send.len() {
            return Err(Error::breach(
                Fatal::DataOutOfRange,
                "an R2T out of order, or beyond the command's data",
            ));
        }
        slot.sent = end;
        for offset in (start..end).step_by(self.max_data_pdu_bytes) {
            let range = offset..end.min(offset + self.max_data_pdu_bytes);
            let header = Transfer {
                offset: (offset as u32).into(),
                length: (range.len() as u32).into(),
                ..r2t
            };
            self.asked.push_back((header, if range.end == end { flag::LAST } else { 0 }));
        }
        Ok(())
    }

    /// Moves data into the stream, until that has `bytes` to send.
    fn queue_asked(&mut self, bytes: usize) {
        while self.outbound.queued_bytes() < bytes
            && let Some((header, flags)) = self.asked.pop_front()
        {
            let data = self.slots[header.cid.get().into()].to_send.clone();
            let start = header.offset.get() as usize;
            let range = start..start + header.length.get() as usize;
            self.outbound.push_with_data(kind::H2C_DATA, flags, &header, data, range);
        }
    }

    fn expect_data(&mut self, transfer: Transfer, pdu: &Pdu) -> Result<(), Error> {
        let slot = self.outstanding(transfer.cid.get())?;
        if transfer.offset.get() as usize != slot.received
            || slot.received + pdu.data_len > slot.to_receive
        {
            return Err(Error::breach(
                Fatal::DataOutOfRange,
                "data out of order, or beyond the command's",
            ));
        }
        self.arriving = Some((transfer, pdu.flags));
        Ok(())
    }

    fn wake_task(&mut self) {
        self.task.take().into_iter().for_each(Waker::wake);
    }
}

//! A host's queue pair: one TCP connection, and the commands outstanding on it.

use std::cell::RefCell;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use async_lock::Semaphore;
use bytes::Bytes;
use flashweave_nvme::tcp::{ADMIN_CAPSULE_DATA_BYTES, Fatal, Initialize, Transfer, flag, kind};
use flashweave_nvme::{Command, Sgl, Status};
use flashweave_reactor::{Sleep, Socket, Task};
use slab::Slab;

use super::Host;
use crate::{Digests, Error, Header, Inbound, Outbound, Pdu};

/// The data of a command.
pub enum Data<'a> {
    /// It has none.
    None,
    /// These bytes go to the controller.
    Send(Bytes),
    /// So many bytes come from the controller. Those that do not fit the buffer are dropped.
    Receive(&'a mut [u8], usize),
}

/// One connection to a controller. It never reconnects: once it has failed, every command fails.
///
/// A read lands straight in the caller's buffer, yet the queue pair keeps no pointer to it. When a
/// command's data is next on the socket, the connection's task wakes that command's future, which
/// receives the data itself. So a buffer is written only while it is lent, and dropping the future
/// is safe at any moment. In return, a future that has been polled must be polled again when woken.
pub struct QueuePair {
    shared: Rc<Shared>,
    _task: Task<()>,
}

struct Shared {
    host: Host,
    free_slots: Semaphore,
    state: RefCell<State>,
}

struct State {
    socket: Result<Box<dyn Socket>, Error>,
    inbound: Inbound,
    outbound: Outbound<Bytes>,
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
    damaged: bool,
    outcome: Option<Result<u64, Status>>,
    waker: Option<Waker>,
    /// Its future was dropped. The identifier stays taken until the controller answers.
    abandoned: bool,
}

impl QueuePair {
    /// Opens a connection for up to `depth` commands at once. The first must be a Connect.
    ///
    /// It fails when commands are outstanding and nothing arrives for `patience`.
    pub async fn open(
        host: &Host,
        address: SocketAddr,
        digests: Digests,
        depth: usize,
        patience: Duration,
    ) -> Result<Self, Error> {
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
            slots: Slab::new(),
            arriving: None,
            in_capsule_bytes: ADMIN_CAPSULE_DATA_BYTES,
            max_data_pdu_bytes: agreed.limit.get() as usize,
            task: None,
        };
        let shared = Rc::new(Shared {
            host: host.clone(),
            free_slots: Semaphore::new(depth),
            state: RefCell::new(state),
        });
        Ok(Self { _task: host.handle.spawn(shared.clone().run(patience)), shared })
    }

    /// Sends data in the command's capsule up to this size, and after an R2T above it.
    pub fn set_in_capsule_bytes(&self, limit: usize) {
        self.shared.state.borrow_mut().in_capsule_bytes = limit;
    }

    /// Whether the connection still stands.
    pub fn is_alive(&self) -> bool {
        self.shared.state.borrow().socket.is_ok()
    }

    /// Runs a command, whose identifier and data pointer are filled in here. Returns its result dwords.
    pub async fn execute(&self, command: Command, data: Data<'_>) -> Result<u64, Error> {
        let (to_send, buffer, to_receive) = match data {
            Data::None => (Bytes::new(), &mut [][..], 0),
            Data::Send(bytes) => (bytes, &mut [][..], 0),
            Data::Receive(buffer, len) => (Bytes::new(), buffer, len),
        };
        let permit = self.shared.free_slots.acquire().await;
        let cid = self
            .shared
            .state
            .borrow_mut()
            .submit(command, Slot { to_send, to_receive, ..Slot::default() })?;
        permit.forget();
        let _held = Held { shared: &self.shared, cid };
        poll_fn(|cx| self.shared.poll_command(cx, cid, buffer)).await
    }
}

impl Drop for QueuePair {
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
    async fn run(self: Rc<Self>, patience: Duration) {
        let mut watch: Option<(Sleep, u64)> = None;
        let error = poll_fn(|cx| {
            let state = &mut *self.state.borrow_mut();
            state.task = Some(cx.waker().clone());
            if let Poll::Ready(Err(error)) = self.pump(cx, state) {
                return Poll::Ready(error);
            }
            state.inbound.rest(&mut self.host.staging.borrow_mut());
            let progress = state.inbound.bytes_received();
            while watch.is_some() || !state.slots.is_empty() {
                let (timer, seen) =
                    watch.get_or_insert_with(|| (self.host.handle.sleep(patience), progress));
                ready!(Pin::new(timer).poll(cx));
                if *seen == progress && !state.slots.is_empty() {
                    return Poll::Ready(Error::Stalled(patience));
                }
                watch = None;
            }
            Poll::Pending
        })
        .await;
        self.fail(&mut self.state.borrow_mut(), error);
    }

    fn pump(&self, cx: &mut Context<'_>, state: &mut State) -> Poll<Result<(), Error>> {
        let received = self.receive(cx, state)?;
        let socket = state.socket.as_deref().map_err(Error::clone)?;
        ready!(state.outbound.poll_flush(cx, socket, drop))?;
        received.map(Ok)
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
                Header::ReadyToTransfer(transfer) => state.send_data(transfer)?,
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
        let slot = state.outstanding(cid)?;
        if outcome.is_ok() && slot.received != slot.to_receive {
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

    fn send_data(&mut self, r2t: Transfer) -> Result<(), Error> {
        let slot = self.outstanding(r2t.cid.get())?;
        let data = slot.to_send.clone();
        let start = r2t.offset.get() as usize;
        let end = start + r2t.length.get() as usize;
        if start != slot.sent || start == end || end > data.len() {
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
            let flags = if range.end == end { flag::LAST } else { 0 };
            self.outbound.push_with_data(kind::H2C_DATA, flags, &header, data.clone(), range);
        }
        Ok(())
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

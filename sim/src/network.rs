//! TCP, as far as a program can tell: ordered bytes, late, in pieces of any size, until a connection is cut.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::net::{IpAddr, SocketAddr};
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use flashweave_reactor::{Listener, Parcel, Socket};

use crate::{Machine, World};

const WINDOW_BYTES: usize = 512 << 10;

#[derive(Default)]
pub(crate) struct Network {
    listeners: RefCell<BTreeMap<SocketAddr, Weak<Backlog>>>,
    connections: RefCell<Vec<Weak<Connection>>>,
    partitions: RefCell<BTreeSet<(Machine, Machine)>>,
    /// How many bytes each machine has sent to each other.
    pub(crate) sent: RefCell<BTreeMap<(Machine, Machine), u64>>,
    /// One send in so many has a bit flipped. Zero means none.
    pub(crate) flip_one_in: Cell<u64>,
    /// One send of calls or replies in so many is preceded by an earlier one, again. TCP never does
    /// that, but retries have the same effect. Zero means none.
    pub(crate) repeat_one_in: Cell<u64>,
}

pub(crate) fn address(machine: Machine, port: u16) -> SocketAddr {
    SocketAddr::from(([127, 1, 0, machine], port))
}

struct Connection {
    machines: [Machine; 2],
    server: SocketAddr,
    /// By the end that reads them.
    pipes: [RefCell<Pipe>; 2],
    is_cut: Cell<bool>,
    is_silent: Cell<bool>,
}

#[derive(Default)]
struct Pipe {
    /// Each with the time that it arrives. An empty one is the end of the stream.
    packets: VecDeque<(Duration, io::Cursor<Vec<u8>>)>,
    bytes: usize,
    /// Whole messages that were sent on it before. The first send, with the greeting, is not kept.
    earlier: Option<Vec<u8>>,
    reader_is_gone: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

struct End {
    world: Rc<World>,
    connection: Rc<Connection>,
    side: usize,
}

#[derive(Default)]
struct Backlog {
    waiting: RefCell<VecDeque<End>>,
    acceptor: Cell<Option<Waker>>,
}

impl Network {
    pub(crate) fn listen(world: &World, machine: Machine, at: SocketAddr) -> Box<dyn Listener> {
        assert_eq!(at, address(machine, at.port()), "a process listens on its own machine");
        let backlog = Rc::new(Backlog::default());
        world.network.listeners.borrow_mut().insert(at, Rc::downgrade(&backlog));
        Box::new(Listening(backlog))
    }

    pub(crate) fn connect(world: &Rc<World>, from: Machine, server: SocketAddr) -> Box<dyn Socket> {
        let IpAddr::V4(ip) = server.ip() else { unreachable!("simulated addresses are IPv4") };
        let connection = Rc::new(Connection {
            machines: [from, ip.octets()[3]],
            server,
            pipes: Default::default(),
            is_cut: Cell::new(false),
            is_silent: Cell::new(false),
        });
        let end = |side| End { world: world.clone(), connection: connection.clone(), side };
        match world.network.listeners.borrow().get(&server).and_then(Weak::upgrade) {
            Some(backlog) => {
                backlog.waiting.borrow_mut().push_back(end(1));
                backlog.acceptor.take().into_iter().for_each(Waker::wake);
            }
            None => drop(end(1)),
        }
        let mut connections = world.network.connections.borrow_mut();
        connections.retain(|connection| connection.strong_count() > 0);
        connections.push(Rc::downgrade(&connection));
        Box::new(end(0))
    }

    pub(crate) fn partition(&self, a: Machine, b: Machine) {
        self.partitions.borrow_mut().extend([(a, b), (b, a)]);
    }

    pub(crate) fn heal(&self) {
        self.partitions.take();
        self.open_connections().iter().for_each(|connection| connection.wake());
    }

    pub(crate) fn silence(&self, a: Machine, b: Machine) {
        let connections = self.open_connections();
        let between = connections.iter().filter(|it| [[a, b], [b, a]].contains(&it.machines));
        between.for_each(|connection| connection.is_silent.set(true));
    }

    /// Resets one connection in so many, and loses what is on its way.
    pub(crate) fn cut_one_in(&self, world: &World, times: u64) {
        for connection in self.open_connections().iter().filter(|_| world.one_in(times)) {
            connection.is_cut.set(true);
            connection.wake();
        }
    }

    fn open_connections(&self) -> Vec<Rc<Connection>> {
        self.connections.borrow().iter().filter_map(Weak::upgrade).collect()
    }
}

impl Connection {
    fn wake(&self) {
        for pipe in &self.pipes {
            let pipe = &mut *pipe.borrow_mut();
            [pipe.reader.take(), pipe.writer.take()].into_iter().flatten().for_each(Waker::wake);
        }
    }
}

impl End {
    fn is_partitioned(&self) -> bool {
        self.connection.is_silent.get()
            || self.world.network.partitions.borrow().contains(&self.connection.machines.into())
    }

    fn repeat_earlier(&self, bytes: &[u8], is_whole: bool) {
        let mut pipe = self.connection.pipes[1 - self.side].borrow_mut();
        let (world, one_in) = (&self.world, self.world.network.repeat_one_in.get());
        let Some(earlier) = &mut pipe.earlier else { return pipe.earlier = Some(Vec::new()) };
        if one_in == 0 || !bytes.starts_with(b"FWv1") {
            return;
        }
        let again = Some(earlier.clone()).filter(|it| !it.is_empty() && world.one_in(one_in));
        if is_whole && world.one_in(3) {
            *earlier = bytes.to_vec();
        }
        drop(pipe);
        again.into_iter().for_each(|again| self.transmit(again));
    }

    fn transmit(&self, bytes: Vec<u8>) {
        let (connection, side) = (self.connection.clone(), 1 - self.side);
        let delay = self.world.delay(10..300);
        let mut pipe = self.connection.pipes[side].borrow_mut();
        pipe.bytes += bytes.len();
        pipe.packets.push_back((self.world.elapsed() + delay, io::Cursor::new(bytes)));
        self.world.after(delay, move || {
            connection.pipes[side].borrow_mut().reader.take().into_iter().for_each(Waker::wake)
        });
    }
}

thread_local! {
    /// The connections that are between two of a process's reactors. A [`Parcel`] must be able to
    /// cross threads, which they cannot, so it holds only a [`Ticket`].
    static IN_TRANSIT: RefCell<Vec<Option<Box<End>>>> = RefCell::default();
}

/// A place in [`IN_TRANSIT`], which is emptied when this is dropped.
struct Ticket(usize);

impl Ticket {
    fn of(end: Box<End>) -> Self {
        IN_TRANSIT.with_borrow_mut(|all| {
            all.push(Some(end));
            Self(all.len() - 1)
        })
    }

    fn redeem(&self) -> Option<Box<End>> {
        IN_TRANSIT.with_borrow_mut(|all| all[self.0].take())
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        drop(self.redeem());
    }
}

impl Socket for End {
    fn into_parcel(self: Box<Self>) -> Parcel {
        let ticket = Ticket::of(self);
        Box::new(move |_| Ok(ticket.redeem().expect("a parcel is opened once")))
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        let pipe = &mut *self.connection.pipes[self.side].borrow_mut();
        let reachable = !self.is_partitioned();
        if reachable && self.connection.is_cut.get() {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        let Some((_, packet)) = pipe
            .packets
            .front_mut()
            .filter(|(arrival, _)| reachable && *arrival <= self.world.elapsed())
        else {
            pipe.reader = Some(cx.waker().clone());
            return Poll::Pending;
        };
        let len = packet.read_vectored(buffers)?;
        if len > 0 && packet.position() == packet.get_ref().len() as u64 {
            pipe.packets.pop_front();
        }
        pipe.bytes -= len;
        pipe.writer.take().into_iter().for_each(Waker::wake);
        Poll::Ready(Ok(len))
    }

    fn poll_send(&self, cx: &mut Context<'_>, buffers: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let (world, mut pipe) = (&self.world, self.connection.pipes[1 - self.side].borrow_mut());
        if !self.is_partitioned()
            && (self.connection.is_cut.get() || pipe.reader_is_gone && pipe.bytes >= WINDOW_BYTES)
        {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        if pipe.bytes >= WINDOW_BYTES {
            pipe.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let room =
            if world.one_in(8) { world.pick(1..200) as usize } else { WINDOW_BYTES - pipe.bytes };
        drop(pipe);
        let mut bytes = Vec::new();
        buffers.iter().for_each(|buffer| {
            bytes.extend_from_slice(&buffer[..buffer.len().min(room - bytes.len())])
        });
        let (len, flip_one_in) = (bytes.len(), world.network.flip_one_in.get());
        let ends = [self.side, 1 - self.side].map(|side| self.connection.machines[side]);
        *world.network.sent.borrow_mut().entry(ends.into()).or_default() += len as u64;
        self.repeat_earlier(&bytes, len < room);
        if flip_one_in > 0 && world.one_in(flip_one_in) {
            bytes[world.pick(0..len as u64) as usize] ^= 1 << world.pick(0..8);
        }
        world.record((self.connection.machines, self.side, crc_fast::crc32_iscsi(&bytes)));
        self.transmit(bytes);
        Poll::Ready(Ok(len))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(if self.side == 1 {
            self.connection.server
        } else {
            address(self.connection.machines[0], 0)
        })
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.transmit(Vec::new());
        let pipe = &mut *self.connection.pipes[self.side].borrow_mut();
        pipe.reader_is_gone = true;
        pipe.writer.take().into_iter().for_each(Waker::wake);
    }
}

struct Listening(Rc<Backlog>);

impl Listener for Listening {
    fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Socket>>> {
        self.0.acceptor.set(Some(cx.waker().clone()));
        self.0
            .waiting
            .borrow_mut()
            .pop_front()
            .map_or(Poll::Pending, |end| Poll::Ready(Ok(Box::new(end))))
    }
}

//! TCP sockets on a driver.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::{Domain, TcpKeepalive, Type};

use super::driver::{Driver, Readiness, Source};
use super::token::Token;
use crate::{Listener, Parcel, Socket};

const BACKLOG: i32 = 4096;
/// A peer that lost power sends nothing more, so the kernel must find that it has gone.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));

/// After a long partition TCP would go on backing off for minutes. Whoever connects can connect again.
const UNACKNOWLEDGED_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Registered {
    /// Shared only with its [`Parcel`], while this is being dropped.
    socket: Arc<socket2::Socket>,
    driver: Rc<Driver>,
    token: Token,
}

impl Registered {
    fn new(driver: &Rc<Driver>, socket: socket2::Socket) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Self::register(driver, Arc::new(socket))
    }

    fn register(driver: &Rc<Driver>, socket: Arc<socket2::Socket>) -> io::Result<Self> {
        Ok(Self { token: driver.register(socket.as_fd())?, socket, driver: driver.clone() })
    }

    pub(super) fn stream(
        driver: &Rc<Driver>,
        socket: socket2::Socket,
    ) -> io::Result<Box<dyn Socket>> {
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&KEEPALIVE)?;
        Ok(Box::new(Self::new(driver, socket)?))
    }

    pub(super) fn connect(driver: &Rc<Driver>, address: SocketAddr) -> io::Result<Box<dyn Socket>> {
        let socket =
            socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_tcp_user_timeout(Some(UNACKNOWLEDGED_TIMEOUT))?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Self::stream(driver, socket),
        }
    }

    pub(super) fn listen(
        driver: &Rc<Driver>,
        address: SocketAddr,
    ) -> io::Result<Box<dyn Listener>> {
        let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        Ok(Box::new(Self::new(driver, socket)?))
    }

    fn attempt<T>(
        &self,
        cx: &mut Context<'_>,
        direction: fn(&mut Source) -> &mut Readiness,
        mut call: impl FnMut(&socket2::Socket) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        direction(&mut self.driver.source(self.token)).attempt(cx, || call(&self.socket))
    }
}

impl Socket for Registered {
    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        let poll = self.attempt(
            cx,
            |source| &mut source.read,
            |mut socket| match buffers {
                [only] => socket.read(only),
                _ => socket.read_vectored(buffers),
            },
        );
        // A short read emptied the socket, so the call that would say so can be saved.
        if matches!(poll, Poll::Ready(Ok(len)) if len > 0 && len < buffers.iter().map(|b| b.len()).sum())
        {
            let mut source = self.driver.source(self.token);
            source.read.blocked = !source.hung_up;
        }
        poll
    }

    fn poll_send(&self, cx: &mut Context<'_>, buffers: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        self.attempt(
            cx,
            |source| &mut source.write,
            |socket| match buffers {
                [only] => socket.send_with_flags(only, libc::MSG_NOSIGNAL),
                _ => socket.send_vectored_with_flags(buffers, libc::MSG_NOSIGNAL),
            },
        )
    }

    fn poll_send_zero_copy(
        &self,
        cx: &mut Context<'_>,
        copied: &[IoSlice<'_>],
        in_place: &[u8],
        has_sequel: bool,
    ) -> Poll<io::Result<usize>> {
        let mut sent = 0;
        if !copied.is_empty() {
            let flags = libc::MSG_NOSIGNAL | libc::MSG_MORE;
            let send = |socket: &socket2::Socket| match copied {
                [only] => socket.send_with_flags(only, flags),
                _ => socket.send_vectored_with_flags(copied, flags),
            };
            sent = ready!(self.attempt(cx, |source| &mut source.write, send))?;
            if sent < copied.iter().map(|slice| slice.len()).sum() {
                return Poll::Ready(Ok(sent));
            }
        }
        let splice = |socket: &socket2::Socket| {
            let spliced = self.driver.splicer().send(socket.as_fd(), in_place, has_sequel);
            spliced.unwrap_or_else(|| socket.send_with_flags(in_place, libc::MSG_NOSIGNAL))
        };
        match self.attempt(cx, |source| &mut source.write, splice) {
            Poll::Pending if sent > 0 => Poll::Ready(Ok(sent)),
            poll => poll.map_ok(|len| sent + len),
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()?.as_socket().ok_or_else(|| io::ErrorKind::Unsupported.into())
    }

    fn peer_ip(&self) -> Option<std::net::IpAddr> {
        Some(self.socket.peer_addr().ok()?.as_socket()?.ip())
    }

    fn into_parcel(self: Box<Self>) -> Parcel {
        let socket = self.socket.clone();
        Box::new(move |handle| {
            let kernel = handle.kernel().ok_or(io::ErrorKind::Unsupported)?;
            Ok(Box::new(Self::register(&kernel.0, socket)?))
        })
    }
}

impl Listener for Registered {
    fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Socket>>> {
        let accepted = self.attempt(cx, |source| &mut source.read, socket2::Socket::accept);
        accepted.map(|result| Self::stream(&self.driver, result?.0))
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.driver.deregister(self.socket.as_fd(), self.token);
    }
}

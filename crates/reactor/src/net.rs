//! Byte streams between processes.

use std::future::poll_fn;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::task::{Context, Poll};

use crate::Handle;

/// A connection on its way to another reactor, which calls this to have it back. Dropping it closes
/// the connection.
pub type Parcel = Box<dyn FnOnce(&Handle) -> io::Result<Box<dyn Socket>> + Send>;

/// A TCP connection, closed when dropped. One task may receive while another sends.
///
/// Except for [`Socket::poll_send_zero_copy`], the socket touches a buffer only during the call
/// that names it.
pub trait Socket {
    /// Receives into `buffers`, in order. Zero means that the peer has closed.
    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>>;

    /// Sends from `buffers`, in order.
    fn poll_send(&self, cx: &mut Context<'_>, buffers: &[IoSlice<'_>]) -> Poll<io::Result<usize>>;

    /// Sends from `copied`, and then from `in_place`, whose pages the socket may take without a
    /// copy.
    ///
    /// The peer gets what those pages hold when it reads them, however late that is. So they may be
    /// unmapped at any time, but not written to until the peer is known to have read them.
    /// `has_sequel` promises another send at once, which may share a packet with this one.
    fn poll_send_zero_copy(
        &self,
        cx: &mut Context<'_>,
        copied: &[IoSlice<'_>],
        in_place: &[u8],
        _has_sequel: bool,
    ) -> Poll<io::Result<usize>> {
        self.poll_send(cx, &[copied, &[IoSlice::new(in_place)]].concat())
    }

    /// This end's address.
    fn local_addr(&self) -> io::Result<SocketAddr>;

    /// The other end's machine, if it is known.
    fn peer_ip(&self) -> Option<IpAddr> {
        None
    }

    /// Takes it off this reactor, so that another can go on with it.
    fn into_parcel(self: Box<Self>) -> Parcel {
        Box::new(|_| Err(io::ErrorKind::Unsupported.into()))
    }
}

impl dyn Socket {
    /// Receives at least one byte, or zero if the peer has closed.
    pub async fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        poll_fn(|cx| self.poll_recv(cx, &mut [IoSliceMut::new(buffer)])).await
    }

    /// Sends all of `bytes`.
    pub async fn send_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let len = poll_fn(|cx| self.poll_send(cx, &[IoSlice::new(bytes)])).await?;
            bytes = &bytes[len..];
        }
        Ok(())
    }
}

/// A listening socket.
pub trait Listener {
    /// The next connection.
    fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Socket>>>;
}

impl dyn Listener {
    /// The next connection.
    pub async fn accept(&self) -> io::Result<Box<dyn Socket>> {
        poll_fn(|cx| self.poll_accept(cx)).await
    }
}

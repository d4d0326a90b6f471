//! A connection's bytes, through TLS. One future may receive while another sends.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, IoSliceMut, Read, Write};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::task::{Poll, ready};

use flashweave_keys::PublicKey;
use flashweave_proto::{Code, Failure};
use flashweave_reactor::{Handle, Socket};
use rustls::pki_types::ServerName;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection,
};

use crate::{Error, tls};

const READ_BYTES: usize = 32 << 10;
/// The most that a peer may send for a handshake. Ours take under a kilobyte.
const MAX_HANDSHAKE_BYTES: usize = 8 << 10;

pub(crate) struct Channel {
    socket: Box<dyn Socket>,
    tls: Option<RefCell<Connection>>,
}

impl Channel {
    pub(crate) fn to_server(
        socket: Box<dyn Socket>,
        config: Option<Arc<ClientConfig>>,
    ) -> Result<Self, Error> {
        // The server is known by its key. An IP address serves as its name, since TLS does not send
        // one.
        let name = || ServerName::from(Ipv4Addr::UNSPECIFIED);
        let tls = config.map(|config| ClientConnection::new(config, name())).transpose()?;
        Ok(Self { socket, tls: tls.map(|it| RefCell::new(it.into())) })
    }

    pub(crate) fn to_client(
        socket: Box<dyn Socket>,
        config: Option<Arc<ServerConfig>>,
    ) -> Result<Self, Error> {
        let tls = config.map(ServerConnection::new).transpose()?;
        Ok(Self { socket, tls: tls.map(|it| RefCell::new(it.into())) })
    }

    /// Takes it off this reactor. Another one calls the result to go on with it.
    pub(crate) fn into_parcel(self) -> impl FnOnce(&Handle) -> io::Result<Self> + Send {
        let (socket, tls) = (self.socket.into_parcel(), self.tls);
        move |handle| Ok(Self { socket: socket(handle)?, tls })
    }

    /// Returns the key that the peer has proven, unless there is no TLS. What it has sent on top of
    /// that is added to `early`.
    pub(crate) async fn shake_hands(
        &self,
        early: &mut Vec<u8>,
    ) -> Result<Option<PublicKey>, Error> {
        let Some(tls) = &self.tls else { return Ok(None) };
        let mut received = 0;
        loop {
            self.flush(tls).await?;
            if !tls.borrow().is_handshaking() {
                let key = tls
                    .borrow()
                    .peer_certificates()
                    .and_then(<[_]>::first)
                    .map(|der| tls::public_key(der));
                return Ok(Some(key.ok_or(rustls::Error::NoCertificatesPresented)??));
            }
            match self.receive(early, MAX_HANDSHAKE_BYTES - received).await? {
                0 => return Err(Error::Connection("it closed the connection".into())),
                len if received + len == MAX_HANDSHAKE_BYTES && tls.borrow().is_handshaking() => {
                    return Err(Error::Malformed("the TLS handshake is too long"));
                }
                len => received += len,
            }
        }
    }

    /// Reads the socket once, for at most `limit` bytes, and adds what that yields to `plain`. Returns
    /// how many it has read, which is zero if the peer has closed.
    pub(crate) async fn receive(&self, plain: &mut Vec<u8>, limit: usize) -> Result<usize, Error> {
        poll_fn(|cx| {
            // On the stack, so that a connection which waits holds no buffer.
            let mut buffer = [0; READ_BYTES];
            let len = ready!(
                self.socket
                    .poll_recv(cx, &mut [IoSliceMut::new(&mut buffer[..limit.min(READ_BYTES)])])
            )?;
            Poll::Ready(self.decrypt(&buffer[..len], plain).map(|()| len))
        })
        .await
    }

    pub(crate) async fn send(&self, mut plain: &[u8]) -> io::Result<()> {
        let Some(tls) = &self.tls else { return self.socket.send_all(plain).await };
        while !plain.is_empty() {
            let len = tls.borrow_mut().writer().write(plain)?;
            plain = &plain[len..];
            self.flush(tls).await?;
        }
        Ok(())
    }

    /// Drops what arrives, until the peer closes.
    pub(crate) async fn drain(&self) {
        while self.socket.recv(&mut [0; 512]).await.is_ok_and(|len| len > 0) {
            futures_lite::future::yield_now().await;
        }
    }

    fn decrypt(&self, mut received: &[u8], plain: &mut Vec<u8>) -> Result<(), Error> {
        let Some(mut tls) = self.tls.as_ref().map(RefCell::borrow_mut) else {
            plain.extend_from_slice(received);
            return Ok(());
        };
        // TLS takes no more bytes once the peer has said that it closes.
        while !received.is_empty() && tls.read_tls(&mut received)? > 0 {
            let start = plain.len();
            plain.resize(start + tls.process_new_packets()?.plaintext_bytes_to_read(), 0);
            tls.reader().read_exact(&mut plain[start..])?;
        }
        Ok(())
    }

    async fn flush(&self, tls: &RefCell<Connection>) -> io::Result<()> {
        let mut records = Vec::new();
        while tls.borrow().wants_write() {
            tls.borrow_mut().write_tls(&mut records)?;
        }
        self.socket.send_all(&records).await
    }
}

impl From<rustls::Error> for Error {
    fn from(error: rustls::Error) -> Self {
        match error {
            rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer) => {
                Self::Refused(Failure::new(
                    Code::Incompatible,
                    "this node belongs to another cluster than the key does",
                ))
            }
            other => Self::Tls(other.to_string()),
        }
    }
}

//! Messages on a byte stream. Each is a magic number, a length, a CRC32C, and then protobuf.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;
use std::{io, mem};

use crc_fast::crc32_iscsi;
use event_listener::Event;
use flashweave_proto::Failure;
use flashweave_proto::limits::MAX_MESSAGE_BYTES;
use prost::Message;

use crate::channel::Channel;

const MAGIC: [u8; 4] = *b"FWv1";
const HEADER_BYTES: usize = 12;
/// An idle connection keeps no larger buffer.
const KEPT_BYTES: usize = 4 << 10;
/// Beyond this backlog, a peer is not keeping up.
const MAX_BACKLOG_BYTES: usize = 2 * MAX_MESSAGE_BYTES;

/// Why a call got no reply.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The connection could not be made, or broke.
    #[error("{0}")]
    Connection(String),
    /// The peer does not speak TLS as we do.
    #[error("TLS: {0}")]
    Tls(String),
    /// What arrived is not a message of this protocol.
    #[error("malformed message: {0}")]
    Malformed(&'static str),
    /// A message is over the limit.
    #[error("a message of {0} bytes is over the limit of {MAX_MESSAGE_BYTES}")]
    TooLarge(usize),
    /// The peer will not talk to us.
    #[error("{0}")]
    Refused(Failure),
    /// The time ran out.
    #[error("no answer in {0:.1?}")]
    TimedOut(Duration),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Connection(error.to_string())
    }
}

/// Reads messages. Its buffer grows with what arrives, not with what a header claims.
#[derive(Default)]
pub(crate) struct Reader {
    pub(crate) buffer: Vec<u8>,
    start: usize,
}

impl Reader {
    /// The next message, of at most `limit` bytes; or `None` if the peer has closed.
    pub(crate) async fn next<M: Message + Default>(
        &mut self,
        channel: &Channel,
        limit: usize,
    ) -> Result<Option<M>, Error> {
        loop {
            if let Some(message) = self.parse(limit)? {
                return Ok(Some(message));
            }
            self.buffer.drain(..mem::take(&mut self.start));
            self.buffer.shrink_to(KEPT_BYTES.max(4 * self.buffer.len()));
            if channel.receive(&mut self.buffer, limit).await? == 0 {
                return Ok(None);
            }
        }
    }

    fn parse<M: Message + Default>(&mut self, limit: usize) -> Result<Option<M>, Error> {
        let Some((header, rest)) = self.buffer[self.start..].split_at_checked(HEADER_BYTES) else {
            return Ok(None);
        };
        let &[MAGIC, len, crc] = header.as_chunks().0 else {
            return Err(Error::Malformed("this is not Flashweave's protocol"));
        };
        let len = u32::from_le_bytes(len) as usize;
        if len > limit {
            return Err(Error::TooLarge(len));
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        if crc32_iscsi(body) != u32::from_le_bytes(crc) {
            return Err(Error::Malformed("wrong checksum"));
        }
        self.start += HEADER_BYTES + len;
        M::decode(body).map(Some).map_err(|_| Error::Malformed("it does not decode"))
    }
}

/// Messages that wait to be sent. Those queued together leave in one system call.
///
/// Once it [is full](Outbox::is_full), a server reads no more requests and a client drops
/// notifications. A client's other requests are bounded by its calls in progress, whose time-out
/// closes a connection that has gone silent. Any thread may add to it.
#[derive(Default)]
pub(crate) struct Outbox {
    bytes: Mutex<Vec<u8>>,
    is_sending: AtomicBool,
    filled: Event,
    emptied: Event,
}

impl Outbox {
    pub(crate) fn push(&self, message: &impl Message) -> Result<(), Error> {
        let len = message.encoded_len();
        if len > MAX_MESSAGE_BYTES {
            return Err(Error::TooLarge(len));
        }
        let mut bytes = self.bytes();
        let start = bytes.len();
        bytes.resize(start + HEADER_BYTES, 0);
        message.encode(&mut *bytes).expect("a vector grows");
        let (header, body) = bytes[start..].split_at_mut(HEADER_BYTES);
        header.copy_from_slice(
            [MAGIC, (len as u32).to_le_bytes(), crc32_iscsi(body).to_le_bytes()].as_flattened(),
        );
        drop(bytes);
        self.filled.notify(1);
        Ok(())
    }

    /// Sends one last message, in place of all that waits.
    pub(crate) async fn send_last(
        &self,
        channel: &Channel,
        message: &impl Message,
    ) -> Result<(), Error> {
        self.take();
        self.push(message)?;
        Ok(channel.send(&self.take()).await?)
    }

    pub(crate) fn is_full(&self) -> bool {
        self.bytes().len() > MAX_BACKLOG_BYTES
    }

    pub(crate) async fn room(&self) {
        while self.is_full() {
            self.emptied.listen().await;
        }
    }

    /// Whether [`Outbox::pump`] is in the middle of a send. At any other time it may be dropped, and
    /// started again.
    pub(crate) fn is_sending(&self) -> bool {
        self.is_sending.load(Relaxed)
    }

    /// Sends until the socket fails.
    pub(crate) async fn pump(&self, channel: &Channel) -> Error {
        loop {
            let bytes = self.take();
            if bytes.is_empty() {
                // Another thread may add a message before the listener is there.
                event_listener::listener!(self.filled => filled);
                if self.bytes().is_empty() {
                    filled.await;
                }
                continue;
            }
            self.emptied.notify(usize::MAX);
            self.is_sending.store(true, Relaxed);
            if let Err(error) = channel.send(&bytes).await {
                return error.into();
            }
            self.is_sending.store(false, Relaxed);
        }
    }

    fn take(&self) -> Vec<u8> {
        mem::take(&mut self.bytes())
    }

    fn bytes(&self) -> MutexGuard<'_, Vec<u8>> {
        self.bytes.lock().expect("encoding does not panic")
    }
}

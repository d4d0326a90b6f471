//! From PDUs to a socket's bytes.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::{Deref, Range};
use std::task::{Context, Poll, ready};

use crc_fast::crc32_iscsi;
use flashweave_nvme::tcp::{CommonHeader, DIGEST_BYTES};
use flashweave_reactor::Socket;
use zerocopy::{Immutable, IntoBytes};

use crate::{Digests, Error};

const SLICES_PER_SEND: usize = 128;
const FRAMING_KEPT_BYTES: usize = 16 << 10;

enum Part<B> {
    /// The next so many bytes of `framing`.
    Framing(usize),
    Data(B, Range<usize>),
}

/// The sending half of a connection. It holds each buffer of data until that has been sent.
pub struct Outbound<B> {
    digests: Digests,
    data_alignment: usize,
    /// Headers, padding and digests, which lie together here however the data falls between them.
    framing: Vec<u8>,
    framing_sent: usize,
    parts: VecDeque<Part<B>>,
    queued_bytes: usize,
    bytes_sent: u64,
}

impl<B> Default for Outbound<B> {
    fn default() -> Self {
        Self {
            digests: Digests::default(),
            data_alignment: 4,
            framing: Vec::new(),
            framing_sent: 0,
            parts: VecDeque::new(),
            queued_bytes: 0,
            bytes_sent: 0,
        }
    }
}

impl<B: Deref<Target = [u8]>> Outbound<B> {
    /// Applies what the two ends agreed: the digests, and the peer's alignment field (0 to 31).
    pub fn configure(&mut self, digests: Digests, alignment: u8) {
        self.digests = digests;
        self.data_alignment = (usize::from(alignment) + 1) * 4;
    }

    /// Bytes that wait to be sent.
    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    /// All bytes given to the socket so far.
    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent
    }

    /// Queues a PDU that has no data.
    pub fn push(&mut self, kind: u8, header: &(impl IntoBytes + Immutable)) {
        self.push_header(kind, 0, header.as_bytes(), 0);
    }

    /// Queues a PDU whose data is a part of `buffer`.
    pub fn push_with_data(
        &mut self,
        kind: u8,
        flags: u8,
        header: &(impl IntoBytes + Immutable),
        buffer: B,
        range: Range<usize>,
    ) {
        self.push_header(kind, flags, header.as_bytes(), range.len());
        let digest =
            self.digests.on(kind, range.len()).data.then(|| crc32_iscsi(&buffer[range.clone()]));
        self.queued_bytes += range.len();
        self.parts.push_back(Part::Data(buffer, range));
        if let Some(digest) = digest {
            self.framing.extend_from_slice(&digest.to_le_bytes());
            self.queue_framing(DIGEST_BYTES);
        }
    }

    fn push_header(&mut self, kind: u8, flags: u8, own: &[u8], data_len: usize) {
        let digests = self.digests.on(kind, data_len);
        let header_len = size_of::<CommonHeader>() + own.len();
        let mut header_end = header_len + DIGEST_BYTES * usize::from(digests.header);
        let mut data_offset = 0;
        // A termination request's data follows its header directly.
        if data_len > 0 && kind >= flashweave_nvme::tcp::kind::COMMAND {
            header_end = header_end.next_multiple_of(self.data_alignment);
            data_offset = header_end as u8;
        }
        let pdu_len =
            ((header_end + data_len + DIGEST_BYTES * usize::from(digests.data)) as u32).into();
        let common = CommonHeader {
            kind,
            flags: flags | digests.flags(),
            header_len: header_len as u8,
            data_offset,
            pdu_len,
        };
        let start = self.framing.len();
        self.framing.extend_from_slice(common.as_bytes());
        self.framing.extend_from_slice(own);
        if digests.header {
            let digest = crc32_iscsi(&self.framing[start..]);
            self.framing.extend_from_slice(&digest.to_le_bytes());
        }
        self.framing.resize(start + header_end, 0);
        self.queue_framing(header_end);
    }

    fn queue_framing(&mut self, len: usize) {
        self.queued_bytes += len;
        match self.parts.back_mut() {
            Some(Part::Framing(last)) => *last += len,
            _ => self.parts.push_back(Part::Framing(len)),
        }
    }

    /// Sends all that is queued, handing each buffer to `sent` when it is done with.
    pub fn poll_flush(
        &mut self,
        cx: &mut Context<'_>,
        socket: &dyn Socket,
        mut sent: impl FnMut(B),
    ) -> Poll<Result<(), Error>> {
        while !self.parts.is_empty() {
            ready!(self.poll_send(cx, socket, usize::MAX, &mut sent))?;
        }
        Poll::Ready(Ok(()))
    }

    /// Makes one system call, for as many whole parts as reach `batch_bytes`.
    pub fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        socket: &dyn Socket,
        batch_bytes: usize,
        mut sent: impl FnMut(B),
    ) -> Poll<Result<(), Error>> {
        if self.parts.is_empty() {
            return Poll::Ready(Ok(()));
        }
        let mut slices = [IoSlice::new(&[]); SLICES_PER_SEND];
        let mut framing = &self.framing[self.framing_sent..];
        let (mut count, mut bytes) = (0, 0);
        for (slice, part) in slices.iter_mut().zip(&self.parts) {
            *slice = IoSlice::new(match part {
                Part::Framing(len) => {
                    framing.split_off(..*len).expect("parts add up to the framing")
                }
                // The response that ends a command follows its data, so the batch ends before data.
                Part::Data(..) if bytes >= batch_bytes => break,
                Part::Data(buffer, range) => &buffer[range.clone()],
            });
            (count, bytes) = (count + 1, bytes + slice.len());
        }
        let len = ready!(socket.poll_send(cx, &slices[..count]))?;
        self.advance(len, &mut sent);
        Poll::Ready(Ok(()))
    }

    /// Drops all that is queued, handing each buffer to `dropped`.
    pub fn close(&mut self, mut dropped: impl FnMut(B)) {
        self.advance(self.queued_bytes, &mut dropped);
    }

    fn advance(&mut self, mut len: usize, sent: &mut impl FnMut(B)) {
        self.queued_bytes -= len;
        self.bytes_sent += len as u64;
        while let Some(part) = self.parts.front_mut() {
            let left = match part {
                Part::Framing(left) => {
                    let step = len.min(*left);
                    (len, *left, self.framing_sent) =
                        (len - step, *left - step, self.framing_sent + step);
                    *left
                }
                Part::Data(_, range) => {
                    let step = len.min(range.len());
                    (len, range.start) = (len - step, range.start + step);
                    range.len()
                }
            };
            if left > 0 {
                break;
            }
            if let Some(Part::Data(buffer, _)) = self.parts.pop_front() {
                sent(buffer);
            }
        }
        if self.parts.is_empty() || self.framing_sent > FRAMING_KEPT_BYTES {
            self.framing.drain(..std::mem::take(&mut self.framing_sent));
        }
    }
}

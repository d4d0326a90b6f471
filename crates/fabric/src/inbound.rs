//! From a socket's bytes to PDUs.

use std::io::IoSliceMut;
use std::mem::offset_of;
use std::task::{Context, Poll, ready};

use crc_fast::{CrcAlgorithm, Digest, crc32_iscsi};
use flashweave_nvme::tcp::{
    CommonHeader, DIGEST_BYTES, Fatal, Initialize, Terminate, Transfer, flag, kind,
};
use flashweave_nvme::{Command, Completion};
use flashweave_reactor::{Buffer, Pool, Socket};
use zerocopy::FromBytes;

use crate::{Digests, Error};

const COMMON_BYTES: usize = size_of::<CommonHeader>();
const MAX_HEADER_BYTES: usize = COMMON_BYTES + size_of::<Initialize>();
const STAGING_BYTES: usize = 128 << 10;
const SMALL_STAGING_BYTES: usize = 4 << 10;
/// Data of this size is worth a system call of its own, straight to where it belongs.
const BULK_BYTES: usize = 32 << 10;
/// Among bulk data, look only this far ahead for headers, or the data would be copied twice.
const BULK_LOOKAHEAD_BYTES: usize = 2048;

/// A PDU's own header.
#[derive(Clone, Copy, Debug)]
pub enum Header {
    /// The host opens the connection.
    IcRequest(Initialize),
    /// The controller answers it.
    IcResponse(Initialize),
    /// A command capsule.
    Command(Command),
    /// A response capsule.
    Response(Completion),
    /// Data for a command, in answer to an R2T.
    HostData(Transfer),
    /// Data from a command.
    ControllerData(Transfer),
    /// The controller is ready for a command's data.
    ReadyToTransfer(Transfer),
}

/// A checked header. If `data_len` is not zero, [`Inbound::poll_data`] must be called next.
#[derive(Clone, Copy, Debug)]
pub struct Pdu {
    /// Its type and fields.
    pub header: Header,
    /// The flags of its common header.
    pub flags: u8,
    /// The bytes of data that follow.
    pub data_len: usize,
}

/// The receiving half of a connection.
///
/// Headers and small data pass through a staging buffer, many to a system call. It is borrowed from
/// a pool, and given back by [`Inbound::rest`], so that an idle connection holds none.
#[derive(Default)]
pub struct Inbound {
    digests: Digests,
    staging: Option<Buffer>,
    start: usize,
    end: usize,
    header_start: usize,
    among_bulk: bool,
    is_frugal: bool,
    data_len: usize,
    data_received: usize,
    data_digest: Option<Box<Digest>>,
    bytes_received: u64,
}

impl Inbound {
    /// Expects these digests from the next PDU on.
    pub fn set_digests(&mut self, digests: Digests) {
        self.digests = digests;
        self.data_digest = digests.data.then(|| Box::new(Digest::new(CrcAlgorithm::Crc32Iscsi)));
    }

    /// Makes it borrow a small staging buffer from now on, for a peer that is not trusted to go on.
    pub fn set_frugal(&mut self, is_frugal: bool) {
        self.is_frugal = is_frugal;
    }

    /// All bytes taken from the socket so far.
    pub fn bytes_received(&self) -> u64 {
        self.bytes_received
    }

    /// The header that was looked at last, as far as it came, for a termination request.
    pub fn last_header(&self) -> &[u8] {
        let seen = self
            .staging
            .as_deref()
            .and_then(|staging| staging.get(self.header_start..self.end))
            .unwrap_or_default();
        let claimed =
            seen.get(offset_of!(CommonHeader, header_len)).map_or(0, |&len| usize::from(len));
        &seen[..seen.len().min(claimed.clamp(COMMON_BYTES, MAX_HEADER_BYTES))]
    }

    /// Whether bytes have been received that are not yet parsed.
    pub fn has_staged(&self) -> bool {
        self.start < self.end
    }

    /// Gives the staging buffer back, if nothing is in it and no data is due.
    pub fn rest(&mut self, pool: &mut Pool) {
        if !self.has_staged() && self.data_len == 0 {
            (self.start, self.end) = (0, 0);
            self.staging.take().into_iter().for_each(|buffer| pool.give(buffer));
        }
    }

    /// Gives the staging buffer back, whatever is in it.
    pub fn close(&mut self, pool: &mut Pool) {
        (self.start, self.end, self.data_len) = (0, 0, 0);
        self.rest(pool);
    }

    /// The next PDU's header.
    pub fn poll_header(
        &mut self,
        cx: &mut Context<'_>,
        socket: &dyn Socket,
        pool: &mut Pool,
    ) -> Poll<Result<Pdu, Error>> {
        debug_assert_eq!(self.data_len, 0, "the last PDU's data was not taken");
        loop {
            if let Some(pdu) = self.parse()? {
                return Poll::Ready(Ok(pdu));
            }
            let bytes = if self.is_frugal { SMALL_STAGING_BYTES } else { STAGING_BYTES };
            self.staging.get_or_insert_with(|| pool.take(bytes));
            ready!(self.receive(cx, socket, &mut []))?;
        }
    }

    /// Receives the PDU's data into `to`, and tells whether its digest was right.
    ///
    /// Each call for one PDU must name the same place. Data beyond the end of `to` is dropped.
    pub fn poll_data(
        &mut self,
        cx: &mut Context<'_>,
        socket: &dyn Socket,
        to: &mut [u8],
    ) -> Poll<Result<bool, Error>> {
        while self.data_received < self.data_len {
            let wanted = self.data_len - self.data_received;
            let room = to.get_mut(self.data_received..).unwrap_or_default();
            let room_len = room.len().min(wanted);
            if self.has_staged() {
                let staged = &self.staging.as_deref().unwrap_or_default()[self.start..self.end];
                let taken = &staged[..staged.len().min(wanted)];
                let kept = taken.len().min(room_len);
                room[..kept].copy_from_slice(&taken[..kept]);
                self.data_digest.iter_mut().for_each(|digest| digest.update(taken));
                self.start += taken.len();
                self.data_received += taken.len();
            } else {
                let direct = ready!(self.receive(cx, socket, &mut room[..room_len]))?;
                self.data_digest.iter_mut().for_each(|digest| digest.update(&room[..direct]));
                self.data_received += direct;
            }
        }
        let mut intact = true;
        if self.digests.data {
            while self.staged().len() < DIGEST_BYTES {
                ready!(self.receive(cx, socket, &mut []))?;
            }
            let computed = self.data_digest.as_mut().map(|digest| digest.finalize_reset() as u32);
            intact = computed.is_some_and(|crc| self.staged().starts_with(&crc.to_le_bytes()));
            self.start += DIGEST_BYTES;
        }
        self.data_len = 0;
        Poll::Ready(Ok(intact))
    }

    fn staged(&self) -> &[u8] {
        &self.staging.as_deref().unwrap_or_default()[self.start..self.end]
    }

    /// One system call, that fills `direct` and then the staging buffer. Returns what `direct` got.
    fn receive(
        &mut self,
        cx: &mut Context<'_>,
        socket: &dyn Socket,
        direct: &mut [u8],
    ) -> Poll<Result<usize, Error>> {
        let staging = self.staging.as_mut().expect("a PDU in progress keeps the staging buffer");
        // What is left here is less than one header.
        staging.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        let limit = if self.among_bulk { self.end + BULK_LOOKAHEAD_BYTES } else { staging.len() };
        let direct_len = direct.len();
        let mut buffers = [IoSliceMut::new(direct), IoSliceMut::new(&mut staging[self.end..limit])];
        match ready!(socket.poll_recv(cx, &mut buffers[usize::from(direct_len == 0)..]))? {
            0 => Poll::Ready(Err(Error::Closed)),
            len => {
                self.bytes_received += len as u64;
                self.end += len.saturating_sub(direct_len);
                Poll::Ready(Ok(len.min(direct_len)))
            }
        }
    }

    /// Takes one header from the staging buffer, if all of it is there.
    fn parse(&mut self) -> Result<Option<Pdu>, Error> {
        self.header_start = self.start;
        let staged = self.staged();
        let Ok((common, own)) = CommonHeader::read_from_prefix(staged) else { return Ok(None) };
        let (header_end, data_len) = self.measure(&common)?;
        if staged.len() < header_end {
            return Ok(None);
        }
        let (covered, after) = staged.split_at(common.header_len.into());
        if self.digests.on(common.kind, 0).header
            && !after.starts_with(&crc32_iscsi(covered).to_le_bytes())
        {
            return Err(Error::breach(Fatal::HeaderDigestError, "wrong header digest"));
        }
        let header = match common.kind {
            kind::IC_REQUEST => Header::IcRequest(read(own)),
            kind::IC_RESPONSE => Header::IcResponse(read(own)),
            kind::COMMAND => Header::Command(read(own)),
            kind::RESPONSE => Header::Response(read(own)),
            kind::H2C_DATA => Header::HostData(read(own)),
            kind::C2H_DATA => Header::ControllerData(read(own)),
            kind::R2T => Header::ReadyToTransfer(read(own)),
            _ => return Err(Error::Terminated(read::<Terminate>(own).status.get())),
        };
        if let Header::HostData(transfer) | Header::ControllerData(transfer) = header
            && (data_len == 0 || transfer.length.get() as usize != data_len)
        {
            return Err(Error::bad_field(16, "the data's length disagrees with the PDU's"));
        }
        self.start += header_end;
        (self.data_len, self.data_received) = (data_len, 0);
        if data_len > 0 {
            self.among_bulk = data_len >= BULK_BYTES;
        }
        Ok(Some(Pdu { header, flags: common.flags, data_len }))
    }

    /// Checks a common header. Returns where the header, its digest and any padding end, and the data's length.
    fn measure(&self, common: &CommonHeader) -> Result<(usize, usize), Error> {
        let (own_len, may_have_data) = match common.kind {
            kind::IC_REQUEST | kind::IC_RESPONSE => (size_of::<Initialize>(), false),
            kind::H2C_TERMINATE | kind::C2H_TERMINATE => (size_of::<Terminate>(), true),
            kind::COMMAND => (size_of::<Command>(), true),
            kind::RESPONSE => (size_of::<Completion>(), false),
            kind::H2C_DATA | kind::C2H_DATA => (size_of::<Transfer>(), true),
            kind::R2T => (size_of::<Transfer>(), false),
            _ => return Err(Error::bad_field(0, "unknown PDU type")),
        };
        if usize::from(common.header_len) != COMMON_BYTES + own_len {
            return Err(Error::bad_field(2, "wrong header length"));
        }
        let pdu_len = common.pdu_len.get() as usize;
        let header_end = COMMON_BYTES
            + own_len
            + DIGEST_BYTES * usize::from(self.digests.on(common.kind, 0).header);
        let expected = self.digests.on(common.kind, pdu_len.saturating_sub(header_end));
        // Some hosts set the data digest flag on PDUs that have no data.
        let checked = if pdu_len > header_end {
            flag::HEADER_DIGEST | flag::DATA_DIGEST
        } else {
            flag::HEADER_DIGEST
        };
        if common.flags & checked != expected.flags() {
            return Err(Error::bad_field(1, "digest flags that were not agreed"));
        }
        // A termination request ends the connection, so its data is never read.
        if pdu_len == header_end || matches!(common.kind, kind::H2C_TERMINATE | kind::C2H_TERMINATE)
        {
            return Ok((header_end, 0));
        }
        let data_offset = usize::from(common.data_offset);
        let data_end = pdu_len.saturating_sub(DIGEST_BYTES * usize::from(expected.data));
        if !may_have_data || data_end <= data_offset.max(header_end) {
            return Err(Error::bad_field(4, "wrong PDU length"));
        }
        if data_offset < header_end {
            return Err(Error::bad_field(3, "the data starts inside the header"));
        }
        Ok((data_offset, data_end - data_offset))
    }
}

fn read<T: FromBytes>(bytes: &[u8]) -> T {
    T::read_from_prefix(bytes).map(|(value, _)| value).expect("the header's length was checked")
}

//! NVMe over Fabrics on a reactor.
//!
//! [`Inbound`] and [`Outbound`] turn a socket's bytes into PDUs and back, with digests, for both the
//! target and the host. [`host`] is the host, over TCP and RDMA: controllers and block commands.
//! [`chap`] is how the two prove their secrets.
#![forbid(unsafe_code)]

pub mod chap;
mod error;
pub mod host;
mod inbound;
mod outbound;

pub use error::Error;
pub use inbound::{Header, Inbound, Pdu};
pub use outbound::Outbound;

/// Which digests a connection uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digests {
    /// A CRC32C follows each header.
    pub header: bool,
    /// A CRC32C follows each PDU's data.
    pub data: bool,
}

impl Digests {
    /// Both digests.
    pub const BOTH: Self = Self { header: true, data: true };

    /// Reads the two flags, which have the same bits in a common header and in an ICReq.
    pub fn from_flags(flags: u8) -> Self {
        use flashweave_nvme::tcp::flag;
        Self { header: flags & flag::HEADER_DIGEST != 0, data: flags & flag::DATA_DIGEST != 0 }
    }

    /// The two flags.
    pub fn flags(self) -> u8 {
        u8::from(self.header) | u8::from(self.data) << 1
    }

    /// The digests that a PDU of this kind carries. Set-up and termination carry none.
    fn on(self, kind: u8, data_len: usize) -> Self {
        let applies = kind >= flashweave_nvme::tcp::kind::COMMAND;
        Self { header: self.header && applies, data: self.data && applies && data_len > 0 }
    }
}

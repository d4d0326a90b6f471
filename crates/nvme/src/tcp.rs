//! The PDUs of the TCP transport.

use zerocopy::little_endian::{U16, U32};

use crate::wire_struct;

/// The length of a header digest or a data digest, each a CRC32C.
pub const DIGEST_BYTES: usize = 4;
/// The in-capsule data that every controller takes in an admin or Fabrics command.
pub const ADMIN_CAPSULE_DATA_BYTES: usize = 8192;

/// PDU types.
pub mod kind {
    pub const IC_REQUEST: u8 = 0x00;
    pub const IC_RESPONSE: u8 = 0x01;
    pub const H2C_TERMINATE: u8 = 0x02;
    pub const C2H_TERMINATE: u8 = 0x03;
    pub const COMMAND: u8 = 0x04;
    pub const RESPONSE: u8 = 0x05;
    pub const H2C_DATA: u8 = 0x06;
    pub const C2H_DATA: u8 = 0x07;
    pub const R2T: u8 = 0x09;
}

/// Flags of the common header.
pub mod flag {
    pub const HEADER_DIGEST: u8 = 1;
    pub const DATA_DIGEST: u8 = 1 << 1;
    pub const LAST: u8 = 1 << 2;
    /// The command has succeeded, and no response capsule follows.
    pub const SUCCESS: u8 = 1 << 3;
}

/// Fatal Error Status, in a termination request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum Fatal {
    InvalidHeaderField = 1,
    SequenceError = 2,
    HeaderDigestError = 3,
    DataOutOfRange = 4,
    DataLimitExceeded = 5,
    UnsupportedParameter = 6,
}

wire_struct! {
    /// PDU Common Header.
    pub struct CommonHeader: 8 {
        pub kind: u8,
        pub flags: u8,
        pub header_len: u8,
        pub data_offset: u8,
        pub pdu_len: U32,
    }
}

wire_struct! {
    /// Initialize Connection Request PDU and Response PDU, after the common header.
    pub struct Initialize: 120 {
        pub version: U16,
        /// The sender wants data aligned to this many dwords, plus one.
        pub alignment: u8,
        /// The two digest flags of the common header.
        pub digests: u8,
        /// In a request MAXR2T; in a response MAXH2CDATA.
        pub limit: U32,
        pub reserved: [u8; 112],
    }
}

wire_struct! {
    /// Terminate Connection Request PDU, in either direction, after the common header.
    pub struct Terminate: 16 {
        pub status: U16,
        /// For a bad field, its offset in the PDU.
        pub information: U32,
        pub reserved: [u8; 10],
    }
}

wire_struct! {
    /// H2CData, C2HData and R2T PDU, after the common header.
    pub struct Transfer: 16 {
        pub cid: U16,
        /// The controller's name for an R2T, which H2CData repeats.
        pub tag: U16,
        pub offset: U32,
        pub length: U32,
        pub reserved: [u8; 4],
    }
}

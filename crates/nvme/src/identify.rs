//! What Identify returns.

use zerocopy::little_endian::{U16, U32, U64};

use crate::wire_struct;

/// Every Identify structure has this size.
pub const BYTES: usize = 4096;

/// Controller or Namespace Structure: which structure is asked for.
pub mod cns {
    pub const NAMESPACE: u8 = 0x00;
    pub const CONTROLLER: u8 = 0x01;
    pub const ACTIVE_NAMESPACES: u8 = 0x02;
    pub const NAMESPACE_DESCRIPTORS: u8 = 0x03;
    pub const COMMAND_SET_CONTROLLER: u8 = 0x06;
}

wire_struct! {
    /// Identify Controller Data Structure. Fields keep the specification's abbreviations.
    pub struct Controller: 4096 {
        pub vid: U16,
        pub ssvid: U16,
        pub sn: [u8; 20],
        pub mn: [u8; 40],
        pub fr: [u8; 8],
        pub rab: u8,
        pub ieee: [u8; 3],
        pub cmic: u8,
        pub mdts: u8,
        pub cntlid: U16,
        pub ver: U32,
        pub unused84: [u8; 8],
        pub oaes: U32,
        pub ctratt: U32,
        pub unused100: [u8; 11],
        pub cntrltype: u8,
        pub unused112: [u8; 144],
        pub oacs: U16,
        pub acl: u8,
        pub aerl: u8,
        pub frmw: u8,
        pub lpa: u8,
        pub elpe: u8,
        pub unused263: [u8; 57],
        pub kas: U16,
        pub unused322: [u8; 190],
        pub sqes: u8,
        pub cqes: u8,
        pub maxcmd: U16,
        pub nn: U32,
        pub oncs: U16,
        pub fuses: U16,
        pub fna: u8,
        pub vwc: u8,
        pub unused526: [u8; 10],
        pub sgls: U32,
        pub unused540: [u8; 228],
        pub subnqn: [u8; 256],
        pub unused1024: [u8; 768],
        pub ioccsz: U32,
        pub iorcsz: U32,
        pub icdoff: U16,
        pub fcatt: u8,
        pub msdbd: u8,
        pub unused1804: [u8; 2292],
    }
}

wire_struct! {
    /// I/O Command Set Specific Identify Controller Data Structure, NVM Command Set. Zero is no limit.
    pub struct Limits: 4096 {
        pub unused0: [u8; 3],
        /// What Dataset Management may silently stop at: ranges, blocks in one, and blocks in all.
        pub dmrl: u8,
        pub dmrsl: U32,
        pub dmsl: U64,
        pub unused16: [u8; 4080],
    }
}

wire_struct! {
    /// LBA Format Data Structure.
    pub struct LbaFormat: 4 {
        pub metadata_bytes: U16,
        /// The block size, as a power of two.
        pub block_shift: u8,
        pub performance: u8,
    }
}

wire_struct! {
    /// Identify Namespace Data Structure, NVM Command Set.
    pub struct Namespace: 4096 {
        pub nsze: U64,
        pub ncap: U64,
        pub nuse: U64,
        pub nsfeat: u8,
        pub nlbaf: u8,
        pub flbas: u8,
        pub unused27: [u8; 3],
        pub nmic: u8,
        pub rescap: u8,
        pub fpi: u8,
        pub dlfeat: u8,
        pub unused34: [u8; 65],
        pub nsattr: u8,
        pub unused100: [u8; 4],
        pub nguid: [u8; 16],
        pub eui64: [u8; 8],
        pub lbaf: [LbaFormat; 64],
        pub unused384: [u8; 3712],
    }
}

impl Namespace {
    /// The format in use, whose index is split over two parts of `flbas`.
    pub fn format(&self) -> LbaFormat {
        self.lbaf[usize::from(self.flbas & 0x0f | (self.flbas & 0x60) >> 1)]
    }
}

wire_struct! {
    /// Namespace Identification Descriptor, for an identifier of sixteen bytes.
    pub struct Descriptor: 20 {
        pub kind: u8,
        pub length: u8,
        pub reserved: [u8; 2],
        pub identifier: [u8; 16],
    }
}

impl Descriptor {
    pub const NGUID: u8 = 2;
    pub const UUID: u8 = 3;
}

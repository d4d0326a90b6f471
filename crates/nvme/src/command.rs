//! Submission and completion queue entries.

use zerocopy::little_endian::{U16, U32, U64};

use crate::{Sgl, Status, wire_struct};

/// Opcodes of the admin queue.
pub mod admin {
    pub const GET_LOG_PAGE: u8 = 0x02;
    pub const IDENTIFY: u8 = 0x06;
    pub const ABORT: u8 = 0x08;
    pub const SET_FEATURES: u8 = 0x09;
    pub const GET_FEATURES: u8 = 0x0a;
    pub const ASYNC_EVENT_REQUEST: u8 = 0x0c;
    pub const KEEP_ALIVE: u8 = 0x18;
}

/// Opcodes and flags of the NVM command set.
pub mod io {
    pub const FLUSH: u8 = 0x00;
    pub const WRITE: u8 = 0x01;
    pub const READ: u8 = 0x02;
    pub const COMPARE: u8 = 0x05;
    pub const WRITE_ZEROES: u8 = 0x08;
    pub const DATASET_MANAGEMENT: u8 = 0x09;
    pub const RESERVATION_REGISTER: u8 = 0x0d;
    pub const RESERVATION_REPORT: u8 = 0x0e;
    pub const RESERVATION_ACQUIRE: u8 = 0x11;
    pub const RESERVATION_RELEASE: u8 = 0x15;

    /// Force Unit Access, in dword 12 of Write and Write Zeroes.
    pub const FUA: u32 = 1 << 30;
    /// Attribute Deallocate, in dword 11 of Dataset Management.
    pub const DEALLOCATE: u32 = 1 << 2;
    /// The most ranges in one Dataset Management command.
    pub const MAX_RANGES: usize = 256;
}

/// Feature identifiers.
pub mod feature {
    pub const ARBITRATION: u8 = 0x01;
    pub const POWER_MANAGEMENT: u8 = 0x02;
    pub const TEMPERATURE_THRESHOLD: u8 = 0x04;
    pub const ERROR_RECOVERY: u8 = 0x05;
    pub const VOLATILE_WRITE_CACHE: u8 = 0x06;
    pub const NUMBER_OF_QUEUES: u8 = 0x07;
    pub const WRITE_ATOMICITY: u8 = 0x0a;
    pub const ASYNC_EVENT_CONFIGURATION: u8 = 0x0b;
    pub const KEEP_ALIVE_TIMER: u8 = 0x0f;
    pub const HOST_IDENTIFIER: u8 = 0x81;
    pub const RESERVATION_NOTIFICATION_MASK: u8 = 0x82;
    pub const RESERVATION_PERSISTENCE: u8 = 0x83;
    /// Vendor specific, and read-only: 1 while the scheduler holds one of the controller's commands back.
    pub const HELD_BACK: u8 = 0xc0;
}

wire_struct! {
    /// Common Command Format.
    pub struct Command: 64 {
        pub opcode: u8,
        pub flags: u8,
        pub cid: U16,
        pub nsid: U32,
        pub cdw2: U32,
        pub cdw3: U32,
        pub mptr: U64,
        pub sgl: Sgl,
        pub cdw10: U32,
        pub cdw11: U32,
        pub cdw12: U32,
        pub cdw13: U32,
        pub cdw14: U32,
        pub cdw15: U32,
    }
}

impl Command {
    /// In `flags`: the data pointer is an SGL, as it always is on a fabric.
    pub const USES_SGL: u8 = 0x40;
    /// In `flags`: the bits that make a command half of a fused pair.
    pub const FUSED: u8 = 0x03;
    /// The namespace identifier that means all of them.
    pub const ALL_NAMESPACES: u32 = u32::MAX;

    /// A command with all else zero.
    pub fn new(opcode: u8, nsid: u32) -> Self {
        Self { opcode, flags: Self::USES_SGL, nsid: nsid.into(), ..Self::default() }
    }

    /// A Read, Write or Write Zeroes of 1 to 65,536 blocks.
    pub fn for_blocks(opcode: u8, nsid: u32, first: u64, count: u32) -> Self {
        let (cdw10, cdw11) = ((first as u32).into(), ((first >> 32) as u32).into());
        Self { cdw10, cdw11, cdw12: (count - 1).into(), ..Self::new(opcode, nsid) }
    }

    /// The first block and the count of blocks of a Read, Write or Write Zeroes.
    pub fn blocks(&self) -> (u64, u32) {
        (
            u64::from(self.cdw11.get()) << 32 | u64::from(self.cdw10.get()),
            (self.cdw12.get() & 0xffff) + 1,
        )
    }

    /// Marks a Write as one of so many copies, for a target that has not been told its writer's leases. The
    /// mark is in the application tag, which means nothing to a namespace without protection information.
    #[must_use]
    pub fn as_one_of(self, copies: u32) -> Self {
        Self { cdw15: copies.saturating_sub(1).into(), ..self }
    }

    /// Has a Write answered only when its data is durable.
    #[must_use]
    pub fn with_fua(self) -> Self {
        Self { cdw12: (self.cdw12.get() | io::FUA).into(), ..self }
    }

    /// What [`Command::as_one_of`] was given.
    pub fn copies(&self) -> u32 {
        (self.cdw15.get() & 0xffff) + 1
    }

    /// Whether its data moves from the host to the controller, which the opcode's low bits tell.
    pub fn sends_data(&self) -> bool {
        self.fabrics_type().unwrap_or(self.opcode) & 0b11 == 0b01
    }

    /// The Fabrics Command Type, if this is a Fabrics command.
    pub fn fabrics_type(&self) -> Option<u8> {
        (self.opcode == crate::fabrics::OPCODE).then_some(self.nsid.get() as u8)
    }
}

wire_struct! {
    /// Common Completion Queue Entry Layout.
    pub struct Completion: 16 {
        /// Dwords 0 and 1, whose meaning the command gives.
        pub result: U64,
        pub sq_head: U16,
        pub sq_id: U16,
        pub cid: U16,
        /// The status, above a phase tag that fabrics do not use.
        pub status: U16,
    }
}

impl Completion {
    /// In `sq_head`, on a queue without flow control.
    pub const NO_FLOW_CONTROL: u16 = 0xffff;
    /// The result, or the status that the command failed with.
    pub fn outcome(&self) -> Result<u64, Status> {
        match Status::from_wire(self.status.get()) {
            Status::SUCCESS => Ok(self.result.get()),
            status => Err(status),
        }
    }
}

wire_struct! {
    /// Dataset Management, Range Definition.
    pub struct DatasetRange: 16 {
        pub attributes: U32,
        pub blocks: U32,
        pub first_block: U64,
    }
}

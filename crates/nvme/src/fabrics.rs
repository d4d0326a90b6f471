//! The Fabrics command set: Connect, properties and discovery.

use zerocopy::little_endian::{U16, U32, U64};

use crate::{Command, Sgl, wire_struct};

/// The one opcode of all Fabrics commands.
pub const OPCODE: u8 = 0x7f;
pub const PROPERTY_SET: u8 = 0x00;
pub const CONNECT: u8 = 0x01;
pub const PROPERTY_GET: u8 = 0x04;

/// The well-known name of the discovery subsystem.
pub const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";
/// The longest NQN.
pub const MAX_NQN_BYTES: usize = 223;
/// In Connect: any controller will do.
pub const DYNAMIC_CONTROLLER: u16 = 0xffff;
/// Controller identifiers from here on are reserved.
pub const CONTROLLER_ID_LIMIT: u16 = 0xfff0;

/// Offsets and bits of the controller's properties.
pub mod property {
    pub const CAP: u32 = 0x00;
    pub const VS: u32 = 0x08;
    pub const CC: u32 = 0x14;
    pub const CSTS: u32 = 0x1c;

    pub const CC_ENABLE: u32 = 1;
    pub const CC_SHUTDOWN: u32 = 0b11 << 14;
    /// Queue entries of 64 and 16 bytes.
    pub const CC_ENTRY_SIZES: u32 = 6 << 16 | 4 << 20;
    pub const CSTS_READY: u32 = 1;
    pub const CSTS_SHUTDOWN_COMPLETE: u32 = 0b10 << 2;
}

wire_struct! {
    /// Connect Command, Submission Queue Entry.
    pub struct Connect: 64 {
        pub common: [u8; 24],
        pub sgl: Sgl,
        pub record_format: U16,
        pub queue_id: U16,
        /// One less than the count of entries.
        pub sq_size: U16,
        pub attributes: u8,
        pub reserved47: u8,
        pub keep_alive_ms: U32,
        pub reserved52: [u8; 12],
    }
}

impl Connect {
    /// In `attributes`: the host asks to do without submission queue flow control.
    pub const DISABLE_FLOW_CONTROL: u8 = 1 << 2;

    /// The command that connects one queue of `depth` entries.
    pub fn command(queue_id: u16, depth: u16, keep_alive_ms: u32) -> Command {
        let connect = Self {
            queue_id: queue_id.into(),
            sq_size: (depth - 1).into(),
            attributes: Self::DISABLE_FLOW_CONTROL,
            keep_alive_ms: keep_alive_ms.into(),
            ..zerocopy::transmute!(Command::new(OPCODE, CONNECT.into()))
        };
        zerocopy::transmute!(connect)
    }
}

wire_struct! {
    /// Connect Command, Data.
    pub struct ConnectData: 1024 {
        pub host_id: [u8; 16],
        pub controller_id: U16,
        pub reserved18: [u8; 238],
        pub subsystem_nqn: [u8; 256],
        pub host_nqn: [u8; 256],
        pub reserved768: [u8; 256],
    }
}

/// The NQN in a field of Connect's data, if it holds one. It may be empty: `spdk_nvme_perf` 26.05
/// sends no host NQN unless it is given one.
pub fn nqn(field: &[u8; 256]) -> Option<&str> {
    let len = field.iter().position(|&byte| byte == 0).filter(|&len| len <= MAX_NQN_BYTES)?;
    str::from_utf8(&field[..len]).ok()
}

/// Whether an NQN has one of the specification's two forms. Linux takes any text, but SPDK does not.
pub fn is_well_formed(nqn: &str) -> bool {
    let fits = |text: &str, pattern: &str| {
        text.len() == pattern.len()
            && text.bytes().zip(pattern.bytes()).all(|(byte, wanted)| match wanted {
                b'9' => byte.is_ascii_digit(),
                b'x' => byte.is_ascii_hexdigit(),
                _ => byte == wanted,
            })
    };
    if let Some(uuid) = nqn.strip_prefix("nqn.2014-08.org.nvmexpress:uuid:") {
        return fits(uuid, "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx");
    }
    let is_label = |label: &str| {
        label.len() <= 63
            && label.starts_with(|c: char| c.is_ascii_alphabetic())
            && !label.ends_with('-')
            && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    let Some((date, rest)) = nqn.split_at_checked(12) else { return false };
    let (domain, name) = rest.split_once(':').unwrap_or_default();
    fits(date, "nqn.9999-99.") && domain.split('.').all(is_label) && !name.is_empty()
}

wire_struct! {
    /// Property Get and Property Set Command, Submission Queue Entry.
    pub struct Property: 64 {
        pub common: [u8; 24],
        pub sgl: Sgl,
        /// 0 for a property of four bytes, and 1 for one of eight.
        pub size: u8,
        pub reserved41: [u8; 3],
        pub offset: U32,
        pub value: U64,
        pub reserved56: [u8; 8],
    }
}

impl Property {
    /// The command that reads a property, or writes it if there is a value.
    pub fn command(offset: u32, value: Option<u32>) -> Command {
        let kind = if value.is_some() { PROPERTY_SET } else { PROPERTY_GET };
        let property = Self {
            size: (offset == property::CAP).into(),
            offset: offset.into(),
            value: u64::from(value.unwrap_or(0)).into(),
            ..zerocopy::transmute!(Command::new(OPCODE, kind.into()))
        };
        zerocopy::transmute!(property)
    }
}

wire_struct! {
    /// Discovery Log Page, the part before its entries.
    pub struct DiscoveryHeader: 1024 {
        pub generation: U64,
        pub records: U64,
        pub record_format: U16,
        pub reserved18: [u8; 1006],
    }
}

wire_struct! {
    /// Discovery Log Page Entry.
    pub struct DiscoveryEntry: 1024 {
        pub transport_type: u8,
        pub address_family: u8,
        pub subsystem_type: u8,
        pub requirements: u8,
        pub port_id: U16,
        pub controller_id: U16,
        pub admin_queue_size: U16,
        pub reserved10: [u8; 22],
        pub service_id: [u8; 32],
        pub reserved64: [u8; 192],
        pub subsystem_nqn: [u8; 256],
        pub address: [u8; 256],
        pub transport_specific: [u8; 256],
    }
}

impl DiscoveryEntry {
    /// In `transport_specific`: a reliable connection, on any provider, made with rdma_cm.
    pub const RDMA_SPECIFIC: [u8; 3] = [1, 1, 1];
    pub const FAMILY_IPV4: u8 = 1;
    pub const FAMILY_IPV6: u8 = 2;
    pub const NVM_SUBSYSTEM: u8 = 2;
    /// In `requirements`: no secure channel is required, and flow control may be disabled.
    pub const PLAIN_WITH_OPTIONAL_FLOW_CONTROL: u8 = 0b110;
}

//! The data of the reservation commands.

use zerocopy::little_endian::{U16, U32, U64};

use crate::wire_struct;

/// Ignore Existing Key, in dword 10 of Register, Acquire and Release.
pub const IGNORE_KEY: u32 = 1 << 3;
/// Extended Data Structure, in dword 11 of Report.
pub const EXTENDED: u32 = 1;

/// Reservation Type Encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    WriteExclusive = 1,
    ExclusiveAccess,
    WriteExclusiveRegistrantsOnly,
    ExclusiveAccessRegistrantsOnly,
    WriteExclusiveAllRegistrants,
    ExclusiveAccessAllRegistrants,
}

impl Kind {
    pub fn from_code(code: u32) -> Option<Self> {
        use Kind::*;
        [
            WriteExclusive,
            ExclusiveAccess,
            WriteExclusiveRegistrantsOnly,
            ExclusiveAccessRegistrantsOnly,
            WriteExclusiveAllRegistrants,
            ExclusiveAccessAllRegistrants,
        ]
        .into_iter()
        .find(|&kind| kind as u32 == code)
    }

    /// Whether hosts that it shuts out may not read either.
    pub fn excludes_reads(self) -> bool {
        (self as u8).is_multiple_of(2)
    }

    /// Whether every registrant has access.
    pub fn admits_registrants(self) -> bool {
        self as u8 >= Self::WriteExclusiveRegistrantsOnly as u8
    }

    /// Whether every registrant is a holder.
    pub fn is_held_by_all(self) -> bool {
        self as u8 >= Self::WriteExclusiveAllRegistrants as u8
    }
}

/// Reservation Notification Log Page Type, which is also its bit in the notification mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    RegistrationPreempted = 1,
    ReservationReleased,
    ReservationPreempted,
}

wire_struct! {
    /// Reservation Status Extended Data Structure, the part before its entries.
    pub struct Report: 64 {
        pub generation: U32,
        pub kind: u8,
        pub registrants: U16,
        pub reserved7: [u8; 2],
        pub persists: u8,
        pub reserved10: [u8; 54],
    }
}

wire_struct! {
    /// Registered Controller Extended Data Structure.
    pub struct Registrant: 64 {
        pub controller_id: U16,
        pub holds: u8,
        pub reserved3: [u8; 5],
        pub key: U64,
        pub host_id: [u8; 16],
        pub reserved32: [u8; 32],
    }
}

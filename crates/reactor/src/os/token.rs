//! The name of a socket in the kernel's events.

/// A slot in the driver's table in the low half, and above it a serial that tells a late event from
/// a new one. The top two bits are always clear, and are the ring's to use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Token(pub(super) u64);

impl Token {
    pub(super) fn new(slot: usize, serial: u32) -> Self {
        Self(u64::from(serial % (1 << 30)) << 32 | slot as u64)
    }

    pub(super) fn slot(self) -> usize {
        self.0 as u32 as usize
    }
}

//! Which locks exclude each other.

use std::ops::Range;

use crate::limits::MAX_FILE_BYTES;
use crate::{Lock, LockMode};

impl Lock {
    /// A shared lock on this range, which lies beyond any file's bytes, is the sign that its owner may be
    /// about to give up its locks. Others wait for the sign to go, and never take it for themselves.
    pub const UNLOCK_SIGN: Range<u64> = MAX_FILE_BYTES + 2..MAX_FILE_BYTES + 3;

    /// Whether both are one owner's.
    pub fn has_owner_of(&self, other: &Self) -> bool {
        (self.cache_client, self.owner, self.flock)
            == (other.cache_client, other.owner, other.flock)
    }

    /// Whether this lock, if it is held, stands in the way of `wanted`.
    pub fn excludes(&self, wanted: &Self) -> bool {
        let modes_clash = match wanted.mode() {
            LockMode::Unlocked => false,
            LockMode::Shared => self.mode() == LockMode::Sole,
            LockMode::Sole => true,
        };
        let overlaps = self.start < wanted.end && wanted.start < self.end;
        modes_clash && overlaps && self.flock == wanted.flock && !self.has_owner_of(wanted)
    }
}

//! Layouts: what a directory asks for its new files.

use crate::layout::Protection;
use crate::limits::{MAX_CHUNK_BYTES, MAX_COPIES, MAX_STRIPE_COUNT, MIN_CHUNK_BYTES};
use crate::{Code, Failure, Layout, SetLayout};

/// The pool of a drive that names none.
pub const DEFAULT_POOL: &str = "default";

impl Layout {
    /// Four columns of 1 MiB chunks in the default pool.
    pub fn standard(copies: u32) -> Self {
        let protection = Some(Protection::Copies(copies));
        Self { stripe_count: 4, chunk_bytes: 1 << 20, pool: DEFAULT_POOL.to_owned(), protection }
    }

    /// How many copies it asks for. Zero, which no check passes, if it is of an unknown kind.
    pub fn copies(&self) -> u32 {
        self.protection.map_or(0, |Protection::Copies(copies)| copies)
    }

    /// This layout with the given fields changed.
    pub fn changed(&self, change: &SetLayout) -> Self {
        Self {
            stripe_count: change.stripe_count.unwrap_or(self.stripe_count),
            chunk_bytes: change.chunk_bytes.unwrap_or(self.chunk_bytes),
            pool: change.pool.as_ref().unwrap_or(&self.pool).clone(),
            protection: change.copies.map(Protection::Copies).or(self.protection),
        }
    }

    /// Checks it against the limits that hold for every cluster.
    pub fn check(&self) -> Result<(), Failure> {
        let chunk = self.chunk_bytes;
        let fault = if !(1..=MAX_STRIPE_COUNT).contains(&self.stripe_count) {
            format!(
                "the stripe count must be from 1 to {MAX_STRIPE_COUNT}, not {}",
                self.stripe_count
            )
        } else if !(1..=MAX_COPIES).contains(&self.copies()) {
            format!("the number of copies must be from 1 to {MAX_COPIES}, not {}", self.copies())
        } else if !chunk.is_power_of_two() || !(MIN_CHUNK_BYTES..=MAX_CHUNK_BYTES).contains(&chunk)
        {
            let (least, most) = (MIN_CHUNK_BYTES >> 10, MAX_CHUNK_BYTES >> 20);
            format!(
                "the chunk size must be a power of two from {least} KiB to {most} MiB, not {chunk} bytes"
            )
        } else {
            return Ok(());
        };
        Err(Failure::new(Code::Invalid, fault))
    }
}

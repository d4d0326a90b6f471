//! The settings of repair and scrubbing.

use std::time::Duration;

use crate::limits::MAX_COPIES;
use crate::{Code, Failure, Settings};

const YEAR_MS: u64 = 365 * 24 * 3600 * 1000;

impl Settings {
    /// These settings with the given ones changed, unless one of those is out of range.
    pub fn changed(&self, change: &Self) -> Result<Self, Failure> {
        let new = Self {
            repair_after_ms: change.repair_after_ms.or(self.repair_after_ms),
            repair_percent: change.repair_percent.or(self.repair_percent),
            repair_bytes_per_second: change
                .repair_bytes_per_second
                .or(self.repair_bytes_per_second),
            min_copies: change.min_copies.or(self.min_copies),
            scrub_every_ms: change.scrub_every_ms.or(self.scrub_every_ms),
        };
        let fault = if !(1000..=YEAR_MS).contains(&new.repair_after_ms()) {
            "the time before a repair must be from 1s to 365days".to_owned()
        } else if !(1..=100).contains(&new.repair_percent()) {
            "repair's share of the time must be from 1 to 100 percent".to_owned()
        } else if (1..1 << 20).contains(&new.repair_bytes_per_second()) {
            "repair's bandwidth must be at least 1MiB/s, or unlimited".to_owned()
        } else if !(1..=MAX_COPIES).contains(&new.min_copies()) {
            format!("the fewest copies must be from 1 to {MAX_COPIES}")
        } else if new.scrub_every_ms() != 0 && !(1000..=YEAR_MS).contains(&new.scrub_every_ms()) {
            "the time between scrubs must be from 1s to 365days, or never".to_owned()
        } else {
            return Ok(new);
        };
        Err(Failure::new(Code::Invalid, fault))
    }

    /// How long a drive may be away before its data is copied again.
    pub fn repair_after(&self) -> Duration {
        Duration::from_millis(self.repair_after_ms())
    }

    /// How often all data is read and checked, if at all.
    pub fn scrub_every(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.scrub_every_ms())).filter(|every| !every.is_zero())
    }
}

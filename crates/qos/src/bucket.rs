//! A token bucket that threads share without a lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

const NANOS: u64 = 1_000_000_000;

/// A token bucket, kept as the time at which all that was taken will have been earned.
///
/// Whatever finds it open may take any amount, and leaves a debt. So a request that is larger than
/// the burst passes too, and the rate still holds. Times are nanoseconds from any origin.
#[derive(Debug, Default)]
pub struct Bucket {
    per_second: AtomicU64,
    burst_ns: AtomicU64,
    earned_at: AtomicU64,
}

impl Bucket {
    /// Sets its rate, where zero is none. A debt is paid off at the new rate.
    pub fn set(&self, now: u64, per_second: u64, burst_ns: u64) {
        let (old_rate, old_burst) =
            (self.per_second.swap(per_second, Relaxed), self.burst_ns.swap(burst_ns, Relaxed));
        self.earned_at.update(Relaxed, Relaxed, |earned_at| {
            let owed = earned_at.saturating_sub(now);
            let debt = u128::from(owed.saturating_sub(old_burst)) * u128::from(old_rate);
            debt.checked_div(per_second.into()).map_or(0, |debt| {
                now + owed.min(old_burst).min(burst_ns) + debt.min(1 << 60) as u64
            })
        });
    }

    /// Whether it has a rate.
    pub fn is_set(&self) -> bool {
        self.per_second.load(Relaxed) > 0
    }

    /// From when on something may be taken.
    pub fn opens_at(&self) -> u64 {
        match self.is_set() {
            true => self.earned_at.load(Relaxed).saturating_sub(self.burst_ns.load(Relaxed)),
            false => 0,
        }
    }

    /// Takes an amount, whether it is open or not.
    pub fn take(&self, now: u64, amount: u64) {
        if let Some(time) = amount.saturating_mul(NANOS).checked_div(self.per_second.load(Relaxed))
        {
            self.earned_at
                .update(Relaxed, Relaxed, |earned_at| earned_at.max(now).saturating_add(time));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BURST: u64 = NANOS / 10;

    /// What a greedy taker gets between two times.
    fn drain(bucket: &Bucket, mut now: u64, until: u64, size: u64) -> u64 {
        let mut taken = 0;
        while now.max(bucket.opens_at()) < until {
            now = now.max(bucket.opens_at());
            bucket.take(now, size);
            taken += size;
        }
        taken
    }

    #[test]
    fn any_size_gets_the_rate_and_one_burst() {
        for size in [4096, 100_000, 4 << 20] {
            let bucket = Bucket::default();
            bucket.set(0, 10_000_000, BURST);
            let taken = drain(&bucket, 50 * NANOS, 60 * NANOS, size);
            assert!(
                (101_000_000..=101_000_000 + size).contains(&taken),
                "{taken} in pieces of {size}"
            );
        }
    }

    #[test]
    fn a_new_rate_holds_at_once_whichever_way_it_changes() {
        for (old, new) in [(1 << 40, 1 << 20), (1 << 10, 1 << 30)] {
            let bucket = Bucket::default();
            bucket.set(0, old, BURST);
            drain(&bucket, 0, NANOS / 1000, 1 << 18);
            bucket.set(NANOS / 1000, new, BURST);
            let taken = drain(&bucket, NANOS / 1000, NANOS, 4096);
            assert!(
                (0.7..1.1).contains(&(taken as f64 / new as f64)),
                "{taken} after {old} became {new}"
            );
        }
    }
}

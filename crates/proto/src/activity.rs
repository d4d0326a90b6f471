//! Arithmetic on counts of commands.

use std::time::Duration;

use crate::{Call, Flow, Latencies, Load};

const FIRST_BOUND_NS: u64 = 16_000;

impl Call {
    /// How many metadata operations it counts for. What keeps a lease alive, gives something back, or lets
    /// an administrator lift a cap counts for none, so that no cap holds it up.
    pub fn operations(&self) -> u64 {
        use Call::*;
        match self {
            Held(held) => held
                .request
                .as_ref()
                .and_then(|request| request.call.as_ref())
                .map_or(0, Self::operations),
            Commit(commit) => commit.files.len().max(1) as u64,
            Batch(batch) => batch.steps.len().max(1) as u64,
            Delegate(_) => 1,
            Lookup(_) | List(_) | Describe(_) | GetXattrs(_) | GetUsage(_) | TestLock(_)
            | SetLock(_) => 1,
            Truncate(_) | Allocate(_) | CloneRange(_) | Discard(_) | Link(_) | Remove(_)
            | RemoveUnchanged(_) | Rename(_) => 1,
            SetAttributes(_) | SetLayout(_) | SetXattr(_) | Rewrite(_) => 1,
            GetChanges(_) | GetFilesInUse(_) | MarkTorn(_) => 1,
            OpenSession(_) | OpenWriter(_) | OpenCacheClient(_) | LeaseSegment(_) => 1,
            CreateFileset(_) | RemoveFileset(_) => 1,
            CreateSnapshot(_) | DeleteSnapshot(_) | ScheduleSnapshots(_) | ListSnapshots(_) => 1,
            _ => 0,
        }
    }
}

impl Latencies {
    /// The last has no bound. The one before it ends at 8.4 s.
    pub const BUCKETS: usize = 21;

    /// The bucket that a time falls into.
    pub fn bucket(nanos: u64) -> usize {
        let steps = nanos.saturating_sub(1) / FIRST_BOUND_NS;
        ((u64::BITS - steps.leading_zeros()) as usize).min(Self::BUCKETS - 1)
    }

    /// The longest time in a bucket.
    pub fn bound(bucket: usize) -> Option<Duration> {
        (bucket < Self::BUCKETS - 1).then(|| Duration::from_nanos(FIRST_BOUND_NS << bucket))
    }

    /// The bound of the bucket within which so large a part of the times lies.
    pub fn quantile(&self, part: f64) -> Option<Duration> {
        let wanted = (self.buckets.iter().sum::<u64>() as f64 * part).max(1.0);
        let mut seen = 0;
        let bucket = self.buckets.iter().position(|count| {
            seen += count;
            seen as f64 >= wanted
        })?;
        Self::bound(bucket.min(Self::BUCKETS - 2))
    }

    fn combine(&mut self, other: &Self, how: fn(u64, u64) -> u64) {
        self.buckets.resize(self.buckets.len().max(other.buckets.len()), 0);
        self.buckets.iter_mut().zip(&other.buckets).for_each(|(own, it)| *own = how(*own, *it));
        self.total_ns = how(self.total_ns, other.total_ns);
    }
}

impl Flow {
    /// Counts another's commands too.
    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }

    fn combine(&mut self, other: &Self, how: fn(u64, u64) -> u64) {
        self.commands = how(self.commands, other.commands);
        self.bytes = how(self.bytes, other.bytes);
        self.latencies.combine(&other.latencies, how);
    }
}

impl Load {
    /// Counts another's commands too.
    pub fn add(&mut self, other: &Self) {
        self.reads.add(&other.reads);
        self.writes.add(&other.writes);
        self.in_flight = other.in_flight.map(|it| it + self.in_flight()).or(self.in_flight);
        self.cap_wait_ns = other.cap_wait_ns.map(|it| it + self.cap_wait_ns()).or(self.cap_wait_ns);
    }

    /// What has been added since an earlier reading.
    #[must_use]
    pub fn since(mut self, earlier: &Self) -> Self {
        self.reads.combine(&earlier.reads, u64::saturating_sub);
        self.writes.combine(&earlier.writes, u64::saturating_sub);
        self.cap_wait_ns = self.cap_wait_ns.map(|it| it.saturating_sub(earlier.cap_wait_ns()));
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_falls_into_the_first_bucket_whose_bound_it_does_not_pass() {
        for bucket in 0..Latencies::BUCKETS - 1 {
            let bound = Latencies::bound(bucket).unwrap().as_nanos() as u64;
            assert_eq!([bound, bound + 1].map(Latencies::bucket), [bucket, bucket + 1]);
        }
        assert_eq!([0, u64::MAX].map(Latencies::bucket), [0, Latencies::BUCKETS - 1]);
    }

    #[test]
    fn a_quantile_is_the_bound_of_its_bucket_and_no_times_have_none() {
        let quantile = |buckets: &[u64]| {
            let latencies = Latencies { buckets: buckets.into(), total_ns: 0 };
            latencies.quantile(0.99).map(|it| it.as_micros())
        };
        assert_eq!(quantile(&[99, 0, 1]), Some(16));
        assert_eq!(quantile(&[98, 0, 2]), Some(64));
        assert_eq!((quantile(&[0, 0]), quantile(&[])), (None, None));
    }
}

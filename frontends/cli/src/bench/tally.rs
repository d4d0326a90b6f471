//! What one phase has done so far.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use indicatif::ProgressBar;

/// What work reports to, from any thread.
pub(crate) trait Tally {
    fn add_bytes(&self, bytes: usize);

    fn add_time(&self, time: Duration);

    fn time<T>(&self, action: impl FnOnce() -> T) -> T {
        let (started, output) = (Instant::now(), action());
        self.add_time(started.elapsed());
        output
    }
}

/// A bar alone counts only bytes.
impl Tally for ProgressBar {
    fn add_bytes(&self, bytes: usize) {
        self.inc(bytes as u64);
    }

    fn add_time(&self, _: Duration) {}
}

/// A bar, and a histogram of times. Its clones share both.
#[derive(Clone)]
pub(super) struct Meter {
    pub(super) progress: ProgressBar,
    nanos: Arc<Mutex<Histogram<u64>>>,
}

/// One that grows as it must, and is exact to 1%.
pub(super) fn histogram() -> Histogram<u64> {
    Histogram::new(2).expect("two digits are within its range")
}

impl Meter {
    pub(super) fn new(progress: ProgressBar) -> Self {
        Self { progress, nanos: Arc::new(Mutex::new(histogram())) }
    }

    /// Each time that it has seen, in nanoseconds, with how often.
    pub(super) fn times(&self) -> Vec<(u64, u64)> {
        self.nanos()
            .iter_recorded()
            .map(|it| (it.value_iterated_to(), it.count_at_value()))
            .collect()
    }

    fn nanos(&self) -> MutexGuard<'_, Histogram<u64>> {
        self.nanos.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Tally for Meter {
    fn add_bytes(&self, bytes: usize) {
        self.progress.add_bytes(bytes);
    }

    fn add_time(&self, time: Duration) {
        self.nanos().record(time.as_nanos() as u64).expect("it grows as it must");
    }
}

//! Counting a namespace's I/O, without making reactors share a cache line.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use flashweave_proto::Counters;

const STRIPES: usize = 16;

#[derive(Default)]
pub(crate) struct Tally {
    stripes: [Stripe; STRIPES],
    errors: AtomicU64,
}

/// Commands and bytes: of reads, and then of writes.
#[derive(Default)]
#[repr(align(128))]
struct Stripe([[AtomicU64; 2]; 2]);

impl Tally {
    pub(crate) fn add(&self, lane_number: usize, is_write: bool, len: usize) {
        let [commands, bytes] = &self.stripes[lane_number % STRIPES].0[usize::from(is_write)];
        commands.fetch_add(1, Relaxed);
        bytes.fetch_add(len as u64, Relaxed);
    }

    pub(crate) fn add_error(&self) {
        self.errors.fetch_add(1, Relaxed);
    }

    pub(crate) fn total(&self) -> Counters {
        let stripes = self.stripes.iter().map(|stripe| {
            let [[reads, read_bytes], [writes, written_bytes]] =
                stripe.0.each_ref().map(|pair| pair.each_ref().map(|count| count.load(Relaxed)));
            Counters { reads, read_bytes, writes, written_bytes, errors: 0 }
        });
        Counters { errors: self.errors.load(Relaxed), ..stripes.sum() }
    }
}

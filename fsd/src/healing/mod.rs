//! The shard leader's care for the data: repair, draining, rebalancing, scrubbing and compaction.
//!
//! None of it keeps a plan that matters. Each round starts from the records and a survey of the
//! drives, moves a bounded batch through a `worker`, and commits it with a command that checks what
//! it read. So any step can be cut off, and the next leader goes on from there.

mod changes;
mod compact;
mod defragment;
mod examine;
mod health;
mod mend;
mod meter;
mod pace;
mod pressure;
mod rebalance;
mod repair;
mod scrub;
mod sparse;
mod worker;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Instant;

use event_listener::Event;
use flashweave_proto::{DriveId, Failure, LostFile, SegmentId};
use flashweave_segment::{Buffers, Host, Reader};

pub(crate) use self::changes::Changes;
use self::meter::Meters;
use self::pace::Pace;
use self::pressure::Pressure;
use crate::condition::Condition;

pub(crate) struct Healing {
    host: Host,
    reader: Reader,
    buffers: Buffers,
    pace: Pace,
    meters: Meters,
    changes: Rc<Changes>,
    pub(crate) pressure: Pressure,
    /// Segments whose copies are all to be read and compared.
    suspects: RefCell<BTreeSet<SegmentId>>,
    setbacks: RefCell<Setbacks>,
    losses: Rc<Losses>,
    /// A worker has ended. What it has left behind should be reclaimed before the next takes more.
    pub(crate) made_garbage: Event,
}

/// What has failed under the present conditions of the drives.
#[derive(Default)]
struct Setbacks {
    conditions: Vec<(Condition, bool)>,
    /// Until when each is left alone, and why.
    segments: BTreeMap<SegmentId, (Instant, Failure)>,
    /// The drives that a failed batch was writing to.
    drives: BTreeSet<DriveId>,
    rebalance_after: Option<Instant>,
}

/// The search for files that have lost bytes.
#[derive(Default)]
struct Losses {
    found: RefCell<Option<(Vec<LostFile>, bool)>>,
    found_at: Cell<Option<std::time::Instant>>,
    is_searching: Cell<bool>,
    ended: Event,
}

impl Healing {
    pub(crate) fn new(host: &Host, changes: Rc<Changes>) -> Self {
        let buffers = Buffers::default();
        Self {
            host: host.clone(),
            reader: Reader::for_repair(host.handle(), host, &buffers),
            buffers,
            pace: Pace::new(host.handle()),
            meters: Meters::new(host.handle()),
            changes,
            pressure: Pressure::default(),
            suspects: RefCell::default(),
            setbacks: RefCell::default(),
            losses: Rc::default(),
            made_garbage: Event::new(),
        }
    }

    /// Has defragmenting read through all files again.
    pub(crate) fn look_at_all_files(&self) {
        self.changes.has_overflowed.set(true);
    }

    /// Forgets what it made of an earlier term.
    pub(crate) fn start_term(&self) {
        self.meters.clear();
        self.setbacks.take();
    }

    /// Lets go of connections and memory that it has not used since the last call.
    pub(crate) fn rest(&self) {
        self.reader.close_unused();
        self.buffers.trim();
    }
}

//! Counting file data and metadata operations by job, and reporting them to the first shard's leader,
//! which shows them in `flashweave top`.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use flashweave_proto::{GroupId, Moved, ReportMoved};

use super::client::MetaClient;
use crate::job::Job;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
/// No process waits longer than this to end, for the sake of its last report.
const LAST_REPORT: Duration = Duration::from_millis(100);
const FORGET_AFTER: Duration = Duration::from_secs(300);
/// Beyond so many at once, jobs count as having no name.
const MAX_JOBS: usize = 1024;

/// One job's bytes read, bytes written and metadata operations. Any thread may count.
#[derive(Default)]
pub struct Meter([AtomicU64; 3]);

/// The meters of all jobs that use one client.
pub(crate) struct Meters {
    meta: Rc<MetaClient>,
    /// Set once reporting has started.
    host: OnceCell<String>,
    jobs: RefCell<BTreeMap<Job, Entry>>,
    /// The meter for all that the client moves. A mount has none, since it counts for each caller.
    own: OnceCell<Arc<Meter>>,
    /// How many of the client's metadata operations have been put down to some job.
    attributed: Cell<u64>,
    /// How many operations have been shown before they were sent.
    early: Cell<u64>,
}

struct Entry {
    meter: Arc<Meter>,
    reported: [u64; 3],
    used_at: Instant,
}

impl Meter {
    /// Counts bytes that were read.
    pub fn add_read(&self, bytes: usize) {
        self.0[0].fetch_add(bytes as u64, Relaxed);
    }

    /// Counts bytes that were written.
    pub fn add_written(&self, bytes: usize) {
        self.0[1].fetch_add(bytes as u64, Relaxed);
    }

    /// Counts metadata operations.
    pub fn add_operations(&self, operations: u64) {
        self.0[2].fetch_add(operations, Relaxed);
    }

    fn read(&self) -> [u64; 3] {
        self.0.each_ref().map(|count| count.load(Relaxed))
    }
}

impl Meters {
    pub(crate) fn new(meta: &Rc<MetaClient>) -> Rc<Self> {
        let (host, jobs, own, attributed, early) = Default::default();
        Rc::new(Self { meta: meta.clone(), host, jobs, own, attributed, early })
    }

    /// Starts to report what the meters count, under this host name.
    pub(crate) fn start_reporting(self: &Rc<Self>, host: String) {
        self.host.get_or_init(|| host);
        let (handle, weak, quorum) =
            (self.meta.handle().clone(), Rc::downgrade(self), self.meta.quorum().clone());
        self.meta.handle().detach(async move {
            let mut pause = FIRST_PAUSE;
            loop {
                handle.sleep(pause).await;
                let Some(news) = weak.upgrade().map(|meters| meters.news()) else { return };
                if let Some(report) = news {
                    let next = quorum.call(GroupId::ROOT_SHARD, report).await;
                    pause = next.map_or(2 * pause, |it| Duration::from_millis(it.after_ms));
                    pause = pause.clamp(FIRST_PAUSE, LONGEST_PAUSE);
                }
            }
        });
    }

    /// Puts all that the client moves down to one job.
    pub(crate) fn work_for(&self, job: Job) {
        self.own.get_or_init(|| self.meter(job));
    }

    pub(crate) fn meter(&self, job: Job) -> Arc<Meter> {
        let mut jobs = self.jobs.borrow_mut();
        let job =
            if jobs.len() < MAX_JOBS || jobs.contains_key(&job) { job } else { Job::default() };
        let new =
            || Entry { meter: Arc::default(), reported: [0; 3], used_at: self.meta.handle().now() };
        jobs.entry(job).or_insert_with(new).meter.clone()
    }

    /// What each job has read and written, and its metadata operations.
    pub(crate) fn metered(&self) -> Vec<(Job, [u64; 3])> {
        self.jobs.borrow().iter().map(|(job, it)| (job.clone(), it.meter.read())).collect()
    }

    /// Runs some work, and tells how many metadata operations it has sent. The caller adds those to a meter.
    pub(crate) async fn count_operations<T>(
        &self,
        mut work: Pin<&mut impl Future<Output = T>>,
    ) -> (T, u64) {
        let (mut operations, attributed) = (0, &self.attributed);
        let counted = || self.meta.quorum().operations() + self.early.get();
        let output = poll_fn(|cx| {
            let before = counted();
            let polled = work.as_mut().poll(cx);
            let sent = counted() - before;
            attributed.set(attributed.get() + sent);
            operations += sent;
            polled
        });
        (output.await, operations)
    }

    /// Counts an operation for the work that is running, although another task will send it.
    pub(crate) fn count_early_operation(&self) {
        self.early.update(|count| count + 1);
    }

    /// Puts the operations that no caller has claimed down to the client's own job, or to the nameless one.
    fn attribute_rest(&self) {
        let all = self.meta.quorum().operations();
        if let rest @ 1.. =
            all.saturating_sub(self.attributed.replace(all.max(self.attributed.get())))
        {
            let meter = self.own.get().cloned();
            meter.unwrap_or_else(|| self.meter(Job::default())).add_operations(rest);
        }
    }

    pub(crate) fn count_read(&self, bytes: usize) {
        self.own.get().inspect(|meter| meter.add_read(bytes));
    }

    pub(crate) fn count_written(&self, bytes: usize) {
        self.own.get().inspect(|meter| meter.add_written(bytes));
    }

    pub(crate) async fn report_last(&self) {
        if let Some(report) = self.news() {
            self.meta.handle().timeout(LAST_REPORT, self.meta.query(report)).await;
        }
    }

    /// What has been counted since the last call, if anything.
    fn news(&self) -> Option<ReportMoved> {
        let (host, now, mut moved) = (self.host.get()?, self.meta.handle().now(), Vec::new());
        self.attribute_rest();
        self.jobs.borrow_mut().retain(|job, it| {
            let before = std::mem::replace(&mut it.reported, it.meter.read());
            let [read_bytes, written_bytes, metadata_ops] =
                [0, 1, 2].map(|at| it.reported[at] - before[at]);
            if it.reported != before {
                moved.push(Moved { job: job.0.clone(), read_bytes, written_bytes, metadata_ops });
                it.used_at = now;
            }
            Arc::strong_count(&it.meter) > 1 || now - it.used_at < FORGET_AFTER
        });
        (!moved.is_empty()).then(|| ReportMoved { host: host.clone(), moved })
    }
}

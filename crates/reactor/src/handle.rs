//! Tasks, and what they may ask of the world.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Poll;
use std::time::{Duration, Instant};

use async_executor::{LocalExecutor, Task};
use futures_channel::oneshot;
use futures_lite::future;

use crate::timer::Timers;
use crate::{Kernel, Listener, Sleep, Socket};

/// The world outside a process: Linux, or the simulator.
pub trait Platform {
    /// The monotonic clock.
    fn now(&self) -> Instant;

    /// The wall clock, in nanoseconds since 1970. It may jump, so it only stamps files.
    fn unix_nanos(&self) -> i64;

    /// Random bits, unique enough for identifiers and not fit for secrets.
    fn random(&self) -> u64;

    /// Listens on `address`.
    fn listen(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>>;

    /// Starts to connect. A failure may show only when the socket is first used.
    fn connect(&self, address: SocketAddr) -> io::Result<Box<dyn Socket>>;

    /// Runs a job that blocks, away from the reactor.
    fn unblock(&self, job: Box<dyn FnOnce() + Send>);

    /// The way to real devices, which a simulated world does not have.
    fn kernel(&self) -> Option<Kernel> {
        None
    }
}

struct Shared {
    platform: Box<dyn Platform>,
    /// Weak, because the tasks that it owns hold handles.
    executor: Weak<LocalExecutor<'static>>,
    timers: Timers,
    busy: BusyTime,
    awake_until: Cell<Option<Instant>>,
}

/// For how long a reactor has had tasks to run. Polling for work does not count. Any thread may read it.
#[derive(Clone, Default)]
pub struct BusyTime(Arc<AtomicU64>);

impl BusyTime {
    /// The total so far.
    pub fn get(&self) -> Duration {
        Duration::from_nanos(self.0.load(Relaxed))
    }

    /// Only the reactor's own thread adds.
    pub(crate) fn add(&self, time: Duration) {
        self.0.store(self.0.load(Relaxed) + time.as_nanos() as u64, Relaxed);
    }
}

/// A task's way to its reactor. It derefs to the [`Platform`].
#[derive(Clone)]
pub struct Handle(Rc<Shared>);

impl std::ops::Deref for Handle {
    type Target = dyn Platform;

    fn deref(&self) -> &Self::Target {
        &*self.0.platform
    }
}

impl Handle {
    /// Starts a task, which is cancelled when the returned value is dropped.
    pub fn spawn<T: 'static>(&self, future: impl Future<Output = T> + 'static) -> Task<T> {
        self.0.executor.upgrade().expect("tasks run only while their scheduler lives").spawn(future)
    }

    /// Starts a task that runs to its end. Unlike [`Handle::spawn`], a destructor may call this.
    pub fn detach(&self, future: impl Future<Output = ()> + 'static) {
        if let Some(executor) = self.0.executor.upgrade() {
            executor.spawn(future).detach();
        }
    }

    /// Waits for `duration`.
    pub fn sleep(&self, duration: Duration) -> Sleep {
        Sleep::until(self, self.now() + duration)
    }

    /// Waits until `deadline`.
    pub fn sleep_until(&self, deadline: Instant) -> Sleep {
        Sleep::until(self, deadline)
    }

    /// Waits until the reactor has looked at its sockets and drives.
    pub async fn next_turn(&self) {
        let (timer, mut is_armed) = (self.sleep(Duration::ZERO), false);
        std::future::poll_fn(|cx| match std::mem::replace(&mut is_armed, true) {
            true => Poll::Ready(()),
            false => {
                timer.arm(cx.waker());
                Poll::Pending
            }
        })
        .await;
    }

    /// The future's output, or `None` if it takes longer than `limit`.
    pub async fn timeout<T>(&self, limit: Duration, future: impl Future<Output = T>) -> Option<T> {
        let expiry = self.sleep(limit);
        future::or(async { Some(future.await) }, async {
            expiry.await;
            None
        })
        .await
    }

    /// Runs blocking code without holding up other tasks.
    pub async fn blocking<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        let (sender, receiver) = oneshot::channel();
        self.unblock(Box::new(move || drop(sender.send(job()))));
        receiver.await.expect("a blocking job panicked")
    }

    /// Has the reactor poll for a while instead of sleeping, since an answer is about to come. A core that
    /// has gone idle takes tens of microseconds to wake.
    pub fn stay_awake(&self, duration: Duration) {
        self.0.awake_until.update(|until| until.max(Some(self.now() + duration)));
    }

    pub(crate) fn must_stay_awake(&self, now: Instant) -> bool {
        self.0.awake_until.get().is_some_and(|until| now < until)
    }

    /// Sixteen random bytes in the form of a version 4 UUID.
    pub fn random_uuid(&self) -> [u8; 16] {
        let mut bytes = (u128::from(self.random()) << 64 | u128::from(self.random())).to_be_bytes();
        bytes[6] = bytes[6] & 0x0f | 0x40;
        bytes[8] = bytes[8] & 0x3f | 0x80;
        bytes
    }

    /// How busy its reactor has been.
    pub fn busy_time(&self) -> &BusyTime {
        &self.0.busy
    }

    pub(crate) fn timers(&self) -> &Timers {
        &self.0.timers
    }
}

/// The tasks and timers of one reactor, run in the order they became ready.
///
/// Dropping it drops every task where it stands, which is how the simulator kills a process.
pub struct Scheduler {
    pub(crate) executor: Rc<LocalExecutor<'static>>,
    handle: Handle,
}

impl Scheduler {
    /// A scheduler with no tasks.
    pub fn new(platform: Box<dyn Platform>) -> Self {
        let executor = Rc::new(LocalExecutor::new());
        let (timers, busy, awake_until) = Default::default();
        let shared =
            Shared { platform, executor: Rc::downgrade(&executor), timers, busy, awake_until };
        Self { executor, handle: Handle(Rc::new(shared)) }
    }

    /// The handle that its tasks use.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Polls one ready task, if there is one.
    pub fn run_one(&self) -> bool {
        self.executor.try_tick()
    }

    /// Wakes the tasks whose deadline has come.
    pub fn fire_timers(&self, now: Instant) {
        self.handle.timers().fire(now);
    }

    /// The earliest deadline that a task waits for.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.handle.timers().next_deadline()
    }
}

//! The reactor on Linux.

mod child;
mod driver;
mod file;
mod kernel;
mod nvme;
mod restart;
mod socket;
mod splice;
mod token;
mod uring;

use std::cell::RefCell;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::pin::pin;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::task::{Context, Waker};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

pub use self::child::spawn_tied;
use self::driver::Driver;
use self::file::FileDisk;
pub use self::kernel::{Kernel, Poller, Watched};
pub use self::nvme::{identify_nvme_controller, is_nvme_write_cache_on, read_nvme_log};
pub use self::restart::outwait_predecessor;
use self::socket::Registered;
use crate::{Disk, Handle, Listener, Platform, Scheduler, Socket};

/// Tasks polled between two looks at the sockets and drives.
const TASKS_PER_TURN: usize = 32;

/// How long a reactor keeps polling after its last piece of work, before it sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spin {
    /// For this long. While it polls, it gives way to any other thread that wants its core.
    For(Duration),
    /// It never sleeps.
    Always,
}

impl Spin {
    /// It sleeps as soon as it has nothing to do.
    pub const NEVER: Self = Self::For(Duration::ZERO);
}

/// An event loop for the current thread: on io_uring, or on epoll where that is refused.
pub struct Reactor {
    scheduler: Scheduler,
    driver: Rc<Driver>,
    spin: Spin,
}

impl Reactor {
    /// A reactor with no tasks.
    pub fn new(spin: Spin) -> io::Result<Self> {
        let driver = Rc::new(Driver::new()?);
        let platform =
            Linux { driver: driver.clone(), draws: RefCell::new((RandomState::new(), 0)) };
        Ok(Self { scheduler: Scheduler::new(Box::new(platform)), driver, spin })
    }

    /// The handle that its tasks use.
    pub fn handle(&self) -> &Handle {
        self.scheduler.handle()
    }

    /// Why io_uring is not in use, if it is not.
    pub fn fallback_reason(&self) -> Option<&str> {
        self.driver.fallback_reason()
    }

    /// This reactor's way to a file or block device.
    pub fn disk(&self, file: Arc<File>) -> Rc<dyn Disk> {
        let is_regular = file.metadata().is_ok_and(|it| it.is_file());
        Rc::new(FileDisk {
            file,
            is_regular,
            driver: self.driver.clone(),
            handle: self.handle().clone(),
        })
    }

    /// A function that moves connections accepted elsewhere onto this reactor.
    pub fn adopter(&self) -> impl Fn(TcpStream) -> io::Result<Box<dyn Socket>> + use<> {
        let driver = self.driver.clone();
        move |stream| Registered::stream(&driver, stream.into())
    }

    /// Runs `work` on a reactor with a thread of its own, which ends when `work` does. In a
    /// simulated world, which has one thread, `work` becomes a task beside those of `handle`.
    pub fn start_beside(
        handle: &Handle,
        name: &str,
        spin: Spin,
        work: impl AsyncFnOnce(Handle) + Send + 'static,
    ) -> io::Result<()> {
        if handle.kernel().is_none() {
            handle.detach(work(handle.clone()));
            return Ok(());
        }
        let (report, started) = mpsc::sync_channel(1);
        thread::Builder::new().name(name.to_owned()).spawn(move || match Self::new(spin) {
            Ok(reactor) => {
                drop(report.send(Ok(())));
                reactor.block_on(work(reactor.handle().clone()));
            }
            Err(error) => drop(report.send(Err(error))),
        })?;
        started.recv().map_err(|_| io::Error::other("the reactor's thread died"))?
    }

    /// Runs tasks until `future` ends.
    pub fn block_on<T: 'static>(&self, future: impl Future<Output = T> + 'static) -> T {
        let main = self.handle().spawn(future);
        let [mut last_work, mut last_turn] = [Instant::now(); 2];
        while !main.is_finished() {
            let worked = self.run_tasks();
            self.driver.each_poller(|poller| poller.poll());
            if worked || !self.driver.anticipate() {
                self.driver.poll(Some(Duration::ZERO));
            }
            let now = Instant::now();
            self.scheduler.fire_timers(now);
            let turn = now - std::mem::replace(&mut last_turn, now);
            match self.spin {
                _ if worked => {
                    self.handle().busy_time().add(turn);
                    last_work = now;
                }
                _ if self.spin != Spin::Always && self.handle().must_stay_awake(now) => {
                    std::thread::yield_now()
                }
                Spin::Always => std::hint::spin_loop(),
                Spin::For(limit) if now - last_work < limit => thread::yield_now(),
                Spin::For(_) => [last_work, last_turn] = [self.sleep(now); 2],
            }
        }
        futures_lite::future::block_on(main)
    }

    fn run_tasks(&self) -> bool {
        let mut ran = 0;
        while ran < TASKS_PER_TURN && self.scheduler.run_one() {
            ran += 1;
            if self.driver.has_submissions() {
                break;
            }
        }
        ran > 0
    }

    /// Sleeps until an event, a deadline or a wake from another thread, and returns the time.
    fn sleep(&self, now: Instant) -> Instant {
        self.driver.each_poller(|poller| poller.arm());
        let doorbell = self.driver.doorbell();
        doorbell.arm();
        let waker = Waker::from(doorbell.clone());
        let mut tick = pin!(self.scheduler.executor.tick());
        if tick.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
            let deadline = self.scheduler.next_deadline();
            self.driver.poll(deadline.map(|deadline| deadline.saturating_duration_since(now)));
        }
        doorbell.disarm();
        Instant::now()
    }
}

struct Linux {
    driver: Rc<Driver>,
    /// A hash, keyed by the kernel's randomness, of a counter.
    draws: RefCell<(RandomState, u64)>,
}

impl Platform for Linux {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn unix_nanos(&self) -> i64 {
        SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos() as i64)
    }

    fn random(&self) -> u64 {
        let (key, counter) = &mut *self.draws.borrow_mut();
        *counter += 1;
        key.hash_one(*counter)
    }

    fn listen(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        Registered::listen(&self.driver, address)
    }

    fn connect(&self, address: SocketAddr) -> io::Result<Box<dyn Socket>> {
        Registered::connect(&self.driver, address)
    }

    fn unblock(&self, job: Box<dyn FnOnce() + Send>) {
        blocking::unblock(job).detach();
    }

    fn kernel(&self) -> Option<Kernel> {
        Some(Kernel(self.driver.clone()))
    }
}

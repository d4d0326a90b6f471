//! Virtual time, and the processes that run on it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use flashweave_reactor::{Handle, Listener, Platform, Scheduler, Socket};

use crate::network::Network;

/// No run takes this long, unless something waits for ever.
const TIME_LIMIT: Duration = Duration::from_secs(4 * 3600);
const START_NANOS: i64 = 1_800_000_000_000_000_000;

/// A machine, which runs at most one process. The script runs on machine 0.
pub type Machine = u8;

/// Everything that is simulated.
pub struct World {
    origin: Instant,
    elapsed: Cell<Duration>,
    random: RefCell<fastrand::Rng>,
    events: RefCell<BTreeMap<(Duration, u64), Event>>,
    events_made: Cell<u64>,
    processes: RefCell<BTreeMap<Machine, Rc<Process>>>,
    trace: RefCell<DefaultHasher>,
    /// How much faster or slower the clocks of new processes may run, in thousandths.
    pub(crate) max_drift: Cell<u64>,
    /// By how many nanoseconds all wall clocks are wrong.
    clock_error_ns: Cell<i64>,
    pub(crate) network: Network,
}

type Event = Box<dyn FnOnce()>;

/// A process's clock, which runs at so many thousandths of the true speed.
#[derive(Clone, Copy)]
struct Clock(u64);

impl Clock {
    const TRUE: u64 = 1000;

    fn shows(self, elapsed: Duration) -> Duration {
        Duration::from_nanos(elapsed.as_nanos() as u64 * self.0 / Self::TRUE)
    }

    fn reaches(self, shown: Duration) -> Duration {
        Duration::from_nanos_u128(
            (shown.as_nanos() * u128::from(Self::TRUE)).div_ceil(self.0.into()),
        )
    }
}

struct Process {
    scheduler: Scheduler,
    clock: Clock,
    frozen: Cell<bool>,
    /// Added to each blocking job.
    slowness: Cell<Duration>,
}

impl World {
    /// Runs a script to its end. Returns its output, and a digest of all that was sent, and when.
    pub fn run<T: 'static>(
        seed: u64,
        script: impl AsyncFnOnce(Rc<Self>, Handle) -> T + 'static,
    ) -> (T, u64) {
        let world = Rc::new(Self {
            origin: Instant::now(),
            elapsed: Cell::default(),
            random: RefCell::new(fastrand::Rng::with_seed(seed)),
            events: RefCell::default(),
            events_made: Cell::new(0),
            processes: RefCell::default(),
            trace: RefCell::default(),
            clock_error_ns: Cell::new(0),
            max_drift: Cell::new(0),
            network: Network::default(),
        });
        let handle = world.boot(0);
        let main = handle.spawn(script(world.clone(), handle.clone()));
        while !main.is_finished() {
            world.step();
            assert!(world.elapsed() < TIME_LIMIT, "seed {seed} makes no progress");
        }
        let digest = world.trace.borrow().finish();
        drop(world.processes.take());
        drop(world.events.take());
        (futures_lite::future::block_on(main), digest)
    }

    /// Starts an empty process on a machine.
    pub fn boot(self: &Rc<Self>, machine: Machine) -> Handle {
        let drift = self.max_drift.get();
        let clock = Clock(self.pick(Clock::TRUE - drift..Clock::TRUE + drift + 1));
        let scheduler = Scheduler::new(Box::new(Simulated { world: self.clone(), machine, clock }));
        let handle = scheduler.handle().clone();
        let previous = self.processes.borrow_mut().insert(
            machine,
            Rc::new(Process {
                scheduler,
                clock,
                frozen: Cell::new(false),
                slowness: Cell::default(),
            }),
        );
        assert!(previous.is_none(), "machine {machine} already runs a process");
        handle
    }

    /// Ends a process where it stands. What it has sent is still delivered.
    pub fn kill(&self, machine: Machine) {
        let process = self.processes.borrow_mut().remove(&machine);
        drop(process);
    }

    /// Whether a machine has a process.
    pub fn is_running(&self, machine: Machine) -> bool {
        self.processes.borrow().contains_key(&machine)
    }

    /// Stops or continues a process, as SIGSTOP and SIGCONT do.
    pub fn freeze(&self, machine: Machine, frozen: bool) {
        self.processes
            .borrow()
            .get(&machine)
            .into_iter()
            .for_each(|process| process.frozen.set(frozen));
    }

    /// Makes each sync of a metadata node's files take this much longer.
    pub fn slow_down(&self, machine: Machine, by: Duration) {
        self.processes
            .borrow()
            .get(&machine)
            .into_iter()
            .for_each(|process| process.slowness.set(by));
    }

    /// Holds back all that passes between two machines, until [`World::heal`].
    pub fn partition(&self, a: Machine, b: Machine) {
        self.network.partition(a, b);
    }

    /// Ends every partition.
    pub fn heal(&self) {
        self.network.heal();
    }

    /// Makes the connections that two machines have now deliver nothing more, with no error.
    pub fn silence_connections(&self, a: Machine, b: Machine) {
        self.network.silence(a, b);
    }

    /// Breaks about half of all connections.
    pub fn cut_connections(self: &Rc<Self>) {
        self.network.cut_one_in(self, 2);
    }

    /// How many bytes one machine has sent to another.
    pub fn bytes_sent(&self, from: Machine, to: Machine) -> u64 {
        self.network.sent.borrow().get(&(from, to)).copied().unwrap_or(0)
    }

    /// Virtual time since the start.
    pub fn elapsed(&self) -> Duration {
        self.elapsed.get()
    }

    /// Makes all wall clocks so many seconds ahead of the true time, or behind it.
    pub fn set_clocks_ahead(&self, seconds: i64) {
        self.clock_error_ns.set(seconds * 1_000_000_000);
    }

    /// A random number.
    pub fn pick(&self, range: Range<u64>) -> u64 {
        self.random.borrow_mut().u64(range)
    }

    /// True once in so many times.
    pub fn one_in(&self, times: u64) -> bool {
        self.pick(0..times) == 0
    }

    /// Random bytes.
    pub fn bytes(&self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.random.borrow_mut().fill(&mut bytes);
        bytes
    }

    /// A delay of so many microseconds, and now and then a much longer one.
    pub(crate) fn delay(&self, micros: Range<u64>) -> Duration {
        Duration::from_micros(self.pick(micros) * if self.one_in(50) { 30 } else { 1 })
    }

    pub(crate) fn after(&self, delay: Duration, event: impl FnOnce() + 'static) {
        let order = self.events_made.replace(self.events_made.get() + 1);
        self.events.borrow_mut().insert((self.elapsed() + delay, order), Box::new(event));
    }

    pub(crate) fn record(&self, fact: impl Hash) {
        (self.elapsed(), fact).hash(&mut *self.trace.borrow_mut());
    }

    /// Runs what is ready; or, if nothing is, moves the clock on to the next thing that happens.
    fn step(&self) {
        let machines: Vec<_> = self.processes.borrow().keys().copied().collect();
        let (mut worked, mut next) = (false, TIME_LIMIT);
        for machine in machines {
            let Some(process) = self
                .processes
                .borrow()
                .get(&machine)
                .filter(|process| !process.frozen.get())
                .cloned()
            else {
                continue;
            };
            process.scheduler.fire_timers(self.origin + process.clock.shows(self.elapsed()));
            while process.scheduler.run_one() {
                worked = true;
            }
            next = process
                .scheduler
                .next_deadline()
                .map_or(next, |deadline| next.min(process.clock.reaches(deadline - self.origin)));
        }
        if worked {
            return;
        }
        let event = self
            .events
            .borrow_mut()
            .first_entry()
            .filter(|entry| entry.key().0 <= next)
            .map(|entry| entry.remove_entry());
        self.elapsed.set(event.as_ref().map_or(next, |((at, _), _)| *at).max(self.elapsed()));
        event.into_iter().for_each(|(_, event)| event());
    }
}

struct Simulated {
    world: Rc<World>,
    machine: Machine,
    clock: Clock,
}

impl Platform for Simulated {
    fn now(&self) -> Instant {
        self.world.origin + self.clock.shows(self.world.elapsed())
    }

    fn unix_nanos(&self) -> i64 {
        START_NANOS
            + self.world.clock_error_ns.get()
            + self.clock.shows(self.world.elapsed()).as_nanos() as i64
    }

    fn random(&self) -> u64 {
        self.world.pick(0..u64::MAX)
    }

    fn listen(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        Ok(Network::listen(&self.world, self.machine, address))
    }

    fn connect(&self, address: SocketAddr) -> io::Result<Box<dyn Socket>> {
        Ok(Network::connect(&self.world, self.machine, address))
    }

    fn unblock(&self, job: Box<dyn FnOnce() + Send>) {
        // As a task of the process, so that it dies with it.
        let Some(process) = self.world.processes.borrow().get(&self.machine).cloned() else {
            return;
        };
        let handle = process.scheduler.handle();
        let wait = handle.sleep(self.world.delay(50..2000) + process.slowness.get());
        handle.detach(async move {
            wait.await;
            job();
        });
    }
}

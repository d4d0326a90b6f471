//! Waiters for a lock are served in order, and handing it on costs the same however many wait.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use flashweave_client::vfs::{Handle, Lock, LockOwner};
use flashweave_reactor::Task;
use flashweave_sim::Shape;

use crate::harness::*;
use crate::leases::{Node, SOLE, open};

const THREE_FSDS: Shape = Shape { fsds: 3, ..ONE_TARGET };

/// Some mounts that wait for locks on one file, which the first of them holds at the start.
struct Contest<'a> {
    sim: &'a Sim,
    nodes: Vec<Node>,
    holder: Rc<Handle>,
    /// The process of each lock that was taken, when it was taken and again when it was given up.
    log: Rc<RefCell<Vec<u32>>>,
}

fn flock(pid: u32) -> Lock {
    Lock { owner: LockOwner::Flock(pid.into()), pid, ..SOLE }
}

fn range(pid: u32, range: std::ops::Range<u64>) -> Lock {
    Lock { owner: LockOwner::Posix(pid.into()), pid, range, ..SOLE }
}

/// Takes a lock as a mount does.
async fn take(file: &Handle, lock: &Lock) {
    while !file.try_lock(lock).await.unwrap() {
        file.wait_for(lock).await.unwrap();
    }
}

impl<'a> Contest<'a> {
    async fn start(sim: &'a Sim, held: Lock) -> Self {
        sim.put("/f", b"").await.unwrap();
        let nodes = Vec::from_iter((100..104).map(|machine| Node::start(sim, machine, MIB)));
        let holder = Rc::new(nodes[0].run(async |vfs| open(&vfs, "f").await).await);
        let contest = Self { sim, nodes, holder, log: Rc::default() };
        contest.as_holder(async move |file| take(file, &held).await).await;
        contest
    }

    fn as_holder<T: 'static>(&self, job: impl AsyncFnOnce(&Handle) -> T + 'static) -> Task<T> {
        let file = self.holder.clone();
        self.nodes[0].run(async move |_| job(&file).await)
    }

    /// Has a node wait for a lock, hold it for a moment, and give it up. Returns once it is waiting.
    async fn queue(&self, node: usize, lock: Lock) -> Task<()> {
        let log = self.log.clone();
        let task = self.nodes[node].run(async move |vfs| {
            let file = open(&vfs, "f").await;
            take(&file, &lock).await;
            log.borrow_mut().push(lock.pid);
            vfs.sleep(Duration::from_millis(1)).await;
            log.borrow_mut().push(lock.pid);
            file.unlock(lock.owner, Lock::WHOLE_FILE).await.unwrap();
        });
        self.sim.sleep(0.3).await;
        task
    }

    async fn release(&self, owner: LockOwner) {
        self.as_holder(async move |file| file.unlock(owner, Lock::WHOLE_FILE).await.unwrap()).await;
    }

    /// Waits for the waiters, and returns in which order they had the lock. No two had it at once.
    async fn finish(&self, waiters: Vec<Task<()>>) -> Vec<u32> {
        for waiter in waiters {
            waiter.await;
        }
        let log = self.log.take();
        log.chunks(2).inspect(|it| assert_eq!(it[0], it[1], "{log:?}")).map(|it| it[0]).collect()
    }
}

#[test]
fn waiters_are_served_in_order_and_whoever_asks_again_goes_last() {
    let kinds: [fn(u32) -> Lock; 2] = [flock, |pid| range(pid, u64::from(pid % 3)..9)];
    for kind in kinds {
        simulate(3, THREE_FSDS, async move |sim| {
            let (contest, mut waiters) = (Contest::start(sim, kind(0)).await, Vec::new());
            for pid in 1..=12 {
                waiters.push(contest.queue(sim.world.pick(0..4) as usize, kind(pid)).await);
            }
            let log = contest.log.clone();
            waiters.push(contest.as_holder(async move |file| {
                file.unlock(kind(0).owner, Lock::WHOLE_FILE).await.unwrap();
                take(file, &kind(0)).await;
                log.borrow_mut().extend([0, 0]);
            }));
            assert_eq!(contest.finish(waiters).await, Vec::from_iter((1..=12).chain([0])));
        });
    }
}

#[test]
fn a_waiter_that_gives_up_holds_nobody_up_and_dead_ones_do_so_briefly_however_many() {
    for (dies, most) in [(false, 0.4), (true, 4.0)] {
        simulate(2, ONE_TARGET, async move |sim| {
            let (contest, mut early) = (Contest::start(sim, flock(0)).await, Vec::new());
            for pid in 1..=10 {
                early.push(contest.queue(1, flock(pid)).await);
            }
            let last = contest.queue(2, flock(11)).await;
            if dies {
                sim.world.freeze(contest.nodes[1].machine, true)
            } else {
                early.clear()
            }
            let started = sim.world.elapsed();
            contest.release(flock(0).owner).await;
            assert_eq!(contest.finish(vec![last]).await, [11]);
            let waited = (sim.world.elapsed() - started).as_secs_f64();
            assert!(waited < most, "it waited for {waited} s of virtual time");
        });
    }
}

#[test]
fn a_waiter_holds_up_no_lock_that_only_it_would_exclude() {
    simulate(1, ONE_TARGET, async |sim| {
        let contest = Contest::start(sim, range(0, 0..5)).await;
        let whole = contest.queue(1, range(1, 0..10)).await;
        assert_eq!(contest.finish(vec![contest.queue(2, range(2, 5..10)).await]).await, [2]);
        assert!(
            contest.as_holder(async |file| file.try_lock(&range(0, 0..10)).await.unwrap()).await
        );
        contest.release(range(0, 0..5).owner).await;
        assert_eq!(contest.finish(vec![whole]).await, [1]);
    });
}

#[test]
fn every_waiter_gets_the_lock_alone_through_a_failover() {
    simulate(4, THREE_FSDS, async |sim| {
        let (contest, mut waiters) = (Contest::start(sim, flock(0)).await, Vec::new());
        for pid in 1..=12 {
            waiters.push(contest.queue(pid as usize % 4, flock(pid)).await);
        }
        let leader = sim.leader().await;
        contest.release(flock(0).owner).await;
        sim.sleep(sim.world.pick(0..60) as f64 / 1000.0).await;
        sim.cluster.kill(leader);
        let mut order = contest.finish(waiters).await;
        order.sort_unstable();
        assert_eq!(order, Vec::from_iter(1..=12));
    });
}

#[test]
fn handing_a_lock_on_takes_no_more_calls_when_more_wait() {
    simulate(1, ONE_TARGET, async |sim| {
        let (contest, fsd) = (Contest::start(sim, flock(0)).await, sim.cluster.fsds()[0]);
        let sent = || sim.world.bytes_sent(contest.nodes[1].machine, fsd);
        let mut costs = Vec::new();
        for count in [4, 60] {
            let mut waiters = Vec::new();
            for pid in 1..=count {
                waiters.push(contest.queue(1, flock(pid)).await);
            }
            let before = sent();
            contest.release(flock(0).owner).await;
            assert_eq!(contest.finish(waiters).await.len(), count as usize);
            costs.push((sent() - before) / u64::from(count));
            contest.as_holder(async |file| take(file, &flock(0)).await).await;
        }
        assert!(costs[1] < costs[0] * 3 / 2, "bytes for each: {costs:?}");
    });
}

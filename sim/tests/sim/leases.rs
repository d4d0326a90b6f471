//! Caches, locks and open files, while cache clients and leaders fail.

use std::cell::Cell;
use std::ffi::OsStr;
use std::rc::Rc;
use std::time::Duration;

use flashweave_client::ErrorKind;
use flashweave_client::engine::Engine;
use flashweave_client::vfs::{Handle, Lock, LockOwner, ROOT, RenameMode, Vfs};
use flashweave_proto::limits::{CACHE_CLIENT_LIFETIME, CACHE_LEASE};
use flashweave_proto::{GetUsage, Layout, Remove};
use flashweave_rpc::Credentials;
use flashweave_sim::{CLUSTER, Machine};

use crate::harness::*;

pub(crate) const SOLE: Lock =
    Lock { owner: LockOwner::Flock(1), exclusive: true, range: Lock::WHOLE_FILE, pid: 1 };

/// A client on a machine of its own, which waits for the cluster as a mount does.
pub(crate) struct Node {
    pub(crate) machine: Machine,
    handle: flashweave_reactor::Handle,
    vfs: Rc<Vfs>,
}

impl Node {
    pub(crate) fn start(sim: &Sim, machine: Machine, cache_bytes: usize) -> Self {
        let handle = sim.world.boot(machine);
        let patience = Duration::from_secs(1000);
        let engine = Engine::new(
            &handle,
            &Credentials::for_simulation(CLUSTER, sim.engine.key()),
            &sim.cluster.metadata(),
            patience,
            Default::default(),
        );
        Self { machine, vfs: Vfs::new(&engine, cache_bytes), handle }
    }

    /// Runs on its machine, so that it stops while that is frozen.
    pub(crate) fn run<T: 'static>(
        &self,
        job: impl AsyncFnOnce(Rc<Vfs>) -> T + 'static,
    ) -> flashweave_reactor::Task<T> {
        self.handle.spawn(job(self.vfs.clone()))
    }

    fn cut_off(&self, sim: &Sim) {
        sim.cluster.fsds().into_iter().for_each(|fsd| sim.world.partition(self.machine, fsd));
    }
}

fn name(text: &str) -> &OsStr {
    text.as_ref()
}

async fn create(vfs: &Rc<Vfs>, text: &str) -> Handle {
    vfs.open(vfs.create(ROOT, name(text), new_file()).await.unwrap()).await.unwrap()
}

pub(crate) async fn open(vfs: &Rc<Vfs>, text: &str) -> Handle {
    loop {
        match vfs.open(vfs.lookup(ROOT, name(text)).await.unwrap().unwrap().inode).await {
            Err(error) if error.kind() == ErrorKind::Stale => {}
            opened => return opened.unwrap(),
        }
    }
}

async fn contents(file: &Handle) -> Vec<u8> {
    file.read(0, MIB).await.unwrap().slices().iter().flat_map(|slice| slice.to_vec()).collect()
}

/// Too long for an inode, and telling if it is torn.
fn record(number: u64) -> Vec<u8> {
    number.to_le_bytes().repeat(100)
}

async fn number_in(file: &Handle) -> u64 {
    let bytes = contents(file).await;
    let number =
        u64::from_le_bytes(*bytes.first_chunk().expect("a name is never ahead of its data"));
    assert_eq!(bytes, record(number));
    number
}

async fn inode_count(sim: &Sim) -> u64 {
    sim.engine.query(GetUsage { layout: Layout::standard(1) }).await.unwrap().inodes
}

#[test]
fn no_holder_sees_what_a_finished_change_has_replaced_whatever_fails() {
    simulate(16, TWO_TARGETS, async |sim| {
        for path in ["/replaced", "/overwritten", "/counter"] {
            sim.put(path, &record(0)).await.unwrap();
        }
        let nodes = [(100, MIB), (101, MIB), (102, 4000)]
            .map(|(machine, cache)| Node::start(sim, machine, cache));
        let (finished, counted, stop) = <(Rc<Cell<u64>>, Rc<Cell<u64>>, Rc<Cell<bool>>)>::default();
        let (number, stopped) = (finished.clone(), stop.clone());
        let mut tasks = vec![nodes[0].run(async move |vfs| {
            while !stopped.get() {
                let next = number.get() + 1;
                let (draft, old) = (create(&vfs, "draft").await, open(&vfs, "overwritten").await);
                draft.write(Some(0), &record(next)).await.unwrap();
                vfs.rename((ROOT, name("draft")), (ROOT, name("replaced")), RenameMode::Replace)
                    .await
                    .unwrap();
                old.write(Some(0), &record(next)).await.unwrap();
                old.sync().await.unwrap();
                create(&vfs, &format!("mark {next}")).await;
                number.set(next);
                vfs.sleep(Duration::from_millis(150)).await;
            }
        })];
        for node in &nodes {
            let (number, stopped, world) = (finished.clone(), stop.clone(), sim.world.clone());
            tasks.push(node.run(async move |vfs| {
                while !stopped.get() {
                    let floor = number.get();
                    assert!(number_in(&open(&vfs, "replaced").await).await >= floor);
                    assert!(number_in(&open(&vfs, "overwritten").await).await >= floor);
                    let (mark, next) = (format!("mark {floor}"), format!("mark {}", floor + 1));
                    assert!(floor == 0 || vfs.lookup(ROOT, name(&mark)).await.unwrap().is_some());
                    vfs.lookup(ROOT, name(&next)).await.unwrap();
                    vfs.list(ROOT, name("mark"), 3).await.unwrap();
                    vfs.sleep(Duration::from_millis(world.pick(0..200))).await;
                }
            }));
            let (count, stopped) = (counted.clone(), stop.clone());
            tasks.push(node.run(async move |vfs| {
                let file = open(&vfs, "counter").await;
                while !stopped.get() {
                    while !file.try_lock(&SOLE).await.unwrap() {
                        file.wait_for(&SOLE).await.unwrap();
                    }
                    assert_eq!(number_in(&file).await, count.get());
                    file.write(Some(0), &record(count.get() + 1)).await.unwrap();
                    count.set(count.get() + 1);
                    file.unlock(SOLE.owner, Lock::WHOLE_FILE).await.unwrap();
                    vfs.sleep(Duration::from_millis(400)).await;
                }
            }));
        }
        for _ in 0..6 {
            sim.sleep(sim.world.pick(3000..5000) as f64 / 1000.0).await;
            let (node, leader) = (&nodes[sim.world.pick(0..3) as usize], sim.leader().await);
            let others = sim.cluster.fsds().into_iter();
            match sim.world.pick(0..6) {
                0 => sim.cluster.kill(leader),
                1 => sim.world.freeze(leader, true),
                2 => sim.world.freeze(node.machine, true),
                3 => node.cut_off(sim),
                4 => sim.world.cut_connections(),
                // The cache client stays with a leader that the others depose.
                _ => others.filter(|&other| other != leader).for_each(|other| {
                    [leader, node.machine]
                        .into_iter()
                        .for_each(|cut| sim.world.partition(cut, other))
                }),
            }
            sim.sleep(sim.world.pick(0..9000) as f64 / 1000.0).await;
            sim.world.heal();
            [leader, node.machine].into_iter().for_each(|machine| sim.world.freeze(machine, false));
            sim.cluster.revive(leader);
        }
        stop.set(true);
        for task in tasks {
            task.await;
        }
        assert!(finished.get() > 20 && counted.get() > 20);
        // The last leader may be a new one, which first waits to hear of pins.
        sim.sleep(14.0).await;
        assert_eq!(inode_count(sim).await, 4 + finished.get());
        sim.cluster.fsds().into_iter().for_each(|fsd| sim.cluster.check_invariants(fsd));
    });
}

#[test]
fn a_silent_holder_holds_a_change_up_for_one_lease_at_most_and_then_trusts_nothing() {
    simulate(10, TWO_TARGETS, async |sim| {
        sim.put("/f", b"old").await.unwrap();
        let node = Node::start(sim, 100, MIB);
        node.run(async |vfs| drop(open(&vfs, "f").await)).await;
        sim.sleep(sim.world.pick(0..3000) as f64 / 1000.0).await;
        node.cut_off(sim);
        let started = sim.world.elapsed();
        sim.put("/f", b"new").await.unwrap();
        assert!(sim.world.elapsed() - started < CACHE_LEASE + Duration::from_millis(300));
        assert_eq!(node.vfs.lease_left(), Duration::ZERO);
        let started = sim.world.elapsed();
        sim.put("/f", b"newer").await.unwrap();
        assert!(sim.world.elapsed() - started < Duration::from_millis(300));
        let reading = node.run(async |vfs| contents(&open(&vfs, "f").await).await);
        sim.sleep(2.0).await;
        sim.world.heal();
        assert_eq!(reading.await, b"newer");
    });
}

#[test]
fn a_holder_that_stops_asking_about_a_busy_directory_is_left_alone() {
    simulate(1, ONE_TARGET, async |sim| {
        let node = Node::start(sim, 100, MIB);
        node.run(async |vfs| vfs.lookup(ROOT, name("last")).await.unwrap()).await;
        for file in 0..100 {
            sim.put(&format!("/{file}"), b"").await.unwrap();
        }
        sim.world.freeze(node.machine, true);
        let started = sim.world.elapsed();
        sim.put("/last", b"").await.unwrap();
        assert!(sim.world.elapsed() - started < Duration::from_millis(300));
        sim.world.freeze(node.machine, false);
        assert!(
            node.run(async |vfs| vfs.lookup(ROOT, name("last")).await.unwrap()).await.is_some()
        );
    });
}

#[test]
fn a_deleted_file_stays_through_a_failover_until_it_is_closed_or_its_holder_dies() {
    simulate(6, TWO_TARGETS, async |sim| {
        let data = sim.world.bytes(MIB);
        sim.put("/f", &data).await.unwrap();
        let node = Node::start(sim, 100, MIB);
        let file = node.run(async |vfs| open(&vfs, "f").await).await;
        sim.engine.change(Remove { at: at("/f"), directory: false }).await.unwrap();
        sim.world.freeze(node.machine, true);
        sim.cluster.kill(sim.leader().await);
        sim.sleep(15.0).await;
        sim.world.freeze(node.machine, false);
        sim.sleep(60.0).await;
        let (read, file) = node.run(async |_| (contents(&file).await, file)).await;
        assert!(read == data);
        if sim.world.one_in(2) {
            drop(file);
            sim.sleep(4.0).await;
        } else {
            sim.world.freeze(node.machine, true);
            sim.sleep(CACHE_CLIENT_LIFETIME.as_secs_f64() + 6.0).await;
        }
        assert_eq!((sim.units().await, inode_count(sim).await), ((0, 0), 1));
    });
}

#[test]
fn what_was_written_under_a_lost_lock_never_lands() {
    simulate(12, TWO_TARGETS, async |sim| {
        sim.put("/f", &record(0)).await.unwrap();
        let [first, second] = [100, 101].map(|machine| Node::start(sim, machine, MIB));
        let write = |number| {
            async move |vfs: Rc<Vfs>| {
                let file = open(&vfs, "f").await;
                file.wait_for(&SOLE).await.unwrap();
                assert!(file.try_lock(&SOLE).await.unwrap());
                file.write(Some(0), &record(number)).await.unwrap();
                file
            }
        };
        let (stale, how) = (first.run(write(1)).await, sim.world.pick(0..3));
        if how > 0 {
            first.run(async |vfs| open(&vfs, "f").await.sync().await.unwrap()).await;
        }
        first.cut_off(sim);
        let started = sim.world.elapsed();
        let syncing = first.run(async move |_| match how {
            0 => stale.sync().await,
            1 => stale.set_len(0).await,
            _ => stale.allocate(0..100, true, false).await,
        });
        let file = second.run(write(2)).await;
        let waited = sim.world.elapsed() - started;
        assert!(waited.abs_diff(CACHE_CLIENT_LIFETIME) < Duration::from_secs(3));
        second.run(async move |_| file.unlock(SOLE.owner, Lock::WHOLE_FILE).await.unwrap()).await;
        sim.world.heal();
        assert!(syncing.await.unwrap_err().message().contains("lost its locks"));
        assert_eq!(first.run(async |vfs| number_in(&open(&vfs, "f").await).await).await, 2);
    });
}

#[test]
fn a_cached_map_that_compaction_has_made_stale_costs_one_failed_read_and_no_more() {
    simulate(1, ONE_TARGET, async |sim| {
        let files = sim.fill(40, 100_000).await;
        let node = Node::start(sim, 100, MIB);
        let reads = async || {
            let count = async || {
                sim.cluster.status().await.targets[0].report.as_ref().unwrap().drives[0]
                    .counters
                    .reads
            };
            let before = count().await;
            assert!(node.run(async |vfs| contents(&open(&vfs, "0").await).await).await == files[0]);
            count().await - before
        };
        assert_eq!(reads().await, 1);
        for number in 1..39 {
            sim.engine
                .change(Remove { at: at(&format!("/{number}")), directory: false })
                .await
                .unwrap();
        }
        sim.sleep(15.0).await;
        assert_eq!([reads().await, reads().await], [2, 1]);
    });
}

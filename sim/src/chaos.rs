//! One run: clients work while faults strike; then all is checked, deleted, and must come back as free space.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use flashweave_client::engine::OpenFile;
use flashweave_proto::limits::SESSION_LIFETIME;
use flashweave_proto::{Code, CreateMode, FileKind, Location, Remove};
use flashweave_reactor::{Handle, Task};

use crate::workload::{JOURNAL, Ledger, RECORD_BYTES, creation};
use crate::{Cluster, Machine, Shape, World};

const CLIENTS: usize = 3;
const FIRST_CLIENT: Machine = 100;
/// Past the label, the catalog and the map, whose damage a drive cannot survive.
const DATA_OFFSET: u64 = 2 << 20;

/// What a run did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// Operations that clients finished.
    pub operations: u64,
    /// Virtual time.
    pub elapsed: Duration,
    /// Of every byte that was sent, and when.
    pub digest: u64,
}

/// Runs one seed, with so many faults. It panics if anything is lost, wrong, stuck or leaked.
pub fn chaos(seed: u64, faults: u32) -> Outcome {
    let ((operations, elapsed), digest) = World::run(seed, async move |world, handle| {
        let fsds = [1, 3, 3, 3, 5][world.pick(0..5) as usize];
        let shape = Shape {
            fsds,
            targets: world.pick(2..6) as u8,
            drive_bytes: 256 << 20,
            buffer_bytes: 1 << world.pick(20..25),
        };
        let cluster = Cluster::start(&world, &handle, shape).await;
        cluster
            .client(&handle)
            .create(creation(Location::from_root(JOURNAL), CreateMode::Exclusive, FileKind::File))
            .await
            .expect("the journal");
        let mut run = Run {
            world,
            handle,
            cluster,
            ledgers: Vec::new(),
            working: Vec::new(),
            stop: Rc::default(),
        };
        (0..CLIENTS).for_each(|_| run.start_client());
        for _ in 0..faults {
            run.pause(2000).await;
            run.strike().await;
        }
        run.finish().await;
        (run.ledgers.iter().map(|ledger| ledger.operations.get()).sum(), run.world.elapsed())
    });
    Outcome { operations, elapsed, digest }
}

struct Run {
    world: Rc<World>,
    handle: Handle,
    cluster: Rc<Cluster>,
    ledgers: Vec<Rc<Ledger>>,
    working: Vec<(Machine, Task<()>)>,
    stop: Rc<Cell<bool>>,
}

impl Run {
    fn start_client(&mut self) {
        let ledger = Ledger::new(FIRST_CLIENT + self.ledgers.len() as Machine);
        let handle = self.world.boot(ledger.machine);
        let (world, engine, stop, own) =
            (self.world.clone(), self.cluster.client(&handle), self.stop.clone(), ledger.clone());
        let max_copies = self.cluster.targets().len().min(3) as u64;
        let work = handle.spawn(async move {
            own.work(&world, &engine, max_copies, &stop).await;
            engine.close().await;
        });
        self.working.push((ledger.machine, work));
        self.ledgers.push(ledger);
    }

    async fn pause(&self, max_millis: u64) {
        self.handle.sleep(Duration::from_micros(self.world.pick(0..max_millis * 1000))).await;
    }

    fn any(&self, machines: &[Machine]) -> Machine {
        machines[self.world.pick(0..machines.len() as u64) as usize]
    }

    /// Lets one to three faults overlap for a while, and then ends them.
    async fn strike(&mut self) {
        for _ in 0..self.world.pick(1..4) {
            self.start_fault();
            self.pause(300).await;
        }
        // Now and then for longer than a writer's lease.
        self.pause(if self.world.one_in(6) { 50_000 } else { 3000 }).await;
        self.world.heal();
        self.world.network.flip_one_in.set(0);
        self.machines().into_iter().for_each(|machine| self.world.freeze(machine, false));
        self.cluster.fsds().into_iter().for_each(|fsd| self.world.slow_down(fsd, Duration::ZERO));
        self.cluster.nodes().into_iter().for_each(|node| self.cluster.revive(node));
    }

    fn machines(&self) -> Vec<Machine> {
        self.cluster
            .nodes()
            .into_iter()
            .chain(self.working.iter().map(|(machine, _)| *machine))
            .collect()
    }

    fn start_fault(&mut self) {
        let (world, cluster, machines) =
            (self.world.clone(), self.cluster.clone(), self.machines());
        let (node, fsd, machine) =
            (self.any(&cluster.nodes()), self.any(&cluster.fsds()), self.any(&machines));
        match world.pick(0..13) {
            0 => cluster.kill(node),
            1 | 2 => cluster.cut_power(node),
            3 => cluster.nodes().into_iter().for_each(|node| cluster.cut_power(node)),
            4 => cluster.cut_power_at_next_sync(fsd),
            5 => world.freeze(machine, true),
            6 => machines.iter().for_each(|&other| world.partition(machine, other)),
            7 => machines.iter().for_each(|&other| world.partition(other, self.any(&machines))),
            8 => world.cut_connections(),
            9 => world.network.flip_one_in.set(200),
            10 => cluster.disk(cluster.targets()[0]).rot(DATA_OFFSET, 20),
            11 => world.slow_down(fsd, Duration::from_millis(world.pick(0..2000))),
            _ if self.ledgers.len() < 100 => {
                let (machine, work) =
                    self.working.swap_remove(world.pick(0..CLIENTS as u64) as usize);
                work.detach();
                world.kill(machine);
                self.start_client();
            }
            _ => {}
        }
        cluster.check_invariants(fsd);
    }

    async fn finish(&mut self) {
        let cluster = self.cluster.clone();
        let restart_all = async || {
            cluster.nodes().into_iter().for_each(|node| cluster.cut_power(node));
            cluster.restart_dead().await;
        };
        restart_all().await;
        self.stop.set(true);
        for (_, work) in self.working.drain(..) {
            work.await;
        }
        restart_all().await;
        let engine = cluster.client(&self.handle);
        let journal = OpenFile::open(&engine, Location::from_root(JOURNAL), false)
            .await
            .expect("the journal")
            .read_all()
            .await
            .expect("a read");
        for ledger in &self.ledgers {
            ledger.verify(&engine).await;
            let own = journal.chunks(RECORD_BYTES).filter(|record| record[0] == ledger.machine);
            let numbers: Vec<_> =
                own.map(|record| u16::from_le_bytes([record[1], record[2]])).collect();
            let sure = ledger.records.get();
            assert!(
                numbers.iter().copied().eq(0..sure) || numbers.iter().copied().eq(0..=sure),
                "appends were lost or repeated: {numbers:?}"
            );
            let removed = engine.remove_tree(ledger.directory()).await;
            assert!(
                removed.is_ok() || removed.is_err_and(|failure| failure.code() == Code::NotFound)
            );
        }
        engine
            .change(Remove { at: Location::from_root(JOURNAL), directory: false })
            .await
            .expect("the journal goes");
        self.await_empty_drives().await;
        cluster.fsds().into_iter().for_each(|fsd| cluster.check_invariants(fsd));
    }

    /// What killed clients have left goes with their sessions.
    async fn await_empty_drives(&self) {
        let deadline = self.world.elapsed() + SESSION_LIFETIME + Duration::from_secs(30);
        loop {
            let targets = self.cluster.status().await.targets;
            let used: u64 = targets
                .iter()
                .flat_map(|target| &target.drives)
                .map(|drive| drive.used_clusters)
                .sum();
            let mapped: u64 = targets
                .iter()
                .flat_map(|target| &target.report)
                .flat_map(|report| &report.drives)
                .map(|drive| drive.mapped_clusters)
                .sum();
            if (used, mapped) == (0, 0) {
                return;
            }
            assert!(
                self.world.elapsed() < deadline,
                "space has leaked: {used} clusters are in use, and {mapped} are mapped"
            );
            self.handle.sleep(Duration::from_secs(5)).await;
        }
    }
}

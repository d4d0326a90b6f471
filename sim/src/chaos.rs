//! One run: clients work while faults strike; then all is checked, deleted, and must come back as free space.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use flashweave_keys::Key;
use flashweave_proto::limits::SESSION_LIFETIME;
use flashweave_proto::{
    Code, CreateMode, FileKind, GroupId, Location, MoveFileset, MoveReplica, Policy, Remove,
    RemoveFileset, Service,
};
use flashweave_reactor::{Handle, Task};

use crate::faults::Faults;
use crate::journal::{self, Journal, RECORD_BYTES};
use crate::workload::{Ledger, creation};
use crate::{Cluster, Machine, Shape, World, node_key};

const CLIENTS: usize = 3;
const FIRST_CLIENT: Machine = 100;

/// What a run did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// Operations that clients finished.
    pub operations: u64,
    /// Filesets that changed shards meanwhile.
    pub moves: u64,
    /// Virtual time.
    pub elapsed: Duration,
    /// Of every byte that was sent, and when.
    pub digest: u64,
}

/// Runs one seed, with so many faults. It panics if anything is lost, wrong, stuck or leaked.
///
/// With every third seed, each client works in a fileset, which is moved about while shards are added.
/// Where there are six metadata nodes, the shards' replicas are moved about too.
pub fn chaos(seed: u64, faults: u32) -> Outcome {
    let ((operations, moves, elapsed), digest) = World::run(seed, async move |world, handle| {
        let has_filesets = seed.is_multiple_of(3);
        let fsds = if has_filesets { [1, 3, 3, 5, 6, 6] } else { [1, 3, 3, 3, 3, 5] };
        let fsds = fsds[world.pick(0..6) as usize];
        let is_tight = world.one_in(5);
        world.max_drift.set([0, 10, 200][world.pick(0..3) as usize]);
        let shape = Shape {
            fsds,
            targets: world.pick(2..6) as u8,
            drive_bytes: if is_tight { 16 << 20 } else { 256 << 20 },
            buffer_bytes: 1 << world.pick(20..25),
            ..Shape::default()
        };
        let cluster = Cluster::start(&world, &handle, shape).await;
        let homes = Home::settle(&world, &handle, &cluster).await;
        let mut run = Run {
            faults: Faults::new(&world, &cluster, cluster.client(&handle), is_tight).await,
            homes,
            world,
            handle,
            cluster,
            ledgers: Vec::new(),
            working: Vec::new(),
            stop: Rc::default(),
            has_filesets,
            mover: None,
            moves: Rc::default(),
        };
        run.start_mover();
        (0..CLIENTS).for_each(|_| run.start_client());
        for _ in 0..faults {
            run.pause(2000).await;
            run.strike().await;
        }
        run.finish().await;
        (
            run.ledgers.iter().map(|ledger| ledger.operations.get()).sum(),
            run.moves.get(),
            run.world.elapsed(),
        )
    });
    Outcome { operations, moves, elapsed, digest }
}

/// A tenant, and the journal that its clients share.
struct Home {
    key: Key,
    journal: Rc<Journal>,
}

impl Home {
    /// The default tenant; and in half of all runs another, whose policy keeps the scheduler busy.
    async fn settle(world: &World, handle: &Handle, cluster: &Cluster) -> Vec<Self> {
        let (engine, mut keys) = (cluster.client(handle), vec![node_key().first_administrator()]);
        if world.one_in(2) {
            keys.push(cluster.add_tenant(&engine, "other", 2).await);
            let policy = Policy {
                max_bytes_per_second: Some(1 << world.pick(24..30)),
                latency_target_us: world.one_in(2).then_some(1000),
                max_metadata_ops: world.one_in(2).then_some(500),
                ..Policy::default()
            };
            cluster.apply(&engine, &[("other", policy)]).await;
        }
        for key in &keys {
            let journal =
                creation(Location::from_root(journal::PATH), CreateMode::Exclusive, FileKind::File);
            cluster.client_with(handle, key.clone()).create(journal).await.expect("the journal");
        }
        keys.into_iter().map(|key| Self { key, journal: Rc::default() }).collect()
    }
}

struct Run {
    world: Rc<World>,
    handle: Handle,
    cluster: Rc<Cluster>,
    faults: Faults,
    homes: Vec<Home>,
    ledgers: Vec<Rc<Ledger>>,
    working: Vec<(Machine, Task<()>)>,
    stop: Rc<Cell<bool>>,
    has_filesets: bool,
    mover: Option<Task<()>>,
    moves: Rc<Cell<u64>>,
}

impl Run {
    fn start_mover(&mut self) {
        let (engine, world) = (self.cluster.client(&self.handle), self.world.clone());
        let (stop, moves) = (self.stop.clone(), self.moves.clone());
        let is_scrubbing = self.faults.is_scrubbing.clone();
        let work = async move {
            while !stop.get() {
                let Ok(map) = engine.fresh_map().await else { continue };
                let (shards, filesets) =
                    (map.cluster.shards(), Vec::from_iter(map.cluster.nested()));
                let to = GroupId::shard(world.pick(1..u64::from(shards) + 1) as u32);
                if let Some(placement) = map.cluster.subsets().filter(|it| it.nodes.len() > 1) {
                    let any = |names: Vec<String>| {
                        names[world.pick(0..names.len() as u64) as usize].clone()
                    };
                    let all = placement.nodes.iter().map(|it| it.name.clone()).collect();
                    let request =
                        MoveReplica { shard: to, from: any(placement.names_of(to)), to: any(all) };
                    // It is refused if that node has the shard already.
                    drop(engine.call(GroupId::REGISTRY, request).await);
                }
                if shards == 1 || shards == 2 && world.one_in(3) {
                    drop(engine.add_shards(shards + 1).await);
                } else if let Some(fileset) = filesets
                    .get(world.pick(0..1 + filesets.len() as u64) as usize)
                    .filter(|it| it.shard != to && !is_scrubbing.get())
                {
                    let moved = engine.carry_out(MoveFileset { root: fileset.root, to }).await;
                    moves.set(moves.get() + u64::from(moved.is_ok()));
                }
                engine.handle().sleep(Duration::from_millis(world.pick(0..1500))).await;
            }
        };
        self.mover = self.has_filesets.then(|| self.handle.spawn(work));
    }
    fn start_client(&mut self) {
        let ledger = Ledger::new(FIRST_CLIENT + self.ledgers.len() as Machine, self.has_filesets);
        let handle = self.world.boot(ledger.machine);
        let home = &self.homes[self.ledgers.len() % self.homes.len()];
        let (engine, journal) =
            (self.cluster.client_with(&handle, home.key.clone()), home.journal.clone());
        let (world, stop, own) = (self.world.clone(), self.stop.clone(), ledger.clone());
        let work = handle.spawn(async move {
            own.work(&world, &engine, &journal, &stop).await;
            engine.close().await;
        });
        self.working.push((ledger.machine, work));
        self.ledgers.push(ledger);
    }

    async fn pause(&self, max_millis: u64) {
        self.handle.sleep(Duration::from_micros(self.world.pick(0..max_millis * 1000))).await;
    }

    fn clients(&self) -> Vec<Machine> {
        self.working.iter().map(|(machine, _)| *machine).collect()
    }

    /// Lets one to three faults overlap for a while, and then ends them.
    async fn strike(&mut self) {
        for _ in 0..self.world.pick(1..4) {
            if self.world.one_in(12) && self.ledgers.len() < 100 {
                self.replace_a_client();
            } else {
                self.faults.start(&self.clients());
            }
            self.pause(300).await;
        }
        // Now and then for longer than a writer's lease.
        self.pause(if self.world.one_in(6) { 50_000 } else { 3000 }).await;
        self.faults.end(&self.clients());
        self.faults.administer().await;
    }

    fn replace_a_client(&mut self) {
        let (machine, work) = self.working.swap_remove(self.world.pick(0..CLIENTS as u64) as usize);
        work.detach();
        self.world.kill(machine);
        self.start_client();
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
        // A move that it has begun goes on by itself, through the restart.
        self.mover = None;
        restart_all().await;
        self.faults.set_service(|_| true, Service::InUse).await;
        if !self.faults.is_tight {
            // All has its copies again, so any one target can go.
            self.faults.await_health().await;
            cluster.kill(
                cluster.targets()[self.world.pick(0..cluster.targets().len() as u64) as usize],
            );
        }
        for (number, home) in self.homes.iter().enumerate() {
            self.verify_and_remove(
                home,
                self.ledgers.iter().skip(number).step_by(self.homes.len()),
            )
            .await;
        }
        cluster.restart_dead().await;
        self.faults.set_service(|it| it.drive.missing, Service::Removed).await;
        self.await_empty_drives().await;
        cluster.fsds().into_iter().for_each(|fsd| cluster.check_invariants(fsd));
        for home in &self.homes {
            let engine = cluster.client_with(&self.handle, home.key.clone());
            let tenant = Some(u64::from(home.key.tenant).into());
            for fileset in engine
                .fresh_map()
                .await
                .expect("the map")
                .cluster
                .nested()
                .filter(|it| it.tenant == tenant)
            {
                let removed = engine.carry_out(RemoveFileset { root: fileset.root }).await;
                // A killed client's unnamed file, with no data, may be in the way for minutes.
                assert!(
                    removed.as_ref().err().is_none_or(|it| it.message.contains("no name")),
                    "{removed:?}"
                );
            }
        }
    }

    async fn verify_and_remove(&self, home: &Home, ledgers: impl Iterator<Item = &Rc<Ledger>>) {
        let engine = self.cluster.client_with(&self.handle, home.key.clone());
        let journal = home.journal.verify(&engine).await;
        for ledger in ledgers {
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
                removed.is_ok()
                    || removed.is_err_and(|failure| failure.code() == Code::NotFound
                        || self.has_filesets && failure.code() == Code::Pinned)
            );
            ledger.album.verify_and_delete(&engine).await;
        }
        engine
            .change(Remove { at: Location::from_root(journal::PATH), directory: false })
            .await
            .expect("the journal goes");
    }

    /// What killed clients have left goes with their sessions.
    async fn await_empty_drives(&self) {
        let deadline = self.world.elapsed() + SESSION_LIFETIME + Duration::from_secs(30);
        loop {
            let targets = self.cluster.status().await.targets;
            let used: u64 = targets
                .iter()
                .flat_map(|target| &target.drives)
                .map(|drive| drive.used_units)
                .sum();
            let mapped: u64 = targets
                .iter()
                .flat_map(|target| &target.report)
                .flat_map(|report| &report.drives)
                .map(|drive| drive.mapped_units)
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

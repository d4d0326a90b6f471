//! A drive with a volatile write cache, whose requests finish in any order.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use flashweave_reactor::{Completions, Disk, DiskOp, DiskRequest};

use crate::World;

const BLOCK_BYTES: usize = 4096;
const SECTOR_BYTES: usize = 512;

type Block = Rc<[u8]>;
/// Blocks that are absent are zeros.
type Contents = BTreeMap<u64, Block>;

/// A simulated drive. Clones are the same drive.
#[derive(Clone)]
pub struct SimDisk(Rc<Inner>);

struct Inner {
    world: Rc<World>,
    current: RefCell<Contents>,
    durable: RefCell<Contents>,
    /// What lies between the two, numbered in order.
    cache: RefCell<VecDeque<(u64, Change)>>,
    changes: Cell<u64>,
    syncs: Cell<u64>,
    /// Rises when the process dies, which ends its requests.
    owner: Cell<u64>,
    fails_next_sync: Cell<bool>,
    /// Reading one of these fails, until it is written again.
    bad_blocks: RefCell<BTreeSet<u64>>,
    /// Added to every request.
    slowness: Cell<Duration>,
    has_failed: Cell<bool>,
    holds_next_write: Cell<bool>,
    held: RefCell<Option<(DiskRequest, Rc<Completions>)>>,
}

enum Change {
    Write(u64, Block),
    Zero(Range<u64>),
}

impl Change {
    fn apply(&self, contents: &mut Contents) {
        match self {
            Self::Write(block, bytes) => drop(contents.insert(*block, bytes.clone())),
            Self::Zero(blocks) => contents.extract_if(blocks.clone(), |_, _| true).for_each(drop),
        }
    }
}

impl SimDisk {
    pub(crate) fn new(world: &Rc<World>) -> Self {
        let (current, durable, cache, changes, owner, fails_next_sync, holds_next_write, held) =
            Default::default();
        Self(Rc::new(Inner {
            world: world.clone(),
            current,
            durable,
            cache,
            changes,
            owner,
            fails_next_sync,
            syncs: Cell::default(),
            bad_blocks: RefCell::default(),
            slowness: Cell::default(),
            has_failed: Cell::new(false),
            holds_next_write,
            held,
        }))
    }

    /// How many syncs it has carried out.
    pub fn syncs(&self) -> u64 {
        self.0.syncs.get()
    }

    /// Makes the next sync fail, and lose what it should have saved. Later ones succeed.
    pub fn fail_next_sync(&self) {
        self.0.fails_next_sync.set(true);
    }

    /// Keeps the next write from reaching the drive until [`SimDisk::release`].
    pub fn hold_next_write(&self) {
        self.0.holds_next_write.set(true);
    }

    /// Lets the write that is being held go on.
    pub fn release(&self) {
        let (request, done) = self.0.held.take().expect("no write is being held");
        self.submit(request, &done);
    }

    /// Flips a bit in each of so many blocks at or after `offset`, on the medium itself.
    pub fn rot(&self, offset: u64, blocks: usize) {
        let (world, mut current) = (&self.0.world, self.0.current.borrow_mut());
        let mut written: Vec<_> =
            current.range(offset / BLOCK_BYTES as u64..).map(|(&block, _)| block).collect();
        for _ in 0..blocks.min(written.len()) {
            let block = written.swap_remove(world.pick(0..written.len() as u64) as usize);
            let mut bytes = current[&block].to_vec();
            bytes[world.pick(0..BLOCK_BYTES as u64) as usize] ^= 1;
            let change = Change::Write(block, bytes.into());
            change.apply(&mut current);
            change.apply(&mut self.0.durable.borrow_mut());
        }
    }

    /// Makes reads of so many blocks at or after `offset` fail, as worn flash does.
    pub fn wear(&self, offset: u64, blocks: usize) {
        let current = self.0.current.borrow();
        let mut written: Vec<_> =
            current.range(offset / BLOCK_BYTES as u64..).map(|it| *it.0).collect();
        for _ in 0..blocks.min(written.len()) {
            let block = written.swap_remove(self.0.world.pick(0..written.len() as u64) as usize);
            self.0.bad_blocks.borrow_mut().insert(block);
        }
    }

    /// Lets all blocks be read again, as after a fault of a cable.
    pub fn unwear(&self) {
        self.0.bad_blocks.take();
    }

    /// Flips a bit in each block that starts with these bytes, and tells how many there were.
    pub fn rot_where(&self, start: &[u8]) -> usize {
        let rot = |contents: &RefCell<Contents>| {
            let mut contents = contents.borrow_mut();
            let hit = contents.values_mut().filter(|bytes| bytes.starts_with(start));
            hit.map(|bytes| Rc::make_mut(bytes)[0] ^= 1).count()
        };
        rot(&self.0.durable);
        rot(&self.0.current)
    }

    /// Ends its slowness and any failure that is still to come. Tells whether it may have failed a request.
    pub(crate) fn recover(&self) -> bool {
        self.0.slowness.take();
        self.0.fails_next_sync.take();
        self.0.has_failed.take()
    }

    /// Makes each request from now on take this much longer.
    pub fn slow_down(&self, by: Duration) {
        self.0.slowness.set(by);
    }

    /// The process has died. Its requests that have not finished never will.
    pub(crate) fn disown(&self) {
        self.0.owner.set(self.0.owner.get() + 1);
    }

    /// Any part of the cache is lost, down to single sectors.
    pub(crate) fn lose_cache(&self) {
        let (world, durable) = (&self.0.world, &mut *self.0.durable.borrow_mut());
        let kept_in_four = world.pick(0..4);
        for (_, mut change) in
            self.0.cache.take().into_iter().filter(|_| world.pick(0..4) < kept_in_four)
        {
            if let (Change::Write(block, bytes), true) = (&mut change, world.one_in(4)) {
                let mut torn = durable.get(block).map_or(vec![0; BLOCK_BYTES], |old| old.to_vec());
                let sectors = torn.chunks_mut(SECTOR_BYTES).zip(bytes.chunks(SECTOR_BYTES));
                sectors.filter(|_| world.one_in(2)).for_each(|(old, new)| old.copy_from_slice(new));
                *bytes = torn.into();
            }
            change.apply(durable);
        }
        self.0.current.replace(durable.clone());
    }

    /// `changes_before` counts the changes that had finished when the request was made.
    fn execute(&self, request: &mut DiskRequest, changes_before: u64) -> io::Result<()> {
        let first = request.offset / BLOCK_BYTES as u64;
        assert!(request.offset.is_multiple_of(BLOCK_BYTES as u64), "O_DIRECT needs whole blocks");
        match &mut request.op {
            DiskOp::Read(_, range)
                if self
                    .0
                    .bad_blocks
                    .borrow()
                    .range(first..first + (range.len() / BLOCK_BYTES) as u64)
                    .next()
                    .is_some() =>
            {
                return Err(io::Error::other("the simulated drive cannot read a block"));
            }
            DiskOp::Read(buffer, range) => {
                for (block, to) in (first..).zip(buffer[range.clone()].chunks_mut(BLOCK_BYTES)) {
                    to.copy_from_slice(
                        self.0
                            .current
                            .borrow()
                            .get(&block)
                            .map_or(&[0; BLOCK_BYTES], |bytes| bytes),
                    );
                }
            }
            DiskOp::Write(buffer, range) => (first..)
                .zip(buffer[range.clone()].chunks(BLOCK_BYTES))
                .for_each(|(block, bytes)| self.change(Change::Write(block, bytes.into()))),
            DiskOp::Zero(len) => {
                self.change(Change::Zero(first..first + *len / BLOCK_BYTES as u64))
            }
            DiskOp::Sync if self.0.fails_next_sync.take() => {
                self.lose_cache();
                return Err(io::Error::other("the simulated drive failed a sync"));
            }
            DiskOp::Sync => {
                self.0.syncs.set(self.syncs() + 1);
                while let Some((_, change)) =
                    self.0.cache.borrow_mut().pop_front_if(|(number, _)| *number < changes_before)
                {
                    change.apply(&mut self.0.durable.borrow_mut());
                }
            }
        }
        Ok(())
    }

    fn change(&self, change: Change) {
        let blocks = match &change {
            Change::Write(block, _) => *block..block + 1,
            Change::Zero(blocks) => blocks.clone(),
        };
        self.0.bad_blocks.borrow_mut().retain(|block| !blocks.contains(block));
        change.apply(&mut self.0.current.borrow_mut());
        self.0
            .cache
            .borrow_mut()
            .push_back((self.0.changes.replace(self.0.changes.get() + 1), change));
    }
}

impl Disk for SimDisk {
    fn submit(&self, mut request: DiskRequest, done: &Rc<Completions>) {
        if matches!(request.op, DiskOp::Write(..)) && self.0.holds_next_write.take() {
            return drop(self.0.held.replace(Some((request, done.clone()))));
        }
        let (disk, done, owner, changes_before) =
            (self.clone(), done.clone(), self.0.owner.get(), self.0.changes.get());
        self.0.world.after(self.0.world.delay(20..1000) + self.0.slowness.get(), move || {
            if disk.0.owner.get() == owner {
                let result = disk.execute(&mut request, changes_before);
                disk.0.has_failed.set(disk.0.has_failed.get() || result.is_err());
                done.push(request.complete(result));
            }
        });
    }
}

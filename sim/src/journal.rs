//! The file that all clients append to, and the check that what they see of it is linearizable.
//!
//! Its size only grows, and each append returns the size that it made. So the order of all operations
//! is known from their results, and what is left to check is that this order agrees with real time.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use flashweave_client::engine::{Engine, OpenFile};
use flashweave_proto::{Failure, Location};

pub(crate) const PATH: &str = "/journal";
pub(crate) const RECORD_BYTES: usize = 3;

pub(crate) type Record = [u8; RECORD_BYTES];

#[derive(Default)]
pub(crate) struct Journal {
    /// The largest size that an operation has returned.
    seen: Cell<u64>,
    /// The size if every append that has begun took effect.
    begun: Cell<u64>,
    /// The acknowledged records, each by the size that it made.
    acknowledged: RefCell<BTreeMap<u64, Record>>,
}

impl Journal {
    pub(crate) async fn append(&self, engine: &Rc<Engine>, record: Record) -> Result<(), Failure> {
        let before = self.seen.get();
        let file = OpenFile::open(engine, Location::from_root(PATH), true).await?;
        self.observe(before, file.size());
        let before = self.seen.get();
        self.begun.set(self.begun.get() + RECORD_BYTES as u64);
        file.write_at(0, &record).await?;
        file.sync().await?;
        self.observe(before + RECORD_BYTES as u64, file.size());
        let other = self.acknowledged.borrow_mut().insert(file.size(), record);
        assert_eq!(other, None, "two appends ended at {}", file.size());
        Ok(())
    }

    pub(crate) async fn look(&self, engine: &Engine) {
        let before = self.seen.get();
        self.observe(
            before,
            engine.inode(Location::from_root(PATH), true).await.expect("a lookup").size,
        );
    }

    fn observe(&self, least: u64, size: u64) {
        assert!(
            size >= least,
            "an operation saw {size} bytes, after another had returned with more"
        );
        assert!(
            size <= self.begun.get(),
            "an operation saw {size} bytes, which nobody has appended"
        );
        self.seen.set(self.seen.get().max(size));
    }

    /// Returns its contents, in which every acknowledged record must be where its append said.
    pub(crate) async fn verify(&self, engine: &Rc<Engine>) -> Vec<u8> {
        let file =
            OpenFile::open(engine, Location::from_root(PATH), false).await.expect("the journal");
        let contents = file.read_all().await.expect("a read");
        self.observe(self.seen.get(), contents.len() as u64);
        for (&end, record) in &*self.acknowledged.borrow() {
            assert_eq!(contents[end as usize - RECORD_BYTES..end as usize], *record, "at {end}");
        }
        contents
    }
}

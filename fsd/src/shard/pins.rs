//! Pins: the files that clients have open, and that are therefore not freed.
//!
//! They are in the leader's memory alone, and nobody waits for one to end. Opening a file protects
//! it for a short grace, and a client that keeps it open for longer names it in its renewals.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use flashweave_proto::limits::{PIN_GRACE, PIN_LIFETIME, PIN_RENEWAL};
use flashweave_proto::{InodeId, TenantId};
use flashweave_raft_meta::{Error, View};

use crate::deadlines::Deadlines;

/// In this time every client finds a new leader and renews its pins, even if one attempt is lost.
pub(crate) const GATHERING: Duration =
    PIN_RENEWAL.saturating_mul(2).saturating_add(Duration::from_secs(2));
/// A leader that has stood still for this long has not heard its clients.
const STALL: Duration = Duration::from_secs(2);

/// One shard's pins.
#[derive(Default)]
pub(crate) struct Pins(RefCell<Table>);

#[derive(Default)]
struct Table {
    /// The term that all of this belongs to.
    term: u64,
    /// Until then, there may be pins that this leader has not heard of.
    gathers_until: Option<Instant>,
    expired_at: Option<Instant>,
    /// When each file was last opened, if that is within the grace.
    opened: HashMap<InodeId, Instant>,
    clients: BTreeMap<(TenantId, u64), flashweave_proto::Pins>,
    silent_at: Deadlines<(TenantId, u64)>,
    pinned: Counts,
    written: Counts,
}

/// How many clients name each file.
#[derive(Default)]
struct Counts(HashMap<InodeId, usize>);

impl Pins {
    /// Starts afresh if the term is a new one.
    pub(crate) fn lead_in(&self, term: u64, now: Instant, view: &View) -> Result<(), Error> {
        if self.0.borrow().term != term {
            let gathers_until = view.is_initialized()?.then(|| now + GATHERING);
            self.0.replace(Table { term, gathers_until, ..Table::default() });
        }
        Ok(())
    }

    /// Waits for the clients' renewals again, since a fileset has come with pins that another shard
    /// had.
    pub(crate) fn gather(&self, now: Instant) {
        self.0.borrow_mut().gathers_until = Some(now + GATHERING);
    }

    /// Whether this leader has heard of every pin.
    pub(crate) fn are_known(&self, now: Instant) -> bool {
        self.0.borrow().gathers_until.is_none_or(|until| now >= until)
    }

    pub(crate) fn note_open(&self, inode: InodeId, now: Instant) {
        self.0.borrow_mut().opened.insert(inode, now);
    }

    /// Takes a client's pins in place of its earlier ones.
    pub(crate) fn renew(&self, tenant: TenantId, pins: flashweave_proto::Pins, now: Instant) {
        let (table, client) = (&mut *self.0.borrow_mut(), (tenant, pins.client));
        if table.clients.get(&client).is_none_or(|old| old.round <= pins.round) {
            table.release(client);
            table.pinned.add(pins.read.iter().chain(&pins.written));
            table.written.add(&pins.written);
            table.clients.insert(client, pins);
            table.silent_at.set(client, now + PIN_LIFETIME);
        }
    }

    /// Ends the graces and the pins that have run out.
    pub(crate) fn expire(&self, now: Instant) {
        let table = &mut *self.0.borrow_mut();
        if table.expired_at.replace(now).is_some_and(|last| now - last > STALL) {
            table.gathers_until = Some(now + GATHERING);
        }
        table.opened.retain(|_, at| now - *at < PIN_GRACE);
        table.opened.shrink_to(4 * table.opened.len());
        while let Some(client) = table.silent_at.pop_due(now) {
            table.release(client);
        }
    }

    pub(crate) fn is_pinned(&self, inode: InodeId) -> bool {
        self.0.borrow().pinned.0.contains_key(&inode)
    }

    /// Whether a file is pinned, or was opened so lately that its pin may not have arrived.
    pub(crate) fn may_be_open(&self, inode: InodeId) -> bool {
        self.is_pinned(inode) || self.0.borrow().opened.contains_key(&inode)
    }

    /// The files that a tenant's clients have open for writing. One may be named twice.
    pub(crate) fn written_by(&self, tenant: TenantId, limit: usize) -> Vec<InodeId> {
        let clients = &self.0.borrow().clients;
        let own = clients.range((tenant, 0)..=(tenant, u64::MAX));
        own.flat_map(|(_, pins)| &pins.written).take(limit).copied().collect()
    }

    pub(crate) fn has_writer(&self, inode: InodeId) -> bool {
        self.0.borrow().written.0.contains_key(&inode)
    }
}

impl Table {
    fn release(&mut self, client: (TenantId, u64)) {
        if let Some(pins) = self.clients.remove(&client) {
            self.pinned.remove(pins.read.iter().chain(&pins.written));
            self.written.remove(&pins.written);
        }
    }
}

impl Counts {
    fn add<'a>(&mut self, inodes: impl IntoIterator<Item = &'a InodeId>) {
        inodes.into_iter().for_each(|&inode| *self.0.entry(inode).or_default() += 1);
    }

    fn remove<'a>(&mut self, inodes: impl IntoIterator<Item = &'a InodeId>) {
        for &inode in inodes {
            if let Some(count @ 2..) = self.0.remove(&inode) {
                self.0.insert(inode, count - 1);
            }
        }
    }
}

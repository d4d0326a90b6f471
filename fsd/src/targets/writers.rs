//! What a shard's leader keeps in memory about the writers, so that it need not read them all.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use flashweave_proto::{TargetId, TenantId, WriterId};
use flashweave_raft_meta::{Effects, Error, Touched, View};

/// A target that has missed more changes than this is sent the whole allow-list.
const MAX_CHANGES: usize = 1 << 15;

/// Counts the writers, and remembers whose admissions have changed on each target. It follows what
/// the leader applies, and so is complete only within one term.
#[derive(Default)]
pub(crate) struct WriterLedger(RefCell<Ledger>);

#[derive(Default)]
struct Ledger {
    term: u64,
    /// Each writer's tenant, unless it is one of `fsd`'s own.
    tenants: BTreeMap<WriterId, Option<TenantId>>,
    counts: BTreeMap<Option<TenantId>, usize>,
    changes: BTreeMap<TargetId, Changes>,
}

/// The changes to one target's allow-list, each with a log index at which it had been made.
#[derive(Default)]
struct Changes {
    /// None is missing after this index.
    complete_after: u64,
    log: VecDeque<(u64, WriterId)>,
}

impl WriterLedger {
    /// Takes in what the leader has just applied, up to `index`.
    pub(crate) fn applied(
        &self,
        term: u64,
        index: u64,
        view: &View,
        effects: &[Effects],
    ) -> Result<(), Error> {
        let ledger = &mut *self.0.borrow_mut();
        if ledger.term != term {
            *ledger = Ledger { term, ..Ledger::default() };
            view.writers_after(WriterId::default())?
                .into_iter()
                .try_for_each(|id| ledger.recount(view, id))?;
        }
        for touched in effects.iter().flat_map(|it| &it.touched) {
            match *touched {
                Touched::Writer(id) => ledger.recount(view, id)?,
                Touched::Admission(target, writer) => {
                    let changes = ledger.changes.entry(target).or_default();
                    changes.log.push_back((index, writer));
                    if changes.log.len() > MAX_CHANGES {
                        changes.forget_through(changes.log[0].0);
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// How many writers a tenant has, and how many there are in all.
    pub(crate) fn counts(&self, tenant: TenantId) -> (usize, usize) {
        let ledger = self.0.borrow();
        (ledger.counts.get(&Some(tenant)).copied().unwrap_or(0), ledger.tenants.len())
    }

    /// The writers whose admissions on a target have changed after a log index, if those are known.
    /// The node must have led in `term` at that index, and must still.
    pub(crate) fn changed_after(
        &self,
        target: TargetId,
        term: u64,
        index: u64,
    ) -> Option<BTreeSet<WriterId>> {
        let ledger = &mut *self.0.borrow_mut();
        let changes = ledger.changes.entry(target).or_default();
        (ledger.term == term && changes.complete_after <= index).then(|| {
            changes.forget_through(index);
            changes.log.iter().map(|&(_, writer)| writer).collect()
        })
    }
}

impl Ledger {
    fn recount(&mut self, view: &View, id: WriterId) -> Result<(), Error> {
        if let Some(tenant) = self.tenants.remove(&id) {
            *self.counts.entry(tenant).or_default() -= 1;
        }
        if let Some(writer) = view.writer(id)? {
            let tenant = writer.owner.map(|it| it.tenant);
            self.tenants.insert(id, tenant);
            *self.counts.entry(tenant).or_default() += 1;
        }
        Ok(())
    }
}

impl Changes {
    fn forget_through(&mut self, index: u64) {
        self.log.drain(..self.log.partition_point(|&(at, _)| at <= index));
        self.complete_after = index;
    }
}

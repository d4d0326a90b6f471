//! Cache leases: who holds what, and what each holder has yet to hear.
//!
//! A lease covers one inode: its attributes, its extents, and if it is a directory all of its
//! names, present or missing. Leases live in the leader's memory alone. When an entry changes
//! something that is leased, each holder gets a notice, and the change's reply waits until they
//! have settled it or their leases have run out. A new leader starts by recalling everything.
//!
//! The recall follows the entry, because only applying it tells which inodes its paths lead to.

mod calls;
mod custody;
mod grants;
mod holder;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use event_listener::Event;
use flashweave_proto::limits::CACHE_LEASE;
use flashweave_proto::notice::News;
use flashweave_proto::{HolderId, InodeId, NameNotice, Origin, Owner, SessionId, TenantId};
use flashweave_raft_meta::{Effects, Error, Touched, View};

use self::grants::Grants;
use self::holder::{Debt, Holder};

#[derive(Default)]
pub(crate) struct Holders {
    table: RefCell<Table>,
    /// A holder has settled notices, or has ended.
    settled: Event,
}

#[derive(Default)]
struct Table {
    /// The term that all of this belongs to.
    term: u64,
    holders: BTreeMap<HolderId, Holder>,
    by_session: BTreeMap<SessionId, HolderId>,
    grants: Grants,
    /// What each change's reply waits for. A retry of the change waits for the same.
    debts: BTreeMap<(SessionId, u64), Vec<Debt>>,
    /// Recalls. Until one is settled, its holder may cache what it has no grant for, so every
    /// change waits.
    common_debts: Vec<Debt>,
}

impl Holders {
    /// Takes in what the leader has just applied.
    pub(crate) fn applied(
        &self,
        now: Instant,
        term: u64,
        view: &View,
        effects: Vec<Effects>,
    ) -> Result<(), Error> {
        let table = &mut *self.table.borrow_mut();
        if table.term != term {
            *table = Table { term, ..Table::default() };
            for (id, record) in view.holders()? {
                table.add(id, record, now + CACHE_LEASE);
            }
        }
        for Effects { origin, touched } in effects {
            for touched in touched {
                match touched {
                    Touched::Holder(id) => match view.holder(id)? {
                        Some(_) if table.holders.contains_key(&id) => {}
                        Some(record) => table.add(id, record, now),
                        None => {
                            table.remove(id);
                            self.settled.notify(usize::MAX);
                        }
                    },
                    Touched::Extent(..) | Touched::Segment(_) => {}
                    Touched::Custody(directory) => {
                        if let Some(holder) =
                            view.custodian(directory)?.and_then(|id| table.holders.get_mut(&id))
                        {
                            holder.push(true, News::Entrusted(directory));
                        }
                    }
                    Touched::Created(id) => table.tell(origin, id, || {
                        Ok(view.described(id)?.map_or(News::Destroyed(id), News::Created))
                    })?,
                    Touched::Inode(id) => table.tell(origin, id, || {
                        Ok(view.described(id)?.map_or(News::Destroyed(id), News::Changed))
                    })?,
                    Touched::Name(directory, name) => table.tell(origin, directory, || {
                        let inode = view.entry(directory, &name)?;
                        Ok(News::Name(NameNotice { directory, name, inode }))
                    })?,
                }
            }
        }
        Ok(())
    }

    /// Ends every lease, since a fileset has left.
    pub(crate) fn recall_everything(&self) {
        let table = &mut *self.table.borrow_mut();
        Vec::from_iter(table.holders.keys().copied())
            .into_iter()
            .for_each(|id| table.recall_all(id));
    }

    /// Tells of an orphan whether a holder has it open, or may have.
    pub(crate) fn kept_orphans<'a>(&self, view: &'a View) -> impl Fn(InodeId) -> bool + use<'a> {
        let (mut kept, mut unsure) = (BTreeSet::new(), BTreeSet::new());
        for holder in self.table.borrow().holders.values() {
            match holder.may_have_open() {
                Some(inodes) => kept.extend(inodes),
                None => {
                    _ = unsure.insert(holder.owner.map_or(TenantId::DEFAULT, |owner| owner.tenant))
                }
            }
        }
        move |inode| {
            kept.contains(&inode)
                || !unsure.is_empty()
                    && view.tenant_of(inode.fileset()).map_or(true, |it| unsure.contains(&it))
        }
    }

    /// Whether a holder has said that it has this file open.
    pub(crate) fn is_open(&self, inode: InodeId) -> bool {
        self.table.borrow().holders.values().any(|holder| holder.open.contains(&inode))
    }

    /// Renews a holder's leases no more. It has been silent for longer than they last.
    pub(crate) fn condemn(&self, id: HolderId) {
        self.table.borrow_mut().holders.entry(id).and_modify(|holder| holder.is_ending = true);
    }

    /// Forgets the debts that are paid, or have run out.
    pub(crate) fn tidy(&self, now: Instant) {
        let Table { debts, common_debts, holders, .. } = &mut *self.table.borrow_mut();
        debts.retain(|_, debts| debts.iter().any(|debt| debt.stands(holders, now)));
        common_debts.retain(|debt| debt.stands(holders, now));
    }
}

impl Table {
    fn add(&mut self, id: HolderId, record: flashweave_proto::Holder, leased_until: Instant) {
        self.holders.insert(id, Holder::new(id, record, leased_until));
        self.by_session.insert(record.session, id);
        self.recall_all(id);
    }

    fn remove(&mut self, id: HolderId) {
        if let Some(holder) = self.holders.remove(&id) {
            if self.by_session.get(&holder.session) == Some(&id) {
                self.by_session.remove(&holder.session);
            }
            self.grants.take_all(id);
        }
    }

    fn recall_all(&mut self, id: HolderId) {
        self.grants.take_all(id);
        self.common_debts.extend(self.holders.get_mut(&id).map(Holder::recall_all));
    }

    /// Makes room for a call's grants, before it reads. They may go a page past the limit.
    fn bound_grants(&mut self, id: HolderId) {
        if self.grants.is_full(id) {
            self.recall_all(id);
        }
    }

    /// Tells those who hold an inode. Whoever made the change holds it from now on.
    fn tell(
        &mut self,
        origin: Option<Origin>,
        inode: InodeId,
        news: impl FnOnce() -> Result<News, Error>,
    ) -> Result<(), Error> {
        let maker = origin.and_then(|origin| self.by_session.get(&origin.session).copied());
        if let Some(maker) = maker {
            self.bound_grants(maker);
            self.grants.give(maker, inode);
        }
        let told = self.grants.holders_of(inode);
        if told.is_empty() {
            return Ok(());
        }
        let news = news()?;
        for id in told {
            let own = maker == Some(id);
            let is_last = matches!(news, News::Destroyed(_));
            let is_idle = !own && !is_last && self.grants.is_wasted(id, inode);
            if is_last || is_idle {
                self.grants.take(id, inode);
            }
            let holder = self.holders.get_mut(&id).expect("only holders have grants");
            let debt = holder.push(own, if is_idle { News::Recalled(inode) } else { news.clone() });
            if holder.is_swamped() {
                self.recall_all(id);
            }
            if is_idle {
                self.common_debts.push(debt);
            } else if let Some(origin) = origin.filter(|_| !own) {
                self.debts.entry((origin.session, origin.sequence)).or_default().push(debt);
            }
        }
        Ok(())
    }

    /// When the next debt that a change's reply waits for runs out, if there is one.
    fn owed(&mut self, origin: Origin, now: Instant) -> Option<Instant> {
        let maker = self.by_session.get(&origin.session);
        let key = (origin.session, origin.sequence);
        if let Some(debts) = self.debts.get_mut(&key) {
            while debts.pop_if(|debt| !debt.stands(&self.holders, now)).is_some() {}
            if let Some(debt) = debts.last() {
                return Some(debt.until);
            }
            self.debts.remove(&key);
        }
        // Another tenant's holder has nothing of this one's, and must not be able to hold it up.
        let tenant_of = |debt: &Debt| Some(self.holders.get(&debt.holder)?.owner?.tenant);
        let concerns = |debt: &&Debt| {
            tenant_of(debt)
                .zip(origin.owner.filter(|&it| it != Owner::NODES))
                .is_none_or(|(tenant, owner)| tenant == owner.tenant)
        };
        let mut common =
            self.common_debts.iter().filter(|debt| Some(&debt.holder) != maker).filter(concerns);
        common.find(|debt| debt.stands(&self.holders, now)).map(|debt| debt.until)
    }
}

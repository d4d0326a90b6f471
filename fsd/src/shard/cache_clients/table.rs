//! The cache clients of one term, their leases, and the acknowledgements that changes wait for.

use std::cell::{RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use event_listener::EventListener;
use flashweave_proto::invalidation::News;
use flashweave_proto::limits::{CACHE_LEASE, MAX_ENDED_DELEGATIONS};
use flashweave_proto::{
    CacheClientId, Code, Failure, InodeId, NameInvalidation, Origin, Owner, SessionId, TenantId,
};
use flashweave_raft_meta::{Effects, Error, Touched, View};

use crate::shard::cache_clients::cache_client::{CacheClient, PendingAck, RESERVE};
use crate::shard::cache_clients::grants::Grants;

/// The state of a shard's cache leases. It follows what the leader applies.
#[derive(Default)]
pub(crate) struct CacheClients {
    table: RefCell<Table>,
}

#[derive(Default)]
pub(super) struct Table {
    /// The term that all of this belongs to.
    term: u64,
    cache_clients: BTreeMap<CacheClientId, CacheClient>,
    by_session: BTreeMap<SessionId, CacheClientId>,
    grants: Grants,
    /// What each change's reply waits for. A retry of the change waits for the same.
    pending_acks: BTreeMap<(SessionId, u64), Vec<PendingAck>>,
    /// Until a recall is acknowledged, its client may cache what it has no grant for, so every
    /// change waits for these.
    pending_recalls: Vec<PendingAck>,
}

impl CacheClients {
    /// The table, if it belongs to the term in which this node leads.
    pub(super) fn table(&self, leading_term: Option<u64>) -> Result<RefMut<'_, Table>, Failure> {
        let table = self.table.borrow_mut();
        if leading_term == Some(table.term) { Ok(table) } else { Err(Code::NotLeader.into()) }
    }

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
            for (id, record) in view.cache_clients()? {
                table.add(id, record, now + CACHE_LEASE);
            }
        }
        for Effects { origin, touched } in effects {
            for touched in touched {
                match touched {
                    Touched::CacheClient(id) => match view.cache_client(id)? {
                        Some(_) if table.cache_clients.contains_key(&id) => {}
                        Some(record) => table.add(id, record, now),
                        None => table.remove(id),
                    },
                    Touched::Extent(..) | Touched::Segment(_) => {}
                    Touched::Writer(_) | Touched::Admission(..) | Touched::Locks(_) => {}
                    Touched::Delegation(directory) => match view.delegate(directory)? {
                        Some(delegate) => table.entrust(delegate, directory),
                        None => table.note_delegation_ended(origin, directory),
                    },
                    Touched::Created(id) => table.tell(origin, id, || {
                        Ok(view.described(id)?.map_or(News::Destroyed(id), News::Created))
                    })?,
                    Touched::Inode(id) => table.tell(origin, id, || {
                        Ok(view.described(id)?.map_or(News::Destroyed(id), News::Changed))
                    })?,
                    Touched::Name(directory, name) => table.tell(origin, directory, || {
                        let inode = view.entry(directory, &name)?;
                        Ok(News::Name(NameInvalidation { directory, name, inode }))
                    })?,
                }
            }
        }
        Ok(())
    }

    /// Ends every lease, since a fileset has left.
    pub(crate) fn recall_everything(&self) {
        let table = &mut *self.table.borrow_mut();
        Vec::from_iter(table.cache_clients.keys().copied())
            .into_iter()
            .for_each(|id| table.recall_all(id));
    }

    /// Gives a test of whether some cache client has an orphan open, or may have.
    pub(crate) fn kept_orphans<'a>(&self, view: &'a View) -> impl Fn(InodeId) -> bool + use<'a> {
        let (mut kept, mut unsure) = (BTreeSet::new(), BTreeSet::new());
        for cache_client in self.table.borrow().cache_clients.values() {
            match cache_client.may_have_open() {
                Some(inodes) => kept.extend(inodes),
                None => {
                    _ = unsure.insert(
                        cache_client.owner().map_or(TenantId::DEFAULT, |owner| owner.tenant),
                    )
                }
            }
        }
        move |inode| {
            kept.contains(&inode)
                || !unsure.is_empty()
                    && view.tenant_of(inode.fileset()).map_or(true, |it| unsure.contains(&it))
        }
    }

    /// Whether a cache client has said that it has this file open.
    pub(crate) fn is_open(&self, inode: InodeId) -> bool {
        self.table.borrow().cache_clients.values().any(|cache_client| cache_client.has_open(inode))
    }

    /// Stops renewing a cache client's leases, since it has been silent for longer than they last.
    pub(crate) fn condemn(&self, id: CacheClientId) {
        self.table.borrow_mut().cache_clients.entry(id).and_modify(CacheClient::condemn);
    }

    /// Forgets the acknowledgements that have arrived, or whose leases have run out.
    pub(crate) fn tidy(&self, now: Instant) {
        let Table { pending_acks, pending_recalls, cache_clients, .. } =
            &mut *self.table.borrow_mut();
        pending_acks.retain(|_, acks| acks.iter().any(|ack| ack.is_pending(cache_clients, now)));
        pending_recalls.retain(|ack| ack.is_pending(cache_clients, now));
    }
}

impl Table {
    pub(super) fn term(&self) -> u64 {
        self.term
    }

    /// A cache client, if it is this owner's.
    pub(super) fn own(&self, owner: Owner, id: CacheClientId) -> Result<&CacheClient, Code> {
        let found = self.cache_clients.get(&id).filter(|it| owner.stands_for(it.owner()));
        found.ok_or(Code::CacheClientExpired)
    }

    /// A cache client, if it is this owner's and its lease may still be renewed.
    pub(super) fn renewable(
        &mut self,
        owner: Owner,
        id: CacheClientId,
    ) -> Result<&mut CacheClient, Code> {
        let found = self.cache_clients.get_mut(&id);
        found
            .filter(|it| !it.is_ending() && owner.stands_for(it.owner()))
            .ok_or(Code::CacheClientExpired)
    }

    pub(super) fn of_session(&self, session: SessionId) -> Option<CacheClientId> {
        self.by_session.get(&session).copied()
    }

    /// Gives a cache client leases on these inodes.
    pub(super) fn grant(
        &mut self,
        owner: Owner,
        id: CacheClientId,
        inodes: impl Iterator<Item = InodeId>,
    ) -> Result<(), Code> {
        self.own(owner, id)?;
        self.bound_grants(id);
        // What is in a snapshot never changes.
        inodes.filter(|it| it.snapshot.is_none()).for_each(|inode| self.grants.give(id, inode));
        Ok(())
    }

    pub(super) fn is_leased_to_others(&self, inode: InodeId, id: CacheClientId) -> bool {
        self.grants.cache_clients_of(inode).iter().any(|&it| it != id)
    }

    /// Tells a delegate of its directory, and recalls the leases that others have got on that since it asked.
    fn entrust(&mut self, delegate: CacheClientId, directory: InodeId) {
        for id in self.grants.cache_clients_of(directory).into_iter().filter(|&it| it != delegate) {
            self.grants.take(id, directory);
            let ack =
                self.cache_clients.get_mut(&id).map(|it| it.push(false, News::Recalled(directory)));
            self.pending_recalls.extend(ack);
        }
        if let Some(cache_client) = self.cache_clients.get_mut(&delegate) {
            cache_client.push(true, News::Entrusted(directory));
        }
    }

    fn note_delegation_ended(&mut self, origin: Option<Origin>, directory: InodeId) {
        if let Some(id) = origin.and_then(|it| self.of_session(it.session)) {
            self.cache_clients.entry(id).and_modify(|it| it.note_delegation_ended(directory));
        }
    }

    /// Asks a cache client to end these delegations, or with none to give its reserve back. Returns its
    /// session, and whether it is worth waiting for.
    pub(super) fn recall_delegations(
        &mut self,
        id: CacheClientId,
        directories: &BTreeSet<InodeId>,
        now: Instant,
    ) -> (Option<SessionId>, bool) {
        let Some(cache_client) = self.cache_clients.get_mut(&id) else { return (None, false) };
        let mut named = Vec::from_iter(directories.iter().copied().take(MAX_ENDED_DELEGATIONS));
        named.extend(directories.is_empty().then_some(RESERVE));
        (Some(cache_client.session()), cache_client.recall_delegations(&named, now))
    }

    fn add(
        &mut self,
        id: CacheClientId,
        record: flashweave_proto::CacheClient,
        leased_until: Instant,
    ) {
        self.cache_clients.insert(id, CacheClient::new(id, record, leased_until));
        self.by_session.insert(record.session, id);
        self.recall_all(id);
    }

    fn remove(&mut self, id: CacheClientId) {
        if let Some(cache_client) = self.cache_clients.remove(&id) {
            if self.by_session.get(&cache_client.session()) == Some(&id) {
                self.by_session.remove(&cache_client.session());
            }
            self.grants.take_all(id);
        }
    }

    fn recall_all(&mut self, id: CacheClientId) {
        self.grants.take_all(id);
        self.pending_recalls.extend(self.cache_clients.get_mut(&id).map(CacheClient::recall_all));
    }

    /// Makes room for a call's grants, before it reads. They may go a page past the limit.
    fn bound_grants(&mut self, id: CacheClientId) {
        if self.grants.is_full(id) {
            self.recall_all(id);
        }
        if let Some(largest) = self.grants.excess_holder() {
            self.recall_all(largest);
        }
    }

    /// Invalidates an inode at the clients that hold it. The client that made the change holds it
    /// from now on.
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
        let told = self.grants.cache_clients_of(inode);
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
            let cache_client =
                self.cache_clients.get_mut(&id).expect("only cache clients have grants");
            let ack =
                cache_client.push(own, if is_idle { News::Recalled(inode) } else { news.clone() });
            if cache_client.is_swamped() {
                self.recall_all(id);
            }
            if is_idle {
                self.pending_recalls.push(ack);
            } else if let Some(origin) = origin.filter(|_| !own) {
                self.pending_acks.entry((origin.session, origin.sequence)).or_default().push(ack);
            }
        }
        Ok(())
    }

    /// The next acknowledgement that a change's reply waits for, if any is pending, and when it can be
    /// given up.
    pub(super) fn awaited(
        &mut self,
        origin: Origin,
        now: Instant,
    ) -> Option<(EventListener, Instant)> {
        let ack = self.pending_for(origin, now)?;
        Some((self.cache_clients[&ack.cache_client].next_ack(), ack.until))
    }

    fn pending_for(&mut self, origin: Origin, now: Instant) -> Option<PendingAck> {
        while self.pending_recalls.pop_if(|ack| !ack.is_pending(&self.cache_clients, now)).is_some()
        {
        }
        let maker = self.by_session.get(&origin.session);
        let key = (origin.session, origin.sequence);
        if let Some(acks) = self.pending_acks.get_mut(&key) {
            while acks.pop_if(|ack| !ack.is_pending(&self.cache_clients, now)).is_some() {}
            if let Some(ack) = acks.last() {
                return Some(*ack);
            }
            self.pending_acks.remove(&key);
        }
        // Another tenant's cache client has nothing of this one's, and must not be able to hold it
        // up.
        let tenant_of =
            |ack: &PendingAck| Some(self.cache_clients.get(&ack.cache_client)?.owner()?.tenant);
        let concerns = |ack: &&PendingAck| {
            tenant_of(ack)
                .zip(origin.owner.filter(|&it| it != Owner::NODES))
                .is_none_or(|(tenant, owner)| tenant == owner.tenant)
        };
        let mut common = self
            .pending_recalls
            .iter()
            .rev()
            .filter(|ack| Some(&ack.cache_client) != maker)
            .filter(concerns);
        common.find(|ack| ack.is_pending(&self.cache_clients, now)).copied()
    }
}

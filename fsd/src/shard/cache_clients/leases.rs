//! The calls that cache clients make, and the wait that every change ends with.

use std::cell::RefMut;
use std::rc::Rc;
use std::time::Duration;

use flashweave_proto::{
    CacheClientId, Code, Cursor, Describe, Failure, HeldReply, Invalidations, List, Listen, Origin,
    Owner, Reply, Response,
};
use flashweave_raft_meta::{Group, View};
use flashweave_reactor::Handle;
use futures_lite::future;

use crate::group::handles::GroupHandles;
use crate::group::leases::{Lease, LeaseClocks};
use crate::shard::cache_clients::delegations::Delegations;
use crate::shard::cache_clients::table::{CacheClients, Table};

/// How long a call waits for something to happen. The client must not give up first.
pub(crate) const LONG_POLL: Duration = Duration::from_secs(1);

/// The outcome of the call that a cache client has wrapped.
type Answer = Result<Reply, Failure>;

/// Grants, renews and recalls cache leases.
pub(crate) struct CacheLeases {
    handle: Handle,
    shard: Rc<Group>,
    leases: Rc<LeaseClocks>,
    cache_clients: Rc<CacheClients>,
    delegations: Rc<Delegations>,
}

impl CacheLeases {
    pub(crate) fn new(
        handles: &GroupHandles,
        leases: &Rc<LeaseClocks>,
        cache_clients: &Rc<CacheClients>,
        delegations: &Rc<Delegations>,
    ) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            shard: handles.group.clone(),
            leases: leases.clone(),
            cache_clients: cache_clients.clone(),
            delegations: delegations.clone(),
        }
    }

    pub(crate) fn delegations(&self) -> &Delegations {
        &self.delegations
    }

    /// Waits until no other client's cache can still show what was there before a change.
    pub(crate) async fn outwait_caches(&self, origin: Origin) -> Result<(), Failure> {
        loop {
            let Some((ack, until)) = self.table()?.awaited(origin, self.handle.now()) else {
                return Ok(());
            };
            future::or(future::or(ack, self.shard.deposed()), self.handle.sleep_until(until)).await;
        }
    }

    /// Takes a client's acknowledgement, renews its lease, and waits a while for more
    /// invalidations.
    pub(crate) async fn listen(
        &self,
        owner: Owner,
        listen: Listen,
    ) -> Result<Invalidations, Failure> {
        let (settled, deadline) = (listen.settled, self.handle.now() + LONG_POLL);
        let (term, id) = (self.table()?.term(), settled.cache_client);
        self.table()?.renewable(owner, id)?.settle(term, listen);
        // A deposed leader must renew nothing: its successor waits only one lease from its start.
        drop(self.shard.read().await?);
        let (session, nudged) = {
            let mut table = self.table()?;
            let cache_client = table.renewable(owner, id)?;
            cache_client.renew(self.handle.now());
            (cache_client.session(), cache_client.next_nudge())
        };
        self.leases.renew(Lease::Session(session));
        self.leases.renew(Lease::CacheClient(id));
        if let Some(nudged) = nudged {
            future::or(nudged, self.handle.sleep_until(deadline)).await;
        }
        let term = self.table()?.term();
        Ok(self.table()?.renewable(owner, id)?.invalidations_after(term, settled))
    }

    /// Describes an inode, and grants a lease on it. The outer failure is the cache client's own.
    pub(crate) async fn describe(
        &self,
        owner: Owner,
        id: CacheClientId,
        describe: Describe,
    ) -> Result<Answer, Failure> {
        let found = self.read_for(owner, id).await?.describe(&describe).map_err(Failure::from);
        let asked = is_here(&found).then_some(describe.inode);
        self.table()?.grant(owner, id, found.iter().map(|map| map.inode.id).chain(asked))?;
        Ok(found.map(Reply::from))
    }

    /// Lists a directory, and grants leases on it and its entries. The outer failure is the cache
    /// client's own.
    pub(crate) async fn list(
        &self,
        owner: Owner,
        id: CacheClientId,
        list: List,
    ) -> Result<Answer, Failure> {
        let view = self.read_for(owner, id).await?;
        let listing = view.list(&list).map_err(Failure::from);
        if let Ok(listing) = &listing {
            self.delegations.check_listing(&view, listing).await?;
        }
        let children = listing.iter().flat_map(|it| &it.entries).map(|it| it.inode.id);
        self.table()?.grant(
            owner,
            id,
            children.chain(is_here(&listing).then_some(list.at.base)),
        )?;
        Ok(listing.map(Reply::from))
    }

    /// Wraps an answer with the invalidations after `seen`, unless the client must repeat the whole
    /// call.
    pub(crate) fn with_invalidations(
        &self,
        owner: Owner,
        origin: Option<Origin>,
        seen: Cursor,
        answer: Answer,
    ) -> Result<HeldReply, Failure> {
        let reply = match answer {
            Err(failure) if matches!(failure.code(), Code::NotLeader | Code::Throttled) => {
                return Err(failure);
            }
            Ok(Reply::Failure(failure)) if failure.code() == Code::SessionExpired => {
                return Err(failure);
            }
            answer => answer.unwrap_or_else(Reply::from),
        };
        let table = self.table()?;
        // A change may have been on its way since before its session's cache client began.
        let id = origin.and_then(|it| table.of_session(it.session)).unwrap_or(seen.cache_client);
        Ok(HeldReply {
            invalidations: table
                .own(owner, id)
                .ok()
                .map(|it| it.invalidations_after(table.term(), seen)),
            response: Some(Box::new(Response { id: 0, reply: Some(reply) })),
        })
    }

    async fn read_for(&self, owner: Owner, id: CacheClientId) -> Result<View, Failure> {
        let view = self.shard.read().await?;
        Ok(view.read_by(self.table()?.own(owner, id)?.session()))
    }

    fn table(&self) -> Result<RefMut<'_, Table>, Failure> {
        self.cache_clients.table(self.shard.leading_term())
    }
}

/// Whether an inode is still in this shard. One that has moved must not be leased: as its records
/// are dropped, the cache client would be told that it is deleted.
fn is_here<T>(answer: &Result<T, Failure>) -> bool {
    !answer.as_ref().is_err_and(|failure| failure.code() == Code::Moved)
}

//! The state that follows what a shard's replica applies.

use std::rc::Rc;

use flashweave_raft_meta::Group;
use flashweave_reactor::Handle;

use crate::shard::cache_clients::table::CacheClients;
use crate::shard::feed::Feed;
use crate::shard::healing::plan::changes::RecentChanges;
use crate::shard::locks::waiters::Waiters;
use crate::shard::pins::Pins;
use crate::targets::writers::WriterLedger;

/// None of these may hold the replica, which holds them.
#[derive(Clone, Default)]
pub(crate) struct Observers {
    pub(super) cache_clients: Rc<CacheClients>,
    pub(super) changes: Rc<RecentChanges>,
    pub(super) pins: Rc<Pins>,
    pub(super) feed: Rc<Feed>,
    pub(super) waiters: Rc<Waiters>,
    pub(super) writers: Rc<WriterLedger>,
}

impl Observers {
    pub(crate) fn attach(handle: &Handle, shard: &Group) -> Self {
        let observers = Self::default();
        let (Self { cache_clients, changes, pins, feed, waiters, writers }, clock) =
            (observers.clone(), handle.clone());
        shard.observe(move |shard, applied| {
            feed.note(&applied);
            let Some(term) = applied.leading_term else { return Ok(()) };
            let (now, view) = (clock.now(), shard.view()?);
            pins.lead_in(term, now, &view)?;
            changes.note(now, &applied.effects);
            waiters.applied(now, term, &view, &applied.effects)?;
            writers.applied(term, *applied.indexes.end(), &view, &applied.effects)?;
            cache_clients.applied(now, term, &view, applied.effects)
        });
        observers
    }
}

//! One cache client's queue of invalidations, and what it has said it has open.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use event_listener::{Event, EventListener};
use flashweave_proto::invalidation::News;
use flashweave_proto::limits::CACHE_LEASE;
use flashweave_proto::{
    CacheClientId, Cursor, Done, InodeId, Invalidation, Invalidations, Listen, Owner, SessionId,
};
use prost::Message;

/// A cache client that is this far behind loses all of its leases instead.
const MAX_QUEUE_BYTES: usize = 2 << 20;
/// The invalidations of a client's own changes come with their replies. They are worth a call only
/// once so many bytes of them have piled up.
const NUDGE_BYTES: usize = MAX_QUEUE_BYTES / 8;
/// How long a client gets to end a delegation: enough to commit a directory's files while a target
/// fails.
const DELEGATION_PATIENCE: Duration = Duration::from_secs(30);

/// Stands for a reserve, in a recall that names no directory. No inode has this number.
pub(super) const RESERVE: InodeId = InodeId { value: 0, snapshot: None };

pub(super) struct CacheClient {
    id: CacheClientId,
    session: SessionId,
    owner: Option<Owner>,
    /// The client trusts nothing that it has cached after this time.
    leased_until: Instant,
    /// The invalidations that it has not acknowledged, up to the number `last`.
    queue: VecDeque<Invalidation>,
    queue_bytes: usize,
    last: u64,
    settled: u64,
    /// The last invalidation that a change waits for.
    last_awaited: u64,
    round: u64,
    /// Its end is on the way through the log, and no change will wait for it after that.
    is_ending: bool,
    open: BTreeSet<InodeId>,
    lingering: Vec<InodeId>,
    /// The directories whose delegation it has been asked to end, and since when.
    recalled: BTreeMap<InodeId, Instant>,
    nudged: Event,
    /// Wakes the changes that wait for this client, when it has acknowledged something or has ended.
    acknowledged: Event,
}

/// An acknowledgement that a change waits for, until the client's lease runs out.
#[derive(Clone, Copy)]
pub(super) struct PendingAck {
    pub(super) cache_client: CacheClientId,
    number: u64,
    pub(super) until: Instant,
}

impl PendingAck {
    pub(super) fn is_pending(
        &self,
        cache_clients: &BTreeMap<CacheClientId, CacheClient>,
        now: Instant,
    ) -> bool {
        now < self.until
            && cache_clients.get(&self.cache_client).is_some_and(|it| it.settled < self.number)
    }
}

impl CacheClient {
    pub(super) fn new(
        id: CacheClientId,
        record: flashweave_proto::CacheClient,
        leased_until: Instant,
    ) -> Self {
        Self {
            id,
            session: record.session,
            owner: record.owner,
            leased_until,
            queue: VecDeque::new(),
            queue_bytes: 0,
            last: 0,
            settled: 0,
            last_awaited: 0,
            round: 0,
            is_ending: false,
            open: BTreeSet::new(),
            lingering: Vec::new(),
            recalled: BTreeMap::new(),
            acknowledged: Event::new(),
            nudged: Event::new(),
        }
    }

    pub(super) fn session(&self) -> SessionId {
        self.session
    }

    pub(super) fn owner(&self) -> Option<Owner> {
        self.owner
    }

    pub(super) fn is_ending(&self) -> bool {
        self.is_ending
    }

    pub(super) fn condemn(&mut self) {
        self.is_ending = true;
    }

    pub(super) fn has_open(&self, inode: InodeId) -> bool {
        self.open.contains(&inode)
    }

    /// What to wait for until the client has something to hear, unless it already has.
    pub(super) fn next_nudge(&self) -> Option<EventListener> {
        (!self.must_hear()).then(|| self.nudged.listen())
    }

    /// Queues an invalidation. It is `own` if the client's own change has caused it.
    pub(super) fn push(&mut self, own: bool, news: News) -> PendingAck {
        let invalidation = Invalidation { own, news: Some(news) };
        self.queue_bytes += invalidation.encoded_len();
        self.queue.push_back(invalidation);
        self.last += 1;
        if !own {
            self.last_awaited = self.last;
        }
        if self.must_hear() {
            self.nudged.notify(usize::MAX);
        }
        PendingAck { cache_client: self.id, number: self.last, until: self.leased_until }
    }

    pub(super) fn recall_all(&mut self) -> PendingAck {
        (self.queue, self.queue_bytes) = Default::default();
        self.push(false, News::AllRecalled(Done {}))
    }

    /// Asks the client to end its delegations, and tells whether that is still worth waiting for.
    pub(super) fn recall_delegations(&mut self, directories: &[InodeId], now: Instant) -> bool {
        directories.iter().for_each(|&it| _ = self.push(false, News::Reclaimed(it)));
        self.recalled.retain(|_, since| now - *since < 2 * DELEGATION_PATIENCE);
        let oldest = directories.iter().map(|&it| *self.recalled.entry(it).or_insert(now)).min();
        let is_awaited = self.is_leased(now) && now - oldest.unwrap_or(now) < DELEGATION_PATIENCE;
        if !is_awaited {
            directories.iter().for_each(|it| _ = self.recalled.remove(it));
        }
        is_awaited
    }

    pub(super) fn note_delegation_ended(&mut self, directory: InodeId) {
        self.recalled.remove(&directory);
        self.recalled.remove(&RESERVE);
    }

    pub(super) fn next_ack(&self) -> EventListener {
        self.acknowledged.listen()
    }

    pub(super) fn is_swamped(&self) -> bool {
        self.queue_bytes > MAX_QUEUE_BYTES
    }

    fn must_hear(&self) -> bool {
        self.last_awaited > self.settled || self.queue_bytes > NUDGE_BYTES
    }

    /// Takes in the client's acknowledgement and its open files, unless they are outdated or meant
    /// for another leader.
    pub(super) fn settle(&mut self, term: u64, listen: Listen) {
        if listen.settled.term != term || listen.round < self.round {
            return;
        }
        (self.round, self.open) = (listen.round, BTreeSet::from_iter(listen.open));
        self.lingering = listen.lingering;
        self.settled = listen.settled.number.clamp(self.settled, self.last);
        let done = self.queue.len().saturating_sub((self.last - self.settled) as usize);
        self.queue_bytes -= self.queue.drain(..done).map(|it| it.encoded_len()).sum::<usize>();
        self.acknowledged.notify(usize::MAX);
    }

    fn is_leased(&self, now: Instant) -> bool {
        now < self.leased_until
    }

    pub(super) fn renew(&mut self, now: Instant) {
        self.leased_until = now + CACHE_LEASE;
    }

    pub(super) fn invalidations_after(&self, term: u64, seen: Cursor) -> Invalidations {
        let is_here = (seen.cache_client, seen.term) == (self.id, term);
        let unseen = self.last.saturating_sub(if is_here { seen.number } else { 0 });
        let first = self.queue.len().saturating_sub(unseen as usize);
        Invalidations {
            last: Cursor { cache_client: self.id, term, number: self.last },
            invalidations: self.queue.range(first..).cloned().collect(),
        }
    }

    /// The files that the client has said it has open, and those that it has had no chance to speak
    /// of. `None` means any file.
    pub(super) fn may_have_open(&self) -> Option<Vec<InodeId>> {
        let mut inodes = Vec::from_iter(self.open.iter().chain(&self.lingering).copied());
        for news in self.queue.iter().flat_map(|invalidation| &invalidation.news) {
            match news {
                News::AllRecalled(_) => return None,
                News::Recalled(inode) => inodes.push(*inode),
                News::Changed(map) | News::Created(map) if map.inode.links == 0 => {
                    inodes.push(map.inode.id)
                }
                _ => {}
            }
        }
        Some(inodes)
    }
}

impl Drop for CacheClient {
    fn drop(&mut self) {
        self.acknowledged.notify(usize::MAX);
    }
}

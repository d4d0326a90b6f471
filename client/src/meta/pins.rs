//! Telling each shard's leader which files are open, so that they outlive their names.
//!
//! The leader gives a file that has just been opened a grace period. So only files that stay open for a
//! while are ever named to it, and opening a file costs no further request.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use event_listener::Event;
use flashweave_proto::limits::{PIN_LIFETIME, PIN_RENEWAL};
use flashweave_proto::{Code, GroupId, InodeId, Renew};
use futures_lite::future;
use futures_util::future::join_all;

use super::client::MetaClient;

/// How often the pins are checked for changes. Two rounds must lie well within the leader's grace period.
const ROUND: Duration = Duration::from_millis(500);
/// A file that is opened for writing is named this soon, since archiving must keep clear of it.
const WRITER_DELAY: Duration = Duration::from_millis(10);
/// The longest that a caller waits for the leader to hear. The renewals go on regardless.
const PATIENCE: Duration = Duration::from_secs(1);

/// What a file is open for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Purpose {
    Read,
    Write,
}

/// Keeps a file's data from being freed, until it is dropped.
pub(crate) struct Pin {
    table: Rc<PinTable>,
    key: (InodeId, Purpose),
}

/// The pins of one client, and the task that renews them.
pub(crate) struct Pins {
    meta: Rc<MetaClient>,
    /// Shared with the task and with each [`Pin`], neither of which should keep the client alive.
    table: Rc<PinTable>,
    is_closed: Cell<bool>,
}

type Named = BTreeSet<(InodeId, Purpose)>;

#[derive(Default)]
struct PinTable {
    /// The random number that the leaders know this client by, or zero until it is first needed.
    client: Cell<u64>,
    round: Cell<u64>,
    /// How many holders each pin has, and from when on it is to be named.
    held: RefCell<BTreeMap<(InodeId, Purpose), (usize, Instant)>>,
    /// What was last sent to each shard whose leader may hold pins of this client.
    told: RefCell<BTreeMap<GroupId, Told>>,
    /// Wakes the renewals, which sleep while there is no pin.
    began: Event,
    /// A pin for writing has come or gone, so the next round should not wait.
    is_urgent: Cell<bool>,
    urged: Event,
}

struct Told {
    round: u64,
    named: Named,
    /// When to tell the shard again, even if nothing has changed. Absent while a call is on its way.
    again_at: Option<Instant>,
}

impl PinTable {
    fn note_change(&self, purpose: Purpose) {
        if purpose == Purpose::Write {
            self.is_urgent.set(true);
            self.urged.notify(1);
        }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let held = &mut *self.table.held.borrow_mut();
        match held.remove(&self.key) {
            Some((count @ 2.., due)) => _ = held.insert(self.key, (count - 1, due)),
            _ => self.table.note_change(self.key.1),
        }
    }
}

impl Pins {
    pub(crate) fn new(meta: &Rc<MetaClient>) -> Rc<Self> {
        Rc::new(Self { meta: meta.clone(), table: Rc::default(), is_closed: Cell::new(false) })
    }

    pub(crate) fn start_renewing(self: &Rc<Self>) {
        let (handle, table, weak) =
            (self.meta.handle().clone(), self.table.clone(), Rc::downgrade(self));
        self.meta.handle().detach(async move {
            loop {
                if table.held.borrow().is_empty() && table.told.borrow().is_empty() {
                    table.began.listen().await;
                }
                if !table.is_urgent.get() {
                    future::or(table.urged.listen(), handle.sleep(ROUND)).await;
                }
                if table.is_urgent.take() {
                    handle.sleep(WRITER_DELAY).await;
                }
                let Some(pins) = weak.upgrade().filter(|it| !it.is_closed.get()) else { return };
                for (shard, named) in pins.due(handle.now()) {
                    if table.told.borrow().get(&shard).is_none_or(|it| it.again_at.is_some()) {
                        handle.detach(pins.clone().tell(shard, named));
                    }
                }
            }
        });
    }

    /// Pins a file that the leader has just shown.
    pub(crate) fn pin(&self, inode: InodeId, purpose: Purpose) -> Pin {
        let (table, key) = (self.table.clone(), (inode, purpose));
        let delay = if purpose == Purpose::Write { WRITER_DELAY } else { ROUND };
        table.held.borrow_mut().entry(key).or_insert((0, self.meta.handle().now() + delay)).0 += 1;
        table.began.notify(1);
        table.note_change(purpose);
        Pin { table, key }
    }

    /// Returns when the leaders know exactly which files this client has open for writing.
    pub(crate) async fn announce_writers(self: &Rc<Self>) {
        let now = self.meta.handle().now();
        let mut held = self.table.held.take();
        held.iter_mut().filter(|it| it.0.1 == Purpose::Write).for_each(|(_, it)| it.1 = now);
        self.table.held.replace(held);
        self.flush(now).await;
    }

    /// Ends the renewals, and names all pins that are left. Those are for forked children, which have until
    /// they expire to pin again.
    pub(crate) fn close(self: &Rc<Self>) -> impl Future<Output = ()> {
        self.is_closed.set(true);
        self.flush(self.meta.handle().now() + PIN_LIFETIME)
    }

    /// Names the pins that are due by a time, and waits a while for the leaders to answer.
    async fn flush(self: &Rc<Self>, due_by: Instant) {
        let calls = self.due(due_by).into_iter().map(|(shard, named)| {
            let (call, (done, finished)) =
                (self.clone().tell(shard, named), futures_channel::oneshot::channel());
            self.meta.handle().detach(async move {
                call.await;
                _ = done.send(());
            });
            finished
        });
        self.meta.handle().timeout(PATIENCE, join_all(Vec::from_iter(calls))).await;
    }

    /// Whether a leader may know of a writer of this file.
    pub(crate) fn has_named_writer(&self, inode: InodeId) -> bool {
        self.table.told.borrow().values().any(|it| it.named.contains(&(inode, Purpose::Write)))
    }

    /// The pins that are due by a time, for each shard that has not heard just those, or needs a renewal.
    fn due(&self, due_by: Instant) -> BTreeMap<GroupId, Named> {
        let (told, now) = (self.table.told.borrow(), self.meta.handle().now());
        let mut shards = BTreeMap::from_iter(told.keys().map(|&shard| (shard, Named::new())));
        for (&key, &(_, due)) in self.table.held.borrow().iter() {
            if due <= due_by && !key.0.is_read_only() {
                shards.entry(self.meta.shard_of(key.0.fileset())).or_default().insert(key);
            }
        }
        shards.retain(|shard, named| {
            told.get(shard)
                .is_none_or(|it| it.named != *named || it.again_at.is_some_and(|at| at <= now))
        });
        shards
    }

    fn tell(self: Rc<Self>, shard: GroupId, named: Named) -> impl Future<Output = ()> {
        let (table, started) = (self.table.clone(), self.meta.handle().now());
        if table.client.get() == 0 {
            table.client.set(self.meta.handle().random());
        }
        let round = table.round.replace(table.round.get() + 1);
        let of = |purpose| named.iter().filter(|it| it.1 == purpose).map(|it| it.0).collect();
        let (client, read, written) = (table.client.get(), of(Purpose::Read), of(Purpose::Write));
        let message = flashweave_proto::Pins { client, round, read, written };
        let is_empty = named.is_empty();
        let filesets = BTreeSet::from_iter(named.iter().map(|it| it.0.fileset()));
        table.told.borrow_mut().insert(shard, Told { round, named, again_at: None });
        async move {
            let outcome =
                self.meta.call(shard, Renew { pins: Some(message), ..Renew::default() }).await;
            if outcome.as_ref().is_err_and(|it| it.code() == Code::Moved) {
                drop(self.meta.maps().locate(&Vec::from_iter(filesets)).await);
            }
            let told = &mut *table.told.borrow_mut();
            match told.get_mut(&shard).filter(|it| it.round == round) {
                Some(_) if is_empty => _ = told.remove(&shard),
                Some(it) if outcome.is_ok() => it.again_at = Some(started + PIN_RENEWAL),
                Some(it) => it.again_at = Some(started + 2 * ROUND),
                None => {}
            }
        }
    }
}

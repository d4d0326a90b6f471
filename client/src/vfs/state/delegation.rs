//! The directories that are delegated to the mount, and what comes with them: a reserve of quota, inode
//! numbers, and the knowledge of which files nobody else has seen.
//!
//! The first change in a directory asks for its delegation. The mount gives that up when the directory is
//! idle, and gives up all of a shard's when any is recalled, since whoever looks into one directory of a
//! new tree will look into the others next.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use async_lock::Semaphore;
use flashweave_proto::limits::{MAX_ENDED_DELEGATIONS, RESERVED_INODES};
use flashweave_proto::{
    Amount, Code, Delegate, EndDelegation, FilesetId, GroupId, InodeId, ReserveInodes, Terms,
};

use super::leases::Leases;
use crate::data::write::ChangeLog;
use crate::meta::{MetaClient, Result};

/// A delegation that is not used for so long is given up. If the mount dies, others wait for those it has.
const IDLE: Duration = Duration::from_secs(10);
const ROUND: Duration = Duration::from_secs(1);
/// Changes are shown early only while the lease leaves this much time to commit them.
const MARGIN: Duration = Duration::from_secs(1);
/// For how long a directory is not asked for after a refusal, nor any of a shard after a recall.
const PAUSE: Duration = Duration::from_millis(250);
/// The same for a shard that delegates nothing, such as one that has yet to be upgraded.
const LONG_PAUSE: Duration = Duration::from_secs(5);
/// How many files are remembered as unseen.
const MAX_UNSEEN: usize = 1 << 16;

/// The directories that are delegated to this client.
pub(crate) struct Delegations {
    meta: Rc<MetaClient>,
    leases: Rc<Leases>,
    log: Rc<ChangeLog>,
    writes_behind: Cell<bool>,
    held: RefCell<BTreeMap<InodeId, Held>>,
    last_serial: Cell<u64>,
    /// The directories that were refused, and until when they are not asked for.
    refused: RefCell<BTreeMap<InodeId, Instant>>,
    shards: RefCell<BTreeMap<GroupId, Rc<Standing>>>,
    /// What this client has made, with its directory and that one's serial at the time.
    unseen: RefCell<BTreeMap<InodeId, (InodeId, u64)>>,
    /// The inode numbers that are reserved for new files.
    numbers: RefCell<BTreeMap<FilesetId, Range<u64>>>,
    has_upkeep: Cell<bool>,
}

struct Held {
    shard: GroupId,
    /// Differs each time that the directory is delegated.
    serial: u64,
    used_at: Instant,
    /// A name that the cache does not know has been looked up.
    has_missed: bool,
}

/// Where the mount stands with one shard.
struct Standing {
    /// Held while a delegation is asked for or ended, so that the shard sees those in order.
    turn: Semaphore,
    /// The directories that the shard is yet to be told the end of.
    ending: RefCell<BTreeSet<InodeId>>,
    recalls: Cell<u64>,
    paused_until: Cell<Option<Instant>>,
    /// What is left of the reserve, if the tenant has a quota.
    reserve: Cell<Option<Amount>>,
}

impl Delegations {
    pub(super) fn new(meta: &Rc<MetaClient>, leases: &Rc<Leases>, log: &Rc<ChangeLog>) -> Rc<Self> {
        Rc::new(Self {
            meta: meta.clone(),
            leases: leases.clone(),
            log: log.clone(),
            writes_behind: Cell::new(false),
            held: RefCell::default(),
            last_serial: Cell::new(0),
            refused: RefCell::default(),
            shards: RefCell::default(),
            unseen: RefCell::default(),
            numbers: RefCell::default(),
            has_upkeep: Cell::new(false),
        })
    }

    /// Whether `close` and `rename` do not wait either.
    pub(crate) fn writes_behind(&self) -> bool {
        self.writes_behind.get()
    }

    pub(crate) fn write_behind(&self) {
        self.writes_behind.set(true);
    }

    /// Waits for room in the log, and tries to get a directory's delegation, with a reserve of `needed`.
    /// It fails only if the cluster is out of reach.
    pub(crate) async fn prepare(
        self: &Rc<Self>,
        directory: InodeId,
        needed: Amount,
    ) -> Result<bool> {
        self.log.room().await;
        if !self.has(directory, needed) && self.may_ask(directory) {
            Box::pin(self.ask(directory, needed)).await?;
        }
        Ok(self.has(directory, needed))
    }

    pub(crate) fn holds(&self, directory: InodeId) -> bool {
        self.has(directory, Amount::default())
    }

    fn has(&self, directory: InodeId, needed: Amount) -> bool {
        let is_covered =
            |it: &Held| self.standing(it.shard).reserve.get().is_none_or(|it| it.covers(needed));
        self.held.borrow().get(&directory).is_some_and(is_covered)
            && self.leases.time_left() > MARGIN
    }

    /// Tells whether a step may be shown in a directory now, and if so takes `amount` from the reserve.
    pub(super) fn take(&self, directory: InodeId, amount: Amount) -> bool {
        let may = self.has(directory, amount);
        if let Some(held) = self.held.borrow_mut().get_mut(&directory).filter(|_| may) {
            held.used_at = self.meta.handle().now();
            self.standing(held.shard).reserve.update(|left| left.map(|it| it.minus(amount)));
        }
        may
    }

    /// Whether a directory is held, and this is the first call for it since it has been.
    pub(crate) fn take_first_miss(&self, directory: InodeId) -> bool {
        let held = &mut *self.held.borrow_mut();
        held.get_mut(&directory).is_some_and(|it| !std::mem::replace(&mut it.has_missed, true))
    }

    /// Notes that an inode, which nobody else has seen, has been given its only name in a directory.
    pub(super) fn note_unseen(&self, id: InodeId, directory: InodeId) {
        let unseen = &mut *self.unseen.borrow_mut();
        if unseen.len() == MAX_UNSEEN {
            unseen.pop_first();
        }
        unseen.extend(self.held.borrow().get(&directory).map(|it| (id, (directory, it.serial))));
    }

    /// The directory of an inode that this client has made, if nobody else can have seen the inode.
    pub(crate) fn unseen_in(&self, id: InodeId) -> Option<InodeId> {
        let (directory, serial) = *self.unseen.borrow().get(&id)?;
        self.held.borrow().get(&directory).filter(|it| it.serial == serial).map(|_| directory)
    }

    /// Notes that an inode is gone, or is getting a name where others may find it.
    pub(crate) fn note_seen(&self, id: InodeId) {
        self.unseen.borrow_mut().remove(&id);
    }

    /// A new directory is delegated along with its creation.
    pub(super) fn note_made(&self, directory: InodeId) {
        self.hold(self.meta.shard_of(directory.fileset()), directory);
    }

    /// A directory's delegation goes along with the directory.
    pub(super) fn note_removed(&self, directory: InodeId) {
        self.held.borrow_mut().remove(&directory);
    }

    /// A number for a new inode, or `None` if the shard gives none.
    pub(crate) async fn next_number(&self, beside: InodeId) -> Result<Option<InodeId>> {
        let next = || self.numbers.borrow_mut().get_mut(&beside.fileset())?.next();
        if let Some(number) = next() {
            return Ok(Some(number.into()));
        }
        let first = match Box::pin(self.meta.change(ReserveInodes { beside })).await {
            Err(failure) if failure.code() != Code::Unavailable => return Ok(None),
            first => first?.value,
        };
        self.numbers.borrow_mut().insert(beside.fileset(), first + 1..first + RESERVED_INODES);
        Ok(Some(first.into()))
    }

    /// Shows no more changes early in a shard, and gives its delegations up once the log is committed.
    /// The shard may take the `recalled` directory to be delegated even if this client does not.
    pub(super) fn end_all(self: &Rc<Self>, shard: GroupId, recalled: Option<InodeId>) {
        let standing = self.standing(shard);
        standing.recalls.update(|count| count + 1);
        recalled.inspect(|_| standing.paused_until.set(Some(self.meta.handle().now() + PAUSE)));
        self.end(shard, recalled, |_| true);
    }

    fn may_ask(&self, directory: InodeId) -> bool {
        let is_over = |until: Instant| until <= self.meta.handle().now();
        let standing = self.standing(self.meta.shard_of(directory.fileset()));
        !directory.is_read_only()
            && self.leases.time_left() > MARGIN
            && standing.paused_until.get().is_none_or(is_over)
            && self.refused.borrow().get(&directory).copied().is_none_or(is_over)
    }

    async fn ask(self: &Rc<Self>, directory: InodeId, needed: Amount) -> Result<()> {
        let shard = self.meta.shard_of(directory.fileset());
        let standing = self.standing(shard);
        let _turn = standing.turn.acquire().await;
        if self.has(directory, needed) || !self.may_ask(directory) {
            return Ok(());
        }
        // The shard must know of the directory, and of what has been drawn from the reserve. And steps
        // from an earlier delegation must not pass for steps of this one.
        if self.held.borrow().contains_key(&directory) || !standing.ending.borrow().is_empty() {
            self.log.flush().await;
        }
        let (recalls, asked_ns) = (standing.recalls.get(), self.meta.handle().unix_nanos());
        let cache_client = self.leases.cursor(shard).cache_client;
        // Whatever comes of the call, and even if it is cancelled, the shard may have granted it.
        standing.ending.borrow_mut().insert(directory);
        let ask = Delegate { cache_client, directory, with_bytes: self.writes_behind() };
        let answer = self.meta.change_in(shard, ask).await;
        let now = self.meta.handle().now();
        match answer {
            Ok(_) if standing.recalls.get() != recalls => {}
            Ok(Terms { added, unix_ns, max_unsent }) => {
                standing.ending.borrow_mut().remove(&directory);
                standing.reserve.update(|left| added.map(|it| it.plus(left.unwrap_or_default())));
                unix_ns.inspect(|&it| self.meta.learn_leader_time(it, asked_ns));
                self.log.set_limit(max_unsent);
                self.hold(shard, directory);
            }
            Err(failure) => match failure.code() {
                Code::Unavailable => return Err(failure),
                Code::WouldBlock | Code::Delegated | Code::NotFound => {
                    standing.ending.borrow_mut().remove(&directory);
                }
                Code::Unsupported | Code::Invalid => {
                    standing.paused_until.set(Some(now + LONG_PAUSE))
                }
                _ => standing.paused_until.set(Some(now + PAUSE)),
            },
        }
        if !self.has(directory, needed) {
            self.refused.borrow_mut().insert(directory, now + PAUSE);
        }
        self.start_upkeep();
        Ok(())
    }

    fn hold(&self, shard: GroupId, directory: InodeId) {
        let serial = self.last_serial.replace(self.last_serial.get() + 1);
        let new = Held { shard, serial, used_at: self.meta.handle().now(), has_missed: false };
        self.held.borrow_mut().entry(directory).or_insert(new);
    }

    fn standing(&self, shard: GroupId) -> Rc<Standing> {
        let new = || {
            let (ending, recalls, paused_until, reserve) = Default::default();
            Rc::new(Standing { turn: Semaphore::new(1), ending, recalls, paused_until, reserve })
        };
        self.shards.borrow_mut().entry(shard).or_insert_with(new).clone()
    }

    fn end(self: &Rc<Self>, shard: GroupId, also: Option<InodeId>, is_due: impl Fn(&Held) -> bool) {
        let (standing, held) = (self.standing(shard), &mut *self.held.borrow_mut());
        let due = held.extract_if(.., |_, it| it.shard == shard && is_due(it)).map(|it| it.0);
        standing.ending.borrow_mut().extend(due.chain(also));
        // A call that is under way has put its directory there, and may take it away again.
        if !standing.ending.borrow().is_empty() {
            self.meta.handle().detach(self.clone().tell_ends(shard));
        }
    }

    async fn tell_ends(self: Rc<Self>, shard: GroupId) {
        let standing = self.standing(shard);
        let _turn = standing.turn.acquire().await;
        while !standing.ending.borrow().is_empty() {
            let next = || standing.ending.borrow_mut().pop_first();
            let directories = Vec::from_iter(std::iter::from_fn(next).take(MAX_ENDED_DELEGATIONS));
            directories.iter().for_each(|&it| self.note_removed(it));
            let is_last = standing.ending.borrow().is_empty()
                && self.held.borrow().values().all(|it| it.shard != shard);
            is_last.then(|| standing.reserve.take());
            self.log.flush().await;
            let cache_client = self.leases.cursor(shard).cache_client;
            let end = EndDelegation { cache_client, directories, releases_reserve: Some(is_last) };
            // If this fails, the shard recalls the directories when somebody needs them.
            drop(self.meta.change_in(shard, end).await);
        }
    }

    /// Gives idle directories up, for as long as any is held or refused.
    fn start_upkeep(self: &Rc<Self>) {
        if self.has_upkeep.replace(true) {
            return;
        }
        let (weak, handle) = (Rc::downgrade(self), self.meta.handle().clone());
        self.meta.handle().detach(async move {
            loop {
                handle.sleep(ROUND).await;
                if !weak.upgrade().is_some_and(|own| own.tidy(handle.now())) {
                    return;
                }
            }
        });
    }

    /// Tells whether there is more to do later.
    fn tidy(self: &Rc<Self>, now: Instant) -> bool {
        self.refused.borrow_mut().retain(|_, until| now < *until);
        for shard in self.leases.shards() {
            let is_free = self.standing(shard).turn.try_acquire().is_some();
            is_free.then(|| self.end(shard, None, |it| now - it.used_at > IDLE));
        }
        if self.held.borrow().is_empty() {
            self.unseen.take();
        }
        self.has_upkeep.set(!self.held.borrow().is_empty() || !self.refused.borrow().is_empty());
        self.has_upkeep.get()
    }

    /// Forgets all delegations, when the client is about to end.
    pub(super) fn stop(&self) {
        self.held.take();
    }
}

//! One replica of one Raft group.
//!
//! Four tasks share it. `drive` feeds Raft and sends its messages. `persist` writes the log, away
//! from the reactor, so that heartbeats go on during a slow sync and whatever arrives meanwhile
//! shares the next one. `apply` runs committed entries through the state machine, and `write_back`
//! puts their changes into the store's file.

mod apply;
mod drive;
mod lead;
mod members;
mod outbox;
mod persist;
mod snapshot;
mod write_back;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::mem;
use std::ops::RangeInclusive;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;

use async_lock::Semaphore;
use event_listener::Event;
use flashweave_proto::limits::MAX_CHANGE_BYTES;
use flashweave_proto::{
    Code, Command, Failure, GroupId, LogEntry, LogPosition, Origin, RaftEntry, RaftMessage, Reply,
    SnapshotChunk, StoreIdentity,
};
use flashweave_reactor::Handle;
use futures_channel::oneshot;
use futures_lite::future;
use prost::Message;
use raft::eraftpb::ConfChange;
use raft::{RawNode, StateRole};

pub use self::lead::Standing;
use self::outbox::Outbox;
use self::persist::Unsaved;
use self::snapshot::{Incoming, Outgoing};
use crate::log::{Entries, LogFile};
use crate::store::Store;
use crate::{Error, Membership, Stored, Touched, View, wire};

/// What one entry has changed.
pub struct Effects {
    /// The client's request that the entry came from, if any.
    pub origin: Option<Origin>,
    /// The records that it wrote or deleted.
    pub touched: Vec<Touched>,
}

/// A batch of entries that a replica has just applied.
pub struct Applied {
    /// Their places in the log.
    pub indexes: RangeInclusive<u64>,
    /// The term in which the replica leads, if it does.
    pub leading_term: Option<u64>,
    /// What each has changed.
    pub effects: Vec<Effects>,
}

type Observer = Box<dyn Fn(&Group, Applied) -> Result<(), Error>>;

/// How a replica reaches the others.
pub trait Transport {
    /// Sends a message. It may be lost.
    fn send(&self, address: &str, message: RaftMessage);

    /// Sends a part of a snapshot, and tells whether it was taken.
    fn send_chunk(
        &self,
        address: String,
        group: GroupId,
        chunk: SnapshotChunk,
    ) -> Pin<Box<dyn Future<Output = bool> + '_>>;
}

/// One replica of one Raft group. Nothing happens until [`Group::run`] is polled.
pub struct Group {
    handle: Handle,
    membership: Membership,
    identity: StoreIdentity,
    transport: Rc<dyn Transport>,
    /// Where other replicas have said that they are.
    heard_addresses: RefCell<BTreeMap<u64, String>>,
    /// The log is compacted when it has grown by this much.
    log_bytes: u64,
    raft: RefCell<RawNode<Entries>>,
    store: Arc<Store>,
    /// Held while the store's file is written.
    store_turn: Semaphore,
    /// Held while entries are applied, or a snapshot takes the records' place.
    apply_turn: Semaphore,
    log_file: Cell<Option<LogFile>>,

    /// The term in which this replica leads, or zero.
    leads_in: Cell<u64>,
    /// The callers that wait for their entries, by log index. Raft's `max_uncommitted_size` and the
    /// limit on each connection's calls bound them.
    proposals: RefCell<BTreeMap<u64, oneshot::Sender<Reply>>>,
    reads: RefCell<Reads>,
    outbox: RefCell<Outbox>,
    unsaved: RefCell<Unsaved>,
    /// Committed entries that wait for the store. They share their data with the log in memory,
    /// which keeps every entry until it has been applied, so this is never the longer of the two.
    unapplied: RefCell<Vec<RaftEntry>>,
    wants_checkpoint: Cell<bool>,
    members_are_durable: Cell<bool>,
    was_current: Cell<bool>,
    incoming: Cell<Incoming>,
    /// The followers that are being sent a snapshot, or just were.
    outgoing: RefCell<BTreeMap<u64, Outgoing>>,
    failure: RefCell<Option<Error>>,
    /// A heartbeat has shown that this replica lacks entries which it had acknowledged.
    is_forgetful: Cell<bool>,
    observer: OnceCell<Observer>,

    raft_has_work: Event,
    log_has_work: Event,
    store_has_work: Event,
    table_has_work: Event,
    /// Entries were applied or written back, or the role changed.
    progressed: Event,
    role_changed: Event,
}

/// Readers that wait to learn how far the store must have come. Each is a call in progress, and the
/// limit on each connection's calls bounds them.
#[derive(Default)]
struct Reads {
    unasked: Vec<oneshot::Sender<u64>>,
    asked: BTreeMap<u64, Vec<oneshot::Sender<u64>>>,
    last_round: u64,
}

impl Group {
    /// A replica that is ready to run.
    pub fn new(
        handle: &Handle,
        stored: Stored,
        transport: Rc<dyn Transport>,
        log_bytes: u64,
    ) -> Result<Rc<Self>, Error> {
        let Stored { membership, identity, store, log_file, entries } = stored;
        let raft_id = identity.raft_id.unwrap_or(identity.node);
        let raft = RawNode::new(
            &drive::raft_config(membership.group, raft_id, entries.applied.index),
            entries,
            &slog::Logger::root(slog::Discard, slog::o!()),
        );
        Ok(Rc::new(Self {
            handle: handle.clone(),
            membership,
            identity,
            transport,
            heard_addresses: RefCell::default(),
            log_bytes,
            raft: RefCell::new(raft.map_err(|error| Error::Damaged(error.to_string()))?),
            store: Arc::new(store),
            store_turn: Semaphore::new(1),
            apply_turn: Semaphore::new(1),
            log_file: Cell::new(Some(log_file)),
            leads_in: Cell::new(0),
            proposals: RefCell::default(),
            reads: RefCell::default(),
            outbox: RefCell::default(),
            unsaved: RefCell::default(),
            unapplied: RefCell::default(),
            wants_checkpoint: Cell::new(false),
            members_are_durable: Cell::new(true),
            was_current: Cell::new(false),
            incoming: Cell::default(),
            outgoing: RefCell::default(),
            failure: RefCell::default(),
            is_forgetful: Cell::new(false),
            observer: OnceCell::new(),
            raft_has_work: Event::new(),
            log_has_work: Event::new(),
            store_has_work: Event::new(),
            table_has_work: Event::new(),
            progressed: Event::new(),
            role_changed: Event::new(),
        }))
    }

    /// Runs the replica until it cannot go on.
    pub async fn run(self: Rc<Self>) -> Error {
        let persist = self.handle.spawn(self.clone().persist());
        let apply = self.handle.spawn(self.clone().apply());
        let patrol = self.handle.spawn(self.clone().patrol());
        let write_back = self.handle.spawn(self.clone().write_back());
        let store = future::or(apply, future::or(write_back, patrol));
        let Err(error) = future::or(future::or(persist, store), self.drive()).await;
        self.store.check().err().unwrap_or(error)
    }

    /// Which group it is.
    pub fn id(&self) -> GroupId {
        self.membership.group
    }

    /// How far this replica's store has come.
    pub fn applied(&self) -> LogPosition {
        self.raft.borrow().store().applied
    }

    /// Whether it leads, and has applied all that earlier leaders committed.
    pub fn is_leading(&self) -> bool {
        self.leads_in.get() != 0 && self.applied().term == self.leads_in.get()
    }

    /// The term in which it leads, if it does.
    pub fn leading_term(&self) -> Option<u64> {
        self.is_leading().then(|| self.leads_in.get())
    }

    /// The group's feature level, as far as this replica has come.
    pub fn level(&self) -> u32 {
        self.store.level()
    }

    /// Sets the function that is called as soon as entries have been applied, before anyone has
    /// read their results or had their replies. A leader's first call of a term comes as it starts
    /// to lead.
    pub fn observe(&self, observer: impl Fn(&Self, Applied) -> Result<(), Error> + 'static) {
        assert!(self.observer.set(Box::new(observer)).is_ok(), "a group has one observer");
    }

    /// Waits until it leads, and runs `duties` until it no longer does.
    pub async fn while_leading(&self, duties: impl Future<Output = ()>) {
        self.wait_until(|| self.is_leading()).await;
        future::or(self.deposed(), duties).await;
    }

    /// Waits until the term in which it now leads is over.
    pub async fn deposed(&self) {
        let term = self.leads_in.get();
        while term != 0 && self.leads_in.get() == term {
            self.role_changed.listen().await;
        }
    }

    /// Waits until `condition` holds. It is looked at whenever entries have been applied.
    pub async fn wait_until(&self, condition: impl Fn() -> bool) {
        while !condition() {
            self.progressed.listen().await;
        }
    }

    /// Fails unless it leads. A new leader first catches up.
    pub async fn check_leading(&self) -> Result<(), Failure> {
        self.wait_until(|| self.leads_in.get() == 0 || self.is_leading()).await;
        if self.is_leading() { Ok(()) } else { Err(self.not_leader()) }
    }

    /// This replica's records, which may lag behind the group's.
    pub fn view(&self) -> Result<View, Error> {
        self.store.view()
    }

    /// The records, with every change that was committed before the call.
    pub async fn read(&self) -> Result<View, Failure> {
        self.check_leading().await?;
        let (sender, receiver) = oneshot::channel();
        self.reads.borrow_mut().unasked.push(sender);
        self.raft_has_work.notify(1);
        let index = receiver.await.map_err(|_| self.not_leader())?;
        self.wait_until(|| self.applied().index >= index).await;
        Ok(self.view()?)
    }

    /// Commits and applies a command. After [`Code::NotLeader`] it may yet be applied.
    pub async fn propose(
        &self,
        origin: Option<Origin>,
        command: Command,
    ) -> Result<Reply, Failure> {
        if command.encoded_len() > MAX_CHANGE_BYTES {
            return Err(Failure::new(
                Code::TooLarge,
                format!("a change has at most {MAX_CHANGE_BYTES} bytes"),
            ));
        }
        self.check_leading().await?;
        let changes_members = matches!(command, Command::Members(_));
        let entry = LogEntry {
            feature_level: command.level_in(self.level())?,
            time_ns: self.handle.unix_nanos(),
            origin,
            command: Some(command),
        };
        let (sender, receiver) = oneshot::channel();
        let index = self.with_raft(|raft| {
            match changes_members {
                true => raft.propose_conf_change(entry.encode_to_vec(), ConfChange::default()),
                false => raft.propose(Vec::new(), entry.encode_to_vec()),
            }
            .map(|()| raft.raft.raft_log.last_index())
        });
        self.proposals.borrow_mut().insert(index.map_err(|_| self.not_leader())?, sender);
        receiver.await.map_err(|_| self.not_leader())
    }

    /// Takes a message from another replica.
    pub fn step(&self, message: RaftMessage) {
        if message.snapshot.is_none() {
            self.step_checked(message);
        }
    }

    fn step_checked(&self, message: RaftMessage) {
        self.with_raft(|raft| match wire::check(&message, &raft.store().members, &raft.raft) {
            // Messages for this node's previous replica may still be on their way, and need no
            // warning.
            Err(_) if message.to != raft.raft.id && self.identity.raft_id.is_some() => {}
            Err(reason) => {
                tracing::warn!("ignored a Raft message from node {}: {reason}", message.from)
            }
            Ok(()) if wire::shows_loss(&message, &raft.raft) => self.is_forgetful.set(true),
            Ok(()) => {
                message.from_address.iter().for_each(|it| self.hear_from(message.from, it));
                // Raft refuses only what it should ignore.
                drop(raft.step(wire::message_to_raft(message)));
            }
        });
    }

    /// Acts on Raft, and keeps the role in step with it.
    fn with_raft<T>(&self, action: impl FnOnce(&mut RawNode<Entries>) -> T) -> T {
        let mut raft = self.raft.borrow_mut();
        let output = action(&mut raft);
        let leads_in = if raft.raft.state == StateRole::Leader { raft.raft.term } else { 0 };
        if self.leads_in.replace(leads_in) != leads_in {
            tracing::info!(
                "{} group {} in term {}",
                if leads_in == 0 { "follows in" } else { "leads" },
                self.id(),
                raft.raft.term
            );
            self.proposals.take();
            let reads = &mut *self.reads.borrow_mut();
            drop((mem::take(&mut reads.unasked), mem::take(&mut reads.asked)));
            self.progressed.notify(usize::MAX);
            self.role_changed.notify(usize::MAX);
        }
        self.raft_has_work.notify(1);
        output
    }

    fn not_leader(&self) -> Failure {
        let raft = &self.raft.borrow().raft;
        // A replica with no vote holds no election, and so never forgets its last leader.
        let is_recent = raft.election_elapsed <= drive::ELECTION_TICKS.end;
        // A removed replica names any voter, since it may be the only node that an old cluster file
        // lists.
        let (members, voters) = (&raft.store().members, raft.store().members.ids(true));
        let any = || voters.get(self.handle.random() as usize % voters.len().max(1)).copied();
        let guide =
            if members.is_retired(raft.id) { any() } else { is_recent.then_some(raft.leader_id) };
        let leader = guide.and_then(|id| self.address(id));
        Failure { leader, ..Code::NotLeader.into() }
    }
}

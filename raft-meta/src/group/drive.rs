//! Ticking Raft, and carrying out what it asks for.

use std::cmp::Reverse;
use std::convert::Infallible;
use std::mem;
use std::rc::Rc;
use std::time::Duration;

use flashweave_proto::{GroupId, StoreIdentity};
use flashweave_reactor::Sleep;
use futures_lite::future;
use raft::eraftpb::{Message, MessageType};
use raft::{Config, RawNode, Ready};

use super::Group;
use crate::log::Entries;
use crate::{Error, wire};

const TICK: Duration = Duration::from_millis(100);
const HEARTBEAT_TICKS: usize = 2;
/// The range of the election time-out. Two rounds fit in the three seconds that a failover may
/// take.
pub(super) const ELECTION_TICKS: std::ops::Range<usize> = 7..12;
/// A new cluster's first node stands for election on each of its first ticks, so that nobody waits.
const FOUNDING_TICKS: usize = 5;

pub(super) fn raft_config(group: GroupId, id: u64, applied: u64) -> Config {
    Config {
        id,
        applied,
        heartbeat_tick: HEARTBEAT_TICKS,
        election_tick: ELECTION_TICKS.start,
        min_election_tick: ELECTION_TICKS.start,
        max_election_tick: ELECTION_TICKS.end,
        pre_vote: true,
        check_quorum: true,
        // A shard's followers learn of a commit with the next entry or heartbeat. The registry's
        // are read by whichever node leads the shard.
        skip_bcast_commit: group != GroupId::REGISTRY,
        max_size_per_msg: 1 << 20,
        max_inflight_msgs: 256,
        max_uncommitted_size: 64 << 20,
        max_committed_size_per_ready: 4 << 20,
        ..Config::default()
    }
}

impl Group {
    pub(super) async fn drive(self: &Rc<Self>) -> Result<Infallible, Error> {
        let mut clock = Clock::default();
        let mut next_tick = self.handle.sleep(Duration::ZERO);
        let mut next_release = None;
        loop {
            if let Some(error) = self.failure.take() {
                return Err(error);
            }
            self.store.check()?;
            if self.is_forgetful.get() {
                return Err(self.condemn("the Raft log lacks entries that it once had").await?);
            }
            if self.handle.now() >= next_tick.deadline() {
                self.with_raft(|raft| self.tick(raft, &mut clock));
                // Ticks that a stall has missed are not made up for, since no heartbeat could be
                // received during it either.
                next_tick = self.handle.sleep(TICK);
            }
            self.ask_read_index();
            while self.raft.borrow().has_ready() {
                let mut ready = self.raft.borrow_mut().ready();
                let messages = ready.take_messages();
                self.take_on(ready);
                self.send_thriftily(messages);
            }
            let (due, next) = self.outbox.borrow_mut().take_due(self.handle.now());
            self.send(due);
            if next != next_release.as_ref().map(Sleep::deadline) {
                next_release = next.map(|at| self.handle.sleep_until(at));
            }
            let timer = next_release.as_mut().unwrap_or(&mut next_tick);
            future::or(self.raft_has_work.listen(), timer).await;
        }
    }

    /// Marks the store as damaged for good, for a kind of damage that nothing in the files would
    /// show.
    async fn condemn(&self, reason: &str) -> Result<Error, Error> {
        let _turn = self.store_turn.acquire().await;
        let identity = StoreIdentity { condemned: Some(reason.into()), ..self.identity.clone() };
        let store = self.store.clone();
        self.handle.blocking(move || store.claim(&identity)).await?;
        Ok(Error::Damaged(reason.into()))
    }

    fn tick(&self, raft: &mut RawNode<Entries>, clock: &mut Clock) {
        // While a snapshot is being installed, an election would look for entries that are gone.
        let log = &raft.raft.raft_log;
        if log.applied + 1 < log.first_index() {
            return;
        }
        // The time-out is drawn here, because Raft's own generator would keep a simulation from
        // replaying.
        let round = (raft.raft.term, raft.raft.election_elapsed);
        if round.0 != clock.term || round.1 == 0 || clock.timeout == 0 {
            clock.term = round.0;
            clock.timeout =
                ELECTION_TICKS.start + self.handle.random() as usize % ELECTION_TICKS.len();
        }
        raft.raft.set_randomized_election_timeout(clock.timeout);
        raft.tick();
        let (voters, own) = (raft.store().members.ids(true), raft.raft.id);
        let founding = raft.raft.term == 0
            && voters.iter().min() == Some(&own)
            && clock.ticks < FOUNDING_TICKS;
        if raft.raft.leader_id == raft::INVALID_ID && (founding || voters == [own]) {
            drop(raft.campaign());
        }
        clock.ticks += 1;
    }

    /// All readers that have come since the last round share one round of heartbeats.
    fn ask_read_index(&self) {
        let reads = &mut *self.reads.borrow_mut();
        if !reads.unasked.is_empty() {
            reads.last_round += 1;
            reads.asked.insert(reads.last_round, mem::take(&mut reads.unasked));
            self.raft.borrow_mut().read_index(reads.last_round.to_be_bytes().to_vec());
        }
    }

    /// Hands a `Ready`'s parts to the tasks that deal with them.
    fn take_on(&self, mut ready: Ready) {
        let mut raft = self.raft.borrow_mut();
        self.unsaved.borrow_mut().add(&mut ready, raft.mut_store());
        self.log_has_work.notify(1);
        if !ready.committed_entries().is_empty() {
            self.unapplied
                .borrow_mut()
                .extend(ready.take_committed_entries().into_iter().map(wire::entry_from_raft));
            self.store_has_work.notify(1);
        }
        for state in ready.take_read_states() {
            let round = state.request_ctx.try_into().map_or(0, u64::from_be_bytes);
            let readers = self.reads.borrow_mut().asked.remove(&round).into_iter().flatten();
            readers.for_each(|reader| _ = reader.send(state.index));
        }
        raft.advance_append_async(ready);
    }

    /// Sends a leader's messages, and leaves those that no quorum needs to the outbox.
    fn send_thriftily(self: &Rc<Self>, messages: Vec<Message>) {
        if !messages.is_empty() {
            let (spare, now) = (spare_followers(&self.raft.borrow()), self.handle.now());
            let urgent = self.outbox.borrow_mut().sort(messages, &spare, now);
            self.send(urgent);
        }
    }

    pub(super) fn send(self: &Rc<Self>, messages: Vec<Message>) {
        for message in messages {
            let is_snapshot = message.msg_type == MessageType::MsgSnapshot;
            let mut message = wire::message_from_raft(self.id(), message);
            message.from_address = Some(self.membership.own.address.clone());
            let address = self.address(message.to).unwrap_or_default();
            match is_snapshot {
                true => self.start_snapshot(address, message),
                false => self.transport.send(&address, message),
            }
        }
    }
}

/// The voters that a quorum can do without, which are those that are furthest behind.
fn spare_followers(raft: &RawNode<Entries>) -> Vec<u64> {
    let mut voters = raft.store().members.ids(true);
    let needed = voters.len() / 2 + 1;
    voters.sort_by_key(|&id| {
        let progress = raft.raft.prs().get(id).map(|it| (it.matched, it.recent_active));
        Reverse((id == raft.raft.id, progress, id))
    });
    voters.split_off(needed.min(voters.len()))
}

#[derive(Default)]
struct Clock {
    ticks: usize,
    term: u64,
    timeout: usize,
}

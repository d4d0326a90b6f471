//! What a node knows of one target, and the calls that manage it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use flashweave_proto::{
    Admit, AdmitWriter, AdmittedWriter, AmendAllowList, Cluster, ClusterMap, Code, Confine, Drive,
    Failure, GetAccess, GroupId, Leases, Measure, Probe, Rpc, ShardVersion, StoredAccess,
    TargetActivity, TargetId, TargetReport, WriterId,
};
use flashweave_raft_meta::{AllowList, Group};
use flashweave_reactor::{Handle, Turnstile};
use flashweave_rpc::{Credentials, Peer};
use futures_lite::future;

use crate::targets::held_segments::{HeldSegments, confines};
use crate::targets::writers::WriterLedger;

/// A target that takes longer than this to say how it is, is placed around.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// A target that takes longer than this to admit or fence a writer is placed around.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// A fence waits for a sync of each drive, so a target that answers probes gets as long as
/// for a Flush.
pub(crate) const ADMIT_TIMEOUT: Duration = Duration::from_secs(10);

/// One shard's link to one target, with the target's last answer.
pub(crate) struct Watch {
    handle: Handle,
    peer: Peer,
    name: String,
    /// Its last answer, unless it has failed to answer a probe since.
    report: RefCell<Option<Rc<TargetReport>>>,
    asked_at: Cell<Option<Instant>>,
    /// It has yet to take the last allow-list that was sent, so nobody new can write to it.
    is_stuck: Cell<bool>,
    admitting: Turnstile<Failure>,
    /// How often the target may have missed a change to a writer's leases.
    doubts: Cell<u64>,
    /// The count of doubts and the shard's term, as they were when the target was last sent all
    /// leases.
    leases_sent: Cell<Option<(u64, u64)>>,
    /// The last allow-list that the target has answered, if this node led when it read that.
    listed: Cell<Option<Listed>>,
    /// The revoked writers that the target has fenced, until the log says so.
    fenced: RefCell<BTreeSet<WriterId>>,
}

/// An allow-list's version, with the term and the log index that it was read at.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Listed {
    term: u64,
    index: u64,
    version: u64,
}

impl Listed {
    fn of(list: &AllowList, shard: &Group) -> Option<Self> {
        let term = shard.leading_term()?;
        Some(Self { term, index: shard.applied().index, version: list.version })
    }
}

/// Where one target's allow-list comes from.
#[derive(Clone, Copy)]
pub(crate) struct ListSource<'a> {
    pub(crate) map: &'a ClusterMap,
    pub(crate) shard: &'a Group,
    pub(crate) ledger: &'a WriterLedger,
    pub(crate) target: TargetId,
}

pub(crate) fn parse_address(text: &str) -> Result<SocketAddr, Failure> {
    text.parse().map_err(|_| Failure::new(Code::Invalid, format!("{text:.64?} is not an address")))
}

impl Watch {
    pub(crate) fn new(
        handle: &Handle,
        address: SocketAddr,
        credentials: &Rc<Credentials>,
        name: &str,
    ) -> Self {
        let (report, asked_at, is_stuck, admitting, doubts, leases_sent) = Default::default();
        Self {
            handle: handle.clone(),
            peer: Peer::new(handle, address, credentials),
            name: name.to_owned(),
            report,
            asked_at,
            is_stuck,
            admitting,
            doubts,
            leases_sent,
            listed: Cell::default(),
            fenced: RefCell::default(),
        }
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.peer.address()
    }

    /// The target's report, or `None` if it is silent. It is asked unless it was within `max_age`.
    pub(crate) async fn report(&self, max_age: Duration) -> Option<Rc<TargetReport>> {
        if self.asked_at.get().is_none_or(|asked| self.handle.now() - asked >= max_age) {
            return match self.call_within(Probe {}, PROBE_TIMEOUT).await {
                Ok(report) => Some(report),
                Err(failure) => {
                    self.asked_at.set(Some(self.handle.now()));
                    if self.report.take().is_some() {
                        tracing::warn!("target {} does not answer: {failure}", self.name);
                    }
                    None
                }
            };
        }
        self.last_report()
    }

    pub(crate) async fn measure(&self) -> Result<TargetActivity, Failure> {
        self.peer.call(GroupId::REGISTRY, Measure {}, PROBE_TIMEOUT).await
    }

    /// The keys and hosts that the target lets in, unless its release cannot say.
    pub(crate) async fn stored_access(&self) -> Result<Option<StoredAccess>, Failure> {
        unless_unknown(self.peer.call(GroupId::REGISTRY, GetAccess {}, CALL_TIMEOUT).await)
    }

    pub(crate) fn last_report(&self) -> Option<Rc<TargetReport>> {
        self.report.borrow().clone()
    }

    /// When the target last showed that it takes writes, if it still seems to.
    pub(crate) fn writable_at(&self) -> Option<Instant> {
        self.asked_at.get().filter(|_| self.report.borrow().is_some() && !self.is_stuck.get())
    }

    pub(crate) async fn call(
        &self,
        call: impl Rpc<Reply = TargetReport>,
    ) -> Result<Rc<TargetReport>, Failure> {
        self.call_within(call, CALL_TIMEOUT).await
    }

    async fn call_within(
        &self,
        call: impl Rpc<Reply = TargetReport>,
        timeout: Duration,
    ) -> Result<Rc<TargetReport>, Failure> {
        let report = Rc::new(self.peer.call(GroupId::REGISTRY, call, timeout).await?);
        if report.info.name != self.name {
            let message = format!("target {:?} has its address", report.info.name);
            return Err(Failure::new(Code::Incompatible, message));
        }
        let was_asked = self.asked_at.replace(Some(self.handle.now())).is_some();
        if self.report.replace(Some(report.clone())).is_none() && was_asked {
            tracing::info!("target {} answers again", self.name);
        }
        Ok(report)
    }

    /// Returns when the target lets one writer in, which the allow-list has at this version.
    pub(crate) async fn admit_writer(
        &self,
        source: ListSource<'_>,
        version: u64,
        writer: AdmittedWriter,
        leases: Option<Leases>,
    ) -> Result<(), Failure> {
        let (list, doubts) =
            (ShardVersion { shard: source.shard.id(), version }, self.doubts.get());
        let (cluster_id, target) = (source.map.cluster.id, self.name.clone());
        let call = AdmitWriter { cluster_id, target, list, writer, leases };
        match self.while_it_answers(self.peer.call(GroupId::REGISTRY, call, ADMIT_TIMEOUT)).await {
            Ok(_) => Ok(()),
            Err(failure) if needs_whole_list(&failure) => {
                // Of the many writers that find this out at once, only the first need say so.
                if self.doubts.get() == doubts {
                    self.doubt_leases();
                    self.listed.take();
                }
                self.admit(source).await
            }
            Err(failure) => {
                self.is_stuck.set(true);
                Err(failure)
            }
        }
    }

    /// Brings the target's allow-list up to the shard's, unless it is known to be.
    pub(crate) async fn admit(&self, source: ListSource<'_>) -> Result<(), Failure> {
        let ListSource { shard, target, .. } = source;
        let version = shard.view()?.allow_list_version(target)?;
        let attempt = async {
            let in_force = |report: &Rc<TargetReport>| {
                report
                    .admitted
                    .iter()
                    .any(|list| list.shard == shard.id() && list.version >= version)
            };
            let is_in_force = self.report.borrow().as_ref().is_some_and(in_force);
            let is_answered = self.listed_in_term(shard).is_some_and(|it| it.version >= version);
            if self.is_stuck.get() || !is_in_force || !is_answered || self.lacks_leases(shard) {
                self.push_allow_list(source).await?;
            }
            Ok(())
        };
        self.admitting.pass(attempt).await
    }

    /// Sends the allow-list or its changes, and returns once the writers that are not on it have drained.
    ///
    /// A report cannot show that: it names a list's version as soon as the list is in force.
    pub(crate) async fn push_allow_list(&self, source: ListSource<'_>) -> Result<(), Failure> {
        loop {
            let is_whole = self.lacks_leases(source.shard);
            if is_whole || !self.push_changes(source).await? {
                self.push_whole_list(source, is_whole).await?;
            }
            // Its answer may be the first to show that it has restarted.
            if is_whole || !self.lacks_leases(source.shard) {
                return Ok(());
            }
        }
    }

    /// The revoked writers that the target has fenced.
    pub(crate) fn fenced(&self) -> Vec<WriterId> {
        self.fenced.borrow().iter().copied().collect()
    }

    /// Notes that the log has recorded these fences.
    pub(crate) fn forget_fenced(&self, writers: &[WriterId]) {
        writers.iter().for_each(|it| _ = self.fenced.borrow_mut().remove(it));
    }

    /// Sends what has changed since the list that the target last answered. It tells whether that
    /// could be done.
    async fn push_changes(&self, source: ListSource<'_>) -> Result<bool, Failure> {
        let ListSource { map, shard, ledger, target } = source;
        let Some(since) = self.listed_in_term(shard) else { return Ok(false) };
        let Some(mut changed) = ledger.changed_after(target, since.term, since.index) else {
            return Ok(false);
        };
        let list = shard.view()?.allow_list_among(target, changed.iter().copied())?;
        list.writers.iter().for_each(|it| _ = changed.remove(&it.writer));
        let amend = AmendAllowList {
            cluster_id: map.cluster.id,
            target: self.name.clone(),
            list: ShardVersion { shard: shard.id(), version: list.version },
            since: since.version,
            admitted: list.writers.clone(),
            removed: changed.into_iter().collect(),
            read_at: shard.applied().index,
        };
        match self.send_list(amend, shard, list).await {
            Err(failure) if needs_whole_list(&failure) => Ok(false),
            answer => answer.map(|()| true),
        }
    }

    /// Sends all writers, and with `is_whole` all of their leases too.
    async fn push_whole_list(&self, source: ListSource<'_>, is_whole: bool) -> Result<(), Failure> {
        let ListSource { map, shard, target, .. } = source;
        let (list, state) = (shard.view()?.allow_list(target)?, self.lease_state(shard));
        let leased = if is_whole { &list.writers[..] } else { &[] };
        let leases = confines(shard)
            .then(|| HeldSegments::read(shard, leased)?.leases_on(map, target, None));
        let admit = Admit {
            cluster_id: map.cluster.id,
            target: self.name.clone(),
            list: ShardVersion { shard: shard.id(), version: list.version },
            writers: list.writers.clone(),
            leases: leases.transpose()?.map(|it| Leases { is_whole, ..it }),
        };
        let answer = self.send_list(admit, shard, list).await;
        if answer.as_ref().is_err_and(needs_whole_list) {
            self.is_stuck.set(true);
        }
        answer?;
        if is_whole {
            self.leases_sent.set(Some(state));
        }
        Ok(())
    }

    /// Makes a call that puts `list` in force. That must have been read just now.
    async fn send_list(
        &self,
        call: impl Rpc<Reply = TargetReport>,
        shard: &Group,
        list: AllowList,
    ) -> Result<(), Failure> {
        let listed = Listed::of(&list, shard);
        match self.while_it_answers(self.call_within(call, ADMIT_TIMEOUT)).await {
            Ok(_) => self.is_stuck.set(false),
            Err(failure) => {
                // A stale list was merely overtaken by a newer one.
                if !needs_whole_list(&failure) {
                    self.is_stuck.set(failure.code() != Code::Stale);
                }
                return Err(failure);
            }
        }
        self.listed.set(self.listed.get().max(listed));
        self.fenced.borrow_mut().extend(list.revoked);
        Ok(())
    }

    /// The list that the target last answered, if this node has led ever since it read that. A
    /// deposed leader does not see the changes that it would have to name.
    fn listed_in_term(&self, shard: &Group) -> Option<Listed> {
        self.listed.get().filter(|it| Some(it.term) == shard.leading_term())
    }

    /// Replaces some writers' strips, and tells whether one that is given back was written to
    /// further than its writer says.
    pub(crate) async fn confine(
        &self,
        cluster: &Cluster,
        shard: GroupId,
        leases: Leases,
    ) -> Result<bool, Failure> {
        let call = Confine { cluster_id: cluster.id, target: self.name.clone(), shard, leases };
        let call = self.peer.call(GroupId::REGISTRY, call, ADMIT_TIMEOUT);
        let answer = unless_unknown(self.while_it_answers(call).await);
        if answer.is_err() {
            self.is_stuck.set(true);
        }
        Ok(answer?.is_some_and(|it| it.overran))
    }

    /// Notes that the target may have missed a change, so that all leases go with the next
    /// allow-list.
    pub(crate) fn doubt_leases(&self) {
        self.doubts.set(self.doubts.get() + 1);
    }

    fn lease_state(&self, shard: &Group) -> (u64, u64) {
        (self.doubts.get(), shard.applied().term)
    }

    fn lacks_leases(&self, shard: &Group) -> bool {
        let is_current = self.leases_sent.get() == Some(self.lease_state(shard));
        let lacks = |report: Rc<TargetReport>| {
            report
                .confinement
                .as_ref()
                .is_some_and(|it| !is_current || !it.shards.contains(&shard.id()))
        };
        confines(shard) && self.last_report().is_none_or(lacks)
    }

    /// Waits for a call that a writer needs, for as long as the target answers probes.
    async fn while_it_answers<T>(
        &self,
        call: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let silence = async {
            self.handle.sleep(CALL_TIMEOUT).await;
            self.is_stuck.set(true);
            while self.report.borrow().is_some() {
                self.handle.sleep(PROBE_TIMEOUT / 4).await;
            }
            Err(Failure::new(Code::Unavailable, format!("target {} does not answer", self.name)))
        };
        future::or(call, silence).await
    }
}

/// Whether a target has refused a part of an allow-list because it lacks the rest, or because its
/// release takes only whole lists.
fn needs_whole_list(failure: &Failure) -> bool {
    matches!(failure.code(), Code::NotFound | Code::Incompatible)
}

/// An answer, or none from a target whose release does not have the call.
fn unless_unknown<T>(answer: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match answer {
        Err(failure) if failure.code() == Code::Incompatible => Ok(None),
        answer => answer.map(Some),
    }
}

/// Whether a drive can take reads and writes, by its target's report.
pub(crate) fn serves(report: Option<&TargetReport>, drive: &Drive) -> bool {
    report.is_some_and(|report| report.configured > 0 && report.drive_works(drive))
}

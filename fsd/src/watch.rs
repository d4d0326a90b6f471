//! What a node knows of one target, and the calls that manage it.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use flashweave_proto::{
    Admit, Cluster, Code, Drive, Failure, GroupId, Probe, Rpc, ShardVersion, TargetId, TargetReport,
};
use flashweave_raft_meta::Group;
use flashweave_reactor::{Handle, Turnstile};
use flashweave_rpc::Peer;

/// A target that takes longer than this to answer is placed around.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Watch {
    handle: Handle,
    peer: Peer,
    name: String,
    /// Its answer to the last call, if it gave one.
    report: RefCell<Option<Rc<TargetReport>>>,
    asked_at: Cell<Option<Instant>>,
    admitting: Turnstile<Failure>,
}

pub(crate) fn parse_address(text: &str) -> Result<SocketAddr, Failure> {
    text.parse().map_err(|_| Failure::new(Code::Invalid, format!("{text:.64?} is not an address")))
}

impl Watch {
    pub(crate) fn new(handle: &Handle, address: SocketAddr, cluster: &str, name: &str) -> Self {
        let (report, asked_at, admitting) = Default::default();
        Self {
            handle: handle.clone(),
            peer: Peer::new(handle, address, cluster),
            name: name.to_owned(),
            report,
            asked_at,
            admitting,
        }
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.peer.address()
    }

    /// The target's report, or `None` if it is silent. It is asked unless it was within `max_age`.
    pub(crate) async fn report(&self, max_age: Duration) -> Option<Rc<TargetReport>> {
        if self.asked_at.get().is_none_or(|asked| self.handle.now() - asked >= max_age) {
            return self.call(Probe {}).await.ok();
        }
        self.report.borrow().clone()
    }

    pub(crate) async fn call(
        &self,
        call: impl Rpc<Reply = TargetReport>,
    ) -> Result<Rc<TargetReport>, Failure> {
        let answer =
            self.peer.call(GroupId::REGISTRY, call, CALL_TIMEOUT).await.and_then(|report| {
                match report.info.name == self.name {
                    true => Ok(Rc::new(report)),
                    false => Err(Failure::new(
                        Code::Incompatible,
                        format!("target {:?} has its address", report.info.name),
                    )),
                }
            });
        self.asked_at.set(Some(self.handle.now()));
        if let (Some(_), Err(failure)) =
            (self.report.replace(answer.as_ref().ok().cloned()), &answer)
        {
            tracing::warn!("target {} does not answer: {failure}", self.name);
        }
        answer
    }

    /// Brings the target's allow-list up to the shard's, unless it is known to be.
    pub(crate) async fn admit(
        &self,
        cluster: &Cluster,
        shard: &Group,
        target: TargetId,
    ) -> Result<(), Failure> {
        let version = shard.view()?.allow_list_version(target)?;
        let attempt = async {
            let in_force = |report: &Rc<TargetReport>| {
                report
                    .admitted
                    .iter()
                    .any(|list| list.shard == shard.id() && list.version >= version)
            };
            if !self.report.borrow().as_ref().is_some_and(in_force) {
                self.push_allow_list(cluster, shard, target).await?;
            }
            Ok(())
        };
        self.admitting.pass(attempt).await
    }

    /// Sends the allow-list, and returns it once the writers that are not on it have drained.
    ///
    /// A report does not prove as much: it names a version from when that is in force, drained or not.
    pub(crate) async fn push_allow_list(
        &self,
        cluster: &Cluster,
        shard: &Group,
        target: TargetId,
    ) -> Result<flashweave_raft_meta::AllowList, Failure> {
        let list = shard.view()?.allow_list(target)?;
        let writers =
            list.writers.iter().map(|&writer| cluster.writer_nqn(shard.id(), writer)).collect();
        let version = ShardVersion { shard: shard.id(), version: list.version };
        self.call(Admit {
            cluster_id: cluster.id,
            target: self.name.clone(),
            list: version,
            writers,
        })
        .await?;
        Ok(list)
    }
}

/// Whether a drive can take reads and writes, by its target's report.
pub(crate) fn serves(report: Option<&TargetReport>, drive: &Drive) -> bool {
    report.is_some_and(|report| report.configured > 0 && report.drive_works(drive))
}

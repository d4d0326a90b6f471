//! Calls to whichever node leads a Raft group.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use flashweave_config::Endpoint;
use flashweave_proto::limits::{MAX_CHANGE_BYTES, MAX_MEMBERS};
use flashweave_proto::{Call, Code, Failure, GroupId, Origin, Reply, Rpc, expect_reply};
use flashweave_reactor::Handle;

use crate::contact::LOOKUP_POLL;
use crate::{Contact, Credentials, Error};

/// How long the first attempt may take. A node that is merely slow gets longer each time.
const FIRST_ATTEMPT: Duration = Duration::from_millis(1500);
const LONGEST_ATTEMPT: Duration = Duration::from_secs(8);
const PAUSE: Duration = Duration::from_millis(25);
/// Some addresses may be those of nodes that have left.
const MAX_NODES: usize = 2 * MAX_MEMBERS;

/// The metadata nodes of one cluster.
pub struct Quorum {
    handle: Handle,
    credentials: Rc<Credentials>,
    timeout: Duration,
    nodes: RefCell<Vec<Rc<Contact>>>,
    /// For each group, the index in `nodes` to try next.
    guesses: RefCell<BTreeMap<GroupId, usize>>,
    operations: Cell<u64>,
}

impl Quorum {
    /// Starts from these nodes, at least one, and learns of others. A call gives up after `timeout`.
    pub fn new(
        handle: &Handle,
        credentials: &Rc<Credentials>,
        endpoints: &[impl Clone + Into<Endpoint>],
        timeout: Duration,
    ) -> Self {
        assert!(!endpoints.is_empty(), "a cluster has a metadata node");
        let nodes = endpoints
            .iter()
            .map(|it| Rc::new(Contact::new(handle, it.clone().into(), credentials)))
            .collect();
        Self {
            handle: handle.clone(),
            credentials: credentials.clone(),
            timeout,
            nodes: RefCell::new(nodes),
            guesses: RefCell::default(),
            operations: Cell::new(0),
        }
    }

    /// The reactor that it runs on.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Who it calls as.
    pub fn credentials(&self) -> &Rc<Credentials> {
        &self.credentials
    }

    /// How long a call keeps trying.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The metadata operations that it has been asked for. Retries do not count.
    pub fn operations(&self) -> u64 {
        self.operations.get()
    }

    /// Makes a call that is safe to repeat.
    pub async fn call<R: Rpc>(&self, group: GroupId, call: R) -> Result<R::Reply, Failure> {
        expect_reply(self.exchange(group, None, &call.into()).await?)
    }

    /// Makes a call of any type that is safe to repeat.
    pub async fn call_any(&self, group: GroupId, call: &Call) -> Result<Reply, Failure> {
        self.exchange(group, None, call).await?.into_result()
    }

    pub(crate) async fn exchange(
        &self,
        group: GroupId,
        origin: Option<Origin>,
        call: &Call,
    ) -> Result<Reply, Failure> {
        if call.encoded_len() > MAX_CHANGE_BYTES {
            let message = format!(
                "a request of {} bytes is over the limit of {MAX_CHANGE_BYTES}",
                call.encoded_len()
            );
            return Err(Failure::new(Code::TooLarge, message));
        }
        self.operations.set(self.operations.get() + call.operations());
        let (mut deadline, mut key) = (self.handle.now() + self.timeout, self.credentials.key());
        let mut patience = FIRST_ATTEMPT;
        let mut findings = BTreeMap::new();
        for attempt in 1.. {
            let index = self.guesses.borrow().get(&group).copied().unwrap_or(0);
            let node = self.nodes.borrow()[index].clone();
            let limit =
                patience.min(deadline.saturating_duration_since(self.handle.now())).max(PAUSE);
            let outcome = match node.peer() {
                Ok(peer) => peer.exchange(group, origin, call.clone(), limit).await,
                Err(unresolved) => Err(Error::Connection(unresolved.to_string())),
            };
            let finding = match outcome {
                Ok(Reply::Failure(failure)) if failure.code() == Code::NotLeader => failure,
                // The leader has kept the call for a while. That is no outage, however long it goes on.
                Ok(Reply::Failure(failure)) if failure.code() == Code::Throttled => {
                    deadline = self.handle.now() + self.timeout;
                    continue;
                }
                Ok(reply) => return Ok(reply),
                Err(Error::Refused(failure)) if failure.code() == Code::Denied => {
                    if !self.credentials.replace(&key) {
                        return Err(failure);
                    }
                    key = self.credentials.key();
                    continue;
                }
                Err(Error::Refused(failure)) => failure,
                Err(error) => {
                    if matches!(error, Error::TimedOut(_)) {
                        patience = LONGEST_ATTEMPT.min(patience * 3 / 2);
                    }
                    Failure::new(Code::Unavailable, error.to_string())
                }
            };
            self.redirect(group, index, finding.leader.as_deref());
            findings.insert(node.endpoint().clone(), finding);
            let nodes = self.nodes.borrow().len();
            let all_refuse =
                findings.values().filter(|finding| finding.code() == Code::Incompatible).count()
                    == nodes;
            if all_refuse || self.handle.now() >= deadline {
                break;
            }
            if attempt > nodes {
                self.handle.sleep(self.pause()).await;
            }
        }
        Err(self.no_quorum(group, &findings))
    }

    /// The pause between attempts. It is short while a call is only waiting for a first address.
    fn pause(&self) -> Duration {
        let nodes = self.nodes.borrow();
        let has_address = nodes.iter().any(|node| node.address().is_some());
        if !has_address && nodes.iter().any(|it| it.awaits_address()) { LOOKUP_POLL } else { PAUSE }
    }

    /// Adds a node to those that calls try, if there is room, and returns its place among them.
    pub fn learn_of(&self, address: &str) -> Option<usize> {
        let (address, mut nodes): (SocketAddr, _) =
            (address.parse().ok()?, self.nodes.borrow_mut());
        if nodes.len() < MAX_NODES && nodes.iter().all(|node| node.address() != Some(address)) {
            nodes.push(Rc::new(Contact::new(&self.handle, address.into(), &self.credentials)));
        }
        nodes.iter().position(|node| node.address() == Some(address))
    }

    /// Moves on from the node at `tried`, unless another call already has.
    fn redirect(&self, group: GroupId, tried: usize, hint: Option<&str>) {
        let hinted = hint.and_then(|address| self.learn_of(address));
        let mut guesses = self.guesses.borrow_mut();
        let guess = guesses.entry(group).or_default();
        if *guess == tried {
            *guess = hinted.unwrap_or((tried + 1) % self.nodes.borrow().len());
        }
    }

    fn no_quorum(&self, group: GroupId, findings: &BTreeMap<Endpoint, Failure>) -> Failure {
        let nodes: Vec<_> =
            findings.iter().map(|(address, finding)| format!("{address}: {finding}")).collect();
        let nodes = nodes.join("; ");
        if findings.values().all(|finding| finding.code() == Code::Incompatible) {
            return Failure::new(
                Code::Incompatible,
                format!("the metadata nodes refuse this client ({nodes})"),
            );
        }
        let timeout = self.timeout;
        // A node that is busy says that this client has too many connections, which is no outage.
        if let Some(refusal) = findings.values().find(|it| it.code() == Code::Busy) {
            return Failure::new(
                Code::Unavailable,
                format!("timed out after {timeout:?}: {refusal}"),
            );
        }
        let which = match group {
            GroupId::REGISTRY => String::new(),
            shard => format!(", and of those that have shard {}", shard.number()),
        };
        Failure::new(
            Code::Unavailable,
            format!(
                "no metadata quorum: timed out after {timeout:?} with no leader ({nodes}). A majority of the fsd nodes must be running{which}"
            ),
        )
    }
}

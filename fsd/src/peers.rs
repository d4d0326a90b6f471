//! The other metadata nodes, by their addresses or host names.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::time::{Duration, Instant};

use flashweave_config::Invalid;
use flashweave_proto::limits::MAX_MEMBERS;
use flashweave_proto::{
    Call, Code, Failure, GetReplica, GroupId, Member, RaftMessage, Rpc, SnapshotChunk,
};
use flashweave_raft_meta::Transport;
use flashweave_reactor::Handle;
use flashweave_rpc::{Contact, Credentials};

const CHUNK_TIMEOUT: Duration = Duration::from_secs(5);
/// A node that takes longer than this counts as down. The client must not give up first.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// Raft's messages have no replies, so nothing else would show that a connection carries nothing
/// any more: TCP backs off for minutes, and a flipped length makes the other end wait for
/// megabytes.
const CHECK_EVERY: Duration = Duration::from_secs(3);

/// One thread's connections to the other nodes.
pub(crate) struct Peers {
    handle: Handle,
    credentials: Rc<Credentials>,
    /// Each with the time that its connection was last checked.
    known: RefCell<BTreeMap<String, (Rc<Contact>, Instant)>>,
}

impl Peers {
    pub(crate) fn new(handle: &Handle, credentials: &Rc<Credentials>) -> Self {
        Self { handle: handle.clone(), credentials: credentials.clone(), known: RefCell::default() }
    }

    /// Makes one attempt at a call that any node answers at once.
    pub(crate) async fn ask<R: Rpc>(
        &self,
        address: &str,
        group: GroupId,
        call: R,
    ) -> Result<R::Reply, Failure> {
        self.ask_within(address, group, call, ANSWER_TIMEOUT).await
    }

    /// Makes one attempt at a call that may take a while.
    pub(crate) async fn ask_within<R: Rpc>(
        &self,
        address: &str,
        group: GroupId,
        call: R,
        timeout: Duration,
    ) -> Result<R::Reply, Failure> {
        self.at(address)?.call(group, call, timeout).await
    }

    /// The highest feature level that a member of a group supports, if it runs.
    pub(crate) async fn level_of(&self, group: GroupId, member: &Member) -> Option<u32> {
        let replica = self.ask(&member.address, group, GetReplica {}).await.ok()?;
        (replica.raft_id == Some(member.raft_id)).then(|| replica.feature_level())
    }

    fn at(&self, address: &str) -> Result<Rc<Contact>, Failure> {
        let mut known = self.known.borrow_mut();
        if let Some((peer, checked_at)) = known.get_mut(address) {
            if self.handle.now() - *checked_at >= CHECK_EVERY {
                *checked_at = self.handle.now();
                // A connection on which a call times out is made anew.
                let peer = peer.clone();
                self.handle.detach(async move {
                    drop(peer.call(GroupId::REGISTRY, GetReplica {}, CHECK_EVERY).await);
                });
            }
            return Ok(peer.clone());
        }
        let endpoint = address.parse().map_err(|Invalid(why)| Failure::new(Code::Invalid, why))?;
        let peer = Rc::new(Contact::new(&self.handle, endpoint, &self.credentials));
        // Most of these addresses belong to members that have left, so start afresh.
        if known.len() == 4 * MAX_MEMBERS {
            known.clear();
        }
        known.insert(address.to_owned(), (peer.clone(), self.handle.now()));
        Ok(peer)
    }
}

impl Transport for Peers {
    fn send(&self, address: &str, message: RaftMessage) {
        if let Ok(peer) = self.at(address).and_then(|contact| contact.peer()) {
            peer.notify(message.group, Call::Raft(message));
        }
    }

    fn send_chunk(
        &self,
        address: String,
        group: GroupId,
        chunk: SnapshotChunk,
    ) -> Pin<Box<dyn Future<Output = bool> + '_>> {
        let send = async move { self.at(&address)?.call(group, chunk, CHUNK_TIMEOUT).await };
        Box::pin(async { send.await.is_ok() })
    }
}

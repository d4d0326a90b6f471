//! Raft's messages between the metadata nodes.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::time::Duration;

use flashweave_proto::{Call, GroupId, RaftMessage, SnapshotChunk};
use flashweave_raft_meta::Transport;
use flashweave_reactor::Handle;
use flashweave_rpc::Peer;

use crate::Config;

const CHUNK_TIMEOUT: Duration = Duration::from_secs(5);

/// The metadata nodes, by their number.
pub(crate) struct Peers(pub(crate) BTreeMap<u64, Peer>);

impl Peers {
    pub(crate) fn new(handle: &Handle, config: &Config) -> Self {
        Self(
            config
                .nodes
                .iter()
                .map(|node| (node.id, Peer::new(handle, node.address.0, &config.cluster)))
                .collect(),
        )
    }
}

impl Transport for Peers {
    fn send(&self, message: RaftMessage) {
        if let Some(peer) = self.0.get(&message.to) {
            peer.notify(message.group, Call::Raft(message));
        }
    }

    fn send_chunk(
        &self,
        group: GroupId,
        to: u64,
        chunk: SnapshotChunk,
    ) -> Pin<Box<dyn Future<Output = bool> + '_>> {
        Box::pin(async move { self.0[&to].call(group, chunk, CHUNK_TIMEOUT).await.is_ok() })
    }

    fn address(&self, node: u64) -> Option<String> {
        self.0.get(&node).map(|peer| peer.address().to_string())
    }
}

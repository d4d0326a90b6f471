//! What answers connections: the replicas at first, and the node once both of them run.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use flashweave_keys::PublicKey;
use flashweave_metrics::Page;
use flashweave_proto::{Code, Failure, GroupId, Origin, Reply, Request};
use flashweave_rpc::Service;
use futures_lite::future;

use crate::callers::Caller;
use crate::metrics::add_raft;
use crate::node::Node;
use crate::replica::{Replica, starting};

pub(crate) struct Front {
    pub(crate) registry: Replica,
    pub(crate) shard: Replica,
    pub(crate) node: OnceCell<Rc<Node>>,
    own_key: PublicKey,
    connections: RefCell<BTreeMap<PublicKey, usize>>,
}

impl Front {
    pub(crate) fn new(registry: Replica, shard: Replica, own_key: PublicKey) -> Self {
        Self { registry, shard, node: OnceCell::new(), own_key, connections: RefCell::default() }
    }

    /// A node that is starting, or has just lost the lead, adds what it has.
    pub(crate) async fn add_metrics(&self, page: &mut Page) {
        add_raft(page, "registry", self.registry.group());
        add_raft(page, "shard", self.shard.group());
        let Some((node, map)) = self.node.get().and_then(|it| Some((it, it.map().ok()?))) else {
            return;
        };
        for tenant in map.living_tenants().filter(|it| it.has_files()) {
            let count = |key| self.connections.borrow().get(&key).copied();
            let count: usize = tenant.keys.iter().filter_map(|key| count(key.public()?)).sum();
            page.gauge(
                "metadata_connections",
                "Of clients",
                &[("tenant", &tenant.name)],
                count as f64,
            );
        }
        drop(node.add_metrics(page).await);
    }

    fn node(&self) -> Result<&Rc<Node>, Failure> {
        self.node.get().ok_or_else(starting)
    }
}

impl Service for Front {
    async fn admit(&self, key: PublicKey) -> Result<(), Failure> {
        if key == self.own_key { Ok(()) } else { self.node()?.identify(key).await.map(drop) }
    }

    async fn doubt(&self, key: PublicKey) {
        match self.node.get().filter(|_| key != self.own_key) {
            Some(node) => node.registry.wait_until(|| node.caller(key).is_none()).await,
            None => future::pending().await,
        }
    }

    fn count_connection(&self, key: PublicKey, change: isize) {
        let mut connections = self.connections.borrow_mut();
        match connections.get(&key).unwrap_or(&0).saturating_add_signed(change) {
            0 => connections.remove(&key),
            count => connections.insert(key, count),
        };
    }

    async fn answer(&self, key: PublicKey, request: Request) -> Result<Reply, Failure> {
        // A call that races its key's revocation goes to another node, and hears of it there.
        let caller = if key == self.own_key {
            Caller::NODE
        } else {
            self.node()?.caller(key).ok_or(Code::NotLeader)?
        };
        let mut call = request.call.ok_or_else(crate::service::unknown_call)?;
        caller.confine(&mut call)?;
        let origin = request.origin.map(|origin| Origin { owner: Some(caller.owner), ..origin });
        let replica = match request.group {
            GroupId::REGISTRY => &self.registry,
            GroupId::ROOT_SHARD => &self.shard,
            other => {
                return Err(Failure::new(Code::NotFound, format!("there is no group {other}")));
            }
        };
        match replica.answer(call).await {
            Ok(reply) => reply,
            Err(call) => self.node()?.answer(request.group, caller, origin, call).await,
        }
    }
}

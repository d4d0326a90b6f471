//! The front: it takes TLS connections, finds out who calls, and routes each call to its group.
//!
//! Each thread has a [`Front`], which is the service behind the port. [`keys::Keys`] tells whose a
//! key is, and [`connections::Connections`] bounds each tenant's connections.

pub(crate) mod connections;
mod keys;

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use flashweave_keys::PublicKey;
use flashweave_metrics::Page;
use flashweave_proto::limits::MAX_SHARDS;
use flashweave_proto::{Call, Code, Failure, GroupId, NodeReport, Origin, Reply, Request};
use flashweave_rpc::Service;
use futures_lite::future;

use crate::caller::Caller;
use crate::failures::{starting, unknown_call};
use crate::front::connections::Connections;
use crate::front::keys::Keys;
use crate::hosting::groups::Groups;
use crate::hosting::threads::Mailboxes;
use crate::process::Process;
use crate::shard::reports::metrics::FULLNESS;
use crate::sizing::MAIN_THREAD;

/// The service behind a node's port, on one thread.
pub(crate) struct Front {
    process: Process,
    /// Those of this thread, and the ways to those of all.
    groups: Rc<Groups>,
    threads: Mailboxes,
    keys: Keys,
    connections: Arc<Connections>,
    /// The key that the cluster's nodes call with.
    own_key: PublicKey,
}

impl Front {
    pub(crate) fn new(
        process: &Process,
        groups: &Rc<Groups>,
        threads: Mailboxes,
        connections: Arc<Connections>,
    ) -> Self {
        Self {
            process: process.clone(),
            groups: groups.clone(),
            threads,
            keys: Keys::default(),
            connections,
            own_key: process.quorum.credentials().cluster_key(),
        }
    }

    /// Adds the node's connections, requests and disk to the page for Prometheus.
    pub(crate) fn add_metrics(&self, page: &mut Page) {
        let Ok(map) = self.process.registry.map() else { return };
        self.connections.add_metrics(page, &map);
        self.process.requests.add_metrics(page, &map);
        if let Some(disk) = self.process.disk.report(self.process.handle.now()) {
            page.gauge(
                "metadata_disk_free_bytes",
                "Without its reserve",
                &[],
                disk.free_bytes as f64,
            );
            page.gauge("metadata_disk_fullness", FULLNESS, &[], disk.fullness.into());
        }
    }

    /// Whose a client's key is. A call that races its key's revocation is sent to another node, and
    /// hears of the revocation there.
    fn caller(&self, key: PublicKey) -> Result<Caller, Failure> {
        Ok(self.keys.caller(&self.process.registry, key).ok_or(Code::NotLeader)?)
    }

    /// How this node is. It says whether it leads the shard that is asked, or else the first.
    fn node_report(&self, group: GroupId) -> Result<NodeReport, Failure> {
        let Process { handle, supervisor, disk, registry, replicas, shards, .. } = &self.process;
        let own = registry.own().ok_or_else(starting)?;
        let state = match self.groups.shard(group) {
            Some(shard) => shard.replica().report(),
            None if group == GroupId::REGISTRY => replicas.state(GroupId::ROOT_SHARD),
            None => replicas.state(group),
        };
        Ok(NodeReport {
            name: own.name,
            address: own.address,
            pid: Some(supervisor.pid),
            leader: state.is_leading,
            joining: shards.is_any_joining().then_some(true),
            version: Some(supervisor.version.into()),
            lagging: shards.is_any_lagging().then_some(true),
            disk: disk.report(handle.now()),
        })
    }

    /// Sends a caller on from a shard that does not run here, so that a client needs to know nothing
    /// of where shards are placed. While no leader is known, any node may be it: one that founds the
    /// shard, or that it is moving from, is not in its replica set.
    fn redirect(&self, shard: GroupId) -> Failure {
        let Process { handle, config, registry, shards, .. } = &self.process;
        if !(1..=MAX_SHARDS.into()).contains(&shard.number()) {
            return Failure::new(Code::NotFound, format!("there is no group {shard}"));
        }
        // This node may not have heard of the shard yet.
        if !registry.map().is_ok_and(|map| !map.cluster.places_on(shard, config.own().id)) {
            return starting();
        }
        let mut nodes = registry.members().members;
        if let Some(leading) = shards.leading_node(shard) {
            nodes.retain(|it| it.node == leading);
        }
        let leader = nodes.get(handle.random() as usize % nodes.len().max(1)).cloned();
        let why = format!("it has no replica of shard {}", shard.number());
        Failure { leader: leader.map(|it| it.address), ..Failure::new(Code::NotLeader, why) }
    }
}

impl Service for Front {
    async fn admit(&self, key: PublicKey) -> Result<(), Failure> {
        if key == self.own_key {
            return Ok(());
        }
        let catch_up = self.threads[MAIN_THREAD]
            .run(async |groups: Rc<Groups>| groups.registry().service()?.catch_up().await);
        let catch_up = async { catch_up.await.ok_or_else(starting)? };
        self.keys.check(&self.process.registry, key, catch_up).await
    }

    async fn doubt(&self, key: PublicKey) {
        if key == self.own_key {
            return future::pending().await;
        }
        let registry = &self.process.registry;
        registry.wait_until(|| self.keys.caller(registry, key).is_none()).await
    }

    fn count_connection(&self, key: PublicKey) -> Result<Box<dyn Send>, Failure> {
        if key == self.own_key {
            return Ok(Box::new(()));
        }
        Ok(Box::new(self.connections.open(&self.process.registry, self.caller(key)?.owner)?))
    }

    fn thread_of(&self, group: GroupId) -> Option<usize> {
        self.process.replicas.thread_of(group)
    }

    async fn answer(
        &self,
        key: PublicKey,
        machine: Option<IpAddr>,
        request: Request,
    ) -> Result<Reply, Failure> {
        let mut call = request.call.ok_or_else(unknown_call)?;
        let caller = if key == self.own_key { Caller::NODE } else { self.caller(key)?.on(machine) };
        caller.confine(&mut call, &self.process.registry)?;
        let origin = request.origin.map(|origin| Origin { owner: Some(caller.owner), ..origin });
        if let Call::GetNodeReport(_) = call {
            return self.node_report(request.group).map(Reply::from);
        }
        if request.group == GroupId::REGISTRY {
            let registry = self.groups.registry();
            return match registry.replica().answer(call).await {
                Ok(reply) => reply,
                Err(call) => registry.service()?.answer(caller, origin, call).await,
            };
        }
        let shard = self.groups.shard(request.group).ok_or_else(|| self.redirect(request.group))?;
        match shard.replica().answer(call).await {
            Ok(reply) => reply,
            Err(call) => shard.service()?.answer(caller, origin, call).await,
        }
    }
}

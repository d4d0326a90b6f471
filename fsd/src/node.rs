//! The state of one metadata node.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Instant;

use flashweave_proto::{
    ClusterMap, Code, Command, Failure, GroupId, HolderId, Reply, SessionId, Target, TargetId,
    WriterId, expect_reply,
};
use flashweave_raft_meta::{Error, Group, GroupFiles, Membership};
use flashweave_reactor::{Handle, Turnstile};
use flashweave_rpc::Quorum;
use flashweave_segment::Host;

use crate::Config;
use crate::holders::Holders;
use crate::peers::Peers;
use crate::watch::{CALL_TIMEOUT, Watch};

/// Something that ends unless it is renewed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lease {
    Session(SessionId),
    Writer(WriterId),
    Holder(HolderId),
}

pub(crate) struct Node {
    pub(crate) handle: Handle,
    pub(crate) config: Config,
    pub(crate) pid: u32,
    pub(crate) registry: Rc<Group>,
    pub(crate) shard: Rc<Group>,
    pub(crate) peers: Rc<Peers>,
    /// For the shard's calls to the registry, whose leader may be another node.
    pub(crate) quorum: Quorum,
    pub(crate) host: Host,
    pub(crate) holders: Rc<Holders>,
    pub(crate) balancing: Turnstile<Failure>,
    /// When each lease was last renewed. It is not logged: a new leader starts every lease afresh.
    pub(crate) heard: RefCell<BTreeMap<(GroupId, Lease), Instant>>,
    /// With the registry's index that it was read at.
    map: RefCell<Option<(u64, Rc<ClusterMap>)>>,
    has_root: Cell<bool>,
    watches: RefCell<BTreeMap<TargetId, Rc<Watch>>>,
}

impl Node {
    pub(crate) fn open(
        handle: &Handle,
        config: Config,
        registry: GroupFiles,
        shard: GroupFiles,
        pid: u32,
    ) -> Result<Self, Error> {
        let peers = Rc::new(Peers::new(handle, &config));
        let open = |group, files| {
            let voters = peers.0.keys().copied().collect();
            let membership = Membership {
                cluster: config.cluster.to_string(),
                group,
                node: config.own().id,
                voters,
            };
            Group::open(handle, membership, files, peers.clone(), config.log_size.0)
        };
        let addresses: Vec<_> = config.nodes.iter().map(|node| node.address.0).collect();
        let (shard, holders) = (open(GroupId::ROOT_SHARD, shard)?, Rc::new(Holders::default()));
        let (observer, clock) = (holders.clone(), handle.clone());
        shard
            .observe(move |term, view, effects| observer.applied(clock.now(), term, view, effects));
        Ok(Self {
            handle: handle.clone(),
            pid,
            registry: open(GroupId::REGISTRY, registry)?,
            shard,
            holders,
            quorum: Quorum::new(handle, &config.cluster, &addresses, 3 * CALL_TIMEOUT),
            host: Host::new(handle),
            balancing: Turnstile::default(),
            heard: RefCell::default(),
            map: RefCell::default(),
            has_root: Cell::new(false),
            watches: RefCell::default(),
            config,
            peers,
        })
    }

    /// The registry as this node's replica has it, which may lag.
    pub(crate) fn map(&self) -> Result<Rc<ClusterMap>, Failure> {
        let index = self.registry.applied().index;
        if let Some((_, map)) = self.map.borrow().as_ref().filter(|(read_at, _)| *read_at == index)
        {
            return Ok(map.clone());
        }
        let map = Rc::new(self.registry.view()?.cluster_map()?.ok_or_else(still_starting)?);
        *self.map.borrow_mut() = Some((index, map.clone()));
        Ok(map)
    }

    pub(crate) fn has_root(&self) -> bool {
        if !self.has_root.get() {
            self.has_root.set(self.shard.view().and_then(|view| view.has_root()).unwrap_or(false));
        }
        self.has_root.get()
    }

    pub(crate) fn watch(&self, target: &Target) -> Result<Rc<Watch>, Failure> {
        let address = crate::watch::parse_address(&target.info.manage_address)?;
        let mut watches = self.watches.borrow_mut();
        let known = watches.get(&target.id).filter(|watch| watch.address() == address).cloned();
        let watch = known.unwrap_or_else(|| {
            Rc::new(Watch::new(&self.handle, address, &self.config.cluster, &target.info.name))
        });
        watches.insert(target.id, watch.clone());
        Ok(watch)
    }

    pub(crate) fn renew(&self, group: &Group, lease: Lease) {
        self.heard.borrow_mut().insert((group.id(), lease), self.handle.now());
    }
}

/// Proposes a command of the node's own. It is not retried, so it needs no origin.
pub(crate) async fn propose<R: TryFrom<Reply, Error = Reply>>(
    group: &Group,
    command: impl Into<Command>,
) -> Result<R, Failure> {
    expect_reply(group.propose(None, command.into()).await?)
}

/// Makes the caller try again.
pub(crate) fn still_starting() -> Failure {
    Failure::new(Code::NotLeader, "the cluster is still being founded")
}

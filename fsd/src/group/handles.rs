//! What a group's parts are built from.

use std::rc::Rc;

use flashweave_proto::GroupId;
use flashweave_raft_meta::Group;

use crate::process::Process;
use crate::process::registry_reader::RegistryReader;

/// The handles that constructors are given. Each part keeps the handles that it uses.
pub(crate) struct GroupHandles {
    pub(crate) process: Process,
    pub(crate) registry: Rc<RegistryReader>,
    /// This node's replica of the group.
    pub(crate) group: Rc<Group>,
}

impl GroupHandles {
    pub(crate) fn new(process: Process, group: &Rc<Group>) -> Self {
        Self { registry: process.registry.clone(), process, group: group.clone() }
    }
}

/// Whether a shard is the first, whose leader speaks for the cluster.
pub(crate) fn is_first(shard: &Group) -> bool {
    shard.id() == GroupId::ROOT_SHARD
}

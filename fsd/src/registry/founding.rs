//! Founding the registry, and raising its feature level once every metadata node supports more.

use std::rc::Rc;
use std::time::Duration;

use flashweave_keys::Key;
use flashweave_proto::limits::{FEATURE_LEVEL, PLACEMENT_LEVEL};
use flashweave_proto::{Done, Failure, GroupId, InitRegistry, InitTenants};
use flashweave_raft_meta::Group;
use flashweave_reactor::Handle;
use futures_util::future::join_all;

use crate::config::Config;
use crate::group::duty::ROUND;
use crate::group::handles::GroupHandles;
use crate::group::log::{propose, raise_level};
use crate::peers::Peers;
use crate::registry::placement::first_placement;

/// How long a new cluster waits for all of its founders to start.
const FOUNDING: Duration = Duration::from_secs(5);

/// What the registry's leader does when the cluster is new, or has been upgraded.
pub(crate) struct Founder {
    handle: Handle,
    config: Rc<Config>,
    peers: Rc<Peers>,
    group: Rc<Group>,
    key: Key,
}

impl Founder {
    pub(crate) fn new(handles: &GroupHandles) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            config: handles.process.config.clone(),
            peers: handles.process.peers.clone(),
            group: handles.group.clone(),
            key: handles.process.quorum.credentials().key(),
        }
    }

    /// Gives a new registry its id, its default tenant and its first keys.
    pub(crate) async fn found(&self) -> Result<(), Failure> {
        let map = self.group.view()?.cluster_map()?;
        if map.is_none() {
            propose::<Done>(&self.group, InitRegistry { cluster_id: self.handle.random() }).await?;
        }
        let node_key = self.key.cluster.0.to_vec();
        let is_new = map
            .as_ref()
            .is_none_or(|it| it.tenancy.node_key.is_empty() && it.cluster.placement.is_none());
        if map.is_none_or(|map| map.tenancy.node_key != node_key) {
            // The level rises before any client is let in, so that none meets a new cluster at a
            // lower one.
            self.handle.timeout(FOUNDING, self.reach_highest_level()).await.transpose()?;
            if is_new && self.group.level() >= PLACEMENT_LEVEL {
                propose::<Done>(&self.group, first_placement(&self.config)).await?;
            }
            let administrator_key = self.key.first_administrator().public().0.to_vec();
            propose::<Done>(&self.group, InitTenants { node_key, administrator_key }).await?;
        }
        Ok(())
    }

    /// A node that does not answer may be an old one, so it holds the level down until it is
    /// removed.
    pub(crate) async fn raise_cluster_level(&self) -> Result<(), Failure> {
        if self.group.level() == FEATURE_LEVEL {
            return Ok(());
        }
        let members = self.group.members();
        let others = members.members.iter().filter(|it| it.node != self.group.own().node);
        let levels = join_all(others.map(|it| self.peers.level_of(GroupId::REGISTRY, it))).await;
        match levels.into_iter().chain([Some(FEATURE_LEVEL)]).min().flatten() {
            Some(level) if members == self.group.members() => raise_level(&self.group, level).await,
            _ => Ok(()),
        }
    }

    async fn reach_highest_level(&self) -> Result<(), Failure> {
        loop {
            self.raise_cluster_level().await?;
            if self.group.level() == FEATURE_LEVEL {
                return Ok(());
            }
            self.handle.sleep(ROUND / 20).await;
        }
    }
}

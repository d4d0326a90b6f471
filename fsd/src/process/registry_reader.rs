//! What the registry publishes to the other parts: an immutable map, and how current that is.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use event_listener::Event;
use flashweave_keys::Key;
use flashweave_proto::limits::BASE_LEVEL;
use flashweave_proto::{
    ClusterMap, Failure, Fileset, FilesetId, KeyId, Member, Members, Owner, Pass, TenantId,
};
use flashweave_raft_meta::{Error, Group, View};

use crate::failures::still_starting;

const UNPOISONED: &str = "no thread panics while it holds this";

/// This node's replica of the registry, as it stood at one moment.
#[derive(Default)]
struct Publication {
    index: u64,
    level: u32,
    own: Option<Member>,
    members: Members,
    was_current: bool,
    /// Absent until the replica has caught up, and the cluster is founded. The view has the
    /// filesets, which are too many to copy at each change.
    records: Option<(Arc<ClusterMap>, Mutex<View>)>,
}

/// The latest publication, for all threads.
#[derive(Default)]
pub(crate) struct Publications {
    latest: Mutex<Arc<Publication>>,
    /// Rises with each one, so that a reader takes the lock only when there is news.
    count: AtomicU64,
    changed: Event,
}

/// Reads this node's replica of the registry, which may lag, on one thread. It cannot change it.
pub(crate) struct RegistryReader {
    publications: Arc<Publications>,
    key: Key,
    known: RefCell<Known>,
}

/// What one thread has taken of the publications.
#[derive(Default)]
struct Known {
    count: u64,
    publication: Arc<Publication>,
    /// Of the filesets that were looked up in it.
    owners: BTreeMap<FilesetId, TenantId>,
}

impl RegistryReader {
    pub(crate) fn new(publications: Arc<Publications>, key: Key) -> Self {
        Self { publications, key, known: RefCell::default() }
    }

    /// Shows all threads what the registry's replica has, unless they know. Only that replica's
    /// thread can call this.
    pub(crate) fn publish(&self, replica: &Group) -> Result<(), Error> {
        let (last, index) = (self.latest(), replica.applied().index);
        let (was_current, members) = (replica.was_current(), replica.members());
        if last.own.is_some()
            && (index, was_current, &members) == (last.index, last.was_current, &last.members)
        {
            return Ok(());
        }
        let view = replica.view()?;
        let map = if was_current { view.cluster_map()? } else { None };
        let records = map.filter(|it| it.tenancy.node_key == self.key.cluster.0).map(|mut map| {
            map.pass = Pass::new(Owner::NODES, self.key.secret());
            // Whatever was worked out from an equal map stays valid.
            let same = last.records.as_ref().map(|it| it.0.clone()).filter(|it| **it == map);
            (same.unwrap_or_else(|| Arc::new(map)), Mutex::new(view))
        });
        let (level, own) = (replica.level(), Some(replica.own()));
        let publication = Publication { index, level, own, members, was_current, records };
        *self.publications.latest.lock().expect(UNPOISONED) = Arc::new(publication);
        self.publications.count.fetch_add(1, Ordering::Release);
        self.publications.changed.notify(usize::MAX);
        Ok(())
    }

    /// The map, with every change that was committed before the call. Only the leader can give it.
    pub(crate) async fn latest_map(&self, replica: &Group) -> Result<Arc<ClusterMap>, Failure> {
        drop(replica.read().await?);
        self.publish(replica)?;
        self.map()
    }

    /// The map as of the last entry that the replica has applied. It may lack the filesets.
    pub(crate) fn map(&self) -> Result<Arc<ClusterMap>, Failure> {
        self.latest().records.as_ref().map(|it| it.0.clone()).ok_or_else(still_starting)
    }

    /// A fileset that is not a tenant's root.
    pub(crate) fn fileset(&self, id: FilesetId) -> Result<Option<Fileset>, Failure> {
        match self.map()?.cluster.fileset(id) {
            Some(listed) => Ok(Some(listed.clone())),
            None => self.read(|view| view.route(id)),
        }
    }

    /// The tenant that has a fileset, or whose root it is.
    pub(crate) fn owner_of(&self, id: FilesetId) -> Result<Option<TenantId>, Failure> {
        let map = self.map()?;
        if let Some(&tenant) = self.known.borrow().owners.get(&id) {
            return Ok(Some(tenant));
        }
        let nested = self.fileset(id)?.and_then(|it| it.tenant);
        let owner = nested.or_else(|| map.tenant(id.as_tenant()).map(|it| it.id));
        self.known.borrow_mut().owners.extend(owner.map(|tenant| (id, tenant)));
        Ok(owner)
    }

    /// Waits until `condition` holds. It is looked at whenever the registry has published.
    pub(crate) async fn wait_until(&self, condition: impl Fn() -> bool) {
        loop {
            let changed = self.publications.changed.listen();
            if condition() {
                return;
            }
            changed.await;
        }
    }

    pub(crate) fn is_revoked(&self, key: KeyId) -> Result<bool, Failure> {
        self.read(|view| view.is_revoked(key))
    }

    /// The cluster's feature level.
    pub(crate) fn level(&self) -> u32 {
        self.latest().level.max(BASE_LEVEL)
    }

    /// The metadata nodes. Every one is a member of the registry.
    pub(crate) fn members(&self) -> Members {
        self.latest().members.clone()
    }

    /// This node's replica, once that is open.
    pub(crate) fn own(&self) -> Option<Member> {
        self.latest().own.clone()
    }

    /// Whether the replica has caught up with a leader since it started.
    pub(crate) fn was_current(&self) -> bool {
        self.latest().was_current
    }

    fn read<T>(&self, read: impl FnOnce(&View) -> Result<T, Error>) -> Result<T, Failure> {
        let latest = self.latest();
        let (_, view) = latest.records.as_ref().ok_or_else(still_starting)?;
        Ok(read(&view.lock().expect(UNPOISONED))?)
    }

    fn latest(&self) -> Arc<Publication> {
        let (mut known, count) =
            (self.known.borrow_mut(), self.publications.count.load(Ordering::Acquire));
        if known.count != count {
            let publication = self.publications.latest.lock().expect(UNPOISONED).clone();
            *known = Known { count, publication, owners: BTreeMap::new() };
        }
        known.publication.clone()
    }

    /// Lets go of each publication once there is a newer one. A thread that kept an old view would
    /// keep the registry's store from using its pages again.
    pub(crate) async fn keep_current(&self) {
        self.wait_until(|| {
            self.latest();
            false
        })
        .await;
    }
}

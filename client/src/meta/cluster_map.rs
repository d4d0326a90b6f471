//! The client's copy of the registry.

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Instant;

use flashweave_proto::limits::FILESETS_PER_MESSAGE;
use flashweave_proto::{
    ClusterMap, Failure, Fileset, FilesetId, FindFilesets, GetClusterMap, GroupId, Segment,
    TenantId,
};
use flashweave_reactor::Turnstile;
use flashweave_rpc::Quorum;

use super::Result;
use super::routes::Routes;

/// Keeps the latest cluster map. Callers that want a fresh one at the same time share a request.
pub(crate) struct ClusterMaps {
    quorum: Rc<Quorum>,
    /// The map, and the time at which it was asked for.
    latest: RefCell<Option<(Rc<ClusterMap>, Instant)>>,
    fetching: Turnstile<Failure>,
    routes: RefCell<Routes>,
    /// How many moves of filesets the routes take into account.
    moves: Cell<u64>,
}

impl ClusterMaps {
    pub(super) fn new(quorum: &Rc<Quorum>, tenant: TenantId) -> Self {
        Self {
            quorum: quorum.clone(),
            latest: RefCell::default(),
            fetching: Turnstile::default(),
            routes: RefCell::new(Routes::new(tenant)),
            moves: Cell::new(0),
        }
    }

    /// The registry, as of this call or later.
    pub(crate) async fn fresh(&self) -> Result<Rc<ClusterMap>> {
        let handle = self.quorum.handle();
        let called = handle.now();
        let fetch = async {
            if let Some((map, _)) = self.latest.borrow().as_ref().filter(|it| it.1 > called) {
                return Ok(map.clone());
            }
            let asked = handle.now();
            let get = GetClusterMap { finds_filesets: Some(true) };
            let map = Rc::new(self.quorum.call(GroupId::REGISTRY, get).await?);
            // Pins follow a fileset by its route, though no call may ever find that to be stale.
            if map.lacks_filesets() && map.cluster.moves() != self.moves.get() {
                let known = self.routes().known();
                self.find(&known).await?;
            }
            self.moves.set(map.cluster.moves());
            *self.latest.borrow_mut() = Some((map.clone(), asked));
            self.routes.borrow_mut().learn(&map);
            Ok(map)
        };
        self.fetching.pass(fetch).await
    }

    /// A fresh map, after which the route to each of these filesets is current, or is gone if the
    /// fileset is.
    pub(crate) async fn locate(&self, filesets: &[FilesetId]) -> Result<Rc<ClusterMap>> {
        let map = self.fresh().await?;
        if map.lacks_filesets() {
            self.find(filesets).await?;
        }
        Ok(map)
    }

    /// Asks where these filesets are. It brings their routes up to date, and returns those that exist.
    pub(crate) async fn find(&self, ids: &[FilesetId]) -> Result<Vec<Fileset>> {
        let mut all = Vec::new();
        for ids in ids.chunks(FILESETS_PER_MESSAGE) {
            let found = loop {
                let (find, moves) =
                    (FindFilesets { ids: ids.to_vec(), after: None }, self.moves.get());
                let found = self.quorum.call(GroupId::REGISTRY, find).await?.filesets;
                // An answer from before a move must not outlast the map that has told of the move.
                if moves == self.moves.get() {
                    break found;
                }
            };
            self.routes.borrow_mut().update(ids, found.iter());
            all.extend(found);
        }
        Ok(all)
    }

    /// All filesets that the client may see, but the tenants' roots. They are fetched if `map` lacks them.
    pub(crate) async fn all_filesets(&self, map: &ClusterMap) -> Result<Vec<Fileset>> {
        let mut all = Vec::from_iter(map.cluster.nested().cloned());
        let mut next = map.lacks_filesets().then(FindFilesets::default);
        while let Some(find) = next {
            let found = self.quorum.call(GroupId::REGISTRY, find).await?;
            next = found.next_after.map(|it| FindFilesets { ids: Vec::new(), after: Some(it) });
            all.extend(found.filesets);
        }
        Ok(all)
    }

    /// The shard of each fileset that the client has a route to.
    pub(crate) fn known_shards(&self) -> BTreeMap<FilesetId, GroupId> {
        let routes = self.routes();
        routes.known().into_iter().map(|id| (id, routes.shard_of(id))).collect()
    }

    /// A map that has the drives of these segments. It is fetched only if the cached one lacks any.
    pub(crate) async fn covering(
        &self,
        segments: impl Iterator<Item = &Segment>,
    ) -> Result<Rc<ClusterMap>> {
        let mut strips = segments.flat_map(Segment::strips);
        match self.cached().filter(|map| strips.all(|strip| map.drive(strip.drive).is_some())) {
            Some(map) => Ok(map),
            None => Box::pin(self.fresh()).await,
        }
    }

    /// A map of any age. It is fetched only if none is cached.
    pub(crate) async fn any(&self) -> Result<Rc<ClusterMap>> {
        self.covering([].into_iter()).await
    }

    pub(crate) fn cached(&self) -> Option<Rc<ClusterMap>> {
        self.latest.borrow().as_ref().map(|(map, _)| map.clone())
    }

    /// Makes the next user of the map fetch it again, since a target may have moved.
    pub(crate) fn invalidate(&self) {
        self.latest.take();
    }

    pub(super) fn routes(&self) -> Ref<'_, Routes> {
        self.routes.borrow()
    }
}

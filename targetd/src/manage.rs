//! The interface through which `fsd` manages a target: health, namespaces and writers.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_lock::Semaphore;
use flashweave_proto::limits::MAX_NSID;
use flashweave_proto::{
    Admit, Announce, Call, Catalog, CatalogEntry, Code, Configure, Failure, GroupId, Reply, Request,
};
use flashweave_reactor::Listener;
use flashweave_rpc::Quorum;
use futures_util::future::join_all;

use crate::Lane;
use crate::drive::{Port, Volume};

const ANNOUNCE_TIMEOUT: Duration = Duration::from_secs(10);
const ANNOUNCE_PAUSE: Duration = Duration::from_secs(1);

/// Announces the target to the metadata nodes, and answers their calls for ever.
pub async fn manage(
    lane: Rc<Lane>,
    listener: Box<dyn Listener>,
    cluster: String,
    metadata: Vec<SocketAddr>,
) {
    let handle = lane.handle.clone();
    let quorum = Quorum::new(&handle, &cluster, &metadata, ANNOUNCE_TIMEOUT);
    handle.detach(announce(
        quorum,
        Announce { manage_address: lane.target.info.manage_address.clone() },
    ));
    let manager = Manager {
        lane,
        turn: Semaphore::new(1),
        deleted: RefCell::default(),
        erasing: Semaphore::new(1),
    };
    flashweave_rpc::serve(handle, listener, cluster, async move |request| {
        manager.answer(request).await
    })
    .await;
}

async fn announce(quorum: Quorum, announcement: Announce) {
    let mut last = None;
    while let Err(failure) = quorum.call(GroupId::REGISTRY, announcement.clone()).await {
        if last.as_ref() != Some(&failure) {
            tracing::warn!("not yet registered: {failure}");
        }
        last = Some(failure);
        quorum.handle().sleep(ANNOUNCE_PAUSE).await;
    }
    tracing::info!("registered with the cluster");
}

struct Manager {
    lane: Rc<Lane>,
    /// Held from the check of a version until its list is in force.
    turn: Semaphore,
    /// Volumes that have left their drive's catalog, and still have clusters.
    deleted: RefCell<Vec<(Rc<Port>, Arc<Volume>)>>,
    erasing: Semaphore,
}

impl Manager {
    async fn answer(&self, request: Request) -> Result<Reply, Failure> {
        let target = &self.lane.target;
        match request.call {
            Some(Call::Probe(_)) => {}
            Some(Call::Configure(configure)) => {
                let configured = self.configure(&configure).await;
                target.fence().await;
                self.erase_deleted().await;
                configured?;
            }
            Some(Call::Admit(admit)) => {
                self.admit(admit).await?;
                target.fence().await;
            }
            _ => {
                return Err(Failure::new(
                    Code::Incompatible,
                    "this is a target, and does not take that call",
                ));
            }
        }
        Ok(target.report().into())
    }

    async fn configure(&self, configure: &Configure) -> Result<(), Failure> {
        let _turn = self.turn.acquire().await;
        self.check(configure.cluster_id, &configure.target, configure.version, |catalog| {
            catalog.configured
        })?;
        if let Some(spec) = configure.namespaces.iter().find(|spec| {
            !(1..=MAX_NSID).contains(&spec.nsid)
                || spec.uuid.len() != 16
                || !(1..=u32::MAX.into()).contains(&spec.clusters)
        }) {
            return Err(Failure::new(
                Code::Invalid,
                format!("namespace {} of {:?} is not valid", spec.nsid, spec.subsystem_nqn),
            ));
        }
        let saved = self.save(|drive, catalog| {
            catalog.cluster_id = Some(configure.cluster_id);
            catalog.configured = configure.version;
            catalog.namespaces.retain(|entry| !configure.deleted.contains(&entry.spec.uuid));
            for spec in configure.namespaces.iter().filter(|spec| spec.drive == drive) {
                if catalog.namespaces.iter().all(|entry| entry.spec.uuid != spec.uuid) {
                    catalog.last_owner += 1;
                    catalog
                        .namespaces
                        .push(CatalogEntry { owner: catalog.last_owner, spec: spec.clone() });
                }
            }
        });
        let saved = saved.await;
        self.lane.target.publish_namespaces();
        saved
    }

    /// It may take long, so writers are admitted meanwhile. A repeated Configure waits for it too,
    /// because its answer lets the registry give the space to others.
    async fn erase_deleted(&self) {
        let _turn = self.erasing.acquire().await;
        for (port, volume) in self.deleted.take() {
            if let Err(error) = port.erase(&volume).await {
                tracing::warn!(
                    "cannot zero a deleted namespace on drive {}: {error}",
                    port.drive.info.name
                );
            }
        }
    }

    async fn admit(&self, admit: Admit) -> Result<(), Failure> {
        let _turn = self.turn.acquire().await;
        let list = admit.list;
        self.check(admit.cluster_id, &admit.target, list.version, |catalog| {
            catalog
                .admitted
                .iter()
                .find(|seen| seen.shard == list.shard)
                .map_or(0, |seen| seen.version)
        })?;
        self.save(|_, catalog| {
            match catalog.admitted.iter_mut().find(|seen| seen.shard == list.shard) {
                Some(seen) => *seen = list,
                None => catalog.admitted.push(list),
            }
        })
        .await?;
        self.lane.target.set_writers(list, admit.writers);
        Ok(())
    }

    /// Refuses a call that is meant for another target, or is older than one that any drive has seen.
    fn check(
        &self,
        cluster_id: u64,
        name: &str,
        version: u64,
        seen: impl Fn(&Catalog) -> u64,
    ) -> Result<(), Failure> {
        let target = &self.lane.target;
        if name != target.info.name {
            return Err(Failure::new(
                Code::Incompatible,
                format!("this is target {}, not {name:?}", target.info.name),
            ));
        }
        for drive in &target.drives {
            let catalog = drive.catalog();
            if catalog.cluster_id.is_some_and(|id| id != cluster_id) {
                return Err(Failure::new(
                    Code::Incompatible,
                    format!("drive {} holds data of another cluster", drive.info.name),
                ));
            }
            if version < seen(&catalog) {
                return Err(Failure::new(
                    Code::Stale,
                    format!("version {version} is older than {}", seen(&catalog)),
                ));
            }
        }
        Ok(())
    }

    /// Edits each drive's catalog. A drive that has failed takes no writes, so it need not learn of
    /// it; but one drive at least must, or the version would be forgotten.
    async fn save(&self, edit: impl Fn(&[u8], &mut Catalog)) -> Result<(), Failure> {
        let saves = self.lane.ports.iter().map(async |port| {
            let mut catalog = port.drive.catalog();
            edit(&port.drive.info.uuid, &mut catalog);
            if catalog == port.drive.catalog() {
                return Ok(());
            }
            match port.save_catalog(catalog).await {
                Ok(deleted) => self
                    .deleted
                    .borrow_mut()
                    .extend(deleted.into_iter().map(|volume| (port.clone(), volume))),
                Err(_) if port.drive.has_failed() => {}
                Err(error) => {
                    return Err(Failure::new(
                        Code::Internal,
                        format!("drive {}: {error}", port.drive.info.name),
                    ));
                }
            }
            Ok(())
        });
        join_all(saves).await.into_iter().collect::<Result<(), _>>()?;
        if self.lane.ports.iter().all(|port| port.drive.has_failed()) {
            return Err(Failure::new(Code::Unavailable, "every drive of the target has failed"));
        }
        Ok(())
    }
}

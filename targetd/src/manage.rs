//! The interface through which `fsd` manages a target: health, namespaces, writers, leases and rates.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use async_lock::Semaphore;
use flashweave_daemon::Supervisor;
use flashweave_keys::PublicKey;
use flashweave_proto::limits::MAX_NSID;
use flashweave_proto::{
    Access, Admit, AdmitWriter, AllocateQos, AmendAllowList, Announce, BlockAccess, Call, Catalog,
    CatalogEntry, Cluster, Code, Configure, Confine, Confined, Done, Failure, GroupId, Reply,
    Request, ShardVersion, StoredAccess, TargetActivity, TargetReport, Tenant, TenantId,
};
use flashweave_reactor::Listener;
use flashweave_rpc::{Credentials, Quorum, Service};
use futures_util::future::{join, join_all};

use crate::host_disk::HostDisk;
use crate::newcomers::{Newcomers, Standing};
use crate::{Amendment, Engine, LeaseList, Scope, access};

const ANNOUNCE_TIMEOUT: Duration = Duration::from_secs(10);
const ANNOUNCE_PAUSE: Duration = Duration::from_secs(1);

/// Checks `fsd`'s calls, stores what they say, and has an engine carry them out.
pub struct Manager<E> {
    engine: E,
    supervisor: Supervisor,
    started: Instant,
    fallbacks: Vec<String>,
    /// For each drive, the file system under it, if the drive is a file.
    host_disks: Vec<Option<HostDisk>>,
    tenant_names: RefCell<BTreeMap<TenantId, String>>,
    newcomers: RefCell<BTreeMap<GroupId, Newcomers>>,
    /// Held from the check of a version until its list is in force.
    turn: Semaphore,
    erasing: Semaphore,
    /// Whether the catalogs are ahead of what the engine serves.
    is_unpublished: Cell<bool>,
    /// The version of the catalogs that the engine serves.
    published: Cell<u64>,
    /// The version of the QoS allocations that are in force.
    allocated: Cell<Option<u64>>,
}

/// A manager that answers the other nodes, and nobody else.
struct Guarded<E>(Rc<Manager<E>>, PublicKey);

impl<E: Engine> Service for Guarded<E> {
    async fn admit(&self, key: PublicKey) -> Result<(), Failure> {
        match key == self.1 {
            true => Ok(()),
            false => Err(Failure::new(
                Code::Denied,
                "this is a target's management port, which is for the nodes' key",
            )),
        }
    }

    async fn answer(
        &self,
        _: PublicKey,
        _: Option<IpAddr>,
        request: Request,
    ) -> Result<Reply, Failure> {
        match request.call {
            // Refusing makes `fsd` place data elsewhere at once, and keeps calls away from drives
            // that are being closed.
            _ if self.0.supervisor.wants_stop() => {
                Err(Failure::new(Code::Unavailable, "it is stopping"))
            }
            Some(Call::Measure(_)) => Ok(self.0.measure().await?.into()),
            Some(Call::AdmitWriter(admit)) => Ok(self.0.admit_writer(admit).await?.into()),
            Some(Call::Confine(confine)) => Ok(self.0.confine(confine)?.into()),
            Some(Call::GetAccess(_)) => Ok(self.0.stored_access().into()),
            call => Ok(self.0.answer(call).await?.into()),
        }
    }
}

impl<E: Engine> Manager<E> {
    /// The manager of an engine that has just started. The fallbacks go into its reports.
    pub fn new(engine: E, supervisor: Supervisor, fallbacks: Vec<String>) -> Self {
        let (turn, erasing) = (Semaphore::new(1), Semaphore::new(1));
        Self {
            started: engine.handle().now(),
            host_disks: engine.info().drives.iter().map(HostDisk::under).collect(),
            engine,
            supervisor,
            fallbacks,
            tenant_names: RefCell::default(),
            newcomers: RefCell::default(),
            turn,
            erasing,
            is_unpublished: Cell::new(false),
            published: Cell::new(0),
            allocated: Cell::new(None),
        }
    }

    /// Announces the target to the metadata nodes, and answers their calls for ever.
    pub async fn serve(
        self: Rc<Self>,
        listener: Box<dyn Listener>,
        credentials: Rc<Credentials>,
        metadata: Vec<impl Clone + Into<flashweave_config::Endpoint>>,
    ) {
        let handle = self.engine.handle().clone();
        let stored = self
            .drives()
            .filter_map(|drive| self.engine.catalog(drive).allocations)
            .max_by_key(|it| it.version);
        if let Err(error) = self.engine.allocate_qos(&stored.unwrap_or_default().allocations).await
        {
            tracing::warn!("no policy is in force until fsd sends them: {error}");
        }
        let quorum = Quorum::new(&handle, &credentials, &metadata, ANNOUNCE_TIMEOUT);
        handle.detach(announce(
            quorum,
            Announce { manage_address: self.engine.info().manage_address.clone() },
        ));
        let service = Rc::new(Guarded(self.clone(), credentials.cluster_key()));
        let looks = join_all(self.host_disks.iter().flatten().map(|it| it.watch(&handle)));
        join(flashweave_rpc::serve(handle.clone(), listener, credentials, service), looks).await;
    }

    /// Carries out one call.
    pub async fn answer(&self, call: Option<Call>) -> Result<TargetReport, Failure> {
        match call {
            Some(Call::Probe(_)) => {}
            Some(Call::AllocateQos(allocate_qos)) => self.allocate_qos(allocate_qos).await?,
            Some(Call::Configure(configure)) => {
                let configured = self.configure(&configure).await;
                self.engine.fence(Scope::All).await.map_err(engine_failed)?;
                // Erasing may take long, so writers are admitted meanwhile. A repeated Configure
                // waits for it too, because its answer lets the registry give the space to others.
                let _turn = self.erasing.acquire().await;
                configured.and(self.engine.erase_deleted().await.map_err(engine_failed))?;
            }
            Some(Call::Admit(admit)) => {
                self.admit(admit).await?;
                self.engine.fence(Scope::Files).await.map_err(engine_failed)?;
            }
            Some(Call::AmendAllowList(amend)) => {
                self.amend_allow_list(&amend).await?;
                // `fsd` names a removed writer until a call that does is answered.
                if !amend.removed.is_empty() {
                    self.engine.fence(Scope::Files).await.map_err(engine_failed)?;
                }
            }
            _ => {
                return Err(Failure::new(
                    Code::Incompatible,
                    "this is a target, and does not take that call",
                ));
            }
        }
        self.report().await
    }

    pub(crate) fn engine(&self) -> &E {
        &self.engine
    }

    pub(crate) fn supervisor(&self) -> &Supervisor {
        &self.supervisor
    }

    /// A tenant's name, or its number until `fsd` has sent the names. A deleted tenant has none.
    pub(crate) fn tenant_name(&self, tenant: TenantId) -> Option<String> {
        let names = self.tenant_names.borrow();
        let told =
            || names.get(&tenant).cloned().or_else(|| names.is_empty().then(|| tenant.to_string()));
        Tenant::fixed_name(tenant).map(str::to_owned).or_else(told)
    }

    pub(crate) async fn measure(&self) -> Result<TargetActivity, Failure> {
        let activity = self.engine.activity().await.map_err(engine_failed)?;
        let uptime_ns = (self.engine.handle().now() - self.started).as_nanos() as u64;
        Ok(TargetActivity { name: self.engine.info().name.clone(), uptime_ns, ..activity })
    }

    pub(crate) async fn report(&self) -> Result<TargetReport, Failure> {
        let mut drives = self.engine.health().await.map_err(engine_failed)?;
        for (health, disk) in drives.iter_mut().zip(&self.host_disks) {
            health.host_free_bytes = disk.as_ref().and_then(HostDisk::free_bytes);
        }
        Ok(TargetReport {
            info: self.engine.info().clone(),
            pid: self.supervisor.pid,
            version: Some(self.supervisor.version.into()),
            configured: if self.is_unpublished.get() {
                self.published.get()
            } else {
                self.stored_version()
            },
            admitted: self.engine.admitted(),
            allocated: self.allocated.get(),
            served: self.engine.served(),
            drives,
            fallbacks: [self.fallbacks.clone(), self.engine.unserved()].concat(),
            cluster_id: self.drives().find_map(|drive| self.engine.catalog(drive).cluster_id),
            confinement: self.engine.confinement(),
        })
    }

    /// The access lists that the drives have stored. A drive that has missed a Configure is left
    /// out, so its namespaces' secrets count as unknown.
    fn stored_access(&self) -> StoredAccess {
        let catalogs = Vec::from_iter(self.drives().map(|drive| self.engine.catalog(drive)));
        let configured = catalogs.iter().map(|it| it.configured).max().unwrap_or(0);
        let newest = catalogs.into_iter().filter(|it| it.configured == configured);
        let (mut keys, mut namespaces) = (BTreeSet::new(), Vec::new());
        for CatalogEntry { spec, .. } in newest.flat_map(|it| it.namespaces) {
            match spec.access.admits_writers {
                true => keys.extend(spec.access.keys),
                false => namespaces.push(BlockAccess { uuid: spec.uuid, access: spec.access }),
            }
        }
        StoredAccess { configured, keys: keys.into_iter().collect(), namespaces }
    }

    /// Replaces some writers' leases. Every seal waits for this call, so it waits for no
    /// allow-list and stores nothing.
    fn confine(
        &self,
        Confine { cluster_id, target, shard, leases }: Confine,
    ) -> Result<Confined, Failure> {
        self.check_name(&target)?;
        Ok(Confined { overran: self.engine.confine(&LeaseList::new(cluster_id, shard, leases)) })
    }

    /// The version of the last Configure that all working drives hold.
    fn stored_version(&self) -> u64 {
        let working = self.drives().filter(|&drive| !self.engine.has_failed(drive));
        working.map(|drive| self.engine.catalog(drive).configured).min().unwrap_or(0)
    }

    fn drives(&self) -> std::ops::Range<usize> {
        0..self.engine.info().drives.len()
    }

    async fn configure(&self, configure: &Configure) -> Result<(), Failure> {
        let _turn = self.turn.acquire().await;
        self.check(configure.cluster_id, &configure.target, configure.version, |catalog| {
            catalog.configured
        })?;
        for spec in &configure.namespaces {
            if !(1..=MAX_NSID).contains(&spec.nsid)
                || spec.uuid.len() != 16
                || !(1..=u32::MAX.into()).contains(&spec.units)
            {
                let message =
                    format!("namespace {} of {:?} is not valid", spec.nsid, spec.subsystem_nqn);
                return Err(Failure::new(Code::Invalid, message));
            }
            self.engine.info().check_caps(spec.caps)?;
        }
        if !self.is_unpublished.replace(true) {
            self.published.set(self.stored_version());
        }
        let saved = self.save(|drive, catalog| update(catalog, drive, configure)).await;
        self.engine.publish().await.map_err(engine_failed)?;
        self.is_unpublished.set(false);
        saved
    }

    async fn admit(&self, admit: Admit) -> Result<(), Failure> {
        let Admit { cluster_id, target, list, mut writers, leases } = admit;
        let _turn = self.turn.acquire().await;
        self.check_list(cluster_id, &target, list)?;
        self.save_version(list).await?;
        self.with_newcomers(list.shard, |newcomers| {
            newcomers.note_list(cluster_id, list.version);
            writers.extend(newcomers.writers());
        });
        let writers = access::writers(cluster_id, list.shard, &writers);
        let leases = leases.map(|it| LeaseList::new(cluster_id, list.shard, it));
        self.engine.set_writers(list, writers, leases).await.map_err(engine_failed)
    }

    async fn amend_allow_list(&self, amend: &AmendAllowList) -> Result<(), Failure> {
        let &AmendAllowList { cluster_id, list, read_at, .. } = amend;
        let _turn = self.turn.acquire().await;
        self.check_list(cluster_id, &amend.target, list)?;
        self.check_in_force(list.shard, amend.since)?;
        // The stored version keeps out the lists that have a removed writer. Until the next removal,
        // no later list has one, so the drives need not hear of those.
        if !amend.removed.is_empty() {
            self.save_version(list).await?;
        }
        self.with_newcomers(list.shard, |it| it.note_list(cluster_id, list.version));
        let cluster = Cluster::with_id(cluster_id);
        let amendment = Amendment {
            admitted: access::writers(cluster_id, list.shard, &amend.admitted),
            removed: amend.removed.iter().map(|&it| cluster.writer_nqn(list.shard, it)).collect(),
            read_at,
        };
        self.engine.amend_writers(list, amendment).await.map_err(engine_failed)
    }

    /// Lets one writer in. Every lease waits for this call, so it stores nothing.
    async fn admit_writer(&self, admit: AdmitWriter) -> Result<Done, Failure> {
        let AdmitWriter { cluster_id, target, list, writer, leases } = admit;
        self.check_name(&target)?;
        self.check_in_force(list.shard, 0)?;
        let lacks_leases = leases.is_some()
            && self.engine.confinement().is_some_and(|it| !it.shards.contains(&list.shard));
        if lacks_leases || self.with_newcomers(list.shard, |it| it.cluster_id()) != cluster_id {
            return Err(lacks_list());
        }
        if let Some(leases) = leases {
            self.engine.confine(&LeaseList::new(cluster_id, list.shard, leases));
        }
        match self.with_newcomers(list.shard, |it| it.add(writer, list.version)) {
            Standing::Listed if self.check_in_force(list.shard, list.version).is_err() => {
                // The engine is still taking that list in, or has failed to.
                let _turn = self.turn.acquire().await;
                self.check_in_force(list.shard, list.version)?;
            }
            Standing::Listed | Standing::In => {}
            Standing::Waiting => {
                let writers = access::writers(cluster_id, list.shard, &[writer]);
                self.engine.add_writers(list.shard, writers).await.map_err(engine_failed)?;
                self.with_newcomers(list.shard, |it| it.note_let_in(writer.writer));
            }
        }
        Ok(Done {})
    }

    fn with_newcomers<T>(&self, shard: GroupId, action: impl FnOnce(&mut Newcomers) -> T) -> T {
        action(self.newcomers.borrow_mut().entry(shard).or_default())
    }

    /// Fails unless a shard's allow-list is in force, at this version or a later one.
    fn check_in_force(&self, shard: GroupId, version: u64) -> Result<(), Failure> {
        let mut lists = self.engine.admitted().into_iter();
        lists.find(|it| it.shard == shard && it.version >= version).map(drop).ok_or_else(lacks_list)
    }

    /// Refuses an allow-list that is older than one that is stored, or that the engine was given.
    fn check_list(&self, cluster_id: u64, name: &str, list: ShardVersion) -> Result<(), Failure> {
        let listed = self.with_newcomers(list.shard, |it| it.listed());
        self.check(cluster_id, name, list.version, |catalog| {
            let stored = catalog.admitted.iter().find(|seen| seen.shard == list.shard);
            stored.map_or(0, |seen| seen.version).max(listed)
        })
    }

    async fn save_version(&self, list: ShardVersion) -> Result<(), Failure> {
        self.save(|_, catalog| {
            match catalog.admitted.iter_mut().find(|seen| seen.shard == list.shard) {
                Some(seen) => *seen = list,
                None => catalog.admitted.push(list),
            }
        })
        .await
    }

    /// Puts QoS allocations in force. Only the first call with each version is stored, since the
    /// shares change many times a second.
    async fn allocate_qos(
        &self,
        AllocateQos { cluster_id, target, allocations, names }: AllocateQos,
    ) -> Result<(), Failure> {
        let (version, known) = (allocations.version, self.allocated.get());
        let _turn = if known == Some(version) { None } else { Some(self.turn.acquire().await) };
        let stored = |catalog: &Catalog| catalog.allocations.as_ref().map_or(0, |it| it.version);
        self.check(cluster_id, &target, version, |catalog| {
            stored(catalog).max(self.allocated.get().unwrap_or(0))
        })?;
        if !names.is_empty() {
            self.tenant_names.replace(names.into_iter().map(|it| (it.tenant, it.name)).collect());
        }
        self.engine.allocate_qos(&allocations.allocations).await.map_err(engine_failed)?;
        if self.allocated.get() < Some(version) {
            let has_any = |catalog: &Catalog| {
                catalog.allocations.is_some() || !allocations.allocations.is_empty()
            };
            self.save(|_, catalog| {
                catalog.allocations = has_any(catalog).then(|| allocations.clone())
            })
            .await?;
            self.allocated.set(Some(version));
        }
        Ok(())
    }

    fn check_name(&self, name: &str) -> Result<(), Failure> {
        match &self.engine.info().name {
            own if own == name => Ok(()),
            own => {
                Err(Failure::new(Code::Incompatible, format!("this is target {own}, not {name:?}")))
            }
        }
    }

    /// Refuses a call that is meant for another target, or is older than one that any drive has seen.
    fn check(
        &self,
        cluster_id: u64,
        name: &str,
        version: u64,
        seen: impl Fn(&Catalog) -> u64,
    ) -> Result<(), Failure> {
        self.check_name(name)?;
        let info = self.engine.info();
        for drive in self.drives() {
            let catalog = self.engine.catalog(drive);
            if catalog.cluster_id.is_some_and(|id| id != cluster_id) {
                let message =
                    format!("drive {} holds data of another cluster", info.drives[drive].name);
                return Err(Failure::new(Code::Incompatible, message));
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
        let saves = self.engine.info().drives.iter().enumerate().map(async |(drive, info)| {
            match self.engine.edit_catalog(drive, |catalog| edit(&info.uuid, catalog)).await {
                Err(error) if !self.engine.has_failed(drive) => {
                    Err(Failure::new(Code::Internal, format!("drive {}: {error}", info.name)))
                }
                _ => Ok(()),
            }
        });
        join_all(saves).await.into_iter().collect::<Result<(), _>>()?;
        if self.drives().all(|drive| self.engine.has_failed(drive)) {
            return Err(Failure::new(Code::Unavailable, "every drive of the target has failed"));
        }
        Ok(())
    }
}

fn update(catalog: &mut Catalog, drive: &[u8], configure: &Configure) {
    catalog.cluster_id = Some(configure.cluster_id);
    catalog.configured = configure.version;
    catalog.namespaces.retain(|entry| !configure.deleted.contains(&entry.spec.uuid));
    // A namespace that the registry does not know, as after a restore, keeps its data and lets
    // nobody in until it is named again. But all drives share a tenant's subsystem, which one
    // unknown drive must not close.
    for CatalogEntry { spec, .. } in &mut catalog.namespaces {
        let named = configure
            .namespaces
            .iter()
            .find(|it| it.access.admits_writers && it.subsystem_nqn == spec.subsystem_nqn);
        let closed = Access { any_host: false, hosts: Vec::new(), keys: Vec::new(), ..spec.access };
        spec.access = named.map_or(closed, |it| it.access.clone());
        if !spec.access.admits_writers {
            // A new block namespace may take this one's name. Without a name, it is not served.
            spec.subsystem_nqn.clear();
        }
    }
    for spec in configure.namespaces.iter().filter(|spec| spec.drive == drive) {
        match catalog.namespaces.iter_mut().find(|entry| entry.spec.uuid == spec.uuid) {
            Some(CatalogEntry { spec: known, .. }) => {
                known.units = known.units.max(spec.units);
                (known.access, known.caps) = (spec.access.clone(), spec.caps);
                // These change only if the registry was restored from before this drive was added.
                (known.subsystem_nqn, known.nsid) = (spec.subsystem_nqn.clone(), spec.nsid);
            }
            None => {
                catalog.last_owner += 1;
                let (owner, spec) = (catalog.last_owner, spec.clone());
                catalog.namespaces.push(CatalogEntry { owner, spec, reservations: None });
            }
        }
    }
}

fn lacks_list() -> Failure {
    Failure::new(Code::NotFound, "the target needs the shard's whole allow-list")
}

fn engine_failed(error: io::Error) -> Failure {
    Failure::new(Code::Unavailable, error.to_string())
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

#[cfg(test)]
mod tests {
    use flashweave_proto::{KeyId, NamespaceSpec};

    use super::*;

    #[test]
    fn a_namespace_that_is_not_named_is_kept_and_closed_unless_it_shares_a_named_subsystem() {
        let spec = |drive: u8, nqn: &str, access| NamespaceSpec {
            uuid: [&[drive], nqn.as_bytes()].concat(),
            drive: vec![drive],
            subsystem_nqn: nqn.into(),
            access,
            ..NamespaceSpec::default()
        };
        let files = |keys: &[u64]| Access {
            admits_writers: true,
            keys: keys.iter().map(|&value| KeyId { value }).collect(),
            ..Access::default()
        };
        let open = Access { any_host: true, hosts: vec!["host".into()], ..Access::default() };
        let all = [spec(1, "a", files(&[1, 2])), spec(1, "b", files(&[3])), spec(1, "disk", open)];
        let mut catalog = Catalog::default();
        let mut configure = |named: &[NamespaceSpec]| {
            update(
                &mut catalog,
                &[1],
                &Configure { namespaces: named.into(), ..Configure::default() },
            );
            Vec::from_iter(catalog.namespaces.iter().map(|it| (it.owner, it.spec.access.clone())))
        };
        let before = configure(&all);
        let after = configure(&[spec(2, "a", files(&[1]))]);
        assert_eq!(after, [(1, files(&[1])), (2, files(&[])), (3, Access::default())]);
        assert_eq!(configure(&all), before);
        configure(&[NamespaceSpec { uuid: vec![9], ..all[2].clone() }]);
        let names = Vec::from_iter(catalog.namespaces.iter().map(|it| &*it.spec.subsystem_nqn));
        assert_eq!(names, ["a", "b", "", "disk"]);
    }
}

//! Who calls, and what each may ask and be told.
//!
//! Every call passes [`Caller::confine`], which names each kind of call, so that a new one cannot
//! be let through unawares. Another tenant's inode is refused as if it did not exist.

use std::net::IpAddr;

use flashweave_keys::Role;
use flashweave_proto::{
    Call, ClusterMap, ClusterStatus, Code, Failure, InodeId, KeyRecord, Owner, Renew, Tenant,
    TenantId,
};

use crate::failures::still_starting;
use crate::process::registry_reader::RegistryReader;

/// The owner of a key.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caller {
    pub(crate) owner: Owner,
    role: Role,
    /// Where the call comes from. It is a hint for placing, and proves nothing.
    pub(crate) machine: Option<IpAddr>,
}

impl Caller {
    pub(crate) const NODE: Self = Self { owner: Owner::NODES, role: Role::Node, machine: None };

    pub(crate) fn new(tenant: TenantId, key: &KeyRecord) -> Self {
        let role = key.may();
        let (may_write, administers) = (role > Role::ReadOnly, role >= Role::Administrator);
        Self { owner: Owner { tenant, key: key.id(), may_write, administers }, role, machine: None }
    }

    pub(crate) fn on(self, machine: Option<IpAddr>) -> Self {
        Self { machine, ..self }
    }

    /// Whether it may learn of this tenant. An administrator still has only the default tenant's
    /// files.
    pub(crate) fn sees(self, tenant: TenantId) -> bool {
        self.role >= Role::Administrator || tenant == self.owner.tenant
    }

    /// Refuses a call that is not for this caller, and turns the root in it into the caller's own.
    pub(crate) fn confine(self, call: &mut Call, registry: &RegistryReader) -> Result<(), Failure> {
        match (self.role, least_role(call)) {
            (role, needed) if role >= needed => {}
            (_, Role::ReadWrite) => return Err(Code::ReadOnly.into()),
            (_, Role::Administrator) => return Err(denied("that needs an administrator's key")),
            _ => return Err(denied("only the cluster's nodes may ask that")),
        }
        match call {
            Call::Held(held) => {
                match held.request.as_mut().and_then(|request| request.call.as_mut()) {
                    Some(Call::Held(_)) | None => Err(Code::Invalid.into()),
                    Some(inner) => self.confine(inner, registry),
                }
            }
            Call::Listen(it) => {
                self.own_open(it.open.iter_mut().chain(&mut it.lingering), registry)
            }
            Call::Renew(Renew { pins: Some(pins), .. }) => {
                if !pins.written.is_empty() && self.role < Role::ReadWrite {
                    return Err(Code::ReadOnly.into());
                }
                self.own_open(pins.read.iter_mut().chain(&mut pins.written), registry)
            }
            call => call.places().iter_mut().try_for_each(|place| self.own(place.base(), registry)),
        }
    }

    /// Refuses the name of a block namespace that another tenant has, or could have.
    pub(crate) fn check_namespace(self, map: &ClusterMap, name: &str) -> Result<(), Failure> {
        let prefix =
            map.tenant(self.owner.tenant).map(Tenant::prefix).ok_or_else(still_starting)?;
        match self.role >= Role::Administrator
            || name.strip_prefix(&prefix).is_some_and(|own| !own.contains('/'))
        {
            true => Ok(()),
            false => Err(denied("another tenant's namespaces need an administrator's key")),
        }
    }

    /// Removes from a map what this caller may not see.
    pub(crate) fn censor_map(self, map: &mut ClusterMap) {
        map.tenancy.restoration = None;
        map.tenants.retain(|tenant| self.sees(tenant.id));
        map.cluster.filesets.retain(|it| it.tenant.is_none_or(|tenant| self.sees(tenant)));
        map.fileset_counts.retain(|it| self.sees(it.tenant));
        map.cluster.work.take_if(|it| !self.sees(it.fileset.tenant.unwrap_or_default()));
        map.namespaces.retain(|namespace| self.sees(namespace.access.tenant()));
        if self.role < Role::Administrator {
            map.tenants.iter_mut().for_each(|tenant| tenant.keys.clear());
        }
    }

    /// Removes from a status what this caller may not see.
    pub(crate) fn censor_status(self, status: &mut ClusterStatus) {
        status.health.lost_files.retain(|file| self.sees(file.tenant.unwrap_or_default()));
        for report in status.targets.iter_mut().flat_map(|target| &mut target.report) {
            report.served.retain(|served| self.sees(served.tenant));
            // A fallback's text may name another tenant's namespace.
            report
                .fallbacks
                .retain(|words| self.role >= Role::Administrator || !words.contains("nqn."));
        }
    }

    /// Checks the files that a client says it has open. One in a fileset that was removed is let
    /// pass.
    fn own_open<'a>(
        self,
        mut files: impl Iterator<Item = &'a mut InodeId>,
        registry: &RegistryReader,
    ) -> Result<(), Failure> {
        files.try_for_each(|id| {
            self.own(id, registry)
                .or_else(|it| if it.code() == Code::Moved { Ok(()) } else { Err(it) })
        })
    }

    /// Refuses an inode of another tenant, and turns the root into the root of the caller's tenant.
    fn own(self, id: &mut InodeId, registry: &RegistryReader) -> Result<(), Failure> {
        if *id == InodeId::ROOT {
            *id = InodeId::root_of(self.owner.tenant);
        }
        if id.fileset() == self.owner.tenant.into() {
            return Ok(());
        }
        match registry.owner_of(id.fileset())? {
            Some(tenant) if tenant == self.owner.tenant => Ok(()),
            Some(_) => Err(Code::NotFound.into()),
            // This node's replica of the registry may lag.
            None => Err(Code::Moved.into()),
        }
    }
}

/// The weakest role that may make a call. A new call that names an inode must be added to
/// [`Call::places`] too.
fn least_role(call: &Call) -> Role {
    use Call::*;
    match call {
        OpenSession(_) | CloseSession(_) | Renew(_) | GetClusterMap(_) | GetStatus(_)
        | GetUsage(_) => Role::ReadOnly,
        Lookup(_) | List(_) | Describe(_) | GetXattrs(_) | ReportDamage(_) | GetConsumption(_) => {
            Role::ReadOnly
        }
        ReportMoved(_) | GetActivity(_) | GetClock(_) | GetFilesets(_) => Role::ReadOnly,
        CreateFileset(_) | RemoveFileset(_) | ReserveInodes(_) | EndDelegation(_) => {
            Role::ReadWrite
        }
        Delegate(_) | Batch(_) => Role::ReadWrite,
        ListSnapshots(_) | GetChanges(_) | GetFilesInUse(_) => Role::ReadOnly,
        CreateSnapshot(_) | DeleteSnapshot(_) | ScheduleSnapshots(_) => Role::ReadWrite,
        AddShard(_) | MoveFileset(_) | SetMaintenance(_) | GetExposure(_) => Role::Administrator,
        ShardFounded(_) | FilesetStep(_) => Role::Node,
        FindFilesets(_) => Role::ReadOnly,
        MoveReplica(_) | SetReplicas(_) => Role::Administrator,
        GetSummary(_) | GetDeparture(_) | ReadFrozen(_) | CheckRoom(_) => Role::Node,
        OpenCacheClient(_) | EndCacheClient(_) | Listen(_) | Held(_) | SetLock(_) | TestLock(_) => {
            Role::ReadOnly
        }
        Commit(_) | Truncate(_) | Allocate(_) | CloneRange(_) | Discard(_) | Link(_)
        | Remove(_) | RemoveUnchanged(_) => Role::ReadWrite,
        Rename(_) | SetAttributes(_) | SetLayout(_) | SetXattr(_) | Rewrite(_) => Role::ReadWrite,
        OpenWriter(_) | EndWriter(_) | LeaseSegment(_) | Seal(_) | MarkTorn(_) => Role::ReadWrite,
        CreateNamespace(_) | UpdateNamespace(_) | DeleteNamespace(_) | GetHostSecret(_) => {
            Role::ReadWrite
        }
        SetService(_) | Settings(_) | StartScrub(_) | SetRebalancing(_) | CheckSegments(_) => {
            Role::Administrator
        }
        GetMembers(_) | RemoveMember(_) | Export(_) | GetNodeReport(_) | Policies(_)
        | Enforce(_) => Role::Administrator,
        CreateTenant(_) | DeleteTenant(_) | AddKey(_) | RevokeKey(_) => Role::Administrator,
        Raft(_) | SnapshotChunk(_) | GetReplica(_) | Join(_) | Announce(_) | RequestShares(_) => {
            Role::Node
        }
        ForgetTenant(_) | Probe(_) | Configure(_) | Admit(_) | AllocateQos(_) | Measure(_) => {
            Role::Node
        }
        Confine(_) | GetAccess(_) | AdmitWriter(_) | AmendAllowList(_) => Role::Node,
    }
}

pub(crate) fn denied(why: &str) -> Failure {
    Failure::new(Code::Denied, format!("Permission denied: {why}"))
}

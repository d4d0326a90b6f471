//! Which reply each call has, and the conversions into the unions that carry them.

use crate::generated::*;
use crate::{Call, Command, Reply};

/// A message that can be sent as a call.
pub trait Rpc: Into<Call> {
    /// What comes back if it succeeds.
    type Reply: TryFrom<Reply, Error = Reply>;
}

/// A reply of the type that was expected, or else the failure that it is.
pub fn expect_reply<T: TryFrom<Reply, Error = Reply>>(reply: Reply) -> Result<T, Failure> {
    T::try_from(reply).map_err(|other| match other {
        Reply::Failure(failure) => failure,
        _ => Failure::new(Code::Internal, "the reply is of the wrong type"),
    })
}

impl Reply {
    /// Itself, unless it is a failure.
    pub fn into_result(self) -> Result<Self, Failure> {
        match self {
            Self::Failure(failure) => Err(failure),
            reply => Ok(reply),
        }
    }
}

macro_rules! variants {
    ($union:ident: $($variant:ident($message:ty)),* $(,)?) => {$(
        impl From<$message> for $union {
            fn from(message: $message) -> Self {
                Self::$variant(message)
            }
        }

        impl TryFrom<$union> for $message {
            type Error = $union;

            fn try_from(union: $union) -> Result<Self, $union> {
                match union {
                    $union::$variant(message) => Ok(message),
                    other => Err(other),
                }
            }
        }
    )*};
    ($union:ident: $($name:ident),* $(,)?) => {
        variants!($union: $($name($name)),*);
    };
}

macro_rules! calls {
    ($($call:ident -> $reply:ty,)*) => {$(
        variants!(Call: $call);

        impl Rpc for $call {
            type Reply = $reply;
        }
    )*};
}

calls! {
    SnapshotChunk -> Done,
    GetNodeReport -> NodeReport,
    OpenSession -> SessionId,
    CloseSession -> Done,
    Renew -> Done,
    GetClusterMap -> ClusterMap,
    Announce -> Done,
    CreateNamespace -> BlockNamespace,
    UpdateNamespace -> BlockNamespace,
    DeleteNamespace -> BlockNamespace,
    RequestShares -> Shares,
    GetStatus -> ClusterStatus,
    Lookup -> FileMap,
    List -> Listing,
    Commit -> Committed,
    Truncate -> Inode,
    Discard -> Done,
    Remove -> Done,
    Rename -> Done,
    SetAttributes -> Inode,
    SetLayout -> Inode,
    OpenWriter -> WriterId,
    EndWriter -> Done,
    LeaseSegment -> Segment,
    Seal -> Done,
    Link -> Inode,
    SetXattr -> Inode,
    GetXattrs -> Xattrs,
    Allocate -> Stepped,
    CloneRange -> Stepped,
    GetUsage -> Usage,
    Describe -> FileMap,
    OpenCacheClient -> CacheClientId,
    EndCacheClient -> Done,
    Listen -> Invalidations,
    SetLock -> Done,
    TestLock -> Locks,
    Probe -> TargetReport,
    Configure -> TargetReport,
    Admit -> TargetReport,
    AdmitWriter -> Done,
    AmendAllowList -> TargetReport,
    Confine -> Confined,
    GetAccess -> StoredAccess,
    GetReplica -> Replica,
    GetMembers -> Members,
    Join -> Members,
    RemoveMember -> Members,
    Export -> BackupPart,
    SetService -> Done,
    Settings -> Settings,
    ReportDamage -> Done,
    Rewrite -> Done,
    StartScrub -> Scrub,
    SetRebalancing -> Done,
    CheckSegments -> Checked,
    AllocateQos -> TargetReport,
    CreateTenant -> Done,
    DeleteTenant -> Done,
    ForgetTenant -> Done,
    AddKey -> Done,
    RevokeKey -> Done,
    Policies -> Policies,
    GetHostSecret -> HostSecret,
    Enforce -> Enforced,
    GetConsumption -> Consumption,
    Measure -> TargetActivity,
    ReportMoved -> NextReport,
    GetActivity -> Activity,
    GetClock -> Clock,
    AddShard -> Done,
    ShardFounded -> Done,
    CreateFileset -> FilesetWork,
    RemoveFileset -> FilesetWork,
    MoveFileset -> FilesetWork,
    FilesetStep -> Inode,
    GetFilesets -> ShardReport,
    FindFilesets -> FoundFilesets,
    MoveReplica -> Done,
    SetReplicas -> Done,
    GetSummary -> SummaryReply,
    GetDeparture -> Departure,
    ReadFrozen -> FrozenPart,
    CheckRoom -> Done,
    ReserveInodes -> InodeId,
    Delegate -> Terms,
    Batch -> Batched,
    EndDelegation -> Done,
    RemoveUnchanged -> Done,
    CreateSnapshot -> Snapshot,
    DeleteSnapshot -> Done,
    ScheduleSnapshots -> Done,
    ListSnapshots -> Snapshots,
    GetChanges -> Changes,
    MarkTorn -> Done,
    SetMaintenance -> Done,
    GetExposure -> Exposure,
    GetFilesInUse -> FilesInUse,
}

variants!(Call: Held(Box<Held>));

impl Rpc for Box<Held> {
    type Reply = Box<HeldReply>;
}

variants!(Reply: Session(SessionId), Writer(WriterId), CacheClient(CacheClientId), Held(Box<HeldReply>));
variants!(Reply: Reserved(InodeId));
variants!(Reply: Terms, Batched);
variants!(Command: Delegate, Batch);
variants!(Reply: Confined, StoredAccess);
variants!(Reply: SummaryReply, Departure, FrozenPart, FoundFilesets);
variants!(Reply:
    Failure, Done, Inode, FileMap, Listing, Committed, Segment, Claim, Shares, ClusterMap,
    ClusterStatus, NodeReport, TargetReport, BlockNamespace, Xattrs, Stepped, Usage, Invalidations, Locks,
    Replica, Members, BackupPart, Settings, Scrub, Checked,
    Policies, HostSecret, Enforced, Consumption, TargetActivity, NextReport, Activity, Clock,
    FilesetWork, ShardReport, Snapshot, Snapshots, Changes, FilesInUse, Exposure,
);

variants!(Command: Placement);
variants!(Command: RegisterTarget(TargetInfo), GrantedShares(Shares), LearnAccess(LearnAccess));
variants!(Command:
    OpenSession, CloseSession, ExpireSession, InitRegistry, CreateNamespace, DeleteNamespace,
    ForgetNamespaces, RequestShares, InitShard, Commit, Truncate, Discard, Remove, Rename,
    SetAttributes, SetLayout, Sweep, OpenWriter, EndWriter, PlaceSegment, Seal, SealDrive, Fenced,
    ClaimGarbage, FreeGarbage, WantShares, UpdateNamespace, Link, SetXattr, Allocate, CloneRange,
    Reap, OpenCacheClient, EndCacheClient, SetLock, Members, SetService, Settings, MarkDrive, ForgetDrive,
    ClaimStrips, SwapStrips, NoteFlaws, MoveBlobs, Rewrite, StartScrub, Scrub, SetRebalancing,
    InitTenants, CreateTenant, DeleteTenant, ForgetTenant, AddKey, RevokeKey, Policies, SetFileset,
    CloseFileset, AddShard, ShardFounded, CreateFileset, RemoveFileset, MoveFileset, FilesetStep,
    AdvanceWork, ReserveInodes, EndDelegation, RemoveUnchanged, CreateSnapshot, DeleteSnapshot,
    ScheduleSnapshots, Prune, RaiseLevel, MarkTorn, SplitSegment, NoteScrubbed, SetMaintenance,
);

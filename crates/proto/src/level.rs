//! Which feature level each command needs.

use crate::limits::{BASE_LEVEL, PIN_LEVEL};
use crate::{Code, Command, Failure};

impl Command {
    /// The level to log it at, in a group that is at `level`. It fails if that is too low for it.
    ///
    /// Every command is named here, so that a new one cannot reach an older node unawares.
    pub fn level_in(&self, level: u32) -> Result<u32, Failure> {
        use Command::*;
        let needed = match self {
            RaiseLevel(raise) => return Ok(raise.level.max(level)),
            MarkTorn(_) | SplitSegment(_) | NoteScrubbed(_) | SetMaintenance(_) => PIN_LEVEL,
            Delegate(_) | Batch(_) => PIN_LEVEL,
            Rename(rename) if rename.replaces.is_some() => PIN_LEVEL,
            LearnAccess(_) => PIN_LEVEL,
            Placement(_) => crate::limits::PLACEMENT_LEVEL,
            OpenSession(_) | CloseSession(_) | ExpireSession(_) | Members(_) | InitRegistry(_)
            | RegisterTarget(_) | CreateNamespace(_) | DeleteNamespace(_) | ForgetNamespaces(_)
            | RequestShares(_) | UpdateNamespace(_) | SetService(_) | Settings(_)
            | InitShard(_) | Commit(_) | Truncate(_) | Discard(_) | Remove(_) | Rename(_)
            | SetAttributes(_) | SetLayout(_) | Sweep(_) | Link(_) | SetXattr(_) | Allocate(_)
            | CloneRange(_) | Reap(_) | OpenCacheClient(_) | EndCacheClient(_) | SetLock(_)
            | ReserveInodes(_) | EndDelegation(_) | RemoveUnchanged(_) | OpenWriter(_)
            | EndWriter(_) | PlaceSegment(_) | Seal(_) | SealDrive(_) | Fenced(_)
            | ClaimGarbage(_) | FreeGarbage(_) | WantShares(_) | GrantedShares(_)
            | MarkDrive(_) | ForgetDrive(_) | ClaimStrips(_) | SwapStrips(_) | NoteFlaws(_)
            | MoveBlobs(_) | Rewrite(_) | StartScrub(_) | Scrub(_) | SetRebalancing(_)
            | InitTenants(_) | CreateTenant(_) | DeleteTenant(_) | ForgetTenant(_) | AddKey(_)
            | RevokeKey(_) | Policies(_) | SetFileset(_) | CloseFileset(_) | AddShard(_)
            | ShardFounded(_) | CreateFileset(_) | RemoveFileset(_) | MoveFileset(_)
            | FilesetStep(_) | AdvanceWork(_) | CreateSnapshot(_) | DeleteSnapshot(_)
            | ScheduleSnapshots(_) | Prune(_) => BASE_LEVEL,
        };
        if needed > level {
            let why = format!(
                "that needs feature level {needed}, and the cluster is at {level}; upgrade all metadata nodes"
            );
            return Err(Failure::new(Code::Unsupported, why));
        }
        Ok(level)
    }
}

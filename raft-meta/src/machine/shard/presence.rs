//! Which filesets a shard serves, and whose they are.

use flashweave_proto::{
    Code, Command, FileChange, FilesetAccount, FilesetId, InodeId, LastStep, SegmentId, Step,
    TenantId, Transit,
};

use crate::store::{Change, Records, keys};
use crate::{Error, Fault, View};

pub(super) fn tenant_of(records: &impl Records, fileset: FilesetId) -> Result<TenantId, Error> {
    Ok(records.get(&keys::fileset(fileset))?.map_or(fileset.as_tenant(), |it| it.tenant))
}

/// The fileset that is on its way to or from this shard.
pub(super) fn in_transit(records: &impl Records) -> Result<Option<(FilesetId, Transit)>, Error> {
    let last = records.get(&keys::last_step())?.filter(|it| it.transit.is_some());
    Ok(last.map(|it| (it.fileset, it.transit())))
}

/// Refuses to read a fileset of which only a part may be here.
pub(super) fn check_whole(records: &impl Records, fileset: FilesetId) -> Result<(), Fault> {
    if in_transit(records)? == Some((fileset, Transit::Absent)) {
        Err(Code::Moved.into())
    } else {
        Ok(())
    }
}

pub(super) fn check_here(records: &impl Records, fileset: FilesetId) -> Result<(), Fault> {
    Ok(records.get(&keys::inode(fileset.root()))?.map(drop).ok_or(Code::Moved)?)
}

/// Refuses to work on a segment that is moving.
pub(super) fn check_segment(records: &impl Records, id: SegmentId) -> Result<(), Fault> {
    let Some((moving, _)) = in_transit(records)? else { return Ok(()) };
    match records.get(&keys::segment(id))? {
        Some(segment) if segment.owner() == moving => {
            crate::error::refuse(Code::Busy, "its fileset is being moved")
        }
        _ => Ok(()),
    }
}

/// Refuses a change to a fileset that is elsewhere, or is moving.
///
/// A fileset is frozen only once it has no open segment, lock, or unnamed file. So the
/// commands that end those cannot reach it, and nor can one that needs a segment of its own.
pub(super) fn check_command(change: &Change<'_>, command: &Command) -> Result<(), Fault> {
    let inodes = match command {
        Command::Commit(it) => it.files.iter().filter_map(FileChange::base).collect(),
        Command::Batch(it) => it.steps.iter().filter_map(Step::base).collect(),
        Command::Delegate(it) => vec![it.directory],
        Command::ReserveInodes(it) => vec![it.beside],
        Command::Truncate(it) => vec![it.inode],
        Command::Allocate(it) => vec![it.inode],
        Command::CloneRange(it) => vec![it.from.live()],
        Command::MarkTorn(it) => vec![it.inode],
        Command::Link(it) => vec![it.inode],
        Command::Remove(it) => vec![it.at.base],
        Command::RemoveUnchanged(it) => vec![it.at.base],
        Command::Rename(it) => vec![it.from.base],
        Command::SetAttributes(it) => vec![it.at.base],
        Command::SetLayout(it) => vec![it.at.base],
        Command::SetXattr(it) => vec![it.inode],
        Command::SetLock(it) => vec![it.inode],
        Command::Rewrite(it) => vec![it.inode],
        Command::CreateSnapshot(it) => vec![it.at.base],
        Command::DeleteSnapshot(it) => vec![it.at.base],
        Command::ScheduleSnapshots(it) => vec![it.at.base],
        Command::Prune(it) => vec![it.fileset.root()],
        Command::PlaceSegment(it) => Vec::from_iter(it.fileset.map(FilesetId::root)),
        Command::SwapStrips(it) => return check_segment(change, it.segment),
        Command::NoteFlaws(it) => return check_segment(change, it.segment),
        _ => return Ok(()),
    };
    let mut filesets: Vec<_> = inodes.into_iter().map(InodeId::fileset).collect();
    filesets.dedup();
    let moving = in_transit(change)?.map(|it| it.0);
    filesets.into_iter().try_for_each(|it| {
        if moving == Some(it) { Err(Code::Moved.into()) } else { check_here(change, it) }
    })
}

impl View {
    /// Fails unless this shard answers for a fileset.
    pub fn check_serves(&self, fileset: FilesetId) -> Result<(), Fault> {
        check_whole(self, fileset).and(check_here(self, fileset))
    }

    /// The tenant of one of this shard's filesets.
    pub fn tenant_of(&self, fileset: FilesetId) -> Result<TenantId, Error> {
        tenant_of(self, fileset)
    }

    /// This shard's filesets, without the tenants' roots.
    pub fn filesets(&self) -> Result<Vec<FilesetAccount>, Error> {
        self.values(keys::filesets().all())
    }

    /// One of those.
    pub fn fileset(&self, id: FilesetId) -> Result<Option<FilesetAccount>, Error> {
        self.get(&keys::fileset(id))
    }

    /// The accounts of the tenants in this shard.
    pub fn accounts(&self) -> Result<Vec<(TenantId, flashweave_proto::Account)>, Error> {
        let all = self.scan(keys::accounts().all(), usize::MAX)?;
        Ok(all.into_iter().map(|it| (it.key.number(0).into(), it.value)).collect())
    }

    /// The last step that it has taken in any work on filesets.
    pub fn last_step(&self) -> Result<LastStep, Error> {
        Ok(self.get(&keys::last_step())?.unwrap_or_default())
    }
}

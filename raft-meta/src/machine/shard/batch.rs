//! Applying a run of a mount's log, in order and in one entry.
//!
//! The mount has shown each step already, with the step's own time. Its later steps may depend on any
//! earlier one, so the first that fails ends the batch. Only a write that its caller waits for fails
//! by itself.

use std::collections::BTreeSet;

use flashweave_proto::file_change::Subject;
use flashweave_proto::file_outcome::Outcome;
use flashweave_proto::step::Action;
use flashweave_proto::{
    Amount, Batch, Batched, Code, FileChange, FileKind, FileOutcome, Inode, InodeId, MarkTorn, Step,
};

use super::commit::{self, Owners};
use super::{accounts, attributes, delegation, path, presence, reserves, torn, tree};
use crate::Fault;
use crate::error::refuse;
use crate::store::Change;

/// A batch that is being applied.
struct Run {
    owners: Owners,
    /// The inodes that it has created, which nobody else can have seen.
    created: BTreeSet<InodeId>,
    writes: Vec<FileOutcome>,
}

pub(super) fn apply(change: &mut Change<'_>, batch: Batch) -> Result<Batched, Fault> {
    let owners = commit::check_leases(change, batch.writer, batch.file_changes())?;
    let mut run = Run { owners, created: BTreeSet::new(), writes: Vec::new() };
    let (entry_ns, mut applied, mut failure) = (change.time_ns, 0, None);
    for step in batch.steps {
        change.time_ns = step.shown_ns.unwrap_or(entry_ns);
        let behind = step.written_behind();
        failure = change.atomically(|change| run.take(change, step))?.err();
        if failure.is_some() {
            behind.map(|inode| mark_torn(change, inode)).transpose()?;
            break;
        }
        applied += 1;
    }
    change.time_ns = entry_ns;
    Ok(Batched { applied, failure, writes: run.writes })
}

impl Run {
    fn take(&mut self, change: &mut Change<'_>, step: Step) -> Result<(), Fault> {
        let Step { action, directory, shown_ns } = step;
        match action.ok_or(Code::Invalid)? {
            Action::File(file) => match &file.subject {
                Some(Subject::Inode(id)) => self.write(change, *id, file, shown_ns.and(directory)),
                _ => self.create(change, file),
            },
            Action::Remove(remove) => {
                check_held(change, remove.at.base)?;
                tree::remove(change, &remove)
            }
            Action::Rename(rename) => {
                check_held(change, rename.from.base).and(check_held(change, rename.to.base))?;
                tree::rename(change, &rename)
            }
            Action::SetAttributes(set) => {
                if !self.created.contains(&set.at.base) {
                    check_held(change, directory.ok_or(Code::Invalid)?)?;
                }
                attributes::set(change, &set).map(drop)
            }
            Action::MarkTorn(_) if shown_ns.is_some() => Err(Code::NoSpace.into()),
            Action::MarkTorn(mark) => mark_torn(change, mark.inode),
        }
    }

    /// A creation harms nobody, so it is made even if the delegation has been lost, if its name is free.
    fn create(&mut self, change: &mut Change<'_>, file: FileChange) -> Result<(), Fault> {
        let Some(Subject::Create(create)) = &file.subject else { return Err(Code::Invalid.into()) };
        let (directory, amount) = (create.at.base, Amount { files: 1, bytes: file.bytes() });
        let inode = self.change_file(change, file, Some((directory, amount)))?;
        if inode.kind() == FileKind::Directory {
            delegation::inherit(change, directory, inode.id)?;
        }
        self.created.insert(inode.id);
        Ok(())
    }

    /// `behind` is the file's directory, if the file has been closed without waiting for this write.
    fn write(
        &mut self,
        change: &mut Change<'_>,
        id: InodeId,
        file: FileChange,
        behind: Option<InodeId>,
    ) -> Result<(), Fault> {
        let amount = Amount { files: 0, bytes: file.bytes() };
        let outcome = change.atomically(|change| {
            match behind {
                // Another client may have written the file since.
                Some(directory) if path::inode(change, id)?.size > 0 => {
                    check_held(change, directory)?
                }
                Some(_) => {}
                // The client then commits it by itself, for which the leader recalls the reserves.
                None if !reserves::spares(
                    change,
                    presence::tenant_of(change, id.fileset())?,
                    amount,
                    1,
                )? =>
                {
                    return Err(Code::QuotaExceeded.into());
                }
                None => {}
            }
            self.change_file(change, file, behind.map(|directory| (directory, amount)))
        })?;
        if let (Err(failure), Some(_)) = (&outcome, behind) {
            return Err(failure.clone().into());
        }
        let outcome = Some(outcome.map_or_else(Outcome::Failure, Outcome::Inode));
        self.writes.push(FileOutcome { outcome });
        Ok(())
    }

    /// `shown` has the directory of a change that was shown early, and what the change adds at most.
    fn change_file(
        &self,
        change: &mut Change<'_>,
        file: FileChange,
        shown: Option<(InodeId, Amount)>,
    ) -> Result<Inode, Fault> {
        let is_promised = match shown.zip(change.session) {
            Some(((directory, amount), session)) => {
                reserves::draw(change, session, amount)?
                    || delegation::is_own_before_quota(change, directory)?
            }
            None => false,
        };
        let apply = |change: &mut Change<'_>| commit::change_file(change, file, &self.owners);
        if is_promised { apply(change) } else { accounts::within_quota(change, apply) }
    }
}

/// Refuses a step that could undo what another client has done since its delegation was lost.
fn check_held(change: &Change<'_>, directory: InodeId) -> Result<(), Fault> {
    if delegation::is_own(change, directory)? {
        return Ok(());
    }
    refuse(Code::Stale, "the mount was out of reach for so long that it lost the directory")
}

/// Keeps any client from renaming a file that has lost a write, if the file is still there.
fn mark_torn(change: &mut Change<'_>, inode: InodeId) -> Result<(), Fault> {
    Ok(change.atomically(|change| torn::mark(change, MarkTorn { inode, torn: true })).map(drop)?)
}

//! Changing what files hold. Size and extents always change together.

use std::collections::BTreeMap;

use flashweave_proto::file_change::Subject;
use flashweave_proto::file_outcome::Outcome;
use flashweave_proto::limits::{MAX_FILE_BYTES, MAX_INLINE_BYTES, PIN_LEVEL};
use flashweave_proto::piece::Content;
use flashweave_proto::{
    Code, Commit, Committed, CreateMode, Extent, FileChange, FileKind, FileOutcome, FilesetId,
    Inode, InodeId, Piece, SegmentId, Truncate, WriterId,
};

use super::tree::{self, Opened};
use super::{accounts, delegation, extents, inodes, locks, path, segments, torn};
use crate::error::refuse;
use crate::store::{Change, Records, keys};
use crate::{Fault, View};

/// The fileset of each segment that a commit has blobs in.
pub(super) type Owners = BTreeMap<SegmentId, FilesetId>;

/// Refuses a whole commit if its writer has lost any of its segments.
pub(super) fn check_leases<'a>(
    change: &mut Change<'_>,
    writer: Option<WriterId>,
    files: impl Iterator<Item = &'a FileChange>,
) -> Result<Owners, Fault> {
    let pieces = files.flat_map(|file| &file.pieces);
    let mut leases: Vec<_> = pieces
        .filter_map(|piece| match &piece.content {
            Some(Content::Blob(blob)) => Some((blob.place.segment, blob.epoch)),
            _ => None,
        })
        .collect();
    leases.dedup();
    let mut owners = BTreeMap::new();
    for (segment, epoch) in leases {
        let held = segments::held(change, writer.ok_or(Code::LeaseLost)?, segment, epoch)?;
        owners.insert(segment, held.owner());
    }
    Ok(owners)
}

pub(super) fn commit(change: &mut Change<'_>, commit: Commit) -> Result<Committed, Fault> {
    let owners = check_leases(change, commit.writer, commit.files.iter())?;
    let mut files = Vec::with_capacity(commit.files.len());
    for file in commit.files {
        // A file that was closed under a delegation, before the tenant had a quota, must not be
        // refused now.
        let is_promised = match &file.subject {
            Some(Subject::Create(it)) if it.early.is_some() => {
                delegation::is_own_before_quota(change, it.at.base)?
            }
            _ => false,
        };
        let apply = |change: &mut Change<'_>| change_file(change, file, &owners);
        let outcome = change.atomically(|change| {
            if is_promised { apply(change) } else { accounts::within_quota(change, apply) }
        })?;
        files.push(FileOutcome {
            outcome: Some(outcome.map_or_else(Outcome::Failure, Outcome::Inode)),
        });
    }
    Ok(Committed { files })
}

pub(super) fn change_file(
    change: &mut Change<'_>,
    file: FileChange,
    owners: &Owners,
) -> Result<Inode, Fault> {
    locks::check_cache_client(change, file.locked_by)?;
    let (early, opened) = match file.subject.ok_or(Code::Invalid)? {
        Subject::Inode(id) => (None, Opened::Old(path::inode(change, id)?)),
        Subject::Create(create) => (create.early, tree::create(change, change.session, create)?),
    };
    let (is_new, is_written) = (matches!(opened, Opened::New(_)), !file.pieces.is_empty());
    let (Opened::New(mut inode) | Opened::Old(mut inode)) = opened;
    if is_written {
        check_is_writable(change, &inode)?;
        let base = if file.append { inode.size } else { 0 };
        for piece in file.pieces {
            if let Some(Content::Blob(new)) = &piece.content
                && owners.get(&new.place.segment) != Some(&inode.id.fileset())
            {
                return refuse(
                    Code::Invalid,
                    "a file's data must lie in its own fileset's segments",
                );
            }
            write(change, &mut inode, base, piece)?;
        }
        inode.appended = file.append.then_some(true);
        inodes::mark_modified(change, &mut inode)?;
    }
    if is_new {
        inodes::add(change, &mut inode)?;
    } else if is_written {
        match file.written_ns.filter(|_| change.level >= PIN_LEVEL) {
            Some(time_ns) => {
                inode.modified_ns = file.modified_ns.unwrap_or(time_ns);
                inode.changed_ns = inode.changed_ns.max(time_ns);
            }
            None => inode.changed_ns = change.time_ns,
        }
        inodes::store(change, &inode)?;
    }
    if let Some(at) = file.publish {
        tree::publish(change, &mut inode, &at)?;
    }
    if let Some(early) = early.filter(|it| it.inode == inode.id) {
        (inode.modified_ns, inode.changed_ns) = (early.modified_ns, early.changed_ns);
        inode.accessed_ns = Some(early.accessed_ns);
        change.put(&keys::inode(inode.id), &inode)?;
    }
    Ok(inode)
}

fn write(change: &mut Change<'_>, inode: &mut Inode, base: u64, piece: Piece) -> Result<(), Fault> {
    let content = piece.content.ok_or(Code::Invalid)?;
    let len = match &content {
        Content::Inline(bytes) => bytes.len() as u64,
        Content::Blob(blob) => blob.place.length.into(),
    };
    let start = base.saturating_add(piece.offset);
    let end = end_of(start, len)?;
    if len == 0 {
        return refuse(Code::Invalid, "a piece cannot be empty");
    }
    extents::clear_up_to(change, inode, end)?;
    let (id, overwrites) = (inode.id, start < inode.size);
    let punch = |change: &mut Change<'_>| {
        if overwrites { extents::punch(change, id, start..end) } else { Ok(0) }
    };
    match content {
        Content::Inline(_) if end > MAX_INLINE_BYTES as u64 => {
            return refuse(
                Code::Invalid,
                format!("an inode holds only a file's first {MAX_INLINE_BYTES} bytes"),
            );
        }
        Content::Inline(bytes) => {
            inode.account(0, punch(change)?);
            inode.put_inline(start as usize, &bytes);
        }
        Content::Blob(new) => {
            let blob = segments::add_blob(change, new.place)?;
            inode.account(len, punch(change)?);
            change.put(
                &keys::extent(inode.id, start),
                &Extent { length: new.place.length, blob, blob_offset: 0 },
            )?;
        }
    }
    inode.size = inode.size.max(end);
    Ok(())
}

/// Sets the size. Below level 6, it goes only a part of the way down if that drops many extents.
pub(super) fn truncate(change: &mut Change<'_>, truncate: Truncate) -> Result<Inode, Fault> {
    locks::check_cache_client(change, truncate.locked_by)?;
    let (mut inode, size) = (file(change, truncate.inode)?, end_of(0, truncate.size)?);
    extents::clear_up_to(change, &mut inode, size)?;
    inode.size = extents::cut(change, &mut inode, size)?;
    if inode.size > size && change.level >= PIN_LEVEL {
        extents::doom_from(change, &mut inode, size)?;
    }
    if size == 0 {
        torn::clear(change, inode.id)?;
    }
    inode.inline.truncate(inode.size as usize);
    inodes::touch(change, &mut inode)?;
    Ok(inode)
}

/// The end of a range, if a file can reach that far.
pub(super) fn end_of(start: u64, len: u64) -> Result<u64, Fault> {
    Ok(start.checked_add(len).filter(|&end| end <= MAX_FILE_BYTES).ok_or(Code::TooLarge)?)
}

pub(super) fn file(change: &Change<'_>, id: InodeId) -> Result<Inode, Fault> {
    let inode = path::inode(change, id)?;
    check_is_writable(change, &inode)?;
    Ok(inode)
}

fn check_is_writable(change: &Change<'_>, inode: &Inode) -> Result<(), Fault> {
    if inode.links == 0 && change.get(&keys::orphan(inode.id))?.is_some_and(|it| it.archived()) {
        return refuse(Code::Stale, "the file was archived just as it was opened; open it again");
    }
    check_is_file(inode)
}

pub(super) fn check_is_file(inode: &Inode) -> Result<(), Fault> {
    match inode.kind() {
        FileKind::File => Ok(()),
        FileKind::Directory => Err(Code::IsDirectory.into()),
        FileKind::Symlink => refuse(Code::Invalid, "a symlink cannot be written"),
        _ => refuse(Code::Invalid, "a special file cannot be written"),
    }
}

impl View {
    /// About how many files and bytes a commit adds, less those that it replaces.
    pub fn growth(&self, commit: &Commit) -> (u64, u64) {
        commit.files.iter().fold((0, 0), |(files, bytes), file| {
            let written = file.bytes();
            let Some(Subject::Create(create)) = &file.subject else {
                return (files, bytes + written);
            };
            match path::find(self, &create.at, true)
                .ok()
                .filter(|_| create.how() == CreateMode::Replace)
            {
                Some(old) => (
                    files,
                    bytes + written.saturating_sub(inodes::freed_bytes(self, &old).unwrap_or(0)),
                ),
                None => (files + 1, bytes + written),
            }
        })
    }
}

//! Names: creating, linking, removing and renaming.

use flashweave_proto::layout::Protection;
use flashweave_proto::limits::{MAX_DEPTH, MAX_LINKS, PIN_LEVEL, SHARD_ID_BITS};
use flashweave_proto::{
    Code, Counter, Create, CreateMode, DirectoryEntry, Done, FileKind, InitShard, Inode, InodeId,
    Layout, Link, Location, Orphan, Remove, RemoveUnchanged, Rename, SessionId,
};

use super::inodes::{self, MODE_BITS, save, touch};
use super::path::{self, Resolved, Slot};
use super::{delegation, torn};
use crate::error::refuse;
use crate::machine::{beyond_all_counts, next};
use crate::store::keys::{self, Sequence};
use crate::store::{Change, Records};
use crate::{Error, Fault};

/// Below level 6, no directory is created deeper than this, or moved there.
const FIRST_MAX_DEPTH: usize = 256;

pub(super) fn initialize(change: &mut Change<'_>, init: InitShard) -> Result<(), Error> {
    if change.get(&keys::counter(Sequence::Inode))?.is_some() {
        return Ok(());
    }
    change.put(&keys::counter(Sequence::Inode), &Counter { value: 1 })?;
    let Some(shard) = init.further else {
        return make_root(change, InodeId::ROOT, init.root_layout);
    };
    // A restore may have dropped an earlier shard of this number, which the targets still remember.
    let lead = beyond_all_counts(change.time_ns);
    change.put(&keys::version_lead(), &Counter { value: lead })?;
    let first = Counter { value: (shard.number() - 1) << SHARD_ID_BITS | lead };
    [Sequence::Blob, Sequence::Segment, Sequence::Writer, Sequence::CacheClient]
        .into_iter()
        .try_for_each(|it| change.put(&keys::counter(it), &first))
}

pub(super) fn make_root(change: &mut Change<'_>, id: InodeId, layout: Layout) -> Result<(), Error> {
    let kind = FileKind::Directory.into();
    touch(change, &mut Inode { id, kind, mode: 0o1777, links: 2, layout, ..Inode::default() })
}

/// The outcome of a create.
pub(super) enum Opened {
    /// A new inode, which has its name. The caller gives it its contents, and then stores it with
    /// [`inodes::add`].
    New(Inode),
    Old(Inode),
}

pub(super) fn create(
    change: &mut Change<'_>,
    session: Option<SessionId>,
    create: Create,
) -> Result<Opened, Fault> {
    let (how, kind) = (create.how(), create.kind());
    let is_file = kind == FileKind::File;
    if how != CreateMode::Exclusive && kind == FileKind::Directory
        || create.symlink_target.is_some() != (kind == FileKind::Symlink)
    {
        return refuse(
            Code::Invalid,
            "a directory is created exclusively, and only a symlink has a target",
        );
    }
    let Resolved { slot, inode: old, wants_directory } =
        path::resolve(change, &create.at, is_file && how != CreateMode::Exclusive)?;
    let (slot, old) = match (slot, old) {
        (_, found) if how == CreateMode::Unnamed => {
            let directory = found.filter(|it| is_file && it.kind() == FileKind::Directory);
            (Slot { directory: directory.ok_or(Code::NotDirectory)?, name: Vec::new() }, None)
        }
        (_, Some(_)) if how == CreateMode::Exclusive => return Err(Code::Exists.into()),
        (_, Some(old)) if old.kind() == FileKind::Directory => return Err(Code::IsDirectory.into()),
        (_, Some(old)) if how == CreateMode::Open => return Ok(Opened::Old(old)),
        _ if wants_directory && kind != FileKind::Directory => {
            return Err(Code::NotDirectory.into());
        }
        (slot, old) => (slot.ok_or(Code::Exists)?, old),
    };
    let id = match create.early {
        Some(early) => delegation::check_reserved(change, slot.directory.id, early.inode)
            .map(|()| early.inode)?,
        None => slot.directory.id.sibling(next(change, Sequence::Inode)?).ok_or(Code::NoSpace)?,
    };
    let kept = old.as_ref().filter(|old| old.kind() == kind);
    let (mode, uid, gid) = kept.map_or((create.mode & MODE_BITS, create.uid, create.gid), |old| {
        (old.mode, old.uid, old.gid)
    });
    let mut layout = slot.directory.layout.clone();
    if let Some(old) = kept.filter(|it| change.level >= PIN_LEVEL && it.layout.pool == layout.pool)
    {
        layout.protection = Some(Protection::Copies(layout.copies().max(old.layout.copies())));
    }
    let mut inode = Inode {
        id,
        kind: kind.into(),
        mode,
        uid,
        gid,
        links: 1,
        layout,
        modified_ns: change.time_ns,
        accessed_ns: Some(change.time_ns),
        device: create.device,
        extent_bytes: Some(0),
        data_version: Some(inodes::version(change)?),
        ..Inode::default()
    };
    if kept.is_none() && create.early.is_none() {
        inode.inherit_group(&slot.directory);
    }
    inodes::count(change, 1)?;
    if kind == FileKind::Directory {
        // From level 6 there is no limit here: renames can make a tree of any depth, so whatever
        // copies or restores one must be able to as well.
        if change.level < PIN_LEVEL {
            let ancestry = path::ancestry(change, &slot.directory, FIRST_MAX_DEPTH)?;
            path::check_depth(&ancestry, FIRST_MAX_DEPTH)?;
        }
        inode.links = 2;
        create
            .delegate
            .into_iter()
            .try_for_each(|cache_client| delegation::grant_new(change, id, cache_client))?;
    }
    if let Some(target) = create.symlink_target {
        path::check_path(&target)?;
        if target.is_empty() {
            return Err(Code::NotFound.into());
        }
        (inode.size, inode.inline) = (target.len() as u64, target);
    }
    if matches!(how, CreateMode::Stage | CreateMode::Unnamed) {
        let session = session.ok_or(Code::SessionExpired)?;
        (inode.links, inode.unnamed_in) = (0, Some(session));
        change.put(&keys::unnamed_file(session, id), &Done {})?;
    } else {
        enter(change, &slot, &mut inode, old)?;
    }
    Ok(Opened::New(inode))
}

/// Gives an unnamed file its name.
pub(super) fn publish(
    change: &mut Change<'_>,
    inode: &mut Inode,
    at: &Location,
) -> Result<(), Fault> {
    let Some(session) = inode.unnamed_in.take() else {
        return refuse(Code::Invalid, "the file already has a name");
    };
    path::check_together(inode.id, at.base)?;
    let Resolved { slot, inode: old, .. } = path::resolve(change, at, true)?;
    let slot = slot
        .filter(|_| old.as_ref().is_none_or(|old| old.kind() != FileKind::Directory))
        .ok_or(Code::IsDirectory)?;
    change.delete(&keys::unnamed_file(session, inode.id))?;
    inode.links = 1;
    // The replaced file's rights may have been narrowed since the new file took them over.
    if let Some(old) =
        old.as_ref().filter(|it| change.level >= PIN_LEVEL && it.kind() == inode.kind())
    {
        (inode.mode, inode.uid, inode.gid) = (inode.mode & old.mode, old.uid, old.gid);
    }
    link(change, &slot, inode, old)
}

pub(super) fn add_link(change: &mut Change<'_>, request: &Link) -> Result<Inode, Fault> {
    path::check_together(request.inode, request.to.base)?;
    let mut inode = path::inode(change, request.inode)?;
    let slot = match path::resolve(change, &request.to, false)? {
        Resolved { slot: Some(slot), inode: None, wants_directory: false } => slot,
        Resolved { inode: None, .. } => return Err(Code::NotFound.into()),
        Resolved { .. } => return Err(Code::Exists.into()),
    };
    if inode.kind() == FileKind::Directory {
        return refuse(Code::NotPermitted, "a directory has only one name");
    }
    match (inode.unnamed_in.take(), inode.links) {
        (Some(session), _) => change.delete(&keys::unnamed_file(session, inode.id))?,
        (None, 0) => return Err(Code::NotFound.into()),
        (None, MAX_LINKS..) => {
            return refuse(Code::TooManyLinks, format!("a file has at most {MAX_LINKS} names"));
        }
        (None, _) => {}
    }
    torn::check_whole(change, &inode)?;
    inode.links += 1;
    link(change, &slot, &mut inode, None)?;
    Ok(inode)
}

pub(super) fn remove(change: &mut Change<'_>, remove: &Remove) -> Result<(), Fault> {
    // Report a fileset as not empty first, so that whoever removes a tree empties it before
    // learning that it must stay.
    if let Resolved { slot: None, inode: Some(root), .. } =
        path::resolve(change, &remove.at, false)?
        && is_nested_root(&root)
    {
        check_replaceable(change, &root, remove.directory)?;
    }
    let (slot, inode) = named(change, &remove.at)?;
    check_replaceable(change, &inode, remove.directory)?;
    unlink(change, &slot, &inode)?;
    Ok(inodes::drop_link(change, inode)?)
}

pub(super) fn remove_unchanged(
    change: &mut Change<'_>,
    RemoveUnchanged { at, inode, data_version }: RemoveUnchanged,
) -> Result<(), Fault> {
    let (_, found) = named(change, &at)?;
    if (found.id, found.data_version()) != (inode, data_version) {
        return refuse(Code::Stale, "it has changed");
    }
    if change.level >= PIN_LEVEL && change.get(&keys::locks_on(inode))?.is_some() {
        return refuse(Code::Stale, "it is locked");
    }
    remove(change, &Remove { at, directory: false })?;
    if change.level >= PIN_LEVEL && change.get(&keys::orphan(inode))?.is_some() {
        change.put(&keys::orphan(inode), &Orphan { archived: Some(true) })?;
    }
    Ok(())
}

pub(super) fn rename(change: &mut Change<'_>, rename: &Rename) -> Result<(), Fault> {
    path::check_together(rename.from.base, rename.to.base)?;
    let (from, mut inode) = named(change, &rename.from)?;
    if let Some(expected) = rename.replaces
        && path::resolve(change, &rename.to, false)?.inode.is_none_or(|it| it.id != expected)
    {
        return refuse(Code::Stale, "what had the new name has been replaced or removed");
    }
    if rename.exchange() {
        return exchange(change, (from, inode), named(change, &rename.to)?);
    }
    let Resolved { slot, inode: old, wants_directory } = path::resolve(change, &rename.to, false)?;
    let to = slot.ok_or(Code::Exists)?;
    let is_directory = inode.kind() == FileKind::Directory;
    match &old {
        Some(_) if rename.no_replace => return Err(Code::Exists.into()),
        Some(old) if old.id == inode.id => return Ok(()),
        Some(old) => check_replaceable(change, old, is_directory)?,
        None if wants_directory && !is_directory => return Err(Code::NotDirectory.into()),
        None => {}
    }
    check_move(change, &inode, &to)?;
    unlink(change, &from, &inode)?;
    link(change, &to, &mut inode, old)
}

fn exchange(
    change: &mut Change<'_>,
    (here, mut one): (Slot, Inode),
    (there, mut other): (Slot, Inode),
) -> Result<(), Fault> {
    if one.id == other.id {
        return Ok(());
    }
    check_move(change, &one, &there)?;
    check_move(change, &other, &here)?;
    unlink(change, &here, &one)?;
    unlink(change, &there, &other)?;
    link(change, &there, &mut one, None)?;
    link(change, &here, &mut other, None)
}

fn check_move(change: &Change<'_>, inode: &Inode, to: &Slot) -> Result<(), Fault> {
    torn::check_whole(change, inode)?;
    if inode.kind() != FileKind::Directory {
        return Ok(());
    }
    if inode.pins() > 0 {
        return refuse(
            Code::Pinned,
            "Device or resource busy: a directory with a fileset below it cannot be renamed",
        );
    }
    let (reach, limit) = match change.level {
        ..PIN_LEVEL => (usize::MAX, FIRST_MAX_DEPTH),
        _ if inode.parent == Some(to.directory.id) => return Ok(()),
        _ => (MAX_DEPTH, MAX_DEPTH),
    };
    let ancestry = path::ancestry(change, &to.directory, reach)?;
    if ancestry.contains(&inode.id) {
        return refuse(Code::Invalid, "a directory cannot be moved into itself");
    }
    path::check_depth(&ancestry, limit)
}

/// A name and its inode, for a command that takes the name away.
fn named(change: &Change<'_>, at: &Location) -> Result<(Slot, Inode), Fault> {
    match path::resolve(change, at, false)? {
        Resolved { inode: None, .. } => Err(Code::NotFound.into()),
        Resolved { slot: None, inode: Some(root), .. } if is_nested_root(&root) => refuse(
            Code::Pinned,
            "Device or resource busy: a fileset cannot be renamed, and only `flashweave fileset remove` removes it",
        ),
        Resolved { slot: None, .. } => {
            refuse(Code::Invalid, "the root, \".\" and \"..\" cannot be removed or renamed")
        }
        Resolved { slot: Some(slot), inode: Some(inode), .. } => Ok((slot, inode)),
    }
}

fn is_nested_root(inode: &Inode) -> bool {
    inode.id.is_root() && inode.parent.is_some()
}

fn check_replaceable(change: &Change<'_>, inode: &Inode, as_directory: bool) -> Result<(), Fault> {
    delegation::check_open(change, inode.id)?;
    match (inode.kind() == FileKind::Directory, as_directory) {
        (true, false) => Err(Code::IsDirectory.into()),
        (false, true) => Err(Code::NotDirectory.into()),
        (true, true) if has_entries(change, inode.id)? => Err(Code::NotEmpty.into()),
        _ => Ok(()),
    }
}

/// Whether a listing shows anything.
fn has_entries(change: &Change<'_>, directory: InodeId) -> Result<bool, Error> {
    let first = change.scan(keys::entries(directory).all(), 2)?;
    Ok(first.iter().any(|it| !it.value.inode.is_snapshot_dir()))
}

/// Stores an inode under a name, which any inode that had it loses.
fn link(
    change: &mut Change<'_>,
    slot: &Slot,
    inode: &mut Inode,
    replaced: Option<Inode>,
) -> Result<(), Fault> {
    enter(change, slot, inode, replaced)?;
    Ok(save(change, inode)?)
}

/// Puts a name for an inode in a directory, without storing the inode.
fn enter(
    change: &mut Change<'_>,
    slot: &Slot,
    inode: &mut Inode,
    replaced: Option<Inode>,
) -> Result<(), Fault> {
    if let Some(old) = replaced {
        unlink(change, slot, &old)?;
        inodes::drop_link(change, old)?;
    }
    let mut directory = change.require(&keys::inode(slot.directory.id))?;
    if inode.kind() == FileKind::Directory {
        directory.links = directory.links.checked_add(1).ok_or(Code::TooLarge)?;
    }
    if inode.kind() == FileKind::Directory
        || change.level >= PIN_LEVEL && inode.kind() == FileKind::File
    {
        inode.parent = Some(directory.id);
    }
    change.put(&keys::entry(directory.id, &slot.name), &DirectoryEntry { inode: inode.id })?;
    Ok(touch(change, &mut directory)?)
}

fn unlink(change: &mut Change<'_>, slot: &Slot, inode: &Inode) -> Result<(), Error> {
    let mut directory = change.require(&keys::inode(slot.directory.id))?;
    directory.links -= u32::from(inode.kind() == FileKind::Directory);
    change.delete(&keys::entry(directory.id, &slot.name))?;
    touch(change, &mut directory)
}

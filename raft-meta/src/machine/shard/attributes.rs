//! Modes, owners, times, layouts and extended attributes.

use flashweave_proto::limits::{MAX_NAME_BYTES, MAX_XATTRS_BYTES};
use flashweave_proto::{
    Code, FileKind, Inode, InodeId, SetAttributes, SetLayout, SetXattr, Xattr, Xattrs,
};

use super::inodes::{self, MODE_BITS};
use super::{delegation, past, path};
use crate::error::refuse;
use crate::store::{Change, Records, keys};
use crate::{Fault, View};

pub(super) fn set(change: &mut Change<'_>, set: &SetAttributes) -> Result<Inode, Fault> {
    let mut inode = path::find(change, &set.at, true)?;
    delegation::check_attributes(change, &inode)?;
    let now_if = |wanted: bool| wanted.then_some(change.time_ns);
    inode.mode = set.mode.map_or(inode.mode, |mode| mode & MODE_BITS);
    if set.drop_privileges() {
        inode.mode = inode.unprivileged_mode();
    }
    inode.uid = set.uid.unwrap_or(inode.uid);
    inode.gid = set.gid.unwrap_or(inode.gid);
    inode.modified_ns = now_if(set.modified_now()).or(set.modified_ns).unwrap_or(inode.modified_ns);
    inode.accessed_ns = now_if(set.accessed_now()).or(set.accessed_ns).or(inode.accessed_ns);
    inodes::save(change, &mut inode)?;
    Ok(inode)
}

pub(super) fn set_layout(change: &mut Change<'_>, set: &SetLayout) -> Result<Inode, Fault> {
    let mut inode = path::find(change, &set.at, true)?;
    delegation::check_attributes(change, &inode)?;
    if inode.kind() != FileKind::Directory && !set.migrating() {
        return refuse(
            Code::NotDirectory,
            "Not a directory: `layout migrate` changes the layout of a file",
        );
    }
    inode.layout = inode.layout.changed(set);
    inode.layout.check()?;
    inodes::save(change, &mut inode)?;
    Ok(inode)
}

pub(super) fn set_xattr(change: &mut Change<'_>, set: SetXattr) -> Result<Inode, Fault> {
    let SetXattr { inode, name, value, exists } = set;
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(&0) {
        let message = format!("an attribute's name has 1 to {MAX_NAME_BYTES} bytes, none zero");
        return refuse(Code::Invalid, message);
    }
    let mut inode = path::inode(change, inode)?;
    let mut all = change.get(&keys::xattrs(inode.id))?.unwrap_or_default();
    let place = all.xattrs.binary_search_by(|xattr| xattr.name.cmp(&name));
    match (place, value, exists) {
        (Ok(_), _, Some(false)) => return Err(Code::Exists.into()),
        (Err(_), _, Some(true)) | (Err(_), None, _) => return Err(Code::NoAttribute.into()),
        (Ok(at), Some(value), _) => all.xattrs[at].value = value,
        (Ok(at), None, _) => drop(all.xattrs.remove(at)),
        (Err(at), Some(value), _) => all.xattrs.insert(at, Xattr { name, value }),
    }
    let bytes: usize = all.xattrs.iter().map(|xattr| xattr.name.len() + xattr.value.len()).sum();
    if bytes > MAX_XATTRS_BYTES {
        let message = format!("a file's attributes have at most {MAX_XATTRS_BYTES} bytes");
        return refuse(Code::NoSpace, message);
    }
    let all = Some(&all).filter(|all| !all.xattrs.is_empty());
    change.set(&keys::xattrs(inode.id), all)?;
    inode.xattr_version = all.and(Some(inodes::version(change)?));
    inodes::save(change, &mut inode)?;
    Ok(inode)
}

impl View {
    /// An inode's extended attributes, by name.
    pub fn xattrs(&self, inode: InodeId) -> Result<Xattrs, Fault> {
        Ok(past::xattrs(self, path::inode(self, inode)?.id)?)
    }
}

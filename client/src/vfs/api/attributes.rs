//! Attributes, extended attributes, layouts and free space.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;
use std::time::SystemTime;

use flashweave_proto::{
    Code, Failure, GetUsage, GetXattrs, Inode, InodeId, List, SetAttributes, SetXattr, Xattrs,
};

use super::vfs::Vfs;
use crate::attributes::{LayoutChange, Metadata, os_string, to_nanos};
use crate::error::Result;
use crate::vfs::state::stale_if_missing;

/// A time that is to be set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Time {
    /// By the cluster's clock.
    Now,
    /// This time, or the nearest that can be stored.
    At(SystemTime),
}

/// The attributes that are to change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AttributeChange {
    /// The permission bits.
    pub mode: Option<u32>,
    /// The owner.
    pub uid: Option<u32>,
    /// The group.
    pub gid: Option<u32>,
    /// The time of the last access.
    pub accessed: Option<Time>,
    /// The time of the last change to the contents.
    pub modified: Option<Time>,
}

/// What setting an extended attribute expects to find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XattrMode {
    /// The attribute may or may not exist.
    Any,
    /// The attribute must not exist.
    Create,
    /// The attribute must exist.
    Replace,
}

/// The room for files of one layout. Their copies are allowed for, so these are bytes of files.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Usage {
    /// What an empty pool would take.
    pub capacity: u64,
    /// What the pool takes now.
    pub free: u64,
    /// How many inodes there are.
    pub inodes: u64,
    /// How many inodes there can be.
    pub max_inodes: u64,
}

impl Vfs {
    /// An inode's attributes, with this client's writes that are not yet committed.
    pub async fn attributes(&self, inode: u64) -> Result<Metadata> {
        self.commit_hidden_blocks(self.id(inode)).await;
        Ok(self.with_own_writes(self.describe(self.id(inode)).await?.inode))
    }

    /// Commits a file's writes if they would change its count of blocks in a way that is not known
    /// here, and tells whether it has waited for that.
    pub(super) async fn commit_hidden_blocks(&self, inode: InodeId) -> bool {
        let Some(open) = self.open_inodes().get(inode).filter(|it| it.hides_blocks()) else {
            return false;
        };
        // A failure is reported to the handles that wrote, and not here.
        drop(Box::pin(open.file().sync()).await);
        true
    }

    pub(super) fn with_own_writes(&self, mut inode: Inode) -> Metadata {
        if let Some(open) = self.open_inodes().get(inode.id) {
            open.file().overlay(&mut inode);
        }
        Metadata { inode: self.number(inode.id), ..inode.into() }
    }

    /// Changes attributes. A time that is set outlasts the commit of earlier writes.
    pub async fn set_attributes(&self, inode: u64, change: AttributeChange) -> Result<()> {
        let AttributeChange { mode, uid, gid, accessed, modified } = change;
        let nanos = |time| match time {
            Some(Time::At(time)) => {
                Some(to_nanos(time).unwrap_or(if time < SystemTime::UNIX_EPOCH {
                    -i64::MAX
                } else {
                    i64::MAX
                }))
            }
            _ => None,
        };
        let set = SetAttributes {
            at: self.id(inode).into(),
            mode,
            uid,
            gid,
            accessed_ns: nanos(accessed),
            accessed_now: Some(accessed == Some(Time::Now)),
            modified_ns: nanos(modified),
            modified_now: Some(modified == Some(Time::Now)),
            drop_privileges: None,
        };
        self.log().room().await;
        if self.early().set_attributes(&set).is_some() {
            return Ok(());
        }
        if modified.is_some() {
            self.open_inodes().sync(self.id(inode)).await?;
        }
        self.meta().change(set).await.map(drop).map_err(stale_if_missing)
    }

    /// Whether a file is set-user-ID or set-group-ID.
    pub async fn is_privileged(&self, inode: u64) -> Result<bool> {
        Ok(self.describe(self.id(inode)).await?.inode.is_privileged())
    }

    /// Clears set-user-ID and set-group-ID, as a write or a change of owner must.
    pub async fn drop_privileges(&self, inode: u64) -> Result<()> {
        if self.is_privileged(inode).await? {
            let (at, drop_privileges) = (self.id(inode).into(), Some(true));
            let set = SetAttributes { at, drop_privileges, ..SetAttributes::default() };
            self.meta().change(set).await.map_err(stale_if_missing)?;
        }
        Ok(())
    }

    /// An extended attribute's value.
    pub async fn xattr(&self, inode: u64, name: &OsStr) -> Result<Vec<u8>> {
        let all = self.xattrs(self.id(inode)).await?;
        let found = all.xattrs.iter().find(|xattr| xattr.name == name.as_bytes());
        Ok(found.ok_or(Failure::from(Code::NoAttribute))?.value.clone())
    }

    /// The names of the filesets that a directory of a snapshot lacks.
    pub async fn filesets_left_out(&self, directory: u64) -> Result<Vec<OsString>> {
        let (directory, mut names) = (self.id(directory), Vec::new());
        let mut next = directory.snapshot.map(|_| Vec::new());
        while let Some(after) = next {
            let page = self.meta().query(List { at: directory.into(), after, ..List::default() });
            let page = page.await.map_err(stale_if_missing)?;
            next = page.entries.last().filter(|_| page.more).map(|it| it.name.clone());
            names.extend(page.filesets_left_out.into_iter().map(os_string));
        }
        Ok(names)
    }

    /// The names of an inode's extended attributes.
    pub async fn xattr_names(&self, inode: u64) -> Result<Vec<OsString>> {
        let all = self.xattrs(self.id(inode)).await?;
        Ok(all.xattrs.iter().map(|xattr| os_string(xattr.name.clone())).collect())
    }

    async fn xattrs(&self, inode: InodeId) -> Result<Rc<Xattrs>> {
        let Some(version) = self.describe(inode).await?.inode.xattr_version else {
            return Ok(Rc::default());
        };
        if let Some(xattrs) = self.cache().borrow().xattrs(inode, version) {
            return Ok(xattrs);
        }
        // If the answer is of a later version, its invalidation is on the way.
        let xattrs =
            Rc::new(self.meta().query(GetXattrs { inode }).await.map_err(stale_if_missing)?);
        self.cache().borrow_mut().put_xattrs(inode, version, xattrs.clone());
        Ok(xattrs)
    }

    /// Sets an extended attribute, or with no value removes it.
    pub async fn set_xattr(
        &self,
        inode: u64,
        name: &OsStr,
        value: Option<Vec<u8>>,
        mode: XattrMode,
    ) -> Result<()> {
        let exists = (mode != XattrMode::Any).then_some(mode == XattrMode::Replace);
        let set = SetXattr { inode: self.id(inode), name: name.as_bytes().to_vec(), value, exists };
        self.meta().change(set).await.map(drop).map_err(stale_if_missing)
    }

    /// Changes the layout that a directory's new files and directories get.
    pub async fn set_layout(&self, directory: u64, change: LayoutChange) -> Result<()> {
        let set = change.of(self.id(directory).into());
        self.meta().change(set).await.map(drop).map_err(stale_if_missing)
    }

    /// The room for files that have this inode's layout.
    pub async fn usage(&self, inode: u64) -> Result<Usage> {
        let layout = self.describe(self.id(inode)).await?.inode.layout;
        self.meta().send_unsent().await;
        let usage = self.meta().query(GetUsage { layout }).await?;
        Ok(Usage {
            capacity: usage.capacity_bytes,
            free: usage.free_bytes,
            inodes: usage.inodes,
            max_inodes: usage.max_inodes.unwrap_or(InodeId::PER_FILESET),
        })
    }
}

//! `stat`, and what changes it.

use std::os::unix::ffi::OsStringExt;

use std::time::Duration;

use flashweave_client::ErrorKind;
use flashweave_client::vfs::{AttributeChange, Time, Usage};
use fuser::{Errno, FileAttr};

use super::Server;
use crate::convert::{self, Result};

pub(crate) struct SetAttr {
    pub(crate) change: AttributeChange,
    pub(crate) size: Option<u64>,
    pub(crate) handle: Option<u64>,
    pub(crate) drop_privileges: bool,
    pub(crate) caller_uid: Option<u32>,
}

impl Server {
    pub(crate) async fn attributes(&self, inode: u64) -> Result<(Duration, FileAttr)> {
        let gone = || Some((self.kernel.lend(), self.kernel.last_attributes(inode)?));
        if let Some(last) = gone() {
            return Ok(last);
        }
        let found = match self.vfs.attributes(inode).await {
            Err(error) if error.kind() == ErrorKind::Stale => return Ok(gone().ok_or(error)?),
            found => found?,
        };
        Ok((self.kernel.lend(), convert::attributes(self.kernel.root, &found)))
    }

    pub(crate) async fn set_attributes(
        &self,
        inode: u64,
        set: SetAttr,
    ) -> Result<(Duration, FileAttr)> {
        let SetAttr { mut change, size, handle, drop_privileges, caller_uid } = set;
        // A change of nothing is a chown to the same owner, or the kernel's own way to ask for this
        // before a write. It checks nobody's right to either.
        let is_empty = change == AttributeChange::default() && size.is_none();
        if (drop_privileges || is_empty) && self.vfs.is_privileged(inode).await? {
            let owner = self.vfs.attributes(inode).await?.uid;
            let may =
                caller_uid.is_some_and(|uid| [0, owner].contains(&uid)) || self.is_written(inode);
            if is_empty && !may {
                return Err(Errno::EPERM.into());
            }
            self.vfs.drop_privileges(inode).await?;
        }
        if let Some(size) = size {
            match handle {
                Some(handle) => self.file(handle)?.handle.set_len(size).await?,
                None => self.vfs.open(inode).await?.set_len(size).await?,
            }
            change.modified.take_if(|time| *time == Time::Now);
        }
        if change != AttributeChange::default() || is_empty {
            self.vfs.set_attributes(inode, change).await?;
        }
        // The kernel would take these even if a recall had overtaken them.
        Ok((Duration::ZERO, self.attributes(inode).await?.1))
    }

    pub(crate) async fn read_link(&self, inode: u64) -> Result<Vec<u8>> {
        let target = self.vfs.attributes(inode).await?.symlink_target.ok_or(Errno::EINVAL)?;
        Ok(target.into_os_string().into_vec())
    }

    pub(crate) async fn usage(&self, inode: u64) -> Result<Usage> {
        Ok(self.vfs.usage(inode).await?)
    }
}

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
}

impl Server {
    pub(crate) async fn attributes(&self, inode: u64) -> Result<(Duration, FileAttr)> {
        let last = || self.kernel.last_attributes(inode);
        let attributes = match last() {
            Some(last) => last,
            None => match self.vfs.attributes(inode).await {
                Err(error) if error.kind() == ErrorKind::Stale => last().ok_or(error)?,
                found => convert::attributes(&found?),
            },
        };
        Ok((self.kernel.lend(), attributes))
    }

    pub(crate) async fn set_attributes(
        &self,
        inode: u64,
        set: SetAttr,
    ) -> Result<(Duration, FileAttr)> {
        let SetAttr { mut change, size, handle, drop_privileges } = set;
        // A change of nothing is a chown to the same owner, or the kernel's own way to ask for this.
        let is_empty = change == AttributeChange::default() && size.is_none();
        if (drop_privileges || is_empty) && !self.vfs.attributes(inode).await?.is_dir() {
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
        self.attributes(inode).await
    }

    pub(crate) async fn read_link(&self, inode: u64) -> Result<Vec<u8>> {
        let target = self.vfs.attributes(inode).await?.symlink_target.ok_or(Errno::EINVAL)?;
        Ok(target.into_os_string().into_vec())
    }

    pub(crate) async fn usage(&self, inode: u64) -> Result<Usage> {
        Ok(self.vfs.usage(inode).await?)
    }
}

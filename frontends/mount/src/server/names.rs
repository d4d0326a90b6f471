//! Looking up, creating, removing and renaming.

use std::ffi::OsStr;
use std::time::Duration;

use flashweave_client::vfs::{NewNode, RenameMode};
use flashweave_client::{Error, ErrorKind, Metadata};

use super::Server;
use super::files::Opened;
use super::growth::Shown;
use crate::errno::{Errno, Result};
use crate::stat::{Attributes, Entry};

/// A directory, and a name in it.
type Name<'a> = (u64, &'a OsStr);

impl Server {
    pub(crate) async fn lookup(&self, (directory, name): Name<'_>) -> Result<Entry> {
        Ok(match self.sizes.show(async || self.vfs.lookup(directory, name).await).await? {
            Some(shown) => self.give((directory, name), &shown),
            None => self.kernel.entry(directory, name, None),
        })
    }

    pub(crate) async fn make(&self, at: Name<'_>, new: NewNode) -> Result<Entry> {
        let trusted = self.kernel.trusts(at.0, at.1).is_some();
        let inode =
            self.vfs.create(at.0, at.1, new).await.map_err(|error| refuse_name(error, trusted))?;
        self.entry_of(at, inode).await
    }

    pub(crate) async fn link(&self, inode: u64, at: Name<'_>) -> Result<Entry> {
        let trusted = self.kernel.trusts(at.0, at.1).is_some();
        self.files.write_back(inode).await;
        self.vfs.link(inode, at.0, at.1).await.map_err(|error| refuse_name(error, trusted))?;
        // The kernel would take these attributes even if an invalidation had overtaken them.
        Ok(Entry { attributes_for: Duration::ZERO, ..self.entry_of(at, inode).await? })
    }

    /// Opens a file that the kernel has found missing. Another node may have created it since.
    pub(crate) async fn create(
        &self,
        pid: u32,
        at: Name<'_>,
        new: NewNode,
        flags: i32,
    ) -> Result<(Entry, Opened)> {
        let meter = self.jobs.meter_of(pid).await;
        let trusted = self.kernel.trusts(at.0, at.1).is_some();
        let (inode, is_new) = loop {
            match self.vfs.create(at.0, at.1, new.clone()).await {
                Ok(inode) => break (inode, true),
                Err(error)
                    if error.kind() != ErrorKind::AlreadyExists || flags & libc::O_EXCL != 0 =>
                {
                    return Err(refuse_name(error, trusted));
                }
                Err(_) => match self.vfs.lookup(at.0, at.1).await? {
                    Some(found) if plainly_allows(&found, &new) => break (found.inode, false),
                    // The kernel checks no permission on a file that it takes to be new. ESTALE
                    // makes it look the name up and start again.
                    Some(_) => return Err(Errno::ESTALE),
                    None => {}
                },
            }
        };
        let file = self.files.open(meter, inode, flags | libc::O_CREAT).await?;
        if !is_new && flags & libc::O_TRUNC != 0 {
            file.handle.set_len(0).await?;
        }
        file.validate_pages().await;
        let entry = self.entry_of(at, inode).await?;
        Ok((entry, self.hand_out(file, pid)))
    }

    pub(crate) async fn create_unnamed(
        &self,
        pid: u32,
        directory: u64,
        new: NewNode,
        flags: i32,
    ) -> Result<(Entry, Opened)> {
        let meter = self.jobs.meter_of(pid).await;
        let inode = self.vfs.create_unnamed(directory, new).await?;
        let file = self.files.open(meter, inode, flags).await?;
        let mut entry = self.nameless_entry(inode).await?;
        // The kernel takes one link away, as if the file had had a name.
        entry.attributes.links = 1;
        Ok((entry, self.hand_out(file, pid)))
    }

    pub(crate) async fn remove(
        &self,
        (directory, name): Name<'_>,
        is_directory: bool,
    ) -> Result<()> {
        Ok(self.vfs.remove(directory, name, is_directory).await?)
    }

    pub(crate) async fn rename(
        &self,
        from: Name<'_>,
        to: Name<'_>,
        mode: RenameMode,
    ) -> Result<()> {
        for (directory, name) in
            [from].into_iter().chain((mode == RenameMode::Exchange).then_some(to))
        {
            match self.vfs.lookup(directory, name).await? {
                Some(moved) if moved.is_dir() => self.files.write_all_back().await,
                Some(moved) => self.files.write_back(moved.inode).await,
                None => {}
            }
        }
        let trusted = self.kernel.trusts(to.0, to.1).is_some();
        self.kernel.carry_over([from, to]);
        let renamed = self.vfs.rename(from, to, mode).await;
        self.kernel.carry_over([from, to]);
        renamed.map_err(|error| refuse_name(error, trusted))
    }

    /// The answer for a name that has just been given to an inode, and may already have been taken away.
    async fn entry_of(&self, (directory, name): Name<'_>, inode: u64) -> Result<Entry> {
        let ask =
            async || Ok(self.vfs.lookup(directory, name).await?.filter(|it| it.inode == inode));
        match self.sizes.show(ask).await? {
            Some(shown) => Ok(self.give((directory, name), &shown)),
            None => self.nameless_entry(inode).await,
        }
    }

    fn give(&self, (directory, name): Name<'_>, shown: &Shown) -> Entry {
        self.kernel.count(&shown.metadata);
        self.entry((directory, name), shown)
    }

    pub(super) fn entry(&self, (directory, name): Name<'_>, shown: &Shown) -> Entry {
        let entry = self.kernel.entry(directory, name, Some(&shown.metadata));
        if shown.is_outdated { Entry { attributes_for: Duration::ZERO, ..entry } } else { entry }
    }

    async fn nameless_entry(&self, inode: u64) -> Result<Entry> {
        let Shown { metadata, .. } = self.sizes.show_inode(inode).await?;
        self.kernel.count(&metadata);
        Ok(Entry::uncached(Attributes::from(&metadata)))
    }
}

/// The error for a name that could not be made. A program that finds a name taken looks at it next,
/// while the kernel may still trust that it is missing. ESTALE makes the kernel look the name up
/// again, and it then returns EEXIST itself.
fn refuse_name(error: Error, is_trusted: bool) -> Errno {
    match error.kind() {
        ErrorKind::AlreadyExists if is_trusted => Errno::ESTALE,
        _ => error.into(),
    }
}

/// Whether a file is the caller's own to read and write, with nothing else to consider.
fn plainly_allows(file: &Metadata, caller: &NewNode) -> bool {
    file.is_file() && file.uid == caller.uid && file.mode & 0o7600 == 0o600
}

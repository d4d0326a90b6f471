//! Looking names up, listing them, and changing them.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;

use flashweave_proto::limits::MAX_NAME_BYTES;
use flashweave_proto::{
    Amount, Code, Create, CreateMode, Describe, Failure, FileKind, FileMap, InodeId, Link, List,
    Location, Remove, Rename,
};

use super::vfs::Vfs;
use crate::attributes::{DirEntry, FileType, Metadata, os_string};
use crate::error::{Error, ErrorKind, Result};
use crate::vfs::state::{Cache, ONE_FILE, OpenInode, stale_if_missing};

/// What is to be created.
#[derive(Clone, Debug)]
pub struct NewNode {
    /// What it is.
    pub file_type: FileType,
    /// Its permission bits.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group, unless its directory is set-group-ID.
    pub gid: u32,
    /// Its number, if it is a device.
    pub device: Option<u32>,
    /// What it points to, if it is a symlink.
    pub symlink_target: Option<PathBuf>,
}

/// What a rename does with whatever has the new name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RenameMode {
    /// It loses the name.
    Replace,
    /// The rename fails.
    NoReplace,
    /// It gets the old name.
    Exchange,
}

impl Vfs {
    /// What has a name in a directory, if anything does.
    pub async fn lookup(&self, directory: u64, name: &OsStr) -> Result<Option<Metadata>> {
        let Location { base: inode, path: name } = self.slot(directory, name)?;
        let find = |cache: &Cache| match cache.name(inode, &name)? {
            Some(child) => cache.child(child).map(Some),
            None => Some(None),
        };
        let put = |cache: &mut Cache, answer: std::result::Result<FileMap, Failure>| {
            let child = match answer {
                Err(failure) if failure.code() == Code::NotFound => None,
                Err(Failure { onward: Some(root), .. }) => {
                    cache.put_name(inode, &name, Some(root.base));
                    return Ok(());
                }
                answer => Some(answer?),
            };
            cache.put_name(inode, &name, child.as_ref().map(|map| map.inode.id));
            child.iter().for_each(|map| cache.put(map));
            Ok(())
        };
        let ask = || {
            self.coherence().cached(
                inode,
                find,
                || Describe { inode, name: Some(name.clone()) },
                put,
            )
        };
        if self.cache().borrow().name(inode, &name).is_none()
            && self.delegations().take_first_miss(inode)
        {
            // New names need no request once a directory is listed, and most directories fit one page.
            drop(Box::pin(self.list_names(directory, "".as_ref(), 1)).await);
        }
        let mut found = ask().await?;
        if let Some(map) = &found
            && self.commit_hidden_blocks(map.inode.id).await
        {
            found = Box::pin(ask()).await?;
        }
        if let Some(junction) = found.take_if(|it| it.inode.id.is_root()) {
            found = Box::pin(self.root_of(junction.inode.id)).await?;
        }
        Ok(found.map(|map| self.with_own_writes(map.inode)))
    }

    /// From one to `limit` entries whose names come after `after`, or none at the directory's end.
    pub async fn list(&self, directory: u64, after: &OsStr, limit: usize) -> Result<Vec<DirEntry>> {
        let (directory, after) = (self.id(directory), after.as_bytes());
        let page =
            || self.page(directory, after, |cache| cache.list(directory, after, limit.max(1)));
        let mut entries = page().await?;
        let mut has_waited = false;
        for (_, inode) in &entries {
            has_waited |= inode.id.is_root() || self.commit_hidden_blocks(inode.id).await;
            if inode.id.is_root() {
                Box::pin(self.root_of(inode.id)).await?;
            }
        }
        if has_waited {
            // The other entries may have been recalled meanwhile.
            entries = Box::pin(page()).await?;
        }
        let entry = |(name, inode)| DirEntry {
            name: os_string(name),
            metadata: self.with_own_writes(inode),
        };
        Ok(entries.into_iter().map(entry).collect())
    }

    /// As [`Vfs::list`], with only each entry's name, inode and type. That is several times as fast.
    pub async fn list_names(
        &self,
        directory: u64,
        after: &OsStr,
        limit: usize,
    ) -> Result<Vec<(OsString, u64, FileType)>> {
        let (directory, after) = (self.id(directory), after.as_bytes());
        let find = |cache: &Cache| {
            cache.list_with(directory, after, limit.max(1), |id| Some((id, cache.kind(id)?)))
        };
        let entries = self.page(directory, after, find).await?.into_iter();
        Ok(entries
            .map(|(name, (id, kind))| (os_string(name), self.number(id), kind.into()))
            .collect())
    }

    /// What `find` gives, once the cache has a directory's names after `after`.
    async fn page<T>(
        &self,
        directory: InodeId,
        after: &[u8],
        find: impl Fn(&Cache) -> Option<T>,
    ) -> std::result::Result<T, Failure> {
        let list = || List {
            at: directory.into(),
            after: after.to_vec(),
            with_maps: Some(true),
            with_snapshot_dir: Some(true),
            segments_once: None,
        };
        let put = |cache: &mut Cache, answer: std::result::Result<_, _>| {
            answer.map(|listing| cache.put_listing(directory, after, listing))
        };
        self.coherence().cached(directory, find, list, put).await
    }

    /// A fileset's root, unless that is being removed.
    async fn root_of(&self, root: InodeId) -> Result<Option<FileMap>> {
        match self.describe(root).await {
            Err(error) if error.kind() == ErrorKind::Stale => Ok(None),
            found => found.map(Some),
        }
    }

    /// The directory that holds a directory. The root holds itself.
    pub async fn parent(&self, directory: u64) -> Result<u64> {
        Ok(self
            .describe(self.id(directory))
            .await?
            .inode
            .parent
            .map_or(directory, |id| self.number(id)))
    }

    /// Creates something under a name that is free, and returns its inode.
    pub async fn create(&self, directory: u64, name: &OsStr, new: NewNode) -> Result<u64> {
        self.create_at(self.slot(directory, name)?, CreateMode::Exclusive, new).await
    }

    /// Creates a file with no name. It goes when it is closed, unless it has been linked by then.
    pub async fn create_unnamed(&self, directory: u64, new: NewNode) -> Result<u64> {
        self.create_at(self.id(directory).into(), CreateMode::Unnamed, new).await
    }

    async fn create_at(&self, at: Location, how: CreateMode, new: NewNode) -> Result<u64> {
        let NewNode { file_type, mode, uid, gid, device, symlink_target } = new;
        let (how, kind) = (how.into(), FileKind::from(file_type).into());
        let symlink_target = symlink_target.map(|target| target.as_os_str().as_bytes().to_vec());
        let create =
            Create { at, how, kind, mode, uid, gid, symlink_target, device, ..Create::default() };
        if create.how() == CreateMode::Exclusive
            && self.prepare_name(&create.at, ONE_FILE).await?
            && let Some(id) = self.delegations().next_number(create.at.base).await?
            && let Some(id) = self.early().create(id, &create)
        {
            return Ok(id.value);
        }
        self.meta().send_unsent().await;
        Ok(self.engine().create(create).await?.id.value)
    }

    /// Tries to get the delegation of a name's directory, and has the cache learn what a change to the
    /// name depends on. It tells whether the change is worth trying early.
    async fn prepare_name(&self, at: &Location, needed: Amount) -> Result<bool> {
        let ready = async {
            self.describe(at.base).await?;
            self.lookup(self.number(at.base), OsStr::from_bytes(&at.path)).await
        };
        Ok(self.delegations().prepare(at.base, needed).await? && ready.await.is_ok())
    }

    /// Gives a file one more name, once what has been written to it is committed.
    pub async fn link(&self, inode: u64, directory: u64, name: &OsStr) -> Result<()> {
        let link = Link { inode: self.id(inode), to: self.slot(directory, name)? };
        self.delegations().note_seen(link.inode);
        self.sync_intact(link.inode).await?;
        self.meta().change(link).await.map(drop).map_err(stale_if_missing)
    }

    /// Removes the name of an empty directory, or else of anything else.
    pub async fn remove(&self, directory: u64, name: &OsStr, is_directory: bool) -> Result<()> {
        let remove = Remove { at: self.slot(directory, name)?, directory: is_directory };
        // A program removes a file once it has made another from it, so that must not have been lost.
        let losses = self.log().losses();
        let is_ready = self.prepare_name(&remove.at, Amount::default()).await?;
        self.log().check_since(losses)?;
        if !is_ready || self.early().remove(&remove).is_none() {
            self.log().flush().await;
            self.log().check_since(losses)?;
            self.meta().change(remove).await?;
        }
        Ok(())
    }

    /// Renames in one step. What this client has written is committed first, so that nobody finds
    /// the new name ahead of the data. It fails for a file that has lost writes, until that is
    /// emptied, and for any directory above such a file.
    pub async fn rename(
        &self,
        from: (u64, &OsStr),
        to: (u64, &OsStr),
        mode: RenameMode,
    ) -> Result<()> {
        let exchange = mode == RenameMode::Exchange;
        let rename = Rename {
            from: self.slot(from.0, from.1)?,
            to: self.slot(to.0, to.1)?,
            no_replace: mode == RenameMode::NoReplace,
            exchange: Some(exchange),
            replaces: None,
        };
        let losses = self.log().losses();
        if self.rename_early(&rename).await? {
            return Ok(());
        }
        for (directory, name) in [from].into_iter().chain(exchange.then_some(to)) {
            let moved = self.lookup(directory, name).await?;
            moved.iter().for_each(|it| self.delegations().note_seen(self.id(it.inode)));
            match moved {
                Some(moved) if moved.is_dir() => {
                    // Which of the open files lie in it is not known. Their failures are kept as losses.
                    drop(self.open_inodes().sync_all().await);
                    self.check_early_changes_below(self.id(moved.inode)).await?;
                    self.engine().data().losses().check_below(self.id(moved.inode)).await?;
                }
                Some(moved) => self.sync_intact(self.id(moved.inode)).await?,
                None => {}
            }
        }
        self.log().flush().await;
        self.log().check_since(losses)?;
        self.meta().change(rename).await?;
        Ok(())
    }

    /// Renames a file that nobody else has seen as a step of the log, and tells whether it has.
    async fn rename_early(&self, rename: &Rename) -> Result<bool> {
        let (delegations, Rename { from, to, .. }) = (self.delegations(), rename);
        let moved = self.cache().borrow().name(from.base, &from.path).flatten();
        let Some(moved) = moved.filter(|&it| delegations.unseen_in(it).is_some()) else {
            return Ok(false);
        };
        let is_logged = |it: Rc<OpenInode>| it.file().loggable_bytes() == Some(0);
        if delegations.writes_behind() && self.open_inodes().get(moved).is_some_and(is_logged) {
            self.engine()
                .data()
                .losses()
                .check_file(moved)
                .and(self.open_inodes().report(moved))?;
        } else {
            self.sync_intact(moved).await?;
        }
        let is_ready = self.prepare_name(to, Amount::default()).await?
            && self.cache().borrow().name(from.base, &from.path) == Some(Some(moved));
        let Some(fate) = is_ready.then(|| self.early().rename(rename)).flatten() else {
            return Ok(false);
        };
        if !delegations.writes_behind() {
            self.meta().send_unsent().await;
            fate.await.unwrap_or(Err(Code::Internal.into()))?;
        }
        Ok(true)
    }

    /// Commits the log, and fails if one of its changes below a directory has been lost.
    async fn check_early_changes_below(&self, top: InodeId) -> Result<()> {
        self.meta().send_unsent().await;
        let lost = self.early().losses();
        for ((directory, name), cause) in lost {
            match self.lies_in(directory, top).await {
                Err(error) if error.kind() == ErrorKind::Stale => {
                    self.early().forget_loss(directory, &name)
                }
                Ok(true) => {
                    let name = String::from_utf8_lossy(&name);
                    let why = format!(
                        "the change to {name:?} below it is lost, so make it again: {cause}"
                    );
                    return Err(Failure::new(cause.code(), why).into());
                }
                outcome => drop(outcome?),
            }
        }
        Ok(())
    }

    async fn lies_in(&self, mut directory: InodeId, top: InodeId) -> Result<bool> {
        while directory != top {
            match self.describe(directory).await?.inode.parent {
                Some(parent) if !directory.is_root() => directory = parent,
                _ => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Commits a file's writes, and fails if it has lost any.
    async fn sync_intact(&self, file: InodeId) -> std::result::Result<(), Failure> {
        let synced = self.open_inodes().sync(file).await;
        self.engine().data().losses().check_file(file).and(synced)
    }

    fn slot(&self, directory: u64, name: &OsStr) -> Result<Location> {
        match name.as_bytes() {
            path if matches!(path, b"" | b"." | b"..") || path.contains(&b'/') => Err(Error::new(
                ErrorKind::InvalidInput,
                format!("{name:?} is not a name in a directory"),
            )),
            path if path.len() > MAX_NAME_BYTES => Err(Failure::from(Code::NameTooLong).into()),
            path => Ok(Location { base: self.id(directory), path: path.to_vec() }),
        }
    }
}

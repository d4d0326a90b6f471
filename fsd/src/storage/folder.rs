//! What a node stores: the files of each of its replicas, in one folder.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::{fs, io};

use flashweave_proto::GroupId;
use flashweave_raft_meta::{DurableFile, GroupFiles};
use flashweave_reactor::outwait_predecessor;

use crate::error::Error;
use crate::storage::disk::{Cushioned, Volume};

/// Where a node's replicas are kept.
pub trait Folder {
    /// Opens or creates a replica's files.
    fn open(&self, group: GroupId) -> Result<GroupFiles, Error>;
    /// Whether there is anything of a replica.
    fn has(&self, group: GroupId) -> bool;
    /// Deletes a replica's files. Whoever still has them open cannot write to any later ones.
    fn remove(&self, group: GroupId);
}

impl Folder for PathBuf {
    fn open(&self, group: GroupId) -> Result<GroupFiles, Error> {
        GroupFiles::open(self, &group.name())
            .map_err(|reason| Error::Folder { path: self.clone(), reason })
    }

    fn has(&self, group: GroupId) -> bool {
        GroupFiles::are_left(self, &group.name())
    }

    fn remove(&self, group: GroupId) {
        GroupFiles::remove(self, &group.name());
    }
}

/// What a node stores.
#[derive(Clone)]
pub struct Files {
    folder: Rc<dyn Folder>,
    opened: Rc<RefCell<BTreeMap<GroupId, GroupFiles>>>,
    pub(crate) volume: Arc<dyn Volume>,
}

impl Files {
    /// The files in `folder`. When `volume` is full, their writes draw on its reserve.
    pub fn new(volume: Arc<dyn Volume>, folder: impl Folder + 'static) -> Self {
        Self { folder: Rc::new(folder), opened: Rc::default(), volume }
    }

    fn open(&self, group: GroupId) -> Result<GroupFiles, Error> {
        let cushion = |file| Arc::new(Cushioned(file, self.volume.clone())) as Arc<dyn DurableFile>;
        let GroupFiles { store, logs, sums } = self.folder.open(group)?;
        Ok(GroupFiles { store: cushion(store), logs: logs.map(cushion), sums: sums.map(cushion) })
    }

    pub(crate) fn has(&self, group: GroupId) -> bool {
        self.folder.has(group)
    }

    pub(crate) fn remove(&self, group: GroupId) {
        self.opened.borrow_mut().remove(&group);
        self.folder.remove(group);
    }

    /// What the shards' stores take of the disk.
    pub(crate) fn stores_bytes(&self) -> u64 {
        let opened = self.opened.borrow();
        let shards = opened.iter().filter(|(group, _)| **group != GroupId::REGISTRY);
        shards.filter_map(|(_, it)| it.store.allocated().ok()).sum()
    }

    pub(crate) fn of(&self, group: GroupId) -> Result<GroupFiles, Error> {
        let mut opened = self.opened.borrow_mut();
        let files = opened.remove(&group).map_or_else(|| self.open(group), Ok)?;
        Ok(opened.entry(group).or_insert(files).clone())
    }

    pub(crate) fn groups(&self) -> Vec<GroupId> {
        self.opened.borrow().keys().copied().collect()
    }

    /// Whether nothing that was given these files can still write to them.
    pub(crate) fn are_let_go(&self) -> bool {
        let opened = self.opened.borrow();
        let mut files = opened.values().flat_map(|it| it.logs.iter().chain([&it.store]));
        files.all(|it| Arc::strong_count(it) == 1)
    }
}

/// Whether a node has stored its replicas of the registry and of the first shard in this folder.
pub fn has_state(data_dir: &Path) -> bool {
    [GroupId::REGISTRY, GroupId::ROOT_SHARD]
        .iter()
        .all(|it| GroupFiles::exist(data_dir, &it.name()))
}

/// Locks a node's folder.
pub(crate) fn open_folder(folder: &Path) -> Result<(File, Files), Error> {
    let path = folder.to_owned();
    let unusable = move |reason| Error::Folder { path: path.clone(), reason };
    let (lock, folder) = (lock(folder).map_err(&unusable)?, folder.to_owned());
    let reserve =
        File::options().write(true).create(true).truncate(false).open(folder.join("reserve"));
    let volume = Arc::new(reserve.map_err(&unusable)?);
    Ok((lock, Files::new(volume, folder)))
}

fn lock(folder: &Path) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    File::open(folder.parent().unwrap_or(folder))?.sync_all()?;
    let lock = File::open(folder)?;
    outwait_predecessor(|| lock.try_lock(), |error| matches!(error, TryLockError::WouldBlock))
        .map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("it is in use by another fsd"),
            TryLockError::Error(error) => error,
        })?;
    Ok(lock)
}

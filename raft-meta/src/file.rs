//! The files that a replica keeps.

use std::fmt::Debug;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

const SUFFIXES: [&str; 4] = ["log0", "log1", "store", "sums"];

/// A file, whose calls block. What is written may be lost, in any order, until it is synced.
pub trait DurableFile: Debug + Send + Sync {
    /// Its length.
    fn size(&self) -> io::Result<u64>;
    /// How much of its disk it takes, which is less than its length if it has holes.
    fn allocated(&self) -> io::Result<u64>;
    /// Fills `buffer`.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    /// Writes all of `bytes`, growing the file if need be.
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// Cuts it, or extends it with zeros.
    fn resize(&self, len: u64) -> io::Result<()>;
    /// Makes all earlier writes and changes of size durable.
    fn sync(&self) -> io::Result<()>;
}

impl DurableFile for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn allocated(&self) -> io::Result<u64> {
        Ok(self.metadata()?.blocks() * 512)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn resize(&self, len: u64) -> io::Result<()> {
        self.set_len(len)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}

/// The files of one replica. They are empty at first.
#[derive(Clone)]
pub struct GroupFiles {
    /// The state machine's records.
    pub store: Arc<dyn DurableFile>,
    /// The log is in one of these, and moves to the other when it is compacted.
    pub logs: [Arc<dyn DurableFile>; 2],
    /// The checksums of a large store's blocks. Without them, the whole store is read at each
    /// start.
    pub sums: Option<Arc<dyn DurableFile>>,
}

impl GroupFiles {
    /// Whether a folder has a replica's files, with something in them.
    pub fn exist(folder: &Path, name: &str) -> bool {
        let is_filled = |suffix| {
            folder.join(format!("{name}.{suffix}")).metadata().is_ok_and(|file| file.len() > 0)
        };
        // A node that waits to join has a store with nothing in it, and no log.
        ["log0", "log1"].into_iter().any(is_filled)
    }

    /// Whether a folder has any of a replica's files, even an empty one.
    pub fn are_left(folder: &Path, name: &str) -> bool {
        SUFFIXES.iter().any(|suffix| folder.join(format!("{name}.{suffix}")).exists())
    }

    /// Deletes a replica's files, as far as it can.
    pub fn remove(folder: &Path, name: &str) {
        for suffix in SUFFIXES {
            drop(std::fs::remove_file(folder.join(format!("{name}.{suffix}"))));
        }
    }
    /// Whether there is no log, and no store but one whose creation was cut off before its first bytes.
    pub(crate) fn were_never_used(&self) -> io::Result<bool> {
        let mut magic = [0; 8];
        self.store.read(0, &mut magic[..self.store.size()?.min(8) as usize])?;
        Ok(magic == [0; 8] && self.logs[0].size()? + self.logs[1].size()? == 0)
    }

    /// Empties the files. The logs go first, since a store without its log is recognised as
    /// damaged.
    pub(crate) fn wipe(&self) -> io::Result<()> {
        let mut files = self.logs.iter().chain([&self.store]).chain(&self.sums);
        files.try_for_each(|file| file.resize(0).and_then(|()| file.sync()))
    }

    /// Opens or creates `NAME.store`, `.sums`, `.log0` and `.log1` in a folder that the caller has locked.
    pub fn open(folder: &Path, name: &str) -> io::Result<Self> {
        let open = |suffix| -> io::Result<Arc<dyn DurableFile>> {
            let path = folder.join(format!("{name}.{suffix}"));
            Ok(Arc::new(
                File::options()
                    .read(true)
                    .write(true)
                    .create(true)
                    .truncate(false)
                    .mode(0o600)
                    .open(path)?,
            ))
        };
        let files = Self {
            store: open("store")?,
            logs: [open("log0")?, open("log1")?],
            sums: Some(open("sums")?),
        };
        File::open(folder)?.sync_all()?;
        Ok(files)
    }
}

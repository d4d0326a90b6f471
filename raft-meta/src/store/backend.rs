//! The store's file, with a guard against rot.
//!
//! `redb` has checksums, but looks at them only when it is asked to check everything. Once it has,
//! each block that is read must be what was last read or written there. The table of their sums takes
//! a thousandth of the file's size in memory.
//!
//! A large store takes too long to check at each start, so each checkpoint saves the table. `redb`
//! overwrites no block that its last checkpoint needs, except the first, which names that checkpoint.
//! So a saved table holds for as long as the first block is the one that it was saved with.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use crc_fast::crc32_iscsi;
use flashweave_proto::limits::BLOCK_BYTES;
use redb::BackendError;

use crate::DurableFile;

const UNKNOWN: u32 = 0;

/// The first bytes of a saved table. Then come the store's first block, the sums, and the CRC32C of
/// all that.
const MAGIC: &[u8; 8] = b"FWSUMS\x00\x01";
/// A smaller store is checked in a moment.
const LARGE_BYTES: u64 = if cfg!(test) { 2 << 20 } else { 64 << 20 };

#[derive(Debug)]
pub(super) struct Guard {
    file: Arc<dyn DurableFile>,
    saved: Option<Arc<dyn DurableFile>>,
    sums: Mutex<Vec<u32>>,
    /// Says where the first bad block was.
    pub(super) rot: OnceLock<String>,
}

#[derive(Debug)]
pub(super) struct Backend(pub(super) Arc<Guard>);

impl Guard {
    pub(super) fn new(file: Arc<dyn DurableFile>, saved: Option<Arc<dyn DurableFile>>) -> Self {
        Self { file, saved, sums: Mutex::default(), rot: OnceLock::new() }
    }

    /// Loads the saved table, and returns whether there was one that is still valid.
    pub(super) fn load(&self) -> io::Result<bool> {
        let Some(saved) = self.saved.as_ref().filter(|_| self.is_large()) else { return Ok(false) };
        let mut bytes = vec![0; saved.size()?.min(self.file.size()?) as usize];
        saved.read(0, &mut bytes)?;
        let body = bytes
            .split_last_chunk()
            .filter(|(body, crc)| crc32_iscsi(body) == u32::from_le_bytes(**crc));
        let heading = self.heading()?;
        let Some(sums) = body.and_then(|(body, _)| body.strip_prefix(&*heading)) else {
            return Ok(false);
        };
        *self.sums(0) = sums.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        Ok(true)
    }

    /// Saves the table, just after a checkpoint. It needs no sync, since a torn or older one is not
    /// valid.
    pub(super) fn save(&self) -> io::Result<()> {
        let Some(saved) = self.saved.as_ref().filter(|_| self.is_large()) else { return Ok(()) };
        let mut bytes = self.heading()?;
        bytes.extend(self.sums(0).iter().flat_map(|sum| sum.to_le_bytes()));
        bytes.extend(crc32_iscsi(&bytes).to_le_bytes());
        saved.write(0, &bytes)?;
        saved.resize(bytes.len() as u64)?;
        // A read may have met rot meanwhile.
        self.rot.get().map_or(Ok(()), |_| self.forget())
    }

    /// Has the next start check everything.
    fn forget(&self) -> io::Result<()> {
        self.saved.as_ref().map_or(Ok(()), |saved| saved.resize(0))
    }

    fn is_large(&self) -> bool {
        self.file.size().is_ok_and(|size| size >= LARGE_BYTES)
    }

    fn heading(&self) -> io::Result<Vec<u8>> {
        let mut heading = [&MAGIC[..], &[0; BLOCK_BYTES]].concat();
        self.file.read(0, &mut heading[MAGIC.len()..]).map(|()| heading)
    }

    /// The table, which has room for the blocks below `end`.
    fn sums(&self, end: u64) -> MutexGuard<'_, Vec<u32>> {
        let mut sums = self.sums.lock().unwrap_or_else(PoisonError::into_inner);
        let blocks = sums.len().max(end.div_ceil(BLOCK_BYTES as u64) as usize);
        sums.resize(blocks, UNKNOWN);
        sums
    }
}

/// Each block that the bytes touch, with its sum if they cover all of it.
fn blocks(offset: u64, bytes: &[u8]) -> impl Iterator<Item = (usize, u32)> {
    let (start, end) = (offset as usize, offset as usize + bytes.len());
    (start / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES)).map(move |block| {
        let whole =
            (block * BLOCK_BYTES).checked_sub(start).and_then(|at| bytes.get(at..at + BLOCK_BYTES));
        (block, whole.map_or(UNKNOWN, |whole| crc32_iscsi(whole).max(UNKNOWN + 1)))
    })
}

impl redb::StorageBackend for Backend {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.file.size()?)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.0.file.read(offset, out)?;
        let mut sums = self.0.sums(offset + out.len() as u64);
        for (block, sum) in blocks(offset, out).filter(|&(_, sum)| sum != UNKNOWN) {
            if ![UNKNOWN, sum].contains(&sums[block]) {
                let rot =
                    self.0.rot.get_or_init(|| format!("block {block} of the store has rotted"));
                self.0.forget()?;
                return Err(io::Error::new(io::ErrorKind::InvalidData, rot.clone()).into());
            }
            sums[block] = sum;
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.0.sums(0).truncate(len as usize / BLOCK_BYTES);
        Ok(self.0.file.resize(len)?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.0.file.sync()?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.0.file.write(offset, data)?;
        let mut sums = self.0.sums(offset + data.len() as u64);
        blocks(offset, data).for_each(|(block, sum)| sums[block] = sum);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use flashweave_proto::{Inode, StoreIdentity};

    use crate::GroupFiles;
    use crate::store::{Records, Store, keys};

    const MARK: &[u8] = b"a mark that is in one record";

    /// Makes a large store, and leaves it as a kill would, with changes after its checkpoint.
    fn killed(files: &GroupFiles) {
        let store =
            Store::open(files.store.clone(), files.sums.clone(), crate::CACHE_BYTES).unwrap();
        store.claim(&StoreIdentity::default()).unwrap();
        for (round, fill) in [(0, &b"first"[..]), (1, b"later")] {
            let write = store.apply(Default::default(), |change| {
                (0..4000).try_for_each(|number| {
                    let inline =
                        if (round, number) == (0, 2000) { MARK.to_vec() } else { fill.repeat(200) };
                    change.put(&keys::inode(number.into()), &Inode { inline, ..Inode::default() })
                })
            });
            write.unwrap();
            if round == 0 {
                store.checkpoint().unwrap();
            }
        }
        std::mem::forget(store);
    }

    #[test]
    fn a_large_store_starts_unchecked_and_still_finds_rot_and_then_starts_checked() {
        let folder = tempfile::tempdir().unwrap();
        let files = GroupFiles::open(folder.path(), "shard").unwrap();
        killed(&files);
        let open = || Store::open(files.store.clone(), files.sums.clone(), crate::CACHE_BYTES);
        let store = open().unwrap();
        assert!(store.is_unchecked());
        store.view().unwrap().read_through().unwrap();
        assert_eq!(store.view().unwrap().require(&keys::inode(2000.into())).unwrap().inline, MARK);
        store.checkpoint().unwrap();
        std::mem::forget(store);

        let bytes = std::fs::read(folder.path().join("shard.store")).unwrap();
        for (at, _) in bytes.windows(MARK.len()).enumerate().filter(|(_, it)| *it == MARK) {
            files.store.write(at as u64, b"A").unwrap();
        }
        let store = open().unwrap();
        assert!(store.view().unwrap().read_through().is_err() && store.check().is_err());
        std::mem::forget(store);
        assert!(open().is_err_and(|error| error.is_damage()));
    }

    #[test]
    fn a_table_that_is_torn_or_of_another_checkpoint_is_not_trusted() {
        let folder = tempfile::tempdir().unwrap();
        let files = GroupFiles::open(folder.path(), "shard").unwrap();
        let is_unchecked = |sums| {
            let store = Store::open(files.store.clone(), sums, crate::CACHE_BYTES).unwrap();
            store.checkpoint().unwrap();
            std::mem::ManuallyDrop::new(store).is_unchecked()
        };
        killed(&files);
        files.sums.as_ref().unwrap().write(5000, b"torn").unwrap();
        assert!(!is_unchecked(files.sums.clone()));
        assert!(is_unchecked(files.sums.clone()));
        assert!(!is_unchecked(None));
        assert!(!is_unchecked(files.sums.clone()));
    }
}

//! The store's file, with a guard against rot.
//!
//! `redb` has checksums, but looks at them only when it is asked to check everything, which
//! [`Store::open`](super::Store::open) does. From then on, each block that is read must be what was
//! last read or written there. That takes a thousandth of the file's size in memory.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use crc_fast::crc32_iscsi;
use flashweave_proto::limits::BLOCK_BYTES;
use redb::BackendError;

use crate::DurableFile;

const UNKNOWN: u32 = 0;

#[derive(Debug)]
pub(super) struct Backend {
    file: Arc<dyn DurableFile>,
    sums: Mutex<Vec<u32>>,
    /// Says where the first bad block was.
    rot: Arc<OnceLock<String>>,
}

impl Backend {
    pub(super) fn new(file: Arc<dyn DurableFile>, rot: Arc<OnceLock<String>>) -> Self {
        Self { file, sums: Mutex::default(), rot }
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
        Ok(self.file.size()?)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.file.read(offset, out)?;
        let mut sums = self.sums(offset + out.len() as u64);
        for (block, sum) in blocks(offset, out).filter(|&(_, sum)| sum != UNKNOWN) {
            if ![UNKNOWN, sum].contains(&sums[block]) {
                let rot = self.rot.get_or_init(|| format!("block {block} of the store has rotted"));
                return Err(io::Error::new(io::ErrorKind::InvalidData, rot.clone()).into());
            }
            sums[block] = sum;
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.sums(0).truncate(len as usize / BLOCK_BYTES);
        Ok(self.file.resize(len)?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.file.sync()?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.file.write(offset, data)?;
        let mut sums = self.sums(offset + data.len() as u64);
        blocks(offset, data).for_each(|(block, sum)| sums[block] = sum);
        Ok(())
    }
}

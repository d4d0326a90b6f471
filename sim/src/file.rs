//! A metadata node's files, behind a page cache that a power cut empties.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use flashweave_raft_meta::DurableFile;

use flashweave_fsd::Volume;

const SECTOR_BYTES: usize = 512;
const BLOCK_BYTES: usize = 4096;

/// A simulated file. Clones are the same file.
#[derive(Clone, Debug, Default)]
pub(crate) struct SimFile(Arc<Mutex<State>>);

#[derive(Clone, Debug, Default)]
struct State {
    current: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<std::ops::Range<usize>>,
    /// Those that were ever written. The others take no space.
    blocks: BTreeSet<usize>,
    /// Rises when the process dies, so that its destructors cannot write.
    owner: u64,
    dies_at_next_sync: bool,
}

#[derive(Debug)]
struct Opened {
    file: SimFile,
    owner: u64,
    volume: Arc<dyn Volume>,
}

impl SimFile {
    pub(crate) fn open(&self, volume: Arc<dyn Volume>) -> Arc<dyn DurableFile> {
        Arc::new(Opened { file: self.clone(), owner: self.state().owner, volume })
    }

    /// What it takes of its volume.
    pub(crate) fn allocated(&self) -> u64 {
        (self.state().blocks.len() * BLOCK_BYTES) as u64
    }

    /// Another file with the same contents.
    pub(crate) fn copy(&self) -> Self {
        Self(Arc::new(Mutex::new(self.state().clone())))
    }

    pub(crate) fn overwrite_with(&self, other: &Self) {
        let (copy, mut state) = (other.state().clone(), self.state());
        *state = State { owner: state.owner + 1, ..copy };
    }

    pub(crate) fn disown(&self) {
        let mut state = self.state();
        state.owner += 1;
        state.dies_at_next_sync = false;
    }

    /// The next sync fails, and so does all after it: the node stops between a write and its sync.
    pub(crate) fn die_at_next_sync(&self, dies: bool) {
        self.state().dies_at_next_sync = dies;
    }

    /// Flips a bit in a byte that is not zero, on the medium and in the cache.
    pub(crate) fn rot(&self, salt: u64) {
        /// A format's version that rots looks like a newer format, which stops a node.
        const SPARED_BYTES: usize = 16;
        let State { current, durable, .. } = &mut *self.state();
        let written =
            || (SPARED_BYTES..current.len().min(durable.len())).filter(|&at| current[at] != 0);
        if let Some(at) =
            (salt as usize).checked_rem(written().count()).and_then(|n| written().nth(n))
        {
            [current, durable].into_iter().for_each(|bytes| bytes[at] ^= 1 << (salt >> 61));
        }
    }

    /// Loses all of it.
    pub(crate) fn erase(&self) {
        let state = &mut *self.state();
        *state = State { owner: state.owner + 1, ..State::default() };
    }

    /// Any of the sectors that were not synced are lost. Which ones depends on `salt`, and not on the
    /// order in which the store happened to write them.
    pub(crate) fn lose_cache(&self, salt: u64) {
        let State { current, durable, unsynced, .. } = &mut *self.state();
        durable.resize(durable.len().max(current.len()), 0);
        for sector in unsynced
            .drain(..)
            .flat_map(|range| range.start / SECTOR_BYTES..range.end.div_ceil(SECTOR_BYTES))
        {
            let mut hasher = DefaultHasher::new();
            (salt, sector).hash(&mut hasher);
            let range = sector * SECTOR_BYTES..current.len().min((sector + 1) * SECTOR_BYTES);
            if hasher.finish() % 4 < salt % 5 && !range.is_empty() {
                durable[range.clone()].copy_from_slice(&current[range]);
            }
        }
        current.clone_from(durable);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

impl Opened {
    fn state(&self) -> io::Result<MutexGuard<'_, State>> {
        Some(self.file.state())
            .filter(|state| state.owner == self.owner)
            .ok_or_else(|| io::Error::other(POWER_CUT))
    }
}

/// What a node that dies of [`SimFile::die_at_next_sync`] says.
pub(crate) const POWER_CUT: &str = "simulated power cut";

impl DurableFile for Opened {
    fn size(&self) -> io::Result<u64> {
        Ok(self.state()?.current.len() as u64)
    }

    fn allocated(&self) -> io::Result<u64> {
        Ok(self.file.allocated())
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        io::Read::read_exact(
            &mut self.state()?.current.get(offset as usize..).unwrap_or_default(),
            buffer,
        )
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (range, free) =
            (offset as usize..offset as usize + bytes.len(), self.volume.space()?.free);
        let State { current, unsynced, blocks, .. } = &mut *self.state()?;
        let touched = range.start / BLOCK_BYTES..range.end.div_ceil(BLOCK_BYTES);
        let new = touched.len() - blocks.range(touched.clone()).count();
        if (new * BLOCK_BYTES) as u64 > free {
            return Err(io::ErrorKind::StorageFull.into());
        }
        blocks.extend(touched.filter(|_| new > 0));
        current.resize(current.len().max(range.end), 0);
        current[range.clone()].copy_from_slice(bytes);
        unsynced.push(range);
        Ok(())
    }

    fn resize(&self, len: u64) -> io::Result<()> {
        let State { current, unsynced, blocks, .. } = &mut *self.state()?;
        blocks.split_off(&(len as usize).div_ceil(BLOCK_BYTES));
        unsynced.push(current.len()..len as usize);
        current.resize(len as usize, 0);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let State { current, durable, unsynced, owner, dies_at_next_sync, .. } =
            &mut *self.state()?;
        if *dies_at_next_sync {
            *owner += 1;
            return Err(io::Error::other(POWER_CUT));
        }
        durable.resize(current.len(), 0);
        for range in unsynced
            .drain(..)
            .map(|range| range.start..range.end.min(current.len()))
            .filter(|range| !range.is_empty())
        {
            durable[range.clone()].copy_from_slice(&current[range]);
        }
        Ok(())
    }
}

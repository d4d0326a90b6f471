//! Buffers that go back to their pool when dropped, on any thread.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use flashweave_proto::limits::BLOCK_BYTES;
use flashweave_reactor::{Buffer, Pool};

const KEEP_BYTES: usize = 32 << 20;

/// A pool. Clones share it.
#[derive(Clone)]
pub struct Buffers(Arc<Mutex<Pool>>);

/// A buffer of a power of two bytes, which holds what its last user left.
pub struct PooledBuffer {
    buffer: Option<Buffer>,
    pool: Buffers,
}

impl Default for Buffers {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Pool::new(KEEP_BYTES))))
    }
}

impl Buffers {
    /// A buffer of at least `len` bytes, which is at most the size of a blob.
    pub fn take(&self, len: usize) -> PooledBuffer {
        PooledBuffer { buffer: Some(self.pool().take(len)), pool: self.clone() }
    }

    /// Returns the free buffers' memory to the system.
    pub fn trim(&self) {
        self.pool().trim();
    }

    fn pool(&self) -> MutexGuard<'_, Pool> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl PooledBuffer {
    /// The first `len` bytes and zeros up to a whole block, which nobody can change any more.
    pub fn freeze(mut self, len: usize) -> Bytes {
        let padded = len.next_multiple_of(BLOCK_BYTES);
        self[len..padded].fill(0);
        Bytes::from_owner(self).slice(..padded)
    }
}

impl Deref for PooledBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.buffer.as_deref().unwrap_or_default()
    }
}

impl DerefMut for PooledBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.buffer.as_deref_mut().unwrap_or_default()
    }
}

impl AsRef<[u8]> for PooledBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        self.buffer.take().into_iter().for_each(|buffer| self.pool.pool().give(buffer));
    }
}

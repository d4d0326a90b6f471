//! Anonymous mappings, which a device may be given access to for as long as they live.
#![allow(unsafe_code)]

use std::any::Any;
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock, PoisonError, RwLock, RwLockWriteGuard, Weak};
use std::{io, ptr};

/// The regions that buffers are cut from, by address.
static LISTED: RwLock<BTreeMap<usize, Weak<Region>>> = RwLock::new(BTreeMap::new());

pub(crate) type Frozen = RwLockWriteGuard<'static, BTreeMap<usize, Weak<Region>>>;

/// Keeps all other threads from the list.
pub(crate) fn freeze() -> Frozen {
    LISTED.write().unwrap_or_else(PoisonError::into_inner)
}

/// An anonymous mapping, zero at first.
pub struct Region {
    base: NonNull<u8>,
    len: usize,
    attachments: OnceLock<Box<Attachment>>,
}

/// A list that only grows, and so is read without a lock.
struct Attachment {
    key: usize,
    value: Box<dyn Any + Send + Sync>,
    next: OnceLock<Box<Attachment>>,
}

// SAFETY: a region is plain memory, and hands out only a raw pointer to it.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    pub(crate) fn map(len: usize) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping, at an address of the kernel's choice, aliases nothing.
        let base = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
        if base == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: advice on our own mapping changes no contents. A refusal costs only speed.
        unsafe { libc::madvise(base, len, libc::MADV_HUGEPAGE) };
        let base = NonNull::new(base.cast()).expect("mmap does not return null");
        Ok(Self { base, len, attachments: OnceLock::new() })
    }

    /// A region that [`Region::containing`] finds.
    pub(crate) fn map_listed(len: usize) -> io::Result<Arc<Self>> {
        let region = Arc::new(Self::map(len)?);
        freeze().insert(region.base.addr().get(), Arc::downgrade(&region));
        Ok(region)
    }

    /// The region of the [`Buffer`](crate::Buffer) that these bytes lie in, if they lie in one.
    pub fn containing(bytes: &[u8]) -> Option<Arc<Self>> {
        let address = bytes.as_ptr().addr();
        let listed = LISTED.read().unwrap_or_else(PoisonError::into_inner);
        let (&base, region) = listed.range(..=address).next_back()?;
        let region = region.upgrade();
        // This may be the last reference, whose drop takes the lock.
        drop(listed);
        region.filter(|region| region.span(address - base, bytes.len()).is_some())
    }

    /// All of its memory.
    pub fn as_ptr(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.base.as_ptr(), self.len)
    }

    /// The value under `key`, which is made at the first call and dropped before the memory is.
    pub fn attached<T: Any + Send + Sync>(
        &self,
        key: usize,
        make: impl Fn() -> io::Result<T>,
    ) -> io::Result<&T> {
        let mut link = &self.attachments;
        loop {
            match link.get() {
                Some(found) => match found.value.downcast_ref().filter(|_| found.key == key) {
                    Some(value) => return Ok(value),
                    None => link = &found.next,
                },
                None => {
                    let (value, next) = (Box::new(make()?), OnceLock::new());
                    drop(link.set(Box::new(Attachment { key, value, next })));
                }
            }
        }
    }

    /// A pointer to `len` bytes at `start`, if they lie inside the region.
    pub(crate) fn span(&self, start: usize, len: usize) -> Option<*mut u8> {
        (start.checked_add(len)? <= self.len).then(|| self.base.as_ptr().wrapping_add(start))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.attachments.take();
        freeze().remove(&self.base.addr().get());
        // SAFETY: the mapping is ours, and whatever points into it holds the region alive.
        unsafe { libc::munmap(self.base.as_ptr().cast(), self.len) };
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::Region;
    use crate::Buffer;

    #[test]
    fn a_part_of_a_buffer_leads_to_its_region_and_other_memory_to_none() {
        let buffer = Buffer::alone(10_000).unwrap();
        assert!(Arc::ptr_eq(&Region::containing(&buffer[5000..]).unwrap(), buffer.region()));
        assert!(Region::containing(&vec![0; 1 << 20]).is_none());
    }

    #[test]
    fn an_attachment_is_made_once_and_ends_with_its_region() {
        let (buffer, token) = (Buffer::alone(1).unwrap(), Arc::new(()));
        for key in [1, 2, 1, 2] {
            buffer.region().attached(key, || Ok(token.clone())).unwrap();
        }
        assert_eq!(Arc::strong_count(&token), 3);
        drop(buffer);
        // Another test's look-up may hold the region for a moment.
        while Arc::strong_count(&token) > 1 {
            std::thread::yield_now();
        }
    }
}

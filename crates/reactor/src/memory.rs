//! A drive emulated in memory.
#![allow(unsafe_code)]

use std::rc::Rc;
use std::sync::Arc;
use std::{io, ptr};

use crate::{Completions, Disk, DiskOp, DiskRequest, Region};

/// A drive whose contents last as long as the process. Clones share the contents.
///
/// As on a real drive, requests that overlap in time and place may see a mix of old and new bytes.
#[derive(Clone)]
pub struct MemoryDisk(Arc<Region>);

impl MemoryDisk {
    /// A drive of zeros, which takes memory only as it is written.
    pub fn new(bytes: u64) -> io::Result<Self> {
        Ok(Self(Arc::new(Region::map(bytes as usize)?)))
    }

    fn execute(&self, offset: u64, op: &mut DiskOp) -> io::Result<()> {
        let span = |len| self.0.span(offset as usize, len).ok_or(io::ErrorKind::UnexpectedEof);
        match op {
            DiskOp::Read(buffer, range) => {
                let to = &mut buffer[range.clone()];
                // SAFETY: `span` checked the bounds, and no reference to the drive's bytes ever exists.
                // Two reactors that copy the same blocks at once do race, which Rust leaves undefined
                // for want of an atomic `memcpy`. That is accepted here, as DMA is for a real drive:
                // the bytes are only passed on, and nothing is decided by them.
                unsafe { ptr::copy_nonoverlapping(span(to.len())?, to.as_mut_ptr(), to.len()) };
            }
            DiskOp::Write(buffer, range) => {
                let from = &buffer[range.clone()];
                // SAFETY: as for a read.
                unsafe { ptr::copy_nonoverlapping(from.as_ptr(), span(from.len())?, from.len()) };
            }
            DiskOp::Zero(len) => {
                let len = *len as usize;
                let start = span(len)?;
                // Dropping pages rounds to the page size, which is at most 64 KiB.
                let whole_pages = (offset as usize | len).is_multiple_of(64 << 10);
                // SAFETY: as for a read. Dropped pages of a private mapping read as zeros.
                unsafe {
                    if !whole_pages || libc::madvise(start.cast(), len, libc::MADV_DONTNEED) != 0 {
                        ptr::write_bytes(start, 0, len);
                    }
                }
            }
            DiskOp::Sync => {}
        }
        Ok(())
    }
}

impl Disk for MemoryDisk {
    fn submit(&self, mut request: DiskRequest, done: &Rc<Completions>) {
        let result = self.execute(request.offset, &mut request.op);
        done.push(request.complete(result));
    }
}

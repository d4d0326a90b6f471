//! Files and block devices as drives.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::driver::Driver;
use crate::{Completions, Disk, DiskOp, DiskRequest, Handle, Pool};

pub(super) struct FileDisk {
    pub(super) file: Arc<File>,
    /// It lies in a file system, which can fill up.
    pub(super) is_regular: bool,
    pub(super) driver: Rc<Driver>,
    pub(super) handle: Handle,
}

impl Disk for FileDisk {
    fn has_holes(&self) -> bool {
        self.is_regular
    }

    fn submit(&self, request: DiskRequest, done: &Rc<Completions>) {
        let left = match self.driver.ring() {
            Some(mut ring) => ring.submit(&self.file, self.is_regular, request, done),
            None => Some(request),
        };
        let Some(mut request) = left else { return };
        let (file, handle, done) = (self.file.clone(), self.handle.clone(), done.clone());
        self.handle.detach(async move {
            let job = move || {
                let result = execute(&file, request.offset, &mut request.op);
                request.complete(result)
            };
            done.push(handle.blocking(job).await);
        });
    }
}

fn execute(file: &File, offset: u64, op: &mut DiskOp) -> io::Result<()> {
    match op {
        DiskOp::Read(buffer, range) => file.read_exact_at(&mut buffer[range.clone()], offset),
        DiskOp::Write(buffer, range) => file.write_all_at(&buffer[range.clone()], offset),
        DiskOp::Zero(len) => zero(file, offset, *len),
        DiskOp::Sync => file.sync_data(),
    }
}

/// Zeroes by the cheapest means that the file has. Each of them guarantees zeros; a discard does not.
fn zero(file: &File, offset: u64, len: u64) -> io::Result<()> {
    for mode in [FallocateFlags::PUNCH_HOLE, FallocateFlags::ZERO_RANGE] {
        match fallocate(file, mode | FallocateFlags::KEEP_SIZE, offset, len) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => {}
            result => return Ok(result?),
        }
    }
    let zeros = Pool::new(0).take(1 << 20);
    (0..len).step_by(zeros.len()).try_for_each(|done| {
        file.write_all_at(&zeros[..zeros.len().min((len - done) as usize)], offset + done)
    })
}

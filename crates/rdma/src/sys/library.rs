//! Loading rdma-core's two libraries, which are never unloaded.

use std::error::Error;
use std::ffi::{CStr, OsStr, c_void};
use std::fs::File;
use std::io;
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;

use flashweave_reactor::Process;
use libloading::Library;
use libloading::os::unix;
use rustix::fs::{MemfdFlags, memfd_create};

type Loaded = Result<&'static Library, Box<dyn Error>>;

pub(super) fn verbs() -> Loaded {
    load("libibverbs.so.1", libc::RTLD_LAZY)
}

/// This library keeps the adapters that it has opened in global variables, and a forked child must not
/// use its parent's. So the child loads a copy of the file, which gets variables of its own.
pub(super) fn connection_manager() -> Loaded {
    static FIRST_USER: OnceLock<Process> = OnceLock::new();
    let shared = load("librdmacm.so.1", libc::RTLD_LAZY)?;
    if FIRST_USER.get_or_init(Process::current).is_current() {
        return Ok(shared);
    }
    let mut copy = File::from(memfd_create("librdmacm", MemfdFlags::CLOEXEC)?);
    io::copy(&mut File::open(file_of(shared)?)?, &mut copy)?;
    // The loader knows a library by its path, so the descriptor's number must not be used again.
    // Its calls to itself must not go to the original, even if someone has loaded that globally.
    load(&format!("/proc/self/fd/{}", copy.into_raw_fd()), libc::RTLD_LAZY | libc::RTLD_DEEPBIND)
}

fn load(path: &str, flags: i32) -> Loaded {
    // SAFETY: rdma-core's initialisers have no preconditions.
    Ok(Box::leak(Box::new(unsafe { unix::Library::open(Some(path), flags) }?.into())))
}

fn file_of(library: &'static Library) -> Result<&'static OsStr, Box<dyn Error>> {
    // SAFETY: the symbol is only an address. What `dladdr` names lives as long as the library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(*library.get::<*const c_void>(b"rdma_get_devices")?, &mut info) == 0 {
            return Err("the loader does not know librdmacm's file".into());
        }
        Ok(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()))
    }
}

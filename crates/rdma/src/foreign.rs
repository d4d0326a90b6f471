//! Memory that the CPU cannot touch and an adapter can, such as a GPU's.

use std::cell::RefCell;
use std::ffi::c_void;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, OwnedFd};

use crate::Window;
use crate::device::Device;
use crate::sys::*;

const ACCESS: i32 = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

/// How an adapter came to reach a device's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Registered {
    /// Through a dma-buf that the device's driver exported.
    DmaBuf,
    /// By its address, which needs a module such as `nvidia-peermem`.
    PeerMemory,
}

/// A dma-buf, and the address that its first byte has.
pub struct DmaBuf(pub OwnedFd, pub u64);

/// A range of a device's memory. It is registered with each adapter at first use, until it is dropped.
pub struct Foreign<'a> {
    /// By protection domain. A refusal is kept too, since asking is slow.
    registrations: RefCell<Vec<(*mut c_void, Result<Registration, String>)>>,
    dma_buf: io::Result<DmaBuf>,
    address: u64,
    len: usize,
    _borrows: PhantomData<&'a ()>,
}

struct Registration(Owned<ibv_mr>, Registered);

// SAFETY: a memory region may be used and deregistered from any thread.
unsafe impl Send for Foreign<'_> {}

impl Foreign<'_> {
    /// # Safety
    ///
    /// Peers may write to these bytes for as long as this lives. A dma-buf must hold them all.
    pub unsafe fn new(address: u64, len: usize, dma_buf: io::Result<DmaBuf>) -> Self {
        Self { registrations: RefCell::default(), dma_buf, address, len, _borrows: PhantomData }
    }

    /// How it was registered, if it has been.
    pub fn registered(&self) -> Option<Registered> {
        self.registrations.borrow().iter().find_map(|(_, it)| Some(it.as_ref().ok()?.1))
    }

    pub(crate) fn window(&self, device: &Device, start: usize, len: usize) -> io::Result<Window> {
        assert!(start + len <= self.len, "a command's data lies inside its memory");
        let mut known = self.registrations.borrow_mut();
        let index = known.iter().position(|(pd, _)| *pd == device.pd).unwrap_or_else(|| {
            known.push((device.pd, self.register(device)));
            known.len() - 1
        });
        let Registration(mr, _) =
            known[index].1.as_ref().map_err(|why| io::Error::other(why.clone()))?;
        // SAFETY: it is registered, and nothing changes it.
        Ok(Window { address: self.address + start as u64, key: unsafe { (*mr.as_ptr()).rkey } })
    }

    fn register(&self, device: &Device) -> Result<Registration, String> {
        let (api, Self { address, len, .. }) = (api(), self);
        let by_dma_buf = match (&self.dma_buf, api.ibv_reg_dmabuf_mr) {
            (Err(why), _) => Err(io::Error::other(format!("there is no dma-buf ({why})"))),
            (_, None) => Err(io::Error::other("this rdma-core is too old for a dma-buf")),
            // SAFETY: the promise of `new`. The registration is dropped before the dma-buf is closed.
            (Ok(DmaBuf(fd, base)), Some(register)) => unsafe {
                let mr =
                    register(device.pd, address - base, *len, *address, fd.as_raw_fd(), ACCESS);
                Owned::new("register its dma-buf", mr, api.ibv_dereg_mr)
            },
        };
        by_dma_buf.map(|mr| Registration(mr, Registered::DmaBuf)).or_else(|first| {
            // SAFETY: the promise of `new`.
            let by_address = unsafe {
                let mr = (api.ibv_reg_mr)(device.pd, *address as *mut c_void, *len, ACCESS);
                Owned::new("register its address, which needs nvidia-peermem", mr, api.ibv_dereg_mr)
            };
            by_address.map(|mr| Registration(mr, Registered::PeerMemory)).map_err(|second| {
                format!("the RDMA adapter cannot reach the GPU's memory: {first}; {second}")
            })
        })
    }
}

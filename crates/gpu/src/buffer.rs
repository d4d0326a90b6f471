//! GPU memory.

use std::ffi::c_uint;
use std::io;
use std::marker::PhantomData;
use std::ops::Range;

use cudarc::driver::sys::{CUmemorytype, CUpointer_attribute};

use crate::driver::{self, Context, call};

/// Bytes in a GPU's memory that may be written.
#[derive(Debug)]
pub struct GpuBuffer<'a> {
    address: u64,
    len: usize,
    _borrows: PhantomData<&'a mut [u8]>,
}

impl GpuBuffer<'_> {
    /// # Safety
    ///
    /// These bytes stay allocated while it lives, and nothing else starts to use them. Work that is
    /// already queued on the GPU is waited for.
    pub unsafe fn from_raw(address: u64, len: usize) -> Self {
        Self { address, len, _borrows: PhantomData }
    }

    /// Its size, in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The number of the GPU that has it. It fails if that is not GPU memory.
    pub fn gpu(&self) -> io::Result<u32> {
        use CUpointer_attribute::*;
        driver::load()?;
        let get = |attribute, address| {
            let mut value: c_uint = 0;
            // SAFETY: both attributes that are asked for have 32 bits.
            unsafe { call!(cuPointerGetAttribute((&raw mut value).cast(), attribute, address)) }
                .map(|()| value)
        };
        let ends = [self.address, self.address.saturating_add(self.len.saturating_sub(1) as u64)];
        let is_device = |address| match get(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(false),
            kind => kind.map(|kind| kind == CUmemorytype::CU_MEMORYTYPE_DEVICE as c_uint),
        };
        if !(is_device(ends[0])? && is_device(ends[1])?) {
            let why =
                format!("the {} bytes at {:#x} are not all GPU memory", self.len, self.address);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        get(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, self.address)
    }

    /// Where a part of it starts.
    pub(crate) fn address_of(&self, part: Range<usize>) -> u64 {
        assert!(part.start <= part.end && part.end <= self.len, "a part lies inside its buffer");
        self.address + part.start as u64
    }
}

/// GPU memory of our own.
pub struct Allocation {
    context: Context,
    pub(crate) address: u64,
    pub(crate) len: usize,
}

impl Allocation {
    pub(crate) fn new(context: Context, len: usize) -> io::Result<Self> {
        // A dma-buf is of whole pages.
        let (mut address, size) = (0, len.max(1).next_multiple_of(rustix::param::page_size()));
        // SAFETY: the pointer is to a local.
        context.enter(|| unsafe { call!(cuMemAlloc_v2(&mut address, size)) })?;
        Ok(Self { context, address, len })
    }

    /// A part of it.
    pub fn part(&mut self, part: Range<usize>) -> GpuBuffer<'_> {
        let whole = GpuBuffer { address: self.address, len: self.len, _borrows: PhantomData };
        GpuBuffer { len: part.len(), address: whole.address_of(part), ..whole }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and nothing borrows it.
        drop(self.context.enter(|| unsafe { call!(cuMemFree_v2(self.address)) }));
    }
}

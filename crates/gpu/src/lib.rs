//! The few calls of the CUDA driver that reads into GPU memory need. It knows nothing of files.
//!
//! A [`Gpu`] copies from [`Pinned`] memory to a [`GpuBuffer`], opens one to RDMA, and computes
//! checksums in it. The driver is loaded when first needed, so neither building nor starting needs it.
#![allow(unsafe_code)]

mod buffer;
mod driver;
mod gpu;
mod pinned;

pub use buffer::{Allocation, GpuBuffer};
pub use gpu::Gpu;
pub use pinned::{Pinned, Uploads};

//! Reading into GPU memory.
//!
//! On the **direct** path, targets write to the GPU by RDMA, and a kernel there computes the CRCs that
//! are compared with the writer's. On the **staged** path, data is checked in pinned host memory, and
//! copied to the GPU while the next part is read.

mod direct;
mod staged;

use std::io;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use flashweave_gpu::Pinned;
pub use flashweave_gpu::{Allocation, Gpu, GpuBuffer};
use serde::Serialize;

use crate::{Client, Error, ErrorKind, File, Result};

/// One read of a batch. The file must have enough bytes to fill the buffer.
#[derive(Debug)]
pub struct GpuRead<'a> {
    /// A file that this client has open.
    pub file: &'a File,
    /// Where in it to start.
    pub offset: u64,
    /// Where the data goes.
    pub buffer: GpuBuffer<'a>,
}

/// Which path a read may take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuPath {
    /// Direct where that works, and otherwise staged.
    #[default]
    Auto,
    /// Direct, or an error. What has no CRC for each whole block is staged all the same: a range's
    /// ragged ends, holes, and pieces of up to 128 KiB that were written by themselves.
    Direct,
    /// Staged.
    Staged,
}

/// Which path a batch took.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GpuReport {
    /// These bypassed host memory.
    pub direct_bytes: u64,
    /// These went through it.
    pub staged_bytes: u64,
    /// How the adapter reached the GPU's memory, if it did: `dma-buf` or `peer-memory`.
    pub registration: Option<&'static str>,
    /// Why data that suits the direct path was staged, if any was.
    pub fallback: Option<String>,
}

/// A part of one read's buffer.
#[derive(Clone)]
struct Piece<'a> {
    read: &'a GpuRead<'a>,
    within: Range<usize>,
}

/// What one batch needs of a GPU. It is slow to set up, so it is kept for the next.
struct Kit {
    stages: Option<[Pinned; 2]>,
    gpu: Gpu,
}

/// The kits that no batch is using.
#[derive(Default)]
pub(crate) struct Idle(Mutex<Vec<Kit>>);

impl Client {
    /// Fills buffers in GPU memory, with bytes that match the writer's checksums.
    ///
    /// It first waits for the work that is queued on those GPUs. After an error, the buffers hold
    /// nothing of use.
    pub fn read_to_gpu(&self, reads: &[GpuRead<'_>], path: GpuPath) -> Result<GpuReport> {
        let mut by_gpu = std::collections::BTreeMap::<_, Vec<_>>::new();
        for read in reads.iter().filter(|read| !read.buffer.is_empty()) {
            let piece = Piece { read, within: 0..read.buffer.len() };
            by_gpu.entry(read.buffer.gpu().map_err(from_driver)?).or_default().push(piece);
        }
        let (mut report, idle) = (GpuReport::default(), &self.gpus.get_or_init(Idle::default).0);
        let idle = || idle.lock().unwrap_or_else(PoisonError::into_inner);
        for (number, pieces) in by_gpu {
            let kept = idle().extract_if(.., |kit| kit.gpu.number() == number).next();
            let mut kit = match kept {
                Some(kit) => kit,
                None => Kit { stages: None, gpu: Gpu::open(number).map_err(from_driver)? },
            };
            let outcome = self.read_with(&mut kit, pieces, path, &mut report);
            idle().push(kit);
            outcome?;
        }
        Ok(report)
    }

    fn read_with(
        &self,
        kit: &mut Kit,
        mut pieces: Vec<Piece<'_>>,
        path: GpuPath,
        report: &mut GpuReport,
    ) -> Result<()> {
        kit.gpu.wait_for_all().map_err(from_driver)?;
        if path != GpuPath::Staged {
            pieces = direct::read(self, &mut kit.gpu, pieces, path == GpuPath::Direct, report)?;
        }
        report.staged_bytes += pieces.iter().map(|piece| piece.within.len() as u64).sum::<u64>();
        staged::read(self, kit, pieces)
    }
}

impl Piece<'_> {
    fn in_file(&self) -> Range<u64> {
        let at = |within: usize| self.read.offset.saturating_add(within as u64);
        at(self.within.start)..at(self.within.end)
    }

    fn past_the_end(&self) -> Error {
        let GpuRead { file, offset, buffer } = self.read;
        let why = format!("the file ends before the {} bytes at offset {offset} do", buffer.len());
        Error::new(ErrorKind::InvalidInput, why).at(&file.path)
    }
}

/// Takes pieces off the end of a stack until they have `bytes`. One that does not fit is cut, at a
/// multiple of 4 KiB in its file, so as to add no ragged ends.
fn take<'a>(stack: &mut Vec<Piece<'a>>, mut bytes: usize) -> Vec<Piece<'a>> {
    let mut taken = Vec::new();
    while let Some(piece) = stack.pop_if(|piece| piece.within.len() <= bytes) {
        bytes -= piece.within.len();
        taken.push(piece);
    }
    if let Some(piece) = stack.last_mut() {
        let ragged = piece.in_file().start.wrapping_add(bytes as u64) as usize
            % flashweave_proto::limits::BLOCK_BYTES;
        let cut = piece.within.start + bytes.saturating_sub(ragged);
        taken.push(Piece { within: piece.within.start..cut, ..*piece });
        piece.within.start = cut;
    }
    taken.retain(|piece| !piece.within.is_empty());
    taken
}

fn from_driver(error: io::Error) -> Error {
    let is_callers = error.kind() == io::ErrorKind::InvalidInput;
    Error::new(
        if is_callers { ErrorKind::InvalidInput } else { ErrorKind::Other },
        error.to_string(),
    )
}

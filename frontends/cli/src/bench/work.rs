//! Data sets that can be written, and verified, without being kept in memory.
//!
//! Each method counts its bytes on the progress bar, and returns its count of operations.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::ProgressBar;

use crate::interrupt;
use crate::side::{Side, Whole};

const BLOCK_BYTES: usize = 4096;
const STAMP_BYTES: usize = 8;
const WRITE_BYTES: usize = 1 << 20;
const RANDOM_THREADS: usize = 8;
const RANDOM_TIME: Duration = Duration::from_secs(2);
const BATCH_BYTES: usize = 32 << 20;

/// An endless run of bytes: random blocks that repeat every 256 KiB, each stamped with its own number.
struct Pattern(Vec<u8>);

impl Pattern {
    fn new() -> Self {
        let mut bytes = vec![0; 64 * BLOCK_BYTES];
        fastrand::Rng::new().fill(&mut bytes);
        Self(bytes)
    }

    /// The pieces that make up `len` bytes from `offset`, given to `visit` with their place among those.
    fn pieces(&self, offset: u64, len: usize, mut visit: impl FnMut(usize, &[u8])) {
        let mut done = 0;
        while done < len {
            let at = offset + done as u64;
            let (stamp, in_block) =
                ((at / BLOCK_BYTES as u64).to_le_bytes(), at as usize % BLOCK_BYTES);
            let piece = if in_block < STAMP_BYTES {
                &stamp[in_block..]
            } else {
                &self.0[at as usize % self.0.len()..][..BLOCK_BYTES - in_block]
            };
            let piece = &piece[..piece.len().min(len - done)];
            visit(done, piece);
            done += piece.len();
        }
    }

    fn fill(&self, offset: u64, data: &mut [u8]) {
        self.pieces(offset, data.len(), |at, piece| {
            data[at..][..piece.len()].copy_from_slice(piece)
        });
    }

    fn matches(&self, offset: u64, data: &[u8]) -> bool {
        let mut same = true;
        self.pieces(offset, data.len(), |at, piece| same &= data[at..].starts_with(piece));
        same
    }
}

/// One large file.
pub(crate) struct Stream {
    path: PathBuf,
    size: u64,
    pattern: Pattern,
}

impl Stream {
    pub(crate) fn new(path: PathBuf, size: u64) -> Self {
        Self { path, size, pattern: Pattern::new() }
    }

    pub(crate) fn write(&self, side: &dyn Side, progress: &ProgressBar) -> Result<u64> {
        let mut writer = side.create(&self.path, 0o644)?;
        let mut buffer = vec![0; WRITE_BYTES];
        for offset in (0..self.size).step_by(WRITE_BYTES) {
            interrupt::check()?;
            let data = &mut buffer[..(self.size - offset).min(WRITE_BYTES as u64) as usize];
            self.pattern.fill(offset, data);
            writer.write_at(data, offset)?;
            progress.inc(data.len() as u64);
        }
        writer.finish(self.size)?;
        Ok(1)
    }

    /// Reads and verifies it. `midway` is called once, a quarter of the way in.
    pub(crate) fn read(
        &self,
        side: &dyn Side,
        progress: &ProgressBar,
        midway: impl FnOnce() -> Result<()>,
    ) -> Result<u64> {
        let (mut reader, mut offset, mut midway) = (side.open(&self.path)?, 0, Some(midway));
        while let data @ [_, ..] = reader.fill_buf()? {
            interrupt::check()?;
            ensure!(
                self.pattern.matches(offset, data),
                "{} has wrong bytes after offset {offset}",
                side.show(&self.path)
            );
            let len = data.len();
            reader.consume(len);
            offset += len as u64;
            progress.inc(len as u64);
            midway.take_if(|_| offset >= self.size / 4).map_or(Ok(()), |midway| midway())?;
        }
        ensure!(
            offset == self.size,
            "{} has {offset} bytes, not {}",
            side.show(&self.path),
            self.size
        );
        Ok(1)
    }

    pub(crate) fn read_randomly(&self, side: &dyn Side, progress: &ProgressBar) -> Result<u64> {
        let (reader, end) = (side.open(&self.path)?, Instant::now() + RANDOM_TIME);
        let read = || {
            let (mut block, mut count) = ([0; BLOCK_BYTES], 0);
            while Instant::now() < end {
                let offset = fastrand::u64(..self.size / BLOCK_BYTES as u64) * BLOCK_BYTES as u64;
                reader.read_exact_at(&mut block, offset)?;
                ensure!(
                    self.pattern.matches(offset, &block),
                    "{} has wrong bytes at offset {offset}",
                    side.show(&self.path)
                );
                progress.inc(BLOCK_BYTES as u64);
                count += 1;
            }
            Ok(count)
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..RANDOM_THREADS).map(|_| scope.spawn(read)).collect();
            threads.into_iter().map(|thread| thread.join().expect("a reader panicked")).sum()
        })
    }
}

/// Many small files.
pub(crate) struct Samples {
    directory: PathBuf,
    count: u32,
    size: usize,
    pattern: Pattern,
}

impl Samples {
    pub(crate) fn new(directory: &Path, count: u32, size: usize) -> Self {
        Self { directory: directory.to_owned(), count, size, pattern: Pattern::new() }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.offset(self.count)
    }

    pub(crate) fn write(&self, side: &dyn Side, progress: &ProgressBar) -> Result<u64> {
        let mut buffer = vec![0; self.batch_files() * self.size];
        self.in_batches((0..self.count).collect(), progress, |numbers, paths| {
            let files = numbers.iter().zip(paths).zip(buffer.chunks_mut(self.size)).map(
                |((&number, path), data)| {
                    self.pattern.fill(self.offset(number), data);
                    Whole { path, data, mode: 0o644 }
                },
            );
            Ok(side
                .write_many(&files.collect::<Vec<_>>())
                .into_iter()
                .collect::<Result<(), _>>()?)
        })
    }

    /// Reads and verifies all of them, in a shuffled order.
    pub(crate) fn read(&self, side: &dyn Side, progress: &ProgressBar) -> Result<u64> {
        let mut order: Vec<_> = (0..self.count).collect();
        fastrand::shuffle(&mut order);
        self.in_batches(order, progress, |numbers, paths| {
            for ((&number, path), data) in numbers.iter().zip(paths).zip(side.read_many(paths)) {
                let data = data?;
                ensure!(
                    data.len() == self.size && self.pattern.matches(self.offset(number), &data),
                    "{} has wrong bytes",
                    side.show(path)
                );
            }
            Ok(())
        })
    }

    fn in_batches(
        &self,
        order: Vec<u32>,
        progress: &ProgressBar,
        mut work: impl FnMut(&[u32], &[&Path]) -> Result<()>,
    ) -> Result<u64> {
        for numbers in order.chunks(self.batch_files()) {
            interrupt::check()?;
            let paths: Vec<_> = numbers
                .iter()
                .map(|number| self.directory.join(format!("sample-{number:07}")))
                .collect();
            work(numbers, &paths.iter().map(PathBuf::as_path).collect::<Vec<_>>())?;
            progress.inc((numbers.len() * self.size) as u64);
        }
        Ok(self.count.into())
    }

    fn batch_files(&self) -> usize {
        (BATCH_BYTES / self.size).min(256)
    }

    fn offset(&self, number: u32) -> u64 {
        u64::from(number) * self.size as u64
    }
}

//! An open file.

use std::io::{self, BufRead, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use flashweave_proto::limits::{MAX_BLOB_BYTES, MAX_FILE_BYTES};
use flashweave_proto::{Code, CreateMode, Failure, FileKind};

use crate::engine::{Intake, OpenFile, ReadAhead, Window};
use crate::runtime::{Opened, Runtime, location};
use crate::{Error, ErrorKind, Metadata, OpenOptions, Result};

/// A read of this size has enough in flight by itself, and goes straight into the caller's buffer.
const DIRECT_READ_BYTES: usize = 2 * MAX_BLOB_BYTES;

/// An open file. [`Read`] and [`BufRead`] read ahead, and writes go on behind the caller.
///
/// Written data is durable, and visible to other clients, after [`File::sync`] or [`File::close`],
/// and otherwise within about five seconds. Dropping a file also commits, but cannot report an error.
/// After a failed commit, every later write, sync and close fails too, so the file gets no gaps.
pub struct File {
    runtime: Arc<Runtime>,
    pub(crate) key: usize,
    pub(crate) path: PathBuf,
    options: OpenOptions,
    intake: Arc<Intake>,
    position: u64,
    window: Option<Window>,
    closed: bool,
}

impl File {
    pub(crate) fn open(runtime: &Arc<Runtime>, path: &Path, options: OpenOptions) -> Result<Self> {
        let how = match options {
            OpenOptions { replace: true, create_new: true, .. } => {
                return Err(invalid("replace and create_new exclude each other"));
            }
            OpenOptions { replace: true, .. } => Some(CreateMode::Stage),
            OpenOptions { create_new: true, .. } => Some(CreateMode::Exclusive),
            OpenOptions { create: true, .. } => Some(CreateMode::Open),
            _ => None,
        };
        if (how.is_some() || options.truncate) && !options.writes() {
            return Err(invalid("creating or truncating a file needs write or append"));
        }
        let create = how.map(|how| runtime.creation(path, how, FileKind::File, options.mode));
        let (key, intake) = runtime.run(async |inside| {
            let file = match create {
                Some(create) => OpenFile::create(&inside.engine, create, options.append).await?,
                None => OpenFile::open(&inside.engine, location(path), options.append).await?,
            };
            if options.truncate && file.size() > 0 {
                file.set_size(0).await?;
            }
            let intake = file.intake().clone();
            Ok((
                inside
                    .files
                    .borrow_mut()
                    .insert(Opened { read_ahead: Rc::new(ReadAhead::new(&file)), file }),
                intake,
            ))
        })?;
        Ok(Self {
            runtime: runtime.clone(),
            key,
            path: path.to_owned(),
            options,
            intake,
            position: 0,
            window: None,
            closed: false,
        })
    }

    /// Reads at an offset, straight into `buffer`. It is filled unless the file ends first.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        self.run(async |opened| opened.file.read_at(offset, buffer).await)
    }

    /// Writes all of `data` at an offset; or, if the file was opened to append, at its end.
    pub fn write_at(&self, mut data: &[u8], mut offset: u64) -> Result<()> {
        self.check_writable()?;
        if offset.checked_add(data.len() as u64).is_none_or(|end| end > MAX_FILE_BYTES) {
            return Err(Error::from(Failure::from(Code::TooLarge)).at(&self.path));
        }
        // The copy is made on the caller's thread, so most writes do not involve the engine at all.
        let mut has_new_room = false;
        loop {
            let taken = self.intake.absorb(offset, data);
            (data, offset) = (&data[taken..], offset + taken as u64);
            if data.is_empty() {
                return Ok(());
            }
            // Another thread's write took the room away. On the engine's thread, none can come between.
            if has_new_room && taken == 0 {
                return self.run(async |opened| opened.file.write_at(offset, data).await);
            }
            self.run(async |opened| opened.file.make_room(offset, data.len()).await)?;
            has_new_room = true;
        }
    }

    /// Cuts the file, or extends it with a hole.
    pub fn set_len(&self, size: u64) -> Result<()> {
        self.check_writable()?;
        self.run(async |opened| opened.file.set_size(size).await)
    }

    /// Returns when all that was written is durable on every copy, and committed.
    pub fn sync(&self) -> Result<()> {
        self.run(async |opened| opened.file.sync().await)
    }

    /// Syncs, and fetches the attributes afresh. Later reads see what others have committed so far.
    pub fn metadata(&self) -> Result<Metadata> {
        self.run(async |opened| Ok(opened.file.refresh().await?.into()))
    }

    /// Syncs and closes. A file that was opened to [`replace`](OpenOptions::replace) takes its name now.
    pub fn close(mut self) -> Result<()> {
        self.closed = true;
        let publish = self.options.replace.then(|| location(&self.path));
        self.run(async |opened| opened.file.commit(publish).await)
    }

    pub(crate) fn belongs_to(&self, runtime: &Arc<Runtime>) -> bool {
        Arc::ptr_eq(&self.runtime, runtime)
    }

    fn check_writable(&self) -> Result<()> {
        self.runtime.check_process()?;
        if self.options.writes() {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::BadFile, "the file is not open for writing").at(&self.path))
        }
    }

    fn run<T: Send>(
        &self,
        job: impl AsyncFnOnce(Opened) -> std::result::Result<T, Failure> + Send,
    ) -> Result<T> {
        self.runtime
            .run(async |inside| job(inside.opened(self.key)).await)
            .map_err(|error| error.at(&self.path))
    }

    /// What has been read ahead from the position on.
    fn buffered(&self) -> &[u8] {
        self.window.as_ref().map_or(&[], |window| window.from(self.position, &self.intake))
    }

    fn fill(&mut self, wanted: usize) -> Result<&[u8]> {
        if self.buffered().is_empty() {
            self.window = None;
            self.window =
                self.run(async |opened| opened.read_ahead.window(self.position, wanted).await)?;
        }
        // Only `&mut self` got here, so no write can have come between.
        Ok(self.window.as_ref().map_or(&[], |window| window.unchecked_from(self.position)))
    }
}

impl Read for File {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = if buffer.is_empty()
            || buffer.len() >= DIRECT_READ_BYTES && self.buffered().is_empty()
        {
            self.read_at(buffer, self.position)?
        } else {
            self.fill(buffer.len())?.read(buffer)?
        };
        self.consume(len);
        Ok(len)
    }
}

impl BufRead for File {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        Ok(self.fill(0)?)
    }

    fn consume(&mut self, len: usize) {
        self.position += len as u64;
    }
}

impl Write for File {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.write_at(data, self.position)?;
        self.position += data.len() as u64;
        Ok(data.len())
    }

    /// The same as [`File::sync`].
    fn flush(&mut self) -> io::Result<()> {
        Ok(self.sync()?)
    }
}

impl Seek for File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(distance) => self.position.checked_add_signed(distance),
            SeekFrom::End(distance) => {
                self.run(async |opened| Ok(opened.file.size()))?.checked_add_signed(distance)
            }
        };
        let position = position.filter(|&position| position <= MAX_FILE_BYTES);
        self.position = position.ok_or_else(|| {
            invalid("cannot seek before the start, or beyond the largest file").at(&self.path)
        })?;
        Ok(self.position)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        let must_commit = !self.closed && !self.options.replace;
        let outcome = self.runtime.run(async |inside| {
            let opened = inside.files.borrow_mut().remove(self.key);
            if must_commit { opened.file.sync().await } else { Ok(()) }
        });
        if let (Err(error), true) = (outcome, self.options.writes()) {
            tracing::error!(
                "a file was dropped with data that is not committed: {}",
                error.at(&self.path)
            );
        }
    }
}

impl std::fmt::Debug for File {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("File")
            .field("path", &self.path)
            .field("position", &self.position)
            .finish_non_exhaustive()
    }
}

fn invalid(message: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

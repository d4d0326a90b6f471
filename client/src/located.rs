//! Reading whole files into buffers that the caller makes, once it knows their sizes.

use std::path::{Path, PathBuf};

use flashweave_proto::{Failure, FileKind, FileMap};

use crate::batch::{Opener, together};
use crate::engine::Engine;
use crate::{Client, Result};

/// A file's size, and where its bytes lay when [`Client::locate`] or a [`Listing`](crate::Listing) saw it.
#[derive(Clone, Debug)]
pub struct Located {
    pub(crate) path: PathBuf,
    pub(crate) size: u64,
    /// Only if it has all of a regular file.
    pub(crate) map: Option<FileMap>,
}

/// Where a whole file was read to.
#[derive(Debug, PartialEq, Eq)]
pub enum Contents {
    /// It fills the buffer.
    InBuffer,
    /// It has another size than the buffer, so it is here instead.
    Resized(Vec<u8>),
}

impl Located {
    /// Its path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its size then, in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    async fn read(
        &self,
        engine: &Engine,
        opener: &Opener<'_>,
        buffer: &mut [u8],
    ) -> std::result::Result<Contents, Failure> {
        let len = buffer.len();
        if let Some(map) = self.map.as_ref().filter(|_| self.size == len as u64)
            && engine.read_mapped(map, 0, buffer).await?.is_ok()
        {
            return Ok(Contents::InBuffer);
        }
        let by_path = async {
            let file = opener.open(&self.path).await?;
            if file.size() == len as u64 && file.read_at(0, buffer).await? == len {
                return Ok(Contents::InBuffer);
            }
            file.read_all().await.map(Contents::Resized)
        };
        Box::pin(by_path).await
    }
}

impl Client {
    /// Looks files up together, for [`Client::read_located`].
    pub fn locate(&self, paths: &[impl AsRef<Path>]) -> Vec<Result<Located>> {
        let paths: Vec<_> = paths.iter().map(AsRef::as_ref).collect();
        self.each::<_, Failure>(&paths, async |inside| {
            let opener = Opener::new(inside);
            let lookups = paths.iter().map(async |&path| {
                let map = opener.look_up(path).await?;
                let size = map.inode.size;
                let is_whole = map.inode.kind() == FileKind::File && map.end >= size;
                Ok(Located { path: path.to_owned(), size, map: is_whole.then_some(map) })
            });
            together(lookups).await
        })
    }

    /// Reads whole files together, each straight into a buffer of its size, with no metadata request.
    ///
    /// A file that has changed since it was located gives what it held then, for as long as the drives
    /// have that, and otherwise what its path leads to now.
    pub fn read_located(&self, files: &mut [(&Located, &mut [u8])]) -> Vec<Result<Contents>> {
        let paths: Vec<_> = files.iter().map(|&(located, _)| located.path()).collect();
        self.each(&paths, async |inside| {
            let opener = Opener::new(inside);
            let reads =
                files.iter_mut().map(|(located, to)| located.read(&inside.engine, &opener, to));
            together(reads).await
        })
    }
}

//! The files of a tree, with where their bytes lie, in one flat run of bytes that processes can share.
//!
//! | Part | Holds |
//! |---|---|
//! | header | `FWLISTNG`, and the version |
//! | records | the root's path; then segments, files and directories' paths, as protobuf behind a length |
//! | files | for each, where its record starts |
//! | directories | for each, where its path starts and the number of its first file |
//! | trailer | the counts of files and of directories, and the CRC32C of all before it |
//!
//! Outside the records, every number is a little-endian 64-bit word.

mod build;

use std::ffi::OsString;
use std::ops::Range;
use std::path::{Path, PathBuf};

use flashweave_proto::limits::{MAX_BLOB_BYTES, MAX_FILE_BYTES};
use flashweave_proto::{
    BlobPlace, Extent, FileMap, ListingFile, ListingPath, MappedExtent, Segment,
};
use prost::Message;

use crate::metadata::os_string;
use crate::{Error, ErrorKind, Located, Result};

const MAGIC: &[u8; WORD] = b"FWLISTNG";
const VERSION: u64 = 1;
const WORD: usize = size_of::<u64>();
const HEADER_BYTES: usize = 2 * WORD;
const TRAILER_BYTES: usize = 3 * WORD;

/// What [`Client::write_listing`](crate::Client::write_listing) wrote, read where it lies.
///
/// A file takes about 40 bytes and its name. Directories are in the order of their paths, and the
/// files are numbered by directory and then by name.
pub struct Listing<B> {
    bytes: B,
    root: PathBuf,
    files: Range<usize>,
    directories: Range<usize>,
}

/// A directory of a [`Listing`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ListedDirectory {
    /// Its path from the listing's root, which is empty for the root.
    pub path: PathBuf,
    /// The numbers of the files that are directly in it.
    pub files: Range<usize>,
}

impl<B: AsRef<[u8]>> Listing<B> {
    /// Checks that these bytes are a whole listing.
    pub fn new(bytes: B) -> Result<Self> {
        let all = bytes.as_ref();
        let refuse = |why: &str| Err(Error::new(ErrorKind::InvalidInput, why));
        if !all.starts_with(MAGIC) || all.len() < HEADER_BYTES + TRAILER_BYTES {
            return refuse("it is not a listing");
        }
        if word(all, WORD) != VERSION {
            return refuse(
                "a newer Flashweave made this listing; upgrade, or list the files again",
            );
        }
        let end = all.len() - TRAILER_BYTES;
        if word(all, end + 2 * WORD) != u64::from(crc_fast::crc32_iscsi(&all[..end + 2 * WORD])) {
            return Err(damaged());
        }
        let table_before = |end: usize, count: u64, width: usize| {
            Some(end.checked_sub(usize::try_from(count).ok()?.checked_mul(width)?)?..end)
        };
        let directories = table_before(end, word(all, end + WORD), 2 * WORD).ok_or_else(damaged)?;
        let files = table_before(directories.start, word(all, end), WORD).ok_or_else(damaged)?;
        let root = os_string(record::<ListingPath>(all, HEADER_BYTES as u64)?.path).into();
        Ok(Self { bytes, root, files, directories })
    }

    /// What it is read from.
    pub fn bytes(&self) -> &B {
        &self.bytes
    }

    /// The directory that was listed.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// How many files it has.
    pub fn len(&self) -> usize {
        self.files.len() / WORD
    }

    /// Whether it has no files.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// Its directories, empty ones too.
    pub fn directories(&self) -> impl Iterator<Item = Result<ListedDirectory>> {
        let rows = self.directory_rows();
        rows.iter().enumerate().map(move |(number, row)| {
            let end = rows.get(number + 1).map_or(self.len(), first_file);
            Ok(ListedDirectory {
                path: self.directory_path(row)?.into(),
                files: first_file(row)..end,
            })
        })
    }

    /// The file with this number, for [`Client::read_located`](crate::Client::read_located).
    pub fn get(&self, number: usize) -> Result<Located> {
        if number >= self.len() {
            let why = format!("the listing has {} files, and so no file {number}", self.len());
            return Err(Error::new(ErrorKind::InvalidInput, why));
        }
        let (all, rows) = (self.bytes.as_ref(), self.directory_rows());
        let file: ListingFile = record(all, word(all, self.files.start + number * WORD))?;
        let up_to_its_own = &rows[..rows.partition_point(|row| first_file(row) <= number)];
        let mut path =
            self.root.join(self.directory_path(up_to_its_own.last().ok_or_else(damaged)?)?);
        path.push(os_string(file.name));
        if let Some(size) = file.size {
            return Ok(Located { path, size, map: None });
        }
        let mut map = FileMap { end: u64::MAX, ..FileMap::default() };
        for blob in file.blobs {
            if blob.length as usize > MAX_BLOB_BYTES || blob.offset > MAX_FILE_BYTES {
                return Err(damaged());
            }
            let segment: Segment = record(all, blob.segment_at)?;
            let (offset, length, crc, paged) = (blob.offset, blob.length, blob.crc, blob.paged());
            map.extents.push(MappedExtent {
                offset: map.inode.size,
                extent: Extent { length, blob: blob.number().into(), blob_offset: 0 },
                place: BlobPlace { segment: segment.id, offset, length, crc, paged },
            });
            map.inode.size += u64::from(length);
            map.segments.push(segment);
        }
        map.segments.sort_by_key(|segment| segment.id);
        Ok(Located { path, size: map.inode.size, map: Some(map) })
    }

    fn directory_rows(&self) -> &[[u8; 2 * WORD]] {
        self.bytes.as_ref()[self.directories.clone()].as_chunks().0
    }

    fn directory_path(&self, row: &[u8; 2 * WORD]) -> Result<OsString> {
        Ok(os_string(record::<ListingPath>(self.bytes.as_ref(), word(row, 0))?.path))
    }
}

fn first_file(row: &[u8; 2 * WORD]) -> usize {
    word(row, WORD) as usize
}

fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*bytes[at..].first_chunk().expect("the caller knows that a word is there"))
}

fn record<M: Message + Default>(all: &[u8], at: u64) -> Result<M> {
    let rest = usize::try_from(at).ok().and_then(|at| all.get(at..));
    rest.and_then(|rest| M::decode_length_delimited(rest).ok()).ok_or_else(damaged)
}

fn damaged() -> Error {
    Error::new(ErrorKind::InvalidInput, "the listing is damaged or cut short; list the files again")
}

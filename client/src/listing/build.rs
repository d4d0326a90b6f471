//! Walking a tree, and writing its listing as the pages come.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crc_fast::{CrcAlgorithm, Digest};
use flashweave_proto::{
    Code, Failure, FileKind, InodeId, List, ListedEntry, ListingBlob, ListingFile, ListingPath,
    Location, Segment, SegmentId,
};
use futures_util::future::try_join_all;
use prost::Message;

use super::{MAGIC, VERSION};
use crate::batch::together;
use crate::engine::Engine;
use crate::runtime::location;
use crate::{Client, Error, Result};

/// Directories that are listed at once. A page of each is in memory, which is up to about 1 MiB.
const DEPTH: usize = 8;

/// Those that a page has had so far.
type Segments = BTreeMap<SegmentId, Segment>;

struct Directory {
    /// From the listing's root.
    path: PathBuf,
    inode: InodeId,
    parent: Option<usize>,
    /// The last name that has been seen.
    after: Vec<u8>,
    /// Where its files' records start.
    files: Vec<u64>,
}

impl Client {
    /// Lists the files below `root` whose names `wanted` accepts, for a [`Listing`](super::Listing).
    ///
    /// It costs about one request for each directory and each thousand files. Symlinks are followed,
    /// except one to a directory that it is in itself. One that leads nowhere is listed, and fails
    /// when it is read.
    pub fn write_listing(
        &self,
        root: impl AsRef<Path>,
        wanted: impl Fn(&OsStr) -> bool,
        to: impl Write,
    ) -> io::Result<()> {
        let root = root.as_ref();
        let inode = self.at(root, async |engine, at| Ok(engine.inode(at, true).await?.id))?;
        let mut writer = Writer::new(to, root)?;
        let new =
            |path, inode, parent| Directory { path, inode, parent, after: vec![], files: vec![] };
        let (mut directories, mut unfinished) = (vec![new(PathBuf::new(), inode, None)], vec![0]);
        while !unfinished.is_empty() {
            let wave = unfinished.split_off(unfinished.len().saturating_sub(DEPTH));
            let pages = self.pages(root, wave.iter().map(|&at| &directories[at]).collect())?;
            for (at, page) in wave.into_iter().zip(pages) {
                if let Some(last) = page.entries.last().filter(|_| page.more) {
                    directories[at].after.clone_from(&last.name);
                    unfinished.push(at);
                }
                let mut segments = Segments::new();
                for mut entry in page.entries {
                    segments.extend(entry.segments.drain(..).map(|it| (it.id, it)));
                    let name = OsStr::from_bytes(&entry.name);
                    match entry.inode.kind() {
                        FileKind::File | FileKind::Symlink if wanted(name) => {
                            directories[at].files.push(writer.file(entry, &segments)?);
                        }
                        FileKind::Directory if !is_within(&directories, at, entry.inode.id) => {
                            unfinished.push(directories.len());
                            let path = directories[at].path.join(name);
                            directories.push(new(path, entry.inode.id, Some(at)));
                        }
                        _ => {}
                    }
                }
            }
        }
        directories.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        writer.finish(&directories)
    }

    fn pages(&self, root: &Path, wave: Vec<&Directory>) -> Result<Vec<flashweave_proto::Listing>> {
        let pages = self.runtime.run(async |inside| {
            let pages = wave.iter().map(async |directory| {
                let page = next_page(&inside.engine, directory).await;
                page.map_err(|failure| Error::from(failure).at(&root.join(&directory.path)))
            });
            Ok(try_join_all(pages).await)
        });
        pages.map_err(|error| error.at(root))?
    }
}

/// In it, a symlink stands for what it leads to.
async fn next_page(
    engine: &Engine,
    directory: &Directory,
) -> std::result::Result<flashweave_proto::Listing, Failure> {
    let base = directory.inode;
    let list = List {
        at: base.into(),
        after: directory.after.clone(),
        with_maps: Some(true),
        with_shelf: None,
        segments_once: Some(true),
    };
    let mut page = match engine.query(list).await {
        // It was removed after its parent was listed.
        Err(failure) if failure.code() == Code::NotFound && directory.parent.is_some() => {
            return Ok(Default::default());
        }
        page => page?,
    };
    let links = page.entries.iter_mut().filter(|entry| entry.inode.kind() == FileKind::Symlink);
    let followed = links.map(async |entry| {
        match engine.first_page(Location { base, path: entry.name.clone() }).await {
            Ok(map) => {
                (entry.inode, entry.extents, entry.segments) =
                    (map.inode, map.extents, map.segments);
                Ok(())
            }
            Err(failure) => match failure.code() {
                Code::NotFound | Code::NotDirectory | Code::SymlinkLoop | Code::NameTooLong => {
                    Ok(())
                }
                _ => Err(failure),
            },
        }
    });
    together(followed).await.into_iter().try_for_each(|outcome| outcome)?;
    Ok(page)
}

/// Whether `inode` is the directory `at`, or one that the walk went through to get there.
fn is_within(directories: &[Directory], at: usize, inode: InodeId) -> bool {
    std::iter::successors(Some(at), |&at| directories[at].parent)
        .any(|at| directories[at].inode == inode)
}

struct Writer<W: Write> {
    to: BufWriter<W>,
    len: u64,
    crc: Digest,
    /// Where each one's record starts, by its number and version.
    segments: HashMap<(SegmentId, u64), u64>,
}

impl<W: Write> Writer<W> {
    fn new(to: W, root: &Path) -> io::Result<Self> {
        let (to, crc) =
            (BufWriter::with_capacity(1 << 16, to), Digest::new(CrcAlgorithm::Crc32Iscsi));
        let mut writer = Self { to, len: 0, crc, segments: HashMap::new() };
        writer.put(MAGIC)?;
        writer.word(VERSION)?;
        writer.record(&ListingPath { path: location(root).path })?;
        Ok(writer)
    }

    fn file(&mut self, entry: ListedEntry, segments: &Segments) -> io::Result<u64> {
        let (mut blobs, mut end) = (Vec::new(), 0);
        for mapped in entry.extents.iter().take(flashweave_proto::limits::FIRST_EXTENTS) {
            let (extent, place) = (mapped.extent, mapped.place);
            let is_whole_and_next = mapped.offset == end && extent.length == place.length;
            let segment = segments.get(&place.segment);
            let Some(segment) = segment.filter(|_| is_whole_and_next) else { break };
            end += u64::from(place.length);
            blobs.push((segment, place, extent.blob.value));
        }
        let mut file = ListingFile { name: entry.name, ..ListingFile::default() };
        if end != entry.inode.size {
            file.size = Some(entry.inode.size);
            blobs.clear();
        }
        for (segment, place, number) in blobs {
            file.blobs.push(ListingBlob {
                segment_at: self.segment(segment)?,
                offset: place.offset,
                length: place.length,
                crc: place.crc,
                paged: place.paged.then_some(true),
                number: Some(number),
            });
        }
        self.record(&file)
    }

    fn segment(&mut self, segment: &Segment) -> io::Result<u64> {
        if let Some(&at) = self.segments.get(&(segment.id, segment.version)) {
            return Ok(at);
        }
        let (geometry, fileset) = (segment.geometry.clone(), segment.fileset);
        let at =
            self.record(&Segment { id: segment.id, geometry, fileset, ..Segment::default() })?;
        self.segments.insert((segment.id, segment.version), at);
        Ok(at)
    }

    fn finish(mut self, directories: &[Directory]) -> io::Result<()> {
        let paths = directories.iter().map(|directory| {
            self.record(&ListingPath { path: directory.path.as_os_str().as_bytes().to_vec() })
        });
        let paths = paths.collect::<io::Result<Vec<_>>>()?;
        directories.iter().flat_map(|it| &it.files).try_for_each(|&at| self.word(at))?;
        let mut files = 0;
        for (directory, path) in directories.iter().zip(paths) {
            self.word(path)?;
            self.word(files)?;
            files += directory.files.len() as u64;
        }
        self.word(files)?;
        self.word(directories.len() as u64)?;
        self.word(self.crc.finalize())?;
        self.to.flush()
    }

    /// Tells where it starts.
    fn record(&mut self, record: &impl Message) -> io::Result<u64> {
        let at = self.len;
        self.put(&record.encode_length_delimited_to_vec()).map(|()| at)
    }

    fn word(&mut self, word: u64) -> io::Result<()> {
        self.put(&word.to_le_bytes())
    }

    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.len += bytes.len() as u64;
        self.crc.update(bytes);
        self.to.write_all(bytes)
    }
}

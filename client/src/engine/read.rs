//! Reading: from a range of a file, through its map, to blobs.

use std::collections::BTreeMap;
use std::rc::Rc;

use flashweave_proto::{Code, Failure, FileMap, Inode, Lookup};
use flashweave_segment::{Blob, ReadError};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{OpenFile, Result, Retries};

/// Enough for 512 GiB in blobs of full size.
const CACHED_MAP_PAGES: usize = 256;
/// Blobs of one read that are in flight at once.
const BLOB_DEPTH: usize = 32;
/// A bit that flips in the network looks like damage, but does not do it again.
const DAMAGE_ATTEMPTS: u32 = 3;

/// What is known of a file. Blobs never change, so a stale map reads old bytes or fails its
/// checksums, and is then fetched again.
pub(super) struct Known {
    pub(super) inode: Inode,
    /// By their start.
    pages: BTreeMap<u64, Rc<FileMap>>,
    /// Rises when this handle changes the file, which outdates pages that are on their way.
    resets: u64,
}

impl Known {
    pub(super) fn new(page: FileMap) -> Self {
        Self {
            inode: page.inode.clone(),
            pages: BTreeMap::from([(page.start, Rc::new(page))]),
            resets: 0,
        }
    }

    pub(super) fn reset(&mut self, inode: Inode) {
        *self = Self { inode, pages: BTreeMap::new(), resets: self.resets + 1 };
    }

    fn page_at(&self, offset: u64) -> Option<Rc<FileMap>> {
        self.pages
            .range(..=offset)
            .next_back()
            .map(|(_, page)| page.clone())
            .filter(|page| offset < page.end)
    }

    fn add(&mut self, page: Rc<FileMap>) {
        if page.inode != self.inode || self.pages.len() == CACHED_MAP_PAGES {
            self.inode = page.inode.clone();
            self.pages.clear();
        }
        self.pages.insert(page.start, page);
    }
}

impl OpenFile {
    /// Fills `buffer`, unless the file ends first. This handle's own writes are committed before.
    pub async fn read_at(self: &Rc<Self>, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        if self.is_tracked() {
            Box::pin(self.sync()).await?;
        }
        let mut done = 0;
        while done < buffer.len()
            && offset.saturating_add(done as u64) < self.known.borrow().inode.size
        {
            done += self.read_some(offset + done as u64, &mut buffer[done..]).await?;
        }
        Ok(done)
    }

    /// The whole file.
    pub async fn read_all(self: &Rc<Self>) -> Result<Vec<u8>> {
        let size = self.size() as usize;
        // A sparse file can be of any size. Zeroed memory is cheap, but asking for too much aborts.
        Vec::<u8>::new().try_reserve_exact(size).map_err(|_| {
            Failure::new(Code::TooLarge, format!("its {size} bytes do not fit in memory"))
        })?;
        let mut data = vec![0; size];
        let len = self.read_at(0, &mut data).await?;
        data.truncate(len);
        Ok(data)
    }

    /// Reads as far as one page of the map reaches. It fails only once the map has stopped changing.
    async fn read_some(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let cached = self.known.borrow().page_at(offset);
        let mut page = match cached {
            Some(page) => page,
            None => Box::pin(self.fetch_page(offset)).await?,
        };
        let (mut retries, mut attempts) = (Retries::default(), 0);
        loop {
            let len =
                buffer.len().min(page.end.min(page.inode.size).saturating_sub(offset) as usize);
            let Err(error) = self.read_mapped(&page, offset, &mut buffer[..len]).await? else {
                return Ok(len);
            };
            let fresh = Box::pin(self.fetch_page(page.start)).await?;
            if fresh.extents != page.extents || fresh.end != page.end {
                page = if offset < fresh.end {
                    fresh
                } else {
                    Box::pin(self.fetch_page(offset)).await?
                };
            } else if error.unreachable {
                self.engine.doubt_map();
                retries
                    .after(
                        &self.engine,
                        Failure::new(
                            Code::Unreachable,
                            format!("no copy of the data can be read: {error}"),
                        ),
                    )
                    .await?;
                page = fresh;
            } else {
                attempts += 1;
                if attempts == DAMAGE_ATTEMPTS {
                    return Err(Failure::new(
                        Code::Damaged,
                        format!(
                            "Input/output error: every copy is damaged between bytes {offset} and {}: {error}",
                            offset + len as u64
                        ),
                    ));
                }
                page = fresh;
            }
        }
    }

    async fn fetch_page(&self, offset: u64) -> Result<Rc<FileMap>> {
        loop {
            let (id, resets) = (self.known.borrow().inode.id, self.known.borrow().resets);
            let page = self
                .engine
                .query(Lookup { at: id.into(), follow: false, map_from: Some(offset) })
                .await;
            let page = Rc::new(page.map_err(|failure| match failure.code() {
                Code::NotFound => Failure::new(
                    Code::NotFound,
                    "the file was deleted or replaced while it was open",
                ),
                _ => failure,
            })?);
            let mut known = self.known.borrow_mut();
            if known.resets == resets {
                known.add(page.clone());
                return Ok(page);
            }
        }
    }

    /// Fills `buffer`, which lies within the page. The inner error is the drives'.
    async fn read_mapped(
        &self,
        page: &FileMap,
        offset: u64,
        mut buffer: &mut [u8],
    ) -> Result<std::result::Result<(), ReadError>> {
        let end = offset + buffer.len() as u64;
        let first = page
            .extents
            .partition_point(|mapped| mapped.offset + u64::from(mapped.extent.length) <= offset);
        let (mut parts, mut at) = (Vec::new(), offset);
        for mapped in
            page.extents[first..].iter().take_while(|mapped| mapped.offset.max(offset) < end)
        {
            let (start, stop) = (
                mapped.offset.max(offset),
                end.min(mapped.offset + u64::from(mapped.extent.length)),
            );
            let segment = page
                .segments
                .binary_search_by_key(&mapped.place.segment, |segment| segment.id)
                .map_err(|_| Code::Internal)?;
            let blob_offset = mapped.extent.blob_offset as usize + (start - mapped.offset) as usize;
            let (gap, part) = buffer
                .split_off_mut(..(stop - at) as usize)
                .and_then(|both| both.split_at_mut_checked(start.checked_sub(at)? as usize))
                .ok_or(Code::Internal)?;
            fill_gap(&page.inode, at, gap);
            parts.push((
                &page.segments[segment],
                page.segments[segment].mirrored()?,
                mapped.place,
                blob_offset,
                part,
            ));
            at = stop;
        }
        fill_gap(&page.inode, at, buffer);
        if parts.is_empty() {
            return Ok(Ok(()));
        }
        let map = &*self.engine.map_with(parts.iter().map(|(segment, ..)| *segment)).await?;
        let reads = parts.into_iter().map(|(_, geometry, place, blob_offset, part)| {
            self.engine.reader.read(Blob { map, geometry, place }, blob_offset, part)
        });
        Ok(stream::iter(reads).buffer_unordered(BLOB_DEPTH).try_collect().await)
    }
}

/// Where no extent is, the inode's own bytes show, and beyond them zeros.
fn fill_gap(inode: &Inode, offset: u64, gap: &mut [u8]) {
    let inline = inode.inline.get(offset as usize..).unwrap_or_default();
    let (shown, hole) = gap.split_at_mut(inline.len().min(gap.len()));
    shown.copy_from_slice(&inline[..shown.len()]);
    hole.fill(0);
}

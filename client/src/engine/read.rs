//! Reading: from a range of a file, through its map, to blobs.

use std::rc::Rc;

use flashweave_proto::{Code, Failure, FileMap, Inode, Lookup};
use flashweave_segment::{Blob, ReadError};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{OpenFile, Result, Retries};

/// Blobs of one read that are in flight at once.
const BLOB_DEPTH: usize = 32;
/// A bit that flips in the network looks like damage, but does not do it again.
const DAMAGE_ATTEMPTS: u32 = 3;

impl OpenFile {
    /// Fills `buffer`, unless the file ends first. This handle's own writes are committed before.
    pub async fn read_at(self: &Rc<Self>, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        if self.is_tracked() {
            Box::pin(self.sync()).await?;
        }
        self.read_committed(offset, buffer).await
    }

    /// The same, without regard to writes that are not committed.
    pub(crate) async fn read_committed(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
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

    /// The first offset from here on that holds data, or else that is in a hole. The file's end
    /// counts as a hole, and beyond that there is neither.
    pub(crate) async fn seek(&self, mut offset: u64, data: bool) -> Result<Option<u64>> {
        let mut page = self.page(offset).await?;
        let size = page.inode.size;
        if offset >= size {
            return Ok(None);
        }
        loop {
            let inline = 0..page.inode.inline.len() as u64;
            let extents =
                page.extents.iter().map(|it| it.offset..it.offset + u64::from(it.extent.length));
            for run in [inline].into_iter().chain(extents) {
                match run {
                    _ if run.end <= offset => {}
                    _ if data => return Ok(Some(run.start.max(offset))),
                    _ if run.start > offset => return Ok(Some(offset)),
                    _ => offset = run.end,
                }
            }
            if page.end >= size || !data && offset < page.end {
                return Ok((!data).then_some(offset));
            }
            page = self.page(page.end).await?;
        }
    }

    async fn page(&self, offset: u64) -> Result<Rc<FileMap>> {
        let cached = self.known.borrow().page_at(offset);
        match cached {
            Some(page) => Ok(page),
            None => Box::pin(self.fetch_page(offset)).await,
        }
    }

    /// Reads as far as one page of the map reaches. It fails only once the map has stopped changing.
    async fn read_some(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let mut page = self.page(offset).await?;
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
        let (id, resets) = (self.known.borrow().inode.id, self.known.borrow().resets);
        let page =
            self.engine.query(Lookup { at: id.into(), follow: false, map_from: Some(offset) });
        let page = Rc::new(page.await.map_err(|failure| match failure.code() {
            Code::NotFound => {
                Failure::new(Code::NotFound, "the file was deleted or replaced while it was open")
            }
            _ => failure,
        })?);
        // If the file has changed meanwhile, the page still serves the read that asked for it.
        if self.known.borrow().resets == resets {
            self.learn(page.inode.clone());
            self.known.borrow_mut().add(page.clone());
        }
        Ok(page)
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

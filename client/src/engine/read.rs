//! Reading: from a range of a file, through its map, to blobs.

use std::ops::Range;
use std::rc::Rc;

use flashweave_proto::{
    BlobId, BlobPlace, ClusterMap, Code, Failure, FileMap, GroupId, Inode, Lookup, MappedExtent,
    Mirrored, ReportDamage, Segment,
};
use flashweave_segment::{Blob, ReadError};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Engine, OpenFile, Result, Retries};

/// Blobs of one read that are in flight at once.
pub(super) const BLOB_DEPTH: usize = 32;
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

    pub(super) async fn page(&self, offset: u64) -> Result<Rc<FileMap>> {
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
            let Err(error) = self.engine.read_mapped(&page, offset, &mut buffer[..len]).await?
            else {
                return Ok(len);
            };
            let fresh = Box::pin(self.fetch_page(page.start)).await?;
            let strips = |page: &FileMap| -> Vec<_> {
                page.segments.iter().flat_map(Segment::strips).copied().collect()
            };
            if fresh.extents != page.extents
                || fresh.end != page.end
                || strips(&fresh) != strips(&page)
            {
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
}

impl Engine {
    /// Fills `buffer`, which lies within the page. The inner error is the drives'.
    pub(crate) async fn read_mapped(
        &self,
        page: &FileMap,
        offset: u64,
        mut buffer: &mut [u8],
    ) -> Result<std::result::Result<(), ReadError>> {
        let (mut parts, mut at, len) = (Vec::new(), offset, buffer.len());
        for part in parts_of(page, offset..offset + buffer.len() as u64) {
            let part = part?;
            let (gap, to) = buffer
                .split_off_mut(..(part.range.end - at) as usize)
                .and_then(|both| {
                    both.split_at_mut_checked(part.range.start.checked_sub(at)? as usize)
                })
                .ok_or(Code::Internal)?;
            fill_gap(&page.inode, at, gap);
            at = part.range.end;
            parts.push((part, to));
        }
        fill_gap(&page.inode, at, buffer);
        if parts.is_empty() {
            self.count_read(len);
            return Ok(Ok(()));
        }
        let map = &*self.map_with(parts.iter().map(|(part, _)| part.segment)).await?;
        let reads = parts.into_iter().map(async |(part, to)| match self.cached.get() {
            Some(cached) => Box::pin(cached.read(&self.reader, map, &part, to)).await,
            None => self.reader.read(part.blob(map), part.blob_offset, to).await,
        });
        let outcome = stream::iter(reads).buffer_unordered(BLOB_DEPTH).try_collect::<()>().await;
        self.count_read(if outcome.is_ok() { len } else { 0 });
        self.report_suspects();
        Ok(outcome)
    }

    /// Has `fsd` look at the copies that gave wrong bytes, and rewrite them.
    fn report_suspects(&self) {
        let suspects = self.reader.new_suspects();
        if !suspects.is_empty() {
            // Each shard knows its own segments.
            let shards = self.map.borrow().as_ref().map_or(1, |(map, _)| map.cluster.shards());
            for shard in (1..=shards).map(GroupId::shard) {
                let (quorum, suspects) = (self.quorum.clone(), suspects.clone());
                self.chores.detach(async move {
                    drop(quorum.call(shard, ReportDamage { suspects }).await)
                });
            }
        }
    }
}

/// A range of a file that lies in one blob.
pub(super) struct Part<'a> {
    pub(super) range: Range<u64>,
    pub(super) segment: &'a Segment,
    geometry: &'a Mirrored,
    pub(super) id: BlobId,
    pub(super) place: BlobPlace,
    /// Where in the blob it starts.
    pub(super) blob_offset: usize,
}

impl<'a> Part<'a> {
    pub(super) fn blob(&self, map: &'a ClusterMap) -> Blob<'a> {
        Blob { map, geometry: self.geometry, place: self.place }
    }
}

/// The parts of a range that lies within the page, in order.
pub(super) fn parts_of(
    page: &FileMap,
    range: Range<u64>,
) -> impl Iterator<Item = Result<Part<'_>>> {
    let end_of = |mapped: &MappedExtent| mapped.offset + u64::from(mapped.extent.length);
    let Range { start, end } = range;
    let first = page.extents.partition_point(|mapped| end_of(mapped) <= start);
    let touched = page.extents[first..].iter().take_while(move |it| it.offset.max(start) < end);
    touched.map(move |mapped| {
        let range = mapped.offset.max(start)..end.min(end_of(mapped));
        let found = page.segments.binary_search_by_key(&mapped.place.segment, |segment| segment.id);
        let segment = &page.segments[found.map_err(|_| Code::Internal)?];
        Ok(Part {
            blob_offset: mapped.extent.blob_offset as usize
                + (range.start - mapped.offset) as usize,
            range,
            segment,
            geometry: segment.mirrored()?,
            id: mapped.extent.blob,
            place: mapped.place,
        })
    })
}

/// Where no extent is, the inode's own bytes show, and beyond them zeros.
fn fill_gap(inode: &Inode, offset: u64, gap: &mut [u8]) {
    let inline = inode.inline.get(offset as usize..).unwrap_or_default();
    let (shown, hole) = gap.split_at_mut(inline.len().min(gap.len()));
    shown.copy_from_slice(&inline[..shown.len()]);
    hole.fill(0);
}

//! Giving a file's data another layout, while it is being read and written.

use std::rc::Rc;

use flashweave_proto::limits::MAX_BLOB_BYTES;
use flashweave_proto::{
    Code, Failure, FileMap, Inode, Layout, Lookup, MappedExtent, Rewrite, Segment,
};
use futures_util::future::try_join_all;

use crate::data::file::DataPath;
use crate::data::write::{Draft, Stream};
use crate::meta::{Result, Retries};

/// How much one step moves, about.
const STEP_BYTES: u64 = 32 << 20;

/// One file's migration. What already has the layout is skipped, so it can be cut off and run again.
pub struct Migration {
    data: Rc<DataPath>,
    inode: Inode,
    stream: Rc<Stream>,
    /// All below this offset is done.
    offset: u64,
}

impl Migration {
    /// Starts on a file whose inode has its new layout.
    pub(crate) fn start(data: &Rc<DataPath>, inode: Inode) -> Self {
        let stream = match inode.size >= MAX_BLOB_BYTES as u64 {
            true => Stream::own(inode.id.fileset(), inode.layout.clone()),
            false => data.committer().shared_stream(inode.id.fileset(), inode.layout.clone()),
        };
        Self { data: data.clone(), inode, stream, offset: 0 }
    }

    /// How many of the file's bytes are done.
    pub fn done_bytes(&self) -> u64 {
        self.offset.min(self.inode.size)
    }

    /// Takes one step, and tells how many bytes it moved; or `None` if all is done.
    pub async fn step(&mut self) -> Result<Option<u64>> {
        if self.offset >= self.inode.size {
            return Ok(None);
        }
        let at = self.inode.id.into();
        let page = self
            .data
            .meta()
            .query(Lookup { at, follow: false, map_from: Some(self.offset) })
            .await?;
        let (mut old, mut bytes, mut end) = (Vec::new(), 0, page.end);
        for &mapped in &page.extents {
            if bytes >= STEP_BYTES {
                end = mapped.offset;
                break;
            }
            if !self.is_in_place(&page, &mapped).await? {
                bytes += u64::from(mapped.extent.length);
                old.push(mapped);
            }
        }
        if self.rewrite(&page, old).await? {
            self.offset = end;
            return Ok(Some(bytes));
        }
        Ok(Some(0))
    }

    async fn is_in_place(&self, page: &FileMap, mapped: &MappedExtent) -> Result<bool> {
        let segment = page.segments.iter().find(|it| it.id == mapped.place.segment);
        let segment: &Segment = segment.ok_or(Code::Internal)?;
        let (map, geometry) =
            (self.data.meta().maps().covering([segment].into_iter()).await?, segment.mirrored()?);
        let layout @ Layout { stripe_count, chunk_bytes, pool, .. } = &self.inode.layout;
        let (columns, is_large) =
            (geometry.columns.len() as u32, self.inode.size >= MAX_BLOB_BYTES as u64);
        Ok(segment.copies() == layout.copies()
            && geometry.chunk_bytes == *chunk_bytes
            && (columns == *stripe_count || columns < *stripe_count && !is_large)
            && segment
                .strips()
                .all(|it| map.drive(it.drive).is_some_and(|it| it.info.pool == *pool)))
    }

    /// Rewrites extents in the new layout. Returns false, having changed nothing, if the page was stale.
    ///
    /// The bytes must be those of just these extents, so they are not read through an open file, which
    /// would follow a newer map.
    async fn rewrite(&self, page: &FileMap, old: Vec<MappedExtent>) -> Result<bool> {
        let data = &self.data;
        let ranges = MappedExtent::runs(&old);
        let sizes = ranges
            .iter()
            .map(|it| flashweave_reactor::Pool::size_for((it.end - it.start) as usize));
        let mut permit = data.write_permit(sizes.sum()).await;
        let reads = ranges.into_iter().map(async |range| {
            let len = (range.end - range.start) as usize;
            let mut buffer = data.buffers().take(len);
            let read = data.reader().read_mapped(page, range.start, &mut buffer[..len]).await?;
            Ok::<_, Failure>((range.start, len, read.map(|()| buffer)))
        });
        let mut runs = Vec::new();
        for (offset, len, read) in try_join_all(reads).await? {
            let Ok(buffer) = read else {
                // This fails, with the reason, unless the data has merely moved or its drives are back.
                let file = data.open(self.inode.id.into(), false).await?;
                file.read_at(offset, &mut data.buffers().take(len)[..len]).await?;
                return Ok(false);
            };
            let permit = permit.split(buffer.len());
            runs.push(data.committer().start_run(
                offset,
                buffer,
                len,
                permit,
                Some(self.stream.clone()),
                false,
            ));
        }
        let (mut drafts, mut retries) =
            ([Draft::new(Default::default(), runs)], Retries::default());
        loop {
            match self.commit(&mut drafts, &old).await {
                Err(failure)
                    if matches!(failure.code(), Code::LeaseLost | Code::Busy | Code::Moved) =>
                {
                    retries.after(data.meta().quorum(), failure).await?
                }
                outcome => return outcome.map(|()| true),
            }
        }
    }

    async fn commit(&self, drafts: &mut [Draft; 1], old: &[MappedExtent]) -> Result<()> {
        let writer = self.data.committer().make_durable(drafts).await?;
        let pieces = drafts[0].pieces()?;
        let Some(writer) = writer else { return Ok(()) };
        let rewrite =
            Rewrite { writer: writer.id(), inode: self.inode.id, old: old.to_vec(), pieces };
        self.data
            .meta()
            .change_in(writer.shard(), rewrite)
            .await
            .map(drop)
            .inspect_err(|failure| writer.heed(failure))
    }
}

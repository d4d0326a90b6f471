//! Giving a file's data another layout, while it is being read and written.

use std::rc::Rc;

use flashweave_proto::limits::MAX_BLOB_BYTES;
use flashweave_proto::{
    Code, Failure, FileMap, Inode, Layout, Lookup, MappedExtent, Rewrite, Segment,
};
use futures_util::future::try_join_all;

use super::commit::{Draft, Run};
use super::stream::Stream;
use super::{Engine, OpenFile, Result, Retries};

/// How much one step moves, about.
const STEP_BYTES: u64 = 32 << 20;

/// One file's migration. What already has the layout is skipped, so it can be cut off and run again.
pub struct Migration {
    engine: Rc<Engine>,
    inode: Inode,
    stream: Rc<Stream>,
    /// All below this offset is done.
    offset: u64,
}

impl Migration {
    /// Starts on a file whose inode has its new layout.
    pub fn new(engine: &Rc<Engine>, inode: Inode) -> Self {
        let stream = match inode.size >= MAX_BLOB_BYTES as u64 {
            true => Stream::own(inode.id.fileset(), inode.layout.clone()),
            false => engine.pack(inode.id.fileset(), inode.layout.clone()),
        };
        Self { engine: engine.clone(), inode, stream, offset: 0 }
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
        let page =
            self.engine.query(Lookup { at, follow: false, map_from: Some(self.offset) }).await?;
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
            (self.engine.map_with([segment].into_iter()).await?, segment.mirrored()?);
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

    /// Tells whether it has, or else that the map was stale.
    ///
    /// The bytes must be those of just these extents, so it cannot read as an open file does.
    async fn rewrite(&self, page: &FileMap, old: Vec<MappedExtent>) -> Result<bool> {
        let engine = &self.engine;
        let ranges = MappedExtent::runs(&old);
        let sizes = ranges
            .iter()
            .map(|it| flashweave_reactor::Pool::size_for((it.end - it.start) as usize));
        let mut permit = engine.write_permit(sizes.sum()).await;
        let reads = ranges.into_iter().map(async |range| {
            let len = (range.end - range.start) as usize;
            let mut buffer = engine.buffers.take(len);
            let read = engine.read_mapped(page, range.start, &mut buffer[..len]).await?;
            Ok::<_, Failure>((range.start, len, read.map(|()| buffer)))
        });
        let mut runs = Vec::new();
        for (offset, len, read) in try_join_all(reads).await? {
            let Ok(buffer) = read else {
                // This fails, with the reason, unless the data has merely moved or its drives are back.
                let file = OpenFile::open(engine, self.inode.id.into(), false).await?;
                file.read_at(offset, &mut engine.buffers.take(len)[..len]).await?;
                return Ok(false);
            };
            let permit = permit.split(buffer.len());
            runs.push(Run::start(engine, offset, buffer, len, permit, Some(self.stream.clone())));
        }
        let (mut drafts, mut retries) =
            ([Draft::new(Default::default(), runs)], Retries::default());
        loop {
            match self.commit(&mut drafts, &old).await {
                Err(failure)
                    if matches!(failure.code(), Code::LeaseLost | Code::Busy | Code::Moved) =>
                {
                    retries.after(engine, failure).await?
                }
                outcome => return outcome.map(|()| true),
            }
        }
    }

    async fn commit(&self, drafts: &mut [Draft; 1], old: &[MappedExtent]) -> Result<()> {
        let writer = self.engine.make_durable(drafts).await?;
        let pieces = drafts[0].pieces()?;
        let Some(writer) = writer else { return Ok(()) };
        let rewrite =
            Rewrite { writer: writer.id, inode: self.inode.id, old: old.to_vec(), pieces };
        self.engine
            .change_in(writer.shard, rewrite)
            .await
            .map(drop)
            .inspect_err(|failure| writer.heed(failure))
    }
}

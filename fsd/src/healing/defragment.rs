//! Rewriting the parts of files that overwrites have cut into pieces.
//!
//! A blob stays whole for as long as one byte of it is in use, so such files hold space that
//! compacting their segments cannot free.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use flashweave_proto::limits::BLOCK_BYTES;
use flashweave_proto::piece::Content;
use flashweave_proto::{
    Allowance, BlobPlace, Code, Done, Failure, InodeId, MappedExtent, NewBlob, Piece, Rewrite,
};
use flashweave_raft_meta::Window;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::changes::{SETTLE, WindowId};
use super::worker::{DEPTH, Destination};
use crate::node::{Node, propose};

/// A window is rewritten if it holds this much more than it needs, in percent; and two blocks at least.
const WASTE_PERCENT: u64 = 7;
/// Or if it has this many extents more than it needs, which makes it slow to read.
const SURPLUS_EXTENTS: usize = 64;
/// The windows that one step looks at. The reactor does nothing else meanwhile.
const STEP_WINDOWS: usize = 1024;
/// A new leader has better things to do at first.
const SWEEP_DELAY: Duration = Duration::from_secs(10);
const UNREADABLE_PAUSE: Duration = Duration::from_secs(120);
const SWEEP_PAUSE: Duration = Duration::from_millis(400);

/// A pass over all files, for what changed unseen.
pub(super) struct Sweep {
    next: Option<WindowId>,
    not_before: Instant,
    /// Windows that could not be read, and when each is to be tried again.
    unreadable: BTreeMap<WindowId, Instant>,
}

impl Sweep {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            next: Some((InodeId::default(), 0)),
            not_before: now + SWEEP_DELAY,
            unreadable: BTreeMap::new(),
        }
    }
}

/// The most that a run takes as one blob.
fn footprint(run: &Range<u64>) -> u64 {
    let (len, block) = (run.end - run.start, BLOCK_BYTES as u64);
    len.next_multiple_of(block) + if len > block { block } else { 0 }
}

fn needed_bytes(window: &Window) -> u64 {
    MappedExtent::runs(&window.extents).iter().map(footprint).sum()
}

/// Blobs that other files share count only in part, so a rewrite never costs more than it frees.
fn is_worth_rewriting(window: &Window) -> bool {
    let (needed, runs) = (needed_bytes(window), MappedExtent::runs(&window.extents).len());
    let waste = window.held_bytes.saturating_sub(needed);
    waste >= (needed * WASTE_PERCENT / 100).max(2 * BLOCK_BYTES as u64)
        || window.extents.len() >= runs + SURPLUS_EXTENTS
            && needed <= window.held_bytes + window.held_bytes / 50
}

impl Node {
    /// Takes one step, and tells whether there was one to take.
    pub(super) async fn defragment(
        &self,
        sweep: &mut Sweep,
        step_bytes: u64,
    ) -> Result<bool, Failure> {
        let (changes, now, is_pressed) =
            (&self.healing.changes, self.handle.now(), self.healing.pressure.is_pressed());
        if sweep.next.is_none() && changes.has_overflowed.take() {
            *sweep = Sweep::new(now);
        }
        for (id, _) in sweep.unreadable.extract_if(.., |_, until| *until <= now) {
            changes.add_window(now, id);
        }
        let (view, mut windows) = (self.shard.view()?, Vec::<(WindowId, Window)>::new());
        let (mut bytes, mut looked) = (0, 0);
        let may_sweep = is_pressed || sweep.not_before <= now;
        while looked < STEP_WINDOWS && bytes < step_bytes / 2 {
            let id = match (changes.next_window(|at| is_pressed || at + SETTLE <= now), sweep.next)
            {
                (Some(id), _) => id,
                (None, Some((inode, number))) if may_sweep => {
                    let found = view.next_window(inode, number)?;
                    sweep.next = found.map(|(inode, number)| (inode, number + 1));
                    sweep.not_before = now + SWEEP_PAUSE;
                    let Some(id) = found else { break };
                    id
                }
                (None, _) => break,
            };
            looked += 1;
            let Some(window) = view.window(id.0, id.1)?.filter(is_worth_rewriting) else {
                continue;
            };
            if sweep.unreadable.contains_key(&id) {
                continue;
            }
            if windows.iter().any(|(other, it)| {
                *other == id || it.layout != window.layout || it.inode.fileset() != id.0.fileset()
            }) {
                changes.add_window(now, id);
                break;
            }
            bytes += needed_bytes(&window);
            windows.push((id, window));
        }
        drop(view);
        let Some((_, Window { inode, layout, .. })) = windows.first() else {
            return Ok(looked == STEP_WINDOWS && sweep.not_before != now + SWEEP_PAUSE);
        };
        let rewrite =
            async |to: &Destination<'_>| self.rewrite(to, &windows, &mut sweep.unreadable).await;
        let outcome = self
            .with_destination(
                inode.fileset(),
                layout,
                layout.copies(),
                bytes,
                Allowance::HalfReserve,
                rewrite,
            )
            .await;
        // Those that are done need nothing more when they come up again.
        windows.iter().for_each(|(id, _)| changes.add_window(self.handle.now(), *id));
        outcome
    }

    /// Rewrites as much as fits and can be read, and tells whether that was anything.
    async fn rewrite(
        &self,
        to: &Destination<'_>,
        windows: &[(WindowId, Window)],
        unreadable: &mut BTreeMap<WindowId, Instant>,
    ) -> Result<bool, Failure> {
        let runs = windows.iter().flat_map(|(_, window)| {
            MappedExtent::runs(&window.extents).into_iter().map(move |run| (window, run))
        });
        let reserved = runs.map_while(|(window, run)| {
            Some((window, run.start, to.appender.reserve((run.end - run.start) as usize)?))
        });
        let copies = stream::iter(reserved).map(async |(window, offset, place)| {
            Ok::<_, Failure>((window, offset, self.copy_run(to, window, offset, place).await?))
        });
        let tried: Vec<_> = copies.buffered(DEPTH).try_collect().await?;
        for (window, ..) in tried.iter().filter(|(.., blob)| blob.is_none()) {
            let id = (window.inode, window.extents[0].offset / Window::BYTES);
            unreadable.insert(id, self.handle.now() + UNREADABLE_PAUSE);
        }
        let copied: Vec<_> = tried
            .into_iter()
            .filter_map(|(window, offset, blob)| Some((window, offset, blob?)))
            .collect();
        to.flush(copied.iter().map(|(.., blob)| blob)).await?;
        let commits = copied.chunk_by(|a, b| std::ptr::eq(a.0, b.0)).map(|runs| {
            let (window, writer) = (runs[0].0, to.worker.id);
            let pieces = runs
                .iter()
                .map(|&(_, offset, blob)| Piece { offset, content: Some(Content::Blob(blob)) });
            let (old, pieces) = (window.extents.clone(), pieces.collect());
            propose::<Done>(&self.shard, Rewrite { writer, inode: window.inode, old, pieces })
        });
        Ok(!try_join_all(commits).await?.is_empty())
    }

    /// Fills a place with a file's bytes from `start` on, unless some of them cannot be read.
    async fn copy_run(
        &self,
        to: &Destination<'_>,
        window: &Window,
        start: u64,
        place: BlobPlace,
    ) -> Result<Option<NewBlob>, Failure> {
        if !self.healing.pressure.is_pressed() {
            self.pace(place.footprint() * u64::from(window.layout.copies())).await;
        }
        let (mut data, end) =
            (self.healing.buffers.take(place.length as usize), start + u64::from(place.length));
        let mut rest = &mut data[..place.length as usize];
        let reads =
            window.extents.iter().filter(|it| (start..end).contains(&it.offset)).map(|mapped| {
                let part = rest
                    .split_off_mut(..(mapped.range().end.min(end) - mapped.offset) as usize)
                    .unwrap_or_default();
                async move {
                    let segment =
                        self.shard.view()?.segment(mapped.place.segment)?.ok_or(Code::Stale)?;
                    self.read_blob(
                        &to.map,
                        &segment,
                        mapped.place,
                        mapped.extent.blob_offset as usize,
                        part,
                    )
                    .await
                }
            });
        if stream::iter(reads).buffer_unordered(4 * DEPTH).try_collect::<()>().await.is_err() {
            return Ok(None);
        }
        to.write(place, data).await.map(Some)
    }
}

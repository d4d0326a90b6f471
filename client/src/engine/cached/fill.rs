//! Fetching a whole piece for the cache, once for all who read in it, and storing it behind their backs.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use async_lock::OnceCell;
use flashweave_cache::{Claim, Moment, Piece, Purpose};
use flashweave_reactor::Pool;
use flashweave_segment::{Blob, PooledBuffer, ReadError, Reader};

use super::Cached;
use crate::engine::{Budget, Permit};

/// The most that is on its way to the disk. Readers do not wait for it: what is beyond this is not cached.
const FILL_BYTES: usize = 64 << 20;

pub(super) struct Fills {
    by_piece: RefCell<HashMap<Piece, Weak<Fill>>>,
    budget: Rc<Budget>,
}

/// A piece, from its miss until it is stored.
pub(super) struct Fill {
    piece: Piece,
    claim: Claim,
    data: OnceCell<Arc<PooledBuffer>>,
    fills: Rc<Fills>,
    _permit: Permit,
}

impl Default for Fills {
    fn default() -> Self {
        Self { by_piece: RefCell::default(), budget: Budget::new(FILL_BYTES) }
    }
}

impl Fills {
    pub(super) fn of(&self, piece: &Piece) -> Option<Rc<Fill>> {
        self.by_piece.borrow().get(piece)?.upgrade()
    }
}

impl Drop for Fill {
    fn drop(&mut self) {
        self.fills.by_piece.borrow_mut().remove(&self.piece);
    }
}

impl Cached {
    /// `None` if the disk is too far behind.
    pub(super) async fn begin_fill(&self, piece: Piece, claim: Claim) -> Option<Rc<Fill>> {
        let (fills, len) = (&self.fills, piece.whole().len());
        let permit = match self.purpose {
            Purpose::Read => fills.budget.try_take(Pool::size_for(len)),
            _ => Some(fills.budget.take(Pool::size_for(len)).await),
        };
        if let Some(fill) = fills.of(&piece) {
            return Some(fill);
        }
        let Some(_permit) = permit.filter(|_| self.writes.is_fit()) else {
            self.count(|it| it.skipped_bytes += len as u64);
            return None;
        };
        let fill =
            Rc::new(Fill { piece, claim, data: OnceCell::new(), fills: fills.clone(), _permit });
        fills.by_piece.borrow_mut().insert(piece, Rc::downgrade(&fill));
        Some(fill)
    }

    /// The piece's bytes. The first to get them from the targets has them stored.
    pub(super) async fn fetch<'a>(
        self: &Rc<Self>,
        fill: &'a Rc<Fill>,
        reader: &Reader,
        blob: Blob<'_>,
    ) -> Result<&'a [u8], ReadError> {
        let fetch = async || {
            let range = fill.piece.in_blob();
            let mut data = self.buffers.take(range.len());
            reader.read(blob, range.start, &mut data[..range.len()]).await?;
            let data = Arc::new(data);
            self.chores.detach(self.clone().store(fill.clone(), data.clone()));
            Ok::<_, ReadError>(data)
        };
        Ok(&fill.data.get_or_try_init(fetch).await?[..])
    }

    async fn store(self: Rc<Self>, fill: Rc<Fill>, data: Arc<PooledBuffer>) {
        let (piece, claim, buffers) = (fill.piece, fill.claim, self.buffers.clone());
        let stored = self.call(&self.writes, move |cache| {
            let mut scratch = buffers.take(piece.scratch_bytes(&piece.whole()));
            cache.store(&piece, &data[piece.whole()], claim, Moment::now(), &mut scratch)
        });
        match stored.await {
            Some(true) => self.count(|it| it.stored_bytes += piece.whole().len() as u64),
            Some(false) => self.is_full.set(true),
            None => self.count(|it| it.skipped_bytes += piece.whole().len() as u64),
        }
    }
}

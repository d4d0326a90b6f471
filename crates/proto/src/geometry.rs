//! Where a segment's bytes lie.

use std::ops::Range;

use crate::limits::{BLOCK_BYTES, CLUSTER_BYTES};
use crate::segment::Geometry;
use crate::{BlobPlace, Code, Failure, Mirrored, Segment, Strip};

/// Bytes that lie together in a segment, and together in one of its columns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// Which column.
    pub column: usize,
    /// Where they start in each strip of the column.
    pub strip_offset: u64,
    /// Which they are, counted from the start of the range that was asked about.
    pub within: Range<usize>,
}

impl Segment {
    /// Its geometry, if that is of a kind that this build knows.
    pub fn mirrored(&self) -> Result<&Mirrored, Failure> {
        match &self.geometry {
            Some(Geometry::Mirrored(mirrored))
                if mirrored.chunk_bytes > 0 && !mirrored.columns.is_empty() =>
            {
                Ok(mirrored)
            }
            _ => Err(Failure::new(
                Code::Incompatible,
                "the data has a layout that this version cannot use; upgrade Flashweave",
            )),
        }
    }

    /// All strips of all columns.
    pub fn strips(&self) -> impl Iterator<Item = &Strip> {
        let columns =
            self.geometry.iter().flat_map(|Geometry::Mirrored(mirrored)| &mirrored.columns);
        columns.flat_map(|column| &column.copies)
    }
}

impl Mirrored {
    /// Cuts `len` bytes at `offset` into spans.
    pub fn spans(&self, offset: u64, len: usize) -> impl Iterator<Item = Span> + use<> {
        let columns = self.columns.len() as u64;
        let chunk_bytes = if columns == 1 { u64::MAX } else { self.chunk_bytes };
        let mut done = 0;
        std::iter::from_fn(move || {
            let at = offset + done as u64;
            let (chunk, in_chunk) = (at / chunk_bytes, at % chunk_bytes);
            let within = done..done + (chunk_bytes - in_chunk).min((len - done) as u64) as usize;
            done = within.end;
            let strip_offset = chunk / columns * chunk_bytes + in_chunk;
            (!within.is_empty()).then_some(Span {
                column: (chunk % columns) as usize,
                strip_offset,
                within,
            })
        })
    }

    /// How many clusters of a column the segment's first `len` bytes reach into.
    pub fn column_clusters(&self, column: usize, len: u64) -> u64 {
        let stripe_bytes = self.chunk_bytes * self.columns.len() as u64;
        let in_last_stripe = (len % stripe_bytes).saturating_sub(column as u64 * self.chunk_bytes);
        (len / stripe_bytes * self.chunk_bytes + in_last_stripe.min(self.chunk_bytes))
            .div_ceil(CLUSTER_BYTES)
    }
}

impl Strip {
    /// Its bytes in the namespace.
    pub fn bytes(&self) -> Range<u64> {
        self.first_cluster * CLUSTER_BYTES..(self.first_cluster + self.clusters) * CLUSTER_BYTES
    }
}

impl BlobPlace {
    /// Where its page of CRCs lies in the segment, if it is paged.
    pub fn page_offset(&self) -> u64 {
        self.offset.saturating_add(u64::from(self.length).next_multiple_of(BLOCK_BYTES as u64))
    }

    /// Where the next blob may start.
    pub fn end(&self) -> u64 {
        self.page_offset().saturating_add(if self.paged { BLOCK_BYTES as u64 } else { 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::{CLUSTER_BYTES, Mirrored};
    use crate::Column;

    #[test]
    fn spans_fill_each_column_in_order_and_end_where_sealing_cuts_it() {
        for (columns, chunk_bytes) in [(1, 4096), (3, 64 << 10), (4, 1 << 20), (5, 4 << 20)] {
            let geometry = Mirrored { chunk_bytes, columns: vec![Column::default(); columns] };
            let (mut filled, mut offset) = (vec![0; columns], 0);
            for len in (1..200).map(|step| step * 7919 % 600_000) {
                for span in geometry.spans(offset, len) {
                    assert_eq!(span.strip_offset, filled[span.column]);
                    filled[span.column] += span.within.len() as u64;
                }
                offset += len as u64;
                assert_eq!(filled.iter().sum::<u64>(), offset);
                for (column, bytes) in filled.iter().enumerate() {
                    assert_eq!(
                        geometry.column_clusters(column, offset),
                        bytes.div_ceil(CLUSTER_BYTES)
                    );
                }
            }
        }
    }
}

//! The read cache on a client host's own disk, which any number of processes share.
//!
//! A [`Cache`] is a folder with an index, and slabs that are filled with [`Piece`]s of blobs and evicted
//! whole. Its calls block, and keep nothing open or in memory between them, so forks, a new size and a
//! deleted folder need no care. Nothing is mapped, since a failing disk would then raise a signal.
//!
//! The index only gives hints. Every stored frame names its piece and has a checksum, so no crash or race
//! can make a lookup give wrong bytes, and nothing is ever synced.
#![forbid(unsafe_code)]

mod cache;
mod counts;
mod error;
mod folder;
mod geometry;
mod index;
mod piece;
mod room;
mod row;
mod slot;
#[cfg(test)]
mod tests;

pub use cache::{Cache, Found, Purpose, Status};
pub use counts::Counts;
pub use error::Error;
pub use piece::{Origin, PIECE_BYTES, Piece};
pub use room::{Claim, Moment};

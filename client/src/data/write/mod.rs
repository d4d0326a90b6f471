//! The write path, from top to bottom:
//!
//! 1. A caller copies its bytes into the file's [`WriteBuffer`], on its own thread.
//! 2. A full buffer becomes a [`Run`], which waits among the file's [`PendingWrites`].
//! 3. The run is appended to a [`Stream`] of leased segments, under one of the [`ShardWriters`].
//! 4. The [`Committer`] flushes the drives, and commits the runs' places to the shard. On a mount, that
//!    commit may be a step of the [`ChangeLog`].
//!
//! A run keeps its bytes until the commit, so that after any failure a new writer can store it again.
//! [`Room`] predicts whether a write will fit, since the commit comes too late to tell its caller.

mod buffer;
mod commit;
mod log;
mod pending;
mod room;
mod run;
mod stream;
mod writer;

pub(crate) use self::buffer::WriteBuffer;
pub(crate) use self::commit::Committer;
pub(crate) use self::log::{ChangeLog, Fate};
pub(super) use self::pending::PendingWrites;
pub(super) use self::room::Room;
pub(crate) use self::run::Draft;
pub(super) use self::run::Run;
pub(super) use self::stream::Stream;
pub(crate) use self::writer::ShardWriters;

/// The most written data that waits for its commit, over all of a client's files.
pub(super) const WRITE_BEHIND_BYTES: usize = 96 << 20;

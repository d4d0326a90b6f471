//! The Raft log: [`Entries`] in memory, for Raft to read, and [`LogFile`] on disk.

mod entries;
mod file;

pub(crate) use self::entries::Entries;
pub(crate) use self::file::LogFile;

//! The data side of the client: file contents, on their way to and from the targets. It calls
//! [`meta`](crate::meta) for maps, segments and commits, and never the APIs above it.
//!
//! - [`OpenFile`] is one open file, and [`DataPath`] is what all of a client's open files share.
//! - [`read`] leads from a range of a file, through its map, to checked bytes.
//! - [`mod@write`] leads from written bytes to a commit.
//! - [`read_ahead`] fetches what a sequential reader will want next, for the library and the mount.
//! - [`bulk`] has the operations on whole files and trees: packing, cloning, migrating and restoring.

mod budget;
pub(crate) mod bulk;
mod file;
pub(crate) mod read;
pub(crate) mod read_ahead;
pub(crate) mod write;

pub(crate) use self::budget::Budget;
pub(crate) use self::file::DataPath;
pub use self::file::OpenFile;

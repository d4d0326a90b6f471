//! Sizes and times that clients, daemons and stored data all depend on. `docs/reference/limits.md` states them.

use std::time::Duration;

/// The unit of I/O and of checksums.
pub const BLOCK_BYTES: usize = 4096;
/// The unit of space on a drive.
pub const ALLOCATION_UNIT_BYTES: u64 = 1 << 20;
/// The longest blob: its CRCs fill one block.
pub const MAX_BLOB_BYTES: usize = 4 << 20;
/// The longest blob that has a single CRC.
pub const MAX_SMALL_BLOB_BYTES: usize = 128 << 10;
/// The most data in an inode.
pub const MAX_INLINE_BYTES: usize = 512;
/// The extents that come with an inode in a listing or an invalidation. It is enough for a small file.
pub const FIRST_EXTENTS: usize = 2;
/// The longest strip.
pub const MAX_STRIP_UNITS: u64 = 64;

/// The longest name in a directory.
pub const MAX_NAME_BYTES: usize = 255;
/// The longest path, or target of a symlink.
pub const MAX_PATH_BYTES: usize = 4096;
/// How deep the directory may lie that another is moved into. No path leads deeper.
pub const MAX_DEPTH: usize = MAX_PATH_BYTES / 2;
/// The most blobs that one entry moves to another segment.
pub const STEP_BLOBS: usize = 8192;
/// A tenant's strips may take so many times its capacity, and [`RAW_SLACK_UNITS`] more.
pub const RAW_FACTOR: u64 = 4;
/// So that the smallest capacity has room for a few segments.
pub const RAW_SLACK_UNITS: u64 = 8;
/// A tenant's records may take as many bytes as its capacity, or so many if that is more.
pub const MIN_RECORD_BYTES: u64 = 4 << 20;
/// The most symlinks followed in one path.
pub const MAX_SYMLINK_HOPS: usize = 40;
/// The largest file.
pub const MAX_FILE_BYTES: u64 = i64::MAX as u64;

/// The most names that a file has.
pub const MAX_LINKS: u32 = 65_000;
/// The most bytes in the names and values of one file's extended attributes.
pub const MAX_XATTRS_BYTES: usize = 128 << 10;
/// How many inodes' numbers a client sets aside at once.
pub const RESERVED_INODES: u64 = 8192;
/// The most changes that a mount has shown and not committed.
pub const MAX_UNSENT_STEPS: u64 = 2048;
/// The most delegations that one entry ends.
pub const MAX_ENDED_DELEGATIONS: usize = 4096;
/// The most locks on one file.
pub const MAX_LOCKS: usize = 16_384;

/// The most columns in a layout.
pub const MAX_STRIPE_COUNT: u32 = 64;
/// The most copies in a layout.
pub const MAX_COPIES: u32 = 3;
/// The smallest chunk.
pub const MIN_CHUNK_BYTES: u64 = BLOCK_BYTES as u64;
/// The largest chunk.
pub const MAX_CHUNK_BYTES: u64 = MAX_STRIP_UNITS * ALLOCATION_UNIT_BYTES;

/// The longest request or response.
pub const MAX_MESSAGE_BYTES: usize = 8 << 20;
/// The longest change, which must fit a Raft message with room to spare.
pub const MAX_CHANGE_BYTES: usize = 4 << 20;
/// The highest namespace identifier in a subsystem.
pub const MAX_NSID: u32 = 1024;

/// The most metadata nodes.
pub const MAX_MEMBERS: usize = 16;
/// The numbers of metadata nodes that a shard may be set to live on.
pub const REPLICA_COUNTS: [u32; 2] = [3, 5];
/// The most shards.
pub const MAX_SHARDS: u32 = 64;
/// The most filesets, beside the tenants' roots.
pub const MAX_FILESETS: usize = 100_000;
/// The most filesets that one call names, or one answer lists. With their paths, they fit a message.
pub const FILESETS_PER_MESSAGE: usize = 8192;
/// From this level on, a shard may live on only some of the nodes, each fileset has a record of its
/// own, and the limits on shards and filesets are as above.
pub const PLACEMENT_LEVEL: u32 = 6;
/// The longest path of a fileset.
pub const MAX_FILESET_PATH_BYTES: usize = 512;
/// The most snapshots of one fileset.
pub const MAX_SNAPSHOTS: usize = 1024;
/// The most schedules of one fileset.
pub const MAX_SCHEDULES: usize = 8;
/// The periods that a schedule may have: from a minute to a leap year.
pub const PERIOD_SECONDS: std::ops::RangeInclusive<u64> = 60..=366 * 86_400;
/// Each shard numbers its blobs, segments, writers and cache clients in a range of so many bits. So a
/// number means the same in every shard.
pub const SHARD_ID_BITS: u32 = 56;
/// The most tenants, with the default one. With their keys, they must fit a drive's catalog.
pub const MAX_TENANTS: usize = 64;
/// The most keys of one tenant.
pub const MAX_KEYS: usize = 16;
/// The longest read that a latency target is for.
pub const SMALL_READ_BYTES: usize = 64 << 10;
/// One operation, in the unit that targets count them in.
pub const OPERATION: u64 = 1000;
/// A drive that has failed this many commands since its target started is emptied.
pub const MAX_DRIVE_ERRORS: u64 = 32;

/// A writer that is silent for this long loses its segments, and is fenced.
pub const WRITER_LEASE: Duration = Duration::from_secs(30);
/// A session that is silent for this long is forgotten, with its unnamed files.
pub const SESSION_LIFETIME: Duration = Duration::from_secs(300);

/// A change waits this long for a cache client that does not answer.
pub const CACHE_LEASE: Duration = Duration::from_secs(5);
/// A cache client that is silent for this long loses its locks, and the deleted files that it had open.
pub const CACHE_CLIENT_LIFETIME: Duration = Duration::from_secs(30);

/// A file that has been opened is not freed for this long, in which its client can pin it.
pub const PIN_GRACE: Duration = Duration::from_secs(3);
/// How often a client repeats its pins.
pub const PIN_RENEWAL: Duration = Duration::from_secs(5);
/// A client that is silent for this long loses its pins.
pub const PIN_LIFETIME: Duration = CACHE_CLIENT_LIFETIME;

/// The highest feature level that this build supports.
pub const FEATURE_LEVEL: u32 = 6;
/// That of a group that has never raised its own.
pub const BASE_LEVEL: u32 = 5;
/// The lowest that a released build has logged. It means the same as [`BASE_LEVEL`].
pub const OLDEST_LEVEL: u32 = 4;
/// From this level on, files outlive their names for all clients, and truncating takes one step.
pub const PIN_LEVEL: u32 = 6;

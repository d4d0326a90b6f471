//! What is known of a file.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use flashweave_proto::{FileKind, Inode};
use serde::Serialize;

/// What a name stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FileType {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link.
    Symlink,
}

/// How a file's data is spread and protected. A directory's is what its new files and directories get.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Layout {
    /// The most columns that a segment has.
    pub stripe_count: u32,
    /// How much goes to one column before the next, in bytes.
    pub chunk_size: u64,
    /// How many failure domains hold each byte.
    pub copies: u32,
    /// The drives that it may use.
    pub pool: String,
}

/// A file's attributes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    /// Its number, which is never used again.
    pub inode: u64,
    /// What it is.
    pub file_type: FileType,
    /// In bytes. A symlink's is the length of its target, and a directory's is zero.
    pub size: u64,
    /// Permission bits. They are stored, and not enforced.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// How many names it has, as `stat` counts them.
    pub links: u32,
    /// When its contents last changed.
    pub modified: SystemTime,
    /// When its contents or attributes last changed.
    pub changed: SystemTime,
    /// Its layout.
    pub layout: Layout,
    /// What it points to, if it is a symlink.
    pub symlink_target: Option<PathBuf>,
}

impl Metadata {
    /// Whether it is a directory.
    pub fn is_dir(&self) -> bool {
        self.file_type == FileType::Directory
    }

    /// Whether it is a regular file.
    pub fn is_file(&self) -> bool {
        self.file_type == FileType::File
    }
}

impl From<Inode> for Metadata {
    fn from(inode: Inode) -> Self {
        let file_type = match inode.kind() {
            FileKind::File => FileType::File,
            FileKind::Directory => FileType::Directory,
            FileKind::Symlink => FileType::Symlink,
        };
        let layout = inode.layout;
        Self {
            inode: inode.id.value,
            file_type,
            size: inode.size,
            mode: inode.mode,
            uid: inode.uid,
            gid: inode.gid,
            links: inode.links,
            modified: from_nanos(inode.modified_ns),
            changed: from_nanos(inode.changed_ns),
            layout: Layout {
                stripe_count: layout.stripe_count,
                chunk_size: layout.chunk_bytes,
                copies: layout.copies(),
                pool: layout.pool,
            },
            symlink_target: (file_type == FileType::Symlink)
                .then(|| os_string(inode.inline).into()),
        }
    }
}

/// A name in a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DirEntry {
    /// The name alone.
    pub name: OsString,
    /// What has the name. A symlink is not followed.
    pub metadata: Metadata,
}

pub(crate) fn os_string(bytes: Vec<u8>) -> OsString {
    std::os::unix::ffi::OsStringExt::from_vec(bytes)
}

fn from_nanos(nanos: i64) -> SystemTime {
    let distance = Duration::from_nanos(nanos.unsigned_abs());
    if nanos < 0 { SystemTime::UNIX_EPOCH - distance } else { SystemTime::UNIX_EPOCH + distance }
}

/// `None` outside the years 1678 to 2262.
pub(crate) fn to_nanos(time: SystemTime) -> Option<i64> {
    match time.duration_since(SystemTime::UNIX_EPOCH) {
        Ok(after) => i64::try_from(after.as_nanos()).ok(),
        Err(before) => i64::try_from(before.duration().as_nanos()).ok().map(|nanos| -nanos),
    }
}

//! The choices that a mount is made with.

use std::net::SocketAddr;
use std::path::PathBuf;

use flashweave_metrics::TokenFile;

/// How to mount.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// What the table of mounts shows as the source: the cluster file.
    pub source: PathBuf,
    /// About how much metadata to cache.
    pub cache_bytes: usize,
    /// What differs from a writable mount for its owner alone, without devices and set-user-ID.
    pub flags: Vec<Flag>,
    /// Where Prometheus scrapes it.
    pub metrics: Option<SocketAddr>,
    /// What a scrape must show.
    pub metrics_token: TokenFile,
    /// The release that its metrics name.
    pub version: &'static str,
}

/// A mount option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flag {
    /// Nothing can be changed.
    ReadOnly,
    /// Other users get in, as far as the files' modes let them. Root's mounts always have this.
    AllowOther,
    /// Device files work.
    Dev,
    /// Set-user-ID and set-group-ID work.
    Suid,
    /// Nothing can be executed.
    NoExec,
    /// Every write is followed by a sync.
    Sync,
    /// Closing and renaming a new file wait for no commit.
    WriteBehind,
}

impl Options {
    /// The usual size of the metadata cache.
    pub const DEFAULT_CACHE_BYTES: usize = 256 << 20;

    /// The defaults, for the cluster of this cluster file.
    pub fn new(source: PathBuf) -> Self {
        Self {
            source,
            cache_bytes: Self::DEFAULT_CACHE_BYTES,
            flags: Vec::new(),
            metrics: None,
            metrics_token: TokenFile::default(),
            version: env!("CARGO_PKG_VERSION"),
        }
    }
}

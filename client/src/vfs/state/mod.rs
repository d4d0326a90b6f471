//! What a mount remembers. Each part owns its state, and uses only those above it in this list.
//!
//! | Part | Owns |
//! |---|---|
//! | `Overlay` | the effects of the changes that are shown and not yet committed |
//! | [`Cache`] | inodes, names and extents |
//! | [`Numbers`] | the 64-bit numbers of inodes in snapshots |
//! | `Announcer` | the [`Observer`], which keeps the kernel's cache |
//! | `Leases` | for each shard, the cache lease and the position in its invalidations |
//! | [`OpenInodes`] | the files that are open, each an [`OpenInode`] with its `LockHolders` |
//! | [`Delegations`] | the directories that are delegated to the mount |
//! | [`EarlyChanges`] | the changes that were shown early, and then lost |
//! | [`Coherence`] | the tasks that keep all of these in step with the shards |

mod cache;
mod coherence;
mod delegation;
mod early;
mod leases;
mod lock_holders;
mod numbers;
mod observer;
mod open;
mod overlay;

pub(super) use self::cache::Cache;
pub(super) use self::coherence::{Coherence, stale_if_missing};
pub(super) use self::delegation::Delegations;
pub(super) use self::early::{EarlyChanges, ONE_FILE};
pub use self::lock_holders::LockOwner;
pub(super) use self::numbers::Numbers;
pub use self::observer::{Change, Observer};
pub(super) use self::open::{OpenInode, OpenInodes};

//! The polled, single-threaded runtime under every Flashweave process.
//!
//! Code above this crate reaches time, randomness, sockets and drives only through a [`Handle`] and
//! the [`Socket`] and [`Disk`] traits. [`Reactor`] supplies them from Linux, on io_uring or epoll.
//! The simulator supplies its own [`Platform`] to a [`Scheduler`], and so runs the shipped code.
//!
//! Its `unsafe` code is in `buffer`, `fork`, `heirs`, `memory`, `os::child`, `os::nvme`, `os::splice`,
//! `os::uring`, `region` and `remote`.

mod buffer;
mod disk;
mod fork;
mod handle;
mod heirs;
mod lobby;
mod mailbox;
mod memory;
mod net;
mod os;
mod region;
mod remote;
mod timer;
mod turnstile;

pub use async_executor::Task;
pub use buffer::{Buffer, Pool, PrivatePool};
pub use disk::{Completion, Completions, Disk, DiskOp, DiskRequest};
pub use fork::{PerProcess, Process, Withheld};
pub use handle::{BusyTime, Handle, Platform, Scheduler};
pub use heirs::{Bequest, Heirs};
pub use lobby::{Lobby, Seat};
pub use mailbox::Mailbox;
pub use memory::MemoryDisk;
pub use net::{Listener, Parcel, Socket};
pub use os::{
    Kernel, Poller, Reactor, Spin, Watched, identify_nvme_controller, is_nvme_write_cache_on,
    outwait_predecessor, read_nvme_log, spawn_tied,
};
pub use region::Region;
pub use remote::Remote;
pub use timer::Sleep;
pub use turnstile::Turnstile;

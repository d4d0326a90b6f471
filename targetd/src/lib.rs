//! The storage node: an NVMe over Fabrics target that cuts thin namespaces from its drives.
//!
//! It knows nothing of files. A [`Manager`] answers `fsd` for an [`Engine`], and [`run`] starts the
//! engine that a [`Config`] names: `spdk`, which drives an `nvmf_tgt`, or [`Native`], which is the
//! rest of this crate.
//!
//! In the native engine, a [`Drive`] is labelled storage with a thin map. The [`Target`] holds what
//! all reactors share: subsystems, allow-lists, leases and controllers. A [`Lane`] is one reactor's
//! part, on which `tcp` and `rdma` move capsules and data, `commands` orders them, `scheduler` says
//! when each tenant's may start, `queue` runs them, and `meter` counts them for `metrics`.
#![forbid(unsafe_code)]

mod access;
mod backing;
mod caps;
mod commands;
mod config;
mod connections;
mod controller;
mod drive;
mod engine;
mod error;
mod host_disk;
mod lane;
mod leases;
mod manage;
mod meter;
mod metrics;
mod native;
mod newcomers;
mod queue;
mod rdma;
mod reservation;
mod scheduler;
mod smart;
mod spdk;
mod startup;
mod target;
mod tcp;
mod threads;
mod watchdog;

use flashweave_daemon::Supervisor;

use flashweave_keys::Key;

pub use access::{Amendment, Writers};
pub use config::{Config, DriveConfig, DriveKind, EngineName, SpdkConfig};
pub use drive::Drive;
pub use engine::{Engine, Scope};
pub use error::{DriveError, Error};
pub use lane::Lane;
pub use leases::LeaseList;
pub use manage::Manager;
pub use native::Native;
pub use scheduler::Capacity;
pub use smart::Smart;
pub use target::Target;
pub use tcp::serve_tcp;

/// Runs a target, until it is asked to stop. Every answer that it gives is already safe against the
/// process being killed. A stop also makes the writes durable that no host has yet flushed.
pub fn run(config: &Config, key: &Key, supervisor: &Supervisor) -> Result<(), Error> {
    match config.engine {
        EngineName::Native => threads::run(config, key, supervisor),
        EngineName::Spdk => spdk::run(config, key, supervisor),
    }
}

/// Locks a mutex. A panic ends the process, so none is ever seen poisoned.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// A subsystem's serial number, which is the same at every port and after every restart.
fn serial_number(subsystem_nqn: &str) -> String {
    format!("{:016X}", crc_fast::crc64_nvme(subsystem_nqn.as_bytes()))
}

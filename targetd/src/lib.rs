//! The storage node: an NVMe over Fabrics target that cuts thin namespaces from its drives.
//!
//! It knows nothing of files. A [`Drive`] is labelled storage with a thin map. The [`Target`] holds
//! what all reactors share: subsystems, allow-lists and controllers. A [`Lane`] is one reactor's
//! part, on which `tcp` moves PDUs and `queue` runs commands, for any transport. [`manage()`] is the
//! interface to `fsd`, and [`run`] puts all of that on threads, from a [`Config`].
#![forbid(unsafe_code)]

mod backing;
mod config;
mod controller;
mod daemon;
mod drive;
mod error;
mod lane;
mod manage;
mod queue;
mod target;
mod tcp;

pub use config::{Config, DriveConfig, DriveKind};
pub use daemon::run;
pub use drive::Drive;
pub use error::{DriveError, Error};
pub use lane::Lane;
pub use manage::manage;
pub use target::Target;
pub use tcp::serve_tcp;

/// Locks a mutex. A panic ends the process, so none is ever seen poisoned.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

//! The wire formats of NVMe over Fabrics, without any I/O.
//!
//! [`Command`] and [`Completion`] are the queue entries, [`tcp`] and [`rdma`] have what carries them,
//! and the other modules have the data that they move. Each struct names the structure that it lays
//! out, by its title in the NVM Express Base, NVM Command Set or transport specification.
#![forbid(unsafe_code)]

pub mod auth;
mod command;
pub mod fabrics;
pub mod identify;
pub mod log;
mod portal;
pub mod rdma;
pub mod reservation;
mod sgl;
mod status;
pub mod tcp;

pub use command::{Command, Completion, DatasetRange, admin, feature, io};
pub use portal::{Portal, Transport};
pub use sgl::{KeyedSgl, Sgl};
pub use status::Status;

/// Declares a struct that is sent as it lies in memory, and checks its size against the specification.
macro_rules! wire_struct {
    ($(#[$meta:meta])* pub struct $name:ident: $size:literal { $($fields:tt)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, zerocopy::FromBytes, zerocopy::IntoBytes)]
        #[derive(zerocopy::Immutable, zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(C)]
        pub struct $name { $($fields)* }

        impl Default for $name {
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }

        const _: () = assert!(size_of::<$name>() == $size);
    };
}
pub(crate) use wire_struct;

/// A fixed-width field that holds `text`, cut to fit and filled up with `fill`.
///
/// ASCII fields are filled with spaces, and NQNs with zeros.
pub fn padded<const N: usize>(text: &str, fill: u8) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(fill))
}

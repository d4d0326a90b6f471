//! The wire formats of NVMe over Fabrics, without any I/O.
//!
//! [`Command`] and [`Completion`] are the queue entries, [`tcp`] has the PDUs that carry them, and
//! [`identify`] and [`fabrics`] have the data that they move. Each struct names the structure that
//! it lays out, by its title in the NVM Express Base, NVM Command Set or TCP Transport specification.
#![forbid(unsafe_code)]

mod command;
pub mod fabrics;
pub mod identify;
mod status;
pub mod tcp;

pub use command::{Command, Completion, DatasetRange, Sgl, admin, feature, io, log_page};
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

//! The client for C. `include/flashweave.h` is generated from the items here, with their comments.
//!
//! All of it is `unsafe`, on one promise of the caller's: a pointer is null or valid. Null is refused.
#![allow(unsafe_code, clippy::missing_safety_doc)]

mod file;
mod outcome;
mod paths;

pub use file::*;
pub use outcome::flashweave_last_error;
pub use paths::*;

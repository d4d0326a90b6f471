//! The file commands, apart from `cp`. Each goes on after an argument that fails.

mod change;
mod show;

pub(crate) use self::change::{Mkdir, Mv, Rm};
pub(crate) use self::show::{Cat, Du, Ls, Stat};

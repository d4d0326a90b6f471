//! What both a shard and its clients work out from an inode.

use crate::{FileKind, Inode};

const SET_UID: u32 = 0o4000;
const SET_GID: u32 = 0o2000;
const GROUP_EXECUTE: u32 = 0o010;

impl Inode {
    /// Its mode after a write or a change of owner. Without execute, set-group-ID is no privilege.
    pub fn unprivileged_mode(&self) -> u32 {
        self.mode & !(SET_UID | if self.mode & GROUP_EXECUTE == 0 { 0 } else { SET_GID })
    }

    /// Whether it is a file that runs as its owner or its group.
    pub fn is_privileged(&self) -> bool {
        self.kind() != FileKind::Directory && self.mode != self.unprivileged_mode()
    }

    /// Whether a file had the same bytes in both of these states.
    pub fn has_contents_of(&self, other: &Self) -> bool {
        self.data_version.is_some() && self.data_version == other.data_version || self == other
    }

    /// Takes on the group of a set-group-ID directory that it is created in.
    pub fn inherit_group(&mut self, directory: &Self) {
        if directory.mode & SET_GID != 0 {
            self.gid = directory.gid;
            self.mode |= if self.kind == directory.kind { SET_GID } else { 0 };
        }
    }

    /// Notes that its extents cover more or fewer bytes.
    pub fn account(&mut self, added: u64, freed: u64) {
        self.extent_bytes = self.extent_bytes.map(|bytes| bytes + added - freed);
    }

    /// Writes to the bytes that it holds itself.
    pub fn put_inline(&mut self, offset: usize, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.inline.resize(self.inline.len().max(offset + bytes.len()), 0);
            self.inline[offset..][..bytes.len()].copy_from_slice(bytes);
        }
    }
}

//! Extended attributes, among them those that show a file's layout.

use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use flashweave_client::Mounted;
use flashweave_client::admin::LayoutChange;
use flashweave_client::vfs::XattrMode;
use flashweave_config::Size;

use super::Server;

use crate::errno::{Errno, Result};

/// The prefix of the layout's attributes. They are not listed, so that `cp -a` and `rsync -X` leave a
/// destination's layout alone.
const LAYOUT: &[u8] = b"user.flashweave.";

/// The error for reading an attribute that no file can have. The kernel asks for a file's capabilities
/// before each change of its owner, so its own thread answers that.
pub(crate) fn absent_xattr(name: &OsStr) -> Option<Errno> {
    let errno = if name == "security.capability" { Errno::ENODATA } else { Errno::EOPNOTSUPP };
    is_refused(name).then_some(errno)
}

impl Server {
    pub(crate) async fn xattr(&self, inode: u64, name: &OsStr) -> Result<Vec<u8>> {
        if name == Mounted::FILESETS_LEFT_OUT {
            let names = self.vfs.filesets_left_out(inode).await?.join(OsStr::new("/"));
            return Some(names.into_vec()).filter(|it| !it.is_empty()).ok_or(Errno::ENODATA);
        }
        let Some(field) = name.as_bytes().strip_prefix(LAYOUT) else {
            let value = self.unless_destroyed(inode, self.vfs.xattr(inode, name).await)?;
            return value.ok_or(Errno::ENODATA);
        };
        let layout = self.vfs.attributes(inode).await?.layout;
        let text = match field {
            b"stripe_count" => layout.stripe_count.to_string(),
            b"chunk_size" => layout.chunk_size.to_string(),
            b"copies" => layout.copies.to_string(),
            b"pool" => layout.pool,
            _ => return Err(Errno::ENODATA),
        };
        Ok(text.into_bytes())
    }

    /// The attributes' names, each ended by a zero byte. Only root is shown the `trusted.` ones.
    pub(crate) async fn xattr_names(&self, inode: u64, is_root: bool) -> Result<Vec<u8>> {
        let names = self.unless_destroyed(inode, self.vfs.xattr_names(inode).await)?;
        let names = names.into_iter().flatten().map(OsStringExt::into_vec);
        let names = names.filter(|name| !name.starts_with(LAYOUT));
        let shown = names.filter(|name| is_root || !name.starts_with(b"trusted."));
        Ok(shown.flat_map(|name| name.into_iter().chain([0])).collect())
    }

    pub(crate) async fn set_xattr(
        &self,
        inode: u64,
        name: &OsStr,
        value: Option<Vec<u8>>,
        flags: i32,
    ) -> Result<()> {
        if is_refused(name) {
            return Err(if value.is_some() { Errno::EOPNOTSUPP } else { Errno::ENODATA });
        }
        if let Some(field) = name.as_bytes().strip_prefix(LAYOUT) {
            let Some(change) = value.and_then(|value| layout_change(field, &value)) else {
                tracing::warn!(
                    "cannot set {name:?}: a layout has stripe_count, copies, pool, and chunk_size such as 2MiB"
                );
                return Err(Errno::EINVAL);
            };
            return Ok(self.vfs.set_layout(inode, change).await?);
        }
        let mode = match flags {
            libc::XATTR_CREATE => XattrMode::Create,
            libc::XATTR_REPLACE => XattrMode::Replace,
            _ => XattrMode::Any,
        };
        Ok(self.vfs.set_xattr(inode, name, value, mode).await?)
    }
}

/// Whether an attribute cannot be stored. The mount would not enforce an access control list, and
/// would have to remove a capability at every write.
fn is_refused(name: &OsStr) -> bool {
    let known = ["user.", "trusted.", "security."];
    name == "security.capability"
        || !known.iter().any(|it| name.as_bytes().starts_with(it.as_bytes()))
}

fn layout_change(field: &[u8], value: &[u8]) -> Option<LayoutChange> {
    let text = str::from_utf8(value).ok()?.trim_end_matches('\0').trim();
    let mut change = LayoutChange::default();
    match field {
        b"stripe_count" => change.stripe_count = Some(text.parse().ok()?),
        b"chunk_size" => change.chunk_size = Some(text.parse::<Size>().ok()?.0),
        b"copies" => change.copies = Some(text.parse().ok()?),
        b"pool" => change.pool = Some(text.to_owned()),
        _ => return None,
    }
    Some(change)
}

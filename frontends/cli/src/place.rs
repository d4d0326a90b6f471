//! Paths on the command line: `fw:/path` is in the cluster, and anything else is local.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use clap::builder::{OsStringValueParser, TypedValueParser};

const PREFIX: &[u8] = b"fw:";

#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub(crate) in_cluster: bool,
    pub(crate) path: PathBuf,
}

impl From<OsString> for Place {
    fn from(text: OsString) -> Self {
        match text.as_bytes().strip_prefix(PREFIX) {
            Some(rest) => {
                let slashes = rest.iter().take_while(|&&byte| byte == b'/').count();
                Self {
                    in_cluster: true,
                    path: OsStr::from_bytes(&[b"/", &rest[slashes..]].concat()).into(),
                }
            }
            None => Self { in_cluster: false, path: text.into() },
        }
    }
}

/// Parses an argument that must be in the cluster.
pub(crate) fn cluster_path() -> impl TypedValueParser<Value = PathBuf> {
    OsStringValueParser::new().try_map(|text| match Place::from(text) {
        Place { in_cluster: true, path } => Ok(path),
        Place { .. } => Err("a path in the cluster is written fw:/path"),
    })
}

/// A path in the cluster, as it is typed.
pub(crate) fn in_cluster(path: &Path) -> String {
    format!("fw:{}", path.display())
}

/// Where `source` goes inside `directory`. A source that ends in `.` stands for its contents.
pub(crate) fn inside(directory: &Path, source: &Path) -> PathBuf {
    match source.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').find(|name| !name.is_empty()) {
        None | Some(b"." | b"..") => directory.to_owned(),
        Some(name) => directory.join(OsStr::from_bytes(name)),
    }
}

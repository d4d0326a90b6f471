//! Files that hold secrets. Each is its owner's alone from the start, and appears whole or not at all.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

/// A file that is yet to be written. It is begun before its secret is made, so that a wrong path
/// leaves no key behind that nobody has.
pub(crate) struct Draft {
    file: NamedTempFile,
    path: PathBuf,
    replaces: bool,
}

impl Draft {
    /// For a file that must not exist, since it might hold the only copy of another key.
    pub(crate) fn new(path: &Path) -> Result<Self> {
        ensure!(
            path.symlink_metadata().is_err(),
            "{} exists, and may hold a key; delete it, or choose another name",
            path.display()
        );
        Self::begin(path, false)
    }

    /// For a file that is replaced if it exists. It keeps its owner and group, and a group that could read it still can.
    pub(crate) fn replacing(path: &Path) -> Result<Self> {
        let draft = Self::begin(&path.canonicalize().unwrap_or(path.to_owned()), true)?;
        if let Ok(old) = path.metadata() {
            fchown(&draft.file, Some(old.uid()), Some(old.gid()))
                .with_context(|| format!("cannot keep the owner of {}", path.display()))?;
            let mode = if old.mode() & 0o044 == 0o040 { 0o640 } else { 0o600 };
            draft
                .file
                .as_file()
                .set_permissions(std::os::unix::fs::PermissionsExt::from_mode(mode))?;
        }
        Ok(draft)
    }

    pub(crate) fn finish(mut self, text: &str) -> Result<()> {
        let path = &self.path;
        let write = || -> Result<()> {
            self.file.write_all(text.as_bytes())?;
            self.file.as_file().sync_all()?;
            if self.replaces { self.file.persist(path) } else { self.file.persist_noclobber(path) }
                .map_err(|it| it.error)?;
            Ok(File::open(folder_of(path))?.sync_all()?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    fn begin(path: &Path, replaces: bool) -> Result<Self> {
        let file =
            fs::metadata(folder_of(path)).and_then(|_| NamedTempFile::new_in(folder_of(path)));
        Ok(Self {
            file: file.with_context(|| format!("cannot write {}", path.display()))?,
            path: path.to_owned(),
            replaces,
        })
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

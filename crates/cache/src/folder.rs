//! A cache's files, and who may open them.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::ops::Deref;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use flashweave_reactor::Withheld;
use rustix::fs::{FallocateFlags, Mode, OFlags, fallocate};
use rustix::io::Errno;

use crate::Error;

const INDEX: &str = "flashweave.index";
const SLAB_PREFIX: &str = "flashweave.slab.";
/// A folder with set-group-ID, in which its group may write, is that group's to share.
const SHARED: u32 = 0o2020;
const OTHERS: u32 = 0o007;
const OTHERS_WRITE: u32 = 0o002;

#[derive(Clone, Debug)]
pub(crate) struct Folder(pub(crate) PathBuf);

/// A forked child would keep an evicted slab on the disk, or a dead parent's lock.
pub(crate) struct Opened {
    _withheld: Withheld,
    file: File,
}

impl Deref for Opened {
    type Target = File;

    fn deref(&self) -> &File {
        &self.file
    }
}

impl Folder {
    /// `None` if there is none.
    pub(crate) fn index(&self) -> Result<Option<Opened>, Error> {
        match open(&self.0.join(INDEX), OFlags::RDWR) {
            Ok(file) if file.metadata()?.mode() & OTHERS != 0 => Err(Error::Public),
            Ok(file) => self.check_closed().map(|_| Some(file)),
            Err(Errno::NOENT) => Ok(None),
            Err(errno) => Err(Error::Io(errno.into())),
        }
    }

    /// Makes the folder and an empty index, as far as they are missing.
    pub(crate) fn make_index(&self) -> Result<Opened, Error> {
        self.0.parent().map(fs::create_dir_all).transpose()?;
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        match self.create(&self.0.join(INDEX)) {
            Err(Error::Io(error)) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.index()?.ok_or(Error::Io(error))
            }
            created => created,
        }
    }

    /// It goes round the page cache where it can: the readers' memory has better uses.
    pub(crate) fn slab(&self, number: usize, access: OFlags) -> io::Result<Opened> {
        let path = self.slab_path(number);
        match open(&path, access | OFlags::DIRECT) {
            Err(Errno::INVAL) => Ok(open(&path, access)?),
            opened => Ok(opened?),
        }
    }

    /// A new file, so that whoever still has the old one open disturbs nobody.
    pub(crate) fn renew_slab(&self, number: usize, bytes: u64) -> Result<(), Error> {
        let path = self.slab_path(number);
        remove(&path)?;
        match fallocate(&*self.create(&path)?, FallocateFlags::empty(), 0, bytes) {
            Ok(()) | Err(Errno::OPNOTSUPP) => Ok(()),
            Err(errno) => Err(remove(&path).err().unwrap_or(errno.into()).into()),
        }
    }

    pub(crate) fn remove_slabs_from(&self, first: usize) -> io::Result<()> {
        for entry in fs::read_dir(&self.0)? {
            let name = entry?.file_name();
            let number = name.to_str().and_then(|it| it.strip_prefix(SLAB_PREFIX)?.parse().ok());
            if number.is_some_and(|number: usize| number >= first) {
                remove(&self.0.join(name))?;
            }
        }
        Ok(())
    }

    fn slab_path(&self, number: usize) -> PathBuf {
        self.0.join(format!("{SLAB_PREFIX}{number}"))
    }

    /// Anybody could have put files into a folder that all may write in.
    fn check_closed(&self) -> Result<fs::Metadata, Error> {
        Some(fs::metadata(&self.0)?).filter(|it| it.mode() & OTHERS_WRITE == 0).ok_or(Error::Public)
    }

    /// What root makes belongs to the folder's owner, so that root's mount and that user's jobs share it.
    fn create(&self, path: &Path) -> Result<Opened, Error> {
        let folder = self.check_closed()?;
        let file =
            open(path, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL).map_err(io::Error::from)?;
        if folder.mode() & SHARED == SHARED {
            file.set_permissions(Permissions::from_mode(0o660))?;
        }
        if rustix::process::geteuid().is_root() && folder.uid() != 0 {
            // A container's root may not give files away, and can still use them itself.
            drop(fchown(&*file, Some(folder.uid()), Some(folder.gid())));
        }
        Ok(file)
    }
}

fn open(path: &Path, flags: OFlags) -> Result<Opened, Errno> {
    let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    rustix::io::retry_on_intr(|| rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR))
        .map(|fd| Opened { _withheld: Withheld::new(&fd), file: fd.into() })
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

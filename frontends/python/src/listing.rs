//! A listing in a sealed memory file, which every process that has it maps.
#![allow(unsafe_code)]

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use flashweave_client::Located;
use memmap2::Mmap;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};

use crate::client::Client;
use crate::error::Failure;
use crate::memory::View;
use crate::wait::blocking;

const SEALS: SealFlags = SealFlags::WRITE.union(SealFlags::SHRINK).union(SealFlags::GROW);

#[pyclass(frozen, module = "flashweave._native")]
pub(crate) struct Listing {
    listing: flashweave_client::Listing<Mmap>,
    file: File,
}

impl Listing {
    fn seal(file: File) -> Result<Self, Failure> {
        if !fcntl_get_seals(&file).map_err(io::Error::from)?.contains(SEALS) {
            fcntl_add_seals(&file, SEALS).map_err(io::Error::from)?;
        }
        // SAFETY: nobody can change a sealed file.
        let listing = flashweave_client::Listing::new(unsafe { Mmap::map(&file) }?);
        Ok(Self {
            listing: listing.map_err(|error| PyValueError::new_err(error.to_string()))?,
            file,
        })
    }

    pub(crate) fn get(&self, number: usize) -> Result<Located, Failure> {
        Ok(self.listing.get(number)?)
    }
}

#[pymethods]
impl Listing {
    /// With `suffixes`, only the names that end in one of them, in either case.
    #[staticmethod]
    fn build(
        py: Python<'_>,
        client: &Client,
        root: PathBuf,
        suffixes: Option<Vec<OsString>>,
    ) -> PyResult<Self> {
        let ends_in = |name: &[u8], suffix: &[u8]| {
            name.len()
                .checked_sub(suffix.len())
                .is_some_and(|at| name[at..].eq_ignore_ascii_case(suffix))
        };
        let wanted = |name: &OsStr| {
            suffixes
                .as_ref()
                .is_none_or(|all| all.iter().any(|it| ends_in(name.as_bytes(), it.as_bytes())))
        };
        blocking(py, || {
            let file = memory_file()?;
            client.inner().write_listing(root, wanted, &file)?;
            Self::seal(file)
        })
    }

    #[staticmethod]
    fn from_parts(parts: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut file = memory_file()?;
        for part in parts.try_iter()? {
            file.write_all(View::of(&part?)?.bytes())?;
        }
        blocking(parts.py(), || Self::seal(file))
    }

    /// It takes the descriptor over.
    #[staticmethod]
    fn from_fd(py: Python<'_>, fd: RawFd) -> PyResult<Self> {
        // SAFETY: the package passes one that it owns, and does not use it again.
        let file = unsafe { File::from_raw_fd(fd) };
        blocking(py, || Self::seal(file))
    }

    fn fileno(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    fn root(&self) -> &OsStr {
        self.listing.root().as_os_str()
    }

    fn __len__(&self) -> usize {
        self.listing.len()
    }

    fn path_and_size(&self, number: usize) -> PyResult<(OsString, u64)> {
        let located = self.get(number)?;
        Ok((located.path().into(), located.size()))
    }

    fn directories(&self) -> PyResult<Vec<(OsString, usize, usize)>> {
        let all = self.listing.directories().map(|directory| {
            directory
                .map(|it| (it.path.into(), it.files.start, it.files.end))
                .map_err(Failure::from)
        });
        Ok(all.collect::<Result<_, _>>()?)
    }
}

fn memory_file() -> io::Result<File> {
    Ok(memfd_create("flashweave-listing", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?.into())
}

//! Many reads, or many writes, in one call.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::path::PathBuf;

use flashweave_client::gpu::{GpuBuffer, GpuPath, GpuRead};
use flashweave_client::{Contents, Located, NewFile, ReadRequest, Source};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::client::Client;
use crate::error::Failure;
use crate::file::{File, Shared};
use crate::listing::Listing;
use crate::memory::{NewBytes, View, WritableView, check_disjoint, prefer_huge_pages};
use crate::wait::blocking;

/// For each file, its `bytes` or its exception.
type Outcomes<'py> = Vec<Bound<'py, PyAny>>;

#[pyfunction]
pub(crate) fn read_many<'py>(
    py: Python<'py>,
    client: &Client,
    paths: Vec<PathBuf>,
) -> PyResult<Outcomes<'py>> {
    let located = blocking(py, || Ok(client.inner().locate(&paths)))?;
    read_whole(py, client, located.into_iter().map(|it| Ok(it?)))
}

#[pyfunction]
pub(crate) fn read_listed<'py>(
    py: Python<'py>,
    client: &Client,
    listing: &Listing,
    numbers: Vec<usize>,
) -> PyResult<Outcomes<'py>> {
    read_whole(py, client, numbers.into_iter().map(|number| listing.get(number)))
}

fn read_whole<'py>(
    py: Python<'py>,
    client: &Client,
    files: impl Iterator<Item = Result<Located, Failure>>,
) -> PyResult<Outcomes<'py>> {
    let with_room = |located: Located| Ok((NewBytes::new(py, located.size())?, located));
    let mut files: Vec<PyResult<_>> = files.map(|file| with_room(file?)).collect();
    let mut reads: Vec<_> =
        files.iter_mut().flatten().map(|(bytes, file)| (&*file, bytes.bytes_mut())).collect();
    let mut outcomes = blocking(py, || Ok(client.inner().read_located(&mut reads)))?.into_iter();
    let mut finish = |(bytes, located): (NewBytes<'py>, Located)| {
        Ok(match outcomes.next().expect("each read has an outcome").map_err(Failure::from)? {
            Contents::InBuffer => bytes.finish(located.size() as usize),
            Contents::Resized(data) => PyBytes::new(py, &data).into_any(),
        })
    };
    let as_value = |error: PyErr| error.into_value(py).into_bound(py).into_any();
    Ok(files.into_iter().map(|file| file.and_then(&mut finish).unwrap_or_else(as_value)).collect())
}

/// Gives each read's count of bytes.
#[pyfunction]
pub(crate) fn read_ranges<'py>(
    py: Python<'py>,
    client: &Client,
    reads: Vec<(Bound<'py, File>, u64, Bound<'py, PyAny>)>,
) -> PyResult<Vec<usize>> {
    let mut views =
        reads.iter().map(|(.., to)| WritableView::of(to)).collect::<PyResult<Vec<_>>>()?;
    check_disjoint(views.iter().map(WritableView::addresses))?;
    let reads = reads
        .iter()
        .zip(&mut views)
        .map(|((file, offset, _), to)| (file.get(), *offset, to.bytes_mut()));
    let reads: Vec<_> = reads.collect();
    blocking(py, || {
        let files = Files::share(reads.iter().map(|&(file, ..)| file))?;
        let requests = reads.into_iter().map(|(file, offset, buffer)| {
            prefer_huge_pages(buffer);
            Ok(ReadRequest { source: Source::File(files.get(file)?), offset, buffer })
        });
        let mut requests = requests.collect::<Result<Vec<_>, Failure>>()?;
        Ok(client.inner().read_batch(&mut requests).into_iter().collect::<Result<_, _>>()?)
    })
}

/// Each read has the address and the size of GPU memory, which the caller keeps allocated.
#[pyfunction]
pub(crate) fn read_to_gpu(
    py: Python<'_>,
    client: &Client,
    reads: Vec<(Bound<'_, File>, u64, u64, usize)>,
    strict: bool,
) -> PyResult<(u64, u64, Option<&'static str>, Option<String>)> {
    check_disjoint(
        reads.iter().map(|&(.., address, len)| address..address.saturating_add(len as u64)),
    )?;
    let reads: Vec<_> = reads
        .iter()
        .map(|(file, offset, address, len)| (file.get(), *offset, *address, *len))
        .collect();
    blocking(py, || {
        let files = Files::share(reads.iter().map(|&(file, ..)| file))?;
        let reads = reads.into_iter().map(|(file, offset, address, len)| {
            // SAFETY: the package holds the array that has this memory until the call returns.
            let buffer = unsafe { GpuBuffer::from_raw(address, len) };
            Ok(GpuRead { file: files.get(file)?, offset, buffer })
        });
        let reads = reads.collect::<Result<Vec<_>, Failure>>()?;
        let report = client
            .inner()
            .read_to_gpu(&reads, if strict { GpuPath::Direct } else { GpuPath::Auto })?;
        Ok((report.direct_bytes, report.staged_bytes, report.registration, report.fallback))
    })
}

/// Gives the exception, if there is one, of each file.
#[pyfunction]
pub(crate) fn write_many(
    py: Python<'_>,
    client: &Client,
    files: Vec<(PathBuf, Bound<'_, PyAny>)>,
) -> PyResult<Vec<Option<PyErr>>> {
    let views = files.iter().map(|(_, data)| View::of(data)).collect::<PyResult<Vec<_>>>()?;
    let files: Vec<_> = files
        .iter()
        .zip(&views)
        .map(|((path, _), view)| NewFile::new(path, view.bytes()))
        .collect();
    let outcomes = blocking(py, || Ok(client.inner().write_many(&files)))?;
    Ok(outcomes.into_iter().map(|outcome| Some(Failure::from(outcome.err()?).into())).collect())
}

/// The files of a batch, by address. Each is locked once, and all batches lock in the same order.
struct Files<'a>(BTreeMap<*const File, Shared<'a>>);

impl<'a> Files<'a> {
    fn share(files: impl Iterator<Item = &'a File>) -> Result<Self, Failure> {
        let distinct: BTreeMap<_, _> = files.map(|file| (std::ptr::from_ref(file), file)).collect();
        let shared = distinct.into_iter().map(|(address, file)| Ok((address, file.share()?)));
        shared.collect::<Result<_, _>>().map(Self)
    }

    fn get(&self, file: &File) -> Result<&flashweave_client::File, Failure> {
        self.0[&std::ptr::from_ref(file)].file()
    }
}

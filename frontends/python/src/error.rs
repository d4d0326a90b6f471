//! Errors, as the exceptions that local files would raise.

use std::io;

use flashweave_client::{Error, ErrorKind};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

/// Whatever can go wrong without the GIL.
pub(crate) struct Failure(PyErr);

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let message = error.message();
        let advice = match error.kind() {
            ErrorKind::NotFound if !message.contains("deleted") && !message.contains('`') => {
                " in the cluster. Paths start at its root, and `flashweave ls` shows what is there"
            }
            ErrorKind::Unavailable | ErrorKind::Unreachable => {
                ". `flashweave status` shows what is down, and `flashweave up` restarts a local cluster"
            }
            _ => "",
        };
        // OSError picks its subclass by the number.
        let (errno, message) = (error.errno(), format!("{message}{advice}"));
        Self(match error.path() {
            Some(path) => PyOSError::new_err((errno, message, path.as_os_str().to_owned())),
            None => PyOSError::new_err((errno, message)),
        })
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        error.downcast::<Error>().map_or_else(|other| Self(other.into()), Self::from)
    }
}

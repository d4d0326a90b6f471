//! Waiting for the cluster, as a Python program expects it.

use std::cell::Cell;
use std::rc::Rc;

use pyo3::prelude::*;

use crate::error::Failure;

/// Runs `calls` without the GIL. Signals' handlers run meanwhile, and one that raises ends the calls.
pub(crate) fn blocking<T: Send>(
    py: Python<'_>,
    calls: impl FnOnce() -> Result<T, Failure> + Send,
) -> PyResult<T> {
    let (outcome, raised) = py.detach(|| {
        let raised = Rc::new(Cell::new(None));
        let slot = raised.clone();
        let should_stop = move || {
            let error = Python::try_attach(|py| py.check_signals().err()).flatten();
            error.map(|error| slot.set(Some(error))).is_some()
        };
        (flashweave_client::interruptible(should_stop, calls), raised.take())
    });
    if let Some(error) = raised {
        return Err(error);
    }
    crate::log::hand_over(py)?;
    Ok(outcome?)
}

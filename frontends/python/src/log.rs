//! The client's warnings, for Python's `logging`.
//!
//! The client's thread must never wait for the GIL, so it leaves them here for the next caller.

use std::io;
use std::sync::Mutex;

use pyo3::prelude::*;

const MAX_WAITING: usize = 100;
/// A fork can leave the lock taken for ever, so nobody waits long for it.
const ATTEMPTS: usize = 100;

static WAITING: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Sink;

impl io::Write for Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let attempt = |_| WAITING.try_lock().inspect_err(|_| std::thread::yield_now()).ok();
        if let Some(mut waiting) =
            (0..ATTEMPTS).find_map(attempt).filter(|it| it.len() < MAX_WAITING)
        {
            waiting.push(String::from_utf8_lossy(line).trim().to_owned());
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// All calls but the first do nothing.
pub(crate) fn start() {
    let logger =
        tracing_subscriber::fmt().with_writer(|| Sink).with_max_level(tracing::Level::WARN);
    if !tracing::dispatcher::has_been_set() {
        drop(logger.with_target(false).with_level(false).without_time().try_init());
    }
}

pub(crate) fn hand_over(py: Python<'_>) -> PyResult<()> {
    let lines = WAITING.try_lock().map(|mut waiting| std::mem::take(&mut *waiting));
    for line in lines.unwrap_or_default() {
        let logger = py.import("logging")?.call_method1("getLogger", ("flashweave",))?;
        logger.call_method1("warning", ("%s", line))?;
    }
    Ok(())
}

//! Starting right after a kill.

use std::time::{Duration, Instant};

const GRACE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(10);

/// Repeats an attempt to take a lock or a port, for a short while, as long as that `is_taken`.
///
/// A process that was killed keeps both until the kernel has ended its last I/O.
pub fn outwait_predecessor<T, E>(
    attempt: impl Fn() -> Result<T, E>,
    is_taken: impl Fn(&E) -> bool,
) -> Result<T, E> {
    let deadline = Instant::now() + GRACE;
    loop {
        match attempt() {
            Err(error) if is_taken(&error) && Instant::now() < deadline => {
                std::thread::sleep(PAUSE)
            }
            result => return result,
        }
    }
}

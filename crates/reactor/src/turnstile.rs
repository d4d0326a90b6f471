//! One attempt at a time.

use std::cell::RefCell;

use async_lock::Semaphore;

/// Lets tasks make an attempt one at a time, such as to connect if there is no connection yet.
///
/// When an attempt fails, those queued behind it get the same error. Otherwise the last of a
/// hundred tasks would sit through a hundred time-outs.
pub struct Turnstile<E> {
    /// Not a mutex, whose fairness depends on the real clock and would not replay.
    turn: Semaphore,
    failures: RefCell<(u64, Option<E>)>,
}

impl<E> Default for Turnstile<E> {
    fn default() -> Self {
        Self { turn: Semaphore::new(1), failures: RefCell::new((0, None)) }
    }
}

impl<E: Clone> Turnstile<E> {
    /// Waits for its turn, and makes the attempt unless another has failed meanwhile.
    pub async fn pass<T>(&self, attempt: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let seen = self.failures.borrow().0;
        let _turn = self.turn.acquire().await;
        if let (count, Some(error)) = &*self.failures.borrow()
            && *count != seen
        {
            return Err(error.clone());
        }
        attempt
            .await
            .inspect_err(|error| *self.failures.borrow_mut() = (seen + 1, Some(error.clone())))
    }
}

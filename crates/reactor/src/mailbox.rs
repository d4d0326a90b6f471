//! Jobs that one reactor's tasks give to another reactor.

use std::rc::Rc;

use async_channel::{Receiver, Sender};
use futures_channel::oneshot;

use crate::Handle;

/// How many jobs may wait to be started. Their reactor starts all of them whenever it looks, so a
/// sender waits for room only while that reactor's thread is held up.
const MAX_WAITING_JOBS: usize = 1024;

type Job<S> = Box<dyn FnOnce(&Handle, &Rc<S>) + Send>;

/// The way to a value of type `S` that lives on one reactor. Tasks of any reactor may use it.
///
/// Unlike a [`Remote`](crate::Remote), it never blocks a thread, so it also works where all reactors
/// are tasks of one thread, as in the simulation. Jobs start in the order they were given.
pub struct Mailbox<S> {
    jobs: Sender<Job<S>>,
    waiting: Receiver<Job<S>>,
}

impl<S> Default for Mailbox<S> {
    fn default() -> Self {
        let (jobs, waiting) = async_channel::bounded(MAX_WAITING_JOBS);
        Self { jobs, waiting }
    }
}

impl<S: 'static> Mailbox<S> {
    /// Starts the jobs on this reactor, until the mailbox is closed.
    pub async fn serve(&self, handle: &Handle, state: &Rc<S>) {
        while let Ok(job) = self.waiting.recv().await {
            job(handle, state);
        }
    }

    /// Starts `job` as a task over there, and does not wait for it to end. A mailbox that is closed
    /// drops it.
    pub async fn spawn(&self, job: impl AsyncFnOnce(Rc<S>) + Send + 'static) {
        let start: Job<S> = Box::new(|handle, state| handle.detach(job(state.clone())));
        drop(self.jobs.send(start).await);
    }

    /// Runs `job` over there to its end, even if the caller stops waiting. The result is `None` if
    /// that reactor has stopped, or the job has panicked.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl AsyncFnOnce(Rc<S>) -> T + Send + 'static,
    ) -> Option<T> {
        let (sender, output) = oneshot::channel();
        self.spawn(async move |state| drop(sender.send(job(state).await))).await;
        output.await.ok()
    }

    /// Takes no more jobs, and ends [`Mailbox::serve`].
    pub fn close(&self) {
        self.jobs.close();
    }
}

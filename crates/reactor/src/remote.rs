//! Calls into a reactor on another thread.
#![allow(unsafe_code)]

use std::pin::Pin;
use std::rc::Rc;
use std::sync::mpsc;
use std::{io, mem, thread};

use crate::{Reactor, Spin};

type Work<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;
type Start<'a, S> = Box<dyn FnOnce(Rc<S>) -> Work<'a> + Send + 'a>;

/// Fields drop in order, so the caller is released only after what it lent has been dropped.
struct Lent<T> {
    borrower: T,
    release: Option<mpsc::SyncSender<()>>,
}

/// A reactor on a thread of its own, which owns a value of type `S`. Dropping this stops it.
pub struct Remote<S> {
    jobs: async_channel::Sender<Lent<Start<'static, S>>>,
    thread: Option<thread::JoinHandle<()>>,
}

impl<S: 'static> Remote<S> {
    /// Starts the thread, and builds its value there.
    pub fn start(
        name: &str,
        spin: Spin,
        build: impl FnOnce(&Reactor) -> S + Send + 'static,
    ) -> io::Result<Self> {
        let (jobs, inbox) = async_channel::unbounded::<Lent<Start<'static, S>>>();
        let (report, started) = mpsc::sync_channel(1);
        let thread = thread::Builder::new().name(name.to_owned()).spawn(move || {
            let reactor = match Reactor::new(spin) {
                Ok(reactor) => reactor,
                Err(error) => return drop(report.send(Err(error))),
            };
            let (state, handle) = (Rc::new(build(&reactor)), reactor.handle().clone());
            drop(report.send(Ok(())));
            reactor.block_on(async move {
                while let Ok(job) = inbox.recv().await {
                    let Lent { release, borrower: start } = job;
                    let mut work = Lent { borrower: start(state.clone()), release };
                    handle.detach(async move {
                        work.borrower.as_mut().await;
                        drop(work);
                    });
                }
            });
        })?;
        started.recv().map_err(|_| io::Error::other("the reactor's thread died"))??;
        Ok(Self { jobs, thread: Some(thread) })
    }

    /// Runs `job` on the reactor and waits for it. The job may borrow from the caller.
    ///
    /// Returns `None` if the reactor's thread has panicked.
    pub fn run<'a, T: Send + 'a>(&self, job: impl AsyncFnOnce(&S) -> T + Send + 'a) -> Option<T> {
        let mut output = None;
        let slot = &mut output;
        let start: Start<'_, S> =
            Box::new(move |state| Box::pin(async move { *slot = Some(job(&state).await) }));
        // SAFETY: only the lifetime changes. `release` is dropped after the closure and the future
        // made from it, on every path, and nothing below returns or unwinds before then.
        let start = unsafe { mem::transmute::<Start<'_, S>, Start<'static, S>>(start) };
        let (release, released) = mpsc::sync_channel(0);
        drop(self.jobs.try_send(Lent { borrower: start, release: Some(release) }));
        let _disconnected = released.recv();
        output
    }

    /// Starts `job` on the reactor, and does not wait. Jobs start in the order they were given.
    pub fn spawn(&self, job: impl AsyncFnOnce(&S) + Send + 'static) {
        let start: Start<'static, S> = Box::new(|state| Box::pin(async move { job(&state).await }));
        drop(self.jobs.try_send(Lent { borrower: start, release: None }));
    }
}

impl<S> Drop for Remote<S> {
    fn drop(&mut self) {
        self.jobs.close();
        if let Some(thread) = self.thread.take() {
            drop(thread.join());
        }
    }
}

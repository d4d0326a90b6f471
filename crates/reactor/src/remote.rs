//! Calls into a reactor on another thread.
#![allow(unsafe_code)]

use std::pin::Pin;
use std::rc::Rc;
use std::sync::mpsc;
use std::time::Duration;
use std::{io, mem, thread};

use futures_lite::future;

use crate::{Reactor, Spin};

type Work<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;
type Start<'a, S> = Box<dyn FnOnce(Rc<S>) -> Work<'a> + Send + 'a>;

/// Fields drop in order, so the caller is released only after what it lent has been dropped.
struct Lent<T> {
    borrower: T,
    release: Option<mpsc::SyncSender<()>>,
}

/// The caller's end of a loan. However the caller leaves, it waits until the borrower is gone.
struct Lender {
    released: mpsc::Receiver<()>,
    /// Dropping it cancels the job.
    wanted: Option<async_channel::Sender<()>>,
}

impl Drop for Lender {
    fn drop(&mut self) {
        self.wanted.take();
        let _disconnected = self.released.recv();
    }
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
        self.run_while(job, || Some(Duration::MAX))
    }

    /// As [`Remote::run`], but `patience` tells how long to wait before it is asked again. If it says
    /// `None`, the job is dropped where it stands, after at least one poll, and gives `None` too.
    pub fn run_while<'a, T: Send + 'a>(
        &self,
        job: impl AsyncFnOnce(&S) -> T + Send + 'a,
        mut patience: impl FnMut() -> Option<Duration>,
    ) -> Option<T> {
        let mut output = None;
        let slot = &mut output;
        let (wanted, unwanted) = async_channel::bounded::<()>(1);
        let start: Start<'_, S> = Box::new(move |state| {
            Box::pin(async move {
                let work = async { Some(job(&state).await) };
                *slot = future::or(work, async { unwanted.recv().await.ok().and(None) }).await;
            })
        });
        // SAFETY: only the lifetime changes. `release` is dropped after the closure and the future
        // made from it, on every path, and `lender` waits for that before this returns or unwinds.
        let start = unsafe { mem::transmute::<Start<'_, S>, Start<'static, S>>(start) };
        let (release, released) = mpsc::sync_channel(0);
        let lender = Lender { released, wanted: Some(wanted) };
        drop(self.jobs.try_send(Lent { borrower: start, release: Some(release) }));
        while patience().is_some_and(|limit| {
            lender.released.recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Timeout)
        }) {}
        drop(lender);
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

//! What only a real process has: descriptors of any kind, and devices that are polled.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::{Rc, Weak};
use std::task::{Context, Poll};

use super::driver::Driver;
use super::token::Token;

/// A queue in memory that a device fills, such as an RDMA completion queue.
pub trait Poller {
    /// Wakes the tasks that have something to do. It is called on every turn of the reactor.
    fn poll(&self);

    /// The reactor is about to sleep, so from here on a watched descriptor must tell of new entries.
    fn arm(&self);
}

/// A reactor's way to the kernel.
#[derive(Clone)]
pub struct Kernel(pub(super) Rc<Driver>);

impl Kernel {
    /// Makes a descriptor non-blocking, and watches it for input.
    pub fn watch<F: AsFd>(&self, source: F) -> io::Result<Watched<F>> {
        rustix::io::ioctl_fionbio(&source, true)?;
        Ok(Watched { token: self.0.register(source.as_fd())?, source, driver: self.0.clone() })
    }

    /// Polls this for as long as it lives.
    pub fn add_poller(&self, poller: Weak<dyn Poller>) {
        self.0.add_poller(poller);
    }
}

/// A descriptor that one task reads.
pub struct Watched<F: AsFd> {
    source: F,
    driver: Rc<Driver>,
    token: Token,
}

impl<F: AsFd> Watched<F> {
    /// What is watched.
    pub fn source(&self) -> &F {
        &self.source
    }

    /// Makes a call that reads, unless it is known that it would block.
    pub fn poll_read<T>(
        &self,
        cx: &mut Context<'_>,
        mut call: impl FnMut(&F) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        self.driver.source(self.token).read.attempt(cx, || call(&self.source))
    }
}

impl<F: AsFd> Drop for Watched<F> {
    fn drop(&mut self) {
        let fd: BorrowedFd<'_> = self.source.as_fd();
        self.driver.deregister(fd, self.token);
    }
}

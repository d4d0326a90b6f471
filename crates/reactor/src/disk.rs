//! Drives, as a reactor sees them: requests go in, and completions come out of a queue.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::task::{Poll, Waker};

use crate::Buffer;

/// What to do to a drive. A request owns its buffer until it completes.
#[derive(Debug)]
pub enum DiskOp {
    /// Fill this part of the buffer from the drive.
    Read(Buffer, Range<usize>),
    /// Write this part of the buffer. It may sit in a volatile cache until a `Sync`.
    Write(Buffer, Range<usize>),
    /// Make this many bytes read as zeros, releasing their space where the drive can.
    Zero(u64),
    /// Make durable every write and zeroing that has completed.
    Sync,
}

/// One operation at one place on a drive.
#[derive(Debug)]
pub struct DiskRequest {
    /// Comes back in the [`Completion`].
    pub tag: u32,
    /// In bytes from the start of the drive.
    pub offset: u64,
    /// What to do there.
    pub op: DiskOp,
}

impl DiskRequest {
    /// Ends the request.
    pub fn complete(self, result: io::Result<()>) -> Completion {
        let buffer = match self.op {
            DiskOp::Read(buffer, _) | DiskOp::Write(buffer, _) => Some(buffer),
            DiskOp::Zero(_) | DiskOp::Sync => None,
        };
        Completion { tag: self.tag, result, buffer }
    }
}

/// How a request ended.
#[derive(Debug)]
pub struct Completion {
    /// The request's tag.
    pub tag: u32,
    /// A short transfer is an error.
    pub result: io::Result<()>,
    /// The request's buffer, if it had one.
    pub buffer: Option<Buffer>,
}

/// A queue of completions that belongs to one task. It is bounded by the requests that the task has
/// submitted, each of which completes once.
#[derive(Default)]
pub struct Completions {
    queue: RefCell<VecDeque<Completion>>,
    waker: Cell<Option<Waker>>,
}

impl Completions {
    /// Adds a completion, and wakes the owner if it is waiting.
    pub fn push(&self, completion: Completion) {
        self.queue.borrow_mut().push_back(completion);
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    /// The oldest completion.
    pub fn pop(&self) -> Option<Completion> {
        self.queue.borrow_mut().pop_front()
    }

    /// Frees the room that a burst of completions took.
    pub fn shrink(&self) {
        self.queue.borrow_mut().shrink_to_fit();
    }

    /// Wakes `waker` at the next push.
    pub fn wake_on_push(&self, waker: &Waker) {
        self.waker.set(Some(waker.clone()));
    }
}

/// One reactor's way to one drive.
pub trait Disk {
    /// Starts a request. Its completion goes to `done`, perhaps before this returns.
    fn submit(&self, request: DiskRequest, done: &Rc<Completions>);

    /// Whether it is a file, in which zeroing leaves holes.
    fn has_holes(&self) -> bool {
        false
    }
}

impl dyn Disk {
    /// Runs one operation to its end.
    pub async fn run(&self, offset: u64, op: DiskOp) -> io::Result<Option<Buffer>> {
        let done = Rc::new(Completions::default());
        self.submit(DiskRequest { tag: 0, offset, op }, &done);
        poll_fn(|cx| {
            done.wake_on_push(cx.waker());
            done.pop().map_or(Poll::Pending, |end| Poll::Ready(end.result.map(|()| end.buffer)))
        })
        .await
    }
}

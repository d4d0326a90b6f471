//! The host: a [`Controller`] is one association with one subsystem, over two queue pairs.

mod controller;
mod queue;

use std::cell::RefCell;
use std::rc::Rc;

use flashweave_reactor::{Handle, Pool};

pub use self::controller::{Controller, Namespace, Options};
pub use self::queue::{Data, QueuePair};

/// What the queue pairs of one reactor share.
#[derive(Clone)]
pub struct Host {
    handle: Handle,
    staging: Rc<RefCell<Pool>>,
}

impl Host {
    /// A host on this reactor.
    pub fn new(handle: &Handle) -> Self {
        Self { handle: handle.clone(), staging: Rc::new(RefCell::new(Pool::new(usize::MAX))) }
    }
}

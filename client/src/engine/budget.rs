//! A limit on memory.

use std::cell::Cell;
use std::rc::Rc;

use event_listener::{Event, EventListener};

pub(super) struct Budget {
    left: Cell<usize>,
    returned: Event,
}

/// A part of a budget, which goes back when this is dropped.
pub(super) struct Permit {
    budget: Rc<Budget>,
    bytes: usize,
}

impl Budget {
    pub(super) fn new(bytes: usize) -> Rc<Self> {
        Rc::new(Self { left: Cell::new(bytes), returned: Event::new() })
    }

    pub(super) fn try_take(self: &Rc<Self>, bytes: usize) -> Option<Permit> {
        self.left.set(self.left.get().checked_sub(bytes)?);
        Some(Permit { budget: self.clone(), bytes })
    }

    pub(super) fn returned(&self) -> EventListener {
        self.returned.listen()
    }
}

impl Permit {
    /// Moves a part of it into a permit of its own.
    pub(super) fn split(&mut self, bytes: usize) -> Self {
        self.bytes -= bytes;
        Self { budget: self.budget.clone(), bytes }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.budget.left.set(self.budget.left.get() + self.bytes);
        self.budget.returned.notify(usize::MAX);
    }
}

//! Starting a node's threads as they are needed, and choosing one for each shard.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use flashweave_proto::GroupId;
use flashweave_reactor::Mailbox;

use crate::error::Error;
use crate::hosting::groups::Groups;
use crate::process::replicas::Replicas;
use crate::sizing::{MAIN_THREAD, ThreadRoles};

/// The ways to the groups of all threads, by their numbers.
pub(crate) type Mailboxes = Arc<[Mailbox<Groups>]>;

/// Starts the thread that has this number and this name, which must then serve its mailbox.
type Starter = Box<dyn Fn(usize, &str) -> io::Result<()>>;

/// The node's threads, as the main one sees them.
pub(crate) struct Threads {
    roles: ThreadRoles,
    mailboxes: Mailboxes,
    starter: Starter,
    /// The names of those that run.
    started: RefCell<BTreeMap<usize, String>>,
}

impl Threads {
    /// Starts the front threads. The caller is the main thread.
    pub(crate) fn new(
        roles: ThreadRoles,
        mailboxes: Mailboxes,
        starter: Starter,
    ) -> Result<Self, Error> {
        let started = RefCell::new([(MAIN_THREAD, roles.name(MAIN_THREAD))].into());
        let threads = Self { roles, mailboxes, starter, started };
        threads.roles.front.clone().try_for_each(|thread| threads.start(thread))?;
        Ok(threads)
    }

    /// Gives a shard the thread that has the fewest.
    pub(super) fn assign(
        &self,
        shard: GroupId,
        replicas: &Replicas,
    ) -> Result<&Mailbox<Groups>, Error> {
        let taken = Vec::from_iter(replicas.all().into_keys().map(|it| replicas.thread_of(it)));
        let load = |thread: &usize| taken.iter().filter(|it| **it == Some(*thread)).count();
        let thread = self.roles.shards.clone().min_by_key(load).unwrap_or(MAIN_THREAD);
        self.start(thread)?;
        replicas.add(shard, thread);
        Ok(self.mailbox(thread))
    }

    pub(super) fn mailbox(&self, thread: usize) -> &Mailbox<Groups> {
        &self.mailboxes[thread]
    }

    /// The numbers and names of those that run.
    pub(super) fn started(&self) -> BTreeMap<usize, String> {
        self.started.borrow().clone()
    }

    fn start(&self, thread: usize) -> Result<(), Error> {
        if !self.started.borrow().contains_key(&thread) {
            let name = self.roles.name(thread);
            (self.starter)(thread, &name).map_err(Error::Reactor)?;
            self.started.borrow_mut().insert(thread, name);
        }
        Ok(())
    }
}

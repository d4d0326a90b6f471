//! The clocks of a group's sessions, writers and cache clients, and ending those that have gone
//! silent.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use flashweave_proto::limits::{CACHE_CLIENT_LIFETIME, SESSION_LIFETIME, WRITER_LEASE};
use flashweave_proto::{
    CacheClientId, Code, Command, Done, EndCacheClient, EndWriter, ExpireSession, Failure, Owner,
    Renew, SessionId, WriterId,
};
use flashweave_raft_meta::{Error, Group, View};
use flashweave_reactor::Handle;

use crate::deadlines::Deadlines;
use crate::group::duty::report;
use crate::group::handles::GroupHandles;
use crate::group::log::propose;

const ROUND: Duration = Duration::from_secs(2);

/// Something that ends unless it is renewed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lease {
    Session(SessionId),
    Writer(WriterId),
    CacheClient(CacheClientId),
}

impl Lease {
    fn lifetime(self) -> Duration {
        match self {
            Self::Session(_) => SESSION_LIFETIME,
            Self::Writer(_) => WRITER_LEASE,
            Self::CacheClient(_) => CACHE_CLIENT_LIFETIME,
        }
    }

    fn has_ended(self, view: &View) -> Result<bool, Error> {
        Ok(match self {
            Self::Session(id) => !view.has_session(id, None)?,
            Self::Writer(id) => !view.has_writer(id, None)?,
            Self::CacheClient(id) => view.cache_client(id)?.is_none(),
        })
    }
}

/// When each of a group's leases runs out. That is not logged: a new leader starts every
/// lease afresh.
pub(crate) struct LeaseClocks {
    handle: Handle,
    group: Rc<Group>,
    /// A lease that its holder has ended stays here until its deadline.
    deadlines: RefCell<Deadlines<Lease>>,
    /// The newest of each kind whose clock was started. Their numbers only rise.
    newest: Cell<(SessionId, WriterId, CacheClientId)>,
}

impl LeaseClocks {
    pub(crate) fn new(handles: &GroupHandles) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            group: handles.group.clone(),
            deadlines: RefCell::default(),
            newest: Cell::default(),
        }
    }

    pub(crate) fn renew(&self, lease: Lease) {
        self.deadlines.borrow_mut().set(lease, self.handle.now() + lease.lifetime());
    }

    /// Renews the leases that a client names, and fails if one of them has ended or is another's.
    pub(crate) fn renew_for(&self, owner: Owner, renew: Renew) -> Result<Done, Failure> {
        let (view, mut outcome) = (self.group.view()?, Ok(Done {}));
        let writer = renew
            .writer
            .map(|id| (Lease::Writer(id), view.has_writer(id, Some(owner)), Code::LeaseLost));
        let session = renew.session.map(|id| {
            (Lease::Session(id), view.has_session(id, Some(owner)), Code::SessionExpired)
        });
        for (lease, is_own, code) in writer.into_iter().chain(session) {
            if is_own? { self.renew(lease) } else { outcome = Err(code.into()) }
        }
        outcome
    }

    /// Keeps one of this node's own writers from expiring while it works.
    pub(crate) async fn while_renewing<T>(
        &self,
        writer: WriterId,
        work: impl Future<Output = T>,
    ) -> T {
        let renew = async {
            loop {
                self.handle.sleep(flashweave_proto::limits::WRITER_LEASE / 6).await;
                self.renew(Lease::Writer(writer));
            }
        };
        futures_lite::future::or(work, renew).await
    }

    /// Ends the leases that are overdue, for as long as this node leads. `condemn` hears of a cache
    /// client before its end is proposed.
    pub(crate) async fn keep_expiring(&self, condemn: impl Fn(CacheClientId)) {
        let start_afresh = || drop((self.deadlines.take(), self.newest.take()));
        // Renewals went to another leader meanwhile.
        start_afresh();
        loop {
            report("expiring leases", self.expire_once(&condemn).await);
            let asleep = self.handle.now();

            self.handle.sleep(ROUND).await;
            // It was this node that stood still, not its clients.
            if self.handle.now() - asleep > 2 * ROUND {
                start_afresh();
            }
        }
    }

    async fn expire_once(&self, condemn: impl Fn(CacheClientId)) -> Result<(), Failure> {
        let overdue = self.overdue()?;
        for lease in &overdue {
            if let Lease::CacheClient(cache_client) = lease {
                condemn(*cache_client);
            }
        }
        for lease in overdue {
            let command: Command = match lease {
                Lease::Session(session) => ExpireSession { session }.into(),
                Lease::Writer(writer) => EndWriter { writer, confirmed: false }.into(),
                Lease::CacheClient(cache_client) => EndCacheClient { cache_client }.into(),
            };
            propose::<Done>(&self.group, command).await?;
        }
        Ok(())
    }

    /// The leases that have run out and not yet ended. It reads only those, and the ones that are new.
    fn overdue(&self) -> Result<Vec<Lease>, Failure> {
        let (view, mut overdue) = (self.group.view()?, Vec::new());
        self.start_new_clocks(&view)?;
        let deadlines = &mut *self.deadlines.borrow_mut();
        for lease in Vec::from_iter(deadlines.due(self.handle.now())) {
            if lease.has_ended(&view)? { deadlines.remove(lease) } else { overdue.push(lease) }
        }
        Ok(overdue)
    }

    fn start_new_clocks(&self, view: &View) -> Result<(), Error> {
        let (session, writer, cache_client) = self.newest.get();
        let (sessions, writers) = (view.sessions_after(session)?, view.writers_after(writer)?);
        let cache_clients = view.cache_clients_after(cache_client)?;
        self.newest.set((
            *sessions.last().unwrap_or(&session),
            *writers.last().unwrap_or(&writer),
            *cache_clients.last().unwrap_or(&cache_client),
        ));
        let new = (sessions.into_iter().map(Lease::Session))
            .chain(writers.into_iter().map(Lease::Writer))
            .chain(cache_clients.into_iter().map(Lease::CacheClient));
        new.filter(|&it| !self.deadlines.borrow().contains(it)).for_each(|it| self.renew(it));
        Ok(())
    }

    /// Ends the writers that past leaders opened for themselves. One may still be deallocating, so
    /// it is fenced before its garbage is taken over.
    pub(crate) async fn end_workers(&self) -> Result<(), Failure> {
        let writers = self.group.view()?.writers()?;
        for (writer, _) in writers.into_iter().filter(|(_, writer)| writer.session.is_none()) {
            propose::<Done>(&self.group, EndWriter { writer, confirmed: false }).await?;
        }
        Ok(())
    }
}

//! Starting and stopping a node.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use flashweave_daemon::Supervisor;
use flashweave_keys::Key;
use flashweave_reactor::{Handle, Listener, Mailbox, Reactor, Spin, outwait_predecessor};
use flashweave_rpc::{Credentials, Server};
use futures_lite::future;

use crate::config::Config;
use crate::error::Error;
use crate::front::Front;
use crate::front::connections::Connections;
use crate::hosting::Hosting;
use crate::hosting::groups::Groups;
use crate::hosting::threads::{Mailboxes, Threads};
use crate::process::{Process, Shared};
use crate::sizing::{MAIN_THREAD, ThreadRoles};
use crate::storage::folder::{Files, open_folder};

/// A replica that is damaged this often in one process has a fault that a fresh copy does not cure.
const RESTARTS: usize = 8;
/// How long a stopping node tries to hand over. After that, an election would have been as quick.
const HAND_OVER: Duration = Duration::from_secs(3);
/// How long a stopping node stays, so that the callers who waited here hear who leads now.
const FAREWELL: Duration = Duration::from_millis(50);
const READY_POLL: Duration = Duration::from_millis(100);
/// How every thread of a node waits for work.
const SPIN: Spin = Spin::NEVER;

/// Runs a node until it is asked to stop, or cannot go on. The process must then end. Killing it is
/// always safe.
pub fn run(config: Config, key: &Key, supervisor: &Supervisor) -> Result<(), Error> {
    let (lock, files) = open_folder(&config.data_dir)?;
    // After a stop, a thread may be writing to the files until the process has ended.
    std::mem::forget(lock);
    for _ in 0..RESTARTS {
        let Err(error) = run_once(config.clone(), key, files.clone(), supervisor) else {
            return Ok(());
        };
        // Nothing of the last run may still write to the files.
        if !error.is_damage()
            || config.nodes.len() == 1
            || outwait_predecessor(|| files.are_let_go().then_some(()).ok_or(()), |()| true)
                .is_err()
        {
            return Err(error);
        }
        tracing::error!("starting again, since a replica is damaged");
    }
    run_once(config, key, files, supervisor)
}

fn run_once(config: Config, key: &Key, files: Files, supervisor: &Supervisor) -> Result<(), Error> {
    let reactor = Reactor::new(SPIN).map_err(Error::Reactor)?;
    if let Some(reason) = reactor.fallback_reason() {
        tracing::warn!("io_uring is not available ({reason}): using epoll");
    }
    let listen = |address| {
        let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
        outwait_predecessor(|| reactor.handle().listen(address), is_taken)
            .map_err(|error| Error::Listen(address, error))
    };
    let address = config.own_address();
    let ports = Ports {
        calls: listen(address)?,
        metrics: config.metrics.map(|it| listen(it.0)).transpose()?,
    };
    tracing::info!("metadata node {} listens on {address}", config.name);
    let credentials = Credentials::new(&config.cluster, key.clone());
    let handle = reactor.handle().clone();
    reactor.block_on(serve(handle, config, credentials, files, ports, supervisor.clone()))?;
    // The files are left as a kill would leave them, so a start has only that one state to deal
    // with.
    std::mem::forget(reactor);
    Ok(())
}

/// Where a node listens.
pub struct Ports {
    /// For clients and other nodes.
    pub calls: Box<dyn Listener>,
    /// For Prometheus.
    pub metrics: Option<Box<dyn Listener>>,
}

/// Recovers a node from its files, and serves until it has handed over after a request to stop, or
/// until it cannot go on.
pub async fn serve(
    handle: Handle,
    config: Config,
    credentials: Rc<Credentials>,
    files: Files,
    ports: Ports,
    supervisor: Supervisor,
) -> Result<(), Error> {
    let plan = ThreadPlan::new(&handle, &config, &files, &supervisor);
    let (main, roles) =
        (plan.build(&handle, &credentials, MAIN_THREAD), ThreadRoles::of(config.threads()));
    let starter = {
        let (handle, plan, credentials) = (handle.clone(), plan.clone(), credentials.for_threads());
        move |thread, name: &str| {
            let (plan, credentials) = (plan.clone(), credentials.clone());
            Reactor::start_beside(&handle, name, SPIN, async move |handle| {
                plan.work(&plan.build(&handle, &credentials(), thread), thread).await;
            })
        }
    };
    let threads = Threads::new(roles.clone(), plan.groups.clone(), Box::new(starter))?;
    let hosting = Rc::new(Hosting::new(&main.process, files, &main.groups, threads));
    let _server = handle.spawn(main.server.clone().accept(ports.calls, roles.front));
    let _metrics = ports.metrics.map(|listener| {
        let (front, hosting, version) = (main.front.clone(), hosting.clone(), supervisor.version);
        let (cluster, name) = (config.cluster.clone(), config.name.clone());
        let read = async move || {
            let mut page = flashweave_metrics::Page::new(&cluster, &name, "fsd", version);
            front.add_metrics(&mut page);
            hosting.add_metrics(page).await
        };
        let token = config.metrics_token.clone();
        handle.spawn(flashweave_metrics::serve(handle.clone(), listener, token, read))
    });
    let _jobs = handle.spawn({
        let plan = plan.clone();
        async move { plan.work(&main, MAIN_THREAD).await }
    });

    let readiness = async {
        while !hosting.are_replicas_read() {
            supervisor.still_starting();
            handle.sleep(READY_POLL).await;
        }
        supervisor.ready();
        future::pending().await
    };
    let stop = async {
        future::or(supervisor.stop_requested(), readiness).await;
        if handle.timeout(HAND_OVER, hosting.hand_over()).await.is_none() {
            tracing::warn!("no other node has taken the lead, so they will hold an election");
        }
        handle.sleep(FAREWELL).await;
        Ok(())
    };
    let groups = async { hosting.run().await.map(|never| match never {}) };
    // After a stop, the other threads run until the process ends, as if it were killed. After a
    // failure they must let go of the files, since the node may start again.
    future::or(groups, stop).await.inspect_err(|_| plan.end_threads())
}

/// All that a thread of the node is built from.
#[derive(Clone)]
struct ThreadPlan {
    shared: Shared,
    connections: Arc<Connections>,
    groups: Mailboxes,
    servers: Arc<[Mailbox<Server<Front>>]>,
}

/// The parts that every thread has.
struct ThreadParts {
    process: Process,
    groups: Rc<Groups>,
    front: Rc<Front>,
    server: Rc<Server<Front>>,
}

impl ThreadPlan {
    fn new(handle: &Handle, config: &Config, files: &Files, supervisor: &Supervisor) -> Self {
        Self {
            shared: Shared::new(handle, config.clone(), files, supervisor),
            connections: Arc::new(Connections::new(
                config.name.to_string(),
                supervisor.descriptors,
            )),
            groups: (0..config.threads()).map(|_| Mailbox::default()).collect(),
            servers: (0..config.threads()).map(|_| Mailbox::default()).collect(),
        }
    }

    fn build(&self, handle: &Handle, credentials: &Rc<Credentials>, thread: usize) -> ThreadParts {
        let Self { shared, connections, groups: mailboxes, servers } = self.clone();
        let process = Process::new(handle, shared, credentials);
        let groups = Rc::new(Groups::new(&process));
        let front = Rc::new(Front::new(&process, &groups, mailboxes, connections));
        let server =
            Server::new(handle.clone(), credentials.clone(), front.clone(), servers, thread);
        ThreadParts { process, groups, front, server }
    }

    /// Starts the jobs that other threads have for this one, until the threads are ended.
    async fn work(&self, parts: &ThreadParts, thread: usize) {
        let Process { handle, registry, .. } = &parts.process;
        let calls = self.servers[thread].serve(handle, &parts.server);
        let jobs = self.groups[thread].serve(handle, &parts.groups);
        future::or(future::or(calls, jobs), registry.keep_current()).await;
    }

    fn end_threads(&self) {
        self.groups.iter().for_each(Mailbox::close);
        self.servers.iter().for_each(Mailbox::close);
    }
}

//! The process: a thread for each reactor, one that deals out connections, and one for management.

use std::convert::Infallible;
use std::io;
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use flashweave_proto::{DEFAULT_POOL, DriveInfo, TargetInfo};
use flashweave_reactor::{Reactor, Spin, outwait_predecessor};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::backing::Backing;
use crate::{Config, Drive, DriveConfig, DriveError, Error, Lane, Target, manage, serve_tcp};

const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const BACKLOG: i32 = 4096;

/// Runs a target. It returns only if it cannot start: every answer that it gives is already safe
/// against the process being killed, so that is also how it is stopped.
pub fn run(config: &Config) -> Result<Infallible, Error> {
    let reactor = Reactor::new(Spin::NEVER).map_err(Error::Reactor)?;
    let mut fallbacks = Vec::new();
    fallbacks.extend(
        reactor
            .fallback_reason()
            .map(|reason| format!("io_uring is not available ({reason}): using epoll")),
    );
    let (mut backings, mut drives) = (Vec::new(), Vec::new());
    for drive in &config.drives {
        let (backing, opened) = open_drive(&reactor, config, drive)?;
        let buffered = backing.buffered.iter();
        fallbacks.extend(buffered.map(|reason| {
            format!("O_DIRECT is not available on {} ({reason}): using the page cache", drive.name)
        }));
        backings.push(backing);
        drives.push(opened);
    }
    fallbacks.iter().for_each(|fallback| tracing::warn!("{fallback}"));
    let info = TargetInfo {
        name: config.name.to_string(),
        failure_domain: config.failure_domain.as_ref().unwrap_or(&config.name).to_string(),
        nvme_address: config.listen.0.to_string(),
        manage_address: config.manage.0.to_string(),
        drives: Vec::new(),
    };
    let target = Target::new(info, drives, std::process::id(), fallbacks);

    let port_is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
    let bind = || {
        TcpListener::bind(config.listen.0)
            .and_then(|socket| Ok(rustix::net::listen(&socket, BACKLOG).map(|()| socket)?))
    };
    let nvme = outwait_predecessor(bind, port_is_taken)
        .map_err(|error| Error::Listen(config.listen.0, error))?;
    let management =
        outwait_predecessor(|| reactor.handle().listen(config.manage.0), port_is_taken)
            .map_err(|error| Error::Listen(config.manage.0, error))?;

    let lanes = config
        .reactor_cores()
        .into_iter()
        .map(|core| start_reactor(config, core, &target, &backings));
    let lanes = lanes.collect::<io::Result<Vec<_>>>().map_err(Error::Reactor)?;
    tracing::info!(
        "target {} serves NVMe/TCP on {}, with {} reactor(s)",
        config.name,
        config.listen.0,
        lanes.len()
    );
    thread::Builder::new()
        .name("accept".into())
        .spawn(move || deal_connections(&nvme, &lanes))
        .map_err(Error::Reactor)?;

    let lane = Lane::new(
        reactor.handle(),
        &target,
        backings.iter().map(|backing| backing.attach(&reactor)),
        0,
    );
    let metadata = config.metadata.iter().map(|address| address.0).collect();
    reactor.block_on(manage(lane, management, config.cluster.to_string(), metadata));
    unreachable!("management serves for ever")
}

fn open_drive(
    reactor: &Reactor,
    config: &Config,
    drive: &DriveConfig,
) -> Result<(Backing, Drive), Error> {
    let path =
        drive.path.as_ref().map_or_else(|| "memory".to_owned(), |path| path.display().to_string());
    let refuse = |reason| Error::Drive { name: drive.name.to_string(), path: path.clone(), reason };
    let backing =
        outwait_predecessor(|| Backing::open(drive), |error| matches!(error, DriveError::InUse))
            .map_err(refuse)?;
    let pool = drive.pool.as_deref().unwrap_or(DEFAULT_POOL).to_owned();
    let info = DriveInfo {
        name: drive.name.to_string(),
        path: path.clone(),
        pool,
        ..DriveInfo::default()
    };
    let opening = Drive::open(
        reactor.handle().clone(),
        backing.attach(reactor),
        backing.bytes,
        config.cluster.to_string(),
        info,
    );
    Ok((backing, reactor.block_on(opening).map_err(refuse)?))
}

/// Starts one reactor's thread, and returns the way to hand it connections.
fn start_reactor(
    config: &Config,
    core: Option<usize>,
    target: &Arc<Target>,
    backings: &[Backing],
) -> io::Result<async_channel::Sender<TcpStream>> {
    let (sender, connections) = async_channel::bounded::<TcpStream>(BACKLOG as usize);
    let (report, started) = mpsc::channel();
    let (target, backings, spin, budget) =
        (target.clone(), backings.to_vec(), config.spin, config.buffer_memory.0 as usize);
    thread::Builder::new().name("reactor".into()).spawn(move || {
        let reactor = match core.map_or(Ok(()), pin_to).and_then(|()| Reactor::new(spin)) {
            Ok(reactor) => reactor,
            Err(error) => return drop(report.send(error)),
        };
        drop(report);
        let lane = Lane::new(
            reactor.handle(),
            &target,
            backings.iter().map(|backing| backing.attach(&reactor)),
            budget,
        );
        let (handle, adopt) = (reactor.handle().clone(), reactor.adopter());
        reactor.block_on(async move {
            while let Ok(stream) = connections.recv().await {
                match adopt(stream) {
                    Ok(socket) => handle.detach(serve_tcp(lane.clone(), socket)),
                    Err(error) => tracing::warn!("cannot take a connection: {error}"),
                }
            }
        });
    })?;
    started.recv().map_or(Ok(sender), Err)
}

fn pin_to(core: usize) -> io::Result<()> {
    let mut set = CpuSet::new();
    set.set(core);
    sched_setaffinity(None, &set)
        .map_err(|error| io::Error::other(format!("core {core} is not available: {error}")))
}

fn deal_connections(listener: &TcpListener, lanes: &[async_channel::Sender<TcpStream>]) {
    // Hosts connect an admin queue and then an I/O queue, so dealing them singly to an even number
    // of reactors would leave half of the reactors with all the I/O.
    for (lane, accepted) in
        lanes.iter().flat_map(|lane| [lane, lane]).cycle().zip(listener.incoming())
    {
        match accepted {
            Ok(stream) => drop(lane.send_blocking(stream)),
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                thread::sleep(ACCEPT_PAUSE);
            }
        }
    }
}

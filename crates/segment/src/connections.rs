//! One host's controllers, one to a target, opened when first needed.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use flashweave_fabric::host::{Controller, Host, Namespace, Options};
use flashweave_fabric::{Digests, Error};
use flashweave_proto::{ClusterMap, DriveId, TargetId};
use flashweave_reactor::Task;
use futures_util::FutureExt;
use futures_util::future::Shared;

type Attempt = Shared<Task<Result<Rc<Controller>, Error>>>;

pub(crate) struct Connections {
    host: Host,
    digests: Digests,
    patience: Duration,
    /// A writer must not: its Flush would succeed on a new connection, and vouch for writes that the
    /// target lost with the old one.
    may_reconnect: bool,
    links: RefCell<BTreeMap<TargetId, Rc<Link>>>,
}

#[derive(Default)]
struct Link {
    controller: RefCell<Option<Rc<Controller>>>,
    /// A task of its own, so that a slow connection is made even if no command waits for it.
    attempt: RefCell<Option<Attempt>>,
    is_connecting: Cell<bool>,
    was_used: Cell<bool>,
}

impl Connections {
    pub(crate) fn new(
        host: &Host,
        digests: Digests,
        patience: Duration,
        may_reconnect: bool,
    ) -> Self {
        Self { host: host.clone(), digests, patience, may_reconnect, links: RefCell::default() }
    }

    /// The way to the tenant's namespace on a drive.
    pub(crate) async fn to_drive(
        &self,
        map: &ClusterMap,
        drive: DriveId,
        host_nqn: impl Fn() -> String,
    ) -> Result<(Rc<Controller>, Namespace), Error> {
        let drive = map
            .drive(drive)
            .filter(|drive| !drive.missing)
            .ok_or(Error::Unsupported("the drive is missing"))?;
        let link = self.links.borrow_mut().entry(drive.target).or_default().clone();
        link.was_used.set(true);
        let current = link.controller.borrow().clone();
        let controller = match current.filter(|it| !self.may_reconnect || it.is_alive()) {
            Some(controller) => controller,
            None => self.attempt(&link, map, drive.target, host_nqn).await?,
        };
        let namespace = controller.namespace(drive.nsid).await?;
        Ok((controller, namespace))
    }

    /// The controller at a target, if there is one yet.
    pub(crate) fn controller(&self, target: TargetId) -> Option<Rc<Controller>> {
        self.links.borrow().get(&target)?.controller.borrow().clone()
    }

    /// The attempt to connect that is under way, or else a new one.
    fn attempt(
        &self,
        link: &Rc<Link>,
        map: &ClusterMap,
        target: TargetId,
        host_nqn: impl Fn() -> String,
    ) -> Attempt {
        let mut attempt = link.attempt.borrow_mut();
        if !link.is_connecting.replace(true) {
            attempt.take();
        }
        let start = || {
            let options = Options {
                portals: map.target(target).map(|it| it.info.portals()).unwrap_or_default(),
                host_id: None,
                subsystem_nqn: map.cluster.files_nqn(target),
                host_nqn: host_nqn(),
                digests: self.digests,
                patience: self.patience,
            };
            let (host, link) = (self.host.clone(), Rc::downgrade(link));
            let connect = async move {
                let connected = Controller::connect(&host, &options).await.map(Rc::new);
                if let Some(link) = link.upgrade() {
                    link.is_connecting.set(false);
                    link.controller.replace(connected.clone().ok());
                }
                connected
            };
            self.host.handle().spawn(connect).shared()
        };
        attempt.get_or_insert_with(start).clone()
    }

    /// Closes the connections that were not used since the last call.
    pub(crate) fn close_unused(&self) {
        self.links.borrow_mut().retain(|_, link| link.was_used.replace(false));
    }
}

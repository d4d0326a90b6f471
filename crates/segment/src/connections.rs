//! One host's controllers, one to a target, opened when first needed.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use flashweave_fabric::host::{Controller, Host, Namespace, Options};
use flashweave_fabric::{Digests, Error};
use flashweave_proto::{ClusterMap, DriveId, TargetId};
use flashweave_reactor::Turnstile;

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
    connecting: Turnstile<Error>,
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
        let current = || {
            link.controller
                .borrow()
                .clone()
                .filter(|controller| !self.may_reconnect || controller.is_alive())
        };
        let connect = async {
            if let Some(controller) = current() {
                return Ok(controller);
            }
            let options = Options {
                portals: map
                    .target(drive.target)
                    .map(|target| target.info.portals())
                    .unwrap_or_default(),
                host_id: None,
                subsystem_nqn: map.cluster.files_nqn(drive.target),
                host_nqn: host_nqn(),
                digests: self.digests,
                patience: self.patience,
            };
            let controller = Rc::new(Box::pin(Controller::connect(&self.host, &options)).await?);
            *link.controller.borrow_mut() = Some(controller.clone());
            Ok(controller)
        };
        let controller = match current() {
            Some(controller) => controller,
            None => link.connecting.pass(connect).await?,
        };
        let namespace = controller.namespace(drive.nsid).await?;
        Ok((controller, namespace))
    }

    /// Closes the connections that were not used since the last call.
    pub(crate) fn close_unused(&self) {
        self.links.borrow_mut().retain(|_, link| link.was_used.replace(false));
    }
}

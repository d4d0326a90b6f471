use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use flashweave_fabric::host::{Controller, Data, Host, Namespace, Options, Transports};
use flashweave_fabric::{Digests, Error};
use flashweave_keys::Secret;
use flashweave_nvme::fabrics::DiscoveryEntry;
use flashweave_nvme::{Command, Portal, Status, admin, feature};
use flashweave_reactor::{Reactor, Spin};
use futures_util::future::try_join_all;
use serde_json::Value;
use zerocopy::{FromBytes, IntoBytes};

use super::{Lab, MIB, random_bytes};

/// A subsystem with a namespace 1, on any target.
#[derive(Clone)]
pub(crate) struct Export {
    pub(crate) portal: Portal,
    pub(crate) nqn: String,
    /// By host NQN.
    pub(crate) secrets: BTreeMap<String, Secret>,
}

pub(crate) type Attached = (Controller, Namespace);

pub(crate) fn host_nqn(number: u8) -> String {
    format!("nqn.2026-01.org.example:host{number}")
}

impl Export {
    pub(crate) fn new(portal: Portal, nqn: &str) -> Self {
        Self { portal, nqn: nqn.into(), secrets: BTreeMap::new() }
    }

    /// A namespace on `t1`, made with these options.
    pub(crate) fn create(lab: &Lab, name: &str, options: &str) -> Self {
        Self::all(&lab.json(&format!("namespace create {name} --target t1 {options}")))
            .remove(0)
            .with_secrets(lab, name)
    }

    /// With the secrets of the hosts that the namespace now names.
    pub(crate) fn with_secrets(&self, lab: &Lab, name: &str) -> Self {
        let client = lab.client();
        let hosts = client.namespace(name).unwrap().allowed_hosts.into_iter();
        let secrets = hosts.map(|host| (host.clone(), client.host_secret(name, &host).unwrap()));
        Self { secrets: secrets.collect(), ..self.clone() }
    }

    /// One for each of a namespace's addresses.
    pub(crate) fn all(namespace: &Value) -> Vec<Self> {
        let export = |at: &Value| {
            let address: SocketAddr =
                format!("{}:{}", at["host"].as_str().unwrap(), at["port"]).parse().unwrap();
            let portal = if at["transport"] == "rdma" {
                Portal::rdma(address)
            } else {
                Portal::tcp(address)
            };
            Self::new(portal, namespace["nqn"].as_str().unwrap())
        };
        namespace["addresses"].as_array().unwrap().iter().map(export).collect()
    }

    /// For the host with this number.
    pub(crate) fn options(&self, number: u8) -> Options {
        Options {
            portals: vec![self.portal],
            subsystem_nqn: self.nqn.clone(),
            host_nqn: host_nqn(number),
            host_id: Some([number; 16]),
            secret: self.secrets.get(&host_nqn(number)).cloned(),
            digests: Digests::default(),
            patience: Duration::from_secs(60),
        }
    }

    pub(crate) async fn connect(&self, host: &Host, digests: Digests) -> Result<Attached, Error> {
        attach(host, Options { digests, ..self.options(1) }).await
    }

    pub(crate) async fn connect_as(&self, host: &Host, number: u8) -> Result<Attached, Error> {
        attach(host, self.options(number)).await
    }
}

pub(crate) async fn attach(host: &Host, options: Options) -> Result<Attached, Error> {
    let controller = Controller::connect(host, &options).await?;
    let namespace = controller.namespace(1).await?;
    Ok((controller, namespace))
}

/// Runs our own host code on this thread.
pub(crate) fn on_host<T: 'static>(work: impl AsyncFnOnce(Host) -> T + 'static) -> T {
    let reactor = Reactor::new(Spin::NEVER).unwrap();
    reactor.block_on(work(Host::with(reactor.handle(), Transports::default())))
}

/// The status that a command or a Connect ended with. Its connection must not have failed.
#[track_caller]
pub(crate) fn status<T>(outcome: Result<T, Error>) -> Status {
    match outcome {
        Ok(_) => Status::SUCCESS,
        Err(Error::Status(status)) => status,
        Err(other) => panic!("no status, but: {other}"),
    }
}

pub(crate) fn command(opcode: u8, nsid: u32, cdw10: u32, cdw11: u32) -> Command {
    Command { cdw10: cdw10.into(), cdw11: cdw11.into(), ..Command::new(opcode, nsid) }
}

pub(crate) async fn read((controller, namespace): &Attached, offset: usize, len: usize) -> Vec<u8> {
    let mut data = vec![0xa5; len];
    controller.read(*namespace, offset as u64, &mut data).await.unwrap();
    data
}

pub(crate) async fn write(
    (controller, namespace): &Attached,
    offset: usize,
    data: &[u8],
) -> Result<(), Error> {
    controller.write(*namespace, offset as u64, &data.to_vec().into()).await
}

/// The addresses and NQNs in a discovery log, in order.
pub(crate) fn subsystems_in(discovery_log: &[u8]) -> Vec<(Portal, String)> {
    let text = |field: &[u8]| String::from_utf8_lossy(field).trim_matches([' ', '\0']).to_owned();
    let portal = |it: &DiscoveryEntry| {
        Portal::tcp(format!("{}:{}", text(&it.address), text(&it.service_id)).parse().unwrap())
    };
    let entries = <[DiscoveryEntry]>::ref_from_bytes(&discovery_log[1024..]).unwrap().iter();
    let subsystems = entries.filter(|it| it.subsystem_type == DiscoveryEntry::NVM_SUBSYSTEM);
    let mut found: Vec<_> = subsystems.map(|it| (portal(it), text(&it.subsystem_nqn))).collect();
    found.sort();
    found
}

async fn fetch<T: FromBytes + IntoBytes>(controller: &Controller, command: Command) -> T {
    let mut value = T::new_zeroed();
    let data = Data::Receive(value.as_mut_bytes(), size_of::<T>());
    controller.admin_queue().execute(command, data).await.unwrap();
    value
}

pub(crate) async fn identify<T: FromBytes + IntoBytes>(
    controller: &Controller,
    cns: u8,
    nsid: u32,
) -> T {
    fetch(controller, command(admin::IDENTIFY, nsid, cns.into(), 0)).await
}

pub(crate) async fn log_page<T: FromBytes + IntoBytes>(controller: &Controller, page: u8) -> T {
    let cdw10 = u32::from(page) | (size_of::<T>() as u32 / 4 - 1) << 16;
    fetch(controller, command(admin::GET_LOG_PAGE, u32::MAX, cdw10, 0)).await
}

pub(crate) async fn enable_events(controller: &Controller, bits: u32) {
    let set = command(admin::SET_FEATURES, 0, feature::ASYNC_EVENT_CONFIGURATION.into(), bits);
    controller.admin_queue().execute(set, Data::None).await.unwrap();
}

pub(crate) async fn next_event(controller: &Controller) -> Result<u32, Error> {
    let request = Command::new(admin::ASYNC_EVENT_REQUEST, 0);
    Ok(controller.admin_queue().execute(request, Data::None).await? as u32)
}

/// Writes in capsules and after R2Ts, many at once; flushes; reads back; and deallocates. It needs 32 MiB.
pub(crate) fn exercise(export: &Export) {
    let export = export.clone();
    on_host(async move |host| {
        for flags in 0..4 {
            let (controller, namespace) =
                export.connect(&host, Digests::from_flags(flags)).await.unwrap();
            let blocks = [1, 2, 4, 5, 31, 33, 256, 300];
            let parts: Vec<_> = (0..)
                .zip(blocks)
                .map(|(n, blocks)| {
                    (
                        n * 2 * MIB as u64 + n * 20480,
                        random_bytes(n + u64::from(flags), blocks * 4096).into(),
                    )
                })
                .collect();
            try_join_all(
                parts.iter().map(|(offset, data)| controller.write(namespace, *offset, data)),
            )
            .await
            .unwrap();
            controller.flush(namespace).await.unwrap();
            let reads = parts.iter().map(async |(offset, data)| {
                let mut read = vec![0; data.len() - 77];
                controller.read(namespace, *offset, &mut read).await?;
                assert!(
                    data.starts_with(&read),
                    "wrong bytes at {offset}, with digest flags {flags}"
                );
                Ok::<_, Error>(())
            });
            try_join_all(reads).await.unwrap();
            controller.deallocate(namespace, &[0..4096, 4 << 20..20 << 20]).await.unwrap();
            assert!(matches!(
                controller.read(namespace, namespace.bytes, &mut [0; 4096]).await,
                Err(Error::Status(_))
            ));
            assert!(controller.is_alive());
        }
    });
}

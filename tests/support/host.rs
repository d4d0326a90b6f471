use std::net::SocketAddr;
use std::time::Duration;

use flashweave_fabric::host::{Controller, Host, Namespace, Options};
use flashweave_fabric::{Digests, Error};
use flashweave_reactor::{Reactor, Spin};
use futures_util::future::try_join_all;

use super::{Lab, MIB, random_bytes};

const HOST_NQN: &str = "nqn.2026-01.org.example:host";

/// A subsystem with a namespace 1, on any target.
#[derive(Clone)]
pub(crate) struct Export {
    pub(crate) address: SocketAddr,
    pub(crate) nqn: String,
}

impl Export {
    /// A namespace on `t1`, made with these options.
    pub(crate) fn create(lab: &Lab, name: &str, options: &str) -> Self {
        let made = lab.json(&format!("namespace create {name} --target t1 {options}"));
        let address =
            format!("{}:{}", made["host"].as_str().unwrap(), made["port"]).parse().unwrap();
        Self { address, nqn: made["nqn"].as_str().unwrap().into() }
    }

    pub(crate) async fn connect(
        &self,
        host: &Host,
        digests: Digests,
    ) -> Result<(Controller, Namespace), Error> {
        self.connect_within(host, digests, Duration::from_secs(60)).await
    }

    pub(crate) async fn connect_within(
        &self,
        host: &Host,
        digests: Digests,
        patience: Duration,
    ) -> Result<(Controller, Namespace), Error> {
        let options = Options {
            address: self.address,
            subsystem_nqn: self.nqn.clone(),
            host_nqn: HOST_NQN.into(),
            digests,
            patience,
        };
        let controller = Controller::connect(host, &options).await?;
        let namespace = controller.namespace(1).await?;
        Ok((controller, namespace))
    }
}

/// Runs our own host code on this thread.
pub(crate) fn on_host<T: 'static>(work: impl AsyncFnOnce(Host) -> T + 'static) -> T {
    let reactor = Reactor::new(Spin::NEVER).unwrap();
    reactor.block_on(work(Host::new(reactor.handle())))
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

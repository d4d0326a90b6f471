//! Random reads or writes on namespaces that admit any host, for `bench/qos.py`. Unlike
//! `spdk_nvme_perf` it sleeps while it waits, so several can share a core.
//!
//! Usage: `load read|write BYTES DEPTH SECONDS ADDRESS,NQN…`. It reports on all but the first second.

use std::cell::RefCell;
use std::error::Error;
use std::time::{Duration, Instant};

use flashweave_fabric::Digests;
use flashweave_fabric::host::{Controller, Host, Namespace, Options};
use flashweave_nvme::Portal;
use flashweave_reactor::{Handle, Reactor, Spin};
use futures_util::future::try_join_all;

const WARM_UP: Duration = Duration::from_secs(1);

type Result<T> = std::result::Result<T, Box<dyn Error>>;

async fn attach(host: &Host, place: &str) -> Result<(Controller, Namespace)> {
    let (address, nqn) = place.split_once(',').ok_or("a namespace is ADDRESS,NQN")?;
    let options = Options {
        portals: vec![Portal::tcp(address.parse()?)],
        subsystem_nqn: nqn.into(),
        host_nqn: "nqn.2026-01.org.example:load".into(),
        host_id: None,
        secret: None,
        digests: Digests::default(),
        patience: Duration::from_secs(60),
    };
    let controller = Controller::connect(host, &options).await?;
    let namespace = controller.namespace(1).await?;
    Ok((controller, namespace))
}

async fn run(handle: Handle, arguments: Vec<String>) -> Result<()> {
    let [what, bytes, depth, seconds, places @ ..] = &arguments[..] else {
        return Err("usage: load read|write BYTES DEPTH SECONDS ADDRESS,NQN…".into());
    };
    let (bytes, depth, seconds): (usize, usize, f64) =
        (bytes.parse()?, depth.parse()?, seconds.parse()?);
    let host = Host::new(&handle);
    let attached = try_join_all(places.iter().map(|place| attach(&host, place))).await?;
    let start = Instant::now() + WARM_UP;
    let (measured, latencies) =
        (start..start + Duration::from_secs_f64(seconds), RefCell::new(Vec::new()));
    let work = async |(controller, namespace): &(Controller, Namespace)| -> Result<()> {
        let (mut buffer, data) =
            (vec![0; bytes], vec![1; if what == "write" { bytes } else { 0 }].into());
        while Instant::now() < measured.end {
            let (offset, sent) =
                (handle.random() % (namespace.bytes / bytes as u64) * bytes as u64, Instant::now());
            match what.as_str() {
                "write" => controller.write(*namespace, offset, &data).await?,
                _ => controller.read(*namespace, offset, &mut buffer).await?,
            }
            if measured.contains(&Instant::now()) {
                latencies.borrow_mut().push(sent.elapsed());
            }
        }
        Ok(())
    };
    try_join_all(attached.iter().cycle().take(depth).map(work)).await?;
    let mut latencies = latencies.take();
    latencies.sort_unstable();
    let (iops, p99) = (latencies.len() as f64 / seconds, latencies.get(latencies.len() * 99 / 100));
    let p99 = p99.ok_or("no command ended in time")?.as_micros();
    println!(r#"{{"iops": {iops}, "bytes_per_second": {}, "p99_us": {p99}}}"#, iops * bytes as f64);
    Ok(())
}

fn main() -> Result<()> {
    let reactor = Reactor::new(Spin::NEVER)?;
    reactor.block_on(run(reactor.handle().clone(), std::env::args().skip(1).collect()))
}

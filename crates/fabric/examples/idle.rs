//! Many idle hosts of a namespace that admits any, for `bench/scale.py`.
//!
//! Usage: `idle ADDRESS NQN COUNT`. Each host writes and reads once. It then prints a line, and when its
//! input ends, each reads again.

use std::error::Error;
use std::time::Duration;

use flashweave_fabric::Digests;
use flashweave_fabric::host::{Controller, Host, Options};
use flashweave_nvme::Portal;
use flashweave_reactor::{Handle, Reactor, Spin};
use futures_util::{StreamExt, TryStreamExt, stream};

const AT_ONCE: usize = 64;
const BYTES: usize = 128 << 10;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

async fn run(handle: Handle, arguments: Vec<String>) -> Result<()> {
    let [address, nqn, count] = &arguments[..] else {
        return Err("usage: idle ADDRESS NQN COUNT".into());
    };
    let (host, data) = (Host::new(&handle), vec![7; BYTES].into());
    let check = async |controller: &Controller| -> Result<()> {
        let mut buffer = vec![0; BYTES];
        controller.read(controller.namespace(1).await?, 0, &mut buffer).await?;
        if buffer == [7; BYTES] { Ok(()) } else { Err("a read gave wrong bytes".into()) }
    };
    let attach = async |number: usize| -> Result<_> {
        let options = Options {
            portals: vec![Portal::tcp(address.parse()?)],
            subsystem_nqn: nqn.clone(),
            host_nqn: format!("nqn.2026-01.org.example:idle-{number}"),
            host_id: None,
            secret: None,
            digests: Digests::default(),
            patience: Duration::from_secs(60),
        };
        let controller = Controller::connect(&host, &options).await?;
        controller.write(controller.namespace(1).await?, 0, &data).await?;
        check(&controller).await.map(|()| controller)
    };
    let all: Vec<_> =
        stream::iter(0..count.parse()?).map(attach).buffer_unordered(AT_ONCE).try_collect().await?;
    println!("connected");
    handle.blocking(|| std::io::read_to_string(std::io::stdin())).await?;
    stream::iter(&all).map(check).buffer_unordered(AT_ONCE).try_collect().await
}

fn main() -> Result<()> {
    let reactor = Reactor::new(Spin::NEVER)?;
    reactor.block_on(run(reactor.handle().clone(), std::env::args().skip(1).collect()))
}

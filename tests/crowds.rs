//! A tenant that opens all the connections it can.

use std::process::Command;
use std::time::Duration;

use flashweave_nvme::Status;
use flashweave_proto::{GetClusterMap, GroupId};
use flashweave_reactor::{Reactor, Spin};
use flashweave_rpc::Peer;

use crate::support::*;

/// What one tenant may have of the nodes' 256 descriptors.
const SHARE: usize = 144;

#[test]
fn a_tenant_is_told_when_it_has_its_share_and_locks_nobody_out() {
    let (lab, reactor) = (Lab::empty(), Reactor::new(Spin::NEVER).unwrap());
    let script = r#"ulimit -n 256; "$0" up --targets 1 --meta 1 --drive-size 128MiB"#;
    succeeds(Command::new("sh").args(["-ec", script]).arg(binary()).current_dir(lab.path("")));
    lab.run("tenant create a");
    lab.run("tenant create b");
    let export =
        Export::create(&lab, "a/disk", &format!("--size 8MiB --allow-host {}", host_nqn(1)));
    let (handle, address) = (reactor.handle().clone(), lab.node("fsd1").address.parse().unwrap());
    reactor.block_on(async move {
        let (host, credentials) =
            (flashweave_fabric::host::Host::new(&handle), lab.credentials(Some("a.toml")));
        let call = async || {
            let peer = Peer::new(&handle, address, &credentials);
            peer.call(GroupId::REGISTRY, GetClusterMap::default(), Duration::from_secs(60))
                .await
                .map(|_| peer)
        };
        let (mut controllers, mut peers) = (Vec::new(), Vec::new());
        // Each has an admin queue and an I/O queue.
        for _ in 0..SHARE / 2 {
            controllers.push(export.connect_as(&host, 1).await.unwrap());
        }
        assert_eq!(status(export.connect_as(&host, 1).await), Status::TOO_MANY_CONNECTIONS);
        let refusal = loop {
            match call().await {
                Ok(peer) => peers.push(peer),
                Err(refusal) => break refusal,
            }
        };
        // An administrator's last connection may not have been seen to end yet.
        assert!((SHARE - 3..=SHARE).contains(&peers.len()), "{}", peers.len());
        assert!(
            refusal.message.contains(&format!("tenant a has {} connections", peers.len())),
            "{refusal}"
        );

        let (other, data) = (lab.client_of("b"), random_bytes(1, MIB));
        other.write("/f", &data).unwrap();
        assert!(other.read("/f").unwrap() == data);
        lab.run("status");
        lab.write("hasty.toml", format!("timeout = '1s'\n{}", lab.text("a.toml")));
        lab.fails("ls --cluster hasty.toml", &["tenant a has", "connections to fsd1"]);

        drop((controllers, peers));
        handle.sleep(Duration::from_millis(10)).await;
        lab.client_of("a").write("/f", &data).unwrap();
    });
}

//! The target, under our own host.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};

use flashweave_fabric::host::{Data, Options};
use flashweave_fabric::{Digests, Error};
use flashweave_nvme::{Command, Portal, Status, io};
use futures_util::future::try_join_all;

use crate::support::*;

pub(crate) fn one_target() -> (Lab, Export) {
    let lab = Lab::start("--targets 1 --meta 1 --drive-size 256MiB");
    let export = Export::create(&lab, "a", "--size 64MiB --allow-any-host");
    (lab, export)
}

#[test]
fn it_serves_on_several_reactors_and_keeps_what_was_flushed() {
    let (lab, export) = one_target();
    lab.reconfigure("t1", "reactors = 3");
    exercise(&export);
    let own = export.clone();
    on_host(async move |host| {
        let (controller, namespace) = own.connect(&host, Digests::BOTH).await.unwrap();
        controller.write(namespace, 40 << 20, &random_bytes(1, 3 * MIB).into()).await.unwrap();
        let zeroes = namespace.command(io::WRITE_ZEROES, (40 << 20) + 4096, 2 * MIB).unwrap();
        controller.io_queue().execute(zeroes, Data::None).await.unwrap();
        controller.flush(namespace).await.unwrap();
    });
    lab.reconfigure("t1", "");
    on_host(async move |host| {
        let (controller, namespace) = export.connect(&host, Digests::default()).await.unwrap();
        let (mut read, mut expected) =
            (vec![1; 4 * MIB], [random_bytes(1, 3 * MIB), vec![0; MIB]].concat());
        expected[4096..][..2 * MIB].fill(0);
        controller.read(namespace, 40 << 20, &mut read).await.unwrap();
        assert!(read == expected);
    });
}

#[test]
fn a_bad_command_gets_its_status_and_the_connection_goes_on() {
    let (_lab, export) = one_target();
    on_host(async move |host| {
        let (controller, namespace) = export.connect(&host, Digests::BOTH).await.unwrap();
        let sent = |len| Data::Send(vec![0; len].into());
        let cases = [
            (Command::new(0x19, 1), sent(4096), Status::INVALID_OPCODE),
            (Command::new(io::FLUSH, 2), Data::None, Status::INVALID_NAMESPACE),
            (Command::for_blocks(io::WRITE, 1, u64::MAX, 2), sent(8192), Status::LBA_OUT_OF_RANGE),
            (
                Command::for_blocks(io::WRITE_ZEROES, 1, 16383, 2),
                Data::None,
                Status::LBA_OUT_OF_RANGE,
            ),
            (Command::for_blocks(io::WRITE, 1, 0, 2), sent(4096), Status::SGL_LENGTH_INVALID),
            (Command::for_blocks(io::WRITE, 1, 0, 257), sent(257 * 4096), Status::INVALID_FIELD),
            (Command::for_blocks(io::READ, 1, 0, 1), sent(4096), Status::SGL_TYPE_INVALID),
        ];
        for (command, data, expected) in cases {
            let outcome = controller.io_queue().execute(command, data).await;
            assert!(
                matches!(outcome, Err(Error::Status(status)) if status == expected),
                "{outcome:?} is not {expected}"
            );
        }
        controller.flush(namespace).await.unwrap();
    });
}

#[test]
fn a_namespace_admits_only_its_hosts_and_takes_its_data_with_it() {
    let lab = Lab::start("--targets 1 --meta 1 --drive-size 128MiB");
    let ours = Export::create(
        &lab,
        "ours",
        "--size 64MiB --allow-host nqn.other nqn.2026-01.org.example:host1",
    );
    let theirs = Export::create(&lab, "theirs", "--size 1MiB --allow-host nqn.other");
    lab.fails("namespace create ours --target t1 --size 1M --allow-any-host", &["already exists"]);
    lab.fails(
        "namespace create more --target t1 --size 64M --allow-any-host",
        &["No space left on t1"],
    );
    lab.fails(
        "namespace create more --target t9 --size 1M --allow-any-host",
        &["no target \"t9\""],
    );
    lab.fails("namespace create more --target t1 --size 1M --allow-host me", &["not a host NQN"]);
    assert_eq!(lab.json("namespace list").as_array().unwrap().len(), 2);
    on_host(async move |host| {
        assert!(matches!(
            theirs.connect(&host, Digests::BOTH).await,
            Err(Error::Status(Status::CONNECT_INVALID_HOST))
        ));
        let (controller, namespace) = ours.connect(&host, Digests::BOTH).await.unwrap();
        controller.write(namespace, 0, &random_bytes(1, 5 * MIB).into()).await.unwrap();
        lab.run("namespace delete ours");
        lab.run("namespace delete theirs");
        assert!(controller.flush(namespace).await.is_err());
        lab.wait_until_empty();
    });
}

#[test]
fn with_a_tiny_pool_deep_large_writes_and_a_new_connection_all_complete() {
    let (lab, export) = one_target();
    lab.reconfigure("t1", "buffer_memory = '1MiB'");
    on_host(async move |host| {
        let hosts = (0..4).map(async |n| {
            let (controller, namespace) = export.connect(&host, Digests::BOTH).await?;
            let (data, mut read) = (random_bytes(n, 16 * MIB).into(), vec![0; 16 * MIB]);
            futures_util::future::try_join(
                controller.write(namespace, n << 24, &data),
                export.connect(&host, Digests::BOTH),
            )
            .await?;
            controller.read(namespace, n << 24, &mut read).await?;
            assert!(read == data);
            Ok::<_, Error>(())
        });
        try_join_all(hosts).await.unwrap();
    });
}

#[test]
fn a_thousand_connects_and_drops_leak_nothing() {
    let (lab, export) = one_target();
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", lab.pid("t1"))).unwrap().count();
    let (before, own) = (descriptors(), export.clone());
    on_host(async move |host| {
        let data = random_bytes(1, MIB).into();
        for _ in 0..1000 {
            let (controller, namespace) = own.connect(&host, Digests::BOTH).await.unwrap();
            // Each goes with a write under way, for which the target may have set a buffer aside.
            futures_util::future::select(
                Box::pin(controller.write(namespace, 0, &data)),
                Box::pin(controller.flush(namespace)),
            )
            .await;
        }
    });
    wait_until("the connections are closed", || descriptors() <= before);
    exercise(&export);
}

/// Passes bytes on in pieces of any size. If `damage` is set, now and then it flips a bit or closes.
fn proxy(target: SocketAddr, damage: bool) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for (seed, near) in (0..).step_by(2).zip(listener.incoming().flatten()) {
            let far = TcpStream::connect(target).unwrap();
            for (seed, mut from, mut to) in
                [(seed, near.try_clone().unwrap(), far.try_clone().unwrap()), (seed + 1, far, near)]
            {
                to.set_nodelay(true).unwrap();
                std::thread::spawn(move || {
                    let (mut random, mut buffer) = (fastrand::Rng::with_seed(seed), [0; 16384]);
                    while let Ok(len @ 1..) = from.read(
                        &mut buffer
                            [..(1 + random.usize(0..16384)).div_ceil(1 << random.u32(0..14))],
                    ) {
                        if damage && random.u32(0..150) == 0 {
                            buffer[random.usize(0..len)] ^= 1 << random.u32(0..8);
                        }
                        if damage && random.u32(0..1000) == 0
                            || to.write_all(&buffer[..len]).is_err()
                        {
                            break;
                        }
                    }
                    _ = (to.shutdown(Shutdown::Both), from.shutdown(Shutdown::Both));
                });
            }
        }
    });
    address
}

#[test]
fn pdus_may_be_split_at_any_byte() {
    let (_lab, export) = one_target();
    exercise(&Export { portal: Portal::tcp(proxy(export.portal.address, false)), ..export });
}

#[test]
fn flipped_bits_and_cut_connections_give_errors_and_never_wrong_data() {
    let (_lab, clean) = one_target();
    let noisy = Export { portal: Portal::tcp(proxy(clean.portal.address, true)), ..clean.clone() };
    on_host(async move |host| {
        let (checker, checked) = clean.connect(&host, Digests::BOTH).await.unwrap();
        let mut outcomes = [0; 3];
        for round in 0..400 {
            let (offset, data) =
                (round << 17, random_bytes(round, 4096 * (1 + round as usize % 13)));
            let mut read = vec![0; data.len()];
            let attempt = async {
                let patience = std::time::Duration::from_secs(1);
                let (controller, namespace) =
                    attach(&host, Options { digests: Digests::BOTH, patience, ..noisy.options(1) })
                        .await?;
                controller.write(namespace, offset, &data.clone().into()).await?;
                controller.read(namespace, offset, &mut read).await
            };
            let outcome = attempt.await;
            assert!(outcome.is_err() || read == data);
            checker.read(checked, offset, &mut read).await.unwrap();
            assert!(read.chunks(4096).zip(data.chunks(4096)).all(|(stored, sent)| stored == sent || outcome.is_err() && stored == [0; 4096]));
            outcomes[match outcome {
                Ok(()) => 0,
                Err(Error::Status(Status::TRANSIENT_TRANSPORT_ERROR)) => 1,
                Err(_) => 2,
            }] += 1;
        }
        assert!(
            outcomes.iter().all(|&count| count > 0),
            "successes, bad data digests and lost connections: {outcomes:?}"
        );
    });
}

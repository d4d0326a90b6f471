//! One suite for both engines. The `spdk` half runs a real `nvmf_tgt`, or says that it was skipped.

use std::time::Duration;

use flashweave_fabric::host::{Data, Host, Options};
use flashweave_fabric::{Digests, Error};
use flashweave_nvme::fabrics::DISCOVERY_NQN;
use flashweave_nvme::identify::{self, cns};
use flashweave_nvme::log::{self, Event};
use flashweave_nvme::reservation::{Kind, Report};
use flashweave_nvme::{Command, Portal, Status, admin, io};
use flashweave_proto::{
    Admit, AdmitWriter, AdmittedWriter, AmendAllowList, Code, GroupId, KeyId, ShardVersion,
    TenantId,
};
use flashweave_reactor::{Reactor, Spin};
use flashweave_rpc::Peer;
use futures_util::future::{join, join_all};
use zerocopy::{FromBytes, IntoBytes};

use crate::support::*;

on_both_engines! {
    data_and_identifiers_outlast_a_restart,
    files_outlast_the_death_of_a_target_and_give_their_space_back,
    a_fenced_writer_is_shut_out_for_good_and_none_outlasts_a_restart,
    reused_space_reads_as_zeros,
    a_namespace_grows_and_its_host_is_told,
    hosts_are_allowed_and_removed_while_they_are_connected,
    compare_tells_equal_blocks_from_others,
    a_reservation_shuts_others_out_and_can_outlast_a_restart,
    two_addresses_lead_to_one_namespace_and_discovery_stays_usable,
    a_drive_with_other_data_is_refused_and_left_alone,
}

pub(crate) fn lab(engine: &str) -> Lab {
    Lab::start(&format!("--targets 1 --meta 1 --drive-size 128MiB --engine {engine}"))
}

fn data_and_identifiers_outlast_a_restart(engine: &str) {
    let lab = lab(engine);
    assert_eq!(lab.node("t1").engine.as_deref(), Some(engine));
    let exports =
        ["a", "b"].map(|name| Export::create(&lab, name, "--size 48MiB --allow-any-host"));
    exercise(&exports[0]);
    on_host(async move |host| {
        let identities = async || {
            let mut all = Vec::new();
            for export in &exports {
                let (controller, _) = export.connect_as(&host, 1).await.unwrap();
                let namespace: identify::Namespace = identify(&controller, cns::NAMESPACE, 1).await;
                all.push((
                    namespace.nguid,
                    identify::<identify::Controller>(&controller, cns::CONTROLLER, 0).await.sn,
                ));
            }
            all
        };
        let (before, data) = (identities().await, random_bytes(1, 3 * MIB));
        assert!(before[0].0 != before[1].0 && before[0].1 != before[1].1 && before[0].0 != [0; 16]);
        let shown = lab.json("namespace show a")["uuid"].as_str().unwrap().replace('-', "");
        assert_eq!(u128::from_str_radix(&shown, 16).unwrap().to_be_bytes(), before[0].0);

        let counted = || lab.node("t1").drives[0].counters.unwrap();
        let (attached, start) = (exports[1].connect_as(&host, 1).await.unwrap(), counted());
        write(&attached, 4096, &data).await.unwrap();
        attached.0.flush(attached.1).await.unwrap();
        read(&attached, 0, 8192).await;
        let end = counted();
        assert_eq!(
            (end.written_bytes - start.written_bytes, end.reads - start.reads),
            (3 * MIB as u64, 1)
        );

        lab.reconfigure("t1", "");
        assert_eq!(identities().await, before);
        assert!(
            read(&exports[1].connect_as(&host, 1).await.unwrap(), 4096, data.len()).await == data
        );
    });
}

fn files_outlast_the_death_of_a_target_and_give_their_space_back(engine: &str) {
    let lab = Lab::start(&format!("--targets 2 --meta 1 --drive-size 128MiB --engine {engine}"));
    let (client, data) = (lab.client(), random_bytes(1, 20 * MIB + 3));
    client.write("/f", &data).unwrap();
    for target in ["t1", "t2"] {
        lab.kill(&[target]);
        assert!(client.read("/f").unwrap() == data);
        lab.run("up");
    }
    client.write("/f", &data[1..]).unwrap();
    assert!(lab.client().read("/f").unwrap() == data[1..]);
    lab.run("rm fw:/f");
    drop(client);
    lab.wait_until_empty();
}

/// The test plays `fsd`.
fn a_fenced_writer_is_shut_out_for_good_and_none_outlasts_a_restart(engine: &str) {
    let (lab, reactor) = (lab(engine), Reactor::new(Spin::NEVER).unwrap());
    let handle = reactor.handle().clone();
    reactor.block_on(async move {
        let (host, patience) = (Host::new(&handle), Duration::from_secs(60));
        let nodes = lab.credentials(None);
        let map = lab.map(&handle, &nodes).await;
        lab.kill(&["fsd1"]);
        let info = &map.targets[0].info;
        let files = Export::new(
            info.portals()[0],
            &map.cluster.files_nqn(map.targets[0].id, TenantId::DEFAULT),
        );
        let connect = async |nqn: String| {
            attach(
                &host,
                Options {
                    secret: Some(map.pass.secret(&nqn)),
                    host_nqn: nqn,
                    host_id: None,
                    ..files.options(9)
                },
            )
            .await
        };
        let as_writer =
            async |n: u64| connect(map.cluster.writer_nqn(GroupId::ROOT_SHARD, n.into())).await;
        let admit = async |version, hosts: &[u64]| {
            let (list, writers) = (
                ShardVersion { shard: GroupId::ROOT_SHARD, version },
                hosts.iter().map(|&n| AdmittedWriter { writer: n.into(), owner: None }).collect(),
            );
            let call = Admit {
                cluster_id: map.cluster.id,
                target: "t1".into(),
                list,
                writers,
                leases: None,
            };
            let target = Peer::new(&handle, info.manage_address.parse().unwrap(), &nodes);
            target
                .call(GroupId::REGISTRY, call, patience)
                .await
                .map(drop)
                .map_err(|failure| failure.code())
        };
        let as_reader = async || connect(map.cluster.reader_nqn(KeyId::NODES)).await;

        assert_eq!(status(as_writer(1).await), Status::CONNECT_INVALID_HOST);
        admit(100, &[1, 2]).await.unwrap();
        let (victim, bystander) = (as_writer(1).await.unwrap(), as_writer(2).await.unwrap());
        write(&victim, 0, &[1; 8 * MIB]).await.unwrap();
        let flood = join_all((0..8).map(async |n| {
            let mut round = 0u8;
            while write(&victim, n * MIB, &vec![round; MIB]).await.is_ok() {
                round = round.wrapping_add(1);
            }
        }));
        let fence = async {
            admit(101, &[2]).await.unwrap();
            write(&bystander, 0, &vec![0xee; 8 * MIB]).await.unwrap();
        };
        join(flood, fence).await;
        bystander.0.flush(bystander.1).await.unwrap();
        assert!(read(&as_reader().await.unwrap(), 0, 8 * MIB).await == vec![0xee; 8 * MIB]);
        assert_eq!(status(as_writer(1).await), Status::CONNECT_INVALID_HOST);
        assert_eq!(admit(100, &[1, 2]).await, Err(Code::Stale));

        lab.kill(&["t1"]);
        let mut restarted = lab
            .command("targetd --config lab/t1/targetd.toml")
            .stderr(std::process::Stdio::null())
            .spawn()
            .unwrap();
        while admit(0, &[]).await != Err(Code::Stale) {
            assert!(restarted.try_wait().unwrap().is_none());
            handle.sleep(Duration::from_millis(10)).await;
        }
        assert_eq!(status(as_writer(2).await), Status::CONNECT_INVALID_HOST);
        assert!(read(&as_reader().await.unwrap(), 0, 8 * MIB).await == vec![0xee; 8 * MIB]);
        assert_eq!(admit(100, &[1, 2]).await, Err(Code::Stale));
        admit(101, &[2]).await.unwrap();
        as_writer(2).await.unwrap();

        let target = Peer::new(&handle, info.manage_address.parse().unwrap(), &nodes);
        let at = |version| ShardVersion { shard: GroupId::ROOT_SHARD, version };
        let newcomer = AdmitWriter {
            cluster_id: map.cluster.id,
            target: "t1".into(),
            list: at(103),
            writer: AdmittedWriter { writer: 3.into(), owner: None },
            leases: None,
        };
        target.call(GroupId::REGISTRY, newcomer.clone(), patience).await.unwrap();
        let victim = as_writer(3).await.unwrap();
        admit(102, &[2]).await.unwrap();
        write(&victim, 0, &[3; MIB]).await.unwrap();
        let amend = AmendAllowList {
            cluster_id: map.cluster.id,
            target: "t1".into(),
            list: at(104),
            since: 102,
            removed: vec![3.into()],
            ..AmendAllowList::default()
        };
        target.call(GroupId::REGISTRY, amend, patience).await.unwrap();
        assert!(write(&victim, 0, &[4; MIB]).await.is_err());
        target.call(GroupId::REGISTRY, newcomer, patience).await.unwrap();
        assert_eq!(status(as_writer(3).await), Status::CONNECT_INVALID_HOST);
        as_writer(2).await.unwrap();
        restarted.kill().and_then(|()| restarted.wait()).unwrap();
    });
}

fn reused_space_reads_as_zeros(engine: &str) {
    for kind in ["file", "memory"] {
        reuse_space(lab(&format!("{engine} --drive {kind}")));
    }
}

fn reuse_space(lab: Lab) {
    // Each namespace takes nearly all of the drive, so it must get allocation units that the last one had.
    const LEN: usize = 100 * MIB;
    on_host(async move |host| {
        let touch_and_check = async |attached: &Attached| {
            for cluster in 0..LEN / MIB {
                write(attached, cluster * MIB + 8192, &[0; 4096]).await.unwrap();
            }
            assert!(read(attached, 0, LEN).await == vec![0; LEN]);
        };
        let attach_new = async |name| {
            Export::create(&lab, name, "--size 100MiB --allow-any-host")
                .connect_as(&host, 1)
                .await
                .unwrap()
        };
        let first = attach_new("first").await;
        write(&first, 0, &vec![0x5a; LEN]).await.unwrap();
        first.0.deallocate(first.1, &[0..MIB as u64, MIB as u64..LEN as u64]).await.unwrap();
        assert_eq!(lab.node("t1").drives[0].mapped_bytes, Some(0));
        touch_and_check(&first).await;
        write(&first, 0, &vec![0x5a; LEN]).await.unwrap();
        let zeroes = first.1.command(io::WRITE_ZEROES, 4096, 8192).unwrap();
        first.0.io_queue().execute(zeroes, Data::None).await.unwrap();
        assert_eq!(
            read(&first, 0, 16384).await,
            [[0x5a; 4096], [0; 4096], [0; 4096], [0x5a; 4096]].concat()
        );
        lab.run("namespace delete first");
        touch_and_check(&attach_new("second").await).await;
    });
}

fn a_namespace_grows_and_its_host_is_told(engine: &str) {
    let lab = lab(engine);
    let export = Export::create(&lab, "a", "--size 8MiB --allow-any-host");
    lab.fails("namespace grow a --size 7MiB", &["cannot shrink"]);
    lab.fails("namespace grow a --size 1TiB", &["No space left on t1"]);
    lab.fails("namespace grow b --size 9MiB", &["no namespace \"b\""]);
    on_host(async move |host| {
        let attached = export.connect_as(&host, 1).await.unwrap();
        let controller = &attached.0;
        enable_events(controller, Event::NamespaceChanged.enable_bit().unwrap()).await;
        for mebibytes in [9, 40] {
            let last_block = mebibytes * MIB - 4096;
            assert_eq!(
                status(write(&attached, last_block, &[7; 4096]).await),
                Status::LBA_OUT_OF_RANGE
            );
            let grow = async {
                identify::<identify::Controller>(controller, cns::CONTROLLER, 0).await;
                lab.run(&format!("namespace grow a --size {mebibytes}MiB"));
            };
            assert_eq!(
                join(next_event(controller), grow).await.0.unwrap(),
                Event::NamespaceChanged.result()
            );
            assert_eq!(
                log_page::<[u32; 1024]>(controller, log::CHANGED_NAMESPACES).await[..2],
                [1, 0]
            );
            let namespace: identify::Namespace = identify(controller, cns::NAMESPACE, 1).await;
            assert_eq!(namespace.nsze.get(), mebibytes as u64 * 256);
            write(&attached, last_block, &[7; 4096]).await.unwrap();
        }
        controller.flush(attached.1).await.unwrap();
        lab.reconfigure("t1", "");
        assert_eq!(
            read(&export.connect_as(&host, 1).await.unwrap(), 40 * MIB - 4096, 4096).await,
            [7; 4096]
        );
        assert_eq!(lab.status().used_bytes, 40 * MIB as u64);
    });
}

fn hosts_are_allowed_and_removed_while_they_are_connected(engine: &str) {
    let lab = lab(engine);
    let export = Export::create(&lab, "a", "--size 8MiB");
    on_host(async move |host| {
        assert_eq!(status(export.connect_as(&host, 1).await), Status::CONNECT_INVALID_HOST);
        lab.run(&format!("namespace allow a {} {}", host_nqn(1), host_nqn(2)));
        let export = export.with_secrets(&lab, "a");
        let is_refused = async |number| {
            status(export.connect_as(&host, number).await) == Status::CONNECT_INVALID_HOST
        };
        let works = async |attached: &Attached| write(attached, 0, &[1; 4096]).await.is_ok();
        let [one, two] = [
            export.connect_as(&host, 1).await.unwrap(),
            export.connect_as(&host, 2).await.unwrap(),
        ];
        lab.run(&format!("namespace disallow a {}", host_nqn(2)));
        assert!(works(&one).await && !works(&two).await && is_refused(2).await);
        lab.fails(&format!("namespace disallow a {}", host_nqn(2)), &["is not among the hosts"]);

        lab.run("namespace allow a --any-host");
        lab.fails(&format!("namespace disallow a {}", host_nqn(1)), &["admits any host"]);
        let stranger = export.connect_as(&host, 3).await.unwrap();
        lab.run("namespace disallow a --any-host");
        assert!(works(&one).await && !works(&stranger).await && is_refused(3).await);

        lab.run("namespace allow a --any-host");
        let odd = attach(&host, Options { host_nqn: "nqn.odd".into(), ..export.options(4) })
            .await
            .unwrap();
        lab.run("namespace disallow a --any-host");
        assert!(!works(&odd).await);

        lab.reconfigure("t1", "");
        assert!(works(&export.connect_as(&host, 1).await.unwrap()).await && is_refused(2).await);
    });
}

fn compare_tells_equal_blocks_from_others(engine: &str) {
    let lab = lab(engine);
    let export = Export::create(&lab, "a", "--size 8MiB --allow-any-host");
    on_host(async move |host| {
        let attached = export.connect(&host, Digests::BOTH).await.unwrap();
        // It starts in a cluster that was written, and ends in one that was not.
        let (offset, mut expected) = (MIB - 8192, [random_bytes(1, 8192), vec![0; 4096]].concat());
        write(&attached, offset, &expected[..8192]).await.unwrap();
        let compare = async |data: &[u8]| {
            let command = attached.1.command(io::COMPARE, offset as u64, data.len()).unwrap();
            status(attached.0.io_queue().execute(command, Data::Send(data.to_vec().into())).await)
        };
        assert_eq!(compare(&expected).await, Status::SUCCESS);
        for at in [0, 8191, 12287] {
            expected[at] ^= 1;
            assert_eq!(compare(&expected).await, Status::COMPARE_FAILURE);
            expected[at] ^= 1;
        }
    });
}

pub(crate) async fn reserve(
    attached: &Attached,
    opcode: u8,
    cdw10: u32,
    keys: [u64; 2],
) -> Result<u64, Error> {
    let data = &keys.as_bytes()[..if opcode == io::RESERVATION_RELEASE { 8 } else { 16 }];
    attached
        .0
        .io_queue()
        .execute(command(opcode, 1, cdw10, 0), Data::Send(data.to_vec().into()))
        .await
}

fn a_reservation_shuts_others_out_and_can_outlast_a_restart(engine: &str) {
    const PERSIST: u32 = 3 << 30;
    const PREEMPT_AND_ABORT: u32 = 2;
    let lab = lab(engine);
    let export = Export::create(&lab, "a", "--size 8MiB --allow-any-host");
    on_host(async move |host| {
        let both = async || {
            [export.connect_as(&host, 1).await.unwrap(), export.connect_as(&host, 2).await.unwrap()]
        };
        let may_write = async |attached| match status(write(attached, 0, &[1; 4096]).await) {
            Status::RESERVATION_CONFLICT => false,
            other => other == Status::SUCCESS || panic!("{other}"),
        };
        let (kind, [one, two]) = ((Kind::WriteExclusive as u32) << 8, &both().await);
        reserve(one, io::RESERVATION_REGISTER, PERSIST, [0, 11]).await.unwrap();
        reserve(two, io::RESERVATION_REGISTER, PERSIST, [0, 22]).await.unwrap();
        reserve(one, io::RESERVATION_ACQUIRE, kind, [11, 0]).await.unwrap();
        assert!(may_write(one).await && !may_write(two).await);
        assert_eq!(
            status(two.0.deallocate(two.1, &[0..4096, 4096..8192]).await),
            Status::RESERVATION_CONFLICT
        );
        assert_eq!(read(two, 0, 4096).await, [1; 4096]);

        let preempt = reserve(two, io::RESERVATION_ACQUIRE, kind | PREEMPT_AND_ABORT, [22, 11]);
        let (event, preempted) = join(next_event(&one.0), preempt).await;
        assert_eq!(
            (event.unwrap(), status(preempted)),
            (Event::ReservationNotice.result(), Status::SUCCESS)
        );
        let notice: log::ReservationNotice = log_page(&one.0, log::RESERVATION).await;
        assert_eq!((notice.kind, notice.nsid.get()), (1, 1));
        assert!(!may_write(one).await && may_write(two).await);

        lab.reconfigure("t1", "");
        let [one, two] = &both().await;
        assert!(!may_write(one).await && may_write(two).await);
        let mut report = [0; 128];
        one.0
            .io_queue()
            .execute(command(io::RESERVATION_REPORT, 1, 31, 1), Data::Receive(&mut report, 128))
            .await
            .unwrap();
        let header = Report::read_from_prefix(&report).unwrap().0;
        assert_eq!(
            (header.kind, header.registrants.get(), header.persists, report[72]),
            (1, 1, 1, 22)
        );
        reserve(two, io::RESERVATION_RELEASE, kind, [22, 0]).await.unwrap();
        assert!(may_write(one).await);
    });
}

fn two_addresses_lead_to_one_namespace_and_discovery_stays_usable(engine: &str) {
    let lab = lab(engine);
    lab.add_address();
    let exports =
        Export::all(&lab.json("namespace create a --target t1 --size 8MiB --allow-any-host"));
    Export::create(&lab, "hidden", &format!("--size 8MiB --allow-host {}", host_nqn(2)));
    let mut discovery =
        raw::Queue::admin(&Export { nqn: DISCOVERY_NQN.into(), ..exports[1].clone() }, 2000);
    // Three keep-alive periods, by the clock that the target goes by too.
    for _ in 0..24 {
        std::thread::sleep(Duration::from_millis(250));
        discovery.run(Command::new(admin::KEEP_ALIVE, 0), 0).outcome().unwrap();
    }
    discovery
        .run(command(admin::GET_LOG_PAGE, 0, u32::from(log::DISCOVERY) | 2047 << 16, 0), 8192)
        .outcome()
        .unwrap();
    let found = subsystems_in(&discovery.data);
    assert_eq!(found, exports.iter().map(|it| (it.portal, it.nqn.clone())).collect::<Vec<_>>());

    on_host(async move |host| {
        write(&exports[0].connect_as(&host, 1).await.unwrap(), 0, &[3; 4096]).await.unwrap();
        assert_eq!(read(&exports[1].connect_as(&host, 1).await.unwrap(), 0, 4096).await, [3; 4096]);
        let closed = Portal::tcp(
            (std::net::Ipv4Addr::new(127, 0, 0, 3), exports[0].portal.address.port()).into(),
        );
        for _ in 0..8 {
            let options =
                Options { portals: vec![closed, exports[1].portal], ..exports[0].options(1) };
            assert_eq!(attach(&host, options).await.unwrap().0.portal(), exports[1].portal);
        }
    });
}

fn a_drive_with_other_data_is_refused_and_left_alone(engine: &str) {
    let lab = lab(engine);
    lab.client().write("/f", random_bytes(1, MIB)).unwrap();
    lab.run("down");
    let config = lab.text("lab/t1/targetd.toml");
    let refused = |old: &str, new: &str, words: &str| {
        lab.write("lab/t1/other.toml", config.replace(old, new));
        lab.fails("targetd --config lab/t1/other.toml", &[words]);
    };
    lab.write("lab/t1/foreign.img", [vec![0; 20 * MIB], vec![1; 100]].concat());
    refused("d0.img", "foreign.img", "not Flashweave's");
    assert_eq!(
        lab.read("lab/t1/foreign.img").iter().map(|&byte| u32::from(byte)).sum::<u32>(),
        100
    );
    refused("cluster = \"lab", "cluster = \"other", "belongs to cluster \"lab");
    if is_on_path("nvmf_tgt") {
        let other = if engine == "spdk" { "native" } else { "spdk" };
        refused(engine, other, &format!("formatted by the {engine} engine"));
    }
    lab.run("up");
    assert!(lab.client().read("/f").unwrap() == random_bytes(1, MIB));
}

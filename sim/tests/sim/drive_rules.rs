//! The rules of `docs/internals/safety.md` that a target keeps.

use std::time::Duration;

use flashweave_fabric::Error;
use flashweave_fabric::host::Data;
use flashweave_nvme::{Status, io};
use flashweave_proto::*;
use flashweave_rpc::Peer;
use flashweave_sim::node_credentials;
use futures_lite::future;

use crate::harness::*;

const HOST: &str = "nqn.2026-01.org.example:host";

#[test]
fn rule_2_a_flush_saves_the_map_with_the_data() {
    simulate(8, ONE_TARGET, async |sim| {
        let (writer, _) = sim.lease().await;
        let (controller, namespace) = sim.connect_as(Some(writer)).await.unwrap();
        controller.write(namespace, 4096, &filled(7, 2 * MIB)).await.unwrap();
        controller.flush(namespace).await.unwrap();
        sim.cycle_power(&[sim.target]).await;
        let (controller, namespace) = sim.connect_as(None).await.unwrap();
        assert!(read(&controller, namespace, 4096, 2 * MIB).await == filled(7, 2 * MIB));
    });
}

#[test]
fn rule_2_a_write_with_fua_needs_no_flush() {
    simulate(8, ONE_TARGET, async |sim| {
        let nqn = sim.block_namespace("a", 4).await.unwrap();
        let (controller, namespace) = sim.connect(&nqn, HOST).await.unwrap();
        controller.write(namespace, 0, &filled(1, MIB)).await.unwrap();
        let mut command = namespace.command(io::WRITE, 0, MIB).unwrap();
        command.cdw12 |= io::FUA;
        controller.io_queue().execute(command, Data::Send(filled(2, MIB))).await.unwrap();
        sim.cycle_power(&[sim.target]).await;
        let (controller, namespace) = sim.connect(&nqn, HOST).await.unwrap();
        assert!(read(&controller, namespace, 0, MIB).await == filled(2, MIB));
    });
}

#[test]
fn a_block_hosts_answered_writes_survive_the_targets_process() {
    simulate(4, ONE_TARGET, async |sim| {
        let nqn = sim.block_namespace("a", 4).await.unwrap();
        let (controller, namespace) = sim.connect(&nqn, HOST).await.unwrap();
        controller.write(namespace, 0, &filled(1, 3 * MIB)).await.unwrap();
        sim.cluster.kill(sim.target);
        sim.cluster.restart_dead().await;
        let (controller, namespace) = sim.connect(&nqn, HOST).await.unwrap();
        assert!(read(&controller, namespace, 0, 3 * MIB).await == filled(1, 3 * MIB));
    });
}

#[test]
fn rule_2_a_failed_sync_fails_the_drive_and_its_segments_are_sealed() {
    simulate(1, ONE_TARGET, async |sim| {
        let (writer, segment) = sim.lease().await;
        let (controller, namespace) = sim.connect_as(Some(writer)).await.unwrap();
        controller.write(namespace, 0, &filled(7, MIB)).await.unwrap();
        sim.cluster.disk(sim.target).fail_next_sync();
        assert!(controller.flush(namespace).await.is_err());
        assert!(
            controller.flush(namespace).await.is_err(),
            "a second flush vouched for what the first had lost"
        );
        assert!(
            sim.cluster.status().await.targets[0].report.as_ref().unwrap().drives[0]
                .failure
                .is_some()
        );
        sim.sleep(2.0).await;
        assert_eq!(
            code(sim.engine.query(Renew { writer: Some(writer), ..Renew::default() }).await),
            Some(Code::LeaseLost)
        );
        assert_eq!(
            code(sim.engine.change(append_block("/f", writer, &segment, 0)).await),
            Some(Code::LeaseLost)
        );
    });
}

#[test]
fn rule_3_a_deallocated_cluster_never_shows_its_next_owners_data_or_its_own() {
    simulate(24, ONE_TARGET, async |sim| {
        let first_nqn = sim.block_namespace("first", 16).await.unwrap();
        let (first, first_namespace) = sim.connect(&first_nqn, HOST).await.unwrap();
        let whole = Vec::from_iter(Some(0..16 << 20));
        // More than the drive has, so whichever allocation units go out next have been the first owner's.
        for _ in 0..2 {
            first.deallocate(first_namespace, &whole).await.unwrap();
            first.write(first_namespace, 0, &filled(1, 16 * MIB)).await.unwrap();
            first.flush(first_namespace).await.unwrap();
        }
        let (writer, segment) = sim.lease().await;
        let (second, namespace) = sim.connect_as(Some(writer)).await.unwrap();
        first.deallocate(first_namespace, &whole).await.unwrap();
        for offset in segment.strips().next().unwrap().bytes().step_by(MIB) {
            second.write(namespace, offset, &filled(2, 4096)).await.unwrap();
        }
        assert!(!read(&second, namespace, 0, 24 * MIB).await.contains(&1));
        sim.cycle_power(&[sim.target]).await;
        let (first, first_namespace) = sim.connect(&first_nqn, HOST).await.unwrap();
        assert!(!read(&first, first_namespace, 0, 16 * MIB).await.contains(&2));
        let (second, namespace) = sim.connect_as(None).await.unwrap();
        assert!(!read(&second, namespace, 0, 24 * MIB).await.contains(&1));
    });
}

#[test]
fn rule_3_data_that_a_crash_left_unmapped_is_never_shown() {
    simulate(24, ONE_TARGET, async |sim| {
        let (writer, _) = sim.lease().await;
        let (controller, namespace) = sim.connect_as(Some(writer)).await.unwrap();
        controller.write(namespace, 0, &filled(1, 2 * MIB)).await.unwrap();
        sim.cluster.kill(sim.target);
        sim.cluster.restart_dead().await;
        let nqn = sim.block_namespace("next", 4).await.unwrap();
        let (controller, namespace) = sim.connect(&nqn, HOST).await.unwrap();
        // The first sync after the cluster is zeroed and mapped keeps any part of the cache.
        sim.cluster.disk(sim.target).fail_next_sync();
        assert!(controller.write(namespace, 0, &filled(2, 4096)).await.is_err());
        sim.cycle_power(&[sim.target]).await;
        let (controller, namespace) = sim.connect(&nqn, HOST).await.unwrap();
        assert!(!read(&controller, namespace, 0, MIB).await.contains(&1));
    });
}

#[test]
fn rule_3_a_cluster_is_not_given_out_while_a_write_to_it_is_on_the_drive() {
    simulate(1, ONE_TARGET, async |sim| {
        let nqn = sim.block_namespace("a", 4).await.unwrap();
        let (controller, namespace) = sim.connect(&nqn, HOST).await.unwrap();
        controller.write(namespace, 0, &filled(1, 4096)).await.unwrap();
        sim.cluster.disk(sim.target).hold_next_write();
        let (data, range) = (filled(1, 4096), Vec::from_iter(Some(0..1 << 20)));
        let deallocate = async {
            sim.sleep(1.0).await;
            let mut deallocating = Box::pin(controller.deallocate(namespace, &range));
            assert!(sim.handle.timeout(Duration::from_secs(5), &mut deallocating).await.is_none());
            sim.cluster.disk(sim.target).release();
            deallocating.await
        };
        future::try_zip(controller.write(namespace, 0, &data), deallocate).await.unwrap();
    });
}

#[test]
fn rule_7_only_an_admitted_writer_may_connect_and_a_reader_may_not_write() {
    simulate(1, ONE_TARGET, async |sim| {
        let is_refused =
            |outcome| matches!(outcome, Err(Error::Status(Status::CONNECT_INVALID_HOST)));
        let without_lease = sim.engine.change(OpenWriter {}).await.unwrap();
        let (writer, _) = sim.lease().await;
        assert!(is_refused(sim.connect_as(Some(without_lease)).await));
        assert!(sim.connect_as(Some(writer)).await.is_ok());
        sim.engine.change(EndWriter { writer, confirmed: true }).await.unwrap();
        sim.sleep(2.0).await;
        assert!(is_refused(sim.connect_as(Some(writer)).await));
        assert!(sim.lease().await.0 > writer);

        let (reader, namespace) = sim.connect_as(None).await.unwrap();
        assert!(matches!(
            reader.write(namespace, 0, &filled(1, 4096)).await,
            Err(Error::Status(Status::WRITE_PROTECTED))
        ));
        assert!(matches!(
            reader.deallocate(namespace, &Vec::from_iter(Some(0..4096))).await,
            Err(Error::Status(Status::WRITE_PROTECTED))
        ));
    });
}

async fn manage<R: Rpc>(sim: &Sim, call: R) -> Result<R::Reply, Failure> {
    Peer::new(&sim.handle, sim.cluster.rpc_address(sim.target), &node_credentials())
        .call(GroupId::REGISTRY, call, Duration::from_secs(100))
        .await
}

fn admitted(sim: &Sim, writer: u64) -> AdmittedWriter {
    let key = KeyId::from(sim.engine.key().public());
    AdmittedWriter { writer: writer.into(), owner: Some(Owner { key, ..Owner::NODES }) }
}

async fn admit(
    sim: &Sim,
    cluster: &Cluster,
    version: u64,
    writers: &[u64],
) -> Result<TargetReport, Failure> {
    let admit = Admit {
        cluster_id: cluster.id,
        target: format!("t{}", sim.target),
        list: ShardVersion { shard: GroupId::ROOT_SHARD, version },
        writers: writers.iter().map(|&it| admitted(sim, it)).collect(),
        leases: None,
    };
    manage(sim, admit).await
}

async fn admit_one(sim: &Sim, cluster: &Cluster, version: u64, writer: u64) -> Option<Code> {
    let admit = AdmitWriter {
        cluster_id: cluster.id,
        target: format!("t{}", sim.target),
        list: ShardVersion { shard: GroupId::ROOT_SHARD, version },
        writer: admitted(sim, writer),
        leases: None,
    };
    code(manage(sim, admit).await)
}

async fn remove_some(
    sim: &Sim,
    cluster: &Cluster,
    [since, version]: [u64; 2],
    removed: &[u64],
) -> Option<Code> {
    let amend = AmendAllowList {
        cluster_id: cluster.id,
        target: format!("t{}", sim.target),
        list: ShardVersion { shard: GroupId::ROOT_SHARD, version },
        since,
        removed: removed.iter().map(|&it| it.into()).collect(),
        ..AmendAllowList::default()
    };
    code(manage(sim, amend).await)
}

#[test]
fn rule_8_no_late_call_undoes_an_amendment_or_an_admission_even_after_a_restart() {
    simulate(2, ONE_TARGET, async |sim| {
        let cluster = &sim.engine.fresh_map().await.unwrap().cluster.clone();
        let is_in = async |writer: u64| sim.connect_as(Some(writer.into())).await.is_ok();
        sim.world.partition(sim.cluster.fsds()[0], sim.target);
        admit(sim, cluster, 1000, &[]).await.unwrap();
        assert_eq!(admit_one(sim, cluster, 1002, 5).await, None);
        admit(sim, cluster, 1001, &[]).await.unwrap();
        assert!(is_in(5).await, "a list from before its admission has removed it");

        assert_eq!(remove_some(sim, cluster, [1002, 1003], &[5]).await, Some(Code::NotFound));
        assert_eq!(remove_some(sim, cluster, [1001, 1003], &[5]).await, None);
        assert_eq!(admit_one(sim, cluster, 1002, 5).await, None);
        assert!(!is_in(5).await);
        let other = &Cluster::with_id(cluster.id ^ 1);
        assert_eq!(admit_one(sim, other, 1009, 5).await, Some(Code::NotFound));

        sim.cluster.cut_power(sim.target);
        sim.cluster.revive(sim.target);
        sim.sleep(2.0).await;
        assert_eq!(admit_one(sim, cluster, 1002, 5).await, Some(Code::NotFound));
        assert_eq!(remove_some(sim, cluster, [1003, 1004], &[]).await, Some(Code::NotFound));
        assert_eq!(code(admit(sim, cluster, 1002, &[5]).await), Some(Code::Stale));
        assert!(!is_in(5).await);
    });
}

#[test]
fn rule_8_an_amendment_is_answered_only_when_the_removed_hosts_commands_have_drained() {
    simulate(1, ONE_TARGET, async |sim| {
        let cluster = sim.engine.fresh_map().await.unwrap().cluster.clone();
        sim.world.partition(sim.cluster.fsds()[0], sim.target);
        admit(sim, &cluster, 1000, &[5]).await.unwrap();
        let (controller, namespace) = sim.connect_as(Some(5.into())).await.unwrap();
        sim.cluster.disk(sim.target).hold_next_write();
        let data = filled(1, 4096);
        let fence = async {
            sim.sleep(1.0).await;
            let mut fencing = Box::pin(remove_some(sim, &cluster, [1000, 1001], &[5]));
            assert!(sim.handle.timeout(Duration::from_secs(5), &mut fencing).await.is_none());
            assert_eq!(admit_one(sim, &cluster, 1002, 6).await, None, "a newcomer does not wait");
            sim.cluster.disk(sim.target).release();
            assert_eq!(fencing.await, None);
        };
        assert!(future::zip(controller.write(namespace, 0, &data), fence).await.0.is_err());
    });
}

#[test]
fn rule_8_a_target_restarts_with_its_version_and_readers_but_no_writers() {
    simulate(4, ONE_TARGET, async |sim| {
        let cluster = sim.engine.fresh_map().await.unwrap().cluster.clone();
        sim.world.partition(sim.cluster.fsds()[0], sim.target);
        admit(sim, &cluster, 1000, &[5]).await.unwrap();
        assert_eq!(code(admit(sim, &cluster, 999, &[4]).await), Some(Code::Stale));
        sim.cluster.cut_power(sim.target);
        sim.cluster.revive(sim.target);
        sim.sleep(2.0).await;
        assert!(sim.connect_as(None).await.is_ok());
        assert!(sim.connect_as(Some(5.into())).await.is_err());
        assert_eq!(code(admit(sim, &cluster, 999, &[4]).await), Some(Code::Stale));
        admit(sim, &cluster, 1000, &[5]).await.unwrap();
        assert!(sim.connect_as(Some(5.into())).await.is_ok());
    });
}

#[test]
fn rule_8_a_fence_is_answered_only_when_the_hosts_commands_have_drained() {
    simulate(1, ONE_TARGET, async |sim| {
        let cluster = sim.engine.fresh_map().await.unwrap().cluster.clone();
        sim.world.partition(sim.cluster.fsds()[0], sim.target);
        admit(sim, &cluster, 1000, &[5]).await.unwrap();
        let (controller, namespace) = sim.connect_as(Some(5.into())).await.unwrap();
        sim.cluster.disk(sim.target).hold_next_write();
        let data = filled(1, 4096);
        let fence = async {
            sim.sleep(1.0).await;
            let mut fencing = Box::pin(admit(sim, &cluster, 1001, &[]));
            assert!(sim.handle.timeout(Duration::from_secs(5), &mut fencing).await.is_none());
            sim.cluster.disk(sim.target).release();
            fencing.await.unwrap();
        };
        assert!(future::zip(controller.write(namespace, 0, &data), fence).await.0.is_err());
    });
}

#[test]
fn rule_11_a_cancelled_read_leaves_its_buffer_alone_and_the_connection_whole() {
    simulate(16, ONE_TARGET, async |sim| {
        let nqn = sim.block_namespace("a", 4).await.unwrap();
        let (controller, namespace) = sim.connect(&nqn, HOST).await.unwrap();
        let data = sim.world.bytes(2 * MIB);
        controller.write(namespace, 0, &data.clone().into()).await.unwrap();
        let mut buffer = vec![0; 2 * MIB];
        sim.handle
            .timeout(
                Duration::from_micros(sim.world.pick(100..2000)),
                controller.read(namespace, 0, &mut buffer),
            )
            .await;
        buffer.fill(9);
        assert!(read(&controller, namespace, MIB, MIB).await == data[MIB..]);
        assert!(buffer.iter().all(|&byte| byte == 9));
    });
}

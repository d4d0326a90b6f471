//! What a request costs must not grow with the cluster. These tests count work, and never time it.

use std::collections::BTreeSet;

use flashweave_proto::*;
use flashweave_sim::{Machine, Shape};

use crate::harness::*;

const ONE_LARGE_TARGET: Shape = Shape { drive_bytes: 8 << 30, ..ONE_TARGET };
/// More drives than a lease looks at.
const MANY_TARGETS: Shape = Shape { targets: 24, drive_bytes: 1 << 30, ..ONE_TARGET };

/// The bytes that the target is sent, and its syncs, while ten writers come one round after another.
/// With `they_end`, each is then fenced.
async fn cost_of_writers(sim: &Sim, they_end: bool) -> [u64; 2] {
    let (fsd, disk) = (sim.cluster.fsds()[0], sim.cluster.disk(sim.target));
    let count = || [sim.world.bytes_sent(fsd, sim.target), disk.syncs()];
    sim.sleep(1.0).await;
    let before = count();
    for _ in 0..10 {
        let (writer, _) = sim.lease().await;
        if they_end {
            sim.engine.change(EndWriter { writer, confirmed: false }).await.unwrap();
        }
        sim.sleep(0.5).await;
    }
    sim.sleep(1.0).await;
    [0, 1].map(|kind| count()[kind] - before[kind])
}

#[test]
fn admitting_and_fencing_cost_no_more_among_many_writers_and_admitting_syncs_no_drive() {
    simulate(1, ONE_LARGE_TARGET, async |sim| {
        sim.lease().await;
        let few = [cost_of_writers(sim, false).await, cost_of_writers(sim, true).await];
        for _ in 0..300 {
            sim.lease().await;
        }
        let many = [cost_of_writers(sim, false).await, cost_of_writers(sim, true).await];
        for ([bytes_few, _], [bytes_many, _]) in few.into_iter().zip(many) {
            assert!(bytes_many < bytes_few * 5 / 4, "{bytes_many} bytes against {bytes_few}");
        }
        assert_eq!([few[0][1], many[0][1]], [0, 0]);
        assert!(many[1][1] > 0, "a fence is stored");
    });
}

/// The targets of a new segment with four columns and two copies.
async fn lease_wide(sim: &Sim, writer: WriterId, avoid: Vec<DriveId>) -> Vec<Machine> {
    let (layout, map) = (Layout::standard(2), sim.engine.fresh_map().await.unwrap());
    let lease = LeaseSegment { writer, layout, wanted_bytes: 4 << 20, avoid, fileset: None };
    let segment = sim.engine.change(lease).await.unwrap();
    let name = |it: &Strip| &map.target(map.drive(it.drive).unwrap().target).unwrap().info.name;
    segment.strips().map(|it| name(it)[1..].parse().unwrap()).collect()
}

#[test]
fn in_a_large_cluster_leases_reach_every_drive_but_those_that_are_down_draining_or_avoided() {
    simulate(1, MANY_TARGETS, async |sim| {
        sim.sleep(3.0).await;
        let files = sim.fill(2, DENSE).await;
        let (all, writer) =
            (sim.cluster.targets(), sim.engine.change(OpenWriter {}).await.unwrap());
        let avoided = drive_of(&sim.cluster.status().await, all[2]).drive.id;
        sim.cluster.kill(all[0]);
        sim.sleep(1.2).await;
        sim.set_service(all[1], Service::Draining).await;
        let mut used = BTreeSet::new();
        for _ in 0..40 {
            let targets = BTreeSet::from_iter(lease_wide(sim, writer, vec![avoided]).await);
            assert_eq!(targets.len(), 8);
            used.extend(targets);
        }
        assert_eq!(Vec::from_iter(used), all[3..]);
        sim.check(&files).await;
        sim.cluster.check_invariants(sim.cluster.fsds()[0]);
    });
}

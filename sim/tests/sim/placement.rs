//! Shards that live on only some of the metadata nodes, and their moves between nodes.

use std::cell::Cell;
use std::collections::BTreeSet;

use flashweave_fsd::backup;
use flashweave_proto::*;
use flashweave_sim::{Machine, Shape};

use crate::filesets::{check_all, create, move_to};
use crate::harness::*;
use crate::members::{occasion, take_backup};

const SIX_NODES: Shape = Shape { fsds: 6, drive_bytes: 128 << 20, ..TWO_TARGETS };

/// Adds shards, and puts a fileset named `/2`, `/3` and so on in each, with a file `x`.
async fn spread(sim: &Sim, shards: u32) -> Vec<InodeId> {
    sim.engine.add_shards(shards).await.unwrap();
    let mut roots = Vec::new();
    for shard in 2..=shards {
        roots.push(create(&sim.engine, &format!("/{shard}"), shard).await.unwrap());
        sim.put(&format!("/{shard}/x"), &[shard as u8; 9000]).await.unwrap();
    }
    settle(sim).await;
    roots
}

async fn check_files(sim: &Sim, shards: u32) {
    for shard in 2..=shards {
        assert_eq!(sim.get(&format!("/{shard}/x")).await.unwrap(), [shard as u8; 9000]);
    }
}

/// Waits until the shards are where they are placed, and no other node has their files.
async fn settle(sim: &Sim) {
    sim.sleep(1.0).await;
    sim.engine.await_placement().await.unwrap();
    for shard in 1..=sim.engine.fresh_map().await.unwrap().cluster.shards() {
        let (members, deadline) = (holders(sim, shard).await, sim.world.elapsed().as_secs() + 30);
        let is_astray = |fsd: Machine| {
            sim.world.is_running(fsd) && sim.cluster.has_shard(fsd, shard) != members.contains(&fsd)
        };
        while sim.cluster.fsds().into_iter().any(is_astray) {
            assert!(
                sim.world.elapsed().as_secs() < deadline,
                "shard {shard} is not just on {members:?}"
            );
            sim.sleep(0.5).await;
        }
    }
}

async fn holders(sim: &Sim, shard: u32) -> Vec<Machine> {
    let members = sim.engine.call(GroupId::shard(shard), GetMembers {}).await.unwrap().members;
    members.iter().filter(|it| it.votes).map(|it| it.node as Machine).collect()
}

async fn stranger_to(sim: &Sim, shard: u32) -> Machine {
    let members = holders(sim, shard).await;
    let others = Vec::from_iter(sim.cluster.fsds().into_iter().filter(|it| !members.contains(it)));
    others[sim.world.pick(0..others.len() as u64) as usize]
}

/// How many of the shards each node has, in the order of the nodes.
fn loads(sim: &Sim, shards: u32) -> Vec<usize> {
    let load = |fsd| (1..=shards).filter(|&shard| sim.cluster.has_shard(fsd, shard)).count();
    sim.cluster.fsds().into_iter().map(load).collect()
}

fn relocation(shard: u32, from: Machine, to: Machine) -> MoveReplica {
    MoveReplica { shard: GroupId::shard(shard), from: format!("fsd{from}"), to: format!("fsd{to}") }
}

#[test]
fn six_nodes_have_half_of_the_shards_each_and_any_of_them_leads_a_client_to_a_shard() {
    simulate(2, SIX_NODES, async |sim| {
        spread(sim, 4).await;
        assert_eq!(loads(sim, 4), [2; 6]);
        sim.sleep(5.0).await;
        let mut leaders = BTreeSet::new();
        for shard in (1..=4).map(GroupId::shard) {
            leaders.insert(sim.engine.call(shard, GetFilesets {}).await.unwrap().leader);
        }
        assert_eq!(leaders.len(), 4);

        let status = sim.cluster.status().await;
        assert_eq!((status.nodes.len(), status.removed_nodes.len()), (6, 0));
        assert!(status.nodes.iter().all(|it| it.pid.is_some() && !it.lagging() && !it.joining()));

        // This caller knows one node, and follows only the hints in its refusals.
        sim.cluster.kill(holders(sim, 2).await[sim.world.pick(0..3) as usize]);
        let (credentials, timeout) =
            (flashweave_sim::node_credentials(), std::time::Duration::from_secs(20));
        let only = [sim.cluster.rpc_address(stranger_to(sim, 2).await)];
        let caller = flashweave_rpc::Quorum::new(&sim.handle, &credentials, &only, timeout);
        assert_eq!(caller.call(GroupId::shard(2), GetFilesets {}).await.unwrap().filesets.len(), 1);
        check_files(sim, 4).await;
    });
}

#[test]
fn replicas_move_under_load_and_power_cuts_and_lose_no_change() {
    simulate(24, SIX_NODES, async |sim| {
        spread(sim, 2).await;
        let (is_done, mut written) = (Cell::new(false), 0);
        let moves = async {
            for _ in 0..3 {
                let from = holders(sim, 2).await[sim.world.pick(0..3) as usize];
                let to = stranger_to(sim, 2).await;
                sim.engine.call(GroupId::REGISTRY, relocation(2, from, to)).await.unwrap();
                sim.sleep(sim.world.pick(0..1500) as f64 / 1000.0).await;
                let victim =
                    [from, to, sim.world.pick(1..7) as Machine][sim.world.pick(0..3) as usize];
                sim.cycle_power(&[victim]).await;
                sim.engine.await_placement().await.unwrap();
                let now = holders(sim, 2).await;
                assert!(now.len() == 3 && now.contains(&to) && !now.contains(&from), "{now:?}");
            }
            is_done.set(true);
        };
        let load = async {
            while !is_done.get() {
                sim.put(&format!("/2/{written}"), &[written as u8; 300]).await.unwrap();
                written += 1;
                sim.sleep(0.1).await;
            }
        };
        futures_lite::future::zip(moves, load).await;
        settle(sim).await;
        check_all(sim).await;
        for number in 0..written {
            let data = get(&sim.engine, &format!("/2/{number}")).await.unwrap();
            assert_eq!(data, [number as u8; 300]);
        }
    });
}

#[test]
fn an_old_replica_stays_until_the_new_one_votes_and_a_node_can_have_a_shard_back() {
    simulate(2, SIX_NODES, async |sim| {
        spread(sim, 2).await;
        let (before, to) = (holders(sim, 2).await, stranger_to(sim, 2).await);
        let refusal = async |request| code(sim.engine.move_replica(request).await);
        assert_eq!(refusal(relocation(2, before[0], before[1])).await, Some(Code::Invalid));
        assert_eq!(refusal(relocation(3, before[0], to)).await, Some(Code::Invalid));
        assert_eq!(refusal(relocation(2, before[0], 9)).await, Some(Code::NotFound));

        sim.cluster.kill(to);
        sim.engine.call(GroupId::REGISTRY, relocation(2, before[0], to)).await.unwrap();
        sim.sleep(10.0).await;
        assert_eq!(holders(sim, 2).await, before);

        // The old node hears of neither move, and comes back with a replica that has been dismissed.
        sim.cluster.kill(before[0]);
        sim.cluster.revive(to);
        sim.engine.await_placement().await.unwrap();
        sim.engine.call(GroupId::REGISTRY, relocation(2, to, before[0])).await.unwrap();
        sim.cluster.revive(before[0]);
        settle(sim).await;
        assert_eq!(BTreeSet::from_iter(holders(sim, 2).await), BTreeSet::from_iter(before.clone()));
        sim.cluster.kill(before[1]);
        check_files(sim, 2).await;
    });
}

#[test]
fn shards_spread_as_nodes_are_added_and_are_copied_again_when_one_is_wiped_or_removed() {
    simulate(4, Shape { fsds: 3, ..SIX_NODES }, async |sim| {
        spread(sim, 4).await;
        assert_eq!(loads(sim, 4), [4; 3]);
        for _ in 0..3 {
            sim.cluster.add_fsd();
            sim.cluster.restart_dead().await;
        }
        settle(sim).await;
        assert_eq!(loads(sim, 4), [2; 6]);

        let [wiped, removed] = [sim.world.pick(1..4), sim.world.pick(4..7)].map(|it| it as Machine);
        sim.cluster.wipe(wiped);
        sim.cluster.restart_dead().await;
        settle(sim).await;
        assert_eq!(loads(sim, 4), [2; 6]);

        sim.cluster.kill(removed);
        for group in (1..=4).map(GroupId::shard).chain([GroupId::REGISTRY]) {
            sim.engine.call(group, RemoveMember { name: format!("fsd{removed}") }).await.unwrap();
        }
        settle(sim).await;
        for shard in 1..=4 {
            assert_eq!(holders(sim, shard).await.len(), 3);
        }
        assert_eq!(sim.cluster.status().await.removed_nodes, [format!("fsd{removed}")]);

        sim.engine.call(GroupId::REGISTRY, SetReplicas { replicas: 5 }).await.unwrap();
        settle(sim).await;
        sim.cluster
            .fsds()
            .into_iter()
            .filter(|&it| it != removed)
            .take(2)
            .for_each(|it| sim.cluster.kill(it));
        check_files(sim, 4).await;
    });
}

#[test]
fn quotas_moves_and_deleted_tenants_reach_shards_that_share_no_node() {
    simulate(12, SIX_NODES, async |sim| {
        spread(sim, 2).await;
        assert_eq!(loads(sim, 2), [1; 6]);
        let theirs = sim.tenant("theirs", 2).await;
        let policy = Policy { capacity_bytes: Some(10 * MIB as u64), ..Policy::default() };
        sim.apply(&[("theirs", policy)]).await;
        let root = create(&theirs, "/f", 2).await.unwrap();
        put(&theirs, "/f/x", &[1; 6 * MIB]).await.unwrap();
        for number in 0..30 {
            put(&theirs, &format!("/f/{number}"), &[number; 500]).await.unwrap();
        }
        sim.sleep(2.0).await;
        assert_eq!(code(put(&theirs, "/y", &[1; 6 * MIB]).await), Some(Code::QuotaExceeded));
        for shard in [1, 2] {
            move_to(sim, root, shard).await.unwrap();
            assert!(get(&theirs, "/f/x").await.unwrap() == [1; 6 * MIB]);
            assert_eq!(get(&theirs, "/f/29").await.unwrap(), [29; 500]);
        }
        // A write waits to hear of a deletion in another shard, unless its tenant has just waited.
        sim.sleep(4.0).await;
        assert_eq!(code(theirs.remove_tree(at("/f")).await), Some(Code::Pinned));
        put(&theirs, "/y", &[1; 6 * MIB]).await.unwrap();

        remove(&theirs, "/y").await.unwrap();
        theirs.carry_out(RemoveFileset { root }).await.unwrap();
        sim.engine.change_registry(DeleteTenant { tenant: 2.into() }).await.unwrap();
        while sim.engine.fresh_map().await.unwrap().living_tenants().any(|it| it.name == "theirs") {
            assert!(sim.world.elapsed().as_secs() < 200, "the tenant is never forgotten");
            sim.sleep(1.0).await;
        }
        check_all(sim).await;
    });
}

#[test]
fn nodes_that_have_all_lost_the_first_shard_do_not_found_it_again() {
    simulate(2, SIX_NODES, async |sim| {
        spread(sim, 2).await;
        holders(sim, 1).await.into_iter().for_each(|fsd| sim.cluster.wipe(fsd));
        for fsd in sim.cluster.fsds() {
            sim.cluster.kill(fsd);
            sim.cluster.revive(fsd);
        }
        let root = sim.engine.inode(at("/"), true);
        assert!(sim.handle.timeout(std::time::Duration::from_secs(20), root).await.is_none());
    });
}

#[test]
fn one_node_gets_all_shards_from_a_backup_or_from_survivors_and_they_spread_again() {
    simulate(2, SIX_NODES, async |sim| {
        spread(sim, 2).await;
        let (saved, fsds) = (take_backup(sim).await, sim.cluster.fsds());
        let (survivor, other) = (holders(sim, 1).await[0], holders(sim, 2).await[0]);
        fsds.iter().for_each(|&fsd| sim.cluster.kill(fsd));
        let recover = || {
            let (config, stored) = sim.cluster.fsd(survivor);
            backup::recover_files(&config, stored, occasion(sim))
        };
        let refusal = recover().unwrap_err().to_string();
        assert!(
            refusal.contains("shard2.* from") && refusal.contains(&format!("fsd{other}")),
            "{refusal}"
        );
        sim.cluster.copy_shard(2, other, survivor);
        recover().unwrap();
        fsds.iter().filter(|&&fsd| fsd != survivor).for_each(|&fsd| sim.cluster.wipe(fsd));
        for is_restored in [false, true] {
            if is_restored {
                fsds.iter().for_each(|&fsd| sim.cluster.wipe(fsd));
                let (config, stored) = sim.cluster.fsd(other);
                backup::restore_files(&config, stored, &saved[..], occasion(sim)).unwrap();
            }
            sim.cluster.restart_dead().await;
            settle(sim).await;
            assert_eq!(loads(sim, 2), [1; 6]);
            check_files(sim, 2).await;
        }
    });
}

#[test]
fn a_founder_that_lists_only_itself_joins_the_first_shard_when_that_comes_back() {
    simulate(2, Shape { fsds: 1, ..SIX_NODES }, async |sim| {
        sim.put("/kept", b"kept").await.unwrap();
        let founder = sim.cluster.fsds()[0];
        for _ in 0..5 {
            sim.cluster.add_fsd();
            sim.sleep(3.0).await;
        }
        settle(sim).await;
        for _ in 0..3 {
            let (members, stranger) = (holders(sim, 1).await, stranger_to(sim, 1).await);
            let (from, to) = if members.contains(&founder) {
                (founder, stranger)
            } else {
                (members[0], founder)
            };
            sim.engine.call(GroupId::REGISTRY, relocation(1, from, to)).await.unwrap();
            settle(sim).await;
            assert_eq!(get(&sim.cluster.client(&sim.handle), "/kept").await.unwrap(), b"kept");
        }
    });
}

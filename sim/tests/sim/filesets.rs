//! Several shards, and the filesets in them. Moves under faults are a part of `chaos`.

use std::collections::BTreeSet;
use std::rc::Rc;

use flashweave_client::engine::{Engine, OpenFile};
use flashweave_client::vfs::{Lock, LockOwner, ROOT, Vfs};
use flashweave_fsd::backup;
use flashweave_proto::*;
use flashweave_sim::Shape;

use crate::harness::*;
use crate::members::{occasion, take_backup};

pub(crate) const ROOMY: Shape = Shape { targets: 3, ..FOUR_TARGETS };

pub(crate) async fn create(engine: &Engine, path: &str, shard: u32) -> Result<InodeId, Failure> {
    let create = CreateFileset {
        path: path.into(),
        shard: Some(GroupId::shard(shard)),
        ..Default::default()
    };
    Ok(engine.carry_out(create).await?.fileset.root)
}

pub(crate) async fn move_to(sim: &Sim, root: InodeId, shard: u32) -> Result<(), Failure> {
    sim.engine.carry_out(MoveFileset { root, to: GroupId::shard(shard) }).await.map(drop)
}

pub(crate) async fn make(sim: &Sim, path: &str, target: Option<&str>) {
    let kind = if target.is_some() { FileKind::Symlink } else { FileKind::Directory }.into();
    let symlink_target = target.map(Into::into);
    sim.engine
        .create(Create { at: at(path), kind, symlink_target, ..Create::default() })
        .await
        .unwrap();
}

async fn rename(engine: &Engine, from: &str, to: &str) -> Option<Code> {
    code(engine.change(Rename { from: at(from), to: at(to), ..Rename::default() }).await)
}

pub(crate) async fn check_all(sim: &Sim) {
    sim.cycle_power(&sim.cluster.fsds()).await;
    sim.cluster.fsds().into_iter().for_each(|fsd| sim.cluster.kill(fsd));
    sim.cluster.fsds().into_iter().for_each(|fsd| sim.cluster.check_invariants(fsd));
    sim.cluster.restart_dead().await;
}

#[test]
fn paths_lead_through_filesets_and_renames_do_not() {
    simulate(2, ROOMY, async |sim| {
        sim.engine.add_shards(3).await.unwrap();
        make(sim, "/a", None).await;
        let outer = create(&sim.engine, "/a/outer", 2).await.unwrap();
        make(sim, "/a/outer/b", None).await;
        let inner = create(&sim.engine, "a//outer/./b/inner/", 3).await.unwrap();
        make(sim, "/in", Some("a/outer/b/inner")).await;
        make(sim, "/a/outer/b/inner/out", Some("/a/outer/through")).await;
        make(sim, "/a/outer/round", Some("/in/round")).await;
        make(sim, "/in/round", Some("../../round")).await;

        let fresh = || sim.cluster.client(&sim.handle);
        for (path, same, root) in [
            ("/in/f", "/a/outer/b/inner/f", inner),
            ("/in/out", "/a/outer/through", outer),
            ("/in/../../../g", "/a/g", InodeId::ROOT),
        ] {
            for len in [3, 9000, 5 * MIB] {
                let data = sim.world.bytes(len);
                put(&fresh(), path, &data).await.unwrap();
                assert!(sim.get(same).await.unwrap() == data, "{path}, of {len} bytes");
                assert_eq!(sim.map_of(same).await.inode.id.fileset(), root.fileset());
            }
        }
        assert_eq!(code(sim.get("/in/round").await), Some(Code::SymlinkLoop));
        assert_eq!(code(sim.get("/in/f/").await), Some(Code::NotDirectory));
        let listed = fresh().query(List { at: at("/a/outer/b"), ..List::default() }).await.unwrap();
        assert_eq!(listed.entries[0].inode, sim.map_of("/in").await.inode);

        assert_eq!(rename(&fresh(), "/in/f", "/a/outer/b/inner/h").await, None);
        assert_eq!(rename(&fresh(), "/in/h", "/a/outer/h").await, Some(Code::CrossFileset));
        assert_eq!(rename(&fresh(), "/a", "/z").await, Some(Code::Pinned));
        assert_eq!(rename(&fresh(), "/a/outer/b", "/a/outer/z").await, Some(Code::Pinned));
        assert_eq!(code(create(&sim.engine, "/a/g", 2).await), Some(Code::Exists));
        assert_eq!(code(create(&sim.engine, "/in/x", 2).await), Some(Code::Invalid));
        assert_eq!(code(create(&sim.engine, "/no/x", 2).await), Some(Code::NotFound));
        assert_eq!(
            code(sim.engine.carry_out(RemoveFileset { root: inner }).await),
            Some(Code::NotEmpty)
        );
        check_all(sim).await;

        let stale = fresh();
        assert_eq!(code(stale.remove_tree(at("/a/outer/b/inner")).await), Some(Code::Pinned));
        sim.engine.carry_out(RemoveFileset { root: inner }).await.unwrap();
        make(sim, "/a/outer/b/inner", None).await;
        put(&stale, "/a/outer/b/inner/again", &[7; 9000]).await.unwrap();
        assert_eq!(rename(&stale, "/a/outer/b", "/a/outer/z").await, None);
        assert_eq!(sim.get("/a/outer/z/inner/again").await.unwrap(), [7; 9000]);
        check_all(sim).await;
    });
}

#[test]
fn shards_are_led_by_different_nodes_and_get_filesets_in_turn() {
    simulate(3, ROOMY, async |sim| {
        sim.engine.add_shards(3).await.unwrap();
        let mut shards = BTreeSet::new();
        for name in ["a", "b", "c"] {
            let create = CreateFileset { path: name.into(), ..Default::default() };
            shards.insert(sim.engine.carry_out(create).await.unwrap().fileset.shard);
        }
        assert_eq!(shards.len(), 3);
        for _ in 0..2 {
            sim.sleep(10.0).await;
            let mut leaders = BTreeSet::new();
            for &shard in &shards {
                leaders.insert(sim.engine.call(shard, GetFilesets {}).await.unwrap().leader);
            }
            assert_eq!(leaders.len(), 3);
            sim.cluster.wipe(sim.leader().await);
            sim.cluster.restart_dead().await;
        }
    });
}

#[test]
fn a_move_takes_a_fileset_that_fills_the_drives_and_copies_none_of_its_data() {
    simulate(2, TWO_TARGETS, async |sim| {
        sim.engine.add_shards(2).await.unwrap();
        let root = create(&sim.engine, "/f", 1).await.unwrap();
        let mut files = Vec::new();
        loop {
            let data = sim.world.bytes(MIB - 8192);
            match sim.put(&format!("/f/{}", files.len()), &data).await {
                Ok(()) => files.push(data),
                Err(failure) => break assert_eq!(failure.code(), Code::NoSpace),
            }
        }
        assert!(files.len() >= 18, "the idle shard keeps the space of {}", 21 - files.len());
        sim.sleep(11.0).await;
        let (before, used) = (sim.map_of("/f/0").await, sim.units().await);
        move_to(sim, root, 2).await.unwrap();
        assert_eq!(
            sim.engine.call(GroupId::shard(2), GetFilesets {}).await.unwrap().filesets[0].files,
            files.len() as u64
        );
        assert_eq!((sim.map_of("/f/0").await, sim.units().await), (before, used));
        // Neither shard takes the space for free.
        for path in ["/more", "/f/more"] {
            assert_eq!(code(sim.put(path, &[1; 8 * MIB]).await), Some(Code::NoSpace));
        }
        for (number, data) in files.iter().enumerate() {
            assert!(sim.get(&format!("/f/{number}")).await.unwrap() == *data);
        }
        check_all(sim).await;
        assert_eq!(code(sim.engine.remove_tree(at("/f")).await), Some(Code::Pinned));
        sim.sleep(5.0).await;
        sim.put("/more", &[1; 16 * MIB]).await.unwrap();
    });
}

#[test]
fn a_holder_keeps_its_open_file_and_sees_every_change_across_moves_which_wait_for_its_locks() {
    simulate(3, ROOMY, async |sim| {
        sim.engine.add_shards(2).await.unwrap();
        // The second shard's log is the shorter, and versions must rise all the same.
        sim.fill(40, 10).await;
        let root = create(&sim.engine, "/f", 1).await.unwrap();
        let vfs = Vfs::new(&sim.cluster.client(&sim.handle), MIB);
        assert_eq!(vfs.list(ROOT, "e".as_ref(), 9).await.unwrap()[0].metadata.inode, root.value);
        let file = vfs
            .open(vfs.create(root.value, "x".as_ref(), new_file()).await.unwrap())
            .await
            .unwrap();
        let read = async || {
            file.read(0, MIB)
                .await
                .unwrap()
                .slices()
                .iter()
                .flat_map(|it| it.to_vec())
                .collect::<Vec<_>>()
        };
        for round in 1..5 {
            file.write(Some(0), &[round; 9000]).await.unwrap();
            move_to(sim, root, 1 + u32::from(round % 2)).await.unwrap();
            assert_eq!(read().await, [round; 9000]);
            assert_eq!(vfs.lookup(root.value, "y".as_ref()).await.unwrap().is_some(), round > 1);
            move_to(sim, root, 2 - u32::from(round % 2)).await.unwrap();
            sim.put("/f/y", b"y").await.unwrap();
            let other: Rc<OpenFile> = OpenFile::open(&sim.engine, at("/f/x"), false).await.unwrap();
            other.write_at(0, &[round + 100; 9000]).await.unwrap();
            other.sync().await.unwrap();
            assert!(vfs.lookup(root.value, "y".as_ref()).await.unwrap().is_some());
            assert_eq!(read().await, [round + 100; 9000]);
        }
        let lock =
            Lock { owner: LockOwner::Flock(1), exclusive: true, range: Lock::WHOLE_FILE, pid: 1 };
        assert!(file.try_lock(&lock).await.unwrap());
        assert!(move_to(sim, root, 1).await.unwrap_err().message.contains("is locked"));
        file.unlock(lock.owner, lock.range.clone()).await.unwrap();
        move_to(sim, root, 1).await.unwrap();
        assert!(file.try_lock(&lock).await.unwrap());
    });
}

#[test]
fn a_move_is_called_off_while_a_writer_cannot_be_fenced() {
    simulate(2, TWO_TARGETS, async |sim| {
        sim.engine.add_shards(2).await.unwrap();
        let root = create(&sim.engine, "/f", 1).await.unwrap();
        sim.put("/f/x", &[1; 9000]).await.unwrap();
        sim.cluster.kill(sim.target);
        assert_eq!(code(move_to(sim, root, 2).await), Some(Code::Unreachable));
        sim.put("/f/y", b"thawed").await.unwrap();
        sim.cluster.restart_dead().await;
        move_to(sim, root, 2).await.unwrap();
        assert_eq!(sim.get("/f/x").await.unwrap(), [1; 9000]);
    });
}

#[test]
fn a_tenant_has_one_quota_over_all_shards_and_cannot_reach_another_tenants_fileset() {
    simulate(1, ROOMY, async |sim| {
        sim.engine.add_shards(2).await.unwrap();
        let theirs = sim.tenant("theirs", 2).await;
        sim.apply(&[(
            "theirs",
            Policy { capacity_bytes: Some(10 * MIB as u64), ..Policy::default() },
        )])
        .await;
        let (ours, own) =
            (create(&sim.engine, "/f", 2).await.unwrap(), create(&theirs, "/f", 2).await.unwrap());
        put(&theirs, "/f/x", &[1; 6 * MIB]).await.unwrap();
        sim.sleep(2.0).await;
        assert_eq!(code(put(&theirs, "/y", &[1; 6 * MIB]).await), Some(Code::QuotaExceeded));
        put(&theirs, "/y", &[1; 3 * MIB]).await.unwrap();

        let lookup = Lookup { at: ours.into(), ..Lookup::default() };
        assert_eq!(code(theirs.call(GroupId::shard(2), lookup).await), Some(Code::NotFound));
        let writer = theirs.change_in(GroupId::shard(2), OpenWriter {}).await.unwrap();
        let lease = LeaseSegment {
            writer,
            layout: Layout::standard(2),
            fileset: Some(ours.fileset()),
            ..Default::default()
        };
        assert_eq!(code(theirs.change_in(GroupId::shard(2), lease).await), Some(Code::NotFound));
        assert_eq!(
            code(theirs.carry_out(RemoveFileset { root: ours }).await),
            Some(Code::NotFound)
        );
        let away = MoveFileset { root: own, to: GroupId::ROOT_SHARD };
        assert_eq!(code(theirs.carry_out(away).await), Some(Code::Denied));
        assert_eq!(theirs.fresh_map().await.unwrap().cluster.nested().count(), 1);
        assert_eq!(
            code(sim.engine.change_registry(DeleteTenant { tenant: 2.into() }).await),
            Some(Code::NotEmpty)
        );
        sim.engine.carry_out(away).await.unwrap();
        assert!(get(&theirs, "/f/x").await.unwrap() == [1; 6 * MIB]);
        check_all(sim).await;
    });
}

#[test]
fn a_shard_that_a_restore_has_dropped_is_added_again_and_can_write() {
    simulate(2, ROOMY, async |sim| {
        let (saved, fsds) = (take_backup(sim).await, sim.cluster.fsds());
        for round in 0..2 {
            let engine = sim.cluster.client(&sim.handle);
            engine.add_shards(2).await.unwrap();
            create(&engine, "/f", 2).await.unwrap();
            for _ in 0..if round == 0 { 40 } else { 1 } {
                put(&sim.cluster.client(&sim.handle), "/f/x", &[round; 9000]).await.unwrap();
            }
            assert_eq!(get(&engine, "/f/x").await.unwrap(), [round; 9000]);
            fsds.iter().for_each(|&fsd| sim.cluster.wipe(fsd));
            let (config, stored) = sim.cluster.fsd(fsds[0]);
            backup::restore_files(&config, stored, &saved[..], occasion(sim)).unwrap();
            sim.cluster.restart_dead().await;
        }
    });
}

#[test]
fn a_survivor_of_any_moment_of_a_move_is_refused_or_has_every_file() {
    simulate(24, ROOMY, async |sim| {
        sim.engine.add_shards(2).await.unwrap();
        let (root, fsds) = (create(&sim.engine, "/f", 1).await.unwrap(), sim.cluster.fsds());
        for number in 0..30 {
            sim.put(&format!("/f/{number}"), &[number; 500]).await.unwrap();
        }
        sim.sleep(1.0).await;
        sim.engine.change_registry(MoveFileset { root, to: GroupId::shard(2) }).await.unwrap();
        sim.sleep(sim.world.pick(0..150) as f64 / 1000.0).await;
        sim.cluster.kill(fsds[0]);
        fsds[1..].iter().for_each(|&fsd| sim.cluster.wipe(fsd));
        let (config, stored) = sim.cluster.fsd(fsds[0]);
        if let Err(error) = backup::recover_files(&config, stored, occasion(sim)) {
            return assert!(error.to_string().contains("fileset"), "{error}");
        }
        sim.cluster.restart_dead().await;
        let engine = sim.cluster.client(&sim.handle);
        put(&engine, "/f/new", b"new").await.unwrap();
        for number in 0..30 {
            assert_eq!(get(&engine, &format!("/f/{number}")).await.unwrap(), [number; 500]);
        }
    });
}

#[test]
fn a_holder_that_asks_all_through_a_move_never_finds_a_file_missing() {
    simulate(12, ROOMY, async |sim| {
        sim.engine.add_shards(2).await.unwrap();
        let root = create(&sim.engine, "/f", 1).await.unwrap();
        for number in 0..60 {
            sim.put(&format!("/f/{number}"), &[number; 500]).await.unwrap();
        }
        let vfs = Vfs::new(&sim.cluster.client(&sim.handle), MIB);
        let look = async || {
            assert_eq!(vfs.list(root.value, "".as_ref(), 100).await.unwrap().len(), 60);
            assert!(vfs.lookup(root.value, "7".as_ref()).await.unwrap().is_some());
        };
        let looking = async {
            loop {
                look().await;
                sim.sleep(0.001).await;
            }
        };
        let moving = async {
            move_to(sim, root, 2).await.unwrap();
            sim.sleep(0.5).await;
        };
        futures_lite::future::or(moving, looking).await;
    });
}

#[test]
fn every_shard_repairs_its_data_and_comes_back_from_a_backup_or_one_survivor() {
    simulate(2, ROOMY, async |sim| {
        sim.engine.add_shards(3).await.unwrap();
        let (root, data) = (create(&sim.engine, "/f", 2).await.unwrap(), sim.world.bytes(DENSE));
        sim.put("/f/x", &data).await.unwrap();
        move_to(sim, root, 3).await.unwrap();
        sim.cluster.kill(sim.target);
        sim.set_service(sim.target, Service::Draining).await;
        sim.until(60, |status| !drive_of(status, sim.target).holds_data).await;
        sim.cluster.restart_dead().await;
        let (saved, fsds) = (take_backup(sim).await, sim.cluster.fsds());
        for survives in [true, false] {
            sim.sleep(1.0).await;
            sim.cluster.kill(fsds[0]);
            fsds[usize::from(survives)..].iter().for_each(|&fsd| sim.cluster.wipe(fsd));
            let (config, stored) = sim.cluster.fsd(fsds[0]);
            match survives {
                true => _ = backup::recover_files(&config, stored, occasion(sim)).unwrap(),
                false => {
                    _ = backup::restore_files(&config, stored, &saved[..], occasion(sim)).unwrap()
                }
            }
            sim.cluster.restart_dead().await;
            put(&sim.cluster.client(&sim.handle), "/f/new", &[2; 9000]).await.unwrap();
            assert!(sim.get("/f/x").await.unwrap() == data);
        }
        check_all(sim).await;
    });
}

#[test]
fn a_client_finds_filesets_that_are_too_many_for_its_map_and_follows_their_moves() {
    simulate(1, Shape { fsds: 1, ..ROOMY }, async |sim| {
        sim.engine.add_shards(2).await.unwrap();
        let theirs = sim.tenant("theirs", 2).await;
        let mut roots = Vec::new();
        for number in 0..515 {
            roots.push(create(&sim.engine, &format!("/{number}"), 2).await.unwrap());
        }
        let map = sim.engine.fresh_map().await.unwrap();
        assert!(map.lacks_filesets() && map.cluster.nested().count() == 0);
        // A released client is still sent them all.
        let whole = sim.engine.call(GroupId::REGISTRY, GetClusterMap::default()).await.unwrap();
        assert!(roots.iter().all(|root| whole.cluster.fileset(root.fileset()).is_some()));
        let find = FindFilesets { ids: vec![roots[0].fileset()], after: None };
        assert_eq!(theirs.call(GroupId::REGISTRY, find).await.unwrap().filesets, []);

        let (client, data) = (sim.cluster.client(&sim.handle), sim.world.bytes(9000));
        let inner = create(&sim.engine, "/7/inner", 1).await.unwrap();
        put(&client, "/7/inner/x", &data).await.unwrap();
        let vfs = Vfs::new(&sim.cluster.client(&sim.handle), MIB);
        assert!(vfs.lookup(roots[7].value, "inner".as_ref()).await.unwrap().is_some());
        assert!(vfs.lookup(inner.value, "x".as_ref()).await.unwrap().is_some());

        // The file's pin must follow the move, though its client asks nothing about the file.
        let open = OpenFile::open(&client, at("/7/inner/x"), false).await.unwrap();
        move_to(sim, inner, 2).await.unwrap();
        remove(&sim.engine, "/7/inner/x").await.unwrap();
        sim.sleep(45.0).await;
        assert!(open.read_all().await.unwrap() == data);

        put(&client, "/9/x", b"x").await.unwrap();
        remove(&client, "/9/x").await.unwrap();
        sim.engine.carry_out(RemoveFileset { root: roots[9] }).await.unwrap();
        make(sim, "/9", None).await;
        put(&client, "/9/again", b"again").await.unwrap();
        assert_eq!(sim.get("/9/again").await.unwrap(), b"again");
    });
}

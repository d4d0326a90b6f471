//! Clients that show changes early, in directories that are delegated to them.

use std::rc::Rc;
use std::time::{Duration, SystemTime};

use flashweave_client::vfs::{AttributeChange, NewNode, ROOT, RenameMode, Time, Vfs};
use flashweave_client::{ErrorKind, FileType, Result};
use flashweave_proto::{Code, Create, CreateMode, FileKind, List, Policy, Remove};

use crate::harness::*;

const MACHINE: flashweave_sim::Machine = 100;

fn node(file_type: FileType) -> NewNode {
    NewNode { file_type, mode: 0o640, uid: 0, gid: 0, device: None, symlink_target: None }
}

/// A client with default settings on a machine of its own, and the directory `/old`, which another has made.
async fn start_in_old(sim: &Sim) -> (Rc<Vfs>, u64) {
    let old = Create { kind: FileKind::Directory.into(), ..creation("/old") };
    let old = sim.engine.create(Create { how: CreateMode::Exclusive.into(), ..old }).await.unwrap();
    sim.put("/old/theirs", b"theirs").await.unwrap();
    let vfs = Vfs::new(&sim.cluster.client(&sim.world.boot(MACHINE)), MIB);
    sim.sleep(0.1).await;
    write(&vfs, old.id.value, "first", &[1; 9000]).await.unwrap();
    vfs.list(old.id.value, "".as_ref(), 9).await.unwrap();
    (vfs, old.id.value)
}

fn cut_off(sim: &Sim) {
    sim.cluster.fsds().into_iter().for_each(|fsd| sim.world.partition(MACHINE, fsd));
}

/// A client that writes behind on a machine of its own, and its new directory `/d`.
async fn start(sim: &Sim) -> (Rc<Vfs>, u64) {
    let vfs = Vfs::new(&sim.cluster.client(&sim.world.boot(MACHINE)), MIB);
    vfs.write_behind();
    sim.sleep(0.1).await;
    let directory = vfs.create(ROOT, "d".as_ref(), node(FileType::Directory)).await.unwrap();
    (vfs, directory)
}

async fn write(vfs: &Rc<Vfs>, directory: u64, name: &str, data: &[u8]) -> Result<u64> {
    let inode = vfs.create(directory, name.as_ref(), node(FileType::File)).await?;
    let file = vfs.open(inode).await?;
    file.write(Some(0), data).await?;
    file.close().await.map(|()| inode)
}

#[test]
fn files_are_closed_without_a_commit_and_keep_all_that_was_shown_of_them() {
    simulate(2, TWO_TARGETS, async |sim| {
        let (vfs, directory) = start(sim).await;
        write(&vfs, directory, "first", &[1; 9000]).await.unwrap();
        let (began, mut shown) = (sim.world.elapsed(), Vec::new());
        for number in 0..50 {
            let inode = write(
                &vfs,
                directory,
                &number.to_string(),
                &vec![number; 100 * usize::from(number)],
            )
            .await
            .unwrap();
            let modified = (number % 2 == 0)
                .then_some(Time::At(SystemTime::UNIX_EPOCH + Duration::from_secs(7)));
            let change =
                AttributeChange { mode: Some(0o600), gid: Some(5), modified, ..Default::default() };
            vfs.set_attributes(inode, change).await.unwrap();
            shown.push(vfs.attributes(inode).await.unwrap());
        }
        let folder = vfs.attributes(directory).await.unwrap();
        assert_eq!(sim.world.elapsed(), began, "something has waited for the network");
        let again = vfs.create(directory, "7".as_ref(), node(FileType::File)).await;
        assert_eq!(again.unwrap_err().kind(), ErrorKind::AlreadyExists);
        for (number, shown) in shown.into_iter().enumerate() {
            assert_eq!(
                sim.get(&format!("/d/{number}")).await.unwrap(),
                vec![number as u8; 100 * number]
            );
            let it = sim.map_of(&format!("/d/{number}")).await.inode;
            let stored = flashweave_client::Metadata::from(it.clone());
            assert_eq!(
                (it.id.value, it.mode, it.gid, it.modified_ns == 7_000_000_000),
                (shown.inode, 0o600, 5, number % 2 == 0)
            );
            assert_eq!(
                (stored.size, stored.allocated, stored.modified, stored.changed),
                (shown.size, shown.allocated, shown.modified, shown.changed)
            );
        }
        let stored = flashweave_client::Metadata::from(sim.map_of("/d").await.inode);
        assert_eq!((stored.modified, stored.changed), (folder.modified, folder.changed));
        sim.cycle_power(&sim.cluster.fsds()).await;
        sim.cluster.check_invariants(sim.leader().await);
    });
}

#[test]
fn whatever_another_client_does_next_finds_every_closed_file_even_in_a_failover() {
    simulate(24, TWO_TARGETS, async |sim| {
        let (vfs, directory) = start(sim).await;
        let leader = sim.leader().await;
        write(&vfs, directory, "x", &[1; 9000]).await.unwrap();
        if sim.world.one_in(2) {
            sim.cluster.kill(leader);
        }
        match sim.world.pick(0..4) {
            0 => assert_eq!(
                sim.engine
                    .query(List { at: at("/d"), ..List::default() })
                    .await
                    .unwrap()
                    .entries
                    .len(),
                1
            ),
            1 => assert_eq!(
                code(sim.engine.change(Remove { at: at("/d"), directory: true }).await),
                Some(Code::NotEmpty)
            ),
            2 => {
                let create = flashweave_proto::Create { at: at("/d/x"), ..Default::default() };
                assert_eq!(code(sim.engine.create(create).await), Some(Code::Exists));
            }
            _ => {
                let other = Vfs::new(&sim.cluster.client(&sim.handle), MIB);
                assert_eq!(
                    other.lookup(directory, "x".as_ref()).await.unwrap().unwrap().size,
                    9000
                );
            }
        }
        assert_eq!(sim.get("/d/x").await.unwrap(), [1; 9000]);
        // The delegation is over, and its cache client knows that.
        sim.put("/d/y", b"theirs").await.unwrap();
        assert_eq!(
            write(&vfs, directory, "y", b"ours").await.unwrap_err().kind(),
            ErrorKind::AlreadyExists
        );
        write(&vfs, directory, "z", b"ours").await.unwrap();
        vfs.sync_early_changes().await.unwrap();
        sim.world.kill(MACHINE);
        assert_eq!(sim.get("/d/z").await.unwrap(), b"ours");
    });
}

#[test]
fn a_dead_holder_has_lost_only_what_was_not_synced_and_holds_others_up_for_one_lease() {
    simulate(4, TWO_TARGETS, async |sim| {
        let (vfs, directory) = start(sim).await;
        write(&vfs, directory, "old", &[1; 9000]).await.unwrap();
        sim.sleep(1.0).await;
        let synced = write(&vfs, directory, "synced", &[2; 9000]).await.unwrap();
        vfs.open(synced).await.unwrap().sync().await.unwrap();
        write(&vfs, directory, "last", &[3; 9000]).await.unwrap();
        sim.world.kill(MACHINE);
        let died = sim.world.elapsed();
        assert_eq!(sim.get("/d/old").await.unwrap(), [1; 9000]);
        assert!(sim.world.elapsed() - died < Duration::from_secs(7));
        assert_eq!(sim.get("/d/synced").await.unwrap(), [2; 9000]);
        assert_eq!(code(sim.get("/d/last").await), Some(Code::NotFound));
    });
}

#[test]
fn a_time_that_is_set_on_an_early_file_stays_however_many_commits_the_file_takes() {
    simulate(2, TWO_TARGETS, async |sim| {
        let (vfs, directory) = start(sim).await;
        let inode = vfs.create(directory, "f".as_ref(), node(FileType::File)).await.unwrap();
        let (file, time) = (vfs.open(inode).await.unwrap(), SystemTime::UNIX_EPOCH);
        file.write(Some(0), &[1; 30_000]).await.unwrap();
        for piece in 0..20 {
            file.write(Some(1000 * piece), &[2; 600]).await.unwrap();
        }
        let change = AttributeChange { modified: Some(Time::At(time)), ..Default::default() };
        vfs.set_attributes(inode, change).await.unwrap();
        file.close().await.unwrap();
        assert_eq!(sim.map_of("/d/f").await.inode.modified_ns, 0);
    });
}

#[test]
fn no_directory_above_an_early_file_that_was_lost_is_renamed_until_it_is_written_again() {
    simulate(4, TWO_TARGETS, async |sim| {
        let (vfs, top) = start(sim).await;
        let inner = vfs.create(top, "e".as_ref(), node(FileType::Directory)).await.unwrap();
        vfs.create(ROOT, "apart".as_ref(), node(FileType::Directory)).await.unwrap();
        write(&vfs, inner, "first", &[1; 9000]).await.unwrap();
        write(&vfs, inner, "f", &[1; 9000]).await.unwrap();
        // It loses the directory while it is cut off, and another client takes the name.
        cut_off(sim);
        sim.put("/d/e/f", b"theirs").await.unwrap();
        sim.world.heal();
        let rename = async |from: &str, to: &str| {
            vfs.rename((ROOT, from.as_ref()), (ROOT, to.as_ref()), RenameMode::Replace).await
        };
        assert!(vfs.sync_early_changes().await.is_err());
        for _ in 0..2 {
            let refusal = rename("d", "done").await.unwrap_err();
            assert!(refusal.message().contains("\"f\" below it is lost"), "{refusal}");
        }
        rename("apart", "elsewhere").await.unwrap();
        vfs.remove(inner, "f".as_ref(), false).await.unwrap();
        write(&vfs, inner, "f", &[1; 9000]).await.unwrap();
        rename("d", "done").await.unwrap();
        assert_eq!(sim.get("/done/e/f").await.unwrap(), [1; 9000]);
    });
}

#[test]
fn a_full_pool_and_a_quota_fail_the_close_and_no_file_that_was_closed() {
    simulate(4, TWO_TARGETS, async |sim| {
        let (vfs, directory) = start(sim).await;
        let (has_quota, mut closed) = (sim.world.one_in(2), 0);
        let refusal = loop {
            if has_quota && closed == 5 {
                sim.apply(&[(
                    "default",
                    Policy { capacity_bytes: Some(MIB as u64), ..Policy::default() },
                )])
                .await;
            }
            match write(&vfs, directory, &closed.to_string(), &vec![closed; 500_000]).await {
                Ok(_) => closed += 1,
                Err(error) => break error.kind(),
            }
            sim.sleep(0.02).await;
        };
        assert_eq!(refusal, if has_quota { ErrorKind::QuotaExceeded } else { ErrorKind::NoSpace });
        for number in 0..closed {
            assert!(sim.get(&format!("/d/{number}")).await.unwrap() == vec![number; 500_000]);
        }
    });
}

#[test]
fn by_default_only_close_and_rename_wait_and_each_for_one_commit() {
    simulate(2, TWO_TARGETS, async |sim| {
        let (vfs, old) = start_in_old(sim).await;
        let began = sim.world.elapsed();
        let inner = vfs.create(old, "inner".as_ref(), node(FileType::Directory)).await.unwrap();
        let link = NewNode { symlink_target: Some("a".into()), ..node(FileType::Symlink) };
        vfs.create(inner, "link".as_ref(), link).await.unwrap();
        vfs.create(inner, "gone".as_ref(), node(FileType::Directory)).await.unwrap();
        vfs.remove(inner, "gone".as_ref(), true).await.unwrap();
        vfs.remove(old, "theirs".as_ref(), false).await.unwrap();
        let inode = vfs.create(inner, "a".as_ref(), node(FileType::File)).await.unwrap();
        let file = vfs.open(inode).await.unwrap();
        file.write(Some(0), &[7; 9000]).await.unwrap();
        let modified = Some(Time::At(SystemTime::UNIX_EPOCH));
        let change = AttributeChange { uid: Some(3), modified, ..Default::default() };
        vfs.set_attributes(inode, change).await.unwrap();
        assert_eq!(sim.world.elapsed(), began, "something has waited for the network");

        let mut shown = Vec::new();
        for (path, inode) in [("/old", old), ("/old/inner", inner), ("/old/inner/a", inode)] {
            shown.push((path, vfs.attributes(inode).await.unwrap()));
        }
        file.close().await.unwrap();
        sim.world.kill(MACHINE);
        for (path, shown) in shown {
            let stored = flashweave_client::Metadata::from(sim.map_of(path).await.inode);
            let seen = |it: &flashweave_client::Metadata| {
                (it.size, it.links, it.uid, it.modified, it.changed)
            };
            assert_eq!(seen(&stored), seen(&shown), "{path}");
        }
        assert_eq!(sim.get("/old/inner/link").await.unwrap(), [7; 9000]);
        assert_eq!(code(sim.get("/old/theirs").await), Some(Code::NotFound));
    });
}

#[test]
fn rule_4_a_removal_that_comes_after_its_delegation_was_lost_deletes_nothing_and_is_reported() {
    simulate(4, TWO_TARGETS, async |sim| {
        let (vfs, old) = start_in_old(sim).await;
        let first = vfs.lookup(old, "first".as_ref()).await.unwrap().unwrap();
        let bystander = vfs.open(first.inode).await.unwrap();
        cut_off(sim);
        vfs.remove(old, "theirs".as_ref(), false).await.unwrap();
        let later = vfs.create(old, "later".as_ref(), node(FileType::File)).await.unwrap();
        let later = vfs.open(later).await.unwrap();
        sim.put("/old/theirs", b"their new checkpoint").await.unwrap();
        sim.world.heal();
        assert!(later.close().await.is_err());
        assert!(bystander.sync().await.is_err() && bystander.sync().await.is_ok());
        assert!(vfs.sync_early_changes().await.is_err());
        assert_eq!(sim.get("/old/theirs").await.unwrap(), b"their new checkpoint");
        assert!(vfs.lookup(old, "theirs".as_ref()).await.unwrap().is_some());
        assert!(vfs.lookup(old, "later".as_ref()).await.unwrap().is_none());
    });
}

#[test]
fn a_snapshot_and_a_look_from_above_show_every_change_that_has_returned() {
    simulate(6, TWO_TARGETS, async |sim| {
        let (vfs, old) = start_in_old(sim).await;
        vfs.create(old, "new".as_ref(), node(FileType::Directory)).await.unwrap();
        // The mount sends its change only long after the other client has asked.
        sim.world.freeze(MACHINE, true);
        let (world, pause) = (sim.world.clone(), sim.handle.sleep(Duration::from_millis(100)));
        sim.handle.detach(async move {
            pause.await;
            world.freeze(MACHINE, false);
        });
        let links = match sim.world.pick(0..3) {
            0 => sim.map_of("/old").await.inode.links,
            1 => {
                sim.engine.query(List { at: at("/"), ..List::default() }).await.unwrap().entries[0]
                    .inode
                    .links
            }
            _ => {
                sim.snapshot(&sim.engine, "s").await.unwrap();
                sim.map_of("/.snapshots/s/old").await.inode.links
            }
        };
        assert_eq!(links, 3);
    });
}

#[test]
fn a_quota_of_files_is_met_exactly_by_a_mount_with_a_reserve_and_a_client_beside_it() {
    simulate(4, TWO_TARGETS, async |sim| {
        sim.apply(&[("default", Policy { max_files: Some(60), ..Policy::default() })]).await;
        let (vfs, old) = start_in_old(sim).await;
        let (began, mut count) = (sim.world.elapsed(), 4);
        vfs.create(old, "early".as_ref(), node(FileType::File)).await.unwrap();
        assert_eq!(sim.world.elapsed(), began, "a tenant with a quota has no delegation");
        let elsewhere = Create {
            kind: FileKind::Directory.into(),
            how: CreateMode::Exclusive.into(),
            ..creation("")
        };
        loop {
            let name = count.to_string();
            let outcome = match sim.world.one_in(4) {
                true => vfs.create(old, name.as_ref(), node(FileType::File)).await.map(drop),
                false => sim
                    .engine
                    .create(Create { at: at(&name), ..elsewhere.clone() })
                    .await
                    .map(drop)
                    .map_err(Into::into),
            };
            match outcome {
                Ok(()) => count += 1,
                Err(error) => break assert_eq!(error.kind(), ErrorKind::QuotaExceeded),
            }
        }
        vfs.sync_early_changes().await.unwrap();
        assert_eq!(count, 60);
    });
}

#[test]
fn new_files_outlast_a_lost_delegation_even_if_another_mount_has_it_by_then() {
    simulate(2, TWO_TARGETS, async |sim| {
        let (vfs, old) = start_in_old(sim).await;
        cut_off(sim);
        vfs.create(old, "ours".as_ref(), node(FileType::File)).await.unwrap();
        let other = Vfs::new(&sim.cluster.client(&sim.handle), MIB);
        // The first mount's idle lease ends after many changes, and the directory is then delegated again.
        for number in 0.. {
            let began = sim.world.elapsed();
            other.create(old, number.to_string().as_ref(), node(FileType::File)).await.unwrap();
            if sim.world.elapsed() == began {
                break;
            }
            sim.sleep(0.05).await;
        }
        sim.world.heal();
        vfs.sync_early_changes().await.unwrap();
        assert_eq!(sim.get("/old/ours").await.unwrap(), b"");
    });
}

#[test]
fn a_mount_that_has_once_lost_a_delegation_is_waited_for_again() {
    simulate(2, TWO_TARGETS, async |sim| {
        let (vfs, old) = start_in_old(sim).await;
        cut_off(sim);
        sim.get("/old/theirs").await.unwrap();
        sim.world.heal();
        sim.sleep(35.0).await;
        vfs.remove(old, "theirs".as_ref(), false).await.unwrap();
        assert_eq!(code(sim.get("/old/theirs").await), Some(Code::NotFound));
        vfs.sync_early_changes().await.unwrap();
    });
}

#[test]
fn a_file_is_not_removed_if_what_was_written_behind_before_that_is_lost() {
    simulate(2, TWO_TARGETS, async |sim| {
        let (vfs, old) = start_in_old(sim).await;
        vfs.write_behind();
        let inode = write(&vfs, old, "copy", &[1; 9000]).await.unwrap();
        // No file can reach that far, which only the commit finds out.
        let file = vfs.open(inode).await.unwrap();
        file.write(Some(flashweave_proto::limits::MAX_FILE_BYTES), b"x").await.unwrap();
        file.close().await.unwrap();
        vfs.remove(old, "theirs".as_ref(), false).await.unwrap();
        assert!(vfs.sync_early_changes().await.is_err());
        assert_eq!(sim.get("/old/theirs").await.unwrap(), b"theirs");
    });
}

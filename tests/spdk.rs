//! What only the `spdk` engine has: a child to supervise, caps, and drives that it must refuse.

use std::os::unix::fs::{FileExt, PermissionsExt};
use std::process::Command;
use std::time::Instant;

use flashweave_nvme::{Status, io};
use futures_util::future::{join, join_all};
use rustix::process::{Pid, Signal, kill_process};

use crate::engines::{lab, reserve};
use crate::support::*;

/// `t1`'s `nvmf_tgt`, if it has one just now.
fn child(lab: &Lab) -> Option<i32> {
    let parent = format!("PPid:\t{}\n", lab.pid("t1"));
    let pids = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.into_iter().find(|pid| {
        std::fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|it| it.contains(&parent))
    })
}

fn is_running(pid: i32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| !status.contains("(zombie)"))
}

#[test]
fn a_missing_or_older_nvmf_tgt_is_refused_with_the_reason() {
    let lab = lab("native");
    lab.run("down");
    lab.edit(
        "lab/t1/targetd.toml",
        "engine = \"native\"",
        "engine = \"spdk\"\nspdk.program = \"./old\"",
    );
    lab.fails("up", &["old cannot be run", "install SPDK 26.05"]);
    for version in ["v25.09", "v26.01.1", "v26.05-pre git sha1 0123abc"] {
        lab.write("lab/t1/old", format!("#!/bin/sh\necho 'SPDK {version}'\n"));
        std::fs::set_permissions(lab.path("lab/t1/old"), PermissionsExt::from_mode(0o755)).unwrap();
        lab.fails("up", &[version, "26.05 or later", "fenced writer"]);
    }
    fails(lab.command("up --dir new --engine spdk").env("PATH", ""), &["nvmf_tgt cannot be run"]);
    assert!(!lab.path("new").exists());
}

#[test]
fn a_dead_nvmf_tgt_is_replaced_with_all_its_settings_and_none_outlives_its_parent() {
    if !has_spdk() {
        return;
    }
    let lab = Lab::start("--targets 1 --meta 1 --drive memory --drive-size 128MiB --engine spdk");
    let export = Export::create(&lab, "a", &format!("--size 16MiB --allow-host {}", host_nqn(1)));
    lab.fails("namespace limit a --max-iops 1500", &["multiples of 1000 IOPS"]);
    lab.fails("namespace allow a nqn.odd", &["spdk engine", "insists on the form"]);
    assert_eq!(
        lab.json("namespace limit a --max-bandwidth 2MiB/s")["max_bytes_per_second"],
        2 * MIB
    );
    let (client, data) = (lab.client(), random_bytes(1, 5 * MIB));
    client.write("/f", &data).unwrap();

    let first = child(&lab).unwrap();
    kill_process(Pid::from_raw(first).unwrap(), Signal::KILL).unwrap();
    wait_until("it is replaced", || child(&lab).is_some_and(|pid| pid != first));
    assert!(client.read("/f").unwrap() == data);
    client.write("/g", &data).unwrap();
    on_host(async move |host| {
        assert_eq!(status(export.connect_as(&host, 2).await), Status::CONNECT_INVALID_HOST);
        let (attached, started) = (export.connect_as(&host, 1).await.unwrap(), Instant::now());
        read(&attached, 0, 6 * MIB).await;
        // No machine is so fast or so slow that a cap lets more through.
        assert!(started.elapsed().as_secs() >= 2, "the cap is back");
    });

    let second = child(&lab).unwrap();
    lab.kill(&["t1"]);
    wait_until("it has ended with its parent", || !is_running(second));
}

/// A cap holds commands back inside `nvmf_tgt`, as a slow drive would.
#[test]
fn a_fence_outwaits_commands_that_are_held_up() {
    if !has_spdk() {
        return;
    }
    let lab = lab("spdk");
    let export = Export::create(
        &lab,
        "a",
        &format!("--size 16MiB --allow-host {} {}", host_nqn(1), host_nqn(2)),
    );
    lab.run("namespace limit a --max-bandwidth 1MiB/s");
    on_host(async move |host| {
        let [victim, other] = [
            export.connect_as(&host, 1).await.unwrap(),
            export.connect_as(&host, 2).await.unwrap(),
        ];
        let writes = join_all((0..32).map(|n| write(&victim, n << 17, &[1; 128 << 10])));
        let fence = async {
            // Its answer comes after the target has taken the writes that were sent before it.
            victim.0.flush(victim.1).await.unwrap();
            victim.0.flush(victim.1).await.unwrap();
            lab.run(&format!("namespace disallow a {}", host_nqn(1)));
            lab.node("t1").drives[0].counters.unwrap().writes
        };
        let (outcomes, at_fence) = join(writes, fence).await;
        assert!(outcomes.iter().any(Result::is_err), "the fence came while writes were held up");
        // This queues behind any write that the fence has left.
        read(&other, 0, 4096).await;
        assert_eq!(lab.node("t1").drives[0].counters.unwrap().writes, at_fence);
    });
}

#[test]
fn one_cluster_mirrors_between_the_two_engines() {
    if !has_spdk() {
        return;
    }
    let lab = Lab::start("--targets 2 --meta 1 --drive-size 128MiB");
    lab.edit("lab/t2/targetd.toml", "\"native\"", "\"spdk\"");
    lab.edit("lab/t2/targetd.toml", "d0.img", "d1.img");
    lab.reconfigure("t2", "");
    assert!(lab.node("t2").fallbacks.iter().any(|it| it.contains("does not survive a power cut")));
    let data = random_bytes(1, 12 * MIB + 1);
    lab.client().write("/f", &data).unwrap();
    for target in ["t1", "t2"] {
        lab.kill(&[target]);
        assert!(lab.client().read("/f").unwrap() == data);
        lab.run("up");
    }
}

#[test]
fn a_block_device_is_refused_until_it_has_no_write_cache() {
    if !has_spdk() {
        return;
    }
    let lab = lab("spdk");
    let Some(device) = LoopDevice::new(&lab) else { return };
    let cache = format!("/sys/block/{}/queue/write_cache", device.0.trim_start_matches("/dev/"));
    lab.run("down");
    lab.edit("lab/t1/targetd.toml", "d0.img", &device.0);
    std::fs::write(&cache, "write back").unwrap();
    lab.fails("up", &["volatile write cache"]);
    std::fs::write(&cache, "write through").unwrap();
    succeeds(Command::new("mkfs.ext4").args(["-q", &device.0]));
    lab.fails("up", &["not Flashweave's"]);
    succeeds(Command::new("blkdiscard").args(["--force", "--zeroout", &device.0]));
    lab.run("up");
    lab.client().write("/f", random_bytes(1, 9 * MIB)).unwrap();
    lab.reconfigure("t1", "");
    assert!(lab.client().read("/f").unwrap() == random_bytes(1, 9 * MIB));
    lab.run("down");
    std::fs::write(&cache, "write back").unwrap();
}

#[test]
fn what_a_crash_leaves_in_free_clusters_reaches_no_namespace() {
    if !has_spdk() {
        return;
    }
    let lab = lab("spdk");
    lab.run("down");
    let drive = std::fs::File::options().write(true).open(lab.path("lab/t1/d0.img")).unwrap();
    drive.write_all_at(&vec![0x5a; 112 * MIB], 16 * MIB as u64).unwrap();
    lab.run("up");
    let export = Export::create(&lab, "a", "--size 100MiB --allow-any-host");
    on_host(async move |host| {
        let attached = export.connect_as(&host, 1).await.unwrap();
        for cluster in 0..100 {
            write(&attached, cluster * MIB, &[0; 4096]).await.unwrap();
        }
        assert!(read(&attached, 0, 100 * MIB).await == vec![0; 100 * MIB]);
    });
}

#[test]
fn reservations_that_spdk_would_not_load_keep_no_other_namespace_away() {
    if !has_spdk() {
        return;
    }
    let lab = lab("spdk");
    lab.client().write("/f", [1; 5000]).unwrap();
    let export = Export::create(&lab, "a", "--size 8MiB --allow-any-host");
    on_host(async move |host| {
        // All registrants hold it, and the one that acquired it leaves.
        let [one, two] = &[
            export.connect_as(&host, 1).await.unwrap(),
            export.connect_as(&host, 2).await.unwrap(),
        ];
        reserve(one, io::RESERVATION_REGISTER, 3 << 30, [0, 11]).await.unwrap();
        reserve(two, io::RESERVATION_REGISTER, 3 << 30, [0, 22]).await.unwrap();
        reserve(one, io::RESERVATION_ACQUIRE, 5 << 8, [11, 0]).await.unwrap();
        reserve(one, io::RESERVATION_REGISTER, 1, [11, 0]).await.unwrap();
        lab.reconfigure("t1", "");
        for (number, expected) in [(1, Status::RESERVATION_CONFLICT), (2, Status::SUCCESS)] {
            assert_eq!(
                status(
                    write(&export.connect_as(&host, number).await.unwrap(), 0, &[0; 4096]).await
                ),
                expected
            );
        }

        let files =
            std::fs::read_dir(lab.path("lab/t1/spdk")).unwrap().map(|entry| entry.unwrap().path());
        let file = files
            .into_iter()
            .find(|path| path.extension().is_some_and(|it| it == "reservations"))
            .unwrap();
        std::fs::write(&file, "").unwrap();
        lab.reconfigure("t1", "");
        assert_eq!(lab.client().read("/f").unwrap(), [1; 5000]);
        assert!(export.connect_as(&host, 1).await.is_err());
        assert!(lab.node("t1").fallbacks.iter().any(|it| it.contains(file.to_str().unwrap())));
        std::fs::remove_file(file).unwrap();
        lab.reconfigure("t1", "");
        export.connect_as(&host, 1).await.unwrap();
    });
}

//! Drives that fail, rot, or are lost.

use std::os::unix::fs::FileExt;

use rustix::process::Signal;

use super::Verdict::*;
use super::{HEALTHY, filled, is_well_again, metric, reads, tells};
use crate::support::*;

/// A cluster whose `t1` has its drive in a mount of another. That mount can be frozen, or killed.
struct Stacked {
    // The mount goes first, so that nothing waits for it.
    mount: Mount,
    lab: Lab,
    _below: Lab,
}

impl Stacked {
    fn new() -> Option<Self> {
        let below = has_fuse().then(|| Lab::start("--targets 1 --meta 1 --drive-size 2GiB"))?;
        let (mount, lab) = (below.mount("m", ""), filled("--targets 3 --meta 1"));
        lab.run("down");
        std::fs::copy(lab.path("lab/t1/d0.img"), mount.path("d0.img")).unwrap();
        lab.edit("lab/t1/targetd.toml", "d0.img", mount.path("d0.img").to_str().unwrap());
        lab.run("up");
        Some(Self { mount, lab, _below: below })
    }
}

#[test]
fn a_drive_that_stops_answering_is_gone_round_and_then_fails_and_is_rebuilt() {
    let Some(Stacked { mount, lab, .. }) = &Stacked::new() else { return };
    // Row: A drive is slow
    mount.signal(Signal::STOP);
    reads(lab);
    lab.run("cp f fw:/g --timeout 2m");
    mount.signal(Signal::CONT);
    lab.reconfigure("t1", "");
    is_well_again(lab);

    // Row: A drive fails a sync, cannot read its label, or hangs
    lab.run("repair set --max-bandwidth 1MiB/s");
    mount.signal(Signal::KILL);
    tells(lab, &["failed: "], Warned);
    assert_eq!(metric(lab, "cluster_drive_failed"), 1.0);
    reads(lab);
    lab.run("repair set --max-bandwidth 1GiB/s");
    lab.run("repair wait");
    tells(lab, &[HEALTHY, "failed: "], Warned);
}

#[test]
fn a_drive_that_fails_its_reads_is_emptied() {
    // Row: A drive fails 32 commands
    let lab = filled("--targets 3 --meta 1");
    lab.drive("t1").set_len(2 << 20).unwrap();
    wait_until("it is failing", || {
        reads(&lab);
        drop(lab.command("fsck").output());
        lab.run("status").contains("failing")
    });
    lab.run("repair wait");
    tells(&lab, &[HEALTHY, "failing"], Warned);
    assert!(!lab.node("t1").drives[0].holds_data);
    reads(&lab);
}

#[test]
fn a_target_with_a_damaged_label_does_not_start() {
    // Row: A drive's label, catalog or map is damaged
    let lab = filled("--targets 3 --meta 1");
    lab.kill(&["t1"]);
    lab.drive("t1").write_all_at(b"damage", 30).unwrap();
    lab.fails("up", &["d0.img", "damaged"]);
    tells(&lab, &["NOT HEALTHY: t1/d0 is down"], Warned);
    reads(&lab);
}

#[test]
fn rot_in_one_copy_is_mended_and_in_both_is_listed() {
    // Row: Bits rot in one copy
    let lab = filled("--targets 2 --meta 1");
    let (data, log) = (lab.read("f"), || lab.text("lab/fsd1/log"));
    lab.run("scrub --wait");
    assert!(!log().contains("wrong checksum"));
    let used = lab.status().used_bytes;
    lab.damage("t1", &data[4096..][..32]);
    assert!(lab.run("scrub --wait").contains("Bad copies found and mended: 1"));
    assert!(log().contains("wrong checksum"));
    is_well_again(&lab);
    wait_until("the bad copy is erased", || lab.status().used_bytes <= used);

    // Row: All copies of some bytes are bad or gone
    ["t1", "t2"].into_iter().for_each(|target| lab.damage(target, &data[8192..][..32]));
    lab.fails("scrub --wait", &["could not be mended"]);
    tells(&lab, &["NOT HEALTHY", "files with lost bytes: 1", "fw:/f: 8192-12287"], Failed);
    lab.fails("cat fw:/f", &["Input/output error"]);
    lab.fails("fsck", &["problems found"]);
    lab.run("rm fw:/f");
    is_well_again(&lab);
}

#[test]
fn what_had_one_copy_on_a_lost_drive_is_named() {
    // Row: A drive is lost while data has only one copy
    let lab = Lab::start("--targets 3 --meta 1 --drive-size 64MiB");
    lab.run("layout set fw:/ --copies 1");
    lab.client().write("/f", random_bytes(1, 9000)).unwrap();
    let target = lab.client().placement("/f").unwrap().drives[0].replace("/d0", "");
    lab.kill(&[&target]);
    tells(&lab, &["NOT HEALTHY", "DATA CANNOT BE READ"], Failed);
    lab.run(&format!("target remove {target} --force"));
    tells(&lab, &["NOT HEALTHY", "fw:/f: 0-8999"], Failed);
    lab.fails("cat fw:/f", &["Input/output error"]);
    lab.run("rm fw:/f");
    is_well_again(&lab);
}

#[test]
fn a_block_namespace_on_a_lost_drive_is_named() {
    // Row: A block namespace's drive is lost
    let lab = Lab::start("--targets 3 --meta 1 --drive-size 64MiB");
    lab.run("namespace create disk --target t1 --size 1MiB --allow-any-host");
    lab.kill(&["t1"]);
    std::fs::remove_file(lab.path("lab/t1/d0.img")).unwrap();
    lab.run("up");
    let words = ["NOT HEALTHY: t1/d0 is missing", "block namespaces on t1/d0 are not served"];
    tells(&lab, &words, Failed);
    lab.fails("namespace delete disk", &["is recorded", "is back or removed"]);
    lab.run("target remove t1/d0");
    is_well_again(&lab);
}

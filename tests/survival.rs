//! Real input, and kill -9.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::support::*;

const ALL_NODES: [&str; 7] = ["fsd1", "fsd2", "fsd3", "t1", "t2", "t3", "t4"];

/// Copies in while each target in turn dies with the leader, and out again with it dead, and after all have died.
fn survives(source: &Path) -> usize {
    let lab = Lab::start("--drive-size 8GiB");
    let check = |name: &str| {
        lab.run(&format!("cp -r fw:/{name} back"));
        let files = assert_same_tree(source, &lab.path("back"));
        succeeds(std::process::Command::new("rm").arg("-rf").arg(lab.path("back")));
        files
    };
    let mut before = None;
    for target in &ALL_NODES[3..] {
        let (client, leader) = (lab.client(), lab.leader());
        let mapped = || {
            client.status().unwrap().nodes.iter().find(|node| node.name == *target).unwrap().drives
                [0]
            .mapped_bytes
            .unwrap()
        };
        let at_start = mapped();
        let mut copy = lab
            .command("cp -r")
            .arg(source)
            .arg(format!("fw:/{target}"))
            .stderr(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        wait_until("the target is being written to", || mapped() > at_start + (4 << 20));
        lab.kill(&[target, &leader]);
        assert!(copy.try_wait().unwrap().is_none(), "the copy ended before the kill");
        let output = copy.wait_with_output().unwrap();
        let complaints: Vec<_> = str::from_utf8(&output.stderr)
            .unwrap()
            .lines()
            .filter(|line| !line.contains("io_uring"))
            .collect();
        assert!(output.status.success() && complaints.is_empty(), "{complaints:?}");
        // The last round's copy was written with this target up.
        check(before.replace(*target).unwrap_or(target));
        lab.run("up");
    }
    lab.kill(&ALL_NODES);
    lab.run("up");
    assert!(lab.status().healthy);
    check(before.unwrap())
}

fn named_by(variable: &str) -> Option<PathBuf> {
    let path = std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
    path.ok_or_else(|| skip(&format!("{variable} is not set; scripts/test sets it"))).ok()
}

#[test]
fn the_gpt2_checkpoint_survives_kills() {
    if let Some(model) = named_by("FLASHWEAVE_TEST_MODEL") {
        assert_eq!(model.metadata().unwrap().len(), 548_105_171);
        survives(&model);
    }
}

#[test]
fn a_real_tree_of_ten_thousand_files_survives_kills() {
    if let Some(tree) = named_by("FLASHWEAVE_TEST_TREE") {
        assert!(survives(&tree) >= 10_000);
    }
}

#[test]
fn a_write_rides_out_the_death_of_every_node() {
    let lab = Lab::start("--drive-size 512MiB");
    let data = random_bytes(1, 100 * MIB);
    let file = lab.client().create("/f").unwrap();
    file.write_at(&data[..50 * MIB], 0).unwrap();
    lab.kill(&ALL_NODES);
    lab.run("up");
    file.write_at(&data[50 * MIB..], 50 << 20).unwrap();
    file.close().unwrap();
    assert!(lab.client().read("/f").unwrap() == data);
}

#[test]
fn a_damaged_copy_is_read_around_and_two_give_an_error() {
    // Each case has a cluster of its own, since a read has the damage that it meets repaired.
    let damaged = |targets: &[&str]| {
        let lab = Lab::small();
        lab.write("f", random_bytes(1, 12 * MIB));
        lab.run("cp f fw:/f");
        for target in targets {
            let drive = std::fs::File::options()
                .write(true)
                .open(lab.path(&format!("lab/{target}/d0.img")))
                .unwrap();
            drive
                .write_all_at(&vec![0x55; 30 * MIB], 2 << 20)
                .and_then(|()| drive.sync_all())
                .unwrap();
        }
        lab
    };
    let lab = damaged(&["t1"]);
    lab.run("cp fw:/f back");
    assert!(lab.read("back") == lab.read("f"));
    let lab = damaged(&["t1", "t2"]);
    lab.write("back", lab.read("f"));
    lab.fails(
        "cp fw:/f back",
        &["fw:/f", "Input/output error", "t1/d0: wrong checksum", "t2/d0: wrong checksum"],
    );
    assert!(lab.read("back") == lab.read("f"), "a failed copy leaves the old file");
}

#[test]
fn a_node_that_missed_a_compacted_log_catches_up_and_can_lead() {
    let lab = Lab::start("--targets 1 --drive-size 64MiB");
    ALL_NODES[..3].iter().for_each(|node| lab.reconfigure(node, "log_size = '64KiB'"));
    lab.kill(&["fsd3"]);
    let client = lab.client();
    (0..300).for_each(|n| client.write(format!("/{n}"), random_bytes(n, 500)).unwrap());
    lab.run("up");
    wait_until("fsd3 has a snapshot", || {
        lab.text("lab/fsd3/log").contains("installed a snapshot of group 2")
    });
    wait_until("fsd3 leads", || {
        let leader = lab.leader();
        if leader != "fsd3" {
            lab.kill(&[&leader]);
            lab.status();
            lab.run("up");
        }
        leader == "fsd3"
    });
    (0..300).for_each(|n| assert_eq!(client.read(format!("/{n}")).unwrap(), random_bytes(n, 500)));
}

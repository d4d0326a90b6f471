//! Targets, metadata nodes and clients that die, freeze, or are cut off.

use std::io::Write;
use std::process::Stdio;

use rustix::process::Signal;

use super::Verdict::*;
use super::{HEALTHY, filled, is_well_again, metric, reads, tells};
use crate::support::*;

#[test]
fn one_target_after_the_other_goes() {
    // Row: A target dies, freezes or is cut off
    let lab = filled("--targets 3 --meta 1");
    lab.kill(&["t1"]);
    tells(&lab, &["NOT HEALTHY: t1/d0 is down (repair starts in", "1 of 4 nodes"], Warned);
    reads(&lab);
    lab.fails("scrub --wait", &["were not read"]);
    lab.fails("fsck", &["were not checked"]);

    // Row: Fewer failure domains are up than a layout has copies
    lab.run("layout set fw:/ --copies 3");
    lab.run("cp f fw:/three");
    tells(&lab, &["segments written with too few copies"], Warned);

    // Row: All copies of some bytes are away
    lab.kill(&["t2", "t3"]);
    assert!(lab.run("status").contains("DATA CANNOT BE READ"), "it is said at once");
    tells(&lab, &["DATA CANNOT BE READ", "none of its drives is up"], Failed);
    assert!(metric(&lab, "cluster_unreadable_bytes") >= lab.read("f").len() as f64);
    lab.fails("cat fw:/f --timeout 1s", &["timed out"]);
    lab.fails("scrub --wait", &["were not read"]);
    lab.fails("fsck", &["were not checked"]);
    let says = |command| String::from_utf8(lab.command(command).output().unwrap().stdout).unwrap();
    assert!(says("scrub --wait").contains("Checked 0 B") && says("fsck").contains(" 0 segments"));

    lab.run("up");
    is_well_again(&lab);
    assert_eq!(metric(&lab, "cluster_unreadable_bytes"), 0.0);
    lab.run("scrub --wait");
    lab.run("fsck");
}

#[test]
fn with_one_failure_domain_left_reads_go_on_and_writes_wait() {
    // Row: Only one failure domain of a pool is up
    let lab = filled("--targets 2 --meta 1");
    lab.signal("t1", Signal::STOP);
    tells(&lab, &["NOT HEALTHY: t1/d0 is down", "WRITES WAIT in pool default"], Failed);
    assert_eq!(metric(&lab, "pool_writes_blocked"), 1.0);
    reads(&lab);
    lab.fails("cp f fw:/g --timeout 5s", &["too few failure domains"]);
    lab.signal("t1", Signal::CONT);
    is_well_again(&lab);
}

#[test]
fn a_client_that_alone_is_cut_off_from_a_target_is_told_so() {
    // Row: One client alone cannot reach a target
    let Some(network) = Network::new() else { return };
    let lab = filled("--targets 2 --meta 1");
    let port = lab.node("t1").addresses[0].port;
    network.take(&lab, &["fsd1/fsd.toml", "t1/targetd.toml", "t2/targetd.toml"]);
    network.shell(&format!(
        "ip netns exec $N-client nft 'table ip t {{ chain c {{ type filter hook output priority 0; tcp dport {port} reject with tcp reset; }}; }}'"
    ));
    let client =
        |arguments: &str| network.on("client", &lab, &format!("{arguments} --cluster lab"));
    assert!(succeeds(&mut client("status")).starts_with(HEALTHY));
    let doctor = client("doctor").output().unwrap();
    assert!(String::from_utf8(doctor.stdout).unwrap().contains("t1 cannot be reached"));
    assert_eq!(doctor.status.code(), Some(1));
    succeeds(&mut client("cp fw:/f back"));
    fails(&mut client("cp f fw:/g --timeout 5s"), &["timed out"]);
    network.shell("ip netns exec $N-client nft flush ruleset");
    succeeds(&mut client("cp f fw:/g"));
}

#[test]
fn what_a_dead_client_had_not_committed_is_reclaimed() {
    // Row: A client dies or freezes
    let lab = Lab::start("--targets 2 --meta 1 --drive-size 512MiB");
    let mut copy =
        Running(lab.command("cp /dev/stdin fw:/f").stdin(Stdio::piped()).spawn().unwrap());
    copy.0.stdin.as_ref().unwrap().write_all(&random_bytes(1, 16 * MIB)).unwrap();
    wait_until("it has a lease", || lab.status().used_bytes > 0);
    copy.0.kill().unwrap();
    tells(&lab, &[HEALTHY], Sound);
    lab.fails("stat fw:/f", &["No such file"]);
    lab.wait_until_empty();
}

#[test]
fn metadata_nodes_go_and_lose_their_data() {
    // Row: A minority of the metadata nodes is down
    let lab = filled("--targets 2");
    let wipe = |node: &str| std::fs::remove_dir_all(lab.path(&format!("lab/{node}/data"))).unwrap();
    lab.run("meta backup saved");
    lab.kill(&["fsd1"]);
    tells(&lab, &[HEALTHY, "1 of 5 nodes are not up"], Warned);
    lab.run("mkdir fw:/later");

    // Row: A metadata node's log or store is damaged, or its folder is lost
    wipe("fsd1");
    lab.run("up");
    is_well_again(&lab);

    // Row: A majority of the metadata nodes is down
    let has_no_quorum = || {
        for command in ["status", "scrub --wait", "fsck", "ls fw:/"] {
            lab.fails(&format!("{command} --timeout 2s"), &["quorum"]);
        }
        assert_eq!(lab.command("doctor").output().unwrap().status.code(), Some(1));
    };
    lab.kill(&["fsd2", "fsd3"]);
    has_no_quorum();

    // Row: A majority has lost its data
    lab.run("down");
    ["fsd2", "fsd3"].into_iter().for_each(wipe);
    lab.run("meta recover --config lab/fsd1/fsd.toml");
    lab.run("up");
    is_well_again(&lab);
    lab.run("stat fw:/later");

    // Row: All have
    lab.run("down");
    ["fsd1", "fsd2", "fsd3"].into_iter().for_each(wipe);
    lab.fails("up", &["every metadata node has lost its data"]);
    has_no_quorum();
    lab.run("meta restore saved --config lab/fsd1/fsd.toml");
    lab.run("up");
    is_well_again(&lab);
    lab.fails("stat fw:/later", &["No such file"]);
    reads(&lab);
}

#[test]
fn a_shard_without_a_quorum_holds_up_its_own_filesets_alone() {
    // Row: A majority of [one shard's nodes]
    let lab = Lab::start("--meta 6 --shards 2 --targets 2 --drive-size 64MiB");
    assert_eq!(lab.json("fileset create fw:/a")["shard"], 2);
    lab.run("mkdir fw:/a/d");
    let client = lab.client();
    wait_until("each shard is on three nodes of its own", || {
        let shards = client.shards().unwrap();
        shards.iter().all(|it| it.nodes.len() == 3 && it.moving_to.is_none())
            && shards[1].nodes.iter().all(|node| !shards[0].nodes.contains(node))
    });
    let nodes = client.shards().unwrap().remove(1).nodes;
    lab.kill(&[&nodes[0], &nodes[1]]);
    lab.fails("ls fw:/a --timeout 2s", &["timed out"]);
    lab.fails("status --timeout 2s", &["shard 2"]);
    lab.run("mkdir fw:/b");

    lab.run("up");
    assert!(lab.run("ls fw:/a").contains('d'));
}

//! `shard` and `fileset`, with real processes.

use serde_json::json;

use crate::support::*;

#[test]
fn a_fileset_is_created_listed_moved_backed_up_and_removed() {
    let lab = Lab::start("--meta 3 --targets 2 --drive-size 256MiB");
    lab.fails("fileset create fw:/a --shard 2", &["no shard 2", "shard add"]);
    lab.fails("shard add --total 65", &["at most 64"]);
    assert_eq!(lab.json("shard add --total 3")["shards"], 3);
    let watching_moves = |command| lab.client().watching_moves(|| lab.json(command)).unwrap();
    let (created, saw_moves) = watching_moves("fileset create fw:/a");
    assert!(created["shard"] == 2 && !saw_moves);
    lab.fails("fileset create fw:/a", &["fw:/a", "exists"]);
    lab.write("data", random_bytes(1, 9 << 20));
    lab.run("cp data fw:/a/data");
    lab.fails("mv fw:/a/data fw:/data", &["different filesets"]);
    assert!(watching_moves("fileset move fw:/a/ --shard 3").1);
    let listed = json!([{ "path": "/a", "tenant": "default", "shard": 3, "moving_to": null, "files": 1, "bytes": 9 << 20 }]);
    assert_eq!(lab.json("fileset list"), listed);
    wait_until("each node leads a shard", || {
        let shards = lab.client().shards().unwrap();
        ["fsd1", "fsd2", "fsd3"].iter().all(|node| shards.iter().any(|it| it.leader == *node))
    });
    assert!(lab.status().used_bytes >= 18 << 20);

    lab.run("down");
    lab.run("up");
    assert!(lab.client().read("/a/data").unwrap() == lab.read("data"));
    lab.run("scrub --wait");
    assert_eq!(lab.json("fsck")["inodes"], 3);
    lab.run("meta backup saved");
    lab.run("fsck --backup saved");
    lab.fails("fileset remove fw:/a", &["not empty"]);
    lab.run("mkdir -p fw:/a/before/d fw:/a/z/d");
    lab.run("fileset create fw:/a/inner");
    lab.run("cp data fw:/a/inner/data");
    lab.fails("rm -r fw:/a", &["files are removed", "flashweave fileset remove"]);
    assert_eq!(lab.run("ls fw:/a") + &lab.run("ls fw:/a/inner"), "inner\n");
    lab.run("fileset remove fw:/a/inner");
    lab.run("fileset remove fw:/a");
    assert_eq!(lab.run("ls fw:/"), "");
    lab.wait_until_empty();
}

#[test]
fn shards_on_threads_of_their_own_move_between_six_nodes() {
    let lab = Lab::start("--meta 6 --shards 5 --meta-threads 6 --targets 2 --drive-size 256MiB");
    let (client, data) = (lab.client(), random_bytes(1, 100_000));
    let nodes_of = |shard: usize| client.shards().unwrap().remove(shard - 1).nodes;
    let wait_until_settled = || {
        wait_until("each shard is on its three nodes", || {
            client.shards().unwrap().iter().all(|it| it.nodes.len() == 3 && it.moving_to.is_none())
        })
    };
    for shard in [2, 3, 4, 5, 1] {
        assert_eq!(lab.json(&format!("fileset create fw:/{shard}"))["shard"], shard);
    }
    wait_until_settled();

    // The connection of one client follows it from thread to thread, with calls in flight.
    let from = nodes_of(2).remove(0);
    let to = (1..=6).map(|it| format!("fsd{it}")).find(|it| !nodes_of(2).contains(it)).unwrap();
    std::thread::scope(|scope| {
        for shard in 1..=5 {
            let (client, data) = (&client, &data);
            scope.spawn(move || {
                (0..40).for_each(|it| {
                    client.write(format!("/{shard}/{it}"), &data[..it * 100]).unwrap()
                })
            });
        }
        lab.run(&format!("shard move 2 --from {from} --to {to}"));
    });
    assert!(nodes_of(2).contains(&to) && !nodes_of(2).contains(&from));
    wait_until("the old replica's files are gone", || {
        !lab.path(&format!("lab/{from}/data/shard2.store")).exists()
    });
    lab.fails("shard move 2 --from fsd1 --to fsd9", &["no metadata node \"fsd9\""]);
    lab.fails("shard replicas 4", &["3 or 5"]);

    lab.run(&format!("meta remove {to}"));
    wait_until_settled();
    assert!((1..=5).all(|shard| !nodes_of(shard).contains(&to)));
    lab.run("fileset move fw:/3 --shard 2");
    lab.run("down");
    lab.run("up");
    for (shard, number) in (1..=5).flat_map(|shard| (0..40).map(move |it| (shard, it))) {
        assert!(client.read(format!("/{shard}/{number}")).unwrap() == data[..number * 100]);
    }
    assert_eq!(lab.json("fsck")["inodes"], 206);
}

#[test]
fn a_mount_shows_filesets_as_directories_and_writes_through_a_move() {
    if !has_fuse() {
        return;
    }
    let lab = Lab::small();
    lab.run("shard add");
    let mount = lab.mount("m", "");
    mount.shell("test ! -e a && mkdir plain && seq 100000 > plain/numbers");
    lab.run("fileset create fw:/a --shard 2");
    mount.shell(
        "cp -a plain a/copy && mv plain a/moved && cmp a/copy/numbers a/copy/../../a/moved/numbers",
    );
    assert_eq!(
        mount.shell("stat -c %h . a; ls -l | cut -c1-10 | tail -1").trim(),
        "3\n4\ndrwxr-xr-x"
    );
    assert!(mount.shell("ln a/copy/numbers link 2>&1 || true").contains("cross-device"));
    std::thread::scope(|scope| {
        let writing =
            scope.spawn(|| mount.shell("for i in $(seq 150); do seq $((i * 20)) > a/$i; done"));
        for shard in [1, 2].into_iter().cycle().take_while(|_| !writing.is_finished()) {
            lab.run(&format!("fileset move fw:/a --shard {shard}"));
            std::thread::sleep(std::time::Duration::from_millis(300));
        }
    });
    let client = lab.client();
    for number in 1..=150 {
        let lines: String = (1..=number * 20).map(|it| format!("{it}\n")).collect();
        assert_eq!(client.read(format!("/a/{number}")).unwrap(), lines.as_bytes());
    }
    lab.run("fsck");
}

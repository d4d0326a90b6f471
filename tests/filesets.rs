//! `shard` and `fileset`, with real processes.

use serde_json::json;

use crate::support::*;

#[test]
fn a_fileset_is_created_listed_moved_backed_up_and_removed() {
    let lab = Lab::start("--meta 3 --targets 2 --drive-size 256MiB");
    lab.fails("fileset create fw:/a --shard 2", &["no shard 2", "shard add"]);
    lab.fails("shard add --total 17", &["at most 16"]);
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
        let shards = lab.run("shard list");
        ["fsd1", "fsd2", "fsd3"].iter().all(|node| shards.contains(node))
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

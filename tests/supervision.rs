//! What systemd and an operator's scripts rely on: readiness, stopping, logs and waiting.

use std::os::unix::net::UnixDatagram;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use crate::engines::lab;
use crate::support::*;

on_both_engines! {
    a_target_that_is_stopped_keeps_the_writes_that_no_host_has_flushed,
}

fn a_target_that_is_stopped_keeps_the_writes_that_no_host_has_flushed(engine: &str) {
    let lab = std::rc::Rc::new(lab(engine));
    let export = Export::create(&lab, "disk", "--size 8MiB --allow-any-host");
    on_host(async move |host| {
        let (attached, data) =
            (export.connect_as(&host, 1).await.unwrap(), random_bytes(1, 3 * MIB));
        write(&attached, 0, &data).await.unwrap();
        lab.stop("t1");
        lab.run("up");
        assert!(read(&export.connect_as(&host, 1).await.unwrap(), 0, data.len()).await == data);
    });
}

#[test]
fn a_daemon_is_ready_without_a_quorum_logs_json_and_stops_with_success() {
    let lab = Lab::start("--targets 1 --drive-size 64MiB");
    lab.run("down");
    for (daemon, node) in [("fsd", "fsd1"), ("targetd", "t1")] {
        let systemd = UnixDatagram::bind(lab.path(node)).unwrap();
        systemd.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let next = || {
            let mut bytes = [0; 100];
            let len = systemd.recv(&mut bytes).unwrap();
            String::from_utf8_lossy(&bytes[..len]).trim().to_owned()
        };
        let mut command =
            lab.command(&format!("{daemon} --config lab/{node}/{daemon}.toml --log-format json"));
        command
            .env("NOTIFY_SOCKET", lab.path(node))
            .stderr(std::fs::File::create(lab.path("log")).unwrap());
        let mut process = Running(command.spawn().unwrap());
        assert_eq!(
            std::iter::repeat_with(next).find(|it| !it.starts_with("EXTEND")).unwrap(),
            "READY=1"
        );
        lab.signal(node, Signal::TERM);
        assert_eq!(next(), "STOPPING=1");
        assert!(process.0.wait().unwrap().success());
        let lines: Vec<Value> =
            lab.text("log").lines().map(|it| serde_json::from_str(it).unwrap()).collect();
        assert!(lines.iter().all(|it| it["timestamp"].is_string() && it["level"].is_string()));
        assert_eq!(lines.last().unwrap()["message"], "stopped");
    }
    let failed =
        lab.command("fsd --config nowhere").env("FLASHWEAVE_LOG_FORMAT", "JSON").output().unwrap();
    let line: Value = serde_json::from_slice(&failed.stderr).unwrap();
    assert!(line["level"] == "ERROR" && line["message"].as_str().unwrap().contains("nowhere"));
}

#[test]
fn a_leader_hands_over_as_it_stops_and_status_waits_until_it_is_back() {
    let lab = Lab::start("--targets 2 --drive-size 64MiB");
    let (client, leader) = (lab.client(), lab.leader());
    client.write("/before", random_bytes(1, MIB)).unwrap();
    lab.run("status --wait 1m");
    lab.stop(&leader);
    assert!(lab.text(&format!("lab/{leader}/log")).contains("has handed group 2 over"));
    client.write("/after", b"x").unwrap();
    lab.stop("t2");
    lab.fails("status --wait 1s", &[&format!("{leader} is down"), "t2 is down", "NOT HEALTHY"]);
    let mut waiting =
        Running(lab.command("status --wait 2m").stdout(Stdio::null()).spawn().unwrap());
    lab.run("up");
    assert!(waiting.0.wait().unwrap().success());
    assert!(
        lab.status()
            .nodes
            .iter()
            .all(|it| it.version.as_deref() == Some(env!("CARGO_PKG_VERSION")))
    );
    assert!(client.read("/before").unwrap() == random_bytes(1, MIB));
}

#[test]
fn a_mount_that_may_wait_outwaits_a_cluster_that_starts_after_it() {
    if !has_fuse() {
        return;
    }
    let lab = Lab::small();
    lab.client().write("/f", b"there").unwrap();
    lab.run("down");
    std::thread::scope(|scope| {
        let mounting = scope.spawn(|| lab.mount("a", "--timeout 1s --wait 2m"));
        // By the time that this one has given up, so would the other have.
        lab.fails("mount --timeout 3s .", &["no metadata quorum"]);
        lab.run("up");
        assert_eq!(mounting.join().unwrap().shell("cat f"), "there");
    });
}

#[test]
fn every_command_has_a_man_page_with_its_example_and_bash_completes_it() {
    let lab = Lab::empty();
    lab.run("manual --out man");
    for entry in std::fs::read_dir(lab.path("man")).unwrap().map(Result::unwrap) {
        let page = std::fs::read_to_string(entry.path()).unwrap();
        assert!(page.contains(".SH EXAMPLE\n.EX\n"), "{:?}", entry.file_name());
    }
    assert!(lab.text("man/flashweave-layout-set.1").contains(r"\-\-stripe\-count"));
    assert!(lab.text("man/flashweave-meta-recover.1").contains("scrub"));
    lab.write("completions", lab.run("completions bash"));
    let script = "source completions; COMP_WORDS=(flashweave qos ap) COMP_CWORD=2; _flashweave flashweave ap qos; echo $COMPREPLY";
    assert_eq!(
        succeeds(Command::new("bash").args(["-c", script]).current_dir(lab.path(""))),
        "apply\n"
    );
}

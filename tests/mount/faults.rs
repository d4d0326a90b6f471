//! Mounts, while nodes of the cluster and other mounts fail.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

#[test]
fn work_goes_on_without_an_error_through_the_deaths_of_leaders_and_targets() {
    if !has_fuse() {
        return;
    }
    let lab = Lab::start("--targets 3 --meta 3 --drive-size 1GiB");
    let (a, b) = (lab.mount("a", ""), lab.mount("b", ""));
    let held = File::create(a.path("lock")).unwrap();
    held.lock().unwrap();
    let (steps, stop) = (AtomicU64::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let worker = scope.spawn(|| {
            let mut log = File::options().create(true).append(true).open(b.path("log")).unwrap();
            while !stop.load(SeqCst) {
                let data = random_bytes(steps.load(SeqCst), 300_000);
                fs::write(a.path("draft"), &data).unwrap();
                fs::rename(a.path("draft"), a.path("latest")).unwrap();
                assert!(fs::read(b.path("latest")).unwrap() == data);
                log.write_all(b"x").and_then(|()| log.sync_all()).unwrap();
                steps.fetch_add(1, SeqCst);
            }
        });
        for target in ["t1", "t2"] {
            lab.kill(&[&lab.leader(), target]);
            let goal = steps.load(SeqCst) + 20;
            wait_until("work goes on", || steps.load(SeqCst) > goal || worker.is_finished());
            lab.run("up");
        }
        stop.store(true, SeqCst);
    });
    assert_eq!(fs::metadata(a.path("log")).unwrap().len(), steps.load(SeqCst));
    assert!(File::open(b.path("lock")).unwrap().try_lock().is_err());
}

#[test]
fn while_the_cluster_is_down_calls_wait_can_be_interrupted_and_then_go_on() {
    if !has_fuse() {
        return;
    }
    let lab = Lab::small();
    let (a, soft) = (lab.mount("a", ""), lab.mount("soft", "--timeout 2s"));
    let data = random_bytes(1, 3 * MIB);
    lab.client().write("/old", &data).unwrap();
    // In a directory where another call waits, a change would wait in the kernel, and not for us.
    lab.client().create_dir("/apart").unwrap();
    // Each has written to a file, and goes on when it is given a line.
    let start = |directory: &str, name: &str, code: &str| {
        let script = format!(
            "import os; os.chdir('{directory}'); f = open('{name}', 'wb', 0); f.write(bytes(9000)); print(flush=True); input(); {code}"
        );
        let mut python = Command::new("python3");
        python.args(["-I", "-c", &script]).current_dir(a.path("")).stderr(Stdio::null());
        let mut child = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        child
    };
    let mut patient =
        start(".", "patient", "f.write(open('old', 'rb').read()); f.close(); os.mkdir('made')");
    let handler = "import signal as s; s.signal(s.SIGALRM, lambda *_: 0); s.alarm(1)";
    let mut alarmed = start(
        "apart",
        "alarmed",
        &format!("{handler}\ntry: os.mkdir('never')\nexcept InterruptedError: print(flush=True)"),
    );
    let mut killed = start(".", "killed", "os.fsync(f)");
    // Tests that run in a shell's background inherit an ignored SIGINT.
    let read = "import signal as s; s.signal(s.SIGINT, s.default_int_handler)\ntry: f.read(9)\nexcept KeyboardInterrupt: print(flush=True)";
    lab.client().write("/apart/cold", &data).unwrap();
    let mut reader = start(
        "apart",
        "reader",
        &format!("f.close(); f = open('cold', 'rb'); print(flush=True); input()\n{read}"),
    );
    reader.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    reader.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    lab.run("down");
    for child in [&mut patient, &mut alarmed, &mut killed, &mut reader] {
        child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }
    assert_eq!(fs::create_dir(soft.path("d")).unwrap_err().kind(), ErrorKind::TimedOut);
    alarmed.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    kill_process(Pid::from_child(&killed), Signal::KILL).unwrap();
    assert_eq!(killed.wait().unwrap().signal(), Some(9));
    kill_process(Pid::from_child(&reader), Signal::INT).unwrap();
    assert_eq!(reader.wait_with_output().unwrap().stdout, b"\n");
    wait_until("the outage is logged", || lab.text("a.log").contains("no metadata quorum"));
    assert!(patient.try_wait().unwrap().is_none());
    lab.run("up");
    assert!(patient.wait().unwrap().success() && alarmed.wait().unwrap().success());
    assert!(fs::read(soft.path("patient")).unwrap() == [&[0; 9000], &data[..]].concat());
    assert!(soft.path("made").is_dir() && !soft.path("apart/never").exists());
    wait_until("what the killed process wrote is there", || {
        soft.path("killed").metadata().unwrap().len() == 9000
    });
}

#[test]
fn a_frozen_mount_loses_its_leases_and_then_its_locks_and_shows_nothing_stale() {
    if !has_fuse() {
        return;
    }
    let lab = Lab::small();
    let (a, b) = (lab.mount("a", ""), lab.mount("b", ""));
    fs::write(a.path("f"), "old").unwrap();
    assert_eq!(fs::read(b.path("f")).unwrap(), b"old");
    // In a process of its own: any child of this one would close the file, and wait for the mount.
    let script = "exec 3> locked; flock 3; echo; read; printf late >&3 && sync /dev/fd/3";
    let mut holder = Command::new("bash");
    holder.args(["-c", script]).current_dir(b.path("")).stdin(Stdio::piped());
    let mut holder = holder.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    holder.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    b.signal(Signal::STOP);
    fs::write(a.path("f"), "newer").unwrap();
    std::thread::scope(|scope| {
        let size = scope.spawn(|| b.path("f").metadata().unwrap().len());
        a.shell("flock locked sh -c 'printf next > locked'");
        assert!(!size.is_finished(), "the frozen mount's kernel has answered by itself");
        b.signal(Signal::CONT);
        assert_eq!(size.join().unwrap(), 5);
    });
    drop(holder.stdin.take());
    let ended = holder.wait_with_output().unwrap();
    assert!(String::from_utf8_lossy(&ended.stderr).contains("Input/output error"), "{ended:?}");
    assert_eq!(b.shell("cat f locked"), "newernext");
}

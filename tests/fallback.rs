//! The demo, as it is first run: without root, and perhaps in a container.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::support::*;

/// What the demo says on standard error.
fn demo() -> String {
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(folder.path(), std::fs::Permissions::from_mode(0o777)).unwrap();
    // Another process copies it: a file that this one has open for writing could not be run.
    succeeds(Command::new("cp").arg(binary()).arg(folder.path()));
    let mut command = Command::new(folder.path().join("flashweave"));
    command
        .args(["demo", "--json"])
        .env_clear()
        .env("TMPDIR", folder.path())
        .current_dir(folder.path());
    if is_root() {
        command.uid(65534).gid(65534);
    }
    let output = command.output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{said}");
    assert_eq!(
        serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()["verified"],
        true
    );
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1, "the demo cleans up");
    said
}

/// Makes a system call fail on this thread, and in whatever it starts.
fn refuse(call: i64, rules: Vec<SeccompRule>, errno: i32) {
    let filter = SeccompFilter::new(
        [(call, rules)].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(errno as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

#[test]
fn the_demo_runs_without_root() {
    demo();
}

#[test]
fn the_demo_falls_back_and_says_so_without_io_uring_and_o_direct() {
    let confined = std::thread::spawn(|| {
        // Docker's profile refuses the first, and some overlay and FUSE file systems the second.
        refuse(libc::SYS_io_uring_setup, Vec::new(), libc::EPERM);
        let argument = |index, comparison, value: i32| {
            SeccompCondition::new(index, SeccompCmpArgLen::Dword, comparison, value as u64).unwrap()
        };
        let sets_direct = vec![
            argument(1, SeccompCmpOp::Eq, libc::F_SETFL),
            argument(2, SeccompCmpOp::MaskedEq(libc::O_DIRECT as u64), libc::O_DIRECT),
        ];
        refuse(libc::SYS_fcntl, vec![SeccompRule::new(sets_direct).unwrap()], libc::EINVAL);
        demo()
    });
    let said = confined.join().unwrap();
    assert!(
        said.contains("t1: io_uring is not available")
            && said.contains("t1: O_DIRECT is not available"),
        "{said}"
    );
    assert!(said.contains("WARN io_uring is not available"), "the client says so too: {said}");
}

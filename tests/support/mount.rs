use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use std::sync::mpsc;
use std::time::Duration;

use flashweave_mount::Mounted;
use rustix::process::{Pid, Signal, kill_process};

use super::{Lab, is_on_path, is_root, skip, succeeds, wait_until};

const DEADLINE: Duration = Duration::from_secs(300);

/// Says that the test was skipped if nothing can be mounted.
pub(crate) fn has_fuse() -> bool {
    let opens = File::options().read(true).write(true).open("/dev/fuse").is_ok();
    let works = opens && (is_root() || is_on_path("fusermount3"));
    if !works {
        skip("it needs /dev/fuse, and root or fusermount3");
    }
    works
}

/// A mount's process, which stands for one node. It is killed and unmounted when dropped.
pub(crate) struct Mount {
    pub(crate) directory: PathBuf,
    process: Child,
    _watchdog: mpsc::Sender<()>,
}

impl Lab {
    /// Mounts on a directory of this name.
    pub(crate) fn mount(&self, name: &str, options: &str) -> Mount {
        let directory = self.path(name);
        drop(std::fs::create_dir(&directory));
        let log = File::create(self.path(&format!("{name}.log"))).unwrap();
        let mut command = self.command(&format!("mount --foreground {name} {options}"));
        let mut process = command.stdin(Stdio::null()).stderr(log).spawn().unwrap();
        wait_until("it is mounted", || {
            let log = self.text(&format!("{name}.log"));
            assert!(process.try_wait().unwrap().is_none(), "{log}");
            log.contains("mounted on")
        });
        // Calls on a mount wait for ever, so this is every test's deadline.
        let (pid, (_watchdog, alive)) = (Pid::from_child(&process), mpsc::channel());
        std::thread::spawn(move || {
            if alive.recv_timeout(DEADLINE) == Err(mpsc::RecvTimeoutError::Timeout) {
                _ = kill_process(pid, Signal::KILL);
            }
        });
        Mount { directory, process, _watchdog }
    }
}

impl Mount {
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub(crate) fn wait(&mut self) -> std::process::ExitStatus {
        self.process.wait().unwrap()
    }

    pub(crate) fn peak_bytes(&self) -> usize {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
    }

    /// Runs a shell script in it, and returns the output.
    #[track_caller]
    pub(crate) fn shell(&self, script: &str) -> String {
        succeeds(
            Command::new("bash")
                .args(["-euo", "pipefail", "-c", script])
                .current_dir(&self.directory),
        )
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        drop((self.process.kill(), self.process.wait()));
        if let Ok(Some(mounted)) = Mounted::at(&self.directory) {
            drop(mounted.unmount(true));
        }
        if std::thread::panicking() {
            eprint!(
                "{}",
                std::fs::read_to_string(self.directory.with_extension("log")).unwrap_or_default()
            );
        }
    }
}

//! A scratch's processes on one host: a target, the mount, and on the first hosts an `fsd`.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use flashweave_client::admin::NodeState;
use flashweave_client::{Client, Config};
use flashweave_config::Size;
use flashweave_keys::Key;
use flashweave_mount::Mounted;
use rustix::process::{getegid, geteuid};
use serde_json::json;

use super::folder::{Folder, unless_missing, write_new};
use super::link::Link;
use crate::process::DaemonKind::{self, Fsd, Targetd};
use crate::process::{Background, Daemon, Spawned};
use crate::program;
use crate::scratch::network::without_user;
use crate::scratch::protocol::Spec;

/// A status takes a second if a node is frozen, and then names that node. This allows for it.
const STATUS_TIMEOUT: Duration = Duration::from_millis(1400);
/// How many ports a host needs: for `fsd`, for NVMe, and for the target's management.
pub(super) const PORTS: u16 = 3;

pub(super) struct HostProcesses {
    folder: Folder,
    started: Vec<Spawned>,
}

impl HostProcesses {
    pub(super) fn new(folder: Folder) -> Self {
        Self { folder, started: Vec::new() }
    }

    pub(super) fn folder(&self) -> &Folder {
        &self.folder
    }

    fn daemon(&self, kind: DaemonKind) -> Daemon {
        Daemon::new(kind, self.folder.path(), kind.command().into())
    }

    fn mount_process(&self) -> Background {
        Background::new("mount".into(), self.folder.path().join("mount"))
    }

    /// Writes the daemons' configurations and the cluster file. `own` is the first of this host's
    /// ports.
    pub(super) fn configure(
        &self,
        spec: &Spec,
        own: SocketAddr,
        sizes: &[Size],
        metadata: &[SocketAddr],
        key: &Key,
    ) -> Result<()> {
        let (cluster, number) = (&spec.cluster, spec.index + 1);
        let write_node = |kind, keys: serde_json::Value| {
            let node = self.daemon(kind);
            fs::create_dir(node.folder())?;
            write_new(&node.key_file(), &(key.reveal() + "\n"))?;
            write_new(&node.config_file(), &toml::to_string(&keys)?)
        };
        if spec.index < metadata.len() {
            let member = |(id, at)| json!({ "id": id, "name": format!("fsd{id}"), "address": at });
            let keys = json!({
                "cluster": cluster, "name": format!("fsd{number}"), "pid_file": "pid",
                "data_dir": "data", "default_copies": spec.copies, "prefer_local": true,
                "shards": 1,
                "node": Vec::from_iter((1u32..).zip(metadata).map(member)),
            });
            write_node(Fsd, keys)?;
        }
        let drives = self.folder.record().folders().iter().zip(sizes).enumerate();
        let drives = Vec::from_iter(drives.map(|(at, (folder, size))| {
            let path = folder.join("drive.img");
            json!({ "name": format!("d{at}"), "path": path.to_string_lossy(), "size": size })
        }));
        let host =
            spec.hosts.get(spec.index).map_or("", |host| without_user(host)).replace(':', "-");
        let port = |offset| SocketAddr::new(own.ip(), own.port() + offset);
        let keys = json!({
            "cluster": cluster, "name": format!("t{number}-{host:.48}"), "pid_file": "pid",
            "listen": port(1), "manage": port(2), "metadata": metadata, "drive": drives,
        });
        write_node(Targetd, keys)?;
        let key = key.first_administrator().reveal();
        let keys = json!({ "cluster": cluster, "metadata": metadata, "key": key });
        write_new(&self.folder.cluster_file(), &toml::to_string(&keys)?)
    }

    pub(super) fn client(&self) -> Result<Client> {
        Ok(Client::connect(self.folder.cluster_file())?.ignoring_mounts())
    }

    /// Starts the daemons that are dead, and waits until the cluster has them.
    pub(super) fn serve(&mut self, link: &Link, patience: Duration) -> Result<()> {
        let (fsd, target) = (self.daemon(Fsd), self.daemon(Targetd));
        let mut names = vec![flashweave_targetd::Config::load(&target.config_file())?.name];
        if fsd.folder().exists() {
            names.push(flashweave_fsd::Config::load(&fsd.config_file())?.name);
        }
        for node in [fsd, target].iter().filter(|node| node.folder().exists()) {
            if !node.process().is_running()? {
                self.started.push(node.start(false)?);
            }
        }
        let config = Config::load(self.folder.cluster_file())?;
        let client = Client::new(config.with_timeout(STATUS_TIMEOUT))?;
        self.wait(link, patience, || {
            let nodes = client.status()?.nodes;
            let is_up =
                |name: &str| nodes.iter().any(|it| it.name == name && it.state == NodeState::Up);
            match names.iter().find(|name| !is_up(name)) {
                Some(name) => bail!("the metadata nodes do not reach {name}"),
                None => Ok(()),
            }
        })
    }

    /// Closes the root directory to other users, whom the mounts may let in. Root's scratch is for
    /// all.
    pub(super) fn make_private(&self) -> Result<()> {
        if !geteuid().is_root() {
            let client = self.client()?;
            client.set_owner("/", Some(geteuid().as_raw()), Some(getegid().as_raw()))?;
            client.set_mode("/", 0o700)?;
        }
        Ok(())
    }

    pub(super) fn mount(&mut self, link: &Link, spec: &Spec) -> Result<()> {
        let (process, directory) = (self.mount_process(), self.folder.record().mount().to_owned());
        fs::create_dir(process.folder())?;
        let mut command = self.command()?;
        command.args(["mount", "--foreground"]).arg(&directory);
        // Slurm enters a task's working directory while it is still root, and so do container
        // runtimes.
        command.args(may_admit_others().then_some("--allow-other"));
        self.started
            .push(process.start_holding_pid_file(self.with_cache(command, spec.cache_size))?);
        let source = self.folder.cluster_file();
        self.wait(link, spec.patience, || {
            Mounted::at(&directory)?
                .filter(|it| it.source == source)
                .context("it is not mounted")?;
            Ok(())
        })
    }

    /// A command that runs this program on the scratch's cluster.
    pub(super) fn command(&self) -> Result<Command> {
        let mut command = program::command()?;
        command.arg("--cluster").arg(self.folder.cluster_file());
        // The job's own cache would keep the scratch's data after it has gone.
        command.env_remove("FLASHWEAVE_CACHE_DIR").env_remove("FLASHWEAVE_CACHE_SIZE");
        Ok(command)
    }

    pub(super) fn with_cache(&self, mut command: Command, size: Option<Size>) -> Command {
        if let Some(Size(bytes)) = size {
            command
                .arg("--cache-dir")
                .arg(self.folder.cache())
                .arg(format!("--cache-size={bytes}"));
        }
        command
    }

    fn wait(&mut self, link: &Link, limit: Duration, check: impl Fn() -> Result<()>) -> Result<()> {
        let begun = Instant::now();
        loop {
            let outcome = check();
            self.started.iter_mut().try_for_each(Spawned::check)?;
            if outcome.is_ok() || begun.elapsed() > limit {
                return outcome.with_context(|| {
                    format!(
                        "not ready after {limit:?} (is a firewall in the way, or --network needed?)"
                    )
                });
            }
            link.pause()?;
        }
    }

    /// Kills the processes, and unmounts. All files stay.
    pub(super) fn halt(&mut self) -> Result<()> {
        std::mem::take(&mut self.started).into_iter().rev().try_for_each(Spawned::kill)?;
        // The mount is killed first: it would wait for ever for hosts that have stopped already.
        self.mount_process().kill()?;
        let (directory, source) = (self.folder.record().mount(), self.folder.cluster_file());
        let mounted = unless_missing(Mounted::at(directory))?.flatten();
        if let Some(mounted) = mounted.filter(|it| it.source == source) {
            mounted.unmount(true).with_context(|| format!("cannot unmount {directory:?}"))?;
        }
        self.daemon(Targetd).process().kill()?;
        self.daemon(Fsd).process().kill().map(drop)
    }

    pub(super) fn remove(&mut self) -> Result<()> {
        self.halt()?;
        self.folder.delete()
    }
}

fn may_admit_others() -> bool {
    let settings = fs::read_to_string("/etc/fuse.conf").unwrap_or_default();
    settings.lines().any(|line| line.trim() == "user_allow_other")
}

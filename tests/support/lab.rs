use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use flashweave_client::admin::{NodeStatus, Status};
use flashweave_client::{Client, Config};
use flashweave_keys::Key;
use flashweave_proto::{ClusterMap, GetClusterMap, GroupId};
use flashweave_reactor::Handle;
use flashweave_rpc::{Credentials, Peer};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::{binary, guest, succeeds, wait_until};

/// A cluster of real processes in `lab/` of a temporary folder, which is also where commands run.
pub(crate) struct Lab {
    folder: TempDir,
}

impl Lab {
    /// A folder with no cluster yet.
    pub(crate) fn empty() -> Self {
        let parent = if guest::folder().is_some() { "/tmp" } else { env!("CARGO_TARGET_TMPDIR") };
        Self { folder: tempfile::tempdir_in(parent).unwrap() }
    }

    pub(crate) fn start(options: &str) -> Self {
        let lab = Self::empty();
        lab.up(options);
        lab
    }

    /// In a folder that every user can enter.
    pub(crate) fn in_public(options: &str) -> Self {
        let mode = std::os::unix::fs::PermissionsExt::from_mode(0o755);
        let lab = Self {
            folder: tempfile::Builder::new().permissions(mode).tempdir_in("/var/tmp").unwrap(),
        };
        lab.up(options);
        lab
    }

    /// The lab has one shard unless it asks for more, however many cores this machine has.
    fn up(&self, options: &str) {
        let shards = if options.contains("--shards") { "" } else { "--shards 1" };
        self.run(&format!("up {options} {shards}"));
    }

    pub(crate) fn small() -> Self {
        Self::start("--targets 2 --meta 1 --drive-size 512MiB")
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A file with a key in it is made private, or it would be refused.
    pub(crate) fn write(&self, name: &str, data: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), &data).unwrap();
        if str::from_utf8(data.as_ref()).is_ok_and(|it| it.contains(flashweave_config::KEY_PREFIX))
        {
            self.set_mode(name, 0o600);
        }
    }

    pub(crate) fn set_mode(&self, name: &str, mode: u32) {
        let permissions = std::os::unix::fs::PermissionsExt::from_mode(mode);
        std::fs::set_permissions(self.path(name), permissions).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub(crate) fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    /// `flashweave`, with arguments that are split at spaces.
    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(binary());
        command
            .args(arguments.split_whitespace())
            .current_dir(self.folder.path())
            .env("FLASHWEAVE_CLUSTER", "lab/cluster.toml")
            .env("FLASHWEAVE_STAGE_LEDGER", self.path("ledger"));
        command
    }

    #[track_caller]
    pub(crate) fn run(&self, arguments: &str) -> String {
        succeeds(&mut self.command(arguments))
    }

    #[track_caller]
    pub(crate) fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} --json"))).unwrap()
    }

    #[track_caller]
    pub(crate) fn fails(&self, arguments: &str, words: &[&str]) {
        super::fails(&mut self.command(arguments), words);
    }

    pub(crate) fn client(&self) -> Client {
        Client::connect(self.path("lab/cluster.toml")).unwrap()
    }

    /// A client with the cluster file `NAME.toml`.
    pub(crate) fn client_of(&self, name: &str) -> Client {
        Client::connect(self.path(&format!("{name}.toml"))).unwrap()
    }

    /// With the key of a cluster file, or else that of the nodes.
    pub(crate) fn credentials(&self, cluster_file: Option<&str>) -> Rc<Credentials> {
        let key = match cluster_file {
            Some(file) => Config::load(self.path(file)).unwrap().key().clone(),
            None => Key::load_for_node(&self.path("lab/t1/node.key")).unwrap(),
        };
        Credentials::new(&self.name(), key)
    }

    pub(crate) fn name(&self) -> String {
        let settings: toml::Table = self.text("lab/cluster.toml").parse().unwrap();
        settings["cluster"].as_str().unwrap().into()
    }

    /// The cluster's map, as the owner of these credentials is shown it.
    pub(crate) async fn map(&self, handle: &Handle, credentials: &Rc<Credentials>) -> ClusterMap {
        let fsd =
            Peer::new(handle, self.node(&self.leader()).address.parse().unwrap(), credentials);
        fsd.call(GroupId::REGISTRY, GetClusterMap::default(), Duration::from_secs(60))
            .await
            .unwrap()
    }

    pub(crate) fn status(&self) -> Status {
        self.client().status().unwrap()
    }

    pub(crate) fn node(&self, name: &str) -> NodeStatus {
        self.status().nodes.into_iter().find(|node| node.name == name).unwrap()
    }

    pub(crate) fn leader(&self) -> String {
        self.status().nodes.into_iter().find(|node| node.leader).unwrap().name
    }

    pub(crate) fn pid(&self, node: &str) -> i32 {
        self.text(&format!("lab/{node}/pid")).trim().parse().unwrap()
    }

    pub(crate) fn signal(&self, node: &str, signal: Signal) {
        kill_process(Pid::from_raw(self.pid(node)).unwrap(), signal).unwrap();
    }

    /// kill -9, all at once.
    pub(crate) fn kill(&self, nodes: &[&str]) {
        nodes.iter().for_each(|node| {
            kill_process(Pid::from_raw(self.pid(node)).unwrap(), Signal::KILL).unwrap()
        });
        nodes.iter().for_each(|node| self.wait_until_gone(node));
    }

    /// Sends SIGTERM, and waits until the node has gone.
    pub(crate) fn stop(&self, node: &str) {
        self.signal(node, Signal::TERM);
        self.wait_until_gone(node);
        assert!(self.text(&format!("lab/{node}/log")).trim_end().ends_with("stopped"));
    }

    fn wait_until_gone(&self, node: &str) {
        let pid_file = File::open(self.path(&format!("lab/{node}/pid"))).unwrap();
        wait_until("a node has gone", || pid_file.try_lock_shared().is_ok());
    }

    /// Restarts a node with more keys at the top of its configuration.
    pub(crate) fn reconfigure(&self, node: &str, keys: &str) {
        let file =
            format!("lab/{node}/{}.toml", if node.starts_with("fsd") { "fsd" } else { "targetd" });
        self.write(&file, format!("{keys}\n{}", self.text(&file)));
        self.kill(&[node]);
        self.run("up");
    }

    /// Changes text in a file.
    #[track_caller]
    pub(crate) fn edit(&self, name: &str, old: &str, new: &str) {
        assert!(self.text(name).contains(old), "{name} has no {old:?}");
        self.write(name, self.text(name).replace(old, new));
    }

    /// Changes a byte of the one block on a target's drive that starts with these bytes.
    #[track_caller]
    pub(crate) fn damage(&self, target: &str, start: &[u8]) {
        let (drive, mut all) = (self.drive(target), Vec::new());
        (&drive).take(160 << 20).read_to_end(&mut all).unwrap();
        let hits = (0..all.len()).step_by(4096).filter(|&at| all[at..].starts_with(start));
        let [at] = Vec::from_iter(hits)[..] else { panic!("not just one block starts so") };
        drive.write_all_at(&[!start[0]], at as u64).and_then(|()| drive.sync_all()).unwrap();
    }

    pub(crate) fn drive(&self, target: &str) -> File {
        let path = self.path(&format!("lab/{target}/d0.img"));
        File::options().read(true).write(true).open(path).unwrap()
    }

    /// Restarts `t1` with a second TCP address beside its first.
    pub(crate) fn add_address(&self) {
        let first = self.node("t1").address;
        let both = format!("[\"{first}\", \"{}\"]", first.replace("127.0.0.1", "127.0.0.2"));
        self.edit("lab/t1/targetd.toml", &format!("\"{first}\""), &both);
        self.reconfigure("t1", "");
    }

    pub(crate) fn wait_until_empty(&self) {
        wait_until("all space is back", || {
            let status = self.status();
            status.used_bytes == 0
                && status
                    .nodes
                    .iter()
                    .flat_map(|node| &node.drives)
                    .all(|drive| drive.mapped_bytes == Some(0))
        });
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        self.command("down").output().unwrap();
        if std::thread::panicking() {
            for node in std::fs::read_dir(self.path("lab")).into_iter().flatten().flatten() {
                eprint!("{}", std::fs::read_to_string(node.path().join("log")).unwrap_or_default());
            }
        }
    }
}

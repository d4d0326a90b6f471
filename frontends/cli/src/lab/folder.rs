//! A lab's folder. `lab.toml` fixes its shape, and every other file follows from that.

use std::fs::{self, File};
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use flashweave_config::{Name, Size, Version};
use serde::{Deserialize, Serialize};

use crate::node::Node;
use crate::output::word;
use crate::ports;

const FOUNDED: &str = "founded";
pub(super) const MAX_TARGETS: u16 = 64;
pub(super) const MAX_META: u16 = 7;
const MIN_DRIVE_SIZE: Size = Size(16 << 20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum DriveKind {
    File,
    Memory,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Engine {
    #[default]
    Native,
    Spdk,
}

/// What was asked for. What was not keeps its value, or gets the default.
#[derive(Default)]
pub(crate) struct Wishes {
    pub(crate) targets: Option<u16>,
    pub(crate) meta: Option<u16>,
    pub(crate) drive: Option<DriveKind>,
    pub(crate) drive_size: Option<Size>,
    pub(crate) engine: Option<Engine>,
    pub(crate) rdma: Option<IpAddr>,
    pub(crate) metrics: bool,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Shape {
    version: Version,
    cluster: Name,
    first_port: u16,
    targets: u16,
    meta: u16,
    drive: DriveKind,
    drive_size: Size,
    #[serde(default)]
    engine: Engine,
    rdma: Option<IpAddr>,
    metrics: Option<bool>,
    /// These have ports of their own, which only their files name.
    added_targets: Option<u16>,
    added_meta: Option<u16>,
}

/// A lab, locked against any other `up` or `down`.
pub(crate) struct Lab {
    folder: PathBuf,
    shape: Shape,
    pub(super) is_new: bool,
    _lock: File,
}

impl Lab {
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        ensure!(
            folder.join("lab.toml").exists(),
            "{} holds no cluster; --dir names the folder that `flashweave up` was given",
            folder.display()
        );
        Self::load(folder, lock(folder)?, false)
    }

    pub(crate) fn open_or_create(folder: &Path, wishes: &Wishes) -> Result<Self> {
        ensure!(
            wishes.meta.is_none_or(|meta| [1, 3, 5].contains(&meta)),
            "--meta must be 1, 3 or 5: an even number survives no more failures"
        );
        ensure!(
            wishes.drive_size.is_none_or(|size| size >= MIN_DRIVE_SIZE),
            "--drive-size must be at least {MIN_DRIVE_SIZE}"
        );
        ensure!(
            !wishes.rdma.is_some_and(|ip| ip.is_unspecified()),
            "--rdma needs the address of one adapter"
        );
        // A folder would otherwise be left with an engine that it can never start.
        if wishes.engine == Some(Engine::Spdk) && !folder.join("lab.toml").exists() {
            flashweave_targetd::SpdkConfig::default().check_program()?;
        }
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        let lock = lock(folder)?;
        let is_new = !folder.join("lab.toml").exists();
        if is_new {
            ensure!(
                !folder.join("cluster.toml").exists(),
                "{} has a cluster.toml that `up` did not write; choose another --dir",
                folder.display()
            );
            write_if_missing(&folder.join("lab.toml"), &toml::to_string(&Shape::new(wishes)?)?)?;
        }
        let lab = Self::load(folder, lock, is_new)?;
        lab.shape
            .check(wishes)
            .with_context(|| format!("{} already holds a cluster", folder.display()))?;
        lab.write_configurations()?;
        lab.hand_out_keys()?;
        Ok(lab)
    }

    fn load(folder: &Path, lock: File, is_new: bool) -> Result<Self> {
        let shape: Shape = flashweave_config::load(&folder.join("lab.toml"))?;
        ensure!(
            shape.meta.saturating_add(shape.added_meta.unwrap_or(0)) <= MAX_META
                && shape.targets.saturating_add(shape.added_targets.unwrap_or(0)) <= MAX_TARGETS
                && ports::RANGE.contains(&shape.first_port),
            "lab.toml is not as `flashweave up` wrote it"
        );
        Ok(Self { folder: folder.canonicalize()?, shape, is_new, _lock: lock })
    }

    pub(crate) fn cluster_file(&self) -> PathBuf {
        self.folder.join("cluster.toml")
    }

    /// Records that every node has served, and so has stored something.
    pub(super) fn mark_founded(&self) -> Result<()> {
        write_if_missing(&self.folder.join(FOUNDED), "")
    }

    pub(super) fn is_founded(&self) -> bool {
        self.folder.join(FOUNDED).exists()
    }

    /// A metadata node that has lost its data fetches it from the others. If all have, they would
    /// found an empty cluster.
    pub(super) fn check_may_start(&self, node: &Node) -> Result<()> {
        if node.daemon == "fsd" && self.is_founded() {
            let has_state = |number| {
                let config = flashweave_fsd::Config::load(&self.node("fsd", number).config_file());
                config.is_ok_and(|config| flashweave_fsd::has_state(&config.data_dir))
            };
            flashweave_fsd::Config::load(&node.config_file())?;
            ensure!(
                (1..=self.count("fsd")).any(has_state),
                "every metadata node has lost its data. Put it back, or see `flashweave meta restore --help`"
            );
        }
        Ok(())
    }

    /// The metadata nodes, and then the targets.
    pub(super) fn nodes(&self) -> Vec<Node> {
        let all = |daemon| (1..=self.count(daemon)).map(move |number| self.node(daemon, number));
        all("fsd").chain(all("targetd")).collect()
    }

    pub(super) fn count(&self, daemon: &str) -> u16 {
        match daemon {
            "fsd" => self.shape.meta + self.shape.added_meta.unwrap_or(0),
            _ => self.shape.targets + self.shape.added_targets.unwrap_or(0),
        }
    }

    pub(super) fn node(&self, daemon: &'static str, number: u16) -> Node {
        let name = format!("{}{number}", if daemon == "fsd" { "fsd" } else { "t" });
        Node { folder: self.folder.join(&name), name, daemon }
    }

    pub(super) fn record_addition(&mut self, node: &Node) -> Result<()> {
        let Shape { added_meta, added_targets, .. } = &mut self.shape;
        *if node.daemon == "fsd" { added_meta } else { added_targets }.get_or_insert(0) += 1;
        replace_file(&self.folder.join("lab.toml"), &toml::to_string(&self.shape)?)
    }

    /// Files that exist stay as they are, so that they can be edited.
    fn write_configurations(&self) -> Result<()> {
        let Shape { first_port, targets, meta, .. } = self.shape;
        let fsds: Vec<_> = (first_port..first_port + meta).map(local).collect();
        let metadata = format!("metadata = [{}]\n", fsds.join(", "));
        let members: String = (1..)
            .zip(&fsds)
            .map(|(id, address)| {
                format!("\n[[node]]\nid = {id}\nname = \"fsd{id}\"\naddress = {address}\n")
            })
            .collect();
        for number in 1..=meta {
            let keys =
                format!("data_dir = \"data\"\ndefault_copies = {}\n{members}", targets.min(2));
            self.write_node(&self.node("fsd", number), &keys)?;
        }
        for (number, port) in (1..=targets).zip((first_port + meta..).step_by(2)) {
            self.write_node(
                &self.node("targetd", number),
                &self.target_keys(port, port + 1, &metadata)?,
            )?;
        }
        write_if_missing(&self.cluster_file(), &format!("{}{metadata}", self.common_keys()))
    }

    fn common_keys(&self) -> String {
        format!("version = 1\ncluster = \"{}\"\n", self.shape.cluster)
    }

    pub(super) fn target_keys(&self, nvme: u16, manage: u16, metadata: &str) -> Result<String> {
        let Shape { drive, drive_size, engine, rdma, .. } = &self.shape;
        let rdma = rdma.map(|ip| format!("listen_rdma = \"{}\"\n", SocketAddr::new(ip, nvme)));
        let medium =
            if *drive == DriveKind::File { "path = \"d0.img\"" } else { "kind = \"memory\"" };
        let (engine, rdma, size) =
            (word(engine), rdma.unwrap_or_default(), serde_json::to_string(drive_size)?);
        let (nvme, manage) = (local(nvme), local(manage));
        Ok(format!(
            "listen = {nvme}\n{rdma}manage = {manage}\n{metadata}engine = \"{engine}\"\n\n[[drive]]\nname = \"d0\"\n{medium}\nsize = {size}\n"
        ))
    }

    pub(super) fn write_node(&self, node: &Node, keys: &str) -> Result<()> {
        fs::create_dir_all(&node.folder)?;
        let metrics = match self.shape.metrics == Some(true) && !node.config_file().exists() {
            true => format!("metrics = {}\n", local(free_ports(1)?)),
            false => String::new(),
        };
        let text = format!(
            "{}name = \"{}\"\npid_file = \"pid\"\n{metrics}{keys}",
            self.common_keys(),
            node.name
        );
        write_if_missing(&node.config_file(), &text)
    }
}

/// A loopback address, as TOML.
pub(super) fn local(port: u16) -> String {
    format!("\"127.0.0.1:{port}\"")
}

impl Shape {
    fn new(wishes: &Wishes) -> Result<Self> {
        let (targets, meta) = (wishes.targets.unwrap_or(4), wishes.meta.unwrap_or(3));
        Ok(Self {
            version: Version::default(),
            cluster: format!("lab-{:08x}", fastrand::u32(..)).parse()?,
            first_port: free_ports(meta + 2 * targets)?,
            targets,
            meta,
            drive: wishes.drive.unwrap_or(DriveKind::File),
            drive_size: wishes.drive_size.unwrap_or(Size(4 << 30)),
            engine: wishes.engine.unwrap_or_default(),
            added_targets: None,
            added_meta: None,
            rdma: wishes.rdma,
            metrics: wishes.metrics.then_some(true),
        })
    }

    fn check(&self, wishes: &Wishes) -> Result<()> {
        let differences = [
            wishes
                .targets
                .is_some_and(|it| it != self.targets)
                .then(|| format!("--targets {}", self.targets)),
            wishes.meta.is_some_and(|it| it != self.meta).then(|| format!("--meta {}", self.meta)),
            wishes
                .drive
                .is_some_and(|it| it != self.drive)
                .then(|| format!("--drive {}", word(self.drive))),
            wishes
                .drive_size
                .is_some_and(|it| it != self.drive_size)
                .then(|| format!("--drive-size {}", self.drive_size)),
            wishes
                .engine
                .is_some_and(|it| it != self.engine)
                .then(|| format!("--engine {}", word(self.engine))),
            wishes
                .rdma
                .is_some_and(|it| Some(it) != self.rdma)
                .then(|| self.rdma.map_or("no --rdma".to_owned(), |ip| format!("--rdma {ip}"))),
            (wishes.metrics && self.metrics != Some(true)).then(|| "no --metrics".to_owned()),
        ];
        let differences: Vec<_> = differences.into_iter().flatten().collect();
        ensure!(
            differences.is_empty(),
            "it was made with {}; leave that option out, or choose another --dir. --add-targets and --add-meta make it grow",
            differences.join(" and ")
        );
        Ok(())
    }
}

fn lock(folder: &Path) -> Result<File> {
    let lock = File::open(folder).with_context(|| format!("cannot open {}", folder.display()))?;
    lock.lock()?;
    Ok(lock)
}

pub(super) fn free_ports(count: u16) -> Result<u16> {
    ports::claim(Ipv4Addr::LOCALHOST.into(), count)
}

fn write_if_missing(path: &Path, text: &str) -> Result<()> {
    if path.exists() { Ok(()) } else { replace_file(path, text) }
}

pub(super) fn replace_file(path: &Path, text: &str) -> Result<()> {
    let write = || {
        let draft = path.with_extension("new");
        let mut file = File::create(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(draft, path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

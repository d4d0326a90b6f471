//! A lab's folder. `lab.toml` fixes its shape, and every other file follows from that.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::config_files::{self, loopback, replace_file, write_if_missing};
use super::shape::{Engine, LabOptions, Shape, free_ports};
use super::{keys, prometheus};
use crate::process::Daemon;
use crate::process::DaemonKind::{self, Fsd, Targetd};
use crate::secret_file::SecretFile;

const SHAPE: &str = "lab.toml";
const CLUSTER_FILE: &str = "cluster.toml";
/// An empty file, which says that every node has served once.
const FOUNDED: &str = "founded";

/// A lab, locked against any other `up` or `down`.
pub struct Lab {
    folder: PathBuf,
    shape: Shape,
    is_new: bool,
    _lock: File,
}

impl Lab {
    /// Opens a lab that exists, and changes nothing.
    pub fn open(folder: &Path) -> Result<Self> {
        ensure!(
            folder.join(SHAPE).exists(),
            "{} holds no cluster; --dir names the folder that `flashweave up` was given",
            folder.display()
        );
        Self::load(folder, lock(folder)?, false)
    }

    /// Opens or makes a lab, and writes those of its configurations and keys that are missing.
    pub fn open_or_create(folder: &Path, options: &LabOptions) -> Result<Self> {
        options.check()?;
        // A folder would otherwise be left with an engine that it can never start.
        if options.engine == Some(Engine::Spdk) && !folder.join(SHAPE).exists() {
            flashweave_targetd::SpdkConfig::default().check_program()?;
        }
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        let lock = lock(folder)?;
        let is_new = !folder.join(SHAPE).exists();
        if is_new {
            ensure!(
                !folder.join(CLUSTER_FILE).exists(),
                "{} has a cluster.toml that `up` did not write; choose another --dir",
                folder.display()
            );
            write_if_missing(&folder.join(SHAPE), &toml::to_string(&Shape::new(options)?)?)?;
        }
        let lab = Self::load(folder, lock, is_new)?;
        lab.shape
            .check_matches(options)
            .with_context(|| format!("{} already holds a cluster", folder.display()))?;
        lab.configure_founders()?;
        keys::hand_out(&lab.daemons(), &lab.cluster_file())?;
        Ok(lab)
    }

    fn load(folder: &Path, lock: File, is_new: bool) -> Result<Self> {
        let shape = Shape::load(&folder.join(SHAPE))?;
        Ok(Self { folder: folder.canonicalize()?, shape, is_new, _lock: lock })
    }

    /// The cluster file, which has an administrator's key.
    pub fn cluster_file(&self) -> PathBuf {
        self.folder.join(CLUSTER_FILE)
    }

    /// The names of the nodes that are running.
    pub fn running(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for daemon in self.daemons() {
            names.extend(daemon.process().is_running()?.then(|| daemon.name().to_owned()));
        }
        Ok(names)
    }

    /// Configures more nodes as an administrator would: a file for each, and an entry in the
    /// others' files. It starts none of them.
    pub fn grow(&mut self, targets: u16, meta: u16) -> Result<()> {
        self.shape.check_room_for(targets, meta)?;
        ensure!(self.is_founded(), "this cluster has never served; run `up` without --add first");
        (0..meta).try_for_each(|_| self.add_fsd())?;
        (0..targets).try_for_each(|_| self.add_target())?;
        keys::hand_out(&self.daemons(), &self.cluster_file())
    }

    /// Writes `prometheus.yml`, if any node serves metrics.
    pub fn write_scrape_file(&self) -> Result<()> {
        prometheus::write_scrape_file(&self.daemons(), &self.folder.join("prometheus.yml"))
    }

    /// Whether this process has made the lab.
    pub(super) fn is_new(&self) -> bool {
        self.is_new
    }

    /// Records that every node has served, and so has stored something.
    pub(super) fn mark_founded(&self) -> Result<()> {
        write_if_missing(&self.folder.join(FOUNDED), "")
    }

    fn is_founded(&self) -> bool {
        self.folder.join(FOUNDED).exists()
    }

    /// Refuses to start a metadata node if all of them have lost their data: they would found an
    /// empty cluster. A single node that has lost its data fetches it from the others.
    pub(super) fn check_may_start(&self, daemon: &Daemon) -> Result<()> {
        if daemon.kind() == Fsd && self.is_founded() {
            let has_state = |fsd: Daemon| {
                let config = flashweave_fsd::Config::load(&fsd.config_file());
                config.is_ok_and(|config| flashweave_fsd::has_state(&config.data_dir))
            };
            flashweave_fsd::Config::load(&daemon.config_file())?;
            ensure!(
                self.daemons_of(Fsd).any(has_state),
                "every metadata node has lost its data. Put it back, or see `flashweave meta restore --help`"
            );
        }
        Ok(())
    }

    /// The metadata nodes, and then the targets.
    pub(super) fn daemons(&self) -> Vec<Daemon> {
        self.daemons_of(Fsd).chain(self.daemons_of(Targetd)).collect()
    }

    fn daemons_of(&self, kind: DaemonKind) -> impl Iterator<Item = Daemon> {
        (1..=self.shape.count(kind)).map(move |number| self.daemon(kind, number))
    }

    fn daemon(&self, kind: DaemonKind, number: u16) -> Daemon {
        let name = match kind {
            Fsd => format!("fsd{number}"),
            Targetd => format!("t{number}"),
        };
        Daemon::new(kind, &self.folder, name)
    }

    /// Writes the cluster file, and the configurations of the nodes that the lab was founded with.
    fn configure_founders(&self) -> Result<()> {
        let fsds = || (1..).zip(self.shape.founding_fsd_ports());
        let metadata = config_files::metadata_line(fsds().map(|(_, port)| loopback(port)));
        let members: String = fsds().map(|(id, port)| config_files::member(id, port)).collect();
        for (number, _) in fsds() {
            let text = config_files::founding_fsd(self.shape.default_copies(), &members);
            self.configure(&self.daemon(Fsd, number), &text)?;
        }
        for (number, port) in (1..).zip(self.shape.founding_target_ports()) {
            let text = config_files::target(self.shape.target_settings(), port, &metadata)?;
            self.configure(&self.daemon(Targetd, number), &text)?;
        }
        let text = config_files::preamble(self.shape.cluster()) + &metadata;
        write_if_missing(&self.cluster_file(), &text)
    }

    /// Writes a daemon's configuration, which ends in `rest`. One that exists stays, with its
    /// edits.
    fn configure(&self, daemon: &Daemon, rest: &str) -> Result<()> {
        fs::create_dir_all(daemon.folder())?;
        let needs_port = self.shape.serves_metrics() && !daemon.config_file().exists();
        let metrics = needs_port.then(|| free_ports(1)).transpose()?.map(loopback);
        let text = config_files::preamble(self.shape.cluster())
            + &config_files::daemon(daemon.name(), metrics)
            + &config_files::settings(self.shape.fsd_settings().filter(|_| daemon.kind() == Fsd))
            + rest;
        write_if_missing(&daemon.config_file(), &text)
    }

    fn add_target(&mut self) -> Result<()> {
        let (number, port) = (self.shape.count(Targetd) + 1, free_ports(2)?);
        let text =
            config_files::target(self.shape.target_settings(), port, &self.metadata_line()?)?;
        self.configure(&self.daemon(Targetd, number), &text)?;
        self.record_addition(Targetd)
    }

    fn add_fsd(&mut self) -> Result<()> {
        let id = self.shape.count(Fsd) + 1;
        let (member, mut other) = (config_files::member(id, free_ports(1)?), String::new());
        for file in self.daemons_of(Fsd).map(|fsd| fsd.config_file()) {
            let config = flashweave_fsd::Config::load(&file)?;
            other = fs::read_to_string(&file)?;
            if config.nodes.iter().all(|listed| listed.id != u64::from(id)) {
                other += &member;
                replace_file(&file, &other)?;
            }
        }
        self.configure(&self.daemon(Fsd, id), &config_files::joining_fsd(&other))?;
        let text = fs::read_to_string(self.cluster_file())?;
        let text = config_files::with_metadata_line(&text, &self.metadata_line()?);
        SecretFile::replacing(&self.cluster_file())?.finish(&text)?;
        self.record_addition(Fsd)
    }

    fn record_addition(&mut self, kind: DaemonKind) -> Result<()> {
        self.shape.add(kind);
        replace_file(&self.folder.join(SHAPE), &toml::to_string(&self.shape)?)
    }

    /// The list of metadata nodes as the first one's file has it, which includes those that were
    /// added.
    fn metadata_line(&self) -> Result<String> {
        let members = flashweave_fsd::Config::load(&self.daemon(Fsd, 1).config_file())?.nodes;
        Ok(config_files::metadata_line(members.iter().map(|member| &member.address)))
    }
}

fn lock(folder: &Path) -> Result<File> {
    let lock = File::open(folder).with_context(|| format!("cannot open {}", folder.display()))?;
    lock.lock()?;
    Ok(lock)
}

//! A lab's shape, as `lab.toml` records it: how many nodes it has, and of what kind.

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use anyhow::{Result, ensure};
use flashweave_config::{Name, Size, Version};
use serde::{Deserialize, Serialize};

use crate::process::{DaemonKind, ports};

const MAX_TARGETS: u16 = 64;
const MAX_META: u16 = 16;
const MIN_DRIVE_SIZE: Size = Size(16 << 20);

/// What a lab's drives are made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DriveKind {
    File,
    Memory,
}

impl DriveKind {
    fn name(self) -> &'static str {
        match self {
            Self::File => "file",
            Self::Memory => "memory",
        }
    }
}

/// What serves a target's I/O.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    #[default]
    Native,
    Spdk,
}

impl Engine {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Spdk => "spdk",
        }
    }
}

/// What the user has asked for. An option that is left out gets its default in a new lab, and keeps
/// its value in one that exists.
#[derive(Default)]
pub struct LabOptions {
    pub targets: Option<u16>,
    pub meta: Option<u16>,
    pub shards: Option<u16>,
    pub meta_threads: Option<u16>,
    pub drive: Option<DriveKind>,
    pub drive_size: Option<Size>,
    pub engine: Option<Engine>,
    /// The adapter's address, if the targets are to serve RDMA too.
    pub rdma: Option<IpAddr>,
    pub metrics: bool,
}

impl LabOptions {
    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            self.meta.is_none_or(|meta| matches!(meta, 1 | 3 | 5..=MAX_META)),
            "--meta must be 1, 3 or 5, or up to {MAX_META}: 2 or 4 survive no more failures than one less"
        );
        ensure!(
            self.drive_size.is_none_or(|size| size >= MIN_DRIVE_SIZE),
            "--drive-size must be at least {MIN_DRIVE_SIZE}"
        );
        ensure!(
            !self.rdma.is_some_and(|ip| ip.is_unspecified()),
            "--rdma needs the address of one adapter"
        );
        Ok(())
    }
}

/// What all targets of a lab have in common.
#[derive(Clone, Copy)]
pub(super) struct TargetSettings {
    pub(super) drive: DriveKind,
    pub(super) drive_size: Size,
    pub(super) engine: Engine,
    pub(super) rdma: Option<IpAddr>,
}

/// The contents of `lab.toml`.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Shape {
    version: Version,
    cluster: Name,
    /// The founding nodes' ports follow it: one for each `fsd`, and then two for each target.
    first_port: u16,
    targets: u16,
    meta: u16,
    shards: Option<u16>,
    meta_threads: Option<u16>,
    drive: DriveKind,
    drive_size: Size,
    #[serde(default)]
    engine: Engine,
    rdma: Option<IpAddr>,
    metrics: Option<bool>,
    /// Nodes that were added later have ports of their own, which only their configurations name.
    added_targets: Option<u16>,
    added_meta: Option<u16>,
}

impl Shape {
    /// The shape of a new lab, on ports that are free.
    pub(super) fn new(options: &LabOptions) -> Result<Self> {
        let (targets, meta) = (options.targets.unwrap_or(4), options.meta.unwrap_or(3));
        Ok(Self {
            version: Version::default(),
            cluster: format!("lab-{:08x}", fastrand::u32(..)).parse()?,
            first_port: free_ports(meta + 2 * targets)?,
            targets,
            meta,
            shards: options.shards,
            meta_threads: options.meta_threads,
            drive: options.drive.unwrap_or(DriveKind::File),
            drive_size: options.drive_size.unwrap_or(Size(4 << 30)),
            engine: options.engine.unwrap_or_default(),
            added_targets: None,
            added_meta: None,
            rdma: options.rdma,
            metrics: options.metrics.then_some(true),
        })
    }

    pub(super) fn load(file: &Path) -> Result<Self> {
        let shape: Self = flashweave_config::load(file)?;
        ensure!(
            shape.meta.saturating_add(shape.added_meta.unwrap_or(0)) <= MAX_META
                && shape.targets.saturating_add(shape.added_targets.unwrap_or(0)) <= MAX_TARGETS
                && ports::RANGE.contains(&shape.first_port),
            "lab.toml is not as `flashweave up` wrote it"
        );
        Ok(shape)
    }

    pub(super) fn cluster(&self) -> &Name {
        &self.cluster
    }

    pub(super) fn serves_metrics(&self) -> bool {
        self.metrics == Some(true)
    }

    pub(super) fn target_settings(&self) -> TargetSettings {
        let Self { drive, drive_size, engine, rdma, .. } = *self;
        TargetSettings { drive, drive_size, engine, rdma }
    }

    /// Files have two copies, unless the lab was founded with one target.
    pub(super) fn default_copies(&self) -> u16 {
        self.targets.min(2)
    }

    /// The settings that the lab was asked to give every `fsd`, by their keys.
    pub(super) fn fsd_settings(&self) -> impl Iterator<Item = (&'static str, u16)> {
        let all = [("shards", self.shards), ("threads", self.meta_threads)];
        all.into_iter().filter_map(|(key, value)| Some((key, value?)))
    }

    /// The port of each `fsd` that the lab was founded with.
    pub(super) fn founding_fsd_ports(&self) -> impl Iterator<Item = u16> {
        self.first_port..self.first_port + self.meta
    }

    /// The first of the two ports of each target that the lab was founded with.
    pub(super) fn founding_target_ports(&self) -> impl Iterator<Item = u16> {
        (self.first_port + self.meta..).step_by(2).take(self.targets.into())
    }

    /// How many daemons of a kind the lab has, with those that were added.
    pub(super) fn count(&self, kind: DaemonKind) -> u16 {
        match kind {
            DaemonKind::Fsd => self.meta + self.added_meta.unwrap_or(0),
            DaemonKind::Targetd => self.targets + self.added_targets.unwrap_or(0),
        }
    }

    pub(super) fn check_room_for(&self, targets: u16, meta: u16) -> Result<()> {
        ensure!(
            targets <= MAX_TARGETS - self.count(DaemonKind::Targetd)
                && meta <= MAX_META - self.count(DaemonKind::Fsd),
            "a lab has at most {MAX_TARGETS} targets and {MAX_META} metadata nodes"
        );
        Ok(())
    }

    pub(super) fn add(&mut self, kind: DaemonKind) {
        let added = match kind {
            DaemonKind::Fsd => &mut self.added_meta,
            DaemonKind::Targetd => &mut self.added_targets,
        };
        *added.get_or_insert(0) += 1;
    }

    /// Refuses options that contradict what the lab was made with.
    pub(super) fn check_matches(&self, options: &LabOptions) -> Result<()> {
        let differs = |option: &str, asked: Option<u16>, own: Option<u16>| {
            (asked.is_some() && asked != own)
                .then(|| own.map_or(format!("no {option}"), |own| format!("{option} {own}")))
        };
        let differences = [
            differs("--shards", options.shards, self.shards),
            differs("--meta-threads", options.meta_threads, self.meta_threads),
            options
                .targets
                .is_some_and(|it| it != self.targets)
                .then(|| format!("--targets {}", self.targets)),
            options.meta.is_some_and(|it| it != self.meta).then(|| format!("--meta {}", self.meta)),
            options
                .drive
                .is_some_and(|it| it != self.drive)
                .then(|| format!("--drive {}", self.drive.name())),
            options
                .drive_size
                .is_some_and(|it| it != self.drive_size)
                .then(|| format!("--drive-size {}", self.drive_size)),
            options
                .engine
                .is_some_and(|it| it != self.engine)
                .then(|| format!("--engine {}", self.engine.name())),
            options
                .rdma
                .is_some_and(|it| Some(it) != self.rdma)
                .then(|| self.rdma.map_or("no --rdma".to_owned(), |ip| format!("--rdma {ip}"))),
            (options.metrics && self.metrics != Some(true)).then(|| "no --metrics".to_owned()),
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

/// The first of `count` free loopback ports in a row.
pub(super) fn free_ports(count: u16) -> Result<u16> {
    ports::claim(Ipv4Addr::LOCALHOST.into(), count)
}

//! `up`.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use flashweave_config::Size;
use flashweave_launch::lab::{self, Lab, LabOptions, LabProcesses};
use flashweave_launch::shell;
use serde_json::json;

use crate::health::{health, warn_of_fallbacks};
use crate::interrupt;
use crate::output::{self, say};

/// Start a lab, which is a cluster on this machine, or restart its dead nodes
///
/// Each node is a process on free loopback ports, with a folder for its configuration and its log.
/// The command returns when all nodes serve. The options that shape a lab apply when its folder is
/// made; later only --add-targets and --add-meta change it.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  flashweave up --dir lab --targets 4 --drive-size 8GiB\n  export FLASHWEAVE_CLUSTER=lab/cluster.toml"
)]
pub(crate) struct Up {
    /// The lab's folder, for its configuration, drives and logs
    #[arg(long, default_value = "lab")]
    dir: PathBuf,
    /// The number of targets. Each has one drive, and is a failure domain of its own [default: 4]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=64))]
    targets: Option<u16>,
    /// The number of metadata nodes: 1, 3 or 5, or up to 16, of which 3 then have each shard [default: 3]
    #[arg(long)]
    meta: Option<u16>,
    /// The number of shards [default: as many as suit this machine]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=64))]
    shards: Option<u16>,
    /// The most threads that each metadata node serves on [default: by this machine's cores]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    meta_threads: Option<u16>,
    /// Add this many targets to an existing lab
    #[arg(long, value_name = "COUNT", default_value_t = 0, hide_default_value = true)]
    add_targets: u16,
    /// Add this many metadata nodes to an existing lab
    #[arg(long, value_name = "COUNT", default_value_t = 0, hide_default_value = true)]
    add_meta: u16,
    /// What the drives are made of [default: file]
    #[arg(long)]
    drive: Option<DriveKind>,
    /// The size of each drive, which takes space only as it fills [default: 4GiB]
    #[arg(long, value_name = "SIZE")]
    drive_size: Option<Size>,
    /// The targets' engine. `spdk` needs nvmf_tgt, 26.05 or later, on PATH [default: native]
    #[arg(long)]
    engine: Option<Engine>,
    /// Serve RDMA too, on this adapter's address
    #[arg(long, value_name = "IP")]
    rdma: Option<IpAddr>,
    /// Have every node serve metrics, and write a prometheus.yml that scrapes them
    #[arg(long)]
    metrics: bool,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum DriveKind {
    File,
    Memory,
}

impl From<DriveKind> for lab::DriveKind {
    fn from(kind: DriveKind) -> Self {
        match kind {
            DriveKind::File => Self::File,
            DriveKind::Memory => Self::Memory,
        }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Engine {
    Native,
    Spdk,
}

impl From<Engine> for lab::Engine {
    fn from(engine: Engine) -> Self {
        match engine {
            Engine::Native => Self::Native,
            Engine::Spdk => Self::Spdk,
        }
    }
}

impl Up {
    pub(crate) fn run(&self) -> Result<()> {
        let options = LabOptions {
            engine: self.engine.map(Into::into),
            rdma: self.rdma,
            metrics: self.metrics,
            targets: self.targets,
            meta: self.meta,
            shards: self.shards,
            meta_threads: self.meta_threads,
            drive: self.drive.map(Into::into),
            drive_size: self.drive_size,
        };
        let grows = self.add_targets > 0 || self.add_meta > 0;
        if grows {
            // Only a lab that exists can grow, so none may be created below.
            drop(Lab::open(&self.dir)?);
        }
        let mut lab = Lab::open_or_create(&self.dir, &options)?;
        if grows {
            lab.grow(self.add_targets, self.add_meta)?;
        }
        lab.write_scrape_file()?;
        let mut processes = LabProcesses::new(&lab, false);
        let (status, started) = processes.start_dead(interrupt::check)?;
        if !status.healthy {
            tracing::warn!("{}", health(&status));
        }
        let cluster_file = self.dir.join("cluster.toml");
        if self.json {
            return output::json(
                &json!({ "cluster_file": lab.cluster_file().to_string_lossy(), "started": started, "status": status }),
            );
        }
        warn_of_fallbacks(&status);
        say(if started.is_empty() {
            "Every node was already running.".to_owned()
        } else {
            format!("Started {}.", started.join(", "))
        })?;
        say(format!(
            "The cluster serves, with {} of raw space. To use it:",
            Size(status.capacity_bytes)
        ))?;
        say(format!(
            "  export FLASHWEAVE_CLUSTER={}",
            shell::word(&std::path::absolute(cluster_file)?.to_string_lossy())
        ))
    }
}

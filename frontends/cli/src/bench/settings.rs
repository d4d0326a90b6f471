//! What to measure. All hosts of a run must agree on it, and the report records it.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum, value_parser};
use flashweave_config::Size;
use serde::{Serialize, Serializer};

use crate::connect::parse_time;

#[derive(Parser, Serialize)]
pub(super) struct Settings {
    /// What to measure
    #[arg(long, value_delimiter = ',', default_value = "stream,random,small")]
    pub(super) work: Vec<Work>,
    /// The size of the large files together, of the block namespaces together, or of a training data set, which has at least a file of about 145 MB for each reader of unet3d and resnet50
    #[arg(long, default_value = "1GiB")]
    pub(super) size: Size,
    /// How many large files, each with a thread
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=1024))]
    pub(super) streams: u16,
    /// How many small or empty files
    #[arg(long, default_value_t = 2000, value_parser = value_parser!(u32).range(1..=10_000_000))]
    pub(super) files: u32,
    /// The size of each small file
    #[arg(long, value_name = "SIZE", default_value = "110KiB")]
    pub(super) file_size: Size,
    /// Threads for random reads, for metadata, and for a checkpoint's ranks
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u16).range(1..=1024))]
    pub(super) threads: u16,
    /// For how long to read at random, or to train [default: 2s, or 10s]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    #[serde(rename = "time_seconds", serialize_with = "seconds")]
    pub(super) time: Option<Duration>,
    /// Whose checkpoint
    #[arg(long, default_value = "8b")]
    pub(super) model: Model,
    /// Which part of that checkpoint's size to write, over all hosts
    #[arg(long, default_value_t = 0.01)]
    pub(super) scale: f64,
    /// How many emulated H100s train
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=128))]
    pub(super) accelerators: u16,
    /// How many hosts run this same command together
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=4096))]
    pub(super) hosts: u16,
    /// Empty this machine's page cache before each read. It needs root; the cluster uses no such cache
    #[arg(long)]
    pub(super) drop_caches: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Work {
    /// Plain NVMe, on a namespace of each target: the most that files could get
    Block,
    /// Write large files, and read them in order
    Stream,
    /// Read 4 KiB blocks of the large files
    Random,
    /// Write many small files, and read them shuffled
    Small,
    /// Create, stat, list and remove empty files
    Metadata,
    /// Save and load a model's checkpoint, a file for each rank
    Checkpoint,
    /// Train on samples of 147 MB, modelled on MLPerf Storage
    Unet3d,
    /// Train on shards with samples of 115 kB, likewise
    Resnet50,
    /// Train on samples of 2.8 MB, likewise
    Cosmoflow,
    /// All of those that the directory allows
    All,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
pub(super) enum Model {
    /// 105 GB, from 8 ranks
    #[value(name = "8b")]
    #[serde(rename = "8b")]
    Small,
    /// 912 GB, from 64
    #[value(name = "70b")]
    #[serde(rename = "70b")]
    Medium,
    /// 5.29 TB, from 512
    #[value(name = "405b")]
    #[serde(rename = "405b")]
    Large,
    /// 18 TB, from 1,024
    #[value(name = "1t")]
    #[serde(rename = "1t")]
    Largest,
}

impl Model {
    pub(super) fn bytes_and_ranks(self) -> (f64, usize) {
        match self {
            Self::Small => (105e9, 8),
            Self::Medium => (912e9, 64),
            Self::Large => (5.29e12, 512),
            Self::Largest => (18e12, 1024),
        }
    }
}

impl Settings {
    /// Checks them, and tells what to run. `Stream` and `Random` share a file, so one stands for both.
    pub(super) fn works(&self, in_cluster: bool) -> Result<Vec<Work>> {
        ensure!(self.stream_bytes() >= 4096, "--size must be at least 4KiB for each stream");
        let (_, ranks) = self.model.bytes_and_ranks();
        ensure!(
            !self.wants(Work::Checkpoint) || usize::from(self.hosts) <= ranks,
            "this checkpoint has {ranks} ranks, too few for {} hosts; choose a larger --model",
            self.hosts
        );
        ensure!(
            (Size(1)..=Size(16 << 20)).contains(&self.file_size),
            "--file-size must be from 1 byte to 16MiB"
        );
        ensure!(self.scale > 0.0 && self.scale <= 1.0, "--scale must be above 0, and at most 1");
        let times = Duration::from_millis(10)..=Duration::from_secs(86_400);
        ensure!(
            self.time.is_none_or(|it| times.contains(&it)),
            "--time must be from 10ms to a day"
        );
        ensure!(
            in_cluster || !self.work.contains(&Work::Block),
            "--work block needs the cluster, not a local directory"
        );
        let is_due = |work: &Work| match work {
            Work::All => false,
            Work::Block if !in_cluster => false,
            Work::Random if self.wants(Work::Stream) => false,
            _ => self.wants(*work),
        };
        Ok(Work::value_variants().iter().copied().filter(is_due).collect())
    }

    /// The options that were changed, and mean nothing to any work that is wanted.
    pub(super) fn unused(&self) -> Vec<&'static str> {
        use Work::{
            Block, Checkpoint, Cosmoflow, Metadata, Random, Resnet50, Small, Stream, Unet3d,
        };
        let usual = Self::parse_from(["bench"]);
        let any = |works: &[Work]| works.iter().any(|&work| self.wants(work));
        let trains = any(&[Unet3d, Resnet50, Cosmoflow]);
        let options = [
            ("--size", self.size != usual.size, trains || any(&[Block, Stream, Random])),
            ("--streams", self.streams != usual.streams, any(&[Stream, Random])),
            ("--files", self.files != usual.files, any(&[Small, Metadata])),
            ("--file-size", self.file_size != usual.file_size, any(&[Small])),
            ("--threads", self.threads != usual.threads, any(&[Random, Metadata, Checkpoint])),
            ("--time", self.time != usual.time, trains || any(&[Block, Random])),
            ("--model", self.model != usual.model, any(&[Checkpoint])),
            ("--scale", self.scale != usual.scale, any(&[Checkpoint])),
            ("--accelerators", self.accelerators != usual.accelerators, trains),
        ];
        let unused = options.into_iter().filter(|&(_, is_changed, is_used)| is_changed && !is_used);
        unused.map(|(name, ..)| name).collect()
    }

    pub(super) fn wants(&self, work: Work) -> bool {
        self.work.contains(&work) || self.work.contains(&Work::All)
    }

    pub(super) fn stream_bytes(&self) -> u64 {
        self.size.0 / u64::from(self.streams)
    }

    pub(super) fn random_time(&self) -> Duration {
        self.time.unwrap_or(Duration::from_secs(2))
    }
}

fn seconds<S: Serializer>(time: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    time.map(|it| it.as_secs_f64()).serialize(serializer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_option_is_unused_only_if_no_wanted_work_reads_it() {
        let unused = |line: &str| Settings::parse_from(line.split(' ')).unused().join(" ");
        assert_eq!(unused("bench"), "");
        assert_eq!(
            unused("bench --model 70b --accelerators 8 --files 9"),
            "--model --accelerators"
        );
        assert_eq!(unused("bench --work checkpoint --size 2GiB --scale 0.1"), "--size");
        assert_eq!(unused("bench --work stream --threads 2 --time 1s"), "--threads --time");
        assert_eq!(unused("bench --work resnet50 --threads 64 --time 1s"), "--threads");
        assert_eq!(unused("bench --work all --model 70b --accelerators 8 --streams 2"), "");
    }
}

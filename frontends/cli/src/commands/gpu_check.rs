//! `gpu-check`.

use std::ops::Range;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use flashweave_client::gpu::{Allocation, Gpu, GpuPath, GpuRead, GpuReport};
use flashweave_client::{Client, File, OpenOptions};
use flashweave_config::Size;
use serde::Serialize;

use crate::output::{self, say, table};
use crate::place::cluster_path;

/// The bytes before and after each read, which must stay as they are. The number is odd, so that
/// the reads are unaligned.
const MARGIN: usize = 8191;
/// What one checksum covers.
const BLOCK_BYTES: usize = 4096;

/// Check reads into the memory of a real GPU, and tell which path they take
///
/// It writes a temporary file without a name, and reads it into the GPU: first through host memory,
/// and then by the best path. Each time it copies the GPU's memory back, and compares every byte.
/// It also compares the checksums that the GPU computes for direct reads with the CPU's.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  flashweave gpu-check --gpu 3 --strict")]
pub(crate) struct GpuCheck {
    /// The directory whose layout the test file gets
    #[arg(default_value = "fw:/", value_parser = cluster_path())]
    directory: PathBuf,
    /// The GPU's number
    #[arg(long, default_value_t = 0)]
    gpu: u32,
    /// The size of the test file
    #[arg(long, default_value = "256MiB")]
    size: Size,
    /// Fail unless the data can bypass host memory
    #[arg(long)]
    strict: bool,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Outcome {
    name: &'static str,
    bytes_per_second: f64,
    #[serde(flatten)]
    report: GpuReport,
}

struct Rig<'a> {
    client: &'a Client,
    file: File,
    data: Vec<u8>,
    memory: Allocation,
    gpu: Gpu,
}

impl GpuCheck {
    pub(crate) fn run(&self, client: &Client) -> Result<()> {
        ensure!(
            (Size(1 << 20)..=Size(4 << 30)).contains(&self.size),
            "--size must be from 1MiB to 4GiB"
        );
        let (len, gpu) = (self.size.0 as usize, Gpu::open(self.gpu)?);
        let (name, memory) = (gpu.name()?, gpu.allocate(len + 2 * MARGIN)?);
        let mut data = vec![0; len + 2 * MARGIN];
        fastrand::fill(&mut data);
        let path =
            crate::pattern::expand_one(client, &self.directory)?.join("flashweave-gpu-check");
        let file = client.open_with(path, OpenOptions::new().replace(true))?;
        file.write_at(&data, 0)?;
        file.sync()?;

        let mut rig = Rig { client, file, data, memory, gpu };
        let best = if self.strict { GpuPath::Direct } else { GpuPath::Auto };
        let outcomes = [
            rig.check("staged", GpuPath::Staged, 5..len)?,
            rig.check("best, ragged", best, 1234..len - 77)?,
            rig.check("best", best, 0..len)?,
        ];
        let checksum_rate = rig.check_checksums(len)?;
        if self.json {
            return output::json(&serde_json::json!({
                "gpu": name,
                "verified": true,
                "reads": outcomes,
                "checksum_bytes_per_second": checksum_rate,
            }));
        }
        let rows = outcomes.iter().map(|Outcome { name, bytes_per_second, report }| {
            let speed = format!("{:.0}", bytes_per_second / f64::from(1 << 20));
            [
                (*name).to_owned(),
                report.direct_bytes.to_string(),
                report.staged_bytes.to_string(),
                speed,
            ]
        });
        table(["READ", "DIRECT BYTES", "STAGED BYTES", "MiB/s"], rows)?;
        let [.., Outcome { report, .. }] = &outcomes;
        let checksum_rate = checksum_rate / f64::from(1 << 20);
        say(format!("The GPU computes the right checksums, at {checksum_rate:.0} MiB/s."))?;
        say(format!("GPU {}, {name}: every byte is right.", self.gpu))?;
        match (&report.fallback, report.registration) {
            (Some(why), _) => say(format!("Data goes through host memory: {why}")),
            (None, how) => say(format!("Data bypasses host memory, by {}.", how.unwrap_or("RDMA"))),
        }
    }
}

impl Rig<'_> {
    /// Reads a range of the file into the GPU, and checks it. The range must not start at `MARGIN`,
    /// since the memory would then hold the right bytes even without the read.
    fn check(&mut self, name: &'static str, path: GpuPath, range: Range<usize>) -> Result<Outcome> {
        let (all, within) = (0..self.data.len(), MARGIN..MARGIN + range.len());
        self.read(GpuPath::Staged, 0, all.clone())?;
        let started = Instant::now();
        let report = self.read(path, range.start, within.clone())?;
        let bytes_per_second = range.len() as f64 / started.elapsed().as_secs_f64();
        let mut found = vec![0; all.len()];
        self.gpu.download(&self.memory.part(all), &mut found)?;
        ensure!(found[within.clone()] == self.data[range], "the {name} read gave wrong bytes");
        ensure!(
            found[..MARGIN] == self.data[..MARGIN]
                && found[within.end..] == self.data[within.end..],
            "the {name} read wrote outside its buffer"
        );
        Ok(Outcome { name, bytes_per_second, report })
    }

    /// Has the GPU compute the checksums of `len` bytes at an odd address, and returns their rate.
    fn check_checksums(&mut self, len: usize) -> Result<f64> {
        let all = 0..self.data.len();
        self.read(GpuPath::Staged, 0, all.clone())?;
        let buffer = self.memory.part(all);
        let starts = (MARGIN..MARGIN + len).step_by(BLOCK_BYTES);
        // The first call compiles the kernel.
        self.gpu.checksums([(&buffer, 0)].into_iter())?;
        let started = Instant::now();
        let found = self.gpu.checksums(starts.clone().map(|at| (&buffer, at)))?;
        let bytes_per_second = len as f64 / started.elapsed().as_secs_f64();
        let right = starts.map(|at| crc_fast::crc32_iscsi(&self.data[at..at + BLOCK_BYTES]));
        ensure!(right.eq(found), "the GPU computed a wrong checksum");
        Ok(bytes_per_second)
    }

    fn read(&mut self, path: GpuPath, offset: usize, to: Range<usize>) -> Result<GpuReport> {
        let read =
            GpuRead { file: &self.file, offset: offset as u64, buffer: self.memory.part(to) };
        Ok(self.client.read_to_gpu(&[read], path)?)
    }
}

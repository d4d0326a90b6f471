//! `bench`.

pub(crate) mod work;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use flashweave_client::{Client, Traffic};
use flashweave_config::Size;
use serde::Serialize;

use self::work::{Samples, Stream};
use crate::connect::Connection;
use crate::interrupt;
use crate::output::{self, say, table};
use crate::place::Place;
use crate::side::{Local, Side};

/// Measure the cluster, or any mounted file system, under the I/O of training
///
/// Writes count only once they are durable, and every byte that is read is verified. It works in a
/// new directory, which it removes.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  flashweave bench --size 2GiB\n  flashweave bench /mnt/other --drop-caches"
)]
pub(crate) struct Bench {
    /// Where to work: fw:/path, whose layout applies, or a local directory
    #[arg(default_value = "fw:/")]
    directory: Place,
    /// What to measure
    #[arg(long, value_delimiter = ',', default_value = "stream,random,small")]
    work: Vec<Work>,
    /// The size of the large file
    #[arg(long, default_value = "1GiB")]
    size: Size,
    /// How many small files
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    files: u32,
    /// The size of each small file
    #[arg(long, value_name = "SIZE", default_value = "110KiB")]
    file_size: Size,
    /// Empty this machine's page cache before each read. It needs root; the cluster uses no such cache
    #[arg(long)]
    drop_caches: bool,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Work {
    /// Write one large file, and read it in order
    Stream,
    /// Read 4 KiB blocks of the large file, from 8 threads
    Random,
    /// Write many small files, and read them shuffled
    Small,
}

#[derive(Serialize)]
struct Measurement {
    name: &'static str,
    seconds: f64,
    bytes: u64,
    operations: u64,
    bytes_per_second: f64,
    operations_per_second: f64,
}

impl Bench {
    pub(crate) fn run(&self, connection: &Connection) -> Result<()> {
        ensure!(self.size >= Size(4096), "--size must be at least 4KiB");
        ensure!(
            (Size(1)..=Size(16 << 20)).contains(&self.file_size),
            "--file-size must be from 1 byte to 16MiB"
        );
        let client = self.directory.in_cluster.then(|| connection.client()).transpose()?;
        let side: Box<dyn Side> = match &client {
            Some(client) => Box::new(client.clone()),
            None => Box::new(Local { sync: true }),
        };
        let directory =
            self.directory.path.join(format!("flashweave-bench-{:08x}", fastrand::u32(..)));
        interrupt::catch()?;
        side.create_dir(&directory, 0o755)?;
        let measured = self.measure(&*side, &directory);
        let removed = side.remove_tree(&directory);
        let results = measured?;
        removed?;
        let traffic = client.as_ref().map(Client::traffic).transpose()?;
        let transport = traffic.and_then(transport);
        if self.json {
            return output::json(
                &serde_json::json!({ "results": results, "transport": transport, "traffic": traffic }),
            );
        }
        let rows = results.iter().map(|it| {
            [
                it.name.to_owned(),
                format!("{:.0}", it.bytes_per_second / f64::from(1 << 20)),
                format!("{:.0}", it.operations_per_second),
                format!("{:.2}", it.seconds),
            ]
        });
        table(["WORK", "MiB/s", "OPS/s", "SECONDS"], rows)?;
        transport.map_or(Ok(()), |name| say(format!("Transport: {name}")))
    }

    fn measure(&self, side: &dyn Side, directory: &std::path::Path) -> Result<Vec<Measurement>> {
        let stream = Stream::new(directory.join("large"), self.size.0);
        let samples = Samples::new(directory, self.files, self.file_size.0 as usize);
        let mut results = Vec::new();
        let mut time =
            |name,
             is_read: bool,
             total: Option<u64>,
             work: &dyn Fn(&indicatif::ProgressBar) -> Result<u64>| {
                if is_read && self.drop_caches {
                    rustix::fs::sync();
                    std::fs::write("/proc/sys/vm/drop_caches", "1")
                        .context("cannot drop the page cache, which needs root")?;
                }
                let (progress, started) =
                    (output::progress(total).with_message(name), Instant::now());
                let operations = work(&progress)?;
                let (seconds, bytes) = (started.elapsed().as_secs_f64(), progress.position());
                results.push(Measurement {
                    name,
                    seconds,
                    bytes,
                    operations,
                    bytes_per_second: bytes as f64 / seconds,
                    operations_per_second: operations as f64 / seconds,
                });
                anyhow::Ok(())
            };
        let wants = |work| self.work.contains(&work);
        if wants(Work::Stream) || wants(Work::Random) {
            time("stream-write", false, Some(self.size.0), &|progress| {
                stream.write(side, progress)
            })?;
        }
        if wants(Work::Stream) {
            time("stream-read", true, Some(self.size.0), &|progress| {
                stream.read(side, progress, || Ok(()))
            })?;
        }
        if wants(Work::Random) {
            time("random-read", true, None, &|progress| stream.read_randomly(side, progress))?;
        }
        if wants(Work::Small) {
            time("small-write", false, Some(samples.bytes()), &|progress| {
                samples.write(side, progress)
            })?;
            time("small-read", true, Some(samples.bytes()), &|progress| {
                samples.read(side, progress)
            })?;
        }
        Ok(results)
    }
}

/// What really carried the data, if any went to a target.
fn transport(traffic: Traffic) -> Option<&'static str> {
    match (traffic.rdma_direct_bytes + traffic.rdma_copied_bytes, traffic.tcp_bytes) {
        (0, 0) => None,
        (0, _) => Some("tcp"),
        (_, 0) => Some("rdma"),
        _ => Some("rdma+tcp"),
    }
}

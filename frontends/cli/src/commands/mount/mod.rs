//! `mount`. `background` detaches the process that serves, and `fstab` reads the arguments of
//! mount(8).

mod background;
mod fstab;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use flashweave_client::Client;
use flashweave_config::{ListenAddress, Size};
use flashweave_metrics::TokenFile;
use flashweave_mount::{Flag, Options};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

pub(crate) use self::fstab::translate;
use super::cache::CacheOptions;
use crate::connect::{Connection, parse_time};

const MIN_CACHE: Size = Size(4 << 20);

/// Mount the cluster on a directory
///
/// The command returns when the directory is ready, and a background process serves it. While the
/// cluster is out of reach, calls on the mount wait. With --timeout, they fail after that long
/// instead.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  flashweave mount /mnt/fw")]
pub(crate) struct Mount {
    /// The mount point
    directory: PathBuf,
    /// Refuse every change
    #[arg(long)]
    read_only: bool,
    /// Let other users use the mount, as far as file modes allow. A mount that root makes always
    /// does
    #[arg(long)]
    allow_other: bool,
    /// The memory for cached names, attributes and extents. A file takes about 500 bytes
    #[arg(long, value_name = "SIZE", default_value_t = Size(Options::DEFAULT_CACHE_BYTES as u64))]
    metadata_cache: Size,
    #[command(flatten)]
    cache: CacheOptions,
    /// Mount flags, with commas between them: `ro`, `allow_other`, `dev`, `suid`, `noexec`, `sync`
    /// and `write_behind`. With `write_behind`, writing small files is much faster, but if the
    /// mount dies, the files that it has just closed may be lost
    #[arg(short, long, value_name = "FLAGS", value_delimiter = ',')]
    options: Vec<String>,
    /// Serve Prometheus's metrics on this address, such as 0.0.0.0:9422
    #[arg(long, value_name = "IP:PORT")]
    metrics: Option<ListenAddress>,
    /// The file with the token that a scrape must show [default: metrics.token beside the cluster
    /// file, if it exists]
    #[arg(long, value_name = "FILE", requires = "metrics")]
    metrics_token_file: Option<PathBuf>,
    /// Wait this long for a cluster that is not up yet, as after a power cut [default: the value of
    /// --timeout]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    wait: Option<Duration>,
    /// Stay in the foreground, and log to standard error
    #[arg(long, short)]
    foreground: bool,
    /// The log file of the background process [default: ~/.local/state/flashweave/mount.log, or for
    /// root /var/log/flashweave-mount.log]
    #[arg(long, value_name = "FILE", conflicts_with = "foreground")]
    log: Option<PathBuf>,
}

impl Mount {
    pub(crate) fn run(self, connection: &Connection) -> Result<()> {
        if !self.serves() {
            return background::start(self.log);
        }
        let mount = self.mount(connection);
        if !self.foreground {
            background::report(mount.as_ref().err())?;
        }
        let (mount, mut signals) = mount?;
        tracing::info!("mounted on {:?}, by process {}", self.directory, std::process::id());
        let stopper = mount.stopper();
        std::thread::spawn(move || {
            signals.forever().next();
            tracing::info!(
                "stopping, once all writes are committed; a second signal gives them up"
            );
            std::thread::spawn(move || {
                let stopped = stopper.stop().inspect_err(|error| tracing::error!("{error}"));
                std::process::exit(stopped.is_err().into());
            });
            signals.forever().next();
            tracing::error!("stopped by a second signal: writes that were not committed are lost");
            std::process::exit(1);
        });
        mount.serve()?;
        tracing::info!("unmounted from {:?}", self.directory);
        Ok(())
    }

    /// Whether this process serves the mount, rather than start another that does.
    pub(crate) fn serves(&self) -> bool {
        self.foreground || background::is_started()
    }

    fn mount(&self, connection: &Connection) -> Result<(flashweave_mount::Mount, Signals)> {
        ensure!(
            self.metadata_cache.0 >= MIN_CACHE.0,
            "--metadata-cache must be at least {MIN_CACHE}"
        );
        let (file, config) = connection.config()?;
        let (mut config, directory) =
            (self.cache.apply(config)?, std::path::absolute(&self.directory)?);
        ensure!(
            !config.cache().directory.as_ref().is_some_and(|it| it.starts_with(&directory)),
            "the cache cannot lie within the mount; name a directory on a local disk"
        );
        let mut options = Options::new(file.canonicalize()?);
        options.cache_bytes = self.metadata_cache.0 as usize;
        options.flags = fstab::flags(&self.options)?;
        options.flags.extend(self.read_only.then_some(Flag::ReadOnly));
        options.flags.extend(self.allow_other.then_some(Flag::AllowOther));
        (options.metrics, options.version) = (self.metrics.map(|it| it.0), crate::VERSION);
        if self.metrics.is_some() {
            let named = self.metrics_token_file.as_ref().map(std::path::absolute).transpose()?;
            let beside = if file.is_dir() { file.join("cluster.toml") } else { file };
            options.metrics_token = TokenFile::find(named, &beside)?;
        }
        // A cluster that is not there at the start is an error, rather than something to wait for.
        let patient = self.wait.map(|wait| config.clone().with_timeout(wait));
        let client = Client::new(patient.unwrap_or(config.clone()))?;
        client.metadata("/")?;
        client.prepare_cache()?;
        drop(client);
        if !connection.has_timeout() {
            config = config.with_timeout(Duration::MAX);
        }
        let mount = flashweave_mount::Mount::new(config, &self.directory, &options)?;
        // The working directory must not keep another mount busy.
        std::env::set_current_dir("/")?;
        Ok((mount, Signals::new([SIGHUP, SIGINT, SIGTERM])?))
    }
}

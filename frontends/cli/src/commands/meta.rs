//! `meta`.

use std::fs::{self, File, TryLockError};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use flashweave_client::admin::{NodeState, Role};
use flashweave_client::{Client, to_nanos};
use flashweave_fsd::backup::{self, Occasion};
use flashweave_keys::Key;
use serde_json::json;

use crate::connect::Connection;
use crate::dry_run::{self, DryRun, Step};
use crate::interrupt;
use crate::output::{self, say};

const AFTERWARDS: &str = "Keep all other metadata nodes stopped, and empty their data folders. Start this node, and \
    then the others, which join it. Restart all clients and mounts. `flashweave scrub --wait` then lists the files \
    whose data is gone.";

/// Back up or restore the metadata, or remove a metadata node. To add one, start it with `join =
/// true`
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  flashweave meta backup metadata.fwb")]
pub(crate) enum MetaCommand {
    /// Write all metadata to a local file, while the cluster runs. The backup holds the data of
    /// files of up to 512 bytes, and no other
    #[command(after_help = "Example:\n  flashweave meta backup /backups/$(date +%F).fwb")]
    Backup {
        /// The file to write. An old one is replaced only once the new backup is complete
        file: PathBuf,
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Restore a backup into a stopped node's empty data folder, when no node has the metadata any
    /// more
    ///
    /// This brings back every name and attribute as of the backup, and the data of the files that
    /// have not been deleted, overwritten, compacted or repaired since. Whatever was written after
    /// the backup is lost, and is erased from the drives when the node starts.
    #[command(after_help = format!("{AFTERWARDS}\n\nExample:\n  flashweave meta restore metadata.fwb --config /etc/flashweave/fsd.toml"))]
    Restore {
        /// The backup, which `flashweave meta backup` wrote
        file: PathBuf,
        #[command(flatten)]
        node: StoppedNode,
    },
    /// Make one stopped node the only metadata node, when a majority of them is lost for good
    ///
    /// This keeps every change that the node has received, which is all of them unless it was down
    /// or behind when the others were lost. Any other change is lost, and its data is erased from
    /// the drives when the node starts. If the node lacks some shards, the command says which files
    /// to copy from other nodes first.
    #[command(after_help = format!("{AFTERWARDS}\n\nExample:\n  flashweave meta recover --config /etc/flashweave/fsd.toml"))]
    Recover {
        #[command(flatten)]
        node: StoppedNode,
    },
    /// Remove a metadata node, dead or alive, while the cluster runs. Its shards first move to
    /// other nodes
    #[command(after_help = "Example:\n  flashweave meta remove fsd3")]
    Remove {
        /// The node, as `flashweave status` lists it
        name: String,
        #[command(flatten)]
        dry: DryRun,
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
pub(crate) struct StoppedNode {
    /// The node's configuration file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    #[command(flatten)]
    dry: DryRun,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

impl MetaCommand {
    pub(crate) fn run(self, connection: &Connection) -> Result<()> {
        match self {
            Self::Backup { file, json } => {
                let bytes = save(&connection.client()?, &file)
                    .with_context(|| format!("cannot back up to {}", file.display()))?;
                match json {
                    true => {
                        output::json(&json!({ "file": file.to_string_lossy(), "bytes": bytes }))
                    }
                    false => say(format!(
                        "Wrote {} to {}.",
                        flashweave_config::Size(bytes),
                        file.display()
                    )),
                }
            }
            Self::Restore { file, node } => node.refound(|config, occasion| {
                let taken_ns = backup::restore(config, &file, occasion);
                taken_ns.map(Some).with_context(|| format!("cannot restore {}", file.display()))
            }),
            Self::Recover { node } => {
                node.refound(|config, occasion| Ok(backup::recover(config, occasion)?))
            }
            Self::Remove { name, dry, json } if dry.is_dry => {
                dry_run::report(plan_removal(&connection.client()?, &name)?, json)
            }
            Self::Remove { name, json, .. } => {
                connection.client()?.remove_metadata_node(&name)?;
                match json {
                    true => output::json(&json!({ "removed": name })),
                    false => say(format!(
                        "{name} is removed. Stop it, and take it off the lists in the configuration files."
                    )),
                }
            }
        }
    }
}

impl StoppedNode {
    fn refound(
        &self,
        action: impl FnOnce(&flashweave_fsd::Config, Occasion) -> Result<Option<i64>>,
    ) -> Result<()> {
        let config = flashweave_fsd::Config::load(&self.config)?;
        // This check needs the node's key. It is skipped without one, since the node will not start
        // then either.
        if let Ok(key) = Key::load_for_node(&config.key_file)
            && let Some(leader) = config.find_other_leader(&key)?
        {
            bail!(
                "the cluster has a quorum, which {leader} leads, and this would split it in two. Just start {}: it fetches what it lacks",
                config.name
            );
        }
        let now_ns = to_nanos(SystemTime::now()).context("the clock is wrong")?;
        let occasion = Occasion { now_ns, random: fastrand::u64(..) };
        let as_of = match self.dry.is_dry {
            true => on_a_copy(&config, |copy| action(copy, occasion))?,
            false => action(&config, occasion)?,
        };
        let as_of = as_of.map(|nanos| {
            humantime::format_rfc3339_seconds(
                SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos.max(0) as u64),
            )
            .to_string()
        });
        if self.dry.is_dry {
            let when = as_of.as_deref().unwrap_or("the last change that it has heard of");
            let step = Step::new("leave only metadata node", &config.name);
            return dry_run::report(
                [step.with(format!("losing all that is later than {when}"))],
                self.json,
            );
        }
        if self.json {
            return output::json(&json!({ "node": config.name.to_string(), "as_of": as_of }));
        }
        let as_of = as_of.map_or(String::new(), |time| format!(", with the metadata as of {time}"));
        say(format!("{} is now the only metadata node{as_of}.", config.name)).and(say(AFTERWARDS))
    }
}

/// Runs `action` for a node whose folder is a temporary copy.
fn on_a_copy<T>(
    config: &flashweave_fsd::Config,
    action: impl FnOnce(&flashweave_fsd::Config) -> Result<T>,
) -> Result<T> {
    let (folder, scratch) = (&config.data_dir, tempfile::tempdir()?);
    let copy_all = || {
        let lock = File::open(folder)?;
        let is_held = matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock));
        ensure!(!is_held, "it is in use by another fsd");
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.path().is_file() {
                fs::copy(entry.path(), scratch.path().join(entry.file_name()))?;
            }
        }
        Ok(())
    };
    if folder.exists() {
        copy_all().with_context(|| format!("cannot try it on a copy of {}", folder.display()))?;
    }
    let mut copy = config.clone();
    copy.data_dir = scratch.path().to_owned();
    let [own, real] = [&copy.data_dir, folder].map(|it| it.display().to_string());
    action(&copy).map_err(|error| anyhow!(format!("{error:#}").replace(&own, &real)))
}

fn plan_removal(client: &Client, name: &str) -> Result<Option<Step>> {
    if !client.has_metadata_node(name)? {
        return Ok(None);
    }
    let mut others = client.status()?.nodes;
    others.retain(|node| node.role == Role::Fsd && node.name != name);
    let running = others.iter().filter(|node| node.state == NodeState::Up).count();
    let left = format!("{running} of {} metadata nodes would be running", others.len());
    ensure!(!others.is_empty(), "the last metadata node cannot be removed");
    ensure!(2 * running > others.len(), "without {name}, {left}, which is no quorum");
    Ok(Some(Step::new("remove metadata node", name).with(left)))
}

fn save(client: &Client, path: &Path) -> Result<u64> {
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    interrupt::catch()?;
    let draft = tempfile::NamedTempFile::new_in(folder)?;
    export(client, draft.as_file())?;
    draft.as_file().sync_all()?;
    let file = draft.persist(path).map_err(|failed| failed.error)?;
    File::open(folder)?.sync_all()?;
    Ok(file.metadata()?.len())
}

pub(super) fn export(client: &Client, to: &File) -> Result<()> {
    let (bar, mut to) = (output::progress(None).with_message("metadata"), BufWriter::new(to));
    let mut writer = backup::Writer::new(&mut to)?;
    client.export_metadata(|part| -> Result<()> {
        interrupt::check()?;
        bar.inc(writer.add(part)? as u64);
        Ok(())
    })?;
    Ok(to.flush()?)
}

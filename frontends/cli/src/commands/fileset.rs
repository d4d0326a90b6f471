//! `fileset`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use flashweave_client::Client;
use flashweave_config::{Name, Size};
use serde_json::json;

use crate::dry_run::{self, DryRun, Step};
use crate::output::{self, say, table};
use crate::pattern::{expand_doomed, expand_one};
use crate::place::{cluster_path, in_cluster};

/// Manage filesets. A fileset is a subtree whose metadata lies in one shard
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  flashweave fileset create fw:/imagenet")]
pub(crate) enum FilesetCommand {
    /// Create an empty directory that is a fileset. Renames and hard links cannot cross its border
    #[command(after_help = "Example:\n  flashweave fileset create fw:/datasets/imagenet")]
    Create {
        /// The directory to create. Its parent must exist, and from then on the directories above
        /// it cannot be renamed
        #[arg(value_parser = cluster_path())]
        path: PathBuf,
        /// The shard to put it in [default: the one with the fewest filesets]
        #[arg(long, value_name = "NUMBER")]
        shard: Option<u32>,
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// List the filesets, with their shards and sizes. An administrator sees those of all tenants
    #[command(alias = "ls", after_help = "Example:\n  flashweave fileset list --json")]
    List {
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove a fileset that is empty. `flashweave rm -r` empties one
    #[command(alias = "rm", after_help = "Example:\n  flashweave fileset remove fw:/scratch")]
    Remove {
        /// The fileset, as `flashweave fileset list` shows it
        #[arg(value_parser = cluster_path())]
        path: PathBuf,
        #[command(flatten)]
        dry: DryRun,
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Move a fileset's metadata to another shard. Its data stays where it is
    ///
    /// Reads go on during the move, and changes wait. The move does not begin while a file in the
    /// fileset is locked, or is open and has no name. Once it has begun, it goes on even if this
    /// command is stopped.
    #[command(
        alias = "mv",
        after_help = "Example:\n  flashweave fileset move fw:/imagenet --shard 2"
    )]
    Move {
        /// The fileset, as `flashweave fileset list` shows it
        #[arg(value_parser = cluster_path())]
        path: PathBuf,
        /// The shard to move it to
        #[arg(long, value_name = "NUMBER")]
        shard: u32,
        /// The tenant that owns the fileset [default: your own]
        #[arg(long, value_name = "NAME")]
        tenant: Option<Name>,
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
}

impl FilesetCommand {
    pub(crate) fn run(self, client: &Client) -> Result<()> {
        let (path, shard, json) = match self {
            Self::List { json: true } => return output::json(&client.filesets()?),
            Self::List { json: false } => return list(client),
            Self::Create { path, shard, json } => {
                let shard =
                    client.create_fileset(&path, flashweave_client::masked(0o755), shard)?;
                (path, Some(shard), json)
            }
            Self::Remove { path, dry, json } => {
                let path = expand_doomed(client, &path)?;
                if dry.is_dry {
                    return dry_run::report([plan_removal(client, &path)?], json);
                }
                client.remove_fileset(&path)?;
                (path, None, json)
            }
            Self::Move { path, shard, tenant, json } => {
                // Another tenant's files cannot be listed, so its path is never a pattern.
                let path = if tenant.is_some() { path } else { expand_one(client, &path)? };
                super::shard::while_moving(|| {
                    Ok(client.move_fileset(tenant.as_deref(), &path, shard)?)
                })?;
                (path, Some(shard), json)
            }
        };
        match shard {
            _ if json => output::json(&json!({ "path": path.to_string_lossy(), "shard": shard })),
            Some(shard) => say(format!("Fileset {} is in shard {shard}.", in_cluster(&path))),
            None => say(format!("Fileset {} is removed.", in_cluster(&path))),
        }
    }
}

fn plan_removal(client: &Client, path: &Path) -> Result<Step> {
    // This also refuses a path that is no fileset, since only a fileset has a list of snapshots.
    let (snapshots, shown) = (client.snapshots(path)?.snapshots, in_cluster(path));
    ensure!(path.file_name().is_some(), "{shown} cannot be removed");
    ensure!(
        snapshots.is_empty(),
        "{shown} has snapshots, which `flashweave snapshot delete` removes"
    );
    ensure!(client.read_dir(path)?.next().is_none(), "{shown}: Directory not empty");
    Ok(Step::new("remove fileset", shown))
}

fn list(client: &Client) -> Result<()> {
    let rows = client.filesets()?.into_iter().map(|it| {
        let moving = it.moving_to.map_or(String::new(), |to| format!(", moving to {to}"));
        [
            it.tenant,
            in_cluster(&it.path),
            format!("{}{moving}", it.shard),
            it.files.to_string(),
            Size(it.bytes).to_string(),
        ]
    });
    table(["TENANT", "PATH", "SHARD", "FILES", "SIZE"], rows)
}

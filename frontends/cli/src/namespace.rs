//! `namespace`.

use anyhow::Result;
use flashweave_client::Client;
use flashweave_client::admin::Hosts;
use flashweave_config::{Name, Size};

use crate::output::{self, say, table};

/// Create, list and delete block namespaces, for any NVMe/TCP host
#[derive(clap::Subcommand)]
#[command(
    after_help = "Example:\n  flashweave namespace create scratch --target t1 --size 1GiB --allow-any-host"
)]
pub(crate) enum NamespaceCommand {
    /// Create a namespace. It has one copy, on one drive
    #[command(
        after_help = "Example:\n  flashweave namespace create scratch --target t1 --size 1GiB --allow-host \"$(cat /etc/nvme/hostnqn)\""
    )]
    Create {
        name: Name,
        /// The target that serves it
        #[arg(long, value_name = "NAME")]
        target: String,
        /// Its size, all of which is set aside for it
        #[arg(long)]
        size: Size,
        /// A host that may connect. It may be repeated
        #[arg(long, value_name = "NQN", num_args = 1.., conflicts_with = "allow_any_host")]
        allow_host: Vec<String>,
        /// Let whoever reaches the port connect
        #[arg(long)]
        allow_any_host: bool,
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// List the namespaces
    #[command(alias = "ls", after_help = "Example:\n  flashweave namespace list --json")]
    List {
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Disconnect a namespace's hosts, and delete it with its data
    #[command(alias = "rm", after_help = "Example:\n  flashweave namespace delete scratch")]
    Delete { name: Name },
}

impl NamespaceCommand {
    pub(crate) fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { name, target, size, allow_host, allow_any_host, json } => {
                if allow_host.is_empty() && !allow_any_host {
                    tracing::warn!(
                        "no host may connect to {name}: neither --allow-host nor --allow-any-host was given"
                    );
                }
                let hosts = if allow_any_host { Hosts::Any } else { Hosts::Named(allow_host) };
                let created = client.create_namespace(&name, &target, size.0, hosts)?;
                if json {
                    return output::json(&created);
                }
                say(format!(
                    "Created {name}, {} on {}. To attach it:",
                    Size(created.size_bytes),
                    created.drive
                ))?;
                say(format!(
                    "  nvme connect -t tcp -a {} -s {} -n {}",
                    created.host, created.port, created.nqn
                ))
            }
            Self::List { json: true } => output::json(&client.namespaces()?),
            Self::List { json: false } => {
                let rows = client.namespaces()?.into_iter().map(|it| {
                    let hosts = if it.allow_any_host {
                        "any".to_owned()
                    } else {
                        it.allowed_hosts.len().to_string()
                    };
                    [
                        it.name,
                        Size(it.size_bytes).to_string(),
                        it.drive,
                        hosts,
                        format!("{}:{}", it.host, it.port),
                        it.nqn,
                    ]
                });
                table(["NAME", "SIZE", "DRIVE", "HOSTS", "ADDRESS", "NQN"], rows)
            }
            Self::Delete { name } => Ok(client.delete_namespace(&name)?),
        }
    }
}

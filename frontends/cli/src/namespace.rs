//! `namespace`.

use anyhow::{Context, Result};
use flashweave_client::Client;
use flashweave_client::admin::{Hosts, Namespace, NamespaceChange};
use flashweave_config::{Name, Size};

use crate::output::{self, say, table, word};

/// Manage block namespaces, for any NVMe over Fabrics host
#[derive(clap::Subcommand)]
#[command(
    after_help = "Example:\n  flashweave namespace create scratch --target t1 --size 1GiB --allow-any-host"
)]
pub(crate) enum NamespaceCommand {
    /// Create a namespace. It has one copy, on one drive
    #[command(
        after_help = "Example:\n  flashweave namespace create a --target t1 --size 1GiB --allow-host \"$(cat /etc/nvme/hostnqn)\""
    )]
    Create {
        #[command(flatten)]
        subject: Subject,
        /// The target that serves it
        #[arg(long, value_name = "NAME")]
        target: String,
        /// Its size, rounded up to whole MiB, all of which is set aside for it
        #[arg(long)]
        size: Size,
        /// A host that may connect. It may be repeated
        #[arg(long, value_name = "NQN", num_args = 1.., conflicts_with = "allow_any_host")]
        allow_host: Vec<String>,
        /// Let whoever reaches the port connect
        #[arg(long)]
        allow_any_host: bool,
    },
    /// List the namespaces
    #[command(alias = "ls", after_help = "Example:\n  flashweave namespace list --json")]
    List {
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Show a namespace, its hosts, and how to attach it
    #[command(after_help = "Example:\n  flashweave namespace show scratch")]
    Show(Subject),
    /// Make a namespace larger. Hosts that are connected are told, and see it at once
    #[command(
        alias = "resize",
        after_help = "Example:\n  flashweave namespace grow scratch --size 2GiB"
    )]
    Grow {
        #[command(flatten)]
        subject: Subject,
        /// Its new size
        #[arg(long)]
        size: Size,
    },
    /// Let hosts connect
    #[command(
        alias = "allow-host",
        after_help = "Example:\n  flashweave namespace allow scratch \"$(cat /etc/nvme/hostnqn)\""
    )]
    Allow(HostList),
    /// Remove hosts. It returns when they are disconnected, and their commands have ended
    #[command(
        alias = "remove-host",
        after_help = "Example:\n  flashweave namespace disallow scratch nqn.2026-01.org.example:gpu7"
    )]
    Disallow(HostList),
    /// Cap a namespace's reads and writes together, on a target with the spdk engine
    #[command(
        after_help = "Example:\n  flashweave namespace limit scratch --max-iops 20000 --max-bandwidth 500MiB/s"
    )]
    #[command(group(clap::ArgGroup::new("cap").required(true).multiple(true)))]
    Limit {
        #[command(flatten)]
        subject: Subject,
        /// Commands a second, in steps of 1000; 0 lifts the cap
        #[arg(long, value_name = "COUNT", group = "cap")]
        max_iops: Option<u64>,
        /// Bytes a second, in steps of 1MiB/s; 0 lifts the cap
        #[arg(long, value_name = "RATE", value_parser = parse_rate, group = "cap")]
        max_bandwidth: Option<Size>,
    },
    /// Disconnect a namespace's hosts, and delete it with its data
    #[command(alias = "rm", after_help = "Example:\n  flashweave namespace delete scratch")]
    Delete { name: Name },
}

#[derive(clap::Args)]
pub(crate) struct Subject {
    name: Name,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(crate) struct HostList {
    #[command(flatten)]
    subject: Subject,
    /// As in each host's /etc/nvme/hostnqn
    #[arg(value_name = "NQN", required_unless_present = "any_host")]
    hosts: Vec<String>,
    /// Whoever reaches the port, named or not
    #[arg(long)]
    any_host: bool,
}

impl NamespaceCommand {
    pub(crate) fn run(self, client: &Client) -> Result<()> {
        let mut change = NamespaceChange::default();
        let subject = match self {
            Self::Create { subject, target, size, allow_host, allow_any_host } => {
                let hosts = if allow_any_host { Hosts::Any } else { Hosts::Named(allow_host) };
                return subject.show(&client.create_namespace(
                    &subject.name,
                    &target,
                    size.0,
                    hosts,
                )?);
            }
            Self::List { json: true } => return output::json(&client.namespaces()?),
            Self::List { json: false } => return list(client.namespaces()?),
            Self::Show(subject) => {
                let name = &subject.name;
                let found = client.namespaces()?.into_iter().find(|it| it.name == **name);
                let missing = || {
                    format!("there is no namespace {name}; `flashweave namespace list` shows them")
                };
                return subject.show(&found.with_context(missing)?);
            }
            Self::Delete { name } => return Ok(client.delete_namespace(&name)?),
            Self::Grow { subject, size } => {
                change.size = Some(size.0);
                subject
            }
            Self::Allow(HostList { subject, hosts, any_host }) => {
                (change.allow_hosts, change.allow_any_host) = (hosts, any_host.then_some(true));
                subject
            }
            Self::Disallow(HostList { subject, hosts, any_host }) => {
                (change.remove_hosts, change.allow_any_host) = (hosts, any_host.then_some(false));
                subject
            }
            Self::Limit { subject, max_iops, max_bandwidth } => {
                (change.max_iops, change.max_bytes_per_second) =
                    (max_iops, max_bandwidth.map(|rate| rate.0));
                subject
            }
        };
        subject.show(&client.change_namespace(&subject.name, change)?)
    }
}

impl Subject {
    fn show(&self, namespace: &Namespace) -> Result<()> {
        let Namespace { name, nqn, size_bytes, drive, allow_any_host, allowed_hosts, .. } =
            namespace;
        if allowed_hosts.is_empty() && !allow_any_host {
            tracing::warn!("no host may connect to {name}; `flashweave namespace allow` adds one");
        }
        if self.json {
            return output::json(namespace);
        }
        say(format!(
            "{name} has {} on {drive}, and is {}.",
            Size(*size_bytes),
            word(namespace.state)
        ))?;
        if let Some(iops) = namespace.max_iops {
            say(format!("It is capped at {iops} IOPS."))?;
        }
        if let Some(rate) = namespace.max_bytes_per_second {
            say(format!("It is capped at {}/s.", Size(rate)))?;
        }
        if *allow_any_host {
            say("Any host may connect.")?;
        }
        allowed_hosts.iter().try_for_each(|host| say(format!("It allows {host}")))?;
        say("To attach it:")?;
        namespace.addresses.iter().try_for_each(|it| {
            say(format!(
                "  nvme connect -t {} -a {} -s {} -n {nqn}",
                it.transport, it.host, it.port
            ))
        })
    }
}

fn list(namespaces: Vec<Namespace>) -> Result<()> {
    let rows = namespaces.into_iter().map(|it| {
        let hosts =
            if it.allow_any_host { "any".to_owned() } else { it.allowed_hosts.len().to_string() };
        let addresses: Vec<_> = it.addresses.iter().map(ToString::to_string).collect();
        [
            it.name,
            word(it.state),
            Size(it.size_bytes).to_string(),
            it.drive,
            hosts,
            addresses.join(","),
            it.nqn,
        ]
    });
    table(["NAME", "STATE", "SIZE", "DRIVE", "HOSTS", "ADDRESS", "NQN"], rows)
}

fn parse_rate(text: &str) -> Result<Size, flashweave_config::Invalid> {
    text.trim().trim_end_matches("/s").parse()
}

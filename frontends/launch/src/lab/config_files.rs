//! The text of a lab's configuration files, and the writing of them.
//!
//! People may edit these files, so they are put together as text, and one that exists is changed
//! only in the lines that have to change.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result};
use flashweave_config::Name;

use super::shape::{DriveKind, TargetSettings};

pub(super) fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// The lines that start every file of a cluster.
pub(super) fn preamble(cluster: &Name) -> String {
    format!("version = 1\ncluster = \"{cluster}\"\n")
}

/// The lines that every daemon has, after the preamble.
pub(super) fn daemon(name: &str, metrics: Option<SocketAddr>) -> String {
    let metrics = metrics.map(|address| format!("metrics = \"{address}\"\n")).unwrap_or_default();
    format!("name = \"{name}\"\npid_file = \"pid\"\n{metrics}")
}

/// The line that tells clients and targets where the metadata nodes are.
pub(super) fn metadata_line(addresses: impl IntoIterator<Item = impl Display>) -> String {
    let quoted = Vec::from_iter(addresses.into_iter().map(|address| format!("\"{address}\"")));
    format!("metadata = [{}]\n", quoted.join(", "))
}

/// `text` with `line` in place of its own list of metadata nodes.
pub(super) fn with_metadata_line(text: &str, line: &str) -> String {
    let is_the_list = |old: &str| old.starts_with("metadata = [") && old.trim_end().ends_with(']');
    text.split_inclusive('\n').map(|old| if is_the_list(old) { line } else { old }).collect()
}

/// The table that lists one metadata node in every `fsd.toml`.
pub(super) fn member(id: u16, port: u16) -> String {
    format!("\n[[node]]\nid = {id}\nname = \"fsd{id}\"\naddress = \"{}\"\n", loopback(port))
}

/// A line for each of these settings.
pub(super) fn settings(all: impl Iterator<Item = (&'static str, u16)>) -> String {
    all.map(|(key, value)| format!("{key} = {value}\n")).collect()
}

/// The rest of the file of an `fsd` that founds the cluster.
pub(super) fn founding_fsd(default_copies: u16, members: &str) -> String {
    format!("data_dir = \"data\"\ndefault_copies = {default_copies}\n{members}")
}

/// The rest of the file of an `fsd` that joins. It lists the members that the file `other` does.
pub(super) fn joining_fsd(other: &str) -> String {
    let members = &other[other.find("[[node]]").unwrap_or(0)..];
    format!("data_dir = \"data\"\njoin = true\n\n{members}")
}

/// The rest of a target's file. It serves NVMe on `port`, and is managed on the next one.
pub(super) fn target(settings: TargetSettings, port: u16, metadata_line: &str) -> Result<String> {
    let TargetSettings { drive, drive_size, engine, rdma } = settings;
    let rdma = rdma.map(|ip| format!("listen_rdma = \"{}\"\n", SocketAddr::new(ip, port)));
    let medium = match drive {
        DriveKind::File => "path = \"d0.img\"",
        DriveKind::Memory => "kind = \"memory\"",
    };
    let (engine, rdma, size) =
        (engine.name(), rdma.unwrap_or_default(), serde_json::to_string(&drive_size)?);
    let (nvme, manage) = (loopback(port), loopback(port + 1));
    Ok(format!(
        "listen = \"{nvme}\"\n{rdma}manage = \"{manage}\"\n{metadata_line}engine = \"{engine}\"\n\n[[drive]]\nname = \"d0\"\n{medium}\nsize = {size}\n"
    ))
}

pub(super) fn write_if_missing(path: &Path, text: &str) -> Result<()> {
    if path.exists() { Ok(()) } else { replace_file(path, text) }
}

/// Writes a file in one step.
pub(super) fn replace_file(path: &Path, text: &str) -> Result<()> {
    let write = || {
        let draft = path.with_extension("new");
        let mut file = File::create(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(draft, path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

//! Backup files, and the two ways back from the loss of a quorum. Every call blocks.
//!
//! A backup is `FWBACKUP`, its version, and then frames: a length, a CRC32C and a [`BackupPart`].
//! The numbers are little-endian, of 32 bits. Keys that were revoked since are learned from the
//! targets, once the node runs.

use std::cmp::Ordering;
use std::fs::File;
use std::io;
use std::io::{BufReader, Read, Write};
use std::path::Path;

use crc_fast::crc32_iscsi;
use flashweave_proto::limits::{MAX_MESSAGE_BYTES, MAX_SHARDS};
use flashweave_proto::{BackupPart, Cluster, GroupId, Member};
use flashweave_raft_meta::{GroupFiles, Membership, Start, Stored, check_store_version};
use prost::Message;

use crate::config::Config;
use crate::error::Error;
use crate::group::replica::new_raft_id;
use crate::registry::filesets::are_in_step;
use crate::storage::folder::{Files, open_folder};

const MAGIC: &[u8; 8] = b"FWBACKUP";
const VERSION: u32 = 2;

/// Writes a backup. The shards' parts come first, in their order, and then the registry's.
pub struct Writer<W>(W);

impl<W: Write> Writer<W> {
    /// Writes the backup's heading.
    pub fn new(mut to: W) -> io::Result<Self> {
        to.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        Ok(Self(to))
    }

    /// Adds the next part, and tells its size.
    pub fn add(&mut self, part: &BackupPart) -> io::Result<usize> {
        let body = part.encode_to_vec();
        let heading = [body.len() as u32, crc32_iscsi(&body)].map(u32::to_le_bytes);
        self.0.write_all(heading.as_flattened())?;
        self.0.write_all(&body).map(|()| body.len())
    }
}

/// The time and the randomness that a group needs to be founded anew.
#[derive(Clone, Copy)]
pub struct Occasion {
    /// The wall clock. It must not be behind that of an earlier restore of the same cluster.
    pub now_ns: i64,
    /// Random bits.
    pub random: u64,
}

/// What a check of the metadata has found.
#[derive(Debug)]
pub struct Findings {
    /// How many files and directories there are.
    pub inodes: u64,
    /// The first rule that is broken.
    pub problem: Option<String>,
}

/// Fills a node's empty folder from a backup, as the only metadata node. Tells when the backup was
/// taken.
pub fn restore(config: &Config, backup: &Path, occasion: Occasion) -> Result<i64, Error> {
    let source = File::open(backup).map_err(|error| Error::Backup(error.to_string()))?;
    let (_lock, files) = open_folder(&config.data_dir)?;
    let is_blank = |group| {
        let opened = files
            .of(group)
            .map(|it| Stored::open(config.membership(group), it, Start::Resume, occasion.random));
        opened.map(|it| matches!(it, Err(flashweave_raft_meta::Error::Blank)))
    };
    let has_further =
        (2..=MAX_SHARDS).any(|it| GroupFiles::exist(&config.data_dir, &GroupId::shard(it).name()));
    if has_further || !is_blank(GroupId::REGISTRY)? || !is_blank(GroupId::ROOT_SHARD)? {
        let folder = config.data_dir.display();
        return Err(Error::Backup(format!("{folder} holds metadata; move it away first")));
    }
    restore_files(config, files.clone(), source, occasion).inspect_err(|_| {
        files.groups().into_iter().for_each(|group| files.remove(group));
    })
}

/// Restores a backup as [`restore`] does, into files that the caller has opened.
pub fn restore_files(
    config: &Config,
    files: Files,
    backup: impl Read,
    occasion: Occasion,
) -> Result<i64, Error> {
    let (groups, heading) = load(backup, &files, |group| config.membership(group))?;
    if heading.cluster != *config.cluster {
        let (theirs, ours) = (heading.cluster, &config.cluster);
        return Err(Error::Backup(format!(
            "it is a backup of cluster {theirs:.64?}, not of {ours}"
        )));
    }
    groups.refound(occasion).map(|()| heading.taken_ns)
}

/// Makes a stopped node the only metadata node, with all that it has. Tells the time of the last
/// change to files in its log, if that has one.
pub fn recover(config: &Config, occasion: Occasion) -> Result<Option<i64>, Error> {
    let (_lock, files) = open_folder(&config.data_dir)?;
    recover_files(config, files, occasion)
}

/// Recovers a node as [`recover`] does, from files that the caller has opened.
pub fn recover_files(
    config: &Config,
    files: Files,
    occasion: Occasion,
) -> Result<Option<i64>, Error> {
    let open = |group| match Stored::open(
        config.membership(group),
        files.of(group)?,
        Start::Recover,
        occasion.random,
    )? {
        stored if stored.is_empty() => {
            Err(Error::Backup("this node had not yet been sent the metadata; use another".into()))
        }
        stored => Ok(stored),
    };
    // What is left of a replica that has moved away may be of any age, and a new one may be empty.
    let has_shard = |cluster: &Cluster, shard| {
        let is_current = |it: Stored| it.is_copied() || cluster.places_on(shard, config.own().id);
        files.has(shard) && open(shard).is_ok_and(is_current)
    };
    let registry = open(GroupId::REGISTRY)?;
    // A node that lacks shards is refused before anything is changed, so that it can still run.
    check_has_shards(&registry.view()?.cluster()?, has_shard)?;
    drop(open(GroupId::ROOT_SHARD)?);
    let mut groups = Groups { registry, shards: Vec::new() };
    groups.registry.begin_recovery()?;
    groups.registry.replay()?;
    let cluster = groups.registry.view()?.cluster()?;
    check_has_shards(&cluster, has_shard)?;
    for shard in cluster.shard_ids() {
        groups.shards.push(open(shard)?);
    }
    let mut time_ns = None;
    for shard in &groups.shards {
        shard.begin_recovery()?;
        time_ns = time_ns.max(shard.replay()?);
    }
    groups.refound(occasion).map(|()| time_ns)
}

/// Refuses a node that was not given every shard, and says where the others are.
fn check_has_shards(
    cluster: &Cluster,
    has: impl Fn(&Cluster, GroupId) -> bool,
) -> Result<(), Error> {
    let Some(placement) = cluster.subsets() else { return Ok(()) };
    let describe = |shard: GroupId| {
        format!("{}.* from {}", shard.name(), placement.names_of(shard).join(" or "))
    };
    let missing = Vec::from_iter(cluster.shard_ids().filter(|it| !has(cluster, *it)).map(describe));
    if missing.is_empty() {
        return Ok(());
    }
    Err(Error::Backup(format!(
        "this node lacks some shards. Stop the other nodes, and copy these files into its data folder: {}. If they are lost, use a backup",
        missing.join("; ")
    )))
}

/// Checks a backup's metadata against itself. It is unpacked into `scratch`, an empty folder.
pub fn check(backup: impl Read, scratch: &Path) -> Result<Findings, Error> {
    let (_lock, files) = open_folder(scratch)?;
    let own = Member { node: 1, raft_id: 1, votes: true, ..Member::default() };
    let alone = |group| Membership {
        cluster: String::new(),
        group,
        own: own.clone(),
        listed: vec![own.clone()],
    };
    let (groups, _) = load(backup, &files, alone)?;
    let (registry, mut findings) = (groups.registry.view()?, Findings { inodes: 0, problem: None });
    for (shard, number) in groups.shards.iter().zip(1..) {
        let shard = shard.view()?;
        let checked = shard
            .check_invariants()
            .and_then(|()| shard.check_against(&registry))
            .and_then(|()| shard.check_filesets(GroupId::shard(number), &registry));
        findings.inodes += shard.inode_count()?;
        findings.problem = findings.problem.or(checked.err().map(|it| it.to_string()));
    }
    Ok(findings)
}

/// One node's replicas.
struct Groups {
    registry: Stored,
    shards: Vec<Stored>,
}

impl Groups {
    /// Founds each group anew, unless the replicas stopped on different sides of a fileset's move:
    /// two shards could then both free its strips.
    fn refound(self, Occasion { now_ns, random }: Occasion) -> Result<(), Error> {
        for (shard, number) in self.shards.iter().zip(1..) {
            shard.view()?.check_filesets(GroupId::shard(number), &self.registry.view()?)?;
        }
        let steps = self.shards.iter().map(|shard| shard.view()?.last_step());
        if !are_in_step(&self.registry.view()?.cluster()?, &steps.collect::<Result<Vec<_>, _>>()?) {
            return Err(Error::Backup(
                "its groups stopped at different steps of a change to a fileset; use another node, or a backup".into(),
            ));
        }
        let mut groups = [self.registry].into_iter().chain(self.shards);
        Ok(groups.try_for_each(|group| group.refound(new_raft_id(random), now_ns))?)
    }
}

/// Returns the groups, and the first shard's last part.
fn load(
    backup: impl Read,
    files: &Files,
    membership: impl Fn(GroupId) -> Membership,
) -> Result<(Groups, BackupPart), Error> {
    let mut backup = BufReader::new(backup);
    let mut magic = [0; MAGIC.len()];
    if backup.read_exact(&mut magic).is_err() || magic != *MAGIC {
        return Err(Error::Backup("it is not a backup of Flashweave's metadata".into()));
    }
    check_version(number(&mut backup)?)?;
    let (mut shards, mut heading) = (Vec::new(), None);
    loop {
        let mut part = next_part(&mut backup)?;
        let (group, due) = (part.group, GroupId::shard(MAX_SHARDS.min(shards.len() as u32 + 1)));
        if group != due && group != GroupId::REGISTRY {
            return Err(damaged("its parts are out of order"));
        }
        let stored = Stored::open(membership(group), files.of(group)?, Start::Found, 0)?;
        stored.begin_import()?;
        loop {
            check_store_version(part.store_version)?;
            if part.group != group {
                return Err(damaged("its parts are out of order"));
            }
            stored.import(&part.records)?;
            if part.records.is_empty() {
                break;
            }
            part = next_part(&mut backup)?;
        }
        stored.end_import(part.position)?;
        if group != GroupId::REGISTRY {
            shards.push(stored);
            heading.get_or_insert(part);
            continue;
        }
        let is_whole = stored.view()?.cluster()?.shards() as usize == shards.len();
        let heading = heading.filter(|_| is_whole).ok_or_else(|| damaged("a shard is missing"))?;
        return Ok((Groups { registry: stored, shards }, heading));
    }
}

fn next_part(from: &mut impl Read) -> Result<BackupPart, Error> {
    let (len, crc) = (number(from)? as usize, number(from)?);
    if len > MAX_MESSAGE_BYTES {
        return Err(damaged("a part is too long"));
    }
    let mut body = vec![0; len];
    from.read_exact(&mut body).map_err(unreadable)?;
    if crc32_iscsi(&body) != crc {
        return Err(damaged("a part fails its checksum"));
    }
    BackupPart::decode(&body[..]).map_err(damaged)
}

fn number(from: &mut impl Read) -> Result<u32, Error> {
    let mut bytes = [0; 4];
    from.read_exact(&mut bytes).map_err(unreadable)?;
    Ok(u32::from_le_bytes(bytes))
}

fn check_version(version: u32) -> Result<(), Error> {
    let why = match version.cmp(&VERSION) {
        Ordering::Equal => return Ok(()),
        Ordering::Greater => "needs a newer Flashweave",
        Ordering::Less => "is older than any release of Flashweave",
    };
    Err(Error::Backup(format!("the backup has format version {version}, which {why}")))
}

fn unreadable(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => damaged("it is cut short"),
        _ => Error::Backup(error.to_string()),
    }
}

fn damaged(how: impl std::fmt::Display) -> Error {
    Error::Backup(format!("the backup is damaged: {how}"))
}

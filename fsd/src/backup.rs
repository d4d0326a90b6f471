//! Backup files, and the two ways back from the loss of a quorum. Every call blocks.
//!
//! A backup is `FWBACKUP`, its version, and then frames: a length, a CRC32C and a [`BackupPart`].
//! The numbers are little-endian, of 32 bits.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use crc_fast::crc32_iscsi;
use flashweave_proto::limits::MAX_MESSAGE_BYTES;
use flashweave_proto::{BackupPart, GroupId, Member};
use flashweave_raft_meta::{GroupFiles, Membership, STORE_VERSION, Start, Stored};
use prost::Message;

use crate::daemon::{GROUP_NAMES, open_folder};
use crate::replica::new_raft_id;
use crate::{Config, Error, Files};

const MAGIC: &[u8; 8] = b"FWBACKUP";
const VERSION: u32 = 1;

/// Writes a backup. The shard's parts come first, and then the registry's.
pub struct Writer<W>(W);

impl<W: Write> Writer<W> {
    /// Starts one.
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

/// What a new group's founding draws on.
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

/// Fills a node's empty folder from a backup, as the only metadata node. Tells when the backup was taken.
pub fn restore(config: &Config, backup: &Path, occasion: Occasion) -> Result<i64, Error> {
    let source = File::open(backup).map_err(|error| Error::Backup(error.to_string()))?;
    let (_lock, files) = open_folder(&config.data_dir)?;
    let is_blank = |group, files: &GroupFiles| {
        let opened =
            Stored::open(config.membership(group), files.clone(), Start::Resume, occasion.random);
        matches!(opened, Err(flashweave_raft_meta::Error::Blank))
    };
    if !is_blank(GroupId::REGISTRY, &files.registry) || !is_blank(GroupId::ROOT_SHARD, &files.shard)
    {
        let folder = config.data_dir.display();
        return Err(Error::Backup(format!("{folder} holds metadata; move it away first")));
    }
    restore_files(config, files, source, occasion).inspect_err(|_| {
        GROUP_NAMES.iter().for_each(|name| GroupFiles::remove(&config.data_dir, name));
    })
}

/// The same, on any files.
pub fn restore_files(
    config: &Config,
    files: Files,
    backup: impl Read,
    occasion: Occasion,
) -> Result<i64, Error> {
    let ([registry, shard], heading) = load(backup, files, |group| config.membership(group))?;
    if heading.cluster != *config.cluster {
        let (theirs, ours) = (heading.cluster, &config.cluster);
        return Err(Error::Backup(format!(
            "it is a backup of cluster {theirs:.64?}, not of {ours}"
        )));
    }
    refound([registry, shard], occasion).map(|()| heading.taken_ns)
}

/// Makes a stopped node the only metadata node, with all that it has. Tells the time of the last
/// change to files in its log, if that has one.
pub fn recover(config: &Config, occasion: Occasion) -> Result<Option<i64>, Error> {
    let (_lock, files) = open_folder(&config.data_dir)?;
    recover_files(config, files, occasion)
}

/// The same, on any files.
pub fn recover_files(
    config: &Config,
    files: Files,
    occasion: Occasion,
) -> Result<Option<i64>, Error> {
    let open = |group, files| {
        Stored::open(config.membership(group), files, Start::Recover, occasion.random)
    };
    let groups =
        [open(GroupId::REGISTRY, files.registry)?, open(GroupId::ROOT_SHARD, files.shard)?];
    if groups.iter().any(Stored::is_empty) {
        return Err(Error::Backup(
            "this node had not yet been sent the metadata; use another".into(),
        ));
    }
    groups.iter().try_for_each(Stored::begin_recovery)?;
    groups[0].replay()?;
    let time_ns = groups[1].replay()?;
    refound(groups, occasion).map(|()| time_ns)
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
    let ([registry, shard], _) = load(backup, files, alone)?;
    let shard = shard.view()?;
    let checked = shard.check_invariants().and_then(|()| shard.check_against(&registry.view()?));
    Ok(Findings { inodes: shard.inode_count()?, problem: checked.err().map(|it| it.to_string()) })
}

fn refound(groups: [Stored; 2], Occasion { now_ns, random }: Occasion) -> Result<(), Error> {
    Ok(groups.into_iter().try_for_each(|group| group.refound(new_raft_id(random), now_ns))?)
}

/// Returns the registry and the shard, and the shard's last part.
fn load(
    backup: impl Read,
    files: Files,
    membership: impl Fn(GroupId) -> Membership,
) -> Result<([Stored; 2], BackupPart), Error> {
    let mut backup = BufReader::new(backup);
    let mut magic = [0; MAGIC.len()];
    if backup.read_exact(&mut magic).is_err() || magic != *MAGIC {
        return Err(Error::Backup("it is not a backup of Flashweave's metadata".into()));
    }
    check_version("format", number(&mut backup)?, VERSION)?;
    let mut load_group = |group, files| {
        let stored = Stored::open(membership(group), files, Start::Found, 0)?;
        stored.begin_import()?;
        loop {
            let part = next_part(&mut backup)?;
            check_version("store", part.store_version, STORE_VERSION)?;
            if part.group != group {
                return Err(damaged("its parts are out of order"));
            }
            stored.import(&part.records)?;
            if part.records.is_empty() {
                stored.end_import(part.position)?;
                return Ok((stored, part));
            }
        }
    };
    let (shard, heading) = load_group(GroupId::ROOT_SHARD, files.shard)?;
    Ok(([load_group(GroupId::REGISTRY, files.registry)?.0, shard], heading))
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

fn check_version(what: &str, version: u32, newest: u32) -> Result<(), Error> {
    if version > newest {
        return Err(Error::Backup(format!(
            "the backup has {what} version {version}, which needs a newer Flashweave"
        )));
    }
    Ok(())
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

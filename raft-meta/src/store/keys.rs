//! Every key in the store: one byte for its kind, and then big-endian numbers, so that keys sort as they do.

use std::marker::PhantomData;

use flashweave_proto::{
    Account, Admission, Amount, Blob, BlobId, BlockNamespace, CacheClient, CacheClientId, Cluster,
    Counter, Delegation, DirectoryEntry, Done, Drive, DriveId, DriveSpace, Extent, FilesetAccount,
    FilesetId, Flaws, Garbage, History, Inode, InodeId, Kept, LastStep, Locks, Members, Orphan,
    Reserve, Response, Scrub, Segment, SegmentId, Session, SessionId, Settings, Snapshot, Strip,
    Target, TargetId, Tenancy, Tenant, TenantId, Torn, Writer, WriterId, Xattrs,
};

/// Ends the keys of inodes, directory entries, extents and extended attributes as they are now. The
/// key of an earlier version has a snapshot's epoch in its place.
const EPOCH: u64 = 1;
const EPOCH_BYTES: usize = 8;

const INODE: u8 = 0x20;
const ENTRY: u8 = 0x21;
const EXTENT: u8 = 0x22;
const XATTRS: u8 = 0x32;
const KEPT: u8 = 0x42;

/// A record that a log entry wrote or deleted, of a kind that cache clients, listings or compaction must hear of.
/// Whatever changes a file's bytes or extended attributes changes its inode too.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Touched {
    /// A cache client began or ended.
    CacheClient(CacheClientId),
    /// An inode is new.
    Created(InodeId),
    /// An inode changed, or is gone.
    Inode(InodeId),
    /// A name in a directory.
    Name(InodeId, Vec<u8>),
    /// A file's extent at this offset, unless it is a new one at the file's start.
    Extent(InodeId, u64),
    /// A segment.
    Segment(SegmentId),
    /// A writer began, changed or ended.
    Writer(WriterId),
    /// A writer's admission on a target.
    Admission(TargetId, WriterId),
    /// A file's locks.
    Locks(InodeId),
    /// A directory's delegation began, was renewed, or ended.
    Delegation(InodeId),
}

pub(super) fn touched(key: &[u8], existed: bool) -> Option<Touched> {
    let id = u64::from_be_bytes(*key[1..].first_chunk()?);
    match key[0] {
        INODE if existed => Some(Touched::Inode(id.into())),
        INODE => Some(Touched::Created(id.into())),
        ENTRY => Some(Touched::Name(id.into(), Key::from_bytes(key).name().to_vec())),
        EXTENT => {
            let offset = u64::from_be_bytes(*key[9..].first_chunk()?);
            (existed || offset > 0).then(|| Touched::Extent(id.into(), offset))
        }
        kind if kind == segments().0[0] => Some(Touched::Segment(id.into())),
        kind if kind == writers().0[0] => Some(Touched::Writer(id.into())),
        kind if kind == all_admissions().0[0] => {
            let writer = u64::from_be_bytes(*key[9..].first_chunk()?);
            Some(Touched::Admission(id.into(), writer.into()))
        }
        kind if kind == locks().0[0] => Some(Touched::Locks(id.into())),
        kind if kind == delegations().0[0] => Some(Touched::Delegation(id.into())),
        kind if kind == cache_clients().0[0] => Some(Touched::CacheClient(id.into())),
        _ => None,
    }
}

/// Only a key with a long name in it needs the heap.
pub(super) type KeyBytes = smallvec::SmallVec<[u8; 64]>;

/// The key of a record of type `V`, or the start of such keys.
pub(crate) struct Key<V>(KeyBytes, PhantomData<V>);

/// The keys from `start` up to, and without, `end`.
pub(crate) struct KeyRange<V> {
    pub(super) start: Key<V>,
    pub(super) end: Key<V>,
}

impl<V> Key<V> {
    fn new(kind: u8) -> Self {
        Self::from_bytes(&[kind])
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        Self(KeyBytes::from_slice(bytes), PhantomData)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// A key that starts with this one, and so is of the same type.
    pub(crate) fn recognise(&self, bytes: &[u8]) -> Option<Self> {
        bytes.starts_with(&self.0).then(|| Self::from_bytes(bytes))
    }

    fn and(self, number: u64) -> Self {
        self.and_bytes(&number.to_be_bytes())
    }

    fn and_bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// The number at this place, counting from zero after the kind.
    pub(crate) fn number(&self, place: usize) -> u64 {
        self.0[1..].as_chunks().0.get(place).copied().map_or(0, u64::from_be_bytes)
    }

    /// All keys that start with this one.
    pub(crate) fn all(self) -> KeyRange<V> {
        let last = self.0.iter().rposition(|&byte| byte < u8::MAX).expect("no kind is 0xff");
        let mut end = KeyBytes::from_slice(&self.0[..=last]);
        end[last] += 1;
        KeyRange { start: self, end: Self(end, PhantomData) }
    }

    /// The keys that start with this one, and whose next number is at least `start`.
    pub(crate) fn from(self, start: u64) -> KeyRange<V> {
        let all = self.all();
        KeyRange { start: all.start.and(start), end: all.end }
    }

    /// The keys that start with this one, and whose next number is in `range`.
    pub(crate) fn within(self, range: std::ops::Range<u64>) -> KeyRange<V> {
        KeyRange {
            start: Self::from_bytes(&self.0).and(range.start),
            end: self.and(range.end.max(range.start)),
        }
    }
}

/// Declares a kind of record: a function for the start of its keys, and one for a whole key.
macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:literal: $all:ident($($scope:ident: $scope_type:ty)?), $one:ident($last:ident: $last_type:ty) -> $value:ty;)*) => {$(
        $(#[$doc])*
        pub(crate) fn $all($($scope: $scope_type)?) -> Key<$value> {
            Key::new($kind)$(.and($scope.value))?
        }

        pub(crate) fn $one($($scope: $scope_type,)? $last: $last_type) -> Key<$value> {
            $all($($scope)?).and(Number::get($last))
        }
    )*};
}

trait Number {
    fn get(self) -> u64;
}

impl Number for u64 {
    fn get(self) -> u64 {
        self
    }
}

macro_rules! numbers {
    ($($id:ty),*) => {$(
        impl Number for $id {
            fn get(self) -> u64 {
                self.value
            }
        }
    )*};
}

numbers!(
    BlobId,
    DriveId,
    FilesetId,
    CacheClientId,
    InodeId,
    SegmentId,
    SessionId,
    TargetId,
    TenantId,
    WriterId
);

kinds! {
    0x02: sessions(), session(id: SessionId) -> Session;
    /// The replies that a session may still ask for again.
    0x03: replies(session: SessionId), reply(sequence: u64) -> Response;

    0x11: targets(), target(id: TargetId) -> Target;
    0x12: drives(), drive(id: DriveId) -> Drive;

    /// The shard map: the filesets that are not tenants' roots.
    0x17: routes(), route(id: FilesetId) -> flashweave_proto::Fileset;
    0x19: all_fileset_counts(), fileset_counts(tenant: TenantId) -> flashweave_proto::FilesetCounts;

    0x15: tenants(), tenant(id: TenantId) -> Tenant;
    0x50: revoked_keys(), revoked_key(id: u64) -> Done;
    /// Files that have no name yet.
    0x23: unnamed_files(session: SessionId), unnamed_file(inode: InodeId) -> Done;
    /// Inodes that are gone or have been cut short, and whose extents beyond their ends are not yet gone.
    0x24: doomed_files(), doomed_file(inode: InodeId) -> Done;
    0x25: blobs(), blob(id: BlobId) -> Blob;
    0x26: blobs_in(segment: SegmentId), blob_in(offset: u64) -> BlobId;
    0x27: segments(), segment(id: SegmentId) -> Segment;
    0x28: segments_on(drive: DriveId), segment_on(segment: SegmentId) -> SegmentId;
    0x29: writers(), writer(id: WriterId) -> Writer;
    0x2a: segments_held(writer: WriterId), segment_held(segment: SegmentId) -> SegmentId;
    0x2b: admissions(target: TargetId), admission(writer: WriterId) -> Admission;
    /// The log index at which a target's allow-list last changed.
    0x2c: allow_list_versions(), allow_list_version(target: TargetId) -> Counter;
    0x2d: spaces(), space(drive: DriveId) -> DriveSpace;
    0x2e: garbage_on(drive: DriveId), garbage(first_unit: u64) -> Garbage;
    /// Free addresses. Runs that touch are always joined.
    0x2f: free_runs(drive: DriveId), free_run(first_unit: u64) -> Strip;

    /// Files that have lost their last name, and that somebody may have open.
    0x33: orphans(), orphan(inode: InodeId) -> Orphan;
    0x34: cache_clients(), cache_client(id: CacheClientId) -> CacheClient;
    0x35: locks(), locks_on(inode: InodeId) -> Locks;
    0x36: files_locked(cache_client: CacheClientId), file_locked(inode: InodeId) -> Done;

    0x37: all_flaws(), flaws(segment: SegmentId) -> Flaws;
    /// Segments with fewer copies than they should have.
    0x38: short_segments(), short_segment(id: SegmentId) -> SegmentId;
    0x3b: accounts(), account(tenant: TenantId) -> Account;
    0x3f: delegations(), delegation(directory: InodeId) -> Delegation;
    0x58: reserves(), reserve(delegate: SessionId) -> Reserve;
    /// The sum of a tenant's reserves, unless that is nothing.
    0x59: all_reserved(), reserved(tenant: TenantId) -> Amount;
    0x3c: filesets(), fileset(id: FilesetId) -> FilesetAccount;
    0x40: histories(), history(fileset: FilesetId) -> History;
    0x41: snapshots(fileset: FilesetId), snapshot(epoch: u64) -> Snapshot;
    /// Files that have lost writes, and each again under every directory above it.
    0x43: torn_files(), torn_file(inode: InodeId) -> Torn;
    0x44: torn_files_below(directory: InodeId), torn_file_below(inode: InodeId) -> Done;
    /// Segments that have come from another shard or another segment, and that the scrub may have passed.
    0x45: unscrubbed_segments(), unscrubbed(id: SegmentId) -> SegmentId;
    /// The allocation units of a tenant's garbage, and of the unused ends of its open segments.
    0x71: all_unsettled_units(), unsettled_units(tenant: TenantId) -> Counter;
}

/// What identifiers are counted out for.
#[derive(Clone, Copy)]
pub(crate) enum Sequence {
    Session = 1,
    Target = 2,
    Drive = 3,
    Inode = 4,
    Blob = 5,
    Segment = 6,
    Writer = 7,
    CacheClient = 8,
}

impl Sequence {
    /// The sequences whose numbers clients and targets remember, and that may use all 64 bits.
    pub(crate) const UNBOUNDED: [Self; 5] =
        [Self::Session, Self::Blob, Self::Segment, Self::Writer, Self::CacheClient];
}

pub(crate) fn counter(sequence: Sequence) -> Key<Counter> {
    Key::new(0x01).and(sequence as u64)
}

/// The group's members. The record is absent while they are still the founders.
pub(crate) fn members() -> Key<Members> {
    Key::new(0x04)
}

/// The group's feature level. Absent until it is first raised.
pub(crate) fn level() -> Key<Counter> {
    Key::new(0x05)
}

pub(crate) fn settings() -> Key<Settings> {
    Key::new(0x14)
}

pub(crate) fn tenancy() -> Key<Tenancy> {
    Key::new(0x16)
}

pub(crate) fn scrub() -> Key<Scrub> {
    Key::new(0x39)
}

/// Present while data is being moved to even the drives out.
pub(crate) fn rebalancing() -> Key<Done> {
    Key::new(0x3a)
}

pub(crate) fn last_step() -> Key<LastStep> {
    Key::new(0x3d)
}

/// How far the versions of files and of allow-lists are ahead of the log's index.
pub(crate) fn version_lead() -> Key<Counter> {
    Key::new(0x3e)
}

/// The allocation units of the default tenant's strips and garbage. Absent below level 6.
pub(crate) fn default_units() -> Key<Counter> {
    Key::new(0x70)
}

pub(crate) fn all_admissions() -> Key<Admission> {
    Key::new(admissions(TargetId::default()).0[0])
}

pub(crate) fn all_torn_files_below() -> Key<Done> {
    Key::new(torn_files_below(InodeId::default()).0[0])
}

pub(crate) fn cluster() -> Key<Cluster> {
    Key::new(0x10)
}

/// A tenant's fileset by its path, or the start of the keys of those whose paths start so.
pub(crate) fn route_at(tenant: TenantId, path: &[u8]) -> Key<FilesetId> {
    Key::new(0x18).and(tenant.value).and_bytes(path)
}

pub(crate) fn block_namespaces() -> Key<BlockNamespace> {
    Key::new(0x13)
}

pub(crate) fn block_namespace(name: &str) -> Key<BlockNamespace> {
    block_namespaces().and_bytes(name.as_bytes())
}

pub(crate) fn inodes() -> Key<Inode> {
    Key::new(INODE)
}

pub(crate) fn inode_count() -> Key<Counter> {
    Key::new(0x31)
}

pub(crate) fn all_xattrs() -> Key<Xattrs> {
    Key::new(XATTRS)
}

pub(crate) fn xattrs(inode: InodeId) -> Key<Xattrs> {
    all_xattrs().and(inode.value).and(EPOCH)
}

pub(crate) fn inode(id: InodeId) -> Key<Inode> {
    inodes().and(id.value).and(EPOCH)
}

pub(crate) fn all_entries() -> Key<DirectoryEntry> {
    Key::new(ENTRY)
}

pub(crate) fn entries(directory: InodeId) -> Key<DirectoryEntry> {
    all_entries().and(directory.value)
}

/// The key of a name in a directory. No name holds a zero byte, so a zero ends the name without
/// upsetting the order.
pub(crate) fn entry(directory: InodeId, name: &[u8]) -> Key<DirectoryEntry> {
    entries(directory).and_bytes(name).and_bytes(&[0]).and(EPOCH)
}

pub(crate) fn entries_after(directory: InodeId, name: &[u8]) -> KeyRange<DirectoryEntry> {
    KeyRange {
        start: entries(directory).and_bytes(name).and_bytes(&[1]),
        end: entries(directory).all().end,
    }
}

impl Key<DirectoryEntry> {
    pub(crate) fn name(&self) -> &[u8] {
        &self.0[9..self.0.len() - 9]
    }
}

pub(crate) fn all_extents() -> Key<Extent> {
    Key::new(EXTENT)
}

/// The extents of this file from this offset on, and those of all later files.
pub(crate) fn extents_from(inode: InodeId, offset: u64) -> KeyRange<Extent> {
    KeyRange { start: extents(inode).and(offset), end: all_extents().all().end }
}

pub(crate) fn extents(inode: InodeId) -> Key<Extent> {
    all_extents().and(inode.value)
}

pub(crate) fn extent(inode: InodeId, offset: u64) -> Key<Extent> {
    extents(inode).and(offset).and(EPOCH)
}

impl Key<Extent> {
    pub(crate) fn offset(&self) -> u64 {
        self.number(1)
    }
}

/// The inode that a record belongs to, if it is of a kind that snapshots have.
pub(super) fn versioned(key: &[u8]) -> Option<InodeId> {
    let id = u64::from_be_bytes(*key[1..].first_chunk()?);
    matches!(key[0], INODE | ENTRY | EXTENT | XATTRS).then(|| id.into())
}

/// The fileset that pays for a record, if one does. A root's own inode is free.
pub(super) fn payer(key: &[u8]) -> Option<FilesetId> {
    let number = || key[1..].first_chunk().copied().map(u64::from_be_bytes);
    match key[0] {
        KEPT => number().map(FilesetId::from),
        kind if kind == torn_files().0[0] || kind == torn_files_below(InodeId::ROOT).0[0] => {
            number().map(|id| InodeId::from(id).fileset())
        }
        kind => versioned(key).filter(|id| kind != INODE || !id.is_root()).map(InodeId::fileset),
    }
}

/// A versioned key without its epoch. No stem is the start of another.
pub(super) fn stem(key: &[u8]) -> &[u8] {
    &key[..key.len() - EPOCH_BYTES]
}

pub(crate) fn all_kept() -> Key<Kept> {
    Key::new(KEPT)
}

/// A fileset's earlier versions, in the order of their stems and then of their epochs.
pub(crate) fn kept(fileset: FilesetId) -> Key<Kept> {
    all_kept().and(fileset.value)
}

/// The earlier versions of one record.
pub(super) fn versions(fileset: FilesetId, key: &[u8]) -> Key<Kept> {
    kept(fileset).and_bytes(stem(key))
}

pub(super) fn version(fileset: FilesetId, key: &[u8], epoch: u32) -> Key<Kept> {
    versions(fileset, key).and(epoch.into())
}

/// The earlier versions of a range of records.
pub(super) fn versions_in<V>(fileset: FilesetId, range: &KeyRange<V>) -> KeyRange<Kept> {
    let [start, end] = [&range.start, &range.end].map(|it| kept(fileset).and_bytes(&it.0));
    KeyRange { start, end }
}

/// A fileset's earlier versions, from a stem on.
pub(crate) fn kept_from(fileset: FilesetId, stem: &[u8]) -> KeyRange<Kept> {
    KeyRange { start: kept(fileset).and_bytes(stem), end: kept(fileset).all().end }
}

impl Key<Kept> {
    pub(crate) fn stem(&self) -> &[u8] {
        stem(&self.0[9..])
    }

    pub(crate) fn epoch(&self) -> u32 {
        self.0.last_chunk().copied().map_or(0, u32::from_be_bytes)
    }

    pub(crate) fn inode(&self) -> InodeId {
        versioned(self.stem()).unwrap_or_default()
    }

    /// The key of the record as it is now, if that starts with `kind`.
    pub(crate) fn live<V>(&self, kind: &Key<V>) -> Option<Key<V>> {
        kind.recognise(self.stem()).map(|stem| stem.and(EPOCH))
    }

    pub(super) fn live_unchecked<V>(&self) -> Key<V> {
        Key::from_bytes(self.stem()).and(EPOCH)
    }
}

/// A second index of a drive's free runs, shortest first.
pub(crate) fn free_runs_by_length(drive: DriveId) -> Key<Strip> {
    Key::new(0x30).and(drive.value)
}

pub(crate) fn free_run_by_length(run: &Strip) -> Key<Strip> {
    free_runs_by_length(run.drive).and(run.units).and(run.first_unit)
}

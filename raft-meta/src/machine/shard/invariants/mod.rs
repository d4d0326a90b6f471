//! What must hold of a shard after every entry. The check reads all inodes into memory, so no node
//! runs it: `fsck` does, on a copy.

use std::collections::{BTreeMap, BTreeSet};

use flashweave_proto::{
    Account, BlobId, FileKind, FilesetId, GroupId, Inode, InodeId, SegmentId, Strip, TenantId,
    Transit,
};

use super::{accounts, presence};
use crate::store::{Record, Records, keys};
use crate::{Error, View};

macro_rules! ensure {
    ($holds:expr, $($message:tt)*) => {
        if !$holds {
            return Err(Error::Damaged(format!($($message)*)));
        }
    };
}

mod snapshots;

impl View {
    /// Checks that the records agree with each other, and that no allocation unit is lost or used
    /// twice.
    pub fn check_invariants(&self) -> Result<(), Error> {
        // Of a fileset that is moving, only a part of the records may be here.
        if presence::in_transit(self)?.is_none_or(|(_, transit)| transit == Transit::Frozen) {
            self.check_tree()?;
            self.check_attachments()?;
            self.check_snapshots()?;
            self.check_blobs(self.count_references()?)?;
        }
        self.check_accounts()?;
        self.check_space()?;
        self.check_totals()
    }

    /// Checks that a shard has just the filesets that the shard map gives it, but for one that is changing.
    pub fn check_filesets(&self, shard: GroupId, registry: &Self) -> Result<(), Error> {
        let cluster = registry.cluster_map()?.unwrap_or_default().cluster;
        let changing = cluster.pending_work().map(|it| it.fileset.root.fileset());
        let routes = registry.routes(None, usize::MAX)?;
        let given = cluster
            .nested()
            .chain(&routes)
            .filter(|it| it.shard == shard)
            .map(|it| it.root.fileset());
        let present = self.filesets()?.into_iter().map(|it| it.fileset);
        let is_settled = |it: &FilesetId| Some(*it) != changing;
        ensure!(
            given.filter(is_settled).eq(present.filter(is_settled)),
            "shard {} and the registry disagree on its filesets",
            shard.number()
        );
        Ok(())
    }

    /// Checks a shard against a state of the registry that is no older.
    pub fn check_against(&self, registry: &Self) -> Result<(), Error> {
        let map = registry.cluster_map()?.unwrap_or_default();
        for space in self.values(keys::spaces().all())? {
            let drive = map.drive(space.drive).filter(|drive| drive.target == space.target);
            ensure!(drive.is_some(), "the registry does not know drive {}", space.drive);
        }
        for drive in map.drives.iter().filter(|drive| !drive.is_removed()) {
            let granted: u64 = drive.grants.iter().map(|grant| grant.units).sum();
            ensure!(
                granted <= drive.file_units() || map.cluster.pending_work().is_some(),
                "more of {} is granted than it has",
                map.drive_name(drive.id)
            );
        }
        for segment in self.segments_after(SegmentId::default())? {
            let segment = segment?;
            for column in segment.columns().filter(|column| column.units() > 0) {
                let targets =
                    column.copies.iter().filter_map(|it| map.target(map.drive(it.drive)?.target));
                let domains = BTreeSet::from_iter(targets.map(|it| &it.info.failure_domain));
                ensure!(
                    domains.len() == column.copies.len(),
                    "two copies of segment {} share a failure domain",
                    segment.id
                );
            }
        }
        Ok(())
    }

    fn check_tree(&self) -> Result<(), Error> {
        let mut unreached: BTreeMap<_, _> =
            self.values(keys::inodes().all())?.into_iter().map(|inode| (inode.id, inode)).collect();
        ensure!(self.inode_count()? == unreached.len() as u64, "the count of inodes is wrong");
        let mut directories: Vec<_> =
            unreached.extract_if(.., |id, _| id.is_root()).map(|(_, root)| root).collect();
        while let Some(directory) = directories.pop() {
            let (before, mut junctions) = (directories.len(), 0);
            for entry in self.values(keys::entries(directory.id).all())? {
                if entry.inode.is_snapshot_dir() {
                    let snapshot_dir = unreached.remove(&entry.inode).and_then(|it| it.parent);
                    ensure!(
                        snapshot_dir == Some(directory.id),
                        "directory {} has a stray snapshot directory",
                        directory.id
                    );
                    continue;
                }
                if entry.inode.is_root() {
                    junctions += 1;
                    continue;
                }
                ensure!(
                    entry.inode.fileset() == directory.id.fileset(),
                    "directory {} has another fileset's file",
                    directory.id
                );
                let child = unreached.get_mut(&entry.inode).filter(|child| child.links > 0);
                ensure!(child.is_some(), "inode {} is missing, or has too many names", entry.inode);
                if let Some(file) =
                    child.filter(|it| it.kind() != FileKind::Directory && it.links > 1)
                {
                    file.links -= 1;
                    continue;
                }
                let child = unreached.remove(&entry.inode);
                directories.extend(child.filter(|child| child.kind() == FileKind::Directory));
            }
            let children = &directories[before..];
            ensure!(
                children.iter().all(|child| child.parent == Some(directory.id)),
                "a child of {} names another parent",
                directory.id
            );
            ensure!(
                directory.links as usize == 2 + children.len() + junctions
                    && directory.pins()
                        == junctions as u32 + children.iter().map(Inode::pins).sum::<u32>(),
                "directory {} has a wrong count of links or filesets",
                directory.id
            );
        }
        for (id, inode) in unreached {
            let session = inode.unnamed_in.unwrap_or_default();
            let is_unnamed = self.has_session(session, None)?
                && self.get(&keys::unnamed_file(session, id))?.is_some();
            ensure!(
                inode.links == 0 && is_unnamed != self.get(&keys::orphan(id))?.is_some(),
                "inode {id} has too few names"
            );
        }
        Ok(())
    }

    fn check_accounts(&self) -> Result<(), Error> {
        let mut units = BTreeMap::<_, u64>::new();
        let mut add = |strip: &Strip| {
            strip.tenant.into_iter().for_each(|it| *units.entry(it).or_default() += strip.units)
        };
        for segment in self.segments_after(SegmentId::default())? {
            let segment = segment?;
            ensure!(
                segment.strips().all(|it| it.tenant() == segment.tenant()),
                "segment {} has two tenants",
                segment.id
            );
            segment.strips().for_each(&mut add);
        }
        for space in self.values(keys::spaces().all())? {
            self.values(keys::garbage_on(space.drive).all())?
                .iter()
                .for_each(|garbage| add(&garbage.strip));
        }
        for record in self.iter(keys::accounts().all())? {
            let Record { key, value: account } = record?;
            let tenant = TenantId::from(key.number(0));
            let mut counted = Account {
                units: units.remove(&tenant).unwrap_or(0),
                quota: account.quota,
                record_bytes: account.record_bytes,
                ..accounts::count(self, FilesetId::from(tenant))?
            };
            for nested in self.filesets()?.iter().filter(|it| it.tenant == tenant) {
                let Account { files, bytes, .. } = accounts::count(self, nested.fileset)?;
                ensure!(
                    (files, bytes) == (nested.files, nested.bytes),
                    "the account of fileset {} is wrong",
                    nested.fileset
                );
                (counted.files, counted.bytes) = (counted.files + files, counted.bytes + bytes);
            }
            ensure!(account == counted, "the account of tenant {tenant} is wrong");
        }
        ensure!(units.is_empty(), "a tenant that is gone has strips");
        Ok(())
    }

    /// Checks the records that belong to inodes and cache clients: orphans, torn files, attributes
    /// and locks.
    fn check_attachments(&self) -> Result<(), Error> {
        for id in self.orphans(usize::MAX, |_| true)? {
            ensure!(self.require(&keys::inode(id))?.links == 0, "orphan {id} has a name");
        }
        for record in self.iter(keys::torn_files().all())? {
            let file = self.require(&keys::inode(record?.key.number(0).into()))?;
            ensure!(file.links > 0, "inode {} is torn, and has no name", file.id);
        }
        for record in self.iter(keys::all_torn_files_below().all())? {
            self.require(&keys::torn_file(record?.key.number(1).into()))?;
        }
        for record in self.iter(keys::all_xattrs().all())? {
            let inode = self.require(&keys::inode(record?.key.number(0).into()))?;
            ensure!(inode.xattr_version.is_some(), "inode {} denies its attributes", inode.id);
        }
        for inode in self.values(keys::inodes().all())? {
            let extents = self.values(keys::extents(inode.id).all())?;
            let bytes = extents.iter().map(|extent| u64::from(extent.length)).sum::<u64>();
            ensure!(inode.extent_bytes.unwrap_or(bytes) == bytes, "inode {} miscounts", inode.id);
        }
        for record in self.iter(keys::locks().all())? {
            let Record { key, value } = record?;
            for lock in value.locks {
                self.require(&keys::cache_client(lock.cache_client))?;
                self.require(&keys::file_locked(lock.cache_client, key.number(0).into()))?;
            }
        }
        Ok(())
    }

    fn count_references(&self) -> Result<BTreeMap<BlobId, u32>, Error> {
        let (mut references, mut last_end) = (BTreeMap::new(), (0, 0));
        for record in self.iter(keys::all_extents().all())? {
            let Record { key, value: extent } = record?;
            let (id, end) = (InodeId::from(key.number(0)), key.offset() + u64::from(extent.length));
            ensure!(
                extent.length > 0 && last_end <= (id.value, key.offset()),
                "extents of inode {id} overlap"
            );
            last_end = (id.value, end);
            match self.get(&keys::inode(id))? {
                Some(inode) => {
                    let is_garbage = self.is_doomed(id)?;
                    ensure!(
                        end <= inode.size || is_garbage,
                        "inode {id} has an extent beyond its size"
                    )
                }
                None => ensure!(self.is_doomed(id)?, "the extents of inode {id} are lost"),
            }
            let blob = self.require(&keys::blob(extent.blob))?;
            ensure!(
                extent.blob_offset + extent.length <= blob.place.length,
                "inode {id} has an extent beyond its blob"
            );
            let segment = self.require(&keys::segment(blob.place.segment))?;
            ensure!(
                segment.owner() == id.fileset()
                    && segment.tenant() == self.tenant_of(id.fileset())?,
                "inode {id} has an extent in another fileset's segment"
            );
            *references.entry(extent.blob).or_default() += 1;
        }
        Ok(references)
    }

    fn check_blobs(&self, references: BTreeMap<BlobId, u32>) -> Result<(), Error> {
        let mut live = BTreeMap::<SegmentId, (u64, u64)>::new();
        for record in self.iter(keys::blobs().all())? {
            let Record { key, value: blob } = record?;
            let (id, place) = (BlobId::from(key.number(0)), blob.place);
            ensure!(
                references.get(&id).copied().unwrap_or(0) == blob.references
                    && blob.references + blob.kept() > 0,
                "blob {id} has a wrong count of references"
            );
            ensure!(
                self.get(&keys::blob_in(place.segment, place.offset))? == Some(id),
                "blob {id} is not indexed"
            );
            ensure!(
                place.end() <= self.require(&keys::segment(place.segment))?.committed_bytes,
                "blob {id} is not committed"
            );
            let (blobs, bytes) = live.entry(place.segment).or_default();
            (*blobs, *bytes) = (*blobs + 1, *bytes + place.end() - place.offset);
        }
        for segment in self.values(keys::segments().all())? {
            let (id, counted) = (segment.id, live.remove(&segment.id).unwrap_or_default());
            ensure!(
                counted == (segment.live_blobs, segment.live_bytes),
                "segment {id} has wrong totals"
            );
            ensure!(
                self.get(&keys::short_segment(id))?.is_some() == segment.wanted_copies.is_some(),
                "segment {id} is wrongly listed as short of copies, or not"
            );
            for strip in segment.strips().filter(|strip| strip.units > 0) {
                self.require(&keys::space(strip.drive))?;
            }
            match segment.writer {
                Some(writer) => ensure!(
                    self.has_writer(writer, None)?
                        && self.get(&keys::segment_held(writer, id))?.is_some(),
                    "segment {id} has lost its writer"
                ),
                None => ensure!(segment.live_blobs > 0, "segment {id} is sealed and empty"),
            }
        }
        for id in self.all_flaws()?.into_keys().chain(self.short_segments()?) {
            self.require(&keys::segment(id))?;
        }
        Ok(())
    }

    fn check_space(&self) -> Result<(), Error> {
        let segments = self.values(keys::segments().all())?;
        let total = |strips: &[Strip]| strips.iter().map(|strip| strip.units).sum::<u64>();
        for space in self.values(keys::spaces().all())? {
            let drive = space.drive;
            let is_here = |strip: &&Strip| strip.drive == drive && strip.units > 0;
            let on_drive =
                segments.iter().filter(|segment| segment.strips().any(|strip| is_here(&strip)));
            ensure!(
                on_drive.map(|segment| segment.id).eq(self.values(keys::segments_on(drive).all())?),
                "the index of drive {drive} is wrong"
            );
            let live: Vec<_> = segments
                .iter()
                .flat_map(|segment| segment.strips())
                .filter(is_here)
                .copied()
                .collect();
            let garbage: Vec<_> = self
                .values(keys::garbage_on(drive).all())?
                .iter()
                .map(|garbage| garbage.strip)
                .collect();
            ensure!(
                total(&garbage) == space.garbage && total(&live) + space.garbage == space.used,
                "the accounts of drive {drive} are wrong"
            );
            ensure!(
                space.used <= space.quota + space.reserve(),
                "drive {drive} is used beyond its grant and its reserve"
            );
            let mut all = [live, garbage, self.values(keys::free_runs(drive).all())?].concat();
            all.sort_by_key(|strip| strip.first_unit);
            let end = all.iter().try_fold(0, |end, strip| {
                (strip.first_unit >= end).then_some(strip.first_unit + strip.units)
            });
            ensure!(
                end.is_some()
                    && total(&all) == space.addresses.saturating_add_signed(space.adopted()),
                "an address of drive {drive} is lost or used twice"
            );
        }
        Ok(())
    }
}

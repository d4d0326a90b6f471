//! What clients read: inodes, extents and listings, a bounded page at a time.

use std::collections::BTreeSet;

use flashweave_proto::limits::FIRST_EXTENTS;
use flashweave_proto::{
    Code, Describe, FileKind, FileMap, Inode, InodeId, List, ListedEntry, Listing, Location,
    Lookup, MappedExtent, SegmentId,
};

use prost::Message;

use super::{delegation, extents, past, path};
use crate::error::refuse;
use crate::store::{Records, keys};
use crate::{Error, Fault, View};

const MAP_PAGE_EXTENTS: usize = 512;

const LISTING_PAGE_ENTRIES: usize = 1024;
/// A page of a listing with maps ends early at this size.
const LISTING_PAGE_BYTES: usize = 1 << 20;

impl View {
    /// Whether the shard has been given its first records.
    pub fn is_initialized(&self) -> Result<bool, Error> {
        Ok(self.get(&keys::counter(keys::Sequence::Inode))?.is_some())
    }

    /// An inode, and a page of its extents if that is asked for.
    pub fn lookup(&self, lookup: &Lookup) -> Result<FileMap, Fault> {
        let inode = path::find(self, &lookup.at, lookup.follow)?;
        delegation::check_attributes(self, &inode)?;
        Ok(match lookup.map_from {
            Some(start) => self.map(inode, start, MAP_PAGE_EXTENTS)?,
            None => FileMap { inode, ..FileMap::default() },
        })
    }

    /// An inode, or what a name in it stands for, with its first extents.
    pub fn describe(&self, describe: &Describe) -> Result<FileMap, Fault> {
        let path = describe.name.clone().unwrap_or_default();
        if path.contains(&b'/') || matches!(describe.name.as_deref(), Some(b"" | b"." | b"..")) {
            return refuse(Code::Invalid, "that is not a name in a directory");
        }
        let inode = path::find(self, &Location { base: describe.inode, path }, false)?;
        delegation::check_attributes(self, &inode)?;
        Ok(self.map(inode, 0, FIRST_EXTENTS)?)
    }

    /// An inode with its first extents, unless it is gone.
    pub fn described(&self, id: InodeId) -> Result<Option<FileMap>, Error> {
        self.get(&keys::inode(id))?.map(|inode| self.map(inode, 0, FIRST_EXTENTS)).transpose()
    }

    /// The inode that a name in a directory stands for.
    pub fn entry(&self, directory: InodeId, name: &[u8]) -> Result<Option<InodeId>, Error> {
        Ok(self.get(&keys::entry(directory, name))?.map(|entry| entry.inode))
    }

    fn map(&self, inode: Inode, start: u64, limit: usize) -> Result<FileMap, Error> {
        self.map_after(inode, start, limit, &mut BTreeSet::new())
    }

    /// A file's map, without the segments that are already in `sent`. It adds the others to `sent`.
    fn map_after(
        &self,
        inode: Inode,
        start: u64,
        limit: usize,
        sent: &mut BTreeSet<SegmentId>,
    ) -> Result<FileMap, Error> {
        let (found, end) = match inode.extent_bytes {
            Some(0) => (Vec::new(), inode.size),
            _ => extents::page(self, inode.id, start..inode.size, limit)?,
        };
        let end = if end < inode.size { end } else { u64::MAX };
        let mut map = FileMap { inode, start, end, ..FileMap::default() };
        for record in found {
            let place = self.require(&keys::blob(record.value.blob))?.place;
            if sent.insert(place.segment) {
                map.segments.push(self.require(&keys::segment(place.segment))?);
            }
            map.extents.push(MappedExtent {
                offset: record.key.offset(),
                extent: record.value,
                place,
            });
        }
        map.segments.sort_unstable_by_key(|segment| segment.id);
        Ok(map)
    }

    /// A page of a directory's names, with their inodes.
    pub fn list(&self, list: &List) -> Result<Listing, Fault> {
        let directory = path::find(self, &list.at, true)?;
        if directory.kind() != FileKind::Directory {
            return Err(Code::NotDirectory.into());
        }
        delegation::check_open(self, directory.id)?;
        let page = |entries: Vec<ListedEntry>, more: bool| {
            let last = entries.last().filter(|_| more).map(|it| &it.name[..]);
            let filesets_left_out = past::filesets_left_out(self, directory.id, &list.after, last)?;
            Ok(Listing { entries, more, filesets_left_out })
        };
        let (mut entries, mut bytes, mut sent) = (Vec::new(), 0, BTreeSet::new());
        for child in past::children(self, directory.id, &list.after)? {
            let (name, id) = child?;
            if id.is_snapshot_dir() && !list.with_snapshot_dir() {
                continue;
            }
            if entries.len() == LISTING_PAGE_ENTRIES
                || list.with_maps() && bytes > LISTING_PAGE_BYTES
            {
                return page(entries, true);
            }
            let inode = if id.is_root() { Inode::junction(id) } else { past::require(self, id)? };
            let entry = if list.with_maps() {
                if !list.segments_once() {
                    sent.clear();
                }
                let FileMap { inode, end, extents, segments, .. } =
                    self.map_after(inode, 0, FIRST_EXTENTS, &mut sent)?;
                ListedEntry { name, inode, map_end: Some(end), extents, segments }
            } else {
                ListedEntry { name, inode, ..ListedEntry::default() }
            };
            bytes += entry.encoded_len();
            entries.push(entry);
        }
        page(entries, false)
    }
}

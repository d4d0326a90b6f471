//! What clients read: inodes, extents and listings, a bounded page at a time.

use std::collections::BTreeMap;

use flashweave_proto::{
    Code, FileKind, FileMap, InodeId, List, ListedEntry, Listing, Lookup, MappedExtent,
};

use super::{extents, path};
use crate::store::{Records, keys};
use crate::{Error, Fault, View};

const MAP_PAGE_EXTENTS: usize = 512;
const LISTING_PAGE_ENTRIES: usize = 1024;

impl View {
    /// Whether the shard has its root directory.
    pub fn has_root(&self) -> Result<bool, Error> {
        Ok(self.get(&keys::inode(InodeId::ROOT))?.is_some())
    }

    /// An inode, and a page of its extents if that is asked for.
    pub fn lookup(&self, lookup: &Lookup) -> Result<FileMap, Fault> {
        let mut map =
            FileMap { inode: path::find(self, &lookup.at, lookup.follow)?, ..FileMap::default() };
        let Some(start) = lookup.map_from else { return Ok(map) };
        let mut found =
            extents::touching(self, map.inode.id, start..u64::MAX, MAP_PAGE_EXTENTS + 1)?;
        (map.start, map.end) =
            (start, found.get(MAP_PAGE_EXTENTS).map_or(u64::MAX, |next| next.key.offset()));
        found.truncate(MAP_PAGE_EXTENTS);
        let mut segments = BTreeMap::new();
        for record in found {
            let place = self.require(&keys::blob(record.value.blob))?.place;
            if !segments.contains_key(&place.segment) {
                segments.extend([(place.segment, self.require(&keys::segment(place.segment))?)]);
            }
            map.extents.push(MappedExtent {
                offset: record.key.offset(),
                extent: record.value,
                place,
            });
        }
        map.segments = segments.into_values().collect();
        Ok(map)
    }

    /// A page of a directory's names, with their inodes.
    pub fn list(&self, list: &List) -> Result<Listing, Fault> {
        let directory = path::find(self, &list.at, true)?;
        if directory.kind() != FileKind::Directory {
            return Err(Code::NotDirectory.into());
        }
        let found =
            self.scan(keys::entries_after(directory.id, &list.after), LISTING_PAGE_ENTRIES + 1)?;
        let entries = found.iter().take(LISTING_PAGE_ENTRIES).map(|record| {
            Ok(ListedEntry {
                name: record.key.name().to_vec(),
                inode: self.require(&keys::inode(record.value.inode))?,
            })
        });
        Ok(Listing {
            entries: entries.collect::<Result<_, Error>>()?,
            more: found.len() > LISTING_PAGE_ENTRIES,
        })
    }
}

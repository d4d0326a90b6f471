//! Inodes, names and extents, as they stand at the last invalidation, under the overlay of the mount's own
//! changes. The cache does no I/O.
//!
//! When it is full it drops an eighth, by chance. An epoch goes through a data set once in shuffled
//! order, so dropping the least recently used would drop just what is needed next.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Unbounded};
use std::rc::Rc;

use flashweave_proto::invalidation::News;
use flashweave_proto::{
    FileKind, FileMap, Inode, InodeId, Invalidation, ListedEntry, Listing, Xattrs,
};
use itertools::Itertools;
use prost::Message;

use super::overlay::Overlay;

/// What the tables and the allocator add to an inode or a name.
const RECORD_BYTES: usize = 96;
const DIRECTORY_BYTES: usize = 1024;
/// How much larger a page of extents is in memory than on the wire.
const PAGE_GROWTH: usize = 4;

pub(crate) struct Cache {
    inodes: HashMap<InodeId, CachedInode>,
    directories: HashMap<InodeId, Directory>,
    /// An upper bound on the memory in use. It is counted afresh before anything is dropped.
    bytes: usize,
    limit_bytes: usize,
    salt: u64,
    overlay: Overlay,
}

struct CachedInode {
    /// A `FileMap`, which takes a fifth of the room when encoded.
    encoded: Box<[u8]>,
    kind: FileKind,
    is_named: bool,
    extras: Option<Box<Extras>>,
}

/// What is cached of only some inodes. Each part says which version it is of, so it needs no lease.
#[derive(Default)]
struct Extras {
    pages: Vec<Rc<FileMap>>,
    xattrs: Option<(u64, Rc<Xattrs>)>,
}

#[derive(Default)]
struct Directory {
    /// `None` for a name that is missing.
    names: BTreeMap<Box<[u8]>, Option<InodeId>>,
    /// Stretches in which every name is known, by the name that each comes after. No two touch.
    listed: BTreeMap<Vec<u8>, Through>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Through {
    Name(Vec<u8>),
    End,
}

impl Through {
    fn reaches(&self, name: &[u8]) -> bool {
        !matches!(self, Self::Name(last) if **last < *name)
    }
}

impl Directory {
    fn is_listed(&self, name: &[u8]) -> bool {
        let mut before = self.listed.range::<[u8], _>((Unbounded, Excluded(name)));
        before.next_back().is_some_and(|(_, through)| through.reaches(name))
    }

    fn mark_listed(&mut self, mut after: Vec<u8>, mut through: Through) {
        let (start, end) = (after.clone(), through.clone());
        let touches = |other: &Vec<u8>, to: &mut Through| to.reaches(&start) && end.reaches(other);
        for (other, to) in self.listed.extract_if(.., touches) {
            (after, through) = (after.min(other), through.max(to));
        }
        self.listed.insert(after, through);
    }

    fn bytes(&self) -> usize {
        DIRECTORY_BYTES + self.names.keys().map(|name| RECORD_BYTES + name.len()).sum::<usize>()
    }
}

impl CachedInode {
    fn bytes(&self) -> usize {
        let extras = self.extras.iter().map(|extras| {
            let pages: usize = extras.pages.iter().map(|page| page.encoded_len()).sum();
            let xattrs = extras.xattrs.as_ref().map_or(0, |(_, xattrs)| xattrs.encoded_len());
            RECORD_BYTES + PAGE_GROWTH * pages + 2 * xattrs
        });
        RECORD_BYTES + self.encoded.len() + extras.sum::<usize>()
    }
}

impl Cache {
    pub(crate) fn new(limit_bytes: usize, salt: u64) -> Self {
        let (inodes, directories, overlay) = Default::default();
        Self { inodes, directories, bytes: 0, limit_bytes, salt, overlay }
    }

    pub(crate) fn overlay(&self) -> &Overlay {
        &self.overlay
    }

    pub(super) fn overlay_mut(&mut self) -> &mut Overlay {
        &mut self.overlay
    }

    /// About how much memory the cache takes.
    pub(crate) fn used_bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn contains(&self, id: InodeId) -> bool {
        self.inodes.contains_key(&id)
    }

    /// Whether an inode is known to have a name.
    pub(crate) fn is_named(&self, id: InodeId) -> bool {
        self.inodes.get(&id).is_some_and(|inode| inode.is_named)
    }

    /// An inode, with its first extents.
    pub(crate) fn get(&self, id: InodeId) -> Option<FileMap> {
        let mut map = match self.inodes.get(&id) {
            Some(cached) => FileMap::decode(&*cached.encoded).ok()?,
            None => FileMap {
                inode: self.overlay.created(id)?.clone(),
                end: u64::MAX,
                ..FileMap::default()
            },
        };
        self.overlay.apply(&mut map.inode);
        Some(map)
    }

    /// An inode that a name leads to. A fileset's root is leased apart from its name, so the result may have
    /// no more than its number.
    pub(crate) fn child(&self, id: InodeId) -> Option<FileMap> {
        self.get(id).or_else(|| {
            id.is_root().then(|| FileMap { inode: Inode::junction(id), ..FileMap::default() })
        })
    }

    /// What a name stands for, if that is known.
    pub(crate) fn name(&self, directory: InodeId, name: &[u8]) -> Option<Option<InodeId>> {
        self.overlay.name(directory, name).or_else(|| self.committed_name(directory, name))
    }

    fn committed_name(&self, directory: InodeId, name: &[u8]) -> Option<Option<InodeId>> {
        let directory = self.directories.get(&directory)?;
        directory.names.get(name).copied().or_else(|| directory.is_listed(name).then_some(None))
    }

    /// Up to `limit` entries after a name, if any are known; or none, if the directory ends there.
    pub(crate) fn list(
        &self,
        directory: InodeId,
        after: &[u8],
        limit: usize,
    ) -> Option<Vec<(Vec<u8>, Inode)>> {
        self.list_with(directory, after, limit, |id| Some(self.child(id)?.inode))
    }

    /// An inode's kind, which takes far less to find than the inode.
    pub(crate) fn kind(&self, id: InodeId) -> Option<FileKind> {
        self.inodes.get(&id).map(|it| it.kind).or_else(|| Some(self.child(id)?.inode.kind()))
    }

    /// As [`Cache::list`], with what `find` knows of each inode.
    pub(crate) fn list_with<T>(
        &self,
        directory: InodeId,
        after: &[u8],
        limit: usize,
        find: impl Fn(InodeId) -> Option<T>,
    ) -> Option<Vec<(Vec<u8>, T)>> {
        let known = self.directories.get(&directory);
        let through = match self.overlay.created(directory) {
            Some(_) => &Through::End,
            None => known?.listed.range(..=after.to_vec()).next_back()?.1,
        };
        let committed = known.map(|it| it.names.range::<[u8], _>((Excluded(after), Unbounded)));
        let committed = committed.into_iter().flatten().map(|(name, id)| (&**name, *id));
        let mut present = self
            .overlay
            .names_after(directory, after)
            .merge_join_by(committed, |shown, committed| shown.0.cmp(committed.0))
            .map(|either| either.into_left())
            .take_while(|(name, _)| through.reaches(name))
            .filter_map(|(name, id)| Some((name, id.filter(|it| !it.is_snapshot_dir())?)))
            .peekable();
        if present.peek().is_none() {
            return (*through == Through::End).then(Vec::new);
        }
        let entries = present.take(limit).map_while(|(name, id)| Some((name.to_vec(), find(id)?)));
        Some(entries.collect::<Vec<_>>()).filter(|entries| !entries.is_empty())
    }

    /// Pages of extents that the file had when it was last closed.
    pub(crate) fn pages(&self, id: InodeId) -> &[Rc<FileMap>] {
        self.extras(id).map_or(&[], |extras| &extras.pages)
    }

    pub(crate) fn xattrs(&self, id: InodeId, version: u64) -> Option<Rc<Xattrs>> {
        self.extras(id)?.xattrs.clone().filter(|(of, _)| *of == version).map(|(_, xattrs)| xattrs)
    }

    fn extras(&self, id: InodeId) -> Option<&Extras> {
        self.inodes.get(&id)?.extras.as_deref()
    }

    pub(crate) fn put(&mut self, map: &FileMap) {
        let encoded = map.encode_to_vec().into_boxed_slice();
        let old = self.inodes.remove(&map.inode.id);
        self.bytes += encoded.len() + RECORD_BYTES;
        self.bytes -= old.as_ref().map_or(0, |old| old.encoded.len() + RECORD_BYTES);
        let (is_named, extras) = (map.inode.links > 0, old.and_then(|old| old.extras));
        self.inodes.insert(
            map.inode.id,
            CachedInode { encoded, kind: map.inode.kind(), is_named, extras },
        );
    }

    pub(crate) fn put_name(&mut self, directory: InodeId, name: &[u8], id: Option<InodeId>) {
        let known = self.directory(directory);
        if id.is_none() && known.is_listed(name) {
            known.names.remove(name);
        } else if known.names.insert(name.into(), id).is_none() {
            self.bytes += RECORD_BYTES + name.len();
        }
    }

    pub(crate) fn put_listing(&mut self, directory: InodeId, after: &[u8], listing: Listing) {
        let last = listing.entries.last().filter(|_| listing.more);
        let through = last.map_or(Through::End, |last| Through::Name(last.name.clone()));
        self.directory(directory).mark_listed(after.to_vec(), through);
        for ListedEntry { name, inode, map_end, extents, segments } in listing.entries {
            self.put_name(directory, &name, Some(inode.id));
            if !inode.id.is_root() {
                self.put(&FileMap {
                    inode,
                    start: 0,
                    end: map_end.unwrap_or(0),
                    extents,
                    segments,
                });
            }
        }
    }

    pub(crate) fn put_pages(&mut self, id: InodeId, pages: Vec<Rc<FileMap>>) {
        self.edit_extras(id, |extras| extras.pages = pages);
    }

    pub(crate) fn put_xattrs(&mut self, id: InodeId, version: u64, xattrs: Rc<Xattrs>) {
        self.edit_extras(id, |extras| extras.xattrs = Some((version, xattrs)));
    }

    fn edit_extras(&mut self, id: InodeId, edit: impl FnOnce(&mut Extras)) {
        if let Some(inode) = self.inodes.get_mut(&id) {
            self.bytes -= inode.bytes();
            edit(inode.extras.get_or_insert_default());
            self.bytes += inode.bytes();
        }
        self.make_room();
    }

    fn directory(&mut self, id: InodeId) -> &mut Directory {
        self.directories.entry(id).or_insert_with(|| {
            self.bytes += DIRECTORY_BYTES;
            Directory::default()
        })
    }

    /// An invalidation tells how things stand, not how they changed, so a run of them can be applied again.
    pub(crate) fn apply(&mut self, invalidation: &Invalidation) {
        match &invalidation.news {
            Some(News::Created(map)) => {
                self.put(map);
                if map.inode.kind() == FileKind::Directory {
                    self.directory(map.inode.id).mark_listed(Vec::new(), Through::End);
                }
            }
            Some(News::Changed(map)) if invalidation.own || self.contains(map.inode.id) => {
                self.put(map)
            }
            Some(News::Name(it))
                if invalidation.own || self.committed_name(it.directory, &it.name).is_some() =>
            {
                self.put_name(it.directory, &it.name, it.inode)
            }
            Some(News::Changed(_) | News::Name(_) | News::Entrusted(_) | News::Reclaimed(_)) => {}
            Some(News::Destroyed(id) | News::Recalled(id)) => self.forget(*id),
            // A later release's invalidation may concern anything.
            Some(News::AllRecalled(_)) | None => self.clear(),
        }
    }

    pub(crate) fn forget(&mut self, id: InodeId) {
        self.bytes -= self.inodes.remove(&id).map_or(0, |inode| inode.bytes());
        self.directories.remove(&id);
    }

    pub(crate) fn clear(&mut self) {
        *self = Self {
            overlay: std::mem::take(&mut self.overlay),
            ..Self::new(self.limit_bytes, self.salt)
        };
    }

    /// Drops entries if the cache is over its limit. Call it before a put, so that what is put stays.
    pub(crate) fn make_room(&mut self) {
        if self.bytes <= self.limit_bytes {
            return;
        }
        self.recount();
        while self.bytes > self.limit_bytes / 16 * 15 {
            self.salt = mix(self.salt.wrapping_add(1));
            let stays = |id: &InodeId| !mix(id.value ^ self.salt).is_multiple_of(8);
            self.inodes.retain(|id, _| stays(id));
            self.directories.retain(|id, directory| {
                let mut is_whole = true;
                directory.names.retain(|_, child| {
                    is_whole &= child.as_ref().is_none_or(stays);
                    child.as_ref().is_some_and(stays)
                });
                if !is_whole {
                    directory.listed.clear();
                }
                !directory.names.is_empty() || stays(id)
            });
            self.recount();
        }
    }

    fn recount(&mut self) {
        self.bytes = self.inodes.values().map(CachedInode::bytes).sum::<usize>()
            + self.directories.values().map(Directory::bytes).sum::<usize>();
    }
}

/// Spreads neighbouring numbers over all bits.
fn mix(number: u64) -> u64 {
    let product = u128::from(number) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ (product >> 24) as u64
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use flashweave_proto::invalidation::News;
    use flashweave_proto::{Inode, InodeId, Invalidation, ListedEntry, Listing, NameInvalidation};

    use super::Cache;

    #[test]
    fn it_stays_within_its_limit_and_knows_only_what_is_true() {
        let (mut random, directory) = (fastrand::Rng::with_seed(1), InodeId::ROOT);
        let (mut cache, mut truth) = (Cache::new(12_000, 7), BTreeMap::<Vec<u8>, InodeId>::new());
        let (mut hits, mut pages) = (0, 0);
        for step in 1..30_000 {
            let name = Vec::from_iter(Some(random.u8(0..120)).filter(|&byte| byte > 0));
            let later = |truth: &BTreeMap<Vec<u8>, InodeId>, count| {
                let later = truth.clone().into_iter().filter(|(other, _)| *other > name);
                later.take(count).collect::<Vec<_>>()
            };
            cache.make_room();
            assert!(cache.bytes <= 12_000);
            match random.u8(0..4) {
                0 if !name.is_empty() => {
                    let inode = random.bool().then_some(step.into());
                    truth.remove(&name);
                    truth.extend(inode.map(|id| (name.clone(), id)));
                    let news = Some(News::Name(NameInvalidation { directory, name, inode }));
                    cache.apply(&Invalidation { own: random.bool(), news });
                }
                1 => {
                    let entries = later(&truth, 8).into_iter().map(|(name, id)| {
                        let inode = Inode { id, ..Inode::default() };
                        ListedEntry { name, inode, ..ListedEntry::default() }
                    });
                    let more = later(&truth, 9).len() > 8;
                    cache.put_listing(
                        directory,
                        &name,
                        Listing { entries: entries.collect(), more, ..Listing::default() },
                    );
                    assert!(cache.list(directory, &name, 5).is_some());
                }
                _ => {
                    if let Some(known) = cache.name(directory, &name) {
                        assert_eq!(known.as_ref(), truth.get(&name));
                        hits += 1;
                    }
                    if let Some(page) = cache.list(directory, &name, 5) {
                        let page: Vec<_> =
                            page.into_iter().map(|(name, it)| (name, it.id)).collect();
                        assert_eq!(page, later(&truth, page.len().max(1)));
                        pages += 1;
                    }
                }
            }
        }
        assert!(hits > 1000 && pages > 1000);
    }
}

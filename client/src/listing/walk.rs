//! Walking a tree a few directories at a time, and noting the names that its paths depend on.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use flashweave_proto::limits::MAX_SYMLINK_HOPS;
use flashweave_proto::{
    Code, Failure, FeedPosition, FileKind, FileMap, FilesetId, GetChanges, GroupId, Inode, InodeId,
    List, ListedEntry, Location, Lookup, Segment, SegmentId,
};
use futures_util::future::try_join_all;

use crate::concurrent::together;
use crate::meta::MetaClient;
use crate::{Error, Result};

/// Directories that are listed at once. A page of each is in memory, which is up to about 1 MiB.
const DEPTH: usize = 8;

pub(crate) struct Walk {
    root: PathBuf,
    pub(super) feeds: Feeds,
    /// The directories found so far. Each comes after its parent.
    pub(super) directories: Vec<Directory>,
    /// The directories still to be read, each with the last name that has been seen in it.
    unfinished: Vec<(usize, Vec<u8>)>,
    /// The directories and symlinks on the way to the root and to symlinks' targets, by their names.
    pub(super) waypoints: RefCell<BTreeMap<Name, Inode>>,
    /// The directories that lack a name which a symlink needs.
    pub(super) dead_ends: RefCell<BTreeSet<InodeId>>,
}

/// A directory, and a name in it.
pub(super) type Name = (InodeId, Vec<u8>);

pub(super) struct Directory {
    /// From the listing's root.
    pub(super) path: PathBuf,
    pub(super) inode: InodeId,
    pub(super) parent: Option<usize>,
    /// `None` for a directory that is reached through waypoints.
    pub(super) name: Option<Name>,
}

/// Some of a directory's files. In it, a symlink stands for what it leads to.
pub(crate) struct Page {
    pub(super) directory: usize,
    /// Each with the symlink that it was reached through.
    pub(super) files: Vec<(ListedEntry, Option<Inode>)>,
    pub(super) segments: BTreeMap<SegmentId, Segment>,
}

/// Where the shards' change feeds stood before the walk.
pub(super) struct Feeds {
    pub(super) cluster: u64,
    shards: BTreeMap<FilesetId, GroupId>,
    positions: Vec<FeedPosition>,
}

impl Feeds {
    async fn ask(meta: &MetaClient) -> std::result::Result<Self, Failure> {
        let map = meta.maps().fresh().await?;
        let asks = map.cluster.shard_ids().map(async |shard| {
            match meta.call(shard, GetChanges { root: InodeId::ROOT, after: None }).await {
                // That leader is yet to be upgraded.
                Err(failure) if failure.code() == Code::Incompatible => Ok(None),
                changes => changes.map(|it| Some(it.position)),
            }
        });
        let positions = try_join_all(asks).await?.into_iter().flatten().collect();
        let shards = map.cluster.nested().map(|it| (it.root.fileset(), it.shard)).collect();
        Ok(Self { cluster: map.cluster.id, shards, positions })
    }

    pub(super) fn of(&self, fileset: FilesetId) -> Option<FeedPosition> {
        let shard = self.shards.get(&fileset).copied().unwrap_or(GroupId::ROOT_SHARD);
        self.positions.iter().find(|it| it.shard == shard).copied()
    }
}

impl Walk {
    pub(crate) async fn start(meta: &MetaClient, root: &Path) -> Result<Self> {
        let at_root = |failure| Error::from(failure).at(root);
        let mut walk = Self {
            root: root.to_owned(),
            feeds: Feeds::ask(meta).await.map_err(at_root)?,
            directories: Vec::new(),
            unfinished: vec![(0, Vec::new())],
            waypoints: RefCell::default(),
            dead_ends: RefCell::default(),
        };
        let Location { base, path } = Location::from_root(root.as_os_str().as_bytes());
        let inode = walk.resolve(meta, base, &path).await.map_err(at_root)?.inode.id;
        walk.directories.push(Directory { path: PathBuf::new(), inode, parent: None, name: None });
        Ok(walk)
    }

    /// The next pages. There are none at the end.
    pub(crate) async fn step(&mut self, meta: &MetaClient) -> Result<Vec<Page>> {
        let wave = self.unfinished.split_off(self.unfinished.len().saturating_sub(DEPTH));
        let fetches = wave.iter().map(async |(at, after)| {
            let (directory, page) = (&self.directories[*at], self.fetch(meta, *at, after).await);
            page.map_err(|failure| Error::from(failure).at(&self.root.join(&directory.path)))
        });
        let mut pages = Vec::new();
        for (mut page, more) in try_join_all(fetches).await? {
            let (at, last) = (page.directory, page.files.last().filter(|_| more));
            self.unfinished.extend(last.map(|(entry, _)| (at, entry.name.clone())));
            let below = page.files.extract_if(.., |it| it.0.inode.kind() == FileKind::Directory);
            below.for_each(|(entry, link)| self.enter(at, entry, link));
            pages.push(page);
        }
        // The map may have lacked the filesets. A feed knows of one that has come to its shard since.
        if self.unfinished.is_empty() {
            for (fileset, shard) in meta.maps().known_shards() {
                self.feeds.shards.entry(fileset).or_insert(shard);
            }
        }
        Ok(pages)
    }

    /// Adds a directory, unless the walk has gone through that to get here.
    fn enter(&mut self, parent: usize, entry: ListedEntry, link: Option<Inode>) {
        let (all, inode) = (&mut self.directories, entry.inode.id);
        if std::iter::successors(Some(parent), |&at| all[at].parent)
            .any(|at| all[at].inode == inode)
        {
            return;
        }
        let path = all[parent].path.join(OsStr::from_bytes(&entry.name));
        let mut name = Some((all[parent].inode, entry.name));
        self.waypoints.get_mut().extend(link.and_then(|link| Some((name.take()?, link))));
        self.unfinished.push((all.len(), Vec::new()));
        all.push(Directory { path, inode, parent: Some(parent), name });
    }

    /// A page that still has its directories, and whether more follow.
    async fn fetch(
        &self,
        meta: &MetaClient,
        at: usize,
        after: &[u8],
    ) -> std::result::Result<(Page, bool), Failure> {
        let (base, after) = (self.directories[at].inode, after.to_vec());
        let (with_maps, segments_once) = (Some(true), Some(true));
        let list =
            List { at: base.into(), after, with_maps, with_snapshot_dir: None, segments_once };
        let listed = match meta.query(list).await {
            // It was removed after its parent was listed.
            Err(failure) if failure.code() == Code::NotFound && at > 0 => Default::default(),
            listed => listed?,
        };
        if let Some(name) = listed.filesets_left_out.first() {
            let why = format!(
                "{:?} in it is a fileset, and a snapshot has none of the filesets below its own; list a snapshot of that one",
                OsStr::from_bytes(name)
            );
            return Err(Failure::new(Code::Invalid, why));
        }
        let mut files = Vec::from_iter(listed.entries.into_iter().map(|entry| (entry, None)));
        let links = files.iter_mut().filter(|it| it.0.inode.kind() == FileKind::Symlink);
        let followed = links.map(async |(entry, link)| {
            match self.resolve(meta, base, &entry.inode.inline).await {
                Ok(map) => {
                    *link = Some(std::mem::replace(&mut entry.inode, map.inode));
                    (entry.extents, entry.segments) = (map.extents, map.segments);
                    Ok(())
                }
                Err(failure) if leads_nowhere(&failure) => Ok(()),
                Err(failure) => Err(failure),
            }
        });
        together(followed).await.into_iter().try_for_each(|outcome| outcome)?;
        let segments = files.iter_mut().flat_map(|it| it.0.segments.drain(..));
        let segments = segments.map(|it| (it.id, it)).collect();
        Ok((Page { directory: at, files, segments }, listed.more))
    }

    /// Follows a path a name at a time, so as to learn its waypoints. Each of those is asked for once.
    async fn resolve(
        &self,
        meta: &MetaClient,
        mut base: InodeId,
        path: &[u8],
    ) -> std::result::Result<FileMap, Failure> {
        let (mut names, mut hops) = (Vec::new(), 0);
        push_path(&mut names, &mut base, path);
        loop {
            if base == InodeId::ROOT {
                base = InodeId::root_of(meta.tenant());
            }
            let name = (base, names.pop().unwrap_or_default());
            let known = self.waypoints.borrow().get(&name).cloned();
            let found = match known {
                Some(inode) => FileMap { inode, ..FileMap::default() },
                None => {
                    let at = Location { base, path: name.1.clone() };
                    let found = meta.query(Lookup { at, follow: false, map_from: Some(0) }).await;
                    found.inspect_err(|_| _ = self.dead_ends.borrow_mut().insert(base))?
                }
            };
            if matches!(found.inode.kind(), FileKind::Directory | FileKind::Symlink) {
                self.waypoints.borrow_mut().entry(name).or_insert_with(|| found.inode.clone());
            }
            if found.inode.kind() == FileKind::Symlink {
                hops += 1;
                if hops > MAX_SYMLINK_HOPS {
                    return Err(Failure::new(
                        Code::SymlinkLoop,
                        "Too many levels of symbolic links",
                    ));
                }
                push_path(&mut names, &mut base, &found.inode.inline);
            } else if names.is_empty() {
                return Ok(found);
            } else {
                base = found.inode.id;
            }
        }
    }
}

/// Puts a path's names in front of those that are left, the first on top.
fn push_path(names: &mut Vec<Vec<u8>>, base: &mut InodeId, path: &[u8]) {
    if path.starts_with(b"/") {
        *base = InodeId::ROOT;
    }
    names.extend(path.ends_with(b"/").then(|| b".".to_vec()));
    names.extend(path.rsplit(|&byte| byte == b'/').filter(|it| !it.is_empty()).map(Vec::from));
}

/// Whether a lookup has failed because of what is in the tree, and not because of an outage.
pub(super) fn leads_nowhere(failure: &Failure) -> bool {
    matches!(
        failure.code(),
        Code::NotFound | Code::NotDirectory | Code::SymlinkLoop | Code::NameTooLong
    )
}

//! What the steps in the mount's log will do to names and attributes. It lies over the cache, which has only
//! what is committed, so neither an invalidation nor an eviction can undo a step that has been shown.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};

use flashweave_proto::{Inode, InodeId};

/// Each part carries the number of the step that it comes from, and goes when that step is settled.
#[derive(Default)]
pub(crate) struct Overlay {
    directories: HashMap<InodeId, Names>,
    inodes: HashMap<InodeId, Shown>,
    /// What each step has touched: an inode, or a name in it.
    journal: VecDeque<(u64, InodeId, Option<Name>)>,
}

type Name = Box<[u8]>;
type Names = BTreeMap<Name, (u64, Option<InodeId>)>;

#[derive(Default)]
struct Shown {
    created: Option<(u64, Inode)>,
    edits: VecDeque<(u64, Edit)>,
}

/// The attributes that a step sets.
#[derive(Clone, Copy, Default)]
pub(super) struct Edit {
    pub(super) changed_ns: i64,
    pub(super) modified_ns: Option<i64>,
    pub(super) accessed_ns: Option<i64>,
    pub(super) mode: Option<u32>,
    pub(super) uid: Option<u32>,
    pub(super) gid: Option<u32>,
    pub(super) links: Option<u32>,
    pub(super) parent: Option<InodeId>,
}

impl Edit {
    fn apply(&self, inode: &mut Inode) {
        inode.changed_ns = inode.changed_ns.max(self.changed_ns);
        inode.modified_ns = self.modified_ns.unwrap_or(inode.modified_ns);
        inode.accessed_ns = self.accessed_ns.or(inode.accessed_ns);
        inode.mode = self.mode.unwrap_or(inode.mode);
        (inode.uid, inode.gid) = (self.uid.unwrap_or(inode.uid), self.gid.unwrap_or(inode.gid));
        inode.links = self.links.unwrap_or(inode.links);
        inode.parent = self.parent.or(inode.parent);
    }

    fn fields(&self) -> [bool; 7] {
        let [mode, uid, gid, links] =
            [self.mode, self.uid, self.gid, self.links].map(|it| it.is_some());
        let [modified, accessed] = [self.modified_ns, self.accessed_ns].map(|it| it.is_some());
        [modified, accessed, mode, uid, gid, links, self.parent.is_some()]
    }
}

impl Overlay {
    /// What a name stands for, if a step decides that.
    pub(super) fn name(&self, directory: InodeId, name: &[u8]) -> Option<Option<InodeId>> {
        let found = self.directories.get(&directory).and_then(|names| names.get(name));
        found.map(|&(_, id)| id).or(self.created(directory).map(|_| None))
    }

    /// The names after `after` that steps have given or taken away, in order.
    pub(super) fn names_after(
        &self,
        directory: InodeId,
        after: &[u8],
    ) -> impl Iterator<Item = (&[u8], Option<InodeId>)> {
        let names = self.directories.get(&directory);
        let names = names.map(|it| it.range::<[u8], _>((Excluded(after), Unbounded)));
        names.into_iter().flatten().map(|(name, &(_, id))| (&**name, id))
    }

    /// An inode as it was created, if that is not committed yet.
    pub(super) fn created(&self, id: InodeId) -> Option<&Inode> {
        self.inodes.get(&id)?.created.as_ref().map(|(_, inode)| inode)
    }

    /// Whether a step creates or changes an inode.
    pub(crate) fn touches(&self, id: InodeId) -> bool {
        self.inodes.contains_key(&id)
    }

    pub(super) fn apply(&self, inode: &mut Inode) {
        let edits = self.inodes.get(&inode.id).into_iter().flat_map(|it| &it.edits);
        edits.for_each(|(_, edit)| edit.apply(inode));
    }

    pub(super) fn put_name(
        &mut self,
        step: u64,
        directory: InodeId,
        name: &[u8],
        id: Option<InodeId>,
    ) {
        self.directories.entry(directory).or_default().insert(name.into(), (step, id));
        self.journal.push_back((step, directory, Some(name.into())));
    }

    pub(super) fn create(&mut self, step: u64, inode: Inode) {
        self.journal.push_back((step, inode.id, None));
        let shown = self.inodes.entry(inode.id).or_default();
        shown.created = Some((step, inode));
    }

    pub(super) fn edit(&mut self, step: u64, id: InodeId, edit: Edit) {
        let edits = &mut self.inodes.entry(id).or_default().edits;
        // Each new file edits the same fields of its directory, which so keeps only one edit.
        edits.pop_back_if(|(_, last)| last.fields() == edit.fields());
        edits.push_back((step, edit));
        self.journal.push_back((step, id, None));
    }

    /// Drops what the steps up to this one have shown.
    pub(super) fn settle(&mut self, last: u64) {
        while let Some((_, id, name)) = self.journal.pop_front_if(|it| it.0 <= last) {
            match name {
                Some(name) => self.settle_name(last, id, &name),
                None => self.settle_inode(last, id),
            }
        }
    }

    fn settle_name(&mut self, last: u64, directory: InodeId, name: &[u8]) {
        let Some(names) = self.directories.get_mut(&directory) else { return };
        if names.get(name).is_some_and(|it| it.0 <= last) {
            names.remove(name);
        }
        if names.is_empty() {
            self.directories.remove(&directory);
        }
    }

    fn settle_inode(&mut self, last: u64, id: InodeId) {
        let Some(Shown { created, edits }) = self.inodes.get_mut(&id) else { return };
        created.take_if(|it| it.0 <= last);
        edits.retain(|it| it.0 > last);
        if created.is_none() && edits.is_empty() {
            self.inodes.remove(&id);
        }
    }
}

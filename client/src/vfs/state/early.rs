//! Showing changes before their commit, in directories that are delegated to the mount.
//!
//! Each function here checks a change against the cache, as the shard will check it, puts its effects into
//! the overlay, and appends it to the log. None of them waits. One that is not sure of the outcome does
//! nothing, and its caller then makes the change in the ordinary way, so every error is the shard's own.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use flashweave_proto::file_change::Subject;
use flashweave_proto::limits::MAX_PATH_BYTES;
use flashweave_proto::step::Action;
use flashweave_proto::{
    Amount, Create, Early, Failure, FileChange, FileKind, Inode, InodeId, Location, Remove, Rename,
    SNAPSHOT_DIR_NAME, SetAttributes, Step,
};
use futures_channel::oneshot;

use super::cache::Cache;
use super::delegation::Delegations;
use super::observer::{Announcer, Change};
use super::open::{OpenInode, OpenInodes};
use super::overlay::Edit;
use crate::data::DataPath;
use crate::data::write::{Draft, Fate};
use crate::meta::Result;

/// What a new file takes of a reserve.
pub(crate) const ONE_FILE: Amount = Amount { files: 1, bytes: 0 };

/// A directory, and a name in it.
type Name = (InodeId, Vec<u8>);

/// The changes that a mount shows early, and those of them that were then lost.
pub(crate) struct EarlyChanges {
    data: Rc<DataPath>,
    cache: Rc<RefCell<Cache>>,
    delegations: Rc<Delegations>,
    open: Rc<OpenInodes>,
    announcer: Rc<Announcer>,
    /// The names whose change was shown and could not be made. Each stays until it is changed again.
    lost: RefCell<BTreeMap<Name, Failure>>,
    /// The first loss that no sync of a directory has reported.
    unreported: Cell<Option<Failure>>,
}

/// What a step concerns.
struct Concern {
    inode: InodeId,
    directory: InodeId,
    names: Vec<Name>,
}

impl EarlyChanges {
    pub(super) fn new(
        data: &Rc<DataPath>,
        cache: &Rc<RefCell<Cache>>,
        delegations: &Rc<Delegations>,
        open: &Rc<OpenInodes>,
        announcer: &Rc<Announcer>,
    ) -> Rc<Self> {
        Rc::new(Self {
            data: data.clone(),
            cache: cache.clone(),
            delegations: delegations.clone(),
            open: open.clone(),
            announcer: announcer.clone(),
            lost: RefCell::default(),
            unreported: Cell::new(None),
        })
    }

    /// Creates anything under a name that is free.
    pub(crate) fn create(self: &Rc<Self>, id: InodeId, create: &Create) -> Option<InodeId> {
        let (directory, None) = self.slot(&create.at)? else { return None };
        let is_valid = |it: &Vec<u8>| (1..=MAX_PATH_BYTES).contains(&it.len()) && !it.contains(&0);
        let is_symlink = create.kind() == FileKind::Symlink;
        if create.symlink_target.as_ref().map_or(is_symlink, |it| !is_symlink || !is_valid(it))
            || !self.delegations.take(directory.id, ONE_FILE)
        {
            return None;
        }
        let time_ns = self.time_after([&directory]);
        let inode = new_inode(id, create, &directory, time_ns);
        let early =
            Early { inode: id, accessed_ns: time_ns, modified_ns: time_ns, changed_ns: time_ns };
        let create =
            Create { mode: inode.mode, gid: inode.gid, early: Some(early), ..create.clone() };
        let is_directory = inode.kind() == FileKind::Directory;
        is_directory.then(|| self.delegations.note_made(id));
        self.delegations.note_unseen(id, directory.id);
        self.show_name(&directory, &create.at.path, Some(id), is_directory.into(), time_ns);
        self.cache.borrow_mut().overlay_mut().create(self.data.log().next_number(), inode);
        let concern =
            Concern { inode: id, directory: directory.id, names: vec![name_of(&create.at)] };
        let file = FileChange { subject: Some(Subject::Create(create)), ..FileChange::default() };
        drop(self.append(Action::File(file), time_ns, concern));
        Some(id)
    }

    /// Removes a file's only name, or an empty directory that is delegated too.
    pub(crate) fn remove(self: &Rc<Self>, remove: &Remove) -> Option<()> {
        let (directory, inode) =
            self.slot(&remove.at).and_then(|(above, it)| Some((above, it?)))?;
        let is_fit = match inode.kind() == FileKind::Directory {
            true => remove.directory && self.delegations.holds(inode.id) && self.is_empty(inode.id),
            false => !remove.directory && inode.links == 1,
        };
        if !is_fit || !self.delegations.take(directory.id, Amount::default()) {
            return None;
        }
        let time_ns = self.time_after([&directory, &inode]);
        self.show_name(&directory, &remove.at.path, None, -i32::from(remove.directory), time_ns);
        self.show_unlinked(&inode, time_ns);
        let concern =
            Concern { inode: inode.id, directory: directory.id, names: vec![name_of(&remove.at)] };
        drop(self.append(Action::Remove(remove.clone()), time_ns, concern));
        Some(())
    }

    /// Renames what nobody else has seen, unless that is a directory. The result tells the step's fate.
    pub(crate) fn rename(
        self: &Rc<Self>,
        rename: &Rename,
    ) -> Option<oneshot::Receiver<Result<()>>> {
        let ((from, moved), (to, replaced)) = (self.slot(&rename.from)?, self.slot(&rename.to)?);
        let is_plain = |it: &Inode| it.kind() != FileKind::Directory && it.links == 1;
        let moved =
            moved.filter(|it| is_plain(it) && self.delegations.unseen_in(it.id).is_some())?;
        if rename.exchange()
            || from.id.fileset() != to.id.fileset()
            || replaced
                .as_ref()
                .is_some_and(|it| rename.no_replace || !is_plain(it) || it.id == moved.id)
            || ![from.id, to.id].iter().all(|&it| self.delegations.take(it, Amount::default()))
        {
            return None;
        }
        let time_ns = self.time_after([&from, &to, &moved].into_iter().chain(&replaced));
        self.show_name(&from, &rename.from.path, None, 0, time_ns);
        self.show_name(&to, &rename.to.path, Some(moved.id), 0, time_ns);
        replaced.inspect(|it| self.show_unlinked(it, time_ns));
        self.show(
            moved.id,
            Edit { changed_ns: time_ns, parent: moved.parent.and(Some(to.id)), ..Edit::default() },
        );
        self.delegations.note_unseen(moved.id, to.id);
        let names = vec![name_of(&rename.from), name_of(&rename.to)];
        Some(self.append(
            Action::Rename(rename.clone()),
            time_ns,
            Concern { inode: moved.id, directory: to.id, names },
        ))
    }

    /// Changes the attributes of what nobody else has seen.
    pub(crate) fn set_attributes(self: &Rc<Self>, set: &SetAttributes) -> Option<()> {
        let (id, open) = (set.at.base, self.open.get(set.at.base).map(|it| it.file()));
        let (directory, mut inode) =
            (self.delegations.unseen_in(id)?, self.cache.borrow().get(id)?.inode);
        open.iter().for_each(|file| file.overlay(&mut inode));
        let time_ns = self.time_after([&inode]);
        let edit = Edit {
            changed_ns: time_ns,
            modified_ns: set.modified_now().then_some(time_ns).or(set.modified_ns),
            accessed_ns: set.accessed_now().then_some(time_ns).or(set.accessed_ns),
            mode: set.mode.map(|mode| mode & 0o7777),
            uid: set.uid,
            gid: set.gid,
            ..Edit::default()
        };
        // Open files learn of privileges only from commits, and a commit that is under way would set the
        // time again.
        let is_privileged =
            |mode| Inode { mode, kind: inode.kind, ..Inode::default() }.is_privileged();
        if edit.mode.is_some_and(is_privileged)
            || open.as_ref().is_some_and(|it| edit.modified_ns.is_some() && !it.may_log())
            || !self.delegations.take(directory, Amount::default())
        {
            return None;
        }
        if let Some((file, modified_ns)) = open.zip(edit.modified_ns) {
            file.set_time_of_writes(modified_ns, !self.delegations.writes_behind());
        }
        self.show(id, edit);
        let concern = Concern { inode: id, directory, names: Vec::new() };
        drop(self.append(Action::SetAttributes(set.clone()), time_ns, concern));
        Some(())
    }

    /// Leaves the writes of a file that nobody else has seen to the log. They must have their space.
    pub(crate) fn write_behind(self: &Rc<Self>, open: &Rc<OpenInode>) -> Option<()> {
        let (id, file) = (open.id(), open.file());
        let (directory, bytes) = (self.delegations.unseen_in(id)?, file.loggable_bytes()?);
        if bytes == 0 {
            return Some(());
        }
        self.delegations.take(directory, Amount { files: 0, bytes }).then_some(())?;
        let (own, open) = (self.clone(), open.clone());
        file.log_writes(directory, move |failure| {
            own.note_loss(&Concern { inode: open.id(), directory, names: Vec::new() }, failure)
        });
        Some(())
    }

    pub(crate) fn losses(&self) -> BTreeMap<Name, Failure> {
        self.lost.borrow().clone()
    }

    pub(crate) fn forget_loss(&self, directory: InodeId, name: &[u8]) {
        if !self.lost.borrow().is_empty() {
            self.lost.borrow_mut().remove(&(directory, name.to_vec()));
        }
    }

    /// Commits the log, and fails if any step has been lost since the last call.
    pub(crate) async fn sync(&self) -> Result<()> {
        self.data.log().flush().await;
        self.unreported.take().map_or(Ok(()), Err)
    }

    /// A name's directory and its inode, if the cache has both. Filesets and snapshots are left alone.
    fn slot(&self, at: &Location) -> Option<(Inode, Option<Inode>)> {
        let cache = self.cache.borrow();
        let directory = cache.get(at.base).filter(|_| !at.path.contains(&0))?.inode;
        if at.base.is_root() && at.path == SNAPSHOT_DIR_NAME.as_bytes() {
            return None;
        }
        match cache.name(at.base, &at.path)? {
            Some(id) if id.is_root() || id.is_read_only() => None,
            Some(id) => Some((directory, Some(cache.get(id)?.inode))),
            None => Some((directory, None)),
        }
    }

    fn is_empty(&self, directory: InodeId) -> bool {
        self.cache.borrow().list(directory, &[], 1).is_some_and(|entries| entries.is_empty())
    }

    /// The time for a change to these inodes, whose times of change must only rise.
    fn time_after<'a>(&self, inodes: impl IntoIterator<Item = &'a Inode>) -> i64 {
        let after = inodes.into_iter().map(|it| it.changed_ns.saturating_add(1));
        after.fold(self.data.meta().leader_time_ns(), i64::max)
    }

    fn show(&self, id: InodeId, edit: Edit) {
        self.cache.borrow_mut().overlay_mut().edit(self.data.log().next_number(), id, edit);
    }

    fn show_name(
        &self,
        directory: &Inode,
        name: &[u8],
        id: Option<InodeId>,
        more_links: i32,
        time_ns: i64,
    ) {
        let step = self.data.log().next_number();
        self.cache.borrow_mut().overlay_mut().put_name(step, directory.id, name, id);
        let (links, modified_ns) = (directory.links.checked_add_signed(more_links), Some(time_ns));
        self.show(
            directory.id,
            Edit { changed_ns: time_ns, modified_ns, links, ..Edit::default() },
        );
    }

    fn show_unlinked(&self, inode: &Inode, time_ns: i64) {
        self.show(inode.id, Edit { changed_ns: time_ns, links: Some(0), ..Edit::default() });
        self.open.linger(inode.id, self.data.meta().handle().now());
        self.delegations.note_seen(inode.id);
        self.delegations.note_removed(inode.id);
    }

    fn append(
        self: &Rc<Self>,
        action: Action,
        time_ns: i64,
        concern: Concern,
    ) -> oneshot::Receiver<Result<()>> {
        let (own, number, (tell, told)) =
            (self.clone(), self.data.log().next_number(), oneshot::channel());
        let (fileset, is_creation) =
            (concern.directory.fileset(), matches!(action, Action::File(_)));
        let directory = concern.names.is_empty().then_some(concern.directory);
        let step = Step { action: Some(action), shown_ns: Some(time_ns), directory };
        self.data.meters().count_early_operation();
        self.data.log().append(fileset, step, Draft::default(), move |Fate { outcome, .. }| {
            own.cache.borrow_mut().overlay_mut().settle(number);
            if let Err(failure) = &outcome {
                match own.open.get(concern.inode).filter(|_| is_creation) {
                    Some(open) => drop(open.file().fail(failure.clone())),
                    None => own.open.keep_unreported(concern.inode, failure.clone()),
                }
                own.note_loss(&concern, failure.clone());
            }
            drop(tell.send(outcome.map(drop)));
        });
        told
    }

    /// Reports a step that was shown and not made, and has the caches forget it.
    fn note_loss(&self, Concern { inode, directory, names }: &Concern, failure: Failure) {
        let what = match names.last() {
            Some((_, name)) => format!("{:?}", String::from_utf8_lossy(name)),
            None => format!("inode {inode}"),
        };
        tracing::error!("the change to {what}, in directory {directory}, is lost: {failure}");
        self.lost.borrow_mut().extend(names.iter().map(|it| (it.clone(), failure.clone())));
        self.unreported.set(self.unreported.take().or(Some(failure)));
        for id in names.iter().map(|it| it.0).chain([*inode]) {
            self.cache.borrow_mut().forget(id);
            self.announcer.tell(Change::Recalled(id.value));
        }
        self.delegations.end_all(self.data.meta().shard_of(directory.fileset()), None);
    }
}

fn name_of(at: &Location) -> Name {
    (at.base, at.path.clone())
}

/// The inode that the shard will make of a creation in a directory.
fn new_inode(id: InodeId, create: &Create, directory: &Inode, time_ns: i64) -> Inode {
    let inline = create.symlink_target.clone().unwrap_or_default();
    let mut inode = Inode {
        id,
        kind: create.kind,
        mode: create.mode & 0o7777,
        uid: create.uid,
        gid: create.gid,
        links: 1 + u32::from(create.kind() == FileKind::Directory),
        parent: matches!(create.kind(), FileKind::Directory | FileKind::File)
            .then_some(directory.id),
        layout: directory.layout.clone(),
        device: create.device,
        size: inline.len() as u64,
        inline,
        accessed_ns: Some(time_ns),
        modified_ns: time_ns,
        changed_ns: time_ns,
        extent_bytes: Some(0),
        data_version: Some(0),
        ..Inode::default()
    };
    inode.inherit_group(directory);
    inode
}

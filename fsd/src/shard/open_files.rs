//! The calls that open files or depend on who has them open, and freeing the deleted files that
//! nobody has.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use flashweave_proto::file_change::Subject;
use flashweave_proto::file_outcome::Outcome;
use flashweave_proto::{
    Code, Command, Done, Failure, FileMap, FilesInUse, InodeId, Lookup, Origin, Owner, Reap, Reply,
    TenantId,
};
use flashweave_raft_meta::Group;
use flashweave_reactor::Handle;

use crate::group::handles::GroupHandles;
use crate::group::log::propose;
use crate::shard::cache_clients::table::CacheClients;
use crate::shard::pins::Pins;

const PAUSE: Duration = Duration::from_millis(50);
/// A mount lets go of a file only after `close` has returned. It is given so many pauses for that.
const CLOSING_PAUSES: u32 = 10;
/// The most orphans that one entry destroys.
const REAP_ORPHANS: usize = 256;

/// Who has which file open, by pins and by what cache clients say.
pub(crate) struct OpenFiles {
    handle: Handle,
    shard: Rc<Group>,
    pins: Rc<Pins>,
    cache_clients: Rc<CacheClients>,
}

impl OpenFiles {
    pub(crate) fn new(
        handles: &GroupHandles,
        pins: &Rc<Pins>,
        cache_clients: &Rc<CacheClients>,
    ) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            shard: handles.group.clone(),
            pins: pins.clone(),
            cache_clients: cache_clients.clone(),
        }
    }

    /// Whether any client has said that it has this file open.
    pub(crate) fn is_open(&self, inode: InodeId) -> bool {
        self.pins.is_pinned(inode) || self.cache_clients.is_open(inode)
    }

    /// Looks a path up. A lookup that asks for extents opens the file.
    pub(crate) async fn look_up(&self, lookup: Lookup) -> Result<FileMap, Failure> {
        let map = self.shard.read().await?.lookup(&lookup)?;
        if lookup.map_from.is_some() {
            self.pins.note_open(map.inode.id, self.handle.now());
        }
        Ok(map)
    }

    /// Counts the files that a commit has created without data as opened. `opens` is what
    /// [`opening_changes`] said of the commit.
    pub(crate) fn note_created(&self, opens: &[bool], reply: &Reply) {
        let Reply::Committed(committed) = reply else { return };
        for (file, _) in committed.files.iter().zip(opens).filter(|(_, opens)| **opens) {
            if let Some(Outcome::Inode(inode)) = &file.outcome {
                self.pins.note_open(inode.id, self.handle.now());
            }
        }
    }

    /// Keeps all of a client's pins, and then fails if some are in a fileset that this shard does
    /// not serve.
    pub(crate) fn renew_pins(
        &self,
        owner: Owner,
        pins: flashweave_proto::Pins,
    ) -> Result<Done, Failure> {
        let filesets = pins.read.iter().chain(&pins.written).map(|it| it.fileset());
        let (filesets, view) = (BTreeSet::from_iter(filesets), self.shard.view()?);
        self.pins.renew(owner.tenant, pins, self.handle.now());
        filesets.into_iter().try_for_each(|it| view.check_serves(it))?;
        Ok(Done {})
    }

    /// Refuses to archive a file that a client has open for writing.
    pub(crate) async fn check_no_writer(
        &self,
        origin: Origin,
        inode: InodeId,
    ) -> Result<(), Failure> {
        for _ in 0..CLOSING_PAUSES {
            let is_free = self.pins.are_known(self.handle.now()) && !self.pins.has_writer(inode);
            if is_free || self.shard.view()?.remembered(origin)?.is_some() {
                return Ok(());
            }
            self.handle.sleep(PAUSE).await;
        }
        match self.pins.has_writer(inode) {
            true => Err(Failure::new(Code::Stale, "it is open for writing")),
            false => Err(Code::Throttled.into()),
        }
    }

    /// Some of a tenant's files that are open for writing, or locked.
    pub(crate) async fn files_in_use(&self, tenant: TenantId) -> Result<FilesInUse, Failure> {
        const LIMIT: usize = 1000;
        if !self.pins.are_known(self.handle.now()) {
            self.handle.sleep(CLOSING_PAUSES * PAUSE).await;
            return Err(Code::Throttled.into());
        }
        let view = self.shard.read().await?;
        let is_own = |it: &InodeId| view.tenant_of(it.fileset()).is_ok_and(|it| it == tenant);
        let locked = view.locked_files()?.filter(|it| it.as_ref().map_or(true, is_own));
        let locked = locked.take(LIMIT).collect::<Result<_, _>>()?;
        Ok(FilesInUse { written: self.pins.written_by(tenant, LIMIT), locked })
    }

    /// Destroys the deleted files that no client can have open.
    pub(crate) async fn reap(&self) -> Result<(), Failure> {
        loop {
            let now = self.handle.now();
            self.pins.expire(now);
            // Finding out what the cache clients keep means going through all of them.
            if !self.pins.are_known(now) || self.shard.view()?.orphans(1, |_| true)?.is_empty() {
                return Ok(());
            }
            let orphans = {
                let view = self.shard.view()?;
                let is_kept = self.cache_clients.kept_orphans(&view);
                view.orphans(REAP_ORPHANS, |id| !is_kept(id) && !self.pins.may_be_open(id))?
            };
            let is_all = orphans.len() < REAP_ORPHANS;
            if !orphans.is_empty() {
                propose::<Done>(&self.shard, Reap { orphans }).await?;
            }
            if is_all {
                return Ok(());
            }
        }
    }
}

/// For each file of a commit, whether its client is opening it.
pub(crate) fn opening_changes(command: &Command) -> Vec<bool> {
    let Command::Commit(commit) = command else { return Vec::new() };
    let files = commit.files.iter();
    files.map(|it| it.pieces.is_empty() && matches!(it.subject, Some(Subject::Create(_)))).collect()
}

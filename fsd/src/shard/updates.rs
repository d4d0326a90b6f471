//! The way of a client's change: the checks before it is proposed, and the wait for caches after.

use std::rc::Rc;

use flashweave_proto::file_change::Subject;
use flashweave_proto::{
    Call, Code, Command, Failure, InodeId, Lookup, Origin, Reply, SetLayout, Step,
};
use flashweave_raft_meta::Group;

use crate::caller::Caller;
use crate::failures::{needs_origin, unknown_call};
use crate::group::handles::GroupHandles;
use crate::group::log::change;
use crate::group::metadata_room::{MetadataRoom, disks_are_full};
use crate::process::registry_reader::RegistryReader;
use crate::shard::cache_clients::leases::CacheLeases;
use crate::shard::locks::service::LockService;
use crate::shard::open_files::{OpenFiles, opening_changes};
use crate::shard::space::allocator::Allocator;
use crate::shard::space::freeing::Freeing;
use crate::shard::space::layouts::check_layout;
use crate::targets::admission::Admission;

/// Proposes the changes that clients ask for.
pub(crate) struct Updates {
    registry: Rc<RegistryReader>,
    shard: Rc<Group>,
    room: Rc<MetadataRoom>,
    admission: Rc<Admission>,
    allocator: Rc<Allocator>,
    freeing: Rc<Freeing>,
    open_files: Rc<OpenFiles>,
    locks: Rc<LockService>,
    cache_leases: Rc<CacheLeases>,
}

impl Updates {
    #[expect(clippy::too_many_arguments, reason = "it names each part that it uses")]
    pub(crate) fn new(
        handles: &GroupHandles,
        room: &Rc<MetadataRoom>,
        admission: &Rc<Admission>,
        allocator: &Rc<Allocator>,
        freeing: &Rc<Freeing>,
        open_files: &Rc<OpenFiles>,
        locks: &Rc<LockService>,
        cache_leases: &Rc<CacheLeases>,
    ) -> Self {
        Self {
            registry: handles.registry.clone(),
            shard: handles.group.clone(),
            room: room.clone(),
            admission: admission.clone(),
            allocator: allocator.clone(),
            freeing: freeing.clone(),
            open_files: open_files.clone(),
            locks: locks.clone(),
            cache_leases: cache_leases.clone(),
        }
    }

    pub(crate) async fn apply(
        &self,
        caller: Caller,
        origin: Option<Origin>,
        call: Call,
    ) -> Result<Reply, Failure> {
        let (shard, known_origin) = (&self.shard, || origin.ok_or_else(needs_origin));
        self.check_metadata_room(origin, &call)?;
        let command: Command = match call {
            // No client caches what these calls change, so their replies wait for nobody.
            Call::LeaseSegment(lease) => {
                return Box::pin(self.allocator.lease(known_origin()?, caller.machine, lease))
                    .await
                    .map(Reply::from);
            }
            Call::OpenWriter(command) => {
                self.admission.check_may_open_writer(caller.owner.tenant)?;
                return change(shard, origin, command).await;
            }
            Call::EndWriter(command) => return change(shard, origin, command).await,
            Call::Seal(seal) => return Box::pin(self.admission.seal(known_origin()?, seal)).await,
            Call::OpenCacheClient(command) => return change(shard, origin, command).await,
            Call::EndCacheClient(command) => return change(shard, origin, command).await,
            Call::ReserveInodes(command) => return change(shard, origin, command).await,
            Call::EndDelegation(command) => return change(shard, origin, command).await,
            Call::MarkTorn(command) => return change(shard, origin, command).await,
            Call::SetLock(set) => return self.locks.set(origin, set).await,
            Call::Rewrite(command) => return change(shard, origin, command).await,
            Call::StartScrub(command) => return change(shard, origin, command).await,
            Call::SetRebalancing(command) => return change(shard, origin, command).await,

            Call::SetLayout(set) => self.checked_layout(known_origin()?, set)?.into(),
            Call::Delegate(ask) => {
                let reply = self.cache_leases.delegations().grant(known_origin()?, ask).await?;
                return self.once_caches_know(known_origin()?, reply).await;
            }
            Call::Batch(command) => command.into(),
            Call::Commit(command) => command.into(),
            Call::Truncate(command) => command.into(),
            Call::Allocate(command) => command.into(),
            Call::CloneRange(command) => command.into(),
            Call::Discard(command) => command.into(),
            Call::Link(command) => command.into(),
            Call::Remove(command) => command.into(),
            Call::RemoveUnchanged(command) => {
                self.open_files.check_no_writer(known_origin()?, command.inode).await?;
                command.into()
            }
            Call::Rename(command) => command.into(),
            Call::SetAttributes(command) => command.into(),
            Call::SetXattr(command) => command.into(),
            Call::CreateSnapshot(command) => command.into(),
            Call::DeleteSnapshot(command) => command.into(),
            Call::ScheduleSnapshots(command) => command.into(),
            _ => return Err(unknown_call()),
        };
        self.cache_leases.delegations().make_way(caller.owner.tenant, &command).await?;
        let proposed = self.freeing.await_freeing(caller.owner.tenant, &command).await?;
        let opens = opening_changes(&command);
        let reply = change(shard, origin, command).await?;
        drop(proposed);
        self.open_files.note_created(&opens, &reply);
        self.once_caches_know(known_origin()?, reply).await
    }

    async fn once_caches_know(&self, origin: Origin, reply: Reply) -> Result<Reply, Failure> {
        if !matches!(reply, Reply::Failure(_)) {
            self.cache_leases.outwait_caches(origin).await?;
        }
        Ok(reply)
    }

    /// Refuses a layout that the cluster could never meet.
    fn checked_layout(&self, origin: Origin, set: SetLayout) -> Result<SetLayout, Failure> {
        let view = self.shard.view()?.read_by(origin.session);
        let lookup = Lookup { at: set.at.clone(), follow: true, map_from: None };
        match view.lookup(&lookup).map_err(Failure::from) {
            _ if view.remembered(origin)?.is_some() => {}
            Ok(found) => check_layout(&*self.registry.map()?, &found.inode.layout.changed(&set))?,
            Err(failure) if failure.code() == Code::Delegated => return Err(failure),
            // If the path leads nowhere, the state machine will say so.
            Err(_) => {}
        }
        Ok(set)
    }

    /// Refuses a change that needs room while the metadata's disks are full. Deletions go through.
    fn check_metadata_room(&self, origin: Option<Origin>, call: &Call) -> Result<(), Failure> {
        if self.room.is_enough() {
            return Ok(());
        }
        let (view, is_critical) = (self.shard.view()?, self.room.is_critical());
        let is_refused = match room_needed(call) {
            RoomNeeded::Nothing => false,
            RoomNeeded::Promised => is_critical,
            RoomNeeded::UnderSnapshot(inode) => {
                let mut all = view.histories()?.into_iter();
                is_critical && all.any(|(id, it)| id == inode.fileset() && it.newest.is_some())
            }
            RoomNeeded::Room => true,
        };
        // A repeated call may have taken effect the first time.
        if !is_refused || origin.map(|it| view.remembered(it)).transpose()?.flatten().is_some() {
            return Ok(());
        }
        Err(disks_are_full())
    }
}

/// How much room a call needs.
enum RoomNeeded {
    Nothing,
    /// The client has been told that it will succeed, so it is refused only to save the rest of the
    /// reserve.
    Promised,
    /// It frees or replaces a record of this inode, and so needs room only if a snapshot keeps the
    /// old one.
    UnderSnapshot(InodeId),
    Room,
}

fn room_needed(call: &Call) -> RoomNeeded {
    let is_early = |subject: &Subject| matches!(subject, Subject::Create(it) if it.early.is_some());
    match call {
        Call::Commit(it) if it.files.iter().flat_map(|it| &it.subject).all(is_early) => {
            RoomNeeded::Promised
        }
        Call::Batch(it) if it.file_changes().next().is_some() => RoomNeeded::Promised,
        Call::Batch(it) => it
            .steps
            .iter()
            .find_map(Step::base)
            .map_or(RoomNeeded::Nothing, RoomNeeded::UnderSnapshot),
        Call::LeaseSegment(_) => RoomNeeded::Promised,
        Call::Remove(it) => RoomNeeded::UnderSnapshot(it.at.base),
        Call::RemoveUnchanged(it) => RoomNeeded::UnderSnapshot(it.at.base),
        Call::Rename(it) => RoomNeeded::UnderSnapshot(it.from.base),
        Call::Truncate(it) => RoomNeeded::UnderSnapshot(it.inode),
        Call::SetAttributes(it) => RoomNeeded::UnderSnapshot(it.at.base),
        Call::SetLayout(it) => RoomNeeded::UnderSnapshot(it.at.base),
        Call::SetXattr(it) if it.value.is_none() => RoomNeeded::UnderSnapshot(it.inode),
        Call::Commit(_)
        | Call::SetXattr(_)
        | Call::Link(_)
        | Call::CloneRange(_)
        | Call::Allocate(_)
        | Call::Rewrite(_)
        | Call::CreateSnapshot(_)
        | Call::Delegate(_)
        | Call::ReserveInodes(_) => RoomNeeded::Room,
        _ => RoomNeeded::Nothing,
    }
}

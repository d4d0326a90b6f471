//! A shard: the tree of files, and the segments and space that hold their data.
//!
//! Each module uses only those after it: `steps`, `junctions`, `transfer`, `filesets`, `snapshots`,
//! `losses`, `moving`, `repair`, `rounds`, `ranges`, `batch`, `commit`, `locks`, `attributes`, `tree`,
//! `writers`, `inodes`, `torn`, `path`, `extents`, `segments`, `space`, `accounts`, `delegation`,
//! `reserves`, `past`, `presence`, `totals`.

mod accounts;
mod attributes;
mod batch;
mod commit;
mod delegation;
mod extents;
mod filesets;
mod inodes;
mod invariants;
mod junctions;
mod locks;
mod losses;
mod moving;
mod past;
mod path;
mod presence;
mod query;
mod ranges;
mod repair;
mod reserves;
mod rounds;
mod segments;
mod snapshots;
mod space;
mod steps;
mod torn;
mod totals;
mod transfer;
mod tree;
mod writers;

use flashweave_proto::{Command, Counter, DriveSpace, Reply, SessionId};

pub(super) use self::accounts::book_records;
pub(super) use self::inodes::discard_unnamed_files;
pub use self::moving::Window;
pub use self::space::OpenSpace;
pub(super) use self::totals::start as start_totals;
pub use self::writers::AllowList;
use super::{done, wrong_group};
use crate::store::{Change, Records, keys};
use crate::{Error, Fault};

/// Readies a restored shard, whose records may be older than what the drives hold. All writers are
/// fenced, free addresses are deallocated before they are used, and a scrub finds the files whose
/// data has gone since.
pub(super) fn refound(change: &mut Change<'_>) -> Result<(), Error> {
    for cache_client in change.scan(keys::cache_clients().all(), usize::MAX)? {
        locks::end_cache_client(change, cache_client.key.number(0).into())?;
    }
    for writer in change.scan(keys::writers().all(), usize::MAX)? {
        writers::end(change, writer.key.number(0).into(), false)?;
    }
    for space in change.values(keys::spaces().all())? {
        let serial = change.index.max(space.serial);
        let space = DriveSpace { serial, asking: true, unswept: Some(true), ..space };
        change.put(&keys::space(space.drive), &space)?;
        change.put(&keys::allow_list_version(space.target), &Counter { value: change.index })?;
    }
    rounds::start_scrub(change, true).map(drop)
}

pub(super) fn execute(
    change: &mut Change<'_>,
    session: Option<SessionId>,
    command: Command,
) -> Result<Reply, Fault> {
    presence::check_command(change, &command)?;
    filesets::check_owner(change, &command)?;
    Ok(match command {
        Command::SetFileset(set) => done(filesets::set(change, set)?),
        Command::CloseFileset(close) => done(filesets::close(change, close.tenant)?),
        Command::InitShard(init) => done(tree::initialize(change, init)?),
        Command::FilesetStep(step) => steps::take(change, step)?,
        Command::Commit(commit) => commit::commit(change, commit)?.into(),
        Command::Batch(steps) => batch::apply(change, steps)?.into(),
        Command::Truncate(truncate) => commit::truncate(change, truncate)?.into(),
        Command::Discard(discard) => done(inodes::discard(change, discard.inode)?),
        Command::Allocate(allocate) => {
            accounts::within_records(change, |change| ranges::allocate(change, allocate))?.into()
        }
        Command::CloneRange(clone) => {
            accounts::within_quota(change, |change| ranges::clone(change, clone))?.into()
        }
        Command::MarkTorn(mark) => done(torn::mark(change, mark)?),
        Command::Link(link) => {
            accounts::within_records(change, |change| tree::add_link(change, &link))?.into()
        }
        Command::Remove(remove) => done(tree::remove(change, &remove)?),
        Command::RemoveUnchanged(remove) => done(tree::remove_unchanged(change, remove)?),
        Command::Rename(rename) => done(tree::rename(change, &rename)?),
        Command::SetAttributes(set) => attributes::set(change, &set)?.into(),
        Command::SetLayout(set) => attributes::set_layout(change, &set)?.into(),
        Command::SetXattr(set) if set.value.is_none() => attributes::set_xattr(change, set)?.into(),
        Command::SetXattr(set) => {
            accounts::within_records(change, |change| attributes::set_xattr(change, set))?.into()
        }
        Command::OpenCacheClient(_) => locks::open_cache_client(change, session)?.into(),
        Command::EndCacheClient(end) => done(locks::end_cache_client(change, end.cache_client)?),
        Command::SetLock(set) => done(locks::set(change, set)?),
        Command::ReserveInodes(reserve) => delegation::reserve(change, reserve.beside)?.into(),
        Command::Delegate(ask) => delegation::grant(change, ask)?.into(),
        Command::EndDelegation(end) => done(delegation::end(change, &end)?),
        Command::Reap(reap) => done(inodes::reap(change, &reap)?),
        Command::Sweep(_) => done(extents::sweep(change)?),
        Command::CreateSnapshot(create) => snapshots::create(change, create)?.into(),
        Command::DeleteSnapshot(delete) => done(snapshots::delete(change, &delete)?),
        Command::ScheduleSnapshots(set) => done(snapshots::schedule(change, &set)?),
        Command::Prune(prune) => done(snapshots::prune(change, prune.fileset)?),
        Command::OpenWriter(_) => writers::open(change, session)?.into(),
        Command::EndWriter(end) => done(writers::end(change, end.writer, end.confirmed)?),
        Command::PlaceSegment(place) => writers::lease(change, &place)?.into(),
        Command::Seal(seal) => done(segments::give_back(change, &seal)?),
        Command::SealDrive(seal) => done(writers::end_on_drive(change, seal.drive)?),
        Command::Fenced(fenced) => done(writers::fenced(change, &fenced)?),
        Command::ClaimGarbage(claim) => writers::claim_garbage(change, &claim)?.into(),
        Command::FreeGarbage(free) => done(writers::free_garbage(change, &free.claim)?),
        Command::WantShares(want) => space::want(change, &want.shares)?.into(),
        Command::GrantedShares(granted) => done(space::granted(change, &granted.shares)?),
        Command::MarkDrive(mark) => done(repair::mark_drive(change, &mark)?),
        Command::ForgetDrive(forget) => done(repair::forget_drive(change, &forget)?),
        Command::ClaimStrips(claim) => repair::claim(change, &claim)?.into(),
        Command::SwapStrips(swap) => done(repair::swap(change, &swap)?),
        Command::NoteFlaws(note) => done(repair::note_flaws(change, &note)?),
        Command::MoveBlobs(moves) => done(moving::move_blobs(change, &moves)?),
        Command::SplitSegment(split) => done(moving::split(change, split)?),
        Command::NoteScrubbed(note) => done(change.delete(&keys::unscrubbed(note.segment))?),
        Command::Rewrite(rewrite) => done(moving::rewrite(change, rewrite)?),
        Command::StartScrub(start) => rounds::start_scrub(change, start.requested)?.into(),
        Command::Scrub(scrub) => done(rounds::save_scrub(change, &scrub)?),
        Command::SetRebalancing(set) => done(rounds::set_rebalancing(change, set)?),
        _ => return wrong_group(),
    })
}

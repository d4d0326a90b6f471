//! A shard: the tree of files, and the segments and space that hold their data.
//!
//! Each module uses only those after it: `ranges`, `commit`, `locks`, `attributes`, `tree`, `path`,
//! `inodes`, `extents`, `writers`, `segments`, `space`.

mod attributes;
mod commit;
mod extents;
mod inodes;
mod invariants;
mod locks;
mod path;
mod query;
mod ranges;
mod segments;
mod space;
mod tree;
mod writers;

use flashweave_proto::{Command, Reply, SessionId};

pub(super) use self::inodes::discard_staged_files;
pub use self::space::OpenSpace;
pub use self::writers::AllowList;
use super::{done, wrong_group};
use crate::Fault;
use crate::store::Change;

pub(super) fn execute(
    change: &mut Change<'_>,
    session: Option<SessionId>,
    command: Command,
) -> Result<Reply, Fault> {
    Ok(match command {
        Command::InitShard(init) => done(tree::initialize(change, init.root_layout)?),
        Command::Commit(commit) => commit::commit(change, session, commit)?.into(),
        Command::Truncate(truncate) => commit::truncate(change, truncate)?.into(),
        Command::Discard(discard) => done(inodes::discard(change, discard.inode)?),
        Command::Allocate(allocate) => ranges::allocate(change, allocate)?.into(),
        Command::CloneRange(clone) => ranges::clone(change, clone)?.into(),
        Command::Link(link) => tree::add_link(change, &link)?.into(),
        Command::Remove(remove) => done(tree::remove(change, &remove)?),
        Command::Rename(rename) => done(tree::rename(change, &rename)?),
        Command::SetAttributes(set) => attributes::set(change, &set)?.into(),
        Command::SetLayout(set) => attributes::set_layout(change, &set)?.into(),
        Command::SetXattr(set) => attributes::set_xattr(change, set)?.into(),
        Command::OpenHolder(_) => locks::open_holder(change, session)?.into(),
        Command::EndHolder(end) => done(locks::end_holder(change, end.holder)?),
        Command::SetLock(set) => done(locks::set(change, set)?),
        Command::Reap(reap) => done(inodes::reap(change, &reap)?),
        Command::Sweep(_) => done(extents::sweep(change)?),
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
        _ => return wrong_group(),
    })
}

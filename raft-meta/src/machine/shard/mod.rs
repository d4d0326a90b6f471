//! A shard: the tree of files, and the segments and space that hold their data.
//!
//! Each module uses only those after it: `commit`, `tree`, `path`, `extents`, `writers`, `segments`, `space`.

mod commit;
mod extents;
mod invariants;
mod path;
mod query;
mod segments;
mod space;
mod tree;
mod writers;

use flashweave_proto::{Command, Reply, SessionId};

pub use self::space::OpenSpace;
pub(super) use self::tree::discard_staged_files;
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
        Command::Discard(discard) => done(tree::discard(change, discard.inode)?),
        Command::Remove(remove) => done(tree::remove(change, &remove)?),
        Command::Rename(rename) => done(tree::rename(change, &rename)?),
        Command::SetAttributes(set) => tree::set_attributes(change, &set)?.into(),
        Command::SetLayout(set) => tree::set_layout(change, &set)?.into(),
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

//! The state machines. What an entry does depends on the records and on the entry, and on nothing else.
//!
//! A command that is refused changes nothing, and its refusal is its reply.

mod registry;
mod session;
mod shard;
#[cfg(test)]
mod tests;

use flashweave_proto::limits::{FEATURE_LEVEL, OLDEST_LEVEL, SHARD_ID_BITS};
use flashweave_proto::{Code, Command, Counter, Done, GroupId, LogEntry, Owner, Reply, SessionId};

pub use self::shard::{AllowList, OpenSpace, Window};
use crate::error::refuse;
use crate::store::keys::{self, Sequence};
use crate::store::{Change, Records};
use crate::{Error, Fault};

/// Applies one entry of a group's log.
pub(crate) fn apply(
    change: &mut Change<'_>,
    group: GroupId,
    index: u64,
    entry: LogEntry,
) -> Result<Reply, Error> {
    let what = || format!("log entry {index} has feature level {}", entry.feature_level);
    let command = match (entry.feature_level, entry.command) {
        (..OLDEST_LEVEL, _) => return Err(Error::Older(what())),
        (..=FEATURE_LEVEL, Some(command)) => command,
        _ => return Err(Error::Newer(what())),
    };
    change.begin_entry(index, entry.time_ns, entry.feature_level);
    change.owner = entry.origin.and_then(|origin| origin.owner);
    let session = entry.origin.map(|origin| origin.session);
    change.session = session;
    session::once(change, entry.origin, |change| {
        let outcome = change.atomically(|change| execute(change, group, session, command))?;
        shard::book_records(change)?;
        Ok(outcome.unwrap_or_else(Reply::from))
    })
}

fn execute(
    change: &mut Change<'_>,
    group: GroupId,
    session: Option<SessionId>,
    command: Command,
) -> Result<Reply, Fault> {
    let ended = match command {
        Command::OpenSession(open) => return Ok(session::open(change, open.owner)?.into()),
        Command::Members(members) => return Ok(done(change.put(&keys::members(), &members)?)),
        Command::RaiseLevel(raise) => {
            let value = raise.level.max(change.feature_level()?).into();
            change.put(&keys::level(), &Counter { value })?;
            if group != GroupId::REGISTRY {
                shard::start_totals(change)?;
            }
            return Ok(done(()));
        }
        Command::CloseSession(_) => session.ok_or(Code::SessionExpired)?,
        Command::ExpireSession(expire) => expire.session,
        _ if group == GroupId::REGISTRY => return registry::execute(change, command),
        _ => return shard::execute(change, session, command),
    };
    shard::discard_unnamed_files(change, ended)?;
    session::close(change, ended)?;
    Ok(Done {}.into())
}

/// Readies records that may be out of date for a new group, whose log goes on after `index`.
///
/// Every client of the old group is ended, and no number that it may have given out is given again.
pub(crate) fn refound(
    change: &mut Change<'_>,
    group: GroupId,
    index: u64,
    now_ns: i64,
    random: u64,
) -> Result<(), Error> {
    /// Inode numbers have too few bits to follow the clock, so they leap by a random amount of at
    /// least this.
    const INODE_LEAP: u64 = 1 << 33;
    change.begin_entry(index, now_ns, change.feature_level()?);
    change.delete(&keys::version_lead())?;
    if let Some(Counter { value }) = change.get(&keys::counter(Sequence::Inode))? {
        let value = value + INODE_LEAP + random % INODE_LEAP;
        change.put(&keys::counter(Sequence::Inode), &Counter { value })?;
    }
    for sequence in Sequence::UNBOUNDED {
        let last = change.get(&keys::counter(sequence))?.map_or(0, |last| last.value);
        let value = last.max(last >> SHARD_ID_BITS << SHARD_ID_BITS | index);
        change.put(&keys::counter(sequence), &Counter { value })?;
    }
    for record in change.scan(keys::sessions().all(), usize::MAX)? {
        let session = record.key.number(0).into();
        shard::discard_unnamed_files(change, session)?;
        session::close(change, session)?;
    }
    shard::book_records(change)?;
    if group == GroupId::REGISTRY { registry::refound(change) } else { shard::refound(change) }
}

/// A number above every counter that began earlier: the time in microseconds. No counter rises by a
/// million a second.
pub(crate) fn beyond_all_counts(now_ns: i64) -> u64 {
    now_ns.max(0) as u64 / 1000
}

/// A number that this sequence has not given before. The first is 1.
fn next<T: From<u64>>(change: &mut Change<'_>, sequence: Sequence) -> Result<T, Error> {
    let value = change.get(&keys::counter(sequence))?.map_or(0, |last| last.value) + 1;
    change.put(&keys::counter(sequence), &Counter { value })?;
    Ok(value.into())
}

/// Whether a caller may use what `owner` has opened. A node may use anything.
fn may_use(caller: Option<Owner>, owner: Option<Owner>) -> bool {
    caller.is_none_or(|caller| caller.stands_for(owner))
}

fn done((): ()) -> Reply {
    Done {}.into()
}

fn wrong_group<T>() -> Result<T, Fault> {
    refuse(Code::Invalid, "this group does not take that command")
}

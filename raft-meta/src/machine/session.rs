//! Sessions, which make a change take effect once however often it is sent.

use flashweave_proto::{Code, Failure, Origin, Owner, Reply, Response, Session, SessionId};

use super::{may_use, next};
use crate::store::keys::{self, Key, Sequence};
use crate::store::{Change, Records};
use crate::{Error, View};

pub(super) fn open(change: &mut Change<'_>, owner: Option<Owner>) -> Result<SessionId, Error> {
    let id = next(change, Sequence::Session)?;
    change.put(&keys::session(id), &Session { answered_below: 0, owner })?;
    Ok(id)
}

pub(super) fn close(change: &mut Change<'_>, id: SessionId) -> Result<(), Error> {
    forget_replies(change, id, u64::MAX)?;
    change.delete(&keys::session(id))
}

/// Runs `execute`, unless this origin has been seen before.
///
/// This comes before every other check. A commit that was applied, and whose reply was lost, must
/// be answered as a success even if its lease has ended since, or the client would make it again.
pub(super) fn once(
    change: &mut Change<'_>,
    origin: Option<Origin>,
    execute: impl FnOnce(&mut Change<'_>) -> Result<Reply, Error>,
) -> Result<Reply, Error> {
    let Some(origin) = origin else { return execute(change) };
    let Some(session) = of(change, origin.session, origin.owner)? else {
        return Ok(Failure::from(Code::SessionExpired).into());
    };
    if let Some(reply) = remembered(change, origin)? {
        return Ok(reply);
    }
    if origin.sequence < session.answered_below {
        return Ok(Failure::new(Code::Stale, "the client has given this change up").into());
    }
    if origin.answered_below > session.answered_below {
        forget_replies(change, origin.session, origin.answered_below)?;
        change.put(
            &keys::session(origin.session),
            &Session { answered_below: origin.answered_below, ..session },
        )?;
    }
    let response = Response { id: 0, reply: Some(execute(change)?) };
    if change.get(&keys::session(origin.session))?.is_some() {
        change.put_encoded(&keys::reply(origin.session, origin.sequence), &response)?;
    }
    Ok(response.reply.expect("it was just put there"))
}

/// A session's record, unless it has ended or belongs to another caller.
fn of(
    records: &impl Records,
    id: SessionId,
    caller: Option<Owner>,
) -> Result<Option<Session>, Error> {
    Ok(records.get(&keys::session(id))?.filter(|session| may_use(caller, session.owner)))
}

fn remembered(records: &impl Records, origin: Origin) -> Result<Option<Reply>, Error> {
    Ok(records
        .get(&keys::reply(origin.session, origin.sequence))?
        .and_then(|response| response.reply))
}

fn forget_replies(change: &mut Change<'_>, id: SessionId, below: u64) -> Result<(), Error> {
    change.keys(keys::replies(id).within(0..below))?.iter().try_for_each(|key| change.delete(key))
}

impl View {
    /// The reply that a change already had, if it has been applied.
    pub fn remembered(&self, origin: Origin) -> Result<Option<Reply>, Error> {
        of(self, origin.session, origin.owner)?.map_or(Ok(None), |_| remembered(self, origin))
    }

    /// Whether a session is open, and this caller may use it.
    pub fn has_session(&self, id: SessionId, caller: Option<Owner>) -> Result<bool, Error> {
        Ok(of(self, id, caller)?.is_some())
    }

    /// The sessions that were opened after this one, and are still open.
    pub fn sessions_after(&self, after: SessionId) -> Result<Vec<SessionId>, Error> {
        self.numbers_after(keys::sessions(), after.value)
    }

    /// The numbers above `after` that the records of one kind have.
    pub(super) fn numbers_after<V, T: From<u64>>(
        &self,
        kind: Key<V>,
        after: u64,
    ) -> Result<Vec<T>, Error> {
        let keys = self.keys(kind.from(after.saturating_add(1)))?;
        Ok(keys.iter().map(|key| key.number(0).into()).collect())
    }
}

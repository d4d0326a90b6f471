//! The calls of a client that caches. Each reply brings the notices that the client has not had, so
//! that its cache is never behind what a reply has shown it.

use flashweave_proto::{Code, Cursor, Held, HeldReply, Notices, Request, Rpc, expect_reply};

use super::{Engine, Result};

/// Whoever keeps the cache.
pub(crate) trait Hearer {
    /// The last notice that it has had.
    fn cursor(&self) -> Cursor;

    /// Takes in notices, of which it may have had some or all.
    fn hear(&self, notices: Notices);
}

impl Engine {
    pub(super) async fn change_held<R: Rpc>(
        &self,
        hearer: &dyn Hearer,
        change: R,
    ) -> Result<R::Reply> {
        let reply = self.session.change(held(hearer, change)).await?;
        unwrap::<R>(hearer, *reply).0
    }

    /// Reads under a lease. The answer stands at the cursor, which the hearer may have passed.
    pub(crate) async fn query_held<R: Rpc>(
        &self,
        hearer: &dyn Hearer,
        query: R,
    ) -> Result<(Result<R::Reply>, Cursor)> {
        let (answer, cursor) = unwrap::<R>(hearer, *self.query(held(hearer, query)).await?);
        Ok((answer, cursor.ok_or(Code::HolderExpired)?))
    }
}

fn held(hearer: &dyn Hearer, call: impl Rpc) -> Box<Held> {
    let request = Request { call: Some(call.into()), ..Request::default() };
    Box::new(Held { seen: hearer.cursor(), request: Some(Box::new(request)) })
}

fn unwrap<R: Rpc>(hearer: &dyn Hearer, held: HeldReply) -> (Result<R::Reply>, Option<Cursor>) {
    let cursor = held.notices.as_ref().map(|notices| notices.last);
    held.notices.into_iter().for_each(|notices| hearer.hear(notices));
    let reply = held.response.and_then(|response| response.reply);
    (reply.map_or(Err(Code::Internal.into()), expect_reply), cursor)
}

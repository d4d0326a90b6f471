//! The calls of a client that caches. Each reply brings the notices that the client has not had
//! from that shard, so that its cache is never behind what a reply has shown it.

use std::rc::{Rc, Weak};

use flashweave_proto::{
    Call, Code, Cursor, GroupId, Held, HeldReply, Notices, Reply, Request, Rpc, expect_reply,
};
use futures_channel::oneshot;

use super::{Engine, Result};

/// Whoever keeps the cache.
pub(crate) trait Hearer {
    /// The last notice that it has had from a shard.
    fn cursor(&self, shard: GroupId) -> Cursor;

    /// Commits the files that it has shown early, if there are any. Any call may depend on them.
    fn catch_up(self: Rc<Self>) -> Option<oneshot::Receiver<()>>;

    /// Takes in notices, of which it may have had some or all.
    fn hear(&self, shard: GroupId, notices: Notices);
}

impl Engine {
    pub(crate) async fn catch_up(&self) {
        if let Some(commit) = self.hearer.get().and_then(Weak::upgrade).and_then(Hearer::catch_up) {
            _ = commit.await;
        }
    }
    pub(super) async fn change_held(
        &self,
        hearer: &dyn Hearer,
        shard: GroupId,
        change: &Call,
    ) -> Result<Reply> {
        let reply = self.session(shard).change(held(hearer, shard, change.clone())).await?;
        unwrap(hearer, shard, *reply).0
    }

    /// Reads under a lease. The answer stands at the cursor, which the hearer may have passed.
    pub(crate) async fn query_held<R: Rpc>(
        &self,
        hearer: &dyn Hearer,
        shard: GroupId,
        query: R,
    ) -> Result<(Result<R::Reply>, Cursor)> {
        let reply = self.quorum.call(shard, held(hearer, shard, query.into())).await?;
        match unwrap(hearer, shard, *reply) {
            (Err(failure), _) if matches!(failure.code(), Code::Moved | Code::InCustody) => {
                Err(failure)
            }
            (answer, cursor) => {
                Ok((answer.and_then(expect_reply), cursor.ok_or(Code::HolderExpired)?))
            }
        }
    }
}

fn held(hearer: &dyn Hearer, shard: GroupId, call: Call) -> Box<Held> {
    let request = Request { call: Some(call), ..Request::default() };
    Box::new(Held { seen: hearer.cursor(shard), request: Some(Box::new(request)) })
}

fn unwrap(hearer: &dyn Hearer, shard: GroupId, held: HeldReply) -> (Result<Reply>, Option<Cursor>) {
    let cursor = held.notices.as_ref().map(|notices| notices.last);
    held.notices.into_iter().for_each(|notices| hearer.hear(shard, notices));
    let reply = held.response.and_then(|response| response.reply);
    (reply.map_or(Err(Code::Internal.into()), Reply::into_result), cursor)
}

//! Who is in a Raft group.

use crate::{Member, Members};

impl Members {
    /// The member that Raft knows by this number.
    pub fn get(&self, raft_id: u64) -> Option<&Member> {
        self.members.iter().find(|member| member.raft_id == raft_id)
    }

    /// Raft's numbers of those who vote, or else of those who do not yet.
    pub fn ids(&self, votes: bool) -> Vec<u64> {
        self.members.iter().filter(|it| it.votes == votes).map(|it| it.raft_id).collect()
    }

    /// Whether a replica has been removed or replaced.
    pub fn is_retired(&self, raft_id: u64) -> bool {
        self.retired.iter().any(|member| member.raft_id == raft_id)
    }

    /// The earlier replica of the node that a newcomer runs on.
    pub fn predecessor(&self, new: &Member) -> Option<&Member> {
        let others = self.members.iter().filter(|old| old.raft_id != new.raft_id);
        others.into_iter().find(|old| old.node == new.node || old.name == new.name)
    }

    /// Takes a member out, for good.
    pub fn retire(&mut self, raft_id: u64) {
        self.retired.extend(self.members.extract_if(.., |member| member.raft_id == raft_id));
    }
}

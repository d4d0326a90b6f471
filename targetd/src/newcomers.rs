//! The writers that were let in one by one, ahead of their shard's allow-list.
//!
//! Calls may come late, twice or from a deposed leader. So each newcomer comes with a version of the
//! list that has it. A list of that version or a later one decides whether it stays, and an earlier
//! list does not remove it. A fenced writer is missing from a later list, and so never comes back.

use std::collections::BTreeMap;

use flashweave_proto::{AdmittedWriter, WriterId};

/// One shard's newcomers. Its leader sends the list's changes twice a second, which bounds them.
#[derive(Default)]
pub(crate) struct Newcomers {
    /// The cluster that the list came from.
    cluster_id: u64,
    /// The version of the last list that the engine was given.
    listed: u64,
    writers: BTreeMap<WriterId, Newcomer>,
}

struct Newcomer {
    writer: AdmittedWriter,
    version: u64,
    /// The engine has let it in.
    is_in: bool,
}

/// What is left to do for a writer that asks to be let in.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    /// Nothing: the list is new enough to decide.
    Listed,
    /// Nothing: it was let in before.
    In,
    /// The engine must let it in.
    Waiting,
}

impl Newcomers {
    pub(crate) fn cluster_id(&self) -> u64 {
        self.cluster_id
    }

    pub(crate) fn listed(&self) -> u64 {
        self.listed
    }

    /// Takes note of a writer that the list has at `version`.
    pub(crate) fn add(&mut self, writer: AdmittedWriter, version: u64) -> Standing {
        if version <= self.listed {
            return Standing::Listed;
        }
        let new = Newcomer { writer, version, is_in: false };
        match self.writers.entry(writer.writer).or_insert(new).is_in {
            true => Standing::In,
            false => Standing::Waiting,
        }
    }

    pub(crate) fn note_let_in(&mut self, writer: WriterId) {
        self.writers.entry(writer).and_modify(|it| it.is_in = true);
    }

    /// Takes note of a list, which from now on decides about the writers that it is new enough for.
    pub(crate) fn note_list(&mut self, cluster_id: u64, version: u64) {
        (self.cluster_id, self.listed) = (cluster_id, version);
        self.writers.retain(|_, it| it.version > version);
    }

    /// The writers that are let in although the list may lack them.
    pub(crate) fn writers(&self) -> impl Iterator<Item = AdmittedWriter> {
        self.writers.values().map(|it| it.writer)
    }
}

//! A replica's files, opened: its store and its log, squared with each other.

use flashweave_proto::{GroupId, Member, Members, StoreIdentity};

use crate::log::{Entries, LogFile};
use crate::store::{Records, Store, keys};
use crate::{Error, GroupFiles};

/// Who a replica is, by its node's configuration.
#[derive(Clone, Debug)]
pub struct Membership {
    /// The cluster's name.
    pub cluster: String,
    /// The group.
    pub group: GroupId,
    /// This node, as a founder.
    pub own: Member,
    /// All nodes that the configuration lists, as founders.
    pub listed: Vec<Member>,
}

/// What to make of a replica's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// The files hold a replica, which goes on.
    Resume,
    /// The files hold a replica, which is to be recovered. That may go on where an earlier recovery
    /// was cut off.
    Recover,
    /// The files are emptied, and the replica founds the group with the listed nodes.
    Found,
    /// The files are emptied, and the replica founds the group alone. The others join it.
    FoundAlone,
    /// The files are emptied for a new replica with this number in Raft, which has yet to be
    /// admitted.
    Join(u64),
}

/// A replica that is not running.
pub struct Stored {
    pub(crate) membership: Membership,
    pub(crate) identity: StoreIdentity,
    pub(crate) store: Store,
    pub(crate) log_file: LogFile,
    pub(crate) entries: Entries,
}

impl Stored {
    /// Reads and checks all of the files. It blocks. `salt` must be random.
    pub fn open(
        membership: Membership,
        files: GroupFiles,
        start: Start,
        salt: u64,
    ) -> Result<Self, Error> {
        Self::open_with_cache(membership, files, start, salt, crate::CACHE_BYTES)
    }

    /// Opens it as [`Stored::open`] does, with a cache of this size for its store.
    pub fn open_with_cache(
        membership: Membership,
        files: GroupFiles,
        start: Start,
        salt: u64,
        cache_bytes: usize,
    ) -> Result<Self, Error> {
        if matches!(start, Start::Found | Start::FoundAlone | Start::Join(_)) {
            files.wipe().map_err(Error::Log)?;
        } else if files.were_never_used().map_err(Error::Log)? {
            return Err(Error::Blank);
        }
        let store = Store::open(files.store, files.sums, cache_bytes)?;
        let stored = store.identity()?;
        let is_pardoned =
            |reason: &&String| start == Start::Recover && *reason == crate::offline::RECOVERING;
        // No node may have all shards, so a recovery takes those that were copied from others.
        let may_be_copied = start == Start::Recover && membership.group != GroupId::REGISTRY;
        stored.iter().try_for_each(|stored| {
            let node = if may_be_copied { membership.own.node } else { stored.node };
            membership.check(&StoreIdentity { node, ..stored.clone() })
        })?;
        if let Some(reason) = stored.iter().flat_map(|it| &it.condemned).find(|it| !is_pardoned(it))
        {
            return Err(Error::Damaged(reason.clone()));
        }
        let (mut log_file, batches) = LogFile::open(files.logs)?;
        let mut identity = match (stored, start) {
            (Some(stored), _) if stored.has_log() && batches.is_empty() => {
                return Err(Error::Damaged("the Raft log is missing".into()));
            }
            (Some(stored), _) => stored,
            (None, Start::Resume | Start::Recover) if batches.is_empty() => {
                return Err(Error::Blank);
            }
            (None, Start::Resume | Start::Recover) => {
                return Err(Error::Damaged("the store is missing".into()));
            }
            (None, Start::Found) => StoreIdentity {
                voters: membership.listed.iter().map(|member| member.node).collect(),
                ..membership.identity()
            },
            (None, Start::FoundAlone) => {
                StoreIdentity { voters: vec![membership.own.node], ..membership.identity() }
            }
            (None, Start::Join(id)) => StoreIdentity { raft_id: Some(id), ..membership.identity() },
        };
        store.claim(&identity)?;
        let members = match store.view()?.get(&keys::members())? {
            Some(members) => members,
            None => membership.founders(&identity.voters),
        };
        let (entries, rewrite) = Entries::recover(batches, store.applied()?, members)?;
        if rewrite {
            log_file.rewrite(&entries.to_batch(), salt).map_err(Error::Log)?;
        }
        if identity.has_log.replace(true).is_none() {
            store.claim(&identity)?;
        }
        Ok(Self { membership, identity, store, log_file, entries })
    }
}

impl Membership {
    fn identity(&self) -> StoreIdentity {
        let (cluster, group, node) = (self.cluster.clone(), self.group, self.own.node);
        StoreIdentity { cluster, group, node, ..StoreIdentity::default() }
    }

    fn check(&self, stored: &StoreIdentity) -> Result<(), Error> {
        let describe = |StoreIdentity { cluster, group, node, .. }: &StoreIdentity| {
            format!("node {node} in group {group} of cluster {cluster:?}")
        };
        let (stored_as, configured) = (describe(stored), describe(&self.identity()));
        if stored_as != configured {
            return Err(Error::Foreign { stored: stored_as, configured });
        }
        Ok(())
    }

    /// The members of a group that has never changed them. A founder that is no longer listed keeps
    /// its vote until it is removed.
    fn founders(&self, nodes: &[u64]) -> Members {
        let founder = |&node: &u64| {
            self.listed.iter().find(|member| member.node == node).cloned().unwrap_or(Member {
                node,
                name: format!("node{node}"),
                address: String::new(),
                raft_id: node,
                votes: true,
            })
        };
        Members { members: nodes.iter().map(founder).collect(), retired: Vec::new() }
    }
}

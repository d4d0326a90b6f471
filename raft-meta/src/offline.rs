//! Work on a replica that is not running: filling it from a backup, and founding a group anew on it.
//! Every call blocks.

use flashweave_proto::{KeyValue, LogEntry, LogPosition, Member, Members, StoreIdentity};
use prost::Message;

use crate::store::{Records, keys};
use crate::{Error, Stored, View, machine};

/// How far a new group's log index starts beyond its source's, at least. No group that went on
/// without that source has come so far.
const LEAP: u64 = 1 << 32;

pub(crate) const RECOVERING: &str = "a recovery was cut off; run it again";

impl Stored {
    /// Whether it has never had an entry or a snapshot.
    pub fn is_empty(&self) -> bool {
        raft::Storage::last_index(&self.entries) == Ok(0)
    }

    /// Whether its files were copied from another node.
    pub fn is_copied(&self) -> bool {
        self.identity.node != self.membership.own.node
    }

    /// Starts a recovery. It cannot run in its old group again, since it is about to apply entries
    /// that may never have been committed.
    pub fn begin_recovery(&self) -> Result<(), Error> {
        self.condemn(RECOVERING)
    }
    /// Its records.
    pub fn view(&self) -> Result<View, Error> {
        self.store.view()
    }

    /// Starts to take another replica's records. It cannot run until it has been founded anew.
    pub fn begin_import(&self) -> Result<(), Error> {
        self.condemn("a restore was cut off")
    }

    /// Takes the next batch of the records that are being imported.
    pub fn import(&self, records: &[KeyValue]) -> Result<(), Error> {
        self.store.stage(false, records)
    }

    /// Replaces its own records by the imported ones.
    pub fn end_import(&self, position: LogPosition) -> Result<(), Error> {
        self.store.install(position)
    }

    /// Applies all of its log, committed or not, and tells the time of the last entry.
    pub fn replay(&self) -> Result<Option<i64>, Error> {
        let (applied, mut time_ns) = (self.store.applied()?.index, None);
        for entry in self.entries.to_batch().entries.into_iter().filter(|it| !it.data.is_empty()) {
            let decoded =
                LogEntry::decode(entry.data).map_err(|error| Error::Damaged(error.to_string()))?;
            time_ns = Some(decoded.time_ns);
            if entry.index > applied {
                self.store
                    .apply(LogPosition { index: entry.index, term: entry.term }, |change| {
                        machine::apply(change, self.membership.group, entry.index, decoded)
                    })?;
            }
        }
        Ok(time_ns)
    }

    /// Makes it the one member of a new group, under a new number in Raft.
    ///
    /// The old group may have gone on beyond these records. So everything that must only rise leaps
    /// ahead, by the clock, which also orders two groups that are founded on one backup.
    pub fn refound(self, raft_id: u64, now_ns: i64) -> Result<(), Error> {
        let old = self.store.applied()?;
        let lead = self.store.view()?.get(&keys::version_lead())?.unwrap_or_default().value;
        let index = (old.index + lead + LEAP).max(machine::beyond_all_counts(now_ns));
        let position = LogPosition { index, term: old.term.max(self.entries.term) + LEAP };
        let own = Member { raft_id, ..self.membership.own.clone() };

        self.store.apply(position, |change| {
            change.put(&keys::members(), &Members { members: vec![own], retired: Vec::new() })?;
            machine::refound(change, self.membership.group, index, now_ns, raft_id)
        })?;
        // The log follows the store when it is next opened, as after a snapshot.
        self.store.claim(&StoreIdentity {
            node: self.membership.own.node,
            raft_id: Some(raft_id),
            condemned: None,
            ..self.identity
        })
    }

    fn condemn(&self, reason: &str) -> Result<(), Error> {
        self.store.claim(&StoreIdentity { condemned: Some(reason.into()), ..self.identity.clone() })
    }
}

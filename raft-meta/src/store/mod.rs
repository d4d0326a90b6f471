//! The embedded store: one ordered table of records, and beside it this replica's own state.
//!
//! Applying entries changes only memory, because the log can bring them back. A write-back puts the
//! changes into the table. A checkpoint also syncs that, and only then may the log be compacted.
//!
//! A store's format version is its records' feature level, so the last release can open it until that rises.

mod backend;
mod change;
mod content;
mod guard;
pub(crate) mod history;
pub(crate) mod keys;
mod layers;
mod merge;
mod records;

use std::ops::Bound::Unbounded;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use flashweave_proto::limits::{BASE_LEVEL, FEATURE_LEVEL};
use flashweave_proto::{Counter, KeyValue, LogPosition, SessionId, StoreIdentity};
use prost::Message;
use redb::{
    Database, Durability, ReadableDatabase, ReadableTable, TableDefinition, TableError,
    WriteTransaction,
};

use self::backend::{Backend, Guard};
pub(crate) use self::change::Change;
pub(crate) use self::content::{Value, decode};
use self::layers::{Bytes, Layers};
pub(crate) use self::records::{Record, Records};
use crate::{DurableFile, Error};

/// The size of a store's cache, unless a node gives it more.
pub const CACHE_BYTES: usize = 24 << 20;
const RECORDS: TableDefinition<Bytes, Bytes> = TableDefinition::new("records");
/// A snapshot, while it arrives.
const INCOMING: TableDefinition<Bytes, Bytes> = TableDefinition::new("incoming");
const LOCAL: TableDefinition<&str, Bytes> = TableDefinition::new("local");
const IDENTITY: &str = "identity";
const APPLIED: &str = "applied";

/// One thread may apply entries and read while another writes. Its caller must let only one write at a time.
pub(crate) struct Store {
    state: Mutex<State>,
    database: Database,
    guard: Arc<Guard>,
    is_unchecked: bool,
    /// The feature level of its records.
    level: AtomicU32,
}

struct State {
    layers: Layers,
    applied: LogPosition,
    /// A batch has failed half-way, so the records must be neither read nor written back.
    is_torn: bool,
}

/// The records as they stood at one moment.
pub struct View {
    layers: Layers,
    reader: Option<SessionId>,
}

impl Store {
    /// Opens or creates a store. It checks all of it, unless `sums` lets each read be checked instead.
    pub(crate) fn open(
        file: Arc<dyn DurableFile>,
        sums: Option<Arc<dyn DurableFile>>,
        cache_bytes: usize,
    ) -> Result<Self, Error> {
        let guard = Arc::new(Guard::new(file, sums));
        let is_unchecked = guard.load().map_err(io_failed)?;
        guard::guarded(move || {
            let mut database = Database::builder()
                .set_cache_size(cache_bytes)
                .create_with_backend(Backend(guard.clone()))?;
            if !is_unchecked {
                // The check may go back to an earlier checkpoint. The log then either makes that
                // good or shows the gap.
                database.check_integrity()?;
            }
            if let Err(TableError::TableDoesNotExist(_)) =
                database.begin_read()?.open_table(RECORDS)
            {
                let mut transaction = database.begin_write()?;
                transaction.set_durability(Durability::None)?;
                transaction.open_table(RECORDS)?;
                transaction.commit()?;
            }
            let layers = Layers::new(database.begin_read()?.open_table(RECORDS)?);
            let applied = local(&database, APPLIED)?.unwrap_or_default();
            let state = Mutex::new(State { layers, applied, is_torn: false });
            Ok(Self { state, database, guard, is_unchecked, level: BASE_LEVEL.into() })
        })
    }

    /// Whether it was opened without a check of the whole file.
    pub(crate) fn is_unchecked(&self) -> bool {
        self.is_unchecked
    }

    /// The replica that the store belongs to, unless it is blank.
    pub(crate) fn identity(&self) -> Result<Option<StoreIdentity>, Error> {
        let identity = local::<StoreIdentity>(&self.database, IDENTITY)?;
        identity.iter().try_for_each(|it| check_store_version(it.format_version))?;
        Ok(identity)
    }

    /// Records durably which replica the store belongs to, and readies it for use. It blocks.
    pub(crate) fn claim(&self, identity: &StoreIdentity) -> Result<(), Error> {
        self.write(true, |transaction| {
            transaction.delete_table(INCOMING)?;
            transaction.open_table(LOCAL)?.insert(IDENTITY, identity.encode_to_vec().as_slice())?;
            Ok(())
        })?;
        self.learn_level(&self.view()?)
    }

    /// The feature level of its records.
    pub(crate) fn level(&self) -> u32 {
        self.level.load(Ordering::Relaxed)
    }

    fn learn_level(&self, records: &impl Records) -> Result<(), Error> {
        let level = records.feature_level()?;
        check_store_version(level).map(|()| self.level.store(level, Ordering::Relaxed))
    }

    /// The position of the last entry that was applied.
    pub(crate) fn applied(&self) -> Result<LogPosition, Error> {
        Ok(self.state()?.applied)
    }

    /// About how much memory the changes take that no write-back has begun on.
    pub(crate) fn unwritten_bytes(&self) -> usize {
        self.state().map_or(0, |state| state.layers.latest_bytes())
    }

    /// Fails once a read has met a block that has rotted.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.guard.rot.get().map_or(Ok(()), |rot| Err(Error::Damaged(rot.clone())))
    }

    fn state(&self) -> Result<MutexGuard<'_, State>, Error> {
        let state = self.state.lock().ok().filter(|state| !state.is_torn);
        state.ok_or_else(|| io_failed(std::io::Error::other("an entry could not be applied")))
    }

    pub(crate) fn view(&self) -> Result<View, Error> {
        Ok(View { layers: self.state()?.layers.clone(), reader: None })
    }

    /// Changes the records, and notes that they now stand at `applied`. After a failure the store must
    /// be opened again.
    pub(crate) fn apply<T>(
        &self,
        applied: LogPosition,
        change: impl FnOnce(&mut Change<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let state = &mut *self.state()?;
        state.is_torn = true;
        let mut records = Change::new(&mut state.layers);
        let output = change(&mut records)?;
        self.learn_level(&records)?;
        (state.applied, state.is_torn) = (applied, false);
        Ok(output)
    }

    /// Puts all that was applied into the table, without a sync. It blocks.
    pub(crate) fn write_back(&self) -> Result<(), Error> {
        self.write(false, |_| Ok(()))
    }

    /// Makes all that was applied durable. It blocks.
    pub(crate) fn checkpoint(&self) -> Result<(), Error> {
        self.write(true, |_| Ok(()))
    }

    /// Keeps a part of a snapshot. The first part discards any earlier snapshot's. It blocks.
    pub(crate) fn stage(&self, first: bool, records: &[KeyValue]) -> Result<(), Error> {
        self.write(true, |transaction| {
            if first {
                transaction.delete_table(INCOMING)?;
            }
            let mut table = transaction.open_table(INCOMING)?;
            records.iter().try_for_each(|record| {
                Ok(table.insert(record.key.as_slice(), record.value.as_slice()).map(drop)?)
            })
        })
    }

    /// Puts the received snapshot in the records' place, durably. It blocks, and no entry may be
    /// applied meanwhile.
    pub(crate) fn install(&self, position: LogPosition) -> Result<(), Error> {
        self.write(true, |transaction| {
            transaction.delete_table(RECORDS)?;
            transaction.rename_table(INCOMING, RECORDS)?;
            set_applied(transaction, position)
        })?;
        self.state()?.applied = position;
        self.learn_level(&self.view()?)
    }

    /// Writes the changes back, and does `work` in the same transaction.
    fn write(
        &self,
        durable: bool,
        work: impl FnOnce(&WriteTransaction) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut transaction = self.database.begin_write()?;
        if durable {
            // Without this, opening after a crash walks the whole file.
            transaction.set_quick_repair(true);
        } else {
            transaction.set_durability(Durability::None)?;
        }
        let (changes, applied) = self.state().map(|mut it| (it.layers.seal(), it.applied))?;
        changes.write_to(&mut transaction.open_table(RECORDS)?)?;
        set_applied(&transaction, applied)?;
        work(&transaction)?;
        label(&transaction)?;
        transaction.commit()?;
        if durable {
            self.guard.save().map_err(io_failed)?;
        }
        let table = self.database.begin_read()?.open_table(RECORDS)?;
        self.state()?.layers.settle(table);
        Ok(())
    }
}

impl View {
    /// Reads every record, which finds any rot.
    #[cfg(test)]
    fn read_through(&self) -> Result<(), Error> {
        self.export(&[], usize::MAX).map(drop)
    }

    /// What the records' pages take of the store's file. It reads all of them.
    pub fn occupied_bytes(&self) -> Result<u64, Error> {
        self.layers.table_bytes()
    }

    /// The format version of these records.
    pub fn store_version(&self) -> Result<u32, Error> {
        self.feature_level()
    }

    /// The same view, with the directories that are delegated to this session open to it.
    #[must_use]
    pub fn read_by(self, session: SessionId) -> Self {
        Self { reader: Some(session), ..self }
    }

    /// About `max_bytes` of records whose keys are above `after`. An empty result means that none
    /// are left.
    pub fn export(&self, after: &[u8], max_bytes: usize) -> Result<Vec<KeyValue>, Error> {
        let (mut records, mut bytes) = (Vec::new(), 0);
        for found in self.layers.range(&[after, &[0]].concat(), Unbounded)? {
            let found = found?;
            let (key, value) = (found.key().to_vec(), found.encoded().into_owned());
            bytes += key.len() + value.len();
            records.push(KeyValue { key, value });
            if bytes >= max_bytes {
                break;
            }
        }
        Ok(records)
    }
}

impl Records for View {
    fn reader(&self) -> Option<SessionId> {
        self.reader
    }

    fn layers(&self) -> &Layers {
        &self.layers
    }
}

/// Refuses records of a format that this build cannot read.
pub fn check_store_version(version: u32) -> Result<(), Error> {
    let what = || format!("the metadata store has format version {version}");
    match version {
        ..BASE_LEVEL => Err(Error::Older(what())),
        BASE_LEVEL..=FEATURE_LEVEL => Ok(()),
        _ => Err(Error::Newer(what())),
    }
}

fn io_failed(error: std::io::Error) -> Error {
    Error::Store(redb::Error::Io(error))
}

fn set_applied(transaction: &WriteTransaction, applied: LogPosition) -> Result<(), Error> {
    transaction.open_table(LOCAL)?.insert(APPLIED, applied.encode_to_vec().as_slice())?;
    Ok(())
}

/// Sets the store's format version to its records' feature level, unless the store is blank.
fn label(transaction: &WriteTransaction) -> Result<(), Error> {
    let records = transaction.open_table(RECORDS)?;
    let level = records.get(keys::level().bytes())?.map(|it| decode(it.value())).transpose()?;
    let format_version = level.map_or(BASE_LEVEL, |it: Counter| it.value as u32);
    check_store_version(format_version)?;
    let mut local = transaction.open_table(LOCAL)?;
    let identity = local.get(IDENTITY)?.map(|it| decode(it.value())).transpose()?;
    if let Some(identity) = identity {
        let identity = StoreIdentity { format_version, ..identity };
        local.insert(IDENTITY, identity.encode_to_vec().as_slice())?;
    }
    Ok(())
}

fn local<M: Message + Default>(database: &Database, key: &str) -> Result<Option<M>, Error> {
    match database.begin_read()?.open_table(LOCAL) {
        Err(TableError::TableDoesNotExist(_)) => Ok(None),
        table => table?.get(key)?.map(|bytes| decode(bytes.value())).transpose(),
    }
}

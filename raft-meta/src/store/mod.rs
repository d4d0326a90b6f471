//! The embedded store: one ordered table of records, and beside it this replica's own state.
//!
//! Applying entries does not sync, because the log can bring them back. A checkpoint does, and only
//! then may the log be compacted.

pub(crate) mod keys;
mod records;

use std::sync::Arc;

use flashweave_proto::{KeyValue, LogPosition, StoreIdentity};
use prost::Message;
use redb::{
    BackendError, Database, Durability, ReadableDatabase, ReadableTable, TableDefinition,
    WriteTransaction,
};

pub(crate) use self::records::{Change, Record, Records};
use crate::{DurableFile, Error};

type Bytes = &'static [u8];

/// Version 2 only adds kinds of records and fields, so a store of version 1 is just relabelled.
const FORMAT_VERSION: u32 = 2;
const CACHE_BYTES: usize = 24 << 20;
const RECORDS: TableDefinition<Bytes, Bytes> = TableDefinition::new("records");
/// A snapshot, while it arrives.
const INCOMING: TableDefinition<Bytes, Bytes> = TableDefinition::new("incoming");
const LOCAL: TableDefinition<&str, Bytes> = TableDefinition::new("local");
const IDENTITY: &str = "identity";
const APPLIED: &str = "applied";

pub(crate) struct Store {
    database: Database,
}

/// The records as they stood at one moment.
pub struct View {
    table: redb::ReadOnlyTable<Bytes, Bytes>,
}

impl Store {
    /// Opens or creates a store, and tells how far it has come.
    pub(crate) fn open(
        file: Arc<dyn DurableFile>,
        identity: StoreIdentity,
    ) -> Result<(Self, LogPosition), Error> {
        let database =
            Database::builder().set_cache_size(CACHE_BYTES).create_with_backend(Backend(file))?;
        let store = Self { database };
        let identity = StoreIdentity { format_version: FORMAT_VERSION, ..identity };
        let applied = store.write(true, |transaction| {
            transaction.open_table(RECORDS)?;
            transaction.delete_table(INCOMING)?;
            let mut local = transaction.open_table(LOCAL)?;
            let stored = local
                .get(IDENTITY)?
                .map(|bytes| decode::<StoreIdentity>(bytes.value()))
                .transpose()?;
            match stored {
                Some(stored) if stored.format_version > FORMAT_VERSION => {
                    return Err(Error::Newer(format!(
                        "the metadata store has format version {}",
                        stored.format_version
                    )));
                }
                Some(stored)
                    if StoreIdentity { format_version: FORMAT_VERSION, ..stored.clone() }
                        != identity =>
                {
                    return Err(Error::Foreign {
                        stored: describe(&stored),
                        configured: describe(&identity),
                    });
                }
                _ => drop(local.insert(IDENTITY, identity.encode_to_vec().as_slice())?),
            }
            local.get(APPLIED)?.map_or(Ok(LogPosition::default()), |bytes| decode(bytes.value()))
        })?;
        Ok((store, applied))
    }

    pub(crate) fn view(&self) -> Result<View, Error> {
        Ok(View { table: self.database.begin_read()?.open_table(RECORDS)? })
    }

    /// Changes the records, all or nothing, and notes that they now stand at `applied`.
    pub(crate) fn apply<T>(
        &self,
        applied: LogPosition,
        change: impl FnOnce(&mut Change<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.write(false, |transaction| {
            set_applied(transaction, applied)?;
            change(&mut Change::new(transaction.open_table(RECORDS)?))
        })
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

    /// Puts the staged snapshot in the records' place, durably. It blocks.
    pub(crate) fn install(&self, position: LogPosition) -> Result<(), Error> {
        self.write(true, |transaction| {
            transaction.delete_table(RECORDS)?;
            transaction.rename_table(INCOMING, RECORDS)?;
            set_applied(transaction, position)
        })
    }

    fn write<T>(
        &self,
        durable: bool,
        work: impl FnOnce(&WriteTransaction) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut transaction = self.database.begin_write()?;
        if durable {
            // Without this, opening after a crash walks the whole file.
            transaction.set_quick_repair(true);
        } else {
            transaction.set_durability(Durability::None)?;
        }
        let output = work(&transaction)?;
        transaction.commit()?;
        Ok(output)
    }
}

impl View {
    /// About `max_bytes` of records whose keys are above `after`. None are left if it is empty.
    pub(crate) fn export(&self, after: &[u8], max_bytes: usize) -> Result<Vec<KeyValue>, Error> {
        let (mut records, mut bytes) = (Vec::new(), 0);
        for item in self.table.range([after, &[0]].concat().as_slice()..)? {
            let (key, value) = item?;
            bytes += key.value().len() + value.value().len();
            records.push(KeyValue { key: key.value().to_vec(), value: value.value().to_vec() });
            if bytes >= max_bytes {
                break;
            }
        }
        Ok(records)
    }
}

impl Records for View {
    fn table(&self) -> &impl ReadableTable<Bytes, Bytes> {
        &self.table
    }
}

fn set_applied(transaction: &WriteTransaction, applied: LogPosition) -> Result<(), Error> {
    transaction.open_table(LOCAL)?.insert(APPLIED, applied.encode_to_vec().as_slice())?;
    Ok(())
}

fn decode<M: Message + Default>(bytes: &[u8]) -> Result<M, Error> {
    M::decode(bytes).map_err(|error| Error::Damaged(error.to_string()))
}

fn describe(identity: &StoreIdentity) -> String {
    let StoreIdentity { cluster, group, node, voters, .. } = identity;
    format!("node {node} of the nodes {voters:?} in group {group} of cluster {cluster:?}")
}

#[derive(Debug)]
struct Backend(Arc<dyn DurableFile>);

impl redb::StorageBackend for Backend {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.size()?)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        Ok(self.0.read(offset, out)?)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        Ok(self.0.resize(len)?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.0.sync()?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        Ok(self.0.write(offset, data)?)
    }
}

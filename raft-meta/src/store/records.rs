//! Typed reading and writing of records.

use flashweave_proto::Owner;
use prost::Message;
use redb::{ReadableTable, Table};

use super::keys::{self, Key, KeyRange, Touched};
use super::{Bytes, decode};
use crate::{Error, Fault};

/// A record that a scan found.
pub(crate) struct Record<V> {
    pub(crate) key: Key<V>,
    pub(crate) value: V,
}

/// Records that can be read: a view, or a change in the making.
pub(crate) trait Records {
    fn table(&self) -> &impl ReadableTable<Bytes, Bytes>;

    fn get<V: Message + Default>(&self, key: &Key<V>) -> Result<Option<V>, Error> {
        self.table().get(key.bytes())?.map(|value| decode(value.value())).transpose()
    }

    /// A record that another one names, and that therefore exists.
    fn require<V: Message + Default>(&self, key: &Key<V>) -> Result<V, Error> {
        self.get(key)?
            .ok_or_else(|| Error::Damaged(format!("the record {:02x?} is missing", key.bytes())))
    }

    /// The records of a range, in the order of their keys.
    fn iter<V: Message + Default>(
        &self,
        range: KeyRange<V>,
    ) -> Result<impl DoubleEndedIterator<Item = Result<Record<V>, Error>>, Error> {
        Ok(self.table().range(range.start.bytes()..range.end.bytes())?.map(|item| {
            let (key, value) = item?;
            Ok(Record { key: Key::from_bytes(key.value()), value: decode(value.value())? })
        }))
    }

    fn scan<V: Message + Default>(
        &self,
        range: KeyRange<V>,
        limit: usize,
    ) -> Result<Vec<Record<V>>, Error> {
        self.iter(range)?.take(limit).collect()
    }

    /// All values of a range that is known to be small.
    fn values<V: Message + Default>(&self, range: KeyRange<V>) -> Result<Vec<V>, Error> {
        self.iter(range)?.map(|record| Ok(record?.value)).collect()
    }

    fn first<V: Message + Default>(&self, range: KeyRange<V>) -> Result<Option<Record<V>>, Error> {
        self.iter(range)?.next().transpose()
    }

    fn last<V: Message + Default>(&self, range: KeyRange<V>) -> Result<Option<Record<V>>, Error> {
        self.iter(range)?.next_back().transpose()
    }
}

/// The records, while entries are applied to them.
pub(crate) struct Change<'t> {
    table: Table<'t, Bytes, Bytes>,
    /// Each key that was written, with what it held before.
    undo: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    /// The log index of the entry that is being applied.
    pub(crate) index: u64,
    /// That entry's time.
    pub(crate) time_ns: i64,
    /// Its feature level. An entry does just what it did in the release that logged it.
    pub(crate) level: u32,
    /// Who has sent it, unless a node has.
    pub(crate) owner: Option<Owner>,
}

impl<'t> Change<'t> {
    pub(super) fn new(table: Table<'t, Bytes, Bytes>) -> Self {
        Self { table, undo: Vec::new(), index: 0, time_ns: 0, level: 0, owner: None }
    }

    pub(crate) fn begin_entry(&mut self, index: u64, time_ns: i64, level: u32) {
        self.undo.clear();
        (self.index, self.time_ns, self.level, self.owner) = (index, time_ns, level, None);
    }

    /// What this entry has changed. It is read off the writes, so no command can leave any out.
    pub(crate) fn touched(&self) -> Vec<Touched> {
        let keys = self.undo.iter().filter_map(|(key, old)| keys::touched(key, old.is_some()));
        let mut touched: Vec<_> = keys.collect();
        touched.sort_unstable();
        touched.dedup();
        touched
    }

    /// Puts a record, or deletes it.
    pub(crate) fn set<V: Message>(&mut self, key: &Key<V>, value: Option<&V>) -> Result<(), Error> {
        match value {
            Some(value) => self.put(key, value),
            None => self.delete(key),
        }
    }

    pub(crate) fn put<V: Message>(&mut self, key: &Key<V>, value: &V) -> Result<(), Error> {
        let old = self.table.insert(key.bytes(), value.encode_to_vec().as_slice())?;
        self.undo.push((key.bytes().to_vec(), old.map(|old| old.value().to_vec())));
        Ok(())
    }

    pub(crate) fn delete<V>(&mut self, key: &Key<V>) -> Result<(), Error> {
        let old = self.table.remove(key.bytes())?;
        self.undo.push((key.bytes().to_vec(), old.map(|old| old.value().to_vec())));
        Ok(())
    }

    /// Runs `step`. If that is refused, whatever it wrote is taken back.
    pub(crate) fn atomically<T>(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<T, Fault>,
    ) -> Result<Result<T, flashweave_proto::Failure>, Error> {
        let mark = self.undo.len();
        let failure = match step(self) {
            Ok(output) => return Ok(Ok(output)),
            Err(Fault::Fatal(error)) => return Err(error),
            Err(Fault::Refused(failure)) => failure,
        };
        for (key, old) in self.undo.drain(mark..).rev() {
            match old {
                Some(old) => self.table.insert(key.as_slice(), old.as_slice())?,
                None => self.table.remove(key.as_slice())?,
            };
        }
        Ok(Err(failure))
    }
}

impl Records for Change<'_> {
    fn table(&self) -> &impl ReadableTable<Bytes, Bytes> {
        &self.table
    }
}

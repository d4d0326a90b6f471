//! Typed reading and writing of records.

use std::cell::RefCell;
use std::collections::HashMap;

use flashweave_proto::{Owner, SessionId};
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

    /// For whom they are read, if that is a client with a session.
    fn reader(&self) -> Option<SessionId>;

    fn get<V: Message + Default>(&self, key: &Key<V>) -> Result<Option<V>, Error> {
        self.table().get(key.bytes())?.map(|value| decode(value.value())).transpose()
    }

    /// The value of a record that the table has, and has these bytes for.
    fn current<V: Message + Default>(&self, _key: &[u8], stored: &[u8]) -> Result<V, Error> {
        decode(stored)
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
            Ok(Record {
                key: Key::from_bytes(key.value()),
                value: self.current(key.value(), value.value())?,
            })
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

/// What is known of a record that a batch has read or written.
struct Known {
    value: Option<Vec<u8>>,
    /// The table has an older value.
    is_dirty: bool,
}

/// The records, while a batch of entries is applied to them.
///
/// Each create reads and writes the same few records: its directory, counters and an account. So
/// those are kept here, and go into the table once. A record is added and deleted there at once,
/// so a scan finds the right keys.
pub(crate) struct Change<'t> {
    table: Table<'t, Bytes, Bytes>,
    known: RefCell<HashMap<Vec<u8>, Known>>,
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
    pub(crate) session: Option<SessionId>,
}

impl<'t> Change<'t> {
    pub(super) fn new(table: Table<'t, Bytes, Bytes>) -> Self {
        let (known, undo) = Default::default();
        Self { table, known, undo, index: 0, time_ns: 0, level: 0, owner: None, session: None }
    }

    /// Brings the table up to date, in the order of the keys.
    pub(super) fn finish(mut self) -> Result<(), Error> {
        let known = self.known.take().into_iter().filter(|(_, it)| it.is_dirty);
        let mut dirty: Vec<_> = known.filter_map(|(key, it)| Some((key, it.value?))).collect();
        dirty.sort_unstable();
        dirty
            .iter()
            .try_for_each(|(key, value)| Ok(self.table.insert(&**key, &**value).map(drop)?))
    }

    pub(crate) fn begin_entry(&mut self, index: u64, time_ns: i64, level: u32) {
        self.undo.clear();
        (self.index, self.time_ns, self.level) = (index, time_ns, level);
        (self.owner, self.session) = (None, None);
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
        self.log(key.bytes(), Some(value.encode_to_vec()))
    }

    pub(crate) fn delete<V>(&mut self, key: &Key<V>) -> Result<(), Error> {
        self.log(key.bytes(), None)
    }

    /// Puts or deletes a record of any type.
    pub(crate) fn set_bytes(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Error> {
        self.log(key, value.map(<[u8]>::to_vec))
    }

    /// Whether there is a record of any type.
    pub(crate) fn has(&self, key: &[u8]) -> Result<bool, Error> {
        Ok(self.table.get(key)?.is_some())
    }

    fn log(&mut self, key: &[u8], value: Option<Vec<u8>>) -> Result<(), Error> {
        let old = self.replace(key, value)?;
        self.undo.push((key.to_vec(), old));
        Ok(())
    }

    fn replace(&mut self, key: &[u8], value: Option<Vec<u8>>) -> Result<Option<Vec<u8>>, Error> {
        let known = self.known.get_mut().get_mut(key);
        if let (Some(Known { value: Some(_), .. }), Some(_)) = (&known, &value) {
            return Ok(
                known.and_then(|it| std::mem::replace(it, Known { value, is_dirty: true }).value)
            );
        }
        let stored = match &value {
            Some(value) => self.table.insert(key, &**value)?,
            None => self.table.remove(key)?,
        };
        Ok(match known {
            Some(known) => std::mem::replace(known, Known { value, is_dirty: false }).value,
            None => stored.map(|it| it.value().to_vec()),
        })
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
        for (key, old) in self.undo.split_off(mark).into_iter().rev() {
            self.replace(&key, old)?;
        }
        Ok(Err(failure))
    }
}

impl Records for Change<'_> {
    fn reader(&self) -> Option<SessionId> {
        self.session
    }
    fn get<V: Message + Default>(&self, key: &Key<V>) -> Result<Option<V>, Error> {
        if let Some(known) = self.known.borrow().get(key.bytes()) {
            return known.value.as_deref().map(decode).transpose();
        }
        let value = self.table.get(key.bytes())?.map(|it| it.value().to_vec());
        let decoded = value.as_deref().map(decode).transpose();
        self.known.borrow_mut().insert(key.bytes().to_vec(), Known { value, is_dirty: false });
        decoded
    }

    fn current<V: Message + Default>(&self, key: &[u8], stored: &[u8]) -> Result<V, Error> {
        decode(self.known.borrow().get(key).and_then(|it| it.value.as_deref()).unwrap_or(stored))
    }
    fn table(&self) -> &impl ReadableTable<Bytes, Bytes> {
        &self.table
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use flashweave_proto::{Code, Counter};

    use super::Records;
    use crate::GroupFiles;
    use crate::store::{Store, keys};

    #[test]
    fn reads_and_scans_show_each_write_until_it_is_taken_back() {
        let folder = tempfile::tempdir().unwrap();
        let store =
            Store::open(GroupFiles::open(folder.path(), "shard").unwrap().store, None).unwrap();
        let (mut random, mut model) = (fastrand::Rng::with_seed(1), BTreeMap::new());
        let key = |number: u64| keys::allow_list_version(number.into());
        let all = || keys::allow_list_versions().all();
        let values = |model: &BTreeMap<u64, Counter>| Vec::from_iter(model.values().copied());
        for _ in 0..200 {
            let batch = store.apply(Default::default(), |change| {
                for _ in 0..8 {
                    let (before, fails) = (model.clone(), random.u8(0..4) == 0);
                    let outcome = change.atomically(|change| {
                        for _ in 0..4 {
                            let (read, written) = (random.u64(0..6), random.u64(0..6));
                            assert_eq!(change.get(&key(read))?.as_ref(), model.get(&read));
                            let value =
                                (random.u8(0..3) > 0).then(|| Counter { value: random.u64(..) });
                            change.set(&key(written), value.as_ref())?;
                            model.remove(&written);
                            model.extend(value.map(|it| (written, it)));
                        }
                        if fails { Err(Code::Invalid.into()) } else { Ok(()) }
                    })?;
                    if outcome.is_err() {
                        model = before;
                    }
                    assert_eq!(change.values(all())?, values(&model));
                }
                Ok(())
            });
            batch.unwrap();
            assert_eq!(store.view().unwrap().values(all()).unwrap(), values(&model));
        }
    }
}

//! Typed reading of records.

use std::ops::Bound::Excluded;

use flashweave_proto::SessionId;
use flashweave_proto::limits::BASE_LEVEL;

use super::content::Value;
use super::keys::{self, Key, KeyRange};
use super::layers::Layers;
use crate::Error;

/// A record that a scan found.
pub(crate) struct Record<V> {
    pub(crate) key: Key<V>,
    pub(crate) value: V,
}

/// Records that can be read: a view, or a change in the making.
pub(crate) trait Records {
    /// Whether they are being read for a change.
    const ARE_CHANGING: bool = false;

    fn layers(&self) -> &Layers;

    /// For whom they are read, if that is a client with a session.
    fn reader(&self) -> Option<SessionId>;

    fn get<V: Value>(&self, key: &Key<V>) -> Result<Option<V>, Error> {
        self.layers().get(key.bytes())
    }

    /// The group's feature level.
    fn feature_level(&self) -> Result<u32, Error> {
        Ok(self.get(&keys::level())?.map_or(BASE_LEVEL, |it| it.value as u32))
    }

    /// A record that another one names, and that therefore exists.
    fn require<V: Value>(&self, key: &Key<V>) -> Result<V, Error> {
        self.get(key)?
            .ok_or_else(|| Error::Damaged(format!("the record {:02x?} is missing", key.bytes())))
    }

    /// The records of a range, in the order of their keys.
    fn iter<V: Value>(
        &self,
        range: KeyRange<V>,
    ) -> Result<impl DoubleEndedIterator<Item = Result<Record<V>, Error>>, Error> {
        let found = self.layers().range(range.start.bytes(), Excluded(range.end.bytes()))?;
        Ok(found.map(|found| {
            let found = found?;
            Ok(Record { key: Key::from_bytes(found.key()), value: found.typed()? })
        }))
    }

    fn scan<V: Value>(&self, range: KeyRange<V>, limit: usize) -> Result<Vec<Record<V>>, Error> {
        self.iter(range)?.take(limit).collect()
    }

    /// All keys of a range that is known to be small. No value is decoded.
    fn keys<V>(&self, range: KeyRange<V>) -> Result<Vec<Key<V>>, Error> {
        let found = self.layers().range(range.start.bytes(), Excluded(range.end.bytes()))?;
        found.map(|found| Ok(Key::from_bytes(found?.key()))).collect()
    }

    /// All values of a range that is known to be small.
    fn values<V: Value>(&self, range: KeyRange<V>) -> Result<Vec<V>, Error> {
        self.iter(range)?.map(|record| Ok(record?.value)).collect()
    }

    fn first<V: Value>(&self, range: KeyRange<V>) -> Result<Option<Record<V>>, Error> {
        self.iter(range)?.next().transpose()
    }

    fn last<V: Value>(&self, range: KeyRange<V>) -> Result<Option<Record<V>>, Error> {
        self.iter(range)?.next_back().transpose()
    }
}
